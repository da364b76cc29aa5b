"""Estimated GPU times, from the calls, reads and bytes of real fits on a counting stand-in."""

import copy
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np

import seraplot as sp
from benchmarks.counting import CARDS, Tally, counting
from benchmarks.measure import Report, seconds
from benchmarks.problems import dense, embeddings, words


def run(args: Namespace, report: Report) -> None:
    report.line("\nThese times are estimates. Nothing here ran on a GPU.")
    report.table(
        [
            "Work",
            "float32 data",
            "Launches",
            "Host reads",
            "Bytes moved, in X",
            "float64 share",
            *(card.name for card in CARDS),
        ],
        _rows(args.scale),
    )


def _count(model: Any, X: Any, y: np.ndarray) -> Tally:
    with counting() as tally:
        model.set_params(device="cuda").fit(X, y)
        return copy.copy(tally)


def _row(name: str, X: Any, tally: Tally) -> list[Any]:
    size = 2 * X.data.nbytes if hasattr(X, "nnz") else X.nbytes
    counts = (
        tally.calls,
        tally.reads,
        f"{tally.bytes / size:.1f}",
        f"{tally.double / (tally.double + tally.single):.1%}",
    )
    return [name, f"{X.shape[0]:,}×{X.shape[1]:,}", *counts, *map(seconds, tally.host_times)]


def _rows(scale: float) -> Iterator[list[Any]]:
    X, t = dense(2e7 * scale, 128, 0, np.float32)
    yield _row("LinearSVC", X, _count(sp.LinearSVC(), X, t > 0))
    yield _row("LinearSVR", X, _count(sp.LinearSVR(), X, t))
    yield _row("SGDClassifier", X, _count(sp.SGDClassifier(), X, t > 0))
    yield _row("SGDRegressor", X, _count(sp.SGDRegressor(), X, t))
    del X, t
    for name, (X, y) in {
        "": dense(1e6 * scale, 100, 2, np.float32),
        ", 10 classes": dense(1e6 * scale, 100, 10, np.float32),
        ", sparse": words(2e6 * scale, int(1e6 * scale), 100, dtype=np.float32),
    }.items():
        for kind in (sp.LinearSVC, sp.SGDClassifier):
            yield _row(kind.__name__ + name, X, _count(kind(), X, y))
    X, y = embeddings(1e5 * scale, 768, 1000)
    softmax = sp.SGDClassifier("log_loss", multi_class="multinomial", alpha=0.1 / len(y))
    yield _row("softmax, 1,000 classes", X, _count(softmax, X, y))
