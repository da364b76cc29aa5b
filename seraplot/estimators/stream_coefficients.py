"""A stream's coefficients, which take as long to write out as the model is wide, and so wait until needed."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from seraplot.backend.base import Array
from seraplot.backend.matrix import Matrix
from seraplot.data.columns import narrowed_to_used
from seraplot.solvers.streams.stream import Stream


@dataclass(frozen=True)
class StreamCoefficients:
    stream: Stream
    dtype: Any

    def __len__(self) -> int:
        return self.shape[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self.whole,)  # all that another process needs to predict

    @property
    def shape(self) -> tuple[int, int]:
        return self.stream.shape

    @functools.cached_property
    def whole(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self.stream.coefficients(self.dtype)


Coefficients = np.ndarray | StreamCoefficients


def as_array(coef: Coefficients) -> np.ndarray:
    return coef if isinstance(coef, np.ndarray) else coef.whole


def for_rows(X: Matrix, coef: Coefficients) -> tuple[Matrix, Array]:
    """Rows and coefficients on their backend that give the same scores, at a cost that follows the rows."""
    is_few = X.is_sparse and X.stored < X.n_columns
    if is_few and isinstance(coef, StreamCoefficients) and "whole" not in vars(coef) and coef.stream.slots:
        X, columns = coef.stream.slots.narrowed(X)
        return X, X.backend.asarray(coef.stream.coefficients(coef.dtype, columns))
    return narrowed_to_used(X, as_array(coef))
