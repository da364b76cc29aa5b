"""A linear probe on embeddings: the softmax beside scikit-learn's LogisticRegression, at the same C."""

import argparse
import pickle
import time
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

import seraplot as sp

HELD_OUT = 0.2
ROW = "{:20}{:>8}{:>8}{:>10}{:>10}  {}"


def generated(n: int = 20_000, p: int = 256, classes: int = 200) -> tuple[np.ndarray, np.ndarray]:
    """Unit vectors whose classes come in families of ten that are easy to confuse."""
    rng = np.random.default_rng(0)
    y = rng.integers(classes, size=n)
    centres = rng.standard_normal((classes // 10, p)).repeat(10, axis=0) + 0.6 * rng.standard_normal(
        (classes, p)
    )
    X = (centres[y] + 3 * rng.standard_normal((n, p))) / np.arange(1, p + 1) ** 0.4
    return (X / np.linalg.norm(X, axis=1, keepdims=True)).astype(np.float32), y


def arrays_in(path: Path) -> list[Any]:
    """None of these loaders runs code from the file."""
    if path.suffix == ".npy":
        return [np.load(path)]
    if path.suffix == ".npz":
        with np.load(path) as archive:
            return list(archive.values())
    if path.suffix != ".pt":
        raise ValueError(f"{path} is not a .npy, .npz or .pt file.")
    import torch

    content = torch.load(path, map_location="cpu", weights_only=True)
    parts = (
        content.values()
        if isinstance(content, dict)
        else content
        if isinstance(content, list | tuple)
        else [content]
    )
    parts = [part.float() if getattr(part, "dtype", None) == torch.bfloat16 else part for part in parts]
    return [part.numpy(force=True) if torch.is_tensor(part) else np.asarray(part) for part in parts]


def from_files(paths: list[Path]) -> tuple[np.ndarray, np.ndarray]:
    """The one matrix among the files' arrays, and the one vector of its length."""
    arrays = [array for path in paths for array in arrays_in(path)]
    arrays = [array[:, 0] if array.shape[1:] == (1,) else array for array in arrays]
    matrices = [array for array in arrays if array.ndim == 2]
    vectors = [array for array in arrays if matrices and array.shape == matrices[0].shape[:1]]
    if len(matrices) != 1 or len(vectors) != 1:
        shapes = [array.shape for array in arrays]
        raise ValueError(
            f"Expected one (n, p) array of embeddings and one (n,) of labels, but found {shapes}."
        )
    return matrices[0], vectors[0]


def held_out(y: np.ndarray) -> np.ndarray:
    """A random fifth of the rows, but never the first of a class, so that training sees them all."""
    is_held = np.random.default_rng(0).random(len(y)) < HELD_OUT
    is_held[np.unique(y, return_index=True)[1]] = False
    if not is_held.any():
        raise ValueError("There are too few rows in each class to hold any out.")
    return is_held


def report(name: str, model: Any, training: tuple[Any, Any], X: np.ndarray, y: np.ndarray) -> None:
    start = time.perf_counter()
    model.fit(*training)
    elapsed, p = time.perf_counter() - start, model.predict_proba(X)
    own = p[np.arange(len(y)), np.searchsorted(model.classes_, y)]
    rank = (p >= own[:, None]).sum(axis=1)
    figures = np.mean(rank <= 1), np.mean(rank <= 5), -np.log(np.maximum(own, 1e-15)).mean()
    note = f"proven within {model.dual_gap_:.0e}, on {model.device_}" if hasattr(model, "dual_gap_") else ""
    print(ROW.format(name, *(f"{figure:.3f}" for figure in figures), f"{elapsed:.2f} s", note), flush=True)


def probe(X: np.ndarray, y: np.ndarray, C: float, has_peer: bool) -> None:
    is_held = held_out(y)
    training, test = (X[~is_held], y[~is_held]), (X[is_held], y[is_held])
    print(
        f"{len(training[1]):,} rows of {X.shape[1]} columns to train on, {len(np.unique(y))} classes, C={C:g}"
    )
    print(ROW.format("held-out rows", "top-1", "top-5", "log loss", "fit", ""))
    alpha = 1 / (C * len(training[1]))
    report(
        "seraplot", sp.SGDClassifier(loss="log_loss", multi_class="multinomial", alpha=alpha), training, *test
    )
    if has_peer:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            report("LogisticRegression", LogisticRegression(C=C, max_iter=1000), training, *test)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "files",
        nargs="*",
        type=Path,
        help=".npy, .npz or .pt files that hold embeddings and labels; by default they are generated",
    )
    parser.add_argument("-C", type=float, default=10.0, help="as in LogisticRegression; 10 by default")
    parser.add_argument("--alone", action="store_true", help="skip scikit-learn, which can take hours")
    args = parser.parse_args()
    if not args.C > 0:
        parser.error("-C must be positive")
    try:
        probe(*(from_files(args.files) if args.files else generated()), args.C, not args.alone)
    except (
        OSError,
        EOFError,
        ValueError,
        TypeError,
        ImportError,
        RuntimeError,
        pickle.UnpicklingError,
        zipfile.BadZipFile,
    ) as error:
        parser.exit(1, f"{' '.join(map(str, args.files))}: {error}\n")
