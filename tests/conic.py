"""A judge of fitted models that shares no code with the library: the conic solver Clarabel.

Any model bounds the optimum from above, so the judge looks for a better one. Up to `EXACT_ROWS` rows
enter a quadratic programme exactly, and the rest by their Taylor expansion at the present model. The
objective is convex, so a model that is not optimal can be improved along the programme's solution.
"""

import clarabel
import numpy as np
import scipy.linalg
import scipy.sparse as sps
from scipy.special import expit, softmax
from sklearn.base import is_classifier
from support import LOSSES, is_softmax, softmax_losses, strengths, targets

EXACT_ROWS = 600
OWN_ROUND_OFF = 1e-9  # of centring, and of a search that goes far along duplicated columns
FLOORS = {4: 1e-4, 8: 1e-6}  # of docs/limits.md, keyed by itemsize


def distances(model, X, y, weights=None):
    """For each output, (objective − best found) / max(objective, floor)."""
    floor, X = FLOORS[X.itemsize], X.astype(float)
    weights = np.ones(len(y)) if weights is None else weights
    centre = np.median(X, axis=0) * model.fit_intercept
    A = np.column_stack([X - centre, np.full(len(X), float(model.fit_intercept))])
    coefficients, found = np.atleast_2d(model.coef_).astype(np.longdouble), []
    if is_softmax(model):
        judge, x = (
            SoftmaxJudge(model, A, t := targets(model, y), weights),
            np.c_[coefficients, model.intercept_ + coefficients @ centre],
        )
        constant = np.c_[np.zeros(coefficients.shape), np.log(weights @ (t > 0))]
        return np.array([judge.distance(x.astype(float), floor * judge.value(constant))])
    for t, w, b in zip(targets(model, y).T, coefficients, np.atleast_1d(model.intercept_), strict=True):
        level = 0.0 if is_classifier(model) else np.median(t) * model.fit_intercept
        judge, mean = Judge(model, A, t - level, weights), np.average(t, weights=weights) - level
        x, constant = np.append(w, b + centre @ w - level).astype(float), np.zeros(A.shape[1])
        has_one_side = is_classifier(model) and np.ptp(t[weights > 0]) == 0
        constant[-1] = 2 * np.arctanh(mean) if model.loss == "log_loss" and not has_one_side else mean
        found.append(
            judge.distance(x, floor * (judge.costs.sum() if has_one_side else judge.value(constant)))
        )
    return np.array(found)


