"""One case of the GPU benchmark. It prints each cell as soon as it has it."""

import json
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import sklearn
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold

import seraplot as sp
from benchmarks.measure import objective, ratio, seconds, timed
from benchmarks.peers import lbfgs
from benchmarks.problems import dense, embeddings, words

COLUMNS = [
    "Shape",
    "First fit",
    "Warm fit",
    "Proven gap",
    "Peak memory",
    "Reads of X",
    "L-BFGS",
    "LogisticRegression",
]
LOGISTIC = sp.SGDClassifier("log_loss")
SOFTMAX = sp.SGDClassifier("log_loss", multi_class="multinomial", alpha=1e-7)
SWEEP = sp.PathCV(LOGISTIC, np.logspace(-1, -7, 10), cv=KFold(5))


def _dense(n: float, p: int, classes: int) -> Callable[..., Any]:
    return lambda xp, scale: dense(n * scale, p, classes, np.float32, xp)


def _embedded(n: float, p: int, classes: int) -> Callable[..., Any]:
    return lambda xp, scale: embeddings(n * scale, p, min(classes, int(n * scale / 50)), xp)


def _text(xp: Any, scale: float) -> Any:
    X, y = words(1e6 * scale, int(5e5 * scale), 60, dtype=np.float32)
    if xp is np:
        return X, y
    import cupyx.scipy.sparse

    return cupyx.scipy.sparse.csr_matrix(X), xp.asarray(y)


CASES = {
    "hinge": (sp.LinearSVC(), _dense(1e6, 100, 2)),
    "hinge, tall": (sp.LinearSVC(), _dense(2e7, 128, 2)),
    "softmax of ImageNet's shape": (SOFTMAX, _embedded(1_281_167, 768, 1000)),
    "log loss": (LOGISTIC, _dense(1e6, 100, 2)),
    "log loss, tall": (LOGISTIC, _dense(2e7, 128, 2)),
    "softmax, 100 classes": (clone(SOFTMAX).set_params(alpha=1e-5), _embedded(1e5, 512, 100)),
    "sweep of 10 values by 5 folds": (SWEEP, _dense(1e6, 100, 2)),
    "hinge, 10 classes": (sp.LinearSVC(), _dense(1e6, 100, 10)),
    "LinearSVR, tall": (sp.LinearSVR(), _dense(2e7, 128, 0)),
    "squared error, tall": (sp.SGDRegressor(), _dense(2e7, 128, 0)),
    "hinge, tf-idf": (sp.LinearSVC(), _text),
    "hinge, from the host": (sp.LinearSVC(), lambda _, scale: dense(4e6 * scale, 100, 2, np.float32)),
}


class _Case:
    def __init__(self, name: str, scale: float, xp: Any) -> None:
        model, load = CASES[name]
        self.xp, (self.X, self.y), self.is_sweep = xp, load(xp, scale), model is SWEEP
        self.model = clone(model).set_params(
            **{"estimator__" * self.is_sweep + "device": "cpu" if xp is np else "cuda"}
        )

    def cells(self) -> Iterator[tuple[str, str]]:
        """A fit ends by reading its result, so the device has finished when its clock stops."""
        xp, X, y, model = self.xp, self.X, self.y, self.model
        yield "Shape", f"{X.shape[0]:,}×{X.shape[1]:,}"
        if pool := xp is not np and xp.get_default_memory_pool():
            xp.cuda.Device().synchronize()
            pool.free_all_blocks()
        held, start = pool and pool.total_bytes(), time.perf_counter()
        model.fit(X, y)
        yield "First fit", seconds(time.perf_counter() - start)
        yield "Peak memory", f"{(pool.total_bytes() - held) / 1e6:,.0f} MB" if pool else ""
        self.own = timed(lambda: model.fit(X, y))[0]
        yield "Warm fit", seconds(self.own)
        yield "Proven gap", f"{(model.best_estimator_ if self.is_sweep else model).dual_gap_:.0e}"
        if xp is not np and isinstance(X, np.ndarray):
            return
        vector = xp.ones(X.shape[1], X.dtype)
        yield "Reads of X", f"{self.own / timed(lambda: float((X @ vector)[0]), 0.05)[0]:.0f}"
        if self.is_sweep:
            yield "LogisticRegression", self._searched()
            return
        # The peers have arrived once they are as near the proven bound as a default fit promises to be.
        goal = objective(model, X, y, xp=xp) * (1 - model.dual_gap_) * (1 + model.tol)
        for column, peer in (("LogisticRegression", self._logistic), ("L-BFGS", self._lbfgs)):
            try:
                yield column, peer(goal)
            except Exception as error:  # such as a peer's lack of memory
                traceback.print_exc()
                yield column, f"fails: {type(error).__name__}"

    def _lbfgs(self, goal: float) -> str:
        elapsed, arrived = timed(lambda: lbfgs(self.model, self.X, self.y, goal, self.xp))
        return ratio(elapsed / self.own) if arrived else f"not there after {ratio(elapsed / self.own)}"

    def _logistic(self, goal: float) -> str:
        """At the loosest `tol` that arrives."""
        if self.model.loss != "log_loss":
            return ""
        for tol in np.logspace(-2, -8, 7):
            peer = LogisticRegression(C=1 / (self.model.alpha * len(self.y)), tol=tol, max_iter=1000)
            with sklearn.config_context(array_api_dispatch=True):
                elapsed = timed(lambda peer=peer: peer.fit(self.X, self.y), 0.1)[0]
            if objective(self.model, self.X, self.y, peer, self.xp) <= goal:
                return ratio(elapsed / self.own)
        return f"not there after {ratio(elapsed / self.own)}"

    def _searched(self) -> str:
        """`LogisticRegressionCV` does not run on a GPU."""
        grid = {"C": 1 / (0.8 * len(self.y) * SWEEP.values)}
        search = GridSearchCV(LogisticRegression(max_iter=1000), grid, cv=SWEEP.cv, error_score="raise")
        with sklearn.config_context(array_api_dispatch=True):
            elapsed = timed(lambda: search.fit(self.X, self.y))[0]
        return (
            f"{ratio(elapsed / self.own)}, scores {self.model.best_score_:.4f} and {search.best_score_:.4f}"
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    name, scale, is_rehearsal = sys.argv[1:]
    if is_rehearsal == "True":
        library = np
    else:
        import cupy as library
    for cell in _Case(name, float(scale), library).cells():
        print(json.dumps(cell), flush=True)
