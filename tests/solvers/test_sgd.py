import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.linear_model import ElasticNet
from support import LOSSES, SGD_LOSSES, SGDS, lasso_optimum, methods_of, objective, optimum, problem, targets

import seraplot as sp

TEXTBOOK = {"batch_size": 1, "precondition": False, "average": False, "shuffle": False}


@pytest.mark.parametrize(("kind", "loss"), SGD_LOSSES)
def test_ends_within_its_gap(kind, loss, place):
    X, y = problem(kind, n=600, classes=3)
    weights = np.random.default_rng(1).uniform(0.2, 3, len(y))
    model = kind(loss=loss, alpha=1e-3).fit(place(X), place(y), sample_weight=place(weights))
    assert objective(model, X, y, weights) <= 1.001 * optimum(model, X, y, weights)


@pytest.mark.parametrize(("kind", "loss"), SGD_LOSSES)
@pytest.mark.parametrize("shape", [(1500, 40), (300, 5000)])
def test_sparse_ends_within_its_gap(kind, loss, shape, place_sparse):
    X, y = problem(kind, *shape, density=0.05)
    model = kind(loss=loss, alpha=1e-2).fit(place_sparse(X), y)
    assert objective(model, X, y) <= 1.001 * optimum(model, X, y)


def plain_loop(model, X, y, epochs):
    w, b, seen = np.zeros(X.shape[1]), 0.0, 0
    for _ in range(epochs):
        for x, t in zip(X, targets(model, y)[:, 0], strict=True):
            eta = model.eta0 / (1 + model.alpha * seen)
            w = w * (1 - eta * model.alpha)
            f, loss, epsilon = x @ w + b, LOSSES[model.loss], getattr(model, "epsilon", None)
            slope = (loss(f + 1e-7, t, epsilon) - loss(f - 1e-7, t, epsilon)) / 2e-7
            w, b, seen = w - eta * slope * x, b - eta * slope, seen + 1
    return np.append(w, b)


@pytest.mark.parametrize(("kind", "loss"), SGD_LOSSES)
def test_one_row_case_is_the_textbook_rule(kind, loss, place):
    X, y = problem(kind, n=40, p=3)
    settings = {"loss": loss, "alpha": 0.05, "eta0": 0.005, **TEXTBOOK}
    model = kind(max_iter=3, tol=None, **settings).fit(place(X), y)
    np.testing.assert_allclose(
        np.append(model.coef_, model.intercept_), plain_loop(model, X, y, 3), atol=1e-7
    )
    stream, classes = kind(**settings), {"classes": [0, 1]} if kind is sp.SGDClassifier else {}
    for rows in (slice(0, 25), slice(25, 40)):
        stream.partial_fit(place(X[rows]), y[rows], **classes)
    np.testing.assert_allclose(
        np.append(stream.coef_, stream.intercept_), plain_loop(model, X, y, 1), atol=1e-7
    )


@pytest.mark.parametrize(("kind", "loss"), SGD_LOSSES)
def test_plain_steps_converge_on_scaled_data(kind, loss):
    X, y = problem(kind, n=1000)
    model = kind(loss=loss, alpha=1e-3, precondition=False).fit(X, y)
    assert objective(model, X, y) <= 1.001 * optimum(model, X, y)


@pytest.mark.parametrize(("eta0", "alpha"), [(1e3, 1e-4), (1e3, 1.0), (1e30, 1e-4), (1e-12, 1e-4)])
def test_no_step_size_diverges_or_stalls(eta0, alpha, place):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(20, 2)), rng.integers(0, 2, 20)
    model = sp.SGDClassifier(loss="squared_hinge", eta0=eta0, alpha=alpha).fit(place(X), y)
    assert objective(model, X, y) <= 1.001 * optimum(model, X, y)


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge", "modified_huber"])
@pytest.mark.parametrize("load", [load_breast_cancer, load_digits])
def test_raw_nearly_separable_tables(loss, load):
    X, y = load(return_X_y=True)
    model = sp.SGDClassifier(loss=loss).fit(X, y)
    proven = sp.LinearSVC(
        c=1 / (model.alpha * len(y)), loss="hinge" if loss == "hinge" else "squared_hinge"
    ).fit(X, y)
    assert objective(model, X, y) <= 1.001 * objective(model, X, y, at=(proven.coef_, proven.intercept_))


