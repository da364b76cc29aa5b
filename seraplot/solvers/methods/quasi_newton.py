"""L-BFGS for many outputs of a smooth loss (Liu and Nocedal 1989); OWL-QN under L1 (Andrew and Gao 2007).

It starts each direction from the shared principal axes, scaled by an output's curvature and centred on its
curved rows. Scores last for one chunk, so a trial is two matrix products and keeps nothing for any row.
Each objective has its own pairs and step, and one whose trial fails stays put while the others move.
"""

import math
from dataclasses import dataclass

import numpy as np

from seraplot.backend.base import TINY, Array, Backend, Terms
from seraplot.backend.matrix import Matrix
from seraplot.backend.memory import row_budget
from seraplot.data.partition import Partition
from seraplot.objectives.losses import Loss
from seraplot.objectives.penalty import Penalty
from seraplot.solvers.basis import Basis, principal_axes
from seraplot.solvers.duals import Implied
from seraplot.solvers.method import AIM, Method, Progress, State, Step, in_batches
from seraplot.solvers.problem import EPS, Model, Problem

_PAIRS = 6
# Curvatures are measured in the first trials, and then in every few.
_EARLY_TRIALS, _REFRESH = 3, 6
_SUFFICIENT = 1e-4
# The trials of a step, keyed by whether there are several outputs, whose certificate is dear.
_TRIALS = {False: 10, True: 20}


@dataclass(frozen=True)
class QuasiNewton(Method):
    """It gives way after `most_trials`, which cost as much as the next method would."""

    most_trials: float = math.inf
    name = "quasi-newton"
    is_lean = True

    def prepare(self, problem: Problem) -> None:
        if "basis" not in problem.shared:
            problem.shared["basis"] = principal_axes(problem)
        problem.rough_data(np.ones(1))

    def batches(self, problem: Problem, progress: Progress) -> list[np.ndarray]:
        data = problem.data
        most = row_budget(data.nbytes) / (8 * (2 * _PAIRS + 12) * data.n_columns)
        return in_batches(np.arange(problem.n_objectives), max(16, int(most)))

    def is_spent(self, problem: Problem, progress: Progress) -> bool:
        return bool(progress.state.get("trials", 0) >= self.most_trials)

    def step(self, problem: Problem, start: Progress, goal: np.ndarray) -> Step:
        search = _Search(problem, start, goal)
        for _ in range(_TRIALS[problem.data.n_outputs > 1]):
            search.try_step()
            is_ready = search.gap <= AIM * goal * np.maximum(search.value, problem.floor / problem.total_cost)
            if is_ready.mean() >= 0.9:
                model = search.model()
                return Step(model, search.state(), duals=Implied(model))
        return Step(search.model(), search.state(), estimate=search.gap * problem.total_cost)


