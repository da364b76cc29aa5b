"""Losses of a score f against a target t, which is ±1 for a classifier.

A loss gives its value, its pull `−∂L/∂f` (the dual variable that a score implies) and its curvature.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from seraplot.backend.base import Array, Backend
from seraplot.objectives.penalty import soft_threshold


class Loss(ABC):
    classifies: bool
    is_quadratic = False

    @abstractmethod
    def value(self, backend: Backend, f: Array, t: Array) -> Array: ...

    @abstractmethod
    def pull(self, backend: Backend, f: Array, t: Array) -> Array: ...

    @abstractmethod
    def curvature(self, backend: Backend, f: Array, t: Array) -> Array: ...

    @property
    @abstractmethod
    def peak_curvature(self) -> Any: ...

    def constant(self, mean: Array) -> Array:
        """A score to give every row when the targets have this mean: the best one, or near it."""
        return mean

    @property
    def has_kinks(self) -> bool:
        """Whether the pull can jump, or rise over a stretch that is short beside the residuals."""
        return False

    def smoothed(self, backend: Backend, width: Array) -> "Loss":
        """The loss with each kink rounded over `width` (K, 1)."""
        return self

    def of_output(self, output: int) -> "Loss":
        """The loss of one output, where smoothing has made them differ."""
        return self


@dataclass(frozen=True)
class Logistic(Loss):
    """`log(1 + exp(−t f))`."""

    classifies = True
    peak_curvature = 0.25

    def constant(self, mean: Array) -> Array:
        return 2 * np.arctanh(np.clip(mean, -1 + 1e-12, 1 - 1e-12))

    def value(self, backend: Backend, f: Array, t: Array) -> Array:
        return backend.fused(_logistic_value)(f, t)

    def pull(self, backend: Backend, f: Array, t: Array) -> Array:
        return backend.fused(_logistic_pull)(f, t)

    def curvature(self, backend: Backend, f: Array, t: Array) -> Array:
        return backend.fused(_logistic_curvature)(f)


def _logistic_value(backend: Backend, f: Array, t: Array) -> Array:
    xp = backend.xp
    return xp.log1p(xp.exp(-xp.abs(f))) - xp.minimum(t * f, 0.0)


def _logistic_pull(backend: Backend, f: Array, t: Array) -> Array:
    return t / (1.0 + backend.xp.exp(t * f))


def _logistic_curvature(backend: Backend, f: Array) -> Array:
    odds = backend.xp.exp(-backend.xp.abs(f))
    return odds / ((1.0 + odds) * (1.0 + odds))


@dataclass(frozen=True)
class Piecewise(Loss):
    """`max (a z − softness a² / 2)` over `0 ≤ a ≤ cap`, of a row's excess z.

    The excess is `edge − t f` for a classifier and `|t − f| − edge` for a regressor. So the loss is
    zero, then quadratic up to `z = softness · cap`, then linear. Without softness it has a kink.
    `edge` and `softness` are numbers, or arrays (K, 1) once the loss has been smoothed.
    """

    classifies: bool
    edge: Any
    softness: Any
    cap: float

    @property
    def is_sharp(self) -> bool:
        return isinstance(self.softness, float) and self.softness == 0.0

    @property
    def has_kinks(self) -> bool:
        return self.is_sharp or (not self.classifies and self.cap < math.inf)

    @property
    def peak_curvature(self) -> Any:
        return 1.0 / self.softness

    def excess(self, backend: Backend, f: Array, t: Array) -> Array:
        return backend.fused(_margin_excess if self.classifies else _tube_excess)(f, t, self.edge)

    def value(self, backend: Backend, f: Array, t: Array) -> Array:
        if self.is_sharp:
            return backend.fused(_margin_value if self.classifies else _tube_value)(f, t, self.edge)
        return backend.fused(_soft_value)(self.excess(backend, f, t), self.softness, self.cap)

    def pull(self, backend: Backend, f: Array, t: Array) -> Array:
        if self.is_sharp:
            return backend.fused(_margin_step if self.classifies else _tube_step)(f, t, self.edge)
        pull = _margin_pull if self.classifies else _tube_pull
        return backend.fused(pull)(f, t, self.edge, self.softness, self.cap)

    def curvature(self, backend: Backend, f: Array, t: Array) -> Array:
        return backend.fused(_margin_curvature if self.classifies else _tube_curvature)(
            f, t, self.edge, self.softness, self.cap
        )

    def smoothed(self, backend: Backend, width: Array) -> Loss:
        # The rounded stretch is centred on the kink, so that it moves the optimum only to second order.
        xp = backend.xp
        if not self.has_kinks:
            return self
        if self.classifies:
            return replace(self, edge=self.edge + 0.5 * width, softness=width)
        inner = xp.maximum(self.edge - 0.5 * width, 0.0)
        softness = xp.maximum((self.edge - inner + 0.5 * width) / self.cap, self.softness)
        return replace(self, edge=inner, softness=softness)

    def of_output(self, output: int) -> Loss:
        if isinstance(self.softness, float):
            return self
        return replace(self, edge=self.edge[output, :], softness=self.softness[output, :])

    def conjugate(self, backend: Backend, pull: Array, t: Array) -> Array:
        """A row's term of the dual objective: the least that `L + pull · f` can be."""
        size = backend.xp.abs(pull)
        linear = self.edge * size if self.classifies else pull * t - self.edge * size
        return linear if self.is_sharp else linear - (0.5 * self.softness) * size * size

    def row_gap(self, backend: Backend, f: Array, t: Array, pull: Array) -> Array:
        """A row's share of the duality gap, which is zero where `pull` is the pull of its score."""
        if self.classifies and self.is_sharp:
            return backend.fused(_margin_gap)(f, t, pull, self.edge)
        return self.value(backend, f, t) + pull * f - self.conjugate(backend, pull, t)


