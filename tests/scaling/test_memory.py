import subprocess
import sys
import threading

import numpy as np
import pytest
import scipy.sparse
from sklearn.base import clone
from support import (
    ESTIMATORS,
    SGD_LOSSES,
    SVM_LOSSES,
    FakeGpu,
    assert_same_objective,
    blobs,
    host,
    install_gpus,
    methods_of,
    problem,
    softmax,
)

import seraplot as sp
from benchmarks.measure import peak_bytes
from seraplot.backend import devices, memory
from seraplot.backend.cpu import CPU
from seraplot.backend.matrix import Dense
from seraplot.backend.threads import prefetched
from seraplot.data.source import Source


@pytest.fixture(scope="module")
def million_rows():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((1_000_000, 100), np.float32)
    return X, X[:, :4].sum(axis=1) + rng.standard_normal(len(X))


@pytest.mark.parametrize(("kind", "loss"), [*SVM_LOSSES, SGD_LOSSES[0], SGD_LOSSES[4]])
def test_fit_takes_under_a_quarter_of_x(kind, loss, million_rows):
    X, t = million_rows
    y = t > 0 if hasattr(kind, "decision_function") else t
    assert peak_bytes(lambda: kind(loss=loss, device="cpu").fit(X, y)) < X.nbytes / 4


@pytest.mark.parametrize("kind", [sp.LinearSVC, sp.LinearSVR])
def test_working_sets_held_to_their_limit_still_finish_in_few_passes(kind, million_rows):
    X, t = million_rows
    model = kind(device="cpu").fit(X, t > 0 if kind is sp.LinearSVC else t)
    assert model.history_[-1]["method"] == "working set" and model.n_iter_ <= 4


@pytest.mark.parametrize("model", [softmax(), sp.SGDClassifier(loss="log_loss"), sp.LinearSVC()], ids=str)
def test_memory_does_not_grow_as_rows_times_classes(model):
    X, y = blobs(50_000, 48, 1000, 1.0)
    X, model = X.astype(np.float32), clone(model).set_params(device="cpu")
    assert peak_bytes(lambda: model.fit(X, y).predict(X)) < 300e6  # their scores alone are 400 MB in float64


def test_outputs_that_need_row_state_take_turns(monkeypatch):
    X, y = blobs(20_000, 4, 60, 3.0)
    monkeypatch.setattr(memory, "_ROW_BUDGET", 2**23)
    model = sp.SGDClassifier(penalty="elasticnet", alpha=1e-2, device="cpu")
    assert peak_bytes(lambda: model.fit(X, y)) < 24e6  # all at once they take 100 MB


def test_sparse_labels_stay_sparse():
    X, y = blobs(30_000, 16, 1000, 2.0)
    labels, model = (
        scipy.sparse.eye_array(1000, format="csr")[y],
        sp.SGDClassifier(loss="log_loss", alpha=0.1),
    )
    assert peak_bytes(lambda: model.set_params(device="cpu").fit(X, labels)) < 120e6


