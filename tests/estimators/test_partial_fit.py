import pickle

import numpy as np
import pytest
import scipy.sparse
from sklearn import linear_model
from sklearn.base import clone
from support import SGD_LOSSES, SGDS, blobs, columns_problem, host, objective, problem, softmax

import seraplot as sp
from benchmarks.measure import peak_bytes
from benchmarks.problems import mixed, topics, words


def stream(model, X, y, size, place=lambda X: X):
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


def test_many_classes_of_correlated_embeddings(place):
    X, y = blobs(n=9000, p=96, classes=40, spread=0.4)
    X = X + 2 * X[:, :1]
    seen, held_out = (X[:6000], y[:6000]), (X[6000:], y[6000:])
    model, whole = stream(sp.SGDClassifier(), *seen, 500, place), sp.SGDClassifier().fit(*seen)
    assert model.score(*held_out) >= whole.score(*held_out) - 0.02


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
        r"lacks \[0\]": (X, y, [1, 2]),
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


def hashed(n, width, classes):
    X, y = topics(n, 20_000, classes)
    X = X.tocoo()
    return scipy.sparse.csr_array((X.data, (X.row, X.col.astype(int) * 7919 % width)), (n, width)), y


@pytest.mark.parametrize("classes", [2, 20])
@pytest.mark.parametrize("penalty", ["l2", "elasticnet"])
def test_a_call_and_a_prediction_take_no_memory_for_the_width(classes, penalty):
    X, y = hashed(3000, 2**22, classes)
    model = stream(sp.SGDClassifier(penalty=penalty), X[:2900], y[:2900], 100)
    scores = []

    def call():
        scores.append(model.partial_fit(X[2900:], y[2900:]).decision_function(X[:100]))

    # One index for each column is reserved, of which only the chunk's are touched.
    assert peak_bytes(call) < 4 * X.shape[1] + 12e6
    assert len(pickle.dumps(model)) < 0.05 * model.coef_.nbytes
    np.testing.assert_allclose(scores[0], X[:100] @ model.coef_.T + model.intercept_, atol=1e-12)


@pytest.mark.parametrize("classes", [2, 5])
def test_pickle_is_under_three_times_the_coefficients_when_every_column_occurs(classes):
    X = scipy.sparse.random_array((4000, 50_000), density=3e-3, format="csr", rng=0)
    model = stream(sp.SGDClassifier(), X, np.arange(4000) % classes, 1000)
    assert (model.coef_ != 0).mean() > 0.9 and len(pickle.dumps(model)) < 2.7 * model.coef_.nbytes


@pytest.mark.parametrize("model", [sp.SGDClassifier(), softmax(), sp.SGDClassifier(penalty="l1")], ids=str)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_hashed_stream_is_the_same_whether_watched_saved_or_pickled(model, dtype, tmp_path, place_sparse):
    X, y = hashed(3000, 2**16, 15)
    X, classes = X.astype(dtype), np.unique(y)
    plain, watched = stream(clone(model), X, y, 100, place_sparse), clone(model)
    for start in range(0, len(y), 100):
        rows = slice(start, start + 100)
        watched.partial_fit(place_sparse(X[rows]), y[rows], classes).predict(X[rows])
        if start % 700 == 0:
            watched.save(tmp_path / "model")
            watched = sp.load(tmp_path / "model")
        elif start % 300 == 0:
            watched = pickle.loads(pickle.dumps(watched))
    assert plain.coef_.dtype == dtype and plain.score(X, y) > 0.8
    np.testing.assert_allclose(watched.coef_, plain.coef_, atol=1e-3 if dtype is np.float32 else 1e-6)


@pytest.mark.parametrize("loss", ["hinge", "log_loss"])
@pytest.mark.parametrize(("classes", "size"), [(2, 1), (2, 100), (30, 500)])
def test_hashed_stream_scores_as_well_as_scikit_learns(loss, classes, size):
    n = 500 if size == 1 else 6000
    X, y = hashed(n + 3000, 2**15, classes)
    X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)
    theirs = linear_model.SGDClassifier(loss, random_state=0, shuffle=False).partial_fit(
        X[:n], y[:n], np.unique(y)
    )
    ours = stream(sp.SGDClassifier(loss), X[:n], y[:n], size)
    assert ours.score(X[n:], y[n:]) >= theirs.score(X[n:], y[n:]) - 0.01


@pytest.mark.parametrize("make", [lambda: words(30_000, 2000, 20, tfidf=False), lambda: mixed(30_000)])
def test_word_counts_and_raw_columns_among_categories(make):
    X, y = make()
    model = stream(sp.SGDClassifier(loss="log_loss"), X, y, 500)
    assert objective(model, X, y) <= 1.03 * objective(sp.SGDClassifier(loss="log_loss").fit(X, y), X, y)


@pytest.mark.parametrize("size", [10, 100, 1000, 2000])
@pytest.mark.parametrize("kind", SGDS)
def test_follows_a_truth_that_flips(kind, size):
    X, y = problem(kind, n=32_000, p=10, noise=0.1)
    y[30_000:] = 1 - y[30_000:]
    best = kind().fit(X[30_000:], y[30_000:]).score(X[30_000:], y[30_000:])
    assert stream(kind(), X, y, size).score(X[30_000:], y[30_000:]) > best - 0.05


def test_follows_words_that_change_their_meaning():
    X, y = hashed(12_000, 2**16, 10)
    y[8000:] = (y[8000:] + 1) % 10
    best = sp.SGDClassifier().fit(X[8000:11_000], y[8000:11_000]).score(X[11_000:], y[11_000:])
    assert stream(sp.SGDClassifier(), X[:11_000], y[:11_000], 200).score(X[11_000:], y[11_000:]) > best - 0.04


