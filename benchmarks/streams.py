"""`partial_fit` beside scikit-learn's: its time, its distance from the optimum, and how it follows drift."""

import pickle
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.base import clone

import seraplot as sp
from benchmarks.measure import Report, objective, ratio, seconds, timed
from benchmarks.peers import optimum, sklearn_twin
from benchmarks.problems import dense, mixed, raw, topics, words

Rows = Iterator[list[Any]]
_CONSTANT_RATES = (1e-3, 1e-2)
_HELD = 20_000  # rows that are scored, and not learnt


def run(args: Namespace, report: Report) -> None:
    header = ["Generated data", "Chunk", "A call", "scikit-learn", "Speed-up", "Held-out score: ours, theirs"]
    report.table([*header, "Pickle ÷ coefficients"], _times(args.scale))
    report.table(["Generated data", "Loss", "Excess", "scikit-learn's"], _steady(args.scale))
    rates = [f"constant {rate:g}" for rate in _CONSTANT_RATES]
    report.table(
        ["The truth", "Error on the next chunk", "seraplot", "scikit-learn", *rates], _drift(args.scale)
    )


def _chunks(X: Any, y: np.ndarray, size: int) -> list[tuple[Any, np.ndarray]]:
    return [(X[start : start + size], y[start : start + size]) for start in range(0, len(y), size)]


def _model_for(y: np.ndarray, **settings: Any) -> tuple[Any, dict[str, Any]]:
    if y.dtype == float:
        return sp.SGDRegressor(**settings), {}
    return sp.SGDClassifier(**settings), {"classes": np.unique(y)}


def _streamed(model: Any, chunks: list[tuple[Any, np.ndarray]], classes: dict[str, Any]) -> Any:
    model = clone(model)
    for X, y in chunks:
        model.partial_fit(X, y, **classes)
    return model


def _hashed(n: float, width: int, classes: int) -> tuple[Any, np.ndarray]:
    X, y = topics(n, 200_000, classes)
    X = X.tocoo()
    return scipy.sparse.csr_matrix((X.data, (X.row, X.col.astype(int) * 7919 % width)), (len(y), width)), y


def _times(scale: float) -> Rows:
    cases = [
        ("77 classes, 2¹⁸ hashed columns", _hashed(2e4 * scale + _HELD, 2**18, 77), 500),
        ("2 classes, 2²⁰ hashed columns", _hashed(1e3 * scale + _HELD, 2**20, 2), 1),
        ("2 classes, 2²⁰ hashed columns", _hashed(3e4 * scale + _HELD, 2**20, 2), 100),
        ("2 classes, 50,000 columns of tf-idf", words(5e4 * scale + _HELD, 50_000), 1000),
    ]
    for name, classes in (("2 classes", 2), ("regression", 0), ("10 classes", 10)):
        cases += [
            (f"{name}, {p} dense columns", dense(3e5 * scale + _HELD, p, classes), 1000) for p in (20, 200)
        ]
    for name, (X, y), size in cases:
        (ours, classes), chunks = _model_for(y), _chunks(X[_HELD:], y[_HELD:], size)
        (own, mine), (peer, theirs) = (
            timed(lambda m=m, c=chunks, k=classes: _streamed(m, c, k)) for m in (ours, sklearn_twin(ours))
        )
        scores = ", ".join(f"{model.score(X[:_HELD], y[:_HELD]):.3f}" for model in (mine, theirs))
        kept = ratio(len(pickle.dumps(mine)) / mine.coef_.nbytes) if scipy.sparse.issparse(X) else ""
        times = [seconds(total / len(chunks)) for total in (own, peer)]
        yield [name, f"{size:,}", *times, ratio(peer / own), scores, kept]


def _steady(scale: float) -> Rows:
    n, (narrow, t) = 1e5 * scale, dense(1e5 * scale, 10, 0)
    for name, (X, y) in {
        "1% positives, 10 columns": (narrow, (t > np.quantile(t, 0.99)).astype(int)),
        "raw, 20 columns": raw(n, 20),
        "raw, 200 columns": raw(n, 200),
        "counts of 2,000 words": words(n, 2000, 20, tfidf=False),
        "counts of 20,000 words": words(n, 20_000, 40, tfidf=False),
        "one-hot and times": mixed(n),
    }.items():
        for loss in ("hinge", "log_loss"):
            ours, classes = _model_for(y, loss=loss)
            models = [_streamed(model, _chunks(X, y, 1000), classes) for model in (ours, sklearn_twin(ours))]
            best = optimum(ours, X, y)
            yield [name, loss, *(f"{objective(ours, X, y, model) / best - 1:.0e}" for model in models)]


def _drift(scale: float) -> Rows:
    rng, n = np.random.default_rng(0), int(3e4 * scale)
    X, noise, time = rng.standard_normal((n, 20)), 0.3 * rng.standard_normal(n), np.linspace(0, 1, n)
    first, second = X[:, :10].sum(axis=1) / 10**0.5, X[:, 10:].sum(axis=1) / 10**0.5
    for name, angle in {
        "stays": 0 * time,
        "turns by a quarter": np.pi / 2 * time,
        "turns twice round": 4 * np.pi * time,
        "flips once": np.pi * (time > 0.7),
    }.items():
        t = np.cos(angle) * first + np.sin(angle) * second + noise
        for measure, y in (("squared", t), ("share wrong", (t > 0).astype(int))):
            ours, classes = _model_for(y)
            peers = [sklearn_twin(ours, learning_rate="constant", eta0=rate) for rate in _CONSTANT_RATES]
            models = ours, sklearn_twin(ours), *peers
            yield [name, measure, *(f"{_error(model, _chunks(X, y, 200), classes):.3f}" for model in models)]


def _error(model: Any, chunks: list[tuple[Any, np.ndarray]], classes: dict[str, Any]) -> float:
    """Over the second half of the stream, each chunk predicted before it is learnt."""
    model, errors = _streamed(model, chunks[: len(chunks) // 2], classes), []
    for X, y in chunks[len(chunks) // 2 :]:
        errors.append(np.mean((model.predict(X) - y) ** 2))
        model.partial_fit(X, y)
    return float(np.mean(errors))
