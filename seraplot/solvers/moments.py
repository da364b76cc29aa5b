"""The mean and the scatter matrix of weighted rows. Weighted by curvature, they are the Hessian."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from seraplot.backend.base import TINY, Array, Backend
from seraplot.backend.matrix import Matrix, centred, spans, summed
from seraplot.backend.memory import workspace
from seraplot.data.dataset import Dataset
from seraplot.data.partition import Partition

# The most columns that get a dense block beside a diagonal.
_MOST_HEAVY = 64
# Rows are gathered for a scatter matrix this many entries at a time (keyed by Backend.accelerated).
_GATHERED_ENTRIES = {False: 2**21, True: 2**24}


@dataclass(frozen=True)
class Moments:
    """With the intercept eliminated, the Hessian in w is the scatter of the rows about their mean.

    Without an intercept the mean is zero. Arrays have one entry for all outputs where they share it.
    """

    weight: Array  # (K,): of all rows, which is the Hessian in b
    mean: Array  # (K, p)
    scatter: Array  # (K, p, p), or its diagonal (K, p)
    heavy: Array = None  # beside a diagonal: the heavy columns (k,), if there are any
    block: Array = None  # (K, k, k): their scatter matrix

    @property
    def is_full(self) -> bool:
        return bool(self.scatter.ndim == 3)

    def diagonal(self, backend: Backend) -> Array:
        return backend.xp.linalg.diagonal(self.scatter) if self.is_full else self.scatter

    def squares(self) -> Array:
        """Of a diagonal: each column's weighted sum of squares."""
        return self.scatter + self.weight[:, None] * (self.mean * self.mean)

    def of_heavy(self, backend: Backend) -> "Moments":
        return Moments(self.weight, backend.select(self.mean, self.heavy), self.block)

    def scaled(self, factor: Array) -> "Moments":
        """With every weight times `factor` (K,)."""
        scatter = self.scatter * (factor[:, None, None] if self.is_full else factor[:, None])
        block = None if self.block is None else self.block * factor[:, None, None]
        return Moments(self.weight * factor, self.mean, scatter, self.heavy, block)


@dataclass(frozen=True, kw_only=True)
class Request:
    """What to measure of rows that each count `cost` times their weight."""

    cost: float
    is_centred: bool
    is_full: bool = False
    share: float = 1.0  # of the rows that a full scatter matrix is drawn from
    has_exact_mean: bool = False  # even so
    is_rough: bool = False  # whether its products may be in float32
    heavy: Array = None


def measured(data: Dataset, function: Callable[..., Moments], request: Request, *args: Any) -> Moments:
    """The moments of all rows, where `function` takes `request, *args` and calls `measure`."""
    return merged(data.backend, data.map(function, request, *args))


def with_heavy_block(
    data: Dataset, function: Callable[..., Moments], request: Request, *args: Any
) -> Moments:
    """As `measured`, but a diagonal that shows heavy columns is measured again, with their block."""
    backend, moments = data.backend, measured(data, function, request, *args)
    if request.is_full or request.heavy is not None:
        return moments
    if (heavy := heavy_columns(backend, backend.xp.sum(moments.scatter, axis=0))) is None:
        return moments
    return measured(data, function, replace(request, heavy=heavy), *args)


def of_rows(partition: Partition, request: Request) -> Moments:
    """Of variants, a row counts for the most that it does in any."""
    weights = partition.backend.xp.reshape(partition.row_weights(), (-1, partition.n_rows))
    weights = partition.backend.xp.max(weights, axis=0, keepdims=True) if partition.has_variants else weights
    return measure(partition, weights, request)


