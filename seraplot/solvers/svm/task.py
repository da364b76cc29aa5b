"""What an SVM solver is asked, and what it reports after each iteration."""

import math
from dataclasses import dataclass

import numpy as np

from seraplot.backend.base import Array
from seraplot.backend.matrix import Matrix
from seraplot.data.dataset import Dataset
from seraplot.objectives.losses import Piecewise
from seraplot.solvers.problem import Baseline, Model, Problem, choose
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

    def flat(self, data: Dataset) -> "Progress":
        """The constant model, beside the dual point β = 0."""
        constant = self.constant.best(self.loss, self.problem.fit_intercept)
        return Progress(constant.model(data), self.problem.cost * constant.loss, np.zeros(data.n_outputs))

    def unsolved(self, progress: "Progress") -> np.ndarray:
        return self.relative(progress.objective, progress.dual) > self.tol

    def residual_size(self, output: int) -> float:
        """How far a typical score is from its target under the constant model."""
        if self.loss.classifies:
            return 1.0
        loss, mean = self.loss, float(self.constant.loss[output] / self.constant.weight)
        return max(mean / loss.cap, math.sqrt(2 * loss.softness * mean)) + loss.edge + TINY

    def _typical(self, output: int) -> float:
        """The size of a typical pull."""
        return (
            1.0 if self.loss.is_sharp else min(self.loss.cap, self.residual_size(output) / self.loss.softness)
        )

    def block(self, output: int, X: Matrix, t: Array, cost: Array) -> Block:
        """The block of these rows, as if there were no others."""
        xp, loss = X.backend.xp, self.loss
        soft, cap = None if loss.is_sharp else loss.softness / cost, loss.cap * cost
        if soft is not None:  # no row's loss at the optimum exceeds the constant model's objective
            cap = xp.minimum(
                cap, 2.0 * xp.sqrt(float(self.problem.cost * self.constant.loss[output] + TINY) / soft)
            )
        lo, hi = (xp.minimum(t * cap, 0.0), xp.maximum(t * cap, 0.0)) if loss.classifies else (-cap, cap)
        edge, floor, v = (
            0.0 if loss.classifies else loss.edge,
            float(self.problem.floor[output]),
            X.backend.zeros(X.n_columns),
        )
        return Block(
            X,
            t,
            lo,
            hi,
            self._typical(output) * cost,
            soft,
            loss.classifies,
            edge,
            self.problem.fit_intercept,
            floor,
            v,
        )


@dataclass(frozen=True)
class Progress:
    model: Model
    objective: np.ndarray  # (K,)
    dual: np.ndarray  # (K,), a lower bound on the optimum
    beta: Array = None  # (K, n), where it is in one place; it speeds up a warm start

    def improved(self, data: Dataset, model: Model, objective: np.ndarray, dual: np.ndarray) -> "Progress":
        """The better of each output's two models, and the higher of its two bounds."""
        best = choose(data, objective < self.objective, model, self.model)
        return Progress(best, np.fmin(objective, self.objective), np.fmax(dual, self.dual))


@dataclass(frozen=True)
class Warm:
    """An earlier fit to start from."""

    model: Model
    beta: Array  # or None
    growth: float  # of c since then
