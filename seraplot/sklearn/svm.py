"""LinearSVC and LinearSVR."""

from typing import Any, Self

import numpy as np
from sklearn import svm

from seraplot.sklearn import native
from seraplot.sklearn.base import ClassifierTranslation, Translation, with_device


class _Liblinear(Translation):
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Solve to a proven relative gap of 1e-4, or less where `tol` is less."""
        return self._fit_natively(X, y, sample_weight)

    def _keeps_single(self) -> bool:
        return False

    def _adopt(self, natives: list[Any], classes: np.ndarray | None) -> Self:
        super()._adopt(natives, classes)
        self.intercept_ = self.intercept_ if self.fit_intercept else 0.0
        return self


@with_device
class LinearSVC(ClassifierTranslation, _Liblinear, svm.LinearSVC):
    """`sklearn.svm.LinearSVC`, with a free intercept and a `device`. `"crammer_singer"` is refused."""

    def _native(self) -> Any:
        if self.multi_class == "crammer_singer":
            raise ValueError(
                "multi_class='crammer_singer' is not supported. Use multi_class='ovr', "
                "or LogisticRegression for one model of all the classes."
            )
        return native.LinearSVC(**self._configured(c=self.C, loss=self.loss, penalty=self.penalty))


@with_device
class LinearSVR(_Liblinear, svm.LinearSVR):
    """`sklearn.svm.LinearSVR`, with a free intercept and a `device`."""

    def _native(self) -> Any:
        return native.LinearSVR(**self._configured(c=self.C, loss=self.loss, epsilon=self.epsilon))
