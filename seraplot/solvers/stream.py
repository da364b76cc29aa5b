"""SGD on chunks that are seen once each. Nothing can be proven of it, so it has no driver.

No full gradient exists here, so noise is tamed by a step that shrinks with the rows seen and by an
average over the chunks. The preconditioner is a running estimate from a thinning share of them.
"""

import math
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from seraplot.backend.base import TINY, Array
from seraplot.data.dataset import Dataset, RowState
from seraplot.data.partition import Partition, total_weight
from seraplot.objectives.losses import Loss
from seraplot.objectives.penalty import Penalty
from seraplot.solvers import moments
from seraplot.solvers.methods import minibatch
from seraplot.solvers.methods.steps import Epoch, Options, Preconditioning, run_epoch
from seraplot.solvers.moments import Moments, Request
from seraplot.solvers.preconditioner import Preconditioner, hessian_rows, suits_full_hessian
from seraplot.solvers.problem import Model, baseline, choose, constant_model
from seraplot.solvers.scoring import evaluate

# Inverting a Hessian for every row of a stream is affordable up to this many columns.
_ALWAYS_FULL = 128
_MOST_REMEMBERED = 5000
# Every row lends the Hessian this share of the curvature that it would have on the margin, or the share
# that this many rows are of those seen.
_LEAST_CURVATURE, _PRIOR_ROWS = 0.0005, 40
# Under the hinge, rows with a loss have no curvature to stop a step, so their share of this many is added.
_HINGE_ROWS = 300
# In the preconditioner, the L2 penalty counts as this many rows, or this many times itself if that is less.
_PENALTY_ROWS, _PENALTY_FACTOR = 5.0, 100.0
# Until it has this many rows for each column, a full Hessian gets up to this share of its diagonal added.
_DAMPED_ROWS, _DAMPING = 8, 0.01
# Steps keep their full length for this many batches.
_SETTLING_BATCHES = 5
_LARGE_BATCH = 1024
_ATTEMPTS = 6
# A chunk of this many rows tells enough to narrow the width, or to find the Hessian this much too stiff.
_MEASURABLE_ROWS, _TOO_STIFF = 100, 1.5


@dataclass(frozen=True)
class Stream:
    model: Model  # the latest iterate
    average: Model  # what the user gets
    rows_seen: int
    weight_seen: float
    objective: np.ndarray | None = None  # a running mean over chunks, each before its own steps
    hessian: Moments | None = None
    rows_measured: int = 0  # that went into `hessian`
    inverse: Preconditioner | None = None  # of `hessian`, kept only to save time


class Chunk:
    """The objective on one chunk, with its mean loss."""

    def __init__(self, data: Dataset, loss: Loss, penalty: Penalty, fit_intercept: bool) -> None:
        self.data, self.loss, self.penalty, self.fit_intercept = data, loss, penalty, fit_intercept
        self.weight: float = data.sum(total_weight)

    def evaluate(self, model: Model) -> tuple[RowState, np.ndarray]:
        scores, objective = evaluate(self.data, self.loss, self.penalty, 1 / self.weight, model)
        return cast(RowState, scores), objective


def start(chunk: Chunk, precondition: bool) -> Stream:
    """From the first chunk's constant model, or from zero as the textbook rule does."""
    data, intercept = chunk.data, np.zeros(chunk.data.n_outputs)
    if chunk.fit_intercept and precondition:
        # One more row of each side, since a small chunk says little of the odds.
        mean = baseline(data, chunk.loss, False).mean
        intercept = chunk.loss.constant(
            mean * (data.n_rows / (data.n_rows + 2) if chunk.loss.classifies else 1.0)
        )
    return Stream(constant_model(data, intercept), constant_model(data, intercept), 0, 0.0)


