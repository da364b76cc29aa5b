"""HDF5, Zarr, and anything else with a shape, a dtype and row slices."""

import h5py
import numpy as np
import pytest
import scipy.sparse
import zarr
from support import ESTIMATORS, FakeGpu, assert_same_objective, blobs, install_gpus, problem, softmax

import seraplot as sp
from benchmarks.measure import peak_bytes
from seraplot.backend import memory


class Slices:
    """Has nothing but those three, and records what is read."""

    def __init__(self, array, chunks=None):
        self._array, self.shape, self.dtype, self.chunks, self.reads = (
            array,
            array.shape,
            array.dtype,
            chunks,
            [],
        )

    def __getitem__(self, rows):
        assert type(rows) is slice and rows.step is None and 0 <= rows.start < rows.stop <= self.shape[0]
        self.reads.append(rows.stop - rows.start)
        return self._array[rows].copy()


@pytest.fixture(params=["hdf5", "chunked hdf5", "zarr", "slices"])
def store(request, tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:

        def make(array):
            name, chunks = str(len(file)), (min(len(array), 7001), *(min(20, p) for p in array.shape[1:]))
            if request.param == "zarr":
                return zarr.create_array({}, data=array, chunks=chunks)
            if request.param == "slices":
                return Slices(array)
            return file.create_dataset(
                name, data=array, chunks=chunks if "chunked" in request.param else None
            )

        yield make


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_sorted_rows_stay_in_their_store(kind, store):
    X, y = problem(kind, n=300_000, p=50)
    X, y = X[np.argsort(y)], np.sort(y)
    stored, labels, model = store(X), store(y), kind(device="cpu")
    assert peak_bytes(lambda: model.fit(stored, labels).score(stored, labels)) < 0.6 * X.nbytes
    assert_same_objective(model, kind().fit(X, y), X, y)
    np.testing.assert_allclose(model.predict(stored), model.predict(X))


@pytest.mark.parametrize(
    "model", [sp.LinearSVC(), sp.SGDClassifier(), sp.SGDClassifier("log_loss"), sp.SGDRegressor()], ids=str
)
@pytest.mark.parametrize("chunks", [None, (30_000, 10)])
def test_reads_are_long_and_few(model, chunks):
    X, y = problem(sp.LinearSVC, n=200_000, p=40)
    stored = Slices(X[np.argsort(y)], chunks)
    model.set_params(device="cpu").fit(stored, np.sort(y))
    assert max(stored.reads) <= 30_000 and np.median(stored.reads) > 5000
    assert sum(stored.reads) < 20 * len(y)


@pytest.mark.parametrize("dtype", [np.int16, np.float16, ">f4", bool])
def test_many_classes_of_any_type_with_a_checkpoint(dtype):
    X, y = blobs(20_000, 30, 12, 0.5)
    X = (X > 0 if dtype is bool else 4 * X).astype(dtype)
    for model in (softmax(), sp.LinearSVC(c=0.01)):
        model.set_params(max_iter=1000).fit(Slices(X), y, checkpoint_id=type(model).__name__)
        assert_same_objective(model, type(model)(**model.get_params()).fit(X, y), X.astype(float), y)


def test_textbook_epochs_streams_and_searches(store):
    X, y = problem(sp.SGDClassifier, n=30_000, p=20)
    X, y = X[np.argsort(y)], np.sort(y)
    stored, best = store(X), sp.SGDClassifier().fit(X, y).score(X, y)
    plain = sp.SGDClassifier(precondition=False, tol=None, max_iter=5, eta0=1e-3, batch_size=400)
    assert plain.fit(stored, y).score(X, y) > best - 0.02
    assert sp.SGDClassifier().partial_fit(stored, y, [0, 1]).score(X, y) > best - 0.02
    found, expected = (
        sp.PathCV(sp.LinearSVC(), [1e-4, 1.0], cv=2, scoring="roc_auc").fit(own, y) for own in (stored, X)
    )
    np.testing.assert_allclose(found.best_score_, expected.best_score_, atol=1e-4)


@pytest.mark.parametrize("share", [0.5, 100])
def test_store_is_uploaded_or_streamed_in_runs(share, monkeypatch):
    X, y = problem(sp.LinearSVR, n=40_000, p=60)
    install_gpus(monkeypatch, FakeGpu(free=share * X.nbytes))
    monkeypatch.setattr(memory, "LEAST_WORKSPACE", 2**20)
    model = sp.LinearSVR(device="cuda").fit(stored := Slices(X), y)
    assert model.device_ == "cuda:0" and max(stored.reads) < len(y) / 4
    assert_same_objective(model, sp.LinearSVR(device="cpu").fit(X, y), X, y)


def test_small_sparse_and_unaligned_rows():
    X, y = problem(sp.LinearSVC, n=30_000, p=20, density=0.3)
    odd = np.frombuffer(b" " + X.tobytes(), offset=1).reshape(X.shape)
    expected = sp.LinearSVC().fit(X, y)
    for form in (odd, Slices(scipy.sparse.csr_array(X))):
        assert_same_objective(sp.LinearSVC().fit(form, y), expected, X, y)
    for form in (odd[:50], Slices(X[:50])):
        np.testing.assert_array_equal(expected.predict(form), expected.predict(X[:50]))


def test_bad_stores_are_named():
    X, y = problem(sp.LinearSVC, n=30_000, p=20)
    X[29_000, 3] = np.nan
    masked = np.ma.masked_invalid(X)
    masked.data[29_000, 3] = 0
    for stored in (Slices(X), Slices(masked, (1000, 20))):
        with pytest.raises(ValueError, match="NaN at row 29000, column 3"):
            sp.LinearSVC().fit(stored, y)
    for array, message in (
        (X[:, :, None], "3D"),
        (X[:0], "no rows"),
        (X.astype("S3"), "text"),
        (X * 1j, "Complex"),
    ):
        with pytest.raises(ValueError, match=message):
            sp.LinearSVC().fit(Slices(array), y)
