"""What a run of SGD is given, and everything that it carries from one epoch to the next."""

from dataclasses import dataclass

import numpy as np

from seraplot.solvers.problem import Model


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
    epoch: int
    gain: np.ndarray  # on the step length; cut when an epoch is undone
    width: np.ndarray  # over which kinks are rounded
    progress: np.ndarray  # how much the last epoch changed the objective, relative to it
    promise: np.ndarray  # what a Newton step promised before the last epoch
    settled: np.ndarray  # the smallest `tol` that is known to be met
    is_full_batch: bool

    def has_converged(self, tol: float | None) -> bool:
        return tol is not None and bool((self.settled <= tol).all())
