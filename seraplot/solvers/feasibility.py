"""How dual variables reach an `Xᵀβ` that a penalty without curvature allows, at little cost to their bound.

Each variable moves in proportion to its room in the box, as in `balance`.
"""

import math
from dataclasses import replace

from seraplot.backend.base import TINY, Array
from seraplot.backend.matrix import stacked
from seraplot.data.dataset import RowState
from seraplot.data.partition import Partition
from seraplot.data.source import Source
from seraplot.objectives.losses import Loss
from seraplot.objectives.penalty import soft_threshold
from seraplot.solvers import moments
from seraplot.solvers.moments import Moments, Request
from seraplot.solvers.preconditioner import Preconditioner
from seraplot.solvers.problem import EPS, Model, Problem


def beyond_round_off(
    problem: Problem, v: Array, dual_squares: Array, columns: slice | Array = slice(None)
) -> Array:
    """`Xᵀβ` less what float64 sums may be wrong by, where `cost · Σ s u²` is `dual_squares` (K,).

    With no penalty a dual point needs `Xᵀβ = 0`, which can hold only so far. A strongly convex penalty
    needs no such allowance, and gets none.
    """
    if problem.penalty.is_strongly_convex:
        return v
    # Σ |xᵢ βᵢ| is bounded by Cauchy-Schwarz, and the errors of n additions add up like a random walk.
    sizes = problem.backend.xp.sqrt(
        dual_squares[:, None] * problem.backend.select(problem.columns.squares(), columns)
    )
    return soft_threshold(problem.backend, v, (EPS[False] * (8 + math.sqrt(problem.data.n_rows))) * sizes)


def settled_on_heavy_columns(problem: Problem, model: Model, duals: RowState, heavy: Array) -> RowState:
    """The duals, moved so that `Xᵀβ` is a subgradient of the penalty on the `heavy` columns.

    Such a column magnifies the least error in the duals far past an L1 threshold, which would void the bound.
    """
    data, backend, penalty = problem.data, problem.backend, problem.penalty
    w, request = (
        backend.select(model.w, heavy),
        Request(cost=problem.cost, is_centred=problem.fit_intercept, is_full=True),
    )
    for _ in range(2):  # the second time takes up round-off and clipping
        found = moments.measured(data, _room_moments, request, problem.loss, duals, heavy)
        inverse = Preconditioner(data, found, penalty, problem.fit_intercept, TINY)
        v, total, squares = (
            problem.cost * part for part in data.sum(_heavy_sums, problem.loss, duals, heavy)
        )
        residual = penalty.subgradient(backend, w, penalty.gradient(w) - inverse.centred(v, total))
        dw = inverse.solve(-beyond_round_off(problem, residual, 0.25 * squares, heavy))
        duals = data.apply(_moved, problem.loss, duals, heavy, Model(dw, inverse.intercept_move(dw, total)))
    return duals


def _heavy_part(partition: Partition, heavy: Array) -> Partition:
    if (key := ("heavy", *partition.backend.to_host(heavy).tolist())) not in partition.cache:
        wide = partition.backend.xp.float64
        X = stacked(partition.source.over_chunks(lambda X, _: X.columns(heavy).astype(wide)))
        partition.cache[key] = Source(X, partition.backend, wide)
    return replace(partition, source=partition.cache[key])


def _room_moments(partition: Partition, request: Request, loss: Loss, duals: Array, heavy: Array) -> Moments:
    room = loss.room(partition.backend, loss.projected(partition.backend, duals, partition.targets()))
    return moments.measure(_heavy_part(partition, heavy), partition.weighted(room), request)


def _heavy_sums(partition: Partition, loss: Loss, duals: Array, heavy: Array) -> tuple[Array, ...]:
    u = loss.projected(partition.backend, duals, partition.targets())
    v = _heavy_part(partition, heavy).source.rmatvec(partition.weighted(u))
    return v, partition.row_sums(u), partition.row_sums(u * u)


def _moved(partition: Partition, loss: Loss, duals: Array, heavy: Array, direction: Model) -> Array:
    u = loss.projected(partition.backend, duals, partition.targets())
    return u - loss.room(partition.backend, u) * direction.scores(_heavy_part(partition, heavy).source.matrix)
