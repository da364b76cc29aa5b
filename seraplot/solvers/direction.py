"""The Newton direction of an expansion: by one factorisation, by conjugate gradients, or by an active set."""

from dataclasses import dataclass

import numpy as np

from seraplot.backend.base import Array
from seraplot.solvers.expansion import Expansion
from seraplot.solvers.feasibility import beyond_round_off
from seraplot.solvers.lasso import ActiveSet, exact_lasso_step
from seraplot.solvers.method import STEP_PASSES
from seraplot.solvers.preconditioner import LASSO_COLUMNS, hessian_rows
from seraplot.solvers.problem import Model
from seraplot.solvers.searches import conjugate_gradients

# Conjugate gradients cut the squared residual by this much, or by up to the second where a proof hangs on it.
_CG_REDUCTION, _DEEPEST_REDUCTION = 1e-2, 1e-20
# Rounds of the active set, where each product with the Hessian is a pass.
_LASSO_ROUNDS = 3
# More curved entries than this are sampled, since a Hessian is summed in float64 from a copy.
_EXACT_ENTRIES = 2**22


@dataclass(frozen=True)
class Direction:
    move: Model
    slope: np.ndarray  # of the objective along it: minus twice the Newton decrement
    residual_cost: np.ndarray  # what the bound would lose for the system not being solved exactly


class NewtonSystem:
    """In w alone, on centred columns."""

    def __init__(self, local: Expansion) -> None:
        self.local, self.problem, self.backend = local, local.problem, local.problem.backend
        data, penalty = self.problem.data, self.problem.penalty
        # A row of the Hessian costs about (p + 32) / 25 rows of a pass, and iterating takes four passes.
        is_cheap = local.most_curved * (data.n_columns + 32) <= 100 * data.n_rows
        is_cheap &= local.most_curved * data.n_columns <= _EXACT_ENTRIES
        is_small_lasso = not penalty.is_smooth and data.n_columns <= LASSO_COLUMNS
        rows = data.n_rows if is_cheap or is_small_lasso else hessian_rows(data)
        self.inverse = inverse = local.preconditioner(rows, has_exact_mean=True)
        self.is_exact = inverse.moments.is_full and local.most_curved <= rows
        gb = local.loss_gradient.b
        self.gradient = inverse.centred(local.loss_gradient.w + penalty.gradient(local.model.w), gb)
        self._intercept_gain = gb * gb * inverse.intercept_step

    def direction(self, allowed: np.ndarray) -> Direction:
        """It is solved roughly, unless its dual variables could prove a gap of `allowed`."""
        backend, penalty, w, residual = self.backend, self.problem.penalty, self.local.model.w, None
        if not penalty.is_smooth:
            dw, residual = self._lasso()
        elif self.is_exact:
            dw = -self.inverse.solve(self.gradient)
        else:
            dw, residual = self._iterated(allowed - self.local.smoothing_gap)
        slope = backend.dots(self.gradient, dw) - self._intercept_gain
        if not penalty.is_smooth:
            slope = slope + (penalty.sharp_value(backend, w + dw) - penalty.sharp_value(backend, w))
        slope, cost = backend.read(slope, 0.0 * slope if residual is None else self._residual_cost(residual))
        return Direction(Model(dw, self.inverse.intercept_move(dw, -self.local.loss_gradient.b)), slope, cost)

    def _iterated(self, allowed: np.ndarray) -> tuple[Array, Array]:
        backend = self.backend
        for solution in conjugate_gradients(backend, self._product, self.inverse.solve, -self.gradient):
            gain = self._intercept_gain - backend.dots(self.gradient, solution.x)
            reduction, gain, cost = backend.read(
                solution.reduction, gain, self._residual_cost(solution.residual)
            )
            room = allowed - 0.5 * gain
            needed = np.where(room > 0, _DEEPEST_REDUCTION, _CG_REDUCTION)
            if not (((cost > room) & (reduction > needed)).any() and self._has_time()):
                break
        return solution.x, solution.residual

    def _lasso(self) -> tuple[Array, Array]:
        """The proximal Newton step, and the shortest subgradient of the quadratic model at its end."""
        backend, penalty, inverse, w = self.backend, self.problem.penalty, self.inverse, self.local.model.w
        if not self.is_exact:
            active = ActiveSet(backend, self._product, self.gradient, w, penalty.threshold)
            for _ in range(_LASSO_ROUNDS):
                if not inverse.moments.is_full:
                    active.proximal_step(inverse.diagonal)
                if active.round(self._solve_on, is_cheap=False) or not self._has_time():
                    break
            return active.z - w, penalty.subgradient(backend, active.z, active.slope)
        z = exact_lasso_step(inverse, self.gradient, w, penalty.threshold)
        # On a large column the duals need digits of the step that z is too coarse to hold.
        residual = penalty.subgradient(backend, z, self.gradient + inverse.product(z - w))
        support = backend.floats(z != 0.0)
        lost = inverse.solver_on(support)(support * residual)
        is_lost = backend.xp.all(backend.xp.abs(lost) <= 1e-6 * backend.xp.abs(z), axis=1, keepdims=True)
        return (z - w) - backend.xp.where(is_lost, lost, 0.0), (
            1.0 - backend.floats(is_lost) * support
        ) * residual

    def _solve_on(self, free: Array, right: Array) -> Array:
        """Conjugate gradients on the coefficients where `free` is 1."""
        backend, precondition = self.backend, self.inverse.solver_on(free)
        for solution in conjugate_gradients(
            backend, lambda dw: free * self._product(dw), precondition, right
        ):
            if not (self._has_time() and bool(backend.xp.any(solution.reduction > _CG_REDUCTION))):
                break
        return solution.x

    def _product(self, dw: Array) -> Array:
        inverse = self.inverse
        image = inverse.centred(*self.local.loss_product(Model(dw, -self.backend.dots(dw, inverse.mean))))
        # Without any ridge, conjugate gradients would follow round-off along a singular direction for ever.
        return image + (self.problem.penalty.curvature or 1e-3 * inverse.ridge) * dw

    def _residual_cost(self, residual: Array) -> Array:
        problem = self.problem
        residual = beyond_round_off(problem, residual, self.local.dual_squares)
        objective = None if problem.penalty.is_ridge else self.backend.asarray(self.local.objective)
        return problem.penalty.residual_cost(self.backend, residual, objective)

    def _has_time(self) -> bool:
        return self.problem.work.passes < STEP_PASSES
