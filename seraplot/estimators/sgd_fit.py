"""How both SGD models are fitted: whole, or a chunk at a time."""

from abc import abstractmethod
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import numpy as np

from seraplot.backend.cpu import CPU
from seraplot.data.census import Origin, prepare
from seraplot.data.dataset import Dataset
from seraplot.estimators import resuming
from seraplot.estimators.base import LinearModel, Outcome, coefficients
from seraplot.estimators.history import History
from seraplot.estimators.sgd_run import Run
from seraplot.inputs import dask_input
from seraplot.inputs.training import NoWeightError, Training
from seraplot.objectives.losses import Loss
from seraplot.objectives.penalty import Penalty
from seraplot.persistence.checkpoints import checkpoint_path
from seraplot.solvers.sgd import stream
from seraplot.solvers.sgd.state import Options
from seraplot.solvers.sgd.stream import Stream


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
        """Run epochs until the objective has settled, or warn after `max_iter`.

        Parameters
        ----------
        X : array, sparse matrix, data frame, memory map or Dask collection of shape (n, p)
            The rows, which need no scaling and are never changed.
        y : array-like of shape (n,)
            Labels of any sortable type, or real targets.
        checkpoint_id : str, optional
            Save the run under this name as it goes, and resume it if it exists.
        sample_weight : array-like of shape (n,), optional
            An integer weight equals repeating the row.
        """
        if checkpoint_id is not None:
            checkpoint_path(checkpoint_id)
        return self._train(X, y, sample_weight, lambda *data: Run(self, checkpoint_id, *data).finish())

    @abstractmethod
    def _loss(self) -> Loss: ...

    def _penalty(self) -> Penalty:
        alpha = 0.0 if self.penalty is None else float(self.alpha)
        share = float(self.l1_ratio) if self.penalty == "elasticnet" else float(self.penalty == "l1")
        return Penalty(alpha * (1 - share), alpha * share)

    def _options(self, default_batch_size: int) -> Options:
        size = int(self.batch_size or default_batch_size)
        return Options(
            float(self.eta0),
            size,
            self._seed(),
            bool(self.shuffle),
            bool(self.precondition),
            bool(self.average),
        )

    def _prepared(self, data: Dataset, may_shift: bool) -> tuple[Dataset, Origin]:
        # Shifting X or y would change the textbook rule's steps.
        centred, l2 = may_shift and bool(self.fit_intercept and self.precondition), self._penalty().l2
        cost = 1 / l2 if l2 else 0.0
        return prepare(
            data, centre_x=centred, centre_y=centred and not self._classifies, cost=cost, cost_is_mean=True
        )

    def _learn_chunk(self, X: Any, y: Any, sample_weight: Any, classes: np.ndarray | None) -> Self:
        if self.early_stopping:
            raise ValueError("early_stopping=True cannot be used with partial_fit, which sees each row once.")
        if dask_input.is_collection(X):
            raise TypeError("partial_fit takes chunks that are in memory. Pass a Dask collection to fit.")
        if not self.__sklearn_is_fitted__():
            return self._train(X, y, sample_weight, self._step_stream, classes)
        self._scorer(X)  # which checks the column names
        with suppress(NoWeightError):  # rows without weight are dropped rows
            self._train(X, y, sample_weight, self._step_stream, classes)
        return self

    def _posing(self) -> list[Any]:
        """The parameters that a stream's metric and step schedule were built for."""
        penalty = self._penalty()
        return [
            self.loss,
            getattr(self, "epsilon", None),
            penalty.l2,
            penalty.l1,
            bool(self.fit_intercept),
            bool(self.precondition),
        ]

    def _step_stream(self, training: Training, known: dict[str, Any]) -> Outcome:
        (data, origin), backend = self._prepared(training.data, may_shift=False), training.data.backend
        problem, posing = (
            stream.pose(data, self._loss(), self._penalty(), bool(self.fit_intercept)),
            self._posing(),
        )
        seen = vars(self).get("t_", 0)  # coefficients that were set by hand have seen no rows
        if not self.__sklearn_is_fitted__():
            state = stream.start(data, problem, bool(self.precondition))
        else:
            model = self._previous_model(training, origin)
            known |= {name: value for name, value in vars(self).items() if name == "feature_names_in_"}
            if posing != self._posed:  # another problem, for which the model is only a start
                state = Stream(model, model, 0, 0.0)
            elif self._stream is not None and self._is_own_stream():
                state = resuming.stream_on(self._stream, CPU, backend)
            else:
                state = Stream(model, model, seen, seen / (problem.cost * data.n_rows))
        with History(type(self).__name__, "epoch", 1, self.verbose) as history:
            options = self._options(stream.default_batch_size(data, state))
            state, objective = stream.learn(data, problem, options, state)
            history.add(objective=float(objective.sum()))
        counts = {"n_iter_": 1, "t_": seen + data.n_rows, "history_": history.entries}
        own = {"_stream": resuming.stream_on(state, backend, CPU), "_posed": posing}
        return Outcome(known | counts | own | coefficients(training, state.average, origin))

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
            state["_stream"] = replace(self._stream, metric=None)
        return state
