import datetime
import decimal
import gzip
import io
import json
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from conic import distances
from sklearn.base import clone
from support import ESTIMATORS, problem

import seraplot as sp


@pytest.fixture
def saved(tmp_path):
    sp.LinearSVC().fit(*problem(sp.LinearSVC)).save(tmp_path / "model")
    return tmp_path / "model"


def rewrite(path, name, change):
    with zipfile.ZipFile(path) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    members[name] = change(members[name])
    with zipfile.ZipFile(path, "w") as archive:
        for member, content in members.items():
            archive.writestr(member, content)


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_round_trip(kind, tmp_path):
    X, y = problem(kind, classes=3)
    X = pd.DataFrame(X.astype(np.float32), columns=["a", "é", "c d", "", "../f", "\0"])
    model = kind(max_iter=np.int64(500), random_state=3).fit(X, y)
    model.save(tmp_path / "model.bin")
    assert os.listdir(tmp_path) == ["model.bin"]
    joblib.dump(model, tmp_path / "joblib")
    for copy in (
        sp.load(str(tmp_path / "model.bin")),
        joblib.load(tmp_path / "joblib"),
        pickle.loads(pickle.dumps(model)),
    ):
        assert type(copy) is kind and copy.get_params() == model.get_params()
        for name in ["coef_", "intercept_", *(name for name in vars(model) if name.endswith("_"))]:
            np.testing.assert_array_equal(getattr(copy, name), getattr(model, name), strict=True)
        np.testing.assert_array_equal(copy.predict(X), model.predict(X), strict=True)


@pytest.mark.parametrize(
    "labels",
    [np.array(["a", "bé"]), np.array([False, True]), np.array([1, 2], np.uint8), np.array([b"a", b"b"])]
    + [np.array(["2020", "2021"], "M8[Y]"), np.array(["a", "b"], np.dtypes.StringDType())]
    + [np.array(pair, object) for pair in (["a", "b"], [1, 2**70], [decimal.Decimal(1), decimal.Decimal(2)])]
    + [np.array([datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)])],
)
def test_label_types_are_kept(labels, tmp_path):
    model = sp.LinearSVC(class_weight={labels[0]: 2.0}).fit(np.eye(2), labels)
    model.save(tmp_path / "model")
    copy = sp.load(tmp_path / "model")
    np.testing.assert_array_equal(copy.predict(np.eye(2)), labels, strict=True)
    assert copy.class_weight == model.class_weight


def test_random_state_object_is_kept(tmp_path):
    model = sp.SGDRegressor(random_state=np.random.RandomState(1)).fit(*problem(sp.SGDRegressor))
    model.save(tmp_path / "model")
    assert sp.load(tmp_path / "model").random_state.rand() == model.random_state.rand()


@pytest.fixture(params=["version_1", "version_2", "version_3", "version_4"])
def frozen(request):
    """Files that the first release of each format wrote."""
    return Path(__file__).with_name(request.param)


def resumed(frozen, name, model, X, y):
    sp.checkpoint_dir().mkdir()
    sp.checkpoint_path("old").write_bytes((frozen / f"{name}.seraplot").read_bytes())
    return model.fit(X, y, checkpoint_id="old")


def test_frozen_model_opens(frozen):
    model = sp.load(frozen / "model.seraplot")
    assert (type(model), model.c, model.class_weight) == (sp.LinearSVC, 2.0, {"high": 3.0})
    assert (model.coef_[0], model.intercept_) == pytest.approx((-1, 100), rel=1e-3)
    assert model.predict(pd.DataFrame({"x": [98, 102]})).tolist() == ["low", "high"]
    assert len(model.history_) == model.n_iter_ and model.dual_gap_ <= 1e-4


def test_frozen_checkpoint_resumes_to_a_proof(frozen):
    X = np.arange(40.0).reshape(20, 2) % 7
    y = X @ [2, -1] + np.arange(20) % 2
    before = sp.load(frozen / "checkpoint.seraplot")
    model = resumed(frozen, "checkpoint", sp.SGDRegressor(), X, y)
    assert model.history_[: before.n_iter_] == before.history_ and model.n_iter_ > before.n_iter_
    assert distances(model, X, y).max() <= model.dual_gap_ <= 1e-3
    assert sp.load(sp.checkpoint_path("old")).history_ == model.history_


def waves(n=60, p=3):
    """The rows of the frozen files, which need no generator. The first two columns are heavy."""
    X = np.round(np.sin(np.arange(1.0, n + 1)[:, None] * np.arange(2.0, p + 2)), 3)
    y = np.digitize(X[:, 0] + X[:, 2], [-0.5, 0.5])
    return X * np.r_[100.0, 100.0, np.ones(p - 2)], y


