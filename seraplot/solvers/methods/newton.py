"""Newton steps on the primal, with a line search, in passes over all rows.

A loss with kinks is met by the augmented Lagrangian method (semismooth Newton; Li, Sun and Toh 2018). Each
round minimises the loss's Moreau envelope at scores shifted by multipliers. Then the multipliers become
the envelope's dual variables, and its width shrinks. Under L1 a step is a proximal Newton step.

The dual candidate is `u − D · (X d)`: the dual variables as the Newton direction d would leave them, to
first order. Their `Xᵀβ` cancels the gradient, so they prove a gap on stiff data, where u alone is loose.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from seraplot.backend.base import TINY, Array, Backend, Terms
from seraplot.data.dataset import RowState
from seraplot.data.partition import Partition
from seraplot.objectives.losses import Loss
from seraplot.objectives.piecewise import Piecewise
from seraplot.solvers.direction import Direction, IndependentSystem
from seraplot.solvers.expansion import Expansion, RowTerms
from seraplot.solvers.method import AIM, STEP_PASSES, Method, Progress, State, Step
from seraplot.solvers.problem import Problem
from seraplot.solvers.scoring import row_duals, row_scores, scores_of
from seraplot.solvers.searches import MOST_TRIALS, Line, line_search

# A round ends once the Newton decrement is this share of how far the duals have moved in it.
_ROUND_ACCURACY = 0.125
# A step is short if it promises no more than this share of the objective.
_SHORT_STEP = 0.02


@dataclass(frozen=True)
class Newton(Method):
    is_separate: bool = False
    is_exact: bool = False  # whether each step factorises the whole Hessian
    name = "newton"

    def entry_passes(self, problem: Problem) -> float:
        return 3 * STEP_PASSES

    def step(self, problem: Problem, start: Progress, goal: np.ndarray) -> Step:
        data, backend, work = problem.data, problem.backend, problem.work
        model, scores = start.model, scores_of(problem, start.model, start.scores)
        rounds, aim, lowest = _Rounds(problem, start, scores), AIM * goal, (1 + 1e-6) * start.objective
        while True:
            local = Expansion(
                problem, rounds.smooth, model, scores, rounds.multipliers, rounds.shift, self.is_exact
            )
            allowed = aim * problem.scale(np.fmin(local.objective, start.objective))
            direction = IndependentSystem(local).direction(allowed - local.smoothing_gap)
            change = data.apply(row_scores, direction.move)
            work.passes += 1
            line = functools.partial(data.sum, _line_sums, local.smooth, local.rows, change)
            decrement = -0.5 * direction.slope
            # A search costs remote data a wait. While the objective keeps falling, a short step needs none.
            is_trusted = (decrement <= _SHORT_STEP * local.objective) & (local.objective <= lowest)
            if data.is_remote and not problem.loss.has_kinks and is_trusted.all():
                length = 1.0 * (decrement > 0)
            else:
                length = step_length(problem, model.w, direction, line)
            lowest = np.minimum(lowest, local.objective - 0.25 * decrement)
            model = model.moved(backend, direction.move, step := backend.asarray(length))
            room = allowed - local.smoothing_gap - decrement
            # A round whose own solution would meet the goal is solved out, as a new one would set it back.
            rounds.follow(local, change, step, decrement, may_end=room < 0)
            # Half are enough, since the driver then drops those that are proven.
            is_ready = (direction.residual_cost <= room) | (length == 0)
            if 2 * np.count_nonzero(is_ready) >= len(goal) or work.passes >= STEP_PASSES:
                return Step(model, rounds.state(), duals=data.apply(_corrected_duals, local.rows, change))
            del local, line  # its row state would double the memory of the next pass
            scores = data.apply(_moved_scores, scores, change, step)
            del change


class _Rounds:
    """The augmented Lagrangian's multipliers and width, and the smooth loss that they give."""

    def __init__(self, problem: Problem, start: Progress, scores: RowState) -> None:
        state = start.state
        self.problem, self.steps = problem, state.get("steps", 0.0 * start.value)
        self.width, self.multipliers = state.get("width", problem.residual_size(start.objective)), None
        if problem.loss.has_kinks:
            # Near the optimum a first round without multipliers is centred on the kinks, and has no bias.
            self.multipliers = state.get("duals") if "width" in state else problem.data.apply(_zeros, scores)
        self._set_loss()

    def follow(
        self, local: Expansion, change: RowState, step: Array, decrement: np.ndarray, may_end: np.ndarray
    ) -> None:
        """After a `step` along a direction that moves the scores by `change`."""
        data, self.steps = self.problem.data, self.steps + 1
        movement = local.movement if self.multipliers else 4 * local.smoothing_gap
        ends = may_end & (decrement <= _ROUND_ACCURACY * movement)
        if not (self.problem.loss.has_kinks and ends.any()):
            return
        where = None if ends.all() else data.backend.asarray(ends[:, None])
        self.multipliers = data.apply(
            _next_multipliers, self.smooth, local.rows, change, step, self.multipliers, where
        )
        # The easier the round was, the bolder the next.
        factor = np.where(self.steps <= 3, 0.4, np.where(self.steps <= 8, 0.7, 1.0))
        self.width, self.steps = np.where(ends, factor * self.width, self.width), self.steps * ~ends
        self._set_loss()

    def state(self) -> State:
        return {"steps": self.steps, "width": self.width} | (
            {"duals": self.multipliers} if self.multipliers else {}
        )

    def _set_loss(self) -> None:
        backend, loss = self.problem.backend, self.problem.loss
        if self.multipliers and isinstance(loss, Piecewise):
            self.shift = backend.asarray(self.width[:, None] / loss.cap)
            self.smooth: Loss = loss.envelope(self.shift)
        else:
            self.smooth, self.shift = loss.smoothed(backend, backend.asarray(self.width[:, None])), None


