"""The loss's Hessian as moments of the rows, each row weighted by its curvature."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from seraplot.backend.base import Array, Backend
from seraplot.backend.matrix import Matrix
from seraplot.data.dataset import Dataset, summed
from seraplot.data.partition import Partition
from seraplot.solvers.heavy import heavy_columns
from seraplot.solvers.problem import Problem
from seraplot.solvers.searches import TINY

# A full Hessian is used while the Gram matrices and inverses of all outputs cost about a second.
_FULL_COLUMNS = {False: 1024, True: 4096}  # keyed by Backend.accelerated
_FULL_ENTRIES = {False: 2**25, True: 2**28}
# A sample of m rows misjudges a Hessian by about sqrt(p / m).
_ROWS_PER_COLUMN = 24
_LEAST_ROWS = 1500
# An L1 step factorises many times, and the more so when rows are few.
_LASSO_COLUMNS = 200
# A Gram matrix may cost this many multiplications for each stored entry: the time of a few passes.
_SPARSE_FLOPS, _DENSE_FLOPS = 100, 200


@dataclass(frozen=True)
class Curvature:
    """With the intercept eliminated, the Hessian in w is the scatter of the rows about their mean.

    Without an intercept the mean is zero. `spread` has one entry for all outputs where they share it.
    """

    mass: Array  # (K,): the Hessian in b
    mean: Array  # (K, p)
    spread: Array  # (K, p, p), or its diagonal (K, p)
    heavy: Array = None  # beside a diagonal: the heavy columns (k,), if there are any
    corner: Array = None  # (K, k, k): their full spread

    @property
    def is_full(self) -> bool:
        return bool(self.spread.ndim == 3)

    def diagonal(self, backend: Backend) -> Array:
        return backend.xp.linalg.diagonal(self.spread) if self.is_full else self.spread

    def of_heavy(self, backend: Backend) -> "Curvature":
        """The full curvature of the heavy columns alone."""
        return Curvature(self.mass, backend.select(self.mean, self.heavy), self.corner)

    def scaled(self, factor: Array) -> "Curvature":
        """The curvature of the loss times `factor` (K,)."""
        spread = self.spread * (factor[:, None, None] if self.is_full else factor[:, None])
        corner = None if self.corner is None else self.corner * factor[:, None, None]
        return Curvature(self.mass * factor, self.mean, spread, self.heavy, corner)


@dataclass(frozen=True)
class Plan:
    """What to measure of rows that each have `cost` times their weight."""

    cost: float
    centred: bool
    full: bool
    share: float  # of the rows that a full Hessian is drawn from
    active: list[bool]  # the outputs that need a full Hessian
    heavy: Array = None


def measured(
    data: Dataset, function: Callable[..., Curvature], plan: Plan, *args: Any, state: Any = None
) -> Curvature:
    """The curvature of all rows, where `function` takes `plan, *args` and calls `measure`."""
    return merged(data.backend, data.map(function, plan, *args, state=state))


def with_corner(
    data: Dataset, function: Callable[..., Curvature], plan: Plan, *args: Any, state: Any = None
) -> Curvature:
    """As `measured`, but a diagonal that shows heavy columns is measured again, with their corner."""
    backend, curvature = data.backend, measured(data, function, plan, *args, state=state)
    if plan.full or plan.heavy is not None:
        return curvature
    if (heavy := heavy_columns(backend, backend.xp.sum(curvature.spread, axis=0))) is None:
        return curvature
    return measured(data, function, replace(plan, heavy=heavy), *args, state=state)


def merged(backend: Backend, parts: list[Curvature]) -> Curvature:
    """The curvature of all the parts' rows (the parallel-axis theorem)."""
    if len(parts) == 1:
        return parts[0]
    mass = summed([part.mass for part in parts])
    mean = summed([part.mass[:, None] * part.mean for part in parts]) / (mass[:, None] + TINY)

    def about_mean(part: Curvature) -> Array:
        moved = (part.mean - mean) * backend.xp.sqrt(part.mass)[:, None]
        return part.spread + (moved[:, :, None] * moved[:, None, :] if part.is_full else moved * moved)

    spread = about_mean(parts[0])
    for part in parts[1:]:
        spread = spread + about_mean(part)
    if (heavy := parts[0].heavy) is None:
        return Curvature(mass, mean, spread)
    return Curvature(
        mass, mean, spread, heavy, merged(backend, [part.of_heavy(backend) for part in parts]).spread
    )


