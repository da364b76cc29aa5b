"""One pass of minibatch steps over a partition."""

from dataclasses import dataclass

from seraplot.backend.base import Array
from seraplot.data.batches import Batch, batch_count, batches
from seraplot.data.partition import Partition
from seraplot.objectives.losses import Loss
from seraplot.objectives.penalty import soft_threshold
from seraplot.solvers.primal.expansion import RowTerms
from seraplot.solvers.primal.metric import Metric
from seraplot.solvers.problem import Model, Problem
from seraplot.solvers.searches import TINY
from seraplot.solvers.sgd.state import Options

# The first steps of a pass are still far from where it ends.
_UNAVERAGED = 0.5
_PROBED_ROWS = 16_384


@dataclass(frozen=True)
class Sweep:
    """What one pass needs to know. A batch of m rows takes a step of `gain · m · ηₜ`."""

    problem: Problem
    loss: Loss  # the problem's, smoothed where the steps are preconditioned
    mean_weight: float  # of a row
    options: Options
    epoch: int
    rows_seen: int
    gain: Array  # (K,)
    preconditioner: "Preconditioner | None"


@dataclass(frozen=True)
class Preconditioner:
    metric: Metric
    longest_step: float
    # The loss's gradient over all rows at the start of the pass. With it a batch only supplies
    # the change in its own gradient since then, whose noise vanishes at the optimum (SVRG).
    anchor: Model | None = None
    # A stream has no Newton steps to finish with, so its schedule may not fall below this.
    shortest_step: float = 0.0


def sweep_anchored(partition: Partition, terms: RowTerms, sweep: Sweep, model: Model) -> tuple[Array, Array]:
    return sweep_rows(partition, sweep, model, terms.pulls)


def sweep_rows(
    partition: Partition, sweep: Sweep, model: Model, anchor_pulls: Array = None
) -> tuple[Array, Array]:
    """The average of the iterates, as (w, b) times the partition's rows so that partitions add up."""
    xp, alpha = partition.backend.xp, sweep.problem.penalty.l2 + sweep.problem.penalty.l1
    options, preconditioner = sweep.options, sweep.preconditioner
    steps: _PlainSteps | _MetricSteps = _PlainSteps(partition, sweep)
    if preconditioner is not None:
        steps = _MetricSteps(partition, sweep, preconditioner, anchor_pulls)
    skipped = int(_UNAVERAGED * batch_count(partition.n_rows, options.batch_size))
    rows_seen, averaged, mean, seed = sweep.rows_seen, 0, model, options.seed if options.shuffle else None
    for index, batch in enumerate(batches(partition, options.batch_size, seed, sweep.epoch)):
        size = batch.X.n_rows
        model = steps.step(model, batch, size * options.eta0 / (1 + alpha * rows_seen))
        rows_seen += size
        if index >= skipped and options.average:
            averaged += 1
            mean = model if averaged == 1 else Model(mean.w + model.w, mean.b + model.b)
    if not averaged:
        mean, averaged = model, 1
    # Averaging would blur the zeros that the last proximal step left.
    w = xp.where(model.w == 0.0, 0.0, mean.w) if sweep.problem.penalty.l1 else mean.w
    return w * (partition.n_rows / averaged), mean.b * (partition.n_rows / averaged)


class _PlainSteps:
    """The textbook rule: decay w, then step along the batch's mean gradient at the decayed w."""

    def __init__(self, partition: Partition, sweep: Sweep) -> None:
        self.partition, self.sweep = partition, sweep

    def step(self, model: Model, batch: Batch, length: float) -> Model:
        partition, sweep, backend = self.partition, self.sweep, self.partition.backend
        penalty, step = sweep.problem.penalty, length * sweep.gain[:, None]
        decayed = Model(model.w * (1.0 - step * penalty.l2), model.b)
        pull = sweep.loss.pull(backend, decayed.scores(batch.X), partition.targets(batch.rows))
        pull = partition.weighted(pull, batch.rows) * (step / (batch.X.n_rows * sweep.mean_weight))
        w = decayed.w + batch.X.combine(pull)
        b = model.b + backend.xp.sum(pull, axis=1) if sweep.problem.fit_intercept else model.b
        return Model(soft_threshold(backend, w, step * penalty.l1) if penalty.l1 else w, b)


