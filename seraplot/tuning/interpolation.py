"""Solutions between two on the path, proven without a pass. docs/maths.md derives the gap.

The optimum is concave in the penalty's strength, so the chord of two bounds is a bound. The loss is convex
in the model, so the chord of two losses is at least that of the mixed model.
"""

import math
from dataclasses import dataclass

import numpy as np

from seraplot.objectives.penalty import Penalty
from seraplot.solvers.driver import Status
from seraplot.solvers.problem import Model, Problem

# The path has levelled off once the penalty's term grows by no higher a power of 1 / strength.
_LEVEL_POWER = 0.25


@dataclass(frozen=True, kw_only=True)
class Solution:
    """Of a fold's mean loss with `penalty`. Vectors have an entry for each objective."""

    model: Model
    penalty: Penalty
    objective: np.ndarray  # no less than the model's
    gap: np.ndarray
    status: Status


def between(
    problem: Problem, strong: Solution, weak: Solution, penalty: Penalty, tol: float
) -> Solution | None:
    """The mix of the two models for `penalty`, if that is proven to `tol`."""
    backend, least = problem.backend, weak.penalty.strength
    share = (penalty.strength - least) / (strong.penalty.strength - least)
    ends = (share, strong), (1 - share, weak)
    model = Model(*(sum(part * getattr(end.model, name) for part, end in ends) for name in "wb"))
    terms = penalty.value(backend, model.w) - sum(
        part * end.penalty.value(backend, end.model.w) for part, end in ends
    )
    rise = backend.to_host(problem.loss.pooled(backend, terms))
    objective = rise + sum(part * end.objective for part, end in ends)
    left = rise + sum(part * end.gap * problem.scale(end.objective) for part, end in ends)
    if not ((gap := abs(left) / problem.scale(objective)) <= tol).all():
        return None
    return Solution(model=model, penalty=penalty, objective=objective, gap=gap, status=Status.PROVEN)


def has_levelled(problem: Problem, strong: Solution, weak: Solution) -> bool:
    """Whether the model has all but stopped growing, so that weaker values may lie on one line."""
    backend, least = problem.backend, weak.penalty.strength
    before, after = backend.read(*(weak.penalty.value(backend, end.model.w) for end in (strong, weak))).sum(
        axis=1
    )
    return bool(0 < after < before * math.pow(strong.penalty.strength / least, _LEVEL_POWER))