def fits_full(data: Dataset, problem: Problem) -> bool:
    """Whether a full Hessian for each output is affordable, and beats more passes with a diagonal one."""
    accelerated, p = data.accelerated, data.n_columns
    if problem.penalty.l1 and p > max(_LASSO_COLUMNS, data.n_rows / 2):
        return False
    if data.is_sparse and not accelerated and _LEAST_ROWS * p * p > max(_SPARSE_FLOPS * data.stored, 2**24):
        return False
    return p <= _FULL_COLUMNS[accelerated] and data.n_outputs * p * p <= _FULL_ENTRIES[accelerated]


def sample_size(data: Dataset) -> int:
    """How many rows a full Hessian is estimated from: fewer where it would cost many passes."""
    p = data.n_columns
    rows = max(_LEAST_ROWS, 3 * p, min(_ROWS_PER_COLUMN * p, _DENSE_FLOPS * data.stored // (p * p)))
    return int(min(rows * (8 if data.accelerated else 1), max(p, data.backend.free_bytes() / (32 * p))))


def measure(partition: Partition, weights: Array, plan: Plan) -> Curvature:
    """A partition's curvature, where its rows have `weights` (K, n)."""
    return _full(partition, weights, plan) if plan.full else _diagonal(partition, weights, plan)


def _full(partition: Partition, weights: Array, plan: Plan) -> Curvature:
    """For the active rows of `weights` (K, n), from the rows of X that have weight, or a share of all rows.

    A row is drawn with a chance in proportion to its weight, and then stands for those that were not.
    """
    backend, xp, p = partition.backend, partition.backend.xp, partition.source.matrix.n_columns
    active, share, quota = plan.active, plan.share, plan.share * partition.n_rows

    def one(output: int) -> tuple[Array, Array, Array]:
        own, least, nothing = (
            weights[output, :],
            0.0,
            (backend.zeros(1), backend.zeros((1, p)), backend.zeros((1, p, p))),
        )
        if not active[output]:
            return nothing
        if share < 1:
            least = xp.sum(own) / quota * backend.floats(xp.asarray(xp.count_nonzero(own > 0.0) > int(quota)))
        rows = backend.where_true(own > (least * partition.lottery if share < 1 else 0.0))
        if not rows.shape[0]:
            return nothing
        X, own = (
            partition.source.take(rows).astype(xp.float64),
            plan.cost * xp.maximum(xp.take(own, rows), least),
        )
        mass = xp.sum(own, keepdims=True)
        mean = X.combine(own) / (mass + TINY) if plan.centred else backend.zeros(p)
        return mass, mean[None, :], X.scatter(own, mean)[None, ...]

    if len(active) == 1:
        return Curvature(*one(0))
    is_slow = min(quota, partition.n_rows) * p * p > 2**22
    parts = backend.map(one, range(len(active))) if is_slow else map(one, range(len(active)))
    return Curvature(*(xp.concat(field) for field in zip(*parts, strict=True)))


def _diagonal(partition: Partition, weights: Array, plan: Plan) -> Curvature:
    """From all rows, with `weights` (K, n)."""
    xp, weights = partition.backend.xp, plan.cost * weights

    def moments(X: Matrix, rows: slice) -> tuple[Array, Array]:
        second = X.combine_squares(weights[:, rows])
        return X.combine(weights[:, rows]) if plan.centred else 0.0 * second, second

    first, second = summed(partition.source.over_chunks(moments))
    mass = xp.sum(weights, axis=1)
    mean = first / (mass[:, None] + TINY)
    # Round-off in the difference must not leave a constant column with less than no spread.
    spread = xp.maximum(second - first * mean, 1e-12 * second)
    if plan.heavy is None:
        return Curvature(mass, mean, spread)
    centres = partition.backend.select(mean, plan.heavy)

    def corner(X: Matrix, rows: slice) -> Array:
        own = X.columns(plan.heavy)
        return xp.stack([own.scatter(weights[k, rows], centres[k, :]) for k in range(weights.shape[0])])

    return Curvature(mass, mean, spread, plan.heavy, summed(partition.source.over_chunks(corner)))
