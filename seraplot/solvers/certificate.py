"""The duality gap: the only thing that ends a fit. docs/maths.md derives it.

Any dual variables u in the loss's box, with `Σ sᵢ uᵢ = 0` if there is an intercept, prove that

    optimum ≥ cost · Σ sᵢ conjugate(uᵢ) − penalty*(Xᵀβ),   where β = cost · s · u.

Nothing here trusts the method that offered them.
"""

from dataclasses import dataclass

import numpy as np

from seraplot.backend.base import TINY, Array
from seraplot.backend.matrix import Matrix
from seraplot.data.dataset import RowState, row_pass
from seraplot.data.partition import Partition
from seraplot.objectives.losses import Loss
from seraplot.solvers.feasibility import Balance, balance, beyond_round_off, settled_on_heavy_columns
from seraplot.solvers.problem import EPS, Model, Problem
from seraplot.solvers.scoring import evaluate


@dataclass(frozen=True)
class Bound:
    """A lower bound on each output's optimum, and `‖β‖₁`, which its round-off is in proportion to."""

    value: np.ndarray
    dual_norm: np.ndarray


@dataclass(frozen=True)
class Certificate:
    model: Model  # as it was scored, in the precision of X
    scores: RowState
    objective: np.ndarray
    bound: Bound | None


def certify(problem: Problem, model: Model, duals: RowState | None = None) -> Certificate:
    """One pass: the objective of `model`, and the bound that `duals` (K, n) prove once made feasible."""
    data, backend, xp = problem.data, problem.backend, problem.backend.xp
    loss, penalty, cost = problem.loss, problem.penalty, problem.cost
    if data.is_single:
        model = Model(backend.floats(xp.astype(model.w, xp.float32)), model.b)
    if duals is None:
        return Certificate(model, *evaluate(data, loss, penalty, cost, model), None)

    if not penalty.is_ridge and (heavy := problem.columns.heavy) is not None:
        duals = settled_on_heavy_columns(problem, model, duals, heavy)
    shares = balance(problem, duals) if problem.fit_intercept else None
    scores, (v, sums) = data.update(_score_with_duals, loss, model, duals, shares)
    v, sums = cost * v, cost * sums
    losses, row_terms, pairing, dual_norm, dual_squares = (sums[i, :] for i in range(5))
    # `Σ β f = v·w` is an identity, so what is left of it is a sample of the round-off in v and in f.
    error = xp.abs(pairing - backend.dots(v, model.w))
    if not penalty.is_strongly_convex:
        exact, v = v, beyond_round_off(problem, v, dual_squares)
        error = error + backend.dots(xp.abs(exact - v), xp.abs(model.w))
    objective, bound, dual_norm = backend.read(
        losses + penalty.value(backend, model.w),
        penalty.dual_objective(backend, row_terms, v) - error,
        dual_norm,
    )
    return Certificate(model, scores, objective, Bound(bound, dual_norm))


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
    squares, b = backend.read(backend.dots(model.w, model.w), model.b)
    error = eps * np.sqrt(squares) * problem.row_length  # of a score
    if (error * (dual_norm + curvature * error) > negligible).any():
        squares = backend.dots(model.w * model.w, problem.columns.squares())
        error = eps * np.sqrt(backend.to_host(squares) / problem.total_cost)
    return error * (dual_norm + curvature * error) + EPS[False] * (abs(b) * dual_norm + 4 * objective)


def _score_with_duals(
    partition: Partition, loss: Loss, model: Model, duals: Array, shares: Balance | None
) -> tuple[Array, tuple[Array, Array]]:
    backend, xp = partition.backend, partition.backend.xp

    def score(X: Matrix, rows: slice) -> tuple[Array, tuple[Array, Array]]:
        f, t = model.scores(X), partition.targets(rows)
        u = loss.projected(backend, duals[:, rows], t)
        u = shares.applied(backend, loss, u) if shares else u
        beta = partition.weighted(u, rows)
        sums = [
            partition.row_sums(loss.value(backend, f, t), rows),
            partition.row_sums(loss.conjugate(backend, u, t), rows),
            backend.dots(beta, f),
            xp.sum(xp.abs(beta), axis=1),
            backend.dots(beta, u),
        ]
        return f, (X.rmatvec(beta), backend.stack(sums))

    return row_pass(partition, score)
