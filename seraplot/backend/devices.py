"""Where a fit runs, decided when it starts."""

import os
import re
import warnings
from dataclasses import dataclass

from seraplot.backend import cuda
from seraplot.backend.base import Backend
from seraplot.backend.cpu import CPU
from seraplot.backend.matrix import Csr, Dense, Matrix

VARIABLE = "SERAPLOT_DEVICE"
DEVICE_PATTERN = re.compile(r"auto|cpu|cuda(:[0-9]+)?")
# Host data goes to a GPU from this many entries times outputs, where a sparse entry counts as several.
# A smaller fit is over on a CPU in about the time that starting CUDA and uploading take.
WORTH_A_GPU = 10**8
_SPARSE_COST = 20
# What a fit keeps on the device beside X: float64 vectors for each row and output, copies of the
# coefficients, and room for blocks and chunks.
_ROW_VECTORS, _MODEL_COPIES, _WORKSPACE = 12, 16, 2**26


class DeviceWarning(UserWarning):
    """A GPU is present but could not be used, so the fit ran on the CPU."""


@dataclass(frozen=True)
class Job:
    """The size of a fit."""

    n_rows: int
    n_columns: int
    n_outputs: int
    stored: int
    x_bytes: int
    is_sparse: bool

    @property
    def state_bytes(self) -> int:
        return 8 * self.n_outputs * (_ROW_VECTORS * self.n_rows + _MODEL_COPIES * self.n_columns) + _WORKSPACE

    @property
    def repays_transfer(self) -> bool:
        return self.stored * self.n_outputs * (_SPARSE_COST if self.is_sparse else 1) >= WORTH_A_GPU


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
    if not job.repays_transfer:
        return CPU
    try:
        return _with_room(gpu(), job)
    except cuda.NoGpu:
        return CPU
    except (cuda.BrokenGpu, MemoryError) as error:
        warn_of_fallback(error)
        return CPU


def warn_of_fallback(error: Exception) -> None:
    warnings.warn(f"Fitting on the CPU, because {error}", DeviceWarning, stacklevel=2)


def place(X: Matrix, backend: Backend, job: Job) -> Matrix:
    """X on `backend`, or on the host if it does not fit there and must be streamed."""
    if X.backend is backend:
        return X
    kind = Csr if X.is_sparse else Dense
    if X.backend is not CPU:
        with X.backend.active():
            X = kind(X.backend.to_host(X.array), CPU)
    if X.is_sparse and backend is not CPU and not X.array.has_canonical_format:
        X = Csr(X.array.copy(), CPU)
        X.array.sum_duplicates()  # on the device this would take several times the memory of X
    # Gathered batches and blocks take up to a quarter of a dense X; a sparse one is copied in pieces.
    if (
        backend is CPU
        or job.x_bytes * (2.25 if X.is_sparse else 1.25) + job.state_bytes > backend.free_bytes()
    ):
        return X
    return kind(backend.upload(X.array), backend)


def _with_room(backend: Backend, job: Job) -> Backend:
    if job.state_bytes > (free := backend.free_bytes()):
        raise MemoryError(
            f"{backend.name} is too full: this fit needs {job.state_bytes:,} bytes there even with X "
            f"streamed from the host, and {int(free):,} bytes are free."
        )
    return backend
