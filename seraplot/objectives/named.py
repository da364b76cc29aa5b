"""The losses by the names that the estimators give them."""

import functools
import math

from seraplot.objectives.logistic import Logistic
from seraplot.objectives.losses import Loss
from seraplot.objectives.piecewise import MarginLoss, PinballLoss, SquaredError, TubeLoss


@functools.cache
def classification_loss(name: str) -> Loss:
    return {
        "hinge": MarginLoss(smoothing=0.0, cap=1.0),
        "squared_hinge": MarginLoss(smoothing=0.5, cap=math.inf),
        "log_loss": Logistic(),
        "modified_huber": MarginLoss(smoothing=0.5, cap=4.0),
    }[name]


@functools.lru_cache(maxsize=16)
def regression_loss(name: str, epsilon: float, quantile: float = 0.5) -> Loss:
    epsilon = float(epsilon)
    return {
        "squared_error": SquaredError(),
        "quantile": PinballLoss(quantile=float(quantile)),
        "huber": TubeLoss(smoothing=1.0, cap=epsilon),
        "epsilon_insensitive": TubeLoss(epsilon=epsilon, smoothing=0.0, cap=1.0),
        "squared_epsilon_insensitive": TubeLoss(epsilon=epsilon, smoothing=0.5, cap=math.inf),
    }[name]
