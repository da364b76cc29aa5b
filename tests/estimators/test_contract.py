import inspect

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.metrics import accuracy_score, r2_score
from support import CLASSIFIERS, ESTIMATORS, REGRESSORS, SVMS, problem

import seraplot as sp

SHARED = {"max_iter": 1000, "tol": 1e-3, "fit_intercept": True}
POSITIONAL = {
    sp.SGDClassifier: {"loss": "hinge", "alpha": 1e-4, **SHARED, "eta0": 1.0},
    sp.SGDRegressor: {"loss": "squared_error", "alpha": 1e-4, **SHARED, "eta0": 0.01, "epsilon": 0.1},
    sp.LinearSVC: {"c": 1.0, **SHARED, "tol": 1e-4},
    sp.LinearSVR: {"c": 1.0, "epsilon": 0.1, **SHARED, "tol": 1e-4},
}


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_positional_parameters(kind):
    parameters = inspect.signature(kind).parameters.values()
    assert [(p.name, p.default) for p in parameters if p.kind != p.KEYWORD_ONLY] == list(
        POSITIONAL[kind].items()
    )


def test_first_programs(place):
    X = np.random.default_rng(0).normal(size=(1000, 10))
    placed, y, t = place(X), (X[:, 0] - X[:, 1] > 0).astype(int), X[:, 0] * 2 - 1
    assert sp.SGDClassifier(loss="hinge", alpha=1e-4, eta0=0.1).fit(placed, y).score(placed, y) > 0.98
    assert (
        sp.SGDRegressor(loss="squared_error", alpha=1e-4, eta0=0.01).fit(placed, t).score(placed, t) > 0.999
    )
    assert tuple(sp.LinearSVC(c=1.0).fit(placed, y).decision_function(place(X[:3])).shape) == (3,)
    assert sp.LinearSVR(c=1.0, epsilon=0.05).fit(placed, t).score(placed, t) > 0.999


@pytest.mark.parametrize("kind", SVMS)
def test_upper_case_c_is_explained(kind):
    with pytest.raises(TypeError, match="lower case"):
        kind(C=1.0)
    with pytest.raises(ValueError, match="lower case"):
        kind().set_params(C=1.0)
    assert kind(c=2).fit(*problem(kind)).set_params(c=3).C_ == 2


@pytest.mark.parametrize("kind", ESTIMATORS)
@pytest.mark.parametrize("classes", [2, 4])
def test_attributes_and_lists(kind, classes):
    X, y = problem(kind, classes=classes)
    model, lists = kind().fit(X, y), kind(output_type="list").fit(X, y)
    is_single = kind in REGRESSORS or classes == 2
    assert model.coef_.shape == ((6,) if is_single else (4, 6))
    assert type(model.intercept_) is float if is_single else model.intercept_.shape == (4,)
    assert (model.device_, model.n_features_in_, len(model.history_)) == ("cpu", 6, model.n_iter_)
    assert (lists.coef_, lists.intercept_) == (model.coef_.tolist(), np.asarray(model.intercept_).tolist())
    assert lists.predict(X) == model.predict(X).tolist()
    assert lists.score(X, y) == model.score(X, y)
    scores = model.predict(X) if kind in REGRESSORS else model.decision_function(X)
    np.testing.assert_allclose(scores, X @ model.coef_.T + model.intercept_)
    if kind in CLASSIFIERS:
        assert (lists.classes_, lists.decision_function(X)) == (list(range(classes)), scores.tolist())
    assert not np.any(kind(fit_intercept=False).fit(X, y).intercept_)


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_score_is_accuracy_or_r2(kind):
    X, y = problem(kind, classes=3)
    model, weights = kind().fit(X, y), np.linspace(0, 2, len(y))
    metric = accuracy_score if kind in CLASSIFIERS else r2_score
    assert model.score(X, y, weights) == pytest.approx(metric(y, model.predict(X), sample_weight=weights))


@pytest.mark.parametrize("kind", CLASSIFIERS)
@pytest.mark.parametrize(
    "labels",
    [[7, 3], [3, 7], [-5, 2, 90], ["b", "a"], [True, False], [2.0, -1.0], np.array(["x", "y", "z"], object)]
    + [
        np.array([2**63 + 1, 2**63], np.uint64),
        np.array(["2020-01-02", "2020-01-01"], "M8[D]"),
        [b"p", b"q"],
    ],
)
def test_labels_keep_their_type_and_order(kind, labels):
    X = np.eye(len(labels))
    model = kind().fit(X, labels)
    assert model.classes_.tolist() == sorted(np.asarray(labels).tolist())
    assert model.predict(X).dtype == np.asarray(labels).dtype
    assert model.predict(X).tolist() == np.asarray(labels).tolist()
    assert model.score(X, labels) == 1
    if len(labels) == 2:
        assert ((model.decision_function(X) > 0) == (np.asarray(labels) == model.classes_[1])).all()


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_unfitted(kind, tmp_path):
    assert not hasattr(kind(), "coef_")
    for call in (
        lambda m: m.predict([[1.0]]),
        lambda m: m.score([[1.0]], [1]),
        lambda m: m.save(tmp_path / "m"),
    ):
        with pytest.raises(NotFittedError):
            call(kind())
