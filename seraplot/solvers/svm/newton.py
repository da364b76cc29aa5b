"""Block update: the clipped update inside a proximal loop, with Newton steps on the free rows.

Each round maximises the dual less `‖β − β₀‖² / 2σ`. Its primal is smooth and piecewise quadratic in
(w, b), and only rows strictly inside their box enter its Hessian (the semismooth Newton augmented
Lagrangian method). A step is two products with X and a system as large as the free rows or the columns.
"""

from collections.abc import Callable, Iterator

from seraplot.backend.base import Array
from seraplot.backend.matrix import Matrix
from seraplot.solvers.searches import TINY, conjugate_gradients, line_search
from seraplot.solvers.svm.block import Block, Point

# A round ends when a step promises less than this share of how far β has moved in it.
_ROUND_ACCURACY, _ROUND_STEPS = 0.25, 30
_DIRECT_SIZE = {False: 1000, True: 300}  # keyed by sparsity; larger systems go to conjugate gradients
_CG_LIMIT = {False: 300, True: 40}  # keyed by Backend.accelerated, which runs every loop to its end
_UPDATED_ENTRIES, _UPDATED_SHARE = 2**18, 0.15
_LAST_ROUND = 0.8  # the share of `tol` that the last round may leave
_LINE_TRIALS = {False: 25, True: 8}


def newton_steps(block: Block, start: Point, width: float, tol: float) -> Iterator[Point]:
    """The point after each Newton step. At first, rows within about `width` of a kink are free."""
    backend, xp, X = block.backend, block.backend.xp, block.X
    w, b, anchor = start.w, start.b, start.beta
    box, residuals = block.cost, block.residuals(w, b)
    # Scaled by the box, a row with weight 2 acts as two rows.
    sharpness, steps, sums, summed_beta = 1.0 / width, 0, None, None
    while sharpness * width < 1e16:
        sigma = sharpness * box
        values = anchor + sigma * residuals
        beta = block.clipped(values, sigma)
        sums, summed_beta = _combined(block, beta, sums, summed_beta), beta
        gw, gb = w - block.v - sums, -(block.s + xp.sum(beta)) * float(block.has_intercept)
        centred, loss, moved = gw - gb * block.mean, block.loss(residuals), beta - anchor
        box_gap = loss - block.own_terms(beta, residuals)
        free = (beta > block.lo) & (beta < block.hi)
        ease = sigma if block.soft is None else sigma / (1.0 + sigma * block.soft)
        weights = ease * backend.floats(free & (beta != 0.0) if block.edge else free)
        dw, db = _direction(block, weights, gw, gb, sharpness)
        slope = gw @ dw + gb * db
        missing = 0.5 * (centred @ centred) + xp.abs(gb) / sharpness
        scalars = block.primal(w, b, loss), box_gap, missing, -slope, (moved / sigma) @ moved
        primal, box_gap, missing, promise, movement = backend.read(*scalars).tolist()
        yield Point(w, b, beta, primal, box_gap + missing)

        change = X.scores(dw) + db
        offset, length, push = (w - block.v) @ dw - block.s * db, dw @ dw, sigma * change

        def derivatives(step: Array) -> tuple[Array, Array]:
            trial = block.clipped(values - step * push, sigma)  # noqa: B023
            inside = (trial > block.lo) & (trial < block.hi) & (trial != 0.0)
            bend = (ease * change * backend.floats(inside)) @ change  # noqa: B023
            return offset + step * length - trial @ change, length + bend  # noqa: B023

        step = line_search(backend, derivatives, slope, _LINE_TRIALS[backend.accelerated], backend.is_done)
        w, b, residuals = w + step * dw, b + step * db, residuals - step * change
        steps += 1
        # Once this round's own solution would meet the goal, it is solved out: a new round would set it back.
        is_last = box_gap + promise <= _LAST_ROUND * tol * max(primal, block.floor)
        if (promise <= _ROUND_ACCURACY * movement and not is_last) or steps >= _ROUND_STEPS:
            anchor = block.clipped(values - step * push, sigma)
            sharpness *= 2.5 if steps <= 3 else 1.4 if steps <= 8 else 1.0  # the easier the round, the bolder
            steps = 0


def _combined(block: Block, beta: Array, sums: Array, earlier: Array) -> Array:
    """`Xᵀβ`, given the `sums` for an `earlier` β. Most rows rest at their bounds from step to step."""
    backend, X = block.backend, block.X
    if sums is None or backend.accelerated or X.stored < _UPDATED_ENTRIES:
        return X.combine(beta)
    rows = backend.where_true(beta != earlier)
    if rows.shape[0] > _UPDATED_SHARE * X.n_rows:
        return X.combine(beta)
    return sums + X.take(rows).combine(backend.xp.take(beta, rows) - backend.xp.take(earlier, rows))


def _direction(block: Block, weights: Array, gw: Array, gb: Array, sharpness: float) -> tuple[Array, Array]:
    """Solve with `I + Fᵀ diag(weights) F` on the free rows F; centring them eliminates the intercept."""
    backend, xp, F = block.backend, block.backend.xp, block.X
    if not backend.accelerated:
        rows = backend.where_true(weights > 0.0)
        if not rows.shape[0]:
            dw = gb * block.mean - gw
            return dw, -gb / (sharpness * xp.max(block.cost)) - dw @ block.mean
        F, weights = F.take(rows), xp.take(weights, rows)
    m, p = F.n_rows, F.n_columns
    mass = xp.sum(weights) + TINY
    mean = F.combine(weights) / mass if block.has_intercept else block.mean
    right = gb * mean - gw
    if backend.accelerated or min(m, p) > _DIRECT_SIZE[F.is_sparse]:

        def product(dw: Array) -> Array:
            return dw + F.combine(weights * (F.scores(dw) - mean @ dw))

        precondition, limit = _preconditioner(block, F, weights, mean), _CG_LIMIT[backend.accelerated]
        dw = conjugate_gradients(backend, product, precondition, right, 0.02, limit, backend.is_done)
    elif p <= m:
        dw = backend.solver(_hessian(F, weights, mean))(right[None, :])[0, :]
    else:  # the Woodbury identity
        system = F.astype(xp.float64).row_gram(mean) + backend.eye(m) / weights
        z = backend.solver(system[None, ...])((F.scores(right) - mean @ right)[None, :])[0, :]
        dw = right - (F.combine(z) - mean * xp.sum(z))
    return dw, -gb / mass - mean @ dw


def _preconditioner(block: Block, F: Matrix, weights: Array, mean: Array) -> Callable[[Array], Array]:
    """Inverts the system's diagonal and its heavy corner."""
    backend, xp, second = block.backend, block.backend.xp, F.combine_squares(weights)
    gain = 1.0 / (1.0 + xp.maximum(second - xp.sum(weights) * mean * mean, 1e-12 * second))
    if (heavy := block.heavy) is None:
        return lambda g: gain * g
    columns = block.heavy_copy if backend.accelerated else F.columns(heavy)
    corner = backend.inverse(_hessian(columns, weights, xp.take(mean, heavy)))[0, ...]
    return lambda g: backend.put(gain * g, heavy, corner @ xp.take(g, heavy))


def _hessian(F: Matrix, weights: Array, mean: Array) -> Array:
    return (F.scatter(weights, mean) + F.backend.eye(F.n_columns))[None, ...]
