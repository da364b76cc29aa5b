"""Predicting, memory, growth, other forms of input, and threads."""

import os
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

import seraplot as sp
from benchmarks.measure import Report, peak_bytes, ratio, seconds, timed
from benchmarks.peers import sklearn_twin
from benchmarks.problems import dense, words
from seraplot import sklearn as door

KINDS = (sp.LinearSVC, sp.SGDClassifier)
_WAYS = ("seraplot.sklearn", "frame", "tensor", "memory map")
Rows = Iterator[list[Any]]


def run(args: Namespace, report: Report) -> None:
    names = [kind.__name__ for kind in KINDS]
    report.table(["predict", "seraplot", "scikit-learn", "Speed-up"], _predicting(args.scale))
    report.table(["Memory on top of X", *names], _memory(args.scale))
    report.table(["Ten times the", *(f"{name}: time, memory" for name in names)], _growth(args.scale))
    report.table(["Time over that of a C-ordered float64 array", *names], _forms(args.scale))
    report.table(["Time over that of arrays and the native class", "Rows", *_WAYS], _ways(args.scale))


def _fit_time(kind: type, X: Any, y: Any, **arguments: Any) -> float:
    return timed(lambda: kind(device="cpu").fit(X, y, **arguments), 1.0)[0]


def _predicting(scale: float) -> Rows:
    for n, p, classes in ((1, 20, 2), (1e6 * scale, 20, 2), (1e6 * scale, 100, 2), (1e6 * scale, 100, 10)):
        X, y = dense(max(n, 2000), p, classes)
        models = [
            model.fit(X[:2000], y[:2000]) for model in (sp.SGDClassifier(), sklearn_twin(sp.SGDClassifier()))
        ]
        own, peer = (timed(lambda m=m, X=X[: int(n)]: m.predict(X))[0] for m in models)
        yield [f"{int(n):,}×{p}, {classes} classes", seconds(own), seconds(peer), ratio(peer / own)]


def _memory(scale: float) -> Rows:
    X, y = dense(1e6 * scale, 100, dtype=np.float32)
    yield [
        f"{len(X):,}×100 float32",
        *(f"{peak_bytes(lambda k=k: k(device='cpu').fit(X, y)) / X.nbytes:.0%}" for k in KINDS),
    ]


def _growth(scale: float) -> Rows:
    pairs = {
        "rows": lambda k: dense(1e5 * scale * k, 50),
        "sparse columns": lambda k: words(3e4 * scale, 50_000 * k),
        "classes": lambda k: dense(5e4 * scale, 40, 4 * k),
    }
    for name, make in pairs.items():
        costs = [
            [
                (_fit_time(kind, *data), peak_bytes(lambda k=kind, d=data: k(device="cpu").fit(*d)))
                for kind in KINDS
            ]
            for data in (make(1), make(10))
        ]
        yield [name, *(", ".join(map(ratio, growth)) for growth in np.divide(costs[1], costs[0]))]


def _forms(scale: float) -> Rows:
    X, y = dense(3e5 * scale, 50)
    clean = [_fit_time(kind, X, y) for kind in KINDS]

    def row(name: str, X: Any, y: Any, **arguments: Any) -> list[str]:
        return [
            name,
            *(
                ratio(_fit_time(kind, X, y, **arguments) / base)
                for kind, base in zip(KINDS, clean, strict=True)
            ),
        ]

    order, names = np.argsort(y), np.array(["no", "yes"])[y]
    yield row("pandas frame", pd.DataFrame(X).add_prefix("x"), pd.Series(y))
    yield row("Fortran order", np.asfortranarray(X), y)
    yield row("string labels", X, names)
    yield row("string labels in a Series", X, pd.Series(names))
    yield row("sample weights", X, y, sample_weight=np.random.default_rng(0).uniform(0.5, 2, len(y)))
    yield row("rows sorted by label", X[order], y[order])
    yield row("float32", X.astype(np.float32), y)
    with threadpool_limits(1):
        yield row("one thread", X, y)
    spinners = [
        subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(os.cpu_count() or 1)
    ]
    try:
        yield row("another process busy on every core", X, y)
    finally:
        for spinner in spinners:
            spinner.kill()


def _ways(scale: float) -> Rows:
    softmax = {"loss": "log_loss", "multi_class": "multinomial", "tol": 1e-5}
    for n in (200, int(2e5 * scale)):
        for name, classes, native, translated in (
            ("squared hinge", 2, sp.LinearSVC(loss="squared_hinge"), door.LinearSVC()),
            ("softmax", 10, sp.SGDClassifier(alpha=1 / n, **softmax), door.LogisticRegression()),
            ("squared error", 0, sp.SGDRegressor(), door.SGDRegressor()),
            ("PathCV", 2, sp.PathCV(sp.SGDClassifier("log_loss"), [1e-2, 1e-3, 1e-4]), None),
        ):
            X, y = dense(n, 50, classes)
            with tempfile.TemporaryDirectory() as folder:
                np.save(path := f"{folder}/X.npy", X)
                tensor = import_module("torch").tensor(X) if find_spec("torch") else None
                ways = (
                    (native, X),
                    (translated, X),
                    (native, pd.DataFrame(X).add_prefix("x")),
                    (native, tensor),
                )
                base, *times = (
                    0 if model is None or rows is None else timed(lambda m=model, X=rows, y=y: m.fit(X, y))[0]
                    for model, rows in (*ways, (native, np.load(path, mmap_mode="r")))
                )
            yield [name, f"{n:,}", *(ratio(time / base) if time else "" for time in times)]
