"""Newton steps on the primal, with any kinks rounded, in passes over all rows.

These serve where no block could hold the free rows: for the squared losses, where every row with a loss
is free; for data so large that the margin must be located more finely than a sample can; and where most
rows lie on the margin. Each model's pulls, scaled onto `Σβ = 0`, are the dual point that proves its gap.
"""

from collections.abc import Iterator

import numpy as np

from seraplot.backend.base import Array
from seraplot.backend.matrix import Matrix
from seraplot.data.dataset import Dataset, summed
from seraplot.data.partition import Partition
from seraplot.objectives.losses import Loss, Piecewise
from seraplot.solvers.primal.expansion import Expansion, RowTerms
from seraplot.solvers.problem import Model, Problem, choose, evaluate
from seraplot.solvers.searches import TINY
from seraplot.solvers.svm.task import Progress, Task

_PATIENCE = 20
_NARROWING = 0.25


def smoothed_iterations(
    data: Dataset, task: Task, best: Progress, model: Model, doubt: float = 1.0
) -> Iterator[tuple[Progress, Model, np.ndarray]]:
    """After each step from `model`: the best so far, the iterate, and for each output the rows in doubt.

    The scores of `model` may be wrong by `doubt` times a typical residual, which sets the first width.
    """
    backend, problem = data.backend, task.problem
    scores, primal = evaluate(data, problem, model)
    widest = np.ones(data.n_outputs)
    if not task.loss.classifies:
        widest *= np.maximum(primal, problem.floor) / (problem.cost * task.constant.weight) + task.loss.edge
    width, record, waited, expansion = doubt * widest, np.inf, 0, None

    def expanded() -> Expansion:
        smooth = problem.loss.smoothed(backend, backend.asarray(width[:, None]))
        return Expansion(data, problem, smooth, model, scores, active)

    while (active := task.unsolved(best)).any() and waited < _PATIENCE:
        expansion = expansion or expanded()
        expansion.active = active
        model = choose(data, active, expansion.newton_step()[0], model)
        promise, rounding = expansion.decrement(exact=True), expansion.rounding
        # Whether the dual point that this width leads to would prove the best model known.
        would_prove = (
            task.relative(np.fmin(best.objective, primal - promise), primal - promise - rounding)
            < 0.7 * task.tol
        )
        is_settled = promise < rounding
        ratio, in_doubt = (
            np.where(active & is_settled & ~would_prove, _NARROWING, 1.0),
            np.where(is_settled, expansion.curved, np.inf),
        )
        model, width = expansion.narrowed(model, ratio), ratio * width
        wants_dual = (active & would_prove & (promise < 0.1 * primal)).any()  # or it is not worth its pass
        expansion = scores = None  # their row state would double the memory of the next pass
        (scores, primal), dual = evaluate(data, problem, model), best.dual
        if wants_dual:
            expansion = expanded()
            dual = _dual(data, problem, expansion)
        best = best.improved(data, model, primal, dual)
        yield best, model, in_doubt
        left = float((primal - best.dual)[active].sum())
        record, waited = (left, 0) if left < (1 - 0.1 * task.tol) * record else (record, waited + 1)


def _dual(data: Dataset, problem: Problem, expansion: Expansion) -> np.ndarray:
    """The dual objective at the rows' pulls, with the heavier sign scaled down to balance the other."""
    backend, xp, c = data.backend, data.backend.xp, problem.cost
    shrink = backend.zeros((2, data.n_outputs)) + 1.0
    if problem.fit_intercept:
        sides = data.sum(_side_sums, state=expansion.rows)
        shrink = xp.min(sides, axis=0) / (sides + TINY)
    v, linear = data.sum(_dual_sums, problem.loss, expansion.smooth, shrink, state=expansion.rows)
    return backend.to_host(c * linear - (0.5 * c * c) * backend.dots(v, v))


def _side_sums(partition: Partition, terms: RowTerms) -> Array:
    xp = partition.backend.xp
    positive = xp.sum(xp.maximum(terms.pulls, 0.0), axis=1)
    return xp.stack([positive, positive - xp.sum(terms.pulls, axis=1)])


def _dual_sums(
    partition: Partition, terms: RowTerms, loss: Piecewise, smooth: Loss, shrink: Array
) -> tuple[Array, Array]:
    backend, xp = partition.backend, partition.backend.xp

    def sums(X: Matrix, rows: slice) -> tuple[Array, Array]:
        t = partition.targets(rows)
        pull = smooth.pull(backend, terms.scores[:, rows], t)
        pull = pull * xp.where(pull > 0.0, shrink[0, :, None], shrink[1, :, None])
        linear = xp.sum(partition.weighted(loss.conjugate(backend, pull, t), rows), axis=1)
        return X.combine(partition.weighted(pull, rows)), linear

    return summed(partition.source.over_chunks(sums))
