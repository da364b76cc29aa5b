"""The promise of a default fit, on drawn problems and on inputs that once broke it."""

import numpy as np
import pytest
from conic import distances
from drawn import draw
from sklearn.base import clone
from support import SGD_LOSSES, SVM_LOSSES, problem

import seraplot as sp
from benchmarks.counting import counting


@pytest.mark.parametrize(
    ("seed", "most_rows"),
    [(seed, 3000 if seed % 5 else 100_000) for seed in range(150)]
    + [(371, 150_000), (50078, 150_000), (60031, 150_000)],
)
def test_drawn_fit_is_within_its_gap(seed, most_rows):
    drawn = draw(seed, most_rows)
    assert not drawn.fit(), drawn
    assert drawn.distance() <= drawn.model.dual_gap_ <= drawn.model.tol, drawn
    passes = np.diff([0, *(entry["passes"] for entry in drawn.model.history_)])
    assert passes.max() <= 130, drawn


@pytest.mark.parametrize(
    ("seed", "on_gpu"),
    [
        pytest.param(1168, False, id="a column that no row curves"),
        pytest.param(3102, True, id="a coefficient at round-off"),
        pytest.param(3063, True, id="a softmax on correlated columns"),
        pytest.param(3293, True, id="a softmax with no penalty"),
    ],
)
def test_drawn_fit_without_a_ridge_does_not_stall(seed, on_gpu):
    drawn = draw(seed, 20_000, has_many=True)
    drawn.model.device = "cuda" if on_gpu else "cpu"
    with counting():
        assert not drawn.fit(), drawn
    assert drawn.distance() <= drawn.model.dual_gap_ <= drawn.model.tol, drawn


@pytest.mark.parametrize(("kind", "loss"), SGD_LOSSES + SVM_LOSSES)
def test_the_judge_sees_a_model_that_is_slightly_off(kind, loss):
    X, y = problem(kind, n=3000)
    model = kind(loss=loss, tol=1e-7).fit(X, y)
    assert distances(model, X, y).max() < 1e-7
    model.coef_ = model.coef_ * 1.1
    assert distances(model, X, y).max() > 1e-3


def missing_value_code(rng, X):
    X[123, 0] = 999_999
    return X


def rare_amounts(rng, X):
    return np.column_stack([X, 1e4 * rng.lognormal(size=len(X)) * (rng.random(len(X)) < 1e-3)])


def heavy_tails(rng, X):
    return np.exp(2.5 * X)


@pytest.mark.parametrize("spoil", [missing_value_code, rare_amounts, heavy_tails])
@pytest.mark.parametrize("penalty", ["l2", "l1"])
@pytest.mark.parametrize("seed", range(3))
def test_rows_that_a_sample_misses(spoil, penalty, seed):
    X, y = problem(sp.SGDRegressor, n=20_000, p=5, seed=seed)
    X = spoil(np.random.default_rng(seed), X)
    model = sp.SGDRegressor(penalty=penalty).fit(X, y)
    assert distances(model, X, y).max() <= model.dual_gap_ <= 1e-3


def test_rare_class_of_light_rows():
    X, t = problem(sp.SGDRegressor, n=4000, p=3)
    rng = np.random.default_rng(6)
    X = np.column_stack([X, rng.lognormal(10, 1, len(X)), rng.integers(1990, 2025, len(X))])
    y, weights = t > np.sort(t)[-5], 10 ** rng.uniform(-4, 4, len(X))
    model = sp.SGDClassifier(loss="squared_hinge").fit(X, y, sample_weight=weights)
    assert distances(model, X, y, weights).max() <= model.dual_gap_ <= 1e-3


@pytest.mark.parametrize("seed", [0, 3, 29])
def test_held_out_rows_are_not_the_hessian_sample(seed):
    X, y = problem(sp.SGDRegressor, n=150_000, p=3, noise=0.1)
    X = X * [1, 30, 1000] + [50, 1000, 20_000]
    model = sp.SGDRegressor(early_stopping=True, random_state=seed)
    assert model.fit(X, y).score(X, y) > 0.98
    assert clone(model).set_params(tol=None, max_iter=1).fit(X, y).score(X, y) > 0.95
