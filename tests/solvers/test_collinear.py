"""A start and an end time, of which only the difference matters.

The same rows with the duration in place of the end time are an easy problem, and its solution is a
model for the hard one too. No fit may end far above that model.
"""

import pickle

import numpy as np
import pytest
import scipy.sparse
from sklearn.base import clone, is_classifier
from sklearn.preprocessing import OneHotEncoder
from support import SGD_LOSSES, SGDS, SVM_LOSSES, methods_of, objective, promise

import seraplot as sp
from benchmarks.counting import counting
from seraplot.backend.cpu import CPU
from seraplot.solvers.moments import heavy_columns


def trips(model, n=4000, categories=0, span=1e5, offset=0.0, dtype=float):
    """X, y, and X with the duration as its second column. Categories make it sparse."""
    rng = np.random.default_rng(0)
    start, duration, other, noise = rng.normal(size=(4, n))
    X = np.column_stack([span * (start + offset), span * (start + offset) + duration, other]).astype(dtype)
    easy, t = X.astype(float), duration + 0.5 * other + 0.4 * noise
    easy[:, 1] -= easy[:, 0]
    if categories:
        sizes = np.ceil(categories * np.array([0.001, 0.003, 0.01, 0.07, 0.22, 0.69]))
        hot = OneHotEncoder(dtype=dtype).fit_transform((sizes ** rng.random((n, 6))).astype(int))
        X, easy = (scipy.sparse.hstack([part, hot], format="csr") for part in (X, easy))
        t += 0.3 * hot @ rng.normal(size=hot.shape[1])
    return X, t > 0 if is_classifier(model) else t, easy


def excess(model, X, y, easy):
    rival = clone(model).set_params(device="cpu").fit(easy, y)
    w = rival.coef_.copy()
    w[..., 0] -= w[..., 1]
    X = X.astype(float)
    return objective(model, X, y) / objective(model, X, y, at=(w, rival.intercept_)) - 1


@pytest.mark.parametrize(("kind", "loss"), SGD_LOSSES)
@pytest.mark.parametrize("penalty", ["l2", "l1", None])
@pytest.mark.parametrize(
    "settings", [{}, {"offset": 170}, {"dtype": np.float32, "n": 25_000}, {"categories": 200}], ids=str
)
def test_sgd(kind, loss, penalty, settings):
    model = kind(loss=loss, penalty=penalty)
    X, y, easy = trips(model, **settings)
    assert excess(model.fit(X, y), X, y, easy) <= promise(model)


@pytest.mark.parametrize(("kind", "loss"), SVM_LOSSES)
def test_svm_beside_many_categories(kind, loss, place_sparse):
    model = kind(loss=loss)
    X, y, easy = trips(model, n=20_000, categories=4400)
    assert excess(model.fit(place_sparse(X), y), X, y, easy) <= promise(model)


@pytest.mark.parametrize("kind", SGDS)
@pytest.mark.parametrize("penalty", ["l1", "elasticnet"])
def test_heavy_block_on_every_backend(kind, penalty, place):
    model = kind(penalty=penalty, alpha=1e-2)  # under L1, so few rows get no full Hessian
    X, y, easy = trips(model, n=400, categories=1000)
    assert X.shape[1] > 200
    assert excess(model.fit(place(X.toarray()), y), X, y, easy) <= promise(model)


@pytest.mark.parametrize(
    ("kind", "loss"), [(sp.SGDClassifier, "log_loss"), (sp.SGDRegressor, "squared_error")]
)
def test_sparse_heavy_block_with_the_sizes_of_a_gpu(kind, loss):
    model = kind(loss=loss, device="cuda")
    X, y, easy = trips(model, n=10_000, categories=50_000)
    assert X.shape[1] > 4096
    with counting():
        model.fit(X, y)
    assert excess(model, X, y, easy) <= promise(model)


@pytest.mark.parametrize(("kind", "loss"), [SGD_LOSSES[0], SGD_LOSSES[1], SGD_LOSSES[5]])
def test_l1_beside_many_categories_is_proven_without_a_dense_solve(kind, loss):
    model = kind(loss=loss, penalty="l1", alpha=1e-3)
    X, y, easy = trips(model, categories=3000, offset=170)
    assert excess(model.fit(X, y), X, y, easy) <= promise(model)
    assert "interior" not in methods_of(model)


@pytest.mark.parametrize("kind", SGDS)
@pytest.mark.parametrize("categories", [0, 1000])
def test_stream_through_a_file_and_a_pickle(kind, categories, tmp_path):
    model = kind()
    X, y, easy = trips(model, n=50_000, categories=categories)
    classes = {"classes": [False, True]} if is_classifier(model) else {}
    for start in range(0, len(y), 1000):
        if start == 2000:
            model.save(tmp_path / "model")
            model = pickle.loads(pickle.dumps(sp.load(tmp_path / "model")))
            assert (model._stream.slots is not None) == bool(categories)
        model.partial_fit(X[start : start + 1000], y[start : start + 1000], **classes)
    assert excess(model, X, y, easy) <= 0.05


@pytest.mark.parametrize(
    ("kind", "loss"), [(sp.SGDClassifier, "log_loss"), (sp.SGDRegressor, "squared_error")]
)
@pytest.mark.parametrize("penalty", ["l2", None])
def test_pair_among_many_columns_as_large(kind, loss, penalty):
    model = kind(loss=loss, penalty=penalty)
    X, y, easy = trips(model, span=1e6)
    rng = np.random.default_rng(1)
    others = 1e6 * scipy.sparse.random_array((len(y), 200), density=0.05, rng=rng)
    X, easy = (scipy.sparse.hstack([part, others], format="csr") for part in (X, easy))
    assert excess(model.fit(X, y), X, y, easy) <= promise(model)


def test_several_classes_beside_categories():
    X, t, easy = trips(sp.SGDRegressor(), n=30_000, categories=1000)
    y, model = np.digitize(t, [-1, 0, 1]), sp.SGDClassifier(loss="log_loss")
    streamed = clone(model)
    for start in range(0, len(y), 1000):
        streamed.partial_fit(X[start : start + 1000], y[start : start + 1000], classes=range(4))
    assert excess(model.fit(X, y), X, y, easy) <= promise(model)
    assert excess(streamed, X, y, easy) <= 0.05


def test_lasso_where_one_far_row_makes_all_columns_alike():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 80))
    y = 1e4 * X @ rng.normal(size=80)
    X[0] *= 1e5
    model = sp.SGDRegressor(penalty="l1", alpha=1e-5, eta0=1e-5).fit(X, y)
    x = np.linalg.lstsq(np.column_stack([X, np.ones(len(X))]), y)[0]
    assert objective(model, X, y) <= 1.001 * objective(model, X, y, at=(x[:-1], x[-1]))


@pytest.mark.parametrize(
    ("large", "expected"),
    [
        ({}, None),
        ({7: 1e9}, [7]),
        ({7: 1e9, 3: 1e9, 90: 50}, [3, 7]),
        ({7: 1e20, 3: 300, 90: 300}, [3, 7, 90]),
    ],
)
def test_which_columns_are_heavy(large, expected):
    scatter = np.ones(200)
    scatter[list(large)] = list(large.values())
    found = heavy_columns(CPU, scatter)
    assert (found if found is None else found.tolist()) == expected
