"""How both SGD models are fitted: whole, or a chunk at a time."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import numpy as np

from seraplot.backend.cpu import CPU
from seraplot.data.dataset import Dataset
from seraplot.estimators.base import LinearModel
from seraplot.estimators.history import History
from seraplot.estimators.outcome import Outcome, coefficients
from seraplot.estimators.streams import stream_on
from seraplot.inputs import dask_input
from seraplot.inputs.training import NoWeightError, Training
from seraplot.objectives.penalty import Penalty
from seraplot.solvers import stream
from seraplot.solvers.methods import minibatch
from seraplot.solvers.methods.steps import Options
from seraplot.solvers.problem import Model
from seraplot.solvers.stream import Stream


class SGD(LinearModel):
    alpha: float
    average: bool
    batch_size: int | None
    early_stopping: bool
    eta0: float
    l1_ratio: float
    loss: str
    n_iter_no_change: int
    penalty: str | None
    precondition: bool
    shuffle: bool
    t_: int
    tol: float | None
    validation_fraction: float
    _stream: Stream | None = None  # the state of `partial_fit`, on the host
    _posed: list[Any] | None = None  # `_posing` at the last fit

    def fit(self, X: Any, y: Any, checkpoint_id: str | None = None, *, sample_weight: Any = None) -> Self:
        """Solve to a proven relative gap of `tol`, or warn with the gap that was reached.

        Parameters
        ----------
        X : array, sparse matrix, data frame, memory map or Dask collection of shape (n, p)
            The rows, which need no scaling and are never changed.
        y : array-like of shape (n,) or (n, K)
            Labels of any sortable type, or real targets. K columns are K targets, or for a classifier
            K labels as 0 and 1, dense or sparse.
        checkpoint_id : str, optional
            Save the run under this name as it goes, and resume it if it exists.
        sample_weight : array-like of shape (n,), optional
            An integer weight equals repeating the row.
        """
        return self._fit(X, y, sample_weight, checkpoint_id)

    def _penalty(self) -> Penalty:
        return Penalty.named(self.penalty, self.alpha, self.l1_ratio)

    def _cost(self) -> None:
        return None

    def _own_attributes(self, rows_seen: int) -> dict[str, Any]:
        return {"t_": rows_seen, "_stream": None, "_posed": self._posing()}

    def _minibatch_options(self, data: Dataset, seed: int, batch_size: int | None) -> Options:
        return Options(
            eta0=float(self.eta0),
            batch_size=int(self.batch_size or batch_size or minibatch.default_batch_size(data)),
            seed=seed,
            shuffle=bool(self.shuffle),
            precondition=bool(self.precondition),
            average=bool(self.average),
        )

    def _learn_chunk(self, X: Any, y: Any, sample_weight: Any, classes: np.ndarray | None) -> Self:
        if self.early_stopping:
            raise ValueError("early_stopping=True cannot be used with partial_fit, which sees each row once.")
        if dask_input.is_collection(X):
            raise TypeError("partial_fit takes chunks that are in memory. Pass a Dask collection to fit.")
        if not self.__sklearn_is_fitted__():
            return self._train(X, y, sample_weight, self._step_stream, classes)
        self._check_column_names(X)
        with suppress(NoWeightError):  # rows without weight are dropped rows
            self._train(X, y, sample_weight, self._step_stream, classes)
        return self

    def _posing(self) -> list[Any]:
        """The parameters that a stream's preconditioner and step schedule were built for."""
        penalty = self._penalty()
        return [
            "softmax" if self._is_multinomial() else self.loss,
            getattr(self, "quantile" if self.loss == "quantile" else "epsilon", None),
            penalty.curvature,
            penalty.threshold,
            bool(self.fit_intercept),
            bool(self.precondition),
        ]

    def _step_stream(self, training: Training, known: dict[str, Any]) -> Outcome:
        (data, origin, _), backend = self._prepared(training.data, may_shift=False), training.data.backend
        chunk, posing = (
            stream.Chunk(data, self._loss_on(data), self._penalty(), bool(self.fit_intercept)),
            self._posing(),
        )
        seen = vars(self).get("t_", 0)  # coefficients that were set by hand have seen no rows
        if not self.__sklearn_is_fitted__():
            state = stream.start(chunk, bool(self.precondition))
        else:
            model = self._previous_model(training, origin)
            known |= {name: value for name, value in vars(self).items() if name == "feature_names_in_"}
            if posing != self._posed:  # another problem, for which the model is only a start
                state = Stream(model, model, 0, 0.0)
            elif self._stream is not None and self._is_own_stream():
                state = stream_on(self._stream, CPU, backend)
            else:
                state = Stream(model, model, seen, seen * chunk.weight / data.n_rows)
        with History(type(self).__name__, None, 1, self.verbose) as history:
            options = self._minibatch_options(data, self._seed(), stream.default_batch_size(data, state))
            state, objective = stream.learn(chunk, options, state)
            history.add({"objective": float(objective.sum()), "method": "stream", "passes": 1.0})
        counts = {"n_iter_": 1, "t_": seen + data.n_rows, "history_": history.entries}
        own = {"_stream": stream_on(state, backend, CPU), "_posed": posing}
        average = Model(1.0 * state.average.w, state.average.b)  # users may write to `coef_`
        return Outcome(known | counts | own | coefficients(backend, average, origin, training.is_single))

    def _is_own_stream(self) -> bool:
        """Whether the coefficients are still the stream's, and have not been set by hand."""
        assert self._stream is not None
        average = self._stream.average
        return np.array_equal(average.b, self._intercept) and np.array_equal(
            average.w.astype(self._coef.dtype), self._coef
        )

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if self._stream is not None:
            state["_stream"] = replace(self._stream, inverse=None)
        return state
