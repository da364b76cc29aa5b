"""Each method alone, under the driver, judged by the conic solver."""

from functools import partial

import numpy as np
import pytest
import scipy.sparse
from conic import distances
from support import SGD_LOSSES, SVM_LOSSES, SVMS, fit_by, lasso_optimum, methods_of, objective, problem

import seraplot as sp
from seraplot.backend.matrix import Csr, Dense
from seraplot.solvers.methods.dual_gradient import DualGradient
from seraplot.solvers.methods.interior import Interior
from seraplot.solvers.methods.newton import Newton
from seraplot.solvers.methods.primal_dual import PrimalDual
from seraplot.solvers.methods.subsample import Subsample
from seraplot.solvers.methods.sweeps import Sweeps
from seraplot.solvers.methods.working_set import WorkingSet
from seraplot.solvers.plan import solve_part
from seraplot.solvers.traits import Role

METHODS = {
    "sweeps": Sweeps(),
    "newton": Newton(),
    "interior": Interior(),
    "refined": Interior(is_refined=True),
}
METHODS["primal-dual"] = PrimalDual()
TALL = [Subsample(partial(solve_part, Role.SAMPLE)), WorkingSet(partial(solve_part, Role.WORKING_SET))]
PIECEWISE = [(kind, loss) for kind, loss in SGD_LOSSES if loss != "log_loss"]
KINKED = [(sp.SGDClassifier, "hinge"), (sp.SGDRegressor, "epsilon_insensitive")]


def assert_proven(model, X, y, weights=None):
    assert distances(model, X, y, weights).max() <= model.dual_gap_ <= model.tol


@pytest.mark.parametrize("method", list(METHODS)[:4])
@pytest.mark.parametrize(("kind", "loss"), SVM_LOSSES)
@pytest.mark.parametrize("shape", [(200, 8), (25, 40)])
def test_each_method_solves_an_svm(method, kind, loss, shape, place):
    X, y = problem(kind, *shape, classes=3)
    X, y, weights = X[np.argsort(y)] + 2, np.sort(y), np.arange(len(y)) % 3.0
    tol = 1e-3 if method == "sweeps" else 1e-4  # a first-order method, here with nothing to hand over to
    assert_proven(
        fit_by([METHODS[method]], kind(c=0.3, loss=loss, tol=tol), place(X), y, weights), X, y, weights
    )


@pytest.mark.parametrize("has_kernel", [False, True])
@pytest.mark.parametrize(("kind", "loss"), SVM_LOSSES)
@pytest.mark.parametrize(("shape", "c"), [((200, 8), 0.01), ((25, 60), 10.0)])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_dual_gradient_solves_a_well_conditioned_svm(has_kernel, kind, loss, shape, c, fit_intercept, place):
    X, y = problem(kind, *shape, classes=3)
    model, weights = kind(c=c, loss=loss, fit_intercept=fit_intercept), np.arange(len(y)) % 3.0
    assert_proven(fit_by([DualGradient(1000, has_kernel)], model, place(X), y, weights), X, y, weights)


def test_dual_gradient_gives_way_on_a_stiff_problem_and_to_a_tight_tol():
    X, y = problem(sp.LinearSVC, 200, 8)
    for model in (sp.LinearSVC(c=1e4), sp.LinearSVC(c=0.01, tol=1e-9)):
        assert_proven(fit_by([DualGradient(40, False), Interior()], model, X, y), X, y)
        assert methods_of(model) == {"dual gradient", "interior"} and model.history_[-1]["passes"] < 200


def test_sweeps_finish_nearly_square_data_that_is_separable():
    X, y = problem(sp.LinearSVC, 800, 480)
    assert fit_by([Sweeps()], sp.LinearSVC(max_iter=8), X, y).dual_gap_ <= 1e-4


@pytest.mark.parametrize("rare", [0, 1])
@pytest.mark.parametrize("count", [12, 300])
def test_a_rare_class_among_heavy_tails_is_solved_on_a_list(rare, count):
    rng, is_rare = np.random.default_rng(0), np.arange(60_000) < count
    X = np.exp(
        1.5 * rng.normal(size=(2, 20))[1 * is_rare]
        + rng.normal(size=(60_000, 20)) * rng.uniform(0.3, 2.5, 20)
    )
    model = sp.LinearSVC().fit(X, is_rare == rare)
    assert methods_of(model) == {"stacked"} and model.history_[-1]["passes"] < 40 and model.dual_gap_ <= 1e-4


@pytest.mark.parametrize("method", list(METHODS)[1:])
@pytest.mark.parametrize(("kind", "loss"), PIECEWISE)
@pytest.mark.parametrize("penalty", ["l1", "elasticnet"])
def test_each_method_solves_l1_with_exact_zeros(method, kind, loss, penalty, place):
    X, y = problem(kind, 120, 4)
    X = np.column_stack([X, 0.1 * np.random.default_rng(1).normal(size=(len(X), 8))])
    model = kind(loss=loss, penalty=penalty, alpha=0.03, l1_ratio=0.7)
    assert_proven(fit_by([METHODS[method]], model, place(X), y), X, y)
    assert (model.coef_ == 0).sum() >= 5


