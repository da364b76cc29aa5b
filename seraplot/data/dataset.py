"""A data set as solvers see it: run a function on each partition, and add up the small results."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from seraplot.backend.base import Backend, Result
from seraplot.backend.matrix import Matrix, total
from seraplot.data.partition import Partition
from seraplot.data.source import joined


class Dataset(ABC):
    """Partitions, wherever they are.

    Functions given to it are pure and defined at module level, so they can travel and be run
    again. Any array in their arguments is on `backend`, and arrives on the partition's own; values for
    the host travel as Python numbers and lists. Arrays and matrices in results come back on `backend`.
    Row state, one value for each partition, stays with its partition and is opaque to the caller.
    """

    backend: Backend
    sizes: list[int]  # rows of each partition
    n_columns: int
    n_outputs: int
    stored: int  # entries of X
    is_sparse: bool
    is_single: bool  # whether products with X are in float32
    is_resident: bool  # whether X is in the memory of `backend`, so that a block may be all of it
    device: str  # where the partitions are computed
    accelerated: bool  # whether that is an accelerator

    def traffic(self) -> dict[str, int]:
        """The rounds and bytes exchanged with other processes so far, if there are any."""
        return {}

    @property
    def n_rows(self) -> int:
        return sum(self.sizes)

    @abstractmethod
    def map(self, function: Callable[..., Result], *args: Any, state: Any = None) -> list[Result]:
        """`function(partition, *args)` on each, or `function(partition, its_state, *args)` with `state`."""

    @abstractmethod
    def update(
        self,
        function: Callable[..., tuple[Any, Result]],
        *args: Any,
        state: Any = None,
        each: Sequence[Any] | None = None,
    ) -> tuple[Any, list[Result]]:
        """As `map`, where `function` returns (new row state, result).

        With `each`, a partition's own entry of it is passed as one more, last argument.
        """

    @abstractmethod
    def derive(self, function: Callable[..., Partition], *args: Any) -> "Dataset":
        """The data set of `function(partition, *args)`: the same rows, read or weighted otherwise."""

    def sum(self, function: Callable[..., Any], *args: Any, state: Any = None) -> Any:
        """The results of `map` added up; tuples are added entry by entry."""
        return summed(self.map(function, *args, state=state))


def summed(results: Sequence[Any]) -> Any:
    """The sum of arrays or numbers, or of tuples of them entry by entry."""
    if len(results) == 1:
        return results[0]
    return tuple(map(total, zip(*results, strict=True))) if isinstance(results[0], tuple) else total(results)


def row_pass(partition: Partition, function: Callable[[Matrix, slice], tuple[Any, ...]]) -> tuple[Any, ...]:
    """`function(chunk, rows)` over X. It returns row values, which are joined, and last what is added up."""
    *values, sums = zip(*partition.source.over_chunks(function), strict=True)
    return *(joined(partition.backend, list(pieces)) for pieces in values), summed(sums)


class LocalDataset(Dataset):
    """Partitions in this process, on one backend. Data in memory or in one file is one partition."""

    def __init__(self, *partitions: Partition) -> None:
        self.partitions = partitions
        source = partitions[0].source
        self.backend, self.device = source.backend, source.backend.name
        self.accelerated = source.backend.accelerated
        self.sizes = [partition.n_rows for partition in partitions]
        self.n_columns = source.matrix.n_columns
        self.n_outputs = partitions[0].n_outputs
        self.stored = sum(partition.source.matrix.stored for partition in partitions)
        self.is_sparse = source.matrix.is_sparse
        self.is_single = source.dtype == source.backend.xp.float32
        self.is_resident = not (source.is_streamed or source.on_disk)

    def map(self, function: Callable[..., Result], *args: Any, state: Any = None) -> list[Result]:
        if state is None:
            return [function(partition, *args) for partition in self.partitions]
        return [function(*own, *args) for own in zip(self.partitions, state, strict=True)]

    def update(
        self,
        function: Callable[..., tuple[Any, Result]],
        *args: Any,
        state: Any = None,
        each: Sequence[Any] | None = None,
    ) -> tuple[Any, list[Result]]:
        states, results = [], []
        for i, partition in enumerate(self.partitions):
            before, after = () if state is None else (state[i],), () if each is None else (each[i],)
            own, result = function(partition, *before, *args, *after)
            states.append(own)
            results.append(result)
        return states, results

    def derive(self, function: Callable[..., Partition], *args: Any) -> Dataset:
        return LocalDataset(*self.map(function, *args))
