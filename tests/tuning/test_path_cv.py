"""PathCV, judged by GridSearchCV over the same model."""

import io

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from conic import distances
from matplotlib.figure import Figure
from sklearn.base import clone, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, ShuffleSplit, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import blobs, columns_problem, host, problem, softmax

import seraplot as sp
from benchmarks.counting import counting
from seraplot.tuning import fits, grid
from seraplot.tuning.fits import PathFits
from seraplot.tuning.interpolation import between

TIGHT = {"tol": 1e-9}
VALUES = [0.01, 1.0, 0.1]
BINARY, CLASSES = problem(sp.LinearSVC, 200), problem(sp.LinearSVC, 200, classes=3)
TARGET = problem(sp.LinearSVR, 200)
CASES = {
    "logistic": (sp.SGDClassifier(loss="log_loss", **TIGHT), *BINARY, "neg_log_loss"),
    "balanced l1": (
        sp.LinearSVC(loss="squared_hinge", penalty="l1", class_weight="balanced", **TIGHT),
        *BINARY,
        None,
    ),
    "class weights": (sp.LinearSVC(class_weight={0: 3.0}, **TIGHT), *CLASSES, None),
    "softmax": (softmax(**TIGHT), *CLASSES, "neg_log_loss"),
    "labels": (sp.SGDClassifier(loss="log_loss", **TIGHT), *columns_problem(sp.LinearSVC), None),
    "ridge": (sp.SGDRegressor(**TIGHT), TARGET[0] + 1e5, TARGET[1] + 1e6, None),
    "lasso": (sp.SGDRegressor(penalty="l1", **TIGHT), *TARGET, "neg_root_mean_squared_error"),
    "no intercept": (sp.SGDRegressor(penalty="elasticnet", fit_intercept=False, **TIGHT), *TARGET, None),
    "targets": (sp.SGDRegressor(**TIGHT), *columns_problem(sp.LinearSVR), None),
    "quantile": (sp.LinearSVR(loss="quantile", quantile=0.83, **TIGHT), *TARGET, "neg_mean_absolute_error"),
    "hinge": (sp.LinearSVC(**TIGHT), *BINARY, "roc_auc"),
    "l1 tube": (sp.LinearSVR(penalty="l1", **TIGHT), *TARGET, None),
    "any scorer": (sp.LinearSVC(loss="squared_hinge", **TIGHT), *BINARY, "roc_auc"),
}


def assert_as_grid_search(model, X, y, placed=None, weights=None, groups=None, **settings):
    name = "c" if hasattr(model, "c") else "alpha"
    extra = {"groups": groups} | ({} if weights is None else {"sample_weight": weights})
    theirs = GridSearchCV(model, {name: VALUES}, **settings).fit(X, y, **extra)
    ours = sp.PathCV(model, VALUES, **settings).fit(X if placed is None else placed, y, **extra)
    assert ours.cv_results_.keys() == theirs.cv_results_.keys() and ours.values_.tolist() == VALUES
    for key in (key for key in theirs.cv_results_ if "test" in key and "rank" not in key):
        np.testing.assert_allclose(ours.cv_results_[key], theirs.cv_results_[key], atol=1e-3, err_msg=key)
    assert (ours.best_params_, ours.n_splits_) == (theirs.best_params_, theirs.n_splits_)
    np.testing.assert_allclose(ours.best_estimator_.coef_, theirs.best_estimator_.coef_, atol=1e-3)
    return ours, theirs


@pytest.mark.parametrize(("model", "X", "y", "scoring"), CASES.values(), ids=CASES)
def test_results_are_those_of_grid_search(model, X, y, scoring, place):
    weights = 0.5 + np.random.default_rng(0).random(len(y))
    ours, theirs = assert_as_grid_search(model, X, y, place(X), weights, scoring=scoring, cv=3)
    assert ours.score(X, y) == pytest.approx(theirs.score(X, y), abs=1e-3)
    np.testing.assert_allclose(host(ours.predict(place(X))), theirs.predict(X), atol=1e-2)
    assert is_classifier(ours) == is_classifier(model)


