import numpy as np
import pytest
from support import LOSSES, host

from seraplot.backend.interchange import locate
from seraplot.objectives.losses import classification_loss, regression_loss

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
        classification_loss(name) if classifies else regression_loss(name, EPSILON),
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


def test_pull_is_minus_the_slope(case):
    name, loss, call, _, f, t = case
    np.testing.assert_allclose(
        call(loss.pull, f, t), -slope(lambda x: LOSSES[name](x, t, EPSILON), f), atol=1e-6
    )


@pytest.mark.parametrize("width", [0.1, 2.0])
def test_smoothed_loss_has_matching_derivatives_and_a_true_gap(case, width):
    _, loss, call, backend, f, t = case
    smooth = loss.smoothed(backend, backend.asarray([[width]]))
    pull = call(smooth.pull, f, t)
    np.testing.assert_allclose(pull, -slope(lambda x: call(smooth.value, x, t), f), atol=1e-6)
    np.testing.assert_allclose(
        call(smooth.curvature, f, t), -slope(lambda x: call(smooth.pull, x, t), f), atol=1e-6
    )
    if hasattr(loss, "row_gap"):
        assert call(loss.row_gap, f, t, pull).min() > -1e-12
        np.testing.assert_allclose(call(loss.row_gap, f, t, call(loss.pull, f, t)), 0, atol=1e-12)
