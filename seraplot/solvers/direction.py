"""The Newton direction of an expansion: by one factorisation, by conjugate gradients, or by an active set."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from seraplot.backend.base import TINY, Array, Backend
from seraplot.solvers.expansion import Expansion
from seraplot.solvers.feasibility import beyond_round_off
from seraplot.solvers.lasso import ActiveSet, exact_lasso_step
from seraplot.solvers.method import STEP_PASSES
from seraplot.solvers.moments import weighs_in_place
from seraplot.solvers.preconditioner import hessian_rows, is_small_lasso
from seraplot.solvers.problem import Model, Problem
from seraplot.solvers.searches import Solution, conjugate_gradients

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
    dual_squares: np.ndarray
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
        if residual is None:
            return Direction(self._move(dw), backend.to_host(slope), 0.0 * allowed)
        slope, cost = backend.read(slope, self._residual_cost(residual))
        return Direction(self._move(dw), slope, cost)

    def _iterated(self, allowed: np.ndarray) -> tuple[Array, Array]:
        backend = self.backend

        def wanted(solution: Solution) -> tuple[np.ndarray, np.ndarray]:
            gain = self._intercept_gain - backend.dots(self.gradient, solution.x)
            reduction, gain, cost = backend.read(
                solution.reduction, gain, self._residual_cost(solution.residual)
            )
            room = allowed - 0.5 * gain
            proving = np.maximum(reduction * room / (cost + TINY), _DEEPEST_REDUCTION)
            return reduction, np.where(room > 0, proving, _CG_REDUCTION)

        solution = self._solved(self._product, self.inverse.solve, -self.gradient, wanted)
        return solution.x, solution.residual

    def _solved(
        self,
        product: Callable[[Array], Array],
        precondition: Callable[[Array], Array],
        right: Array,
        wanted: Callable[[Solution], tuple[np.ndarray, np.ndarray | float]],
    ) -> Solution:
        """By conjugate gradients. `wanted` reads the reduction that was reached and the one that would do."""
        work, is_blind = self.problem.work, self.backend.accelerated
        for count, solution in enumerate(conjugate_gradients(self.backend, product, precondition, right), 1):
            is_last = (is_blind and count >= work.iterations) or not self._has_time()
            if is_last or not (is_blind or np.greater(*wanted(solution)).any()):
                break
        if is_blind:
            with np.errstate(all="ignore"):
                reached, enough = (np.log(np.clip(own, TINY, 0.99)) for own in wanted(solution))
            share = float(np.nan_to_num(enough / reached, nan=1.0).max())
            work.iterations = max(2, math.ceil(min(share, 3.0) * max(count, work.iterations * (share > 1))))
            work.iterations = min(work.iterations, 4 * STEP_PASSES)
        return solution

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
        return self._solved(
            lambda dw: free * self._product(dw),
            self.inverse.solver_on(free),
            right,
            lambda solution: (self.backend.to_host(solution.reduction), _CG_REDUCTION),
        ).x

    def _product(self, dw: Array) -> Array:
        # Without any ridge, conjugate gradients would follow round-off along a singular direction for ever.
        return self._loss_product(dw) + (self.problem.penalty.curvature or 1e-3 * self.inverse.ridge) * dw

    def _residual_cost(self, residual: Array) -> Array:
        problem = self.problem
        of_outputs = self.backend.xp.reshape(residual, (-1, problem.data.n_columns))
        residual = problem.loss.flat(
            self.backend, beyond_round_off(problem, of_outputs, self.backend.asarray(self.dual_squares))
        )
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
        is_cheap |= (
            weighs_in_place(data.backend, data.n_rows * data.n_columns, data.is_single) and data.is_resident
        )
        rows = (
            data.n_rows if is_cheap or local.is_exact or is_small_lasso(data, penalty) else hessian_rows(data)
        )
        rows = local.measured_rows or rows
        self.inverse = inverse = local.preconditioner(rows, has_exact_mean=True)
        self.is_exact = (
            inverse.moments.is_full and (data.n_rows if local.measured_rows else local.most_curved) <= rows
        )
        gb = local.loss_gradient.b
        parts = local.loss_gradient.w, gb[:, None], self.w, inverse.mean, penalty.curvature
        self.gradient = self.backend.fused(_centred_gradient)(*parts)
        self._intercept_gain = gb * gb * inverse.intercept_step

    def _loss_product(self, dw: Array) -> Array:
        return self.inverse.centred(
            *self.local.loss_product(Model(dw, -self.backend.dots(dw, self.inverse.mean)))
        )

    def _move(self, dw: Array) -> Model:
        return Model(dw, self.inverse.intercept_move(dw, -self.local.loss_gradient.b))


def _centred_gradient(_: Backend, gw: Array, gb: Array, w: Array, mean: Array, curvature: float) -> Array:
    return gw + curvature * w - mean * gb
