import numpy as np
import pytest
from scipy.optimize import lsq_linear
from sklearn.exceptions import ConvergenceWarning
from support import SVM_LOSSES, SVMS, assert_same_objective, objective, optimum, problem, targets

import seraplot as sp
from seraplot.solvers.svm import near_margin, solver, updates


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


@pytest.mark.parametrize("method", ["sweeps", "newton", "interior", "careful"])
@pytest.mark.parametrize(("kind", "loss"), SVM_LOSSES)
@pytest.mark.parametrize("shape", [(200, 8), (25, 40)])
def test_each_block_update_solves_the_problem_alone(method, kind, loss, shape, place, monkeypatch):
    monkeypatch.setattr(updates, "methods_for", lambda *_: [method])
    monkeypatch.setattr(solver, "_PRIMAL_ROWS", np.inf)
    X, y = problem(kind, *shape)
    X, y = X[np.argsort(y)] + 2, np.sort(y)
    tol = 1e-3 if method == "sweeps" else 1e-4  # a first-order method, here with nothing to hand over to
    assert_proven(kind(c=0.3, loss=loss, tol=tol).fit(place(X), y), X, y)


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


@pytest.mark.parametrize("kind", SVMS)
def test_blocks_near_the_margin_agree_with_one_block_of_all_rows(kind, monkeypatch):
    X, y = problem(kind, n=20_000, p=8, classes=4)
    weights = np.random.default_rng(0).integers(0, 3, len(y))
    blocked = kind().fit(X, y, weights)
    monkeypatch.setattr(solver, "_iterations", solver.all_rows_iterations)
    assert_same_objective(blocked, kind().fit(X, y, weights), X, y, weights)


@pytest.mark.parametrize("kind", SVMS)
@pytest.mark.parametrize("shape", [(20_000, 4), (1000, 200)])
def test_blocks_too_small_for_the_margin_still_converge(kind, shape, monkeypatch):
    X, y = problem(kind, *shape, classes=3)
    expected = kind().fit(X, y)
    monkeypatch.setattr(near_margin, "_GATHERED_ENTRIES", {False: 400})
    monkeypatch.setattr(near_margin, "_GATHERED_SHARE", 0)
    monkeypatch.setattr(solver, "is_in_one_place", lambda _: False)
    assert_same_objective(kind().fit(X, y), expected, X, y)


@pytest.mark.parametrize("n", [500, 30_000])
def test_optimum_at_w_zero(n):
    X = np.random.default_rng(0).normal(size=(n, 30))
    y = np.arange(n) % 10 == 0
    model = sp.LinearSVC().fit(X, y)
    assert objective(model, X, y) <= 2 * y.sum() * (1 + 1e-4)


def test_intercept_is_not_penalised():
    model = sp.LinearSVC().fit([[99], [101]], [0, 1])
    assert (model.coef_[0], model.intercept_) == pytest.approx((1, -100), rel=1e-3)


@pytest.mark.parametrize(("kind", "loss"), SVM_LOSSES[:3])
def test_unfinished_fit_warns_with_a_true_gap(kind, loss):
    X, y = problem(kind)
    with pytest.warns(ConvergenceWarning, match="relative gap of .*max_iter=1"):
        model = kind(max_iter=1, tol=1e-9, loss=loss).fit(X, y)
    assert model.n_iter_ == 1
    assert 1 - optimum(model, X, y) / objective(model, X, y) <= model.dual_gap_ <= 1


def test_tolerance_below_float32_warns():
    X, y = problem(sp.LinearSVC)
    with pytest.warns(ConvergenceWarning, match="float32"):
        assert sp.LinearSVC(tol=1e-10).fit(X.astype(np.float32), y).dual_gap_ < 1e-6


def test_tall_data_that_the_first_guess_fits_exactly():
    X = 1e4 * np.random.default_rng(0).normal(size=(5000, 1)).astype(np.float32)
    assert sp.LinearSVR().fit(X, 1e-4 * X[:, 0]).score(X, 1e-4 * X[:, 0]) > 0.99
