"""Class probabilities (C, n) from scores (K, n). One-vs-rest probabilities are scaled to sum to 1."""

import math

from seraplot.backend.base import Array, Backend


def probabilities(backend: Backend, link: str, scores: Array) -> Array:
    """`link` is "softmax", or the name of the loss of each output."""
    xp = backend.xp
    if link != "modified_huber":
        return xp.exp(log_probabilities(backend, link, scores))
    own = label_probabilities(backend, link, _of_each_class(backend, scores))
    own = own + xp.astype(xp.all(own == 0.0, axis=0), own.dtype)  # a row that no class claims is shared
    return own / xp.sum(own, axis=0)


def log_probabilities(backend: Backend, link: str, scores: Array) -> Array:
    xp = backend.xp
    if link == "modified_huber":
        return _log(backend, probabilities(backend, link, scores))
    if scores.shape[0] == 1:
        return _log_sigmoid(backend, _of_each_class(backend, scores))
    own = scores if link == "softmax" else _log_sigmoid(backend, scores)
    own = own - xp.max(own, axis=0)
    return own - xp.log(xp.sum(xp.exp(own), axis=0))


def label_probabilities(backend: Backend, link: str, scores: Array) -> Array:
    """Each output's own, which need not sum to 1."""
    if link == "modified_huber":
        return 0.5 * backend.clip(scores, -1.0, 1.0) + 0.5
    return backend.xp.exp(_log_sigmoid(backend, scores))


def label_log_probabilities(backend: Backend, link: str, scores: Array) -> Array:
    if link == "modified_huber":
        return _log(backend, label_probabilities(backend, link, scores))
    return _log_sigmoid(backend, scores)


def _log(backend: Backend, values: Array) -> Array:
    xp = backend.xp
    return xp.where(values > 0.0, xp.log(xp.where(values > 0.0, values, 1.0)), -math.inf)


def _log_sigmoid(backend: Backend, scores: Array) -> Array:
    xp = backend.xp
    return xp.minimum(scores, 0.0) - xp.log1p(xp.exp(-xp.abs(scores)))


def _of_each_class(backend: Backend, scores: Array) -> Array:
    return backend.xp.concat([-scores, scores]) if scores.shape[0] == 1 else scores
