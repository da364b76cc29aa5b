"""How CuPy sums, and fuses elementwise functions.

Before 14.3 CuPy gives each row of a sum one thread block, however long it is. So long sums go to cuBLAS,
and a reduction to one value is a whole one, which CUB spreads over the device.
"""

import functools
import math
import threading
from collections.abc import Callable, Hashable
from types import SimpleNamespace
from typing import Any

import array_api_compat.cupy
import cupy
import numpy as np

from seraplot.backend import arguments
from seraplot.backend.base import SHORT_SUM, Array, Backend, Terms
from seraplot.backend.cpu import CPU

_LONGEST_DOT = 2**30  # cuBLAS counts in 32 bits
_FLOATS = (np.float32, np.float64)
# Vectors of ones and identity matrices, for as long as the thread's backend is active.
kept = threading.local()


def constant(make: Callable[..., Array], size: int, dtype: Any) -> Array:
    """`make(size, dtype=dtype)`, or the leading part of a larger one. It must not be written to."""
    cache, key = getattr(kept, "constants", {}), (make, dtype, cupy.cuda.runtime.getDevice())
    if key not in cache or len(cache[key]) < size:
        cache[key] = make(size, dtype=dtype)
    return cache[key][(slice(size),) * cache[key].ndim]


def _whole(reduce: Callable[..., Array]) -> Callable[..., Array]:
    def reduced(array: Array, axis: Any = None, keepdims: bool = False) -> Array:
        if isinstance(axis, int) and array.size == array.shape[axis]:
            return reduce(array).reshape((1,) * (array.ndim - (not keepdims)))
        return reduce(array, axis=axis, keepdims=keepdims)

    return reduced


def _sum(array: Array, axis: Any = None, keepdims: bool = False) -> Array:
    is_last = axis in (-1, array.ndim - 1) or (axis is None and array.ndim == 1)
    is_long = array.dtype in _FLOATS and array.ndim and array.shape[-1] > SHORT_SUM
    if not (is_last and is_long and (array.ndim <= 2 or array.flags.c_contiguous)):
        return _whole(cupy.sum)(array, axis, keepdims)
    rows, ones = array.reshape(-1, array.shape[-1]), constant(cupy.ones, array.shape[-1], array.dtype)
    sums = dots(rows, ones) if len(rows) == 1 and len(ones) <= _LONGEST_DOT else rows @ ones
    return sums.reshape(array.shape[:-1] + (1,) * keepdims)


def _mean(array: Array, axis: Any = None, keepdims: bool = False) -> Array:
    sums = _sum(array, axis, keepdims)
    return sums * (sums.size / array.size)


def namespace() -> Any:
    own = {name: _whole(getattr(cupy, name)) for name in ("all", "any", "max", "min")}
    return SimpleNamespace(**vars(array_api_compat.cupy) | own | {"sum": _sum, "mean": _mean})


def _blas_dot(first: Array, second: Array) -> Array:
    from cupy import cublas  # which loads the library

    return cublas.dot(first, second)


def dots(first: Array, second: Array) -> Array:
    length, shape = first.shape[-1], np.broadcast_shapes(first.shape, second.shape)
    is_alike = first.dtype == second.dtype and first.dtype in _FLOATS
    if is_alike and length <= SHORT_SUM and (math.prod(shape) > length or not length):
        return _dot_kernel(first, second, axis=-1)
    if is_alike and math.prod(shape) == length <= _LONGEST_DOT:
        return _blas_dot(first.ravel(), second.ravel()).reshape(shape[:-1])
    return _sum(first * second, -1)


def square_sums(matrix: Array, axis: int | None) -> Array:
    """With no temporary as large as the matrix."""
    if axis is not None or not (matrix.flags.c_contiguous or matrix.flags.f_contiguous) or not matrix.size:
        return _dot_kernel(matrix, matrix, axis=axis)
    flat = matrix.ravel("C" if matrix.flags.c_contiguous else "F")
    pieces = (flat[start : start + _LONGEST_DOT] for start in range(0, flat.size, _LONGEST_DOT))
    return functools.reduce(cupy.add, (_blas_dot(piece, piece) for piece in pieces))


def stack(arrays: Any) -> Array:
    """CuPy's own takes a kernel for each."""
    if len(arrays) == 1 or len({array.dtype for array in arrays}) > 1:
        return cupy.stack(arrays)
    result = cupy.empty((len(arrays), *arrays[0].shape), arrays[0].dtype)
    for start in range(0, len(arrays), 4):
        places = [min(start + i, len(arrays) - 1) for i in range(4)]
        _copy_kernel(*(arrays[i] for i in places), *(result[i] for i in places))
    return result


def reduced(backend: Backend, function: Callable[..., Terms], args: Any, dtype: Any) -> tuple[Any, Array]:
    arrays, templates = arguments.split(args)
    forms = tuple((array.ndim, array.dtype if dtype is None else np.dtype(dtype)) for array in arrays)
    kernel, count, summed_type = _terms_kernel(backend, function, templates, forms)
    terms = cupy.empty((count, *np.broadcast_shapes(*(array.shape for array in arrays))), summed_type)
    return kernel(*(terms[i] for i in range(count)), *arrays) or (), _sum(terms, -1)


@functools.lru_cache(maxsize=256)
def _terms_kernel(
    backend: Backend, function: Callable[..., Terms], templates: tuple[Hashable, ...], forms: tuple[Any, ...]
) -> tuple[Callable[..., Any], int, Any]:
    """It writes the terms to its first arguments. Their count and type come from a trial on the host."""
    with np.errstate(all="ignore"):
        trial = function(
            CPU, *arguments.joined([np.ones((1,) * ndim, own) for ndim, own in forms], templates)
        )[1]

    def kernel(*traced: Any) -> Any:
        arrays = [own.astype(form[1]) for own, form in zip(traced[len(trial) :], forms, strict=True)]
        values, terms = function(backend, *arguments.joined(arrays, templates))
        for place, (first, second) in zip(traced, terms, strict=False):
            place[...] = first.astype(place.dtype) if second is None else first * second
        return values or None

    summed_type = np.result_type(*(own for term in trial for own in term if own is not None))
    return cupy.fuse(kernel_name=function.__name__)(kernel), len(trial), summed_type


_dot_kernel = cupy.ReductionKernel("T x, T z", "T y", "x * z", "a + b", "y = a", "0", "seraplot_dots")
_copy_kernel = cupy.ElementwiseKernel(
    "T a, T b, T c, T d", "T w, T x, T y, T z", "w = a; x = b; y = c; z = d", "seraplot_stack"
)
