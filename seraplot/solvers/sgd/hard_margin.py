"""Newton steps find the rows on a hard margin a few at a time. Methods that move the pulls do better."""

import numpy as np

from seraplot.objectives.losses import Piecewise
from seraplot.solvers.primal.expansion import Expansion
from seraplot.solvers.problem import Model
from seraplot.solvers.sgd.primal_dual import primal_dual
from seraplot.solvers.sgd.state import State
from seraplot.solvers.sgd.verdict import widest
from seraplot.solvers.svm import solver as svm
from seraplot.solvers.svm.task import Warm

# They take over after this many epochs,
_LAST_EPOCH = 9
# or sooner with so few curved rows for each column, this far from the optimum.
_FEW_ROWS, _FAR = 2.5, 0.1
# Under L1 they wait this long, unless there are nonzero coefficients for this share of the rows.
_LAST_LASSO_EPOCH, _CROWDED_SUPPORT = 150, 0.1
# Then they wait only for a loss without kinks, or for a metric that is more than a diagonal.
_SMOOTH_EPOCHS, _FULL_EPOCHS = 4, 40
_ITERATIONS = 100
_USUAL_TOL = 1e-3  # stands in for `tol=None`


def is_left_to_dual(state: State, expansion: Expansion, tol: float | None) -> bool:
    loss, penalty = expansion.problem.loss, expansion.problem.penalty
    if state.has_used_dual or not state.is_full_batch or not isinstance(loss, Piecewise):
        return False
    if penalty.l1:
        is_due = state.epoch >= _lasso_epochs(expansion)
    elif penalty.l2 and (loss.is_sharp or svm.is_in_one_place(expansion.data)):
        is_hard = (expansion.rows_per_column < _FEW_ROWS) & (state.estimate > _FAR)
        is_due = (is_hard & (expansion.is_exact and loss.is_sharp)) | (state.epoch >= _LAST_EPOCH)
    else:
        return False
    return bool((is_due & expansion.active & (state.estimate > 5 * (tol or _USUAL_TOL))).any())


def _lasso_epochs(expansion: Expansion) -> np.ndarray:
    """The primal-dual method scales each column alone, so it waits where Newton steps know better."""
    backend, curvature = expansion.data.backend, expansion.metric.curvature
    support = backend.to_host(backend.count_positive(backend.xp.abs(expansion.model.w)))
    soonest = 0 if expansion.problem.loss.has_kinks else _SMOOTH_EPOCHS
    if curvature.is_full or curvature.heavy is not None:
        soonest = _FULL_EPOCHS
    return np.where(support > _CROWDED_SUPPORT * expansion.data.n_rows, soonest, _LAST_LASSO_EPOCH)


def dual_solution(
    state: State, expansion: Expansion, seed: int, tol: float | None
) -> tuple[Model, np.ndarray]:
    """The model that the dual solver reaches, and its gap relative to this problem's scale."""
    problem, l2 = expansion.problem, expansion.problem.penalty.l2
    assert isinstance(problem.loss, Piecewise)
    if problem.penalty.l1:
        residual, goal = 0.5 * widest(problem, state.objective), 4 * (tol or _USUAL_TOL)
        model, gap = primal_dual(expansion.data, problem, state.best, residual, goal, seed)
        return model, np.where(expansion.active, gap, np.inf)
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
