"""Accelerated projected gradient on the duals of a stack (Beck and Teboulle 2009).

With costs taken beside `‖w‖² / 2`, each output maximises `Σ (βᵢ tᵢ − qᵢ βᵢ² / 2) − ‖Xᵀβ‖² / 2` over its box,
with `Σβ = 0` if there is an intercept. That sum's multiplier, `level`, is the score of the mean row. A step's
length follows the curvature along the last one, and momentum restarts when it points downhill (O'Donoghue and
Candès 2015).
"""

from typing import Any

import numpy as np

from seraplot.backend.base import Array, Backend
from seraplot.backend.stack import Stack
from seraplot.objectives.dual_box import DualBox
from seraplot.objectives.penalty import soft_threshold
from seraplot.objectives.piecewise import Piecewise
from seraplot.solvers.methods.margins import lengthened
from seraplot.solvers.problem import Model, Problem

# A step may be this many times the last.
_GROWTH = 1.1
# Newton steps on the level, whose slope counts each row as this much more free than it is.
_LEVEL_STEPS, _LEAST_FREE = 2, 0.02
_SMALL = 1e-30  # which float32 can hold
# Float32 holds a stack's scores while `|β|·‖x‖²` is under this.
_SINGLE_STIFFNESS = 100.0
FIRST_STEP = 0.1


def suits_single(problem: Problem, stiffness: float) -> bool:
    """Whether float32 can take the steps, where the largest `|β|·‖x‖²` is `stiffness`."""
    typical = problem.total_cost / (problem.penalty.curvature * problem.data.n_rows)
    return stiffness < _SINGLE_STIFFNESS and 1e-6 < problem.row_length < 1e6 and 1e-8 < typical < 1e8


class ProjectedGradient:
    """Arrays are (K, m) or (K, 1), in the type of the stack. `scores` are those of the centred rows."""

    def __init__(
        self, backend: Backend, stack: Stack, loss: Piecewise, t: Array, costs: Array, is_centred: bool
    ) -> None:
        self.backend, self.stack, self.loss, self.costs = backend, stack, loss, costs
        self.box, self.share = loss.dual_box(backend, t, costs), is_centred / t.shape[1]
        self.overlaps = stack.gram(0.0 * t + self.share)  # of each row with the mean row
        lengths = backend.xp.abs(stack.square_lengths() - 2.0 * self.overlaps + self._mean(self.overlaps))
        self.scale = 1.0 / (lengths + 0.1 * backend.xp.mean(lengths, axis=1, keepdims=True) + _SMALL)
        # Times the step, the inverse of how far the level must move to take a typical row across its box.
        self.crossing = self._sum(self.scale) / self._sum(costs)

    def start(self, duals: Array, intercept: Array, step: Array) -> None:
        self.beta, self.step, self.age = duals * self.costs, step, 0.0 * step
        self.scores, self.level = self._scores(self.beta), intercept[:, None] + self._mean_score()
        self.ahead, self.ahead_scores = self.beta, self.scores

    def advance(self) -> None:
        fused, box = self.backend.fused, self.box
        values, steps = fused(_ascended)(self.ahead, self.ahead_scores, box.t, self.step, self.scale)
        bounds = steps, box.lo, box.hi, box.smoothing, box.epsilon or None
        for _ in range(_LEVEL_STEPS if self.share else 0):  # which make the prox sum to nearly zero
            beta, slopes = fused(_prox_and_slopes)(values, self.level, *bounds)
            self.level = fused(_levelled)(
                self.level, self._sum(beta), self._sum(slopes), self.step, self.crossing
            )
        beta = fused(_prox)(values, self.level, *bounds)
        scores = self._scores(beta)
        terms = fused(_move_terms)(beta, self.beta, self.ahead, scores, self.ahead_scores, self.scale)
        self.step, self.age, momentum = fused(_paced)(self.step, self.age, *map(self._sum, terms))
        self.ahead, self.ahead_scores = fused(_extrapolated)(beta, self.beta, scores, self.scores, momentum)
        self.beta, self.scores = beta, scores

    def objectives(self, spare: float) -> np.ndarray:
        """The primal objective on these rows, and about the bound that their duals prove: (2, K)."""
        backend, beta, t = self.backend, self.beta, self.box.t
        f, half = self.scores + self.level, 0.5 * backend.dots(beta, self.scores)
        self.factor, primal = lengthened(backend, self.loss, (f, t, self.costs, beta), half, spare)
        dual = backend.dots(self.costs, self.loss.conjugate(backend, beta / self.costs, t)) + half
        return backend.read(primal, dual - backend.dots(beta, f)).astype(float)

    def model(self) -> Model:
        """The one whose `objectives` were last read."""
        w = self.stack.rmatvec((self.beta - self._mean(self.beta)) * self.factor[:, None])
        return Model(w, (self.level - self._mean_score())[:, 0] * self.factor)

    def _scores(self, beta: Array) -> Array:
        scores = self.stack.gram(beta - self._mean(beta))
        return scores - self._mean(scores)

    def _mean_score(self) -> Array:
        return self.backend.dots(self.beta - self._mean(self.beta), self.overlaps)[:, None]

    def _mean(self, values: Array) -> Array:
        return self._sum(values) * self.share

    def _sum(self, values: Array) -> Array:
        return self.backend.xp.sum(values, axis=1, keepdims=True)


