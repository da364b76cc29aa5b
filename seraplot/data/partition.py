"""Rows that lie together, with their targets and weights."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any

from seraplot.backend.base import Array, Backend
from seraplot.backend.matrix import spans
from seraplot.data.source import Source

# Multiples of an irrational number spread evenly, and those of these two are independent of each other.
SAMPLING_STEP, HOLDOUT_STEP = 0.41421356237309515, 0.6180339887498949
_STRETCH_VALUES = 2**16


@dataclass(frozen=True)
class Partition:
    """At least one row. `y` and `weights` are float64 vectors on the source's backend.

    `y` is the target itself, ±1 for two classes. Where there are `classes`, it is the number of a row's
    class, and each of those is an output against the rest. `first_row` is the place of the first row in
    the whole data set.
    """

    source: Source
    y: Array
    weights: Array | None = None
    classes: tuple[int, ...] = ()
    first_row: int = 0
    cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def backend(self) -> Backend:
        return self.source.backend

    @property
    def n_rows(self) -> int:
        return self.source.matrix.n_rows

    @property
    def n_outputs(self) -> int:
        return len(self.classes) or 1

    @property
    def codes(self) -> Array:
        """The number of each row's class."""
        xp = self.backend.xp
        return xp.astype(xp.maximum(self.y, 0.0), xp.int64)

    def take(self, rows: Array) -> "Partition":
        """A copy of the numbered rows, on the backend."""
        X, xp = self.source.take(rows), self.backend.xp
        weights = None if self.weights is None else xp.take(self.weights, rows)
        return Partition(Source(X, self.backend, X.dtype), xp.take(self.y, rows), weights, self.classes)

    def of_outputs(self, outputs: list[int]) -> "Partition":
        """The same rows with only the numbered outputs."""
        narrowed = replace(self, classes=tuple(self.classes[k] for k in outputs) if self.classes else ())
        vars(narrowed)["cache"] = self.cache  # which holds nothing that depends on the outputs
        return narrowed

    def stretches(self) -> list[slice]:
        """The rows in pieces whose temporaries stay in a CPU's cache, for work that does not read X."""
        count = -(-self.n_rows * self.n_outputs // _STRETCH_VALUES)
        if count == 1 or self.backend.accelerated:
            return [slice(None)]
        return [slice(start, stop) for start, stop in spans(self.n_rows, count)]

    def targets(self, rows: slice | Array = slice(None)) -> Array:
        """Targets (K, m), which are ±1 for one class against the rest."""
        y = self.backend.select(self.y, rows)[None, :]
        return 2.0 * self.backend.floats(y == self._class_numbers) - 1.0 if self.classes else y

    def weighted(self, values: Array, rows: slice | Array = slice(None)) -> Array:
        """`values` of the given rows, each times its row's weight."""
        return values if self.weights is None else values * self.backend.select(self.weights, rows)

    def row_weights(self, factor: Any = 1.0, rows: slice | Array = slice(None)) -> Array:
        """The weight of each of the given rows, which is 1 by default, times `factor`."""
        count = len(range(self.n_rows)[rows]) if isinstance(rows, slice) else rows.shape[0]
        return self.weighted(self.backend.zeros(count) + factor, rows)

    def row_sums(self, values: Array, rows: slice | Array = slice(None)) -> Array:
        """`Σ sᵢ valuesᵢ` over the given rows, for each output."""
        return self.backend.xp.sum(self.weighted(values, rows), axis=-1)

    def sequence(self, step: float, skipped: int = 0) -> Array:
        """The fractional part of each row's number times `step`, after `skipped` others.

        Unlike random numbers, these spread evenly over any stretch of the rows and are the same on every
        device and for every partitioning.
        """
        backend = self.backend
        turns = backend.floats(backend.arange(self.n_rows)) + (self.first_row + 1.0 + skipped % 2**20)
        turns *= step
        turns -= backend.xp.floor(turns)
        return turns

    @property
    def uniforms(self) -> Array:
        """A fixed number in [0, 1) for each row, for drawing samples."""
        if "uniforms" not in self.cache:
            self.cache["uniforms"] = self.sequence(SAMPLING_STEP)
        return self.cache["uniforms"]

    @functools.cached_property
    def _class_numbers(self) -> Array:
        return self.backend.asarray([[float(number)] for number in self.classes])


def total_weight(partition: Partition) -> float:
    return (
        partition.n_rows if partition.weights is None else float(partition.backend.xp.sum(partition.weights))
    )