def heavy_columns(backend: Backend, scatter: Array) -> Array | None:
    """The columns, ascending, down to the last whose `scatter` (p,) exceeds the sum of all lighter ones.

    They are raw prices and times beside words or categories. A diagonal preconditioner undoes their scale
    but not their correlation, and the penalty that bounds its error elsewhere is nothing to them.
    """
    xp = backend.xp
    largest, whole = backend.read(xp.max(scatter), xp.sum(scatter))
    if not largest * (_MOST_HEAVY + 1) > whole:
        return None
    top = backend.smallest(-scatter, min(_MOST_HEAVY, scatter.shape[0]))
    sizes = xp.take(scatter, top)
    rest, sizes = float(xp.sum(backend.put(scatter, top, 0.0 * sizes))), backend.to_host(sizes)
    order = np.argsort(sizes)
    lighter = rest + np.append(0.0, np.cumsum(sizes[order])[:-1])
    chosen = order[np.logical_or.accumulate(sizes[order] > lighter)]
    return xp.take(top, backend.asarray(np.sort(chosen))) if len(chosen) else None


def merged(backend: Backend, parts: list[Moments]) -> Moments:
    """The moments of all the parts' rows (the parallel-axis theorem)."""
    if len(parts) == 1:
        return parts[0]
    weight = summed([part.weight for part in parts])
    mean = summed([part.weight[:, None] * part.mean for part in parts]) / (weight[:, None] + TINY)
    moves = backend.stack([(part.mean - mean) * backend.xp.sqrt(part.weight)[:, None] for part in parts])
    if parts[0].is_full:
        moves = backend.xp.permute_dims(moves, (1, 0, 2))
        scatter = moves.mT @ moves
    else:
        scatter = backend.xp.sum(moves * moves, axis=0)
    for part in parts:
        scatter += part.scatter
    if (heavy := parts[0].heavy) is None:
        return Moments(weight, mean, scatter)
    block = merged(backend, [part.of_heavy(backend) for part in parts]).scatter
    return Moments(weight, mean, scatter, heavy, block)


def weighs_in_place(backend: Backend, entries: int, is_single: bool) -> bool:
    """Whether a GPU multiplies so many entries in less time than the calls that would pick rows take."""
    return backend.accelerated and entries <= min(
        _GATHERED_ENTRIES[True] / (1 if is_single else 16), workspace() / 32
    )


def measure(partition: Partition, weights: Array, request: Request) -> Moments:
    """A partition's moments, where its rows have `weights` (K, n)."""
    return (_full if request.is_full else _diagonal)(
        partition, partition.backend.scaled(weights, request.cost), request
    )


def _full(partition: Partition, weights: Array, request: Request) -> Moments:
    """From the rows that have weight, or from a sample of them.

    A row is drawn with a chance in proportion to its weight, and then stands for those that were not.
    """
    backend, xp, source = partition.backend, partition.backend.xp, partition.source
    p, quota = source.matrix.n_columns, request.share * partition.n_rows
    most_entries = min(_GATHERED_ENTRIES[backend.accelerated], workspace() / 64)
    totals, means, dtype = xp.sum(weights, axis=1), None, xp.float32 if request.is_rough else xp.float64
    is_in_place = request.share == 1 and weighs_in_place(
        backend, weights.shape[0] * partition.n_rows * p, request.is_rough
    )
    if not request.is_centred:
        means = backend.zeros((weights.shape[0], p))
    elif is_in_place or (request.has_exact_mean and request.share < 1):
        means = backend.fused(_mean)(source.rmatvec(weights), totals[:, None])
    if is_in_place:
        rows = source.whole().dense(source.dtype)
        return Moments(totals, cast(Array, means), _scatters(backend, rows, weights, means, dtype))

    def of_sample(output: int, rows: Array, own: Array) -> Moments:
        X, weight = source.take(rows), xp.sum(own, keepdims=True)
        X = X if request.is_rough else X.astype(xp.float64)
        mean = X.rmatvec(own) / (weight + TINY) if means is None else means[output, :]
        return Moments(weight, mean[None, :], X.scatter(own, mean, dtype)[None, ...])

    def of_output(output: int) -> Moments:
        own = weights[output, :]
        if request.share < 1:
            is_sampled = xp.asarray(xp.count_nonzero(own > 0.0) > int(quota))
            least = totals[output] / quota * backend.floats(is_sampled)
            rows = backend.where_true(own > least * partition.uniforms)
            own = xp.maximum(xp.take(own, rows), least)
        else:
            own = xp.take(own, rows := backend.where_true(own > 0.0))
        if not (count := rows.shape[0]):
            return Moments(backend.zeros(1), backend.zeros((1, p)), backend.zeros((1, p, p)))
        pieces = spans(count, math.ceil(count * p / most_entries))
        samples = (of_sample(output, rows[a:b], own[a:b]) for a, b in pieces)
        return functools.reduce(lambda first, second: merged(backend, [first, second]), samples)

    outputs = range(weights.shape[0])
    if (
        backend.accelerated
        and len(outputs) > 1
        and (found := _together(partition, weights, totals, means, request))
    ):
        return found
    is_slow = min(quota, partition.n_rows) * p * p > 2**22
    parts = backend.map(of_output, outputs) if is_slow else list(map(of_output, outputs))
    if len(parts) == 1:
        return Moments(parts[0].weight if means is None else totals, parts[0].mean, parts[0].scatter)
    weight = xp.concat([part.weight for part in parts]) if means is None else totals
    return Moments(
        weight, xp.concat([part.mean for part in parts]), xp.concat([part.scatter for part in parts])
    )


