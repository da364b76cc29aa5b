import os
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from support import (
    ESTIMATORS,
    SGD_LOSSES,
    SVM_LOSSES,
    assert_same_objective,
    blobs,
    columns_problem,
    problem,
    softmax,
)

import seraplot as sp
from seraplot.backend import memory
from seraplot.solvers import driver

X, Y = problem(sp.SGDClassifier, n=2000, classes=3)
EPOCHS = 40
# Saves after every epoch, and signals itself in the middle of the numbered call of a function.
CHILD = f"""
import os, sys, numpy, seraplot as sp
from seraplot.persistence import checkpoints
from seraplot.solvers import driver
from seraplot.backend import memory
from sklearn.base import clone
from support import problem
checkpoints._SAVE_INTERVAL = 0
name, count, number = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
owner = dict(certify=driver, write_array=numpy.lib.format, replace=os)[name]
original, calls = getattr(owner, name), iter(range(1, 10**9))
def interrupted(*args, **kwargs):
    if next(calls) == count:
        os.kill(os.getpid(), number)
    return original(*args, **kwargs)
setattr(owner, name, interrupted)
model = sp.SGDClassifier(max_iter={EPOCHS}, tol=None, precondition=False)
model.fit(*problem(sp.SGDClassifier, n=2000, classes=3), "run")
"""


def child(*args):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    return subprocess.Popen(
        [sys.executable, "-c", CHILD, *map(str, args)], env=environment, stderr=subprocess.PIPE
    )


def assert_identical(model, other):
    assert model.n_iter_ == other.n_iter_
    np.testing.assert_array_equal(model.coef_, other.coef_, strict=True)
    np.testing.assert_array_equal(model.intercept_, other.intercept_)
    assert [entry | {"time": 0} for entry in model.history_] == [
        entry | {"time": 0} for entry in other.history_
    ]
    assert model.dual_gap_ == other.dual_gap_


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")  # the short fits stop early
@pytest.mark.parametrize(("kind", "loss"), SGD_LOSSES)
@pytest.mark.parametrize(
    ("form", "settings"),
    [
        (np.asarray, {}),
        (lambda X: (X + 1e3).astype(np.float32), {"tol": None}),
        (lambda X: X[:, :, None].repeat(20, 2).reshape(len(X), -1) ** 3, {"alpha": 1e-7}),
        (lambda X: scipy.sparse.csr_array(np.tile(X * (X > 1), 30)), {"tol": 1e-7}),
        (np.asarray, {"penalty": "l1", "early_stopping": True, "tol": None, "n_iter_no_change": 3}),
        (
            lambda X: scipy.sparse.csr_array(np.sin(X @ np.arange(2400).reshape(6, -1)) > 0.995),
            {"penalty": "elasticnet"},
        ),
        (np.asfortranarray, {"precondition": False, "batch_size": 50}),
    ],
)
def test_resuming_after_every_epoch_gives_the_same_bits(kind, loss, form, settings):
    X, y = problem(kind, n=700, classes=3)
    X, y = form(X[np.argsort(y)]), np.sort(y)
    for epochs in range(1, 13):
        resumed = kind(loss=loss, max_iter=epochs, **settings).fit(X, y, "run")
    assert_identical(resumed, kind(loss=loss, max_iter=12, **settings).fit(X, y))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(("kind", "loss"), SVM_LOSSES)
@pytest.mark.parametrize(
    ("n", "p", "density", "dtype"),
    [
        (300, 6, 1, float),
        (20_000, 8, 1, np.float32),
        (1500, 40, 1, float),
        (3000, 1000, 0.1, float),
        (60, 400, 1, float),
    ],
)
def test_svm_resumed_after_every_iteration_gives_the_same_bits(kind, loss, n, p, density, dtype):
    X, y = problem(kind, n, p, classes=3, density=density)
    X = X.astype(dtype) if density == 1 else scipy.sparse.csr_array(X)
    settings = {"loss": loss, "c": 0.1, "tol": 1e-11}
    for iterations in range(1, 7):
        resumed = kind(max_iter=iterations, **settings).fit(X, y, checkpoint_id="run")
    assert resumed.n_iter_ > 1 or "squared" in loss  # where one iteration can end on the optimum
    assert_identical(resumed, kind(max_iter=6, **settings).fit(X, y))


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_finished_run_goes_on_to_a_tighter_tol(kind):
    X, y = problem(kind, n=5000, classes=3)
    loose = kind(tol=1e-2).fit(X, y, checkpoint_id="run")
    tight = kind(tol=1e-9).fit(X, y, checkpoint_id="run")
    assert tight.history_[: loose.n_iter_] == loose.history_ and tight.dual_gap_ <= 1e-9


