"""Block update: a primal-dual interior point with Mehrotra's predictor and corrector.

A step costs `rows · p²` whatever the scale of the data, and 10 to 40 steps suffice. Every step has the
same shapes and no branch, so blocks of one size are solved as a stack.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from seraplot.backend.base import Array
from seraplot.backend.matrix import Dense
from seraplot.solvers.searches import TINY
from seraplot.solvers.svm.block import Block, Point

_MAX_STEPS = 150
_TO_BOUNDARY = 0.99


def interior_steps(blocks: list[Block], starts: list[Point]) -> Iterator[list[Point]]:
    """The point of each block after each step."""
    if blocks[0].X.n_columns > blocks[0].X.n_rows and len(blocks) == 1:
        return _in_row_space(blocks[0], starts[0])
    return _steps(blocks, starts)


def _in_row_space(block: Block, start: Point) -> Iterator[list[Point]]:
    """w lies in the span of the rows and of v, so a wide block is a square one in a basis of that span."""
    backend, xp = block.backend, block.backend.xp
    spanning = xp.concat([block.X.dense() - block.mean, (block.v - block.s * block.mean)[None, :]])
    basis, coordinates = xp.linalg.qr(spanning.T)
    square = replace(block, X=Dense(coordinates[:, :-1].T, backend), v=coordinates[:, -1])
    for (point,) in _steps([square], [replace(start, w=start.w @ basis, b=start.b + block.mean @ start.w)]):
        w = basis @ point.w
        yield [replace(point, w=w, b=point.b - block.mean @ w)]


def _steps(blocks: list[Block], starts: list[Point]) -> Iterator[list[Point]]:
    first, backend, xp = blocks[0], blocks[0].backend, blocks[0].backend.xp
    (m, p), count = (first.X.n_rows, first.X.n_columns), len(blocks)

    def stack(arrays: list[Array]) -> Array:
        return arrays[0][None, ...] if len(arrays) == 1 else xp.stack(arrays)

    # A = [X − mean, 1]ᵀ, and x = (w, b + mean·w). Without an intercept the last row is zero.
    owners = blocks[:1] if all(block.X is first.X for block in blocks) else blocks
    A, means = backend.zeros((len(owners), p + 1, m)), stack([block.mean for block in owners])
    for k, block in enumerate(owners):
        A[k, :p, :] = (block.X.dense() - block.mean).T
    A[:, p, :] = float(first.has_intercept)
    w, s = stack([start.w for start in starts]), backend.asarray([block.s for block in blocks])[:, None]
    b = stack([start.b for start in starts]) + backend.dots(w, means)
    x = xp.concat([w, b[:, None]], axis=1)[:, None, :]
    outside = xp.concat([stack([block.v for block in blocks]) - s * means, s * first.has_intercept], axis=1)
    outside, linear = outside[:, None, :], [block.linear for block in blocks]
    penalised = backend.asarray([1.0] * p + [0.0 if first.has_intercept else 1.0])
    ridge, lift = backend.eye(p + 1) * penalised, 1.0 + 1e-13 * backend.eye(p + 1)

    # β = Σ sign · a over one part for the hinge and two for the tube, each with 0 ≤ a ≤ cap.
    t, lo, hi = (stack([getattr(block, name) for block in blocks])[:, None, :] for name in ("t", "lo", "hi"))
    has_parts = bool(first.edge)
    if has_parts:
        sign, cap, base = backend.asarray([[1.0], [-1.0]]), xp.concat([hi, hi], axis=1), 0.0
    else:  # a single part that runs from `lo`, so that the signs cost nothing
        sign, cap, base = 1.0, hi - lo, lo
    size = cap.shape[1] * m

    def signed(values: Array) -> Array:
        return values * sign if has_parts else values

    def combined(values: Array) -> Array:
        return values[:, :1, :] - values[:, 1:, :] if has_parts else values

    def totals(left: Array, right: Array) -> Array:
        return backend.dots(xp.reshape(left, (count, -1)), xp.reshape(right, (count, -1)))

    violation = signed(t - x @ A) - first.edge
    # slack[:, 0] is a, slack[:, 1] is cap − a, and `price` holds their multipliers.
    opposite = backend.asarray([1.0, -1.0])[:, None, None]
    slack = xp.stack([0.5 * cap, 0.5 * cap], axis=1)
    typical = xp.mean(xp.abs(violation), axis=(1, 2), keepdims=True) + 1e-12
    price = xp.maximum(-opposite * violation[:, None, ...], 0.0) + typical[:, None, ...]

    for _ in range(_MAX_STEPS):
        beta = combined(slack[:, 0, ...]) + base
        residual = outside + beta @ A.mT - penalised * x
        # The gap of the box, of w against Xᵀβ, and of the equality.
        loss = totals(cap, xp.maximum(violation, 0.0))
        box_gap = loss - totals(slack[:, 0, ...], violation)
        if not has_parts:
            loss = loss + totals(lo, violation)
        products = slack * price
        complementarity = totals(slack, price)
        penalty = totals(0.5 * penalised * x - outside, x)
        missing = totals(residual * penalised, residual)
        sums = backend.read(
            loss + penalty, box_gap + 0.5 * missing, residual[:, 0, p], complementarity
        ).T.tolist()
        w = x[:, 0, :p]
        b = x[:, 0, p] - backend.dots(w, means)
        yield [
            Point(w[k, :], b[k], beta[k, 0, :], primal + linear[k], gap + 1e-2 * abs(imbalance))
            for k, (primal, gap, imbalance, _) in enumerate(sums)
        ]
        is_live = [
            math.isfinite(gap) and left > 1e-17 * max(primal + constant, block.floor)
            for (primal, gap, _, left), constant, block in zip(sums, linear, blocks, strict=True)
        ]
        if not any(is_live):
            return

        ratio = price / slack
        ease = 1.0 / (ratio[:, 0, ...] + ratio[:, 1, ...])
        weighted = A * xp.sqrt(ease[:, :1, :] + ease[:, 1:, :] if has_parts else ease)
        solve = backend.solver(backend.gram(weighted) * lift + ridge)

        def direction(force: Array) -> tuple[Array, Array, Array]:
            """The steps in x and in the violation, and in each slack relative to itself."""
            dx = solve((residual + combined(force * ease) @ A.mT)[:, 0, :])[:, None, :]  # noqa: B023
            moved = signed(dx @ A)
            return dx, moved, ((force - moved) * ease)[:, None, ...] * opposite / slack  # noqa: B023

        # The predictor aims at products of zero; there each price falls by `1 + relative` of itself.
        relative = direction(violation)[2]
        reach = 1.0 / (0.5 + xp.max(xp.abs(relative + 0.5), axis=(1, 2, 3)))
        reach = xp.minimum(reach, 1.0)
        second_order = products * relative * (1.0 + relative)
        kept = (1.0 - reach) - reach * reach * xp.sum(second_order, axis=(1, 2, 3)) / (complementarity + TINY)
        goal = (kept * kept * kept * complementarity / (2 * size))[:, None, None, None]
        # The second-order term is that of a full predictor step, so it is trusted as far as that reached.
        aim = (goal + second_order * xp.sqrt(reach)[:, None, None, None]) / slack
        dx, moved, relative = direction(violation + aim[:, 0, ...] - aim[:, 1, ...])
        fall = 1.0 + relative - aim / price
        step = _TO_BOUNDARY / xp.maximum(xp.max(xp.maximum(fall, -relative), axis=(1, 2, 3)), _TO_BOUNDARY)
        if not all(is_live):
            step = step * backend.asarray([float(flag) for flag in is_live])
        step = step[:, None, None]
        slack = slack * (1.0 + step[..., None] * relative)
        price = price * (1.0 - step[..., None] * fall)
        x, violation = x + step * dx, violation - step * moved
