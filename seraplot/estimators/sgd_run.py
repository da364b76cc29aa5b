"""One call of `fit` on an SGD model: its epochs, with their history, checkpoints and early stopping."""

from dataclasses import replace
from typing import Any

import numpy as np

from seraplot.data.census import widened
from seraplot.estimators import records, resuming
from seraplot.estimators.base import Outcome, coefficients
from seraplot.estimators.early_stopping import Holdout, has_stalled
from seraplot.estimators.history import History
from seraplot.inputs.training import Training
from seraplot.persistence import files, values
from seraplot.persistence.checkpoints import Checkpoint
from seraplot.persistence.files import Record
from seraplot.solvers.problem import rounded_objective
from seraplot.solvers.sgd import minibatch, solver

_MAY_CHANGE = ("max_iter", "tol", "device", "verbose", "output_type")
# Coefficients stay float64 if rounding them would add this share to the objective.
_ROUNDING_LIMIT = 1e-3


class Run:
    """`model` is the estimator, which is only read. `known` are the attributes that the data gives it."""

    def __init__(
        self, model: Any, checkpoint_id: str | None, training: Training, known: dict[str, Any]
    ) -> None:
        self.model, self.training, self.known = model, training, known
        data, self.origin = model._prepared(training.data, may_shift=True)
        self.options = model._options(minibatch.default_batch_size(data))
        self.checkpoint = None if checkpoint_id is None else Checkpoint(checkpoint_id, self._identity())
        state, entries = None, None
        if self.checkpoint and (record := self.checkpoint.load()):
            with files.damage_reported(self.checkpoint.path):
                state, self.options = resuming.read_state(record, data.backend, self.options, self.origin)
                entries = values.decode(record.document["attributes"]["history_"])
        self.holdout = None
        if model.early_stopping:
            self.holdout = Holdout(
                data, model._classifies, float(model.validation_fraction), self.options.seed
            )
        self.data = data = self.holdout.training if self.holdout else data
        self.problem, constant = solver.pose(
            data, model._loss(), model._penalty(), bool(model.fit_intercept), training.is_single
        )
        if state is None:
            warm = model._previous_model(training, self.origin) if model._is_warm() else None
            state = solver.start(data, self.problem, constant, self.options, warm)
        self.state, self.history = (
            state,
            History(type(model).__name__, "epoch", model.max_iter, model.verbose, entries),
        )

    def finish(self) -> Outcome:
        model, first = self.model, self.state
        with self.history:
            try:
                self._run_epochs()
            except KeyboardInterrupt:
                self._save()
                raise
        state, problem = self.state, self.problem
        if self.training.is_single and (state.is_widened or not self.data.is_single):
            wide = self.data.derive(widened)
            rise = (
                rounded_objective(wide, problem.loss, problem.penalty, problem.cost, state.best)
                - state.objective
            )
            is_harmless = (rise <= _ROUNDING_LIMIT * np.maximum(state.objective, problem.floor)).all()
            self.training = replace(self.training, is_single=bool(is_harmless))
        if state is not first:
            self._save()
        if model.tol is None or state.has_converged(model.tol) or self._has_stalled():
            return Outcome(self._attributes())
        advice = f"within max_iter={model.max_iter} epochs. Raise max_iter or tol."
        if state.is_stuck():
            advice = "before round-off ended its progress. Raise tol or alpha, or scale large columns down."
        return Outcome(self._attributes(), f"did not settle to tol={model.tol:g} {advice}")

    def _run_epochs(self) -> None:
        states = solver.epochs(
            self.data, self.problem, self.options, self.state, self.model.max_iter, self.model.tol
        )
        while not self._has_stalled() and (state := next(states, None)):
            if state.epoch > self.state.epoch:
                score = {"validation_score": self.holdout.score(state.best)} if self.holdout else {}
                self.history.add(objective=float(state.objective.sum()), **score, **self.data.traffic())
            self.state = state
            self._save(only_if_due=True)

    def _has_stalled(self) -> bool:
        if not self.holdout:
            return False
        scores = [entry["validation_score"] for entry in self.history.entries]
        return has_stalled(scores, self.model.tol or 0.0, self.model.n_iter_no_change)

    def _attributes(self) -> dict[str, Any]:
        epoch, own = self.state.epoch, coefficients(self.training, self.state.best, self.origin)
        # Ctrl-C can fall between an epoch's entry and its state.
        counts = {"n_iter_": epoch, "t_": epoch * self.data.n_rows, "history_": self.history.entries[:epoch]}
        return self.known | counts | own | {"_stream": None, "_posed": self.model._posing()}

    def _save(self, only_if_due: bool = False) -> None:
        if self.checkpoint and self.state.epoch:
            self.checkpoint.save(self._record, self.state.epoch, only_if_due)

    def _record(self) -> Record:
        record = records.to_record(self.model, self._attributes())
        return resuming.with_state(record, self.data.backend, self.state, self.options, self.origin)

    def _identity(self) -> dict[str, Any]:
        """What may not change between the calls of one run, by the names that an error gives."""
        params, classes = self.model.get_params(), self.training.classes
        named: dict[str, Any] = {"the estimator": type(self.model).__name__}
        named |= {name: value for name, value in params.items() if name not in _MAY_CHANGE}
        # A generator moves on with each call, so the checkpoint stores the seed that was drawn.
        if isinstance(params["random_state"], np.random.RandomState):
            named["random_state"] = "a RandomState"
        if isinstance(params.get("class_weight"), dict):
            named["class_weight"] = dict(sorted(params["class_weight"].items(), key=str))
        if "feature_names_in_" in self.known:
            named["the list of column names in the X data"] = self.known["feature_names_in_"].tolist()
        if classes is not None:
            named["the list of classes in the y data"] = (
                classes if classes.dtype.hasobject else classes.astype(str)
            ).tolist()
        return {name: values.encode(value) for name, value in named.items()} | resuming.fingerprint(
            self.training.data
        )
