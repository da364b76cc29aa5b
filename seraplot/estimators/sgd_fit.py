"""How both SGD models are fitted: whole, from a checkpoint, or a chunk at a time."""

import copy
import functools
from abc import abstractmethod
from dataclasses import replace
from typing import Any, Self

import numpy as np

from seraplot.backend.cpu import CPU
from seraplot.data.census import Origin, prepare
from seraplot.data.dataset import Dataset
from seraplot.estimators import resuming
from seraplot.estimators.base import LinearModel, Outcome
from seraplot.estimators.early_stopping import Holdout, has_stalled
from seraplot.estimators.history import History
from seraplot.inputs.training import Training
from seraplot.objectives.losses import Loss
from seraplot.objectives.penalty import Penalty
from seraplot.persistence import files, values
from seraplot.persistence.checkpoints import Checkpoint, checkpoint_path
from seraplot.persistence.files import Record
from seraplot.solvers.problem import rounded_objective
from seraplot.solvers.sgd import solver, stream
from seraplot.solvers.sgd.state import Options, State
from seraplot.solvers.sgd.stream import Stream

_MAY_CHANGE = ("max_iter", "tol", "device", "verbose", "output_type")


class SGD(LinearModel):
    alpha: float
    average: bool
    batch_size: int | None
    early_stopping: bool
    eta0: float
    l1_ratio: float
    n_iter_no_change: int
    penalty: str | None
    precondition: bool
    shuffle: bool
    t_: int
    tol: float | None
    validation_fraction: float
    _stream: Stream | None = None  # the state of `partial_fit`, on the host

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
        return self._train(X, y, sample_weight, functools.partial(self._run, checkpoint_id))

    @abstractmethod
    def _loss(self) -> Loss: ...

    def _penalty(self) -> Penalty:
        alpha = 0.0 if self.penalty is None else float(self.alpha)
        share = float(self.l1_ratio) if self.penalty == "elasticnet" else float(self.penalty == "l1")
        return Penalty(alpha * (1 - share), alpha * share)

    def _options(self, default_batch_size: int, seed: int) -> Options:
        size = int(self.batch_size or default_batch_size)
        return Options(
            float(self.eta0), size, seed, bool(self.shuffle), bool(self.precondition), bool(self.average)
        )

    def _prepared(self, data: Dataset, may_shift: bool) -> tuple[Dataset, Origin]:
        # Shifting X or y would change the textbook rule's steps.
        centred, l2 = may_shift and bool(self.fit_intercept and self.precondition), self._penalty().l2
        cost = 1 / l2 if l2 else 0.0
        return prepare(
            data, centre_x=centred, centre_y=centred and not self._classifies, cost=cost, cost_is_mean=True
        )

    def _identity(self, training: Training) -> dict[str, Any]:
        params = {name: value for name, value in self.get_params().items() if name not in _MAY_CHANGE}
        if isinstance(self.random_state, np.random.RandomState):  # it moves on, so the seed drawn is stored
            params["random_state"] = "a RandomState"
        if isinstance(params.get("class_weight"), dict):
            params["class_weight"] = dict(sorted(params["class_weight"].items(), key=str))
        classes = None if training.classes is None else training.classes.tolist()
        identity = {"the estimator": type(self).__name__, **params, "the classes in the y data": classes}
        return {name: values.encode(value) for name, value in identity.items()} | resuming.fingerprint(
            training.data
        )

    def _run(self, checkpoint_id: str | None, training: Training, known: dict[str, Any]) -> Outcome:
        (data, origin), backend = self._prepared(training.data, may_shift=True), training.data.backend
        options = self._options(solver.default_batch_size(data), self._seed())
        checkpoint, state, entries = None, None, None
        if checkpoint_id is not None:
            names = {"the column names of the X data": list(known.get("feature_names_in_", ()))}
            checkpoint = Checkpoint(
                checkpoint_id, self._identity(training) | (names if any(names.values()) else {})
            )
            if record := checkpoint.load():
                with files.damage_reported(checkpoint.path):
                    state, options = resuming.read_state(record, backend, options, origin)
                    entries = values.decode(record.document["attributes"]["history_"])
        holdout = None
        if self.early_stopping:
            holdout = Holdout(data, self._classifies, float(self.validation_fraction), options.seed)
            data = holdout.training
        problem, constant = solver.pose(
            data, self._loss(), self._penalty(), bool(self.fit_intercept), training.is_single
        )
        if state is None:
            is_warm = self.warm_start and self.__sklearn_is_fitted__()
            state = solver.start(
                data, problem, constant, options, self._previous_model(training, origin) if is_warm else None
            )

        history = History(type(self).__name__, "epoch", self.max_iter, self.verbose, entries)

        def attributes(state: State) -> dict[str, Any]:
            counts = {
                "n_iter_": state.epoch,
                "t_": state.epoch * data.n_rows,
                "history_": history.entries[: state.epoch],
            }
            return known | counts | self._coefficients(training, state.best, origin) | {"_stream": None}

        def save(state: State, only_if_due: bool = False) -> None:
            def record() -> Record:
                model = copy.copy(self)
                vars(model).pop("feature_names_in_", None)
                vars(model).update(attributes(state))
                return resuming.with_state(model._to_record(), backend, state, options, origin)

            if checkpoint is not None and state.epoch:
                checkpoint.save(record, state.epoch, only_if_due)

        def is_stalled() -> bool:
            scores = [entry["validation_score"] for entry in history.entries] if holdout else []
            return bool(scores) and has_stalled(scores, self.tol or 0.0, self.n_iter_no_change)

        resumed = state
        with history:
            try:
                for reached in (
                    ()
                    if is_stalled()
                    else solver.epochs(data, problem, options, state, self.max_iter, self.tol)
                ):
                    if reached.epoch > state.epoch:
                        score = {"validation_score": holdout.score(reached.best)} if holdout else {}
                        history.add(objective=float(reached.objective.sum()), **score, **data.traffic())
                    state = reached
                    if is_stalled():
                        break
                    save(state, only_if_due=True)
            except KeyboardInterrupt:
                save(state)
                raise
        if training.is_single and not data.is_single:
            # Data that needed float64 may need it in its coefficients too.
            loss = (
                rounded_objective(data, problem.loss, problem.penalty, problem.cost, state.best)
                - state.objective
            )
            training = replace(
                training, is_single=bool((loss <= 1e-3 * np.maximum(state.objective, problem.floor)).all())
            )
        if state is not resumed:
            save(state)
        if self.tol is None or state.has_converged(self.tol) or is_stalled():
            return Outcome(attributes(state))
        advice = f"within max_iter={self.max_iter} epochs. Raise max_iter or tol."
        if state.is_stuck():
            advice = (
                "before round-off ended its progress. Raise tol or alpha, or scale the largest columns down."
            )
        return Outcome(attributes(state), f"did not settle to tol={self.tol:g} {advice}")

    def _learn_chunk(self, X: Any, y: Any, sample_weight: Any, classes: np.ndarray | None) -> Self:
        if self.early_stopping:
            raise ValueError("early_stopping=True cannot be used with partial_fit, which sees each row once.")
        if self.__sklearn_is_fitted__():
            self._check_names(X)
        return self._train(X, y, sample_weight, self._step_stream, classes)

    def _step_stream(self, training: Training, known: dict[str, Any]) -> Outcome:
        (data, origin), backend = self._prepared(training.data, may_shift=False), training.data.backend
        problem = stream.pose(data, self._loss(), self._penalty(), bool(self.fit_intercept))
        if not self.__sklearn_is_fitted__():
            state = stream.start(data, problem, bool(self.precondition))
        else:
            self._check_width(data.n_columns)
            known |= {name: value for name, value in vars(self).items() if name == "feature_names_in_"}
            if self._stream is not None and self._is_own_stream():
                state = resuming.stream_on(self._stream, CPU, backend)
            else:
                model = self._previous_model(training, origin)
                state = Stream(model, model, self.t_, self.t_ / (problem.cost * data.n_rows))
        with History(type(self).__name__, "epoch", 1, self.verbose) as history:
            options = self._options(stream.default_batch_size(data, state), self._seed())
            state, objective = stream.learn(data, problem, options, state)
            history.add(objective=float(objective.sum()))
        counts = {"n_iter_": 1, "t_": state.rows_seen, "history_": history.entries}
        own = {"_stream": resuming.stream_on(state, backend, CPU)}
        return Outcome(known | counts | own | self._coefficients(training, state.average, origin))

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

    def _to_record(self) -> Record:
        record = super()._to_record()
        return record if self._stream is None else resuming.with_stream(record, self._stream)

    @classmethod
    def _from_record(cls, record: Record) -> Self:
        model = super()._from_record(record)
        model._stream = resuming.read_stream(record) if "stream" in record.document else None
        return model
