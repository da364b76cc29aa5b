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
from seraplot.data.census import widened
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
from seraplot.solvers.sgd.verdict import assessed, judged, redamped, widest
from seraplot.solvers.svm import solver as svm
from seraplot.solvers.svm.task import Warm

# Objectives below this share of the constant model's count as that share. Keyed by single precision.
FLOOR = {True: 1e-4, False: 1e-6}
_STEPS_PER_EPOCH = {False: 14, True: 6}  # keyed by whether the device is an accelerator
# The dual solver takes over after this many epochs, or with so few curved rows for each column.
_DUAL_EPOCH, _HARD_MARGIN_ROWS = 9, 2.5
_DUAL_ITERATIONS, _USUAL_TOL = 100, 1e-3
_LONGEST_STEP = 0.8
# The first epoch rounds kinks over this share of the widest stretch, and the second over this share of that.
_FIRST_WIDTH, _SECOND_WIDTH, _WARM_WIDTH = 0.7, 0.4, 0.2


def default_batch_size(data: Dataset) -> int:
    """Few, large steps: a step's fixed cost is a dozen array calls and as many passes over w."""
    n_rows = max(data.sizes)
    per_row = max(1.0, data.stored / data.n_rows)
    size = max(
        n_rows // _STEPS_PER_EPOCH[data.accelerated],
        min(256, max(32, n_rows // 4)),
        int(8 * data.n_columns / per_row),
    )
    # A batch stays in a CPU's cache between its products, and two fit beside the rest on a device.
    entries = (
        data.backend.free_bytes() / 128
        if data.accelerated
        else max(2**19, 8 * data.n_columns, 1024 * per_row)
    )
    return int(max(1, min(size, entries / per_row, n_rows)))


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
    best, lowest = (
        choose(data, is_flat, flat.model(data), first),
        np.where(is_flat, problem.cost * flat.loss, objective),
    )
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
        if expansion is not None and _is_left_to_dual(state, expansion, tol):
            trial, gap = _dual_solution(data, problem, options, state, tol)
        elif expansion is not None and state.is_full_batch:
            # Without an L2 penalty, too few curved rows leave directions that nothing holds.
            if state.damping[active].any() and (problem.penalty.l1 or not problem.penalty.l2):
                expansion = Expansion(data, problem, smooth, state.model, scores, active, state.damping)
            trial, step = expansion.newton_step()
            trial = expansion.narrowed(trial, state.width / width)
            state = replace(
                state, damping=redamped(state.damping, step), is_widened=state.is_widened or state.idle > 1
            )
        else:
            trial = _minibatch_epoch(data, problem, options, state, smooth, expansion, is_cold)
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


def _is_left_to_dual(state: State, expansion: Expansion, tol: float | None) -> bool:
    """Newton steps find the rows on a hard margin a few at a time. The dual solver is made for that."""
    data, loss, penalty = expansion.data, expansion.problem.loss, expansion.problem.penalty
    if state.has_used_dual or not (
        state.is_full_batch and isinstance(loss, Piecewise) and penalty.l2 and not penalty.l1
    ):
        return False
    is_far = expansion.active & (state.estimate > 5 * (tol or _USUAL_TOL))
    is_hard = (
        expansion.is_exact
        & (expansion.rows_per_column < _HARD_MARGIN_ROWS)
        & (state.estimate > 0.1)
        & loss.is_sharp
    )
    return bool((is_far & (is_hard | (state.epoch >= _DUAL_EPOCH))).any()) and (
        loss.is_sharp or svm.is_in_one_place(data)
    )


def _dual_solution(
    data: Dataset, problem: Problem, options: Options, state: State, tol: float | None
) -> tuple[Model, np.ndarray]:
    """The model that the dual solver reaches, and its gap relative to this problem's scale."""
    assert isinstance(problem.loss, Piecewise)
    l2, warm = problem.penalty.l2, Warm(state.best, None, 1.0)
    limits = {
        "tol": 0.5 * (tol or _USUAL_TOL),
        "max_iter": _DUAL_ITERATIONS,
        "seed": options.seed,
        "warm": warm,
    }
    *_, last = svm.solve(data, problem.loss, problem.cost / l2, problem.fit_intercept, single=False, **limits)
    return last.progress.model, last.gap * l2 * last.scale / np.maximum(
        l2 * last.progress.objective, problem.floor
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
    return Metric(backend, curvatures.merged(backend, parts), problem, data.is_single, damping)


def _plain_curvature(
    partition: Partition, smooth: Loss, b: Array, share: float, full: bool, centred: bool, cost: float
) -> curvatures.Curvature:
    backend, xp = partition.backend, partition.backend.xp
    rows = slice(0, partition.n_rows, max(1, partition.n_rows // 1009))
    t = partition.targets(rows)
    level = xp.max(xp.mean(smooth.curvature(backend, b[:, None] + 0.0 * t, t), axis=1))
    # Rows that lie off the curved stretch of the loss reach it during the epoch.
    level = xp.maximum(level, 0.5 * xp.max(backend.zeros(1) + smooth.peak_curvature))
    weights = partition.weighted(backend.zeros((1, partition.n_rows)) + level)
    return curvatures.measure(partition, weights, [True], share, full, centred, cost)
