"""How both SGD models are fitted: whole, or a chunk at a time."""

from contextlib import suppress
from typing import Any, Self

import numpy as np

from seraplot.data.conditioning import check_values, widened
from seraplot.data.dataset import Dataset
from seraplot.data.partition import total_weight
from seraplot.estimators.base import LinearModel
from seraplot.estimators.history import History
from seraplot.estimators.outcome import Outcome
from seraplot.estimators.stream_coefficients import StreamCoefficients, as_array
from seraplot.estimators.streams import read_stream, stream_record
from seraplot.inputs import dask_input
from seraplot.inputs.training import NoWeightError, Training
from seraplot.objectives.losses import Loss
from seraplot.objectives.penalty import Penalty
from seraplot.solvers.methods import minibatch
from seraplot.solvers.methods.resident import only_partition
from seraplot.solvers.methods.steps import Options
from seraplot.solvers.problem import Model
from seraplot.solvers.streams import starts
from seraplot.solvers.streams.learning import Learner, default_batch_size
from seraplot.solvers.streams.plain import learn_plainly
from seraplot.solvers.streams.stream import Stream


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
        data, fitted, fit_intercept = training.data, vars(self), bool(self.fit_intercept)
        partition, loss, posing = only_partition(data), self._loss_on(data), self._posing()
        check_values(partition.source)
        stream, partition = self._stream_for(training, loss, posing), widened(partition)
        stream.is_averaged, stream.penalty = bool(self.average), self._penalty()
        measured = stream.hessian.rows
        with History(type(self).__name__, None, 1, self.verbose) as history:
            if self.precondition:
                options = self._minibatch_options(data, self._seed(), default_batch_size(stream, partition))
                objective = Learner(stream, loss, fit_intercept, options).learn(partition)
            else:
                options = self._minibatch_options(data, self._seed(), None)
                objective = learn_plainly(stream, partition, loss, fit_intercept, options)
            history.add({"objective": objective, "method": "stream", "passes": 1.0})
        is_single = training.is_single and stream.fits_single()
        own: dict[str, Any] = {"_coef": StreamCoefficients(stream, np.float32 if is_single else np.float64)}
        own |= {"_intercept": stream.intercept(), "_stream": stream, "_posed": posing}
        # Coefficients that were set by hand have seen no rows.
        own |= {"n_iter_": 1, "t_": fitted.get("t_", 0) + partition.n_rows, "history_": history.entries}
        kept = ["feature_names_in_"] * self.__sklearn_is_fitted__()
        kept += ["_scores_in_single"] * (is_single and 0 < measured == stream.hessian.rows)
        return Outcome(known | own | {name: fitted[name] for name in kept if name in fitted})

    def _stream_for(self, training: Training, loss: Loss, posing: list[Any]) -> Stream:
        """The stream that the chunk goes on with. The model is not changed."""
        data, penalty = training.data, self._penalty()
        slot_type = starts.slot_type(data) if self.precondition else None
        if not self.__sklearn_is_fitted__():
            is_level = self.fit_intercept and self.precondition  # the textbook rule starts from zero
            b = starts.first_intercept(data, loss) if is_level else np.zeros(data.n_outputs)
            return Stream.from_zero(b, data.n_columns, penalty, slot_type)
        self._check_continuation(training)
        is_same = posing == self._posed  # for another problem, the model is only a start
        if not (stream := self._own_stream() if is_same else None):
            model = Model(as_array(self._coef), self._own_scorer().intercept * self.fit_intercept)
            stream = Stream.starting_at(model, penalty, slot_type)
            if is_same and (seen := vars(self).get("t_", 0)):
                stream.unit = data.sum(total_weight) / data.n_rows
                stream.rows_seen, stream.weight_seen = seen, seen * stream.unit
                stream.memory = stream.weight_seen / vars(self).get("n_iter_", 1)
        old, new = self._classes, training.classes
        if old is not None and new is not None and len(old) < len(new):
            return starts.with_classes(
                stream, np.searchsorted(new, old), len(new), loss, bool(self.fit_intercept)
            )
        self._check_rows_of_coef(data.n_outputs)
        return stream

    def _own_stream(self) -> Stream | None:
        """The stream, unless coefficients have since been set by hand or written to."""
        stream, coef = self._stream, self._coef
        if stream is None or stream.intercept().tolist() != self._intercept.tolist():
            return None
        is_own = isinstance(coef, StreamCoefficients) or np.array_equal(stream.coefficients(coef.dtype), coef)
        return stream if is_own else None

    def __getstate__(self) -> dict[str, Any]:
        """A stream is stored as in a file, and in place of its own coefficients."""
        state = dict(super().__getstate__())
        if self._stream is not None:
            state["_stream"] = stream_record(self._stream)
            state["_coef"] = np.dtype(self._coef.dtype) if self._own_stream() else as_array(self._coef)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if state.get("_stream"):
            self._stream = read_stream(state["_stream"])
            if isinstance(state["_coef"], np.dtype):
                self._coef = StreamCoefficients(self._stream, state["_coef"])
