"""Scores on a fold's held-out rows: the usual ones where the rows lie, and any other by its scorer."""

import inspect
import math
import warnings
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from sklearn.utils import _safe_indexing

from seraplot.backend.base import Array, Backend
from seraplot.backend.interchange import locate
from seraplot.backend.matrix import spans, summed
from seraplot.backend.memory import row_budget
from seraplot.backend.stored import is_store
from seraplot.data.partition import Partition
from seraplot.data.source import SCORE_BYTES
from seraplot.estimators.scorer import class_numbers, mean_r2
from seraplot.inputs import dask_input
from seraplot.inputs.features import read_features
from seraplot.objectives.piecewise import SquaredError
from seraplot.objectives.probabilities import log_probabilities
from seraplot.solvers.problem import Model, baseline
from seraplot.tuning.folds import Fold, is_indexable

_OF_REGRESSORS = ("r2", "neg_mean_squared_error", "neg_root_mean_squared_error", "neg_mean_absolute_error")
# Held-out rows are gathered so many entries at a time. Keyed by Backend.accelerated.
_GATHERED_ENTRIES = {False: 2**20, True: 2**26}
_LEAST_LOG = math.log(np.finfo(float).eps)  # where scikit-learn clips a probability


def own_metrics(scoring: Any, model: Any, is_multilabel: bool) -> dict[str, str] | None:
    """The metric under each name in the results, if all can be computed where the rows lie."""
    if scoring is None or isinstance(scoring, str):
        scoring = {"score": scoring or ("accuracy" if model._classifies else "r2")}
    elif isinstance(scoring, list | tuple | set):
        scoring = {name: name for name in scoring}
    has_probabilities = hasattr(model, "predict_proba") and not is_multilabel
    known = ("accuracy", *["neg_log_loss"] * has_probabilities) if model._classifies else _OF_REGRESSORS
    return (
        scoring if isinstance(scoring, dict) and all(metric in known for metric in scoring.values()) else None
    )


class InPlace:
    """`link` turns a classifier's scores into probabilities."""

    def __init__(self, metrics: dict[str, str], link: str) -> None:
        self._metrics, self._link = metrics, link
        self._spreads: dict[int, np.ndarray] = {}

    def __call__(self, fold: Fold, values: list[float], models: list[Model]) -> dict[str, np.ndarray]:
        data, backend = fold.held_out, fold.held_out.backend
        whole = Model(*(backend.xp.concat([getattr(model, name) for model in models]) for name in "wb"))
        present, metrics = (
            None if fold.present is None else fold.present.tolist(),
            list(self._metrics.values()),
        )
        sums = data.sum(_held_out_sums, whole, len(models), metrics, present, self._link)
        return {
            name: self._finished(metric, fold, backend.to_host(own))
            for (name, metric), own in zip(self._metrics.items(), sums, strict=True)
        }

    def _finished(self, metric: str, fold: Fold, sums: np.ndarray) -> np.ndarray:
        """From sums (values, targets)."""
        if metric == "r2":
            if id(fold) not in self._spreads:
                self._spreads[id(fold)] = 2 * baseline(fold.held_out, SquaredError(), True).loss
            is_defined = len(fold.held_rows) > 1
            return np.array([mean_r2(own, self._spreads[id(fold)]) if is_defined else np.nan for own in sums])
        means = sums / fold.held_weight
        means = np.sqrt(means) if metric == "neg_root_mean_squared_error" else means
        return means.mean(axis=1) * (1 if metric == "accuracy" else -1)


