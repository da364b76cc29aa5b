import os
import warnings

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from distributed import Client
from sklearn.base import clone
from support import (
    CLASSIFIERS,
    ESTIMATORS,
    SGDS,
    SVM_LOSSES,
    FakeGpu,
    assert_same_objective,
    blobs,
    columns_problem,
    install_gpus,
    problem,
    softmax,
)

import seraplot as sp
from seraplot.data.cluster import ClusterDataset

pytestmark = pytest.mark.filterwarnings("ignore:Sending large graph")  # the tests' own `from_array`
UNEVEN = (5, 0, 9000, 995, 0, 6000, 4000)


@pytest.fixture(scope="module")
def client():
    loopback = {"host": "127.0.0.1", "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with Client(n_workers=2, threads_per_worker=1, dashboard_address=None, **loopback) as client:
        yield client


def sorted_problem(kind, **settings):
    X, y = problem(kind, n=sum(UNEVEN), **settings)
    return X[np.argsort(y)], np.sort(y)


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_uneven_empty_and_sorted_partitions(kind, client):
    X, y = sorted_problem(kind, classes=3)
    lazy, weights = da.from_array(X, chunks=(UNEVEN, 4)), np.linspace(0, 2, len(y))
    model = kind().fit(lazy, da.from_array(y, chunks=7000), sample_weight=weights)
    assert_same_objective(model, kind().fit(X, y, sample_weight=weights), X, y, weights)
    predicted = model.predict(lazy)
    assert isinstance(predicted, da.Array)
    np.testing.assert_allclose(predicted.compute(), model.predict(X), strict=True)
    assert model.score(lazy, y, weights) == pytest.approx(model.score(X, y, weights))


@pytest.mark.parametrize("kind", ESTIMATORS)
@pytest.mark.parametrize(
    "form",
    [
        np.asarray,
        scipy.sparse.csr_array,
        lambda y: da.from_array(y, (700, 2)),
        lambda y: dd.from_array(y, 900),
    ],
    ids=["array", "sparse", "dask array", "dask frame"],
)
def test_several_columns_of_y(kind, form, client):
    X, y = columns_problem(kind, n=3000, count=4)
    model = kind().fit(lazy := da.from_array(X, chunks=(1100, -1)), form(y))
    assert_same_objective(model, kind().fit(X, y), X, y)
    np.testing.assert_allclose(model.predict(lazy).compute(), model.predict(X), strict=True)
    assert model.score(lazy, form(y)) == pytest.approx(model.score(X, y))


@pytest.mark.parametrize("model", [softmax(), softmax(penalty="l1", tol=1e-6), sp.LinearSVC(c=0.1)], ids=str)
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_many_classes_sorted_into_partitions(model, form, client):
    X, y = blobs(1500, 8, 10, 1.0)
    X, y = np.kron(X[np.argsort(y)], [1, 0]), np.sort(y)
    lazy = da.from_array(X, chunks=(400, -1)).map_blocks(form, meta=np.empty((0, 0)))
    assert_same_objective(clone(model).fit(lazy, y), clone(model).fit(X, y), X, y)


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_frame_of_unknown_length_with_one_class_in_each_partition(kind, client):
    X, y = sorted_problem(kind)
    frame = pd.DataFrame(X, columns=list("abcdef")).assign(label=np.array(["no", "yes"])[y])
    lazy = dd.concat([dd.from_pandas(part, npartitions=2) for _, part in frame.groupby("label")])
    lazy, frame = lazy[lazy.a > -1], frame[frame.a > -1]
    columns = list("abcdef")
    model = kind(class_weight="balanced").fit(lazy[columns], lazy.label)
    local = kind(class_weight="balanced").fit(frame[columns], frame.label)
    weights = len(frame) / (2 * frame.label.map(frame.label.value_counts()).to_numpy(float))
    assert_same_objective(model, local, frame[columns].to_numpy(), frame.label.to_numpy(), weights)
    assert model.feature_names_in_.tolist() == columns
    assert model.predict(lazy[columns]).compute().tolist() == model.predict(frame[columns]).tolist()


@pytest.mark.parametrize(
    ("kind", "loss"), [*SVM_LOSSES, (sp.SGDClassifier, "log_loss"), (sp.SGDRegressor, "huber")]
)
def test_csr_chunks_of_unknown_length(kind, loss, client):
    X, y = problem(kind, n=4000, p=300, density=0.03)
    kept = da.from_array(np.arange(len(y)), chunks=900) % 10 > 0
    lazy = da.from_array(X, chunks=(900, -1))[kept].map_blocks(scipy.sparse.csr_matrix, meta=np.empty((0, 0)))
    model, rows = kind(loss=loss).fit(lazy, da.from_array(y, chunks=900)[kept]), kept.compute()
    assert_same_objective(model, kind(loss=loss).fit(X[rows], y[rows]), X[rows], y[rows])


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_x_stays_on_its_workers(kind, client):
    X = da.random.default_rng(0).standard_normal((2_000_000, 20), chunks=(125_000, -1))
    t = X[:, 0] + da.random.default_rng(1).standard_normal(len(X), chunks=125_000)
    X, y = client.persist([X, t > 0 if kind in CLASSIFIERS else t])

    def moved():
        return sum(
            client.run(
                lambda dask_worker: sum(entry["total"] for entry in dask_worker.transfer_incoming_log)
            ).values()
        )

    y.sum().compute()
    before = moved()
    last = kind().fit(X, y).history_[-1]
    assert last["bytes"] + moved() - before < X.nbytes / 3
    assert last["rounds"] < 60


@pytest.mark.parametrize(
    ("model", "most"),
    [
        (sp.SGDClassifier(tol=None, max_iter=4), 12),
        (sp.SGDClassifier("log_loss", tol=None, max_iter=4), 3 + 12),
        (sp.SGDClassifier(tol=None, max_iter=4, precondition=False), 12),
        (sp.SGDClassifier(), 7),
        (sp.SGDClassifier("squared_hinge"), 10),
        (sp.SGDRegressor(), 7),
    ],
    ids=str,
)
def test_rounds_on_rows_sorted_by_label(model, most, client):
    """Three of them come before the first iteration."""
    X, y = problem(sp.SGDClassifier, n=400_000, p=60)
    lazy = da.from_array(X[np.argsort(y)], chunks=(50_000, -1))
    assert clone(model).fit(lazy, np.sort(y)).history_[-1]["rounds"] <= most


@pytest.mark.parametrize("kind", [sp.LinearSVC, sp.SGDRegressor])
@pytest.mark.parametrize("fatal_round", [2, 5])
def test_killed_worker_costs_only_time(kind, fatal_round, client, monkeypatch):
    X, y = sorted_problem(kind)
    client.wait_for_workers(2)
    results, rounds, victims = ClusterDataset._results, iter(range(1, 10**6)), []

    def results_after_a_kill(self, futures):
        if next(rounds) == fatal_round:
            (address, *_) = client.who_has(self._groups[:1])[self._groups[0].key]
            victims.append(client.run(os.getpid, workers=[address])[address])
            os.kill(victims[0], 9)
        return results(self, futures)

    monkeypatch.setattr(ClusterDataset, "_results", results_after_a_kill)
    model = kind().fit(da.from_array(X, chunks=(2500, -1)), y)
    assert victims
    assert_same_objective(model, kind().fit(X, y), X, y)


@pytest.mark.parametrize("kind", SGDS)
def test_checkpoint_moves_between_a_cluster_and_memory(kind, client):
    X, y = sorted_problem(kind)
    first = kind(max_iter=1, tol=None, early_stopping=True).fit(
        da.from_array(X, chunks=(UNEVEN, -1)), y, "run"
    )
    second = kind(max_iter=2, tol=None, early_stopping=True).fit(X, y, "run")
    last = kind(early_stopping=True).fit(da.from_array(X, chunks=(3000, -1)), y, "run")
    assert last.history_[:2] == [first.history_[0], second.history_[1]]
    assert_same_objective(last, kind().fit(X, y), X, y)


def test_wide_elastic_net_with_heavy_columns_and_without(client):
    X, y = problem(sp.SGDClassifier, n=300, p=400, density=0.03)
    heavy = np.column_stack([1e3 * X[:, :9].sum(axis=1, keepdims=True) + X[:, :2], X])
    for data, loss in ((X, "hinge"), (heavy, "log_loss")):
        model = sp.SGDClassifier(loss=loss, penalty="elasticnet", alpha=1e-2)
        assert_same_objective(
            clone(model).fit(da.from_array(data, chunks=(70, -1)), y), model.fit(data, y), data, y
        )


def test_errors_name_the_row_of_the_whole(client):
    X, y = sorted_problem(sp.LinearSVC)
    with pytest.raises(ValueError, match="20000 rows and 19999 values"):
        sp.LinearSVC().fit(da.from_array(X, chunks=(3000, -1)), y[1:])
    X[12_345, 2] = np.nan
    with pytest.raises(ValueError, match="NaN at row 12345, column 2"):
        sp.LinearSVC().fit(da.from_array(X, chunks=(3000, -1)), y)


@pytest.mark.parametrize("kinds", ["frame array series", "array series array", "array series series"])
def test_frames_and_arrays_mix(kinds, client):
    X, y = problem(sp.LinearSVR, n=3000)
    weights = np.linspace(1, 2, len(y))
    frame = dd.from_pandas(pd.DataFrame(X).add_prefix("x").assign(y=y, weight=weights), npartitions=3)
    columns = frame[list(frame.columns[:-2])], frame.y, frame.weight
    lazy = [
        part.values if kind == "array" else part for part, kind in zip(columns, kinds.split(), strict=True)
    ]
    assert_same_objective(sp.LinearSVR().fit(*lazy), sp.LinearSVR().fit(X, y, weights), X, y, weights)
    with pytest.raises(TypeError, match="partial_fit takes chunks that are in memory"):
        sp.SGDRegressor().partial_fit(*lazy)


@pytest.mark.parametrize("scheduler", ["sync", "threads"])
@pytest.mark.parametrize("is_lazy_y", [False, True])
def test_configured_scheduler(scheduler, is_lazy_y, client):
    X, y = problem(sp.LinearSVR, n=2000)
    kept = da.from_array(y, 500) > -1
    lazy, rows = da.from_array(X, (500, -1))[kept], y > -1
    targets = da.from_array(y, 500)[kept] if is_lazy_y else y[rows]
    with warnings.catch_warnings(action="ignore", category=UserWarning), dask.config.set(scheduler=scheduler):
        model = sp.LinearSVR().fit(lazy, targets)
        assert model.score(lazy, targets) == pytest.approx(model.score(X[rows], y[rows]))
        np.testing.assert_allclose(model.predict(lazy).compute(), model.predict(X[rows]))
    assert_same_objective(model, sp.LinearSVR().fit(X[rows], y[rows]), X[rows], y[rows])


def test_labels_and_weights_of_any_library(place, client):
    X, y = problem(sp.LinearSVC, n=2000)
    lazy, weights = da.from_array(X, (500, -1)), np.linspace(1, 2, len(y))
    model = sp.LinearSVC(device="cpu").fit(lazy, place(y), place(weights))
    assert_same_objective(model, sp.LinearSVC().fit(X, y, weights), X, y, weights)
    assert model.score(lazy, place(y), place(weights)) == pytest.approx(model.score(X, y, weights))


@pytest.mark.parametrize("labels", [np.arange(2), np.array(["a", "b"])], ids=["numbers", "text"])
@pytest.mark.parametrize("offset", [0, 1e6])
def test_lazy_predictions_of_real_gpu_chunks_say_what_they_are(labels, offset, cupy):
    X, y = problem(sp.LinearSVC, n=1000)
    X = (X + offset).astype(np.float32)
    model, lazy = (
        sp.SGDClassifier(loss="log_loss").fit(X, labels[y]),
        da.from_array(cupy.asarray(X), (300, -1)),
    )
    for method in (model.predict, model.decision_function, model.predict_proba):
        result = method(lazy).compute(scheduler="sync")
        assert (type(result), result.dtype) == (type(method(lazy)._meta), method(lazy).dtype)
        assert isinstance(result, cupy.ndarray) == (result.dtype.kind != "U")


def test_series_of_vectors(client):
    X, y = problem(sp.LinearSVC, n=2000)
    with dask.config.set({"dataframe.convert-string": False}):
        lazy = dd.from_pandas(pd.DataFrame({"vector": list(X), "label": y}), npartitions=3)
        model = sp.LinearSVC().fit(lazy.vector, lazy.label)
        np.testing.assert_array_equal(model.predict(lazy.vector).compute(), model.predict(X))
    assert_same_objective(model, sp.LinearSVC().fit(X, y), X, y)


def test_threads_that_share_a_gpu_share_its_memory(monkeypatch):
    X, y = problem(sp.LinearSVC, n=4000)
    install_gpus(monkeypatch, FakeGpu(free=3 * 2**26))
    local = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    own = {
        "processes": False,
        "n_workers": 1,
        "threads_per_worker": 4,
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with Client(set_as_default=False, **local, **own) as client, dask.config.set(scheduler=client):
        assert sp.LinearSVC(device="cuda").fit(da.from_array(X, (2000, -1)), y).device_ == "cuda:0"
        with pytest.raises(MemoryError, match="too full"):
            sp.LinearSVC(device="cuda").fit(da.from_array(X, (1000, -1)), y)
