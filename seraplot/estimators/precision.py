"""Whether a model fitted on float32 data can also predict in float32."""

import numpy as np

from seraplot.backend.base import Array
from seraplot.data.dataset import Dataset
from seraplot.data.partition import Partition
from seraplot.solvers.problem import EPS

_SAMPLE_ROWS = 128
# The round-off of a score must stay under this share of what the model resolves.
_HARMLESS = 1e-3


def suits_single(data: Dataset, coef: np.ndarray, intercept: np.ndarray, classifies: bool) -> bool:
    """Judged on a few rows, in the user's units. An offset in X or y makes the terms of a score large."""
    if not data.is_single or coef.dtype != np.float32:
        return False
    backend = data.backend
    samples = data.map(_sample, backend.asarray(coef.astype(float)))
    products, squares, y = (
        np.concatenate([backend.to_host(part) for part in parts], -1) for parts in zip(*samples, strict=True)
    )
    error = EPS[True] * (np.sqrt(squares.mean(axis=1)) + abs(intercept)).max()
    # Quartiles, since one far row says nothing of the precision that the others need.
    low, high = np.sort(products)[:, [len(y) // 4, 3 * len(y) // 4]].T
    spread = (high - low).max()
    residual = 1.0 if classifies else np.median(abs(y - products[0] - intercept[0]))
    return bool(error <= _HARMLESS * min(spread, max(residual, _HARMLESS * spread)))


def _sample(partition: Partition, w: Array) -> tuple[Array, Array, Array]:
    backend, count = partition.backend, min(partition.n_rows, _SAMPLE_ROWS)
    rows = backend.asarray(np.arange(count) * partition.n_rows // count)
    X = partition.source.take(rows).astype(backend.xp.float64)
    return X.scores(w), X.square_scores(w * w), backend.xp.take(partition.y, rows)