@pytest.mark.parametrize("case", ["logistic", "lasso", "any scorer"])
def test_sparse_rows_with_unused_columns(case, place_sparse):
    model, X, y, scoring = CASES[case]
    wide = np.kron(X, [0, 1, 0])
    assert_as_grid_search(model, wide, y, place_sparse(wide), scoring=scoring, cv=3)


@pytest.mark.parametrize("case", ["logistic", "ridge"])
@pytest.mark.parametrize(
    "cv",
    [
        GroupKFold(3),
        ShuffleSplit(3, random_state=0),
        TimeSeriesSplit(3),
        [(np.arange(300) % 120, np.arange(150, 200))],
    ],
    ids=["groups", "shuffled", "time", "repeats"],
)
def test_any_splitter(case, cv):
    model, X, y, scoring = CASES[case]
    groups = np.arange(len(y)) % 7 if isinstance(cv, GroupKFold) else None
    assert_as_grid_search(model, X, y, groups=groups, cv=cv, scoring=scoring)


@pytest.mark.parametrize("model", [softmax(**TIGHT), sp.LinearSVC(loss="squared_hinge", **TIGHT)], ids=str)
@pytest.mark.parametrize("classes", [3, 5])
def test_fold_that_lacks_a_class(model, classes):
    X, y = blobs(150, 4, classes - 1, 1.0)
    y[:4] = classes - 1
    assert_as_grid_search(model, X, y, cv=KFold(3))


@pytest.mark.parametrize("case", ["logistic", "ridge", "any scorer", "softmax", "class weights"])
@pytest.mark.parametrize("form", ["mapped", "dask array", "dask frame"])
def test_rows_that_are_not_in_memory(case, form, tmp_path):
    model, X, y, scoring = CASES[case]
    np.save(tmp_path / "X.npy", X)
    placed = {
        "mapped": np.load(tmp_path / "X.npy", "r"),
        "dask array": da.from_array(X, chunks=(120, -1)),
        "dask frame": dd.from_pandas(pd.DataFrame(X), npartitions=2),
    }[form]
    assert_as_grid_search(clone(model).set_params(tol=1e-7), X, y, placed, scoring=scoring, cv=2)


def test_several_metrics_and_a_rule_of_ones_own():
    model, X, y, _ = CASES["logistic"]
    ours, theirs = assert_as_grid_search(model, X, y, scoring=["accuracy", "f1"], refit="f1")
    assert ours.multimetric_ and ours.scorer_.keys() == theirs.scorer_.keys()
    assert assert_as_grid_search(model, X, y, refit=lambda results: 1)[0].best_index_ == 1
    assert not hasattr(sp.PathCV(model, VALUES, refit=False).fit(X, y), "predict")


@pytest.mark.parametrize("case", ["logistic", "lasso"])
def test_nothing_of_a_held_out_row_reaches_its_fold(case):
    model, X, y, _ = CASES[case]

    def coefficients(X, y):
        first = (np.arange(50, 200), np.arange(50))
        search = sp.PathCV(model, [0.01], cv=[first], scoring=lambda fitted, *_: fitted.coef_[0], refit=False)
        return search.fit(X, y).best_score_

    is_held = np.arange(200) < 50
    spoilt = np.where(is_held[:, None], 30 * X, X), np.where(is_held, 1 - y, y)
    assert coefficients(*spoilt) == pytest.approx(coefficients(X, y), abs=1e-3)


@pytest.mark.parametrize(
    "model",
    [
        sp.SGDRegressor(),
        sp.SGDRegressor(penalty="l1"),
        sp.LinearSVR(epsilon=0.0),
        sp.SGDClassifier(loss="log_loss"),
    ],
    ids=str,
)
def test_own_grid_suits_any_unit(model):
    X, y = problem(type(model), 150, 30, noise=1)
    scoring = "neg_log_loss" if is_classifier(model) else None
    searches = [
        sp.PathCV(model, cv=3, scoring=scoring).fit(X * unit, y if is_classifier(model) else y / unit**0.5)
        for unit in (1e-4, 1.0, 1e5)
    ]
    assert np.ptp([search.best_score_ for search in searches]) < 0.01
    assert all(0 < search.best_index_ < len(search.values_) - 1 for search in searches)


