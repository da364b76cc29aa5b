"""Sparse rows without the columns that none of them uses, which hashing leaves by the million."""

from dataclasses import replace

import numpy as np

from seraplot.backend.base import Array
from seraplot.backend.matrix import Csr, Matrix
from seraplot.data.dataset import Dataset
from seraplot.data.partition import Partition

# Looking for unused columns is worth it from one coefficient for so many entries, and dropping them from
# this share of the columns.
_ENTRIES_PER_COEFFICIENT, _UNUSED_SHARE = 16, 0.25


def without_unused(data: Dataset) -> tuple[Dataset, np.ndarray | None]:
    """The data set on fewer columns, and their numbers. No optimum needs a coefficient for the others."""
    if not data.is_sparse or data.n_outputs * data.n_columns * _ENTRIES_PER_COEFFICIENT < data.stored:
        return data, None
    used = np.flatnonzero(data.backend.to_host(data.sum(_is_used)))
    if not 0 < len(used) <= (1 - _UNUSED_SHARE) * data.n_columns:
        return data, None
    return data.derive(_on_columns, data.backend.asarray(used)), used


def narrowed_to_used(X: Matrix, coefficients: np.ndarray) -> tuple[Matrix, Array]:
    """Rows and coefficients (K, p) on their backend that give the same scores, and copy no unused column."""
    backend = X.backend
    if not X.is_sparse or len(coefficients) == 1:
        return X, backend.asarray(coefficients)
    if 0 < X.stored < coefficients.size:
        used, places = backend.renumbered(X.array.indices, X.n_columns)
        X = Csr(backend.csr_with_columns(X.array, places, used.shape[0]), backend)
        coefficients = coefficients[:, backend.to_host(used)]
    return X, backend.asarray(np.asfortranarray(coefficients))


def _is_used(partition: Partition) -> Array:
    X = partition.source.matrix
    is_used = X.backend.xp.zeros(X.n_columns, dtype=X.backend.xp.bool)
    is_used[X.array.indices] = True
    return partition.backend.asarray(is_used)


def _on_columns(partition: Partition, used: Array) -> Partition:
    X, backend = partition.source.matrix, partition.source.matrix.backend
    places = backend.xp.zeros(X.n_columns, dtype=X.array.indices.dtype)
    places[backend.asarray(partition.backend.to_host(used))] = backend.arange(used.shape[0])
    X = Csr(backend.csr_with_columns(X.array, places[X.array.indices], used.shape[0]), backend)
    return replace(partition, source=replace(partition.source, matrix=X))
