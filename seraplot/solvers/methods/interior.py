"""A primal-dual interior-point method with Mehrotra's predictor and corrector, on a dense copy of the rows.

A step costs `n · p · min(n, p)` whatever the scale of the data, and 10 to 40 steps suffice. Every step has
the same shapes and no branch, so all outputs step as one stack. An L1 penalty is p more dual variables.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias, cast

import numpy as np

from seraplot.backend.base import TINY, Array, Backend
from seraplot.backend.matrix import Matrix
from seraplot.backend.memory import workspace
from seraplot.data.dataset import RowState
from seraplot.objectives.piecewise import Piecewise
from seraplot.solvers.feasibility import beyond_round_off
from seraplot.solvers.method import AIM, STEP_PASSES, Method, Progress, State, Step
from seraplot.solvers.methods.resident import resident_partition, row_costs
from seraplot.solvers.problem import EPS, Model, Problem

_LARGEST_SYSTEM = 4096
_TO_BOUNDARY, _FAR = 0.99, 10
# A solve takes about this many steps, which do this many multiplications while a pass reads one entry.
_USUAL_STEPS, _FLOPS_PER_PASS = 20, 50
# Refined steps keep the complementary products from falling faster than the residuals.
_REFINEMENTS, _REFINED_CENTRING = 2, 0.2
# A coefficient is headed for zero while its dual variable is this share of its box from both ends.
_INSIDE = 5e-3
# Beyond this, the rows' Gram matrix loses small columns beside large ones.
_KERNEL_STIFFNESS = 1e8

# From the residual and a push on each dual variable: the step in x, and how far it lowers each violation and
# each dual variable.
_Solve: TypeAlias = Callable[[Array, Array], tuple[Array, Array, Array]]


@dataclass(frozen=True)
class Interior(Method):
    """With `is_refined`, systems are solved by QR with iterative refinement, and lose half as many digits."""

    is_refined: bool = False
    name = "interior"

    def step(self, problem: Problem, start: Progress, goal: np.ndarray) -> Step:
        partition, passes = resident_partition(problem), 3 + 2 * _REFINEMENTS * self.is_refined
        point = Point(
            problem, start, partition.source.whole(), partition.targets(), row_costs(problem), self.is_refined
        )
        problem.work.passes += passes * point.approach(AIM * goal, -(-STEP_PASSES // passes))
        return Step(point.model(), point.state(), duals=RowState([point.duals()]))

    def entry_passes(self, problem: Problem) -> float:
        data = problem.data
        size = system_size(problem)
        flops = _USUAL_STEPS * (_terms_summed(problem) + size) * size**2
        return max(STEP_PASSES, flops / (_FLOPS_PER_PASS * (data.stored + 10 * data.n_rows)))

    def is_spent(self, problem: Problem, progress: Progress) -> np.ndarray | bool:
        return progress.state.get("is_exhausted", False)


def most_outputs(problem: Problem) -> int:
    """How many have room for a weighted copy of the rows each, beside a dense one."""
    data, size = problem.data, system_size(problem)
    n, p = data.n_rows, data.n_columns
    if not data.is_resident or size > _LARGEST_SYSTEM:
        return 0
    # Copies of the rows that become A; each output's weighted rows and system; vectors over its variables.
    of_output = 3 * (_terms_summed(problem) + 2 * size) * size + 50 * (2 * n + p)
    return int((0.7 * workspace() / 8 - 3 * n * p) / of_output)


def _suits_kernel(problem: Problem, n_rows: int, n_columns: int) -> bool:
    """Whether a step over the rows' Gram matrix, which is formed once, beats one over the columns'."""
    return problem.penalty.is_ridge and n_rows <= 1.8 * n_columns and problem.stiffness < _KERNEL_STIFFNESS


def system_size(problem: Problem) -> int:
    return min(problem.data.n_rows, problem.data.n_columns)


def _terms_summed(problem: Problem) -> int:
    """In each entry of a system. Under a smooth penalty, wide rows are first reduced to their own span."""
    data = problem.data
    return data.n_rows if problem.penalty.is_smooth else max(data.n_rows, data.n_columns)


class Point:
    """The iterate. Arrays are (K, ·), or (2, K, ·) for the two bounds of each dual variable.

    `x` is (w, the score of the mean row), and `A` the centred rows with a column of ones, transposed. Dual
    variables are `base + a` with `0 ≤ a ≤ cap`: one for each row, or two with `β = a₁ − a₂` if the loss has a
    tube, and then one for each coefficient under L1. `violation` is the primal term that each multiplies.

    Where `costs` are (K, m), X may hold each output's own m ≥ p rows, one after another, under a ridge.
    """

    def __init__(
        self, problem: Problem, start: Progress, X: Matrix, t: Array, costs: Array, is_refined: bool = False
    ) -> None:
        backend, xp, penalty = problem.backend, problem.backend.xp, problem.penalty
        self.problem, self.backend, self.is_refined, self.best = problem, backend, is_refined, start.objective
        self.costs, self.basis, self.mean = costs, None, backend.zeros(X.n_columns)
        if costs.ndim == 2 and costs.shape[1] == X.n_rows:  # the outputs share the rows, and their centre
            t, costs = t + 0.0 * costs, xp.sum(costs, axis=0)
        rows = xp.reshape(X.dense(), (*costs.shape, X.n_columns))
        if problem.fit_intercept:  # measured from the first row, a constant column becomes exactly zero
            first, rows = rows[..., :1, :], rows - rows[..., :1, :]
            rows -= (mean := (costs / xp.sum(costs, axis=-1, keepdims=True))[..., None, :] @ rows)
            self.mean = (first + mean)[..., 0, :]
        rows = rows.mT
        self.kernel = None
        if rows.ndim == 2 and not is_refined and _suits_kernel(problem, *rows.shape[::-1]):
            self.kernel = backend.gram(rows.mT)[None, ...] / penalty.curvature
            self._kernel_round_off = 1e-14 * xp.linalg.diagonal(self.kernel)
        elif penalty.is_smooth and rows.shape[-1] < rows.shape[-2]:
            # With no penalty, units mean nothing, and small columns must not be lost beside large ones.
            lengths = xp.sqrt(backend.dots(rows, rows))[:, None]
            units = 1.0 if penalty.is_ridge else xp.where(lengths > 0.0, lengths, 1.0)
            basis, rows = xp.linalg.qr(rows / units)
            self.basis, self.cobasis = basis / units, basis * units
        self.p, self.m = p, m = rows.shape[-2:]
        self.A = backend.zeros((*rows.shape[:-2], p + 1, m))
        self.A[..., :p, :], self.A[..., p, :] = rows, float(problem.fit_intercept)
        self.curvature = backend.asarray([penalty.curvature] * p + [0.0])
        self.sides = backend.asarray([[[1.0]], [[-1.0]]])
        self.ridge = self.curvature[None, :]
        if not (problem.fit_intercept and penalty.is_strongly_convex):  # an empty column must not be singular
            self.ridge = self.ridge + backend.floats(backend.dots(self.A, self.A) + self.curvature == 0.0)
        offset = self._set_variables(t)

        if "x" in start.state:
            self.x, self.violation = start.state["x"], start.state["violation"]
            self.slack, self.multiplier = (
                xp.stack([start.state[f"{end}_{name}"] for end in ("lower", "upper")])
                for name in ("slack", "multiplier")
            )
            return
        w = start.model.w if self.basis is None else start.model.w @ self.cobasis
        self.x = xp.concat([w, (start.model.b + backend.dots(start.model.w, self.mean))[:, None]], axis=1)
        self.violation = offset - self._spread(self.x)
        self._centre(is_warm=self.A.ndim == 3 or "width" in start.state)

    def _set_variables(self, t: Array) -> Array:
        """Sets their boxes, and returns their violations at `x = 0`."""
        problem, backend, xp = self.problem, self.backend, self.backend.xp
        box = cast(Piecewise, problem.loss).dual_box(backend, t, self.costs)
        lo, hi, self.has_tube, self.smoothing = box.lo, box.hi, bool(box.epsilon), None
        if box.smoothing is not None:  # no row's loss at the optimum exceeds the objective of any model
            limit = 2.0 * xp.sqrt(backend.asarray(problem.scale(self.best)[:, None]) / box.smoothing)
            lo, hi = xp.maximum(lo, -limit), xp.minimum(hi, limit)
        smoothing = 0.0 * t + (0.0 if box.smoothing is None else box.smoothing)
        parts = [(lo, hi - lo, smoothing, t)]
        if self.has_tube:
            parts = [(0.0 * t, hi, smoothing, t - box.epsilon), (0.0 * t, -lo, smoothing, -t - box.epsilon)]
        self.of_rows = len(parts) * self.m
        if not problem.penalty.is_smooth:
            zeros, threshold = backend.zeros((t.shape[0], self.p)), problem.penalty.threshold
            parts.append((zeros - threshold, zeros + 2.0 * threshold, zeros, zeros))
        self.base, self.cap, smoothing, offset = (
            self._joined(list(field)) for field in zip(*parts, strict=True)
        )
        self.smoothing = None if box.smoothing is None else smoothing
        return offset

    def _centre(self, is_warm: bool) -> None:
        """Put each dual variable on the central path, for a barrier about a typical row's loss."""
        backend, xp, rows = self.backend, self.backend.xp, slice(0, self.of_rows)
        typical = xp.mean(xp.abs(self.violation[:, rows]), axis=1, keepdims=True)
        barrier = (
            (100.0 if self.is_refined else 1.0 if is_warm else 3.0)
            * typical
            * xp.mean(self.cap[:, rows], axis=1, keepdims=True)
        )
        barrier = barrier + backend.asarray(EPS[False] * self.problem.floor[:, None] / self.m)
        tilt = self.violation * self.cap / (2.0 * barrier)
        near = self.cap / (1.0 + xp.abs(tilt) + xp.hypot(tilt, 0.0 * tilt + 1.0))
        self.slack = xp.where(self.sides * tilt > 0.0, self.cap - near, near)
        self.multiplier = barrier / self.slack

    def approach(self, goal: np.ndarray, most_steps: int) -> int:
        """Step until every output is estimated to be within its goal. Returns the number of steps."""
        is_going, steps = np.ones(len(goal), bool), 0  # the last point was not proven, so one step is due
        self._linearise()
        # The gap is about the sum of the products, so it is not worth measuring while that is far larger.
        far = _FAR * goal * self.problem.scale(self.best)
        while is_going.any() and steps < most_steps:
            self._advance(is_going)
            duals, steps = self._linearise(), steps + 1
            products = self.backend.to_host(self.total)[:, 0]
            if steps == most_steps or not (products > far)[is_going].all():
                is_going = self._measure(duals, products, goal)
                far = _FAR * goal * self.scale
        return steps

    def _linearise(self) -> Array:
        """Sets what a step starts from, and returns the dual variables."""
        backend = self.backend
        duals, self.force = self.base + self.slack[0, ...], self.violation
        self.residual = self._gathered(duals) - self.curvature * self.x
        if self.smoothing is not None:
            self.force = self.violation - self.smoothing * duals
        ratio, self.inverse, self.products = backend.fused(_ratios)(self.multiplier, self.slack, self.sides)
        smoothing = 0.0 if self.smoothing is None else self.smoothing
        self.theta = backend.fused(_theta)(ratio[0, ...], ratio[1, ...], smoothing)  # the barrier's inverse
        self.total = backend.over_sides(backend.xp.sum, self.products)
        return duals

    def _measure(self, duals: Array, products: np.ndarray, goal: np.ndarray) -> np.ndarray:
        """Which outputs are estimated to be short of the goal, and have room for another step."""
        problem, backend, xp, dots, p = self.problem, self.backend, self.backend.xp, self.backend.dots, self.p
        losses, paid = self._losses(self.violation), self._terms(duals, self.violation)
        objective, residual = losses + 0.5 * dots(self.curvature * self.x, self.x), self.residual[:, :p]
        if not problem.penalty.is_strongly_convex:
            beta = self._of_rows(duals)
            residual = residual if self.basis is None else residual @ self.cobasis.T
            residual = beyond_round_off(problem, residual, dots(beta / self.costs, beta))
        gap = losses - paid + problem.penalty.residual_cost(backend, residual, objective)
        if not problem.penalty.is_smooth:
            cost = self._cost_of(self._with_zeros(self.x), losses)
            # While the zeros would cost more than the goal and the rest of the gap, the model keeps them out.
            allowed = backend.asarray(goal) * xp.maximum(objective, backend.asarray(problem.floor))
            self.affordable, gap = xp.maximum(gap, allowed), gap + cost
            self.has_zeros = cost <= self.affordable
        objective, gap, imbalance = backend.read(objective, gap, self.residual[:, p])
        self.scale = scale = problem.scale(np.fmin(objective, self.best))
        # The certificate will balance the duals, which costs little while the imbalance is small beside them.
        gap = gap + abs(imbalance) * 1e-2 * problem.residual_size(scale)
        self.bound = objective - gap  # an estimate
        self.is_exhausted = ~(np.isfinite(gap) & (products > 1e-2 * EPS[False] * scale))
        return (gap > goal * scale) & ~self.is_exhausted

    def _advance(self, is_going: np.ndarray) -> None:
        backend, xp, fused = self.backend, self.backend.xp, self.backend.fused
        theta, inverse, products = self.theta, self.inverse, self.products
        self._before = self.slack, self.total
        solve = self._solver(theta)
        second_order, excursion = fused(_predicted)(
            self._direction(solve, theta, self.force)[2], inverse, products
        )
        sums = (
            backend.over_sides(xp.max, excursion),
            self.total,
            backend.over_sides(xp.sum, second_order),
        )
        target, trust = fused(_centring)(*sums, _REFINED_CENTRING * self.is_refined, 2.0 * self.cap.shape[1])
        aim = fused(_aim)(target, trust, second_order, self.slack)
        dx, moved, da = self._direction(solve, theta, self.force + aim[0, ...] - aim[1, ...])
        relative, rise = fused(_corrected)(da, inverse, aim, self.multiplier)
        reach = _TO_BOUNDARY if is_going.all() else backend.asarray(_TO_BOUNDARY * is_going[:, None])
        # The dual variables and the model each go as far as their own bounds allow.
        dual_step, step = (
            fused(_step_length)(backend.over_sides(xp.min, own), reach) for own in (relative, rise)
        )
        if self.is_refined:
            dual_step = step = xp.minimum(dual_step, step)
        self.slack, self.multiplier = fused(_stepped)(
            self.slack, self.multiplier, relative, rise, dual_step, step
        )
        self.x, self.violation = self.x + step * dx, self.violation - step * moved

    def model(self) -> Model:
        x = self.x if self.problem.penalty.is_smooth else self._sparse_point()
        w = 1.0 * x[:, : self.p] if self.basis is None else x[:, : self.p] @ self.basis.T
        return Model(w, x[:, self.p] - self.backend.dots(w, self.mean))

    def duals(self) -> Array:
        return self._of_rows(self.base + self.slack[0, ...]) / self.costs

    def are_vanishing(self) -> Array:
        """The rows whose duals fell at all with the barrier in the last step (Tapia's indicator)."""
        xp, (slack, total) = self.backend.xp, self._before
        now, before = (xp.abs(self._of_rows(self.base + own[0, ...])) for own in (self.slack, slack))
        return now <= before * (self.total / total) ** 0.1

    def state(self) -> State:
        state = {"x": self.x, "violation": self.violation, "is_exhausted": self.is_exhausted}
        for side, end in enumerate(("lower", "upper")):
            state |= {f"{end}_slack": self.slack[side, ...], f"{end}_multiplier": self.multiplier[side, ...]}
        return state

    def _is_zero(self) -> Array:
        slack = self.slack[..., self.of_rows :]
        return self.backend.xp.minimum(slack[0, ...], slack[1, ...]) > _INSIDE * self.cap[:, self.of_rows :]

    def _with_zeros(self, x: Array) -> Array:
        return self._joined([self.backend.xp.where(self._is_zero(), 0.0, x[:, : self.p]), x[:, self.p :]])

    def _cost_of(self, x: Array, losses: Array) -> Array:
        """Of moving to x from the iterate, which has these losses."""
        return self.backend.xp.maximum(self._losses(self.violation + self._spread(self.x - x)) - losses, 0.0)

    def _sparse_point(self) -> Array:
        """The iterate with exact zeros, for each output where they are affordable."""
        xp, x, is_affordable = self.backend.xp, self._with_zeros(self.x), self.has_zeros
        if not bool(xp.all(is_affordable)):  # the other coefficients can put the rows back on their kinks
            theta = self.theta
            lost = (self._spread(self.x - x) * theta)[:, : self.of_rows]
            repaired = self._with_zeros(
                x + self._solver(theta)(self._of_rows(lost) @ self.A.T, 0.0 * theta)[0]
            )
            x = xp.where(is_affordable[:, None], x, repaired)
            is_affordable = self._cost_of(x, self._losses(self.violation)) <= self.affordable
        return xp.where(is_affordable[:, None], x, self.x)

    def _losses(self, violation: Array) -> Array:
        """The rows' losses and any L1 penalty: the most that the variables' terms can be."""
        backend, base, cap = self.backend, self.base, self.cap
        if self.smoothing is None:
            return backend.dots(cap, backend.xp.maximum(violation, 0.0)) + backend.dots(base, violation)
        return self._terms(backend.clip(violation / (self.smoothing + TINY), base, base + cap), violation)

    def _terms(self, duals: Array, violation: Array) -> Array:
        return self.backend.dots(
            duals, violation if self.smoothing is None else violation - 0.5 * self.smoothing * duals
        )

    def _solver(self, theta: Array) -> _Solve:
        """Of the normal equations, where `theta` is the inverse of the barrier's diagonal."""
        backend, xp, m = self.backend, self.backend.xp, self.m
        weights = theta[:, :m] + theta[:, m : 2 * m] if self.has_tube else theta[:, :m]
        ridge = self.ridge if self.problem.penalty.is_smooth else self.ridge + self._padded(theta)
        if self.kernel is not None:
            return self._solver_by_kernel(theta, weights)
        if m < self.p:
            return self._solver_over_rows(theta, weights, ridge[:, : self.p])
        weighted = self.A * xp.sqrt(weights)[:, None, :]
        if self.basis is not None and not self.problem.penalty.is_ridge:
            # Dependent rows leave directions of round-off in the basis, which nothing else would hold.
            ridge = ridge + 1e-14 * xp.max(backend.dots(weighted, weighted), axis=1, keepdims=True)
        inverse = self._inverse(weighted, ridge)

        def solve(residual: Array, pushed: Array) -> tuple[Array, Array, Array]:
            moved = self._spread(dx := inverse(residual + self._gathered(pushed)))
            return dx, moved, moved * theta

        return solve

    def _solver_by_kernel(self, theta: Array, weights: Array) -> _Solve:
        """For the moves of the rows' duals, under a ridge. Only the diagonal differs between steps."""
        backend, xp, A, p, ridge = (
            self.backend,
            self.backend.xp,
            self.A[: self.p, :],
            self.p,
            self.problem.penalty.curvature,
        )
        inverse = backend.solver(backend.with_diagonal(self.kernel, 1.0 / weights + self._kernel_round_off))
        of_ones = inverse(0.0 * weights + 1.0)
        share = float(self.problem.fit_intercept) / xp.sum(of_ones, axis=1, keepdims=True)

        def solve(residual: Array, pushed: Array) -> tuple[Array, Array, Array]:
            pushed = self._of_rows(pushed)
            move = inverse(pushed / weights - residual[:, :p] @ A / ridge)
            db = share * (residual[:, p:] + xp.sum(move, axis=1, keepdims=True))
            move = move - db * of_ones
            dx = xp.concat([(residual[:, :p] + move @ A.T) / ridge, db], axis=1)
            return dx, self._spread(dx), self._spread(dx, (pushed - move) / weights) * theta

        return solve

    def _solver_over_rows(self, theta: Array, weights: Array, ridge: Array) -> _Solve:
        """The same by Woodbury's identity, with the intercept eliminated: one unknown for each row."""
        xp, A, p = self.backend.xp, self.A[: self.p, :], self.p
        inverse = self._inverse(A.T / xp.sqrt(ridge)[:, None, :], 1.0 / weights)
        of_ones = inverse(0.0 * weights + 1.0)
        share = float(self.problem.fit_intercept) / xp.sum(of_ones, axis=1, keepdims=True)

        def solve(residual: Array, pushed: Array) -> tuple[Array, Array, Array]:
            right = residual + self._gathered(pushed)
            dw, db, pull = right[:, :p] / ridge, 0.0 * right[:, p:], 0.0 * weights
            for _ in range(1 + _REFINEMENTS):  # the first round cancels most digits of dw
                more = inverse(dw @ A + db - pull / weights)
                shift = share * (right[:, p:] - xp.sum(pull + more, axis=1, keepdims=True))
                more = more + shift * of_ones
                dw, db, pull = dw - more @ A.T / ridge, db + shift, pull + more
            dx = xp.concat([dw, db], axis=1)
            # Taken from the scores of dx, the rows' steps would have its round-off times their weights.
            return dx, self._spread(dx), self._spread(dx, pull / weights) * theta

        return solve

    def _inverse(self, weighted: Array, diagonal: Array) -> Callable[[Array], Array]:
        """Of `weighted @ weighted.mT` with `diagonal` added."""
        backend, xp = self.backend, self.backend.xp
        if not self.is_refined:
            gram = backend.gram(weighted)
            return backend.solver(backend.with_diagonal(gram, diagonal + 1e-14 * xp.linalg.diagonal(gram)))
        eye = backend.eye(diagonal.shape[1])
        least = 1e-24 if self.problem.penalty.strength else 1e-16  # duplicated columns need more
        diagonal = xp.sqrt(diagonal + least * backend.dots(weighted, weighted))
        root = backend.root_inverse(xp.concat([weighted.mT, eye * diagonal[:, None, :]], axis=1))
        return lambda right: (root @ (root.mT @ right[:, :, None]))[:, :, 0]

    def _direction(self, solve: _Solve, theta: Array, force: Array) -> tuple[Array, Array, Array]:
        """The steps in x, in the violation (negated), and in `a`."""
        pushed = force * theta
        dx, moved, pulled = solve(self.residual, pushed)
        da = pushed - pulled
        for _ in range(_REFINEMENTS * self.is_refined):
            more, change, pulled = solve(self.residual - self.curvature * dx, da)
            dx, moved, da = dx + more, moved + change, da - pulled
        return dx, moved, da

    def _spread(self, x: Array, scores: Array = None) -> Array:
        """How far x lowers each variable's violation."""
        scores = _times(x, self.A) if scores is None else scores
        parts = [scores, -scores] if self.has_tube else [scores]
        return self._joined(parts if self.problem.penalty.is_smooth else [*parts, x[:, : self.p]])

    def _gathered(self, variables: Array) -> Array:
        """The transpose of `_spread`."""
        of_rows = _times(self._of_rows(variables), self.A.mT)
        return of_rows if self.problem.penalty.is_smooth else of_rows + self._padded(variables)

    def _of_rows(self, variables: Array) -> Array:
        m = self.m
        return variables[:, :m] - variables[:, m : 2 * m] if self.has_tube else variables[:, :m]

    def _padded(self, variables: Array) -> Array:
        """The coefficients' variables, with a zero for the intercept."""
        return self._joined([variables[:, self.of_rows :], 0.0 * variables[:, :1]])

    def _joined(self, parts: list[Array]) -> Array:
        return parts[0] if len(parts) == 1 else self.backend.xp.concat(parts, axis=1)


