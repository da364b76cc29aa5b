"""An approximate inverse Hessian: full, or diagonal with a dense block."""

import functools
from collections.abc import Callable
from typing import Any

from seraplot.backend.base import TINY, Array, Backend
from seraplot.backend.memory import workspace
from seraplot.data.dataset import Dataset
from seraplot.objectives.penalty import Penalty
from seraplot.solvers.moments import Moments

# A full Hessian is used while the scatter matrix and its factor cost a fraction of a second,
_FULL_COLUMNS = {False: 1024, True: 4096}  # keyed by Backend.accelerated
# and one scatter matrix takes this many multiplications for each stored entry: the time of a few passes.
_FLOPS_PER_ENTRY = 150
# A sample of m rows misjudges a Hessian by about sqrt(p / m).
_ROWS_PER_COLUMN, _LEAST_ROWS = 24, 1500
# An L1 step factorises many times, and the more so when rows are few.
LASSO_COLUMNS = 200
# Keeps round-off in the gradient from moving duplicated and constant columns far. float32 needs the
# larger one where the penalty has no curvature to hold them, and on a GPU, whose Hessians are float32 too.
_RIDGE, _SINGLE_RIDGE = 1e-14, 1e-6


def suits_full_hessian(data: Dataset, penalty: Penalty) -> bool:
    """Whether a full Hessian for each output is affordable, and beats more passes with a diagonal one."""
    accelerated, p = data.accelerated, data.n_columns
    if not penalty.is_smooth and p > max(LASSO_COLUMNS, data.n_rows / 2):
        return False
    work = min(_LEAST_ROWS, max(data.n_rows, p)) * p * p
    if data.is_sparse and not accelerated and work > max(_FLOPS_PER_ENTRY * data.stored, 2**24):
        return False
    # Up to eight float64 copies of the stack exist while it is scaled, masked and inverted.
    return p <= _FULL_COLUMNS[accelerated] and 64 * data.n_outputs * p * p <= workspace() * 0.7


def is_small_lasso(data: Dataset, penalty: Penalty) -> bool:
    """Whether an L1 step is solved on the exact Hessian."""
    return not penalty.is_smooth and data.n_columns <= LASSO_COLUMNS


def hessian_rows(data: Dataset) -> int:
    """How many rows a full Hessian is estimated from: fewer where it would cost many passes."""
    p = data.n_columns
    rows = max(_LEAST_ROWS, 3 * p, min(_ROWS_PER_COLUMN * p, _FLOPS_PER_ENTRY * data.stored // (2 * p * p)))
    rows = max(rows, 2 * data.n_rows // (p + 32))  # which takes a tenth of the time of a pass
    return int(rows * (8 if data.accelerated else 1))


class Preconditioner:
    """Acts on centred gradients, those of the model `w·(x − mean) + b`, in which w and b do not interact.

    `curvature`, a number or (K, p), is added to the diagonal of the moments.
    """

    def __init__(
        self, data: Dataset, moments: Moments, penalty: Penalty, fit_intercept: bool, curvature: Array
    ) -> None:
        backend, xp = data.backend, data.backend.xp
        self.backend, self.moments, self.mean = backend, moments, moments.mean
        scatter = moments.diagonal(backend)
        ridge = (
            _SINGLE_RIDGE
            if data.is_single and (data.accelerated or not penalty.is_strongly_convex)
            else _RIDGE
        )
        self.ridge = ridge * scatter
        if not penalty.is_strongly_convex:
            # A diagonal scatter is a difference of sums, so it cannot tell a constant column from round-off.
            least = (
                (ridge if moments.is_full else _SINGLE_RIDGE)
                * moments.weight[:, None]
                * (self.mean * self.mean)
            )
            self.ridge = self.ridge + xp.maximum(least - scatter, 0.0)
            # A column that no row curves still gets a finite step, for the line search to shorten.
            # Under L1 no search lengthens one, so it must be long enough to move a weak penalty.
            flat = min(penalty.threshold**2, 1.0) or 1.0
            self.ridge = self.ridge + flat * backend.floats(scatter + self.ridge == 0.0)
        self._added = self.ridge + curvature
        self.intercept_step = backend.fused(_intercept_step)(moments.weight, float(fit_intercept))
        self._block = None
        if moments.heavy is not None:
            own = backend.select(0.0 * scatter + curvature, moments.heavy)
            self._block = Preconditioner(data, moments.of_heavy(backend), penalty, fit_intercept, own)
            self.ridge = backend.put(self.ridge, moments.heavy, self._block.ridge)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "solve"}  # a worker factorises

    @functools.cached_property
    def diagonal(self) -> Array:
        return self.moments.diagonal(self.backend) + self._added

    def centred(self, gw: Array, gb: Array) -> Array:
        """The centred gradient in w."""
        return gw - (self.mean.T * gb).T

    def intercept_move(self, dw: Array, gb: Array) -> Array:
        """The move in b that goes with the move `dw`, where `gb` is the descent direction in b."""
        return self.backend.fused(_intercept_move)(gb, self.intercept_step, self.backend.dots(dw, self.mean))

    @functools.cached_property
    def solve(self) -> Callable[[Array], Array]:
        if self.moments.is_full:
            return self.backend.reusable_solver(self._matrices)
        return self._diagonal_solver(self._block.solve if self._block else None)

    def solver_on(self, free: Array) -> Callable[[Array], Array]:
        """`solve` on the coefficients where `free` (K, p) is 1, for right sides that are zero elsewhere."""
        backend = self.backend
        if not self.moments.is_full:
            block = self._block.solver_on(backend.select(free, self.moments.heavy)) if self._block else None
            return self._diagonal_solver(block)
        if (
            free.shape[0] == 1
            and 0 < (places := backend.where_true(free[0, :] > 0.0)).shape[0] < free.shape[1]
        ):
            block = backend.select(backend.take_rows(self._matrices[0, ...], places), places)
            solve = backend.reusable_solver(block[None, ...])
            return lambda right: backend.put(0.0 * right, places, solve(backend.select(right, places)))
        kept = free[:, :, None] * free[:, None, :]
        return backend.reusable_solver(self._matrices * backend.xp.maximum(kept, backend.eye(free.shape[1])))

    def solver_with(self, added: Array) -> Callable[[Array], Array]:
        """`solve` for full moments, with `added` (K, p) on the diagonal."""
        return self.backend.reusable_solver(
            self.backend.with_diagonal(self.moments.scatter, self._added + added)
        )

    def product(self, dw: Array) -> Array:
        """The inverse of `solve`, for full moments."""
        return (self._matrices @ dw[:, :, None])[:, :, 0]

    @functools.cached_property
    def _matrices(self) -> Array:
        return self.backend.with_diagonal(self.moments.scatter, self._added)

    def _diagonal_solver(self, solve_block: Callable[[Array], Array] | None) -> Callable[[Array], Array]:
        backend, heavy, diagonal = self.backend, self.moments.heavy, self.diagonal
        if solve_block is None:
            return lambda right: right / diagonal
        return lambda right: backend.put(right / diagonal, heavy, solve_block(backend.select(right, heavy)))


def _intercept_step(backend: Backend, weight: Array, is_free: float) -> Array:
    return is_free / (weight + backend.floats(weight < TINY))


def _intercept_move(_: Backend, gb: Array, step: Array, of_mean: Array) -> Array:
    return gb * step - of_mean
