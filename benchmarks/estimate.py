"""Estimated H100 times, from the calls, reads and bytes of real fits on a counting stand-in."""

import copy
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np

import seraplot as sp
from benchmarks.counting import BANDWIDTH, Tally, counting
from benchmarks.measure import Report, seconds
from benchmarks.problems import dense, words


def run(args: Namespace, report: Report) -> None:
    report.line("\nThese times are estimates. Nothing here ran on a GPU.")
    report.table(
        ["Work", "float32 data", "Array calls", "Host reads", "Bytes moved, in X", "Estimate"],
        _rows(args.scale),
    )


def _count(model: Any, X: Any, y: np.ndarray) -> Tally:
    with counting() as tally:
        model.set_params(device="cuda").fit(X, y)
        return copy.copy(tally)


def _row(name: str, X: Any, tally: Tally) -> list[Any]:
    size, elapsed = 2 * X.data.nbytes if hasattr(X, "nnz") else X.nbytes, tally.host_time
    counts = tally.calls, tally.reads, f"{tally.bytes / size:.1f}"
    return [
        name,
        f"{X.shape[0]:,}×{X.shape[1]:,}",
        *counts,
        f"{seconds(elapsed)} ({elapsed * BANDWIDTH / size:.1f} reads)",
    ]


def _rows(scale: float) -> Iterator[list[Any]]:
    X, t = dense(2e7 * scale, 128, 0, np.float32)
    yield _row("LinearSVC", X, _count(sp.LinearSVC(), X, t > 0))
    yield _row("LinearSVR", X, _count(sp.LinearSVR(), X, t))
    yield _row("SGDClassifier", X, _count(sp.SGDClassifier(), X, t > 0))
    yield _row("SGDClassifier, first epoch", X, _count(sp.SGDClassifier(tol=None, max_iter=1), X, t > 0))
    del X, t
    for name, (X, y) in {
        "": dense(1e6 * scale, 100, 2, np.float32),
        ", 10 classes": dense(1e6 * scale, 100, 10, np.float32),
        ", sparse": words(2e6 * scale, int(1e6 * scale), 100, dtype=np.float32),
    }.items():
        for kind in (sp.LinearSVC, sp.SGDClassifier):
            yield _row(kind.__name__ + name, X, _count(kind(), X, y))
