"""The dual over a block of rows, with every other row held where it is."""

import functools
from dataclasses import dataclass, replace

from seraplot.backend.base import Array, Backend
from seraplot.backend.matrix import Dense, Matrix
from seraplot.objectives.penalty import soft_threshold
from seraplot.solvers.heavy import heavy_columns
from seraplot.solvers.searches import TINY


@dataclass(frozen=True)
class Point:
    """A primal point (w, b) and a dual point, with the primal objective and an estimate of their gap."""

    w: Array  # (p,)
    b: Array  # ()
    beta: Array  # (m,)
    primal: float = float("inf")
    gap: float = float("inf")


@dataclass(frozen=True)
class Block:
    """Maximise `linear + t·β − edge ‖β‖₁ − Σ soft β² / 2 − ‖v + Xᵀβ‖² / 2` over `lo ≤ β ≤ hi`.

    With an intercept, `s + Σβ = 0` too. `v`, `s` and `linear` are the other rows' `Xᵀβ`, `Σβ` and own
    terms. A classifier has a one-sided box and no edge; a regressor has `lo = −hi`. `soft` is None for
    a loss with kinks. `cost` is the size of a row's β when it is not small: with kinks, its weight times c.
    """

    X: Matrix
    t: Array
    lo: Array
    hi: Array
    cost: Array
    soft: Array
    classifies: bool
    edge: float
    has_intercept: bool
    floor: float
    v: Array
    s: float = 0.0
    linear: float = 0.0

    @property
    def backend(self) -> Backend:
        return self.X.backend

    @functools.cached_property
    def mean(self) -> Array:
        """The centre of the rows, or zero without an intercept. Moving X by it changes only b."""
        if not self.has_intercept:
            return 0.0 * self.v
        return self.X.combine(self.backend.zeros(self.X.n_rows) + 1 / self.X.n_rows)

    @functools.cached_property
    def heavy(self) -> Array | None:
        """The numbers of the heavy columns, if there are any."""
        backend, X = self.backend, self.X
        squares = X.combine_squares(backend.zeros(X.n_rows) + 1 / X.n_rows)
        return heavy_columns(backend, backend.xp.maximum(squares - self.mean * self.mean, 0.0))

    @functools.cached_property
    def heavy_copy(self) -> Matrix:
        """Those columns, dense: cutting a sparse matrix at each step would make a GPU wait."""
        return Dense(self.X.columns(self.heavy).dense(), self.backend)

    def residuals(self, w: Array, b: Array) -> Array:
        return self.t - self.X.scores(w) - b

    def clipped(self, values: Array, step: Array) -> Array:
        """Each coordinate's own maximiser, where `values = β + step · residual`."""
        backend = self.backend
        values = soft_threshold(backend, values, step * self.edge) if self.edge else values
        return backend.clip(
            values if self.soft is None else values / (1.0 + step * self.soft), self.lo, self.hi
        )

    def loss(self, residuals: Array) -> Array:
        backend, xp = self.backend, self.backend.xp
        if self.soft is not None:
            excess = soft_threshold(backend, residuals, self.edge) if self.edge else residuals
            beta = backend.clip(excess / self.soft, self.lo, self.hi)
            return beta @ (excess - 0.5 * self.soft * beta)
        return self.cost @ xp.maximum(
            self.t * residuals if self.classifies else xp.abs(residuals) - self.edge, 0.0
        )

    def own_terms(self, beta: Array, targets: Array) -> Array:
        """`targets·β − edge ‖β‖₁ − Σ soft β² / 2`."""
        xp = self.backend.xp
        terms = (targets if self.soft is None else targets - 0.5 * self.soft * beta) @ beta
        return terms - self.edge * xp.sum(xp.abs(beta)) if self.edge else terms

    def primal(self, w: Array, b: Array, loss: Array) -> Array:
        """The primal objective, in which the other rows' losses are the linear pieces that they lie on."""
        return (0.5 * w - self.v) @ w + (loss - self.s * b + self.linear)

    def stretched(self, w: Array, b: Array, beta: Array, residuals: Array) -> tuple[Array, Array, Array]:
        """(w, b) or a multiple of it, whichever is better, and its primal objective.

        When c is large, margins that fall just short cost far more than a slightly longer w.
        """
        xp, primal = self.backend.xp, self.primal(w, b, self.loss(residuals))
        if not self.classifies or self.soft is not None:
            return w, b, primal
        is_slack = xp.abs(beta) < 0.5 * self.cost
        shortfall = xp.max(xp.where(is_slack, self.t * residuals, 0.0))
        factor = (1.0 + 1e-14) / (1.0 - xp.minimum(shortfall, 0.5))
        longer = self.primal(factor * w, factor * b, self.loss(self.t - factor * (self.t - residuals)))
        factor = xp.where(longer < primal, factor, 1.0)
        return factor * w, factor * b, xp.minimum(longer, primal)

    def balanced(self, beta: Array) -> Array:
        """The nearby β that meets the equality. Rows on the margin move first, as that costs least."""
        backend, xp = self.backend, self.backend.xp
        beta = backend.clip(beta, self.lo, self.hi)
        if not self.has_intercept:
            return beta
        excess = self.s + xp.sum(beta)
        slack = xp.minimum(xp.minimum(beta - self.lo, self.hi - beta), xp.abs(beta))
        share = excess / (xp.sum(slack) + TINY)
        beta = beta - backend.clip(share, -1.0, 1.0) * slack
        if backend.is_done(xp.abs(share) <= 1.0):
            return beta
        excess = self.s + xp.sum(beta)
        room = xp.where(excess > 0.0, beta - self.lo, self.hi - beta)
        return beta - backend.clip(excess / (xp.sum(room) + TINY), -1.0, 1.0) * room

    def certified(self, point: Point) -> Point:
        """The point with a feasible β and its exact gap."""
        beta = self.balanced(point.beta)
        w, b, primal = self.stretched(point.w, point.b, beta, self.residuals(point.w, point.b))
        v = self.v + self.X.combine(beta)
        dual = self.linear + self.own_terms(beta, self.t) - 0.5 * (v @ v)
        high, low = self.backend.read(primal, dual).tolist()
        return Point(w, b, beta, high, high - low)

    def restricted(self, rows: slice | Array, X: Matrix | None = None) -> "Block":
        """Some of the rows, for steps that hold their own sums. `X` is those rows if they are at hand."""
        if X is None:
            X = self.X.rows(rows.start, rows.stop) if isinstance(rows, slice) else self.X.take(rows)
        vectors = {name: getattr(self, name) for name in ("t", "lo", "hi", "cost", "soft")}
        return replace(
            self, X=X, **{name: self.backend.select(v, rows) for name, v in vectors.items() if v is not None}
        )

    def relative_gap(self, point: Point) -> float:
        return point.gap / max(point.primal, self.floor)
