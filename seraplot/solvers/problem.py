"""The problem that every solver minimises, and the passes that evaluate it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from seraplot.backend.base import Array
from seraplot.backend.matrix import Matrix
from seraplot.data.dataset import Dataset, row_pass, summed
from seraplot.data.partition import Partition, total_weight
from seraplot.objectives.losses import Loss
from seraplot.objectives.penalty import Penalty


@dataclass(frozen=True)
class Problem:
    """For each output, minimise `cost · Σ sᵢ L(tᵢ, w·xᵢ + b) + penalty(w)`; b is 0 without an intercept.

    Objectives are compared relative to their size, or to `floor` (K,) if that is larger.
    """

    loss: Loss
    penalty: Penalty
    cost: float
    fit_intercept: bool
    floor: np.ndarray


@dataclass(frozen=True)
class Model:
    w: Array  # (K, p)
    b: Array  # (K,)

    def scores(self, X: Matrix) -> Array:
        return X.scores(self.w, self.b[:, None])


@dataclass(frozen=True)
class Baseline:
    """The model that ignores X."""

    weight: float  # of all rows
    mean: np.ndarray  # of each output's targets
    intercept: np.ndarray
    loss: np.ndarray  # Σ sᵢ L at that intercept

    def best(self, loss: Loss, fit_intercept: bool) -> "Baseline":
        """The hinge is least with the larger class on its margin, which is often the very optimum."""
        if not (loss.classifies and loss.has_kinks and fit_intercept):
            return self
        return Baseline(self.weight, self.mean, np.sign(self.mean), self.weight * (1 - abs(self.mean)))

    def model(self, data: Dataset) -> Model:
        backend, shape = data.backend, (data.n_outputs, data.n_columns)
        # A sparse product wants the outputs of one column side by side in memory.
        w = backend.zeros(shape[::-1]).T if data.is_sparse else backend.zeros(shape)
        return Model(w, backend.asarray(self.intercept))


def baseline(data: Dataset, loss: Loss, fit_intercept: bool) -> Baseline:
    backend = data.backend
    weight, sums = data.sum(_target_sums)
    mean = backend.to_host(sums) / weight
    intercept = loss.constant(mean) if fit_intercept else np.zeros_like(mean)
    if loss.classifies:  # there are only two targets, so no pass is needed
        shares = np.stack([1 + mean, 1 - mean]) * (weight / 2)
        values = loss.value(backend, backend.asarray(intercept), backend.asarray([[1.0], [-1.0]]))
        return Baseline(weight, mean, intercept, (shares * backend.to_host(values)).sum(axis=0))
    losses = data.sum(_constant_loss, loss, backend.asarray(intercept))
    return Baseline(weight, mean, intercept, backend.to_host(losses))


def evaluate(data: Dataset, problem: Problem, model: Model) -> tuple[Any, np.ndarray]:
    """One pass: the model's scores as row state, and its objective for each output."""
    scores, losses = data.update(score_rows, problem.loss, model)
    objective = problem.cost * summed(losses) + problem.penalty.value(data.backend, model.w)
    return scores, data.backend.to_host(objective)


def rounded_objective(data: Dataset, loss: Loss, penalty: Penalty, cost: float, model: Model) -> np.ndarray:
    """The objective once w is rounded to float32, which large terms that cancel do not survive."""
    backend, problem = data.backend, Problem(loss, penalty, cost, True, np.zeros(data.n_outputs))
    return evaluate(
        data, problem, Model(backend.floats(backend.xp.astype(model.w, backend.xp.float32)), model.b)
    )[1]


def choose(data: Dataset, where: np.ndarray, first: Model, second: Model) -> Model:
    """The outputs of `first` at the true entries of `where`, and of `second` elsewhere."""
    if where.all() or not where.any():
        return first if where[0] else second
    xp, mask = data.backend.xp, data.backend.asarray(where)
    return Model(xp.where(mask[:, None], first.w, second.w), xp.where(mask, first.b, second.b))


def loss_sums(partition: Partition, loss: Loss, scores: Array, rows: slice = slice(None)) -> Array:
    """`Σ sᵢ L` over some rows, for each output."""
    values = loss.value(partition.backend, scores, partition.targets(rows))
    return partition.backend.xp.sum(partition.weighted(values, rows), axis=1)


def score_rows(partition: Partition, loss: Loss, model: Model) -> tuple[Array, Array]:
    def score(X: Matrix, rows: slice) -> tuple[Array, Array]:
        scores = model.scores(X)
        return scores, loss_sums(partition, loss, scores, rows)

    return row_pass(partition, score)


def gram_product(partition: Partition, weights: Array, direction: Model) -> tuple[Array, Array]:
    """`Xᵀu` and `Σu`, where u is the scores of `direction` times `weights` (K, n)."""

    def product(X: Matrix, rows: slice) -> tuple[Array, Array]:
        values = weights[:, rows] * direction.scores(X)
        return X.combine(values), partition.backend.xp.sum(values, axis=1)

    return summed(partition.source.over_chunks(product))


def _target_sums(partition: Partition) -> tuple[float, Array]:
    xp, weight = partition.backend.xp, total_weight(partition)
    pieces = [
        xp.sum(partition.weighted(partition.targets(rows), rows), axis=1) for rows in partition.stretches()
    ]
    return weight, summed(pieces)


def _constant_loss(partition: Partition, loss: Loss, intercept: Array) -> Array:
    return summed([loss_sums(partition, loss, intercept[:, None], rows) for rows in partition.stretches()])
