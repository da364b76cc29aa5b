"""The one matrix type that solvers see, dense or CSR.

Vectors are float64 and hold one row for each output: coefficients are (K, p), row values (K, n).
They are cast to the type of X for a product, so X itself is never promoted.
"""

import copy
import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

from seraplot.backend.base import Array, Backend, Item
from seraplot.backend.memory import workspace

# Handing a product to another thread takes about as long as this many sparse multiplications.
_THREAD_WORK = 250_000


def summed(results: Iterable[Any]) -> Any:
    """The running sum of arrays or numbers, or of tuples of them entry by entry."""
    return functools.reduce(
        lambda a, b: tuple(map(operator.add, a, b)) if isinstance(a, tuple) else a + b, results
    )


def spans(count: int, pieces: int) -> list[tuple[int, int]]:
    """`range(count)` cut into nearly equal, non-empty (start, stop) pieces."""
    pieces = max(1, min(pieces, count))
    return [(count * i // pieces, count * (i + 1) // pieces) for i in range(pieces)]


def sum_over(backend: Backend, term: Callable[[Item], Any], items: Sequence[Item], count: int) -> Any:
    """The sum of a term for each item, in `count` running sums that threads share out."""
    groups = [items[a:b] for a, b in spans(len(items), count)]
    return summed(backend.map(lambda group: summed(map(term, group)), groups))


def centred(backend: Backend, rows: Array, centre: Array, weights: Array, dtype: Any) -> Array:
    """Dense rows less `centre`, times the roots of any `weights`, in `dtype`."""
    return backend.fused(_centred_wide if dtype == backend.xp.float64 else _centred_single)(
        rows, centre, weights
    )


def _centred_wide(backend: Backend, rows: Array, centre: Array, weights: Array) -> Array:
    rows = rows - backend.floats(centre)
    if weights is not None:
        rows *= backend.xp.sqrt(weights)
    return rows


def _centred_single(backend: Backend, rows: Array, centre: Array, weights: Array) -> Array:
    xp = backend.xp
    rows = xp.astype(rows - xp.astype(centre, rows.dtype, copy=False), xp.float32, copy=False)
    if weights is not None:
        rows *= xp.sqrt(xp.astype(weights, xp.float32, copy=False))
    return rows


class Matrix(ABC):
    """Rows of X on one backend. `array` is the library's own object, and is never written to."""

    is_sparse: bool
    is_loaded = True  # or else each use of `array` reads it

    def __init__(self, array: Any, backend: Backend) -> None:
        self.array = array
        self.backend = backend
        self.n_rows: int = array.shape[0]
        self.n_columns: int = array.shape[1]
        self.dtype = array.dtype

    @property
    @abstractmethod
    def stored(self) -> int:
        """How many entries are stored."""

    @abstractmethod
    def rows(self, start: int, stop: int) -> "Matrix":
        """Consecutive rows, without a copy where the library allows."""

    @abstractmethod
    def take(self, rows: Array) -> "Matrix":
        """A copy of the numbered rows."""

    @abstractmethod
    def columns(self, columns: Array) -> "Matrix":
        """A copy of the numbered columns, which ascend."""

    @abstractmethod
    def astype(self, dtype: Any) -> "Matrix":
        """The matrix in another type; itself if it has that type."""

    @abstractmethod
    def dense(self, dtype: Any = None) -> Array:
        """An array, by default of float64, which may be the matrix's own. For blocks of bounded size."""

    @abstractmethod
    def squared(self) -> "Matrix":
        """Each entry squared."""

    @abstractmethod
    def square_sum(self) -> Array:
        """The sum of all squared entries, which is finite only if they all are."""

    @abstractmethod
    def ending_in(self, rows: Array) -> "Matrix":
        """With these dense rows in place of its last ones. Only for a copy, which it may overwrite."""

    @abstractmethod
    def _scores(self, coefficients: Array) -> Array: ...

    @abstractmethod
    def _rmatvec(self, values: Array) -> Array: ...

    @abstractmethod
    def _work(self, n_outputs: int) -> float:
        """The time of a product, in sparse multiplications."""

    def uploaded(self, backend: Backend) -> "Matrix":
        """A host matrix on a device."""
        return type(self)(backend.upload(self.array), backend)

    def take_runs(self, runs: Array, length: int) -> "Matrix":
        """A copy of the numbered runs of `length` rows each."""
        return self.take(self.backend.rows_of_runs(runs, length))

    def scores(self, coefficients: Array, offset: Array = None) -> Array:
        """`coefficients @ X.T + offset`: (K, p) to (K, n), or (p,) to (n,)."""
        scores = self.rough_scores(coefficients)
        return self.backend.floats(scores) if offset is None else scores + offset  # which makes it float64

    def rough_scores(self, coefficients: Array) -> Array:
        """`coefficients @ X.T` in the type of X."""
        backend = self.backend
        coefficients = backend.xp.astype(coefficients, self.dtype, copy=False)
        if not self._worth_threads(coefficients):
            return self._scores(coefficients)
        return self._joined(backend.map(lambda piece: piece[2]._scores(coefficients), self._pieces))

    def _joined(self, pieces: list[Array]) -> Array:
        xp = self.backend.xp
        if self.is_sparse:  # whose scores have the outputs of a row side by side
            return xp.concat([piece.T for piece in pieces]).T
        return xp.concat(pieces, axis=-1)

    def rmatvec(self, values: Array) -> Array:
        """`values @ X`, the rows summed with these multipliers: (K, n) to (K, p), or (n,) to (p,)."""
        return self.backend.floats(self.rough_rmatvec(values))

    def rough_rmatvec(self, values: Array) -> Array:
        """`rmatvec` in the type of X."""
        backend = self.backend
        values = backend.xp.astype(values, self.dtype, copy=False)
        if not self._worth_threads(values):
            return self._rmatvec(values)
        return summed(
            backend.map(lambda piece: piece[2]._rmatvec(values[..., piece[0] : piece[1]]), self._pieces)
        )

    def square_rmatvec(self, values: Array) -> Array:
        """`rmatvec` of the squared entries."""
        return self._sum_over(lambda a, b: self.rows(a, b).squared().rmatvec(values[..., a:b]), self._copies)

    def square_scores(self, coefficients: Array) -> Array:
        """`scores` of the squared entries."""
        pieces = self.backend.map(lambda span: self.rows(*span).squared().scores(coefficients), self._copies)
        return self.backend.xp.concat(pieces, axis=-1)

    @property
    def _copies(self) -> list[tuple[int, int]]:
        """Stretches of rows small enough to copy."""
        entries = int(workspace() / 32) if self.backend.accelerated else 2**18
        entries = max(entries, 8 * self.n_columns)
        return spans(self.n_rows, -(-self.stored // entries))

    def scatter(self, weights: Array | None, centre: Array, dtype: Any = None) -> Array:
        """The weighted Gram matrix (p, p) of the rows less `centre`, in float64, from products in `dtype`."""
        xp = self.backend.xp
        dtype = xp.float64 if dtype is None else dtype

        def gram(start: int, stop: int) -> Array:
            own = None if weights is None else weights[start:stop, None]
            rows = centred(self.backend, self.rows(start, stop).dense(self.dtype), centre, own, dtype)
            return self.backend.floats(self.backend.gram(rows.T))

        entries = int(workspace() / 64) if self.backend.accelerated else max(2**16, 4 * self.n_columns**2)
        return self._sum_over(gram, spans(self.n_rows, -(-self.n_rows * self.n_columns // entries)))

    def _sum_over(self, term: Callable[[int, int], Array], pieces: list[tuple[int, int]]) -> Array:
        count = min(self.backend.threads(), len(pieces) // 2)
        return sum_over(self.backend, lambda piece: term(*piece), pieces, count)

    def _worth_threads(self, operand: Array) -> bool:
        n_outputs = operand.shape[0] if operand.ndim == 2 else 1
        return self._work(n_outputs) > 2 * _THREAD_WORK and self.backend.threads() > 1

    @functools.cached_property
    def _pieces(self) -> list[tuple[int, int, "Matrix"]]:
        # Each piece returns p sums of its own, so it must hold more entries than that.
        count = min(self.backend.threads(), 2 + self.stored // max(_THREAD_WORK, 4 * self.n_columns))
        return [(start, stop, self.rows(start, stop)) for start, stop in spans(self.n_rows, count)]


class Dense(Matrix):
    is_sparse = False

    @property
    def stored(self) -> int:
        return self.n_rows * self.n_columns

    def rows(self, start: int, stop: int) -> Matrix:
        return self if stop - start == self.n_rows else Dense(self.array[start:stop, :], self.backend)

    def take(self, rows: Array) -> Matrix:
        return Dense(self.backend.take_rows(self.array, rows), self.backend)

    def columns(self, columns: Array) -> Matrix:
        return Dense(self.backend.take_rows(self.array.T, columns).T, self.backend)

    def take_runs(self, runs: Array, length: int) -> Matrix:
        return Dense(self.backend.take_runs(self.array, runs, length), self.backend)

    def astype(self, dtype: Any) -> Matrix:
        return self if dtype == self.dtype else Dense(self.backend.xp.astype(self.array, dtype), self.backend)

    def dense(self, dtype: Any = None) -> Array:
        return self.backend.xp.astype(
            self.array, self.backend.xp.float64 if dtype is None else dtype, copy=False
        )

    def squared(self) -> Matrix:
        return Dense(self.array * self.array, self.backend)

    def square_sum(self) -> Array:
        return self.backend.square_sums(self.array, None)

    def ending_in(self, rows: Array) -> Matrix:
        self.array[self.n_rows - rows.shape[0] :, :] = self.backend.xp.astype(rows, self.dtype)
        return self

    def _scores(self, coefficients: Array) -> Array:
        return coefficients @ self.array.T

    def _rmatvec(self, values: Array) -> Array:
        return self.backend.row_combinations(values, self.array)

    def _work(self, n_outputs: int) -> float:
        return self.stored * (4 + n_outputs) / 20


class Csr(Matrix):
    """A CSR matrix. On a GPU its indices are sorted and have no duplicates."""

    is_sparse = True
    _uses = 0  # of `rmatvec`

    @property
    def stored(self) -> int:
        return int(self.array.data.shape[0])

    def rows(self, start: int, stop: int) -> Matrix:
        if stop - start == self.n_rows:
            return self
        return Csr(self.backend.csr_rows(self.array, start, stop), self.backend)

    def take(self, rows: Array) -> Matrix:
        return Csr(self.backend.csr_take(self.array, rows), self.backend)

    def columns(self, columns: Array) -> Matrix:
        return Csr(self.backend.csr_columns(self.array, columns), self.backend)

    def astype(self, dtype: Any) -> Matrix:
        return self if dtype == self.dtype else self._with_values(self.array.data.astype(dtype))

    def dense(self, dtype: Any = None) -> Array:
        return Dense(self.backend.csr_to_dense(self.array), self.backend).dense(dtype)

    def squared(self) -> Matrix:
        return self._with_values(self.array.data * self.array.data)

    def square_sum(self) -> Array:
        return self.backend.square_sums(self.array.data, None)

    def ending_in(self, rows: Array) -> Matrix:
        last = Csr(self.backend.csr_from_dense(rows), self.backend).astype(self.dtype)
        return stacked([self.rows(0, self.n_rows - last.n_rows), last])

    def column_counts(self) -> Array:
        """How many entries each column stores."""
        backend, ones = self.backend, self.backend.xp.ones_like

        def count(start: int, stop: int) -> Array:
            rows = cast(Csr, self.rows(start, stop))
            return rows._with_values(ones(rows.array.data)).rmatvec(backend.zeros(stop - start) + 1.0)

        return self._sum_over(count, self._copies)

    def _with_values(self, values: Array) -> "Csr":
        # This shares the pattern. A constructor would check it, and make a GPU wait.
        matrix = copy.copy(self.array)
        matrix.data = values
        return Csr(matrix, self.backend)

    @functools.cached_property
    def _transposed(self) -> Any:
        return self.backend.csr_transpose(self.array)

    def _scores(self, coefficients: Array) -> Array:
        return _sparse_product(self.array, coefficients)

    def _rmatvec(self, values: Array) -> Array:
        self._uses += 1
        if self._uses == 2 and (copied := self.backend.csr_transposed_copy(self.array)) is not None:
            self._transposed = copied  # which only a matrix that is used again repays
        return _sparse_product(self._transposed, values)

    def _work(self, n_outputs: int) -> float:
        return self.stored * (2 + n_outputs) / 3


def _sparse_product(matrix: Any, vectors: Array) -> Array:
    """One vector goes as such, since sparse libraries have a quicker routine for it."""
    return (matrix @ vectors[0, :])[None, :] if vectors.shape[:-1] == (1,) else (matrix @ vectors.T).T


def stacked(matrices: Sequence[Matrix]) -> Matrix:
    """The rows of all the matrices, which are of one kind."""
    first, arrays = matrices[0], [matrix.array for matrix in matrices]
    if len(matrices) == 1:
        return first
    if first.is_sparse:
        return Csr(first.backend.csr_stack(arrays), first.backend)
    return Dense(first.backend.xp.concat(arrays), first.backend)
