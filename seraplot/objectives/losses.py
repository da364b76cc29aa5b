"""Losses of a score f against a target t, which is ±1 for a classifier.

A loss gives its value, its curvature, the dual variable `−∂L/∂f` that a score implies, and the box and
the conjugate of that variable. Every loss is convex and has an infimum of zero.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from seraplot.backend.base import Array, Backend
from seraplot.backend.cpu import CPU


class Loss(ABC):
    classifies: bool
    cap: float  # the size of a dual variable at the end of its box
    is_quadratic = False
    # Whether a row has one loss of all its scores, so that the outputs share one objective.
    is_joint = False

    @abstractmethod
    def value(self, backend: Backend, f: Array, t: Array) -> Array: ...

    @abstractmethod
    def dual(self, backend: Backend, f: Array, t: Array) -> Array:
        """`−∂L/∂f`."""

    @abstractmethod
    def derivatives(self, backend: Backend, f: Array, t: Array) -> tuple[Array, Array]:
        """`−∂L/∂f` and `∂²L/∂f²`, for a loss that has both."""

    @abstractmethod
    def conjugate(self, backend: Backend, u: Array, t: Array) -> Array:
        """A row's term of the dual objective, `min over f of L + u f`, for u in the box."""

    @property
    @abstractmethod
    def peak_curvature(self) -> Any: ...

    def value_and_dual(self, backend: Backend, f: Array, t: Array) -> tuple[Array, Array]:
        return self.value(backend, f, t), self.dual(backend, f, t)

    def curvature(self, backend: Backend, f: Array, t: Array, u: Array) -> Array:
        """`∂²L/∂f²`, where the dual variables are u."""
        return self.derivatives(backend, f, t)[1]

    def pooled(self, backend: Backend, values: Array) -> Array:
        """Terms (K,) of the outputs, as the sum for each objective."""
        return backend.xp.sum(values, axis=0, keepdims=True) if self.is_joint else values

    def flat(self, backend: Backend, values: Array) -> Array:
        """Values (K, p) with one row for each objective."""
        return backend.xp.reshape(values, (1, -1)) if self.is_joint else values

    def of_constant(self, intercept: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """A classifier's mean loss when every row scores `intercept`, and the targets have this mean."""
        values = self.value(CPU, intercept, np.array([[1.0], [-1.0]]))
        return (np.array([1 + mean, 1 - mean]) / 2 * values).sum(axis=0)

    def projected(self, backend: Backend, u: Array, t: Array) -> Array:
        """The nearest dual variables in the box."""
        if self.classifies:
            return backend.fused(_one_sided)(u, t, self.cap)
        return backend.clip(u, -self.cap, self.cap) if self.cap < math.inf else u

    def room(self, backend: Backend, u: Array) -> Array:
        """How far each dual variable can move both ways without leaving the box or changing sign."""
        return backend.fused(_room)(u, self.cap)

    def constant(self, mean: np.ndarray) -> np.ndarray:
        """A score to give every row when the targets have this mean: the best one, or near it."""
        return mean

    def residual_size(self, mean_loss: np.ndarray) -> np.ndarray:
        """How far a typical score is from its target."""
        return np.ones_like(mean_loss)

    @property
    def has_kinks(self) -> bool:
        """Whether the derivative can jump, or rise over a stretch that is short beside the residuals."""
        return False

    @property
    def is_unclipped(self) -> bool:
        """Whether no row with a loss has its dual variable at an end of the box."""
        return True

    def smoothed(self, backend: Backend, width: Array) -> "Loss":
        """The loss with each kink rounded over `width` (K, 1), to either side of it alike."""
        return self


def _one_sided(backend: Backend, u: Array, t: Array, cap: float) -> Array:
    return t * backend.clip(t * u, 0.0, cap)


def _room(backend: Backend, u: Array, cap: float) -> Array:
    size = backend.xp.abs(u)
    return backend.xp.minimum(size, cap - size)
