"""Problems, objectives and optima for the tests, written without the library's own code."""

import array_api_strict
import numpy as np
import scipy.optimize
import scipy.sparse
from sklearn.base import is_classifier
from sklearn.svm import SVC, SVR

import seraplot as sp
from seraplot.backend import cuda
from seraplot.backend.base import Backend

STAND_IN = array_api_strict.Device("device1")
CLASSIFIERS = [sp.SGDClassifier, sp.LinearSVC]
REGRESSORS = [sp.SGDRegressor, sp.LinearSVR]
ESTIMATORS = CLASSIFIERS + REGRESSORS
SGDS = [sp.SGDClassifier, sp.SGDRegressor]
SVMS = [sp.LinearSVC, sp.LinearSVR]

LOSSES = {
    "hinge": lambda f, y, e: np.maximum(0, 1 - y * f),
    "squared_hinge": lambda f, y, e: np.maximum(0, 1 - y * f) ** 2,
    "log_loss": lambda f, y, e: np.logaddexp(0, -y * f),
    "modified_huber": lambda f, y, e: np.where(y * f >= -1, np.maximum(0, 1 - y * f) ** 2, -4 * y * f),
    "squared_error": lambda f, y, e: (y - f) ** 2 / 2,
    "huber": lambda f, y, e: np.where(abs(y - f) <= e, (y - f) ** 2 / 2, e * (abs(y - f) - e / 2)),
    "epsilon_insensitive": lambda f, y, e: np.maximum(0, abs(y - f) - e),
    "squared_epsilon_insensitive": lambda f, y, e: np.maximum(0, abs(y - f) - e) ** 2,
    "quantile": lambda f, y, q: np.maximum(q * (y - f), (q - 1) * (y - f)),
}
SGD_LOSSES = [(sp.SGDClassifier, name) for name in list(LOSSES)[:4]]
SGD_LOSSES += [(sp.SGDRegressor, name) for name in list(LOSSES)[4:7]]
SVM_LOSSES = [(sp.LinearSVC, name) for name in list(LOSSES)[:2]] + [
    (sp.LinearSVR, name) for name in list(LOSSES)[6:8]
]


def host(array):
    if scipy.sparse.issparse(array) or isinstance(array, np.ndarray):
        return array
    return array.get() if hasattr(array, "get") else np.from_dlpack(array)


def problem(kind, n=300, p=6, classes=2, density=1.0, noise=0.5, seed=0):
    """Noisy linear data for an estimator class."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, p)) * (rng.random((n, p)) < density)
    scores = X @ rng.standard_normal((p, classes))
    scores = scores / scores.std() + noise * rng.standard_normal((n, classes)) + [0.4, *[0] * (classes - 1)]
    return X, scores.argmax(axis=1) if kind in CLASSIFIERS else scores[:, 0]


def blobs(n, p, classes, spread, is_even=False):
    """Classes about centres that are `spread` times as far apart as their rows."""
    rng = np.random.default_rng(0)
    y = np.arange(n) % classes if is_even else np.r_[:classes, rng.integers(classes, size=n - classes)]
    return spread * rng.standard_normal((classes, p))[y] + rng.standard_normal((n, p)), y


def columns_problem(kind, n=300, count=3):
    """Several targets, or several labels of which the later ones are rare."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, 6))
    y = X @ rng.standard_normal((6, count)) / 2 + 0.3 * rng.standard_normal((n, count))
    return X, (y > 0.7 * np.minimum(np.arange(count), 3)).astype(int) if kind in CLASSIFIERS else y


def softmax(**settings):
    return sp.SGDClassifier(loss="log_loss", multi_class="multinomial", **settings)


def targets(model, y):
    """One column for each output."""
    if not is_classifier(model):
        return np.asarray(y, float).reshape(len(y), -1)
    if np.ndim(y) == 2:
        return 2.0 * y - 1
    classes = np.unique(y)
    return np.where(np.asarray(y)[:, None] == classes[len(classes) == 2 :], 1.0, -1.0)


def is_softmax(model):
    return getattr(model, "multi_class", None) == "multinomial" and len(model.classes_) > 2


def softmax_losses(f, t):
    f = f - f.max(axis=1, keepdims=True)
    return np.log(np.exp(f).sum(axis=1)) - f[t > 0]


def strengths(model, weights):
    """The objective as `cost · Σ s L + l2 ‖w‖² / 2 + l1 ‖w‖₁`."""
    share = {"l1": 1.0, "elasticnet": model.l1_ratio}.get(model.penalty, 0.0)
    if hasattr(model, "c"):
        return model.c, 1 - share, share
    alpha = model.alpha * (model.penalty is not None)
    return 1 / weights.sum(), alpha * (1 - share), alpha * share