@pytest.mark.parametrize("method", ["newton", "interior"])
@pytest.mark.parametrize(("kind", "loss"), PIECEWISE)
def test_each_method_solves_without_a_penalty(method, kind, loss):
    X, y = problem(kind, 300, 4)
    X = np.column_stack([X, X[:, 0], np.zeros(len(X)), np.full(len(X), 3.0)])
    assert_proven(fit_by([METHODS[method]], kind(loss=loss, penalty=None), X, y), X, y)


@pytest.mark.parametrize(("kind", "loss"), KINKED)
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_wide_sparse_l1_matches_the_linear_programme(kind, loss, fit_intercept, place_sparse):
    X, y = problem(kind, n=150, p=600, classes=3, density=0.03)
    model, weights = kind(loss=loss, penalty="l1", fit_intercept=fit_intercept), np.arange(len(y)) % 4.0
    fit_by([PrimalDual()], model, place_sparse(X), y, weights)
    assert 1 - lasso_optimum(model, X, y, weights) / objective(model, X, y, weights) <= model.dual_gap_
    assert (model.coef_ == 0).mean() > 0.6


@pytest.mark.parametrize(("kind", "loss"), KINKED)
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("decades", [0, 4])
@pytest.mark.parametrize("is_refined", [False, True])
def test_interior_point_on_wide_l1_in_mixed_units(kind, loss, fit_intercept, decades, is_refined, place):
    X, y = problem(kind, n=30, p=150, classes=3)
    X = X * 10 ** np.random.default_rng(0).uniform(-decades, decades, X.shape[1])
    model = kind(loss=loss, penalty="l1", alpha=1e-2, fit_intercept=fit_intercept)
    assert_proven(fit_by([Interior(is_refined)], model, place(X), y), X, y)
    assert ((model.coef_ != 0).sum(axis=-1) <= len(X)).all()  # a vertex of the linear programme


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_primal_dual_with_constant_empty_and_offset_columns(dtype):
    X, y = problem(sp.SGDClassifier, n=100, p=700)
    X = np.column_stack([X + 5, np.full(len(X), 0.7), np.zeros(len(X))]).astype(dtype)
    model = fit_by([PrimalDual()], sp.SGDClassifier(penalty="l1"), X, y)
    assert 1 - lasso_optimum(model, X.astype(float), y) / objective(model, X, y) <= model.dual_gap_


@pytest.mark.parametrize(("kind", "loss"), [*KINKED, SVM_LOSSES[0], SVM_LOSSES[2]])
def test_working_sets_prove_the_whole(kind, loss, place):
    X, y = problem(kind, n=50_000, p=4, classes=3)
    weights = np.random.default_rng(0).integers(0, 3, len(y))
    model = kind(loss=loss, **({} if kind in SVMS else {"penalty": "l1"}))
    fit_by(TALL, model, place(X), y, weights)
    assert_proven(model, X, y, weights)


@pytest.mark.parametrize("kind", SVMS)
def test_sparse_working_sets(kind, place_sparse):
    X, y = problem(kind, n=50_000, p=20, density=0.3)
    assert_proven(fit_by(TALL, kind(), place_sparse(X), y), X, y)


@pytest.mark.parametrize(
    ("model", "shape", "density", "expected"),
    [
        (sp.LinearSVC(), (300, 6), 1, {"interior"}),
        (sp.LinearSVC(), (3000, 3000), 0.01, {"coordinate"}),
        (sp.LinearSVR(), (50_000, 10), 1, {"subsample", "working set"}),
        (sp.SGDClassifier(loss="log_loss"), (20_000, 10), 1, {"minibatch", "newton"}),
        (sp.SGDClassifier(loss="log_loss"), (500, 10), 1, {"newton"}),
        (sp.SGDRegressor(), (20_000, 10), 1, {"normal equations"}),
        (sp.LinearSVC(c=1e-3), (600, 500), 1, {"dual gradient"}),
        (sp.SGDClassifier(penalty="elasticnet"), (500, 2000), 0.02, {"minibatch", "primal-dual"}),
    ],
)
def test_plan_and_its_count_of_passes(model, shape, density, expected, monkeypatch):
    """A pass has up to two products, and neither the set-up nor a dense copy is counted."""
    X, y = problem(type(model), *shape, density=density)
    X, entries = X if density == 1 else scipy.sparse.csr_array(X), []
    for kind in (Dense, Csr):
        for name in ("_scores", "_rmatvec"):
            product = getattr(kind, name)
            monkeypatch.setattr(
                kind, name, lambda M, v, product=product: entries.append(M.stored) or product(M, v)
            )
    assert methods_of(model.fit(X, y)) == expected
    assert sum(entries) / X.size <= 2.5 * model.history_[-1]["passes"] + 10
