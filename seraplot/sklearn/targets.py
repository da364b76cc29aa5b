"""y and the weights on the host, in scikit-learn's meaning."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.utils.class_weight import compute_class_weight

from seraplot.backend.cpu import CPU
from seraplot.backend.interchange import moved
from seraplot.inputs.dask_input import in_memory
from seraplot.inputs.target_columns import column_count
from seraplot.inputs.targets import Vector, read_labels, read_numbers, read_weights

# The rows of a class without weight get this share of all the weight, since scikit-learn keeps such a class.
_TRACE = 1e-20


@dataclass(frozen=True)
class Targets:
    y: np.ndarray  # for a classifier, the number of each row's class
    weights: np.ndarray | None
    classes: np.ndarray | None = None
    factors: np.ndarray | None = None  # each class's weight

    def problems(self, weighs_rows_alike: bool) -> list[tuple[np.ndarray, np.ndarray | None]]:
        """Each native fit's y and weights. Against the rest, a class's weight counts only for itself."""
        if self.classes is None or (self.factors is None and self.weights is None):
            return [(self.y, self.weights)]
        weights = np.ones(len(self.y)) if self.weights is None else self.weights
        if self.factors is None or weighs_rows_alike or len(self.classes) == 2:
            return [
                _with_every_class(self.y, weights if self.factors is None else weights * self.factors[self.y])
            ]
        return [
            _with_every_class((self.y == k).astype(int), np.where(self.y == k, factor * weights, weights))
            for k, factor in enumerate(self.factors)
        ]


def read_targets(
    y: Any,
    sample_weight: Any,
    classifies: bool,
    class_weight: Any,
    classes: np.ndarray | None,
    balances_by_weight: bool,
) -> Targets:
    """Given `classes`, y may hold any of them."""
    y = in_memory(y)
    y = y if hasattr(y, "shape") or isinstance(y, list | tuple) else np.asarray(y)
    if (count := column_count(y)) > 1:
        raise ValueError(
            f"y should be a 1d array, but has {count} columns. seraplot's own four models take several."
        )
    n_rows = y.shape[0] if getattr(y, "shape", ()) else len(y)
    vector = read_weights(in_memory(sample_weight), n_rows)
    weights = _on_host(vector) if vector else None
    if not classifies:
        return Targets(_on_host(read_numbers(y, "y", n_rows)), weights)
    labels = read_labels(y, n_rows)
    numbers = _on_host(labels.codes)
    if classes is None:
        if len(classes := labels.classes) == 1:
            raise ValueError(f"A classifier needs two classes, but y holds one class: {classes.tolist()}.")
    else:
        number_of = {label: number for number, label in enumerate(classes.tolist())}
        if unknown := [label for label in labels.classes.tolist() if label not in number_of]:
            raise ValueError(
                f"y holds the labels {unknown[:10]}, which are not among classes={classes.tolist()}."
            )
        numbers = np.array([number_of[label] for label in labels.classes.tolist()], int)[numbers]
    if class_weight is None or not n_rows:
        return Targets(numbers, weights, classes)
    by = {"sample_weight": weights} if balances_by_weight else {}
    with np.errstate(divide="ignore"):
        factors = compute_class_weight(class_weight, classes=classes, y=classes[numbers], **by)
    return Targets(numbers, weights, classes, np.where(np.isinf(factors), 0.0, factors))


def _on_host(vector: Vector) -> np.ndarray:
    return moved(vector.values, vector.backend, CPU)


def _with_every_class(y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    masses = np.bincount(y, weights)
    return y, weights if masses.all() else np.where(masses[y] == 0, _TRACE * masses.sum(), weights)
