"""Where a fit runs, decided when it starts."""

import os
import re
import warnings

from seraplot.backend import cuda
from seraplot.backend.base import Backend
from seraplot.backend.cpu import CPU
from seraplot.backend.matrix import Csr, Matrix
from seraplot.backend.memory import Job

VARIABLE = "SERAPLOT_DEVICE"
DEVICE_PATTERN = re.compile(r"auto|cpu|cuda(:[0-9]+)?")
# Seconds of a fit on a workstation's CPU, for each dense and sparse entry. A further output adds this share.
_DENSE_SECONDS, _SPARSE_SECONDS, _OUTPUT_SHARE = 2e-9, 2e-8, 0.25
# The bytes that an upload moves in a second, and the least seconds of a fit on a GPU.
_UPLOAD_RATE, _LEAST_SECONDS = 1e10, 0.05


class DeviceWarning(UserWarning):
    """A GPU is present but could not be used, so the fit ran on the CPU."""


def resolve(device: str) -> str:
    """The request once `SERAPLOT_DEVICE` has replaced "auto"."""
    if device != "auto":
        return device
    device = os.environ.get(VARIABLE) or "auto"
    if not DEVICE_PATTERN.fullmatch(device):
        raise ValueError(f"{VARIABLE}={device!r} is not a device; use 'auto', 'cpu', 'cuda' or 'cuda:N'.")
    return device


def gpu(request: str = "cuda") -> Backend:
    """The working GPU that "cuda" or "cuda:N" names, or else `NoGpu` or `BrokenGpu`."""
    count = cuda.device_count()
    index = int(request[5:]) if ":" in request else cuda.current_index()
    if index >= count:
        raise cuda.NoGpu(f"there is no cuda:{index}; the devices are cuda:0 to cuda:{count - 1}")
    return cuda.working_backend(index)


def select(device: str, home: Backend, job: Job) -> Backend:
    """The backend for a fit whose X lies on `home`."""
    request = resolve(device)
    if request == "cpu":
        return CPU
    if home is not CPU and (request in ("auto", home.name) or (request == "cuda" and home.name != "cpu")):
        return home
    if request != "auto":
        try:
            return _with_room(gpu(request), job)
        except (cuda.NoGpu, cuda.BrokenGpu) as error:
            raise RuntimeError(f"device={request!r} needs a usable GPU, but {error}.") from error
    if not repays_a_gpu(job):
        return CPU
    try:
        return _with_room(gpu(), job)
    except cuda.NoGpu:
        return CPU
    except (cuda.BrokenGpu, MemoryError) as error:
        warn_of_fallback(error)
        return CPU


def repays_a_gpu(job: Job) -> bool:
    """Whether host data would take longer on the CPU than starting a GPU and uploading to it."""
    seconds = job.stored * (_SPARSE_SECONDS if job.is_sparse else _DENSE_SECONDS)
    saved = seconds * (1 + _OUTPUT_SHARE * (job.n_outputs - 1)) - job.x_bytes / _UPLOAD_RATE - _LEAST_SECONDS
    return saved > 0 and saved > cuda.starting_seconds()


def warn_of_fallback(error: Exception) -> None:
    warnings.warn(f"Fitting on the CPU, because {error}", DeviceWarning, stacklevel=2)


def fits_whole(backend: Backend, job: Job) -> bool:
    """Whether host X has room on a device, with some to spare for gathered rows or the slices of sparse X."""
    return (
        job.x_bytes * (2.25 if job.is_sparse else 1.25) + job.least_bytes
        <= backend.free_bytes() / job.sharers
    )


def place(X: Matrix, backend: Backend, is_whole: bool) -> Matrix:
    """X on `backend`, or unless `is_whole` on the host, to be streamed from there."""
    if X.backend is backend:
        return X
    if X.backend is not CPU:
        with X.backend.active():
            X = type(X)(X.backend.to_host(X.array), CPU)
    if X.is_sparse and backend is not CPU and not X.array.has_canonical_format:
        X = Csr(X.array.copy(), CPU)
        X.array.sum_duplicates()  # on the device this would take several times the memory of X
    return X if backend is CPU or not is_whole else X.uploaded(backend)


def _with_room(backend: Backend, job: Job) -> Backend:
    if job.least_bytes > (free := backend.free_bytes() / job.sharers):
        raise MemoryError(
            f"{backend.name} is too full: this fit needs {job.least_bytes:,} bytes there even with X "
            f"streamed from the host, and {int(free):,} bytes are free."
        )
    return backend
