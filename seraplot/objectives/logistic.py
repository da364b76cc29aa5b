"""The logistic loss."""

from dataclasses import dataclass

import numpy as np

from seraplot.backend.base import Array, Backend
from seraplot.objectives.losses import Loss


@dataclass(frozen=True)
class Logistic(Loss):
    """`log(1 + exp(−t f))`."""

    classifies = True
    cap = 1.0
    peak_curvature = 0.25

    def constant(self, mean: np.ndarray) -> np.ndarray:
        return 2 * np.arctanh(np.clip(mean, -1 + 1e-15, 1 - 1e-15))

    def value(self, backend: Backend, f: Array, t: Array) -> Array:
        return backend.fused(_logistic_value)(f, t)

    def dual(self, backend: Backend, f: Array, t: Array) -> Array:
        return backend.fused(_logistic_dual)(f, t)

    def derivatives(self, backend: Backend, f: Array, t: Array) -> tuple[Array, Array]:
        return backend.fused(_logistic_derivatives)(f, t)

    def curvature(self, backend: Backend, f: Array, t: Array, u: Array) -> Array:
        return backend.fused(bernoulli_variance)(u)

    def conjugate(self, backend: Backend, u: Array, t: Array) -> Array:
        return backend.fused(_entropy)(u)


# The formulas, as functions that a backend can fuse into one kernel each.


def _logistic_value(backend: Backend, f: Array, t: Array) -> Array:
    xp = backend.xp
    return xp.log1p(xp.exp(-xp.abs(f))) - xp.minimum(t * f, 0.0)


def _logistic_dual(backend: Backend, f: Array, t: Array) -> Array:
    return t / (1.0 + backend.xp.exp(t * f))


def _logistic_derivatives(backend: Backend, f: Array, t: Array) -> tuple[Array, Array]:
    miss = 1.0 / (1.0 + backend.xp.exp(t * f))
    return t * miss, miss * (1.0 - miss)


def bernoulli_variance(backend: Backend, u: Array) -> Array:
    miss = backend.xp.abs(u)
    return miss * (1.0 - miss)


def _entropy(backend: Backend, u: Array) -> Array:
    xp = backend.xp
    a = backend.clip(xp.abs(u), 1e-300, 1.0 - 1e-16)  # the entropy is as good as zero at both ends
    return (a - 1.0) * xp.log1p(-a) - a * xp.log(a)