def _together(
    partition: Partition, weights: Array, totals: Array, means: Array, request: Request
) -> Moments | None:
    """The same for all the outputs in one set of calls, unless their rows are too many to gather at once."""
    backend, xp, (count, n), p = (
        partition.backend,
        partition.backend.xp,
        weights.shape,
        partition.source.matrix.n_columns,
    )
    quota, least = request.share * n, 0.0 * totals[:, None]
    if request.share < 1:
        least = (totals / quota * backend.floats(backend.count_positive(weights) > quota))[:, None]
    places = backend.where_true(xp.reshape(weights > least * partition.uniforms, (-1,)))
    ends = xp.searchsorted(places, backend.arange(count + 1) * n)
    most = int(np.diff(backend.to_host(ends)).max())
    if not 0 < count * most * p <= min(4 * _GATHERED_ENTRIES[True], workspace() / 48):
        return None
    slots = ends[:-1, None] + backend.arange(most)
    places = backend.select(places, xp.minimum(slots, places.shape[0] - 1))
    own = xp.maximum(backend.select(xp.reshape(weights, (-1,)), places), least)
    own, dtype = xp.where(slots < ends[1:, None], own, 0.0), xp.float32 if request.is_rough else xp.float64
    rows = xp.reshape(partition.source.take(xp.reshape(places % n, (-1,))).dense(dtype), (count, most, p))
    if means is None:
        totals = xp.sum(own, axis=1)
        means = backend.fused(_mean)((xp.astype(own, dtype)[:, None, :] @ rows)[:, 0, :], totals[:, None])
    return Moments(totals, means, _scatters(backend, rows, own, means, dtype))


def _scatters(backend: Backend, rows: Array, weights: Array, means: Array, dtype: Any) -> Array:
    """Of dense rows that the outputs share, or of each one's own."""
    return backend.floats(
        backend.gram(centred(backend, rows, means[:, None, :], weights[:, :, None], dtype).mT)
    )


def _mean(backend: Backend, sums: Array, weight: Array) -> Array:
    return backend.floats(sums) / (weight + TINY)


def _diagonal(partition: Partition, weights: Array, request: Request) -> Moments:
    xp = partition.backend.xp

    def sums(X: Matrix, rows: slice) -> tuple[Array, Array]:
        second = X.square_rmatvec(weights[:, rows])
        return X.rmatvec(weights[:, rows]) if request.is_centred else 0.0 * second, second

    first, second = partition.source.sum_over_chunks(sums, weights.shape[0])
    weight = xp.sum(weights, axis=1)
    mean = first / (weight[:, None] + TINY)
    # Round-off in the difference must not leave a constant column with less than no scatter.
    scatter = xp.maximum(second - first * mean, 1e-12 * second)
    if request.heavy is None:
        return Moments(weight, mean, scatter)
    centres = partition.backend.select(mean, request.heavy)

    def block(X: Matrix, rows: slice) -> Array:
        own = X.columns(request.heavy)
        return xp.stack([own.scatter(weights[k, rows], centres[k, :]) for k in range(weights.shape[0])])

    return Moments(
        weight, mean, scatter, request.heavy, partition.source.sum_over_chunks(block, weights.shape[0])
    )
