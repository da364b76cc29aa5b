"""The dual of a piecewise loss over weighted rows, for the methods that move dual variables directly."""

from dataclasses import dataclass

from seraplot.backend.base import Array, Backend
from seraplot.objectives.penalty import soft_threshold


@dataclass(frozen=True, kw_only=True)
class DualBox:
    """A row's loss is the maximum of `β r − epsilon |β| − smoothing β² / 2` over `lo ≤ β ≤ hi`.

    r is the residual `t − f`. Arrays have rows on their last axis. `smoothing` is None for a sharp loss.
    """

    t: Array
    lo: Array
    hi: Array
    epsilon: float
    smoothing: Array

    def prox(self, backend: Backend, values: Array, step: Array) -> Array:
        """The clipped update: each coordinate's own maximiser, where `values = β + step · r`."""
        if self.epsilon:
            values = soft_threshold(backend, values, step * self.epsilon)
        if self.smoothing is not None:
            values = values / (1.0 + step * self.smoothing)
        return backend.clip(values, self.lo, self.hi)

    def along(
        self, backend: Backend, beta: Array, move: Array, residuals: Array
    ) -> list[tuple[Array, Array]]:
        """The terms of the dual objective's slope along `move`, and any of the rows' own curvature.

        Of `|β|` it takes the chord, a lower bound.
        """
        xp, slopes = backend.xp, residuals if self.smoothing is None else residuals - self.smoothing * beta
        terms = [(move, slopes)]
        if self.epsilon:
            terms = [(move * slopes - self.epsilon * (xp.abs(beta + move) - xp.abs(beta)), None)]
        return terms if self.smoothing is None else [*terms, (self.smoothing * move, move)]

    def restricted(self, backend: Backend, rows: slice | Array) -> "DualBox":
        t, lo, hi = (backend.select(values, rows) for values in (self.t, self.lo, self.hi))
        smoothing = None if self.smoothing is None else backend.select(self.smoothing, rows)
        return DualBox(t=t, lo=lo, hi=hi, epsilon=self.epsilon, smoothing=smoothing)