class Judge:
    def __init__(self, model, A, t, weights):
        cost, self.l2, self.l1 = strengths(model, weights)
        kept = weights > 0
        self.A, self.t, self.costs = A[kept], t[kept], cost * weights[kept]
        self.loss, self.epsilon = (
            model.loss,
            getattr(model, "quantile" if model.loss == "quantile" else "epsilon", None),
        )
        # But for the logistic, a loss is a sum of sides: 0, then z² / 2q, then linear with slope `cap`.
        self.q, self.cap, tube = {
            "hinge": (0, 1, None),
            "squared_hinge": (0.5, np.inf, None),
            "modified_huber": (0.5, 4, None),
            "log_loss": (None, None, None),
            "squared_error": (1, np.inf, 0),
            "huber": (1, self.epsilon, 0),
            "quantile": (0, 1, 0),
            "epsilon_insensitive": (0, 1, self.epsilon),
            "squared_epsilon_insensitive": (0.5, np.inf, self.epsilon),
        }[model.loss]
        t, one = self.t, np.ones(kept.sum())
        self.sides = (
            [(t, one)] if tube is None else [(one, t - tube), (-one, -t - tube)]
        )  # z = offset − sign f
        if self.loss == "quantile":
            self.sides = [(share * one, share * t) for share in (self.epsilon, self.epsilon - 1)]

    def value(self, x):
        loss = self.costs @ LOSSES[self.loss](self.A @ x, self.t, self.epsilon)
        return loss + self.l2 * x[:-1] @ x[:-1] / 2 + self.l1 * abs(x[:-1]).sum()

    def distance(self, x, floor):
        scale = max(self.value(x), floor, 1e-300)
        # Both are valued in extended precision, or the search could profit from its own round-off.
        gain = self.value(x.astype(np.longdouble)) - self.value(self.improved(x, scale).astype(np.longdouble))
        return float(gain / scale) - OWN_ROUND_OFF

    def improved(self, x, scale):
        best = self.value(x)
        for _ in range(20):
            with np.errstate(all="ignore"):
                step = self.step(x, scale)
                trials = [x + share * step for share in 0.4 ** np.arange(12)]
                values = np.nan_to_num([self.value(trial) for trial in trials], nan=np.inf)
            if (gain := best - values.min()) > 0:
                x, best = trials[values.argmin()], values.min()
            if gain < 1e-6 * scale:
                break
        return x

    def derivatives(self, f):
        """Each row's slope and curvature, and the rows nearest to a place where those change."""
        if self.loss == "log_loss":
            return -self.t * expit(-self.t * f), expit(f) * expit(-f), np.arange(0)
        slope, curvature, distance = 0.0, 0.0, np.inf
        for sign, offset in self.sides:
            z, knee = offset - sign * f, self.q * self.cap
            slope = slope - sign * (np.clip(z / self.q, 0, self.cap) if self.q else self.cap * (z > 0))
            curvature = curvature + ((z > 0) & (z < knee)) / (self.q or 1)
            distance = np.minimum(distance, np.minimum(abs(z), abs(z - knee)))
        return slope, curvature, np.argsort(distance)[: EXACT_ROWS * (self.loss != "squared_error")]

    def step(self, x, scale):
        A, f = self.A, self.A @ x
        slope, curvature, exact = self.derivatives(f)
        slope[exact] = curvature[exact] = 0
        unit = np.average(abs(self.t - f), weights=self.costs) + 1e-9 * abs(self.t).max() + 1e-100
        unit = 1.0 if self.epsilon is None else unit
        basis, size = self.basis(unit, scale), len(x)
        B = A @ basis
        squares, linear = [(B.T * (self.costs * curvature)) @ B], [(self.costs * slope) @ B]
        # Each entry is some constraints `on_step @ d + on_own @ own variables ≤ limits`.
        on_step, on_own, limits = [], [], []
        m, costs, eye = len(exact), self.costs[exact], sps.eye_array(len(exact))
        for sign, offset in self.sides if m else ():
            parts = [(costs * unit**2 / self.q, 0 * costs)] if self.q else []
            parts += [(0 * costs, costs * self.cap * unit)] if self.cap < np.inf else []
            squares += [sps.diags_array(square) for square, _ in parts]
            linear += [price for _, price in parts]
            on_step.append(
                np.vstack([-sign[exact, None] * B[exact] / unit, np.zeros((len(parts) * m, size))])
            )
            on_own.append(-sps.vstack([sps.hstack([eye] * len(parts)), sps.eye_array(len(parts) * m)]))
            limits += [(sign * f - offset)[exact] / unit, np.zeros(len(parts) * m)]
        return basis @ self.solved(x[:-1], basis[:-1], scale, squares, linear, on_step, on_own, limits)

    def basis(self, unit, scale):
        """A step is `basis @ d`, in which the columns are orthonormal and scores move by about `unit`."""
        rows = self.A * np.sqrt(self.costs / self.costs.sum())[:, None] / unit
        penalised = np.append(np.ones(rows.shape[1] - 1), 0)
        ridge = penalised * (np.sqrt(self.l2 / scale) + self.l1 / scale) + 1e-9 * np.linalg.norm(rows, axis=0)
        root = np.linalg.qr(np.vstack([rows, np.diag(np.where(ridge > 0, ridge, 1))]), mode="r")
        return scipy.linalg.solve_triangular(root, np.eye(len(root)))

    def solved(self, w, W, scale, squares, linear, on_step, on_own, limits):
        """The d of the losses' programme, with the penalty of `w + W @ d` added."""
        size = W.shape[1]
        squares[0] = squares[0] + self.l2 * W.T @ W + 1e-10 * scale * np.eye(size)
        linear[0] = linear[0] + self.l2 * w @ W
        if self.l1:
            lengths = np.linalg.norm(W, axis=1)
            squares.append(sps.csr_array((len(w), len(w))))
            linear.append(self.l1 * lengths)
            on_step.append(np.vstack([W / lengths[:, None], -W / lengths[:, None]]))
            on_own.append(-sps.vstack([sps.eye_array(len(w))] * 2))
            limits += [-w / lengths, w / lengths]
        if not limits:
            return np.linalg.lstsq(squares[0], -linear[0])[0]
        settings, limits = clarabel.DefaultSettings(), np.concatenate(limits)
        settings.verbose, settings.max_threads = False, 1
        solver = clarabel.DefaultSolver(
            sps.csc_matrix(sps.triu(sps.block_diag(squares) / scale)),
            np.concatenate(linear) / scale,
            sps.csc_matrix(sps.hstack([sps.csr_array(np.vstack(on_step)), sps.block_diag(on_own)])),
            limits,
            [clarabel.NonnegativeConeT(len(limits))],
            settings,
        )
        return np.array(solver.solve().x[:size])


class SoftmaxJudge(Judge):
    """x is (K, p + 1), and t is (n, K)."""

    def value(self, x):
        f, w = self.A @ x.T, x[:, :-1]
        return self.costs @ softmax_losses(f, self.t) + self.l2 * (w * w).sum() / 2 + self.l1 * abs(w).sum()

    def step(self, x, scale):
        basis, eye, p = self.basis(1.0, scale), np.eye(len(x)), softmax(self.A @ x.T, axis=1)
        B = self.A @ basis
        hessian = np.block(
            [
                [
                    (B.T * (self.costs * p[:, j] * (j == k) - self.costs * p[:, j] * p[:, k])) @ B
                    for k in range(len(x))
                ]
                for j in range(len(x))
            ]
        )
        gradient = (((p - (self.t > 0)).T * self.costs) @ B).ravel()
        d = self.solved(x[:, :-1].ravel(), np.kron(eye, basis[:-1]), scale, [hessian], [gradient], [], [], [])
        return d.reshape(x.shape) @ basis.T
