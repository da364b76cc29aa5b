"""Dense rows that stay in their store, such as HDF5 or Zarr, and are read by slices when they are used."""

import copy
import functools
import itertools
from typing import Any

import numpy as np

from seraplot.backend.base import Array, Backend
from seraplot.backend.cpu import CPU
from seraplot.backend.matrix import Dense, Matrix

# A read is of about this many entries, or of the store's own chunks up to the second.
RUN_ENTRIES, _MOST_ENTRIES = 2**19, 2**23
_IN_MEMORY = ("__dlpack__", "__cuda_array_interface__", "tocsr", "to_frame", "to_list", "isna")


def is_store(value: Any) -> bool:
    """Whether it has a shape, a dtype and slices, and is no array, sparse matrix or series in memory."""
    if isinstance(value, np.ndarray | np.generic) or any(hasattr(value, name) for name in _IN_MEMORY):
        return False
    return all(hasattr(value, name) for name in ("shape", "dtype", "__getitem__"))


def read_rows(store: Any, start: int, stop: int) -> np.ndarray:
    rows = store[start:stop]
    rows = np.ma.filled(rows.astype(float), np.nan) if np.ma.is_masked(rows) else rows
    return np.require(np.asarray(rows), requirements="A")


class Stored(Dense):
    is_loaded = False

    def __init__(self, store: Any) -> None:
        self.backend, (self.n_rows, self.n_columns) = CPU, map(int, store.shape)
        self.dtype, self._first, n_rows = read_rows(store, 0, 1).dtype, 0, self.n_rows
        chunks, run = getattr(store, "chunks", None), max(1, RUN_ENTRIES // self.n_columns)
        own = chunks[0] if isinstance(chunks, tuple) and isinstance(chunks[0], int) else 1
        self._run = run = min(own * max(1, run // own), max(1, _MOST_ENTRIES // self.n_columns))
        # A store decodes a whole chunk for any of its rows, so each thread's last runs are kept.
        self._run_at = functools.lru_cache(2 * CPU.threads() * (own > 1))(
            lambda number: read_rows(store, number * run, min((number + 1) * run, n_rows))
        )
        self._store = None if own > 1 else store

    @property
    def array(self) -> np.ndarray:
        start, stop, run = self._first, self._first + self.n_rows, self._run
        if self._store is not None:
            return read_rows(self._store, start, stop)
        numbers = range(start // run, -(-stop // run))
        parts = [self._run_at(k)[max(0, start - k * run) : stop - k * run] for k in numbers]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def rows(self, start: int, stop: int) -> Matrix:
        part = copy.copy(self)
        part._first, part.n_rows = self._first + start, stop - start
        return part

    def take(self, rows: Array) -> Matrix:
        """In one sweep through the store, with one read for each run that holds any."""
        order, taken = np.argsort(rows, kind="stable"), np.empty((len(rows), self.n_columns), self.dtype)
        cuts = np.flatnonzero(np.diff((self._first + rows[order]) // self._run, prepend=-1, append=-1))

        def fill(span: tuple[int, int]) -> None:
            own = rows[places := order[slice(*span)]]
            taken[places] = self.rows(int(own[0]), int(own[-1]) + 1).array[own - own[0]]

        CPU.map(fill, list(itertools.pairwise(cuts.tolist())))
        return Dense(taken, CPU)

    def take_runs(self, runs: Array, length: int) -> Matrix:
        return self.take(CPU.rows_of_runs(runs, length))

    def astype(self, dtype: Any) -> Matrix:
        return Dense(self.array, CPU).astype(dtype)

    def uploaded(self, backend: Backend) -> Matrix:
        whole = None
        for start in range(0, self.n_rows, self._run):
            part = backend.upload(self.rows(start, stop := min(start + self._run, self.n_rows)).array)
            if whole is None:
                whole = backend.xp.empty(
                    (self.n_rows, self.n_columns), dtype=part.dtype, device=backend.device
                )
            whole[start:stop, :] = part
        return Dense(whole, backend)
