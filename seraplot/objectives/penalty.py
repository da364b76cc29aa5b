"""The elastic-net penalty."""

from dataclasses import dataclass
from typing import Any

from seraplot.backend.base import Array, Backend


def soft_threshold(backend: Backend, values: Array, width: Any) -> Array:
    """`values` moved toward zero by `width`, and exactly zero within it."""
    return values - backend.clip(values, -width, width)


@dataclass(frozen=True)
class Penalty:
    """`l2 ‖w‖² / 2 + l1 ‖w‖₁`."""

    l2: float
    l1: float = 0.0

    def value(self, backend: Backend, w: Array) -> Array:
        """The penalty of each row of `w`."""
        value = (0.5 * self.l2) * backend.dots(w, w)
        return value + self.l1 * backend.xp.sum(backend.xp.abs(w), axis=1) if self.l1 else value

    def dual(self, backend: Backend, linear: Array, v: Array) -> Array:
        """The lower bound that pulls prove, where their own terms sum to `linear` and `Xᵀβ = v`."""
        xp = backend.xp
        if not self.l1:
            return linear - (0.5 / self.l2) * backend.dots(v, v)
        # Pulls that are scaled down until no entry of v exceeds l1 owe the penalty nothing.
        scaled = linear * (self.l1 / xp.maximum(xp.max(xp.abs(v), axis=1), self.l1))
        if not self.l2:
            return scaled
        return xp.maximum(scaled, Penalty(self.l2).dual(backend, linear, soft_threshold(backend, v, self.l1)))
