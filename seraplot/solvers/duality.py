"""The lower bound on the optimum that any pulls of the rows prove."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from seraplot.backend.base import Array
from seraplot.backend.matrix import Matrix
from seraplot.data.dataset import Dataset, summed
from seraplot.data.partition import Partition
from seraplot.objectives.losses import Piecewise
from seraplot.solvers.problem import Problem
from seraplot.solvers.searches import TINY

# The unweighted pulls (K, m) of some rows, from a partition and its row state.
Pulls: TypeAlias = Callable[[Partition, Any, slice], Array]


def dual_objective(data: Dataset, problem: Problem, pulls: Pulls, state: Any) -> np.ndarray:
    """The dual objective at the rows' pulls, with the heavier sign scaled down to balance the other."""
    backend, xp, cost = data.backend, data.backend.xp, problem.cost
    shrink = backend.zeros((2, data.n_outputs)) + 1.0
    if problem.fit_intercept:
        sides = data.sum(_side_sums, pulls, state=state)
        shrink = xp.min(sides, axis=0) / (sides + TINY)
    v, linear = data.sum(_dual_sums, pulls, problem.loss, shrink, state=state)
    return backend.to_host(problem.penalty.dual(backend, cost * linear, cost * v))


def _side_sums(partition: Partition, state: Any, pulls: Pulls) -> Array:
    xp = partition.backend.xp

    def sums(rows: slice) -> Array:
        own = partition.weighted(pulls(partition, state, rows), rows)
        positive = xp.sum(xp.maximum(own, 0.0), axis=1)
        return xp.stack([positive, positive - xp.sum(own, axis=1)])

    return summed(partition.backend.map(sums, partition.stretches()))


def _dual_sums(
    partition: Partition, state: Any, pulls: Pulls, loss: Piecewise, shrink: Array
) -> tuple[Array, Array]:
    backend, xp = partition.backend, partition.backend.xp

    def sums(X: Matrix, rows: slice) -> tuple[Array, Array]:
        pull = pulls(partition, state, rows)
        pull = pull * xp.where(pull > 0.0, shrink[0, :, None], shrink[1, :, None])
        linear = xp.sum(
            partition.weighted(loss.conjugate(backend, pull, partition.targets(rows)), rows), axis=1
        )
        return X.combine(partition.weighted(pull, rows)), linear

    return summed(partition.source.over_chunks(sums))