def test_frozen_checkpoint_of_shifted_classes_keeps_its_model(frozen):
    X, y = waves()
    before = sp.load(frozen / "shifted.seraplot")
    model = resumed(frozen, "shifted", sp.SGDClassifier(max_iter=1, tol=None), X + 1e7, y)
    np.testing.assert_allclose(model.decision_function(X + 1e7), before.decision_function(X + 1e7), atol=1e-6)
    model.set_params(max_iter=1000, tol=1e-3).fit(X + 1e7, y, "old")
    assert distances(model, X + 1e7, y).max() <= model.dual_gap_ <= 1e-3


def test_frozen_checkpoint_with_unused_columns_resumes_but_not_as_a_softmax(frozen):
    X, y = waves()
    wide = scipy.sparse.csr_array(np.kron(X, [0, 1, 0]))
    with pytest.raises(ValueError, match="multi_class was 'ovr'"):
        resumed(frozen, "hashed", sp.SGDClassifier(loss="log_loss", multi_class="multinomial"), wide, y)
    model = sp.SGDClassifier().fit(wide, y, "old")
    assert model.history_[0]["objective"] == sp.load(frozen / "hashed.seraplot").history_[0]["objective"]
    assert distances(model, wide.toarray(), y).max() <= model.dual_gap_ <= 1e-3


def test_frozen_softmax_and_labels():
    (X, y), frozen = waves(), Path(__file__).with_name("version_3")
    model = resumed(frozen, "softmax", sp.SGDClassifier(loss="log_loss", multi_class="multinomial"), X, y)
    assert model.n_iter_ > 1 and distances(model, X, y).max() <= model.dual_gap_ <= 1e-3
    np.testing.assert_array_equal(sp.load(frozen / "labels.seraplot").predict(X), X[:, :2] > 0)


def test_frozen_search_opens_and_its_checkpoint_resumes():
    (X, y), frozen = waves(), Path(__file__).with_name("version_3")
    search = sp.PathCV(sp.LinearSVC(), np.logspace(-4, 1, 6), cv=3)
    saved, fresh = sp.load(frozen / "search.seraplot"), clone(search).fit(X, y)
    assert len(sp.load(frozen / "half_search.seraplot").values_) == 2
    for old in (saved, resumed(frozen, "half_search", search, X, y)):
        assert old.best_params_ == fresh.best_params_
        np.testing.assert_allclose(old.cv_results_["mean_test_score"], fresh.cv_results_["mean_test_score"])
        np.testing.assert_array_equal(old.predict(X), fresh.predict(X))


def test_frozen_textbook_run_goes_on_with_its_schedule(frozen):
    X, y = waves()
    settings = {
        "eta0": 1e-5,
        "alpha": 0.1,
        "batch_size": 1,
        "precondition": False,
        "average": False,
        "tol": None,
    }
    model = resumed(frozen, "textbook", sp.SGDRegressor(max_iter=5, **settings), X, y)
    np.testing.assert_allclose(
        model.coef_, sp.SGDRegressor(max_iter=5, **settings).fit(X, y).coef_, rtol=1e-9
    )


def test_frozen_streams_go_on(frozen):
    X = np.arange(40.0).reshape(20, 2) % 7
    assert sp.load(frozen / "stream.seraplot").partial_fit(X, X @ [2, -1] + np.arange(20) % 2).t_ == 40
    X, y = waves(120, 600)
    model, fresh = sp.load(frozen / "wide_stream.seraplot"), sp.SGDRegressor().partial_fit(X, y)
    saved = model.coef_.copy()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).coef_, saved)
    assert model._own_stream().rows_seen == model.t_ == len(y)
    assert np.corrcoef(model.partial_fit(X[:1], y[:1]).predict(X), X @ saved)[0, 1] > 0.99
    for _ in range(20):
        model.partial_fit(X, y), fresh.partial_fit(X, y)
    assert model.score(X, y) > fresh.score(X, y) - 0.02


def test_frozen_stream_of_hashed_rows_goes_on():
    (X, y), model = waves(), sp.load(Path(__file__).with_name("version_4") / "hashed_stream.seraplot")
    X = scipy.sparse.csr_array(np.kron(X, np.eye(100)[7]))
    assert model._own_stream().slots and model.partial_fit(X, y).t_ == 2 * len(y)
    assert model.score(X, y) > 0.7