def default_batch_size(data: Dataset, stream: Stream) -> int:
    """Small while the model has far to go, and then large enough to save calls."""
    return min(data.n_rows, max(minibatch.default_batch_size(data), min(_LARGE_BATCH, stream.rows_seen // 2)))


def learn(chunk: Chunk, options: Options, stream: Stream) -> tuple[Stream, np.ndarray]:
    """The stream after one pass over a chunk, and the chunk's objective after it."""
    data, backend, n_rows, loss = chunk.data, chunk.data.backend, chunk.data.n_rows, chunk.loss
    rows_seen, weight_seen = stream.rows_seen + n_rows, stream.weight_seen + chunk.weight
    scores, before = chunk.evaluate(stream.model)
    recent = min(1.0, 3 * chunk.weight / weight_seen)
    typical = before if stream.objective is None else stream.objective + recent * (before - stream.objective)
    maturity = min(1.0, _SETTLING_BATCHES * max(options.batch_size, 4 * min(data.n_columns, 100)) / rows_seen)
    mean_loss = np.minimum(typical, 3 * before) if n_rows > _MEASURABLE_ROWS else typical
    width = loss.residual_size(mean_loss + TINY) * maturity**0.4
    smooth = loss.smoothed(backend, backend.asarray(width[:, None])) if options.precondition else loss
    least = _least_curvature(loss, typical, rows_seen)
    is_stale = options.precondition and _is_stale(chunk, smooth, stream, scores, least)

    factor, model, after, failed = (
        np.ones(len(before)),
        stream.model,
        before,
        np.ones(len(before), bool),
    )
    for attempt in range(_ATTEMPTS):
        rule = None
        if options.precondition:
            if attempt == (0 if is_stale else 1):  # a chunk that fails is unlike those that were measured
                stream = _measured(chunk, smooth, stream, scores, least)
            inverse = stream.inverse or _preconditioner(chunk, stream)
            stream = stream if stream.inverse else replace(stream, inverse=inverse)
            stable = options.batch_size / (options.batch_size + 2 * inverse.dimension)
            rule = Preconditioning(
                inverse, stable * math.sqrt(maturity), None, 2 * options.batch_size / rows_seen
            )
        epoch = Epoch(
            loss=smooth,
            penalty=chunk.penalty,
            fit_intercept=chunk.fit_intercept,
            mean_weight=weight_seen / rows_seen,
            options=options,
            number=stream.rows_seen,
            rows_seen=stream.rows_seen,
            step_factor=backend.asarray(factor),
            preconditioning=rule,
        )
        w, b = data.sum(run_epoch, epoch, stream.model)
        trial = Model(w / n_rows, b / n_rows)
        objective = chunk.evaluate(trial)[1]
        # Decay alone can raise the objective of a few rows, so only a clear rise is a failure.
        passed = failed & (objective <= before + 0.1 * typical)
        model, after = choose(backend, passed, trial, model), np.where(passed, objective, after)
        if not (failed := failed & ~passed).any():
            break
        factor = factor * 0.3 ** (attempt + 1)

    average = model
    if options.average and recent < 1:
        w = stream.average.w + recent * (model.w - stream.average.w)
        w = w if chunk.penalty.is_smooth else backend.xp.where(model.w == 0.0, 0.0, w)
        average = Model(w, stream.average.b + recent * (model.b - stream.average.b))
    estimate = stream.hessian, stream.rows_measured, stream.inverse
    return Stream(model, average, rows_seen, weight_seen, typical, *estimate), after


def _preconditioner(chunk: Chunk, stream: Stream) -> Preconditioner:
    data, hessian, own = chunk.data, stream.hessian, chunk.penalty.curvature
    assert hessian is not None
    # While few rows are known the penalty is overstated, or one row would throw a rare column far.
    curvature = max(own, min(_PENALTY_FACTOR * own, _PENALTY_ROWS / stream.rows_measured))
    rows = max(1.0, stream.rows_measured / data.n_columns)
    if hessian.is_full and rows < _DAMPED_ROWS:
        curvature += _DAMPING / rows**2 * hessian.diagonal(data.backend)
    return Preconditioner(data, hessian, chunk.penalty, chunk.fit_intercept, curvature)


def _remembered_rows(data: Dataset) -> int:
    """How many rows the Hessian remembers, and measures anew each time that the stream doubles."""
    return min(hessian_rows(data), _MOST_REMEMBERED)


def _is_stale(chunk: Chunk, smooth: Loss, stream: Stream, scores: RowState, least: float) -> bool:
    """Whether this chunk's Hessian should be measured."""
    data, quota = chunk.data, _remembered_rows(chunk.data)
    due = quota * (1 + math.log2(max(1.0, (stream.rows_seen + data.n_rows) / quota)))
    if stream.hessian is None or stream.rows_measured < due:
        return True
    if smooth.is_quadratic or data.n_rows <= _MEASURABLE_ROWS:
        return False
    # As a model sharpens, fewer rows are curved, and a Hessian that remembers more holds it back.
    weight = data.sum(_total_curvature, scores, smooth, least) / chunk.weight
    return bool(data.backend.xp.any(stream.hessian.weight > _TOO_STIFF * weight))


def _least_curvature(loss: Loss, typical: np.ndarray, rows_seen: int) -> float:
    """The share of the peak curvature that every row gets: a young model tells little of which have it."""
    rows = _PRIOR_ROWS + _HINGE_ROWS * min(1.0, typical.max()) * (loss.classifies and loss.has_kinks)
    return float(min(0.5, max(_LEAST_CURVATURE, rows / rows_seen)))


def _measured(chunk: Chunk, smooth: Loss, stream: Stream, scores: RowState, least: float) -> Stream:
    """The stream with this chunk's Hessian blended into its own."""
    data, backend, quota, old = chunk.data, chunk.data.backend, _remembered_rows(chunk.data), stream.hessian
    is_affordable = data.n_columns <= max(_ALWAYS_FULL, 4 * data.n_rows)
    count = min(data.n_rows, quota)
    request = Request(
        cost=1 / chunk.weight,
        is_centred=chunk.fit_intercept,
        is_full=is_affordable and suits_full_hessian(data, chunk.penalty) if old is None else old.is_full,
        share=count / data.n_rows,
        heavy=old and old.heavy,
    )
    measure = moments.with_heavy_block if data.n_rows > _MEASURABLE_ROWS else moments.measured
    new = measure(data, _hessian, request, scores, smooth, least)
    if request.heavy is None and new.heavy is not None:  # the earlier chunks have no block to blend with
        return replace(stream, hessian=new, rows_measured=count, inverse=None)
    if old is not None:
        share = backend.zeros(data.n_outputs) + count / (count + min(stream.rows_measured, quota))
        new = moments.merged(backend, [old.scaled(1.0 - share), new.scaled(share)])
    return replace(stream, hessian=new, rows_measured=stream.rows_measured + count, inverse=None)


def _curvatures(partition: Partition, scores: Array, smooth: Loss, least: float) -> Array:
    own = smooth.derivatives(partition.backend, scores, partition.targets())[1]
    return partition.weighted(own + least * smooth.peak_curvature)


def _total_curvature(partition: Partition, scores: Array, smooth: Loss, least: float) -> Array:
    return partition.backend.xp.sum(_curvatures(partition, scores, smooth, least), axis=1)


def _hessian(partition: Partition, request: Request, scores: Array, smooth: Loss, least: float) -> Moments:
    return moments.measure(partition, _curvatures(partition, scores, smooth, least), request)
