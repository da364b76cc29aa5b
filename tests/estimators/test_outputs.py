"""The softmax, several labels and several targets, as users meet them."""

import io

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from conic import distances
from scipy.special import expit
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import accuracy_score, r2_score
from support import CLASSIFIERS, REGRESSORS, blobs, columns_problem, host, objective, promise, softmax

import seraplot as sp

X, Y = blobs(400, 5, 4, 1.0)
SHAPES = {
    "softmax": (softmax(), X, Y),
    "labels": (sp.SGDClassifier(loss="log_loss"), *columns_problem(sp.SGDClassifier)),
    "svm labels": (sp.LinearSVC(), *columns_problem(sp.LinearSVC)),
    "targets": (sp.SGDRegressor(), *columns_problem(sp.SGDRegressor)),
    "svm targets": (sp.LinearSVR(), *columns_problem(sp.LinearSVR)),
}
every_shape = pytest.mark.parametrize(("model", "X", "y"), SHAPES.values(), ids=SHAPES)


def test_softmax_is_logistic_regression(place):
    weights = 1.0 + np.arange(len(Y)) % 3
    peer = LogisticRegression(C=0.5, tol=1e-10, max_iter=1000).fit(X, Y, weights)
    model = softmax(alpha=1 / (0.5 * weights.sum()), tol=1e-12).fit(place(X), Y, sample_weight=weights)
    np.testing.assert_allclose(model.coef_, peer.coef_, atol=1e-4)
    np.testing.assert_allclose(model.intercept_, peer.intercept_, atol=1e-4)
    np.testing.assert_allclose(host(model.predict_proba(place(X))), peer.predict_proba(X), atol=1e-4)
    assert np.isfinite(model.predict_log_proba(1e4 * X)).all()


def test_softmax_of_two_classes_is_the_binary_model():
    binary, model = sp.SGDClassifier(loss="log_loss").fit(X, Y > 1), softmax().fit(X, Y > 1)
    np.testing.assert_array_equal(model.coef_, binary.coef_, strict=True)
    np.testing.assert_array_equal(model.predict_proba(X), binary.predict_proba(X))


def test_softmax_finds_classes_that_no_line_parts_from_the_rest():
    stripes = np.c_[Y + np.random.default_rng(0).random(len(Y)), X[:, 0]]
    assert softmax().fit(stripes, Y).score(stripes, Y) > 0.95


def test_softmax_takes_the_textbook_steps():
    settings = {"batch_size": 1, "precondition": False, "average": False, "shuffle": False}
    model = softmax(eta0=0.01, alpha=0.1, max_iter=1, tol=None, **settings).fit(X, Y)
    w, b = np.zeros((4, 5)), np.zeros(4)
    for t, (x, label) in enumerate(zip(X, Y, strict=True)):
        w *= 1 - 0.1 * (step := 0.01 / (1 + 0.1 * t))
        slope = np.exp(w @ x + b) / np.exp(w @ x + b).sum() - (np.arange(4) == label)
        w, b = w - step * np.outer(slope, x), b - step * slope
    np.testing.assert_allclose(model.coef_, w)


@pytest.mark.parametrize("kind", REGRESSORS)
def test_each_target_has_its_own_unit_and_proof(kind, place):
    X, y = columns_problem(kind)
    y = np.c_[y * [1e-3, 1, 1e4] + [0, 1.7e9, 0], np.full(len(y), 7.0)]
    model = kind(epsilon=0.0) if kind is sp.LinearSVR else kind()
    model.fit(place(X), place(y))
    assert distances(model, X, y).max() <= model.dual_gap_ <= promise(model)
    assert model.coef_.shape == (4, X.shape[1]) and model.intercept_.shape == (4,)
    predicted, weights = host(model.predict(place(X))), np.linspace(0, 1, len(y))
    np.testing.assert_allclose(predicted[:, 3], 7)
    assert model.score(X, y * [1, 1, 1, 2] + X[:, :1], weights) == pytest.approx(
        r2_score(y * [1, 1, 1, 2] + X[:, :1], predicted, sample_weight=weights)
    )


def test_targets_match_ridge():
    X, y = columns_problem(sp.SGDRegressor)
    model, peer = sp.SGDRegressor(alpha=0.1).fit(X, y), Ridge(0.1 * len(y)).fit(X, y)
    np.testing.assert_allclose(model.predict(X), peer.predict(X), strict=True)


