"""The duality gap: the only thing that ends a fit. docs/maths.md derives it.

Any dual variables u in the loss's box, with `Σ sᵢ uᵢ = 0` if there is an intercept, prove that

    optimum ≥ cost · Σ sᵢ conjugate(uᵢ) − penalty*(Xᵀβ),   where β = cost · s · u.

Nothing here trusts the method that offered them.
"""

from dataclasses import dataclass

import numpy as np

from seraplot.backend.base import TINY, Array, Backend, Terms
from seraplot.backend.matrix import Matrix
from seraplot.data.dataset import RowState
from seraplot.data.partition import Partition
from seraplot.objectives.losses import Loss
from seraplot.solvers.balance import Balance, balance
from seraplot.solvers.duals import Duals, Implied, in_box, offered
from seraplot.solvers.feasibility import beyond_round_off, settled_on_heavy_columns
from seraplot.solvers.problem import EPS, Model, Problem
from seraplot.solvers.scoring import evaluate, scoring_pass


@dataclass(frozen=True)
class Bound:
    """A lower bound on each output's optimum, and `‖β‖₁`, which its round-off is in proportion to."""

    value: np.ndarray
    dual_norm: np.ndarray


@dataclass(frozen=True)
class Certificate:
    model: Model  # as it was scored, in the precision of X
    scores: RowState | None
    objective: np.ndarray
    bound: Bound | None


def certify(
    problem: Problem, model: Model, duals: Duals | None = None, keeps_scores: bool = False, tol: float = 0.0
) -> Certificate:
    """The objective of `model`, and the bound that `duals` prove once made feasible.

    No pass is spent on a bound that is already within `tol`.
    """
    data, backend, xp = problem.data, problem.backend, problem.backend.xp
    loss, penalty, cost = problem.loss, problem.penalty, problem.cost
    is_own = isinstance(duals, Implied) and duals.model is model and duals.direction is None
    if not problem.fit_intercept:
        model = Model(model.w, 0.0 * model.b + 0.0)
    if data.is_single:
        model = Model(backend.floats(xp.astype(model.w, xp.float32)), model.b)
    if duals is None:
        return Certificate(model, *evaluate(data, loss, penalty, cost, model, keeps_scores), None)
    duals = Implied(model) if is_own else duals

    if isinstance(duals, RowState) and not penalty.is_ridge and (heavy := problem.columns.heavy) is not None:
        duals = settled_on_heavy_columns(problem, model, duals, heavy)
    move = balance(problem, duals) if problem.fit_intercept else None
    while True:
        scores, (v, sums, excess) = data.update(
            _score_with_duals, loss, model, duals, is_own, move, keeps_scores
        )
        if not (move and (better := move.completed(problem, duals, excess, sums[3, :]))):
            break
        move = better
    v, sums = backend.scaled(v, cost), backend.scaled(sums, cost)
    losses, row_terms, pairing, dual_norm, dual_squares = (sums[i, :] for i in range(5))
    # `Σ β f = v·w` is an identity, so what is left of it is a sample of the round-off in v and in f.
    error = xp.abs(pairing - loss.pooled(backend, backend.dots(v, model.w)))
    if not penalty.is_strongly_convex:
        exact, v = v, beyond_round_off(problem, v, dual_squares)
        error = error + loss.pooled(backend, backend.dots(xp.abs(exact - v), xp.abs(model.w)))
    v = loss.flat(backend, v)
    objective, bound, dual_norm = backend.read(
        losses + loss.pooled(backend, penalty.value(backend, model.w)),
        penalty.dual_objective(backend, row_terms, v) - error,
        dual_norm,
    )
    if (
        loss.is_unclipped
        and not penalty.is_smooth
        and (bound < objective - tol * problem.scale(objective)).any()
    ):
        # Such a conjugate is curved, so scaled duals keep far more of it than their share.
        row_terms = data.sum(_scaled_terms, loss, duals, move, penalty.dual_scale(backend, v)[:, None])
        bound = np.fmax(bound, backend.to_host(cost * row_terms - error))
        problem.work.passes += 0.5
    return Certificate(model, scores if keeps_scores else None, objective, Bound(bound, dual_norm))


