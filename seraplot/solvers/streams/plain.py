"""One pass over a chunk by the textbook rule. A pass that clearly fails is taken again in shorter steps."""

import numpy as np

from seraplot.data.dataset import LocalDataset
from seraplot.data.partition import Partition, total_weight
from seraplot.objectives.losses import Loss
from seraplot.solvers.methods.steps import Epoch, Options, run_epoch
from seraplot.solvers.problem import Model, choose
from seraplot.solvers.scoring import evaluate
from seraplot.solvers.streams.stream import Stream

_ATTEMPTS = 6


def learn_plainly(
    stream: Stream, partition: Partition, loss: Loss, fit_intercept: bool, options: Options
) -> float:
    """Returns the chunk's objective under the iterate that had not yet seen it."""
    backend, n_rows, weight = partition.backend, partition.n_rows, total_weight(partition)

    def objective(model: Model) -> np.ndarray:
        return evaluate(LocalDataset(partition), loss, stream.penalty, 1 / weight, model, keeps_scores=False)[
            1
        ]

    model = start = Model(backend.asarray(stream.model.w), backend.asarray(stream.model.b))
    before, rows_seen = objective(start), stream.rows_seen
    stream.count(n_rows, weight, stream.unit, 0, before)
    factor, failed = np.ones(len(before)), np.ones(len(before), bool)
    for attempt in range(_ATTEMPTS):
        epoch = Epoch(
            loss=loss,
            penalty=stream.penalty,
            fit_intercept=fit_intercept,
            mean_weight=stream.weight_seen / stream.rows_seen,
            options=options,
            number=rows_seen,
            rows_seen=rows_seen,
            step_factor=backend.asarray(factor),
            preconditioning=None,
        )
        trial = Model(*(part / n_rows for part in run_epoch(partition, epoch, start)))
        # Decay alone can raise the objective of a few rows, so only a clear rise is a failure.
        passed = failed & (objective(trial) <= before + 0.1 * stream.losses)
        model = choose(backend, passed, trial, model)
        if not (failed := failed & ~passed).any():
            break
        factor = factor * 0.3 ** (attempt + 1)
    stream.move_to(
        Model(backend.to_host(model.w), backend.to_host(model.b)), None, stream.model, stream.average
    )
    return float(before.sum())
