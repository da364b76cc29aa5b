"""Passes that score a model, and the row state that follows from its scores."""

from collections.abc import Callable
from typing import Any

import numpy as np

from seraplot.backend.base import Array, Backend, Terms
from seraplot.backend.matrix import Matrix
from seraplot.data.dataset import Dataset, RowState, row_pass
from seraplot.data.partition import Partition
from seraplot.data.source import joined
from seraplot.objectives.losses import Loss
from seraplot.objectives.penalty import Penalty
from seraplot.solvers.problem import Model, Problem


def evaluate(
    data: Dataset, loss: Loss, penalty: Penalty, cost: float, model: Model, keeps_scores: bool = True
) -> tuple[RowState | None, np.ndarray]:
    """One pass: the model's scores if they are to be kept, and its objectives."""
    backend = data.backend
    scores, losses = data.update(_scores_and_losses, loss, model, keeps_scores)
    objective = cost * losses + loss.pooled(backend, penalty.value(backend, model.w))
    return scores if keeps_scores else None, backend.to_host(objective)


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
    return joined(partition.backend, partition.over_chunks(lambda X, _: model.scores(X)))


def scoring_pass(
    partition: Partition, model: Model, keeps_scores: bool, sums: Callable[[Matrix, slice, Array], Any]
) -> tuple[Array, Any]:
    """The scores if they are to be kept, and the total of `sums(chunk, rows, scores)`."""
    model = model.as_read_by(partition)
    if not keeps_scores:
        return None, partition.sum_over_chunks(lambda X, rows: sums(X, rows, model.scores(X)))
    return row_pass(partition, lambda X, rows: (f := model.scores(X), sums(X, rows, f)))


def _scores_and_losses(
    partition: Partition, loss: Loss, model: Model, keeps_scores: bool
) -> tuple[Array, Array]:
    def losses(_: Matrix, rows: slice, f: Array) -> Array:
        backend, own = partition.backend, (loss, f, partition.targets(rows), partition.weights_at(rows))
        if loss.is_joint:
            return backend.totals(_loss_terms(backend, *own)[1])[0]
        return backend.reduced(_loss_terms, *own)[1][0, :]

    return scoring_pass(partition, model, keeps_scores, losses)


def _loss_terms(backend: Backend, loss: Loss, f: Array, t: Array, weights: Array) -> Terms:
    return (), [(loss.value(backend, f, t), weights)]
