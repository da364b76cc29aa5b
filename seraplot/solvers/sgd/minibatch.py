"""One epoch of minibatch steps over all partitions, which take their own steps and are then averaged."""

from seraplot.backend.base import Array
from seraplot.backend.matrix import Csr, Matrix
from seraplot.data.dataset import Dataset, summed
from seraplot.data.partition import Partition
from seraplot.objectives.losses import Loss
from seraplot.solvers.primal import curvature as curvatures
from seraplot.solvers.primal.curvature import Curvature, Plan
from seraplot.solvers.primal.expansion import Expansion
from seraplot.solvers.primal.metric import Metric
from seraplot.solvers.problem import Model, Problem
from seraplot.solvers.sgd.state import Options, State
from seraplot.solvers.sgd.steps import Preconditioner, Sweep, sweep_anchored, sweep_rows

_STEPS_PER_EPOCH = {False: 14, True: 5}  # keyed by whether the device is an accelerator
_RARE_DAMPING = 2.0
_LONGEST_STEP = 0.8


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


def minibatch_epoch(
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
        if is_cold or expansion is None:
            metric = _metric(
                data, problem, options.batch_size, _first_curvature(data, problem, smooth, state.model)
            )
        else:
            metric = expansion.metric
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


def _metric(data: Dataset, problem: Problem, size: int, curvature: Curvature) -> Metric:
    """The metric of a first epoch, whose batches of `size` rows have no full gradient to lean on."""
    damping: Array = 0.0
    if data.is_sparse and not curvature.is_full:
        # A rare column is in few rows of a batch, and all the rare columns of a row move for its sake.
        damping = _RARE_DAMPING * data.stored / size / (data.sum(_column_counts) + 1.0)
    return Metric(data.backend, curvature, problem, data.is_single, damping)


def _column_counts(partition: Partition) -> Array:
    def counts(X: Matrix, _: slice) -> Array:
        assert isinstance(X, Csr)
        return X.column_counts()

    return summed(partition.source.over_chunks(counts))


def _first_curvature(data: Dataset, problem: Problem, smooth: Loss, model: Model) -> Curvature:
    """At a constant model all rows are curved alike, so one covariance serves every output."""
    share, full = min(1.0, curvatures.sample_size(data) / data.n_rows), curvatures.fits_full(data, problem)
    plan = Plan(problem.cost, problem.fit_intercept, full, share, [True])
    return curvatures.with_corner(data, _plain_curvature, plan, smooth, model.b)


def _plain_curvature(partition: Partition, plan: Plan, smooth: Loss, b: Array) -> Curvature:
    backend, xp = partition.backend, partition.backend.xp
    rows = slice(0, partition.n_rows, max(1, partition.n_rows // 1009))
    t = partition.targets(rows)
    level = xp.max(xp.mean(smooth.curvature(backend, b[:, None] + 0.0 * t, t), axis=1))
    # Rows that lie off the curved stretch of the loss reach it during the epoch.
    level = xp.maximum(level, 0.5 * xp.max(backend.zeros(1) + smooth.peak_curvature))
    return curvatures.measure(partition, partition.row_weights(level)[None, :], plan)
