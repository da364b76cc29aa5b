"""The methods that share their work across outputs, and the softmax's proof, judged by the conic solver."""

import numpy as np
import pytest
import scipy.sparse
from conic import distances
from drawn import draw
from sklearn.base import clone
from sklearn.datasets import load_digits
from support import blobs, fit_by, methods_of, objective, problem, softmax

import seraplot as sp
from seraplot.backend import memory
from seraplot.solvers import balance, softmax_system
from seraplot.solvers.duals import Implied
from seraplot.solvers.method import Method, Step
from seraplot.solvers.methods import lists
from seraplot.solvers.methods.normal_equations import NormalEquations
from seraplot.solvers.methods.quasi_newton import QuasiNewton
from seraplot.solvers.methods.softmax_newton import SoftmaxNewton
from seraplot.solvers.methods.stacked import Stacked
from seraplot.solvers.problem import Model

PENALTIES = ["l2", "l1", "elasticnet", None]


def assert_proven(model, X, y, weights=None):
    assert distances(model, X, y, weights).max() <= model.dual_gap_ <= model.tol


@pytest.mark.parametrize("seed", [*range(20, 70), 506, 562, 1590, 1661])
def test_drawn_fit_is_within_its_gap(seed):
    drawn = draw(seed, 20_000 if seed > 100 else 2000, has_many=True)
    assert not drawn.fit(), drawn
    assert drawn.distance() <= drawn.model.dual_gap_ <= drawn.model.tol, drawn


def test_the_judge_sees_a_softmax_that_is_slightly_off():
    X, y = problem(sp.SGDClassifier, classes=4)
    model = softmax(tol=1e-7).fit(X, y)
    assert distances(model, X, y).max() < 1e-7
    model.intercept_ = model.intercept_ + [0.3, 0, 0, 0]
    assert distances(model, X, y).max() > 1e-3


@pytest.mark.parametrize("method", [QuasiNewton(), SoftmaxNewton()], ids=type)
@pytest.mark.parametrize("penalty", PENALTIES[:3])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_each_method_solves_the_softmax(method, penalty, fit_intercept, place):
    X, y = problem(sp.SGDClassifier, 200, 5, classes=4)
    X, weights = X + 1, np.arange(len(y)) % 3.0
    model = softmax(penalty=penalty, alpha=1e-2, fit_intercept=fit_intercept)
    assert_proven(fit_by([method], model, place(X), y, weights), X, y, weights)
    assert (model.coef_ == 0).any() or penalty != "l1"


@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("holds_all", [True, False])
def test_softmax_newton_without_its_whole_hessian(penalty, holds_all, place_sparse, monkeypatch):
    monkeypatch.setattr(softmax_system, "has_exact_hessian", lambda data: False)
    if not holds_all:
        monkeypatch.setattr(memory, "held_outputs", lambda *_: 1)
    X, y = problem(sp.SGDClassifier, 300, 6, classes=4, density=0.5, noise=1)
    X = X * np.logspace(0, 2, 6)
    assert_proven(fit_by([SoftmaxNewton()], softmax(penalty=penalty), place_sparse(X), y), X, y)


class Offering(Method):
    """Offers one model, with the duals that it implies."""

    name, is_lean = "offering", True

    def __init__(self, w, b):
        self.model = Model(w, b)

    def step(self, problem, start, goal):
        return Step(self.model, {}, duals=Implied(self.model))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("error", [0.02, 0.3, 3])
@pytest.mark.parametrize("has_room", [True, False])
def test_a_softmax_with_wrong_intercepts_proves_no_more_than_is_true(error, has_room, monkeypatch):
    X, y = blobs(300, 4, 6, 2.0)
    best = softmax(alpha=1e-2, tol=1e-10).fit(X, y)
    if not has_room:  # for a matrix over the pairs of classes
        monkeypatch.setattr(balance, "workspace", lambda: 0)
    offer = Offering(best.coef_, best.intercept_ + error * np.arange(6) % (2 * error))
    model = fit_by([offer], softmax(alpha=1e-2, max_iter=1, tol=1e-9), X, y)
    excess = 1 - objective(best, X, y) / objective(model, X, y)
    assert 0 < excess <= model.dual_gap_ and (error > 0.1 or model.dual_gap_ < 0.1)


@pytest.mark.parametrize(
    "model",
    [
        sp.SGDClassifier(loss="log_loss"),
        sp.SGDClassifier(loss="modified_huber", penalty="l1", alpha=1e-2),
        sp.LinearSVC(loss="squared_hinge", c=0.1, fit_intercept=False),
    ],
    ids=str,
)
@pytest.mark.parametrize("shape", [(400, 8), (40, 300)])
def test_quasi_newton_solves_each_class(model, shape, place):
    X, y = blobs(*shape, 5, 3 / shape[1] ** 0.5)
    X, weights = X / shape[1] ** 0.5, 1 + np.arange(len(y)) % 3.0
    assert_proven(fit_by([QuasiNewton()], clone(model), place(X), y, weights), X, y, weights)