def _times(vectors: Array, matrices: Array) -> Array:
    """Each output's vector times the shared matrix, or times its own."""
    return vectors @ matrices if matrices.ndim == 2 else (vectors[:, None, :] @ matrices)[:, 0, :]


def _ratios(backend: Backend, multiplier: Array, slack: Array, sides: Array) -> tuple[Array, Array, Array]:
    return multiplier / slack, sides / slack, multiplier * slack


def _theta(backend: Backend, lower: Array, upper: Array, smoothing: Array) -> Array:
    return 1.0 / (lower + upper + smoothing)


def _predicted(backend: Backend, da: Array, inverse: Array, products: Array) -> tuple[Array, Array]:
    """The predictor aims at zero: a slack moves by `relative`, and its multiplier by `−1 − relative`."""
    relative = da * inverse
    return products * relative * (1.0 + relative), backend.xp.abs(relative + 0.5)


def _centring(
    backend: Backend, excursion: Array, total: Array, second: Array, least: float, count: float
) -> tuple[Array, Array]:
    """The product to aim at, and how far to trust the second-order term of a full predictor step."""
    xp = backend.xp
    step = 1.0 / xp.maximum(0.5 + excursion, 1.0)
    kept = 1.0 - step * (1.0 + step * second / (total + TINY))
    return xp.maximum(kept * kept * kept, least) * total / count, xp.sqrt(step)


def _aim(backend: Backend, target: Array, trust: Array, second_order: Array, slack: Array) -> Array:
    return (target + trust * second_order) / slack


def _corrected(
    backend: Backend, da: Array, inverse: Array, aim: Array, multiplier: Array
) -> tuple[Array, Array]:
    """How each slack and multiplier changes relative to itself."""
    relative = da * inverse
    return relative, aim / multiplier - 1.0 - relative


def _step_length(backend: Backend, least: Array, reach: Array) -> Array:
    return reach / backend.xp.maximum(-least, _TO_BOUNDARY)


def _stepped(
    backend: Backend,
    slack: Array,
    multiplier: Array,
    relative: Array,
    rise: Array,
    dual_step: Array,
    step: Array,
) -> tuple[Array, Array]:
    return slack * (1.0 + dual_step * relative), multiplier * (1.0 + step * rise)
