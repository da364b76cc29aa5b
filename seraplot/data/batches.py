"""Minibatches in random order, without a shuffled copy of X."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from seraplot.backend.base import Array, Backend
from seraplot.backend.matrix import Matrix, spans
from seraplot.backend.memory import workspace
from seraplot.data.partition import Partition

# A gathered batch is this many runs of rows: enough to mix sorted rows, few enough to copy at full speed.
_RUNS_PER_BATCH = 64
# Each run of a store is a read of its own.
_READS_PER_BATCH = 8
# Batches from a file draw on this many long stretches of it at a time, each of about this many entries.
_WINDOW_STRETCHES = 64
_STRETCH_ENTRIES = 2**19
# Gathered batches of data this small are kept for the next epoch.
_KEPT_ENTRIES = 2**21


@dataclass(frozen=True)
class Batch:
    X: Matrix
    rows: slice | Array


@dataclass(frozen=True)
class _Runs:
    """Numbers of runs of `length` rows each."""

    numbers: np.ndarray
    length: int


def is_mixed(backend: Backend, values: Array, size: int) -> bool:
    """Whether stretches of `size` values differ no more than random samples would (an F-test)."""
    xp, count = backend.xp, values.shape[0] // size
    if count < 2:
        return True
    centred = values[: count * size] - xp.sum(values) / values.shape[0]
    sums = xp.sum(xp.reshape(centred, (count, size)), axis=1)
    return bool(sums @ sums <= (1 + 6 / math.sqrt(count)) * backend.dots(centred, centred))


def batches(partition: Partition, size: int, seed: int | None, epoch: int) -> Iterator[Batch]:
    """Every row once, in batches of about `size` rows; in the order of the rows if `seed` is None.

    The rows of each batch are fixed by the seed. Their order is drawn anew for each epoch.
    """
    source, cache = partition.source, partition.cache
    if size >= partition.n_rows:
        return iter([Batch(source.whole(), slice(None))])
    if ("plan", size, seed) not in cache:
        cache["plan", size, seed] = _plan(partition, size, seed)
    plan, window = cache["plan", size, seed]
    order = np.arange(len(plan))
    if seed is not None:
        rng = np.random.default_rng([seed, epoch, partition.first_row])
        order = np.argsort(rng.permutation(len(plan))[order // window] + rng.random(len(plan)))

    def load(selections: list[slice | _Runs]) -> Iterator[Batch]:
        matrices = source.read(lambda selection: _cut(source.matrix, selection), selections)
        return (
            Batch(X, _rows(partition.backend, rows)) for X, rows in zip(matrices, selections, strict=True)
        )

    # Views cost nothing to keep, and small copies little. Cutting a CSR matrix makes a GPU wait, so there a
    # second epoch keeps its batches for the later ones.
    matrix = source.matrix
    if matrix.is_sparse and source.backend.accelerated:
        is_kept = epoch > 0 and 32 * matrix.stored <= workspace()
    else:
        is_small = matrix.stored <= min(_KEPT_ENTRIES, workspace() / 64)
        is_kept = is_small or all(isinstance(selection, slice) for selection in plan)
    if not (source.is_direct and is_kept):
        return load([plan[i] for i in order])
    if ("batches", size, seed) not in cache:
        cache["batches", size, seed] = list(load(plan))
    return (cache["batches", size, seed][i] for i in order)


def batch_count(n_rows: int, size: int) -> int:
    return -(-n_rows // size)


def _plan(partition: Partition, size: int, seed: int | None) -> tuple[list[slice | _Runs], int]:
    """The rows of each batch, and how many consecutive batches must be visited together."""
    n_rows, count = partition.n_rows, batch_count(partition.n_rows, size)
    if (
        seed is None
        or size == 1
        or (size >= _RUNS_PER_BATCH and is_mixed(partition.backend, partition.y, size))
    ):
        return [slice(start, stop) for start, stop in spans(n_rows, count)], 1
    length = max(1, size // (_RUNS_PER_BATCH if partition.source.matrix.is_loaded else _READS_PER_BATCH))
    # A CPU copies sparse rows one by one anyway.
    if partition.source.matrix.is_sparse and not partition.backend.accelerated:
        length = min(length, 2)
    rng = np.random.default_rng([seed, partition.first_row])
    n_runs, windows = n_rows // length, [np.arange(n_rows // length)]
    if partition.source.on_disk and partition.source.matrix.is_loaded:
        stretch = max(1, _STRETCH_ENTRIES * n_runs // max(1, partition.source.matrix.stored))
        stretches = np.split(windows[0], range(stretch, n_runs, stretch))
        order = rng.permutation(len(stretches))
        groups = [np.sort(order[a:b]) for a, b in spans(len(order), -(-len(order) // _WINDOW_STRETCHES))]
        windows = [np.concatenate([stretches[i] for i in group]) for group in groups]
    plan: list[slice | _Runs] = []
    together = -(-count // len(windows))
    for runs in windows:
        # Each batch is dealt one run of every few, so that it spans whatever the rows are sorted by.
        padded = np.pad(runs, (0, -len(runs) % together), constant_values=-1).reshape(-1, together)
        plan += [_Runs(hand[hand >= 0], length) for hand in rng.permuted(padded, axis=1).T if hand.max() >= 0]
    if n_rows % length:
        plan.append(slice(n_runs * length, n_rows))
    return plan, together if len(windows) > 1 else 1


def _cut(matrix: Matrix, selection: slice | _Runs) -> Matrix:
    if isinstance(selection, slice):
        return matrix.rows(selection.start, selection.stop)
    return matrix.take_runs(matrix.backend.asarray(selection.numbers), selection.length)


def _rows(backend: Backend, selection: slice | _Runs) -> slice | Array:
    if isinstance(selection, slice):
        return selection
    return backend.rows_of_runs(backend.asarray(selection.numbers), selection.length)
