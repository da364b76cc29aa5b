"""What a sweep has found, and the same in the form of scikit-learn's searches."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from scipy.stats import rankdata


@dataclass(frozen=True, kw_only=True)
class Point:
    """One value. Lists have an entry for each fold, but for the `coefficients` that are followed."""

    value: float
    scores: dict[str, list[float]]
    fit_times: list[float]
    score_times: list[float]
    coefficients: list[float]  # none, while all are zero
    gap: float  # of the worst fold
    shortfall: str | None


@dataclass
class Path:
    points: list[Point]  # from strong to weak
    places: list[list[int]] | None  # of each coefficient followed: its output, its column, its place in w

    def scores(self, metric: str) -> np.ndarray:
        return np.array([point.scores[metric] for point in self.points])


def guiding_metric(search: Any, path: Path) -> str:
    """The one that chooses the best value, or else the first."""
    metrics = list(path.points[0].scores)
    if isinstance(search.refit, str) and search.refit in metrics:
        return search.refit
    if metrics != ["score"] and search.refit and not callable(search.refit):
        raise ValueError(
            f"refit must be one of the metrics {metrics}, a callable or False; got {search.refit!r}."
        )
    return metrics[0]


def cv_results(name: str, path: Path, values: list[float] | None) -> dict[str, Any]:
    """In the order of `values`, or else of the path."""
    point_at = {point.value: point for point in path.points}
    points = [point_at[value] for value in values or point_at if value in point_at]
    results: dict[str, Any] = {}

    def store(key: str, table: list[list[float]]) -> None:
        results[f"mean_{key}"], results[f"std_{key}"] = np.mean(table, axis=1), np.std(table, axis=1)

    store("fit_time", [point.fit_times for point in points])
    store("score_time", [point.score_times for point in points])
    results[f"param_{name}"] = np.ma.MaskedArray([point.value for point in points], mask=False)
    results["params"] = [{name: point.value} for point in points]
    for metric in points[0].scores:
        table = [point.scores[metric] for point in points]
        results |= {f"split{fold}_test_{metric}": own for fold, own in enumerate(np.transpose(table))}
        store(f"test_{metric}", table)
        means = np.nan_to_num(results[f"mean_test_{metric}"], nan=-np.inf)
        results[f"rank_test_{metric}"] = rankdata(-means, method="min").astype(np.int32)
    return results


def best_index(search: Any, results: dict[str, Any]) -> int:
    if not callable(search.refit):
        metric = search.refit if f"rank_test_{search.refit}" in results else "score"
        return int(results[f"rank_test_{metric}"].argmin())
    index = search.refit(results)
    if not (isinstance(index, Integral) and 0 <= int(index) < len(results["params"])):
        raise ValueError(
            f"refit must return the number of one of the {len(results['params'])} values; got {index!r}."
        )
    return int(index)
