"""Class probabilities (C, n) from scores (K, n). One-vs-rest probabilities are scaled to sum to 1."""

import math

from seraplot.backend.base import Array, Backend


def probabilities(backend: Backend, loss: str, scores: Array) -> Array:
    xp = backend.xp
    if loss == "log_loss":
        return xp.exp(log_probabilities(backend, loss, scores))
    own = 0.5 * backend.clip(_of_each_class(backend, scores), -1.0, 1.0) + 0.5
    own = own + xp.astype(xp.all(own == 0.0, axis=0), own.dtype)  # a row that no class claims is shared
    return own / xp.sum(own, axis=0)


def log_probabilities(backend: Backend, loss: str, scores: Array) -> Array:
    xp = backend.xp
    if loss != "log_loss":
        own = probabilities(backend, loss, scores)
        return xp.where(own > 0.0, xp.log(xp.where(own > 0.0, own, 1.0)), -math.inf)
    own = xp.minimum(_of_each_class(backend, scores), 0.0) - xp.log1p(xp.exp(-xp.abs(scores)))
    if scores.shape[0] == 1:
        return own
    own = own - xp.max(own, axis=0)
    return own - xp.log(xp.sum(xp.exp(own), axis=0))


def _of_each_class(backend: Backend, scores: Array) -> Array:
    return backend.xp.concat([-scores, scores]) if scores.shape[0] == 1 else scores
