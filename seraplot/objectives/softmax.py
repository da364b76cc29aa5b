"""The multinomial logistic loss, `log Σ exp(fₖ) − f_y`, of all the scores of a row.

Targets are +1 for a row's class and −1 for the others. The dual variables are `e − p`, where e marks the
row's class and p is any distribution over the classes.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from seraplot.backend.base import TINY, Array, Backend
from seraplot.objectives.logistic import bernoulli_variance
from seraplot.objectives.losses import Loss

# Scores count as no further than this below a row's highest: subnormal numbers make products crawl.
_LOWEST = -60.0


@dataclass(frozen=True)
class Softmax(Loss):
    """Values and conjugates are (1, n). Curvatures are the diagonal of a row's Hessian."""

    classifies = True
    cap = 1.0
    peak_curvature = 0.25
    is_joint = True

    def constant(self, mean: np.ndarray) -> np.ndarray:
        logs = np.log(np.maximum(1 + mean, 1e-15))
        return logs - logs.mean()

    def of_constant(self, intercept: np.ndarray, mean: np.ndarray) -> np.ndarray:
        return np.array([(1 + mean) / 2 @ (logsumexp(intercept) - intercept)])

    def value_and_dual(self, backend: Backend, f: Array, t: Array) -> tuple[Array, Array]:
        xp = backend.xp
        powers, own = backend.fused(_powers)(f, t, xp.max(f, axis=0, keepdims=True))
        total = xp.sum(powers, axis=0, keepdims=True)
        value = xp.log(total) - xp.sum(own, axis=0, keepdims=True)
        del own
        return value, backend.fused(_dual)(powers, t, 1.0 / total)

    def value(self, backend: Backend, f: Array, t: Array) -> Array:
        return self.value_and_dual(backend, f, t)[0]

    def dual(self, backend: Backend, f: Array, t: Array) -> Array:
        return self.value_and_dual(backend, f, t)[1]

    def derivatives(self, backend: Backend, f: Array, t: Array) -> tuple[Array, Array]:
        return (u := self.dual(backend, f, t)), self.curvature(backend, f, t, u)

    def curvature(self, backend: Backend, f: Array, t: Array, u: Array) -> Array:
        return backend.fused(bernoulli_variance)(u)

    def probabilities(self, backend: Backend, u: Array, t: Array) -> Array:
        """The p of dual variables, cut off at zero."""
        return backend.fused(_probabilities)(u, t)

    def hessian_product(self, backend: Backend, p: Array, change: Array) -> Array:
        """How far the dual variables fall, to first order, when the scores move by `change`."""
        return p * (change - backend.xp.sum(p * change, axis=0, keepdims=True))

    def moved(self, backend: Backend, u: Array, t: Array, change: Array) -> Array:
        """The dual variables after that move, in the box."""
        fall = self.hessian_product(backend, self.probabilities(backend, u, t), change)
        return self.projected(backend, u - fall, t)

    def conjugate(self, backend: Backend, u: Array, t: Array) -> Array:
        return -backend.xp.sum(backend.fused(_negative_entropy)(u, t), axis=0, keepdims=True)

    def projected(self, backend: Backend, u: Array, t: Array) -> Array:
        p = self.probabilities(backend, u, t)
        return backend.fused(_dual)(p, t, 1.0 / backend.xp.sum(p, axis=0, keepdims=True))


def _powers(backend: Backend, f: Array, t: Array, highest: Array) -> tuple[Array, Array]:
    below = f - highest
    return backend.xp.exp(backend.xp.maximum(below, _LOWEST)), backend.xp.maximum(t, 0.0) * below


def _dual(backend: Backend, powers: Array, t: Array, factor: Array) -> Array:
    return backend.xp.maximum(t, 0.0) - powers * factor


def _probabilities(backend: Backend, u: Array, t: Array) -> Array:
    return backend.xp.maximum(backend.xp.maximum(t, 0.0) - u, 0.0)


def _negative_entropy(backend: Backend, u: Array, t: Array) -> Array:
    p = _probabilities(backend, u, t)
    return p * backend.xp.log(p + TINY)
