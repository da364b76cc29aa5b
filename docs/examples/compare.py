"""Train all four models with default settings on raw data, beside scikit-learn's with the same loss.

Then fit a softmax on 100 generated classes, and sweep the regularisation.
"""

import argparse
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from sklearn import datasets, linear_model, svm
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from threadpoolctl import threadpool_limits

import seraplot as sp

CLASSIFIERS = [
    (sp.LinearSVC(), svm.LinearSVC(loss="hinge", random_state=0)),
    (sp.SGDClassifier(), linear_model.SGDClassifier(random_state=0)),
]
REGRESSORS = [
    (sp.LinearSVR(), svm.LinearSVR(epsilon=0.1, random_state=0)),
    (sp.SGDRegressor(), linear_model.SGDRegressor(random_state=0)),
]
MOST_CLASSES = 100
STRENGTHS = np.logspace(-3, 1, 10)
ROW = "{:16}{:15}{:10}{:>9}{:>11}  {:8}{:>13}{:>11}"


def bundled() -> list[tuple[str, Any, Any, list[Any]]]:
    X, y = datasets.make_blobs(8000, 128, centers=100, cluster_std=20, random_state=0)
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    digits, labels = datasets.load_digits(return_X_y=True)
    # alpha is 1 / (C n), where a fit has three quarters of the rows, and a fold four fifths of those.
    softmax = sp.SGDClassifier("log_loss", multi_class="multinomial", alpha=1 / (10 * 0.75 * len(y)))
    alphas = 1 / (STRENGTHS * 0.6 * len(labels))
    search = linear_model.LogisticRegressionCV(
        Cs=STRENGTHS, l1_ratios=(0,), scoring="accuracy", use_legacy_attributes=False
    )
    return [
        ("breast cancer", *datasets.load_breast_cancer(return_X_y=True), CLASSIFIERS),
        ("digits", *datasets.load_digits(return_X_y=True), CLASSIFIERS),
        ("diabetes", *datasets.load_diabetes(return_X_y=True, scaled=False), REGRESSORS),
        ("100 blobs", X, y, [(softmax, linear_model.LogisticRegression(C=10))]),
        ("digits, sweep", digits / 16, labels, [(sp.PathCV(clone(softmax), alphas), search)]),
    ]


def from_file(path: Path) -> list[tuple[str, Any, Any, list[Any]]]:
    X, y = datasets.load_svmlight_file(path)
    if X.nnz < 2**31 and X.shape[1] < 2**31:  # scikit-learn's solvers take no wider indices
        X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)
    has_classes = (y == y.round()).all() and len(np.unique(y)) <= MOST_CLASSES
    if not has_classes:
        print("The targets are not class labels, so only the regressors run.")
    return [(path.name[:15], X, y, CLASSIFIERS * bool(has_classes) + REGRESSORS)]


def trial(model: Any, X_train: Any, X_test: Any, y_train: Any, y_test: Any) -> tuple[str, str]:
    start = time.perf_counter()
    model.fit(X_train, y_train)
    elapsed = time.perf_counter() - start
    return f"{model.score(X_test, y_test):.3g}", f"{elapsed * 1e3:.1f} ms"


def compare(jobs: list[tuple[str, Any, Any, list[Any]]]) -> None:
    sp.LinearSVC().fit([[0], [1]], [0, 1])  # the first fit of a process also looks up its BLAS libraries
    print(ROW.format("data", "model", "held-out", "seraplot", "time", "device", "scikit-learn", "time"))
    for name, X, y, pairs in jobs:
        split = train_test_split(X, y, test_size=0.25, random_state=0)
        for ours, theirs in pairs:
            own = trial(ours, *split)
            # On data this small, scikit-learn's solvers are quickest with one BLAS thread.
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning), threadpool_limits(1):
                peer = trial(theirs, *split)
            metric = "accuracy" if hasattr(ours, "classes_") else "R2"
            device = getattr(ours, "best_estimator_", ours).device_
            print(ROW.format(name, type(ours).__name__, metric, *own, device, *peer), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "file", nargs="?", type=Path, help="data in LIBSVM format; by default, scikit-learn's own"
    )
    path = parser.parse_args().file
    try:
        compare(from_file(path) if path else bundled())
    except (OSError, ValueError) as error:
        parser.exit(1, f"{path}: {error}\n")
