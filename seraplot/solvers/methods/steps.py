"""One pass of minibatch steps over a partition, for a fit or for a stream."""

from dataclasses import dataclass

from seraplot.backend.base import TINY, Array
from seraplot.data.batches import Batch, batch_count, batches
from seraplot.data.partition import Partition
from seraplot.objectives.losses import Loss
from seraplot.objectives.penalty import Penalty
from seraplot.solvers.preconditioner import Preconditioner
from seraplot.solvers.problem import Model

# The curvature of a larger batch is judged by this many of its rows.
_PROBED_ROWS = 16_384


@dataclass(frozen=True, kw_only=True)
class Options:
    eta0: float
    batch_size: int
    seed: int
    shuffle: bool
    precondition: bool
    average: bool


@dataclass(frozen=True)
class Preconditioning:
    inverse: Preconditioner
    longest_step: float
    # The loss's gradient over all rows at the start of the pass. With it a batch only supplies
    # the change in its own gradient since then, whose noise vanishes at the optimum (SVRG).
    snapshot: Model | None = None


@dataclass(frozen=True, kw_only=True)
class Epoch:
    """What one pass needs to know. A batch of m rows takes a step of `step_factor · m · ηₜ`."""

    loss: Loss  # smoothed where the steps are preconditioned
    penalty: Penalty
    fit_intercept: bool
    mean_weight: float  # of a row
    options: Options
    number: int
    rows_seen: int
    step_factor: Array  # one for each objective
    preconditioning: Preconditioning | None


def run_epoch(
    partition: Partition, epoch: Epoch, model: Model, snapshot_duals: Array = None
) -> tuple[Array, Array]:
    """The average of the iterates, as (w, b) times the partition's rows so that partitions add up."""
    options, rule = epoch.options, epoch.preconditioning
    steps = (
        _PlainSteps(partition, epoch)
        if rule is None
        else _NewtonSteps(partition, epoch, rule, snapshot_duals)
    )
    skipped = (
        batch_count(partition.n_rows, options.batch_size) // 2
    )  # which are still far from where the pass ends
    rows_seen, averaged, mean, seed = epoch.rows_seen, 0, model, options.seed if options.shuffle else None
    for index, batch in enumerate(batches(partition, options.batch_size, seed, epoch.number)):
        size = batch.X.n_rows
        model = steps.step(model, batch, size * options.eta0 / (1 + epoch.penalty.strength * rows_seen))
        rows_seen += size
        if index >= skipped and options.average:
            averaged += 1
            mean = model if averaged == 1 else Model(mean.w + model.w, mean.b + model.b)
    if not averaged:
        mean, averaged = model, 1
    # Averaging would blur the zeros that the last proximal step left.
    w = mean.w if epoch.penalty.is_smooth else partition.backend.xp.where(model.w == 0.0, 0.0, mean.w)
    return w * (partition.n_rows / averaged), mean.b * (partition.n_rows / averaged)


@dataclass(frozen=True)
class _PlainSteps:
    """The textbook rule: decay w, then step along the batch's mean gradient at the decayed w."""

    partition: Partition
    epoch: Epoch

    def step(self, model: Model, batch: Batch, length: float) -> Model:
        partition, epoch, backend = self.partition, self.epoch, self.partition.backend
        step = length * epoch.step_factor[:, None]
        decayed = Model(model.w - step * epoch.penalty.gradient(model.w), model.b)
        duals = epoch.loss.dual(backend, decayed.scores(batch.X), partition.targets(batch.rows))
        duals = partition.weighted(duals, batch.rows) * (step / (batch.X.n_rows * epoch.mean_weight))
        b = model.b + backend.xp.sum(duals, axis=1) if epoch.fit_intercept else model.b
        return Model(epoch.penalty.shrunk(backend, decayed.w + batch.X.rmatvec(duals), step), b)


@dataclass(frozen=True)
class _NewtonSteps:
    """Preconditioned steps, each cut to where the batch's own curvature puts the minimum along it."""

    partition: Partition
    epoch: Epoch
    rule: Preconditioning
    snapshot_duals: Array

    def step(self, model: Model, batch: Batch, length: float) -> Model:
        partition, epoch, rule, backend = self.partition, self.epoch, self.rule, self.partition.backend
        xp, X, rows, penalty, inverse = backend.xp, batch.X, batch.rows, epoch.penalty, rule.inverse
        f, t = model.scores(X), partition.targets(rows)
        # A short last batch counts for what it holds.
        share = 1.0 / (max(X.n_rows, epoch.options.batch_size / 2) * epoch.mean_weight)
        duals = epoch.loss.dual(backend, f, t)
        slopes = duals if rule.snapshot is None else duals - backend.select(self.snapshot_duals, rows)
        slopes = -share * partition.weighted(slopes, rows)
        gw, gb = X.rmatvec(slopes), xp.sum(slopes, axis=1)
        if rule.snapshot is not None:
            gw += rule.snapshot.w
            gb = gb + rule.snapshot.b
        gw += penalty.gradient(model.w)
        gw = inverse.centred(gw, gb)
        longest = min(length, rule.longest_step) * epoch.step_factor
        if penalty.is_smooth:
            dw = inverse.solve(gw)
            descent = backend.dots(dw, gw)
        else:
            dw = (model.w - self._proximal(model.w, gw, longest)) / longest[:, None]
            descent = backend.dots(dw, dw * inverse.diagonal)
        direction = Model(dw, inverse.intercept_move(dw, gb))
        curvature = share * self._curvature(batch, direction, f, t, longest)
        curvature = curvature + epoch.loss.pooled(backend, penalty.curvature * backend.dots(dw, dw))
        descent = epoch.loss.pooled(backend, descent + gb * gb * inverse.intercept_step)
        step = xp.minimum(longest, descent / (curvature + TINY))
        if not penalty.is_smooth:
            w = self._proximal(model.w, gw, step)
            return Model(w, model.b - inverse.intercept_move(model.w - w, step * gb))
        dw *= -step[:, None]
        dw += model.w
        return Model(dw, model.b - step * direction.b)

    def _proximal(self, w: Array, gradient: Array, step: Array) -> Array:
        """A proximal gradient step, which can only use the preconditioner's diagonal."""
        steps = step[:, None] / self.rule.inverse.diagonal
        return self.epoch.penalty.shrunk(self.partition.backend, w - steps * gradient, steps)

    def _curvature(self, batch: Batch, direction: Model, f: Array, t: Array, step: Array) -> Array:
        """Of the batch's loss along `direction`."""
        partition, loss, backend = self.partition, self.epoch.loss, self.partition.backend
        X, rows = batch.X, batch.rows
        if not X.is_sparse and X.n_rows > (few := max(_PROBED_ROWS, 32 * X.n_columns)):
            X, f, t = X.rows(0, few), f[:, :few], t[:, :few]
            rows = slice(rows.start, rows.start + few) if isinstance(rows, slice) else rows[:few]
        change = direction.scores(X)
        weighted = partition.weighted(change, rows) * (batch.X.n_rows / X.n_rows)
        if loss.is_quadratic:
            return backend.dots(change, weighted)
        duals, curvatures = loss.derivatives(backend, f, t)
        # A secant over the whole step also sees the rows that begin to curve on the way.
        secant = backend.dots(loss.dual(backend, f - step[:, None] * change, t) - duals, weighted) / step
        tangent = backend.dots(curvatures * change, weighted)
        return backend.xp.maximum(loss.pooled(backend, tangent), loss.pooled(backend, secant))
