"""Block update: sweeps of the clipped one-dimensional update, for wide and sparse data.

A few hundred coordinates move at once, each to its own maximiser, and an exact line search scales the
joint move. Columns of large energy, like frequent words, would make such moves overshoot. So w gets a
proximal term that is heavy on those columns alone, and whose centre follows w; the intercept is
handled likewise. Rows that rest at a bound are left out until the next round.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from seraplot.backend.base import Array
from seraplot.solvers.searches import TINY
from seraplot.solvers.svm.block import Block, Point

THETA, PARTS, ROWS, OMEGA, RHO, SHRINK, PASSES = 0.02, 4, 2000, 1.0, 1.0, 1.0, 3.0


@dataclass
class _Part:
    """Rows that move together."""

    block: Block
    rows: Array
    beta: Array
    reach: Array  # one over each coordinate's curvature
    lean: Array  # each row's score under the damped mean


def sweep_rounds(block: Block, start: Point, width: float, seed: int) -> Iterator[Point]:
    """The point after each round of sweeps. `width` is the typical size of a residual."""
    backend, xp, X, mean = block.backend, block.backend.xp, block.X, block.mean
    m, box = X.n_rows, block.hi - block.lo
    second = X.combine_squares(box)
    energy = xp.maximum(second - xp.sum(box) * mean * mean, 0.0)
    # w = gain · (Xᵀβ, centred) + (1 − gain) · centre
    gain = 1.0 / (1.0 + (THETA / width) * energy)
    damped_mean = gain * mean
    lean, self_lean = X.scores(damped_mean), mean @ damped_mean
    norms = xp.maximum(X.square_scores(gain) - 2.0 * lean + self_lean, 0.0)
    rho = RHO * width / (THETA * float(xp.sum(box))) * block.has_intercept
    reach = OMEGA / (norms + (rho + TINY))

    rng = np.random.default_rng(seed)
    w, beta, level = start.w, start.beta, start.b + mean @ start.w  # level: the score of the mean row
    active, parts = backend.arange(m), None
    imbalance = block.s + xp.sum(beta)
    v = block.v + X.combine(beta) - imbalance * mean
    while True:
        if parts is None or not backend.accelerated:
            count = active.shape[0]
            order = xp.take(active, backend.asarray(rng.permutation(count)))
            n_parts = min(count, max(PARTS, count // ROWS))
            parts = []
            for i in range(n_parts):
                rows = xp.sort(order[count * i // n_parts : count * (i + 1) // n_parts])
                parts.append(
                    _Part(block.restricted(rows), rows, *(xp.take(a, rows) for a in (beta, reach, lean)))
                )
        for _ in range(int(min(20, max(2, PASSES * (m / active.shape[0]) ** 0.5)))):
            # Within a sweep the coefficients are `z − drift · damped_mean`, which keeps their updates sparse.
            centre, z = w, w + gain * (v - w)
            level = level + rho * imbalance
            drift, z_mean = 0.0 * imbalance, mean @ z
            for index in rng.permutation(len(parts)).tolist():
                part = parts[index]
                rows_X = part.block.X
                shift = level + (rho + self_lean) * drift - z_mean
                residuals = part.block.t - rows_X.scores(z) + drift * part.lean - shift
                move = part.block.clipped(part.beta + part.reach * residuals, part.reach) - part.beta
                rise = move @ residuals
                if block.edge:
                    rise = rise - block.edge * xp.sum(xp.abs(part.beta + move) - xp.abs(part.beta))
                dv, total, dz_mean = rows_X.combine(move), xp.sum(move), move @ part.lean
                dz = gain * dv
                bend = dv @ dz + total * ((self_lean + rho) * total - 2.0 * dz_mean)
                step = backend.clip(rise / (xp.abs(bend) + TINY), 0.0, 1.0)
                dz *= step
                z += dz
                part.beta, drift, z_mean = (
                    part.beta + step * move,
                    drift + step * total,
                    z_mean + step * dz_mean,
                )
            w = z - drift * damped_mean
            v = centre + (w - centre) / gain
            imbalance, level = imbalance + drift, level + rho * drift
        rows = xp.concat([part.rows for part in parts])
        order = xp.argsort(rows)
        beta = backend.put(
            beta, xp.take(rows, order), xp.take(xp.concat([part.beta for part in parts]), order)
        )

        b = level - mean @ w
        residuals = block.residuals(w, b)
        best_w, best_b, primal = block.stretched(w, b, beta, residuals)
        dual = block.linear + block.linear_terms(beta, block.t) - 0.5 * (v @ v) - level * imbalance
        high, low = backend.read(primal, dual).tolist()
        yield Point(best_w, best_b, beta, high, high - low)

        if not backend.accelerated:
            wanted = block.clipped(beta + reach * residuals, reach)
            urge = xp.abs(wanted - beta) / reach
            margin = SHRINK * xp.sqrt((urge @ urge) / (xp.count_nonzero(urge) + 1))
            near = xp.abs(xp.abs(residuals) - block.edge) <= margin
            rests = ~near & (urge <= 0.1 * margin)
            snap = backend.where_true(rests & (wanted != beta))
            if snap.shape[0]:
                move = xp.take(wanted - beta, snap)
                beta = backend.put(beta, snap, xp.take(wanted, snap))
                v, imbalance = v + X.take(snap).combine(move) - xp.sum(move) * mean, imbalance + xp.sum(move)
            active = backend.where_true(~rests)
            if not active.shape[0]:
                active = backend.arange(m)
