"""What a run of SGD is given, and everything that it carries from one epoch to the next."""

from dataclasses import dataclass

import numpy as np

from seraplot.solvers.problem import Model

# With the default tol of 1e-3, a run stops at an estimated 0.5% from the optimum at most.
_ESTIMATE_SLACK = 5.0
_PATIENCE = 50


@dataclass(frozen=True)
class Options:
    eta0: float
    batch_size: int
    seed: int
    shuffle: bool
    precondition: bool
    average: bool


@dataclass(frozen=True)
class State:
    """The next epoch is a pure function of this, the data and the options. Vectors are (K,), on the host."""

    model: Model  # where the next epoch starts
    best: Model
    objective: np.ndarray  # of `best`
    reached: np.ndarray  # the objective of `model`
    epoch: int
    gain: np.ndarray  # on the step length; cut when an epoch is undone
    width: np.ndarray  # over which kinks are rounded
    progress: np.ndarray  # how much the last epoch lowered `objective`, relative to it
    promise: np.ndarray  # what a Newton step promised before the last epoch
    estimate: np.ndarray  # of the distance to the optimum, relative to the objective
    damping: np.ndarray  # of Newton steps: the share of the peak curvature that `Expansion` lends the rows
    is_full_batch: bool = False
    idle: int = 0  # Newton steps in a row that gained nothing
    has_used_dual: bool = False
    is_widened: bool = False  # whether float32 has proved too coarse

    def unsettled(self, tol: float | None) -> np.ndarray:
        """Which outputs must go on: an epoch could gain `tol`, and the last did or the optimum is far."""
        if tol is None:
            return np.ones(len(self.estimate), bool)
        return (self.estimate > tol) & ((self.progress > tol) | (self.estimate > _ESTIMATE_SLACK * tol))

    def has_converged(self, tol: float | None) -> bool:
        return not self.unsettled(tol).any()

    def is_stuck(self) -> bool:
        """Whether round-off keeps further epochs from gaining anything."""
        return self.idle >= _PATIENCE
