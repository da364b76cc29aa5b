"""NumPy and SciPy."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import numpy as np
import scipy.sparse
from scipy.linalg import lapack

from seraplot.backend import threads
from seraplot.backend.base import LIFTS, Array, Backend, Item, Result, Terms
from seraplot.backend.matrix import summed

# NumPy's functions of these names are Python wrappers that cost more than a small reduction does.
_NUMPY = SimpleNamespace(**vars(np))
_NUMPY.take, _NUMPY.reshape = np.ndarray.take, np.ndarray.reshape
_REDUCTIONS = {
    "all": np.logical_and,
    "any": np.logical_or,
    "max": np.maximum,
    "min": np.minimum,
    "sum": np.add,
}
vars(_NUMPY).update({name: functools.partial(ufunc.reduce, axis=None) for name, ufunc in _REDUCTIONS.items()})
_NUMPY.linalg = SimpleNamespace(**vars(np.linalg) | {"diagonal": lambda stack: stack.diagonal(0, -2, -1)})
_NUMPY.astype = lambda array, dtype, copy=True: array.astype(dtype, copy=copy)
# A factorisation this large takes longer than handing it to a thread.
_THREADED_COLUMNS = 128
# So do this many multiplications.
_THREADED_PRODUCTS = 2**23


@functools.cache
def _empty(kind: type) -> dict[str, Any]:
    return vars(kind((1, 1)))


def _compressed(kind: type, shape: tuple[int, int], data: Array, indices: Array, indptr: Array) -> Any:
    """A sparse array over these very buffers: SciPy's constructor copies views of a larger one."""
    matrix: Any = object.__new__(kind)
    vars(matrix).update(_empty(kind), _shape=shape, data=data, indices=indices, indptr=indptr)
    return matrix


def _cholesky(matrix: np.ndarray) -> np.ndarray:
    """The factor is its lower triangle."""
    for lift in LIFTS:
        factor, failed = lapack.dpotrf(matrix.T, lower=True, clean=False)
        if not failed:
            break
        matrix = matrix + np.diag(lift * matrix.diagonal())
    return factor


def _total(values: np.ndarray) -> Array:
    if values.dtype == bool:
        return [np.count_nonzero(row) for row in values]
    # BLAS is the quicker for several rows, and by far where they are strided.
    is_one = values.size == values.shape[-1]
    return np.add.reduce(values, -1) if is_one else values @ np.ones(values.shape[-1], values.dtype)


class _Active:
    def __enter__(self) -> None:
        self._quiet = None
        if threads.own_threads.hold():
            # Solvers judge their own results, and a trial step may overflow on its way to being undone.
            self._quiet = np.errstate(all="ignore")
            self._quiet.__enter__()

    def __exit__(self, *error: Any) -> None:
        if self._quiet:
            self._quiet.__exit__(*error)
            threads.own_threads.__exit__()


