"""PathCV."""

import copy
import os
import time
from collections.abc import Callable
from typing import Any, BinaryIO, Self

import numpy as np
from sklearn.base import BaseEstimator, MetaEstimatorMixin, clone
from sklearn.metrics import check_scoring
from sklearn.utils import get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from seraplot.backend.interchange import on_host
from seraplot.estimators.base import LinearModel
from seraplot.estimators.parameters import RULES
from seraplot.persistence import files
from seraplot.persistence.checkpoints import checkpoint_path
from seraplot.tuning import records
from seraplot.tuning.results import Path, best_index, cv_results, guiding_metric
from seraplot.tuning.sweep import Sweep

_OF_DATA = ("n_features_in_", "feature_names_in_")


def _best_has(name: str) -> Callable[["PathCV"], bool]:
    def check(search: "PathCV") -> bool:
        if not search.refit:
            raise AttributeError(f"{name} needs the last fit, which refit=False leaves out.")
        return bool(getattr(getattr(search, "best_estimator_", search.estimator), name))

    return check


class PathCV(MetaEstimatorMixin, BaseEstimator):
    """Cross-validates `c` or `alpha`, with the results of `GridSearchCV` in a fraction of its time.

    X is checked and uploaded once. A fold is a set of row weights, and each of its fits starts from the one
    at the value before and is proven to the estimator's `tol`.

    Parameters
    ----------
    estimator : LinearSVC, LinearSVR, SGDClassifier or SGDRegressor
        It gives every other parameter. It needs a penalty and a `tol`, and no `early_stopping`.
    values : sequence of float, optional
        All of these are tried. By default the grid comes from the data. It then grows while the best value
        lies at an end, and leaves out the weakest values once scores have clearly fallen.
    cv : int, splitter or iterable of (train, test) rows
        As in `GridSearchCV`: a number means stratified folds for classes, and plain ones otherwise.
    scoring : str, callable, list or dict, optional
        As in `GridSearchCV`; by default accuracy or R². Those two, "neg_log_loss", and the negative mean
        squared, root mean squared and mean absolute errors are computed where X lies. Any other scorer gets
        a host copy of one fold's held-out rows at a time.
    refit : bool, str or callable
        Fit the best value on all rows. With several metrics, name the one that chooses. A callable chooses
        from `cv_results_`.
    verbose : bool
        Show a progress bar.

    Attributes
    ----------
    values_ : ndarray
        The values that were tried, in the order given, or else from the strongest penalty to the weakest.
    cv_results_ : dict
        `GridSearchCV`'s, in that order. Fits that step together share their time equally.
    best_estimator_, best_index_, best_params_, best_score_, multimetric_, n_splits_, refit_time_, scorer_
        As in `GridSearchCV`.
    n_features_in_, feature_names_in_, classes_
        As in the estimator.
    """

    def __init__(
        self,
        estimator: Any,
        values: Any = None,
        *,
        cv: Any = 5,
        scoring: Any = None,
        refit: Any = True,
        verbose: bool = False,
    ) -> None:
        self.estimator = estimator
        self.values = values
        self.cv = cv
        self.scoring = scoring
        self.refit = refit
        self.verbose = verbose

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        groups: Any = None,
        sample_weight: Any = None,
        checkpoint_id: str | None = None,
    ) -> Self:
        """Score every value on every fold, and fit the best on all the rows.

        Parameters
        ----------
        X, y
            Whatever the estimator takes.
        groups : array-like of shape (n,), optional
            For the splitter.
        sample_weight : array-like of shape (n,), optional
            Weighs the training rows, and the held-out rows in their scores.
        checkpoint_id : str, optional
            Save the search under this name after each value, and resume it if it exists.
        """
        self._check_parameters()
        model, scorer = clone(self.estimator), check_scoring(self.estimator, self.scoring)
        arguments = {"X": X, "y": y, "groups": groups, "sample_weight": sample_weight}
        sweep = Sweep(self, model, scorer, arguments, checkpoint_id)
        if checkpoint_id is not None:  # both names are checked before any work
            checkpoint_path(checkpoint_id), checkpoint_path(str(sweep.refit_id))
        model._train(X, y, sample_weight, sweep, weighs_classes=False)
        known = {name: getattr(model, name) for name in _OF_DATA if hasattr(model, name)}
        if self.refit and not model.__sklearn_is_fitted__():
            started = time.perf_counter()
            model._fit(X, y, sample_weight, sweep.refit_id)
            sweep.refit_time = time.perf_counter() - started
        sweep.save_with(best := model if self.refit else None)
        self._adopt(sweep.path, best, sweep.refit_time, known)
        return self

    @available_if(_best_has("predict"))
    def predict(self, X: Any) -> Any:
        """That of `best_estimator_`."""
        return self._best().predict(X)

    @available_if(_best_has("decision_function"))
    def decision_function(self, X: Any) -> Any:
        """That of `best_estimator_`."""
        return self._best().decision_function(X)

    @available_if(_best_has("predict_proba"))
    def predict_proba(self, X: Any) -> Any:
        """That of `best_estimator_`."""
        return self._best().predict_proba(X)

    @available_if(_best_has("predict_log_proba"))
    def predict_log_proba(self, X: Any) -> Any:
        """That of `best_estimator_`."""
        return self._best().predict_log_proba(X)

    @available_if(_best_has("score"))
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """`best_estimator_` by the metric that chose it."""
        best, weights = self._best(), {} if sample_weight is None else {"sample_weight": sample_weight}
        if self.scoring is None:
            return float(best.score(X, y, **weights))
        found = check_scoring(best, self.scoring)(
            copy.copy(best).set_params(output_type="array"), X, y, **weights
        )
        return float(found[guiding_metric(self, self._path)] if isinstance(found, dict) else found)

    @available_if(_best_has("to_sklearn"))
    def to_sklearn(self) -> Any:
        """That of `best_estimator_`."""
        return self._best().to_sklearn()

    @property
    def classes_(self) -> Any:
        return self._best().classes_

    @property
    def scorer_(self) -> Any:
        check_is_fitted(self)
        if isinstance(self.scoring, list | tuple | set | dict):
            named = self.scoring if isinstance(self.scoring, dict) else {name: name for name in self.scoring}
            return {name: check_scoring(self.estimator, own) for name, own in named.items()}
        return check_scoring(self.estimator, self.scoring)

    def save(self, path: str | os.PathLike[str] | BinaryIO) -> None:
        """Write the search and its best model for `seraplot.load`. A splitter or a function is only named."""
        check_is_fitted(self)
        best, seconds = getattr(self, "best_estimator_", None), getattr(self, "refit_time_", 0.0)
        files.save(path, records.to_record(self, self._path, best, seconds, self.__dict__))

    def __sklearn_tags__(self) -> Any:
        tags, own = super().__sklearn_tags__(), copy.deepcopy(get_tags(self.estimator))
        for name in ("estimator_type", "classifier_tags", "regressor_tags", "input_tags", "target_tags"):
            setattr(tags, name, getattr(own, name))
        return tags

    def _parameter(self) -> str:
        return "c" if hasattr(self.estimator, "c") else "alpha"

    def _values(self) -> list[float]:
        return [float(value) for value in on_host(self.values)]

    def _check_parameters(self) -> None:
        if not isinstance(estimator := self.estimator, LinearModel):
            raise TypeError(
                f"PathCV takes one of seraplot's four models, not {estimator!r}. "
                "In a pipeline, make PathCV the last step."
            )
        params = estimator.get_params()
        if params["penalty"] is None:
            raise ValueError("With penalty=None there is nothing for PathCV to tune.")
        if params["tol"] is None or params.get("early_stopping"):
            raise ValueError(
                "PathCV solves each fold to a tol, so it takes neither tol=None nor early_stopping. "
                "GridSearchCV can tune those."
            )
        if not (callable(self.refit) or isinstance(self.refit, str | bool | np.bool_)):
            raise ValueError(
                f"refit must be True, False, the name of a metric or a callable; got {self.refit!r}."
            )
        if self.values is not None:
            rule, given = RULES[self._parameter()], on_host(self.values)
            if given.ndim != 1 or not len(given) or not all(map(rule.accepts, given.tolist())):
                raise ValueError(
                    f"values must be a sequence of {self._parameter()}, each {rule.allowed}; "
                    f"got {self.values!r}."
                )

    def _best(self) -> Any:
        check_is_fitted(self, "best_estimator_")
        return self.best_estimator_

    def _adopt(self, path: Path, best: Any, refit_time: float, known: dict[str, Any]) -> None:
        """Replace the fitted attributes."""
        name = self._parameter()
        results = cv_results(name, path, None if self.values is None else self._values())
        fitted = {"_path": path, "cv_results_": results, "values_": results[f"param_{name}"].data.copy()}
        fitted |= {
            "n_splits_": len(path.points[0].fit_times),
            "multimetric_": "mean_test_score" not in results,
        }
        index = None
        if best is not None and callable(self.refit):
            index = results["params"].index({name: getattr(best, name)})
        elif (self.refit or not fitted["multimetric_"]) and not callable(self.refit):
            index = best_index(self, results)
            fitted["best_score_"] = results[f"mean_test_{guiding_metric(self, path)}"][index]
        if index is not None:
            fitted |= {"best_index_": index, "best_params_": results["params"][index]}
        if best is not None:
            fitted |= {"best_estimator_": best, "refit_time_": refit_time}
        for outdated in [own for own in vars(self) if own.endswith("_") and not own.startswith("_")]:
            delattr(self, outdated)
        self.__dict__.update(fitted | known)
