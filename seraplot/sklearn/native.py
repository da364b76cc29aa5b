"""The native models that do the work. Each has the name of the class that it serves, for its messages."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

from seraplot.estimators import sgd, svm
from seraplot.estimators.base import LinearModel
from seraplot.estimators.outcome import Outcome
from seraplot.estimators.parameters import one_of
from seraplot.estimators.sgd_fit import SGD
from seraplot.objectives.losses import Loss
from seraplot.objectives.named import regression_loss
from seraplot.objectives.penalty import Penalty

_REGRESSION_LOSSES = ("squared_error", "huber", "epsilon_insensitive", "squared_epsilon_insensitive")


class _Promising(LinearModel):
    """It warns only if it misses `promise`, since a tighter `tol` was asked for in other units."""

    promise = 1e-4

    def _train(self, X: Any, y: Any, sample_weight: Any, run: Callable[..., Outcome], *args: Any) -> Self:
        def quietly(*data: Any) -> Outcome:
            outcome = run(*data)
            is_kept = outcome.attributes.get("dual_gap_", 0.0) <= self.promise
            return replace(outcome, shortfall=None) if is_kept else outcome

        return super()._train(X, y, sample_weight, quietly, *args)


class _MeanOverRows(_Promising, SGD):
    """scikit-learn divides the weighted losses by the number of rows, where we divide by their weight."""

    promise, mean_weight, tube = 1e-3, 1.0, 0.1

    def _penalty(self) -> Penalty:
        return Penalty.named(self.penalty, self.alpha / self.mean_weight, self.l1_ratio)

    def _posing(self) -> list[Any]:
        """A stream goes on while its mean weight settles."""
        return [
            self.loss,
            getattr(self, "epsilon", self.tube),
            self.penalty,
            self.alpha,
            self.l1_ratio,
            self.fit_intercept,
        ]


class LinearSVC(_Promising, svm.LinearSVC):
    pass


class LinearSVR(_Promising, svm.LinearSVR):
    pass


class LogisticRegression(_Promising, sgd.SGDClassifier):
    pass


class SGDRegressor(_MeanOverRows, sgd.SGDRegressor):
    pass


class SGDClassifier(_MeanOverRows, sgd.SGDClassifier):
    """It also takes the losses of regression, on targets of ±1."""

    _own_rules = sgd.SGDClassifier._own_rules | {
        "loss": one_of((*sgd.CLASSIFICATION_LOSSES, *_REGRESSION_LOSSES))
    }

    def _loss(self) -> Loss:
        return regression_loss(self.loss, self.tube) if self.loss in _REGRESSION_LOSSES else super()._loss()
