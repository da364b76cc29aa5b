"""The principal axes of the rows: one preconditioner for all outputs, each scaled by its own curvature."""

from dataclasses import dataclass
from typing import Any

from seraplot.backend.base import Array, Backend
from seraplot.backend.matrix import Matrix, stacked
from seraplot.backend.memory import workspace
from seraplot.data.partition import Partition
from seraplot.solvers import moments
from seraplot.solvers.moments import Request
from seraplot.solvers.problem import EPS, Problem

# The axes may cost as much as this many passes for all outputs, where one of size r takes 10 r³ operations.
_AFFORDABLE_PASSES = 10
_FEW_AXES, _MOST_AXES = 128, 4096
# With fewer rows than this for each column, all the axes would cost a trial as much as its pass does.
_TALL_ROWS = 4
# The covariance is of as many rows as half a pass pays for, between these many for each column.
_ROWS_PER_AXIS = 8, 100


@dataclass(frozen=True)
class Basis:
    """The covariance of the rows is about `axes diag(variances) axesᵀ`, and `rest` across the axes.

    Without axes it is diagonal.
    """

    axes: Array  # (p, r), orthonormal
    variances: Array  # (1, r) or (1, p)
    rest: float | None = None  # None where the axes span everything

    def astype(self, backend: Backend, dtype: Any) -> "Basis":
        axes = None if self.axes is None else backend.xp.astype(self.axes, dtype, copy=False)
        return Basis(axes, backend.xp.astype(self.variances, dtype, copy=False), self.rest)

    def solve(self, backend: Backend, right: Array, weight: Array, ridge: float) -> Array:
        """With `weight · covariance + ridge` for each output, where weight is (K, 1)."""
        _, solution, across = self._parts(backend, right, weight, ridge)
        solution = solution if self.axes is None else solution @ self.axes.T
        return solution if across is None else solution + across * right

    def size(self, backend: Backend, right: Array, weight: Array, ridge: float) -> Array:
        """The product (K,) of `right` with its own solution."""
        along, solution, across = self._parts(backend, right, weight, ridge)
        size = backend.dots(solution, along)
        return size if across is None else size + across[:, 0] * backend.dots(right, right)

    def _parts(
        self, backend: Backend, right: Array, weight: Array, ridge: float
    ) -> tuple[Array, Array, Array]:
        """The right side and its solution along the axes, beyond the gain that holds across them too."""
        along = right if self.axes is None else right @ self.axes
        across = None if self.rest is None else 1.0 / (weight * self.rest + ridge)
        return along, backend.fused(_solved)(along, weight, self.variances, ridge, across), across


def _solved(_: Backend, along: Array, weight: Array, variances: Array, ridge: float, across: Array) -> Array:
    gains = 1.0 / (weight * variances + ridge)
    return along * (gains if across is None else gains - across)


def principal_axes(problem: Problem) -> Basis:
    """All of them, or of wide rows the leading ones, or where neither is affordable the columns."""
    data, backend, xp = problem.data, problem.backend, problem.backend.xp
    n, p = data.n_rows, data.n_columns
    pass_work = 4 * data.stored * (data.n_outputs + 8) * (20 if data.is_sparse else 1)
    most = max(_FEW_AXES, (_AFFORDABLE_PASSES * pass_work / 10) ** (1 / 3))
    most = int(min(most, _MOST_AXES, (workspace() / 64) ** 0.5))
    rest = None
    # Where L1 holds many coefficients at zero, the inverse of the whole covariance misleads the others.
    is_diagonal = problem.penalty.is_mostly_l1
    if p <= most and (_TALL_ROWS * p <= n or p <= _FEW_AXES) and not is_diagonal:
        rows = min(max(0.5 * pass_work / p**2, _ROWS_PER_AXIS[0] * p), _ROWS_PER_AXIS[1] * p)
        request = Request(
            cost=1 / problem.constant.weight,
            is_centred=problem.fit_intercept,
            is_full=True,
            share=min(1.0, rows / n),
        )
        covariance = moments.measured(data, moments.of_rows, request).scatter[0, ...]
        if rows < n:  # a sample can miss a rare column altogether
            own = xp.linalg.diagonal(covariance)
            covariance = covariance + backend.eye(p) * xp.maximum(0.5 * _variances(problem)[0, :] - own, 0.0)
        variances, axes = xp.linalg.eigh(covariance)
    elif data.is_sparse or not problem.penalty.is_ridge:
        return Basis(None, _variances(problem))
    else:
        count = int(min(n, most, max(_FEW_AXES, n / 16), workspace() / (32 * p)))
        rows = stacked(data.map(_spaced_rows, count / n)).dense()
        rows = (rows - xp.mean(rows, axis=0) * float(problem.fit_intercept)) * rows.shape[0] ** -0.5
        variances, axes = xp.linalg.eigh(rows @ rows.T)
        # The lesser axes of a sample are mostly its own noise.
        first = rows.shape[0] // (8 if count == n else 2)
        rest = max(float(variances[first]), 1e-10 * float(variances[-1]), 1e-30)
        variances = xp.maximum(variances[first:], rest)
        axes = rows.T @ (axes[:, first:] / xp.sqrt(variances))
    variances = xp.maximum(variances, 16 * EPS[False] * variances[-1])
    return Basis(axes, variances[None, :], rest)


def _variances(problem: Problem) -> Array:
    return problem.columns.scatter / problem.total_cost


def _spaced_rows(partition: Partition, share: float) -> Matrix:
    return partition.source.take(partition.spaced_rows(max(1, round(share * partition.n_rows))))
