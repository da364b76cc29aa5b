"""A stand-in for a GPU on NumPy, which takes a GPU's batch and block sizes, and counts."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import numpy as np
import scipy.sparse

from seraplot.backend import arguments, cuda
from seraplot.backend.base import SHORT_SUM, Backend
from seraplot.backend.cpu import CPU

# The host's time for a launch and for a read, and the latency of a factorisation for each of its columns.
CALL, READ, FACTOR_COLUMN = 15e-6, 30e-6, 2e-6
# Passes over its data that a radix sort makes, and that a sparse product's scattered access is worth.
SORT_PASSES, SPARSE_PASSES = 12, 2
_VIEWS = {np.reshape, np.broadcast_to, np.linalg.diagonal, np.shape, np.ndim, np.size}
# The operations of one value, and the launches of one call, where they are not 1.
_OPERATIONS = {np.exp: 20, np.log: 20, np.log1p: 20, np.sqrt: 8, np.divide: 8}
_LAUNCHES = {np.nonzero: 4, np.unique_values: 9, np.argsort: 2, np.sort: 2, np.take_along_axis: 5}


@dataclass(frozen=True)
class Card:
    """Bytes and operations a second, a little under the maker's peaks."""

    name: str
    bandwidth: float
    single: float
    double: float


CARDS = Card("H100", 3e12, 5e13, 3e13), Card("RTX 4090", 9e11, 6e13, 1.1e12)


@dataclass
class Tally:
    calls: int = 0  # launches
    reads: int = 0
    bytes: float = 0.0
    single: float = 0.0  # operations in float32
    double: float = 0.0
    largest_float64: int = 0  # entries
    host_times: tuple[float, ...] = (0.0,) * len(CARDS)
    device_times: tuple[float, ...] = (0.0,) * len(CARDS)  # when the last kernel ends
    is_paused: bool = field(default=False, repr=False)
    _charged: tuple[float, float] = (0.0, 0.0)  # the operations that earlier launches took time for

    def compute(self, operations: float, dtype: Any) -> None:
        """They take time in the next launch, so that a fused kernel has those of all its parts."""
        self.single += operations * (dtype == np.float32)
        self.double += operations * (dtype == np.float64)

    def call(self, moved: float, latency: float = 0.0, launches: int = 1) -> None:
        """The host queues kernels, which start once the device is free."""
        if self.is_paused:
            return
        single, double = self.single - self._charged[0], self.double - self._charged[1]
        self.calls, self.bytes, self._charged = (
            self.calls + launches,
            self.bytes + moved,
            (self.single, self.double),
        )
        self.host_times = tuple(time + launches * CALL for time in self.host_times)
        self.device_times = tuple(
            max(times) + max(moved / card.bandwidth, single / card.single + double / card.double) + latency
            for card, *times in zip(CARDS, self.host_times, self.device_times, strict=True)
        )

    def read(self) -> None:
        if not self.is_paused:
            self.reads += 1
            self.host_times = tuple(
                max(times) + READ for times in zip(self.host_times, self.device_times, strict=True)
            )

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self.is_paused = self.is_paused, True
        yield
        self.is_paused = before


TALLY = Tally()


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return type(value)(map(_plain, value)) if type(value) in (tuple, list) else value
    return value.view(np.ndarray) if isinstance(value, Counted) else value


def _counted(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_counted, value))
    if not isinstance(value, np.ndarray | np.generic):
        return value
    TALLY.largest_float64 = max(TALLY.largest_float64, value.size * (value.dtype == np.float64))
    return np.asarray(value).view(Counted)


def _size(value: Any) -> int:
    if isinstance(value, tuple | list):
        return sum(map(_size, value))
    return value.nbytes if isinstance(value, np.ndarray) else 0


