"""Whatever a method offers, the driver reports a true gap and names what stopped it."""

import re

import numpy as np
import pytest
from conic import distances
from sklearn.exceptions import ConvergenceWarning
from support import ESTIMATORS, SGD_LOSSES, SVM_LOSSES, fit_by, methods_of, objective, problem

import seraplot as sp
from seraplot.data.dataset import RowState
from seraplot.solvers.certificate import Bound
from seraplot.solvers.method import Method, Step
from seraplot.solvers.methods.newton import Newton
from seraplot.solvers.problem import Model


class Spoilt(Method):
    """Newton steps with noise in the model, and dual variables that are outside their box and off balance."""

    name = "spoilt"

    def __init__(self, noise):
        self.rng, self.noise = np.random.default_rng(0), noise

    def step(self, problem, start, goal):
        step = Newton().step(problem, start, goal)
        (duals,), w = step.duals.parts, step.model.w
        duals = (1 + self.noise) * duals + self.noise * self.rng.random(duals.shape)
        return Step(
            Model(w + 0.1 * self.rng.normal(size=w.shape), step.model.b), step.state, RowState([duals])
        )


class Useless(Method):
    name = "useless"

    def __init__(self, fill=0.0, bound=0.0):
        self.fill, self.bound = fill, bound

    def step(self, problem, start, goal):
        bound = Bound(self.bound * start.objective, start.objective)
        return Step(Model(start.best.w + self.fill, start.best.b), {}, bound=bound)


@pytest.mark.parametrize(("kind", "loss"), SGD_LOSSES)
@pytest.mark.parametrize("penalty", ["l2", "l1", "elasticnet"])
@pytest.mark.parametrize("noise", [1e-3, 0.05])
def test_gap_is_true_for_any_dual_candidate(kind, loss, penalty, noise):
    X, y = problem(kind, classes=3)
    model = kind(loss=loss, penalty=penalty, alpha=0.05, max_iter=3, tol=1e-9)
    with pytest.warns(ConvergenceWarning, match="max_iter=3"):
        fit_by([Spoilt(noise)], model, X, y)
    assert 1e-4 < distances(model, X, y).max() <= model.dual_gap_ < 1


@pytest.mark.parametrize("useless", [Useless(), Useless(np.nan), Useless(bound=1.5), Useless(bound=np.nan)])
@pytest.mark.parametrize("kind", ESTIMATORS)
def test_a_useless_method_costs_only_time(kind, useless):
    X, y = problem(kind)
    model = fit_by([useless, Newton()], kind(), X, y)
    assert methods_of(model) == {"useless", "newton"}
    assert distances(model, X, y).max() <= model.dual_gap_ <= model.tol
    with pytest.warns(ConvergenceWarning, match=r"gap of 1.00e\+00.*stalled"):
        assert fit_by([useless], kind(), X, y).n_iter_ < 200


@pytest.mark.parametrize(("kind", "loss"), SGD_LOSSES + SVM_LOSSES[::2])
def test_unfinished_fit_warns_with_a_true_gap(kind, loss):
    X, y = problem(kind)
    epochs = {"precondition": False} if hasattr(kind(), "alpha") else {}  # or one iteration would solve it
    with pytest.warns(ConvergenceWarning, match="max_iter=1") as caught:
        model = kind(max_iter=1, tol=1e-13, loss=loss, **epochs).fit(X * np.logspace(0, 3, 6), y)
    assert caught[0].filename == __file__ and f"gap of {model.dual_gap_:.2e}" in str(caught[0].message)
    assert distances(model, X * np.logspace(0, 3, 6), y).max() <= model.dual_gap_ <= 1 + 1e-9


@pytest.mark.parametrize(("kind", "loss"), SGD_LOSSES + SVM_LOSSES)
def test_round_off_ends_a_fit_and_warns_only_if_more_was_asked(kind, loss, place):
    X, y = problem(kind, classes=3)
    model = kind(loss=loss, tol=0).fit(place(X), y)
    assert 0 < model.dual_gap_ < 1e-12 and model.n_iter_ < 30
    with pytest.warns(ConvergenceWarning, match="round-off in float64"):
        kind(loss=loss, tol=1e-18).fit(place(X), y)


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_tolerance_below_float32_is_proven_in_float64(kind):
    X, y = problem(kind, n=20_000)
    X = X.astype(np.float32)
    assert kind().fit(X, y).coef_.dtype == np.float32
    model = kind(tol=1e-10).fit(X, y)
    assert distances(model, X, y).max() <= model.dual_gap_ <= 1e-10


def test_no_iteration_hides_its_work():
    X, y = problem(sp.SGDClassifier, n=40, p=300)
    model = sp.SGDClassifier(penalty="l1").fit(X, y)
    assert np.diff([0, *(entry["passes"] for entry in model.history_)]).max() <= 110
    last = model.history_[-1]
    assert (last["objective"], last["gap"]) == (pytest.approx(objective(model, X, y)), model.dual_gap_)


def test_bar_shows_the_digits_of_tol_that_are_proven(capsys):
    with pytest.warns(ConvergenceWarning):
        model = sp.LinearSVC(tol=1e-12, max_iter=1, verbose=True).fit(*problem(sp.LinearSVC))
    shown = int(re.findall(r"(\d+)%", capsys.readouterr().err)[-1])
    assert shown == round(100 * np.log10(model.dual_gap_) / -12) and 20 < shown < 80


def test_partial_fit_removes_the_gap_that_it_outdates():
    X, y = problem(sp.SGDRegressor)
    assert not hasattr(sp.SGDRegressor().fit(X, y).partial_fit(X, -y), "dual_gap_")
