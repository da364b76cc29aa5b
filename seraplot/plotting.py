"""Pictures of `history_`. They need matplotlib, the `plot` extra."""

from typing import Any

from sklearn.utils.validation import check_is_fitted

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
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise ImportError("plot_convergence needs matplotlib: pip install matplotlib") from error
        ax = pyplot.subplots(layout="constrained")[1]

    curves = [[(entry["time"], entry[metric]) for entry in model.history_] for model in models]
    lines = [ax.plot(*zip(*curve, strict=True), marker="o", markersize=4)[0] for curve in curves]
    positive = [value for curve in curves for _, value in curve if value > 0]
    if metric != "validation_score" and positive and max(positive) > 10 * min(positive):
        ax.set_yscale("log", nonpositive="mask")
    ax.set(xlabel="seconds", ylabel=_AXES[metric], xlim=(0, None))
    ax.grid(alpha=0.3)
    labels = labels or [" ".join(repr(model).split()) for model in models]
    # As text they keep a leading underscore, which hides a label, and a dollar sign, which starts a formula.
    legend = ax.legend(lines, ["line"] * len(lines), fontsize="small")
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)
    return ax
