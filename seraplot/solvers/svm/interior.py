"""Block update: a primal-dual interior point with Mehrotra's predictor and corrector.

A step costs `rows · p²` whatever the scale of the data, and 10 to 40 steps suffice. Every step has the
same shapes and no branch, so blocks of one size are solved as a stack.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from seraplot.backend.base import Array, Backend
from seraplot.backend.matrix import Dense
from seraplot.solvers.searches import TINY
from seraplot.solvers.svm.block import Block, Point

_MAX_STEPS = 150
_TO_BOUNDARY = 0.99
# Careful steps refine each solve, and keep the products from falling faster than the residuals.
_REFINEMENTS, _CAREFUL_CENTRING = 2, 0.2


def interior_steps(blocks: list[Block], starts: list[Point], careful: bool) -> Iterator[list[Point]]:
    """The point of each block after each step. `careful` steps are shorter, and lose half as many digits."""
    if blocks[0].X.n_columns > blocks[0].X.n_rows and len(blocks) == 1:
        return _in_row_space(blocks[0], starts[0], careful)
    return _Stack(blocks, starts, careful).steps()


def _in_row_space(block: Block, start: Point, careful: bool) -> Iterator[list[Point]]:
    """w lies in the span of the rows and of v, so a wide block is a square one in a basis of that span."""
    backend, xp = block.backend, block.backend.xp
    spanning = xp.concat([block.X.dense() - block.mean, (block.v - block.s * block.mean)[None, :]])
    basis, coordinates = xp.linalg.qr(spanning.T)
    square = replace(block, X=Dense(coordinates[:, :-1].T, backend), v=coordinates[:, -1])
    stack = _Stack([square], [replace(start, w=start.w @ basis, b=start.b + block.mean @ start.w)], careful)
    for (point,) in stack.steps():
        w = basis @ point.w
        yield [replace(point, w=w, b=point.b - block.mean @ w)]


class _Stack:
    """The iterate of K blocks. Arrays are (K, ·), or (2, K, ·) for the two bounds of each variable.

    `x` is (w, score of the mean row), and `A` the centred rows with a column of ones, transposed.
    The dual variables `a` lie in `[0, cap]`. Without an edge there is one for each row, `β = lo + a`;
    with one there are two side by side, `β = a₁ − a₂`.
    """

    def __init__(self, blocks: list[Block], starts: list[Point], careful: bool) -> None:
        first, backend, xp = blocks[0], blocks[0].backend, blocks[0].backend.xp
        self.blocks, self.backend, self.careful = blocks, backend, careful
        self.m, self.p, self.edge = first.X.n_rows, first.X.n_columns, first.edge
        m, p = self.m, self.p

        def stack(arrays: list[Array]) -> Array:
            return arrays[0][None, ...] if len(arrays) == 1 else xp.stack(arrays)

        owners = blocks[:1] if all(block.X is first.X for block in blocks) else blocks
        self.means, A = stack([block.mean for block in owners]), backend.zeros((len(owners), p + 1, m))
        for k, block in enumerate(owners):
            A[k, :p, :] = (block.X.dense() - block.mean).T
        A[:, p, :] = float(first.has_intercept)
        self.A, self.shared = A, A[0, ...] if len(owners) == 1 else None
        w, s = stack([start.w for start in starts]), backend.asarray([[block.s] for block in blocks])
        self.x = xp.concat(
            [w, (stack([start.b for start in starts]) + backend.dots(w, self.means))[:, None]], axis=1
        )
        v = stack([block.v for block in blocks]) - s * self.means
        self.outside = xp.concat([v, s * float(first.has_intercept)], axis=1)
        self.penalised = backend.asarray([1.0] * p + [float(not first.has_intercept)])
        self.ridge, self.lift = backend.eye(p + 1) * self.penalised, 1.0 + 1e-14 * backend.eye(p + 1)

        t, self.lo, hi = (stack([getattr(block, name) for block in blocks]) for name in ("t", "lo", "hi"))
        self.cap = xp.concat([hi, hi], axis=1) if self.edge else hi - self.lo
        self.soft = None if first.soft is None else stack([block.soft for block in blocks])
        if self.edge and self.soft is not None:
            self.soft = xp.concat([self.soft, self.soft], axis=1)
        self.violation = self._spread(t - self._scores(self.x)) - self.edge
        self.sides = backend.asarray([[[1.0]], [[-1.0]]])
        # The distance of each variable from its two bounds, and their multipliers.
        self.slack = xp.stack([0.5 * self.cap, 0.5 * self.cap])
        typical = xp.sum(xp.abs(self.violation), axis=1, keepdims=True) / self.cap.shape[1] + 1e-12
        self.price = xp.maximum(-self.sides * self.violation, 0.0) + (100.0 if careful else 1.0) * typical

    def steps(self) -> Iterator[list[Point]]:
        for _ in range(_MAX_STEPS):
            points, is_live = self.measure()
            yield points
            if not any(is_live):
                return
            self.step(is_live)

    def measure(self) -> tuple[list[Point], list[bool]]:
        """Each block's point, and whether round-off leaves it room for another step."""
        backend, xp, dots, p = self.backend, self.backend.xp, self.backend.dots, self.p
        a, w = self.slack[0, ...], self.x * self.penalised
        beta = self._gathered(a) if self.edge else self.lo + a
        self.residual = self.outside + self._combine(beta) - w
        if self.soft is None:
            self.force, loss, paid = (
                self.violation,
                dots(self.cap, xp.maximum(self.violation, 0.0)),
                dots(a, self.violation),
            )
        else:
            base = 0.0 if self.edge else self.lo
            best = backend.clip(self.violation / self.soft - base, 0.0, self.cap)
            loss, paid = (
                dots(x, self.violation) - 0.5 * dots(x + base, self.soft * (x + base)) for x in (best, a)
            )
            self.force = self.violation - self.soft * (a + base)
        sums = backend.read(
            loss,
            paid,
            dots(self.residual * self.penalised, self.residual),
            self.residual[:, p],
            dots(0.5 * w - self.outside, self.x) + (0.0 if self.edge else dots(self.lo, self.violation)),
            dots(self.slack[0, ...], self.price[0, ...]),
        )
        b = self.x[:, p] - dots(self.x[:, :p], self.means)
        points, is_live = [], []
        for k, (block, (hinge, paid, missing, imbalance, rest, left)) in enumerate(
            zip(self.blocks, sums.T.tolist(), strict=True)
        ):
            primal, gap = hinge + rest + block.linear, hinge - paid + 0.5 * missing + 1e-2 * abs(imbalance)
            points.append(Point(self.x[k, :p], b[k], beta[k, :], primal, gap))
            is_live.append(math.isfinite(gap) and left > 1e-18 * max(primal, block.floor))
        return points, is_live

    def step(self, is_live: list[bool]) -> None:
        backend, xp, fused = self.backend, self.backend.xp, self.backend.fused
        ratio, inverse, products = fused(_ratios)(self.price, self.slack, self.sides)
        ease = fused(_ease)(ratio[0, ...], ratio[1, ...], 0.0 if self.soft is None else self.soft)
        weighted = self.A * xp.sqrt(ease[:, : self.m] + ease[:, self.m :] if self.edge else ease)[:, None, :]
        if self.careful:
            solve = _qr_solver(backend, weighted, self.ridge)
        else:
            solve = backend.solver(weighted @ weighted.mT * self.lift + self.ridge)

        second_order, excursion = fused(_predicted)(
            self._direction(solve, ease, self.force)[2], inverse, products
        )
        sums = (
            backend.over_sides(xp.max, excursion),
            backend.over_sides(xp.sum, products),
            backend.over_sides(xp.sum, second_order),
        )
        goal, trust = fused(_centring)(*sums, _CAREFUL_CENTRING * self.careful, 2.0 * self.cap.shape[1])
        aim = fused(_aim)(goal, trust, second_order, self.slack)
        dx, moved, da = self._direction(solve, ease, self.force + aim[0, ...] - aim[1, ...])
        relative, rise, fall = fused(_corrected)(da, inverse, aim, self.price)
        step = _TO_BOUNDARY / xp.maximum(backend.over_sides(xp.max, fall), _TO_BOUNDARY)
        if not all(is_live):
            step = step * backend.asarray([[float(flag)] for flag in is_live])
        self.slack, self.price = fused(_stepped)(self.slack, self.price, relative, rise, step)
        self.x, self.violation = self.x + step * dx, self.violation - step * moved

    def _direction(
        self, solve: Callable[[Array], Array], ease: Array, force: Array
    ) -> tuple[Array, Array, Array]:
        """The steps in x, in the violation (negated), and in `a`."""
        pushed = force * ease
        dx = solve(self.residual + self._combine(self._gathered(pushed)))
        moved = self._spread(self._scores(dx))
        da = pushed - moved * ease
        for _ in range(_REFINEMENTS * self.careful):
            more = solve(self.residual + self._combine(self._gathered(da)) - self.penalised * dx)
            change = self._spread(self._scores(more))
            dx, moved, da = dx + more, moved + change, da - change * ease
        return dx, moved, da

    def _scores(self, x: Array) -> Array:
        return (x[:, None, :] @ self.A)[:, 0, :] if self.shared is None else x @ self.shared

    def _combine(self, beta: Array) -> Array:
        return (self.A @ beta[:, :, None])[:, :, 0] if self.shared is None else beta @ self.shared.T

    def _spread(self, rows: Array) -> Array:
        return self.backend.xp.concat([rows, -rows], axis=1) if self.edge else rows

    def _gathered(self, variables: Array) -> Array:
        return variables[:, : self.m] - variables[:, self.m :] if self.edge else variables


