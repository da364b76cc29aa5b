"""The metric that turns a gradient into a direction: the inverse of a full or diagonal Hessian."""

import functools
from collections.abc import Callable
from typing import Any

from seraplot.backend.base import Array, Backend
from seraplot.solvers.primal.curvature import Curvature
from seraplot.solvers.problem import Problem
from seraplot.solvers.searches import TINY

# Keeps round-off in the gradient from moving duplicated and constant columns far. float32 needs the
# larger one where no penalty holds them.
_RIDGE, _SINGLE_RIDGE = 1e-14, 1e-6
# From here a CPU keeps a factor for each output, which costs a third of an inverse.
_FACTORISED_COLUMNS = 128


class Metric:
    """Acts on centred gradients, those of the model `w·(x − mean) + b`, in which w and b do not interact.

    `damping` adds that share of the diagonal, for steps that know the Hessian or the gradient from few rows.
    It hides the flattest directions, so a damped metric must not judge the distance to the optimum.
    A full metric need only be right for the `active` outputs.
    """

    def __init__(
        self,
        backend: Backend,
        curvature: Curvature,
        problem: Problem,
        single: bool,
        damping: Array = 0.0,
        active: list[bool] | None = None,
    ) -> None:
        self.backend, self.curvature, self.mean = backend, curvature, curvature.mean
        self._active = active
        spread = curvature.diagonal(backend)
        l2 = problem.penalty.l2
        ridge = _SINGLE_RIDGE if single and not l2 else _RIDGE
        self._ridge: Array = ridge * spread if curvature.is_full else 0.0
        self._extra = self._ridge + damping * spread + l2
        self.flat: Array = 0.0
        if not l2:  # a column that no row curves still gets a finite step, for the line search to shorten
            least = ridge * curvature.mass[:, None] * (self.mean * self.mean)
            self.flat = backend.floats(spread + least == 0.0)
            self._extra = self._extra + backend.xp.maximum(least - spread, 0.0) + self.flat
        self.diagonal = spread + self._extra
        self.intercept_gain = float(problem.fit_intercept) / (
            curvature.mass + backend.floats(curvature.mass < TINY)
        )
        self._solve: Callable[[Array], Array] | None = None
        self._corner = None
        if curvature.heavy is not None:
            self._corner = Metric(backend, curvature.of_heavy(backend), problem, single)
            self._ridge = backend.put(0.0 * spread, curvature.heavy, self._corner._ridge)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_solve": None}  # a worker factorises for itself

    @functools.cached_property
    def dimension(self) -> float:
        """How many coefficients the data decides, and not the penalty. A smaller batch is mostly noise."""
        xp = self.backend.xp
        return 1 + float(xp.max(xp.sum(self.curvature.diagonal(self.backend) / self.diagonal, axis=1)))

    def centre(self, gw: Array, gb: Array) -> Array:
        """The centred gradient in w."""
        return gw - (self.mean.T * gb).T

    def intercept_step(self, dw: Array, gb: Array) -> Array:
        """The step in b that goes with the step `dw`, where both are to be subtracted."""
        return gb * self.intercept_gain - self.backend.dots(dw, self.mean)

    def solve(self, centred: Array) -> Array:
        if not self.curvature.is_full:
            return (
                centred / self.diagonal
                if self._corner is None
                else self._cornered(self._corner.solve, centred)
            )
        if self._solve is None:
            self._solve = self._factorised()
        return self._solve(centred)

    def product(self, dw: Array) -> Array:
        """The inverse of `solve`, for a full metric."""
        return (self.curvature.spread @ dw[:, :, None])[:, :, 0] + self._extra * dw

    def solver_on(self, free: Array) -> Callable[[Array], Array]:
        """`solve` on the coefficients where `free` (K, p) is 1, for right sides that are zero elsewhere."""
        backend = self.backend
        if self._corner is not None:
            return functools.partial(
                self._cornered, self._corner.solver_on(backend.select(free, self.curvature.heavy))
            )
        if not self.curvature.is_full:
            return self.solve
        (matrices, scale), eye = self._scaled(slice(None)), backend.eye(free.shape[1])
        solve = backend.solver(
            backend.xp.where(eye > 0.0, eye, matrices * (free[:, :, None] * free[:, None, :]))
        )
        return lambda right: free * scale * solve(scale * right)

    def unresolved(self, solve: Callable[[Array], Array], centred: Array) -> Array:
        """The part of a gradient along directions flatter than the ridge, whose step `solve` understates."""
        return self._ridge * solve(self._ridge * solve(centred))

    def _cornered(self, solve_corner: Callable[[Array], Array], right: Array) -> Array:
        backend, heavy = self.backend, self.curvature.heavy
        return backend.put(right / self.diagonal, heavy, solve_corner(backend.select(right, heavy)))

    def _scaled(self, outputs: slice) -> tuple[Array, Array]:
        """The matrices scaled to a unit diagonal, which frees them of the columns' units, and that scale."""
        xp, eye = self.backend.xp, self.backend.eye(self.diagonal.shape[1])
        scale = 1.0 / xp.sqrt(self.diagonal[outputs, :])
        return xp.where(
            eye > 0.0, eye, self.curvature.spread[outputs, ...] * (scale[:, :, None] * scale[:, None, :])
        ), scale

    def _factorised(self) -> Callable[[Array], Array]:
        backend, (count, p) = self.backend, self.diagonal.shape
        if count == 1 or backend.accelerated or p < _FACTORISED_COLUMNS:
            matrices, scale = self._scaled(slice(None))
            inverse = backend.inverse(matrices) * (scale[:, :, None] * scale[:, None, :])
            return lambda right: (
                right @ inverse[0, ...] if count == 1 else (inverse @ right[:, :, None])[:, :, 0]
            )

        def factorise(k: int) -> Callable[[Array], Array]:
            if self._active is not None and not self._active[k]:
                return lambda right: 0.0 * right
            matrix, scale = self._scaled(slice(k, k + 1))
            solve = backend.solver(matrix)
            return lambda right: scale * solve(scale * right)

        solvers = backend.map(factorise, range(count))
        return lambda right: backend.xp.concat(
            [solve(right[k : k + 1, :]) for k, solve in enumerate(solvers)]
        )
