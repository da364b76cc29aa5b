"""SGDClassifier and SGDRegressor."""

from typing import Any, Self

import numpy as np
from sklearn import linear_model
from sklearn.utils.metaestimators import available_if

from seraplot.backend.interchange import on_host
from seraplot.estimators.sgd import has_probabilities, stream_classes
from seraplot.sklearn import native
from seraplot.sklearn.base import ClassifierTranslation, Translation, with_device
from seraplot.sklearn.targets import Targets

_PASSED_ON = ("loss", "alpha", "penalty", "early_stopping", "validation_fraction", "n_iter_no_change")


class _SGD(Translation):
    _balances_by_weight = False

    def fit(
        self, X: Any, y: Any, coef_init: Any = None, intercept_init: Any = None, sample_weight: Any = None
    ) -> Self:
        """Solve to a proven relative gap of 1e-3, or less where `tol` is less."""
        return self._fit_natively(
            X, y, sample_weight, lambda targets: self._start(X, targets, coef_init, intercept_init)
        )

    def _start(self, X: Any, targets: Targets, coef: Any, intercept: Any) -> tuple[Any, Any] | None:
        if self.warm_start and hasattr(self, "coef_"):
            last = self._dense_coefficients()
            coef, intercept = (
                old if new is None else new for new, old in zip((coef, intercept), last, strict=True)
            )
        if coef is None and intercept is None:
            return None
        count = 1 if targets.classes is None or len(targets.classes) == 2 else len(targets.classes)
        shape = count, len(X[0]) if isinstance(X, list) else X.shape[1]
        coef = np.zeros(shape) if coef is None else on_host(coef)
        intercept = np.zeros(count) if intercept is None else np.atleast_1d(on_host(intercept))
        if (coef := coef.reshape(1, -1) if count == 1 else coef).shape != shape:
            raise ValueError(f"Provided coef_init does not match dataset: it must have the shape {shape}.")
        if intercept.shape != (count,):
            raise ValueError(f"Provided intercept_init does not match dataset: it must have {count} values.")
        return coef, intercept

    def _settings(self) -> dict[str, Any]:
        if self.penalty == "elasticnet" and self.l1_ratio is None:
            raise ValueError("l1_ratio must be set when penalty is 'elasticnet'.")
        return self._configured(
            l1_ratio=self.l1_ratio or 0.0, **{name: getattr(self, name) for name in _PASSED_ON}
        )

    def _weighted(self, model: Any, weights: np.ndarray | None, n_rows: int) -> Any:
        seen, total = vars(model).get("t_", 0), n_rows if weights is None else float(weights.sum())
        if total:
            model.mean_weight = (model.mean_weight * seen + total) / (seen + n_rows)
        return model

    def _adopt(self, natives: list[Any], classes: np.ndarray | None) -> Self:
        self.t_ = 1.0 + max(vars(model).get("t_", 0) for model in natives)
        return super()._adopt(natives, classes)

    def _learn_chunk(self, X: Any, y: Any, sample_weight: Any, classes: np.ndarray | None) -> Self:
        if "_natives" not in vars(self):  # as in scikit-learn, since it takes longer than a small chunk
            self._validate_params()
        problems = self._targets(X, y, sample_weight, classes).problems(weighs_rows_alike=False)
        numbers = () if classes is None else (np.arange(2 if len(problems) > 1 else len(classes)),)
        natives = self._going_on(len(problems), *numbers)
        for model, (own, weights) in zip(natives, problems, strict=True):
            self._weighted(model, weights, len(own)).partial_fit(X, own, *numbers, sample_weight=weights)
        return self._adopt(natives, classes)

    def _going_on(self, count: int, numbers: np.ndarray | None = None) -> list[Any]:
        """So many native models with the present parameters and attributes, and any state that they had."""
        natives, old = [self._native() for _ in range(count)], vars(self).get("_natives", [])
        for model, last in zip(natives, old, strict=False) if len(old) == count else ():
            vars(model).update(vars(last) | vars(model) | {"warm_start": False})
        if not self.__sklearn_is_fitted__():
            return natives
        is_unread = "coef_" not in vars(self) and len(old) == count
        coef = None if is_unread else self._dense_coefficients()[0]
        intercept = np.zeros(len(self.intercept_)) + self.intercept_
        for number, model in enumerate(natives):
            rows = slice(number, number + 1) if count > 1 else slice(None)
            # The rounding of an intercept is no change by the user.
            if not np.array_equal(model._intercept.astype(self.intercept_.dtype), intercept[rows]):
                model._intercept = intercept[rows]
            model._classes = numbers
            if coef is not None:
                model._coef = coef[rows]
        return natives


@with_device
class SGDClassifier(ClassifierTranslation, _SGD, linear_model.SGDClassifier):
    """`sklearn.linear_model.SGDClassifier`, with a `device`. `loss="perceptron"` is refused."""

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Take one pass over a chunk. The first call needs `classes`."""
        if isinstance(self.class_weight, str):
            raise ValueError(
                f"class_weight {self.class_weight!r} is not supported for partial_fit, which does not see "
                "all the rows at once. Pass a dict of weights, such as compute_class_weight gives."
            )
        known = vars(self).get("classes_")
        if len(classes := stream_classes(classes, known)) > len(classes if known is None else known):
            raise ValueError(
                f"classes={classes.tolist()} is not the same as on the last call, {self.classes_.tolist()}. "
                "seraplot.SGDClassifier can gain classes."
            )
        return self._learn_chunk(X, y, sample_weight, classes)

    @available_if(has_probabilities)
    def predict_proba(self, X: Any) -> Any:
        """Of each class, for "log_loss" and "modified_huber"."""
        return self._delegated("predict_proba", X)

    @available_if(has_probabilities)
    def predict_log_proba(self, X: Any) -> Any:
        """The logarithm of `predict_proba`."""
        return self._delegated("predict_log_proba", X)

    def _native(self) -> Any:
        if self.loss == "perceptron":
            raise ValueError(
                "loss='perceptron' is not supported: its optimum is the model of all zeros. Use loss='hinge'."
            )
        model = native.SGDClassifier(**self._settings())
        model.tube = self.epsilon
        return model


@with_device
class SGDRegressor(_SGD, linear_model.SGDRegressor):
    """`sklearn.linear_model.SGDRegressor`, with a `device`."""

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Take one pass over a chunk."""
        return self._learn_chunk(X, y, sample_weight, None)

    def _native(self) -> Any:
        return native.SGDRegressor(epsilon=self.epsilon, eta0=1.0, **self._settings())
