"""The metric that turns a gradient into a direction: the inverse of a full or diagonal Hessian."""

import functools
from collections.abc import Callable
from typing import Any

from seraplot.backend.base import Array, Backend
from seraplot.solvers.primal.curvature import Curvature
from seraplot.solvers.problem import Problem
from seraplot.solvers.searches import TINY

# Keeps round-off in the gradient from moving duplicated and constant columns far, where no penalty does.
_RIDGE = {True: 1e-6, False: 1e-12}  # keyed by single precision
_PENALISED_RIDGE = 1e-14
# From here a CPU keeps a factor for each output, which costs a third of an inverse.
_FACTORISED_COLUMNS = 128


class Metric:
    """Acts on centred gradients, those of the model `w·(x − mean) + b`, in which w and b do not interact.

    `damping` adds that share of the diagonal, for a Hessian or a gradient that is known from a sample.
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
        ridge = _PENALISED_RIDGE if l2 else _RIDGE[single]
        self._extra = (ridge * curvature.is_full + damping) * spread + l2
        self.flat: Array = 0.0
        if not l2:  # a column that no row curves still gets a finite step, for the line search to shorten
            least = ridge * curvature.mass[:, None] * (self.mean * self.mean)
            self.flat = backend.floats(spread + least == 0.0)
            self._extra = self._extra + least + self.flat
        self.diagonal = spread + self._extra
        self.intercept_gain = float(problem.fit_intercept) / (
            curvature.mass + backend.floats(curvature.mass < TINY)
        )
        self._solve: Callable[[Array], Array] | None = None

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
            return centred / self.diagonal
        if self._solve is None:
            self._solve = self._factorised()
        return self._solve(centred)

    def product(self, dw: Array) -> Array:
        """The inverse of `solve`, for a full metric."""
        return (self.curvature.spread @ dw[:, :, None])[:, :, 0] + self._extra * dw

    def solve_on(self, free: Array, right: Array) -> Array:
        """`solve` for a full metric, on the coefficients where `free` is 1. The others stay at zero."""
        (matrices, scale), eye = self._scaled(slice(None)), self.backend.eye(right.shape[1])
        system = self.backend.xp.where(eye > 0.0, eye, matrices * (free[:, :, None] * free[:, None, :]))
        return free * scale * self.backend.solver(system)(scale * right)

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