class _Search:
    """On the mean loss, in the type that X is read in. `x` and `gradient` are (K, p + 1), with b last."""

    def __init__(self, problem: Problem, start: Progress, goal: np.ndarray) -> None:
        backend, xp, state = problem.backend, problem.backend.xp, start.state
        self.problem, self.backend, self.loss = problem, backend, problem.loss
        self.penalty = Penalty(*(part / problem.total_cost for part in vars(problem.penalty).values()))
        self.data = problem.rough_data(goal)
        self.dtype = xp.float32 if self.data.is_single else xp.float64
        self.basis: Basis = problem.shared["basis"].astype(backend, self.dtype)
        if "x" in state and state["x"].dtype == self.dtype:
            self.x, self.gradient, self.weight, self.mean = (state[name] for name in _ARRAYS)
            self.value, self.trust, self.trials = state["value"], state["trust"], state["trials"]
            self.pairs = [
                tuple(state[f"{part}{i}"] for part in "syr") for i in range(min(self.trials, _PAIRS))
            ]
            self.scale = state["scale"]
            return
        self.x = xp.astype(xp.concat([start.model.w, start.model.b[:, None]], axis=1), self.dtype)
        self.trust, self.trials, self.pairs, self.scale = np.ones(len(goal)), 0, [], np.ones(len(goal))
        value, self.gradient = self._evaluated(self.x, is_measured=True)
        self.value = backend.to_host(value)

    def model(self) -> Model:
        w, b = (1.0 * self.backend.floats(part) for part in (self.x[:, :-1], self.x[:, -1]))
        return self.problem.simplest(Model(w, b))

    def state(self) -> State:
        state = {name: getattr(self, name) for name in (*_ARRAYS, "value", "trust", "trials", "scale")}
        return state | {
            f"{part}{i}": own
            for i, pair in enumerate(self.pairs)
            for part, own in zip("syr", pair, strict=True)
        }

    def try_step(self) -> None:
        backend, xp = self.backend, self.backend.xp
        steepest = self._subgradient(self.x, self.gradient)
        direction = self._direction(steepest)
        fall = backend.to_host(self._dots(steepest, direction))[:, 0].astype(float)
        # No objective is below zero, so a step that promises more than all of it goes too far.
        # A parabola delivers half of what its slope promises.
        length = self.trust * np.fmin(
            1.0, (1.0 if self.loss.classifies else 2.0) * self.value / (abs(fall) + TINY)
        )
        x = backend.plus_product(self.x, self._column(-length), direction)
        if not self.penalty.is_smooth:
            orthant = xp.where(self.x == 0.0, -steepest, self.x)
            x = self._with_intercept(xp.where(x * orthant > 0.0, x, 0.0), x)
        self.trials += 1
        value, gradient = self._evaluated(x, self.trials <= _EARLY_TRIALS or not self.trials % _REFRESH)
        s, y = x - self.x, gradient - self.gradient
        if not self.penalty.is_smooth:  # the pairs describe the coefficients that are free to move
            y = xp.where(s != 0.0, y, 0.0)
        figures = self._dots(steepest, s), self._dots(s, y), self._size(y)
        slope, curvature, size = backend.read(*figures)[:, :, 0].astype(float)
        value = backend.to_host(value)
        # Where values differ only by round-off, the slope at the far end tells whether they fell.
        is_level = abs(value - self.value) <= 16 * EPS[self.data.is_single] * self.value
        passes = np.where(is_level, curvature <= -1.9 * slope, value <= self.value + _SUFFICIENT * slope)
        is_curved = (curvature > 0) & (size > 0) & np.isfinite(curvature + size)
        if not np.isfinite(curvature + size).all():
            s, y = (xp.where(backend.asarray(is_curved)[:, None], own, 0.0) for own in (s, y))
        self.pairs = [*self.pairs, (s, y, self._column(np.where(is_curved, 1 / curvature, 0.0)))][-_PAIRS:]
        self.scale = np.where(is_curved, curvature / size, self.scale)
        shorter = np.clip(np.nan_to_num(-0.5 * slope / (value - self.value - slope)), 0.1, 0.5)
        self.trust = np.where(passes, np.minimum(4 * self.trust, 1.0), shorter * self.trust)
        self.value = np.where(passes, value, self.value)
        if not passes.all():
            where = backend.asarray(passes)[:, None]
            x, gradient = xp.where(where, x, self.x), xp.where(where, gradient, self.gradient)
        self.x, self.gradient = x, gradient
        self.gap = self._gap()

    def _direction(self, gradient: Array) -> Array:
        """The two-loop recursion."""
        q, overlaps, fused = 1.0 * gradient, [], self.backend.fused
        for s, y, inverse in reversed(self.pairs):
            overlaps.append(self._dots(s, q))
            fused(_add_pair)(q, y, inverse, 0.0, overlaps[-1])
        xp, is_smooth = self.backend.xp, self.penalty.is_smooth
        if not is_smooth:
            free = self._with_intercept(
                xp.astype((self.x != 0.0) | (gradient != 0.0), self.dtype), 0.0 * q + 1.0
            )
            q *= free
        q = self._precondition(q)
        q *= self._column(self.scale)
        for (s, y, inverse), overlap in zip(self.pairs, reversed(overlaps), strict=True):
            fused(_add_pair)(q, s, inverse, overlap, self._dots(y, q))
        return q if is_smooth else q * free

    def _precondition(self, gradient: Array) -> Array:
        backend, xp, gb = self.backend, self.backend.xp, gradient[:, -1:]
        dw = self.basis.solve(backend, self._centred(gradient), self.weight, self._ridge)
        db = backend.fused(_intercept_move)(gb, self.weight, backend.dots(dw, self.mean)[:, None])
        move = xp.concat([dw, db], axis=1)
        if (
            self.loss.is_joint and self.penalty.is_smooth
        ):  # the loss is flat along a move of all classes alike
            move -= xp.mean(move, axis=0, keepdims=True)
        return move

    def _size(self, gradient: Array) -> Array:
        """Its product with its own `_precondition`, for half the work."""
        size = self.basis.size(self.backend, self._centred(gradient), self.weight, self._ridge)
        return self._with_intercept_gain(size, gradient, 1.0)

    def _centred(self, gradient: Array) -> Array:
        return self.backend.fused(_less_product)(gradient[:, :-1], gradient[:, -1:], self.mean)

    def _with_intercept_gain(self, sizes: Array, gradient: Array, share: float) -> Array:
        sizes = self.backend.fused(_plus_gain)(sizes[:, None], gradient[:, -1:], self.weight, share)
        return self.loss.pooled(self.backend, sizes)

    @property
    def _ridge(self) -> float:
        return self.penalty.curvature or 1e-30

    def _gap(self) -> np.ndarray:
        """What the duals of this point would prove, once they are balanced along the curved rows."""
        backend, loss = self.backend, self.loss
        residual = self.penalty.subgradient(backend, self.x[:, :-1], self._centred(self.gradient))
        objective = None if self.penalty.is_ridge else self._column(self.value)[:, 0]
        w = loss.flat(backend, self.x[:, :-1]) if loss.is_unclipped and not self.penalty.is_smooth else None
        cost = self.penalty.residual_cost(backend, loss.flat(backend, residual), objective, w)
        # Of a joint loss's one cost, each class takes its part.
        cost = cost / self.x.shape[0] if loss.is_joint else cost
        return backend.to_host(self._with_intercept_gain(cost, self.gradient, 0.5))[:, 0].astype(float)

    def _evaluated(self, x: Array, is_measured: bool) -> tuple[Array, Array]:
        """The objectives and the smooth terms' gradient. It may also measure the curvatures anew."""
        backend, xp, problem, w = self.backend, self.backend.xp, self.problem, x[:, :-1]
        losses, v, total, *curved = self.data.sum(
            _sums, self.loss, Model(w, x[:, -1]), 1 / problem.constant.weight, is_measured
        )
        problem.work.passes += 1 + 0.5 * is_measured
        if is_measured:
            weight = curved[1][:, None]
            self.mean = backend.fused(_mean)(curved[0], weight, float(problem.fit_intercept))
            self.weight = xp.maximum(weight, (1e-3 / self.data.n_rows) * curved[2][:, None])
        gw = backend.fused(_gradient)(w, self.penalty.curvature, v)
        gradient = xp.concat([gw, total[:, None] * -float(problem.fit_intercept)], axis=1)
        return losses + self.loss.pooled(backend, backend.floats(self.penalty.value(backend, w))), gradient

    def _subgradient(self, x: Array, gradient: Array) -> Array:
        if self.penalty.is_smooth:
            return gradient
        return self._with_intercept(self.penalty.subgradient(self.backend, x, gradient), gradient)

    def _with_intercept(self, first: Array, second: Array) -> Array:
        """The part in w of the first, and the part in b of the second."""
        return self.backend.xp.concat([first[:, :-1], second[:, -1:]], axis=1)

    def _dots(self, first: Array, second: Array) -> Array:
        return self.loss.pooled(self.backend, self.backend.dots(first, second))[:, None]

    def _column(self, values: np.ndarray) -> Array:
        return self.backend.asarray(values[:, None], self.dtype)