def step_length(
    problem: Problem, w: Array, direction: Direction, line: Callable[[Array], Array]
) -> np.ndarray:
    """`line(steps)` sums the losses' slopes and curvatures.

    Under L1 the penalty's chord stands in for it, which bounds it up to a step of 1.
    """
    backend, penalty = problem.backend, problem.penalty
    if problem.loss.is_quadratic:
        return 1.0 * (direction.slope < 0)
    w, dw = (problem.loss.flat(backend, own) for own in (w, direction.move.w))
    along = backend.dots(pushed := penalty.gradient(dw), w)
    if not penalty.is_smooth:
        along = along + (penalty.sharp_value(backend, w + dw) - penalty.sharp_value(backend, w))
    whole = Line(
        lambda steps: line(steps[:, None]), direction.slope, problem.cost, along, backend.dots(pushed, dw)
    )
    trials = problem.work.line_trials if backend.accelerated else MOST_TRIALS
    steps, needed = line_search(backend, whole, math.inf if penalty.is_smooth else 1.0, trials)
    problem.work.line_trials = min(MOST_TRIALS, 4 * trials if needed > trials else needed + 1)
    # A search that was cut short goes on from the same model, with more trials.
    return np.where((steps == 0) & (direction.slope < 0) & (trials < MOST_TRIALS), TINY, steps)


def _zeros(_: Partition, scores: Array) -> Array:
    return 0.0 * scores


def _moved_scores(partition: Partition, scores: Array, change: Array, step: Array) -> Array:
    return partition.backend.plus_product(scores, step[:, None], change)


def _next_multipliers(
    partition: Partition, smooth: Loss, terms: RowTerms, change: Array, step: Array, old: Array, where: Array
) -> Array:
    new = row_duals(partition, smooth, _moved_scores(partition, terms.scores, change, step))
    return new if old is None or where is None else partition.backend.xp.where(where, new, old)


def _corrected_duals(partition: Partition, terms: RowTerms, change: Array) -> Array:
    return partition.backend.fused(_corrected)(terms.duals, terms.curvatures, change)


def _corrected(_: Backend, duals: Array, curvatures: Array, change: Array) -> Array:
    return duals - curvatures * change


def _line_sums(partition: Partition, smooth: Loss, terms: RowTerms, change: Array, step: Array) -> Array:
    """The slope and the curvature of the rows' losses along the line, at `step` (K, 1)."""

    def sums(rows: slice) -> Array:
        own = (
            terms.scores[:, rows],
            change[:, rows],
            step,
            partition.targets(rows),
            partition.weights_at(rows),
        )
        return partition.backend.reduced(_line_terms, smooth, *own, dtype=partition.steering_type)[1]

    return partition.sum_over_stretches(sums)


def _line_terms(
    backend: Backend, smooth: Loss, f: Array, change: Array, step: Array, t: Array, weights: Array
) -> Terms:
    u, curvature = smooth.derivatives(backend, f + step * change, t)
    weighted = change if weights is None else weights * change
    return (), [(-u, weighted), (curvature * change, weighted)]
