"""Default fits beside scikit-learn's defaults with the same loss, and beside its fastest solver."""

import math
import statistics
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.preprocessing import MaxAbsScaler, StandardScaler

import seraplot as sp
from benchmarks import problems
from benchmarks.measure import Report, objective, ratio, seconds, timed
from benchmarks.peers import optimum, rivals, sklearn_twin

# A rival has arrived this near the optimum. It gets no slower setting after a fit of so many seconds.
_NEAR, _PATIENCE = 0.01, 2.0
# Columns with larger entries are scaled for scikit-learn.
_LARGEST = 10


def run(args: Namespace, report: Report) -> None:
    loaders = problems.built_in(args.scale) | dict(problems.from_folder(args.data) if args.data else ())
    defaults: dict[str, dict[str, float]] = {"SVM": {}, "SGD": {}}
    fastest: dict[str, dict[str, float]] = {"SVM": {}, "SGD": {}}

    def rows() -> Iterator[list[Any]]:
        for name, load in loaders.items():
            X, y = load()
            kinds = (
                (sp.LinearSVC, sp.SGDClassifier)
                if problems.has_classes(y)
                else (sp.LinearSVR, sp.SGDRegressor)
            )
            for family, kind in zip(defaults, kinds, strict=True):
                own, ours = timed(lambda k=kind, X=X, y=y: k(device="cpu").fit(X, y))
                race = _Race(ours, X, y)
                peer, excess = race.result(sklearn_twin(ours))
                defaults[family][name], (best, winner) = peer / own, race.fastest()
                fastest[family] |= {name: best / own} if winner else {}
                yield [
                    name + ", scaled" * bool(race.scaling),
                    kind.__name__,
                    seconds(own),
                    f"{ours.dual_gap_:.0e}",
                    ratio(peer / own),
                    f"{excess:.0e}",
                    f"{ratio(best / own)} {winner}" if winner else "none arrives",
                ]

    report.table(
        ["Data", "Model", "seraplot", "proven gap", "Default", "its excess", "Fastest to 1%"], rows()
    )
    for title, ratios in (("default", defaults), ("fastest", fastest)):
        for family, own in ratios.items():
            mean, worst = ratio(statistics.geometric_mean(own.values())), ratio(min(own.values()))
            report.line(f"\n{family} beside the {title}: geometric mean {mean}, worst {worst}")
    if args.chart:
        _draw(defaults, args.chart)


class _Race:
    """scikit-learn's side. Behind a scaler, it is timed with it and judged on the scaled problem."""

    def __init__(self, ours: Any, X: Any, y: np.ndarray) -> None:
        self.ours, self.X, self.y, self.scaling = ours, X, y, 0.0
        if abs(X).max() > _LARGEST:
            scaler = MaxAbsScaler() if scipy.sparse.issparse(X) else StandardScaler()
            self.scaling, self.X = timed(lambda: scaler.fit_transform(X))
        self.best = optimum(ours, self.X, y)

    def result(self, peer: Any, budget: float = 0.5) -> tuple[float, float]:
        """Its seconds and its excess."""
        elapsed, fitted = timed(lambda: peer.fit(self.X, self.y), budget)
        return elapsed + self.scaling, objective(self.ours, self.X, self.y, fitted) / self.best - 1

    def fastest(self) -> tuple[float, str]:
        least, winner = math.inf, ""
        for ladder in rivals(self.ours, self.X):
            for peer in ladder:
                try:
                    elapsed, excess = self.result(peer, 0.02)
                except ValueError:  # its SGD overflowed
                    break
                if excess <= _NEAR and elapsed < least:
                    least, winner = elapsed, type(peer).__name__
                if elapsed >= min(least, _PATIENCE):
                    break
        return least, winner


def _draw(ratios: dict[str, dict[str, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    names = list(ratios["SVM"])
    figure = Figure(figsize=(7.5, 1.2 + 0.3 * len(names)), layout="constrained")
    ax = figure.subplots()
    for (family, own), marker in zip(ratios.items(), "oD", strict=True):
        ax.plot([own[name] for name in names], range(len(names)), marker, label=family)
    ax.axvline(1, color="black", linewidth=1)
    ax.set_yticks(range(len(names)), names, parse_math=False)
    ax.set(xscale="log", xlabel="scikit-learn's time ÷ seraplot's, both with default settings")
    ax.xaxis.set_major_formatter("{x:g}x")
    ax.invert_yaxis()
    ax.grid(alpha=0.3)
    ax.legend()
    figure.savefig(path, dpi=110)
