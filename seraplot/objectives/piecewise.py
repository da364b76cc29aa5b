"""Losses of quadratic and linear pieces, whose duals are a `DualBox`."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from seraplot.backend.base import Array, Backend
from seraplot.objectives.dual_box import DualBox
from seraplot.objectives.losses import Loss
from seraplot.objectives.penalty import soft_threshold


@dataclass(frozen=True, kw_only=True)
class Piecewise(Loss):
    """`max (a z − smoothing · a² / 2)` over `0 ≤ a ≤ cap`, where z is a row's violation.

    So the loss is zero, then quadratic up to `z = smoothing · cap`, then linear. Without smoothing it has
    a kink. Parameters are numbers, or arrays (K, 1) once the loss has been smoothed.
    """

    smoothing: Any
    cap: float

    @property
    def is_sharp(self) -> bool:
        return isinstance(self.smoothing, float) and self.smoothing == 0.0

    @property
    def is_unclipped(self) -> bool:
        return self.cap == math.inf

    @property
    def peak_curvature(self) -> Any:
        return 1.0 / self.smoothing

    @abstractmethod
    def violation(self, backend: Backend, f: Array, t: Array) -> Array: ...

    @abstractmethod
    def dual_box(self, backend: Backend, t: Array, costs: Array) -> DualBox:
        """The dual of rows whose losses count `costs` times."""

    def value(self, backend: Backend, f: Array, t: Array) -> Array:
        violation = self.violation(backend, f, t)
        if self.is_sharp:
            return backend.xp.maximum(violation, 0.0)
        return backend.fused(_smooth_value)(violation, self.smoothing, self.cap)

    def envelope(self, parameter: Array) -> Self:
        """The Moreau envelope. At `f − parameter · u` its dual variable is the proximal step from u."""
        return replace(self, smoothing=self.smoothing + parameter)


@dataclass(frozen=True, kw_only=True)
class MarginLoss(Piecewise):
    """The hinge and its smooth relatives: the violation is `margin − t f`."""

    margin: Any = 1.0
    classifies = True

    @property
    def has_kinks(self) -> bool:
        return self.is_sharp

    def violation(self, backend: Backend, f: Array, t: Array) -> Array:
        return backend.fused(_margin_violation)(f, t, self.margin)

    def dual(self, backend: Backend, f: Array, t: Array) -> Array:
        if self.is_sharp:
            return backend.fused(_margin_step)(f, t, self.margin)
        return backend.fused(_margin_dual)(f, t, self.margin, self.smoothing, self.cap)

    def derivatives(self, backend: Backend, f: Array, t: Array) -> tuple[Array, Array]:
        return backend.fused(_margin_derivatives)(f, t, self.margin, self.smoothing, self.cap)

    def conjugate(self, backend: Backend, u: Array, t: Array) -> Array:
        return u * t if self.is_sharp else backend.fused(_quadratic)(u, t, self.smoothing)

    def dual_box(self, backend: Backend, t: Array, costs: Array) -> DualBox:
        far, xp = t * (self.cap * costs), backend.xp
        smoothing = None if self.is_sharp else self.smoothing / costs
        return DualBox(
            t=t, lo=xp.minimum(far, 0.0), hi=xp.maximum(far, 0.0), epsilon=0.0, smoothing=smoothing
        )

    def smoothed(self, backend: Backend, width: Array) -> Loss:
        return replace(self, margin=self.margin + 0.5 * width, smoothing=width) if self.is_sharp else self


@dataclass(frozen=True, kw_only=True)
class TubeLoss(Piecewise):
    """The ε-insensitive loss and its smooth relatives: the violation is `|t − f| − epsilon`."""

    epsilon: Any = 0.0
    classifies = False

    @property
    def has_kinks(self) -> bool:
        return self.cap < math.inf

    def residual_size(self, mean_loss: np.ndarray) -> np.ndarray:
        return np.maximum(mean_loss / self.cap, np.sqrt(2 * self.smoothing * mean_loss)) + self.epsilon

    def violation(self, backend: Backend, f: Array, t: Array) -> Array:
        return backend.fused(_tube_violation)(f, t, self.epsilon)

    def dual(self, backend: Backend, f: Array, t: Array) -> Array:
        if self.is_sharp:
            return backend.fused(_tube_step)(f, t, self.epsilon)
        return backend.fused(_tube_dual)(f, t, self.epsilon, self.smoothing, self.cap)

    def derivatives(self, backend: Backend, f: Array, t: Array) -> tuple[Array, Array]:
        return backend.fused(_tube_derivatives)(f, t, self.epsilon, self.smoothing, self.cap)

    def conjugate(self, backend: Backend, u: Array, t: Array) -> Array:
        terms = u * t if self.is_sharp else backend.fused(_quadratic)(u, t, self.smoothing)
        return terms - self.epsilon * backend.xp.abs(u) if self.epsilon else terms

    def dual_box(self, backend: Backend, t: Array, costs: Array) -> DualBox:
        hi = self.cap * (costs + 0.0 * t)
        smoothing = None if self.is_sharp else self.smoothing / costs
        return DualBox(t=t, lo=-hi, hi=hi, epsilon=self.epsilon, smoothing=smoothing)

    def smoothed(self, backend: Backend, width: Array) -> Loss:
        if not self.has_kinks:
            return self
        inner = backend.xp.maximum(self.epsilon - 0.5 * width, 0.0)
        smoothing = backend.xp.maximum((self.epsilon - inner + 0.5 * width) / self.cap, self.smoothing)
        return replace(self, epsilon=inner, smoothing=smoothing)


@dataclass(frozen=True, kw_only=True)
class SquaredError(TubeLoss):
    """`(t − f)² / 2`, the one member of the family that needs no clipping."""

    smoothing: Any = 1.0
    cap: float = math.inf
    is_quadratic = True

    def value(self, backend: Backend, f: Array, t: Array) -> Array:
        return backend.fused(_half_square)(f, t)

    def dual(self, backend: Backend, f: Array, t: Array) -> Array:
        return t - f

    def derivatives(self, backend: Backend, f: Array, t: Array) -> tuple[Array, Array]:
        return t - f, 0.0 * f + 1.0

    def envelope(self, parameter: Array) -> Any:
        return TubeLoss(smoothing=1.0 + parameter, cap=math.inf)


@dataclass(frozen=True, kw_only=True)
class PinballLoss(Piecewise):
    """`max(q r, (q − 1) r)` of the residual `r = t − f`: the absolute error, with its box off centre."""

    quantile: float
    smoothing: Any = 0.0
    cap: float = 0.5  # half the box
    classifies = False

    @property
    def has_kinks(self) -> bool:
        return True

    def residual_size(self, mean_loss: np.ndarray) -> np.ndarray:
        """As for normal noise."""
        return mean_loss / (2 * (self.quantile * (1 - self.quantile)) ** 0.8 * 0.25**0.2)

    def violation(self, backend: Backend, f: Array, t: Array) -> Array:
        return backend.fused(_tube_violation)(f, t, 0.0)

    def value(self, backend: Backend, f: Array, t: Array) -> Array:
        return backend.fused(_quadratic)(self.dual(backend, f, t), t - f, self.smoothing)

    def dual(self, backend: Backend, f: Array, t: Array) -> Array:
        if self.is_sharp:
            return backend.fused(_pinball_step)(f, t, self.quantile)
        return self.projected(backend, (t - f) / self.smoothing, t)

    def derivatives(self, backend: Backend, f: Array, t: Array) -> tuple[Array, Array]:
        return backend.fused(_pinball_derivatives)(f, t, self.quantile, self.smoothing)

    def conjugate(self, backend: Backend, u: Array, t: Array) -> Array:
        return backend.fused(_quadratic)(u, t, self.smoothing)

    def projected(self, backend: Backend, u: Array, t: Array) -> Array:
        return backend.clip(u, self.quantile - 1.0, self.quantile)

    def room(self, backend: Backend, u: Array) -> Array:
        return backend.xp.minimum(self.quantile - u, u + (1.0 - self.quantile))

    def dual_box(self, backend: Backend, t: Array, costs: Array) -> DualBox:
        smoothing, costs = None if self.is_sharp else self.smoothing / costs, costs + 0.0 * t
        return DualBox(
            t=t, lo=(self.quantile - 1.0) * costs, hi=self.quantile * costs, epsilon=0.0, smoothing=smoothing
        )

    def smoothed(self, backend: Backend, width: Array) -> Loss:
        return replace(self, smoothing=width)


# The formulas, as functions that a backend can fuse into one kernel each.


def _half_square(backend: Backend, f: Array, t: Array) -> Array:
    residual = t - f
    return 0.5 * residual * residual


def _quadratic(backend: Backend, u: Array, t: Array, smoothing: Any) -> Array:
    return u * (t - (0.5 * smoothing) * u)


def _smooth_value(backend: Backend, violation: Array, smoothing: Any, cap: float) -> Array:
    a = backend.clip(violation / smoothing, 0.0, cap)
    return _quadratic(backend, a, violation, smoothing)


def _margin_violation(backend: Backend, f: Array, t: Array, margin: Any) -> Array:
    return margin - t * f


def _margin_step(backend: Backend, f: Array, t: Array, margin: Any) -> Array:
    return t * backend.floats(t * f < margin)


def _margin_dual(backend: Backend, f: Array, t: Array, margin: Any, smoothing: Any, cap: float) -> Array:
    return t * backend.clip((margin - t * f) / smoothing, 0.0, cap)


def _margin_derivatives(
    backend: Backend, f: Array, t: Array, margin: Any, smoothing: Any, cap: float
) -> tuple[Array, Array]:
    free = (margin - t * f) / smoothing
    a = backend.clip(free, 0.0, cap)
    return t * a, backend.xp.astype(a == free, a.dtype) / smoothing


def _tube_violation(backend: Backend, f: Array, t: Array, epsilon: Any) -> Array:
    return backend.xp.abs(t - f) - epsilon


def _tube_step(backend: Backend, f: Array, t: Array, epsilon: Any) -> Array:
    residual = t - f
    return backend.xp.copysign(backend.floats(backend.xp.abs(residual) > epsilon), residual)


def _tube_dual(backend: Backend, f: Array, t: Array, epsilon: Any, smoothing: Any, cap: float) -> Array:
    return backend.clip(soft_threshold(backend, t - f, epsilon) / smoothing, -cap, cap)


def _tube_derivatives(
    backend: Backend, f: Array, t: Array, epsilon: Any, smoothing: Any, cap: float
) -> tuple[Array, Array]:
    residual = t - f
    free = (backend.xp.abs(residual) - epsilon) / smoothing
    a = backend.clip(free, 0.0, cap)
    return backend.xp.copysign(a, residual), backend.xp.astype(a == free, a.dtype) / smoothing


def _pinball_step(backend: Backend, f: Array, t: Array, quantile: float) -> Array:
    return quantile - backend.floats(t < f)


def _pinball_derivatives(
    backend: Backend, f: Array, t: Array, quantile: float, smoothing: Any
) -> tuple[Array, Array]:
    free = (t - f) / smoothing
    u = backend.clip(free, quantile - 1.0, quantile)
    return u, backend.xp.astype(u == free, u.dtype) / smoothing
