"""X where it lies, read in chunks of the type and on the device that the computation uses."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from seraplot.backend.base import Array, Backend, Item, Result
from seraplot.backend.matrix import Dense, Matrix, spans, stacked, sum_over, summed
from seraplot.backend.memory import row_budget, workspace

# A CPU chunk stays in cache between the two products of a pass.
_CACHED_ENTRIES = 2**19
_CACHED_ROWS = 2**15
# Threads cost more than they save on data this small.
_UNCUT_ENTRIES = 2**21
# A chunk that is converted or uploaded is a temporary copy of at most this many entries.
_COPIED_ENTRIES = 2**25
# With many outputs, the scores of a chunk stay in cache too, but its product must repay adding up its result.
_CACHED_SCORES, _REPAYING_ROWS = 2**17, 512
# What a pass in float64 holds at once for each score.
SCORE_BYTES = 64

Chunk: TypeAlias = tuple[Matrix, slice]


@dataclass(frozen=True)
class Source:
    """Reads `matrix`, which may be of any real type, and on the host while `backend` is a device.

    Chunks come out in `dtype` on `backend`, less `shift` if there is one.
    `on_disk` marks a memory map or a store, which is read in long runs and never gathered whole.
    """

    matrix: Matrix
    backend: Backend
    dtype: Any
    shift: Array | None = None
    on_disk: bool = False
    _cuts: dict[int, list[Chunk]] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def is_streamed(self) -> bool:
        return self.matrix.backend is not self.backend

    @property
    def is_direct(self) -> bool:
        """Whether `matrix` can be computed with as it is."""
        is_at_hand = self.matrix.is_loaded and not self.is_streamed
        return is_at_hand and self.matrix.dtype == self.dtype and self.shift is None

    @property
    def nbytes(self) -> int:
        return self.matrix.stored * (4 if self.dtype == self.backend.xp.float32 else 8)

    def over_chunks(
        self, function: Callable[[Matrix, slice], Result], outputs: int = 1, score_bytes: int = SCORE_BYTES
    ) -> list[Result]:
        """`function(chunk, rows)` for consecutive chunks that cover X, sized for so many scores a row."""
        chunks = self._chunks(outputs, score_bytes)
        if self.is_streamed:
            return list(self._streamed(function, chunks))
        return self.backend.map(lambda chunk: function(self._convert(chunk[0]), chunk[1]), chunks)

    def sum_over_chunks(
        self, function: Callable[[Matrix, slice], Any], outputs: int = 1, score_bytes: int = SCORE_BYTES
    ) -> Any:
        """The results of `over_chunks` added up as they come, since each may be as large as the model."""
        chunks = self._chunks(outputs, score_bytes)
        if self.is_streamed:
            return summed(self._streamed(function, chunks))
        if len(chunks) == 1:
            return function(self._convert(chunks[0][0]), chunks[0][1])
        # More sums than threads let a busy core do less.
        threads = self.backend.threads()
        count = threads * max(1, min(8, _UNCUT_ENTRIES // (outputs * self.matrix.n_columns * threads)))
        return sum_over(
            self.backend, lambda chunk: function(self._convert(chunk[0]), chunk[1]), chunks, count
        )

    def read(self, select: Callable[[Item], Matrix], items: Iterable[Item]) -> Iterator[Matrix]:
        """For each item, the rows that `select` picks from `matrix`, ready to compute with."""
        if not self.is_streamed:
            return (self._convert(select(item)) for item in items)
        uploads = self.backend.streamed(lambda item: select(item).uploaded(self.backend), items)
        return map(self._convert, uploads)

    def take(self, rows: Array) -> Matrix:
        """The numbered rows, where `rows` is on the backend."""
        if not self.is_streamed:
            return self._convert(self.matrix.take(rows))
        return self._convert(self.matrix.take(self.backend.to_host(rows)).uploaded(self.backend))

    def whole(self) -> Matrix:
        """All of X at once: a copy unless `is_direct`."""
        if self.is_streamed:  # on the stream that will use it, since it outlives this call
            return self._convert(self.matrix.uploaded(self.backend))
        return self.matrix if self.is_direct else stacked(self.over_chunks(lambda X, _: X))

    def rmatvec(self, values: Array) -> Array:
        """`values @ X`, (K, n) to (K, p)."""
        return self.sum_over_chunks(lambda X, rows: X.rmatvec(values[:, rows]), values.shape[0])

    def _streamed(self, function: Callable[[Matrix, slice], Result], chunks: list[Chunk]) -> Iterator[Result]:
        loaded = self.read(lambda chunk: chunk[0], chunks)
        return (function(X, rows) for X, (_, rows) in zip(loaded, chunks, strict=True))

    def _chunks(self, outputs: int, score_bytes: int) -> list[Chunk]:
        n_rows = self.matrix.n_rows
        count = (
            1 if self.matrix.stored <= _UNCUT_ENTRIES and self.is_direct else -(-n_rows // self._read_rows())
        )
        if outputs > 1 and n_rows * outputs > _CACHED_SCORES:
            count = self._count_for_scores(count, outputs, score_bytes)
        if count not in self._cuts:
            self._cuts[count] = [(self.matrix.rows(a, b), slice(a, b)) for a, b in spans(n_rows, count)]
        return self._cuts[count]

    def _read_rows(self) -> int:
        """How many rows a chunk holds for the sake of X."""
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

    def _count_for_scores(self, count: int, outputs: int, score_bytes: int) -> int:
        """How many chunks many outputs need, where X alone would take `count`."""
        matrix, threads = self.matrix, self.backend.threads()
        least = math.ceil(matrix.n_rows * outputs * score_bytes / row_budget(self.nbytes))
        if self.backend.accelerated:
            return max(count, least)
        if matrix.is_sparse:  # a chunk returns sums for all columns, so it must hold many more entries
            cached = min(matrix.n_rows * outputs // _CACHED_SCORES, matrix.stored // (32 * matrix.n_columns))
            return threads * max(least, -(-max(count, cached) // threads))
        cached = max(count, matrix.n_rows * outputs // _CACHED_SCORES)
        return max(least, min(cached, -(-matrix.n_rows // min(_REPAYING_ROWS, 8 * outputs))))

    def _convert(self, chunk: Matrix) -> Matrix:
        chunk = chunk.astype(self.dtype)
        return chunk if self.shift is None else Dense(chunk.array - self.shift, self.backend)


def joined(backend: Backend, pieces: list[Array]) -> Array:
    """Row values (K, m) of consecutive chunks as one array."""
    return pieces[0] if len(pieces) == 1 else backend.xp.concat(pieces, axis=-1)
