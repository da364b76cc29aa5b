"""The elastic-net penalty: its value, its prox and its conjugate."""

from dataclasses import dataclass
from typing import Any

from seraplot.backend.base import TINY, Array, Backend


def soft_threshold(backend: Backend, values: Array, width: Any) -> Array:
    """`values` moved toward zero by `width`, and exactly zero within it."""
    return values - backend.clip(values, -width, width)


@dataclass(frozen=True)
class Penalty:
    """`curvature · ‖w‖² / 2 + threshold · ‖w‖₁`, for each row of w (K, p)."""

    curvature: float
    threshold: float = 0.0

    @classmethod
    def named(cls, name: str | None, strength: float, l1_ratio: float) -> "Penalty":
        """From an estimator's parameters."""
        strength = 0.0 if name is None else float(strength)
        share = float(l1_ratio) if name == "elasticnet" else float(name == "l1")
        return cls(strength * (1 - share), strength * share)

    @property
    def is_smooth(self) -> bool:
        return not self.threshold

    @property
    def is_strongly_convex(self) -> bool:
        return self.curvature > 0

    @property
    def is_ridge(self) -> bool:
        return self.is_smooth and self.is_strongly_convex

    @property
    def is_mostly_l1(self) -> bool:
        return self.threshold > self.curvature

    @property
    def strength(self) -> float:
        """The `alpha` of the SGD models."""
        return self.curvature + self.threshold

    def value(self, backend: Backend, w: Array) -> Array:
        value = (0.5 * self.curvature) * backend.dots(w, w)
        return value if self.is_smooth else value + self.sharp_value(backend, w)

    def sharp_value(self, backend: Backend, w: Array) -> Array:
        """The part that is not smooth."""
        return self.threshold * backend.xp.sum(backend.xp.abs(w), axis=1)

    def gradient(self, w: Array) -> Array:
        """Of the smooth part."""
        return self.curvature * w

    def shrunk(self, backend: Backend, w: Array, step: Array) -> Array:
        """The prox of the part that is not smooth."""
        return w if self.is_smooth else soft_threshold(backend, w, step * self.threshold)

    def prox(self, backend: Backend, w: Array, step: Array) -> Array:
        return self.shrunk(backend, w, step) / (1.0 + step * self.curvature)

    def subgradient(self, backend: Backend, w: Array, gradient: Array) -> Array:
        """The shortest subgradient of the objective, where the smooth terms have `gradient`."""
        if self.is_smooth:
            return gradient
        xp = backend.xp
        sharp = xp.copysign(0.0 * w + self.threshold, w)
        return xp.where(w == 0.0, self.shrunk(backend, gradient, 1.0), gradient + sharp)

    def dual_objective(self, backend: Backend, row_terms: Array, v: Array) -> Array:
        """The bound that dual variables prove, where their conjugates sum to `row_terms` and `Xᵀβ = v`."""
        bounds = []
        if self.is_strongly_convex:
            outside = self.shrunk(backend, v, 1.0)
            bounds.append(row_terms - (0.5 / self.curvature) * backend.dots(outside, outside))
        if not self.is_ridge:
            # The row terms are concave and zero at zero, so they fall by no more than the duals do.
            bounds.append(row_terms * self.dual_scale(backend, v))
        return bounds[0] if len(bounds) == 1 else backend.xp.maximum(*bounds)

    def dual_scale(self, backend: Backend, v: Array) -> Array:
        """The factor at which no entry of v passes the threshold, so that duals owe the penalty nothing."""
        limit = self.threshold + TINY
        return limit / backend.xp.maximum(backend.xp.max(backend.xp.abs(v), axis=1), limit)

    def residual_cost(self, backend: Backend, residual: Array, objective: Array, w: Array = None) -> Array:
        """About the most that the bound loses where v is `residual` away from a subgradient at w.

        Give w if the loss `is_unclipped`. Scaling its duals then costs only the L1 term to first order.
        """
        if self.is_ridge:
            return (0.5 / self.curvature) * backend.dots(residual, residual)
        xp = backend.xp
        largest = xp.max(xp.abs(residual), axis=1)
        share = largest / (largest + (self.threshold + TINY))
        cost = share * objective
        if w is not None:
            cost = share * (cost + (1.0 - share) * self.sharp_value(backend, w))
        if not self.is_strongly_convex:
            return cost
        return xp.minimum(cost, Penalty(self.curvature).residual_cost(backend, residual, objective))
