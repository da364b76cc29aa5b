"""One call of `fit`: the driver's iterations, with their history, checkpoints and early stopping."""

from dataclasses import replace
from typing import Any

import numpy as np

from seraplot.estimators import checkpointing, records
from seraplot.estimators.early_stopping import Holdout, has_stalled
from seraplot.estimators.history import History
from seraplot.estimators.outcome import Outcome, coefficients, shortfall
from seraplot.inputs.training import Training
from seraplot.persistence import files, values
from seraplot.persistence.checkpoints import Checkpoint
from seraplot.persistence.files import Record
from seraplot.solvers.certificate import certify
from seraplot.solvers.driver import Driver, Status
from seraplot.solvers.groups import Run
from seraplot.solvers.method import Plan
from seraplot.solvers.plan import plan_for
from seraplot.solvers.problem import Model, constant_model, pose


class Fit:
    """`model` is the estimator, which is only read. `known` are the attributes that the data gives it."""

    def __init__(
        self, model: Any, checkpoint_id: str | None, plan: Plan, training: Training, known: dict[str, Any]
    ) -> None:
        self.model, self.training, self.known = model, training, known
        data, self.origin, row_length = model._prepared(training.data, may_shift=True)
        self.checkpoint, record = None, None
        if checkpoint_id is not None:
            self.checkpoint = Checkpoint(checkpoint_id, checkpointing.identity(model, training, known))
            record = self.checkpoint.load()
        seed, batch_size, entries = model._seed(), None, None
        if self.checkpoint and record:
            with files.damage_reported(self.checkpoint.path):
                seed, batch_size = (record.document["checkpoint"][name] for name in ("seed", "batch_size"))
                entries = values.decode(record.document["attributes"]["history_"])
        self.options = model._minibatch_options(data, seed, batch_size)
        self.holdout = None
        if getattr(model, "early_stopping", False):
            self.holdout = Holdout(
                data, model._classifies, training.is_multilabel, float(model.validation_fraction), seed
            )
        problem = pose(
            self.holdout.training if self.holdout else data,
            model._loss_on(data),
            model._penalty(),
            cost=model._cost(),
            fit_intercept=bool(model.fit_intercept),
            is_single=training.is_single,
            row_length=row_length,
            seed=seed,
        )
        self.driver = Driver(
            problem, plan or plan_for(problem, self.options, model.tol is not None), float(model.tol or 0)
        )
        if self.checkpoint and record:
            with files.damage_reported(self.checkpoint.path):
                self.run = checkpointing.read_run(record, self.driver, self.origin)
        else:
            self.run = self._first_run()
        self.history = History(type(model).__name__, model.tol, int(model.max_iter), model.verbose, entries)

    def finish(self) -> Outcome:
        first = self.run
        with self.history:
            try:
                self._iterate()
            except KeyboardInterrupt:
                self._save()
                raise
        if self.run is not first:
            self._save()
        attributes = self._attributes(may_round=True)
        if self.model.tol is None or self._has_stalled():
            return Outcome(attributes)
        return Outcome(
            attributes, shortfall(self.model, self.driver.status(self.run), attributes["dual_gap_"])
        )

    def _first_run(self) -> Run:
        driver, problem = self.driver, self.driver.problem
        warm = self.model._previous_model(self.training, self.origin) if self.model._is_warm() else None
        if self.options and not self.options.precondition:  # the textbook rule starts from zero
            zero = constant_model(problem.data, np.zeros(problem.data.n_outputs))
            return driver.start(warm or zero, is_cold=True)
        return driver.warm(warm)

    def _iterate(self) -> None:
        model, runs = self.model, self.driver.iterations(self.run)
        while self.run.iteration < model.max_iter and not self._has_stalled() and (run := next(runs, None)):
            self._record_iteration(run)
            self._save(only_if_due=True)
        # Without a tol, every iteration is counted though none is left to do. A fit has at least one.
        if self.driver.status(self.run) is not Status.RUNNING:
            while self.run.iteration < (model.max_iter if model.tol is None else 1):
                self._record_iteration(replace(self.run, iteration=self.run.iteration + 1, method="none"))

    def _record_iteration(self, run: Run) -> None:
        if run.method == "none" and self.history.entries and "gap" in self.history.entries[-1]:
            figures = self.history.entries[-1] | {"method": run.method}
        else:
            problem = self.driver.problem
            figures = {
                "objective": float(run.vector(lambda group: group.objective).sum()),
                "gap": float(self.driver.gap(run).max()),
                "method": run.method,
                "passes": run.passes,
                **problem.data.traffic(),
            }
            if self.holdout:
                figures["validation_score"] = self.holdout.score(run.result(problem.backend).best)
        self.history.add(figures)
        self.run = run

    def _has_stalled(self) -> bool:
        if not self.holdout or self.model.tol is None:
            return False
        scores = [entry["validation_score"] for entry in self.history.entries]
        return has_stalled(scores, self.model.tol, self.model.n_iter_no_change)

    def _attributes(self, may_round: bool = False) -> dict[str, Any]:
        problem, run = self.driver.problem, self.run
        best, gaps = run.result(problem.backend).best, self.driver.gap(run)
        is_single = problem.data.is_single and not any(group.is_widened for group in run.groups)
        # Ctrl-C can fall between an iteration's entry and its run.
        entries = self.history.entries[: run.iteration]
        if may_round and self.training.is_single and not is_single:
            # Data that needed float64 may need it in its coefficients too, for the gap to hold.
            rounded = gaps + self._cost_of_rounding(best)
            if is_single := bool(rounded.max() <= max(self.driver.tol, 1.01 * gaps.max())):
                gaps, entries = rounded, [*entries[:-1], entries[-1] | {"gap": float(rounded.max())}]
        counts = {"n_iter_": run.iteration, "history_": entries, "dual_gap_": float(gaps.max())}
        own = coefficients(problem.backend, best, self.origin, is_single)
        return self.known | counts | own | self.model._own_attributes(run.iteration * problem.data.n_rows)

    def _cost_of_rounding(self, model: Model) -> np.ndarray:
        """The relative rise in each objective when w is rounded to float32."""
        problem, objective = self.driver.problem.widened(), self.run.vector(lambda group: group.objective)
        xp = problem.backend.xp
        rounded = Model(problem.backend.floats(xp.astype(model.w, xp.float32)), model.b)
        return np.maximum(certify(problem, rounded).objective - objective, 0.0) / problem.scale(objective)

    def _save(self, only_if_due: bool = False) -> None:
        if self.checkpoint and self.run.iteration:
            self.checkpoint.save(self._record, self.run.iteration, only_if_due)

    def _record(self) -> Record:
        record = records.to_record(self.model, self._attributes())
        batch_size = self.options and self.options.batch_size
        return checkpointing.with_run(record, self.driver, self.run, self.origin, batch_size)
