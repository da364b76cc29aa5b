"""Each feature beside scikit-learn's, on a small and a large input."""

import os
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.base import clone

import seraplot as sp
from benchmarks.measure import Report, objective, ratio, seconds, timed
from benchmarks.peers import optimum, sklearn_twin
from benchmarks.problems import dense, words

Rows = Iterator[list[Any]]


def run(args: Namespace, report: Report) -> None:
    report.table(
        ["Feature", "Data", "seraplot", "excess", "scikit-learn", "excess", "Speed-up"],
        _beside_peer(args.scale),
    )
    report.table(["Ten values of c", "Cold", "Warm", "Speed-up"], _paths(args.scale))
    report.table(
        ["SGDClassifier", "Plain", "With a checkpoint", "Finished run again"], _checkpoints(args.scale)
    )


def _compare(name: str, ours: Any, X: Any, y: Any, scored: bool = True) -> list[Any]:
    (own, mine), (peer, theirs) = (timed(lambda m=m: clone(m).fit(X, y)) for m in (ours, sklearn_twin(ours)))
    best = optimum(ours, X, y) if scored else None
    excesses = [f"{objective(ours, X, y, model) / best - 1:.0e}" if best else "" for model in (mine, theirs)]
    shape = f"{X.shape[0]:,}×{X.shape[1]:,}{' sparse' * hasattr(X, 'nnz')}"
    return [name, shape, seconds(own), excesses[0], seconds(peer), excesses[1], ratio(peer / own)]


def _beside_peer(scale: float) -> Rows:
    small, large, text = dense(1000, 20), dense(3e5 * scale, 100), words(5e4 * scale, 50_000)
    for data in (small, large, text):
        yield _compare("squared hinge", sp.LinearSVC(loss="squared_hinge"), *data)
    for data in (small, large, text):
        yield _compare("L1", sp.SGDClassifier(loss="log_loss", penalty="l1"), *data)
    for data in (dense(200, 2000), words(2000, 20_000)):
        yield _compare("L1, hinge", sp.SGDClassifier(penalty="l1"), *data)
    for data in (small, large):
        yield _compare("class_weight", sp.SGDClassifier(class_weight="balanced"), *data, scored=False)
        yield _compare("early_stopping", sp.SGDClassifier(early_stopping=True), *data, scored=False)
    for X, _ in (small, large):
        ours = sp.SGDClassifier(loss="log_loss")
        models = [model.fit(*dense(1000, X.shape[1], 5)) for model in (ours, sklearn_twin(ours))]
        own, peer = (timed(lambda m=m, X=X: m.predict_proba(X))[0] for m in models)
        yield [
            "predict_proba",
            f"{len(X):,}×{X.shape[1]}",
            seconds(own),
            "",
            seconds(peer),
            "",
            ratio(peer / own),
        ]


def _paths(scale: float) -> Rows:
    def path(X: Any, y: Any, warm: bool) -> None:
        model = sp.LinearSVC(warm_start=warm)
        for c in np.logspace(-2, 1, 10):
            model.set_params(c=c).fit(X, y)

    for X, y in (dense(400, 10), dense(5000, 50), dense(2e5 * scale, 50), words(3e4 * scale, 50_000)):
        cold, warm = (timed(lambda X=X, y=y, w=w: path(X, y, w))[0] for w in (False, True))
        yield [f"{X.shape[0]:,}×{X.shape[1]:,}", seconds(cold), seconds(warm), ratio(cold / warm)]


def _checkpoints(scale: float) -> Rows:
    X, y = dense(5e5 * scale, 100)
    model = sp.SGDClassifier(tol=None, max_iter=50, precondition=False)
    with tempfile.TemporaryDirectory() as os.environ["SERAPLOT_CHECKPOINT_DIR"]:

        def afresh() -> None:
            model.fit(X, y, "run")
            sp.delete_checkpoint("run")

        times = [timed(work)[0] for work in (lambda: model.fit(X, y), afresh)]
        model.fit(X, y, "run")
        yield [
            f"50 plain epochs of {len(X):,}×100",
            *map(seconds, times),
            seconds(timed(lambda: model.fit(X, y, "run"))[0]),
        ]
