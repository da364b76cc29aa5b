"""What is decided between epochs: whether the last one stands, whether to stop, and what comes next."""

from dataclasses import replace

import numpy as np

from seraplot.data.dataset import Dataset
from seraplot.objectives.losses import Piecewise
from seraplot.solvers.primal.expansion import Expansion
from seraplot.solvers.problem import Model, Problem, choose
from seraplot.solvers.searches import TINY
from seraplot.solvers.sgd.distance import Distance
from seraplot.solvers.sgd.state import Options, State

# Minibatch epochs go on while each cuts a Newton step's promise to this share,
_WORTHWHILE = 0.25
# while there are this many curved rows for each column,
_ENOUGH_ROWS = 4
# while the metric promises no more than this share of the objective,
_PLAUSIBLE = 0.25
# and for at most this many; for only one where the rows are so few that a step on all is as quick as a batch.
_MINIBATCH_EPOCHS, _FEW_ROWS = 8, 4000
# An estimate under this share of the objective could end the run, so it is checked further.
_DOUBTED = 0.02
# Kinks narrow by this factor at a time. Once their rounding costs under _FINE, they narrow reluctantly.
_NARROWING, _FINE = 0.3, 2e-3
# An epoch that changes the objective by less than this share, and by a thousandth of `tol`, is idle.
_IDLE = 1e-6
_LEAST_DAMPING, _LOOSE_DAMPING, _MOST_DAMPING = 1e-12, 1e-7, 0.2


def widest(problem: Problem, objective: np.ndarray) -> np.ndarray:
    """The most that a kink is worth rounding: about twice the typical residual."""
    loss = problem.loss
    if loss.classifies or not (isinstance(loss, Piecewise) and loss.has_kinks):
        return np.full_like(objective, 2.0)
    return 2 * (np.maximum(objective, problem.floor) / loss.cap + loss.edge)


def assessed(state: State, expansion: Expansion, options: Options, tol: float | None) -> State:
    """The state with its distance to the optimum, and the kind and the width of the next epoch."""
    problem, active, rounding = expansion.problem, expansion.active, expansion.rounding
    scale = np.maximum(state.objective, problem.floor)

    def at_distance(fall: np.ndarray) -> State:
        # The best model is nearer than the current one, but the two parts of the estimate also interact.
        lead = np.fmax(state.reached - state.objective - np.sqrt(abs(rounding * fall)), 0.0)
        whole = rounding + fall
        # No distance is negative, so a lead that says so is not believed. Nor is any objective.
        estimate = np.fmin(np.where(lead <= whole, whole - lead, whole), state.objective) / scale
        is_known = active & (state.epoch > 0)
        return replace(state, estimate=np.where(is_known, np.fmin(estimate, state.estimate), state.estimate))

    distance = Distance(expansion, state.reached)
    if (proven := at_distance(distance.bound)).has_converged(tol):
        return proven
    promise, is_full = expansion.decrement(exact=False), expansion.metric.curvature.is_full
    is_slow = ((promise > _WORTHWHILE * state.promise) & (promise > rounding)) | (state.gain < 1)
    is_slow |= state.epoch >= (_MINIBATCH_EPOCHS if expansion.data.n_rows > _FEW_ROWS else 1)
    if is_full and state.epoch:
        is_slow |= (expansion.rows_per_column < _ENOUGH_ROWS) | (promise > _PLAUSIBLE * scale)
    is_full_batch = state.is_full_batch or bool(is_slow[active].any())
    # A diagonal metric's own promise says little; plain steps never pay for a better one otherwise.
    if is_exact := (is_full_batch if options.precondition else not is_full):
        promise = expansion.decrement(exact=True)
    fall = distance.estimate(promise, is_stuck=state.idle > 1) if is_full or is_exact else distance.bound
    if (fall < np.minimum(_DOUBTED * scale, distance.bound))[active].any():
        doubt = distance.overlooked()
        if (doubt > _FINE * scale)[active].any():  # in float32, that may be round-off in the gradient
            state = replace(state, is_widened=True)
        if not problem.loss.is_quadratic:
            doubt = np.maximum(doubt, distance.without_outliers())
        fall = np.maximum(fall, doubt)
        is_full_batch |= bool((doubt > _DOUBTED * scale)[active].any())
    is_blunt = np.where(rounding > _FINE * scale, promise < 5 * rounding, fall < rounding)
    width = np.maximum(
        np.where(is_blunt, _NARROWING, 1.0) * state.width, 1e-12 * widest(problem, state.objective)
    )
    return replace(
        at_distance(fall),
        damping=np.maximum(state.damping, _LOOSE_DAMPING * distance.is_loose),
        promise=promise,
        width=width,
        is_full_batch=is_full_batch and options.precondition,
    )


def judged(
    data: Dataset,
    problem: Problem,
    state: State,
    trial: Model,
    objective: np.ndarray,
    active: np.ndarray,
    tol: float | None,
) -> State:
    """The state after an epoch that ended at `trial`, which has this objective."""
    better = objective <= state.objective
    best, lowest = choose(data, better, trial, state.best), np.where(better, objective, state.objective)
    scale = np.maximum(lowest, problem.floor)
    gained, change = (state.objective - lowest) / scale, abs(objective - state.reached) / scale
    # A Newton step lowers the smoothed objective, so it stands even where the true one has risen.
    kept = (objective <= state.reached) | ~active | (state.is_full_batch & np.isfinite(objective))
    cut = np.where(change < 1, 0.5, np.where(change < 1e3, 0.1, 1e-3))
    moved = np.where(
        state.reached > 1.01 * state.objective, np.maximum(state.reached - objective, 0) / scale, gained
    )
    is_idle = state.is_full_batch and tol is not None and bool((moved < min(_IDLE, 1e-3 * tol))[active].all())
    return replace(
        state,
        model=choose(data, kept, trial, state.model),
        reached=np.where(kept, objective, state.reached),
        best=best,
        objective=lowest,
        epoch=state.epoch + 1,
        gain=np.where(kept, np.minimum(1.0, 1.2 * state.gain), np.maximum(cut * state.gain, TINY)),
        width=np.minimum(state.width, widest(problem, lowest)),
        progress=np.where(active, gained, state.progress),
        # An estimate stands until an epoch gains more than it allowed.
        estimate=np.where(active & (gained > state.estimate), np.inf, state.estimate),
        idle=state.idle + 1 if is_idle else 0,
    )


def redamped(damping: np.ndarray, step: np.ndarray, has_kinks: bool) -> np.ndarray:
    """More damping after a Newton step that the line search cut short, and less after a full one."""
    # Damping that fades with the distance from a kink distorts little, so it is used far more readily.
    short, full, first, decay = (0.1, 0.7, 1e-2, 0.3) if has_kinks else (1e-5, 1e-2, 1e-5, 0.05)
    more = np.clip(10 * damping, first, _MOST_DAMPING)
    less = np.where(damping > _LEAST_DAMPING, decay * damping, 0.0)
    return np.where(step < short, more, np.where(step > full, less, damping))