def _ascended(
    _: Backend, beta: Array, scores: Array, t: Array, step: Array, scale: Array
) -> tuple[Array, Array]:
    steps = step * scale
    return beta + steps * (t - scores), steps


def _prox(
    backend: Backend,
    values: Array,
    level: Array,
    steps: Array,
    lo: Array,
    hi: Array,
    smoothing: Array,
    epsilon: Any,
) -> Array:
    values = values - steps * level
    values = values if epsilon is None else soft_threshold(backend, values, steps * epsilon)
    return DualBox(t=None, lo=lo, hi=hi, epsilon=0.0, smoothing=smoothing).prox(backend, values, steps)


def _prox_and_slopes(
    backend: Backend,
    values: Array,
    level: Array,
    steps: Array,
    lo: Array,
    hi: Array,
    smoothing: Array,
    epsilon: Any,
) -> tuple[Array, Array]:
    beta = _prox(backend, values, level, steps, lo, hi, smoothing, epsilon)
    is_free = (beta > lo) & (beta < hi)
    is_free = backend.xp.astype(is_free if epsilon is None else is_free & (beta != 0.0), beta.dtype)
    return beta, (is_free + _LEAST_FREE) * (steps if smoothing is None else steps / (1.0 + steps * smoothing))


def _levelled(
    backend: Backend, level: Array, total: Array, slope: Array, step: Array, crossing: Array
) -> Array:
    """A Newton step, damped so that it cannot throw all the rows from one end of their box to the other."""
    return level + total / (slope + backend.xp.abs(total) * step * crossing)


def _move_terms(
    _: Backend, beta: Array, last: Array, ahead: Array, scores: Array, ahead_scores: Array, scale: Array
) -> tuple[Array, Array, Array]:
    """Of the step's squared length, of the curvature along it, and of its product with the whole move."""
    move = beta - ahead
    scaled = move / scale
    return move * scaled, move * (scores - ahead_scores), scaled * (beta - last)


def _extrapolated(
    _: Backend, beta: Array, last: Array, scores: Array, last_scores: Array, momentum: Array
) -> tuple[Array, Array]:
    return beta + momentum * (beta - last), scores + momentum * (scores - last_scores)


def _paced(
    backend: Backend, step: Array, age: Array, length: Array, curvature: Array, progress: Array
) -> tuple[Array, Array, Array]:
    """The next step, the steps since a restart, and the momentum."""
    xp = backend.xp
    longest = xp.where(curvature > 0.0, length / (curvature + _SMALL), step)
    age = xp.astype(progress >= 0.0, age.dtype) * (age + 1.0)
    return xp.minimum(_GROWTH * step, longest), age, age / (age + 2.0)
