"""Minimise `Σ sᵢ L(tᵢ, w·xᵢ + b) / Σ sᵢ + penalty(w)` for each output; the intercept is not penalised.

An epoch takes preconditioned minibatch steps and averages them. From the second on, the full gradient
removes their noise (SVRG, Johnson and Zhang 2013). Its verdict is the objective: an epoch that ends
worse is undone. Once minibatches stop paying, an epoch is one Newton step on all rows, and a
hard margin is left to the dual solver. A run stops when
an epoch gains under `tol` of the objective and the estimated distance to the optimum agrees.
docs/maths.md derives that estimate.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from seraplot.data.census import widened
from seraplot.data.dataset import Dataset
from seraplot.objectives.losses import Loss
from seraplot.objectives.penalty import Penalty
from seraplot.solvers.primal.expansion import Expansion
from seraplot.solvers.problem import Baseline, Model, Problem, baseline, choose, evaluate
from seraplot.solvers.searches import TINY
from seraplot.solvers.sgd.hard_margin import dual_solution, is_left_to_dual
from seraplot.solvers.sgd.minibatch import minibatch_epoch
from seraplot.solvers.sgd.state import Options, State
from seraplot.solvers.sgd.verdict import assessed, judged, redamped, widest

# Objectives below this share of the constant model's count as that share. Keyed by single precision.
FLOOR = {True: 1e-4, False: 1e-6}
# The first epoch rounds kinks over this share of the widest stretch, and the second over this share of that.
_FIRST_WIDTH, _SECOND_WIDTH, _WARM_WIDTH = 0.7, 0.4, 0.2


def pose(
    data: Dataset, loss: Loss, penalty: Penalty, fit_intercept: bool, single: bool
) -> tuple[Problem, Baseline]:
    """The problem on `data`, whose precision as the user gave it is `single` or double."""
    constant = baseline(data, loss, fit_intercept)
    floor = FLOOR[single] * constant.loss / constant.weight + TINY
    return Problem(loss, penalty, 1 / constant.weight, fit_intercept, floor), constant


def start(
    data: Dataset, problem: Problem, constant: Baseline, options: Options, model: Model | None
) -> State:
    """The state before the first epoch: from `model` where there is one that beats the constant model."""
    first, objective = constant.model(data), problem.cost * constant.loss
    ones = np.ones(data.n_outputs)
    share = _FIRST_WIDTH * ones
    if model is not None:
        warm = evaluate(data, problem, model)[1]
        first, share = (
            choose(data, warm < objective, model, first),
            np.where(warm < objective, _WARM_WIDTH, share),
        )
        objective = np.fmin(warm, objective)
    elif not options.precondition:
        first = replace(first, b=0.0 * first.b)
        objective = evaluate(data, problem, first)[1]
    width, unknown = share * widest(problem, objective), np.inf * ones
    flat = constant.best(problem.loss, problem.fit_intercept and options.precondition)
    is_flat = (problem.cost * flat.loss < objective) & options.precondition
    best = choose(data, is_flat, flat.model(data), first)
    lowest = np.where(is_flat, problem.cost * flat.loss, objective)
    return State(first, best, lowest, objective, 0, ones, width, unknown, unknown, unknown, 0.0 * ones)


def epochs(
    data: Dataset, problem: Problem, options: Options, state: State, max_iter: int, tol: float | None
) -> Iterator[State]:
    """The state after each epoch, and once more if the run is then found to have converged."""
    backend, scores = data.backend, None
    is_cold = state.epoch == 0 and not bool(backend.xp.any(state.model.w != 0.0))
    while not (state.has_converged(tol) or (tol is not None and state.is_stuck())):
        active = state.unsettled(tol)
        may_stop = tol is not None and bool((state.progress[active] <= tol).all())
        if state.epoch >= max_iter and not may_stop:
            return
        if state.is_widened and data.is_single:
            data, scores = data.derive(widened), None
        smooth, expansion = problem.loss.smoothed(backend, backend.asarray(state.width[:, None])), None
        # The first epoch needs the full gradient only to keep several partitions together.
        if may_stop or (options.precondition and not (is_cold and len(data.sizes) == 1)):
            scores = evaluate(data, problem, state.model)[0] if scores is None else scores
            expansion = Expansion(data, problem, smooth, state.model, scores, active)
            width, state = state.width, assessed(state, expansion, options, tol)
            if state.has_converged(tol):
                yield state
            if state.has_converged(tol) or state.epoch >= max_iter:
                return
            expansion.active = active = state.unsettled(tol)
        gap = None
        if expansion is not None and is_left_to_dual(state, expansion, tol):
            trial, gap = dual_solution(state, expansion, options.seed, tol)
        elif expansion is not None and state.is_full_batch:
            # Without an L2 penalty, too few curved rows leave directions that nothing holds.
            if state.damping[active].any() and (problem.penalty.l1 or not problem.penalty.l2):
                trial, step = Expansion(
                    data, problem, smooth, state.model, scores, active, state.damping
                ).newton_step()
            else:
                trial, step = expansion.newton_step()
            trial = expansion.narrowed(trial, state.width / width)
            state = replace(
                state,
                damping=redamped(state.damping, step, problem.loss.has_kinks),
                is_widened=state.is_widened or state.idle > 1,
            )
        else:
            trial = minibatch_epoch(data, problem, options, state, smooth, expansion, is_cold)
        if is_cold and options.precondition:
            state = replace(state, width=_SECOND_WIDTH * state.width)
        trial = choose(data, active, trial, state.model)
        del expansion, scores  # their row state would double the memory of the next pass
        scores, objective = evaluate(data, problem, trial)
        state = judged(data, problem, state, trial, objective, active, tol)
        if gap is not None:
            state = replace(state, estimate=np.fmin(gap, state.estimate), has_used_dual=True)
        scores, is_cold = scores if state.model is trial else None, False
        yield state