def round_off(
    problem: Problem, model: Model, objective: np.ndarray, dual_norm: np.ndarray, negligible: np.ndarray
) -> np.ndarray:
    """What round-off may add to a gap: each score is uncertain by eps times its terms, and counts `|βᵢ|`.

    The terms are bounded by `‖w‖ ‖x‖`, or column by column where that is not `negligible`.
    """
    backend, eps = problem.backend, EPS[problem.data.is_single]
    # A row with no dual variable counts to second order, or once the error takes it past a kink.
    curvature = problem.total_cost * (problem.loss.cap if problem.loss.has_kinks else 1.0)
    curvature = curvature / (problem.residual_size(objective) + TINY if problem.loss.has_kinks else 1.0)

    def largest(values: np.ndarray) -> np.ndarray:
        return values.reshape(len(objective), -1).max(axis=1)

    squares, b = map(largest, abs(backend.read(backend.dots(model.w, model.w), model.b)))
    # A classifier's constant model is valued from the shares of its classes, which are uncertain by eps.
    # So is the sum of a row's probabilities, however small its loss.
    of_shares = (problem.loss.classifies & (squares == 0)) * (1 + b) + problem.loss.is_joint
    terms = b * dual_norm + 4 * objective + problem.total_cost * of_shares
    error = eps * np.sqrt(squares) * problem.row_length  # of a score
    if (error * (dual_norm + curvature * error) > negligible).any():
        squares = backend.dots(model.w * model.w, problem.columns.squares())
        error = eps * np.sqrt(largest(backend.to_host(squares)) / problem.total_cost)
    return error * (dual_norm + curvature * error) + EPS[False] * terms


def _scaled_terms(
    partition: Partition, loss: Loss, duals: Array | Implied, move: Balance | None, scale: Array
) -> Array:
    backend = partition.backend

    def sums(X: Matrix, rows: slice) -> Array:
        u = in_box(backend, loss, duals, X, rows, t := partition.targets(rows))
        u = move.applied(backend, loss, u, t) if move else u
        return partition.row_sums(loss.conjugate(backend, scale * u, t), rows)

    return partition.sum_over_chunks(sums)


def _score_with_duals(
    partition: Partition,
    loss: Loss,
    model: Model,
    duals: Array | Implied,
    is_own: bool,
    move: Balance | None,
    keeps_scores: bool,
) -> tuple[Array, tuple[Array, Array, Array]]:
    """With `is_own` the duals are those that the model's own scores imply."""
    backend, is_implied = partition.backend, isinstance(duals, Implied)

    def sums(X: Matrix, rows: slice, f: Array) -> tuple[Array, Array, Array]:
        t = partition.targets(rows)
        u = None if is_own else offered(backend, loss, duals, X, rows, t)
        args = loss, move, is_implied, f, t, u, partition.weights_at(rows)
        if not loss.is_joint:
            (beta,), totals = backend.reduced(_dual_terms, *args)
            return X.rmatvec(beta), totals[:-1, :], totals[-1, :]
        (beta,), terms = _dual_terms(backend, *args)  # which sums over the classes, and so is no one kernel
        *totals, excess = backend.totals(terms)
        return X.rmatvec(beta), backend.stack([loss.pooled(backend, own) for own in totals]), excess

    return scoring_pass(partition, model, keeps_scores, sums)


def _dual_terms(
    backend: Backend,
    loss: Loss,
    move: Balance | None,
    is_in_box: bool,
    f: Array,
    t: Array,
    u: Array,
    weights: Array,
) -> Terms:
    if u is None:
        values, u = loss.value_and_dual(backend, f, t)
    else:
        values, u = loss.value(backend, f, t), u if is_in_box else loss.projected(backend, u, t)
    u = move.applied(backend, loss, u, t) if move else u
    beta = u if weights is None else u * weights
    of_duals = [(beta, f), (backend.xp.abs(beta), None), (beta, u), (beta, None)]
    return (beta,), [(values, weights), (loss.conjugate(backend, u, t), weights), *of_duals]
