"""The memory of a fit: what it needs, what the host has, and the one budget that sizes every workspace."""

import functools
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

import psutil

from seraplot.backend.base import Backend

# What a fit keeps beside X, in float64 values: for each row, each score that is held, and each coefficient.
_PER_ROW, _PER_SCORE, _PER_COEFFICIENT = 8, 12, 16
# Chunks, gathered rows and Hessians share a workspace of at least the first size. Where there is room it is
# the second, plus the size of X, or three times that of sparse X, whose slices a GPU has to copy.
LEAST_WORKSPACE, _USUAL_WORKSPACE = 2**26, 2**31
# Values for each row and output may take this much beside the size of X.
_ROW_BUDGET = 3 * 2**26
# Data this small cannot fill even the least workspace, so the host is not asked what it has left.
_NEGLIGIBLE = 2**22
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")

_budget: ContextVar[float] = ContextVar("budget", default=LEAST_WORKSPACE)


@dataclass(frozen=True)
class Job:
    """The size of a fit, and how many like it share its device, as the threads of a Dask worker do."""

    n_rows: int
    n_columns: int
    n_outputs: int
    stored: int
    x_bytes: int
    is_sparse: bool
    sharers: int = 1

    @property
    def state_bytes(self) -> int:
        """The row state of one output, and the coefficients of all. Only columns with entries are solved."""
        per_output = self.n_columns + _PER_COEFFICIENT * min(self.n_columns, self.stored)
        return 8 * ((_PER_ROW + _PER_SCORE) * self.n_rows + self.n_outputs * per_output)

    @property
    def least_bytes(self) -> int:
        """Beside X."""
        return self.state_bytes + LEAST_WORKSPACE

    def workspace(self, free: float) -> float:
        """Given `free` bytes beside X. A tight one is a power of two, which a few bytes do not move."""
        usual = _USUAL_WORKSPACE + self.x_bytes * (3 if self.is_sparse else 1)
        spare = max(free - self.state_bytes, LEAST_WORKSPACE)
        return usual if spare >= usual else 2 ** math.floor(math.log2(spare))


def workspace() -> float:
    """The bytes that the workspaces of the present fit may take together."""
    return _budget.get()


def row_budget(x_bytes: float) -> float:
    """The bytes that values for each row and output may take together."""
    return min(workspace() / 2, _ROW_BUDGET + x_bytes)


def held_outputs(n_rows: int, x_bytes: float) -> int:
    """How many outputs may hold state for each row at once."""
    return 1 + int(row_budget(x_bytes) / (8 * _PER_SCORE * n_rows))


@contextmanager
def budget(size: float) -> Iterator[None]:
    token = _budget.set(size)
    try:
        yield
    finally:
        _budget.reset(token)


def prediction_workspace(backend: Backend) -> float:
    return min(_USUAL_WORKSPACE, backend.free_bytes() / 2)


def host_workspace(job: Job) -> float:
    """The workspace of a fit on the CPU, or a `ValueError` if it would not fit."""
    if job.state_bytes + job.x_bytes < _NEGLIGIBLE:
        return job.workspace(math.inf)
    free, limit = min(_host_limits())
    if job.state_bytes > (free := free / job.sharers):
        raise ValueError(
            f"The fit is too large for memory: {job.n_outputs:,} × {job.n_columns:,} coefficients take "
            f"{job.n_outputs * job.n_columns * 8 / 2**30:,.1f} GiB, and training them on "
            f"{job.n_rows:,} rows about {job.state_bytes / 2**30:,.1f} GiB, but {limit} leaves it "
            f"{max(free, 0) / 2**30:,.1f} GiB."
        )
    return job.workspace(free)


def _host_limits() -> Iterator[tuple[float, str]]:
    """What each limit leaves this process. Pages of mapped files can be dropped, so they do not count."""
    process = _process(os.getpid())
    used = process.memory_info()
    held = used.rss - getattr(used, "shared", 0)
    yield _machine_limit() - held, "this machine's memory"
    yield _container_limit() - held, "the container's limit"
    if hasattr(psutil, "RLIMIT_AS"):
        for kind, taken, name in ((psutil.RLIMIT_AS, used.vms, "-v"), (psutil.RLIMIT_DATA, used.data, "-d")):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - taken, f"ulimit {name}"


_process = functools.cache(psutil.Process)


@functools.cache
def _machine_limit() -> float:
    return float(psutil.virtual_memory().total)


@functools.cache
def _container_limit() -> float:
    """The least of this process's control group and its ancestors, in version 2 or version 1."""
    limits = [math.inf]
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controller, own = line.split(":", 2)
            for folder in (Path(own), *Path(own).parents) if controller in ("", "memory") else ():
                name = "memory.limit_in_bytes" if controller else "memory.max"
                with suppress(OSError, ValueError):  # "max" is no limit
                    limits.append(int((_CGROUPS / controller / folder.relative_to("/") / name).read_text()))
    return min(limits)
