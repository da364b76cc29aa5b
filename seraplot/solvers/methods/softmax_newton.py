"""Newton steps on the softmax, with a line search. Under L1 a step is a proximal Newton step.

As in `newton`, the dual candidate is the dual variables as the direction would leave them, to first order.
"""

import functools

import numpy as np

from seraplot.solvers.duals import Implied
from seraplot.solvers.method import AIM, STEP_PASSES, Method, Progress, Step
from seraplot.solvers.methods.newton import step_length
from seraplot.solvers.problem import Problem
from seraplot.solvers.softmax_system import SoftmaxSystem, line_sums


class SoftmaxNewton(Method):
    name = "newton"
    is_lean = True

    def step(self, problem: Problem, start: Progress, goal: np.ndarray) -> Step:
        model = start.model
        while True:
            model = problem.simplest(model)
            system = SoftmaxSystem(problem, model)
            allowed = AIM * goal * problem.scale(np.fmin(system.objective, start.objective))
            direction = system.direction(allowed)
            line = functools.partial(problem.data.sum, line_sums, model, direction.move)
            length = step_length(problem, model.w, direction, line)
            problem.work.passes += 1
            duals, model = (
                Implied(model, direction.move),
                model.moved(problem.backend, direction.move, problem.backend.asarray(length)),
            )
            is_ready = (direction.residual_cost <= allowed + 0.5 * direction.slope) | (length == 0)
            if is_ready.all() or problem.work.passes >= STEP_PASSES:
                return Step(model, {}, duals=duals)
