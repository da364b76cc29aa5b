"""Newton steps on the primal, with any kinks rounded, in passes over all rows.

These serve where no block could hold the free rows: for the squared losses, where every row with a loss
is free; for data so large that the margin must be located more finely than a sample can; and where most
rows lie on the margin. Each model's pulls, scaled onto `Σβ = 0`, are the dual point that proves its gap.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from seraplot.backend.base import Array
from seraplot.data.dataset import Dataset
from seraplot.data.partition import Partition
from seraplot.objectives.losses import Loss
from seraplot.solvers.duality import dual_objective
from seraplot.solvers.primal.expansion import Expansion, RowTerms
from seraplot.solvers.problem import Model, choose, evaluate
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
            dual = dual_objective(data, problem, partial(_pulls, expansion.smooth), expansion.rows)
        best = best.improved(data, model, primal, dual)
        yield best, model, in_doubt
        left = float((primal - best.dual)[active].sum())
        record, waited = (left, 0) if left < (1 - 0.1 * task.tol) * record else (record, waited + 1)


def _pulls(smooth: Loss, partition: Partition, terms: RowTerms, rows: slice) -> Array:
    return smooth.pull(partition.backend, terms.scores[:, rows], partition.targets(rows))