@pytest.mark.parametrize(
    ("function", "call", "number"),
    [("certify", 6, signal.SIGINT), ("write_array", 40, signal.SIGINT)]
    + [("certify", 12, signal.SIGKILL), ("write_array", 40, signal.SIGKILL), ("replace", 3, signal.SIGKILL)],
)
def test_resumes_after_a_signal(function, call, number):
    with child(function, call, int(number)) as process:
        errors = process.communicate(timeout=120)[1]
    assert process.returncode == -number, errors
    assert 0 < sp.load(sp.checkpoint_path("run")).n_iter_ < EPOCHS
    assert sp.list_checkpoints() == ["run"]
    model = sp.SGDClassifier(max_iter=EPOCHS, tol=None, precondition=False)
    assert_identical(
        model.fit(X, Y, "run"), sp.SGDClassifier(max_iter=EPOCHS, tol=None, precondition=False).fit(X, Y)
    )


def test_two_processes_on_one_id():
    with child("replace", 0, 0) as first, child("replace", 0, 0) as second:
        epochs = []
        while first.poll() is None or second.poll() is None:
            epochs += [sp.load(sp.checkpoint_path(name)).n_iter_ for name in sp.list_checkpoints()]
            time.sleep(0.002)
    assert (first.returncode, second.returncode) == (0, 0) and epochs == sorted(epochs)
    assert_identical(
        sp.load(sp.checkpoint_path("run")),
        sp.SGDClassifier(max_iter=EPOCHS, tol=None, precondition=False).fit(X, Y),
    )


@pytest.mark.parametrize("random_state", [None, np.random.RandomState(0)])
def test_finished_run_takes_no_step(random_state, monkeypatch):
    first = sp.SGDClassifier(random_state=random_state).fit(X, Y, "run")
    monkeypatch.setattr(driver, "certify", None)
    assert_identical(sp.SGDClassifier(random_state=random_state, output_type="list").fit(X, Y, "run"), first)


@pytest.mark.parametrize("kind", ESTIMATORS)
@pytest.mark.parametrize("iterations", [1, 2])
def test_resumes_on_another_device(kind, iterations, place):
    X, y = problem(kind, n=2000)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        start = kind(max_iter=iterations, tol=0).fit(place(X + 1e6), place(y), checkpoint_id="run")
    model = kind(device="cpu", tol=1e-6).fit(X + 1e6, y, checkpoint_id="run")
    assert model.history_[:iterations] == start.history_
    assert_same_objective(model, kind().fit(X + 1e6, y), X + 1e6, y)
    assert kind(tol=1e-9).fit(place(X + 1e6), y, checkpoint_id="run").history_[0] == start.history_[0]


def nudged(array):
    array = array.copy()
    array.flat[1234] = (
        np.nextafter(array.flat[1234], 9) if array.dtype == float else (array.flat[1234] + 1) % 3
    )
    return array


@pytest.mark.parametrize(
    ("settings", "data", "message"),
    [
        ({"alpha": 1e-3}, {}, "alpha was 0.0001 and is now 0.001"),
        ({"random_state": 1}, {}, "random_state"),
        ({"class_weight": {0: 2}}, {}, "class_weight"),
        ({}, {"X": nudged(X)}, "X data differs"),
        ({}, {"X": X.astype(np.float32)}, "dtype of X"),
        ({}, {"X": X[:-1], "y": Y[:-1]}, "shape of X"),
        ({}, {"y": nudged(Y)}, "y data differs"),
        ({}, {"y": Y + 1}, "list of classes"),
        ({}, {"sample_weight": nudged(np.ones(len(Y)))}, "sample_weight data differs"),
    ],
)
def test_another_fit_is_refused_by_name(settings, data, message):
    sp.SGDClassifier().fit(X, Y, "run")
    before = sp.checkpoint_path("run").read_bytes()
    with pytest.raises(ValueError, match=message):
        sp.SGDClassifier(**settings).fit(**{"X": X, "y": Y, **data}, checkpoint_id="run")
    assert sp.checkpoint_path("run").read_bytes() == before


