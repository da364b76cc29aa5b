"""The rows in the order and the basis that suit coordinate sweeps. All outputs share one layout."""

from dataclasses import dataclass

import numpy as np

from seraplot.backend.base import Array
from seraplot.backend.matrix import Dense, Matrix, spans
from seraplot.backend.memory import workspace
from seraplot.data.batches import is_mixed
from seraplot.solvers.methods.resident import resident_partition, row_costs
from seraplot.solvers.problem import Problem

# Dense rows are centred in a copy of up to this many entries, and so few columns are decorrelated.
_COPIED_ENTRIES, _ROTATED_COLUMNS = 2**26, 1024
# Up to this `c·‖x‖²` that copy is float32.
_SINGLE_STIFFNESS = 1e4


@dataclass(frozen=True)
class Layout:
    """`X` is the rows in `order`, less `shift`, times the orthogonal `basis`; None leaves them be."""

    X: Matrix
    costs: Array  # of its rows, beside `‖w‖² / 2`
    order: Array
    shift: Array
    basis: Array
    mean: Array  # of X
    scatter: Array  # of each column about its mean, weighted by the costs

    def rows_in(self, values: Array) -> Array:
        return values if self.order is None else self.X.backend.xp.take(values, self.order)

    def rows_out(self, values: Array) -> Array:
        xp = self.X.backend.xp
        return values if self.order is None else xp.take(values, xp.argsort(self.order))

    def model_in(self, w: Array, b: Array) -> tuple[Array, Array]:
        return w if self.basis is None else w @ self.basis, b if self.shift is None else b + self.shift @ w

    def model_out(self, w: Array, b: Array) -> tuple[Array, Array]:
        w = w if self.basis is None else self.basis @ w
        return w, b if self.shift is None else b - self.shift @ w


def arrange(problem: Problem) -> Layout:
    """Shuffle rows that are sorted, and decorrelate dense columns, since the sweeps scale each one alone."""
    partition, backend, xp = resident_partition(problem), problem.backend, problem.backend.xp
    X, costs = partition.source.whole(), row_costs(problem) / problem.penalty.curvature
    (m, p), order, shift, basis = (X.n_rows, X.n_columns), None, None, None
    mean = X.rmatvec(costs / xp.sum(costs)) if problem.fit_intercept else backend.zeros(p)
    if not is_mixed(backend, partition.y, max(1, m // 16)):
        order = backend.asarray(np.random.default_rng(problem.seed).permutation(m))
        X, costs = X.take(order), xp.take(costs, order)
    if not X.is_sparse and m * p <= min(_COPIED_ENTRIES, workspace() / 32):
        # A sweep's time is that of reading X, and the certificate has the last word on its precision.
        is_mild = (
            problem.total_cost / m * problem.row_length**2 < _SINGLE_STIFFNESS * problem.penalty.curvature
        )
        dtype = xp.float32 if is_mild and 1e-8 < problem.row_length < 1e8 else xp.float64
        if p <= min(m, _ROTATED_COLUMNS):
            scatter = X.rows(0, min(m, max(2000, 10 * p))).scatter(None, mean, dtype)
            basis = xp.linalg.eigh(scatter)[1]
        shift, mean, copy = mean, 0.0 * mean, xp.empty((m, p), dtype=dtype, device=backend.device)
        narrow = None if basis is None else xp.astype(basis, dtype)

        def fill(span: tuple[int, int]) -> None:
            rows = xp.astype(X.rows(*span).array - shift, dtype, copy=False)
            copy[span[0] : span[1], :] = rows if basis is None else rows @ narrow

        backend.map(fill, spans(m, 8 if backend.accelerated else m * p // 2**18))
        X = Dense(copy, backend)
    scatter = xp.maximum(X.square_rmatvec(costs) - xp.sum(costs) * mean * mean, 0.0)
    return Layout(X, costs, order, shift, basis, mean, scatter)