@pytest.mark.parametrize("kind", CLASSIFIERS)
@pytest.mark.parametrize("count", [2, 12])
def test_each_label_is_its_own_binary_problem(kind, count, place):
    X, y = columns_problem(kind, count=count)
    model = kind().fit(place(X), place(y))
    assert distances(model, X, y).max() <= model.dual_gap_ <= promise(model)
    predicted, weights = host(model.predict(place(X))), np.linspace(0, 1, len(y))
    np.testing.assert_array_equal(predicted, (model.decision_function(X) > 0).astype(int), strict=True)
    assert predicted.shape == y.shape and model.classes_.tolist() == list(range(count))
    assert model.score(X, y, weights) == pytest.approx(accuracy_score(y, predicted, sample_weight=weights))


@pytest.mark.parametrize("model", [sp.LinearSVC(), sp.SGDClassifier(loss="log_loss", tol=0)], ids=str)
@pytest.mark.parametrize("count", [1, 12])
def test_label_that_never_or_always_occurs_is_predicted_so(model, count):
    X, y = columns_problem(sp.LinearSVC, count=count)
    y = np.c_[y, np.zeros(len(y), int), np.ones(len(y), int)]
    assert (clone(model).fit(X, y).predict(1e3 * X)[:, -2:] == [0, 1]).all()


def test_label_probabilities_are_each_labels_own():
    model, X, y = SHAPES["labels"]
    model = clone(model).fit(X, y)
    np.testing.assert_allclose(model.predict_proba(X), expit(model.decision_function(X)))
    np.testing.assert_allclose(model.predict_log_proba(X), np.log(model.predict_proba(X)), atol=1e-15)


@pytest.mark.parametrize("kind", CLASSIFIERS + REGRESSORS)
@pytest.mark.parametrize(
    "form",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        scipy.sparse.coo_matrix,
        scipy.sparse.csc_array,
        pd.DataFrame,
        lambda y: pd.DataFrame(y).astype({0: "Int64", 1: bool}),
        lambda y: y.astype(bool),
        lambda y: y.astype(np.float32),
    ],
)
def test_any_form_of_y_gives_the_same_model(kind, form):
    X, y = columns_problem(sp.LinearSVC, count=12)
    model, clean = kind().fit(X, form(y)), kind().fit(X, y)
    np.testing.assert_allclose(model.coef_, clean.coef_, atol=1e-9)
    assert model.score(X, form(y)) == pytest.approx(clean.score(X, y))


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_sparse_labels_beside_any_x(kind, place_sparse, place):
    X, y = columns_problem(kind, count=12)
    for rows, labels in ((place_sparse(X), place_sparse(y * 1.0)), (place(X), scipy.sparse.csr_array(y))):
        model = kind().fit(rows, labels)
        assert distances(model, X, y).max() <= model.dual_gap_ <= promise(model)
        assert model.score(rows, labels) == pytest.approx(accuracy_score(y, model.predict(X)))


@every_shape
@pytest.mark.parametrize("form", ["float32", "sparse", "mapped"])
def test_any_form_of_x(model, X, y, form, tmp_path):
    X, weights = X.astype(np.float32 if form == "float32" else float), np.arange(len(y)) % 3.0
    np.save(tmp_path / "X.npy", X)
    rows = {"float32": X, "sparse": scipy.sparse.csr_array(X), "mapped": np.load(tmp_path / "X.npy", "r")}[
        form
    ]
    model = clone(model).fit(rows, y, sample_weight=weights)
    assert distances(model, X, y, weights).max() <= model.dual_gap_ <= promise(model)
    np.testing.assert_allclose(model.predict(rows), model.predict(X.astype(float)), atol=1e-4)


@every_shape
def test_warm_start_from_the_optimum_has_little_to_do(model, X, y):
    model = clone(model).set_params(warm_start=True, tol=1e-9).fit(X, y)
    cold, best = model.history_[-1]["passes"], objective(model, X, y)
    model.set_params(tol=1e-3).fit(X, y)
    assert model.history_[-1]["passes"] <= cold and objective(model, X, y) <= best * (1 + 1e-9)


@every_shape
def test_saved_model_is_the_same(model, X, y):
    (model := clone(model).fit(X, y)).save(file := io.BytesIO())
    loaded = sp.load(io.BytesIO(file.getvalue()))
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X), strict=True)
    assert loaded.get_params() == model.get_params() and loaded.score(X, y) == model.score(X, y)


