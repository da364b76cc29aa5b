"""What a fit asks of a GPU, counted on a stand-in that takes a GPU's batch and block sizes."""

import copy
from itertools import pairwise

import numpy as np
import pytest
import scipy.sparse
from sklearn.base import clone
from support import (
    ESTIMATORS,
    SGD_LOSSES,
    SVM_LOSSES,
    SVMS,
    assert_same_objective,
    blobs,
    fit_by,
    problem,
    softmax,
)

import seraplot as sp
from benchmarks.counting import TALLY, CountingBackend, counting
from benchmarks.problems import dense
from seraplot.backend.base import Backend
from seraplot.solvers.direction import NewtonSystem
from seraplot.solvers.method import Method
from seraplot.solvers.methods import newton
from seraplot.solvers.methods.interior import Interior
from seraplot.solvers.methods.minibatch import Minibatch
from seraplot.solvers.methods.newton import Newton
from seraplot.solvers.methods.steps import Options
from seraplot.solvers.methods.sweeps import Sweeps

WIDENING = ("_is_positive", "_scaled", "_turns")


class Metered(Method):
    """Records the calls, the host reads and the passes of each step of another method."""

    name = "metered"

    def __init__(self, method):
        self.method, self.prepare, self.costs = method, method.prepare, []

    def step(self, problem, start, goal):
        self.method.step(problem, start, goal)  # the first pass of a fit also cuts the batches
        before, problem.work.passes = copy.copy(TALLY), 0
        step = self.method.step(problem, start, goal)
        self.costs.append((TALLY.calls - before.calls, TALLY.reads - before.reads, problem.work.passes))
        return step


@pytest.mark.parametrize(("kind", "loss"), SGD_LOSSES)
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("penalty", ["l2", "l1"])
def test_no_host_read_inside_an_sgd_epoch(kind, loss, form, penalty):
    X, y = problem(kind, n=30_000, p=10, classes=3, density=0.5)

    def costs(batches):
        options = Options(
            eta0=1.0, batch_size=len(y) // batches, seed=0, shuffle=True, precondition=True, average=True
        )
        model, method = (
            kind(loss=loss, penalty=penalty, device="cuda", max_iter=2, tol=None),
            Metered(Minibatch(options, epochs=2)),
        )
        with counting():
            fit_by([method], model, form(X[np.argsort(y)]), np.sort(y))
        return np.array(method.costs)

    calls, reads, _ = (costs(10) - costs(5)).T
    # The first epoch cuts sparse rows as it goes, since there may be no second.
    assert (calls <= 5 * 140).all() and not reads[form is not np.asarray :].any()


@pytest.mark.parametrize(
    ("method", "calls", "reads"),
    [(Interior(), 30, 0.9), (Interior(is_refined=True), 30, 0.25), (Newton(), 35, 2.5), (Sweeps(), 170, 0.5)],
    ids=["interior", "refined", "newton", "sweeps"],
)
@pytest.mark.parametrize("kind", SVMS)
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_calls_and_reads_for_each_pass(kind, method, calls, reads, form):
    X, y = problem(kind, n=500, p=10, density=0.5)
    with counting():
        fit_by([metered := Metered(method)], kind(device="cuda"), form(X), y)
    found = np.sum(metered.costs, axis=0)
    assert found[0] <= calls * found[2] and found[1] <= reads * found[2]


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_budget_of_a_whole_float32_fit(kind):
    X, y = problem(kind, n=500_000, p=40)
    X = X.astype(np.float32)
    with counting() as tally:
        model = kind(device="cuda").fit(X, y)
    assert tally.calls <= 1100
    assert tally.reads <= 110
    assert tally.largest_float64 <= X.size / 4  # X is never promoted
    assert tally.double <= 0.1 * tally.single
    assert_same_objective(model, kind(device="cpu").fit(X, y), X, y)


def test_a_million_rows_take_under_875_launches():
    X, y = dense(1e6, 100, dtype=np.float32)
    with counting() as tally:
        sp.LinearSVC(device="cuda").fit(X, y)
    assert tally.calls < 875


