import pickle

import numpy as np
import pytest
from support import SGD_LOSSES, SGDS, objective, problem

import seraplot as sp


def stream(model, X, y, size, place=np.asarray):
    classes = {"classes": np.unique(y)} if isinstance(model, sp.SGDClassifier) else {}
    for start in range(0, len(y), size):
        model.partial_fit(place(X[start : start + size]), y[start : start + size], **classes)
    return model


def raw(kind, n, classes=2):
    X, y = problem(kind, n=n, p=8, classes=classes)
    return (X + 2 * X[:, :1] + 5) * np.logspace(-1, 5, 8), y if kind is sp.SGDClassifier else 300 * y + 1e4


@pytest.mark.parametrize(("kind", "loss"), SGD_LOSSES)
def test_one_pass_over_raw_chunks_is_near_fit(kind, loss, place):
    X, y = raw(kind, 30_000, classes=3)
    model = stream(kind(loss=loss), X, y, 1000, place)
    assert model.t_ == len(y)
    assert objective(model, X, y) <= 1.05 * objective(kind(loss=loss).fit(X, y), X, y)


@pytest.mark.parametrize("kind", SGDS)
def test_sparse_chunks(kind, place_sparse):
    X, y = problem(kind, n=20_000, p=400, density=0.02)
    model = stream(kind(alpha=1e-3), X, y, 1000, place_sparse)
    assert objective(model, X, y) <= 1.05 * objective(kind(alpha=1e-3).fit(X, y), X, y)


@pytest.mark.parametrize("kind", SGDS)
def test_chunks_of_one_row(kind):
    X, y = raw(kind, 1500)
    assert objective(stream(kind(), X, y, 1), X, y) <= 1.2 * objective(kind().fit(X, y), X, y)


def test_chunks_of_one_class():
    X, y = raw(sp.SGDClassifier, 10_000)
    order = np.lexsort((y, np.arange(len(y)) // 200))
    assert (
        stream(sp.SGDClassifier(), X[order], y[order], 20).score(X, y)
        > sp.SGDClassifier().fit(X, y).score(X, y) - 0.03
    )


@pytest.mark.parametrize("kind", SGDS)
def test_goes_on_from_fit(kind):
    X, y = raw(kind, 5000)
    model = kind().fit(X, y)
    before = objective(model, X, y)
    assert objective(stream(model, X[:200], y[:200], 100), X, y) <= 1.02 * before


@pytest.mark.parametrize("kind", SGDS)
def test_state_survives_files_and_pickles(kind, tmp_path):
    X, y = raw(kind, 6000)
    model = stream(kind(), X[:5000], y[:5000], 500)
    model.save(tmp_path / "model")
    copies = [sp.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)), model]
    first, *others = (stream(copy, X[5000:], y[5000:], 500).coef_ for copy in copies)
    np.testing.assert_allclose(others, [first, first], rtol=1e-9)


def test_l1_gives_zeros():
    X, y = problem(sp.SGDRegressor, n=20_000, p=3)
    X = np.column_stack([X, np.random.default_rng(1).normal(size=(len(X), 20))])
    model = stream(sp.SGDRegressor(penalty="l1", alpha=0.05), X, y, 1000)
    assert (model.coef_[3:] == 0).mean() > 0.8
    assert objective(model, X, y) <= 1.05 * objective(
        sp.SGDRegressor(penalty="l1", alpha=0.05).fit(X, y), X, y
    )


def test_bad_chunks_leave_the_model_as_it_was():
    X, y = raw(sp.SGDClassifier, 50)
    with pytest.raises(ValueError, match="classes must be passed"):
        sp.SGDClassifier().partial_fit(X, y)
    for name, value in (("class_weight", "balanced"), ("early_stopping", True)):
        with pytest.raises(ValueError, match=name):
            sp.SGDClassifier(**{name: value}).partial_fit(X, y, classes=[0, 1])
    model = stream(sp.SGDClassifier(), X, y, 50)
    before = pickle.dumps(model)
    chunks = {
        r"labels \[2\]": (X[:1], [2]),
        "differs": (X, y, [0, 1, 2]),
        "NaN": (X * np.nan, y),
        "expecting 8": (X[:, :2], y),
    }
    for message, chunk in chunks.items():
        with pytest.raises(ValueError, match=message):
            model.partial_fit(*chunk)
    assert pickle.dumps(model) == before


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge", "log_loss"])
def test_rare_class(loss):
    X, t = problem(sp.SGDRegressor, n=100_000, p=10, noise=0.3)
    y = t > np.quantile(t, 0.99)
    model = stream(sp.SGDClassifier(loss=loss), X, y, 1000)
    assert objective(model, X, y) <= 1.05 * objective(sp.SGDClassifier(loss=loss).fit(X, y), X, y)


@pytest.mark.parametrize("change", [{"alpha": 10.0}, {"loss": "huber"}, {"fit_intercept": False}])
@pytest.mark.parametrize("is_undone", [False, True])
def test_parameters_change_between_chunks(change, is_undone):
    X, y = problem(sp.SGDRegressor, n=30_000)
    y, changed = y + 100, sp.SGDRegressor(**change).get_params()
    first, second = (changed, sp.SGDRegressor().get_params())[:: 1 if is_undone else -1]
    model = stream(stream(sp.SGDRegressor(**first), X, y, 1000).set_params(**second), X, y, 1000)
    assert model.t_ == 2 * len(y) and (model.fit_intercept or model.intercept_ == 0)
    assert objective(model, X, y) <= 1.05 * objective(sp.SGDRegressor(**second).fit(X, y), X, y)


def test_chunk_without_weight_changes_nothing():
    X, y = raw(sp.SGDRegressor, 50)
    model = stream(sp.SGDRegressor(), X, y, 50)
    before = pickle.dumps(model)
    assert pickle.dumps(model.partial_fit(X, y, sample_weight=0 * y)) == before
