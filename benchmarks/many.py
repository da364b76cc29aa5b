"""Many classes, labels and targets beside scikit-learn, and their memory."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.multiclass import OneVsRestClassifier

import seraplot as sp
from benchmarks.measure import Report, peak_bytes, ratio, seconds, timed
from benchmarks.peers import sklearn_twin
from benchmarks.problems import dense, embeddings, topics, words

Rows = Iterator[list[Any]]
SOFTMAX = sp.SGDClassifier(loss="log_loss", multi_class="multinomial", alpha=1e-5)
MODELS = {"softmax": SOFTMAX, "log loss": sp.SGDClassifier(loss="log_loss"), "hinge": sp.LinearSVC()}


def run(args: Namespace, report: Report) -> None:
    report.table(["Generated data", "Model", "seraplot", "scikit-learn", "Speed-up"], _times(args.scale))
    report.table(["Beside float32 X", *MODELS], _memory(args.scale))


def _row(data: str, name: str, ours: Any, theirs: Any, X: Any, y: Any) -> list[Any]:
    own, peer = (timed(lambda m=m: clone(m).fit(X, y))[0] for m in (ours, theirs))
    return [f"{data}, {X.shape[0]:,}×{X.shape[1]:,}", name, seconds(own), seconds(peer), ratio(peer / own)]


def _times(scale: float) -> Rows:
    for data, (X, y) in {
        "100 classes of embeddings": embeddings(1e4 * scale, 256, 100),
        "250 classes of one or two rows": embeddings(375, 256, 250),
        "200 classes of text": topics(2e4 * scale, 50_000, 200),
    }.items():
        for name, model in MODELS.items():
            yield _row(data, name, model, sklearn_twin(model, n_rows=len(y)), X, y)
    rng = np.random.default_rng(2)
    for X, _ in (dense(2e4 * scale, 100), words(2e4 * scale, 20_000)):
        signal = X @ rng.standard_normal((X.shape[1], 32))
        signal = (signal - signal.mean(axis=0)) / signal.std(axis=0) + 0.3 * rng.standard_normal(signal.shape)
        for name in ("log loss", "hinge"):
            peer = OneVsRestClassifier(sklearn_twin(MODELS[name]))
            yield _row("32 labels", name, MODELS[name], peer, X, (signal > 1.6).astype(int))
        yield _row("32 targets", "squared error", sp.SGDRegressor(), Ridge(1e-4 * len(signal)), X, signal)


def _memory(scale: float) -> Rows:
    X, y = embeddings(1e5 * scale, 48, 1000)
    peaks = (peak_bytes(lambda m=m: clone(m).fit(X, y).predict(X)) for m in MODELS.values())
    yield [f"{len(X):,}×48, 1,000 classes: fit and predict", *(f"{peak / 1e6:.0f} MB" for peak in peaks)]