MARGINS = [
    sp.LinearSVC(),
    sp.LinearSVC(loss="squared_hinge"),
    sp.SGDClassifier(loss="modified_huber", alpha=1e-3),
]


@pytest.mark.parametrize("model", MARGINS, ids=str)
@pytest.mark.parametrize("shape", [(500, 6), (100, 120)], ids=["interior point", "gradient steps"])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_stack_solves_each_class(model, shape, fit_intercept, place):
    X, y = blobs(*shape, 14, 1.5, is_even=True)
    model, weights = clone(model).set_params(fit_intercept=fit_intercept), 1.0 * (np.arange(len(y)) % 5 > 0)
    assert_proven(fit_by([Stacked()], model, place(X), y, weights), X, y, weights)


@pytest.mark.parametrize("model", MARGINS, ids=str)
def test_stack_of_sparse_rows_of_which_some_are_empty(model, place_sparse):
    X, y = blobs(300, 200, 15, 1.0, is_even=True)
    X = X * (X > 2.5) * (np.arange(300) % 7 > 0)[:, None] / 5
    assert_proven(model := fit_by([Stacked()], clone(model), place_sparse(X), y), X, y)


def test_lists_become_all_the_rows_where_all_are_support_vectors(place_sparse, monkeypatch):
    X = scipy.sparse.random_array((900, 3000), density=0.005, rng=0).toarray()
    shared, stack = [], lists.SharedStack
    monkeypatch.setattr(lists, "SharedStack", lambda rows: shared.append(rows) or stack(rows))
    y = np.arange(900) % 9
    model = fit_by([Stacked()], sp.LinearSVC(), place_sparse(X), y)
    apart = [objective(one.fit(X, y == k), X, y == k) for k, one in enumerate([sp.LinearSVC()] * 9)]
    assert shared and objective(model, X, y) == pytest.approx(sum(apart), rel=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_hard_margins_of_single_rows_are_proven_in_one_iteration(dtype):
    X, y = blobs(120, 300, 100, 1.0)
    model = sp.LinearSVC().fit(X.astype(dtype), y)
    assert model.n_iter_ == 1 and methods_of(model) == {"stacked"} and model.dual_gap_ <= 1e-4


@pytest.mark.parametrize("spread", [0, 0.3])
def test_classes_that_overlap_take_few_passes(spread):
    X, y = blobs(6000, 24, 60, spread)
    model = sp.LinearSVC().fit(X, y)
    assert model.dual_gap_ <= 1e-4 and model.history_[-1]["passes"] < 40


def test_common_classes_leave_the_stack_to_the_rare_ones():
    X, y = blobs(3000, 10, 40, 1.0)
    X, y = X + (y < 16)[:, None], np.maximum(y, 15)
    assert_proven(model := sp.LinearSVC().fit(X, y), X, y)
    assert "stacked" in methods_of(model) and len(methods_of(model)) > 1


@pytest.mark.parametrize("shape", [(200, 8), (20, 50)])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_normal_equations_solve_all_targets_at_once(shape, fit_intercept, place):
    rng = np.random.default_rng(0)
    X, weights = rng.normal(3, 1, shape), np.arange(shape[0]) % 3.0
    Y = X[:, :3] * [1e-3, 1, 1e3] + rng.normal(size=(len(X), 3))
    model = sp.SGDRegressor(alpha=1e-2, tol=1e-9, fit_intercept=fit_intercept)
    assert_proven(fit_by([NormalEquations()], model, place(X), Y, weights), X, Y, weights)


@pytest.mark.parametrize(
    "model", [sp.LinearSVC(), sp.SGDClassifier(penalty="l1"), sp.SGDClassifier(loss="log_loss")], ids=str
)
def test_outputs_take_turns_where_their_rows_cannot_all_be_held(model, monkeypatch):
    X, y = load_digits(return_X_y=True)
    X, y = X[:600, 20:40], y[:600] % 6
    at_once = clone(model).fit(X, y)
    monkeypatch.setattr(memory, "held_outputs", lambda *_: 2)
    assert_proven(in_turns := clone(model).fit(X, y), X, y)
    assert in_turns.n_iter_ <= at_once.n_iter_ + 3


def test_a_softmax_of_all_but_one_class_is_solved_to_round_off():
    X, y = blobs(50, 2, 3, 5.0)
    weights = np.array([1e3, 1e-4, 1e-4])[y]
    assert softmax(alpha=1 / weights.sum(), tol=0).fit(20 * X, y, sample_weight=weights).dual_gap_ < 1e-8
