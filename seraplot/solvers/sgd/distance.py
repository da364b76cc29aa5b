"""How far the smoothed objective can still fall. docs/maths.md gives the reasoning."""

from collections.abc import Callable

import numpy as np

from seraplot.backend.base import Array
from seraplot.data.partition import Partition
from seraplot.objectives.penalty import soft_threshold
from seraplot.solvers.primal.expansion import Expansion
from seraplot.solvers.searches import TINY

# The fall is taken to be twice what a Newton step promises where each column has more curved rows
# than this, and up to _WORST_SHORTFALL times where it has fewer.
_TRUSTED_ROWS, _WORST_SHORTFALL = 6.0, 100.0
# With fewer still, exact Newton steps are run until the gradient itself proves the distance.
_FEWEST_ROWS = 1.5
_STUCK_SHORTFALL = 1e7
# Conjugate gradients under a diagonal metric meet the flattest direction last, and understate it this much.
_DIAGONAL_SHORTFALL = 1e14
# No direction is taken to be flatter than this share of its column, which is where round-off sets in.
_FLATTEST = {True: 1e-13, False: 1e-22}  # keyed by single precision
_RARE = 1e-2
_GROUPS, _GROUP_ROWS, _FEWEST_GROUPED = 4, 64, 16


class Distance:
    def __init__(self, expansion: Expansion, objective: np.ndarray) -> None:
        data, penalty, w = expansion.data, expansion.problem.penalty, expansion.model.w
        backend, xp, slope = data.backend, data.backend.xp, expansion.gradient
        if penalty.l1:  # the subgradient nearest to zero
            signs = xp.copysign(0.0 * w + penalty.l1, w)
            slope = xp.where(w == 0.0, soft_threshold(backend, slope, penalty.l1), slope + signs)
        self._expansion, self._slope, self._squares = expansion, slope, slope * slope
        self._least = penalty.l2 + _FLATTEST[data.is_single] * expansion.metric.diagonal
        falls, metric = self._squares / self._least, expansion.metric
        sums = xp.sum(falls, axis=1), xp.sum(falls * metric.flat, axis=1), expansion.intercept_decrement
        of_w, of_flat, of_b, mass, gb = backend.read(*sums, metric.curvature.mass, expansion.gb)
        # No promise covers an intercept or an unpenalised column that no row curves.
        cap = getattr(expansion.problem.loss, "cap", 1.0)  # the largest that a mean pull can be
        is_loose = (mass == 0) & (abs(gb) > 1e-12 * cap) & expansion.problem.fit_intercept
        self._loose = np.where(is_loose, np.inf, of_flat)
        self.is_loose: np.ndarray = self._loose > 1e-3 * expansion.problem.floor
        rows = expansion.rows_per_column * (data.n_columns + 1)
        # What the penalty's own curvature allows.
        of_intercept = np.where(is_loose, np.inf, 0.5 * _shortfall(rows) * of_b)
        self.bound: np.ndarray = 0.5 * of_w + of_intercept
        if penalty.l1:
            self.bound = np.fmin(self.bound, _lasso_bound(expansion, objective) + of_intercept)

    def estimate(self, promise: np.ndarray, is_stuck: bool) -> np.ndarray:
        """From the gain that a Newton step promises. Steps that are stuck leave round-off in the gradient."""
        expansion = self._expansion
        if not expansion.metric.curvature.is_full:
            return np.fmin(self.bound, _DIAGONAL_SHORTFALL * promise + self._loose)
        fall = _shortfall(expansion.rows_per_column) * promise + self._loose
        if expansion.is_exact:
            proven = _STUCK_SHORTFALL * promise + self._loose if is_stuck else np.inf
            fall = np.where(expansion.rows_per_column < _FEWEST_ROWS, proven, fall)
        return np.fmin(self.bound, fall)

    def overlooked(self) -> np.ndarray:
        """What may be gained along directions that are too flat for a Newton step to follow.

        The difference of two nearly equal columns, such as a start and an end time, can be all that matters.
        """
        expansion, backend, slope = self._expansion, self._expansion.data.backend, self._slope
        metric, gain = expansion.metric, 0.0
        solve: Callable[[Array], Array] = metric.solve
        if expansion.problem.penalty.l1:  # whose step can run out of rounds on the way along one
            solve = metric.solver_on(backend.floats((expansion.model.w != 0.0) | (slope != 0.0)))
            gain = backend.dots(slope, solve(slope))
        flat = metric.unresolved(solve, slope)
        return np.fmin(self.bound, 0.5 * backend.to_host(gain + backend.dots(flat, flat / self._least)))

    def without_outliers(self) -> np.ndarray:
        """The best gain along one column if that had its typical spread.

        One far-out row can supply all of a column's curvature and lose it in a short step, which
        a Newton step's promise does not foresee.
        """
        expansion, backend = self._expansion, self._expansion.data.backend
        spread = expansion.data.map(_typical_spread)[int(np.argmax(expansion.data.sizes))]
        # A column that is constant on most rows has little to gain from them.
        typical = backend.xp.where(
            spread > 0.0, expansion.metric.curvature.mass[:, None] * spread, _RARE * expansion.metric.diagonal
        )
        curvature = self._least + typical
        return np.fmin(self.bound, backend.to_host(0.5 * backend.xp.max(self._squares / curvature, axis=1)))


def _lasso_bound(expansion: Expansion, objective: np.ndarray) -> np.ndarray:
    """The duality gap once the pulls are scaled down so that no slope exceeds the L1 penalty."""
    backend, xp, l1, w = (
        expansion.data.backend,
        expansion.data.backend.xp,
        expansion.problem.penalty.l1,
        expansion.model.w,
    )
    slope = expansion.gradient
    steepest, slack = backend.read(xp.max(xp.abs(slope), axis=1), xp.sum(l1 * xp.abs(w) + slope * w, axis=1))
    kept = l1 / np.maximum(steepest, l1)
    return (1 - kept) * objective + kept * np.maximum(slack, 0.0)


def _shortfall(rows: np.ndarray) -> np.ndarray:
    return np.minimum(_WORST_SHORTFALL, 2 + (_TRUSTED_ROWS / (rows + 1e-9)) ** 2)


def _typical_spread(partition: Partition) -> Array:
    """Each column's least variance among a few groups of rows, which a few outliers cannot all reach."""
    if partition.n_rows < _FEWEST_GROUPED:  # nothing is typical of so few rows
        return partition.backend.zeros(partition.source.matrix.n_columns) + TINY
    if "spread" not in partition.cache:
        backend, xp = partition.backend, partition.backend.xp
        count = min(partition.n_rows, _GROUPS * _GROUP_ROWS)
        X = partition.source.take(backend.asarray(np.arange(count) * partition.n_rows // count)).astype(
            xp.float64
        )
        members = np.arange(count) % _GROUPS == np.arange(_GROUPS)[:, None]
        shares = backend.asarray(members / np.maximum(1, members.sum(axis=1, keepdims=True)))
        mean = X.combine(shares)
        spreads = X.combine_squares(shares) - (1 + 1e-12) * mean * mean
        partition.cache["spread"] = xp.min(xp.where(spreads > 0.0, spreads, xp.max(spreads, axis=0)), axis=0)
    return partition.cache["spread"]
