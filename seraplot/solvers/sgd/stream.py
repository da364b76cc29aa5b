"""SGD on chunks that are seen once each.

No full gradient exists here, so noise is tamed by a step that shrinks with the rows seen and by an
average over the chunks. The metric is a running estimate from a thinning share of them.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from seraplot.backend.base import Array
from seraplot.data.dataset import Dataset
from seraplot.data.partition import Partition, total_weight
from seraplot.objectives.losses import Loss
from seraplot.objectives.penalty import Penalty
from seraplot.solvers.primal import curvature as curvatures
from seraplot.solvers.primal.curvature import Curvature, Plan
from seraplot.solvers.primal.metric import Metric
from seraplot.solvers.problem import Model, Problem, baseline, choose, evaluate
from seraplot.solvers.searches import TINY
from seraplot.solvers.sgd import minibatch
from seraplot.solvers.sgd.state import Options
from seraplot.solvers.sgd.steps import Preconditioner, Sweep, sweep_rows
from seraplot.solvers.sgd.verdict import widest

# Inverting a metric for every row of a stream is affordable up to this many columns.
_ALWAYS_FULL = 128
_LEAST_QUOTA, _MOST_QUOTA = 1500, 5000
# Every row lends the metric this share of the curvature that it would have on the margin, or the share
# that this many rows are of those seen.
_LEAST_CURVATURE, _PRIOR_ROWS = 0.0005, 40
# Under the hinge, rows with a loss have no curvature to stop a step, so their share of this many is added.
_HINGE_ROWS = 300
# In the metric, the L2 penalty counts as this many rows, or this many times itself if that is less.
_PENALTY_ROWS, _PENALTY_FACTOR = 5.0, 100.0
# Until it has this many rows for each column, a full metric gets up to this share of its diagonal added.
_DAMPED_ROWS, _DAMPING = 8, 0.01
# Steps keep their full length for this many batches.
_SETTLING_BATCHES = 5
_LARGE_BATCH = 1024
_ATTEMPTS = 6
# A chunk of this many rows tells enough to narrow the width, or to find the metric this much too stiff.
_MEASURABLE_ROWS, _TOO_STIFF = 100, 1.5


@dataclass(frozen=True)
class Stream:
    model: Model  # the latest iterate
    average: Model  # what the user gets
    rows_seen: int
    weight_seen: float
    objective: np.ndarray | None = None  # a running mean over chunks, each before its own steps
    curvature: Curvature | None = None
    rows_measured: int = 0  # that went into `curvature`
    metric: Metric | None = None  # the inverse of `curvature`, kept only to save time


def pose(data: Dataset, loss: Loss, penalty: Penalty, fit_intercept: bool) -> Problem:
    """The problem on one chunk. Nothing is proven of it, so it needs no floor."""
    return Problem(loss, penalty, 1 / data.sum(total_weight), fit_intercept, np.full(data.n_outputs, TINY))


def start(data: Dataset, problem: Problem, precondition: bool) -> Stream:
    """From the first chunk's constant model, or from zero as the textbook rule does."""
    constant = baseline(data, problem.loss, False)
    if problem.fit_intercept and precondition:
        # One more row of each side, since a small chunk says little of the odds.
        mean = constant.mean * (data.n_rows / (data.n_rows + 2) if problem.loss.classifies else 1.0)
        constant = replace(constant, intercept=problem.loss.constant(mean))
    return Stream(constant.model(data), constant.model(data), 0, 0.0)


