"""Other solvers, set to the objective of a seraplot model."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import scipy.optimize
from sklearn import linear_model, svm
from sklearn.base import clone

from benchmarks.measure import LOSSES, objective, targets

_SLOPES = {
    "hinge": lambda xp, f, t: -t * (t * f < 1),
    "log_loss": lambda xp, f, t: (xp.tanh(f / 2) - t) / 2,
    "squared_error": lambda xp, f, t: f - t,
    "epsilon_insensitive": lambda xp, f, t: xp.sign(f - t) * (abs(f - t) > 0.1),
}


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


def optimum(ours: Any, X: Any, y: Any, *others: Any, xp: Any = np) -> float:
    """The least objective among a much tighter fit and the other fitted models."""
    tight = clone(ours).set_params(tol=1e-6, **({"early_stopping": False} if hasattr(ours, "alpha") else {}))
    return min(objective(ours, X, y, fitted, xp) for fitted in (tight.fit(X, y), *others))


def lbfgs(ours: Any, X: Any, y: Any, goal: float, xp: Any) -> Any:
    """L-BFGS on the primal, as cuML solves these problems, until the objective is at `goal`; None if never.

    Products and losses run in `xp` in the type of X. The model-sized recursion runs on the host.
    """
    t, p = targets(xp, ours.loss, y).astype(X.dtype), X.shape[1]
    cost, l2 = (ours.c, 1.0) if hasattr(ours, "c") else (1 / len(y), ours.alpha)
    unit = cost * len(y)

    def value_and_gradient(x: np.ndarray) -> tuple[float, np.ndarray]:
        x = x.reshape(p + 1, -1)
        model = xp.asarray(x, dtype=X.dtype)
        f = X @ model[:p] + model[p]
        slopes = _SLOPES[ours.loss](xp, f, t)
        loss = LOSSES[ours.loss](xp, f, t).sum(dtype=float)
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
