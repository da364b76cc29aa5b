"""An array namespace on one device, and what the Array API standard leaves out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias, TypeVar

import numpy as np

from seraplot.backend import arguments
from seraplot.backend.threads import prefetched

Array: TypeAlias = Any
# Row values, and pairs whose products are to be summed. The second may be None, and the first then a mask.
Terms: TypeAlias = tuple[tuple[Array, ...], list[tuple[Array, Array]]]
Item = TypeVar("Item")
Result = TypeVar("Result")
# Added to a divisor that may be zero.
TINY = 1e-300
# Where round-off has made a matrix indefinite, its diagonal is raised by these shares in turn.
LIFTS = (1e-13, 1e-10, 1e-7, 1e-4, 1.0)
# A GPU takes a sum of up to so many products in one kernel.
SHORT_SUM = 4096
_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "real floating": "f",
    "complex floating": "c",
}


def _is_positive(backend: "Backend", values: Array) -> Array:
    return backend.floats(values > 0.0)


def _plus_product(_: "Backend", values: Array, first: Array, second: Array) -> Array:
    return values + first * second


def _scaled(backend: "Backend", values: Array, factor: float) -> Array:
    return backend.floats(values) * factor


class Backend:
    """Any namespace that follows the standard. Subclasses replace what their library does better.

    `accelerated` says that calls and host reads are dear and arithmetic is cheap, so solvers
    size their batches and blocks for a GPU.
    """

    name = "cpu"
    accelerated = True

    def __init__(self, xp: Any, device: Any = None) -> None:
        self.xp = xp
        self.device = device

    def active(self) -> AbstractContextManager[Any]:
        """The context in which every computation on this backend runs."""
        return nullcontext()

    def free_bytes(self) -> float:
        """What is left of the device's memory."""
        return float("inf")

    def asarray(self, values: Any, dtype: Any = None) -> Array:
        """Host values, or an array of this backend, on the device."""
        return self.xp.asarray(values, dtype=dtype, device=self.device)

    def to_host(self, array: Array) -> np.ndarray:
        """A NumPy copy or view. This waits for the device."""
        return np.from_dlpack(array)

    def owns(self, value: Any) -> bool:
        """Whether `value` is an array or sparse matrix of this backend."""
        return getattr(value, "device", None) == self.device

    def stack(self, arrays: Sequence[Array]) -> Array:
        """Small arrays of one shape and dtype along a new first axis."""
        return self.xp.stack(arrays)

    def read(self, *arrays: Array) -> np.ndarray:
        """Arrays of one shape and dtype, stacked on the host for the price of one wait."""
        return self.to_host(self.stack(arrays))

    def zeros(self, shape: int | tuple[int, ...]) -> Array:
        return self.xp.zeros(shape, dtype=self.xp.float64, device=self.device)

    def full(self, shape: int | tuple[int, ...], value: float) -> Array:
        return self.xp.full(shape, value, dtype=self.xp.float64, device=self.device)

    def arange(self, stop: int) -> Array:
        return self.xp.arange(stop, dtype=self.xp.int64, device=self.device)

    def eye(self, size: int) -> Array:
        return self.xp.eye(size, dtype=self.xp.float64, device=self.device)

    def kind(self, dtype: Any) -> str:
        """NumPy's letter for a type of number."""
        if isinstance(dtype, np.dtype):
            return dtype.kind
        return next(letter for name, letter in _KINDS.items() if self.xp.isdtype(dtype, name))

    def floats(self, array: Array) -> Array:
        """`array` in float64, the type of everything but X."""
        return self.xp.astype(array, self.xp.float64, copy=False)

    def clip(self, array: Array, low: Any, high: Any) -> Array:
        return self.xp.minimum(self.xp.maximum(array, low), high)

    def fraction(self, part: Array, whole: Array) -> Array:
        """`part / whole` of two scalars, kept between 0 and 1."""
        return self.clip(part / whole, 0.0, 1.0)

    def select(self, values: Array, rows: slice | Array) -> Array:
        """Row values at a slice of the rows or at numbered rows, which for a vector may be (K, m)."""
        if isinstance(rows, slice):
            return values[..., rows]
        if rows.ndim == 1:
            return self.xp.take(values, rows, axis=-1)
        return self.xp.reshape(self.xp.take(values, self.xp.reshape(rows, (-1,))), rows.shape)

    def is_packed(self, matrix: Array) -> bool:
        """Whether a product reads the dense matrix where it lies, and makes no copy of it."""
        return True

    def take_rows(self, matrix: Array, rows: Array) -> Array:
        return self.xp.take(matrix, rows, axis=0)

    def assembled(self, parts: Sequence[Array], places: Sequence[np.ndarray]) -> Array:
        """One array that has the rows of each part at its `places`."""
        return self.take_rows(self.xp.concat(parts), self.asarray(np.argsort(np.concatenate(places))))

    def take_runs(self, matrix: Array, runs: Array, length: int) -> Array:
        """The rows of the numbered runs of `length` rows each."""
        return self.take_rows(matrix, self.rows_of_runs(runs, length))

    def rows_of_runs(self, runs: Array, length: int) -> Array:
        return self.xp.reshape(runs[:, None] * length + self.arange(length), (-1,))

    def put(self, array: Array, indices: Array, values: Array) -> Array:
        """A copy of `array` with `values` at one or more ascending `indices` of its last axis."""
        xp = self.xp
        positions = self.arange(array.shape[-1])
        nearest = xp.minimum(xp.searchsorted(indices, positions), indices.shape[0] - 1)
        return xp.where(xp.take(indices, nearest) == positions, xp.take(values, nearest, axis=-1), array)

    def smallest(self, vector: Array, count: int) -> Array:
        """Ascending indices of the `count` smallest entries."""
        return self.xp.sort(self.xp.argsort(vector)[:count])

    def largest_in_rows(self, values: Array, count: int) -> Array:
        """The indices (K, count) of each row's largest entries, in any order."""
        return self.xp.argsort(values, axis=1)[:, -count:]

    def where_true(self, mask: Array) -> Array:
        """Ascending indices of the true entries. This waits for the device."""
        return self.xp.nonzero(mask)[0]

    def bin_sums(self, bins: Array, values: Array, count: int) -> Array:
        """The sum of the `values` (n,) in each of `count` numbered bins."""
        xp, step = self.xp, max(1, 2**22 // count)
        numbers, sums = self.arange(count)[:, None], self.zeros(count)
        for start in range(0, bins.shape[0], step):
            rows = slice(start, min(start + step, bins.shape[0]))
            sums = sums + xp.sum(xp.where(bins[rows] == numbers, values[rows], 0.0), axis=1)
        return sums

    def packed(self, array: Array) -> Array:
        """`array` with its last axis contiguous, where the library has such a notion."""
        return array

    def count_positive(self, values: Array) -> Array:
        """How many entries of each row are positive. CuPy's count gives a row one thread block."""
        return self.xp.sum(self.fused(_is_positive)(values), axis=1)

    def over_sides(self, reduce: Callable[..., Array], values: Array) -> Array:
        """`reduce` of (2, K, m) to (K, 1), in the two steps that a GPU has fast kernels for."""
        return reduce(reduce(values, axis=2, keepdims=True), axis=0)

    def dots(self, first: Array, second: Array) -> Array:
        """Inner products along the last axis."""
        return self.xp.sum(first * second, axis=-1)

    def row_combinations(self, values: Array, matrix: Array) -> Array:
        """`values @ matrix`, for a dense matrix of many rows."""
        return values @ matrix

    def gram(self, rows: Array) -> Array:
        """The products of the rows of a matrix, or of each of a stack, with each other."""
        return rows @ rows.mT

    def with_diagonal(self, matrices: Array, added: Array) -> Array:
        """A stack (K, m, m) with `added` (K, m) on its diagonals. One matrix may serve them all."""
        return self.plus_product(matrices, added[:, None, :], self.eye(added.shape[1]))

    def square_sums(self, matrix: Array, axis: int | None) -> Array:
        return self.xp.sum(matrix * matrix, axis=axis)

    def root_inverse(self, stack: Array) -> Array:
        """The inverse of the R of each QR factorisation of a stack (K, m, p)."""
        return self.xp.linalg.inv(self.xp.linalg.qr(stack)[1])

    def solver(self, matrices: Array) -> Callable[[Array], Array]:
        """Solves with a stack (K, m, m) of positive definite matrices, for right sides (K, m).

        One matrix may serve them all.
        """
        if matrices.shape[0] == 1:
            return lambda right: self.xp.linalg.solve(matrices[0, ...], right.T).T
        return lambda right: self.xp.linalg.solve(matrices, right[..., None])[..., 0]

    def reusable_solver(self, matrices: Array) -> Callable[[Array], Array]:
        """As `solver`, for many right sides that need less accuracy."""
        xp = self.xp
        scale = 1.0 / xp.sqrt(xp.linalg.diagonal(matrices))  # or the columns' units would decide the pivots
        scale = scale[:, :, None] * scale[:, None, :]
        inverse = xp.linalg.inv(matrices * scale) * scale
        if matrices.shape[0] == 1:
            return lambda right: right @ inverse[0, ...]
        return lambda right: (inverse @ right[:, :, None])[:, :, 0]

    def fused(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function(backend, *arrays)`, elementwise and without branches, as one kernel where possible."""
        return lambda *arrays: function(self, *arrays)

    def reduced(self, function: Callable[..., Terms], *args: Any, dtype: Any = None) -> tuple[Any, Array]:
        """The values of `function(backend, *args)`, and its terms summed along the last axis and stacked.

        The function is elementwise, so one kernel can run it, in `dtype` if there is one. Arguments may be
        dataclasses of arrays. It may branch on any that is no array, for which the kernel is then compiled.
        """
        if dtype is not None:
            arrays, templates = arguments.split(args)
            args = tuple(
                arguments.joined([self.xp.astype(own, dtype, copy=False) for own in arrays], templates)
            )
        values, terms = function(self, *args)
        return values, self.stack(self.totals(terms))

    def totals(self, terms: list[tuple[Array, Array]]) -> list[Array]:
        xp, dtype = self.xp, terms[0][0].dtype
        return [
            xp.sum(xp.astype(first, dtype, copy=False), axis=-1)
            if second is None
            else self.dots(first, second)
            for first, second in terms
        ]

    def plus_product(self, values: Array, first: Array, second: Array) -> Array:
        return self.fused(_plus_product)(values, first, second)

    def scaled(self, values: Array, factor: float) -> Array:
        """In float64."""
        return self.fused(_scaled)(values, factor)

    def threads(self) -> int:
        """How many items `map` would run at once."""
        return 1

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        return [function(item) for item in items]

    def upload(self, matrix: Any) -> Any:
        """A dense or CSR host matrix on the device, complete on return."""
        return self.asarray(matrix)

    def streamed(self, load: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """`load` of each item, where the next upload overlaps the work on the current one."""
        return prefetched(load, items)

    @property
    def integer_library(self) -> Any:
        """A module with NumPy's interface to the bits of this backend's arrays, if there is one."""
        return None

    @property
    def sparse(self) -> Any:
        """The module of sparse matrices, with SciPy's interface."""
        raise TypeError(f"{self.xp.__name__} has no sparse matrices; pass dense data or device='cpu'.")

    def csr_rows(self, matrix: Any, start: int, stop: int) -> Any:
        return matrix[start:stop]

    def csr_columns(self, matrix: Any, columns: Array) -> Any:
        return matrix[:, columns]

    def csr_take(self, matrix: Any, rows: Array) -> Any:
        return matrix[rows]

    def csr_to_dense(self, matrix: Any) -> Array:
        return matrix.toarray()

    def csr_transposed_copy(self, matrix: Any) -> Any:
        """The transpose as CSR, if its products are quicker so and there is room. Otherwise None."""
        return None

    def csr_from_dense(self, array: Array) -> Any:
        return self.sparse.csr_matrix(array)

    def csr_stack(self, matrices: Sequence[Any]) -> Any:
        return self.sparse.vstack(matrices, format="csr")

    def csr_transpose(self, matrix: Any) -> Any:
        return matrix.T

    def csr_with_columns(self, matrix: Any, columns: Array, n_columns: int) -> Any:
        """The same entries in other `columns`, which keep their order within each row."""
        parts = matrix.data, columns.astype(matrix.indptr.dtype, copy=False), matrix.indptr
        result = self.sparse.csr_matrix(parts, shape=(matrix.shape[0], n_columns))
        result.has_canonical_format = True
        return result

    def repeated(self, values: Array, ends: Array) -> Array:
        """Each value once for each entry of a sparse matrix between two of the `ends`."""
        return values[self.xp.searchsorted(ends, self.arange(int(ends[-1])), side="right") - 1]

    def renumbered(self, keys: Array, count: int) -> tuple[Array, Array]:
        """The distinct `keys` of sparse entries, which are below `count`, and each key's place among them."""
        xp = self.xp
        is_used, places = xp.zeros(count, dtype=xp.bool), xp.empty(count, dtype=xp.int32)
        is_used[keys] = True
        kept = self.where_true(is_used)
        places[kept] = xp.arange(kept.shape[0], dtype=xp.int32)
        return kept, places.take(keys)