class _MetricSteps:
    """Steps in a metric, each cut to where the batch's own curvature puts the minimum along it."""

    def __init__(self, partition: Partition, sweep: Sweep, rule: Preconditioner, anchor_pulls: Array) -> None:
        self.partition, self.sweep, self.anchor_pulls = partition, sweep, anchor_pulls
        self.metric, self.anchor = rule.metric, rule.anchor
        self.longest_step, self.shortest_step = rule.longest_step, rule.shortest_step

    def step(self, model: Model, batch: Batch, length: float) -> Model:
        partition, sweep, metric, backend = self.partition, self.sweep, self.metric, self.partition.backend
        xp, X, rows, penalty = backend.xp, batch.X, batch.rows, sweep.problem.penalty
        f, t = model.scores(X), partition.targets(rows)
        # A short last batch counts for what it holds.
        share = 1.0 / (max(X.n_rows, sweep.options.batch_size / 2) * sweep.mean_weight)
        own_pull = partition.weighted(sweep.loss.pull(backend, f, t), rows)
        pull = own_pull if self.anchor is None else own_pull - backend.select(self.anchor_pulls, rows)
        pull = -share * pull
        gw, gb = X.combine(pull), xp.sum(pull, axis=1)
        if self.anchor is not None:
            gw += self.anchor.w
            gb = gb + self.anchor.b
        gw += penalty.l2 * model.w
        gw = metric.centre(gw, gb)
        longest = min(max(length, self.shortest_step), self.longest_step) * sweep.gain
        if penalty.l1:
            dw = (model.w - self._proximal(model.w, gw, longest)) / longest[:, None]
            descent = backend.dots(dw, dw * metric.diagonal)
        else:
            dw = metric.solve(gw)
            descent = backend.dots(dw, gw)
        direction = Model(dw, metric.intercept_step(dw, gb))
        bend = share * self._bend(batch, direction, f, t, own_pull, longest)
        bend = bend + penalty.l2 * backend.dots(dw, dw)
        step = xp.minimum(longest, (descent + gb * gb * metric.intercept_gain) / (bend + TINY))
        if penalty.l1:
            w = self._proximal(model.w, gw, step)
            return Model(w, model.b - metric.intercept_step(model.w - w, step * gb))
        dw *= -step[:, None]
        dw += model.w
        return Model(dw, model.b - step * direction.b)

    def _proximal(self, w: Array, gradient: Array, step: Array) -> Array:
        """A proximal step of the L1 penalty, which needs the metric's diagonal alone."""
        reach = step[:, None] / self.metric.diagonal
        return soft_threshold(
            self.partition.backend, w - reach * gradient, reach * self.sweep.problem.penalty.l1
        )

    def _bend(self, batch: Batch, direction: Model, f: Array, t: Array, pull: Array, step: Array) -> Array:
        """The curvature of the batch's loss along `direction`. A huge batch is judged by its first rows."""
        partition, loss, backend = self.partition, self.sweep.loss, self.partition.backend
        X, rows = batch.X, batch.rows
        if not X.is_sparse and X.n_rows > (few := max(_PROBED_ROWS, 32 * X.n_columns)):
            X, f, t, pull = X.rows(0, few), f[:, :few], t[:, :few], pull[:, :few]
            rows = slice(rows.start, rows.start + few) if isinstance(rows, slice) else rows[:few]
        change = direction.scores(X)
        bend = backend.dots(partition.weighted(loss.curvature(backend, f, t), rows) * change, change)
        # A secant over the whole step also sees the rows that begin to curve on the way.
        if not loss.is_quadratic:
            far_pull = partition.weighted(loss.pull(backend, f - step[:, None] * change, t), rows)
            bend = backend.xp.maximum(bend, backend.dots(far_pull - pull, change) / step)
        return bend * (batch.X.n_rows / X.n_rows)
