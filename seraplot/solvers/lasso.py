"""The Newton step under an L1 penalty: the z that minimises `g·d + d·H d / 2 + l1 ‖z‖₁`, where `d = z − w`.

An active-set method, for each output. With the signs fixed the problem is quadratic, and a round takes its
Newton step on the free coefficients. Those that would change sign stop at exactly zero.
"""

import math
from collections.abc import Callable

import numpy as np

from seraplot.backend.base import TINY, Array, Backend
from seraplot.objectives.penalty import soft_threshold
from seraplot.solvers.preconditioner import Preconditioner

_BACKTRACKS = (1.0, 0.3, 0.05, 0.0)
# Keyed by Backend.accelerated: a GPU takes all the trials of a search, since a look at one would stall it.
_PROXIMAL_TRIALS = {False: 8, True: 3}
# The interior point takes about as many factorisations as this many rounds.
_EXACT_ROUNDS = 12
_INTERIOR_STEPS, _LEAST_BARRIER = 40, 1e-10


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
            # The safe step can be so short that its fall is round-off, and it still clears a coefficient.
            taken = is_open & (fall >= (0.0 if share else -math.inf))
            self._move(taken[:, None], trial, slope + image)
            gain, is_open = xp.where(taken, xp.maximum(fall, 0.0), gain), is_open & ~taken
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

    def is_solved(active: ActiveSet) -> bool:
        return any(
            active.round(lambda free, right: inverse.solver_on(free)(right), is_cheap=True)
            for _ in range(_EXACT_ROUNDS)
        )

    backend, xp = inverse.backend, inverse.backend.xp
    if is_solved(first := ActiveSet(backend, inverse.product, gradient, w, l1)):
        return first.z
    # On correlated columns a round changes one sign, so the signs come from a method that sees them all.
    z = _Barrier(inverse, first).solution()
    is_solved(second := ActiveSet(backend, inverse.product, gradient + inverse.product(z - w), z, l1))
    move = second.z - first.z
    rise = backend.dots(first.slope + 0.5 * inverse.product(move), move)
    rise = rise + l1 * xp.sum(xp.abs(second.z) - xp.abs(first.z), axis=1)
    return xp.where((rise < 0.0)[:, None], second.z, first.z)


class _Barrier:
    """Mehrotra's interior point on `z = parts[0] − parts[1]`, with slacks `l1 ∓ u` for a subgradient u."""

    def __init__(self, inverse: Preconditioner, start: ActiveSet) -> None:
        xp, z = inverse.backend.xp, start.z
        self._inverse, self._xp, self._l1, self._residual = inverse, xp, start.l1, start.slope
        self._sides = inverse.backend.asarray(np.array([1.0, -1.0]))[:, None, None]
        spread = xp.max(xp.abs(z) + xp.abs(start.slope) / inverse.diagonal, axis=1, keepdims=True) + TINY
        self._parts = xp.maximum(self._sides * z, 0.0) + spread
        self._slacks = start.l1 + 0.0 * self._parts

    def solution(self) -> Array:
        """Zero where the subgradient is well inside its box."""
        xp = self._xp
        for _ in range(_INTERIOR_STEPS):
            self._step()
            z = xp.sum(self._sides * self._parts, axis=0)
            least = _LEAST_BARRIER * self._l1 * xp.mean(xp.abs(z), axis=1, keepdims=True)
            if bool(xp.all(self._mean(self._parts * self._slacks) <= least)):
                break
        return xp.where(xp.min(self._slacks, axis=0) < 0.01 * self._l1, z, 0.0)

    def _step(self) -> None:
        xp, sides, parts, slacks = self._xp, self._sides, self._parts, self._slacks
        give = xp.sum(parts / slacks, axis=0)
        solve = self._inverse.solver_with(1.0 / give)

        def towards(products: Array) -> tuple[Array, Array, Array]:
            """The rise of the parts, the fall of the slacks, and a step that keeps both positive."""
            own = products / slacks - parts
            drift = xp.sum(sides * own, axis=0)
            fall = sides * (solve(drift / give - self._residual) - drift) / give
            rise = own + parts / slacks * fall
            worst = xp.max(xp.max(xp.maximum(-rise / parts, fall / slacks), axis=0), axis=1, keepdims=True)
            return rise, fall, 1.0 / xp.maximum(worst / 0.99, 1.0)

        rise, fall, step = towards(0.0)
        barrier = self._mean(parts * slacks)
        share = self._mean((parts + step * rise) * (slacks - step * fall)) / barrier
        rise, fall, step = towards(share**3 * barrier + step * rise * fall)
        self._parts, self._slacks = parts + step * rise, slacks - step * fall
        self._residual = (1.0 - step) * self._residual

    def _mean(self, products: Array) -> Array:
        return self._xp.mean(products, axis=(0, 2))[:, None]
