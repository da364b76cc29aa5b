"""Minimise `‖w‖² / 2 + c Σ sᵢ L(tᵢ, w·xᵢ + b)` for each output; the intercept is not penalised.

The hinge and the ε-insensitive loss share one dual,

    maximise  t·β − ε ‖β‖₁ − ‖Xᵀβ‖² / 2   over  lo ≤ β ≤ hi,  Σβ = 0,

which is raised a block of coordinates at a time. On tall data a sample of the rows locates the margin,
and a block is the rows near it. Otherwise one block holds every row. The run stops when
`(primal − dual) / primal ≤ tol` for a feasible β, which proves that the primal is within `tol`.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from seraplot.data.dataset import Dataset
from seraplot.objectives.losses import Piecewise
from seraplot.objectives.penalty import Penalty
from seraplot.solvers.problem import Model, Problem, baseline, rounded_objective
from seraplot.solvers.searches import TINY
from seraplot.solvers.svm.all_rows import all_rows_iterations
from seraplot.solvers.svm.near_margin import gatherable_share, near_margin_iterations
from seraplot.solvers.svm.sample import sample
from seraplot.solvers.svm.squared import squared_iterations
from seraplot.solvers.svm.task import Progress, Task, Warm
from seraplot.solvers.svm.updates import methods_for

# Objectives below this share of the constant model's count as that share. Keyed by single precision.
FLOOR = {True: 1e-3, False: 1e-6}
# Scores and coefficients in float32 are uncertain by this share of the constant model's objective.
_SINGLE_NOISE = 3e-8
_PRIMAL_ROWS, _PRIMAL_ENTRIES, _PRIMAL_STEPS = 20, 0, 15
SWEPT = 2**21
BAND, LEAST, SUB, CTOL, WHOLE = 6.0, 1000, 7, 3e-3, 3


def solve(
    data: Dataset,
    loss: Piecewise,
    c: float,
    fit_intercept: bool,
    *,
    single: bool,
    tol: float,
    max_iter: int,
    seed: int,
    warm: Warm | None = None,
) -> Iterator[Progress]:
    """The progress after each iteration; the last one's gap is proven. `single` is the precision of X."""
    constant = baseline(data, loss, fit_intercept)
    if not constant.loss.any():  # the constant model is exact
        yield Progress(constant.model(data), constant.loss, constant.loss, scale=constant.loss + TINY)
        return
    problem = Problem(loss, Penalty(1.0), c, fit_intercept, FLOOR[single] * c * constant.loss + TINY)
    # At the floor, float32's noise is 30% of the default tol, so the solver leaves it that room.
    task = Task(problem, loss, constant, max(0.7 * tol, _SINGLE_NOISE) if single else tol, max_iter, seed)
    noise = _SINGLE_NOISE * c * constant.loss * single
    for progress in (_iterations if loss.is_sharp else _smooth_iterations)(data, task, warm):
        scale = np.maximum(progress.objective, problem.floor)
        # No objective is negative, so no gap is above 1.
        yield replace(progress, gap=np.clip(np.fmin(progress.gap, 1), 0, 1) + noise / scale, scale=scale)


def rounded(data: Dataset, loss: Piecewise, c: float, progress: Progress) -> Progress:
    """The progress of the model whose w is rounded to float32, by a pass in the precision of `data`."""
    objective = rounded_objective(data, Problem(loss, Penalty(1.0), c, True, progress.scale), progress.model)
    gap = progress.gap + np.maximum(objective - progress.objective, 0) / progress.scale
    return replace(progress, objective=objective, gap=gap)


def _smooth_iterations(data: Dataset, task: Task, warm: Warm | None) -> Iterator[Progress]:
    """Newton steps on the primal where rows are many, and the dual where they are few or those are slow."""
    if not is_in_one_place(data):
        yield from squared_iterations(data, task, warm)
        return
    done = 0
    if data.n_rows > _PRIMAL_ROWS * data.n_columns and data.stored > _PRIMAL_ENTRIES:
        for done, progress in enumerate(
            squared_iterations(data, replace(task, max_iter=min(task.max_iter, _PRIMAL_STEPS)), warm), 1
        ):
            yield progress
            if progress.gap.max() <= task.tol or done == task.max_iter:
                return
        warm = Warm(progress.model, None, 1.0)
    yield from all_rows_iterations(data, replace(task, max_iter=task.max_iter - done), warm)


def is_in_one_place(data: Dataset) -> bool:
    """Whether one block can hold all the rows."""
    return data.is_resident and len(data.sizes) == 1


def _iterations(data: Dataset, task: Task, warm: Warm | None) -> Iterator[Progress]:
    # A sample misplaces the margin by about sqrt(p / n), so that share of the rows is in doubt.
    least = 20_000 if data.backend.accelerated else LEAST
    size = int(max(BAND * math.sqrt(data.n_rows * (data.n_columns + 1)), least))
    method = methods_for(size, data.n_columns, data.is_sparse, data.backend.accelerated)[0]
    is_small = WHOLE * size > data.n_rows or (method == "sweeps" and data.stored <= SWEPT)
    if is_in_one_place(data) and is_small:
        return all_rows_iterations(data, task, warm)
    return near_margin_iterations(data, task, warm.model if warm else _first_guess(data, task), size)


def _first_guess(data: Dataset, task: Task) -> Model:
    """The solution for a sample of the rows, or the constant model if the draw was empty."""
    model, size = task.constant.model(data), int(data.n_rows * min(1 / SUB, gatherable_share(data)))
    if (few := sample(data, task.constant, task.loss.classifies, size)) is not None:
        for progress in _iterations(few, replace(task, tol=CTOL, max_iter=20), None):
            model = progress.model
    return model
