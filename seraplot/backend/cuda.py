"""CuPy on one CUDA device. Every line that only CuPy reaches is in this file."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import numpy as np

from seraplot.backend.base import Array, Backend, Item, Result
from seraplot.backend.matrix import spans

# CuPy stages an upload in pinned memory as large as the array, so a large one goes in pieces.
_UPLOAD_BYTES = 2**27
SHORT_SUM = 4096
_INSTALL = 'install the extra for your CUDA version, such as pip install ".[cuda12]" in a clone of seraplot'


class NoGpu(RuntimeError):
    """CuPy, the driver or the device is missing."""


class BrokenGpu(RuntimeError):
    """The device is there but cannot run a fit."""


class CupyBackend(Backend):
    def __init__(self, index: int) -> None:
        import array_api_compat.cupy
        import cupy

        super().__init__(array_api_compat.cupy, cupy.cuda.Device(index))
        self.name, self._cupy = f"cuda:{index}", cupy
        self._kernels: dict[Callable[..., Any], Callable[..., Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return backend, (self.device.id,)

    @property
    def integer_library(self) -> ModuleType:
        return self._cupy

    @property
    def sparse(self) -> Any:
        import cupyx.scipy.sparse

        return cupyx.scipy.sparse

    def active(self) -> AbstractContextManager[Any]:
        # Kernels and new arrays go to the current device, whatever device their operands are on.
        return self._cupy.cuda.Device(self.device.id)

    def free_bytes(self) -> float:
        with self.active():
            pool = self._cupy.get_default_memory_pool()
            free = self.device.mem_info[0] + pool.free_bytes()
            return float(min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free)

    def asarray(self, values: Any, dtype: Any = None) -> Array:
        return self._cupy.asarray(values, dtype=dtype)

    def to_host(self, array: Array) -> np.ndarray:
        return array.get()

    def owns(self, value: Any) -> bool:
        return isinstance(value, self._cupy.ndarray) or self.sparse.issparse(value)

    def clip(self, array: Array, low: Any, high: Any) -> Array:
        cupy = self._cupy  # compat's `clip` waits for the device, and cannot be fused
        return cupy.minimum(cupy.maximum(array, low), high)

    def is_packed(self, matrix: Array) -> bool:
        return bool(matrix.flags.c_contiguous or matrix.flags.f_contiguous)

    def put(self, array: Array, indices: Array, values: Array) -> Array:
        result = array.copy(order="K")
        result[..., indices] = values
        return result

    def bin_sums(self, bins: Array, values: Array, count: int) -> Array:
        sums = self.zeros(count)
        self._cupy.add.at(sums, bins, values)  # `bincount` would wait for the device
        return sums

    def square_sums(self, matrix: Array, axis: int | None) -> Array:
        return _square_sum_kernel()(matrix, axis=axis)

    def dots(self, first: Array, second: Array) -> Array:
        # A small sum is one kernel. A long one needs CuPy's own `sum`, which spreads it over the device.
        return (
            _dot_kernel()(first, second, axis=-1)
            if first.shape[-1] <= SHORT_SUM
            else super().dots(first, second)
        )

    def solver(self, matrices: Array) -> Callable[[Array], Array]:
        if matrices.shape[0] == 1 or _suits_batched(matrices):
            return super().solver(matrices)
        stack, solve = self._cupy.stack, self._cupy.linalg.solve
        return lambda right: stack(
            [solve(matrix, side) for matrix, side in zip(matrices, right, strict=True)]
        )

    def inverse(self, matrices: Array) -> Array:
        inverse = self._cupy.linalg.inv
        return (
            inverse(matrices)
            if _suits_batched(matrices)
            else self._cupy.stack([inverse(one) for one in matrices])
        )

    def root_inverse(self, stack: Array) -> Array:
        return self.inverse(self._cupy.linalg.qr(stack, mode="r"))

    def fused(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if function not in self._kernels:
            kernel = super().fused(function)
            self._kernels[function] = self._cupy.fuse(kernel_name=function.__name__)(kernel)
        return self._kernels[function]

    def upload(self, matrix: Any) -> Any:
        if isinstance(matrix, np.ndarray):
            return self._upload_array(matrix)
        parts = tuple(self._upload_array(part) for part in (matrix.data, matrix.indices, matrix.indptr))
        result = self.sparse.csr_matrix(parts, shape=matrix.shape)
        result.has_canonical_format = True  # `devices.place` has seen to it; finding out would wait
        return result

    def streamed(self, load: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        cuda = self._cupy.cuda

        def load_aside(item: Item) -> Result:
            with self.active(), self._upload_stream as stream:
                chunk = load(item)
                stream.synchronize()
            return chunk

        # Uploads reuse the memory of earlier chunks, and do not wait for the kernels that still read those.
        cuda.get_current_stream().synchronize()
        for chunk in super().streamed(load_aside, items):
            yield chunk
            cuda.get_current_stream().synchronize()

    @functools.cached_property
    def _upload_stream(self) -> Any:
        return self._cupy.cuda.Stream(non_blocking=True)

    def _upload_array(self, host: np.ndarray) -> Array:
        dtype = host.dtype.newbyteorder("=") if host.itemsize <= 8 else np.dtype(float)
        result = self._cupy.empty(host.shape, dtype)
        for start, stop in spans(len(host), math.ceil(host.nbytes / _UPLOAD_BYTES)):
            result[start:stop].set(np.ascontiguousarray(host[start:stop], dtype))
        return result


def _suits_batched(matrices: Array) -> bool:
    """CuPy gives any stack to routines made for many small matrices, and a single matrix to cuSOLVER."""
    return bool(matrices.shape[0] > 1 and matrices.shape[1] <= 256)


def is_failure(error: Exception) -> bool:
    """Whether the GPU or its libraries may have caused the error, rather than the user's input."""
    return isinstance(error, MemoryError | RuntimeError | ImportError) or type(error).__module__.startswith(
        "cupy"
    )


