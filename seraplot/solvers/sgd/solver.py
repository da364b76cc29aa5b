"""Minimise `Σ sᵢ L(tᵢ, w·xᵢ + b) / Σ sᵢ + penalty(w)` for each output; the intercept is not penalised.

An epoch takes preconditioned minibatch steps and averages them. From the second on, the full gradient
removes their noise (SVRG, Johnson and Zhang 2013). Its verdict is the objective: an epoch that ends
worse is undone. Once minibatches stop paying, an epoch is one Newton step on all rows. A run stops when
an epoch gains under `tol` of the objective and the estimated distance to the optimum agrees.
docs/maths.md derives that estimate.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from seraplot.backend.base import Array
from seraplot.data.dataset import Dataset
from seraplot.data.partition import Partition
from seraplot.objectives.losses import Loss, Piecewise
from seraplot.objectives.penalty import Penalty
from seraplot.solvers.primal import curvature as curvatures
from seraplot.solvers.primal.expansion import Expansion
from seraplot.solvers.primal.metric import Metric
from seraplot.solvers.problem import Baseline, Model, Problem, baseline, choose, evaluate
from seraplot.solvers.searches import TINY
from seraplot.solvers.sgd.state import Options, State
from seraplot.solvers.sgd.steps import Preconditioner, Sweep, sweep_anchored, sweep_rows

# Objectives below this share of the constant model's count as that share. Keyed by single precision.
FLOOR = {True: 1e-4, False: 1e-6}
# With the default tol of 1e-3, a run stops at an estimated 0.5% from the optimum at most.
_ESTIMATE_SLACK = 5.0
# The distance to the optimum is at most this many times what a Newton step promises, and about twice
# that promise where there are more curved rows for each column than this.
_WORST_SHORTFALL, _TRUSTED_ROWS = 100.0, 6.0
PB = 8
_FINE = 2e-3
FEW, OVER, HOLD, W0, W1, LEVEL = 4, 0.25, 0.1, 1.4, 0.4, 0.5
# Minibatch epochs go on while each cuts that promise to this share.
_WORTHWHILE = 0.25
_STEPS_PER_EPOCH = 14
_LONGEST_STEP = 0.8
_NARROWING = 0.3


def default_batch_size(data: Dataset) -> int:
    """Few, large steps: a step's fixed cost is a dozen array calls and as many passes over w."""
    n_rows = max(data.sizes)
    per_row = max(1.0, data.stored / data.n_rows)
    size = max(n_rows // _STEPS_PER_EPOCH, 128, int(PB * data.n_columns / per_row))
    if not data.backend.accelerated:
        size = min(size, max(1024, int(max(2**19, 8 * data.n_columns) / per_row)))
    return min(size, n_rows)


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
    """The state before the first epoch: from `model` if there is one."""
    ones = np.ones(data.n_outputs)
    objective, width = problem.cost * constant.loss, W0 * ones
    first = constant.model(data)
    if model is not None:
        warm = evaluate(data, problem, model)[1]
        first, width = choose(data, warm < objective, model, first), np.where(warm < objective, 0.5, width)
        objective = np.minimum(warm, objective)
    elif not options.precondition:
        first = replace(first, b=0.0 * first.b)
        objective = evaluate(data, problem, first)[1]
    if not problem.loss.classifies:
        width = width / 2 * widest(problem, objective)
    return State(first, first, objective, 0, ones, width, np.inf * ones, np.inf * ones, np.inf * ones, False)


def widest(problem: Problem, objective: np.ndarray) -> np.ndarray:
    """The most that a kink is worth rounding: about twice the typical residual."""
    loss = problem.loss
    if loss.classifies or not (isinstance(loss, Piecewise) and loss.has_kinks):
        return np.full_like(objective, 2.0)
    return 2 * (np.maximum(objective, problem.floor) / loss.cap + loss.edge)


def epochs(
    data: Dataset, problem: Problem, options: Options, state: State, max_iter: int, tol: float | None
) -> Iterator[State]:
    """The state after each epoch, and once more if the run is then found to have converged."""
    scores, is_cold = None, state.epoch == 0 and not bool(data.backend.xp.any(state.model.w != 0.0))
    while not state.has_converged(tol):
        active = np.ones(data.n_outputs, bool) if tol is None else state.settled > tol
        may_stop = tol is not None and state.epoch > 0 and bool((state.progress[active] <= tol).all())
        if state.epoch >= max_iter and not may_stop:
            return
        smooth = problem.loss.smoothed(data.backend, data.backend.asarray(state.width[:, None]))
        expansion = None
        if may_stop or (options.precondition and not (is_cold and len(data.sizes) == 1)):
            scores = evaluate(data, problem, state.model)[0] if scores is None else scores
            expansion = Expansion(data, problem, smooth, state.model, scores, active)
            state = _assessed(state, expansion, options, tol)
            if state.has_converged(tol):
                yield state
            if state.has_converged(tol) or state.epoch >= max_iter:
                return
            expansion.active = active = active if tol is None else state.settled > tol
        if expansion is not None and state.is_full_batch:
            trial = expansion.newton_step()
        else:
            trial = _minibatch_epoch(data, problem, options, state, smooth, expansion, is_cold)
        trial = choose(data, active, trial, state.model)
        del expansion, scores  # their row state would double the memory of the next pass
        scores, objective = evaluate(data, problem, trial)
        state = _judged(data, problem, options, state, trial, objective, active)
        scores, is_cold = scores if state.model is trial else None, False
        yield state


def _assessed(state: State, expansion: Expansion, options: Options, tol: float | None) -> State:
    """Estimate the distance to the optimum, and choose the kind of epoch and the width that follow."""
    scale, rounding = np.maximum(state.objective, expansion.problem.floor), expansion.rounding

    def settled(remaining: np.ndarray) -> np.ndarray:
        estimate = (rounding + remaining) / scale
        known = np.fmin(estimate, np.maximum(state.progress, estimate / _ESTIMATE_SLACK))
        return np.where(expansion.active & (state.epoch > 0), known, state.settled)

    bound = expansion.gap_bound()
    if (proven := replace(state, settled=settled(bound))).has_converged(tol):
        return proven
    promise, is_full = expansion.decrement(exact=False), expansion.metric.curvature.is_full
    # Minibatches have stopped paying, were undone, are too few for the columns, or would follow
    # a metric that promises more than there is.
    is_slow = ((promise > _WORTHWHILE * state.promise) & (promise > rounding)) | (state.gain < 1)
    if is_full and state.epoch:
        is_slow |= (expansion.rows_per_column < FEW) | (promise > OVER * scale)
    is_full_batch = options.precondition and (state.is_full_batch or bool(is_slow[expansion.active].any()))
    shortfall = np.full_like(promise, _WORST_SHORTFALL)
    if is_full:
        shortfall = np.minimum(shortfall, 2 + (_TRUSTED_ROWS / (expansion.rows_per_column + 1e-9)) ** 2)
    if is_exact := is_full_batch or not (is_full or options.precondition):
        promise = expansion.decrement(exact=True)
    remaining = np.fmin(bound, shortfall * promise) if is_full or is_exact else bound
    # Narrow the kinks once they hold up the fit; while they are fine enough, once they hold up the estimate.
    is_blunt = np.where(rounding > _FINE * scale, promise, remaining / 2) < 5 * rounding * np.where(rounding > _FINE * scale, 1, HOLD)
    width = np.maximum(np.where(is_blunt, _NARROWING, 1.0) * state.width, 1e-12 * widest(expansion.problem, state.objective))
    return replace(state, settled=settled(remaining), promise=promise, width=width, is_full_batch=is_full_batch)


def _judged(
    data: Dataset,
    problem: Problem,
    options: Options,
    state: State,
    trial: Model,
    objective: np.ndarray,
    active: np.ndarray,
) -> State:
    """The state after an epoch that ended at `trial`."""
    better = objective <= state.objective
    best, lowest = choose(data, better, trial, state.best), np.where(better, objective, state.objective)
    progress = np.nan_to_num(abs(state.objective - objective) / np.maximum(lowest, problem.floor), nan=np.inf)
    # A Newton step lowers the smoothed objective, so it stands even where the true one has risen.
    kept = better | ~active | (state.is_full_batch & np.isfinite(objective))
    cut = np.where(progress < 1, 0.5, np.where(progress < 1e3, 0.1, 1e-3))
    width = state.width * (W1 if state.epoch == 0 and options.precondition else 1.0)
    return replace(
        state,
        model=choose(data, kept, trial, best),
        best=best,
        objective=lowest,
        epoch=state.epoch + 1,
        gain=np.where(kept, np.minimum(1.0, 1.2 * state.gain), np.maximum(cut * state.gain, TINY)),
        width=np.minimum(width, widest(problem, lowest)),
        progress=progress,
    )


def _minibatch_epoch(
    data: Dataset,
    problem: Problem,
    options: Options,
    state: State,
    smooth: Loss,
    expansion: Expansion | None,
    is_cold: bool,
) -> Model:
    preconditioner = None
    if options.precondition:
        metric = (
            first_metric(data, problem, smooth, state.model) if is_cold or not expansion else expansion.metric
        )
        anchor = Model(expansion.loss_gw, expansion.gb) if expansion else None
        preconditioner = Preconditioner(metric, _LONGEST_STEP, anchor)
    sweep = Sweep(
        problem,
        smooth if options.precondition else problem.loss,
        1 / (problem.cost * data.n_rows),
        options,
        state.epoch,
        state.epoch * data.n_rows,
        data.backend.asarray(state.gain),
        preconditioner,
    )
    if expansion and options.precondition:
        w, b = data.sum(sweep_anchored, sweep, state.model, state=expansion.rows)
    else:
        w, b = data.sum(sweep_rows, sweep, state.model)
    return Model(w / data.n_rows, b / data.n_rows)


def first_metric(data: Dataset, problem: Problem, smooth: Loss, model: Model) -> Metric:
    """At a constant model all rows are curved alike, so one covariance serves every output."""
    backend, quota = data.backend, curvatures.sample_size(data)
    share, full = min(1.0, quota / data.n_rows), curvatures.fits_full(data)
    parts = data.map(_plain_curvature, smooth, model.b, share, full, problem.fit_intercept, problem.cost)
    damping = curvatures.sampling_damping(data.n_columns, min(quota, data.n_rows))
    return Metric(
        backend, curvatures.merged(backend, parts), problem.penalty.l2, problem.fit_intercept, damping
    )


def _plain_curvature(
    partition: Partition, smooth: Loss, b: Array, share: float, full: bool, centred: bool, cost: float
) -> curvatures.Curvature:
    backend, xp = partition.backend, partition.backend.xp
    rows = slice(0, partition.n_rows, max(1, partition.n_rows // 1009))
    t = partition.targets(rows)
    level = xp.max(xp.mean(smooth.curvature(backend, b[:, None] + 0.0 * t, t), axis=1))
    # Rows that lie off the curved stretch of the loss reach it during the epoch.
    level = xp.maximum(level, LEVEL * xp.max(backend.zeros(1) + smooth.peak_curvature))
    weights = partition.weighted(backend.zeros((1, partition.n_rows)) + level)
    return curvatures.measure(partition, weights, [True], share, full, centred, cost)