def objective(model, X, y, weights=None, at=None):
    """The documented objective of `model`, summed over its outputs, at its own or another (w, b)."""
    weights = np.ones(len(y)) if weights is None else np.asarray(weights, float)
    w, b = at or (model.coef_, model.intercept_)
    w, (cost, l2, l1) = np.atleast_2d(np.asarray(w, float)), strengths(model, weights)
    f, t = X @ w.T + b, targets(model, y)
    losses = (
        softmax_losses(f, t)
        if is_softmax(model)
        else LOSSES[model.loss](
            f, t, getattr(model, "quantile" if model.loss == "quantile" else "epsilon", None)
        )
    )
    return cost * (weights @ losses).sum() + l2 * (w * w).sum() / 2 + l1 * abs(w).sum()


def optimum(model, X, y, weights=None):
    """The least objective under an L2 penalty, by LIBSVM for losses with kinks and by L-BFGS for the rest."""
    weights = np.ones(len(y)) if weights is None else weights
    cost, l2, _ = strengths(model, weights)
    epsilon, solutions = getattr(model, "epsilon", None), []
    for t in targets(model, y).T:
        if model.loss in ("hinge", "epsilon_insensitive"):
            peer = SVC() if epsilon is None else SVR(epsilon=epsilon)
            peer.set_params(kernel="linear", C=cost / l2, tol=1e-5).fit(X, t, sample_weight=weights)
            solutions.append(np.append(peer.coef_, peer.intercept_))
            continue

        def value_and_gradient(x, t=t):
            w, loss = x[:-1], LOSSES[model.loss]
            f = X @ w + x[-1]
            slopes = cost * weights * (loss(f + 1e-6, t, epsilon) - loss(f - 1e-6, t, epsilon)) / 2e-6
            gradient = np.append(slopes @ X + l2 * w, slopes.sum() * model.fit_intercept)
            return cost * weights @ loss(f, t, epsilon) + l2 * w @ w / 2, gradient

        options = {"ftol": 1e-14, "gtol": 1e-10, "maxiter": 5000}
        start = np.zeros(X.shape[1] + 1)
        solutions.append(
            scipy.optimize.minimize(value_and_gradient, start, jac=True, method="L-BFGS-B", options=options).x
        )
    solutions = np.array(solutions)
    return objective(model, X, y, weights, at=(solutions[:, :-1], solutions[:, -1]))


def lasso_optimum(model, X, y, weights=None):
    """The least objective under L1, as a linear programme for a loss with kinks."""
    (n, p), epsilon = X.shape, getattr(model, "epsilon", None)
    weights = np.ones(n) if weights is None else weights
    X = np.column_stack([X, np.full(n, model.fit_intercept)])
    costs = np.r_[np.tile(np.r_[np.full(p, model.alpha), 0.0], 2), weights / weights.sum()]

    def least(t):
        signs = [t] if epsilon is None else [np.ones(n), -np.ones(n)]
        rows = [np.hstack([sign[:, None] * X, -sign[:, None] * X, np.eye(n)]) for sign in signs]
        limits = [sign * t - (epsilon or 0.0) for sign in signs]
        return scipy.optimize.linprog(costs, A_ub=-np.vstack(rows), b_ub=-np.concatenate(limits)).fun

    return sum(map(least, targets(model, y).T))


def promise(model):
    """How far above the optimum a default fit may end."""
    return 1e-4 if hasattr(model, "c") else 1e-3


def fit_by(plan, model, X, y, weights=None, checkpoint_id=None):
    """Fit by these methods, in place of those that the problem would get."""
    return model._fit(X, y, weights, checkpoint_id, plan)


def methods_of(model):
    return {name for entry in model.history_ for name in entry["method"].split("+")}


def assert_same_objective(model, other, X, y, weights=None):
    assert abs(objective(model, X, y, weights) / objective(other, X, y, weights) - 1) <= 1.01 * promise(model)


class FakeGpu(Backend):
    """The stand-in device under a GPU's name, with a memory budget. It records what is uploaded."""

    def __init__(self, index=0, free=2.0**40):
        super().__init__(array_api_strict, STAND_IN)
        self.name, self.free, self.uploads = f"cuda:{index}", free, []

    def free_bytes(self):
        return self.free

    def upload(self, matrix):
        self.uploads.append(matrix.nbytes)
        return super().upload(matrix)


def install_gpus(monkeypatch, *gpus):
    monkeypatch.setattr(cuda, "device_count", lambda: len(gpus))
    monkeypatch.setattr(cuda, "current_index", lambda: 0)
    monkeypatch.setattr(cuda, "backend", gpus.__getitem__)
    monkeypatch.setattr(cuda, "working_backend", cuda.working_backend.__wrapped__)
