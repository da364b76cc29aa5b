"""Two small iterations of a Newton step. Both run one problem for each output."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from seraplot.backend.base import TINY, Array, Backend

_LINE_TRIALS = 40


def line_search(
    derivatives: Callable[[np.ndarray], np.ndarray],
    first_slope: np.ndarray,
    longest: float,
    flat: float = 0.1,
) -> np.ndarray:
    """Steps near the minima of convex functions of one variable, whose slopes at 0 are `first_slope`.

    `derivatives(steps)` gives the slopes and the curvatures, (2, K). A search ends at `flat` times its slope.
    """
    brackets = [_Bracket(slope, longest, flat) for slope in first_slope.tolist()]
    for _ in range(_LINE_TRIALS):
        if all(bracket.is_done for bracket in brackets):
            break
        found = derivatives(np.array([bracket.step for bracket in brackets])).T.tolist()
        for bracket, (slope, curvature) in zip(brackets, found, strict=True):
            if not bracket.is_done:
                bracket.narrow(slope, curvature)
    return np.array([bracket.step if bracket.is_done else bracket.low for bracket in brackets])


class _Bracket:
    """Newton's method on the slope, from a step of 1, kept between a step too short and one too long."""

    def __init__(self, first_slope: float, longest: float, flat: float) -> None:
        self.is_done = not first_slope < 0
        self.step, self.low, self.high = float(not self.is_done), 0.0, math.inf
        self.enough, self.longest, self.trials = -flat * first_slope, longest, 0

    def narrow(self, slope: float, curvature: float) -> None:
        step, self.trials = self.step, self.trials + 1
        if abs(slope) <= self.enough or (slope < 0 and step >= self.longest):
            self.is_done = True
            return
        low, high = self.low, self.high = (step, self.high) if slope < 0 else (self.low, step)
        far, newton = min(high, 8 * step), step - slope / (curvature + TINY)
        # So that the bracket shrinks, every fourth trial bisects: the logarithm, while the scale is unknown.
        if low + 1e-3 * (step - low) < newton < far and self.trials % 4:
            self.step = newton
        else:
            self.step = (
                math.sqrt(far * max(low, far * 0.25**self.trials)) if far > 4 * low else (low + far) / 2
            )


@dataclass(frozen=True)
class Solution:
    x: Array
    residual: Array
    reduction: Array  # (K,): of the squared residual in the preconditioner's norm


def conjugate_gradients(
    backend: Backend, product: Callable[[Array], Array], precondition: Callable[[Array], Array], right: Array
) -> Iterator[Solution]:
    """Better and better solutions of `product(x) = right`, each at the cost of one product."""
    x, residual, direction = 0.0 * right, right, precondition(right)
    first = size = backend.dots(residual, direction)
    while True:
        image = product(direction)
        step = (size / (backend.xp.abs(backend.dots(direction, image)) + TINY))[:, None]
        x, residual = x + step * direction, residual - step * image
        steered = precondition(residual)
        size, previous = backend.dots(residual, steered), size
        yield Solution(x, residual, size / (first + TINY))
        direction = steered + (size / (previous + TINY))[:, None] * direction
