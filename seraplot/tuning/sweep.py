"""One call of `PathCV.fit`: the values in turn, their scores, the checkpoint and the last fit."""

import contextlib
import time
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from seraplot.backend.matrix import summed
from seraplot.data.conditioning import MAX_MAGNITUDE
from seraplot.estimators import checkpointing
from seraplot.estimators.fitting import Fit
from seraplot.estimators.outcome import Outcome, coefficients, shortfall
from seraplot.inputs.training import Training, class_weighted
from seraplot.objectives.penalty import Penalty
from seraplot.persistence import files
from seraplot.persistence import values as json_values
from seraplot.persistence.checkpoints import Checkpoint, checkpoint_path
from seraplot.persistence.files import Record
from seraplot.solvers.problem import Model, Problem, pose
from seraplot.tuning import grid, records
from seraplot.tuning.fits import PathFits
from seraplot.tuning.folds import Fold, fingerprint, fold_of, for_scikit_learn, splits_of
from seraplot.tuning.interpolation import Solution
from seraplot.tuning.results import Path, Point, best_index, cv_results, guiding_metric
from seraplot.tuning.scores import ByScorer, InPlace, own_metrics

# So many coefficients are followed along the path.
_FOLLOWED = 2000
# On a CPU a free grid looks at its scores at least this often, to see whether they have fallen.
_WATCHED_VALUES = 4


