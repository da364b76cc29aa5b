"""Several targets or labels for each row, kept in the type and the storage that they came in."""

from dataclasses import dataclass, replace
from typing import Any

from seraplot.backend.base import Array, Backend
from seraplot.backend.matrix import Matrix


def signs(backend: Backend, indicators: Array, dtype: Any) -> Array:
    """+1 for each 1 or True, and −1 for each 0 or False."""
    values = backend.xp.astype(indicators, dtype)
    values *= 2.0
    values -= 1.0
    return values


@dataclass(frozen=True)
class TargetTable:
    matrix: Matrix  # (n, K)
    holds_labels: bool  # as 0 and 1

    def values(self, rows: slice | Array, dtype: Any) -> Array:
        """The targets (m, K) of some rows, which are ±1 for labels."""
        matrix, backend = self.matrix, self.matrix.backend
        if isinstance(rows, slice):
            start, stop, step = rows.indices(matrix.n_rows)
            part = matrix.rows(start, stop) if step == 1 else matrix.take(backend.arange(matrix.n_rows)[rows])
        else:
            part = matrix.take(rows)
        return self._as_targets(part.array.toarray() if part.is_sparse else part.array, dtype)

    def own_values(self, rows: Array) -> Array:
        """Each output's targets at its own `rows` (K, m)."""
        backend, xp = self.matrix.backend, self.matrix.backend.xp
        columns = xp.reshape(0 * rows + backend.arange(rows.shape[0])[:, None], (-1,))
        found = self.matrix.array[xp.reshape(rows, (-1,)), columns]
        return self._as_targets(xp.reshape(backend.asarray(found), rows.shape), xp.float64)

    def take(self, rows: Array) -> "TargetTable":
        return replace(self, matrix=self.matrix.take(rows))

    def _as_targets(self, array: Array, dtype: Any) -> Array:
        backend = self.matrix.backend
        return (
            signs(backend, array, dtype) if self.holds_labels else backend.xp.astype(array, dtype, copy=False)
        )

    def of_outputs(self, outputs: list[int]) -> "TargetTable":
        return replace(self, matrix=self.matrix.columns(self.matrix.backend.asarray(outputs)))