def test_own_grid_reaches_a_small_column_and_grows_past_its_end():
    X, _ = problem(sp.SGDRegressor, 300, 3)
    search = sp.PathCV(sp.SGDRegressor()).fit(X * [1e3, 1, 1e-3], X.sum(axis=1))
    assert search.best_score_ > 1 - 1e-9 and len(search.values_) > 20


@pytest.mark.parametrize("model", [sp.SGDRegressor(**TIGHT), sp.LinearSVR(**TIGHT)], ids=str)
def test_own_grid_grows_past_its_strong_end(model):
    def smallness(model, X, y):
        return -np.abs(model.coef_).sum()

    X, y = problem(sp.SGDRegressor, 300, 3)
    search = sp.PathCV(model, cv=3, scoring=smallness).fit(X, y)
    name = next(iter(search.best_params_))
    theirs = GridSearchCV(model, {name: search.values_}, cv=3, scoring=smallness).fit(X, y)
    assert len(search.values_) > 12 and search.best_score_ > -1e-4
    scores = (own.cv_results_["mean_test_score"] for own in (search, theirs))
    np.testing.assert_allclose(*scores, atol=1e-3)


def test_own_grid_leaves_out_the_weak_end_once_scores_fall(monkeypatch):
    X, y = problem(sp.SGDRegressor, 200, 150, noise=3)
    X, y, model = X * np.r_[1e-3, np.ones(149)], y + 4 * X[:, 1], sp.SGDRegressor(penalty="l1")
    search = sp.PathCV(model).fit(X, y)
    monkeypatch.setattr(grid, "has_fallen", lambda scores: False)
    whole = sp.PathCV(model).fit(X, y)
    assert len(search.values_) < len(whole.values_) and search.best_params_ == whole.best_params_


@pytest.mark.parametrize("case", ["class weights", "softmax", "labels"])
def test_interrupted_search_resumes_and_a_finished_one_fits_nothing(case, monkeypatch):
    model, X, y, scoring = CASES[case]
    search, solve, calls = sp.PathCV(model, VALUES, cv=3, scoring=scoring), PathFits.solve, []
    at_once = clone(search).fit(X, y)

    def interrupted(self, values):
        calls.append(values)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return solve(self, values)

    monkeypatch.setattr(PathFits, "solve", interrupted)
    with pytest.raises(KeyboardInterrupt):
        search.fit(X, y, checkpoint_id="search")
    assert len(sp.load(sp.checkpoint_path("search")).values_) == 2
    for _ in range(2):
        search.fit(X, y, checkpoint_id="search")
        np.testing.assert_array_equal(
            search.cv_results_["mean_test_score"], at_once.cv_results_["mean_test_score"]
        )
        np.testing.assert_array_equal(search.predict(X), at_once.predict(X))
    assert len(calls) == 4 and sp.list_checkpoints() == ["search"]
    with pytest.raises(ValueError, match="folds of the data differs"):
        search.set_params(cv=4).fit(X, y, checkpoint_id="search")


LEVELLING = {
    "hinge": (sp.LinearSVC(), 2),
    "l1": (sp.LinearSVC(penalty="l1"), 2),
    "classes": (sp.LinearSVC(loss="squared_hinge"), 3),
    "softmax": (softmax(penalty="elasticnet"), 3),
}


@pytest.mark.parametrize(("model", "classes"), LEVELLING.values(), ids=LEVELLING)
def test_interpolated_fits_are_within_their_gap(model, classes, monkeypatch):
    X, y = problem(sp.LinearSVC, 2500, 4, classes=classes)
    values, found, mixes = np.logspace(-3, 2, 10) if hasattr(model, "c") else np.logspace(-1, -6, 10), [], []
    monkeypatch.setattr(fits, "between", lambda *ends: mixes.append(between(*ends)) or mixes[-1])

    def distance(fitted, *_):
        found.append(distances(fitted, X[:2000], y[:2000]).max())
        return 0.0

    search = sp.PathCV(model, values, cv=[(np.arange(2000), np.arange(2000, 2500))], scoring=distance).fit(
        X, y
    )
    gaps = [point.gap for point in search._path.points]
    assert sum(map(bool, mixes)) >= 2 and (np.array(found) <= gaps).all() and max(gaps) <= model.tol


