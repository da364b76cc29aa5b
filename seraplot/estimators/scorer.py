"""Predictions of fitted coefficients, wherever X lies."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from seraplot.backend import memory
from seraplot.backend.base import Array, Backend
from seraplot.backend.interchange import locate
from seraplot.backend.matrix import Matrix
from seraplot.data.conditioning import check_values
from seraplot.data.source import Source
from seraplot.estimators.stream_coefficients import Coefficients, for_rows
from seraplot.inputs import dask_input
from seraplot.inputs.features import Features, read_features

# Turns scores (K, m) on a backend into predictions, which may be NumPy whatever the backend.
Finish: TypeAlias = Callable[[Backend, Array], Array]


def class_numbers(backend: Backend, scores: Array) -> Array:
    xp = backend.xp
    return xp.astype(scores[0, :] > 0.0, xp.int64) if scores.shape[0] == 1 else xp.argmax(scores, axis=0)


def mean_r2(errors: np.ndarray, spreads: np.ndarray) -> float:
    """From each target's squared error and its scatter."""
    return float(np.where(spreads > 0, 1 - errors / np.where(spreads > 0, spreads, 1.0), errors == 0).mean())


@dataclass(frozen=True)
class Scorer:
    name: str  # of the model, for messages
    coef: Coefficients  # (K, p)
    intercept: np.ndarray  # (K,)
    is_single: bool  # whether float32 is precise enough for its scores

    def check_width(self, n_columns: int) -> None:
        if n_columns != (expected := self.coef.shape[1]):
            raise ValueError(
                f"X has {n_columns} features, but {self.name} is expecting {expected} features as input."
            )

    def in_place(self, X: Any, finish: Finish) -> Any:
        """Predictions in the library and on the device of X, if they are numbers."""
        features = read_features(X)
        result = self._predictions(features, finish)
        return (
            result
            if isinstance(result, np.ndarray) and result.dtype.kind not in "biuf"
            else features.give_back(result)
        )

    def on_host(self, X: Any, finish: Finish) -> np.ndarray:
        features = read_features(X)
        result = self._predictions(features, finish)
        return result if isinstance(result, np.ndarray) else features.matrix.backend.to_host(result)

    def lazily(self, X: Any, finish: Finish) -> Any:
        """Predictions for a Dask collection, as a Dask array."""
        if (X := dask_input.whole_rows(X)).ndim == 2:
            self.check_width(X.shape[1])
        is_single = self.is_single and getattr(X, "dtype", None) in (np.float32, np.float16)
        chunk = locate(X._meta)
        with (backend := chunk.backend).active():
            empty = finish(backend, backend.asarray(np.zeros((len(self.coef), 0), "f" if is_single else "d")))
        return dask_input.map_rows(X, functools.partial(self.in_place, finish=finish), empty)

    def _predictions(self, features: Features, finish: Finish) -> Array:
        backend, xp = features.matrix.backend, features.matrix.backend.xp
        self.check_width(features.matrix.n_columns)
        is_single = features.is_single and self.is_single
        dtype = xp.float32 if is_single else xp.float64
        with backend.active(), memory.budget(memory.prediction_workspace(backend)):
            matrix, w = for_rows(features.matrix, self.coef)
            w, b = xp.astype(w, dtype, copy=False), backend.asarray(self.intercept)[:, None]

            def predict(chunk: Matrix, _: slice) -> Array:
                scores = chunk.scores(w, b)
                scores = xp.astype(scores, xp.float32) if is_single else scores
                # NaN or infinity in X always shows in the scores.
                return finish(backend, scores) if bool(xp.all(xp.isfinite(scores))) else None

            pieces = Source(matrix, backend, dtype).over_chunks(predict, len(self.coef))
            if any(piece is None for piece in pieces):
                check_values(Source(features.matrix, backend, dtype))
                raise ValueError("X holds values so large that their scores overflow. Rescale it.")
            if len(pieces) == 1:
                return pieces[0]
            return np.concatenate(pieces) if isinstance(pieces[0], np.ndarray) else xp.concat(pieces)
