import numpy as np
import pytest
from support import LOSSES, host

from seraplot.backend.cpu import CPU
from seraplot.backend.interchange import locate
from seraplot.objectives.named import classification_loss, regression_loss
from seraplot.objectives.penalty import Penalty

EPSILON = 0.3


@pytest.fixture(params=LOSSES)
def case(request, place):
    name, rng = request.param, np.random.default_rng(0)
    classifies = name in list(LOSSES)[:4]
    f = rng.uniform(-4, 4, (1, 400))
    t = rng.choice([-1.0, 1.0], f.shape) if classifies else rng.normal(size=f.shape)
    backend = locate(place(f)).backend

    def call(method, *arrays):
        return host(method(backend, *map(backend.asarray, arrays)))

    return (
        name,
        classification_loss(name) if classifies else regression_loss(name, EPSILON, EPSILON),
        call,
        backend,
        f,
        t,
    )


def slope(function, f):
    return (function(f + 1e-7) - function(f - 1e-7)) / 2e-7


def test_value_is_the_documented_formula(case):
    name, loss, call, _, f, t = case
    np.testing.assert_allclose(call(loss.value, f, t), LOSSES[name](f, t, EPSILON), atol=1e-12)


def test_dual_is_minus_the_slope(case):
    name, loss, call, _, f, t = case
    np.testing.assert_allclose(
        call(loss.dual, f, t), -slope(lambda x: LOSSES[name](x, t, EPSILON), f), atol=1e-6
    )


@pytest.mark.parametrize("width", [0.1, 2.0])
def test_smoothed_loss_has_matching_derivatives(case, width):
    _, loss, call, backend, f, t = case
    smooth = loss.smoothed(backend, backend.asarray([[width]]))
    dual, curvature = map(host, smooth.derivatives(backend, backend.asarray(f), backend.asarray(t)))
    np.testing.assert_allclose(dual, -slope(lambda x: call(smooth.value, x, t), f), atol=1e-6)
    np.testing.assert_allclose(curvature, -slope(lambda x: call(smooth.dual, x, t), f), atol=1e-6)


def test_conjugate_is_the_least_of_the_tilted_loss(case):
    name, loss, call, _, f, t = case
    u, grid = call(loss.projected, 0.9 * f, t), np.linspace(-30, 30, 6001)[:, None]
    least = (LOSSES[name](grid + t, t, EPSILON) + u * (grid + t)).min(axis=0)
    np.testing.assert_allclose(call(loss.conjugate, u, t)[0], least, atol=1e-4)
    own = call(loss.dual, f, t)
    np.testing.assert_allclose(
        call(loss.conjugate, own, t), LOSSES[name](f, t, EPSILON) + own * f, atol=1e-12
    )


@pytest.mark.parametrize("penalty", [Penalty(0.7), Penalty(0.7, 0.4), Penalty(0.0, 0.4)], ids=str)
def test_penalty_prox_and_conjugate(penalty):
    v, grid = np.linspace(-2, 2, 41)[:, None], np.linspace(-5, 5, 10_001)
    values = penalty.curvature * grid**2 / 2 + penalty.threshold * abs(grid)
    np.testing.assert_allclose(penalty.value(CPU, grid[:, None]), values)
    nearest = grid[np.argmin(values + (grid - v) ** 2 / (2 * 1.5), axis=1)]
    np.testing.assert_allclose(penalty.prox(CPU, v, 1.5)[:, 0], nearest, atol=1e-3)
    # The bound is the best over all multiples of the dual point, or else that of the point itself.
    shares = np.linspace(0, 1, 101)[:, None]
    bounds = [shares[:, 0] + (values - shares * own * grid).min(axis=1) for own in v[:, 0]]
    found = penalty.dual_objective(CPU, np.ones(len(v)), v)
    assert (found <= np.max(bounds, axis=1) + 1e-2).all() and (found >= np.array(bounds)[:, -1] - 1e-6).all()