_ARRAYS = ("x", "gradient", "weight", "mean")


def _add_pair(_: Backend, q: Array, vector: Array, inverse: Array, first: Array, second: Array) -> None:
    q += (inverse * (first - second)) * vector


def _less_product(_: Backend, values: Array, first: Array, second: Array) -> Array:
    return values - first * second


def _intercept_move(_: Backend, gb: Array, weight: Array, of_mean: Array) -> Array:
    return gb / weight - of_mean


def _plus_gain(_: Backend, sizes: Array, gb: Array, weight: Array, share: float) -> Array:
    return sizes + share * gb * gb / weight


def _mean(_: Backend, sums: Array, weight: Array, is_centred: float) -> Array:
    return sums * (is_centred / (weight + 1e-30))


def _gradient(_: Backend, w: Array, curvature: float, v: Array) -> Array:
    return curvature * w - v


def _sums(
    partition: Partition, loss: Loss, model: Model, share: float, is_measured: bool
) -> tuple[Array, ...]:
    """Means of the losses, of `Xᵀu` and of u. If asked, the same two of the curvatures, and the weight."""
    backend, xp, dtype = partition.backend, partition.backend.xp, model.w.dtype

    def sums(X: Matrix, rows: slice) -> tuple[Array, ...]:
        weights = xp.astype(partition.row_weights(share, rows), dtype)
        args = (
            loss,
            is_measured,
            X.rough_scores(model.w),
            model.b[:, None],
            partition.targets(rows, dtype),
            weights,
        )
        if loss.is_joint:  # which sums over the classes, and so is no one kernel
            weighted, terms = _trial_terms(backend, *args)
            totals = backend.totals(terms)
            del terms
        else:
            weighted, stacked = backend.reduced(_trial_terms, *args)
            totals = [stacked[i, :] for i in range(stacked.shape[0])]
        del args
        found = backend.floats(totals[0]), X.rough_rmatvec(weighted[0]), totals[1]
        if not is_measured:
            return found
        weight = xp.reshape(xp.sum(weights, axis=-1, keepdims=True), (-1,))
        return *found, X.rough_rmatvec(weighted[1]), totals[2], weight

    return partition.sum_over_chunks(sums, 4 * xp.finfo(dtype).bits // 8)


def _trial_terms(
    backend: Backend, loss: Loss, is_measured: bool, f: Array, b: Array, t: Array, weights: Array
) -> Terms:
    f += b
    values, u = loss.value_and_dual(backend, f, t)
    weighted = (
        [u, backend.xp.astype(loss.curvature(backend, f, t, u), u.dtype, copy=False)] if is_measured else [u]
    )
    for own in weighted:
        own *= weights
    return tuple(weighted), [(values, weights), *((own, None) for own in weighted)]