class Counted(np.ndarray):
    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        inputs = _plain(inputs)
        result = getattr(ufunc, method)(*inputs, **{name: _plain(value) for name, value in options.items()})
        each = 2.0 * inputs[0].shape[-1] if ufunc is np.matmul else _OPERATIONS.get(ufunc, 1)
        TALLY.compute(each * np.size(inputs[0] if method == "reduce" else result), result.dtype)
        TALLY.call(_size(inputs) + _size(result))
        return _counted(result)

    def __array_function__(self, function: Any, _: Any, args: Any, options: Any) -> Any:
        result = function(*_plain(args), **{name: _plain(value) for name, value in options.items()})
        if function is np.take:
            TALLY.call(2 * _size(result))
        elif function.__module__ == "numpy.linalg" and function not in _VIEWS:
            columns = args[0].shape[-1]
            TALLY.compute(2.0 * args[0].size * columns, args[0].dtype)
            TALLY.call(_size(args), FACTOR_COLUMN * columns, launches=3)
        elif (
            function not in _VIEWS
            and result is not args[0]
            and not (function is np.astype and result.base is not None)
        ):
            is_sort = function in (np.sort, np.argsort, np.unique_values)
            launches = (
                len(args[0]) if function is np.concat and len(args[0]) <= 8 else _LAUNCHES.get(function, 1)
            )
            TALLY.compute(
                np.size(result if function is not np.sum else args[0]), getattr(result, "dtype", None)
            )
            TALLY.call((_size(args) + _size(result)) * (SORT_PASSES if is_sort else 1), launches=launches)
        if function in (np.nonzero, np.unique_values):
            TALLY.read()
        return _counted(result)

    def __getitem__(self, key: Any) -> Any:
        return _counted(self.view(np.ndarray)[_plain(key)])

    def __bool__(self) -> bool:
        return bool(self.get())

    def __float__(self) -> float:
        return float(self.get())

    def __int__(self) -> int:
        return int(self.get())

    def get(self) -> np.ndarray:
        TALLY.read()
        return self.view(np.ndarray)


class CountedSparse:
    """A SciPy matrix whose products and cuts are counted."""

    def __init__(self, matrix: Any) -> None:
        self._pattern, self.shape, self.data = matrix, matrix.shape, _counted(matrix.data)

    @property
    def dtype(self) -> Any:
        return self.data.dtype

    @property
    def indices(self) -> Any:
        return _counted(self._pattern.indices)

    @property
    def indptr(self) -> Any:
        return _counted(self._pattern.indptr)

    @property
    def matrix(self) -> Any:
        matrix = copy.copy(self._pattern)
        matrix.data = _plain(self.data)
        return matrix

    def __matmul__(self, operand: Any) -> Any:
        result = self.matrix @ _plain(operand)
        TALLY.compute(2.0 * self.data.size * math.prod(operand.shape[1:]), self.dtype)
        TALLY.call(
            SPARSE_PASSES * _size([self.matrix.data, self.matrix.indices]) + _size([operand, result]),
            latency=2 * CALL,
            launches=2,  # the result is zeroed first
        )
        return _counted(result)

    def __getitem__(self, rows: Any) -> "CountedSparse":
        result = self.matrix[_plain(rows)]
        TALLY.read()
        TALLY.read()
        TALLY.call(2 * _size([result.data, result.indices]), launches=4 if isinstance(rows, slice) else 8)
        return CountedSparse(result)

    @property
    def T(self) -> "CountedSparse":
        return CountedSparse(self.matrix.T)

    def toarray(self) -> Any:
        TALLY.call(self.dtype.itemsize * math.prod(self.shape), launches=2)
        return _counted(self.matrix.toarray())