@pytest.mark.parametrize("penalty", ["l2", "l1"])
def test_no_host_read_inside_a_line_search_or_conjugate_gradients(monkeypatch, penalty):
    X, y = problem(sp.SGDClassifier, n=400, p=5000, density=0.01)
    reads = {"_line_sums": [], "_solved": []}
    line_sums, solved = newton._line_sums, NewtonSystem._solved

    def trial(partition, smooth, terms, change, step):
        reads["_line_sums"].append((terms, TALLY.reads))
        return line_sums(partition, smooth, terms, change, step)

    def solve(self, product, precondition, right, wanted):
        def step(residual):
            reads["_solved"].append((right, TALLY.reads))
            return precondition(residual)

        return solved(self, product, step, right, wanted)

    monkeypatch.setattr(newton, "_line_sums", trial)
    monkeypatch.setattr(NewtonSystem, "_solved", solve)
    with counting():
        fit_by([Newton()], sp.SGDClassifier("log_loss", penalty=penalty, device="cuda"), X, y)
    for seen in reads.values():
        waits = [second[1] - first[1] for first, second in pairwise(seen) if first[0] is second[0]]
        assert len(waits) > 4 and not any(waits)


def test_classes_share_each_pass_and_each_step():
    def calls(classes):
        with counting() as tally:
            sp.LinearSVC(device="cuda").fit(*problem(sp.LinearSVC, n=2000, classes=classes))
        return tally.calls

    assert calls(10) < 3 * calls(2)


@pytest.mark.parametrize(
    "model",
    [softmax(), sp.SGDClassifier(), sp.SGDClassifier(loss="log_loss"), sp.LinearSVC(class_weight="balanced")],
    ids=str,
)
@pytest.mark.parametrize("form", [np.asarray, lambda X: scipy.sparse.csr_array(X * (X > 0.07))])
def test_twenty_times_the_classes_take_at_most_twice_the_calls(model, form):
    def calls(classes):
        X, y = blobs(4000, 128, classes, 0.5)
        with counting() as tally:
            clone(model).set_params(device="cuda").fit(form((X / 128**0.5).astype(np.float32)), y)
        return tally.calls

    assert calls(1000) <= 2 * calls(50)


def test_every_fused_function_is_traced_by_the_real_fuser(monkeypatch):
    """Tracing needs no driver, though it has no public entry point."""
    library = pytest.importorskip("cupy")
    from cupy._core import fusion

    from seraplot.backend.cuda import CupyBackend

    calls, fused = {}, CountingBackend.fused

    def recording(self, function):
        def call(*args):
            calls[function, tuple((np.ndim(a), getattr(a, "dtype", None)) for a in args)] = args
            return fused(self, function)(*args)

        return call

    monkeypatch.setattr(CountingBackend, "fused", recording)
    with counting():
        for kind, loss in SGD_LOSSES + SVM_LOSSES:
            kind(loss=loss, device="cuda").fit(*problem(kind, n=100, classes=3))
        for model in (softmax(), sp.LinearSVC(), sp.LinearSVC(loss="squared_hinge")):
            model.set_params(device="cuda", tol=1e-7).fit(*blobs(2100, 20, 100, 1.0))
        sp.LinearSVR(device="cuda").fit(*problem(sp.LinearSVR, n=70_000, p=2))
        sp.LinearSVC(device="cuda").fit(*problem(sp.LinearSVC, n=70_000, p=2))
    nowhere = library.cuda.MemoryPointer(library.cuda.UnownedMemory(0, 0, None, device_id=0), 0)
    monkeypatch.setattr(fusion._thread_local, "is_old_fusing", True, raising=False)
    assert len({function for function, _ in calls}) > 15
    for (function, _), args in calls.items():
        monkeypatch.setattr(
            fusion._thread_local, "history", history := fusion._FusionHistory(), raising=False
        )
        args = tuple(
            library.ndarray(a.shape, a.dtype, nowhere) if isinstance(a, np.ndarray) else a for a in args
        )
        kernel, _ = history.get_fusion(Backend.fused(CupyBackend(0), function), args, function.__name__)
        widest = np.result_type(*(a.dtype for a in args if hasattr(a, "dtype")))
        assert all(
            output.dtype.kind != "f"
            or function.__name__ == "_centred_single"
            or output.dtype in (widest, np.float64 if function.__name__ in WIDENING else widest)
            for output in kernel.out_params
        ), function
