import numpy as np
import pytest
from scipy.optimize import lsq_linear
from support import SVM_LOSSES, SVMS, objective, optimum, problem, targets

import seraplot as sp


def assert_proven(model, X, y, weights=None):
    value = objective(model, X, y, weights)
    assert model.dual_gap_ <= model.tol
    assert value - optimum(model, X, y, weights) <= model.dual_gap_ * value + 1e-9


@pytest.mark.parametrize(("kind", "loss"), SVM_LOSSES)
@pytest.mark.parametrize("shape", [(200, 5), (30, 80)])
def test_matches_an_outside_solver(kind, loss, shape, place):
    X, y = problem(kind, *shape, classes=3)
    weights = np.random.default_rng(1).uniform(0.2, 3, len(y))
    assert_proven(kind(c=0.7, loss=loss).fit(place(X), place(y), place(weights)), X, y, weights)


@pytest.mark.parametrize(("kind", "loss"), SVM_LOSSES)
@pytest.mark.parametrize("shape", [(1500, 40), (300, 5000)])
def test_sparse_matches_an_outside_solver(kind, loss, shape, place_sparse):
    X, y = problem(kind, *shape, density=0.05)
    assert_proven(kind(c=0.1, loss=loss).fit(place_sparse(X), y), X, y)


@pytest.mark.parametrize("kind", SVMS)
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_kkt_conditions_hold_on_tall_data(kind, fit_intercept, place):
    """Rows off the kinks fix their multipliers. Those on them must find theirs inside the box."""
    X, y = problem(kind, n=70_000, p=5)
    model = kind(c=0.05, tol=1e-11, fit_intercept=fit_intercept).fit(place(X), y)
    t, f = targets(model, y)[:, 0], X @ model.coef_ + model.intercept_
    excess, sign = (1 - t * f, t) if kind is sp.LinearSVC else (abs(t - f) - model.epsilon, np.sign(t - f))
    on_kink, A = abs(excess) < 1e-5, np.column_stack([X, np.full(len(X), float(fit_intercept))])
    missing = np.append(model.coef_, 0) - model.c * (sign * (excess > 0) * ~on_kink) @ A
    assert on_kink.sum() < 20
    assert lsq_linear((A * sign[:, None])[on_kink].T, missing, bounds=(0, model.c)).cost < 1e-6
    assert fit_intercept or model.intercept_ == 0.0


@pytest.mark.parametrize("n", [500, 30_000])
def test_optimum_at_w_zero(n):
    X = np.random.default_rng(0).normal(size=(n, 30))
    y = np.arange(n) % 10 == 0
    model = sp.LinearSVC().fit(X, y)
    assert objective(model, X, y) <= 2 * y.sum() * (1 + 1e-4)


def test_intercept_is_not_penalised():
    model = sp.LinearSVC().fit([[99], [101]], [0, 1])
    assert (model.coef_[0], model.intercept_) == pytest.approx((1, -100), rel=1e-3)


def test_tall_data_that_the_first_guess_fits_exactly():
    X = 1e4 * np.random.default_rng(0).normal(size=(5000, 1)).astype(np.float32)
    assert abs(sp.LinearSVR().fit(X, 1e-4 * X[:, 0]).predict(X) - 1e-4 * X[:, 0]).max() < 0.101
