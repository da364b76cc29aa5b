"""What an SVM solver is asked, and what it reports after each iteration."""

from dataclasses import dataclass

import numpy as np

from seraplot.backend.base import Array
from seraplot.backend.matrix import Matrix
from seraplot.objectives.losses import Piecewise
from seraplot.solvers.problem import Baseline, Model, Problem
from seraplot.solvers.searches import TINY
from seraplot.solvers.svm.block import Block


@dataclass(frozen=True)
class Task:
    problem: Problem
    loss: Piecewise  # the problem's
    constant: Baseline
    tol: float
    max_iter: int
    seed: int

    def relative(self, primal: np.ndarray, dual: np.ndarray) -> np.ndarray:
        return (primal - dual) / np.maximum(primal, self.problem.floor)

    def residual_size(self, output: int) -> float:
        """How far a typical score is from its target under the constant model."""
        if self.loss.classifies:
            return 1.0
        return float(self.constant.loss[output] / self.constant.weight + self.loss.edge + TINY)

    def block(self, output: int, X: Matrix, t: Array, cost: Array) -> Block:
        """The block of these rows, as if there were no others."""
        xp, classifies = X.backend.xp, self.loss.classifies
        lo, hi = (xp.minimum(t * cost, 0.0), xp.maximum(t * cost, 0.0)) if classifies else (-cost, cost)
        edge, floor = 0.0 if classifies else self.loss.edge, float(self.problem.floor[output])
        return Block(
            X, t, lo, hi, classifies, edge, self.problem.fit_intercept, floor, X.backend.zeros(X.n_columns)
        )


@dataclass(frozen=True)
class Progress:
    model: Model
    objective: np.ndarray  # (K,)
    gap: np.ndarray  # (K,), relative
    beta: Array = None  # (K, n), where it is in one place; it speeds up a warm start
    scale: Array = None  # (K,), what the gap is relative to


@dataclass(frozen=True)
class Warm:
    """An earlier fit to start from."""

    model: Model
    beta: Array  # or None
    growth: float  # of c since then
