"""The Newton step under an L1 penalty."""

from collections.abc import Callable

from seraplot.backend.base import Array, Backend
from seraplot.objectives.penalty import soft_threshold
from seraplot.solvers.searches import TINY

_BACKTRACKS = (1.0, 0.3, 0.05, 0.0)
_PROXIMAL_TRIALS = 8


def lasso_step(
    backend: Backend,
    product: Callable[[Array], Array],
    solve: Callable[[Array, Array], Array],
    diagonal: Array,
    gradient: Array,
    w: Array,
    l1: float,
    rounds: int,
) -> Array:
    """The z that minimises `gradient·d + d·product(d) / 2 + l1 ‖z‖₁` with `d = z − w`, for each output.

    An active-set method: with the signs fixed the problem is quadratic, and `solve(free, right)` gives
    its Newton step on the free coefficients. Those that would change sign stop at exactly zero.
    Where rounds are few and inexact, each begins with a proximal step in the metric `diagonal`,
    which clears many small coefficients at once.
    """
    xp = backend.xp
    z, slope, gained = w, gradient, backend.zeros(w.shape[0])
    may_enter = (gained == 0.0)[:, None]
    for _ in range(rounds):
        if diagonal is not None:
            z, slope, gain = _proximal_step(backend, product, diagonal, slope, z, l1)
            gained = gained + gain
        signs = xp.copysign(0.0 * z + 1.0, xp.where(z == 0.0, -slope, z))
        free = backend.floats((z != 0.0) | (may_enter & (xp.abs(slope) > l1)))
        steepest = free * (slope + l1 * signs)
        direction = solve(free, -steepest)
        direction = xp.where((z == 0.0) & (signs * direction < 0.0), 0.0, direction)
        # Up to the first change of sign the objective is one parabola, so a step that long cannot fail.
        room = xp.where(signs * direction < 0.0, xp.abs(z) / (xp.abs(direction) + TINY), float("inf"))
        lowest = -backend.dots(steepest, direction) / (
            xp.abs(backend.dots(direction, product(direction))) + TINY
        )
        safe, start, start_slope = xp.minimum(xp.min(room, axis=1), lowest), z, slope
        gain, is_open = 0.0 * gained, gained >= 0.0
        for share in _BACKTRACKS:
            step = xp.maximum(share * lowest, safe)[:, None]
            trial = xp.where(room <= step, 0.0, start + step * direction)
            image = product(trial - start)
            fall = -backend.dots(steepest + 0.5 * image, trial - start)
            taken = is_open & (fall >= 0.0)
            z, slope = (
                xp.where(taken[:, None], trial, z),
                xp.where(taken[:, None], start_slope + image, slope),
            )
            gain, is_open = xp.where(taken, fall, gain), is_open & ~taken
            if not bool(xp.any(is_open)):
                break
        gained = gained + gain
        if bool(xp.all(may_enter[:, 0] & (safe >= lowest) & (gain <= 1e-4 * gained))):
            break
        may_enter = (safe >= lowest)[:, None]  # only once the present support has been solved
    return z


def _proximal_step(
    backend: Backend, product: Callable[[Array], Array], diagonal: Array, slope: Array, z: Array, l1: float
) -> tuple[Array, Array, Array]:
    """A proximal gradient step in the metric `diagonal`: the new z, its slope, and the gain."""
    xp, stiffness = backend.xp, backend.zeros((z.shape[0], 1)) + 1.0
    for _ in range(_PROXIMAL_TRIALS):
        reach = 1.0 / (stiffness * diagonal)
        trial = soft_threshold(backend, z - reach * slope, reach * l1)
        move = trial - z
        image = product(move)
        needed = (backend.dots(move, image) / (backend.dots(move, diagonal * move) + TINY))[:, None]
        if bool(xp.all(is_safe := needed <= 1.5 * stiffness)):
            break
        stiffness = xp.where(is_safe, stiffness, needed)
    gain = l1 * xp.sum(xp.abs(z) - xp.abs(trial), axis=1) - backend.dots(slope + 0.5 * image, move)
    gain = xp.where(is_safe[:, 0], xp.maximum(gain, 0.0), 0.0)
    return xp.where(is_safe, trial, z), xp.where(is_safe, slope + image, slope), gain