class CountingBackend(Backend):
    """Counts as one call what CuPy's backend does in one kernel."""

    name, sparse = "cuda:0", scipy.sparse

    def __init__(self) -> None:
        super().__init__(np, "cpu")

    def _kernel(self, function: Callable[..., Any], *args: Any, launches: int = 1) -> Any:
        with TALLY.paused():
            result = function(*_plain(args))
        TALLY.call(_size(args) + _size(result), launches=launches)
        return _counted(result)

    def free_bytes(self) -> float:
        return 6e10

    def upload(self, matrix: Any) -> Any:
        return CountedSparse(matrix) if scipy.sparse.issparse(matrix) else matrix.view(Counted)

    def asarray(self, values: Any, dtype: Any = None) -> Any:
        return self._kernel(np.asarray, values, dtype, launches=0)

    def to_host(self, array: Any) -> np.ndarray:
        return array.get()

    def zeros(self, shape: Any) -> Any:
        return self._kernel(np.zeros, shape)

    def full(self, shape: Any, value: float) -> Any:
        return self._kernel(np.full, shape, value)

    def arange(self, stop: int) -> Any:
        return self._kernel(np.arange, stop)

    def eye(self, size: int) -> Any:
        return self._kernel(np.eye, size, launches=0)

    def put(self, array: Any, indices: Any, values: Any) -> Any:
        return self._kernel(CPU.put, array, indices, values, launches=2)

    def square_sums(self, matrix: Any, axis: int | None) -> Any:
        return self._kernel(CPU.square_sums, matrix, axis)

    def csr_from_dense(self, array: Any) -> Any:
        TALLY.read()
        return CountedSparse(scipy.sparse.csr_array(_plain(array)))

    def csr_stack(self, matrices: Any) -> Any:
        TALLY.call(2 * _size([part.data for part in matrices]), latency=4 * CALL)
        return CountedSparse(scipy.sparse.vstack([part.matrix for part in matrices], format="csr"))

    def csr_with_columns(self, matrix: Any, columns: Any, n_columns: int) -> Any:
        TALLY.read()
        return CountedSparse(CPU.csr_with_columns(matrix.matrix, _plain(columns), n_columns))

    def bin_sums(self, bins: Any, values: Any, count: int) -> Any:
        return self._kernel(CPU.bin_sums, bins, values, count, launches=2)

    def renumbered(self, keys: Any, count: int) -> Any:
        TALLY.read()
        return self._kernel(CPU.renumbered, keys, count, launches=9)

    def stack(self, arrays: Any) -> Any:
        return self._kernel(np.stack, list(arrays), launches=-(-len(arrays) // 4))

    def dots(self, first: Any, second: Any) -> Any:
        if first.shape[-1] > SHORT_SUM and max(first.size, second.size) > first.shape[-1]:
            return super().dots(first, second)
        TALLY.compute(2 * first.size, first.dtype)
        return self._kernel(super().dots, first, second)

    def solver(self, matrices: Any) -> Callable[[Any], Any]:
        count, size = matrices.shape[:2]
        each = count if size > 256 else 1 + 0.5 * (count > 1)
        TALLY.compute(count * size**3 / 3, matrices.dtype)
        TALLY.call(4 * matrices.nbytes, FACTOR_COLUMN * size * int(each), int(5 * each))
        TALLY.read()
        solve = CPU.solver(_plain(matrices))
        return lambda right: self._kernel(solve, right, launches=int(2.7 * each))

    reusable_solver = solver

    def fused(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def kernel(*arrays: Any) -> Any:
            largest = TALLY.largest_float64  # what a kernel holds in registers takes no memory
            with TALLY.paused():
                result = function(self, *arrays)
            TALLY.largest_float64 = largest
            TALLY.call(_size(arrays) + _size(result))
            return _counted(result)

        return kernel

    def reduced(self, function: Callable[..., Any], *args: Any, dtype: Any = None) -> Any:
        with TALLY.paused():
            values, sums = super().reduced(function, *args, dtype=dtype)
        arrays = arguments.split(args)[0]
        terms = sums.nbytes * max(array.shape[-1] for array in arrays if array.ndim)
        TALLY.call(_size(arrays) + _size(values) + 2 * terms, launches=2)
        return values, sums


@contextmanager
def counting() -> Iterator[Tally]:
    """Within this, `device="cuda"` is the counting device. The upload of X is free."""
    device = CountingBackend()
    vars(TALLY).update(vars(Tally()))
    with (
        mock.patch.multiple(
            cuda, device_count=lambda: 1, current_index=lambda: 0, working_backend=lambda _: device
        ),
        np.errstate(all="ignore"),
    ):
        yield TALLY