@pytest.mark.parametrize("model", [sp.LinearSVC(), softmax()], ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_hashed_columns_cost_only_their_zeros(model, dtype):
    X = scipy.sparse.random_array((300, 2**19), density=2e-5, format="csr", dtype=dtype, rng=0)
    y, model = np.arange(300) % 40, clone(model).set_params(device="cpu")
    assert peak_bytes(lambda: model.fit(X, y).predict(X)) < 1.25 * model.coef_.nbytes


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_sparse_stays_sparse(kind):
    X = scipy.sparse.random_array((20_000, 100_000), density=2e-4, format="csr", rng=0)
    y = np.arange(20_000) % 2
    assert peak_bytes(lambda: kind(device="cpu").fit(X, y)) < 50e6  # dense, it is 16 GB


@pytest.mark.parametrize("kind", ESTIMATORS)
@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_memory_map_of_sorted_rows(kind, dtype, tmp_path):
    X, y = problem(kind, n=400_000, p=50)
    X, y = (100 * X[np.argsort(y)]).astype(dtype), np.sort(y)
    np.save(tmp_path / "X.npy", X)
    mapped, model = np.load(tmp_path / "X.npy", mmap_mode="r"), kind()
    assert peak_bytes(lambda: model.fit(mapped, y).score(mapped, y)) < 0.4 * 8 * X.size
    assert_same_objective(model, kind().fit(X, y), X, y)
    np.testing.assert_allclose(model.predict(mapped), model.predict(X))


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_data_larger_than_the_device_is_streamed(kind, monkeypatch):
    X, y = problem(kind, n=40_000, p=60, classes=2)
    X, y = X[np.argsort(y)], np.sort(y)
    gpu = FakeGpu(free=X.nbytes / 2)
    install_gpus(monkeypatch, gpu)
    monkeypatch.setattr(memory, "LEAST_WORKSPACE", 2**20)
    model = kind(device="cuda").fit(X, y)
    assert model.device_ == "cuda:0"
    assert max(gpu.uploads) <= gpu.free / 3 and sum(gpu.uploads) > 2 * X.nbytes
    assert_same_objective(model, kind(device="cpu").fit(X, y), X, y)


@pytest.mark.parametrize("kind", ESTIMATORS)
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_streaming_through_a_real_gpu(kind, form, cupy, monkeypatch):
    X, y = problem(kind, n=400_000, p=100, density=0.5)
    monkeypatch.setattr(devices.gpu(), "free_bytes", lambda: X.nbytes / 2)
    assert_same_objective(kind(device="cuda").fit(form(X), y), kind(device="cpu").fit(X, y), X, y)


def test_next_chunk_loads_while_this_one_is_used():
    started = [threading.Event() for _ in range(4)]
    for index in prefetched(lambda i: started[i].set() or i, range(4)):
        assert started[min(index + 1, 3)].wait(10)
        assert not any(event.is_set() for event in started[index + 2 :])


def test_wide_memory_map(tmp_path):
    X, y = problem(sp.LinearSVC, n=300, p=2000)
    np.save(tmp_path / "X.npy", X)
    for model in (sp.LinearSVC(), sp.LinearSVC(loss="squared_hinge"), sp.SGDClassifier()):
        mapped = type(model)(**model.get_params()).fit(np.load(tmp_path / "X.npy", mmap_mode="r"), y)
        assert_same_objective(mapped, model.fit(X, y), X, y)


def stated_bytes(X, outputs):
    """What docs/gpu.md says that a fit needs beside X."""
    return 160 * X.shape[0] + 136 * outputs * X.shape[1] + 2**26


MEMORY_CASES = {
    "sparse classes": ((5000, 1000, 8, 0.02), scipy.sparse.csr_array),
    "many rows": ((400_000, 4, 5, 1), np.asarray),
    "many classes": ((6000, 20, 150, 1), np.asarray),
    "hessians": ((3000, 600, 6, 1), np.asarray),
    "fortran": ((100_000, 150, 2, 1), np.asfortranarray),
}


@pytest.mark.parametrize("case", MEMORY_CASES)
@pytest.mark.parametrize(
    "model",
    [
        sp.LinearSVC(c=0.01),
        sp.SGDClassifier(alpha=1e-2),
        sp.SGDClassifier(loss="log_loss", alpha=1e-2, penalty="l1"),
    ],
    ids=str,
)
def test_real_gpu_fit_and_checkpoint_stay_within_the_stated_memory(case, model, cupy):
    import cupyx.scipy.sparse

    shape, form = MEMORY_CASES[case]
    X, y = problem(sp.LinearSVC, *shape)
    X, pool = form(X.astype(np.float32)), cupy.get_default_memory_pool()
    placed = cupyx.scipy.sparse.csr_matrix(X) if scipy.sparse.issparse(X) else cupy.asarray(X)
    pool.free_all_blocks()
    pool.set_limit(pool.total_bytes() + stated_bytes(X, shape[2] if shape[2] > 2 else 1))
    try:
        fitted = clone(model).fit(placed, y, checkpoint_id="run")
    finally:
        pool.set_limit(0)
    assert fitted.device_.startswith("cuda") and fitted.dual_gap_ <= fitted.tol


@pytest.mark.parametrize("case", MEMORY_CASES)
@pytest.mark.parametrize("kind", [sp.LinearSVC, sp.SGDClassifier])
def test_cpu_fit_keeps_to_the_same_budget(case, kind, monkeypatch):
    shape, form = MEMORY_CASES[case]
    X, y = problem(kind, *shape)
    X, model = form(X), kind(**({"c": 0.01} if kind is sp.LinearSVC else {"alpha": 1e-2}), device="cpu")
    allowed = stated_bytes(X, shape[2] if shape[2] > 2 else 1)
    monkeypatch.setattr(memory, "_host_limits", lambda: [(allowed, "the test")])
    assert peak_bytes(lambda: model.fit(X, y, checkpoint_id="run")) <= allowed


def test_working_sets_of_many_classes_are_not_all_held_at_once(monkeypatch):
    rng = np.random.default_rng(0)
    y = rng.integers(24, size=60_000)
    X = 0.3 * rng.standard_normal((24, 100))[y] + rng.standard_normal((len(y), 100))
    allowed, model = stated_bytes(X, 24) + 2**28, sp.LinearSVC(c=0.01, device="cpu")
    monkeypatch.setattr(memory, "_host_limits", lambda: [(allowed, "the test")])
    assert peak_bytes(lambda: model.fit(X, y)) <= allowed and "working set" in methods_of(model)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce these limits")
@pytest.mark.parametrize(("limit", "flag"), [("RLIMIT_AS", "-v"), ("RLIMIT_DATA", "-d")])
def test_job_beyond_ulimit_is_refused_at_once(limit, flag):
    code = f"""
import resource, psutil, numpy as np, seraplot as sp
resource.setrlimit(resource.{limit}, (psutil.Process().memory_info().vms + 2**30, resource.RLIM_INFINITY))
X = np.random.default_rng(0).normal(size=(5000, 2000))
assert sp.LinearSVC().fit(X[:, :2], X[:, 0] > 0).dual_gap_ <= 1e-4
sp.LinearSVC().fit(X, np.arange(len(X)))
"""
    errors = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "ValueError: The fit is too large for memory" in errors and f"ulimit {flag}" in errors


@pytest.mark.parametrize(
    ("entry", "limits"),
    [
        ("0::/", {"memory.max": 2**30}),
        ("0::/job/step", {"job/memory.max": 2**30, "job/step/memory.max": "max"}),
        ("4:memory:/hidden/from/the/container", {"memory/memory.limit_in_bytes": 2**30}),
    ],
)
def test_job_beyond_the_containers_limit_is_refused(entry, limits, tmp_path, monkeypatch):
    for name, text in {"own": f"1:cpu:/other\n{entry}", **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_container_limit", memory._container_limit.__wrapped__)
    with pytest.raises(ValueError, match="too large for memory.*container's limit"):
        sp.LinearSVC(device="cpu").fit(np.zeros((5000, 2000)), np.arange(5000))


def test_streamed_chunk_that_outlives_its_pass_does_not_use_the_upload_stream(monkeypatch):
    gpu = FakeGpu()
    monkeypatch.setattr(gpu, "streamed", None)
    source = Source(Dense(np.eye(3), CPU), gpu, gpu.xp.float64)
    np.testing.assert_array_equal(host(source.whole().array), np.eye(3))
