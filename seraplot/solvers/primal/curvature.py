"""The loss's Hessian as moments of the rows, each row weighted by its curvature."""

from dataclasses import dataclass

from seraplot.backend.base import Array, Backend
from seraplot.backend.matrix import Matrix
from seraplot.data.dataset import Dataset, summed
from seraplot.data.partition import Partition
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

    @property
    def is_full(self) -> bool:
        return bool(self.spread.ndim == 3)

    def diagonal(self, backend: Backend) -> Array:
        return backend.xp.linalg.diagonal(self.spread) if self.is_full else self.spread

    def scaled(self, factor: Array) -> "Curvature":
        """The curvature of the loss times `factor` (K,)."""
        spread = self.spread * (factor[:, None, None] if self.is_full else factor[:, None])
        return Curvature(self.mass * factor, self.mean, spread)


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
    return Curvature(mass, mean, spread)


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


def sampling_damping(n_columns: int, n_rows: float) -> float:
    """The share of its diagonal that guards a sampled Hessian against directions that the sample missed."""
    return min(1.0, n_columns / n_rows) ** 2 / 100


def measure(
    partition: Partition,
    weights: Array,
    active: list[bool],
    share: float,
    full: bool,
    centred: bool,
    cost: float,
) -> Curvature:
    """A partition's curvature, where its rows have `cost · weights` (K, n)."""
    if full:
        return _full(partition, weights, active, share, centred, cost)
    return _diagonal(partition, weights, centred, cost)


def _full(
    partition: Partition, weights: Array, active: list[bool], share: float, centred: bool, cost: float
) -> Curvature:
    """For the active rows of `weights` (K, n), from the rows of X that have weight, or `share` of all rows.

    A row is drawn with a chance in proportion to its weight, and then stands for those that were not.
    """
    backend, xp, p = partition.backend, partition.backend.xp, partition.source.matrix.n_columns
    quota = share * partition.n_rows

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
        X, own = partition.source.take(rows).astype(xp.float64), cost * xp.maximum(xp.take(own, rows), least)
        mass = xp.sum(own, keepdims=True)
        mean = X.combine(own) / (mass + TINY) if centred else backend.zeros(p)
        return mass, mean[None, :], X.scatter(own, mean)[None, ...]

    if len(active) == 1:
        return Curvature(*one(0))
    is_heavy = min(quota, partition.n_rows) * p * p > 2**22
    parts = backend.map(one, range(len(active))) if is_heavy else map(one, range(len(active)))
    return Curvature(*(xp.concat(field) for field in zip(*parts, strict=True)))


def _diagonal(partition: Partition, weights: Array, centred: bool, cost: float) -> Curvature:
    """From all rows, with `weights` (K, n)."""
    xp, weights = partition.backend.xp, cost * weights

    def moments(X: Matrix, rows: slice) -> tuple[Array, Array]:
        second = X.combine_squares(weights[:, rows])
        return X.combine(weights[:, rows]) if centred else 0.0 * second, second

    first, second = summed(partition.source.over_chunks(moments))
    mass = xp.sum(weights, axis=1)
    mean = first / (mass[:, None] + TINY)
    # Round-off in the difference must not leave a constant column with less than no spread.
    return Curvature(mass, mean, xp.maximum(second - first * mean, 1e-12 * second))
