"""Arrays of other libraries in, without a copy, and results back out in the same library."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import array_api_compat as compat
import numpy as np

from seraplot.backend import cuda
from seraplot.backend.base import Array, Backend
from seraplot.backend.cpu import CPU

_DLPACK_CUDA = 2


def _unchanged(array: Array) -> Array:
    return array


@dataclass(frozen=True)
class Located:
    """`value` is an array or CSR matrix of `backend`; on the CPU it may be any array-like."""

    value: Any
    backend: Backend = CPU
    give_back: Callable[[Array], Any] = _unchanged


@functools.cache
def standard_backend(xp: Any, device: Any) -> Backend:
    return Backend(xp, device)


def locate(value: Any) -> Located:
    """Where the user's `value` lies."""
    if isinstance(value, np.ndarray | np.generic | list | tuple):
        return Located(value)
    if compat.is_torch_array(value):
        return _from_torch(value)
    if compat.is_jax_array(value):  # immutable, so it is read through NumPy or CuPy
        return _through_dlpack(value, compat.array_namespace(value).asarray)
    library = type(value).__module__.partition(".")[0]
    if library in ("cupy", "cupyx", "cudf") or hasattr(type(value), "__cuda_array_interface__"):
        return Located(*cuda.adopt(value))
    if hasattr(value, "__array_namespace__") and hasattr(value, "__dlpack__"):
        return Located(value, standard_backend(compat.array_namespace(value), compat.device(value)))
    return Located(value)


def _through_dlpack(value: Any, give_back: Callable[[Array], Any]) -> Located:
    if value.__dlpack_device__()[0] == _DLPACK_CUDA:
        return Located(*cuda.adopt(value), give_back)
    return Located(np.asarray(value), CPU, give_back)


def _from_torch(tensor: Any) -> Located:
    import torch

    device = tensor.device

    def give_back(array: Array) -> Any:
        result = (torch.from_numpy if isinstance(array, np.ndarray) else torch.from_dlpack)(array)
        return (
            result if device.type == "mps" and result.dtype == torch.float64 else result.to(device)
        )  # MPS lacks it

    tensor = tensor.detach() if tensor.is_cuda else tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:  # which neither NumPy nor CuPy can compute with
        tensor = tensor.float()
    if tensor.layout == torch.strided:
        return _through_dlpack(tensor, give_back)
    tensor = tensor.to_sparse_csr()
    parts = [
        _through_dlpack(part, give_back)
        for part in (tensor.values(), tensor.col_indices(), tensor.crow_indices())
    ]
    backend = parts[0].backend
    with backend.active():
        matrix = backend.sparse.csr_matrix(tuple(part.value for part in parts), shape=tuple(tensor.shape))
    return Located(locate(matrix).value, backend, give_back)


def on_host(value: Any) -> np.ndarray:
    """A NumPy copy of a small array of any library."""
    located = locate(value)
    array = located.value.toarray() if hasattr(located.value, "toarray") else located.value
    return np.array(located.backend.to_host(array))


def moved(array: Array, origin: Backend, target: Backend) -> Array:
    """A dense array of `origin` on `target`."""
    return array if origin is target else target.asarray(origin.to_host(array))
