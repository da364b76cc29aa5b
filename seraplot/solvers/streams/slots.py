"""The columns of a wide, sparse stream that have occurred, and their sizes. All of it is on the host."""

from dataclasses import dataclass

import numpy as np

from seraplot.backend.matrix import Csr, Matrix

_CORE_COLUMNS = 16
_LARGEST = float(np.finfo(np.float32).max)


@dataclass
class Slots:
    """A column gets the next free slot when it first occurs. Slot 0 stands for all that have not."""

    of_column: np.ndarray  # (p,), int32
    count: int
    squares: np.ndarray  # (slots,), float32: each column's mean square, times `total`
    total: float
    core: np.ndarray  # the heaviest columns, ascending, which take part in every step
    # Outside the core, a coefficient's stiffness is the first times its mean square, plus the second.
    stiffness: np.ndarray  # (2, K), or (2, 1) for all outputs
    rows: int = 0  # that `squares` has counted
    row_length: float = 0.0  # the mean square of a row outside the core

    @classmethod
    def of(cls, width: int, columns: np.ndarray) -> "Slots":
        """With the given ascending columns, in that order."""
        of_column, count = np.zeros(width, np.int32), len(columns) + 1
        of_column[columns] = np.arange(1, count)
        return cls(of_column, count, np.zeros(count, np.float32), 1.0, np.zeros(0, np.int64), np.ones((2, 1)))

    def columns(self) -> np.ndarray:
        """Those that have a slot, ascending."""
        return np.flatnonzero(self.of_column)

    def narrowed(self, X: Matrix) -> tuple[Matrix, np.ndarray]:
        """The rows on their own columns and the core, and those columns, in the time of their entries."""
        backend = X.backend
        indices = backend.to_host(X.array.indices)
        wanted = np.concatenate([indices, self.core, [0]], dtype=indices.dtype)  # a matrix needs one column
        wanted.sort()
        columns = wanted[np.append(True, wanted[1:] != wanted[:-1])].astype(np.intp)
        places = np.empty(X.n_columns, np.int32)  # of which only what is written here is read
        places[columns] = np.arange(len(columns), dtype=np.int32)
        array = backend.csr_with_columns(X.array, backend.asarray(places.take(indices)), len(columns))
        return Csr(array, backend), columns

    def claimed(self, columns: np.ndarray) -> np.ndarray:
        """The slots of distinct columns, which new ones get here."""
        slots = self.of_column.take(columns).astype(np.intp)
        if (new := np.flatnonzero(slots == 0)).size:
            slots[new] = self.of_column[columns[new]] = np.arange(self.count, self.count + len(new))
            self.count += len(new)
        return slots

    def mean_squares(self, slots: np.ndarray | slice) -> np.ndarray:
        return self.squares[slots] * np.float64(1 / self.total)

    def blend(self, slots: np.ndarray, squares: np.ndarray, n_rows: int, share: float) -> float:
        """Give a batch's mean squares at least this share, with no write to other slots, and return it."""
        self.rows += n_rows
        share = min(max(share, n_rows / self.rows), 0.999)
        self.total /= 1 - share
        self.squares[slots] = np.minimum(self.squares[slots] + (share * self.total) * squares, _LARGEST)
        return share

    def rescale(self) -> None:
        self.squares[: self.count] /= self.total
        self.total = 1.0

    def choose_core(self, columns: np.ndarray) -> np.ndarray:
        """Among columns that include it. Returns the place of each in the old core, or else −1."""
        order = np.argsort(-self.squares[self.of_column[columns]], kind="stable")
        old, self.core = self.core, np.sort(columns[order[:_CORE_COLUMNS]])
        return np.where(np.isin(self.core, old), np.searchsorted(old, self.core), -1)
