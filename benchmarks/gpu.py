"""The CuPy tests, then default fits on a GPU beside L-BFGS on that GPU and scikit-learn on the CPU."""

import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import clone

import seraplot as sp
from benchmarks.measure import Report, objective, ratio, seconds, timed
from benchmarks.peers import lbfgs, optimum, sklearn_twin
from benchmarks.problems import dense, embeddings, words

Rows = Iterator[list[Any]]
_REHEARSAL_SCALE = 0.005
# scikit-learn would take hours on the whole. Its time grows at least as fast as the rows do.
_PEER_ENTRIES = 4e6


def run(args: Namespace, report: Report) -> None:
    tests = [
        "pytest",
        "-q",
        "-rf",
        str(Path(__file__).parents[1] / "tests"),
        "-k",
        "cupy or real_gpu or cuda_tensors or cudf",
    ]
    if args.rehearse:
        xp, scale = np, args.scale * _REHEARSAL_SCALE
        report.line("\nA rehearsal on the CPU: none of these is a GPU figure.")
    else:
        report.line("\n" + subprocess.check_output([sys.executable, "-m", "seraplot"], text=True))
        sp.LinearSVC(device="cuda").fit([[0], [1]], [0, 1])  # says what is missing, if anything is
        import cupy as xp

        scale = args.scale
    has_passed = subprocess.call([sys.executable, "-m", *tests]) == 0
    report.line(
        f"\nThe CuPy tests {'FAILED' if not has_passed else 'were skipped' if args.rehearse else 'passed'}."
    )
    header = ["Model", "float32 data", "Time", "excess", "Reads of X", "L-BFGS", "scikit-learn, scaled up"]
    report.table(header, _resident(xp, scale))
    report.table(
        ["Probe on generated embeddings", "Time", "Proven gap", "Passes", "Accuracy"], _probe(xp, scale)
    )
    report.table(["From the host, with the transfer", "Data", "Time", "CPU time"], _from_host(xp, scale))
    sys.exit(not has_passed)


def _host(array: Any) -> Any:
    return array.get() if hasattr(array, "get") else array


def _row(xp: Any, model: Any, X: Any, y: Any) -> list[Any]:
    vector, is_sparse = xp.ones(X.shape[1], X.dtype), hasattr(X, "nnz")
    read = timed(lambda: float((X @ vector)[0]))[0]
    own = timed(lambda: model.fit(X, y))[0]  # a fit ends by reading its result, so the device has finished
    best, near = optimum(model, X, y, model, xp=xp), 1e-3 if hasattr(model, "c") else 1e-2
    rival = ""
    if not is_sparse:
        # Both to the same distance from the optimum.
        rough = clone(model).set_params(tol=near)
        (theirs, arrived), (ours, _) = (
            timed(lambda: lbfgs(model, X, y, best * (1 + near), xp)),
            timed(lambda: rough.fit(X, y)),
        )
        rival = ratio(theirs / ours) if arrived else "never arrives"
    few = min(X.shape[0], int(_PEER_ENTRIES * X.shape[0] / (X.nnz if is_sparse else X.size)))
    sample = _host(X[:few]), _host(y[:few])
    peer = timed(lambda: sklearn_twin(model).fit(*sample))[0] * X.shape[0] / few
    shape = f"{X.shape[0]:,}×{X.shape[1]:,}{' sparse' * is_sparse}, {len(np.atleast_2d(model.coef_))} outputs"
    excess = objective(model, X, y, xp=xp) / best - 1
    return [
        type(model).__name__,
        shape,
        seconds(own),
        f"{excess:.0e}",
        f"{own / read:.0f}",
        rival,
        ratio(peer / own),
    ]


def _resident(xp: Any, scale: float) -> Rows:
    for n, p, classes in ((2e7, 128, 2), (2e7, 128, 0), (1e6, 100, 2), (1e6, 100, 10)):
        X, y = dense(n * scale, p, classes, np.float32, xp)
        for kind in (sp.LinearSVC, sp.SGDClassifier) if classes else (sp.LinearSVR, sp.SGDRegressor):
            yield _row(xp, kind(), X, y)
        del X, y
    X, y = words(2e6 * scale, int(1e6 * scale), 100, dtype=np.float32)
    if xp is not np:
        import cupyx.scipy.sparse

        X, y = cupyx.scipy.sparse.csr_matrix(X), xp.asarray(y)
    for kind in (sp.LinearSVC, sp.SGDClassifier):
        yield _row(xp, kind(), X, y)


def _probe(xp: Any, scale: float) -> Rows:
    """The shape of ImageNet under a ViT. The goal on an H100 is 10 s."""
    X, y = embeddings(1_281_167 * scale, 768, classes := 1000 if scale > 0.01 else 100, xp)
    model = sp.SGDClassifier(loss="log_loss", multi_class="multinomial", alpha=0.1 / len(y))
    own = timed(lambda: model.fit(X, y))[0]
    figures = f"{model.dual_gap_:.0e}", f"{model.history_[-1]['passes']:.0f}", f"{model.score(X, y):.3f}"
    yield [f"softmax, {len(y):,}×768, {classes:,} classes", seconds(own), *figures]


def _from_host(xp: Any, scale: float) -> Rows:
    X, y = dense(5e6 * scale, 100, dtype=np.float32)
    device = "cpu" if xp is np else "cuda"
    for name, limit in (("uploaded once", 0), ("streamed through half its size", X.nbytes // 2)):
        if xp is not np:
            xp.get_default_memory_pool().free_all_blocks()
            xp.get_default_memory_pool().set_limit(limit)
        for kind in (sp.LinearSVC, sp.SGDClassifier):
            times = [timed(lambda k=kind, d=where: k(device=d).fit(X, y))[0] for where in (device, "cpu")]
            yield [f"{kind.__name__}, {name}", f"{len(X):,}×100", *map(seconds, times)]
