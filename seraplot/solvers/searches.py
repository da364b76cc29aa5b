"""Two small iterations that several solvers share. Both run one problem for each leading index."""

from collections.abc import Callable
from typing import Any

from seraplot.backend.base import Array, Backend

TINY = 1e-300


def line_search(
    backend: Backend,
    derivatives: Callable[[Array], tuple[Array, Array]],
    first_slope: Array,
    trials: int,
    is_done: Callable[[Any], bool],
) -> Array:
    """A step near the minimum of a convex function of one variable, whose slope at 0 is `first_slope`.

    `derivatives(step)` gives the slope and the curvature. This is Newton's method on the slope,
    from a step of 1, kept inside a bracket.
    """
    xp = backend.xp
    enough = 0.1 * xp.abs(first_slope)
    low = 0.0 * enough
    step, high, low_slope, high_slope = low + 1.0, low + float("inf"), first_slope, enough
    for trial in range(trials):
        slope, curvature = derivatives(step)
        found = (xp.abs(slope) <= enough) | (first_slope >= 0.0)
        if is_done(found):
            return step
        short = slope < 0.0
        low, low_slope = xp.where(short, step, low), xp.where(short, slope, low_slope)
        high, high_slope = xp.where(short, high, step), xp.where(short, high_slope, slope)
        newton = step - slope / (curvature + TINY)
        # Where Newton's method leaves the bracket: a secant, or powers of ten while the scale is unknown.
        share = backend.clip(low_slope / (low_slope - high_slope - TINY), 0.1, 0.5)
        reach = xp.minimum(high, 8.0 * step)
        fallback = low + (share if trial < 3 else 0.5) * (reach - low)
        if trial >= 3:
            fallback = xp.where(reach > 4.0 * low, xp.sqrt(reach * xp.maximum(low, 1e-6 * reach)), fallback)
        inside = (newton > low + 1e-3 * (step - low)) & (newton < reach) & (trial % 4 != 3)
        step = xp.where(found, step, xp.where(inside, newton, fallback))
    return xp.where(found, step, low)


def conjugate_gradients(
    backend: Backend,
    product: Callable[[Array], Array],
    precondition: Callable[[Array], Array],
    right: Array,
    reduction: float,
    limit: int,
    is_done: Callable[[Any], bool],
) -> Array:
    """Solve `product(x) = right` until the preconditioned squared residual has fallen by `reduction`."""
    residual, direction = right, precondition(right)
    size = backend.dots(residual, direction)
    solution, goal = 0.0 * right, reduction * size
    for _ in range(limit):
        image = product(direction)
        step = (size / (backend.xp.abs(backend.dots(direction, image)) + TINY))[..., None]
        solution += step * direction
        residual = residual - step * image
        steered = precondition(residual)
        size, previous = backend.dots(residual, steered), size
        if is_done(size <= goal):
            break
        direction = steered + (size / (previous + TINY))[..., None] * direction
    return solution
