"""Stopping SGD on rows that it does not train on. The split is one of weights, so X is not copied."""

from dataclasses import replace

import numpy as np

from seraplot.backend.base import Array
from seraplot.backend.matrix import Matrix
from seraplot.data.dataset import Dataset
from seraplot.data.partition import HOLDOUT_STEP, Partition, class_masses, total_weight
from seraplot.estimators.scorer import class_numbers, mean_r2
from seraplot.objectives.named import regression_loss
from seraplot.objectives.penalty import Penalty
from seraplot.solvers.problem import Model, baseline
from seraplot.solvers.scoring import evaluate

_SQUARED = regression_loss("squared_error", 0.0)


class Holdout:
    """About `fraction` of the rows of each class, unless that would leave the class out of training."""

    def __init__(
        self, data: Dataset, classifies: bool, is_multilabel: bool, fraction: float, seed: int
    ) -> None:
        backend, turn = data.backend, float(np.random.default_rng(seed).random())
        has_classes = classifies and not is_multilabel
        fractions = np.full(max(2, data.n_outputs) if has_classes else 1, fraction)
        self.training = data.derive(_split, backend.asarray(fractions), turn, False)
        if (
            has_classes
            and not (masses := backend.to_host(self.training.sum(class_masses, len(fractions)))).all()
        ):
            fractions = fractions * (masses > 0)
            self.training = data.derive(_split, backend.asarray(fractions), turn, False)
        self._held = data.derive(_split, backend.asarray(fractions), turn, True)
        self._weight = self._held.sum(total_weight)
        if not (self._weight > 0 and self.training.sum(total_weight) > 0):
            raise ValueError(
                f"validation_fraction={fraction} of {data.n_rows} rows leaves none to validate or "
                "none to train on. Change it, or set early_stopping=False."
            )
        self._spread = None if classifies else baseline(self._held, _SQUARED, True).loss

    def score(self, model: Model) -> float:
        """Accuracy or R² on the held-out rows."""
        if self._spread is None:
            return float(self._held.sum(_hits, model)) / self._weight
        return mean_r2(
            evaluate(self._held, _SQUARED, Penalty(0.0), 1.0, model, keeps_scores=False)[1], self._spread
        )


def has_stalled(scores: list[float], tol: float, patience: int) -> bool:
    """Whether none of the last `patience` scores beat the best before it by `tol`."""
    if len(scores) <= patience:
        return False
    best = np.maximum.accumulate(scores)
    return all(scores[i] <= best[i - 1] + tol for i in range(-patience, 0))


def _split(partition: Partition, fractions: Array, turn: float, held: bool) -> Partition:
    backend = partition.backend
    share = fractions if fractions.shape[0] == 1 else backend.xp.take(fractions, partition.codes)
    is_held = (partition.sequence(HOLDOUT_STEP) + turn) % 1.0 < share
    return replace(partition, weights=partition.weighted(backend.floats(is_held if held else ~is_held)))


def _hits(partition: Partition, model: Model) -> Array:
    backend, codes = partition.backend, partition.codes

    def hits(X: Matrix, rows: slice) -> Array:
        if partition.table:
            is_right = backend.xp.all((model.scores(X) > 0.0) == (partition.targets(rows) > 0.0), axis=0)
        else:
            is_right = class_numbers(backend, model.scores(X)) == codes[rows]
        return backend.xp.sum(partition.weighted(backend.floats(is_right), rows))

    return partition.sum_over_chunks(hits)
