"""Blocked dual coordinate descent, under an L2 penalty: sweeps of the clipped one-dimensional update.

With costs taken beside `‖w‖² / 2`, it maximises `Σ (βᵢ tᵢ − ε|βᵢ| − qᵢ βᵢ² / 2) − ‖Xᵀβ‖² / 2` over the
box, with `Σβ = 0` if there is an intercept (Hsieh et al. 2008).

A block of coordinates moves at once, each to its own
maximiser, and an exact line search scales the joint move. Columns of large scatter, like frequent words,
would make such moves overshoot. So w gets a proximal term `damping · Σ scatterⱼ (wⱼ − centreⱼ)² / 2`, whose
centre follows w from sweep to sweep; the intercept is handled likewise. Between rounds the damping is tuned
so that w and β move in balance, and on a CPU the rows that rest at a bound are left out (shrinking).
"""

import math
from dataclasses import dataclass
from typing import cast

import numpy as np

from seraplot.backend.base import TINY, Array, Backend, Terms
from seraplot.backend.matrix import Matrix, spans
from seraplot.data.dataset import RowState
from seraplot.objectives.dual_box import DualBox
from seraplot.objectives.piecewise import Piecewise
from seraplot.solvers.method import AIM, STEP_PASSES, Method, Progress, Step
from seraplot.solvers.methods.layout import Layout, arrange
from seraplot.solvers.methods.margins import lengthened
from seraplot.solvers.methods.resident import resident_partition
from seraplot.solvers.problem import Model, Problem
from seraplot.solvers.scoring import scores_of, smoothed_duals

# These were chosen on text, sparse binary, image and tabular data.
_FIRST_DAMPING = 0.03
_BALANCE = 4.0  # the wanted ratio of the squared moves of w and of β, each in its own norm
_RELAXATION = 0.7  # coordinates go this share of the way, as their neighbours move too
_INTERCEPT_STEP, _LEAST_INTERCEPT_STEP = 1.5, 0.3
_LEAST_BLOCKS, _BLOCK_ROWS = 4, 4000
_SWEEPS, _MOST_SWEEPS = 4, 30  # in a round over all rows, and in one over few


@dataclass(frozen=True)
class Sweeps(Method):
    """They give way after `most_passes`."""

    most_passes: float = math.inf
    name = "coordinate"
    is_separate = True

    def prepare(self, problem: Problem) -> None:
        if "layout" not in problem.shared:
            problem.shared["layout"] = arrange(problem)

    def step(self, problem: Problem, start: Progress, goal: np.ndarray) -> Step:
        sweeper, earlier = _Sweeper(problem, start, problem.shared["layout"]), start.state.get("passes", 0.0)
        while True:
            primal, dual = (problem.penalty.curvature * value for value in sweeper.round())
            is_ready = abs(primal - dual) <= goal[0] * max(primal, problem.floor[0]) * (1 + AIM) / 2
            if is_ready or problem.work.passes >= min(STEP_PASSES, self.most_passes - earlier):
                return sweeper.result(earlier + problem.work.passes)
            sweeper.shrink()

    def entry_passes(self, problem: Problem) -> float:
        return max(STEP_PASSES, self.most_passes / 4) if self.most_passes < math.inf else STEP_PASSES

    def is_spent(self, problem: Problem, progress: Progress) -> bool:
        return bool(progress.state.get("passes", 0.0) >= self.most_passes)


@dataclass
class _Block:
    """Rows that move together."""

    X: Matrix
    box: DualBox
    beta: Array
    overlap: Array  # each row's product with the damped mean
    step: Array  # how far a coordinate moves for a residual of 1