def default_batch_size(data: Dataset, stream: Stream) -> int:
    """Small while the model has far to go, and then large enough to save calls."""
    return min(data.n_rows, max(minibatch.default_batch_size(data), min(_LARGE_BATCH, stream.rows_seen // 2)))


def learn(data: Dataset, problem: Problem, options: Options, stream: Stream) -> tuple[Stream, np.ndarray]:
    """The stream after one pass over a chunk, and the chunk's objective after it."""
    backend, n_rows = data.backend, data.n_rows
    rows_seen, weight_seen = stream.rows_seen + n_rows, stream.weight_seen + 1 / problem.cost
    scores, before = evaluate(data, problem, stream.model)
    recent = min(1.0, 3 / (problem.cost * weight_seen))
    typical = before if stream.objective is None else stream.objective + recent * (before - stream.objective)
    maturity = min(1.0, _SETTLING_BATCHES * max(options.batch_size, 4 * min(data.n_columns, 100)) / rows_seen)
    width = (
        widest(problem, np.minimum(typical, 3 * before) if n_rows > _MEASURABLE_ROWS else typical)
        * 0.5
        * maturity**0.4
    )
    smooth = (
        problem.loss.smoothed(backend, backend.asarray(width[:, None]))
        if options.precondition
        else problem.loss
    )
    least = _least(problem.loss, typical, rows_seen)
    is_stale = options.precondition and _is_stale(data, problem, smooth, stream, scores, least)

    gain, model, after, failed = np.ones(data.n_outputs), stream.model, before, np.ones(data.n_outputs, bool)
    for attempt in range(_ATTEMPTS):
        preconditioner = None
        if options.precondition:
            if attempt == (0 if is_stale else 1):  # a chunk that fails is unlike those that were measured
                stream = _measured(data, problem, smooth, stream, scores, least)
            metric = stream.metric or _metric(data, problem, stream)
            stream = stream if stream.metric else replace(stream, metric=metric)
            stable = options.batch_size / (options.batch_size + 2 * metric.dimension)
            preconditioner = Preconditioner(
                metric, stable * math.sqrt(maturity), shortest_step=2 * options.batch_size / rows_seen
            )
        place = stream.rows_seen
        sweep = Sweep(
            problem,
            smooth,
            weight_seen / rows_seen,
            options,
            place,
            place,
            backend.asarray(gain),
            preconditioner,
        )
        w, b = data.sum(sweep_rows, sweep, stream.model)
        trial = Model(w / n_rows, b / n_rows)
        objective = evaluate(data, problem, trial)[1]
        # Decay alone can raise the objective of a few rows, so only a clear rise is a failure.
        passed = failed & (objective <= before + 0.1 * typical)
        model, after, failed = (
            choose(data, passed, trial, model),
            np.where(passed, objective, after),
            failed & ~passed,
        )
        if not failed.any():
            break
        gain = gain * 0.3 ** (attempt + 1)

    average = model
    if options.average and recent < 1:
        w = stream.average.w + recent * (model.w - stream.average.w)
        w = backend.xp.where(model.w == 0.0, 0.0, w) if problem.penalty.l1 else w
        average = Model(w, stream.average.b + recent * (model.b - stream.average.b))
    measures = stream.curvature, stream.rows_measured, stream.metric
    return Stream(model, average, rows_seen, weight_seen, typical, *measures), after


def _metric(data: Dataset, problem: Problem, stream: Stream) -> Metric:
    assert stream.curvature is not None
    # While few rows are known the penalty is overstated, or one row would throw a rare column far.
    l2 = problem.penalty.l2
    cautious = replace(
        problem, penalty=Penalty(max(l2, min(_PENALTY_FACTOR * l2, _PENALTY_ROWS / stream.rows_measured)))
    )
    rows = max(1.0, stream.rows_measured / data.n_columns)
    damping = _DAMPING / rows**2 * (stream.curvature.is_full and rows < _DAMPED_ROWS)
    return Metric(data.backend, stream.curvature, cautious, data.is_single, damping)


def _quota(data: Dataset) -> int:
    """How many rows the metric remembers, and measures anew each time that the stream doubles."""
    return min(max(curvatures.sample_size(data), _LEAST_QUOTA), _MOST_QUOTA)


def _is_stale(
    data: Dataset, problem: Problem, smooth: Loss, stream: Stream, scores: Array, least: float
) -> bool:
    """Whether this chunk's curvature should be measured."""
    quota = _quota(data)
    due = quota * (1 + math.log2(max(1.0, (stream.rows_seen + data.n_rows) / quota)))
    if stream.curvature is None or stream.rows_measured < due:
        return True
    if problem.loss.is_quadratic or data.n_rows <= _MEASURABLE_ROWS:
        return False
    # As a model sharpens, fewer rows are curved, and a metric that remembers more holds it back.
    mass = problem.cost * data.sum(_mass, smooth, state=scores) + least * smooth.peak_curvature
    return bool(data.backend.xp.any(stream.curvature.mass[:, None] > _TOO_STIFF * mass))


def _least(loss: Loss, typical: np.ndarray, rows_seen: int) -> float:
    """The share of the peak curvature that every row gets: a young model tells little of which have it."""
    rows = _PRIOR_ROWS + _HINGE_ROWS * min(1.0, typical.max()) * (loss.classifies and loss.has_kinks)
    return float(min(0.5, max(_LEAST_CURVATURE, rows / rows_seen)))


def _mass(partition: Partition, scores: Array, smooth: Loss) -> Array:
    own = smooth.curvature(partition.backend, scores, partition.targets())
    return partition.backend.xp.sum(partition.weighted(own), axis=1, keepdims=True)


def _measured(
    data: Dataset, problem: Problem, smooth: Loss, stream: Stream, scores: Array, least: float
) -> Stream:
    """The stream with this chunk's curvature blended into its own."""
    backend, quota, old = data.backend, _quota(data), stream.curvature
    is_affordable = data.n_columns <= max(_ALWAYS_FULL, 4 * data.n_rows) and curvatures.fits_full(
        data, problem
    )
    full, count = is_affordable if old is None else old.is_full, min(data.n_rows, quota)
    heavy, outputs = None if old is None else old.heavy, [True] * data.n_outputs
    plan = Plan(problem.cost, problem.fit_intercept, full, count / data.n_rows, outputs, heavy)
    measure = curvatures.with_corner if data.n_rows > _MEASURABLE_ROWS else curvatures.measured
    new = measure(data, _curvature, plan, smooth, least, state=scores)
    if heavy is None and new.heavy is not None:  # the earlier chunks have no corner to blend with
        return replace(stream, curvature=new, rows_measured=count, metric=None)
    if old is not None:
        share = backend.zeros(data.n_outputs) + count / (count + min(stream.rows_measured, quota))
        new = curvatures.merged(backend, [old.scaled(1.0 - share), new.scaled(share)])
    return replace(stream, curvature=new, rows_measured=stream.rows_measured + count, metric=None)


def _curvature(partition: Partition, scores: Array, plan: Plan, smooth: Loss, least: float) -> Curvature:
    own = smooth.curvature(partition.backend, scores, partition.targets())
    weights = partition.weighted(own + least * smooth.peak_curvature)
    return curvatures.measure(partition, weights, plan)
