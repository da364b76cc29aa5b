"""Clocks, the objective that scores every library, and tables."""

import os
import platform
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

LOSSES: dict[str, Callable[..., Any]] = {
    "hinge": lambda xp, f, t: xp.maximum(1 - t * f, 0),
    "squared_hinge": lambda xp, f, t: xp.maximum(1 - t * f, 0) ** 2,
    "log_loss": lambda xp, f, t: xp.logaddexp(0, -t * f),
    "squared_error": lambda xp, f, t: (t - f) ** 2 / 2,
    "epsilon_insensitive": lambda xp, f, t: xp.maximum(abs(t - f) - 0.1, 0),
}
REGRESSION_LOSSES = ("squared_error", "epsilon_insensitive")


def timed(work: Callable[[], Any], budget: float = 0.5) -> tuple[float, Any]:
    """The median seconds and the last result. The first run is a warm-up unless it is long."""
    runs: list[float] = []
    while not runs or (runs[0] < 3 and (len(runs) < 3 or sum(runs) < budget) and len(runs) < 2000):
        start = time.perf_counter()
        result = work()
        runs.append(time.perf_counter() - start)
    return statistics.median(runs[1:] or runs), result


def peak_bytes(work: Callable[[], Any]) -> int:
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def targets(xp: Any, y: Any, classes: Any) -> Any:
    """One column for each output."""
    return (
        y[:, None]
        if classes is None
        else xp.where(y[:, None] == classes[int(len(classes) == 2) :], 1.0, -1.0)
    )


def is_softmax(ours: Any, t: Any) -> bool:
    return getattr(ours, "multi_class", None) == "multinomial" and t.shape[1] > 1


def losses(xp: Any, ours: Any, f: Any, t: Any) -> Any:
    if not is_softmax(ours, t):
        return LOSSES[ours.loss](xp, f, t)
    f = f - f.max(axis=1, keepdims=True)
    return xp.log(xp.exp(f).sum(axis=1)) - (f * (t > 0)).sum(axis=1)


def objective(ours: Any, X: Any, y: Any, fitted: Any = None, xp: Any = np) -> float:
    """The objective that `ours` minimises, at its own coefficients or those of `fitted`."""
    fitted = ours if fitted is None else fitted
    w, b = xp.atleast_2d(xp.asarray(fitted.coef_)), xp.asarray(fitted.intercept_).ravel()
    loss, square, step = 0.0, float((w * w).sum()) / 2, max(1, 2**26 // len(w))
    classes = None if ours.loss in REGRESSION_LOSSES else xp.unique(y)
    for start in range(0, len(y), step):  # so that the scores of many classes fit
        rows = X if step >= len(y) else X[start : start + step]
        scores = (rows @ w.T.astype(X.dtype)).astype(float) + b
        loss += float(losses(xp, ours, scores, targets(xp, y[start : start + step], classes)).sum())
    if hasattr(ours, "c"):
        return square + ours.c * loss
    return loss / len(y) + ours.alpha * (float(abs(w).sum()) if ours.penalty == "l1" else square)


def seconds(value: float) -> str:
    return f"{value:.2f} s" if value >= 1 else f"{value * 1e3:.3g} ms"


def ratio(value: float) -> str:
    return f"{value:.0f}x" if value >= 20 else f"{value:.1f}x" if value >= 2 else f"{value:.2f}x"


class Report:
    """Prints each line as it comes, and keeps a copy in `path`."""

    def __init__(self, path: Path | None) -> None:
        self._path, self._lines = path, []
        versions = ", ".join(f"{name} {version(name)}" for name in ("numpy", "scipy", "scikit-learn"))
        self.line(
            f"{os.cpu_count()} cores ({platform.machine()}), Python {platform.python_version()}, {versions}"
        )

    def line(self, text: str) -> None:
        print(text, flush=True)
        self._lines.append(text)
        if self._path:
            self._path.write_text("\n".join(self._lines) + "\n", encoding="utf-8")

    def table(self, header: list[str], rows: Iterable[Iterable[Any]]) -> None:
        self.line("\n| " + " | ".join(header) + " |\n|" + " --- |" * len(header))
        for row in rows:
            self.line("| " + " | ".join(str(cell).replace("|", r"\|") for cell in row) + " |")
