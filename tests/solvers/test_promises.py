"""The promises of a default fit, on drawn problems. `--hypothesis-profile=thorough` draws thousands.

Any model bounds the optimum from above, so a fit is compared with the best rival that can be found:
a much tighter fit of the same problem in other coordinates, or a local search from the fit itself.
"""

import warnings
from dataclasses import dataclass

import numpy as np
import scipy.optimize
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from support import CLASSIFIERS, SGD_LOSSES, SVM_LOSSES, objective, targets

# docs/limits.md: the floors, keyed by itemsize, and the stiffness past which a warning is allowed.
SVM_FLOOR, SGD_FLOOR = {4: 1e-3, 8: 1e-6}, {4: 1e-4, 8: 1e-6}
STIFFEST = 1e16


def decades(low, high):
    return st.floats(low, high).map(lambda power: 10.0**power)


@dataclass
class Drawn:
    model: object
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    is_sparse: bool


@st.composite
def problems(draw, kinds, strength):
    kind, loss = draw(st.sampled_from(kinds))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    n, p = int(draw(decades(0.4, 3.6))), int(draw(decades(0, 1.8)))
    X = draw(st.sampled_from([rng.standard_normal, lambda size: rng.standard_t(2, size), rng.random]))((n, p))
    X += draw(st.sampled_from([0, 0, 3])) * X[:, :1]
    X *= rng.random((n, p)) < draw(st.sampled_from([1, 1, 0.3, 0.03]))
    signal = X @ rng.normal(size=p)
    y = signal / (signal.std() or 1) + draw(st.sampled_from([0, 0.05, 0.5, 5])) * rng.normal(size=n)
    X *= draw(
        decades(-8, 8)
        | st.just(1.0)
        | st.just(10 ** rng.uniform(-8, 8, p))
        | st.just(10 ** rng.uniform(-2, 3, p))
    )
    X += draw(st.sampled_from([0, 0, 10, 1e4])) * X.std(axis=0) * (rng.random(p) < 0.5)
    model = kind(loss=loss, fit_intercept=draw(st.sampled_from([True, True, False])), **draw(strength))
    if kind in CLASSIFIERS:
        y = (y > np.quantile(y, draw(st.sampled_from([0.5, 0.9, 0.998])))).astype(int)
        y[:2] = 0, 1
    else:
        y = (y + draw(st.sampled_from([0, 1e3]))) * draw(decades(-4, 6) | st.just(1.0))
    weights = draw(st.sampled_from([np.ones(n), rng.integers(0, 4, n) * 1.0, 10 ** rng.uniform(-2, 2, n)]))
    weights[:2] = 1
    return Drawn(
        model, X.astype(draw(st.sampled_from([np.float64, np.float32]))), y, weights, draw(st.booleans())
    )


def excess(drawn, floors, strength):
    """The fitted model and its distance from the best rival, or None where it was right to warn."""
    model, X, y, weights = drawn.model, drawn.X.astype(float), drawn.y, drawn.weights
    centre = X.mean(axis=0) * model.fit_intercept
    stiffness = strength * ((X - centre * (not drawn.is_sparse)) ** 2).sum(axis=1).mean()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConvergenceWarning)
        model.fit(scipy.sparse.csr_array(drawn.X) if drawn.is_sparse else drawn.X, y, sample_weight=weights)
        has_warned = bool(caught)
        tight = (
            clone(model)
            .set_params(tol=1e-8, max_iter=200)
            .fit((X - centre)[::-1], y[::-1], sample_weight=weights[::-1])
        )
    assert np.isfinite(model.coef_).all() and np.isfinite(model.intercept_)
    if has_warned:
        assert stiffness > STIFFEST
        return None

    def value(x):
        return objective(model, X - centre, y, weights, at=(x[:-1], x[-1] * model.fit_intercept))

    own = np.append(model.coef_, model.intercept_ + centre @ model.coef_)
    scale = np.append(abs(own[:-1]) + 1 / (1 + X.std(axis=0)), y.std())
    searched = scipy.optimize.minimize(
        lambda step: value(own + scale * step), 0 * own, method="Powell", options={"maxfev": 300}
    )
    constant = value(np.append(0 * model.coef_, np.average(targets(model, y)[:, 0], weights=weights)))
    best = min(value(np.append(tight.coef_, tight.intercept_)), searched.fun)
    return (value(own) - best) / max(value(own), floors[drawn.X.itemsize] * constant, 1e-300)


@given(problems(SVM_LOSSES, st.fixed_dictionaries({"c": decades(-4, 4)})))
def test_svm_is_within_its_gap(drawn):
    distance = excess(drawn, SVM_FLOOR, drawn.model.c * drawn.weights.mean())
    # The last term is round-off in this test's own sums, at the floor.
    assert distance is None or distance <= drawn.model.dual_gap_ + 2e-6


@given(problems(SGD_LOSSES, st.fixed_dictionaries({"alpha": decades(-8, 1), "eta0": decades(-4, 4)})))
def test_sgd_is_within_one_percent(drawn):
    distance = excess(drawn, SGD_FLOOR, 1 / drawn.model.alpha)
    assert distance is None or distance <= 0.01