def test_search_resumes_where_the_path_has_levelled(monkeypatch):
    X, y = problem(sp.LinearSVC, 2500, 4)
    search, solve = sp.PathCV(sp.LinearSVC(), np.logspace(-3, 2, 10), cv=2, scoring="roc_auc"), PathFits.solve
    at_once = clone(search).fit(X, y)

    def interrupted(self, values):
        if self.is_level:
            monkeypatch.setattr(PathFits, "solve", solve)
            raise KeyboardInterrupt
        return solve(self, values)

    monkeypatch.setattr(PathFits, "solve", interrupted)
    with pytest.raises(KeyboardInterrupt):
        search.fit(X, y, checkpoint_id="level")
    resumed = search.fit(X, y, checkpoint_id="level")
    np.testing.assert_array_equal(
        resumed.cv_results_["mean_test_score"], at_once.cv_results_["mean_test_score"]
    )


def test_saved_search_is_the_same_and_names_the_code_that_it_lacks():
    model, X, y, _ = CASES["softmax"]
    frame = pd.DataFrame(X, columns=list("abcdef"))
    search = sp.PathCV(model, cv=KFold(3), scoring=lambda fitted, X, y: fitted.score(X, y)).fit(frame, y)
    search.save(file := io.BytesIO())
    loaded = sp.load(io.BytesIO(file.getvalue()))
    np.testing.assert_equal(loaded.cv_results_, search.cv_results_)
    np.testing.assert_array_equal(loaded.predict_proba(frame), search.predict_proba(frame))
    assert loaded.best_params_ == search.best_params_ and loaded.feature_names_in_.tolist() == list("abcdef")
    with pytest.raises(ValueError, match="was not saved"):
        loaded.score(frame, y)


def test_pipeline_progress_bar_and_plot(capsys):
    model, X, y, _ = CASES["lasso"]
    search = sp.PathCV(model, VALUES, verbose=True)
    assert make_pipeline(StandardScaler(), search).fit(X, y).score(X, y) > 0.5
    assert "3/3" in capsys.readouterr().err
    frame = pd.DataFrame(X, columns=["$a$", "_b", *"cdef"])
    top, bottom = sp.plot_path(search.fit(frame, y), axes=Figure().subplots(2))
    np.testing.assert_allclose(top.lines[0].get_ydata(), search.cv_results_["mean_test_score"][[1, 2, 0]])
    assert {text.get_text() for text in bottom.get_legend().get_texts()} == set(frame.columns)


@pytest.mark.parametrize("model", [sp.SGDClassifier(loss="log_loss"), sp.LinearSVC()], ids=str)
def test_binary_sweep_takes_few_more_calls_than_one_fit(model):
    X, y = problem(sp.SGDClassifier, 20_000, 30)
    model, calls = clone(model).set_params(device="cuda"), []
    for work in (model, sp.PathCV(model, np.logspace(-1, -6, 10))):
        with counting() as tally:
            work.fit(X, y)
        calls.append(tally.calls)
    assert calls[1] <= 6 * calls[0]


def test_folds_that_fall_short_give_one_warning():
    X, y = scipy.sparse.random_array((300, 900), density=0.02, rng=0), np.arange(300) % 2
    with pytest.warns(ConvergenceWarning, match="a fold fell short") as caught:
        sp.PathCV(sp.LinearSVC(penalty="l1", max_iter=1, tol=1e-12), [10.0, 100.0], refit=False).fit(X, y)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("search", "message"),
    [
        (sp.PathCV(StandardScaler()), "four models"),
        (sp.PathCV(sp.SGDClassifier(penalty=None)), "nothing for PathCV to tune"),
        (sp.PathCV(sp.SGDClassifier(tol=None)), "neither tol=None"),
        (sp.PathCV(sp.LinearSVC(), [1, -1]), "each a positive number"),
        (sp.PathCV(sp.LinearSVC(), []), "values must be"),
        (sp.PathCV(sp.LinearSVC(), scoring=["accuracy", "f1"]), "refit must be one of"),
        (sp.PathCV(sp.LinearSVC(), cv=[(np.flatnonzero(BINARY[1]), [0])]), "fold 0 hold only"),
    ],
)
def test_bad_settings_are_named(search, message):
    with pytest.raises((ValueError, TypeError), match=message):
        search.fit(*BINARY)
