"""Where a stream begins: from nothing, from a given model, or from itself with more classes."""

import math
from typing import Any

import numpy as np

from seraplot.data.dataset import Dataset
from seraplot.objectives.losses import Loss
from seraplot.solvers.problem import Model, baseline
from seraplot.solvers.streams.stream import Stream

# Sparse rows are wide from so many columns, and so many for each entry of a row.
_WIDE_COLUMNS, _WIDE_RATIO = 128, 8


def slot_type(data: Dataset) -> Any:
    """What a stream of such rows keeps in its slots, or None if it needs none."""
    if data.is_sparse and data.n_columns > max(_WIDE_COLUMNS, _WIDE_RATIO * data.stored / data.n_rows):
        return np.float32 if data.is_single else np.float64
    return None


def first_intercept(data: Dataset, loss: Loss) -> np.ndarray:
    """The first chunk's constant model, with one more row of each side: a few say little of the odds."""
    mean = baseline(data, loss, False).mean
    return loss.constant(mean * (data.n_rows / (data.n_rows + 2) if loss.classifies else 1.0))


def with_classes(stream: Stream, places: np.ndarray, count: int, loss: Loss, fit_intercept: bool) -> Stream:
    """Of `count` classes, where the old ones have these `places`. A new one is as rare as one row so far."""
    is_binary, rows = len(places) == 2, stream.age + len(places)
    level = (
        -math.log(rows) if loss.is_joint else float(loss.constant(np.array(2 / rows - 1)))
    ) * fit_intercept
    sources = np.full(count, -1)
    sources[places] = 0 if is_binary else np.arange(len(places))

    def extended(old: np.ndarray, rest: float) -> np.ndarray:
        if is_binary:  # one score told the two apart
            old = np.concatenate([-old, old]) * (0.5 if loss.is_joint else 1.0)
        new = np.empty((count, *old.shape[1:]), old.dtype, order="F" if stream.slots else "C")
        new[:] = (old.mean(axis=0) if loss.is_joint else 0.0) + rest
        new[places] = old
        return new

    return stream.on_outputs(lambda old: Model(extended(old.w, 0.0), extended(old.b, level)), sources)
