"""A first model for tall data: the solution for a weighted sample of the rows."""

from dataclasses import dataclass

import numpy as np

from seraplot.backend.base import TINY, Array
from seraplot.data.partition import SAMPLING_STEP, Partition
from seraplot.solvers.method import STEP_PASSES, Method, Progress, Solve, Step
from seraplot.solvers.methods.gathering import Rows, dataset_of, sample_rows, working_rows
from seraplot.solvers.problem import Problem

_SAMPLE_TOL = 3e-3


@dataclass(frozen=True)
class Subsample(Method):
    """Half of the sample is spread evenly over the classes."""

    solve: Solve
    name = "subsample"
    is_starter = True

    def step(self, problem: Problem, start: Progress, goal: np.ndarray) -> Step:
        data, backend, model, rates = problem.data, problem.backend, start.model, None
        if problem.loss.classifies:
            shares = (1 + problem.constant.mean) / 2
            shares = np.concatenate([1 - shares, shares]) if data.n_outputs == 1 else shares
            rates = backend.asarray(0.5 + 0.5 / (len(shares) * np.maximum(shares, TINY)))
        rate = sample_rows(data) / problem.constant.weight
        if pieces := [piece for piece in data.map(_draw, rate, rates, problem.seed) if piece]:
            classes = tuple(range(data.n_outputs)) if data.n_outputs > 1 else ()
            sample = problem.on_rows(dataset_of(backend, pieces, classes), problem.floor)
            found, passes = self.solve(sample, None, {}, _SAMPLE_TOL, STEP_PASSES)
            problem.work.passes += passes * sample.data.n_rows / data.n_rows
            model = found.best
        share = min(1.0, 2 * working_rows(problem) / data.n_rows)
        return Step(model, {"is_done": True, "width": share * problem.residual_size(start.objective)})

    def is_spent(self, problem: Problem, progress: Progress) -> bool:
        return "is_done" in progress.state


def _draw(partition: Partition, rate: float, class_rates: Array, seed: int) -> Rows | None:
    """A row is drawn with a chance of `rate` times its weight, and then stands for those that were not."""
    backend, xp = partition.backend, partition.backend.xp
    rates = rate if class_rates is None else xp.take(rate * class_rates, partition.codes)
    rows = backend.where_true(partition.sequence(SAMPLING_STEP, seed) < partition.weighted(rates))
    if not rows.shape[0]:
        return None
    least = 1.0 / (rates if class_rates is None else xp.take(rates, rows))
    weights = xp.maximum(partition.row_weights(rows=rows), least)
    return Rows(partition.source.take(rows), xp.take(partition.y, rows), weights)
