"""L1 and elastic net on wide data, where Newton steps alone would take hundreds of epochs."""

import numpy as np
import pytest
import scipy.sparse
from sklearn.linear_model import ElasticNet
from support import lasso_optimum, objective, problem

import seraplot as sp
from benchmarks.counting import TALLY, counting
from seraplot.solvers.sgd import hard_margin, primal_dual

KINKED = [(sp.SGDClassifier, "hinge"), (sp.SGDRegressor, "epsilon_insensitive")]


@pytest.fixture
def gaps(monkeypatch):
    """The gap that each call of the method proves. The test must reach it."""
    found = []

    def recorded(*args):
        model, gap = primal_dual.primal_dual(*args)
        found.append(gap.max())
        return model, gap

    monkeypatch.setattr(hard_margin, "primal_dual", recorded)
    yield found
    assert found and max(found) <= 4e-3


def check_against_the_linear_programme(model, X, y, placed, gaps, weights=None):
    model.set_params(penalty="l1", max_iter=10).fit(placed, y, sample_weight=weights)
    assert 1 - lasso_optimum(model, X, y, weights) / objective(model, X, y, weights) <= gaps[0] + 1e-6
    assert (model.coef_ == 0).mean() > 0.6


@pytest.mark.parametrize(("kind", "loss"), KINKED)
def test_dense(kind, loss, place, gaps):
    X, y = problem(kind, n=24, p=210)
    check_against_the_linear_programme(kind(loss=loss, alpha=0.05), X, y, place(X), gaps)


@pytest.mark.parametrize(("kind", "loss"), KINKED)
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_sparse_weighted_classes(kind, loss, fit_intercept, place_sparse, gaps):
    X, y = problem(kind, n=150, p=600, classes=3, density=0.03)
    model, weights = kind(loss=loss, fit_intercept=fit_intercept), np.arange(len(y)) % 4.0
    check_against_the_linear_programme(model, X, y, place_sparse(X), gaps, weights)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_constant_empty_and_offset_columns(dtype, gaps):
    X, y = problem(sp.SGDClassifier, n=100, p=700)
    X = np.column_stack([X + 5, np.full(len(X), 0.7), np.zeros(len(X))]).astype(dtype)
    check_against_the_linear_programme(sp.SGDClassifier(), X.astype(float), y, X, gaps)


@pytest.mark.parametrize(("l1_ratio", "unit"), [(1.0, 1.0), (1.0, 1e6), (0.15, 1.0)])
def test_squared_error_matches_elastic_net(l1_ratio, unit, gaps):
    X, y = problem(sp.SGDRegressor, n=60, p=400)
    settings = {"alpha": 1e-3 * unit, "l1_ratio": l1_ratio}
    model = sp.SGDRegressor(penalty="elasticnet", max_iter=10, **settings).fit(X, unit * y)
    peer = ElasticNet(**settings, tol=1e-7, max_iter=10**6).fit(X, unit * y)
    least = objective(model, X, unit * y, at=(peer.coef_, peer.intercept_))
    assert objective(model, X, unit * y) <= 1.005 * least


def test_one_host_read_for_each_cycle(monkeypatch, gaps):
    X, y = problem(sp.SGDClassifier, n=150, p=600, density=0.03)
    cycle, reads = primal_dual._Saddle.cycle, set()

    def counted(*args):
        before, result = TALLY.reads, cycle(*args)
        reads.add(TALLY.reads - before)
        return result

    monkeypatch.setattr(primal_dual._Saddle, "cycle", counted)
    with counting():
        sp.SGDClassifier(penalty="elasticnet", device="cuda").fit(scipy.sparse.csr_array(X), y)
    assert reads == {1}
