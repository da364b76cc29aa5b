"""A weighted sample of the rows, whose solution tells where the margin lies."""

import numpy as np

from seraplot.backend.base import Array
from seraplot.backend.matrix import Matrix, stacked
from seraplot.data.dataset import Dataset, LocalDataset
from seraplot.data.partition import Partition
from seraplot.data.source import Source
from seraplot.solvers.problem import Baseline


def sample(data: Dataset, constant: Baseline, classifies: bool, size: int) -> Dataset | None:
    """About `size` rows in one place, weighted to stand for all. Half are spread evenly over the classes."""
    backend, xp = data.backend, data.backend.xp
    rates = None
    if classifies:
        shares = (1 + constant.mean) / 2
        shares = np.concatenate([1 - shares, shares]) if data.n_outputs == 1 else shares
        rates = backend.asarray(0.5 + 0.5 / (len(shares) * np.maximum(shares, 1e-300)))
    pieces = [piece for piece in data.map(_draw, size / constant.weight, rates) if piece is not None]
    if not pieces:
        return None
    matrices, ys, weights = zip(*pieces, strict=True)
    X = stacked(matrices)
    return LocalDataset(
        Partition(Source(X, backend, X.dtype), xp.concat(ys), xp.concat(weights), data.n_outputs)
    )


def _draw(partition: Partition, rate: float, class_rates: Array) -> tuple[Matrix, Array, Array] | None:
    backend, xp = partition.backend, partition.backend.xp
    rates = backend.zeros(partition.n_rows) + rate
    if class_rates is not None:
        rates *= xp.take(class_rates, partition.codes)
    rows = backend.where_true(partition.lottery < partition.weighted(rates))
    if not rows.shape[0]:
        return None
    weights = xp.maximum(1.0 / xp.take(rates, rows), partition.row_weights(rows=rows))
    return partition.source.take(rows), xp.take(partition.y, rows), weights
