"""Pictures of a fit's history and of a search. They need matplotlib, the `plot` extra."""

from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from seraplot.tuning.path_cv import PathCV
from seraplot.tuning.results import guiding_metric

# So many coefficients are drawn, and so many of them are named.
_DRAWN, _NAMED = 100, 8
_AXES = {"gap": "relative duality gap", "objective": "objective", "validation_score": "validation score"}


def plot_convergence(
    *models: Any, metric: str | None = None, labels: list[str] | None = None, ax: Any = None
) -> Any:
    """Draw each model's progress against time, and return the matplotlib axes.

    Parameters
    ----------
    models : fitted estimators
        One line for each, with a dot for each iteration.
    metric : {"gap", "objective", "validation_score"}, optional
        By default the gap or, after `partial_fit`, which proves none, the objective.
    labels : list of str, optional
        By default each model's name and the parameters that are not at their defaults.
    ax : matplotlib.axes.Axes, optional
        By default those of a new figure.
    """
    if not models:
        raise ValueError("plot_convergence needs at least one fitted model.")
    for model in models:
        check_is_fitted(model)
    shared = [name for name in _AXES if all(name in model.history_[0] for model in models)]
    metric = metric or shared[0]
    if metric not in shared:
        raise ValueError(f"metric={metric!r} is not in the history of every model; they share {shared}.")
    if labels is not None and len(labels) != len(models):
        raise ValueError(f"labels has {len(labels)} entries for {len(models)} models.")
    if ax is None:
        ax = _new_axes(1)

    curves = [[(entry["time"], entry[metric]) for entry in model.history_] for model in models]
    lines = [ax.plot(*zip(*curve, strict=True), marker="o", markersize=4)[0] for curve in curves]
    positive = [value for curve in curves for _, value in curve if value > 0]
    if metric != "validation_score" and positive and max(positive) > 10 * min(positive):
        ax.set_yscale("log", nonpositive="mask")
    ax.set(xlabel="seconds", ylabel=_AXES[metric], xlim=(0, None))
    ax.grid(alpha=0.3)
    _legend(ax, lines, labels or [" ".join(repr(model).split()) for model in models])
    return ax


def plot_path(search: PathCV, *, metric: str | None = None, axes: Any = None) -> Any:
    """Draw a search's score and its coefficients against the value, and return the two matplotlib axes.

    The band is one standard deviation over the folds, and the dashed line marks the best value.
    Coefficients are the mean over the folds. The hundred that grow largest are drawn, and eight are named.

    Parameters
    ----------
    search : fitted PathCV
    metric : str, optional
        One of several that were scored. By default the one that chose the best value.
    axes : pair of matplotlib.axes.Axes, optional
        By default those of a new figure.
    """
    if not isinstance(search, PathCV):
        raise TypeError(f"plot_path draws a fitted PathCV, not {type(search).__name__}.")
    check_is_fitted(search)
    path, name = search._path, search._parameter()
    if (metric := metric or guiding_metric(search, path)) not in path.points[0].scores:
        raise ValueError(f"metric={metric!r} was not scored; these were: {list(path.points[0].scores)}.")
    top, bottom = axes = _new_axes(2) if axes is None else axes
    values, scores = np.array([point.value for point in path.points]), path.scores(metric)
    mean, spread = scores.mean(axis=1), scores.std(axis=1)
    top.plot(values, mean, marker="o", markersize=4)
    top.fill_between(values, mean - spread, mean + spread, alpha=0.25, linewidth=0)
    is_named = metric == "score" and isinstance(search.scoring, str)
    top.set_ylabel(f"held-out {search.scoring if is_named else metric}", parse_math=False)

    places = path.places or []
    paths = np.array([point.coefficients or [0.0] * len(places) for point in path.points])
    drawn = np.argsort(-abs(paths).max(axis=0), kind="stable")[:_DRAWN]
    bottom.plot(values, paths[:, drawn[_NAMED:]], color="0.75", linewidth=0.7)
    lines, names = bottom.plot(values, paths[:, drawn[:_NAMED]]), getattr(search, "feature_names_in_", None)
    labels = [f"column {places[i][1]}" if names is None else str(names[places[i][1]]) for i in drawn[:_NAMED]]
    if any(place[0] for place in places):
        labels = [f"{label}, output {places[i][0]}" for label, i in zip(labels, drawn, strict=False)]
    if lines:
        _legend(bottom, lines, labels)
    bottom.set(xlabel=name, ylabel="coefficient")
    for ax in axes:
        if values.min() > 0:
            ax.set_xscale("log")
        else:
            ax.set_xscale("symlog", linthresh=values[values > 0].min(initial=1.0))
        if hasattr(search, "best_params_"):
            ax.axvline(search.best_params_[name], color="0.3", linestyle="--", linewidth=1)
        ax.grid(alpha=0.3)
    return axes


def _new_axes(count: int) -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib: pip install matplotlib") from error
    return pyplot.subplots(count, sharex=True, layout="constrained", figsize=(6.4, 3.2 + 1.6 * count))[1]


def _legend(ax: Any, lines: list[Any], labels: list[str]) -> None:
    # As text they keep a leading underscore, which hides a label, and a dollar sign, which starts a formula.
    legend = ax.legend(lines, ["line"] * len(lines), fontsize="small")
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)
