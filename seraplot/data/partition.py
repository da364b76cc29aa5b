"""Rows that lie together, with their targets and weights."""

import functools
from dataclasses import dataclass, field
from typing import Any

from seraplot.backend.base import Array, Backend
from seraplot.backend.matrix import spans
from seraplot.data.source import Source

_GOLDEN_RATIO = 0.6180339887498949
_STRETCH_VALUES = 2**16


@dataclass(frozen=True)
class Partition:
    """At least one row. `y` and `weights` are float64 vectors on the source's backend.

    With one output `y` is the target itself, ±1 for two classes. With K > 2 outputs it is the
    number of the class. `first_row` is the place of the first row in the whole data set.
    """

    source: Source
    y: Array
    weights: Array | None = None
    n_outputs: int = 1
    first_row: int = 0
    cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def backend(self) -> Backend:
        return self.source.backend

    @property
    def n_rows(self) -> int:
        return self.source.matrix.n_rows

    @property
    def codes(self) -> Array:
        """The number of each row's class."""
        xp = self.backend.xp
        return xp.astype(xp.maximum(self.y, 0.0), xp.int64)

    def take(self, rows: Array) -> "Partition":
        """A copy of the numbered rows, on the backend."""
        X, xp = self.source.take(rows), self.backend.xp
        weights = None if self.weights is None else xp.take(self.weights, rows)
        return Partition(Source(X, self.backend, X.dtype), xp.take(self.y, rows), weights, self.n_outputs)

    def stretches(self, n_outputs: int | None = None) -> list[slice]:
        """The rows in pieces whose temporaries stay in a CPU's cache, for work that does not read X."""
        count = (
            1
            if self.backend.accelerated
            else -(-self.n_rows * (n_outputs or self.n_outputs) // _STRETCH_VALUES)
        )
        return [slice(start, stop) for start, stop in spans(self.n_rows, count)]

    def targets(self, rows: slice | Array = slice(None), output: int | None = None) -> Array:
        """Targets (K, m), which are ±1 for one class against the rest; (1, m) for one `output`."""
        y = self.backend.select(self.y, rows)[None, :]
        if self.n_outputs == 1:
            return y
        return 2.0 * self.backend.floats(y == (self._classes if output is None else float(output))) - 1.0

    def weighted(self, values: Array, rows: slice | Array = slice(None)) -> Array:
        """`values` of the given rows, each times its row's weight."""
        return values if self.weights is None else values * self.backend.select(self.weights, rows)

    def row_weights(self, factor: Any = 1.0, rows: slice | Array = slice(None)) -> Array:
        """The weight of each of the given rows, which is 1 by default, times `factor`."""
        count = len(range(self.n_rows)[rows]) if isinstance(rows, slice) else rows.shape[0]
        return self.weighted(self.backend.zeros(count) + factor, rows)

    @functools.cached_property
    def lottery(self) -> Array:
        """A fixed number in [0, 1) for each row, for drawing samples.

        Multiples of the golden ratio spread evenly over any stretch of the rows, are the same
        on every device, and need no generator on the host.
        """
        backend = self.backend
        turns = (backend.floats(backend.arange(self.n_rows)) + (self.first_row + 1.0)) * _GOLDEN_RATIO
        turns -= backend.xp.floor(turns)
        return turns

    @functools.cached_property
    def _classes(self) -> Array:
        return self.backend.floats(self.backend.arange(self.n_outputs))[:, None]


def total_weight(partition: Partition) -> float:
    return (
        partition.n_rows if partition.weights is None else float(partition.backend.xp.sum(partition.weights))
    )
