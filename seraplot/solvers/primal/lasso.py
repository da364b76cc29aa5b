"""The Newton step under an L1 penalty."""

from collections.abc import Callable

from seraplot.backend.base import Array, Backend
from seraplot.objectives.penalty import soft_threshold
from seraplot.solvers.searches import TINY

_CHECK_EVERY = 5


def lasso_step(
    backend: Backend,
    product: Callable[[Array], Array],
    diagonal: Array,
    gradient: Array,
    w: Array,
    l1: float,
    reduction: float,
    limit: int,
) -> Array:
    """The z that minimises `gradient·d + d·product(d) / 2 + l1 ‖z‖₁` with `d = z − w`, for each output.

    This is accelerated proximal gradient descent (FISTA) in the metric `diagonal`, restarted when the
    momentum points uphill. It ends when its squared step has fallen by `reduction`. Zeros are exact.
    """
    xp = backend.xp
    best, best_slope, ahead, ahead_slope = w, gradient, w, gradient
    stiffness, age = backend.zeros((w.shape[0], 1)) + 1.0, backend.zeros((w.shape[0], 1))
    goal: Array = None
    for iteration in range(1, limit + 1):
        gain = 1.0 / (stiffness * diagonal)
        trial = soft_threshold(backend, ahead - gain * ahead_slope, l1 * gain)
        move = trial - ahead
        image, scaled = product(move), diagonal * move
        size = backend.dots(move, scaled)[:, None]
        needed = backend.dots(move, image)[:, None] / (size + TINY)
        residual, is_safe = size * stiffness * stiffness, needed <= 1.01 * stiffness
        goal = reduction * residual if goal is None else goal
        stiffness = xp.where(is_safe, stiffness, 1.5 * needed)
        trial, slope = xp.where(is_safe, trial, best), xp.where(is_safe, ahead_slope + image, best_slope)
        advance = trial - best
        age = xp.where(is_safe & (backend.dots(scaled, advance)[:, None] >= 0.0), age + 1.0, 0.0)
        momentum = age / (age + 3.0)
        ahead, ahead_slope = trial + momentum * advance, slope + momentum * (slope - best_slope)
        best, best_slope = trial, slope
        if iteration % _CHECK_EVERY == 0 and bool(xp.all(residual <= goal)):
            break
    return best