def test_every_truncation_and_flipped_bit_is_refused_or_harmless(saved):
    whole, expected = saved.read_bytes(), sp.load(saved).coef_
    for length in range(0, len(whole), 13):
        saved.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated"):
            sp.load(saved)
        saved.write_bytes(whole[:length] + bytes([whole[length] ^ 4]) + whole[length + 1 :])
        try:
            np.testing.assert_array_equal(sp.load(saved).coef_, expected)
        except ValueError as error:
            assert str(saved) in str(error)


@pytest.mark.parametrize(
    "write", [lambda f: pickle.dump([1], f), lambda f: np.savez(f, a=[1]), lambda f: f.write(b"a,b")]
)
def test_foreign_file(write, tmp_path):
    with open(tmp_path / "other", "wb") as file:
        write(file)
    with pytest.raises(ValueError, match="not a seraplot file"):
        sp.load(tmp_path / "other")


def test_newer_file(saved):
    rewrite(saved, "seraplot.json", lambda text: json.dumps(json.loads(text) | {"version": 5}))
    with pytest.raises(ValueError, match="newer seraplot"):
        sp.load(saved)


def test_huge_file(saved):
    os.truncate(saved, 2**36)
    with pytest.raises(ValueError, match="too large"):
        sp.load(saved)


@pytest.mark.parametrize(
    "content",
    [
        npy(np.zeros((1, 6))).replace(b"(1, 6), }" + b" " * 12, b"(1, 6000000000000), }"),
        npy(np.array([[print]])),
        npy(np.full((1, 6), np.nan)),
        npy(np.zeros((2, 6))),
    ],
    ids=["huge shape", "pickled objects", "NaN", "wrong shape"],
)
def test_damaged_array(saved, content):
    rewrite(saved, "coef.npy", lambda _: content)
    with pytest.raises(ValueError, match="damaged"):
        sp.load(saved)


def test_failed_save_keeps_the_old_file(saved, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space left"):
        sp.LinearSVR().fit(*problem(sp.LinearSVR)).save(saved)
    assert saved.read_bytes() == before and os.listdir(saved.parent) == ["model"]


def test_save_keeps_links_and_permissions(saved):
    saved.chmod(0o600)
    (link := saved.with_name("link")).symlink_to(saved)
    sp.LinearSVR().fit(*problem(sp.LinearSVR)).save(link)
    assert (
        link.is_symlink()
        and isinstance(sp.load(saved), sp.LinearSVR)
        and saved.stat().st_mode & 0o777 == 0o600
    )


@pytest.mark.parametrize("opener", [open, gzip.open])
@pytest.mark.parametrize("header", [b"", b"a header of the user's"])
def test_open_binary_files(opener, header, saved):
    model, path = sp.load(saved), saved.with_name("other")
    with opener(path, "wb") as file:
        file.write(header)
        model.save(file)
        assert not file.closed
    with opener(path, "rb") as file:
        file.read(len(header))
        np.testing.assert_array_equal(sp.load(file).coef_, model.coef_)


def test_pipes_and_buffers(saved):
    model, buffer = sp.load(saved), io.BytesIO()
    with open((ends := os.pipe())[0], "rb") as reader:
        with open(ends[1], "wb") as writer:
            model.save(writer)
        sp.load(reader).save(buffer)
    saved.write_bytes(buffer.getvalue())
    np.testing.assert_array_equal(sp.load(saved).coef_, model.coef_)
    with pytest.raises(ValueError, match="followed by another"):
        sp.load(io.BytesIO(2 * buffer.getvalue()))
    for call in (model.save, sp.load):
        with pytest.raises(TypeError, match="binary"):
            call(io.StringIO())


def test_next_save_removes_what_a_killed_one_left(saved):
    code = "import os, sys, seraplot as sp; os.fsync = lambda _: os._exit(9);"
    code += "sp.load(sys.argv[1]).save(sys.argv[1])"
    assert subprocess.call([sys.executable, "-c", code, saved]) == 9
    (left,) = saved.parent.glob(".*.tmp")
    machine, pid = left.name.split("-")[1:3]
    running = left.with_name(left.name.replace(f"-{pid}-", f"-{os.getpid()}-"))
    elsewhere, idle = (left.with_name(left.name.replace(machine, other)) for other in ("0" * 8, "1" * 8))
    for path in (running, elsewhere, idle):
        path.touch()
    os.utime(idle, (0, 0))
    sp.load(saved).save(saved)
    assert set(saved.parent.iterdir()) == {saved, running, elsewhere}
