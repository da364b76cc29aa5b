"""Rows copied to one place, as a smaller problem that the driver solves: how many, and for how long."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from seraplot.backend.base import Array, Backend
from seraplot.backend.matrix import Dense, Matrix, stacked
from seraplot.backend.memory import workspace
from seraplot.data.dataset import Dataset, LocalDataset
from seraplot.data.partition import Partition
from seraplot.data.source import Source, joined
from seraplot.data.target_table import TargetTable
from seraplot.solvers.problem import Problem

# At least this many entries of X may be gathered (keyed by Backend.accelerated), and of larger
# data this share, up to the second limit where it has to travel.
_GATHERED_ENTRIES = {False: 6_000_000, True: 2**28}
_GATHERED_SHARE, _MOST_SENT = 1 / 12, 2**25
# A sample is this share of the rows, or the second where it has to travel.
_SAMPLE_SHARE, _SENT_SHARE = 1 / 7, 1 / 25
# A sample of m rows misplaces the margin by about sqrt(p / m), so this many times that share of the rows may
# change sides. It is keyed by whether the model classifies: a tube has two margins.
_SPREAD = {True: 2.7, False: 4.2}
# A smaller working set would take as long, since calls would dominate. Keyed by Backend.accelerated.
LEAST_ROWS = {False: 1000, True: 20_000}


@dataclass(frozen=True)
class Rows:
    X: Matrix
    targets: Array  # (K, m)
    weights: Array


def dataset_of(backend: Backend, pieces: Sequence[Rows]) -> Dataset:
    X = stacked([piece.X for piece in pieces])
    if X.stored <= 2**20:  # so small that float64 is as fast
        X = X.astype(backend.xp.float64)
    t, weights = (
        joined(backend, [getattr(piece, name) for piece in pieces]) for name in ("targets", "weights")
    )
    table = TargetTable(Dense(backend.packed(t).T, backend), holds_labels=False) if t.shape[0] > 1 else None
    return LocalDataset(Partition(Source(X, backend, X.dtype), t[0, :], weights, table=table))


def gatherable_rows(data: Dataset) -> float:
    share = data.stored * _GATHERED_SHARE
    entries = max(
        _GATHERED_ENTRIES[data.backend.accelerated], share if len(data.sizes) == 1 else min(share, _MOST_SENT)
    )
    return data.n_rows * min(1.0, min(entries, workspace() / 48) / max(1, data.stored))


def sample_rows(data: Dataset) -> float:
    return min((_SAMPLE_SHARE if len(data.sizes) == 1 else _SENT_SHARE) * data.n_rows, gatherable_rows(data))


def working_rows(problem: Problem) -> int:
    """How many rows may change sides between a sample's solution and the optimum."""
    data = problem.data
    share = _SPREAD[problem.loss.classifies] * math.sqrt((data.n_columns + 1) / max(1.0, sample_rows(data)))
    return min(data.n_rows, max(int(share * data.n_rows), LEAST_ROWS[data.backend.accelerated]))
