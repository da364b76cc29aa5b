"""Accelerated gradient steps on the duals of all the rows and outputs at once, under a ridge.

They need no factorisation and no sweep order, so they are quickest where the dual is well conditioned:
with a strong penalty, short rows, or far fewer rows than columns.
"""

from dataclasses import dataclass
from typing import cast

import numpy as np

from seraplot.backend.stack import KernelStack, SharedStack
from seraplot.data.dataset import RowState
from seraplot.objectives.piecewise import Piecewise
from seraplot.solvers.method import AIM, STEP_PASSES, Method, Progress, Step
from seraplot.solvers.methods.projected_gradient import FIRST_STEP, ProjectedGradient, suits_single
from seraplot.solvers.methods.resident import resident_partition, row_costs
from seraplot.solvers.problem import ROUGH_GOAL, Model, Problem

_CHECKED_STEPS = 5


@dataclass(frozen=True)
class DualGradient(Method):
    """It gives way once it looks like needing `most_steps` more, which cost as much as the next method."""

    most_steps: float
    has_kernel: bool
    name = "dual gradient"

    def prepare(self, problem: Problem) -> None:
        if "stack" not in problem.shared:
            xp, data = problem.backend.xp, problem.data
            is_single = suits_single(problem, problem.stiffness)
            is_single &= bool(abs(np.log10(problem.residual_size(problem.best_constant()[1]))).max() < 6)
            rows = resident_partition(problem).source.whole()
            rows = rows.astype(xp.float32 if is_single or data.is_single else xp.float64)
            problem.shared["stack"] = (KernelStack if self.has_kernel else SharedStack)(rows)

    def is_spent(self, problem: Problem, progress: Progress) -> bool:
        return bool(progress.state.get("is_slow", False))

    def step(self, problem: Problem, start: Progress, goal: np.ndarray) -> Step:
        backend, xp, state, stack = problem.backend, problem.backend.xp, start.state, problem.shared["stack"]
        strength, dtype = problem.penalty.curvature, stack.rows.dtype
        is_too_fine = dtype == xp.float32 and goal.min() < 0.5 * ROUGH_GOAL
        goal = np.maximum(goal, 0.5 * ROUGH_GOAL * is_too_fine)
        costs = xp.maximum(row_costs(problem), 1e-12 * problem.cost)[None, :] / strength
        t = backend.packed(resident_partition(problem).targets())
        duals = state["duals"].parts[0] if "duals" in state else 0.0 * t
        step = state.get("step", backend.zeros((len(goal), 1)) + FIRST_STEP)
        t, costs, duals, b, step = (xp.astype(own, dtype) for own in (t, costs, duals, start.model.b, step))
        solver = ProjectedGradient(
            backend, stack, cast(Piecewise, problem.loss), t, costs, problem.fit_intercept
        )
        solver.start(duals, b, step)
        steps, is_slow = state.get("steps", 0), False
        excesses: list[float] = []
        while not is_slow and problem.work.passes < STEP_PASSES:
            for _ in range(_CHECKED_STEPS):
                solver.advance()
            steps += _CHECKED_STEPS
            problem.work.passes += _CHECKED_STEPS * (0.5 if self.has_kernel else 1.0)
            objective, bound = strength * solver.objectives(spare=0.05 * float(goal.min()))
            excess = float((abs(objective - bound) / (goal * problem.scale(objective))).max()) * 2 / (1 + AIM)
            if excess <= 1:
                is_slow = is_too_fine
                break
            excesses.append(min([excess, *excesses[-1:]]))
            is_slow = self._is_slow(steps, excesses)
        model, offered = solver.model(), RowState([backend.floats(solver.beta / costs)])
        state = {"duals": offered, "step": backend.floats(solver.step), "steps": steps}
        state["is_slow"] = is_slow or steps >= 2.5 * self.most_steps
        return Step(Model(backend.floats(model.w), backend.floats(model.b)), state, duals=offered)

    def _is_slow(self, steps: int, excesses: list[float]) -> bool:
        """At the rate of the later half of the checks. `excesses` are the gap over the goal at each."""
        half = len(excesses) // 2
        if not half or steps < self.most_steps / 4:
            return False
        rate = np.log(excesses[-1 - half] / excesses[-1]) / (half * _CHECKED_STEPS)
        return not np.log(excesses[-1]) <= rate * self.most_steps
