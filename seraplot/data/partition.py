"""Rows that lie together, with their targets and weights."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from seraplot.backend.base import Array, Backend, Result
from seraplot.backend.matrix import Matrix, spans, summed
from seraplot.backend.memory import row_budget
from seraplot.data.source import SCORE_BYTES, Source
from seraplot.data.target_table import TargetTable, signs

# Multiples of an irrational number spread evenly, and those of these two are independent of each other.
SAMPLING_STEP, HOLDOUT_STEP = 0.41421356237309515, 0.6180339887498949
_STRETCH_VALUES = 2**16


@dataclass(frozen=True)
class Partition:
    """At least one row. `y` and `weights` are float64 vectors on the source's backend.

    `y` is the target itself, ±1 for two classes. Where there are `classes`, it is the number of a row's
    class, and each of those is an output against the rest. Where there is a `table`, that holds the targets,
    and `y` only tells how the rows are ordered. `first_row` is the place of the first row in the whole
    data set. Weights (K, n) make K *variants* of one output, such as folds, which few methods can take.
    """

    source: Source
    y: Array
    weights: Array = None
    classes: tuple[int, ...] = ()
    first_row: int = 0
    table: TargetTable | None = None
    cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def backend(self) -> Backend:
        return self.source.backend

    @property
    def n_rows(self) -> int:
        return self.source.matrix.n_rows

    @property
    def n_outputs(self) -> int:
        if self.has_variants:
            return int(self.weights.shape[0])
        return self.table.matrix.n_columns if self.table else len(self.classes) or 1

    @property
    def has_variants(self) -> bool:
        return self.weights is not None and self.weights.ndim == 2

    @property
    def codes(self) -> Array:
        """The number of each row's class."""
        xp = self.backend.xp
        return xp.astype(xp.maximum(self.y, 0.0), xp.int64)

    def take(self, rows: Array) -> "Partition":
        """A copy of the numbered rows, on the backend."""
        X, xp = self.source.take(rows), self.backend.xp
        weights = None if self.weights is None else self.backend.select(self.weights, rows)
        source, table = Source(X, self.backend, X.dtype), self.table and self.table.take(rows)
        return Partition(source, xp.take(self.y, rows), weights, self.classes, table=table)

    def of_outputs(self, outputs: list[int]) -> "Partition":
        """The same rows with only the numbered outputs."""
        if len(outputs) == self.n_outputs:
            return self
        if self.has_variants:
            return self.with_same_rows(
                weights=self.backend.take_rows(self.weights, self.backend.asarray(outputs))
            )
        classes = tuple(self.classes[k] for k in outputs) if self.classes else ()
        return self.with_same_rows(classes=classes, table=self.table and self.table.of_outputs(outputs))

    def with_same_rows(self, **changes: Any) -> "Partition":
        """With other outputs or weights. It shares the cache, which holds nothing that depends on those."""
        changed = replace(self, **changes)
        vars(changed)["cache"] = self.cache
        return changed

    def over_chunks(self, function: Callable[[Matrix, slice], Result]) -> list[Result]:
        """`function(chunk, rows)` for chunks whose scores for all the outputs fit the budget."""
        return self.source.over_chunks(function, self.n_outputs)

    def sum_over_chunks(
        self, function: Callable[[Matrix, slice], Any], score_bytes: int = SCORE_BYTES
    ) -> Any:
        return self.source.sum_over_chunks(function, self.n_outputs, score_bytes)

    def spaced_rows(self, most: int) -> Array:
        """The numbers of up to so many rows, evenly spread."""
        count = min(self.n_rows, most)
        return self.backend.asarray(np.arange(count) * self.n_rows // count)

    def stretches(self) -> list[slice]:
        """The rows in pieces whose temporaries stay in a CPU's cache, for work that does not read X."""
        accelerated, budget = self.backend.accelerated, row_budget(self.source.nbytes)
        count = math.ceil(
            self.n_rows * self.n_outputs / (budget / SCORE_BYTES if accelerated else _STRETCH_VALUES)
        )
        if count == 1 or (accelerated and self.n_outputs == 1):
            return [slice(None)]
        return [slice(start, stop) for start, stop in spans(self.n_rows, count)]

    def sum_over_stretches(self, function: Callable[[slice], Any]) -> Any:
        return summed(self.backend.map(function, self.stretches()))

    def targets(
        self, rows: slice | Array = slice(None), dtype: Any = None, is_packed: bool | None = None
    ) -> Array:
        """Targets (K, m), which are ±1 for a class or a label.

        By default they are float64, and laid out like scores: each output's side by side, unless X is sparse.
        """
        backend = self.source.backend
        if dtype is None and not (self.classes or self.table):
            return backend.select(self.y, rows)[None, :]
        xp = backend.xp
        is_by_row = self.source.matrix.is_sparse if is_packed is None else not is_packed
        dtype = xp.float64 if dtype is None else dtype
        if self.table:
            values = self.table.values(rows, dtype).T
            return values if is_by_row else backend.packed(values)
        y = backend.select(self.y, rows)
        if not self.classes:
            return xp.astype(y, dtype, copy=False)[None, :]
        numbers = self._class_numbers
        return signs(backend, (y[:, None] == numbers).T if is_by_row else y == numbers[:, None], dtype)

    def own_targets(self, rows: Array) -> Array:
        """A classifier's targets at each output's own `rows` (K, m)."""
        backend = self.backend
        if self.table:
            return self.table.own_values(rows)
        y = backend.select(self.y, rows)
        return signs(backend, y == self._class_numbers[:, None], y.dtype) if self.classes else y

    def weights_at(self, rows: slice | Array) -> Array:
        """None where the rows have no weights."""
        return None if self.weights is None else self.backend.select(self.weights, rows)

    @property
    def steering_type(self) -> Any:
        """Of row values that only steer a method. None is float64, which costs a CPU little more."""
        return self.source.dtype if self.backend.accelerated else None

    def weighted(self, values: Array, rows: slice | Array = slice(None)) -> Array:
        """`values` of the given rows, each times its row's weight."""
        return values if self.weights is None else values * self.backend.select(self.weights, rows)

    def row_weights(self, factor: Any = 1.0, rows: slice | Array = slice(None)) -> Array:
        """The weight of each of the given rows, which is 1 by default, times `factor`."""
        if self.weights is not None:
            return factor * self.backend.select(self.weights, rows)
        shape = len(range(self.n_rows)[rows]) if isinstance(rows, slice) else rows.shape
        return (
            self.backend.full(shape, factor)
            if isinstance(factor, float)
            else self.backend.zeros(shape) + factor
        )

    def row_sums(self, values: Array, rows: slice | Array = slice(None)) -> Array:
        """`Σ sᵢ valuesᵢ` over the given rows, for each output."""
        return self.backend.xp.sum(self.weighted(values, rows), axis=-1)

    def sequence(self, step: float, skipped: int = 0) -> Array:
        """The fractional part of each row's number times `step`, after `skipped` others.

        Unlike random numbers, these spread evenly over any stretch of the rows and are the same on every
        device and for every partitioning.
        """
        return self.backend.fused(_turns)(
            self.backend.arange(self.n_rows), self.first_row + 1.0 + skipped % 2**20, step
        )

    @property
    def uniforms(self) -> Array:
        """A fixed number in [0, 1) for each row, for drawing samples."""
        if "uniforms" not in self.cache:
            self.cache["uniforms"] = self.sequence(SAMPLING_STEP)
        return self.cache["uniforms"]

    @functools.cached_property
    def _class_numbers(self) -> Array:
        return self.backend.asarray([float(number) for number in self.classes])


def _turns(backend: Backend, numbers: Array, first: float, step: float) -> Array:
    turns = backend.floats(numbers) + first
    turns *= step
    turns -= backend.xp.floor(turns)
    return turns


def class_masses(partition: Partition, count: int) -> Array:
    """The total weight of each of `count` classes."""
    return partition.backend.bin_sums(partition.codes, partition.row_weights(), count)


def total_weight(partition: Partition) -> float:
    return (
        partition.n_rows if partition.weights is None else float(partition.backend.xp.sum(partition.weights))
    )
