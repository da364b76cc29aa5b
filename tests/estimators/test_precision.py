"""Predictions on float32 data keep the precision that the model needs."""

import numpy as np
import pytest
import scipy.sparse
from sklearn.metrics import get_scorer
from support import CLASSIFIERS, ESTIMATORS, REGRESSORS, host, problem

import seraplot as sp


def single(kind, **settings):
    X, y = problem(kind, n=20_000, **settings)
    return X.astype(np.float32), y


def scores(model, X):
    return host(getattr(model, "decision_function", model.predict)(X))


def assert_resolved(model, X, given):
    exact = X.astype(float) @ model.coef_.T.astype(float) + model.intercept_
    assert np.median(abs(scores(model, given) - exact)) <= 1e-3 * exact.std()


@pytest.mark.parametrize("kind", REGRESSORS)
@pytest.mark.parametrize(("unit", "offset"), [(1, 1.7e9), (1e-8, 1), (1e-12, 1e-4), (1e9, 1e17)])
def test_target_far_from_zero(kind, unit, offset, place, tmp_path):
    X, y = single(kind, noise=0.1)
    y, settings = unit * y + offset, {"epsilon": 0.1 * unit, "c": unit} if kind is sp.LinearSVR else {}
    kind(**settings).fit(place(X), y).save(tmp_path / "model")
    model = sp.load(tmp_path / "model")
    assert model.coef_.dtype == np.float32 and model.score(place(X), y) > 0.98
    assert_resolved(model, X, place(X))


def test_stream_whose_target_is_far_from_zero():
    X, y = single(sp.SGDRegressor, noise=0.1)
    model = sp.SGDRegressor()
    for start in range(0, len(y), 1000):
        model.partial_fit(X[start : start + 1000], y[start : start + 1000] + 1.7e9)
    assert model.score(X, y + 1.7e9) > 0.98


@pytest.mark.parametrize("kind", ESTIMATORS)
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_columns_whose_large_terms_cancel(kind, fit_intercept, form):
    X, y = single(kind)
    X = X + np.float32(1e5)
    assert_resolved(kind(fit_intercept=fit_intercept).fit(form(X), y), X, form(X))


def test_scores_that_barely_leave_the_intercept():
    X, y = single(sp.SGDClassifier)
    assert_resolved(sp.SGDClassifier(loss="log_loss", alpha=1e7, tol=1e-12).fit(X, y), X, X)


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_ordinary_scores_stay_float32(kind, place, tmp_path):
    X, y = single(kind, classes=3)
    kind().fit(place(X), y if kind in CLASSIFIERS else y + 100).save(tmp_path / "model")
    assert scores(sp.load(tmp_path / "model"), place(X)).dtype == np.float32


@pytest.mark.parametrize("loss", ["log_loss", "modified_huber"])
@pytest.mark.parametrize("classes", [2, 5])
def test_probabilities_of_float32_tensors_sum_to_one(loss, classes):
    torch = pytest.importorskip("torch")
    X, y = map(torch.tensor, single(sp.SGDClassifier, classes=classes))
    model = sp.SGDClassifier(loss=loss).fit(X, y)
    np.testing.assert_allclose(model.predict_proba(X).sum(axis=1), 1, rtol=1e-14)
    assert get_scorer("neg_log_loss")(model, X, y) > -np.log(classes)
