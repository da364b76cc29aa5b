"""SGD on chunks that are seen once each.

No full gradient exists here, so noise is tamed by a step that shrinks with the rows seen and by an
average over the chunks. The metric is a running estimate from a thinning share of them.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from seraplot.backend.base import Array
from seraplot.data.dataset import Dataset
from seraplot.data.partition import Partition
from seraplot.objectives.losses import Loss
from seraplot.solvers.primal import curvature as curvatures
from seraplot.solvers.primal.curvature import Curvature
from seraplot.solvers.primal.metric import Metric
from seraplot.solvers.problem import Model, Problem, choose, evaluate
from seraplot.solvers.sgd import solver
from seraplot.solvers.sgd.state import Options
from seraplot.solvers.sgd.steps import Preconditioner, Sweep, sweep_rows
from seraplot.solvers.sgd.verdict import widest

# Inverting a metric for every row of a stream is affordable up to this many columns.
_ALWAYS_FULL = 128
# Every row lends the metric this share of the curvature that it would have on the margin.
_LEAST_CURVATURE = 0.02
_LEAST_BATCH = 500
_ATTEMPTS = 6
_SETTLING_BATCHES = 10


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


def default_batch_size(data: Dataset) -> int:
    return max(solver.default_batch_size(data), min(data.n_rows, _LEAST_BATCH))


def learn(data: Dataset, problem: Problem, options: Options, stream: Stream) -> tuple[Stream, np.ndarray]:
    """The stream after one pass over a chunk, and the chunk's objective after it."""
    backend, n_rows = data.backend, data.n_rows
    rows_seen, weight_seen = stream.rows_seen + n_rows, stream.weight_seen + 1 / problem.cost
    scores, before = evaluate(data, problem, stream.model)
    recent = min(1.0, 3 / (problem.cost * weight_seen))
    typical = before if stream.objective is None else stream.objective + recent * (before - stream.objective)
    maturity = min(1.0, _SETTLING_BATCHES * max(options.batch_size, 4 * min(data.n_columns, 100)) / rows_seen)
    width = (
        widest(problem, np.minimum(typical, 3 * before) if n_rows > 100 else typical) * 0.5 * maturity**0.25
    )
    smooth = (
        problem.loss.smoothed(backend, backend.asarray(width[:, None]))
        if options.precondition
        else problem.loss
    )
    quota = curvatures.sample_size(data)
    is_stale = stream.rows_measured < quota * (1 + math.log2(max(1.0, rows_seen / quota)))

    gain, model, after, failed = np.ones(data.n_outputs), stream.model, before, np.ones(data.n_outputs, bool)
    for attempt in range(_ATTEMPTS):
        preconditioner = None
        if options.precondition:
            if attempt == (0 if is_stale else 1):  # a chunk that fails is unlike those that were measured
                stream = _measured(data, problem, smooth, stream, scores)
            assert stream.curvature is not None
            if stream.metric is None:
                damping = curvatures.sampling_damping(data.n_columns, stream.rows_measured)
                metric = Metric(backend, stream.curvature, problem, data.is_single, damping)
                stream = replace(stream, metric=metric)
            assert stream.metric is not None
            stable = options.batch_size / (options.batch_size + 2 * stream.metric.dimension)
            preconditioner = Preconditioner(stream.metric, stable * math.sqrt(maturity))
        sweep = Sweep(
            problem,
            smooth,
            weight_seen / rows_seen,
            options,
            stream.rows_seen,
            stream.rows_seen,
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
    state = replace(
        stream, model=model, average=average, rows_seen=rows_seen, weight_seen=weight_seen, objective=typical
    )
    return state, after


def _measured(data: Dataset, problem: Problem, smooth: Loss, stream: Stream, scores: Array) -> Stream:
    """The stream with this chunk's curvature blended into its own."""
    backend, quota, old = data.backend, curvatures.sample_size(data), stream.curvature
    is_affordable = data.n_columns <= max(_ALWAYS_FULL, 4 * data.n_rows) and curvatures.fits_full(data)
    full, count = is_affordable if old is None else old.is_full, min(data.n_rows, quota)
    args = (smooth, count / data.n_rows, full, problem.fit_intercept, problem.cost)
    new = curvatures.merged(backend, data.map(_curvature, *args, state=scores))
    if old is not None:
        share = backend.zeros(data.n_outputs) + count / (count + min(stream.rows_measured, quota))
        new = curvatures.merged(backend, [old.scaled(1.0 - share), new.scaled(share)])
    return replace(stream, curvature=new, rows_measured=stream.rows_measured + count, metric=None)


def _curvature(
    partition: Partition, scores: Array, smooth: Loss, share: float, full: bool, centred: bool, cost: float
) -> Curvature:
    own = smooth.curvature(partition.backend, scores, partition.targets())
    weights = partition.weighted(own + _LEAST_CURVATURE * smooth.peak_curvature)
    return curvatures.measure(partition, weights, [True] * partition.n_outputs, share, full, centred, cost)
