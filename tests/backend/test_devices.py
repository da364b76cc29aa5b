import functools
import pickle
import subprocess
import sys
from types import SimpleNamespace

import array_api_strict
import numpy as np
import pytest
from support import ESTIMATORS, STAND_IN, FakeGpu, assert_same_objective, host, install_gpus, problem

import seraplot as sp
from seraplot.__main__ import report
from seraplot.backend import cuda, devices
from seraplot.backend.memory import Job

X, Y = problem(sp.LinearSVC)


@pytest.fixture
def any_size_repays(monkeypatch):
    monkeypatch.setattr(devices, "repays_a_gpu", lambda _: True)


def test_import_loads_no_optional_library():
    code = "import sys, seraplot; print(*{'cupy', 'torch', 'dask', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_missing_cupy_is_named(monkeypatch, any_size_repays):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(RuntimeError, match="CuPy cannot be imported.*cuda12"):
        sp.LinearSVC(device="cuda").fit(X, Y)
    assert sp.LinearSVC().fit(X, Y).device_ == "cpu"
    assert "uses the CPU, because CuPy cannot be imported" in "\n".join(report())


def test_missing_driver_is_named_by_the_real_cupy(any_size_repays):
    if pytest.importorskip("cupy").is_available():
        pytest.skip("a GPU is present")
    with pytest.raises(RuntimeError, match="no usable NVIDIA driver"):
        sp.LinearSVC(device="cuda").fit(X, Y)
    assert sp.LinearSVC().fit(X, Y).device_ == "cpu"


def test_command_reports_versions_and_choice():
    output = subprocess.check_output([sys.executable, "-m", "seraplot"], text=True)
    assert f"numpy {np.__version__}" in output
    assert 'device="auto" uses' in output


def test_host_data_goes_where_it_repays_the_start_and_the_upload(monkeypatch, tmp_path):
    def goes(n_rows, n_outputs=1):
        return devices.repays_a_gpu(Job(n_rows, 100, n_outputs, 100 * n_rows, 400 * n_rows, is_sparse=False))

    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cuda, "backend", started := functools.cache(FakeGpu))
    assert goes(10**8) and goes(10**6, 1000) and not goes(10**7)
    for number in range(200):
        (tmp_path / f"{number}.cubin").touch()
    assert goes(10**7) and not goes(10**6)
    started(0)
    assert goes(10**6) and not goes(10**5)


def test_an_old_cupy_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(__version__="13.6.0"))
    with pytest.raises(RuntimeError, match="CuPy is 13.6.0, and seraplot needs 14.2"):
        sp.LinearSVC(device="cuda").fit(X, Y)
    assert "needs 14.2" in "\n".join(report())


def test_named_device_and_variable(monkeypatch):
    first, second = FakeGpu(0), FakeGpu(1)
    install_gpus(monkeypatch, first, second)
    monkeypatch.setenv("SERAPLOT_DEVICE", "cuda:1")
    assert sp.LinearSVC().fit(X, Y).device_ == "cuda:1"
    assert (first.uploads, second.uploads) == ([], [X.nbytes])
    assert sp.LinearSVC(device="cpu").fit(X, Y).device_ == "cpu"
    with pytest.raises(RuntimeError, match="no cuda:2"):
        sp.LinearSVC(device="cuda:2").fit(X, Y)
    monkeypatch.setenv("SERAPLOT_DEVICE", "gpu")
    with pytest.raises(ValueError, match="SERAPLOT_DEVICE='gpu'"):
        sp.LinearSVC().fit(X, Y)


def failing(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ({"free": 1000}, MemoryError, r"needs [\d,]+ bytes .* 1,000 bytes are free"),
        ({"eye": failing(OSError("libcublas is missing"))}, RuntimeError, "libcublas is missing"),
        ({"upload": failing(MemoryError("in the upload"))}, MemoryError, "in the upload"),
        ({"dots": failing(MemoryError("in the fit"))}, MemoryError, "in the fit"),
    ],
)
def test_unusable_gpu_falls_back_under_auto_only(monkeypatch, any_size_repays, fault, error, message):
    gpu = FakeGpu()
    vars(gpu).update(fault)
    install_gpus(monkeypatch, gpu)
    with pytest.warns(sp.DeviceWarning, match=message) as caught:
        assert sp.LinearSVC().fit(X, Y).device_ == "cpu"
    assert len(caught) == 1
    with pytest.raises(error, match=message):
        sp.LinearSVC(device="cuda").fit(X, Y)


@pytest.mark.parametrize("kind", ESTIMATORS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_predictions_come_back_where_x_is(kind, dtype, place):
    X, y = problem(kind, classes=3)
    X = X.astype(dtype)
    placed, weights = place(X), np.linspace(1, 2, len(y))
    for labels, own_weights in ((place(y), weights), (y, place(weights))):
        model = kind().fit(placed, labels, sample_weight=own_weights)
        assert isinstance(model.coef_, np.ndarray) and model.coef_.dtype == dtype
        assert_same_objective(model, kind().fit(X, y, sample_weight=weights), X, y, weights)
    predicted = model.predict(placed)
    assert type(predicted) is type(placed) and predicted.device == placed.device
    np.testing.assert_allclose(host(predicted), pickle.loads(pickle.dumps(model)).predict(X), atol=1e-5)
    assert model.score(placed, place(y)) == pytest.approx(model.score(X, y))
    assert kind(device="cpu").fit(placed, place(y)).device_ == "cpu"


def test_text_labels_come_back_as_numpy(place):
    labels = np.array(["no", "yes"])[Y]
    predicted = sp.LinearSVC().fit(place(X), labels).predict(place(X))
    assert isinstance(predicted, np.ndarray) and (predicted == labels).mean() > 0.8


def test_tensors_of_every_form():
    torch = pytest.importorskip("torch")
    expected = sp.LinearSVC().fit(X, Y).predict(X)
    for form in (torch.tensor(X, requires_grad=True), torch.tensor(X).bfloat16(), torch.tensor(X.T).T):
        predicted = sp.LinearSVC().fit(form, torch.tensor(Y)).predict(form)
        assert isinstance(predicted, torch.Tensor) and (predicted.numpy() == expected).mean() > 0.98


def test_fitted_model_holds_nothing_of_its_device():
    model = sp.SGDClassifier().partial_fit(array_api_strict.asarray(X, device=STAND_IN), Y, classes=[0, 1])
    assert b"array_api_strict" not in pickle.dumps(model)


def test_every_real_gpu_runs_its_own_fit(cupy):
    for index in range(cuda.device_count()):
        assert sp.LinearSVC(device=f"cuda:{index}").fit(X, Y).device_ == f"cuda:{index}"
        with cupy.cuda.Device(index):
            placed = cupy.asarray(X)
        model = sp.SGDClassifier().fit(placed, Y)
        assert model.device_ == f"cuda:{index}" and model.predict(placed).device.id == index


def test_cuda_tensors_stay_on_the_device(cupy):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("torch is a CPU build")
    placed = torch.tensor(X, device="cuda")
    model = sp.LinearSVC().fit(placed, torch.tensor(Y, device="cuda"))
    assert model.device_ == "cuda:0" and model.predict(placed).is_cuda


def test_cudf_frames_stay_on_the_device(cupy):
    frame = pytest.importorskip("cudf").DataFrame({f"x{j}": column for j, column in enumerate(X.T)})
    model = sp.LinearSVC().fit(frame, Y)
    assert model.device_ == "cuda:0" and isinstance(model.predict(frame), cupy.ndarray)
