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

from seraplot.backend import cuda
from seraplot.backend.base import Backend
from seraplot.backend.cpu import CPU

# An H100: the host's time for an array call and for a read, bytes and float64 operations a second,
# and the latency of a factorisation for each of its columns.
CALL, READ, BANDWIDTH, FLOPS, FACTOR_COLUMN = 15e-6, 30e-6, 3e12, 3e13, 2e-6
# Passes over its data that a radix sort makes, and that a sparse product's scattered access is worth.
SORT_PASSES, SPARSE_PASSES = 12, 2
_VIEWS = {np.reshape, np.broadcast_to, np.linalg.diagonal, np.shape, np.ndim}


@dataclass
class Tally:
    calls: int = 0
    reads: int = 0
    bytes: float = 0.0
    largest_float64: int = 0  # entries
    host_time: float = 0.0
    device_time: float = 0.0  # when the last kernel ends
    is_paused: bool = field(default=False, repr=False)

    def call(self, moved: float, flops: float = 0.0, latency: float = 0.0) -> None:
        """The host queues a kernel, which starts once the device is free."""
        if not self.is_paused:
            self.calls, self.bytes, self.host_time = self.calls + 1, self.bytes + moved, self.host_time + CALL
            self.device_time = (
                max(self.device_time, self.host_time) + max(moved / BANDWIDTH, flops / FLOPS) + latency
            )

    def read(self) -> None:
        if not self.is_paused:
            self.reads, self.host_time = self.reads + 1, max(self.host_time, self.device_time) + READ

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
        flops = 2.0 * np.size(result) * inputs[0].shape[-1] if ufunc is np.matmul else 0.0
        TALLY.call(_size(inputs) + _size(result), flops)
        return _counted(result)

    def __array_function__(self, function: Any, _: Any, args: Any, options: Any) -> Any:
        result = function(*_plain(args), **{name: _plain(value) for name, value in options.items()})
        if function is np.take:
            TALLY.call(2 * _size(result))
        elif function.__module__ == "numpy.linalg" and function not in _VIEWS:
            columns = args[0].shape[-1]
            TALLY.call(_size(args), 2.0 * args[0].size * columns, FACTOR_COLUMN * columns)
        elif (
            function not in _VIEWS
            and result is not args[0]
            and not (function is np.astype and result.base is not None)
        ):
            is_sort = function in (np.sort, np.argsort, np.unique_values)
            TALLY.call((_size(args) + _size(result)) * (SORT_PASSES if is_sort else 1))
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
        TALLY.call(
            SPARSE_PASSES * _size([self.matrix.data, self.matrix.indices]) + _size([operand, result]),
            latency=2 * CALL,
        )
        return _counted(result)

    def __getitem__(self, rows: Any) -> "CountedSparse":
        result = self.matrix[_plain(rows)]
        TALLY.read()
        TALLY.call(2 * _size([result.data, result.indices]), latency=4 * CALL)
        return CountedSparse(result)

    @property
    def T(self) -> "CountedSparse":
        return CountedSparse(self.matrix.T)

    def toarray(self) -> Any:
        TALLY.read()
        TALLY.call(self.dtype.itemsize * math.prod(self.shape))
        return _counted(self.matrix.toarray())


class CountingBackend(Backend):
    """Counts as one call what CuPy's backend does in one kernel."""

    name, sparse = "cuda:0", scipy.sparse

    def __init__(self) -> None:
        super().__init__(np, "cpu")

    def _kernel(self, function: Callable[..., Any], *args: Any) -> Any:
        with TALLY.paused():
            result = function(*_plain(args))
        TALLY.call(_size(args) + _size(result))
        return _counted(result)

    def free_bytes(self) -> float:
        return 6e10

    def upload(self, matrix: Any) -> Any:
        return CountedSparse(matrix) if scipy.sparse.issparse(matrix) else matrix.view(Counted)

    def asarray(self, values: Any, dtype: Any = None) -> Any:
        return self._kernel(np.asarray, values, dtype)

    def to_host(self, array: Any) -> np.ndarray:
        return array.get()

    def zeros(self, shape: Any) -> Any:
        return self._kernel(np.zeros, shape)

    def arange(self, stop: int) -> Any:
        return self._kernel(np.arange, stop)

    def eye(self, size: int) -> Any:
        return self._kernel(np.eye, size)

    def put(self, array: Any, indices: Any, values: Any) -> Any:
        return self._kernel(CPU.put, array, indices, values)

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
        return self._kernel(CPU.bin_sums, bins, values, count)

    def renumbered(self, keys: Any, count: int) -> Any:
        TALLY.read()
        return self._kernel(CPU.renumbered, keys, count)

    def dots(self, first: Any, second: Any) -> Any:
        return (
            self._kernel(super().dots, first, second)
            if first.shape[-1] <= cuda.SHORT_SUM
            else super().dots(first, second)
        )

    def fused(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arrays: self._kernel(lambda *plain: function(self, *plain), *arrays)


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
