import numpy as np
import pytest
import scipy.sparse
from conic import distances
from sklearn.linear_model import LassoLars, QuantileRegressor
from support import REGRESSORS, SVM_LOSSES, blobs, methods_of, objective, problem, softmax

import seraplot as sp


@pytest.mark.parametrize(("kind", "loss"), SVM_LOSSES)
@pytest.mark.parametrize("penalty", ["l1", "elasticnet"])
def test_svm_under_l1_is_proven_with_exact_zeros(kind, loss, penalty, place):
    X, y = problem(kind, 120, 4, classes=3)
    X = np.column_stack([X, 0.1 * np.random.default_rng(1).normal(size=(len(X), 8))])
    model = kind(c=0.2, loss=loss, penalty=penalty, l1_ratio=0.7).fit(place(X), y)
    assert distances(model, X, y).max() <= model.dual_gap_ <= 1e-4
    assert (model.coef_ == 0).sum() >= 5


@pytest.mark.parametrize("kind", REGRESSORS)
@pytest.mark.parametrize("quantile", [0.02, 0.5, 0.9])
@pytest.mark.parametrize("shape", [(400, 5), (40, 60)])
def test_quantile_matches_the_linear_programme(kind, quantile, shape, place):
    X, y = problem(kind, *shape)
    X, y, weights = X * np.logspace(0, 2, shape[1]) + 5, 100 * y, 1.0 + np.arange(len(y)) % 3
    peer = QuantileRegressor(quantile=quantile, alpha=0.01).fit(X, y, weights)
    strength = {"alpha": 0.01} if kind is sp.SGDRegressor else {"c": 100 / weights.sum()}
    model = kind(loss="quantile", quantile=quantile, penalty="l1", **strength).fit(
        place(X), y, sample_weight=weights
    )
    best = objective(model, X, y, weights, at=(peer.coef_, peer.intercept_))
    assert -1e-7 <= 1 - best / objective(model, X, y, weights) <= model.dual_gap_ <= model.tol


@pytest.mark.parametrize("kind", REGRESSORS)
@pytest.mark.parametrize("quantile", [0.01, 0.3, 0.95])
@pytest.mark.parametrize("form", ["tall", "sparse"])
def test_quantile_leaves_its_share_of_the_targets_below(kind, quantile, form):
    X, y = problem(kind, 40_000, 8) if form == "tall" else problem(kind, 6000, 300, density=0.02)
    model = kind(loss="quantile", quantile=quantile).fit(
        X if form == "tall" else scipy.sparse.csr_array(X), y
    )
    residuals = y - model.predict(X)
    assert np.mean(residuals < -0.01) - 0.005 <= quantile <= np.mean(residuals < 0.01) + 0.005


def test_quantile_streams():
    X, y = problem(sp.SGDRegressor, 20_000)
    stream = sp.SGDRegressor(loss="quantile", quantile=0.8)
    for rows in np.array_split(np.arange(len(y)), 40):
        stream.partial_fit(X[rows], y[rows])
    assert np.mean(y < stream.predict(X)) == pytest.approx(0.8, abs=0.03)


def test_default_lasso_on_correlated_columns_has_the_coefficients_of_the_optimum():
    X, y = problem(sp.SGDRegressor, 5000, 6)
    X = X + 30 * X[:, :1]
    exact = LassoLars(0.01).fit(X, y)
    np.testing.assert_allclose(
        sp.SGDRegressor(penalty="l1", alpha=0.01).fit(X, y).coef_, exact.coef_, atol=1e-6
    )


@pytest.mark.parametrize("loss", ["squared_error", "log_loss", "squared_hinge"])
def test_wide_l1_is_solved_on_a_set_of_columns(loss, place):
    kind = sp.SGDRegressor if loss == "squared_error" else sp.SGDClassifier
    X, y = problem(kind, 40, 620)
    model = kind(loss=loss, penalty="l1", alpha=0.05).fit(place(X), y)
    assert methods_of(model) == {"column set"}
    assert_optimal_signs(model, X, y)


def test_classes_share_a_set_of_sparse_columns(place_sparse):
    X, y = blobs(90, 900, 5, 1.0)
    X = X * (X > 2)
    model = softmax(penalty="l1", alpha=0.01).fit(place_sparse(X), y)
    slopes = (model.predict_proba(X) - np.eye(5)[y]).T @ X / len(y)
    assert methods_of(model) == {"column set"} and abs(slopes).max() <= 1.03 * model.alpha


def assert_optimal_signs(model, X, y):
    """No slope of the loss passes the threshold, and those of the support meet it, as far as tol asks."""
    f, t = X @ model.coef_ + model.intercept_, 2.0 * y - 1
    duals = {
        "squared_error": y - f,
        "log_loss": t / (1 + np.exp(t * f)),
        "squared_hinge": 2 * t * np.maximum(1 - t * f, 0),
    }
    shares = duals[model.loss] @ X / len(y) / model.alpha
    assert (
        abs(shares).max() <= 1 + 2 * model.tol**0.5
        and (shares * np.sign(model.coef_))[model.coef_ != 0].min() >= 0.9
    )
