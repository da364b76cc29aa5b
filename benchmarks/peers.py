"""Other solvers, set to the objective of a seraplot model."""

import functools
from types import SimpleNamespace
from typing import Any

import numpy as np
import scipy.optimize
from sklearn import linear_model, svm
from sklearn.base import clone, is_classifier

from benchmarks.measure import REGRESSION_LOSSES, is_softmax, losses, objective, targets

_SLOPES = {
    "hinge": lambda xp, f, t: -t * (t * f < 1),
    "log_loss": lambda xp, f, t: (xp.tanh(f / 2) - t) / 2,
    "squared_error": lambda xp, f, t: f - t,
    "epsilon_insensitive": lambda xp, f, t: xp.sign(f - t) * (abs(f - t) > 0.1),
}


def _softmax_slopes(xp: Any, f: Any, t: Any) -> Any:
    powers = xp.exp(f - f.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True) - (t > 0)


def sklearn_twin(ours: Any, n_rows: int = 0, **settings: Any) -> Any:
    """scikit-learn's estimator with the same loss and penalty, and otherwise its own defaults.

    The softmax's needs `n_rows`.
    """
    if getattr(ours, "multi_class", None) == "multinomial":
        return linear_model.LogisticRegression(C=1 / (ours.alpha * n_rows), **settings)
    names = ("loss", "alpha", "penalty", "epsilon", "class_weight", "early_stopping", "warm_start")
    shared = {name: value for name, value in ours.get_params().items() if name in names}
    if hasattr(ours, "c"):
        shared = {name: value for name, value in shared.items() if name not in ("warm_start", "penalty")} | {
            "C": ours.c
        }
    kind = getattr(svm if hasattr(ours, "c") else linear_model, type(ours).__name__)
    return kind(random_state=0, **shared, **settings)


def optimum(ours: Any, X: Any, y: Any, xp: Any = np) -> float:
    """A proven lower bound, from the gap of a much tighter fit."""
    tight = clone(ours).set_params(tol=1e-6, **({"early_stopping": False} if hasattr(ours, "alpha") else {}))
    return objective(ours, X, y, tight.fit(X, y), xp) * (1 - tight.dual_gap_)


def rivals(ours: Any, X: Any) -> list[list[Any]]:
    """scikit-learn's solvers of the same objective, each with its settings from the quickest up."""
    n_rows, classifies = X.shape[0], is_classifier(ours)
    alpha = 1 / (ours.c * n_rows) if hasattr(ours, "c") else ours.alpha
    problem = {"loss": ours.loss, "random_state": 0} | ({} if classifies else {"epsilon": ours.epsilon})
    if ours.loss == "squared_error":
        ladders = [[linear_model.Ridge(alpha * n_rows, tol=tol) for tol in (1e-1, 1e-2, 1e-3, 1e-4)]]
    else:
        kind = functools.partial(
            svm.LinearSVC if classifies else svm.LinearSVR, C=1 / (alpha * n_rows), **problem
        )
        ladders = [
            [kind(tol=tol, max_iter=most) for tol, most in ((1, 30), (0.3, 300), (0.1, 3000), (0.01, 30_000))]
        ]
    kind = functools.partial(
        linear_model.SGDClassifier if classifies else linear_model.SGDRegressor,
        alpha=alpha,
        tol=None,
        **problem,
    )
    rules = [{}, *({"average": True, "learning_rate": "constant", "eta0": 10.0**-k} for k in range(4))]
    return ladders + [[kind(max_iter=epochs, **rule) for epochs in (1, 2, 4, 8, 16, 32)] for rule in rules]


def lbfgs(ours: Any, X: Any, y: Any, goal: float, xp: Any) -> Any:
    """L-BFGS on the primal, as cuML solves these problems, until the objective is at `goal`; None if never.

    Products and losses run in `xp` in the type of X. The model-sized recursion runs on the host.
    """
    t, p = (
        targets(xp, y, None if ours.loss in REGRESSION_LOSSES else xp.unique(y)).astype(X.dtype),
        X.shape[1],
    )
    cost, l2 = (ours.c, 1.0) if hasattr(ours, "c") else (1 / len(y), ours.alpha)
    unit = cost * len(y)

    def value_and_gradient(x: np.ndarray) -> tuple[float, np.ndarray]:
        x = x.reshape(p + 1, -1)
        model = xp.asarray(x, dtype=X.dtype)
        f = X @ model[:p] + model[p]
        slopes = (_softmax_slopes if is_softmax(ours, t) else _SLOPES[ours.loss])(xp, f, t)
        loss = losses(xp, ours, f, t).sum(dtype=float)
        sums = xp.concatenate([(X.T @ slopes).ravel(), slopes.sum(axis=0), loss[None]])
        sums = cost * (sums if xp is np else sums.get())
        sums[: x[:p].size] += l2 * x[:p].ravel()
        return (sums[-1] + l2 * (x[:p] ** 2).sum() / 2) / unit, sums[:-1] / unit

    def stop_at_goal(intermediate_result: Any) -> None:
        if intermediate_result.fun * unit <= goal:
            raise StopIteration

    start, options = np.zeros((p + 1) * t.shape[1]), {"maxiter": 1000, "ftol": 0, "gtol": 0}
    result = scipy.optimize.minimize(
        value_and_gradient, start, jac=True, method="L-BFGS-B", callback=stop_at_goal, options=options
    )
    x = result.x.reshape(p + 1, -1)
    return SimpleNamespace(coef_=x[:p].T, intercept_=x[p]) if result.fun * unit <= goal else None
