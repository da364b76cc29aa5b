"""The Newton direction of an expansion: by one factorisation, by conjugate gradients, or by an active set."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from seraplot.backend.base import Array, Backend
from seraplot.solvers.expansion import Expansion
from seraplot.solvers.feasibility import beyond_round_off
from seraplot.solvers.lasso import ActiveSet, exact_lasso_step
from seraplot.solvers.method import STEP_PASSES
from seraplot.solvers.preconditioner import hessian_rows, is_small_lasso
from seraplot.solvers.problem import Model, Problem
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


class NewtonSystem(ABC):
    """In w alone, with the intercept eliminated. Vectors have one row for each objective."""

    problem: Problem
    backend: Backend
    w: Array
    gradient: Array
    inverse: Any  # a `Preconditioner`, or one that acts on such vectors
    is_exact: bool  # whether that is the Hessian's own inverse
    objective: np.ndarray
    dual_squares: Array
    _intercept_gain: Array  # twice what the intercept's own step would gain

    def direction(self, allowed: np.ndarray) -> Direction:
        """It is solved roughly, unless its dual variables could prove a gap of `allowed`."""
        backend, penalty, w, residual = self.backend, self.problem.penalty, self.w, None
        if not penalty.is_smooth:
            dw, residual = self._lasso()
        elif self.is_exact:
            dw = -self.inverse.solve(self.gradient)
        else:
            dw, residual = self._iterated(allowed)
        slope = backend.dots(self.gradient, dw) - self._intercept_gain
        if not penalty.is_smooth:
            slope = slope + (penalty.sharp_value(backend, w + dw) - penalty.sharp_value(backend, w))
        slope, cost = backend.read(slope, 0.0 * slope if residual is None else self._residual_cost(residual))
        return Direction(self._move(dw), slope, cost)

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
        backend, penalty, inverse, w = self.backend, self.problem.penalty, self.inverse, self.w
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
        # Without any ridge, conjugate gradients would follow round-off along a singular direction for ever.
        return self._loss_product(dw) + (self.problem.penalty.curvature or 1e-3 * self.inverse.ridge) * dw

    def _residual_cost(self, residual: Array) -> Array:
        problem = self.problem
        of_outputs = self.backend.xp.reshape(residual, (-1, problem.data.n_columns))
        residual = problem.loss.flat(self.backend, beyond_round_off(problem, of_outputs, self.dual_squares))
        objective = None if problem.penalty.is_ridge else self.backend.asarray(self.objective)
        return problem.penalty.residual_cost(
            self.backend, residual, objective, self.w if problem.loss.is_unclipped else None
        )

    def _has_time(self) -> bool:
        return self.problem.work.passes < STEP_PASSES

    @abstractmethod
    def _loss_product(self, dw: Array) -> Array:
        """The loss's Hessian times dw, where the intercept follows."""

    @abstractmethod
    def _move(self, dw: Array) -> Model:
        """With the intercept's part."""


class IndependentSystem(NewtonSystem):
    """Of outputs that each have their own objective, on centred columns."""

    def __init__(self, local: Expansion) -> None:
        self.local, self.problem, self.backend = local, local.problem, local.problem.backend
        self.w, self.objective, self.dual_squares = local.model.w, local.objective, local.dual_squares
        data, penalty = self.problem.data, self.problem.penalty
        # A row of the Hessian costs about (p + 32) / 25 rows of a pass, and iterating takes four passes.
        is_cheap = local.most_curved * (data.n_columns + 32) <= 100 * data.n_rows
        is_cheap &= local.most_curved * data.n_columns <= _EXACT_ENTRIES
        rows = data.n_rows if is_cheap or is_small_lasso(data, penalty) else hessian_rows(data)
        rows = local.measured_rows or rows
        self.inverse = inverse = local.preconditioner(rows, has_exact_mean=True)
        self.is_exact = (
            inverse.moments.is_full and (data.n_rows if local.measured_rows else local.most_curved) <= rows
        )
        gb = local.loss_gradient.b
        self.gradient = inverse.centred(local.loss_gradient.w + penalty.gradient(local.model.w), gb)
        self._intercept_gain = gb * gb * inverse.intercept_step

    def _loss_product(self, dw: Array) -> Array:
        return self.inverse.centred(
            *self.local.loss_product(Model(dw, -self.backend.dots(dw, self.inverse.mean)))
        )

    def _move(self, dw: Array) -> Model:
        return Model(dw, self.inverse.intercept_move(dw, -self.local.loss_gradient.b))