@pytest.mark.parametrize("shape", ["softmax", "labels", "targets"])
def test_stream_ends_near_the_optimum_and_survives_a_file(shape, place):
    model = SHAPES[shape][0]
    X, y = blobs(6000, 5, 4, 1.0) if shape == "softmax" else columns_problem(type(model), n=6000)
    stream, first = clone(model), {"classes": range(4)} if shape == "softmax" else {}
    for start in range(0, len(y), 300):
        stream.partial_fit(place(X[start : start + 300]), y[start : start + 300], **first).save(
            file := io.BytesIO()
        )
        stream = sp.load(io.BytesIO(file.getvalue()))
    assert objective(stream, X, y) <= 1.03 * objective(clone(model).fit(X, y), X, y)


@pytest.mark.parametrize("shape", ["softmax", "labels", "targets"])
def test_early_stopping_scores_as_score_does(shape):
    model = clone(SHAPES[shape][0]).set_params(early_stopping=True, validation_fraction=0.5)
    X, y = blobs(6000, 5, 4, 1.0) if shape == "softmax" else columns_problem(type(model), n=6000)
    assert model.fit(X, y).history_[-1]["validation_score"] == pytest.approx(model.score(X, y), abs=0.03)


def spoilt(y, value):
    y = y.astype(type(value))
    y[7, 1] = value
    return y


@pytest.mark.parametrize(
    ("shape", "spoil", "message"),
    [
        ("labels", lambda y: spoilt(y, 2), "each 0 or 1, but y holds 2 at row 7, column 1"),
        ("labels", lambda y: scipy.sparse.csr_array(spoilt(y, 0.5)), "holds 0.5 at row 7, column 1"),
        ("labels", lambda y: spoilt(y, np.nan), "holds nan at row 7, column 1"),
        ("labels", lambda y: y.astype(str), "must hold numbers.*text"),
        ("labels", lambda y: [[0, 1], [1]] * (len(y) // 2), "same length.*MultiLabelBinarizer"),
        ("labels", lambda y: y[1:], "inconsistent numbers of samples"),
        ("targets", lambda y: spoilt(y, np.inf), "y contains infinity at row 7, column 1"),
        ("targets", lambda y: spoilt(y, 1j), "Complex"),
        ("targets", lambda y: np.ma.masked_greater(y, 0), "masked"),
        ("targets", lambda y: y[:, :, None], "has shape"),
        ("softmax", lambda y: np.eye(4)[y], "one class for each row.*argmax"),
    ],
)
def test_bad_y_is_named_and_the_model_is_kept(shape, spoil, message):
    model, X, y = SHAPES[shape]
    before = (model := clone(model).fit(X, y)).coef_.copy()
    with pytest.raises(ValueError, match=message):
        model.fit(X, spoil(y))
    np.testing.assert_array_equal(model.coef_, before)


@pytest.mark.parametrize("shape", ["labels", "targets"])
@pytest.mark.parametrize("method", ["fit", "partial_fit", "score"])
@pytest.mark.parametrize("columns", [0, slice(2)])
def test_y_of_another_width_is_refused(shape, method, columns):
    model, X, y = SHAPES[shape]
    with pytest.raises(ValueError, match="y has [12] columns?, but the model was fitted on 3"):
        getattr(clone(model).set_params(warm_start=True).fit(X, y), method)(X, y[:, columns])


def test_settings_that_do_not_go_with_the_problem_are_refused():
    with pytest.raises(ValueError, match="needs loss='log_loss'"):
        sp.SGDClassifier(multi_class="multinomial").fit(X, Y)
    with pytest.raises(ValueError, match="class_weight needs one class for each row"):
        sp.LinearSVC(class_weight="balanced").fit(*columns_problem(sp.LinearSVC))


def test_refit_on_classes_forgets_the_labels():
    assert sp.LinearSVC().fit(*columns_problem(sp.LinearSVC)).fit(X, Y).predict(X).shape == Y.shape


@every_shape
def test_columns_that_no_row_uses_change_nothing(model, X, y, place_sparse):
    wide, used = np.zeros((len(X), 500)), 7 + 61 * np.arange(X.shape[1])
    wide[:, used] = X
    model = clone(model).set_params(warm_start=True)
    for _ in range(2):
        model.fit(place_sparse(wide), y)
    scores = model.decision_function if hasattr(model, "classes_") else model.predict
    np.testing.assert_allclose(host(scores(place_sparse(wide[:2]))), scores(wide[:2]))
    assert np.count_nonzero(model.coef_) == model.coef_[:, used].size
    gap, model.coef_ = model.dual_gap_, model.coef_[:, used]
    assert distances(model, X, y).max() <= gap
