"""Moves that make dual variables sum to zero, as a free intercept demands, at little cost to their bound."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from seraplot.backend.base import TINY, Array, Backend, Terms
from seraplot.backend.matrix import Matrix
from seraplot.backend.memory import workspace
from seraplot.data.partition import Partition
from seraplot.objectives.losses import Loss
from seraplot.objectives.softmax import Softmax
from seraplot.solvers.duals import Duals, Implied, Listed, in_box, offered
from seraplot.solvers.problem import Problem

# As shares of a class's weight or of the duals' size: the excess that is round-off, and the ridge that
# keeps the shifts finite.
_ROUND_OFF, _RIDGE = 1e-12, 1e-16


class Balance(ABC):
    @abstractmethod
    def applied(self, backend: Backend, loss: Loss, u: Array, t: Array) -> Array: ...

    def completed(self, problem: Problem, duals: Duals, excess: Array, size: Array) -> "Balance | None":
        """A better move, if the duals' sum `excess` (K,) is beyond the round-off of their `size`."""
        return None


def balance(problem: Problem, duals: Duals) -> Balance:
    """For `duals` once they are projected onto the box."""
    if problem.loss.is_quadratic and isinstance(duals, Implied) and not problem.data.is_single:
        return _Unmoved()
    return _measured(problem, duals)


def _measured(problem: Problem, duals: Duals) -> Balance:
    backend = problem.backend
    if problem.loss.is_joint:
        excess, overlaps = problem.data.sum(_class_sums, problem.loss, duals)
        shifts = intercept_solver(problem, overlaps)(excess[None, :])
        return _Shifts(shifts.T)
    excess, room, size = backend.to_host(problem.data.sum(_room_sums, problem.loss, duals))
    has_room = abs(excess) <= room
    of_room = backend.asarray((has_room * excess / (room + TINY))[:, None])
    if has_room.all():
        return _Shares(of_room)
    return _Shares(of_room, backend.asarray((~has_room * 2 * excess / (size + abs(excess) + TINY))[:, None]))


def class_overlaps(partition: Partition, p: Array, rows: slice) -> Array:
    """`Σ s p pᵀ` of probabilities (K, m), or where that is too large to hold, `Σ s p (1 − p)`."""
    weighted = partition.weighted(p, rows)
    return (
        weighted @ p.T if 32 * p.shape[0] ** 2 <= workspace() else partition.backend.dots(weighted, 1.0 - p)
    )


def intercept_solver(problem: Problem, overlaps: Array) -> Callable[[Array], Array]:
    """Solves with the softmax's Hessian in b, for right sides (1, K), given the `class_overlaps`."""
    backend, ridge = problem.backend, problem.backend.asarray(_RIDGE * _masses(problem))
    if overlaps.ndim == 1:
        return lambda right: right / (overlaps + ridge)
    eye = backend.eye(overlaps.shape[0])
    overlaps = overlaps * (1.0 - eye)
    # The diagonal is taken from the rest, since `Σ s p − Σ s p²` cancels where a model is sure.
    diagonal = backend.xp.sum(overlaps, axis=1) + ridge
    # A shift of all classes alike changes nothing, so curvature along it spoils no solution.
    common = diagonal[:, None] * (diagonal / backend.xp.sum(diagonal))
    return backend.solver(((1.0 + 1e-15) * diagonal * eye - overlaps + common)[None, ...])


@dataclass(frozen=True)
class _Unmoved(Balance):
    """Saves a pass where the residuals of a solved system sum to zero as they are."""

    def applied(self, backend: Backend, loss: Loss, u: Array, t: Array) -> Array:
        return u

    def completed(self, problem: Problem, duals: Duals, excess: Array, size: Array) -> Balance | None:
        is_balanced = problem.backend.xp.all(problem.backend.xp.abs(excess) <= _ROUND_OFF * size)
        return None if bool(is_balanced) else _measured(problem, duals)


@dataclass(frozen=True)
class _Shares(Balance):
    """A share (K, 1) of each variable's room in the box, or else of each variable of the heavier sign.

    Rows with room lie on the margin, where a move costs the bound nothing to first order.
    """

    of_room: Array
    of_side: Array = None

    def applied(self, backend: Backend, loss: Loss, u: Array, t: Array) -> Array:
        u, xp = u - self.of_room * loss.room(backend, u), backend.xp
        return (
            u if self.of_side is None else u - xp.where(self.of_side * u > 0.0, xp.abs(self.of_side) * u, 0.0)
        )


@dataclass(frozen=True)
class _Shifts(Balance):
    """The Newton step (K, 1) of the softmax's intercepts, applied to the duals to first order.

    That is exact unless it takes a probability below zero, or the Hessian was too large. Then each row's
    probabilities are mixed with `share` of one distribution, `target` (K, 1), which is always exact and costs
    the bound more.
    """

    shifts: Array
    share: float = 0.0
    target: Array = None

    def applied(self, backend: Backend, loss: Loss, u: Array, t: Array) -> Array:
        u = cast(Softmax, loss).moved(backend, u, t, self.shifts)
        return u + self.share * (backend.xp.maximum(t, 0.0) - self.target - u) if self.share else u

    def completed(self, problem: Problem, duals: Duals, excess: Array, size: Array) -> Balance | None:
        masses, excess = _masses(problem), problem.backend.to_host(excess)
        if self.share or not (odds := float((-excess / masses).max())) > _ROUND_OFF:
            return None
        target = problem.backend.asarray((masses + excess / odds)[:, None] / problem.constant.weight)
        return replace(self, share=odds / (1 + odds), target=target)


def _masses(problem: Problem) -> np.ndarray:
    return problem.constant.weight * (1 + problem.constant.mean) / 2 + TINY


def _room_sums(partition: Partition, loss: Loss, duals: Array | Implied | Listed) -> Array:
    backend, xp = partition.backend, partition.backend.xp

    def totals(u: Array, t: Array, rows: slice | Array) -> Array:
        return backend.reduced(_room_terms, loss, u, t, partition.weights_at(rows))[1]

    def sums(X: Matrix, rows: slice) -> Array:
        return totals(offered(backend, loss, duals, X, rows, t := partition.targets(rows)), t, rows)

    if isinstance(duals, Listed):
        rows = xp.minimum(duals.rows, partition.n_rows - 1)
        return totals(duals.values, partition.own_targets(rows), rows)
    if isinstance(duals, Implied):
        return partition.sum_over_chunks(sums)
    return partition.sum_over_stretches(lambda rows: sums(partition.source.matrix, rows))


def _room_terms(backend: Backend, loss: Loss, u: Array, t: Array, weights: Array) -> Terms:
    u = loss.projected(backend, u, t)
    return (), [(u, weights), (loss.room(backend, u), weights), (backend.xp.abs(u), weights)]


def _class_sums(partition: Partition, loss: Softmax, duals: Implied) -> tuple[Array, Array]:
    backend = partition.backend

    def sums(X: Matrix, rows: slice) -> tuple[Array, Array]:
        u = in_box(backend, loss, duals, X, rows, t := partition.targets(rows))
        return partition.row_sums(u, rows), class_overlaps(partition, loss.probabilities(backend, u, t), rows)

    return partition.sum_over_chunks(sums)
