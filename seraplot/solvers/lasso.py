"""The Newton step under an L1 penalty: the z that minimises `g·d + d·H d / 2 + l1 ‖z‖₁`, where `d = z − w`.

An active-set method, for each output. With the signs fixed the problem is quadratic, and a round takes its
Newton step on the free coefficients. Those that would change sign stop at exactly zero.
"""

from collections.abc import Callable

from seraplot.backend.base import TINY, Array, Backend
from seraplot.objectives.penalty import soft_threshold
from seraplot.solvers.preconditioner import Preconditioner

_BACKTRACKS = (1.0, 0.3, 0.05, 0.0)
# Keyed by Backend.accelerated: a GPU takes all the trials of a search, since a look at one would stall it.
_PROXIMAL_TRIALS, _EXACT_ROUNDS = {False: 8, True: 3}, 50


class ActiveSet:
    """`product` multiplies by H. `slope` is the gradient of the quadratic at `z`."""

    def __init__(
        self, backend: Backend, product: Callable[[Array], Array], gradient: Array, w: Array, l1: float
    ) -> None:
        self.backend, self.product, self.l1 = backend, product, l1
        self.z, self.slope, self.gained = w, gradient, backend.zeros(w.shape[0])
        self.may_enter = (self.gained == 0.0)[:, None]

    def round(self, solve: Callable[[Array, Array], Array], is_cheap: bool) -> bool:
        """Whether z is now optimal. `solve(free, right)` solves with H where `free` is 1."""
        backend, xp, z, slope = self.backend, self.backend.xp, self.z, self.slope
        signs = xp.copysign(0.0 * z + 1.0, xp.where(z == 0.0, -slope, z))
        free = backend.floats((z != 0.0) | (self.may_enter & (xp.abs(slope) > self.l1)))
        while True:
            steepest = free * (slope + self.l1 * signs)
            direction = solve(free, -steepest)
            # Leaving out those that would enter backward spoils the steps of columns correlated with them.
            is_backward = (z == 0.0) & (signs * direction < 0.0)
            if not (is_cheap and bool(xp.any(is_backward))):
                break
            free = xp.where(is_backward, 0.0, free)
        direction = xp.where(is_backward, 0.0, direction)

        # Up to the first change of sign the objective is one parabola, so a step that long cannot fail.
        room = xp.where(signs * direction < 0.0, xp.abs(z) / (xp.abs(direction) + TINY), float("inf"))
        curvature = xp.abs(backend.dots(direction, self.product(direction))) + TINY
        lowest = -backend.dots(steepest, direction) / curvature
        safe, gain, is_open = xp.minimum(xp.min(room, axis=1), lowest), 0.0 * lowest, self.gained >= 0.0
        for share in _BACKTRACKS:
            step = xp.maximum(share * lowest, safe)[:, None]
            trial = xp.where(room <= step, 0.0, z + step * direction)
            image = self.product(trial - z)
            fall = -backend.dots(steepest + 0.5 * image, trial - z)
            taken = is_open & (fall >= 0.0)
            self._move(taken[:, None], trial, slope + image)
            gain, is_open = xp.where(taken, fall, gain), is_open & ~taken
            if not (backend.accelerated or bool(xp.any(is_open))):
                break
        self.gained = self.gained + gain
        is_optimal = self.may_enter[:, 0] & (safe >= lowest) & (gain <= 1e-9 * self.gained)
        self.may_enter = (safe >= lowest)[:, None]  # only once the present support has been solved
        return bool(xp.all(is_optimal))

    def proximal_step(self, diagonal: Array) -> None:
        """A proximal gradient step scaled by `diagonal`, which clears many small coefficients at once."""
        backend, xp, z, slope, l1 = self.backend, self.backend.xp, self.z, self.slope, self.l1
        stiffness = backend.zeros((z.shape[0], 1)) + 1.0
        for _ in range(_PROXIMAL_TRIALS[backend.accelerated]):
            steps = 1.0 / (stiffness * diagonal)
            trial = soft_threshold(backend, z - steps * slope, steps * l1)
            image = self.product(move := trial - z)
            needed = (backend.dots(move, image) / (backend.dots(move, diagonal * move) + TINY))[:, None]
            is_safe = needed <= 1.5 * stiffness
            if not backend.accelerated and bool(xp.all(is_safe)):
                break
            stiffness = xp.where(is_safe, stiffness, needed)
        gain = l1 * xp.sum(xp.abs(z) - xp.abs(trial), axis=1) - backend.dots(slope + 0.5 * image, move)
        self.gained = self.gained + xp.where(is_safe[:, 0], xp.maximum(gain, 0.0), 0.0)
        self._move(is_safe, trial, slope + image)

    def _move(self, where: Array, z: Array, slope: Array) -> None:
        xp = self.backend.xp
        self.z, self.slope = xp.where(where, z, self.z), xp.where(where, slope, self.slope)


def exact_lasso_step(inverse: Preconditioner, gradient: Array, w: Array, l1: float) -> Array:
    """The z for the full Hessian that `inverse` holds."""
    active = ActiveSet(inverse.backend, inverse.product, gradient, w, l1)
    for _ in range(_EXACT_ROUNDS):
        if active.round(lambda free, right: inverse.solver_on(free)(right), is_cheap=True):
            break
    return active.z
