"""Epochs of minibatch SGD. Each partition takes its own steps, and their results are averaged.

Steps are preconditioned, kinks are smoothed, and the later iterates are averaged. From the second epoch the
full gradient removes the batches' noise (SVRG; Johnson and Zhang 2013). An epoch starts from the best model,
so one that ends worse than it began is undone.
"""

from dataclasses import dataclass

import numpy as np

from seraplot.backend.base import TINY, Array
from seraplot.backend.matrix import Csr, Matrix
from seraplot.backend.memory import row_budget, workspace
from seraplot.data.dataset import Dataset, RowState
from seraplot.data.partition import Partition
from seraplot.data.source import SCORE_BYTES
from seraplot.objectives.losses import Loss
from seraplot.solvers import moments
from seraplot.solvers.expansion import Expansion, RowTerms
from seraplot.solvers.method import Method, Progress, Step
from seraplot.solvers.methods.steps import Epoch, Options, Preconditioning, run_epoch
from seraplot.solvers.moments import Moments, Request
from seraplot.solvers.preconditioner import Preconditioner, hessian_rows, suits_full_hessian
from seraplot.solvers.problem import Model, Problem, constant_model
from seraplot.solvers.scoring import scores_of

_STEPS_PER_EPOCH = {False: 14, True: 5}  # keyed by whether the device is an accelerator
_LONGEST_STEP = 0.8
# The first epoch rounds kinks over this many typical residuals, and later ones over this share of the last.
_FIRST_WIDTH, _NARROWING = 1.4, 0.4
# Plain epochs have nothing faster behind them that was asked for, so they go on while so many gain 0.1%.
_PLAIN_PATIENCE = 10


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
    entries = workspace() / 128 if data.accelerated else max(2**19, 8 * data.n_columns, 1024 * per_row)
    scored = row_budget(data.nbytes) / (SCORE_BYTES * data.n_outputs)
    return int(max(1, min(size, entries / per_row, scored, n_rows)))


@dataclass(frozen=True)
class Minibatch(Method):
    options: Options
    epochs: int
    name = "minibatch"
    is_starter = True

    def step(self, problem: Problem, start: Progress, goal: np.ndarray) -> Step:
        data, backend, number = problem.data, problem.backend, start.state.get("epoch", 0)
        model, scores = start.best, start.best_scores
        widest = _FIRST_WIDTH * problem.residual_size(start.objective)
        width = start.state.get("width", widest)
        smooth, snapshot = problem.loss.smoothed(backend, backend.asarray(width[:, None])), None
        if not number:
            model, scores = constant_model(data, problem.constant.intercept), None
        # The first epoch needs the full gradient only to keep several partitions together.
        if number or len(data.sizes) > 1:
            snapshot = Expansion(problem, smooth, model, scores_of(problem, model, scores))
        if snapshot and number:
            inverse = snapshot.preconditioner(hessian_rows(data))
        else:
            inverse = _first_preconditioner(problem, smooth, model, self.options.batch_size)
        rule = Preconditioning(inverse, _LONGEST_STEP, snapshot.loss_gradient if snapshot else None)
        epoch = _epoch(problem, smooth, self.options, number, np.ones(len(goal)), rule)
        model = _averaged(data, epoch, model, snapshot.rows if snapshot else None)
        return Step(model, {"epoch": number + 1, "width": _NARROWING * np.minimum(width, widest)})

    def is_spent(self, problem: Problem, progress: Progress) -> bool:
        return bool(progress.state.get("epoch", 0) >= self.epochs)


@dataclass(frozen=True)
class PlainMinibatch(Method):
    """The textbook rule on the loss as it is. An epoch that is undone shortens the later steps."""

    options: Options
    hands_over: bool
    name = "minibatch"
    is_starter = True

    def step(self, problem: Problem, start: Progress, goal: np.ndarray) -> Step:
        data, state = problem.data, start.state
        number, rise = state.get("epoch", 0), start.value / (start.objective + TINY) - 1
        cut = np.where(rise < 1, 0.5, np.where(rise < 1e3, 0.1, 1e-3))
        factor = np.clip(state.get("factor", 1.0) * np.where(rise <= 0, 1.2, cut), TINY, 1.0)
        model = _averaged(data, _epoch(problem, problem.loss, self.options, number, factor, None), start.best)
        record = state.get("record", start.objective)
        has_gained = bool((start.objective < (1 - 1e-3) * record).any())
        state = {
            "record": start.objective if has_gained else record,
            "idle": 0 if has_gained else state.get("idle", 0) + 1,
        }
        return Step(model, state | {"epoch": number + 1, "factor": factor})

    def is_spent(self, problem: Problem, progress: Progress) -> bool:
        return self.hands_over and progress.state.get("idle", 0) >= _PLAIN_PATIENCE


def _averaged(data: Dataset, epoch: Epoch, start: Model, snapshot: RowState | None = None) -> Model:
    """Where the partitions end the epoch, weighted by their rows."""
    w, b = data.sum(_run_from, epoch, start, snapshot)
    return Model(w / data.n_rows, b / data.n_rows)


def _epoch(
    problem: Problem,
    loss: Loss,
    options: Options,
    number: int,
    factor: np.ndarray,
    rule: Preconditioning | None,
) -> Epoch:
    problem.work.passes += 1
    return Epoch(
        loss=loss,
        penalty=problem.penalty,
        fit_intercept=problem.fit_intercept,
        mean_weight=problem.constant.weight / problem.data.n_rows,
        options=options,
        number=number,
        rows_seen=number * problem.data.n_rows,
        step_factor=problem.backend.asarray(factor),
        preconditioning=rule,
    )


def _run_from(
    partition: Partition, epoch: Epoch, model: Model, snapshot: RowTerms | None
) -> tuple[Array, Array]:
    return run_epoch(partition, epoch, model, snapshot and snapshot.duals)


def _first_preconditioner(problem: Problem, smooth: Loss, model: Model, batch_size: int) -> Preconditioner:
    """At a constant model all rows are curved alike, so one scatter matrix serves every output."""
    data, curvature = problem.data, problem.penalty.curvature
    request = Request(
        cost=problem.cost,
        is_centred=problem.fit_intercept,
        is_full=suits_full_hessian(data, problem.penalty),
        share=min(1.0, hessian_rows(data) / data.n_rows),
        is_rough=problem.suits_rough_hessian,
    )
    found = moments.with_heavy_block(data, _level_moments, request, smooth, model.b)
    if data.is_sparse and not found.is_full:
        # A rare column is in few rows of a batch, and all the rare columns of a row move for its sake.
        curvature += found.scatter * (2.0 * data.stored / batch_size) / (data.sum(_column_counts) + 1.0)
    return Preconditioner(data, found, problem.penalty, problem.fit_intercept, curvature)


def _column_counts(partition: Partition) -> Array:
    def counts(X: Matrix, _: slice) -> Array:
        assert isinstance(X, Csr)
        return X.column_counts()

    return partition.source.sum_over_chunks(counts)


def _level_moments(partition: Partition, request: Request, smooth: Loss, b: Array) -> Moments:
    backend, xp = partition.backend, partition.backend.xp
    t = partition.targets(slice(0, partition.n_rows, max(1, partition.n_rows // 1009)))
    level = xp.max(xp.mean(smooth.derivatives(backend, b[:, None] + 0.0 * t, t)[1], axis=1))
    # Rows that lie off the curved stretch of the loss reach it during the epoch.
    level = xp.maximum(level, 0.5 * xp.max(backend.zeros(1) + smooth.peak_curvature))
    return moments.measure(partition, partition.row_weights(level)[None, :], request)
