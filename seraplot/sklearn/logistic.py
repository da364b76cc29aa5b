"""LogisticRegression."""

import math
import warnings
from typing import Any, Self

import numpy as np
from sklearn import linear_model

from seraplot.sklearn import native
from seraplot.sklearn.base import ClassifierTranslation, with_device
from seraplot.sklearn.targets import Targets


@with_device
class LogisticRegression(ClassifierTranslation, linear_model.LogisticRegression):
    """`sklearn.linear_model.LogisticRegression`, with a `device`. Every `solver` takes every penalty."""

    _weighs_rows_alike = True

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Solve to a proven relative gap of 1e-5, or less where `tol` is less."""
        self._fit_natively(X, y, sample_weight, self._start)
        self._warn_of_ignored()
        if len(self.intercept_) > 1:  # which a softmax leaves free
            self.intercept_ -= self.intercept_.mean()
        self.n_iter_ = np.array([self.n_iter_], np.int32)
        return self

    def predict_proba(self, X: Any) -> Any:
        """Of each class."""
        return self._delegated("predict_proba", X)

    def predict_log_proba(self, X: Any) -> Any:
        """The logarithm of `predict_proba`, which is finite at any score."""
        return self._delegated("predict_log_proba", X)

    def set_callbacks(self, *callbacks: Any) -> Self:
        """They are not called."""
        warnings.warn("seraplot calls no callbacks. Pass verbose=1 to watch a fit.", stacklevel=2)
        return self

    def _start(self, targets: Targets) -> tuple[Any, Any] | None:
        return self._dense_coefficients() if self.warm_start and hasattr(self, "coef_") else None

    def _gap(self, promise: float) -> float:
        """`tol` bounds the gradient, and the gap goes as its square."""
        return 0.1 * super()._gap(promise) ** 2 / promise

    def _keeps_single(self) -> bool:
        return bool(self.solver != "liblinear")

    def _warn_of_ignored(self) -> None:
        penalty, ratio = getattr(self, "penalty", "deprecated"), self.l1_ratio
        if penalty is None and self.C not in (1.0, math.inf):
            warnings.warn("Setting penalty=None will ignore the C that was given.", stacklevel=3)
        if penalty in ("l1", "l2") and ratio not in (None, float(penalty == "l1")):
            text = f"Inconsistent values: penalty={penalty} with l1_ratio={ratio}. The penalty is used."
            warnings.warn(text, stacklevel=3)

    def _native(self) -> Any:
        penalty, ratio = getattr(self, "penalty", "deprecated"), self.l1_ratio
        if penalty == "elasticnet" and ratio is None:
            raise ValueError("l1_ratio must be specified when penalty is 'elasticnet'.")
        if penalty is None or math.isinf(self.C):
            penalty = None
        elif penalty == "deprecated":
            penalty = "elasticnet"
        settings = self._configured(penalty=penalty, l1_ratio=ratio or 0.0)
        return native.LogisticRegression("log_loss", multi_class="multinomial", **settings)

    def _weighted(self, model: Any, weights: np.ndarray | None, n_rows: int) -> Any:
        total = n_rows if weights is None else float(weights.sum())
        model.alpha = 1 / (self.C * total) if total else 0.0  # the fit refuses weights that sum to zero
        return model