@pytest.mark.parametrize("loss", ["log_loss", "squared_hinge", "modified_huber"])
def test_one_far_row_on_the_right_side_does_not_pin_its_column(loss):
    X, y = problem(sp.SGDClassifier, n=800, p=3)
    clean = sp.SGDClassifier(loss=loss).fit(X, y)
    X[np.argmax(y), np.argmax(abs(clean.coef_))] = 1e7 * np.sign(clean.coef_[np.argmax(abs(clean.coef_))])
    assert objective(sp.SGDClassifier(loss=loss).fit(X, y), X, y) <= 1.001 * objective(clean, X, y)


@pytest.mark.parametrize("kind", SGDS)
@pytest.mark.parametrize("settings", [{}, {"early_stopping": True}, {"precondition": False}], ids=str)
def test_without_tol_every_iteration_is_counted(kind, settings):
    model = kind(tol=None, max_iter=50, **settings).fit(*problem(kind))
    assert [entry["iteration"] for entry in model.history_] == list(range(1, 51)) and model.n_iter_ == 50
    if "precondition" in settings:
        assert methods_of(model) == {"minibatch"}
    else:  # the optimum is proven early on, and the rest cost nothing
        assert model.dual_gap_ < 1e-12 and model.history_[10]["passes"] == model.history_[-1]["passes"]


@pytest.mark.parametrize("kind", SGDS)
@pytest.mark.parametrize("precondition", [True, False])
def test_history_holds_the_objective_of_the_model_at_each_iteration(kind, precondition):
    X, y = problem(kind)
    settings = {"tol": None, "precondition": precondition}
    for entry in kind(max_iter=4, **settings).fit(X, y).history_:
        shorter = kind(max_iter=entry["iteration"], **settings).fit(X, y)
        assert entry["objective"] == pytest.approx(objective(shorter, X, y), rel=1e-12)


def test_plain_epoch_that_ends_worse_is_undone():
    X, y = problem(sp.SGDRegressor)
    model = sp.SGDRegressor(eta0=100.0, tol=None, max_iter=1, **TEXTBOOK).fit(X, y)
    assert not model.coef_.any() and model.intercept_ == 0
    assert model.set_params(max_iter=8).fit(X, y).score(X, y) > 0.7


def test_unit_of_y_does_not_matter():
    X, y = problem(sp.SGDRegressor, n=3000)
    small, large = (sp.SGDRegressor().fit(X, unit * y) for unit in (1e-9, 1e9))
    assert small.n_iter_ == large.n_iter_
    np.testing.assert_allclose(1e18 * small.coef_, large.coef_, rtol=1e-6)


def test_seed_and_order():
    X, y = problem(sp.SGDClassifier, n=20_000)

    def coef(**params):
        return sp.SGDClassifier(max_iter=1, tol=None, **params).fit(X, y).coef_.tolist()

    assert coef() == coef() != coef(random_state=1)
    assert coef(shuffle=False) == coef(shuffle=False, random_state=1)


def test_sorted_rows_do_no_harm_in_the_first_epoch():
    X, y = problem(sp.SGDClassifier, n=20_011)
    model = sp.SGDClassifier(loss="log_loss", max_iter=1, tol=None)
    mixed, order = objective(model.fit(X, y), X, y), np.argsort(y)
    assert objective(model.fit(X[order], y[order]), X, y) <= 1.005 * mixed


def check_elastic_net(X, y, placed, penalty):
    model = sp.SGDRegressor(penalty=penalty, alpha=0.02, l1_ratio=0.6).fit(placed, y)
    peer = ElasticNet(alpha=0.02, l1_ratio=1.0 if penalty == "l1" else 0.6, tol=1e-10, max_iter=10**5).fit(
        X, y
    )
    assert objective(model, X, y) <= 1.001 * objective(model, X, y, at=(peer.coef_, peer.intercept_))
    assert (model.coef_ == 0).sum() >= 0.8 * (peer.coef_ == 0).sum() > 0
    model.set_params(tol=1e-9).fit(placed, y)
    np.testing.assert_allclose(model.coef_, peer.coef_, atol=2e-3)
    assert ((model.coef_ == 0) == (peer.coef_ == 0)).mean() > 0.99


