"""The values to try when none are given: from the data, in any unit, and then led by the scores."""

import math

import numpy as np

from seraplot.backend.base import TINY
from seraplot.solvers.duals import Implied, dual_sums
from seraplot.solvers.problem import Problem, constant_model

# Neighbouring values are at least this far apart, and further where so many would not span the range.
_LEAST_RATIO, _MOST_VALUES = 10**0.5, 20
_MOST_EXTENSIONS = 12
# Scores have clearly fallen once so many in a row are below the best by so many standard errors.
_FALLEN_VALUES, _FALLEN_ERRORS = 2, 2.0


def strengths_for(problem: Problem) -> np.ndarray:
    """Penalties beside the mean loss, from one that leaves almost no model to one that holds no column back.

    `problem` has the mean loss, and a penalty of strength 1.
    """
    data, backend, penalty, columns = problem.data, problem.backend, problem.penalty, problem.columns
    objective = problem.scale(problem.cost * problem.constant.loss)
    smooth = problem.loss.smoothed(backend, backend.asarray(problem.residual_size(objective)[:, None]))
    v, total, squares = data.sum(dual_sums, smooth, Implied(constant_model(data, problem.constant.intercept)))
    largest = problem.cost * float(backend.xp.max(backend.xp.abs(v - total[:, None] * columns.mean)))
    squares = problem.cost * backend.to_host(problem.loss.pooled(backend, squares))
    variances, means = backend.read(columns.scatter[0, :], columns.mean[0, :])
    variances = variances[variances > 1e-11 * means**2 + TINY]  # the others are constant
    if not (len(variances) and largest > 0):
        return np.array([1.0])
    # The curvature of a parabola through the constant model's loss and slopes. It carries the unit of y.
    curvature = squares / (2 * objective) / (data.n_outputs if problem.loss.is_joint else 1)
    curvature, squares = curvature[squares > 0], squares[squares > 0]
    ends = []
    if penalty.is_strongly_convex:
        weakest = curvature.min() * min(0.1 * variances.min(), 0.01 * variances.sum() / data.n_rows)
        ends.append(np.array([3 * curvature.max() * variances.sum(), weakest]) / penalty.curvature)
    if not penalty.is_smooth:
        noise = math.sqrt(squares.min() * variances.min() / data.n_rows)  # of the smallest column's gradient
        ends.append(np.array([largest, min(1e-3 * largest, 0.1 * noise)]) / penalty.threshold)
    strongest, weakest = np.min(ends, axis=0)
    count = min(_MOST_VALUES, 1 + math.ceil(math.log(strongest / weakest, _LEAST_RATIO) - 1e-6))
    return np.geomspace(strongest, weakest, max(3, count))


def has_fallen(scores: np.ndarray) -> bool:
    """Of scores (values, folds), from strong to weak: whether no weaker value is worth its time."""
    means = np.nan_to_num(scores.mean(axis=1), nan=-np.inf)
    best = int(means.argmax())
    if best >= len(scores) - _FALLEN_VALUES or scores.shape[1] < 2:
        return False
    falls = scores[best] - scores[-_FALLEN_VALUES:]
    errors = falls.std(axis=1, ddof=1) / math.sqrt(scores.shape[1])
    # Before the model has learnt anything, a dip says nothing of what smaller columns will bring.
    has_risen = best > 0 and means[best] > means[0]
    is_rising = means[-1] - means[-2] > errors[-1]
    return bool(has_risen and not is_rising and (falls.mean(axis=1) > _FALLEN_ERRORS * errors).all())


def extension(values: list[float], scores: np.ndarray, planned: int) -> tuple[int, float] | None:
    """The place and the value of one more, while the best lies at an end."""
    means = np.nan_to_num(scores.mean(axis=1), nan=-np.inf)
    if len(values) < 2 or len(values) >= planned + _MOST_EXTENSIONS:
        return None
    if means[-1] > means[:-1].max():
        return len(values), values[-1] ** 2 / values[-2]
    return (0, values[0] ** 2 / values[1]) if means[0] > means[1:].max() else None