class ByScorer:
    """`fitted(fold, value, model)` makes an estimator. y and the weights are in host memory."""

    def __init__(
        self, scorer: Any, fitted: Callable[[Fold, float, Model], Any], X: Any, y: Any, weights: Any
    ) -> None:
        self._scorer, self._fitted, self._X, self._y = scorer, fitted, X, y
        self._weights = None if np.isscalar(weights) else weights
        if self._weights is not None and not _takes_weights(scorer):
            self._weights = None
            warnings.warn(
                f"The scorer {scorer} takes no sample_weight, so held-out rows count alike.", stacklevel=2
            )

    def __call__(self, fold: Fold, values: list[float], models: list[Model]) -> dict[str, np.ndarray]:
        X, y = (_rows_of(own, fold.held_rows) for own in (self._X, self._y))
        weights = {} if self._weights is None else {"sample_weight": _rows_of(self._weights, fold.held_rows)}
        found = [
            self._scorer(self._fitted(fold, *own), X, y, **weights)
            for own in zip(values, models, strict=True)
        ]
        found = [own if isinstance(own, dict) else {"score": own} for own in found]
        return {name: np.array([own[name] for own in found], float) for name in found[0]}


def _takes_weights(scorer: Any) -> bool:
    if hasattr(scorer, "_accept_sample_weight"):
        return bool(scorer._accept_sample_weight())
    return "sample_weight" in inspect.signature(scorer).parameters


def _rows_of(table: Any, rows: np.ndarray) -> Any:
    """In host memory, where scikit-learn's metrics need them."""
    if dask_input.is_collection(table):
        return dask_input.rows_in_memory(table, rows)
    if is_store(table) and len(table.shape) == 2:
        return read_features(table).matrix.take(rows).array
    table = table.tocsr() if hasattr(table, "tocsr") else table
    if is_indexable(table):
        return _safe_indexing(table, rows)
    located = locate(table)
    with (backend := located.backend).active():
        array, rows = located.value, backend.asarray(rows)
        return backend.to_host(array[rows] if hasattr(array, "tocsr") else backend.take_rows(array, rows))


def _held_out_sums(
    partition: Partition, model: Model, count: int, metrics: list[str], present: list[int] | None, link: str
) -> tuple[Array, ...]:
    """For each metric, weighted sums (count, targets) under the `count` models that `model` holds."""
    backend, xp, X = partition.backend, partition.backend.xp, partition.source.matrix
    held, outputs = backend.where_true(partition.weights > 0.0), model.w.shape[0] // count
    most = min(
        _GATHERED_ENTRIES[backend.accelerated] * X.n_rows / max(1, X.stored),
        row_budget(0) / (SCORE_BYTES * model.w.shape[0]),
    )

    def sums(span: tuple[int, int]) -> tuple[Array, ...]:
        part = partition.take(held[span[0] : span[1]])
        f = xp.permute_dims(xp.reshape(model.scores(part.source.matrix), (count, outputs, -1)), (1, 0, 2))
        return tuple(part.row_sums(_terms(backend, metric, part, f, present, link)).T for metric in metrics)

    if not held.shape[0]:
        return (0.0,) * len(metrics)
    return cast(
        tuple[Array, ...], summed(backend.map(sums, spans(held.shape[0], math.ceil(held.shape[0] / most))))
    )


def _terms(
    backend: Backend, metric: str, part: Partition, f: Array, present: list[int] | None, link: str
) -> Array:
    """Each row's part (targets, models, rows) in a metric, from scores (outputs, models, rows)."""
    xp = backend.xp
    if present is None:
        t = part.targets()[:, None, :]
        if metric == "accuracy":
            return backend.floats(xp.all((f > 0.0) == (t > 0.0), axis=0, keepdims=True))
        return xp.abs(t - f) if metric == "neg_mean_absolute_error" else (t - f) * (t - f)
    classes, flat = backend.asarray(present), xp.reshape(f, (f.shape[0], -1))
    if metric == "accuracy":
        predicted = xp.reshape(xp.take(classes, class_numbers(backend, flat)), (1, *f.shape[1:]))
        return backend.floats(predicted == part.codes)
    logs = xp.reshape(log_probabilities(backend, link, flat), (len(present), *f.shape[1:]))
    own = xp.max(xp.where(classes[:, None, None] == part.codes, logs, -math.inf), axis=0, keepdims=True)
    return -xp.maximum(own, _LEAST_LOG)
