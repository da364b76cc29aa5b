"""What the driver and a method say to each other."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

import numpy as np

from seraplot.data.dataset import RowState
from seraplot.solvers.certificate import Bound
from seraplot.solvers.duals import Duals
from seraplot.solvers.problem import Model, Problem

# A step starts nothing new after this many passes over X, so that it ends within about a hundred.
STEP_PASSES = 80
# A method's own estimate of the gap may be off, so it aims at this share of the goal.
AIM = 0.7

# What a method carries between steps: numbers, arrays with outputs on their first axis, and row state (K, n).
# A checkpoint stores it, so a step may depend on nothing else.
State: TypeAlias = dict[str, Any]
# Raise this when an entry changes its meaning. An older checkpoint then resumes from its best model.
STATE_REVISION = 1
# These entries pass to the next method: dual variables, and how far off the scores may be.
HANDED_OVER = ("duals", "width")


@dataclass(frozen=True, kw_only=True)
class Progress:
    """Where some outputs stand. Vectors have an entry for each objective, on the host."""

    best: Model
    objective: np.ndarray  # of `best`
    bound: Bound  # the highest so far
    model: Model  # the last that was offered, or `best` when a method starts
    value: np.ndarray  # the objective of `model`
    state: State
    scores: RowState | None = field(default=None, repr=False)  # of `model`, if they are at hand
    duals: Duals | None = field(default=None, repr=False)  # that gave the bound, if the driver keeps them

    @property
    def best_scores(self) -> RowState | None:
        return self.scores if self.model is self.best else None


@dataclass(frozen=True)
class Step:
    """A model, with dual variables for the certificate or the bound of a relaxed problem, if any.

    With neither, an `estimate` of the absolute gap shows the driver that the method makes headway.
    """

    model: Model
    state: State
    duals: Duals | None = None
    bound: Bound | None = None
    estimate: np.ndarray | None = None


class Method(ABC):
    name: ClassVar[str]
    # Whether it only suits a fit that starts from nothing.
    is_starter: ClassVar[bool] = False
    # Whether it has no use for scores, and keeps nothing for each row and output between steps.
    is_lean: ClassVar[bool] = False
    # Whether it takes one output at a time.
    is_separate: bool = False

    @abstractmethod
    def step(self, problem: Problem, start: Progress, goal: np.ndarray) -> Step:
        """Work toward a relative gap of `goal`, and add the passes to `problem.work`."""

    def batches(self, problem: Problem, progress: Progress) -> list[np.ndarray]:
        """The numbers of the objectives that may step together."""
        return in_batches(
            np.arange(problem.n_objectives), 1 if self.is_separate else problem.data.held_outputs
        )

    def is_spent(self, problem: Problem, progress: Progress) -> np.ndarray | bool:
        """The outputs that it has nothing more for."""
        return False

    def entry_passes(self, problem: Problem) -> float:
        """The time that it needs to be of use, in passes, which sets the driver's patience."""
        return STEP_PASSES

    def prepare(self, problem: Problem) -> None:  # noqa: B027
        """Fill `problem.shared` before outputs step on threads, where sums would round otherwise."""


def in_batches(numbers: np.ndarray, most: int) -> list[np.ndarray]:
    return [numbers] if len(numbers) <= most else np.array_split(numbers, -(-len(numbers) // most))


# Runs the driver on a smaller problem: (problem, model or None, state, tol, passes) to where it ended
# and the passes that it took.
Solve: TypeAlias = Callable[[Problem, Model | None, State, float, float], tuple[Progress, float]]
Plan: TypeAlias = Sequence[Method]