@pytest.mark.parametrize(
    "name", ["../out", "/tmp/out", "a/b", "a\\b", "..", "", "a\0", "x" * 300, np.ones(3)]
)
def test_id_cannot_leave_its_folder(name, tmp_path):
    for call in (lambda: sp.SGDClassifier().fit(X, Y, name), lambda: sp.delete_checkpoint(name)):
        with pytest.raises((ValueError, TypeError), match="checkpoint_id"):
            call()
    assert not list(tmp_path.iterdir())


def test_list_and_delete():
    names = sorted(["run 1", "lr=0.1", "é:*?", "100%25", ".lock", "~"])
    assert sp.list_checkpoints() == []
    for name in names:
        sp.SGDClassifier().fit(X, Y, name)
    assert sp.list_checkpoints() == names
    sp.delete_checkpoint(names[0])
    assert sp.list_checkpoints() == names[1:]
    with pytest.raises(FileNotFoundError):
        sp.delete_checkpoint(names[0])


def test_full_disk_keeps_the_last_checkpoint(monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    sp.SGDClassifier(max_iter=2, tol=None).fit(X, Y, "run")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space left.*run.seraplot"):
        sp.SGDClassifier(max_iter=5, tol=None).fit(X, Y, "run")
    assert sp.load(sp.checkpoint_path("run")).n_iter_ == 2


def test_unwritable_folder_fails_before_training(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SERAPLOT_CHECKPOINT_DIR", str(tmp_path / "file" / "below"))
    monkeypatch.setattr(driver.Driver, "iterations", None)
    with pytest.raises(OSError, match="set SERAPLOT_CHECKPOINT_DIR"):
        sp.SGDClassifier().fit(X, Y, "run")


def test_damaged_checkpoint_is_left_alone():
    sp.SGDClassifier().fit(X, Y, "run")
    os.truncate(sp.checkpoint_path("run"), 500)
    with pytest.raises(ValueError, match="truncated"):
        sp.SGDClassifier().fit(X, Y, "run")
    assert sp.checkpoint_path("run").stat().st_size == 500


def hashed(X):
    return scipy.sparse.csr_array(np.kron(X * (X > 0.5), np.eye(1, 4)))


MANY = {
    "softmax": (softmax(tol=1e-9), *blobs(500, 30, 9, 1.0)),
    "softmax under L1": (softmax(penalty="l1"), *blobs(300, 20, 5, 1.0)),
    "quasi-newton": (sp.SGDClassifier(loss="log_loss", tol=1e-7), *blobs(400, 300, 9, 1.0)),
    "stack": (sp.LinearSVC(tol=1e-10), *blobs(900, 40, 30, 0.5)),
    "labels": (sp.SGDClassifier(penalty="elasticnet"), *columns_problem(sp.LinearSVC, count=7)),
    "targets": (
        sp.LinearSVR(tol=1e-10),
        *(part + [[1e7]] for part in columns_problem(sp.LinearSVR, 3000, 5)),
    ),
}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")  # the short fits stop early
@pytest.mark.parametrize(("model", "X", "y"), MANY.values(), ids=MANY)
@pytest.mark.parametrize("form", [np.asarray, np.float32, hashed])
@pytest.mark.parametrize("held", [2, 1000])
def test_many_outputs_resume_with_the_same_bits(model, X, y, form, held, monkeypatch):
    monkeypatch.setattr(memory, "held_outputs", lambda *_: held)
    X, at_once = form(X), clone(model).set_params(max_iter=6).fit(form(X), y)
    for count in range(1, at_once.n_iter_ + 1):
        resumed = clone(model).set_params(max_iter=count).fit(X, y, checkpoint_id="run")
    assert_identical(resumed, at_once)


def test_another_label_or_scheme_is_another_fit():
    X, y = columns_problem(sp.LinearSVC)
    sp.LinearSVC().fit(X, y, checkpoint_id="labels").fit(X, scipy.sparse.csr_array(y), checkpoint_id="labels")
    y[5, 2] ^= 1
    with pytest.raises(ValueError, match="the y data differs"):
        sp.LinearSVC().fit(X, y, checkpoint_id="labels")
    softmax().fit(X, y.sum(axis=1), "classes")
    with pytest.raises(ValueError, match="multi_class was 'multinomial'"):
        sp.SGDClassifier(loss="log_loss").fit(X, y.sum(axis=1), "classes")
