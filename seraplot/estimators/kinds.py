"""What classifiers and regressors make of their scores."""

import functools
from numbers import Number
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin

from seraplot.backend import devices
from seraplot.backend.base import Array, Backend
from seraplot.backend.cpu import CPU
from seraplot.backend.interchange import moved, on_host
from seraplot.backend.matrix import Matrix
from seraplot.estimators.base import LinearModel
from seraplot.estimators.scorer import Scorer, class_numbers, mean_r2
from seraplot.inputs.target_columns import read_columns
from seraplot.inputs.targets import read_labels, read_numbers, read_weights
from seraplot.inputs.training import check_total_weight


def by_row(backend: Backend, scores: Array) -> Array:
    return scores[0, :] if scores.shape[0] == 1 else scores.T


def _labels(classes: np.ndarray, backend: Backend, scores: Array) -> Array:
    numbers = class_numbers(backend, scores)
    if backend is not CPU and classes.dtype.kind in "biuf":
        return backend.xp.take(backend.asarray(classes), numbers)
    return classes.take(backend.to_host(numbers))


def _indicators(backend: Backend, scores: Array, dtype: str = "int64") -> Array:
    return backend.xp.astype(scores.T > 0.0, getattr(backend.xp, dtype), copy=False)


def _family(label: Any) -> type:
    """Labels of one family can be equal, so y may simply lack the model's classes."""
    return next(
        (kind for kind in (str, bytes, Number) if isinstance(label, kind)),
        Number if isinstance(label, np.bool_) else type(label),
    )


def _host_weights(sample_weight: Any, n_rows: int, first_row: int) -> np.ndarray:
    weights = read_weights(sample_weight, n_rows, first_row)
    return np.ones(n_rows) if weights is None else moved(weights.values, weights.backend, CPU)


def _host_columns(y: Any, n_rows: int, classifies: bool, first_row: int) -> Matrix:
    return devices.place(read_columns(y, n_rows, classifies, first_row).matrix, CPU, is_whole=True)


def _label_hits(X: Any, y: Any, sample_weight: Any, scorer: Scorer, first_row: int) -> tuple[float, float]:
    predicted = scorer.on_host(X, functools.partial(_indicators, dtype="bool"))
    labels, weights = (
        _host_columns(y, len(predicted), True, first_row).array,
        _host_weights(sample_weight, len(predicted), first_row),
    )
    labels = labels if isinstance(labels, np.ndarray) else labels.astype(bool).toarray()
    return weights @ (labels == predicted).all(axis=1), weights.sum()


class LinearClassifier(ClassifierMixin, LinearModel):
    _classifies = True
    _classes: np.ndarray

    @property
    def classes_(self) -> Any:
        """The sorted labels. With two, a positive score means `classes_[1]`."""
        self._check_fitted()
        self._complete_scorer()
        return self._exposed(self._classes)

    @classes_.setter
    def classes_(self, classes: Any) -> None:
        self._classes = on_host(classes)

    def _sorted_classes(self) -> np.ndarray | None:
        """Those of the model, if it has any, for training to go on with."""
        if self._classes is not None and not (self._classes[:-1] < self._classes[1:]).all():
            raise ValueError(f"To go on training, classes_ must be sorted, but is {self._classes.tolist()}.")
        return self._classes

    def decision_function(self, X: Any) -> Any:
        """The score `w·x + b` of each row: `(n,)`, or `(n, K)` for K labels or over two classes."""
        return self._predicted(X, by_row)

    def predict(self, X: Any) -> Any:
        """The label of each row, in the library and on the device of X. Text labels come as NumPy.

        After a fit on several labels, it is a dense `(n, K)` matrix of 0 and 1.
        """
        self._check_fitted()
        return self._predicted(
            X, _indicators if self._is_multilabel else functools.partial(_labels, self._classes)
        )

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The weighted share of rows that `predict` gets right, in all their labels."""
        hits = _label_hits if self._is_multilabel else self._hits
        right, weight = np.sum(self._score_parts(X, y, sample_weight, hits), axis=0)
        check_total_weight(weight)
        return float(right / weight)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = not self._is_multinomial()
        return tags

    def _hits(
        self, X: Any, y: Any, sample_weight: Any, scorer: Scorer, first_row: int
    ) -> tuple[float, float]:
        predicted = scorer.on_host(X, class_numbers)
        labels = read_labels(y, len(predicted), first_row)
        number_of = {label: number for number, label in enumerate(self._classes)}
        numbers = np.array([number_of.get(label, -1) for label in labels.classes])
        if (numbers < 0).all() and _family(labels.classes[0]) != _family(self._classes[0]):
            raise ValueError(
                f"y holds labels such as {labels.classes[0]!r}, but the classes are {self._classes!r}."
            )
        weights = _host_weights(sample_weight, len(predicted), first_row)
        return weights @ (
            numbers[moved(labels.codes.values, labels.codes.backend, CPU)] == predicted
        ), weights.sum()


class LinearRegressor(RegressorMixin, LinearModel):
    _classifies = False

    def predict(self, X: Any) -> Any:
        """`w·x + b` for each row, in the library and on the device of X: `(n,)`, or `(n, K)`."""
        return self._predicted(X, by_row)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The weighted R² of `predict`, averaged over the targets. A constant one gets 1 if exact, else 0."""
        parts = self._score_parts(X, y, sample_weight, _squares)
        weights, means, spreads, errors = map(np.array, zip(*parts, strict=True))
        check_total_weight(weights.sum())
        means = means - means[np.argmax(weights)]
        spread = spreads.sum(axis=0) + weights @ (means - weights @ means / weights.sum()) ** 2
        return mean_r2(errors.sum(axis=0), spread)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _squares(X: Any, y: Any, sample_weight: Any, scorer: Scorer, first_row: int) -> tuple[Any, ...]:
    """The weight of the rows, and each target's mean, its scatter and its squared error."""
    predicted = scorer.on_host(X, by_row)
    if predicted.ndim == 2:
        y = _host_columns(y, len(predicted), False, first_row).dense()
    else:
        targets = read_numbers(y, "y", len(predicted), first_row)
        y, predicted = moved(targets.values, targets.backend, CPU)[:, None], predicted[:, None]
    weights = _host_weights(sample_weight, len(y), first_row)
    # Measured from one of its values, a constant y has a spread of exactly zero.
    mean = y[0] + weights @ (y - y[0]) / (weights.sum() or 1.0)
    return weights.sum(), mean, weights @ (y - mean) ** 2, weights @ (y - predicted) ** 2
