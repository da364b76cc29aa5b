"""What a fit asks of a GPU, counted on a stand-in that takes a GPU's batch and block sizes."""

import copy

import numpy as np
import pytest
import scipy.sparse
from support import ESTIMATORS, SGD_LOSSES, SVM_LOSSES, SVMS, assert_same_objective, problem

import seraplot as sp
from benchmarks.counting import TALLY, CountingBackend, counting
from seraplot.backend.base import Backend
from seraplot.solvers.sgd import minibatch as sgd
from seraplot.solvers.svm import updates


def cost_of(work):
    before = copy.copy(TALLY)
    result = work()
    return result, TALLY.calls - before.calls, TALLY.reads - before.reads


@pytest.mark.parametrize(("kind", "loss"), SGD_LOSSES)
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("penalty", ["l2", "l1"])
def test_no_host_read_inside_an_sgd_epoch(kind, loss, form, penalty, monkeypatch):
    X, y = problem(kind, n=30_000, p=10, classes=3, density=0.5)
    sweep_rows, costs = sgd.sweep_rows, []

    def twice(*args):
        sweep_rows(*args)  # the first pass of a fit also cuts the batches
        result, *cost = cost_of(lambda: sweep_rows(*args))
        costs.append(cost)
        return result

    monkeypatch.setattr(sgd, "sweep_rows", twice)
    monkeypatch.setattr("seraplot.solvers.sgd.steps.sweep_rows", twice)
    with counting():
        kind(loss=loss, penalty=penalty, device="cuda", max_iter=2, tol=None).fit(
            form(X[np.argsort(y)]), np.sort(y)
        )
    assert costs and all(calls <= 700 and reads == 0 for calls, reads in costs)


@pytest.mark.parametrize(
    ("method", "budget"), [("interior", 85), ("careful", 135), ("newton", 1600), ("sweeps", 1800)]
)
@pytest.mark.parametrize("kind", SVMS)
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_one_host_read_for_each_svm_step(kind, method, budget, form, monkeypatch):
    X, y = problem(kind, n=500, p=10, density=0.5)
    run, costs = updates.BlockSolver._run, []

    def counted(*args, **kwargs):
        steps = run(*args, **kwargs)
        yield next(steps)  # which also sets the method up
        while True:
            points, *cost = cost_of(lambda: next(steps))
            costs.append(cost)
            yield points

    monkeypatch.setattr(updates, "methods_for", lambda *_: [method])
    monkeypatch.setattr(updates.BlockSolver, "_run", counted)
    with counting():
        kind(device="cuda").fit(form(X), y)
    assert costs and all(calls <= budget and reads == 1 for calls, reads in costs), max(costs)


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_budget_of_a_whole_float32_fit(kind):
    X, y = problem(kind, n=500_000, p=40)
    X = X.astype(np.float32)
    with counting() as tally:
        model = kind(device="cuda").fit(X, y)
    assert tally.calls <= (5000 if kind in SVMS else 1800)
    assert tally.reads <= (150 if kind in SVMS else 40)
    assert tally.largest_float64 <= X.size / 4  # X is never promoted
    assert_same_objective(model, kind(device="cpu").fit(X, y), X, y)


def test_classes_share_each_pass_and_each_step():
    def calls(classes):
        with counting() as tally:
            sp.LinearSVC(device="cuda").fit(*problem(sp.LinearSVC, n=2000, classes=classes))
        return tally.calls

    assert calls(10) < 3 * calls(2)


def test_every_fused_function_is_traced_by_the_real_fuser(monkeypatch):
    """Tracing needs no driver, though it has no public entry point."""
    library = pytest.importorskip("cupy")
    from cupy._core import fusion

    from seraplot.backend.cuda import CupyBackend

    calls, fused = {}, CountingBackend.fused

    def recording(self, function):
        def call(*args):
            calls[function, tuple(map(np.ndim, args))] = args
            return fused(self, function)(*args)

        return call

    monkeypatch.setattr(CountingBackend, "fused", recording)
    with counting():
        for kind, loss in SGD_LOSSES + SVM_LOSSES:
            kind(loss=loss, device="cuda").fit(*problem(kind, n=100, classes=3))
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
        assert all(output.dtype == np.float64 for output in kernel.out_params), function
