"""One pass that checks X and decides how it must be read to keep its precision."""

import math
from dataclasses import dataclass, replace

import numpy as np

from seraplot.backend.base import Array
from seraplot.backend.cpu import CPU
from seraplot.backend.matrix import Dense, Matrix, stacked
from seraplot.backend.memory import workspace
from seraplot.data.dataset import Dataset
from seraplot.data.partition import Partition, total_weight
from seraplot.data.source import Source

# Squares of products of such values still fit in float64.
MAX_MAGNITUDE = 1e60
# A column's mean may be this many times its spread before implicit centring loses too many digits.
_OFFSET_LIMIT = {True: 1e2, False: 1e4}  # keyed by single precision
# Past this c·‖x‖², the round-off of a float32 product is as large as the gap that is to be proven.
_SINGLE_STIFFNESS = 1e6
# Mean squares of entries for which float32 neither overflows nor underflows in a fit.
_SINGLE_RANGE = (1e-16, 1e16)
# For data this small float64 is as fast.
_ALWAYS_WIDE_ENTRIES = 2**16
_SAMPLE_ENTRIES = 2**17
_SAMPLE_ROWS = 64
# Data that needs converting is converted once if it is this small, and a chunk at a time otherwise.
_CONVERT_ONCE_ENTRIES = 2**22


@dataclass(frozen=True)
class Origin:
    """What was subtracted from X and y before the fit, and which of `width` columns were kept."""

    x: np.ndarray | None = None
    y: float | np.ndarray = 0.0  # or one for each target
    columns: np.ndarray | None = None
    width: int = 0

    def offset(self, w: np.ndarray, outputs: slice | np.ndarray = slice(None)) -> np.ndarray:
        """The intercept for the user's data less the intercept for the solver's."""
        y = self.y[outputs] if isinstance(self.y, np.ndarray) else np.full(len(w), self.y)
        return y if self.x is None else y - w @ self.x

    def kept(self, w: np.ndarray) -> np.ndarray:
        """The solver's part of the user's coefficients."""
        return w if self.columns is None else w[:, self.columns]

    def restored(self, w: np.ndarray) -> np.ndarray:
        """The inverse of `kept`."""
        if self.columns is None:
            return w
        whole = np.zeros((len(w), self.width), w.dtype)
        whole[:, self.columns] = w
        return whole


@dataclass(frozen=True)
class _Statistics:
    square_sum: float
    weight: float
    centre: np.ndarray  # of a few rows
    spread: np.ndarray
    y_centre: np.ndarray  # of each target
    y_spread: np.ndarray


def prepare(
    data: Dataset, *, centre_x: bool, centre_y: bool, cost: float, cost_is_mean: bool = False
) -> tuple[Dataset, Origin, float]:
    """Refuse values that no fit can use; shift and widen the rest where round-off would spoil the fit.

    `cost` is the weight of a row's loss beside `‖w‖² / 2`, or of all rows if `cost_is_mean`.
    Also returns the root mean square of the rows' lengths.
    """
    if not (data.is_single or centre_x or centre_y):  # there is nothing to decide
        return data, Origin(), math.sqrt(data.sum(_check) / data.n_rows)
    counts = data.map(_count)
    weight = sum(count.weight for count in counts)
    square_sum = sum(count.square_sum for count in counts)
    first = counts[int(np.argmax(data.sizes))]
    limit = _OFFSET_LIMIT[data.is_single]
    is_offset = bool((abs(first.centre) > limit * np.where(first.spread > 0, first.spread, 1.0)).any())
    stiffness = cost * (1.0 if cost_is_mean else weight) * square_sum / data.n_rows**2
    in_range = _SINGLE_RANGE[0] < square_sum / max(1, data.stored) < _SINGLE_RANGE[1]
    is_tiny = data.stored <= _ALWAYS_WIDE_ENTRIES and not data.backend.accelerated
    widen = is_tiny or is_offset or stiffness > _SINGLE_STIFFNESS or not in_range
    y_shift = first.y_centre * (centre_y & (abs(first.y_centre) > _OFFSET_LIMIT[True] * first.y_spread))
    origin = Origin(
        first.centre if is_offset and centre_x and not data.is_sparse else None,
        y_shift if len(y_shift) > 1 and y_shift.any() else float(y_shift[0]) + 0.0,
    )
    shift = None if origin.x is None else data.backend.asarray(origin.x)
    if not data.is_remote or (widen and data.is_single) or shift is not None or y_shift.any():
        data = data.derive(_conditioned, widen, shift, y_shift.tolist() if y_shift.any() else None)
    return data, origin, math.sqrt(square_sum / data.n_rows)


