"""Rows that lie together, with their targets and weights."""

import functools
from dataclasses import dataclass, field
from typing import Any

from seraplot.backend.base import Array, Backend
from seraplot.data.source import Source

_GOLDEN_RATIO = 0.6180339887498949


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

    def select(self, values: Array, rows: slice | Array) -> Array:
        """Row values at a slice of the rows, or at numbered rows."""
        return values[..., rows] if isinstance(rows, slice) else self.backend.xp.take(values, rows, axis=-1)

    def targets(self, rows: slice | Array = slice(None), output: int | None = None) -> Array:
        """Targets (K, m), which are ±1 for one class against the rest; (1, m) for one `output`."""
        y = self.select(self.y, rows)[None, :]
        if self.n_outputs == 1:
            return y
        return 2.0 * self.backend.floats(y == (self._classes if output is None else float(output))) - 1.0

    def weighted(self, values: Array, rows: slice | Array = slice(None)) -> Array:
        """`values` of the given rows, each times its row's weight."""
        return values if self.weights is None else values * self.select(self.weights, rows)

    def lottery(self, rows: slice = slice(None)) -> Array:
        """A fixed number in [0, 1) for each row, for drawing samples.

        Multiples of the golden ratio spread evenly over any stretch or stride of the rows,
        are the same on every device, and need no generator on the host.
        """
        start, stop, _ = rows.indices(self.n_rows)
        backend = self.backend
        turns = (backend.floats(backend.arange(stop - start)) + (self.first_row + start + 1.0)) * _GOLDEN_RATIO
        return turns - backend.xp.floor(turns)

    @functools.cached_property
    def _classes(self) -> Array:
        return self.backend.floats(self.backend.arange(self.n_outputs))[:, None]
