"""Newton steps find the rows on a hard margin a few at a time. The dual solver is made for that."""

import numpy as np

from seraplot.objectives.losses import Piecewise
from seraplot.solvers.primal.expansion import Expansion
from seraplot.solvers.problem import Model
from seraplot.solvers.sgd.state import State
from seraplot.solvers.svm import solver as svm
from seraplot.solvers.svm.task import Warm

# The dual solver takes over after this many epochs,
_LAST_EPOCH = 9
# or sooner with so few curved rows for each column, this far from the optimum.
_FEW_ROWS, _FAR = 2.5, 0.1
_ITERATIONS = 100
_USUAL_TOL = 1e-3  # stands in for `tol=None`


def is_left_to_dual(state: State, expansion: Expansion, tol: float | None) -> bool:
    loss, penalty = expansion.problem.loss, expansion.problem.penalty
    if state.has_used_dual or not state.is_full_batch or penalty.l1 or not penalty.l2:
        return False
    if not (isinstance(loss, Piecewise) and (loss.is_sharp or svm.is_in_one_place(expansion.data))):
        return False
    is_hard = (expansion.rows_per_column < _FEW_ROWS) & (state.estimate > _FAR)
    is_due = (is_hard & (expansion.is_exact and loss.is_sharp)) | (state.epoch >= _LAST_EPOCH)
    return bool((is_due & expansion.active & (state.estimate > 5 * (tol or _USUAL_TOL))).any())


def dual_solution(
    state: State, expansion: Expansion, seed: int, tol: float | None
) -> tuple[Model, np.ndarray]:
    """The model that the dual solver reaches, and its gap relative to this problem's scale."""
    problem, l2 = expansion.problem, expansion.problem.penalty.l2
    assert isinstance(problem.loss, Piecewise)
    *_, last = svm.solve(
        expansion.data,
        problem.loss,
        problem.cost / l2,
        problem.fit_intercept,
        single=False,
        tol=0.5 * (tol or _USUAL_TOL),
        max_iter=_ITERATIONS,
        seed=seed,
        warm=Warm(state.best, None, 1.0),
    )
    scale = np.maximum(l2 * last.progress.objective, problem.floor)
    return last.progress.model, np.where(expansion.active, last.gap * l2 * last.scale / scale, np.inf)