class Sweep:
    """`search` is the PathCV, which is only read. `model` is a clone of its estimator, for the last fit."""

    def __init__(
        self, search: Any, model: Any, scorer: Any, arguments: dict[str, Any], checkpoint_id: str | None
    ) -> None:
        self.search, self.model, self.scorer, self.arguments = search, model, scorer, arguments
        self.checkpoint_id, self.name = checkpoint_id, search._parameter()
        self.refit_time = 0.0
        self.checkpoint: Checkpoint | None = None

    def __call__(self, training: Training, known: dict[str, Any]) -> Outcome:
        search, model, self.training, self.known = self.search, self.model, training, known
        X, y, groups = self.arguments["X"], for_scikit_learn(self.arguments["y"]), self.arguments["groups"]
        splits = splits_of(search.cv, X, y, groups, training.data.n_rows, model._classifies)
        given = None if search.values is None else sorted(set(search._values()), reverse=self.name == "alpha")
        weakest = clone(model).set_params(**({self.name: given[-1]} if given else {}))
        self.data, self.origin, self.row_length = weakest._prepared(training.data, may_shift=True)
        self.seed, self.path = model._seed(), Path([], None)
        class_weight = getattr(model, "class_weight", None)
        self.folds = [fold_of(self.data, training, class_weight, split, i) for i, split in enumerate(splits)]
        problems = [self._problem(fold.training) for fold in self.folds]
        is_penalised = not given or 0 not in given
        self.fits = PathFits(problems, self._penalty, float(model.tol), int(model.max_iter), is_penalised)
        self.score: InPlace | ByScorer
        if metrics := own_metrics(search.scoring, model, training.is_multilabel):
            self.score = InPlace(metrics, "softmax" if model._is_multinomial() else model.loss)
        else:
            weights = for_scikit_learn(self.arguments["sample_weight"])
            self.score = ByScorer(self.scorer, self._fitted, X, y, weights)
        self.planned = given or self._own_values(class_weight)
        record = self._resumed(fingerprint(splits)) if self.checkpoint_id is not None else None
        self._walk(is_free=given is None)
        self._warn()
        return self._refit(class_weight, record)

    def _problem(self, data: Any) -> Problem:
        model = self.model
        return pose(
            data,
            model._loss_on(data),
            Penalty.named(model.penalty, 1.0, model.l1_ratio),
            cost=None,
            fit_intercept=bool(model.fit_intercept),
            is_single=self.training.is_single,
            row_length=self.row_length,
            seed=self.seed,
        )

    def _penalty(self, value: float, weight: float) -> Penalty:
        """Beside the mean loss of rows of so much weight."""
        return Penalty.named(self.model.penalty, self._converted(value, weight), self.model.l1_ratio)

    def _converted(self, value: float, weight: float) -> float:
        """A value of the parameter as a strength beside the mean loss, or the other way round."""
        return value if self.name == "alpha" else 1 / (value * weight)

    def _own_values(self, class_weight: Any) -> list[float]:
        data, classes = self.data, self.training.classes
        problem = self._problem(
            data if class_weight is None or classes is None else class_weighted(data, classes, class_weight)
        )
        values = [self._converted(float(own), problem.constant.weight) for own in grid.strengths_for(problem)]
        return list(dict.fromkeys(np.clip(values, 1 / MAX_MAGNITUDE, MAX_MAGNITUDE).tolist()))

    def _walk(self, is_free: bool) -> None:
        """The planned values from strong to weak. A free grid ends early, or goes on past either end."""
        search, path, count = self.search, self.path, len(self.path.points)
        with contextlib.ExitStack() as stack:
            bar = None
            if search.verbose or self.model.verbose:
                from tqdm.auto import tqdm

                bar = stack.enter_context(
                    tqdm(desc="PathCV", total=len(self.planned), initial=len(path.points), unit="value")
                )
            try:
                while step := self._next(is_free):
                    self._take(*step)
                    if bar is not None:
                        bar.total = max(bar.total, len(path.points))
                        bar.set_postfix(
                            {
                                self.name: step[1][-1],
                                "best": path.scores(guiding_metric(search, path)).mean(axis=1).max(),
                            },
                            refresh=False,
                        )
                        bar.update(len(step[1]))
                    self._save(only_if_due=True)
            except KeyboardInterrupt:
                self._save()
                raise
            if bar is not None:
                bar.total = bar.n
        if len(path.points) > count:
            self._save()

    def _next(self, is_free: bool) -> tuple[int, list[float]] | None:
        """The place in the path of the next values, and those."""
        done = [point.value for point in self.path.points]
        metric = guiding_metric(self.search, self.path) if done else ""  # which also checks `refit`
        scores = self.path.scores(metric) if done and is_free else None
        if scores is not None and grid.has_fallen(scores):
            return None
        if left := [value for value in self.planned if value not in done]:
            is_watched = is_free and not self.data.accelerated
            return len(done), left[
                : int(min(self.fits.block_size(), _WATCHED_VALUES if is_watched else len(left)))
            ]
        more = None if scores is None else grid.extension(done, scores, len(self.planned))
        return (more[0], [more[1]]) if more and 1 / MAX_MAGNITUDE <= more[1] <= MAX_MAGNITUDE else None

    def _take(self, place: int, values: list[float]) -> None:
        started = time.perf_counter()
        solutions = (self.fits.solve_aside if place < len(self.path.points) else self.fits.solve)(values)
        fit_time, score_times, scores = (
            (time.perf_counter() - started) / (len(values) * len(self.folds)),
            [],
            [],
        )
        for number, fold in enumerate(self.folds):
            started = time.perf_counter()
            scores.append(self.score(fold, values, [own[number].model for own in solutions]))
            score_times.append((time.perf_counter() - started) / len(values))
        self.path.points[place:place] = [
            Point(
                value=value,
                scores={name: [float(own[name][i]) for own in scores] for name in scores[0]},
                fit_times=[fit_time] * len(self.folds),
                score_times=score_times,
                coefficients=self._followed(own).tolist(),
                gap=(gap := float((worst := max(own, key=lambda solution: solution.gap.max())).gap.max())),
                shortfall=shortfall(self.model, worst.status, gap),
            )
            for i, (value, own) in enumerate(zip(values, solutions, strict=True))
        ]

    def _followed(self, solutions: list[Solution]) -> np.ndarray:
        """The coefficients, or those first to be large, as the mean over the folds with every class."""
        backend, shape = self.data.backend, (self.data.n_outputs, self.data.n_columns)
        whole = [own.model.w for own in solutions if tuple(own.model.w.shape) == shape]
        w = backend.to_host(summed(whole)).ravel() / len(whole) if whole else np.zeros(shape).ravel()
        if self.path.places is None and (w.any() or w.size <= _FOLLOWED):
            kept = np.sort(np.argsort(-abs(w), kind="stable")[:_FOLLOWED])
            outputs, columns = np.divmod(kept, shape[1])
            columns = columns if self.origin.columns is None else self.origin.columns[columns]
            self.path.places = np.column_stack([outputs, columns, kept]).tolist()
        return w[[place[2] for place in self.path.places or ()]]

    def _fitted(self, fold: Fold, value: float, model: Model) -> Any:
        """A fold's model as an estimator, for a scorer."""
        fitted = clone(self.model).set_params(**{self.name: value, "output_type": "array"})
        vars(fitted).update(self.known | coefficients(self.data.backend, model, self.origin, is_single=False))
        if fold.present is not None:
            fitted._classes = fitted._classes[fold.present]
        return fitted

    def _warn(self) -> None:
        if short := [point for point in self.path.points if point.shortfall]:
            worst = max(short, key=lambda point: point.gap)
            text = f"At {len(short)} of {len(self.path.points)} values a fold fell short."
            text += f" At {self.name}={worst.value:g} it"
            warnings.warn(f"{text} {worst.shortfall}", ConvergenceWarning, stacklevel=6)

    def _refit(self, class_weight: Any, record: Record | None) -> Outcome:
        """The same fit as the estimator's own, on the rows that are already in place."""
        search, model, training = self.search, self.model, self.training
        if not search.refit:
            return Outcome(self.known)
        results = cv_results(self.name, self.path, None if search.values is None else search._values())
        model.set_params(**results["params"][best_index(search, results)])
        stored = record and records.best_model(record)
        if stored and getattr(stored, self.name) == getattr(model, self.name):
            self.refit_time = record.document["refit_time"] if record else 0.0
            return Outcome(
                {name: own for name, own in vars(stored).items() if name not in model.get_params()}
            )
        if isinstance(class_weight, dict) and not all(class_weight.values()):
            return Outcome(self.known)  # a class without weight changes the outputs, so `fit` reads y again
        if class_weight is not None and training.classes is not None:
            training = replace(training, data=class_weighted(training.data, training.classes, class_weight))
        started = time.perf_counter()
        outcome = Fit(model, self.refit_id, (), training, self.known).finish()
        self.refit_time = time.perf_counter() - started
        return outcome

    # The checkpoint

    @property
    def refit_id(self) -> str | None:
        return None if self.checkpoint_id is None else f"{self.checkpoint_id}.refit"

    def forget_refit(self) -> None:
        if self.refit_id is not None:
            checkpoint_path(self.refit_id).unlink(missing_ok=True)

    def _resumed(self, folds: str) -> Record | None:
        search, model, backend = self.search, self.model, self.data.backend
        identity = checkpointing.identity(model, self.training, self.known) | {
            "the estimator": f"PathCV of {type(model).__name__}",
            self.name: None,
            "tol": json_values.encode(model.tol),
            "max_iter": json_values.encode(model.max_iter),
            "values": None if search.values is None else json_values.encode(search._values()),
            "scoring": records.scoring_name(search.scoring),
            "the list of folds of the data": folds,
        }
        self.checkpoint = Checkpoint(str(self.checkpoint_id), identity)
        if (record := self.checkpoint.load()) is None:
            self.forget_refit()
            return None
        with files.damage_reported(self.checkpoint.path):
            self.path, self.planned = records.path_of(record), record.document["checkpoint"]["planned"]
            records.restore_fits(self.fits, record, backend)
        return record

    def _save(self, only_if_due: bool = False) -> None:
        if self.checkpoint and self.path.points:
            self.checkpoint.save(self._record, len(self.path.points), only_if_due)

    def save_with(self, best: Any) -> None:
        """The finished search, in place of the last fit's own checkpoint."""
        if self.checkpoint:
            self.checkpoint.save(lambda: self._record(best), len(self.path.points))
            self.forget_refit()

    def _record(self, best: Any = None) -> Record:
        record = records.to_record(self.search, self.path, best, self.refit_time, self.known)
        return records.with_fits(record, self.fits, self.planned, self.data.backend)
