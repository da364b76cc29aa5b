"""The metric that turns a gradient into a direction: the inverse of a full or diagonal Hessian."""

import functools

from seraplot.backend.base import Array, Backend
from seraplot.solvers.primal.curvature import Curvature
from seraplot.solvers.problem import Problem
from seraplot.solvers.searches import TINY

# Keeps round-off in the gradient from moving duplicated and constant columns far, where no penalty does.
_RIDGE = {True: 1e-6, False: 1e-12}  # keyed by single precision
_PENALISED_RIDGE = 1e-14


class Metric:
    """Acts on centred gradients, those of the model `w·(x − mean) + b`, in which w and b do not interact.

    `damping` (K, 1) adds that share of the diagonal, for a Hessian that is only known from a sample.
    A full metric is inverted for the `active` outputs alone, and does not move the others.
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
        self._extra = (ridge + damping) * spread + l2 if curvature.is_full else l2
        self.flat: Array = 0.0
        if not l2:  # a column that no row curves still gets a finite step, for the line search to shorten
            least = ridge * curvature.mass[:, None] * (self.mean * self.mean)
            self.flat = backend.floats(spread + least == 0.0)
            self._extra = self._extra + least + self.flat
        self.diagonal = spread + self._extra
        self.intercept_gain = float(problem.fit_intercept) / (
            curvature.mass + backend.floats(curvature.mass < TINY)
        )
        self._inverse: Array = None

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
        if self._inverse is None:
            self._inverse = self._invert()
        if self._inverse.shape[0] == 1:
            return centred @ self._inverse[0, ...]
        return (self._inverse @ centred[:, :, None])[:, :, 0]

    def product(self, dw: Array) -> Array:
        """The inverse of `solve`, for a full metric."""
        return (self.curvature.spread @ dw[:, :, None])[:, :, 0] + self._extra * dw

    def solve_on(self, free: Array, right: Array) -> Array:
        """`solve` for a full metric, on the coefficients where `free` is 1. The others stay at zero."""
        xp, scale = self.backend.xp, free / self.backend.xp.sqrt(self.diagonal)
        eye = self.backend.eye(scale.shape[1])
        system = xp.where(eye > 0.0, eye, self.curvature.spread * (scale[:, :, None] * scale[:, None, :]))
        return scale * self.backend.solver(system)(scale * right)

    def _invert(self) -> Array:
        backend, xp = self.backend, self.backend.xp
        count, p = self.diagonal.shape
        eye = backend.eye(p)

        def invert(outputs: slice) -> Array:
            if self._active is not None and not any(self._active[outputs]):
                return 0.0 * eye[None, ...]
            # Scaled to a unit diagonal, the factorisation does not depend on the columns' units.
            scale = 1.0 / xp.sqrt(self.diagonal[outputs, :])
            outer = scale[:, :, None] * scale[:, None, :]
            return (
                backend.inverse(xp.where(eye > 0.0, eye, self.curvature.spread[outputs, ...] * outer)) * outer
            )

        if count == 1 or backend.accelerated or p < 64:
            return invert(slice(None))
        return xp.concat(backend.map(invert, [slice(k, k + 1) for k in range(count)]))