def check_values(source: Source, first_row: int = 0, name: str = "X") -> float:
    """The sum of the squares, or a `ValueError` that says where a value is not finite or too large."""
    backend = source.backend
    square_sum = float(source.sum_over_chunks(lambda X, _: backend.floats(X.square_sum())))
    if square_sum < MAX_MAGNITUDE**2:
        return square_sum
    # A float32 sum can also overflow on values that are fine, so look at each one.
    matrix, square_sum = source.matrix, 0.0
    step = max(1, _SAMPLE_ENTRIES * matrix.n_rows // max(1, matrix.stored))
    for start in range(0, matrix.n_rows, step):
        rows = matrix.rows(start, min(start + step, matrix.n_rows))
        values = matrix.backend.to_host(rows.array.data if rows.is_sparse else rows.array)
        values = values.astype(np.float64).ravel()
        if (bad := np.flatnonzero(~(abs(values) <= MAX_MAGNITUDE))).size:
            row, column = _position(rows, int(bad[0]))
            raise ValueError(
                describe_value(name, values[bad[0]], f"row {first_row + start + row}, column {column}")
            )
        square_sum += float(values @ values)
    return square_sum


def describe_value(name: str, value: float, place: str) -> str:
    """The message for a value that is NaN, infinite or out of range."""
    if np.isfinite(value):
        return (
            f"{name} contains {value:.3g} at {place}, outside the supported range of "
            f"±{MAX_MAGNITUDE:.0e}. Rescale it."
        )
    return f"{name} contains {'NaN' if np.isnan(value) else 'infinity'} at {place}. Drop or fill such values."


def _position(rows: Matrix, entry: int) -> tuple[int, int]:
    if not rows.is_sparse:
        return divmod(entry, rows.n_columns)
    indptr = rows.backend.to_host(rows.array.indptr)
    return int(np.searchsorted(indptr, entry, side="right")) - 1, int(rows.array.indices[entry])


def _check(partition: Partition) -> float:
    return check_values(partition.source, partition.first_row)


def _count(partition: Partition) -> _Statistics:
    backend, source = partition.backend, partition.source
    square_sum = _check(partition)
    rows = partition.spaced_rows(_SAMPLE_ROWS)
    count = rows.shape[0]
    y = np.sort(
        backend.to_host(
            partition.targets(rows) if partition.table else backend.select(partition.y, rows)[None, :]
        )
    )
    weight = total_weight(partition)
    sample = source.take(rows)
    if sample.is_sparse:
        sample, share = sample.astype(backend.xp.float64), backend.zeros(count) + 1 / count
        centre, square = backend.read(sample.rmatvec(share), sample.square_rmatvec(share))
        spread = np.sqrt(np.maximum(square - centre * centre, 0))
    else:
        # Measured from the first row, a constant column has a spread of exactly zero.
        values = backend.to_host(sample.dense())
        moved = values - values[0]
        centre, spread = values[0] + moved.sum(axis=0) / count, np.sqrt(CPU.square_sums(moved, 0) / count)
    return _Statistics(square_sum, weight, centre, spread, y[:, count // 2], y[:, -1] - y[:, 0])


def widened(partition: Partition) -> Partition:
    """The partition, read in float64."""
    return _conditioned(partition, True, partition.source.shift, None)


def narrowed(partition: Partition) -> Partition:
    """The partition with a float32 copy of X, which is made once."""
    if "narrowed" not in partition.cache:
        backend, single = partition.backend, partition.backend.xp.float32
        X = stacked(partition.source.over_chunks(lambda X, _: X.astype(single)))
        partition.cache["narrowed"] = Source(X, backend, single)
    return replace(partition, source=partition.cache["narrowed"])


def _conditioned(partition: Partition, widen: bool, shift: Array, y_shift: list[float] | None) -> Partition:
    backend, source = partition.backend, partition.source
    if widen and (source.dtype != backend.xp.float64 or shift is not None):
        source = replace(source, dtype=backend.xp.float64, shift=shift)
    is_converted = source.matrix.is_loaded and not (source.is_direct or source.is_streamed)
    if is_converted and source.matrix.stored <= min(_CONVERT_ONCE_ENTRIES, workspace() / 64):
        source = Source(source.whole(), backend, source.dtype)
    if y_shift and (table := partition.table):
        shifted = Dense(table.matrix.dense() - backend.asarray(y_shift), backend)
        partition = replace(partition, table=replace(table, matrix=shifted))
    elif y_shift:
        partition = replace(partition, y=partition.y - y_shift[0])
    return partition if source is partition.source else replace(partition, source=source)
