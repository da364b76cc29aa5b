"""One block of all the rows, for data that is not tall enough to leave most of them at rest."""

from collections.abc import Iterator

import numpy as np

from seraplot.backend.base import Array
from seraplot.data.dataset import Dataset
from seraplot.data.partition import Partition
from seraplot.solvers.problem import Model
from seraplot.solvers.searches import TINY
from seraplot.solvers.svm.block import Block, Point
from seraplot.solvers.svm.task import Progress, Task, Warm
from seraplot.solvers.svm.updates import BlockSolver, Start, advance_all, block_solvers

# An iteration cuts the gap to this share, or takes this many steps.
_ITERATION_CUT, _ITERATION_STEPS = 0.03, 50
# A block this small is solved in float64 whatever its type.
_WIDENED_ENTRIES = 2**20
# After a warm start, residuals are taken to be this share of their usual size from their final values.
_WARM_WIDTH = 0.2


def all_rows_iterations(data: Dataset, task: Task, warm: Warm | None) -> Iterator[Progress]:
    xp = data.backend.xp
    (blocks,) = data.map(_blocks, task)
    model = warm.model if warm else task.constant.model(data)
    starts = []
    for k, block in enumerate(blocks):
        beta = 0.0 * block.t
        if warm and warm.beta is not None and warm.beta.shape[1] == block.X.n_rows:
            beta = _rescaled(block, warm.beta[k, :], warm.growth)
        starts.append(
            Start(
                Point(model.w[k, :], model.b[k], beta), task.residual_size(k) * (_WARM_WIDTH if warm else 1.0)
            )
        )
    solvers = unsolved = block_solvers(blocks, starts, task.tol, task.seed)

    def advance(solver: BlockSolver) -> None:
        solver.advance(_ITERATION_CUT * min(1.0, max(solver.gaps)), _ITERATION_STEPS)

    for iteration in range(1, task.max_iter + 1):
        advance_all(unsolved, advance)
        unsolved = [
            solver for solver in unsolved if not (solver.is_exhausted or max(solver.gaps) <= task.tol)
        ]
        is_last = iteration == task.max_iter or not unsolved
        points = [point for solver in solvers for point in (solver.finish() if is_last else solver.points)]
        w, b, beta = (xp.stack([getattr(point, name) for point in points]) for name in ("w", "b", "beta"))
        primal, gap = np.array([(point.primal, point.gap) for point in points]).T
        yield Progress(Model(w, b), primal, np.fmax(primal - gap, 0.0), beta)
        if is_last:
            return


def _rescaled(block: Block, beta: Array, growth: float) -> Array:
    """An earlier β for the new c. Under a soft margin it grows with c; under a hard one it stays."""
    backend = block.backend
    if growth > 1:
        v = block.X.combine(beta)
        growth = backend.clip(block.own_terms(beta, block.t) / (v @ v + TINY), 1.0, growth)
    return backend.clip(growth * beta, block.lo, block.hi)


def _blocks(partition: Partition, task: Task) -> list[Block]:
    backend, X, rows = partition.backend, partition.source.whole(), slice(None)
    if partition.weights is not None and not bool(backend.xp.all(partition.weights > 0.0)):
        rows = backend.where_true(partition.weights > 0.0)
        X = X.take(rows)
    if X.stored <= _WIDENED_ENTRIES:
        X = X.astype(backend.xp.float64)
    t, cost = partition.targets(rows), partition.row_weights(task.problem.cost, rows)
    return [task.block(k, X, t[k, :], cost) for k in range(partition.n_outputs)]