class _Sweeper:
    """Works on centred columns: `level` is the score of the mean row, and `v` the centred `Xᵀβ`."""

    def __init__(self, problem: Problem, start: Progress, layout: Layout) -> None:
        backend, xp, state = problem.backend, problem.backend.xp, start.state
        self.problem, self.backend, self.layout, self.loss = (
            problem,
            backend,
            layout,
            cast(Piecewise, problem.loss),
        )
        self.X, self.mean, m = layout.X, layout.mean, layout.X.n_rows
        t = layout.rows_in(resident_partition(problem).targets()[0, :])
        self.box = self.loss.dual_box(backend, t, layout.costs)
        self.w, b = layout.model_in(start.model.w[0, :], start.model.b[0])
        self.level, self.beta, self.v = b + self.backend.dots(self.mean, self.w), 0.0 * t, 0.0 * self.w
        self.imbalance = 0.0 * b
        duals = state.get("duals")
        if not duals and "width" in state:
            duals = smoothed_duals(problem, scores_of(problem, start.model, start.scores), state["width"])
        if duals:
            self.beta = layout.costs * layout.rows_in(duals.parts[0][0, :])
            self.imbalance = xp.sum(self.beta)
            self.v = self.X.rmatvec(self.beta) - self.imbalance * self.mean
        self.weight, scatter = backend.read(xp.sum(layout.costs), xp.sum(layout.scatter)).tolist()
        self.width = state.get("width", problem.residual_size(start.objective))
        # The damping is a dual variable's size over a residual's. Where costs are large, β stays far inside
        # its box, and the data's own scale sets it.
        stiffness = min(
            self.loss.cap / float(self.width[0]), 1 / (self.loss.smoothing + TINY), 10 * m / (scatter + TINY)
        )
        self.damping, self.rounds = state.get("damping", _FIRST_DAMPING * stiffness), state.get("rounds", 0)
        self.rng = np.random.default_rng([problem.seed, self.rounds])
        self.active: Array = None  # None for all rows
        self.lengths: Array = None
        self._whole = [(slice(a, b), self.X.rows(a, b)) for a, b in spans(m, self._block_count(m))]

    def result(self, passes: float) -> Step:
        w, b = self.layout.model_out(
            self.factor * self.w, self.factor * (self.level - self.backend.dots(self.mean, self.w))
        )
        duals = RowState([self.layout.rows_out(self.beta / self.layout.costs)[None, :]])
        state = {"duals": duals, "width": self.width, "damping": self.damping, "rounds": self.rounds}
        return Step(Model(w[None, :], self.backend.stack([b])), state | {"passes": passes}, duals=duals)

    def round(self) -> tuple[float, float]:
        """Some sweeps. Returns the primal objective and an estimate of the dual, beside `‖w‖² / 2`."""
        backend, xp, layout, box = self.backend, self.backend.xp, self.layout, self.box
        gain = 1.0 / (1.0 + self.damping * layout.scatter)  # of each column's w on its v
        damped_mean = gain * self.mean
        selections, blocks, intercept_step = self._blocks(gain, damped_mean)
        before, steps = (xp.concat([getattr(block, name) for block in blocks]) for name in ("beta", "step"))
        w, level, share = self.w, self.level, before.shape[0] / self.X.n_rows
        count = int(min(_MOST_SWEEPS, _SWEEPS / share**0.5)) if self.rounds else _SWEEPS // 2
        for _ in range(count):
            self._sweep(blocks, gain, damped_mean, intercept_step)
        self.rounds += 1
        self.problem.work.passes += 1 + (count + 1) * share
        beta = xp.concat([block.beta for block in blocks])
        self.beta = beta if self.active is None else backend.put(self.beta, xp.concat(selections), beta)
        self.typical_step = 1.0 / xp.mean(1.0 / steps)

        scores = self.X.scores(self.w) + (self.level - self.backend.dots(self.mean, self.w))
        self.residuals = box.t - scores
        self.factor, primal = lengthened(
            backend,
            self.loss,
            (scores, box.t, layout.costs, self.beta),
            0.5 * backend.square_sums(self.w, None),
        )
        dual = backend.dots(layout.costs, self.loss.conjugate(backend, self.beta / layout.costs, box.t))
        dual = dual - 0.5 * backend.square_sums(self.v, None) - self.level * self.imbalance
        dual_move = backend.dots((beta - before) / steps, beta - before)
        primal_move = (
            backend.dots(layout.scatter, (self.w - w) ** 2) + self.weight * (self.level - level) ** 2
        )
        lag = 0.5 * backend.square_sums(self.w - self.v, None)
        primal, dual, dual_move, primal_move, lag = backend.read(
            primal, dual, dual_move, primal_move, lag
        ).tolist()
        balance = _BALANCE * dual_move / (self.damping * primal_move + TINY)
        if 2 * lag > abs(primal - dual):  # more damping would leave w further behind its dual variables
            balance = min(balance, 1.0)
        self.damping = max(self.damping * min(max(balance**0.25, 0.5), 2.0), 1e-100)
        return primal, dual

    def shrink(self) -> None:
        """Leave out the rows that are at a bound, or all but there, and far from a kink."""
        backend, xp, box, step = self.backend, self.backend.xp, self.box, self.typical_step
        if backend.accelerated:
            return
        wanted = box.prox(backend, self.beta + step * self.residuals, step)
        violation = xp.abs(wanted - self.beta) / step
        typical = xp.sqrt((violation @ violation) / (xp.count_nonzero(violation) + 1))
        rests = (xp.abs(xp.abs(self.residuals) - box.epsilon) > typical) & (violation <= 0.1 * typical)
        if box.smoothing is not None:  # there the optimum can be inside the box at any residual
            rests &= (wanted == box.lo) | (wanted == box.hi) | (wanted == 0.0)
        active = backend.where_true(~rests)
        self.active = active if 0 < active.shape[0] < 0.7 * self.X.n_rows else None  # or a copy does not pay
        if (snapped := backend.where_true(rests & (violation > 0.0))).shape[0]:
            move = xp.take(wanted - self.beta, snapped)
            self.beta = backend.put(self.beta, snapped, xp.take(wanted, snapped))
            self.v = self.v + self.X.take(snapped).rmatvec(move) - xp.sum(move) * self.mean
            self.imbalance = self.imbalance + xp.sum(move)

    def _block_count(self, n_rows: int) -> int:
        return 2 * _LEAST_BLOCKS if self.backend.accelerated else max(_LEAST_BLOCKS, n_rows // _BLOCK_ROWS)

    def _blocks(self, gain: Array, damped_mean: Array) -> tuple[list[Array], list[_Block], Array]:
        """The rows of each block, the blocks, and the intercept's counterpart of a column's gain."""
        backend, xp, parts = self.backend, self.backend.xp, self._whole
        if self.active is not None:
            count = self.active.shape[0]
            order = xp.take(self.active, self.rng.permutation(count))
            chosen = [xp.sort(order[a:b]) for a, b in spans(count, self._block_count(count))]
            parts = [(rows, self.X.take(rows)) for rows in chosen]
        is_off_centre = self.layout.shift is None and self.problem.fit_intercept
        overlaps = [X.scores(damped_mean) if is_off_centre else backend.zeros(X.n_rows) for _, X in parts]
        typical = backend.dots(gain, self.layout.scatter) / self.weight + 1e-100
        if (
            self.lengths is None
        ):  # each row's squared length beside the typical one, which damping barely changes
            lengths = xp.concat([X.square_scores(gain) for _, X in parts]) - 2.0 * xp.concat(overlaps)
            self.lengths = xp.maximum(lengths + self.backend.dots(self.mean, damped_mean), 0.0) / typical
        lengths = [typical * backend.select(self.lengths, rows) for rows, _ in parts]
        least = _LEAST_INTERCEPT_STEP * xp.mean(lengths[0]) / lengths[0].shape[0]
        intercept_step = xp.maximum(least, _INTERCEPT_STEP / (self.damping * self.weight))
        intercept_step = intercept_step * float(self.problem.fit_intercept)
        blocks = [
            _Block(
                X=X,
                box=self.box.restricted(backend, rows),
                beta=backend.select(self.beta, rows),
                overlap=overlap,
                step=_RELAXATION / (length + (intercept_step + 1e-100)),
            )
            for (rows, X), overlap, length in zip(parts, overlaps, lengths, strict=True)
        ]
        return [rows for rows, _ in parts], blocks, intercept_step

    def _sweep(self, blocks: list[_Block], gain: Array, damped_mean: Array, intercept_step: Array) -> None:
        """Move each block once. Meanwhile w is `z − drift · damped_mean`, so centring costs only scalars."""
        backend = self.backend
        centre, z = self.w, self.w + gain * (self.v - self.w)
        level, stiffness = (
            self.level + intercept_step * self.imbalance,
            self.backend.dots(self.mean, damped_mean) + intercept_step,
        )
        drift, offset = 0.0 * level, level - self.backend.dots(self.mean, z)
        for index in self.rng.permutation(len(blocks)).tolist():
            block = blocks[index]
            rows = block.X.rough_scores(z), block.beta, block.step, block.overlap
            (move,), sums = backend.reduced(_block_terms, block.box, *rows, drift, offset, stiffness)
            dv = block.X.rmatvec(move)
            dz = gain * dv
            own = sums[3] if sums.shape[0] > 3 else None
            length, drift, offset = backend.fused(_block_step)(
                sums[0], sums[1], sums[2], own, backend.dots(dv, dz), drift, offset, stiffness
            )
            dz *= length
            z += dz
            block.beta = backend.plus_product(block.beta, length, move)
        self.w = z - drift * damped_mean
        self.v = centre + (self.w - centre) / gain
        self.imbalance, self.level = self.imbalance + drift, level + intercept_step * drift


def _block_terms(backend: Backend, box: DualBox, *arrays: Array) -> Terms:
    scores, beta, step, overlap, drift, offset, stiffness = arrays
    residuals = box.t - scores + (drift * overlap - (offset + stiffness * drift))
    move = box.prox(backend, beta + step * residuals, step) - beta
    return (move,), [(move, None), (move, overlap), *box.along(backend, beta, move, residuals)]


def _block_step(backend: Backend, *scalars: Array) -> tuple[Array, Array, Array]:
    """The exact line search's length, and the drift and the offset that follow."""
    total, overlap, slope, of_rows, of_columns, drift, offset, stiffness = scalars
    curvature = backend.xp.abs(of_columns + total * (stiffness * total - 2.0 * overlap)) + TINY
    length = backend.fraction(slope, curvature if of_rows is None else curvature + of_rows)
    return length, drift + length * total, offset - length * overlap
