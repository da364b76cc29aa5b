"""The squared hinge and the squared ε-insensitive loss.

Their dual has no upper bounds, so every row with a loss is free and no block can be left at rest.
Their primal is smooth instead: Newton steps on all rows solve it, and each model's own pulls, scaled
onto `Σβ = 0`, are the dual point that proves its gap.
"""

from collections.abc import Iterator

import numpy as np

from seraplot.backend.base import Array
from seraplot.backend.matrix import Matrix
from seraplot.data.dataset import Dataset, summed
from seraplot.data.partition import Partition
from seraplot.objectives.losses import Piecewise
from seraplot.solvers.primal.expansion import Expansion, RowTerms
from seraplot.solvers.problem import Problem, choose, evaluate
from seraplot.solvers.searches import TINY
from seraplot.solvers.svm.task import Progress, Task, Warm

_PATIENCE = 20


def squared_iterations(data: Dataset, task: Task, warm: Warm | None) -> Iterator[Progress]:
    """The progress after each Newton step."""
    problem, tol = task.problem, task.tol
    model = warm.model if warm else task.constant.model(data)
    scores, primal = evaluate(data, problem, model)
    dual, gaps, waited = np.zeros(data.n_outputs), np.full(data.n_outputs, np.inf), 0
    expansion = Expansion(data, problem, problem.loss, model, scores, gaps > tol)
    for _ in range(task.max_iter):
        model = choose(data, expansion.active, expansion.newton_step()[0], model)
        del expansion, scores
        before = primal - dual
        scores, primal = evaluate(data, problem, model)
        expansion = Expansion(data, problem, problem.loss, model, scores, gaps > tol)
        dual = np.fmax(dual, _dual(data, problem, expansion))
        gaps = task.relative(primal, dual)
        expansion.active = gaps > tol
        yield Progress(model, primal, gaps)
        waited = 0 if (primal - dual < 0.9999 * before)[expansion.active].any() else waited + 1
        if not expansion.active.any() or waited >= _PATIENCE:
            return


def _dual(data: Dataset, problem: Problem, expansion: Expansion) -> np.ndarray:
    """The dual objective at the rows' pulls, with the heavier sign scaled down to balance the other."""
    backend, xp, c = data.backend, data.backend.xp, problem.cost
    shrink = backend.zeros((2, data.n_outputs)) + 1.0
    if problem.fit_intercept:
        sides = data.sum(_side_sums, state=expansion.rows)
        shrink = xp.min(sides, axis=0) / (sides + TINY)
    v, linear = data.sum(_dual_sums, problem.loss, shrink, state=expansion.rows)
    return backend.to_host(c * linear - (0.5 * c * c) * backend.dots(v, v))


def _side_sums(partition: Partition, terms: RowTerms) -> Array:
    xp = partition.backend.xp
    positive = xp.sum(xp.maximum(terms.pulls, 0.0), axis=1)
    return xp.stack([positive, positive - xp.sum(terms.pulls, axis=1)])


def _dual_sums(partition: Partition, terms: RowTerms, loss: Piecewise, shrink: Array) -> tuple[Array, Array]:
    backend, xp = partition.backend, partition.backend.xp

    def sums(X: Matrix, rows: slice) -> tuple[Array, Array]:
        t = partition.targets(rows)
        pull = loss.pull(backend, terms.scores[:, rows], t)
        pull = pull * xp.where(pull > 0.0, shrink[0, :, None], shrink[1, :, None])
        linear = xp.sum(partition.weighted(loss.conjugate(backend, pull, t), rows), axis=1)
        return X.combine(partition.weighted(pull, rows)), linear

    return summed(partition.source.over_chunks(sums))
