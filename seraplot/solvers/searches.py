"""Two small iterations of a Newton step. Both run one problem for each output."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from seraplot.backend.base import TINY, Array, Backend

MOST_TRIALS = 40


@dataclass(frozen=True)
class Line:
    """Convex functions of one step each: `scale · f(step) + offset · step + growth · step² / 2`."""

    derivatives: Callable[[Array], Array]  # of f at steps (K,): its slopes and curvatures, (2, K)
    first_slope: np.ndarray  # of the whole at 0
    scale: float = 1.0
    offset: Array = 0.0
    growth: Array = 0.0


def line_search(
    backend: Backend, line: Line, longest: float, trials: int = MOST_TRIALS, flat: float = 0.1
) -> tuple[np.ndarray, int]:
    """Steps where the slope is down to `flat` times the first, and how many trials they needed.

    This is Newton's method on the slope, from a step of 1, kept between a step too short and one too long.
    A search that runs out of `trials` gives the first of those, and counts one more.
    """
    falls = line.first_slope < 0
    start = [1.0 * falls, 0.0 * falls, np.where(falls, math.inf, 0.0), 1.0 * falls, -flat * line.first_slope]
    known = backend.asarray(np.array(start))
    step, low, high, needed, enough = (known[i, :] for i in range(len(start)))
    for trial in range(1, trials + 1):
        found = line.derivatives(step)
        slopes = found[0, :], step, line.scale, line.offset, line.growth
        if not backend.accelerated and (abs(_slope(*slopes)) <= enough)[falls].all():
            return step, trial
        # So that the bracket shrinks, every fourth trial bisects: the logarithm, while the scale is unknown.
        rule = longest, float(trial % 4 > 0), 0.25**trial
        step, low, high, needed = backend.fused(_narrowed)(
            *slopes, found[1, :], low, high, needed, enough, *rule
        )
        if not backend.accelerated and (low == high).all():
            break
    low, needed = backend.read(low, needed)
    return low, int(needed.max())


def _slope(own: Array, step: Array, scale: float, offset: Array, growth: Array) -> Array:
    return scale * own + offset + step * growth


def _narrowed(backend: Backend, *figures: Array) -> tuple[Array, Array, Array, Array]:
    """A search that is done has its step at both ends."""
    own, step, scale, offset, growth, curvature, low, high, needed, enough, longest, is_newton, least = (
        figures
    )
    xp, slope = backend.xp, _slope(backend.floats(own), step, scale, offset, growth)
    is_done = (low == high) | (xp.abs(slope) <= enough) | ((slope < 0.0) & (step >= longest))
    low, high = xp.where(is_done | (slope < 0.0), step, low), xp.where(~is_done & (slope < 0.0), high, step)
    far = xp.minimum(high, 8.0 * step)
    newton = step - slope / (scale * backend.floats(curvature) + growth + TINY)
    halved = xp.where(far > 4.0 * low, xp.sqrt(far * xp.maximum(low, far * least)), 0.5 * (low + far))
    is_inside = (low + 1e-3 * (step - low) < newton) & (newton < far * is_newton)
    return xp.where(is_inside, newton, halved), low, high, needed + backend.floats(~is_done)


@dataclass(frozen=True)
class Solution:
    x: Array
    residual: Array
    size: Array  # (K,): the squared residual in the preconditioner's norm
    first_size: Array

    @property
    def reduction(self) -> Array:
        return self.size / (self.first_size + TINY)


def conjugate_gradients(
    backend: Backend, product: Callable[[Array], Array], precondition: Callable[[Array], Array], right: Array
) -> Iterator[Solution]:
    """Better and better solutions of `product(x) = right`, each at the cost of one product."""
    x, residual, direction = 0.0 * right, right, precondition(right)
    first = size = backend.dots(residual, direction)
    while True:
        image = product(direction)
        curvature = backend.dots(direction, image)
        x, residual = backend.fused(_advanced)(
            x, residual, direction, image, size[:, None], curvature[:, None]
        )
        steered = precondition(residual)
        size, previous = backend.dots(residual, steered), size
        yield Solution(x, residual, size, first)
        direction = backend.fused(_turned)(steered, direction, size[:, None], previous[:, None])


def _advanced(
    backend: Backend, x: Array, residual: Array, direction: Array, image: Array, size: Array, curvature: Array
) -> tuple[Array, Array]:
    step = size / (backend.xp.abs(curvature) + TINY)
    return x + step * direction, residual - step * image


def _turned(_: Backend, steered: Array, direction: Array, size: Array, previous: Array) -> Array:
    return steered + (size / (previous + TINY)) * direction
