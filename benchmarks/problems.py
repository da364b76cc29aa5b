"""Generated data, the data that scikit-learn ships, and data from a folder."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from sklearn import datasets
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import OneHotEncoder

Data = tuple[Any, np.ndarray]


def labelled(xp: Any, rng: Any, X: Any, classes: int) -> Any:
    """Noisy linear labels for X, or a real target if `classes` is 0."""
    outputs = classes if classes > 2 else 1
    signal = X @ rng.standard_normal((X.shape[1], outputs)).astype(X.dtype)
    signal = (signal - signal.mean(axis=0)) / signal.std() + 0.4 * rng.standard_normal(signal.shape) + 0.2
    return (
        signal.argmax(axis=1)
        if classes > 2
        else (signal[:, 0] > 0).astype(xp.int64)
        if classes
        else signal[:, 0]
    )


def dense(n: float, p: int, classes: int = 2, dtype: Any = np.float64, xp: Any = np) -> Data:
    rng = xp.random.default_rng(1)
    X = rng.standard_normal((int(n), p), dtype=dtype)
    return X, labelled(xp, rng, X, classes)


def raw(n: float, p: int, classes: int = 2) -> Data:
    """Correlated, skewed columns whose units span five decades."""
    X, y = dense(n, p, classes)
    return (X + X[:, :1] + 0.2 * X**2 + 3) * np.logspace(-1, 4, p), y if classes else 1000 * y + 5000


def rare(n: float, p: int) -> Data:
    """A weak signal and 3% positives, so that the best hinge model has w near 0."""
    X, y = dense(n, p, 0)
    y = y + np.random.default_rng(2).standard_normal(len(y))
    return X, (y > np.quantile(y, 0.97)).astype(int)


def words(
    n: float, p: int, per_row: int = 80, classes: int = 2, dtype: Any = np.float64, tfidf: bool = True
) -> Data:
    """Documents whose words follow Zipf's law."""
    rng, n = np.random.default_rng(1), int(n)
    columns = ((p / 20 + 1) ** rng.random(n * per_row, np.float32) * 20 - 20).astype(np.int32).clip(0, p - 1)
    indptr = np.arange(0, n * per_row + 1, per_row, dtype=np.int32)
    X = scipy.sparse.csr_matrix((np.ones(n * per_row, dtype), columns, indptr), (n, p))
    X.sum_duplicates()
    X = TfidfTransformer().fit_transform(X) if tfidf else X
    return X, labelled(np, rng, X, classes)


def embeddings(n: float, p: int, classes: int, xp: Any = np) -> Data:
    """Unit float32 vectors with a falling spectrum, whose classes come in families of ten."""
    rng, y = xp.random.default_rng(1), xp.arange(int(n)) % classes
    centres = rng.standard_normal((classes, p), dtype=np.float32)
    centres = 0.6 * centres + rng.standard_normal((classes, p), dtype=np.float32)[xp.arange(classes) // 10]
    X = rng.standard_normal((int(n), p), dtype=np.float32)
    X *= p**0.5 / 6  # so that the classes overlap alike in any dimension
    X += centres[y]
    X *= xp.arange(1, p + 1, dtype=np.float32) ** -0.4
    X /= xp.linalg.norm(X, axis=1, keepdims=True)
    return X, y


def topics(n: float, p: int, classes: int) -> Data:
    """Short documents of common words, and a few words that their class shares with its neighbours."""
    rng, (X, _) = np.random.default_rng(2), words(n, p, 16, tfidf=False)
    y = rng.integers(classes, size=X.shape[0])
    columns = (p // 10 + 8 * y[:, None] + rng.integers(24, size=(len(y), 4))).ravel()
    own = scipy.sparse.csr_matrix((np.ones(len(columns)), (np.arange(len(y)).repeat(4), columns)), X.shape)
    return TfidfTransformer().fit_transform(X + own), y


def mixed(n: float) -> Data:
    """One-hot categories beside a start and an end time in seconds, of which only the difference matters."""
    rng, n = np.random.default_rng(1), int(n)
    codes = (np.array([5, 12, 50, 300, 1000, 3000]) ** rng.random((n, 6))).astype(int)
    hot, start, duration = (
        OneHotEncoder().fit_transform(codes),
        rng.uniform(1.7e9, 1.73e9, n),
        rng.gamma(4, 300, n),
    )
    y = labelled(np, rng, scipy.sparse.hstack([duration[:, None] / 300, hot], format="csr"), 2)
    return scipy.sparse.hstack([np.column_stack([start, start + duration]), hot], format="csr"), y


def built_in(scale: float) -> dict[str, Callable[[], Data]]:
    return {
        "real: iris 150×4": lambda: datasets.load_iris(return_X_y=True),
        "real: breast cancer 569×30": lambda: datasets.load_breast_cancer(return_X_y=True),
        "real: digits 1797×64": lambda: datasets.load_digits(return_X_y=True),
        "dense 100k×50": lambda: dense(1e5 * scale, 50),
        "dense 20k×300": lambda: dense(2e4 * scale, 300),
        "10 classes 30k×40": lambda: dense(3e4 * scale, 40, 10),
        "raw 50k×20": lambda: raw(5e4 * scale, 20),
        "rare class 100k×30": lambda: rare(1e5 * scale, 30),
        "wide 1k×5k": lambda: dense(1e3 * scale, 5000),
        "square 2k×1.2k": lambda: dense(2e3 * scale, 1200),
        "tf-idf 100k×100k": lambda: words(1e5 * scale, 100_000),
        "counts 30k×2k": lambda: words(3e4 * scale, 2000, 20, tfidf=False),
        "one-hot and times 50k×4k": lambda: mixed(5e4 * scale),
        "real: diabetes 442×10": lambda: datasets.load_diabetes(return_X_y=True, scaled=False),
        "dense 100k×30": lambda: dense(1e5 * scale, 30, 0),
        "raw 50k×15": lambda: raw(5e4 * scale, 15, 0),
        "tf-idf 50k×50k": lambda: words(5e4 * scale, 50_000, classes=0),
    }


def from_folder(folder: Path) -> Iterator[tuple[str, Callable[[], Data]]]:
    """`.npz` files hold `y` and `X` or the parts of a CSR matrix; `.svm` and `.libsvm` are LIBSVM."""
    for path in sorted(folder.iterdir()):
        if path.suffix in (".npz", ".svm", ".libsvm"):
            yield path.stem, lambda path=path: _read(path)


def _read(path: Path) -> Data:
    if path.suffix != ".npz":
        return datasets.load_svmlight_file(path)
    with np.load(path) as parts:
        if "X" in parts:
            return np.ascontiguousarray(parts["X"], float), parts["y"]
        csr = parts["data"].astype(float), parts["indices"], parts["indptr"]
        return scipy.sparse.csr_matrix(csr, parts["shape"]), parts["y"]


def has_classes(y: np.ndarray) -> bool:
    return len(np.unique(y)) <= 100 and bool((y == np.round(y)).all())