@dataclass(frozen=True)
class Squared(Piecewise):
    """`(t − f)² / 2`, the one member of the family that needs no clipping."""

    classifies: bool = False
    edge: Any = 0.0
    softness: Any = 1.0
    cap: float = math.inf
    is_quadratic = True

    def value(self, backend: Backend, f: Array, t: Array) -> Array:
        return backend.fused(_half_square)(f, t)

    def pull(self, backend: Backend, f: Array, t: Array) -> Array:
        return t - f

    def curvature(self, backend: Backend, f: Array, t: Array) -> Array:
        return backend.xp.ones_like(f)


def _half_square(backend: Backend, f: Array, t: Array) -> Array:
    residual = t - f
    return 0.5 * residual * residual


def _margin_excess(backend: Backend, f: Array, t: Array, edge: Any) -> Array:
    return edge - t * f


def _tube_excess(backend: Backend, f: Array, t: Array, edge: Any) -> Array:
    return backend.xp.abs(t - f) - edge


def _margin_value(backend: Backend, f: Array, t: Array, edge: Any) -> Array:
    return backend.xp.maximum(_margin_excess(backend, f, t, edge), 0.0)


def _tube_value(backend: Backend, f: Array, t: Array, edge: Any) -> Array:
    return backend.xp.maximum(_tube_excess(backend, f, t, edge), 0.0)


def _margin_step(backend: Backend, f: Array, t: Array, edge: Any) -> Array:
    return t * backend.floats(t * f < edge)


def _tube_step(backend: Backend, f: Array, t: Array, edge: Any) -> Array:
    residual = t - f
    return backend.xp.copysign(backend.floats(backend.xp.abs(residual) > edge), residual)


def _margin_gap(backend: Backend, f: Array, t: Array, pull: Array, edge: Any) -> Array:
    excess = _margin_excess(backend, f, t, edge)
    return backend.xp.maximum(excess, 0.0) - t * pull * excess


def _soft_value(backend: Backend, excess: Array, softness: Any, cap: float) -> Array:
    stretch = backend.clip(excess / softness, 0.0, cap)
    return stretch * (excess - (0.5 * softness) * stretch)


def _margin_pull(backend: Backend, f: Array, t: Array, edge: Any, softness: Any, cap: float) -> Array:
    return t * backend.clip((edge - t * f) / softness, 0.0, cap)


def _tube_pull(backend: Backend, f: Array, t: Array, edge: Any, softness: Any, cap: float) -> Array:
    return backend.clip(soft_threshold(backend, t - f, edge) / softness, -cap, cap)


def _margin_curvature(backend: Backend, f: Array, t: Array, edge: Any, softness: Any, cap: float) -> Array:
    return _soft_curvature(backend, _margin_excess(backend, f, t, edge), softness, cap)


def _tube_curvature(backend: Backend, f: Array, t: Array, edge: Any, softness: Any, cap: float) -> Array:
    return _soft_curvature(backend, _tube_excess(backend, f, t, edge), softness, cap)


def _soft_curvature(backend: Backend, excess: Array, softness: Any, cap: float) -> Array:
    return backend.floats((excess >= 0.0) & (excess < softness * cap)) / softness


def classification_loss(name: str) -> Loss:
    return {
        "hinge": Piecewise(True, 1.0, 0.0, 1.0),
        "squared_hinge": Piecewise(True, 1.0, 0.5, math.inf),
        "log_loss": Logistic(),
        "modified_huber": Piecewise(True, 1.0, 0.5, 4.0),
    }[name]


def regression_loss(name: str, epsilon: float) -> Loss:
    epsilon = float(epsilon)
    return {
        "squared_error": Squared(),
        "huber": Piecewise(False, 0.0, 1.0, epsilon),
        "epsilon_insensitive": Piecewise(False, epsilon, 0.0, 1.0),
        "squared_epsilon_insensitive": Piecewise(False, epsilon, 0.5, math.inf),
    }[name]
