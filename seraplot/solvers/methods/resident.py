"""The rows as one matrix in memory, for the methods that need them so."""

from typing import cast

from seraplot.backend.base import Array
from seraplot.data.dataset import Dataset, LocalDataset
from seraplot.data.partition import Partition
from seraplot.solvers.problem import Problem


def resident_partition(problem: Problem) -> Partition:
    return only_partition(problem.data)


def only_partition(data: Dataset) -> Partition:
    (partition,) = cast(LocalDataset, data).partitions
    return partition


def row_costs(problem: Problem, rows: slice | Array = slice(None)) -> Array:
    """What each row's loss counts for: without weight, next to nothing, so that its box is not empty."""
    partition = resident_partition(problem)
    costs = partition.row_weights(problem.cost, rows)
    return (
        costs if partition.weights is None else problem.backend.xp.maximum(costs, 1e-40 * problem.total_cost)
    )
