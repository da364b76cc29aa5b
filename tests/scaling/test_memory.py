import threading

import numpy as np
import pytest
import scipy.sparse
from support import ESTIMATORS, SGD_LOSSES, SVM_LOSSES, FakeGpu, assert_same_objective, install_gpus, problem

import seraplot as sp
from benchmarks.measure import peak_bytes
from seraplot.backend import devices
from seraplot.backend.threads import prefetched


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
    monkeypatch.setattr(devices, "_WORKSPACE", 0)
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