def _ratios(backend: Backend, price: Array, slack: Array, sides: Array) -> tuple[Array, Array, Array]:
    return price / slack, sides / slack, price * slack


def _ease(backend: Backend, lower: Array, upper: Array, soft: Array) -> Array:
    return 1.0 / (lower + upper + soft)


def _predicted(backend: Backend, da: Array, inverse: Array, products: Array) -> tuple[Array, Array]:
    """The predictor aims at zero: a slack moves by `relative` of itself, its price by `−1 − relative`."""
    relative = da * inverse
    return products * relative * (1.0 + relative), backend.xp.abs(relative + 0.5)


def _centring(
    backend: Backend, excursion: Array, total: Array, second: Array, least: float, count: float
) -> tuple[Array, Array]:
    """The product to aim at, and how far to trust the second-order term of a full predictor step."""
    xp = backend.xp
    reach = 1.0 / xp.maximum(0.5 + excursion, 1.0)
    kept = 1.0 - reach * (1.0 + reach * second / (total + TINY))
    return xp.maximum(kept * kept * kept, least) * total / count, xp.sqrt(reach)


def _aim(backend: Backend, goal: Array, trust: Array, second_order: Array, slack: Array) -> Array:
    return (goal + trust * second_order) / slack


def _corrected(
    backend: Backend, da: Array, inverse: Array, aim: Array, price: Array
) -> tuple[Array, Array, Array]:
    """How each slack and price changes relative to itself, and the greater fall of the two."""
    relative = da * inverse
    rise = aim / price - 1.0 - relative
    return relative, rise, -backend.xp.minimum(relative, rise)


def _stepped(
    backend: Backend, slack: Array, price: Array, relative: Array, rise: Array, step: Array
) -> tuple[Array, Array]:
    return slack * (1.0 + step * relative), price * (1.0 + step * rise)


def _qr_solver(backend: Backend, weighted: Array, ridge: Array) -> Callable[[Array], Array]:
    """Solves with `weighted weightedᵀ + ridge` without forming it, which would square its condition."""
    xp = backend.xp
    rows = xp.concat([weighted.mT, xp.broadcast_to(ridge, (weighted.shape[0], *ridge.shape))], axis=1)
    root = backend.root_inverse(rows)
    return lambda right: (root @ (root.mT @ right[:, :, None]))[:, :, 0]
