"""Passes that score a model, and the row state that follows from its scores."""

import numpy as np

from seraplot.backend.base import Array
from seraplot.backend.matrix import Matrix
from seraplot.data.dataset import Dataset, RowState, row_pass
from seraplot.data.partition import Partition
from seraplot.data.source import joined
from seraplot.objectives.losses import Loss
from seraplot.objectives.penalty import Penalty
from seraplot.solvers.problem import Model, Problem


def evaluate(
    data: Dataset, loss: Loss, penalty: Penalty, cost: float, model: Model
) -> tuple[RowState, np.ndarray]:
    """One pass: the model's scores, and its objective for each output."""
    scores, losses = data.update(_scores_and_losses, loss, model)
    return scores, data.backend.to_host(cost * losses + penalty.value(data.backend, model.w))


def scores_of(problem: Problem, model: Model, known: RowState | None) -> RowState:
    """The scores that the certificate gave, or the same bits again."""
    return known or problem.data.apply(row_scores, model)


def smoothed_duals(problem: Problem, scores: RowState, width: np.ndarray) -> RowState:
    """The dual variables that scores suggest when they may be wrong by `width` (K,)."""
    smooth = problem.loss.smoothed(problem.backend, problem.backend.asarray(width[:, None]))
    return problem.data.apply(row_duals, smooth, scores)


def row_duals(partition: Partition, loss: Loss, scores: Array) -> Array:
    return loss.dual(partition.backend, scores, partition.targets())


def row_scores(partition: Partition, model: Model) -> Array:
    return joined(partition.backend, partition.source.over_chunks(lambda X, _: model.scores(X)))


def _scores_and_losses(partition: Partition, loss: Loss, model: Model) -> tuple[Array, Array]:
    def score(X: Matrix, rows: slice) -> tuple[Array, Array]:
        f = model.scores(X)
        return f, partition.row_sums(loss.value(partition.backend, f, partition.targets(rows)), rows)

    return row_pass(partition, score)
