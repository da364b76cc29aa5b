"""CuPy on one CUDA device. Every line that only CuPy reaches is here or in `cuda_kernels`."""

import functools
import itertools
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from seraplot.backend.base import LIFTS, Array, Backend, Item, Result, Terms
from seraplot.backend.cpu import CPU
from seraplot.backend.matrix import spans
from seraplot.backend.memory import workspace

# An upload goes through two pinned buffers of this size: the host fills one while the other travels.
_PINNED_BYTES = 2**26
_KEPT_EYE = 512
OLDEST = (14, 2)
# A fit needs about so many kernels. The seconds are guesses.
_KERNELS, _COMPILING_SECONDS, _LOADING_SECONDS = 70, 0.1, 1.0
_INSTALL = 'install the extra for your CUDA version, such as pip install ".[cuda12]" in a clone of seraplot'

_precision_lock = threading.Lock()
_precision_holds: list[int] = []  # the user's mode, once for each context that is open


class NoGpu(RuntimeError):
    """CuPy, the driver or the device is missing."""


class BrokenGpu(RuntimeError):
    """The device is there but cannot run a fit."""


class CupyBackend(Backend):
    def __init__(self, index: int) -> None:
        import cupy

        from seraplot.backend import cuda_kernels

        super().__init__(cuda_kernels.namespace(), cupy.cuda.Device(index))
        self.name, self._cupy, self._own = f"cuda:{index}", cupy, cuda_kernels
        self._transposes: weakref.WeakValueDictionary[int, Array] = (
            weakref.WeakValueDictionary()
        )  # their values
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

    @contextmanager
    def active(self) -> Iterator[None]:
        kept = vars(self._own.kept)
        is_first = "constants" not in kept
        # Kernels and new arrays go to the current device, whatever device their operands are on.
        with self._cupy.cuda.Device(self.device.id), _full_precision(self._cupy._core):
            kept.setdefault("constants", {})
            try:
                yield
            finally:
                if is_first:
                    del kept["constants"]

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

    def stack(self, arrays: Any) -> Array:
        return self._own.stack(arrays)

    def eye(self, size: int) -> Array:
        return (
            self._own.constant(self._cupy.eye, size, np.float64) if size <= _KEPT_EYE else super().eye(size)
        )

    def square_sums(self, matrix: Array, axis: int | None) -> Array:
        return self._own.square_sums(matrix, axis)

    def dots(self, first: Array, second: Array) -> Array:
        return self._own.dots(first, second)

    def reduced(self, function: Callable[..., Terms], *args: Any, dtype: Any = None) -> tuple[Any, Array]:
        return self._own.reduced(self, function, args, dtype)

    def gram(self, rows: Array) -> Array:
        # CuPy copies both operands of a stack's product, but reads a matrix either way round.
        return super().gram(rows[0])[None] if rows.shape[:-2] == (1,) else super().gram(rows)

    def solver(self, matrices: Array) -> Callable[[Array], Array]:
        from cupyx.lapack import potrs  # which overwrites its right side

        if matrices.shape[0] == 1:
            factor = self._cholesky(matrices[0])
            return lambda right: potrs(factor, right.copy(order="C").T, lower=True).T
        if _suits_batched(matrices):
            factors = self._cholesky(matrices)
            return lambda right: potrs(factors, right.copy(order="C"), lower=True)
        solvers = [self.solver(matrix[None]) for matrix in matrices]
        return lambda right: self.stack(
            [solve(side[None])[0] for solve, side in zip(solvers, right, strict=True)]
        )

    reusable_solver = solver

    def _cholesky(self, matrices: Array) -> Array:
        """By default CuPy ignores a failure, and returns a factor that need not even hold a NaN."""
        import cupyx

        for lift in LIFTS:
            with suppress(np.linalg.LinAlgError), cupyx.errstate(linalg="raise"):
                return self._cupy.linalg.cholesky(matrices)
            matrices = matrices * (1.0 + lift * self.eye(matrices.shape[-1]))
        return matrices * np.nan  # they are not finite, and the driver discards the step

    def root_inverse(self, stack: Array) -> Array:
        linalg = self._cupy.linalg
        roots = linalg.qr(stack, mode="r")
        return (
            linalg.inv(roots) if _suits_batched(roots) else self.stack([linalg.inv(root) for root in roots])
        )

    def csr_take(self, matrix: Any, rows: Array) -> Any:
        return _canonical(matrix[rows])

    def csr_to_dense(self, matrix: Any) -> Array:
        from cupyx.cusparse import sparseToDense

        # `toarray` would sort a copy first, and wait for it.
        return sparseToDense(matrix) if matrix.data.size else self._cupy.zeros(matrix.shape, matrix.dtype)

    def csr_transposed_copy(self, matrix: Any) -> Any:
        """cuSPARSE's transposed product scatters by atomic adds. Copies share a third of the workspace."""
        entry_bytes = matrix.data.itemsize + matrix.indices.itemsize
        size = matrix.data.size * entry_bytes + matrix.shape[1] * matrix.indices.itemsize
        held = sum(values.size for values in list(self._transposes.values())) * entry_bytes
        if not matrix.data.size or held + size > workspace() / 3 or 4 * size > self.free_bytes():
            return None
        copy = _canonical(matrix.T.tocsr())
        self._transposes[id(copy.data)] = copy.data
        return copy

    def fused(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if function not in self._kernels:
            kernel = super().fused(function)
            self._kernels[function] = self._cupy.fuse(kernel_name=function.__name__)(kernel)
        return self._kernels[function]

    def upload(self, matrix: Any) -> Any:
        if isinstance(matrix, np.ndarray):
            return self._upload_array(matrix)
        parts = tuple(self._upload_array(part) for part in (matrix.data, matrix.indices, matrix.indptr))
        return _canonical(self.sparse.csr_matrix(parts, shape=matrix.shape))  # `devices.place` has seen to it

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
        import cupyx

        dtype = host.dtype.newbyteorder("=") if host.itemsize <= 8 else np.dtype(float)
        result = self._cupy.empty(host.shape, dtype)
        count = math.ceil(result.nbytes / _PINNED_BYTES)
        if result.nbytes < _PINNED_BYTES / 64:
            result.set(np.ascontiguousarray(host, dtype))
            return result
        pieces = spans(len(host), count + count // 8)  # so that unequal ones fit too
        shape, cuda = (-(-len(host) // len(pieces)), *host.shape[1:]), self._cupy.cuda
        buffers = [(cupyx.empty_pinned(shape, dtype), cuda.Event(disable_timing=True)) for _ in pieces[:2]]
        for (start, stop), (buffer, sent) in zip(pieces, itertools.cycle(buffers)):
            sent.synchronize()
            _copy(buffer[: stop - start], host[start:stop])
            result[start:stop].set(buffer[: stop - start], cuda.get_current_stream())
            sent.record()
        cuda.get_current_stream().synchronize()
        return result


def _copy(target: np.ndarray, source: np.ndarray) -> None:
    """One core copies more slowly than PCIe carries."""
    with CPU.active():
        pieces = [slice(*span) for span in spans(len(source), min(4, CPU.threads()))]
        CPU.map(lambda rows: np.copyto(target[rows], source[rows], casting="unsafe"), pieces)


def _canonical(matrix: Any) -> Any:
    """A matrix that is known to be sorted and free of duplicates. Finding out would wait for the device."""
    matrix.has_canonical_format = True
    return matrix


@contextmanager
def _full_precision(core: Any) -> Iterator[None]:
    """Turns TF32 off in the process meanwhile: its products keep 10 bits, which no proof allows for."""
    with _precision_lock:
        _precision_holds.append(
            _precision_holds[0] if _precision_holds else core.get_compute_type(np.float32)
        )
        core.set_compute_type(np.float32, core._routines_linalg.COMPUTE_TYPE_DEFAULT)
    try:
        yield
    finally:
        with _precision_lock:
            mode = _precision_holds.pop()
            if not _precision_holds:
                core.set_compute_type(np.float32, mode)


def _suits_batched(matrices: Array) -> bool:
    """CuPy gives any stack to routines made for many small matrices, and a single matrix to cuSOLVER."""
    return bool(matrices.shape[0] > 1 and matrices.shape[1] <= 256)


def is_failure(error: Exception) -> bool:
    """Whether the GPU or its libraries may have caused the error, rather than the user's input."""
    return isinstance(error, MemoryError | RuntimeError | ImportError) or type(error).__module__.startswith(
        "cupy"
    )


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
    if tuple(map(int, cupy.__version__.split(".")[:2])) < OLDEST:
        raise NoGpu(
            f"CuPy is {cupy.__version__}, and seraplot needs {OLDEST[0]}.{OLDEST[1]} or later; {_INSTALL}"
        )
    try:
        count = int(cupy.cuda.runtime.getDeviceCount())
    except RuntimeError as error:
        raise NoGpu(f"CuPy found no usable NVIDIA driver or device ({error})") from error
    if not count:
        raise NoGpu("the NVIDIA driver reports no device")
    return count


def starting_seconds() -> float:
    """About what the first fit in this process spends on loading CUDA, and on kernels that are not cached."""
    if backend.cache_info().currsize:
        return 0.0
    folder = Path(os.environ.get("CUPY_CACHE_DIR") or os.path.expanduser("~/.cupy/kernel_cache"))
    cached = len(list(itertools.islice(folder.glob("*"), _KERNELS)))
    return _LOADING_SECONDS + _COMPILING_SECONDS * (_KERNELS - cached)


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
