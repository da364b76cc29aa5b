"""X where it lies, read in chunks of the type and on the device that the computation uses."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from seraplot.backend.base import Array, Backend, Item, Result
from seraplot.backend.matrix import Dense, Matrix, spans, stacked, total
from seraplot.backend.memory import workspace

# A CPU chunk stays in cache between the two products of a pass.
_CACHED_ENTRIES = 2**19
_CACHED_ROWS = 2**15
# Threads cost more than they save on data this small.
_UNCUT_ENTRIES = 2**21
# A chunk that is converted or uploaded is a temporary copy of at most this many entries.
_COPIED_ENTRIES = 2**25


@dataclass(frozen=True)
class Source:
    """Reads `matrix`, which may be of any real type, and on the host while `backend` is a device.

    Chunks come out in `dtype` on `backend`, less `shift` if there is one.
    `on_disk` marks a memory map, which is read in long runs and never gathered whole.
    """

    matrix: Matrix
    backend: Backend
    dtype: Any
    shift: Array | None = None
    on_disk: bool = False

    @property
    def is_streamed(self) -> bool:
        return self.matrix.backend is not self.backend

    @property
    def is_direct(self) -> bool:
        """Whether `matrix` can be computed with as it is."""
        return not self.is_streamed and self.matrix.dtype == self.dtype and self.shift is None

    def over_chunks(self, function: Callable[[Matrix, slice], Result]) -> list[Result]:
        """`function(chunk, rows)` for consecutive chunks that cover X."""
        if self.matrix.stored <= _UNCUT_ENTRIES and self.is_direct:
            return [function(self.matrix, slice(0, self.matrix.n_rows))]
        if self.is_streamed:
            loaded = self.read(lambda chunk: chunk[0], self._chunks)
            return [function(X, rows) for X, (_, rows) in zip(loaded, self._chunks, strict=True)]
        return self.backend.map(lambda chunk: function(self._convert(chunk[0]), chunk[1]), self._chunks)

    def read(self, select: Callable[[Item], Matrix], items: Iterable[Item]) -> Iterator[Matrix]:
        """For each item, the rows that `select` picks from `matrix`, ready to compute with."""
        if not self.is_streamed:
            return (self._convert(select(item)) for item in items)
        uploads = self.backend.streamed(lambda item: self._upload(select(item)), items)
        return map(self._convert, uploads)

    def take(self, rows: Array) -> Matrix:
        """The numbered rows, where `rows` is on the backend."""
        if not self.is_streamed:
            return self._convert(self.matrix.take(rows))
        return self._convert(self._upload(self.matrix.take(self.backend.to_host(rows))))

    def whole(self) -> Matrix:
        """All of X at once: a copy unless `is_direct`."""
        if self.is_streamed:  # on the stream that will use it, since it outlives this call
            return self._convert(self._upload(self.matrix))
        return self.matrix if self.is_direct else stacked(self.over_chunks(lambda X, _: X))

    def rmatvec(self, values: Array) -> Array:
        """`values @ X`, (K, n) to (K, p)."""
        return total(self.over_chunks(lambda X, rows: X.rmatvec(values[:, rows])))

    @functools.cached_property
    def chunk_rows(self) -> int:
        """How many rows a chunk holds."""
        matrix = self.matrix
        if self.is_direct and (
            matrix.is_sparse or (self.backend.accelerated and self.backend.is_packed(matrix.array))
        ):
            return max(1, matrix.n_rows)
        per_row = max(1.0, matrix.stored / max(1, matrix.n_rows))
        if self.backend.accelerated:
            # Two chunks are in flight, beside their converted copies and the state of the fit.
            return max(1, int(min(_COPIED_ENTRIES, workspace() / 128) / per_row))
        if matrix.is_sparse:
            return max(1, int(max(_CACHED_ENTRIES, 8 * matrix.n_columns) / per_row))
        return max(64, min(_CACHED_ROWS, int(_CACHED_ENTRIES / per_row)))

    @functools.cached_property
    def _chunks(self) -> list[tuple[Matrix, slice]]:
        pieces = spans(self.matrix.n_rows, -(-self.matrix.n_rows // self.chunk_rows))
        return [(self.matrix.rows(start, stop), slice(start, stop)) for start, stop in pieces]

    def _upload(self, chunk: Matrix) -> Matrix:
        return type(chunk)(self.backend.upload(chunk.array), self.backend)

    def _convert(self, chunk: Matrix) -> Matrix:
        chunk = chunk.astype(self.dtype)
        return chunk if self.shift is None else Dense(chunk.array - self.shift, self.backend)


def joined(backend: Backend, pieces: list[Array]) -> Array:
    """Row values (K, m) of consecutive chunks as one array."""
    return pieces[0] if len(pieces) == 1 else backend.xp.concat(pieces, axis=-1)