class NumpyBackend(Backend):
    accelerated = False

    def __init__(self) -> None:
        super().__init__(_NUMPY, "cpu")

    def __reduce__(self) -> str:
        return "CPU"

    def active(self) -> AbstractContextManager[Any]:
        return _Active()

    def asarray(self, values: Any, dtype: Any = None) -> Array:
        return np.asarray(values, dtype)

    def zeros(self, shape: int | tuple[int, ...]) -> Array:
        return np.zeros(shape)

    def floats(self, array: Array) -> Array:
        return array.astype(np.float64, copy=False)

    def to_host(self, array: Array) -> np.ndarray:
        return array

    def stack(self, arrays: Sequence[Array]) -> Array:
        return np.array(arrays)

    def clip(self, array: Array, low: Any, high: Any) -> Array:
        if type(low) is float and type(high) is float:
            return array.clip(low, high)
        return np.minimum(np.maximum(array, low), high)

    def fraction(self, part: Array, whole: Array) -> Array:
        return min(max(part / whole, 0.0), 1.0)

    def take_rows(self, matrix: Array, rows: Array) -> Array:
        if matrix.flags.c_contiguous:
            return matrix.take(rows, axis=0)
        # `take` would first copy all of a matrix in any other order.
        return matrix.T.take(rows, axis=1).T if matrix.flags.f_contiguous else matrix[rows]

    def assembled(self, parts: Sequence[Array], places: Sequence[np.ndarray]) -> Array:
        whole = np.empty(
            (sum(map(len, parts)), *parts[0].shape[1:]), np.result_type(*{part.dtype for part in parts})
        )
        for part, own in zip(parts, places, strict=True):
            whole[own] = part
        return whole

    def take_runs(self, matrix: Array, runs: Array, length: int) -> Array:
        whole, width = matrix.shape[0] // length, matrix.shape[1]
        if matrix.strides[0] < matrix.strides[1]:
            return matrix.T[:, : whole * length].reshape(width, whole, length)[:, runs].reshape(width, -1).T
        return matrix[: whole * length].reshape(whole, length, width)[runs].reshape(-1, width)

    def put(self, array: Array, indices: Array, values: Array) -> Array:
        result = array.copy(order="K")
        result[..., indices] = values
        return result

    def smallest(self, vector: Array, count: int) -> Array:
        return np.sort(np.argpartition(vector, count - 1)[:count])

    def largest_in_rows(self, values: Array, count: int) -> Array:
        return np.argpartition(values, -count, axis=1)[:, -count:]

    def where_true(self, mask: Array) -> Array:
        return mask.nonzero()[0]

    def bin_sums(self, bins: Array, values: Array, count: int) -> Array:
        return np.bincount(bins, values, count)

    def packed(self, array: Array) -> Array:
        return np.ascontiguousarray(array)

    def count_positive(self, values: Array) -> Array:
        return np.array([np.count_nonzero(row) for row in values > 0.0], float)

    def reduced(self, function: Callable[..., Terms], *args: Any, dtype: Any = None) -> tuple[Any, Array]:
        values, terms = function(self, *args)
        return values, np.array(self.totals(terms))

    def totals(self, terms: list[tuple[Array, Array]]) -> list[Array]:
        return [_total(first) if second is None else self.dots(first, second) for first, second in terms]

    def plus_product(self, values: Array, first: Array, second: Array) -> Array:
        return values + first * second

    def scaled(self, values: Array, factor: float) -> Array:
        return np.multiply(values, factor, dtype=float)

    def over_sides(self, reduce: Callable[..., Array], values: Array) -> Array:
        return reduce(values, axis=(0, 2))[:, None]

    def dots(self, first: Array, second: Array) -> Array:
        if second.ndim == 1 and first.dtype == second.dtype:
            return first @ second
        if first.flags.c_contiguous and second.flags.c_contiguous:
            return np.vecdot(first, second)
        return np.einsum("...i,...i->...", first, second)  # walks memory in order, where vecdot strides

    def row_combinations(self, values: Array, matrix: Array) -> Array:
        if (
            values.ndim == 2 and len(values) == 2
        ):  # BLAS repacks the matrix for a GEMM, which two rows do not repay
            return np.array([row @ matrix for row in values])
        return values @ matrix

    def gram(self, rows: Array) -> Array:
        size, length = rows.shape[-2:]
        if (count := min(self.threads(), size * size * length // _THREADED_PRODUCTS, 4 * length // size)) < 2:
            return rows @ rows.mT
        return summed(self.map(lambda part: part @ part.mT, np.array_split(rows, count, axis=-1)))

    def with_diagonal(self, matrices: Array, added: Array) -> Array:
        size = added.shape[1]
        result = np.empty((max(len(matrices), len(added)), size, size))
        result[...] = matrices
        result.reshape(len(result), -1)[:, :: size + 1] += added
        return result

    def square_sums(self, matrix: Array, axis: int | None) -> Array:
        if axis is None and matrix.flags.forc:
            flat = matrix.ravel(order="K")
            return np.dot(flat, flat)
        if axis is None and matrix.ndim == 2:
            return np.einsum("ij,ij->", matrix, matrix)
        return np.einsum({None: "i,i->", 0: "ij,ij->j", 1: "ij,ij->i"}[axis], matrix, matrix)

    def root_inverse(self, stack: Array) -> Array:
        return np.array([lapack.dtrtri(root)[0] for root in np.linalg.qr(stack, mode="r")])

    def solver(self, matrices: Array) -> Callable[[Array], Array]:
        if len(matrices) == 1:
            factor = _cholesky(matrices[0])
            return lambda right: lapack.dpotrs(factor, right.T, lower=True)[0].T
        is_slow = matrices.shape[1] >= _THREADED_COLUMNS
        factors = self.map(_cholesky, matrices) if is_slow else list(map(_cholesky, matrices))
        return lambda right: np.array(
            [lapack.dpotrs(factor, side, lower=True)[0] for factor, side in zip(factors, right, strict=True)]
        )

    reusable_solver = solver

    def threads(self) -> int:
        return threads.thread_count()

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        return threads.parallel_map(function, items)

    @property
    def integer_library(self) -> Any:
        return np

    @property
    def sparse(self) -> Any:
        return scipy.sparse

    def csr_rows(self, matrix: Any, start: int, stop: int) -> Any:
        indptr = matrix.indptr[start : stop + 1]
        entries = slice(indptr[0], indptr[-1])
        parts = matrix.data[entries], matrix.indices[entries], indptr - indptr[0]
        return _compressed(scipy.sparse.csr_array, (stop - start, matrix.shape[1]), *parts)

    def csr_columns(self, matrix: Any, columns: Array) -> Any:
        # SciPy allows for any order and for repeats, and takes several times as long.
        places = np.full(matrix.shape[1], -1, matrix.indices.dtype)
        places[columns] = np.arange(len(columns))
        places = places.take(matrix.indices)
        kept = np.flatnonzero(places >= 0)
        indptr = np.searchsorted(kept, matrix.indptr).astype(places.dtype)
        parts = matrix.data.take(kept), places.take(kept), indptr
        return _compressed(scipy.sparse.csr_array, (matrix.shape[0], len(columns)), *parts)

    def csr_with_columns(self, matrix: Any, columns: Array, n_columns: int) -> Any:
        parts = matrix.data, columns.astype(matrix.indptr.dtype, copy=False), matrix.indptr
        return _compressed(scipy.sparse.csr_array, (matrix.shape[0], n_columns), *parts)

    def repeated(self, values: Array, ends: Array) -> Array:
        return np.repeat(values, np.diff(ends))

    def csr_transpose(self, matrix: Any) -> Any:
        parts = matrix.data, matrix.indices, matrix.indptr
        return _compressed(scipy.sparse.csc_array, matrix.shape[::-1], *parts)


CPU = NumpyBackend()
