"""Whether a model fitted on float32 data can also predict in float32."""

import numpy as np

from seraplot.backend.base import Array
from seraplot.backend.matrix import Matrix, stacked
from seraplot.data.dataset import Dataset
from seraplot.data.partition import Partition
from seraplot.data.source import joined
from seraplot.estimators.stream_coefficients import Coefficients, for_rows
from seraplot.solvers.problem import EPS

_SAMPLE_ROWS = 128
# The round-off of a score must stay under this share of what the model resolves.
_HARMLESS = 1e-3


def suits_single(data: Dataset, coef: Coefficients, intercept: np.ndarray, classifies: bool) -> bool:
    """Judged on a few rows, in the user's units. An offset in X or y makes the terms of a score large."""
    if not data.is_single or coef.dtype != np.float32:
        return False
    backend = data.backend
    pieces, targets = zip(*data.map(_sample, classifies), strict=True)
    X, w = for_rows(stacked(pieces).astype(backend.xp.float64), coef)
    w = backend.floats(w)
    products, squares = backend.read(X.scores(w), X.square_scores(w * w))
    error = EPS[True] * (np.sqrt(squares.mean(axis=1)) + abs(intercept))
    # Quartiles, since one far row says nothing of the precision that the others need.
    low, high = np.sort(products)[:, [X.n_rows // 4, 3 * X.n_rows // 4]].T
    spread, residual = (high - low).max(), np.ones(1)  # classes are compared with each other, in one unit
    if not classifies:
        y = backend.to_host(joined(backend, list(targets)))
        spread, residual = high - low, np.median(abs(y - products - intercept[:, None]), axis=1)
    return bool((error <= _HARMLESS * np.minimum(spread, np.maximum(residual, _HARMLESS * spread))).all())


def _sample(partition: Partition, classifies: bool) -> tuple[Matrix, Array]:
    rows = partition.spaced_rows(_SAMPLE_ROWS)
    return partition.source.take(rows), None if classifies else partition.targets(rows)
