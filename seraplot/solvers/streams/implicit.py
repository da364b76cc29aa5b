"""The move d that minimises `Σ sᵢ L(fᵢ + xᵢ·d) + pull·d + dᵀ P d / 2`, where P is a stream's stiffness.

It is `P⁻¹ (Xᵀa − a₀ · pull)` for some multipliers a, one for each row. One or two rounds of nonlinear
conjugate gradients look for those. A round is two products, and its inner products are over the rows.
"""

import math
from dataclasses import dataclass

import numpy as np

from seraplot.backend.base import TINY, Array
from seraplot.backend.matrix import Matrix
from seraplot.objectives.losses import Loss
from seraplot.solvers.problem import Model
from seraplot.solvers.searches import MOST_TRIALS, Line, line_search
from seraplot.solvers.streams.hessian import Inverse

# A step that the rows shorten to no less than this share needs no search, and any other a rough one.
_TRUSTED_SECANT, _FLAT_ENOUGH = 0.6, 0.25
# A GPU takes so many trials of a search, since it does not look at them.
_BLIND_TRIALS = 10
# A first trial's slope promises at most this many times the rows' losses.
_MOST_PROMISED = 3.0
# A second round follows if the rows have this share of the curvature along the first. Keyed by whether
# there are columns outside the core, which a step that is cut short for the core's sake would leave behind.
_REFINED_SHARE = {False: 0.6, True: 0.15}
# Rows with this share are unlike those that the stiffness was measured on.
_SURPRISE = 0.85


@dataclass(frozen=True)
class Rows:
    X: Matrix
    t: Array
    weights: Array  # None for 1
    loss: Loss  # smooth
    f: Array
    duals: Array  # at f

    def weighted(self, values: Array) -> Array:
        return values if self.weights is None else values * self.weights


@dataclass(frozen=True)
class Stiffness:
    """`core` are the places of the columns that `inverse` acts on, or None for all. Others have `steps`."""

    inverse: Inverse
    core: Array = None
    steps: Array = None

    def of_core(self, values: Array) -> Array:
        return values if self.core is None else values[:, self.core]

    def move(self, X: Matrix, multipliers: Array, pull: Array) -> tuple[Model, Array]:
        """`P⁻¹ (Xᵀa − pull)` with the intercept, and the force on the centred core that it answers."""
        backend, inverse = X.backend, self.inverse
        w, total = X.rmatvec(multipliers), backend.xp.sum(multipliers, axis=1)
        force = self.of_core(w) - (pull + inverse.mean * total[:, None])
        own = inverse.solve(force)
        b = total * inverse.intercept_step - backend.dots(own, inverse.mean)
        if self.core is None:
            return Model(own, b), force
        w *= self.steps
        w[:, self.core] = own
        return Model(w, b), force


def implicit_move(rows: Rows, stiffness: Stiffness, pull: Array, may_refuse: bool) -> Model | None:
    """`pull` acts on the core. With `may_refuse` it is None if the stiffness has misjudged the core."""
    X, loss, backend, xp = rows.X, rows.loss, rows.X.backend, rows.X.backend.xp
    enough = _REFINED_SHARE[stiffness.core is not None]
    move, force = stiffness.move(X, residual := rows.weighted(rows.duals), pull)
    change, pulled = move.scores(X), backend.dots(own := stiffness.of_core(move.w), pull)
    gain = loss.pooled(backend, backend.dots(residual, change) - pulled)
    length, share = _length(rows, change, gain, gain)
    if may_refuse and share > _SURPRISE:
        is_core = stiffness.core is None or bool(2.0 * xp.sum(own * force) > xp.sum(gain))
        if is_core:
            return None
    if share <= enough:
        return Model(length[:, None] * move.w, length * move.b)

    # A second round, along a conjugate direction. The pull's multiplier is one more row's, with no loss.
    f = rows.f + length[:, None] * change
    rows = Rows(X, rows.t, rows.weights, loss, f, loss.dual(backend, f, rows.t))
    left, left_pull = rows.weighted(rows.duals) - length[:, None] * residual, 1.0 - length
    second = stiffness.move(X, left, left_pull[:, None] * pull)[0]
    second_change, second_pulled = second.scores(X), backend.dots(stiffness.of_core(second.w), pull)
    second_gain = loss.pooled(backend, backend.dots(left, second_change) - left_pull * second_pulled)
    cross = loss.pooled(backend, backend.dots(residual, second_change) - second_pulled)
    momentum = xp.maximum(second_gain - cross, 0.0) / (xp.abs(gain) + TINY)
    fall = second_gain + momentum * cross
    stiff = second_gain + momentum * (2.0 * cross + momentum * gain)
    last = _length(rows, second_change + momentum[:, None] * change, fall, stiff)[0]
    first = length + last * momentum
    return Model(first[:, None] * move.w, first * move.b).moved(backend, second, last)


def _length(rows: Rows, change: Array, fall: Array, stiffness: Array) -> tuple[Array, float]:
    """Of the step along a line that moves the scores by `change`, and the rows' share of its curvature."""
    backend, loss, weighted = rows.X.backend, rows.loss, rows.weighted(change)

    def rise(lengths: Array) -> Array:
        """Of the rows' slope."""
        if loss.is_quadratic:
            return lengths * backend.dots(change, weighted)
        moved = loss.dual(backend, rows.f + lengths[:, None] * change, rows.t)
        return loss.pooled(backend, backend.dots(rows.duals - moved, weighted))

    unit = fall / (backend.xp.abs(stiffness) + TINY)  # the step if the rows' slope did not rise
    unit, fall, first_rise = np.maximum(backend.read(unit, fall, rise(unit)), 0.0)
    share = fall / (fall + first_rise + TINY)  # of that step, by the secant
    if share.min() < _TRUSTED_SECANT and not loss.is_quadratic:
        # A loss that levels off hides how far a step overshoots. None can gain more than all there is.
        whole = backend.to_host(backend.xp.sum(rows.weighted(loss.value(backend, rows.f, rows.t)), axis=1))
        most = _MOST_PROMISED * whole / (unit * fall + TINY)
        guess = np.where(share < _TRUSTED_SECANT, np.minimum(share, most), share)

        unit_move, unit_fall, whole_fall, guessed = (
            backend.asarray(own) for own in (guess * unit, guess * fall, fall, guess)
        )

        def derivatives(steps: Array) -> Array:
            """In units of the guess, with a secant for a curvature. Overshoot counts beside the stiffness."""
            total = rise(steps * unit_move) + steps * unit_fall
            weight = backend.xp.where(total > whole_fall, 1 / backend.clip(steps * guessed, 1e-100, 1.0), 1.0)
            return weight * backend.stack([total - whole_fall, total / (steps + TINY)])

        trials = _BLIND_TRIALS if backend.accelerated else MOST_TRIALS
        share = guess * line_search(backend, Line(derivatives, -fall), math.inf, trials, _FLAT_ENOUGH)[0]
    gains = (length := share * unit) * fall
    return backend.asarray(length), 1 - float(share @ gains + TINY) / float(gains.sum() + TINY)
