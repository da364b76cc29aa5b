"""A data set as solvers see it: run a function on each partition, and add up the small results."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from seraplot.backend import memory
from seraplot.backend.base import Backend, Result
from seraplot.backend.matrix import Matrix, summed
from seraplot.data.partition import Partition
from seraplot.data.source import joined


@dataclass(frozen=True)
class RowState:
    """One value for each partition, which stays with it. Only the data set looks inside."""

    parts: list[Any]


class Dataset(ABC):
    """Partitions, wherever they are.

    Functions given to it are pure and defined at module level, so they can travel and be run
    again. Any array in their arguments is on `backend`, and arrives on the partition's own; values for
    the host travel as Python numbers and lists. For an argument that is a `RowState` they get the
    partition's own value. Arrays and matrices in results come back on `backend`.
    """

    backend: Backend
    sizes: list[int]  # rows of each partition
    n_columns: int
    n_outputs: int
    stored: int  # entries of X
    is_sparse: bool
    is_single: bool  # whether products with X are in float32
    is_resident: bool  # whether X is one matrix in the memory of `backend`
    is_local: bool  # whether it is one matrix in this process, in memory or on disk
    is_remote: bool  # whether each pass waits for other processes, or for a store to decode its rows
    device: str  # where the partitions are computed
    accelerated: bool  # whether that is an accelerator
    workspace: float  # the budget of a fit on it, in bytes

    def traffic(self) -> dict[str, int]:
        """The rounds and bytes exchanged with other processes so far, if there are any."""
        return {}

    @property
    def n_rows(self) -> int:
        return sum(self.sizes)

    @property
    def nbytes(self) -> int:
        """Of the entries of X, as they are computed with."""
        return self.stored * (4 if self.is_single else 8)

    @property
    def held_outputs(self) -> int:
        """How many outputs may hold state for each row at once."""
        return memory.held_outputs(self.n_rows, self.nbytes)

    @abstractmethod
    def map(self, function: Callable[..., Result], *args: Any) -> list[Result]:
        """`function(partition, *args)` on each."""

    @abstractmethod
    def apply(self, function: Callable[..., Any], *args: Any) -> RowState:
        """As `map`, where the results stay with their partitions. Nothing waits for them."""

    @abstractmethod
    def update(self, function: Callable[..., tuple[Any, Any]], *args: Any) -> tuple[RowState, Any]:
        """As `apply` and `sum` at once, where `function` returns (row state, what is added up)."""

    @abstractmethod
    def derive(self, function: Callable[..., Partition], *args: Any) -> "Dataset":
        """The data set of `function(partition, *args)`: the same rows, read or weighted otherwise."""

    @abstractmethod
    def distribute(self, values: np.ndarray) -> RowState:
        """Row values (K, n) of the host, each with its partition."""

    def collect(self, values: RowState) -> np.ndarray:
        """The inverse of `distribute`."""
        return self.backend.to_host(joined(self.backend, self.map(_own, values)))

    def sum(self, function: Callable[..., Any], *args: Any) -> Any:
        """The results of `map` added up; tuples are added entry by entry."""
        return summed(self.map(function, *args))


def _own(_: Partition, value: Any) -> Any:
    return value


def row_pass(partition: Partition, function: Callable[[Matrix, slice], tuple[Any, ...]]) -> tuple[Any, ...]:
    """`function(chunk, rows)` over X. It returns row values, which are joined, and last what is added up."""
    pieces: dict[int, list[Any]] = {}

    def sums_of(X: Matrix, rows: slice) -> Any:
        *pieces[rows.start], sums = function(X, rows)
        return sums

    sums = partition.sum_over_chunks(sums_of)
    if len(pieces) == 1:
        return *pieces[0], sums
    values = zip(*(pieces[start] for start in sorted(pieces)), strict=True)
    return *(joined(partition.backend, list(own)) for own in values), sums


class LocalDataset(Dataset):
    """Partitions in this process, on one backend. Data in memory or in one file is one partition."""

    def __init__(self, *partitions: Partition, workspace: float | None = None) -> None:
        self.partitions, self.workspace = partitions, workspace or memory.workspace()
        source = partitions[0].source
        self.backend, self.device = source.backend, source.backend.name
        self.accelerated = source.backend.accelerated
        self.sizes = [partition.n_rows for partition in partitions]
        self.n_columns = source.matrix.n_columns
        self.n_outputs = partitions[0].n_outputs
        self.stored = sum(partition.source.matrix.stored for partition in partitions)
        self.is_sparse = source.matrix.is_sparse
        self.is_single = source.dtype == source.backend.xp.float32
        self.is_local = len(partitions) == 1
        self.is_remote = not source.matrix.is_loaded
        self.is_resident = self.is_local and not (source.is_streamed or source.on_disk)

    def map(self, function: Callable[..., Result], *args: Any) -> list[Result]:
        return [
            function(partition, *[arg.parts[i] if type(arg) is RowState else arg for arg in args])
            for i, partition in enumerate(self.partitions)
        ]

    def apply(self, function: Callable[..., Any], *args: Any) -> RowState:
        return RowState(self.map(function, *args))

    def update(self, function: Callable[..., tuple[Any, Any]], *args: Any) -> tuple[RowState, Any]:
        states, results = zip(*self.map(function, *args), strict=True)
        return RowState(list(states)), summed(results)

    def distribute(self, values: np.ndarray) -> RowState:
        pieces = np.split(values, np.cumsum(self.sizes)[:-1], axis=-1)
        return RowState([self.backend.asarray(piece) for piece in pieces])

    def derive(self, function: Callable[..., Partition], *args: Any) -> Dataset:
        return LocalDataset(*self.map(function, *args), workspace=self.workspace)