@pytest.mark.parametrize("penalty", ["l1", "elasticnet"])
class TestSparsePenalties:
    def test_dense_matches_elastic_net(self, penalty, place):
        X, y = problem(sp.SGDRegressor, n=2000, p=30)
        X = (X + X[:, :1]) * np.logspace(-2, 2, 30)
        check_elastic_net(X, y, place(X), penalty)

    def test_sparse_matches_elastic_net(self, penalty, place_sparse):
        X, y = problem(sp.SGDRegressor, n=500, p=1500, density=0.1)
        check_elastic_net(X, y, place_sparse(X), penalty)

    def test_classifier_meets_the_optimality_conditions(self, penalty):
        X, y = problem(sp.SGDClassifier, n=2000, p=30, classes=3)
        model = sp.SGDClassifier(loss="log_loss", penalty=penalty, alpha=0.02, l1_ratio=0.5, tol=1e-9).fit(
            X, y
        )
        l1, w, t = 0.02 if penalty == "l1" else 0.01, model.coef_, targets(model, y)
        slope = (-t / (1 + np.exp(t * model.decision_function(X)))).T @ X / len(X) + (0.02 - l1) * w
        assert (w == 0).any() and (abs(slope[w == 0]) <= l1 + 1e-5).all()
        np.testing.assert_allclose(slope[w != 0], -l1 * np.sign(w[w != 0]), atol=1e-4)


def test_no_penalty_is_least_squares():
    X, y = problem(sp.SGDRegressor)
    X = np.column_stack([X, X[:, 0], np.ones(len(X))])
    model = sp.SGDRegressor(penalty=None, alpha=10.0, tol=1e-8).fit(X, y)
    np.testing.assert_allclose(model.predict(X), X @ np.linalg.lstsq(X, y)[0], atol=1e-3)
    assert abs(model.coef_).max() < 10


def test_one_far_row_among_four():
    X, y = np.array([[-1e7], [-2.0], [1.0], [2.0]]), [0, 0, 1, 1]
    model = sp.SGDClassifier(loss="log_loss").fit(X, y)
    assert objective(model, X, y) <= objective(model, X, y, at=([5.0], 2.5))


def test_wide_correlated_lasso():
    X, y = problem(sp.SGDRegressor, n=200, p=400)
    X = X + X[:, :1]
    model, peer = (
        sp.SGDRegressor(penalty="l1", alpha=2e-3).fit(X, y),
        ElasticNet(2e-3, l1_ratio=1, max_iter=10**6).fit(X, y),
    )
    assert objective(model, X, y) <= 1.001 * objective(model, X, y, at=(peer.coef_, peer.intercept_))


@pytest.mark.parametrize("digit", [2, 7])
def test_l1_clears_rare_columns_that_a_sampled_hessian_misses(digit):
    X, y = load_digits(return_X_y=True)  # the pixels at the edge are set in a handful of rows
    y = y == digit
    model = sp.SGDClassifier(loss="log_loss", penalty="l1", tol=1e-6, max_iter=50, random_state=0).fit(X, y)
    slope = X.T @ (model.predict_proba(X)[:, 1] - y) / len(y)
    w = model.coef_
    assert np.abs(slope).max() <= 1.1 * model.alpha
    assert slope[w != 0] == pytest.approx(-model.alpha * np.sign(w[w != 0]), rel=0.1)


def test_l1_hinge_on_nearly_separable_rows_matches_the_linear_programme():
    X, y = load_digits(return_X_y=True)
    model = sp.SGDClassifier(penalty="l1", max_iter=200).fit(X, y == 3)
    assert objective(model, X, y == 3) <= 1.001 * lasso_optimum(model, X, y == 3)
