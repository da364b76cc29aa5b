"""Block update: sweeps of the clipped one-dimensional update.

Many coordinates move at once, each to its own maximiser, and an exact line search scales the joint
move. Columns of large energy, like frequent words, would make such moves overshoot. So w gets a proximal
term `damping · Σ energyⱼ (wⱼ − centreⱼ)² / 2`, whose centre follows w from sweep to sweep; the intercept
is handled likewise. Between rounds the damping is tuned so that w and β move in balance, and on a CPU
the rows that rest at a bound are left out.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from seraplot.backend.base import Array
from seraplot.backend.matrix import spans
from seraplot.solvers.searches import TINY
from seraplot.solvers.svm.block import Block, Point
from seraplot.solvers.svm.layout import Layout

# These were chosen on text, sparse binary, image and tabular data.
_FIRST_DAMPING = 0.03
_BALANCE = 4.0  # the wanted ratio of the squared moves of w and of β, each in its own metric
_RETUNING = 2.0  # the most that the damping changes by in a round
_REACH = 0.7  # coordinates go this share of the way, as their neighbours move too
_INTERCEPT_GAIN, _LEAST_INTERCEPT_GAIN = 1.5, 0.3
_LEAST_PARTS, _PART_ROWS, _ACCELERATED_PARTS = 4, 4000, 8
_FIRST_SWEEPS, _SWEEPS, _MOST_SWEEPS = 2, 4, 30  # in the first round, in one over all rows, and over few
_GATHERED_SHARE = 0.7  # more active rows than this are not worth copying


@dataclass
class _Part:
    """Rows that move together."""

    block: Block
    beta: Array
    lean: Array  # each row's score under the damped mean
    reach: Array  # how far a coordinate moves for a residual of 1


def sweep_rounds(block: Block, start: Point, width: float, layout: Layout, seed: int) -> Iterator[Point]:
    """The point after each round of sweeps. The residuals are about `width` from their final values."""
    sweeper = _Sweeper(*layout.inward(block, start), layout, width, seed)
    while True:
        yield layout.outward(sweeper.round())
        sweeper.shrink()


class _Sweeper:
    """Works on centred columns: `level` is the score of the mean row, and `v` the centred `Xᵀβ`."""

    def __init__(self, block: Block, start: Point, layout: Layout, width: float, seed: int) -> None:
        backend, xp, m = block.backend, block.backend.xp, block.X.n_rows
        self.block, self.mean, self.energy, self.rng = (
            block,
            layout.mean,
            layout.energy,
            np.random.default_rng(seed),
        )
        self.w, self.beta, self.level = start.w, start.beta, start.b + self.mean @ start.w
        self.imbalance = block.s + xp.sum(self.beta)
        self.v = block.v + block.X.combine(self.beta) - self.imbalance * self.mean
        self.mass, energy = backend.read(xp.sum(block.cost), xp.sum(self.energy)).tolist()
        # Where c is large, β stays far inside its box, and the data's own scale sets the damping.
        self.damping = _FIRST_DAMPING * min(1.0 / width, 10 * m / (energy + TINY))
        self.active: Array = None  # None for all rows
        self.residuals: Array = None
        self.reach: Array = None
        self.shares: Array = None
        self.is_off_centre = layout.basis is None and block.has_intercept
        self._views = [block.restricted(slice(*span)) for span in spans(m, self._part_count(m))]

    def round(self) -> Point:
        block, backend, xp = self.block, self.block.backend, self.block.backend.xp
        gain = 1.0 / (1.0 + self.damping * self.energy)
        damped_mean = gain * self.mean
        self_lean = self.mean @ damped_mean
        selections, blocks = self._partition()
        leans = [rows.X.scores(damped_mean) if self.is_off_centre else 0.0 * rows.t for rows in blocks]
        typical = (gain @ self.energy) / self.mass + 1e-100
        # Each row's squared length beside the typical one, which the damping barely changes.
        if self.shares is None:
            norms = [
                rows.X.square_scores(gain) - 2.0 * lean + self_lean
                for rows, lean in zip(blocks, leans, strict=True)
            ]
            self.shares = xp.maximum(xp.concat(norms), 0.0) / typical
        norms = [typical * backend.select(self.shares, selection) for selection in selections]
        # The intercept's counterpart of a column's gain.
        rho = xp.maximum(
            _LEAST_INTERCEPT_GAIN * xp.mean(norms[0]) / norms[0].shape[0],
            _INTERCEPT_GAIN / (self.damping * self.mass),
        )
        rho = rho * float(block.has_intercept)
        parts = [
            _Part(rows, backend.select(self.beta, selection), lean, _REACH / (norm + (rho + 1e-100)))
            for rows, selection, lean, norm in zip(blocks, selections, leans, norms, strict=True)
        ]
        before, reach = xp.concat([part.beta for part in parts]), xp.concat([part.reach for part in parts])
        w, level = self.w, self.level
        count = int(min(_MOST_SWEEPS, _SWEEPS * (block.X.n_rows / before.shape[0]) ** 0.5))
        for _ in range(_FIRST_SWEEPS if self.residuals is None else count):
            self._sweep(parts, gain, damped_mean, self_lean, rho)
        beta = xp.concat([part.beta for part in parts])
        self.beta = beta if self.active is None else backend.put(self.beta, xp.concat(selections), beta)
        self.reach = 1.0 / xp.mean(1.0 / reach)

        b = self.level - self.mean @ self.w
        self.residuals = block.residuals(self.w, b)
        best_w, best_b, primal = block.stretched(self.w, b, self.beta, self.residuals)
        dual = block.own_terms(self.beta, block.t) - 0.5 * (self.v @ self.v) - self.level * self.imbalance
        dual_move = ((beta - before) / reach) @ (beta - before)
        primal_move = self.energy @ ((self.w - w) * (self.w - w)) + self.mass * (self.level - level) ** 2
        high, low, dual_move, primal_move = backend.read(primal, dual, dual_move, primal_move).tolist()
        balance = _BALANCE * dual_move / (self.damping * primal_move + TINY)
        self.damping = max(self.damping * min(max(balance**0.25, 1 / _RETUNING), _RETUNING), 1e-100)
        return Point(best_w, best_b, self.beta, high, abs(high - low - block.linear))

    def shrink(self) -> None:
        """Leave out the rows that are at a bound, or all but there, and far from a kink."""
        block, backend, xp = self.block, self.block.backend, self.block.backend.xp
        if backend.accelerated:
            return
        wanted = block.clipped(self.beta + self.reach * self.residuals, self.reach)
        urge = xp.abs(wanted - self.beta) / self.reach
        margin = xp.sqrt((urge @ urge) / (xp.count_nonzero(urge) + 1))
        rests = (xp.abs(xp.abs(self.residuals) - block.edge) > margin) & (urge <= 0.1 * margin)
        active = backend.where_true(~rests)
        self.active = active if 0 < active.shape[0] < _GATHERED_SHARE * block.X.n_rows else None
        if (snapped := backend.where_true(rests & (urge > 0.0))).shape[0]:
            move = xp.take(wanted - self.beta, snapped)
            self.beta = backend.put(self.beta, snapped, xp.take(wanted, snapped))
            self.v = self.v + block.X.take(snapped).combine(move) - xp.sum(move) * self.mean
            self.imbalance = self.imbalance + xp.sum(move)

    def _part_count(self, n_rows: int) -> int:
        return (
            _ACCELERATED_PARTS if self.block.backend.accelerated else max(_LEAST_PARTS, n_rows // _PART_ROWS)
        )

    def _partition(self) -> tuple[list[Array], list[Block]]:
        """The rows of each part, and their block."""
        if self.active is None:
            return [slice(*span) for span in spans(self.block.X.n_rows, len(self._views))], self._views
        xp, count = self.block.backend.xp, self.active.shape[0]
        order = xp.take(self.active, self.rng.permutation(count))
        selections = [xp.sort(order[start:stop]) for start, stop in spans(count, self._part_count(count))]
        return selections, [self.block.restricted(rows) for rows in selections]

    def _sweep(
        self, parts: list[_Part], gain: Array, damped_mean: Array, self_lean: Array, rho: Array
    ) -> None:
        """Move each part once. Meanwhile w is `z − drift · damped_mean`, so centring costs only scalars."""
        backend, xp, edge = self.block.backend, self.block.backend.xp, self.block.edge
        centre, z = self.w, self.w + gain * (self.v - self.w)
        level, stiffness = self.level + rho * self.imbalance, self_lean + rho
        drift, offset = 0.0 * level, level - self.mean @ z
        for index in self.rng.permutation(len(parts)).tolist():
            part = parts[index]
            X = part.block.X
            residuals = part.block.t - X.scores(z) + (drift * part.lean - (offset + stiffness * drift))
            move = part.block.clipped(part.beta + part.reach * residuals, part.reach) - part.beta
            rise = move @ residuals
            if edge:
                rise = rise - edge * xp.sum(xp.abs(part.beta + move) - xp.abs(part.beta))
            own_bend = 0.0
            if part.block.soft is not None:
                rise, own_bend = rise - (part.block.soft * part.beta) @ move, (part.block.soft * move) @ move
            dv, total, lean = X.combine(move), xp.sum(move), move @ part.lean
            dz = gain * dv
            bend = abs(dv @ dz + total * (stiffness * total - 2.0 * lean)) + (own_bend + TINY)
            step = backend.fraction(rise, bend)
            dz *= step
            z += dz
            part.beta, drift, offset = part.beta + step * move, drift + step * total, offset - step * lean
        self.w = z - drift * damped_mean
        self.v = centre + (self.w - centre) / gain
        self.imbalance, self.level = self.imbalance + drift, level + rho * drift