@functools.cache
def _square_sum_kernel() -> Any:
    import cupy

    # Unlike `sum(x * x)`, this makes no temporary as large as x.
    return cupy.ReductionKernel("T x", "T y", "x * x", "a + b", "y = a", "0", "seraplot_square_sum")


@functools.cache
def _dot_kernel() -> Any:
    import cupy

    return cupy.ReductionKernel("T x, T z", "T y", "x * z", "a + b", "y = a", "0", "seraplot_dots")


@functools.cache
def backend(index: int) -> Backend:
    """The backend of a device that is known to exist."""
    return CupyBackend(index)


def device_count() -> int:
    """At least one, or else `NoGpu` says what is missing."""
    try:
        import cupy
    except ImportError as error:
        raise NoGpu(f"CuPy cannot be imported ({error}); {_INSTALL}") from error
    try:
        count = int(cupy.cuda.runtime.getDeviceCount())
    except RuntimeError as error:
        raise NoGpu(f"CuPy found no usable NVIDIA driver or device ({error})") from error
    if not count:
        raise NoGpu("the NVIDIA driver reports no device")
    return count


def current_index() -> int:
    import cupy

    return int(cupy.cuda.runtime.getDevice())


def describe(index: int) -> str:
    import cupy

    properties = cupy.cuda.runtime.getDeviceProperties(index)
    return f"{properties['name'].decode()}, {properties['totalGlobalMem'] / 2**30:.0f} GiB"


@functools.cache
def working_backend(index: int) -> Backend:
    """The device's backend, once it has compiled a kernel and run cuBLAS and cuSOLVER."""
    try:
        found = backend(index)
        with found.active():
            square = 2.0 * found.eye(2)
            found.to_host(found.solver((square @ square)[None, ...])(square[:1, :]))
    except Exception as error:  # each CUDA library, and the loader of each, has exceptions of its own
        raise BrokenGpu(f"cuda:{index} cannot run a fit ({type(error).__name__}: {error})") from error
    return found


def adopt(value: Any) -> tuple[Any, Backend]:
    """A CuPy array or CSR matrix that shares the memory of `value` where it can, and its backend."""
    import cupy
    import cupyx.scipy.sparse

    if cupyx.scipy.sparse.issparse(value):
        with value.data.device:
            matrix = value.tocsr()
            if not matrix.has_canonical_format:  # a product would repair the caller's matrix in place
                matrix = matrix.copy()
                matrix.sum_duplicates()
        return matrix, backend(matrix.data.device.id)
    if hasattr(value, "to_cupy"):  # cuDF
        value = value.to_cupy()
    elif not isinstance(value, cupy.ndarray):
        value = cupy.from_dlpack(value) if hasattr(value, "__dlpack__") else cupy.asarray(value)
    return value, backend(value.device.id)
