"""A first model for tall data: the solution for a weighted sample of the rows."""

from dataclasses import dataclass

import numpy as np

from seraplot.backend.base import Array, Backend
from seraplot.data.partition import SAMPLING_STEP, Partition
from seraplot.data.source import joined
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
        data, backend, model = problem.data, problem.backend, start.model
        rate, slopes = sample_rows(data) / problem.constant.weight, None
        if problem.loss.classifies:
            # A row's rate is the mean over the outputs of `1 / (2 · its side's share)`: linear in t.
            mean, mixing = np.clip(problem.constant.mean, -1 + 1e-9, 1 - 1e-9), 0.5 if len(goal) == 1 else 1.0
            slopes = backend.asarray(-mixing * rate * mean / (1 - mean**2) / len(goal))
            rate *= 1 - mixing + mixing * float(np.mean(1 / (1 - mean**2)))
        if pieces := [piece for piece in data.map(_draw, rate, slopes, problem.seed) if piece]:
            sample = problem.on_rows(dataset_of(backend, pieces), problem.floor)
            found, passes = self.solve(sample, None, {}, _SAMPLE_TOL, STEP_PASSES)
            problem.work.passes += passes * sample.data.n_rows / data.n_rows
            model = found.best
        share = min(1.0, 2 * working_rows(problem) / data.n_rows)
        return Step(model, {"is_done": True, "width": share * problem.residual_size(start.objective)})

    def is_spent(self, problem: Problem, progress: Progress) -> bool:
        return "is_done" in progress.state


def _draw(partition: Partition, rate: float, slopes: Array, seed: int) -> Rows | None:
    """A row is drawn with a chance of its rate times its weight, and then stands for those that were not."""
    backend, rates = partition.backend, partition.backend.asarray([rate])
    if slopes is not None:
        rates = rate + joined(backend, [slopes @ partition.targets(rows) for rows in partition.stretches()])
    rows = backend.where_true(partition.sequence(SAMPLING_STEP, seed) < partition.weighted(rates))
    if not rows.shape[0]:
        return None
    rates = rates if slopes is None else backend.select(rates, rows)
    weights = backend.fused(_standing_for)(partition.row_weights(rows=rows), rates)
    return Rows(partition.source.take(rows), partition.targets(rows), weights)


def _standing_for(backend: Backend, weights: Array, rates: Array) -> Array:
    return backend.xp.maximum(weights, 1.0 / rates)