@pytest.mark.parametrize("turn", [0, 1.5, 15])
def test_follows_a_truth_that_turns_as_well_as_scikit_learns_rates(turn):
    rng, angles = np.random.default_rng(0), np.linspace(0, turn, 20_000)
    X = rng.standard_normal((len(angles), 10))
    y = np.cos(angles) * X[:, 0] + np.sin(angles) * X[:, 1] + 0.3 * rng.standard_normal(len(X))

    def error(model):
        chunks = zip(np.split(X, 200), np.split(y, 200), strict=True)
        model.partial_fit(*next(chunks))
        return np.mean(
            [(np.mean((model.predict(x) - t) ** 2), model.partial_fit(x, t))[0] for x, t in chunks][50:]
        )

    rates = [{}, *({"learning_rate": "constant", "eta0": eta} for eta in (1e-3, 1e-2))]
    peers = [error(linear_model.SGDRegressor(random_state=0, **rate)) for rate in rates]
    assert error(sp.SGDRegressor()) <= 1.1 * min(peers)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("padding", [0, 3000])
def test_columns_that_wake_late_and_a_month_in_time_order(form, padding):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((12_000, 10))
    X[:11_000, 5:], X[:, 0] = 0, np.arange(len(X)) // 1000
    y = X.sum(axis=1) + 0.3 * rng.standard_normal(len(X))
    X = np.pad(X, ((0, 0), (0, padding * (form is not np.asarray))))
    model = stream(sp.SGDRegressor(), X, y, 200, form)
    np.testing.assert_allclose(model.coef_[:10], 1, atol=0.08)


def test_steady_stream_forgets_little():
    X, y = raw(sp.SGDClassifier, 50_000)
    model = stream(sp.SGDClassifier(loss="log_loss"), X, y, 100)
    assert objective(model, X, y) <= 1.002 * objective(sp.SGDClassifier(loss="log_loss").fit(X, y), X, y)


@pytest.mark.parametrize(
    "model",
    [
        sp.SGDClassifier(),
        sp.SGDClassifier("log_loss"),
        softmax(),
        sp.SGDClassifier(precondition=False),
    ],
    ids=str,
)
@pytest.mark.parametrize("first", ["bd", "abd"])
@pytest.mark.parametrize("origin", ["stream", "fit", "hashed"])
def test_classes_that_arrive_late(model, first, origin):
    X, y = hashed(9000, 2**14, 5) if origin == "hashed" else blobs(9000, 10, 5, 2.0)
    y, model = np.array(list("abcde"))[y], clone(model)
    if not model.precondition:
        model.set_params(eta0=0.1 if origin == "hashed" else 1e-3, tol=None, max_iter=1)
    early = np.flatnonzero(np.isin(y[:5000], list(first)))
    model = model.fit(X[early], y[early]) if origin == "fit" else stream(model, X[early], y[early], 200)
    before = model.predict(X[early])
    with pytest.raises(ValueError, match="not among classes"):
        model.partial_fit(X[5000:], y[5000:])
    model.partial_fit(X[early[:1]], y[early[:1]], classes=list("edcba"))
    assert model.classes_.tolist() == list("abcde") and model.coef_.shape == (5, X.shape[1])
    assert np.mean(model.predict(X[early]) == before) > 0.99
    fresh, model = (stream(own, X[5000:8000], y[5000:8000], 200) for own in (clone(model), model))
    assert model.score(X[8000:], y[8000:]) > fresh.score(X[8000:], y[8000:]) - (
        0.04 if model.precondition else 0.1
    )


@pytest.mark.parametrize("kind", SGDS)
@pytest.mark.parametrize("count", [3, 20])
def test_several_labels_and_targets(kind, count, place):
    X, y = columns_problem(kind, n=20_000, count=count)
    y = y if kind is sp.SGDClassifier else y * np.logspace(-3, 5, count)
    model = kind()
    for rows in np.split(np.arange(len(y)), 40):
        model.partial_fit(place(X[rows]), place(y[rows]))
    assert model.score(X, y) > kind().fit(X, y).score(X, y) - 0.01
    assert host(model.predict(place(X))).shape == y.shape


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_weights_and_chunks_of_the_other_storage(form):
    X, y = problem(sp.SGDRegressor, n=20_000, p=400, density=0.02)
    weights, model = 1e4 * np.random.default_rng(0).integers(0, 4, len(y)), sp.SGDRegressor(alpha=1e-3)
    for i, rows in enumerate(np.split(np.arange(len(y)), 40)):
        other = scipy.sparse.csr_array if form is np.asarray else np.asarray
        model.partial_fit((other if i % 3 == 2 else form)(X[rows]), y[rows], weights[rows])
    best = sp.SGDRegressor(alpha=1e-3).fit(X, y, sample_weight=weights)
    assert objective(model, X, y, weights) <= 1.05 * objective(best, X, y, weights)


def test_writing_to_the_coefficients_of_a_hashed_stream_is_seen():
    X, y = hashed(2000, 2**14, 2)
    model = stream(sp.SGDClassifier(), X, y, 500)
    earlier = model.coef_
    kept = earlier.copy()
    model.partial_fit(X[:1], y[:1]).coef_[:] *= -1
    assert model.partial_fit(X[:1], y[:1]).score(X, y) < 0.2
    np.testing.assert_array_equal(earlier, kept)
