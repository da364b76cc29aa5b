"""Ten values by five folds: PathCV beside a grid search over the same model, and scikit-learn's sweeps."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.linear_model import LassoCV, LogisticRegressionCV, RidgeCV
from sklearn.model_selection import GridSearchCV

import seraplot as sp
from benchmarks.counting import counting
from benchmarks.measure import Report, ratio, seconds, timed
from benchmarks.problems import dense, embeddings, raw, words

Rows = Iterator[list[Any]]
MODELS = {
    "log loss": sp.SGDClassifier(loss="log_loss"),
    "softmax": sp.SGDClassifier(loss="log_loss", multi_class="multinomial"),
    "hinge": sp.LinearSVC(),
    "ridge": sp.SGDRegressor(),
    "lasso": sp.SGDRegressor(penalty="l1"),
}


def run(args: Namespace, report: Report) -> None:
    header = [
        "Generated data",
        "Model",
        "PathCV",
        "GridSearchCV",
        "scikit-learn's sweep",
        "Best score: ours, theirs",
    ]
    report.table(header, _times(args.scale))
    report.table(["Launches on a GPU, counted", "One fit", "The sweep", "Ratio"], _calls(args.scale))


def _values(name: str, y: np.ndarray) -> np.ndarray:
    """A `C` from 0.001 to 100, or the lasso's usual three decades."""
    if name == "lasso":
        return y.std() * np.logspace(-0.5, -3.5, 10)
    return np.logspace(-3, 2, 10) if name == "hinge" else 1 / (0.8 * len(y) * np.logspace(-3, 2, 10))


def _peer(name: str, values: np.ndarray, n_rows: int) -> Any:
    if name == "lasso":
        return LassoCV(alphas=values)
    if name == "ridge":
        return RidgeCV(values * 0.8 * n_rows)
    settings = {"l1_ratios": (0,), "scoring": "accuracy", "use_legacy_attributes": False}
    return None if name == "hinge" else LogisticRegressionCV(Cs=1 / (values * 0.8 * n_rows), **settings)


def _row(data: str, name: str, X: Any, y: Any) -> list[Any]:
    model, values = MODELS[name], _values(name, y)
    own, search = timed(lambda: sp.PathCV(model, values).fit(X, y))
    grid, reference = timed(
        lambda: GridSearchCV(model, {"c" if name == "hinge" else "alpha": values}).fit(X, y)
    )
    peer, theirs, against = _peer(name, values, len(y)), reference.best_score_, ""
    if peer is not None:
        against = ratio(timed(lambda: peer.fit(X, y))[0] / own)
        theirs = peer.scores_.mean(axis=0).max() if hasattr(peer, "scores_") else theirs
    shape = f"{data} {X.shape[0]:,}×{X.shape[1]:,}"
    return [shape, name, seconds(own), ratio(grid / own), against, f"{search.best_score_:.4f}, {theirs:.4f}"]


def _times(scale: float) -> Rows:
    for data, (X, y) in {
        "small": dense(1000, 20),
        "dense": dense(1e5 * scale, 100),
        "raw": raw(5e4 * scale, 20),
        "tf-idf": words(2e4 * scale, 20_000),
    }.items():
        yield from (_row(data, name, X, y) for name in ("log loss", "hinge"))
    yield _row("30 classes", "softmax", *embeddings(5000 * scale, 128, 30))
    for data, (X, y) in {
        "small": dense(1000, 20, 0),
        "dense": dense(5e4 * scale, 10, 0),
        "large": dense(2e5 * scale, 100, 0),
    }.items():
        yield from (_row(data, name, X, y) for name in ("ridge", "lasso"))


def _calls(scale: float) -> Rows:
    X, y = dense(5e4 * scale, 50, dtype=np.float32)
    for name in ("log loss", "hinge"):
        model, counts = clone(MODELS[name]).set_params(device="cuda"), []
        for work in (model, sp.PathCV(model, _values(name, y))):
            with counting() as tally:
                work.fit(X, y)
            counts.append(tally.calls)
        yield [f"{name}, {len(y):,}×50", *(f"{count:,}" for count in counts), ratio(counts[1] / counts[0])]
