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
