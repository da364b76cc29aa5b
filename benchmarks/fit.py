"""Default fits beside scikit-learn's defaults with the same loss."""

import statistics
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import seraplot as sp
from benchmarks import problems
from benchmarks.measure import Report, objective, ratio, seconds, timed
from benchmarks.peers import optimum, sklearn_twin


def run(args: Namespace, report: Report) -> None:
    loaders = problems.built_in(args.scale) | dict(problems.from_folder(args.data) if args.data else ())
    ratios: dict[str, dict[str, float]] = {"SVM": {}, "SGD": {}}

    def rows() -> Iterator[list[Any]]:
        for name, load in loaders.items():
            X, y = load()
            kinds = (
                (sp.LinearSVC, sp.SGDClassifier)
                if problems.has_classes(y)
                else (sp.LinearSVR, sp.SGDRegressor)
            )
            for family, kind in zip(ratios, kinds, strict=True):
                ours = kind(device="cpu")
                (own, _), (peer, fitted) = (
                    timed(lambda m=m, X=X, y=y: m.fit(X, y)) for m in (ours, sklearn_twin(ours))
                )
                best, ratios[family][name] = optimum(ours, X, y, ours, fitted), peer / own
                excesses = [f"{objective(ours, X, y, model) / best - 1:.0e}" for model in (ours, fitted)]
                yield [
                    name,
                    kind.__name__,
                    seconds(own),
                    excesses[0],
                    seconds(peer),
                    excesses[1],
                    ratio(peer / own),
                ]

    report.table(["Data", "Model", "seraplot", "excess", "scikit-learn", "excess", "Speed-up"], rows())
    for family, own in ratios.items():
        mean, worst = ratio(statistics.geometric_mean(own.values())), ratio(min(own.values()))
        report.line(f"\n{family}: geometric mean {mean}, worst {worst}")
    if args.chart:
        _draw(ratios, args.chart)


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
