"""Minimise `‖w‖² / 2 + c Σ sᵢ L(tᵢ, w·xᵢ + b)` for each output; the intercept is not penalised.

The hinge and the ε-insensitive loss share one dual,

    maximise  t·β − ε ‖β‖₁ − ‖Xᵀβ‖² / 2   over  lo ≤ β ≤ hi,  Σβ = 0,

which is raised a block of coordinates at a time. On tall data a sample of the rows locates the margin,
and a block is the rows near it. Otherwise one block holds every row. The run stops when
`(primal − dual) / primal ≤ tol` for a feasible β, which proves that the primal is within `tol`.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from seraplot.data.dataset import Dataset
from seraplot.objectives.losses import Piecewise
from seraplot.objectives.penalty import Penalty
from seraplot.solvers.problem import Model, Problem, baseline
from seraplot.solvers.searches import TINY
from seraplot.solvers.svm.all_rows import all_rows_iterations
from seraplot.solvers.svm.near_margin import gatherable_share, near_margin_iterations
from seraplot.solvers.svm.sample import sample
from seraplot.solvers.svm.smoothed import smoothed_iterations
from seraplot.solvers.svm.task import Progress, Task, Warm
from seraplot.solvers.svm.updates import methods_for

# Objectives below this share of the constant model's count as that share. Keyed by single precision.
FLOOR = {True: 1e-3, False: 1e-6}
# Scores and coefficients in float32 are uncertain by this share of the constant model's objective.
_SINGLE_NOISE = 3e-8
# A sample is this share of the rows, and is solved to this gap.
_SAMPLE_SHARE, _SAMPLE_TOL = 1 / 7, 3e-3
_SENT_SHARE = 1 / 25  # where it has to travel
# A sample of m rows misplaces the margin by about sqrt(p / m), so this many times that share of the rows
# is in doubt. A block is at least this large (keyed by Backend.accelerated), or its calls would dominate.
_DOUBT = {True: 2.3, False: 3.5}  # keyed by whether the model classifies; a tube has two margins
_LEAST_BLOCK = {False: 1000, True: 20_000}
# One block takes all rows if this share is in doubt, or if sweeps would solve no more entries than this.
_WHOLE_SHARE, _SWEPT_ENTRIES = 1 / 3, 2**21
# A model whose objective is this near the constant model's has nearly all of one class on its margin.
_FLAT = 0.98
# On a CPU, a smoothed step is cheaper than a block of this share of the rows and this many entries.
_HEAVY_SHARE, _HEAVY_ENTRIES = 0.2, 2**21
# The squared losses take primal Newton steps first with this many rows for each column, and this many steps.
_PRIMAL_ROWS, _PRIMAL_STEPS = 20, 15


@dataclass(frozen=True)
class Report:
    progress: Progress
    scale: np.ndarray  # (K,), what the gap is relative to
    gap: np.ndarray  # (K,)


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
) -> Iterator[Report]:
    """A report after each iteration; the last one's gap is proven. `single` is the precision of X."""
    constant = baseline(data, loss, fit_intercept)
    problem = Problem(loss, Penalty(1.0), c, fit_intercept, FLOOR[single] * c * constant.loss + TINY)
    if not constant.loss.any():  # the constant model is exact
        yield Report(
            Progress(constant.model(data), constant.loss, constant.loss), problem.floor, constant.loss
        )
        return
    # At the floor, float32's noise is 30% of the default tol, so the solver leaves it that room.
    task = Task(problem, loss, constant, max(0.7 * tol, _SINGLE_NOISE) if single else tol, max_iter, seed)
    noise = _SINGLE_NOISE * c * constant.loss * single
    for progress in _iterations(data, task, warm):
        scale = np.maximum(progress.objective, problem.floor)
        yield Report(progress, scale, (np.maximum(progress.objective - progress.dual, 0) + noise) / scale)


def is_in_one_place(data: Dataset) -> bool:
    """Whether one block can hold all the rows."""
    return data.is_resident and len(data.sizes) == 1


def _iterations(data: Dataset, task: Task, warm: Warm | None) -> Iterator[Progress]:
    if is_in_one_place(data) and _suits_one_block(data, task):
        yield from all_rows_iterations(data, task, warm)
        return
    best, done = task.flat(data), 0
    iterations = _tall_iterations if task.loss.is_sharp else _squared_iterations
    for done, best in enumerate(iterations(data, task, warm), 1):
        yield best
        if done == task.max_iter or not task.unsolved(best).any():
            return
    if is_in_one_place(data):  # the last resort, which costs more memory
        rest = replace(task, max_iter=task.max_iter - done)
        for last in all_rows_iterations(data, rest, Warm(best.model, None, 1.0)):
            yield best.improved(data, last.model, last.objective, last.dual)
    elif not done:
        yield best


def _rows_in_doubt(data: Dataset, task: Task, sampled: float) -> int:
    doubt = _DOUBT[task.loss.classifies] * math.sqrt((data.n_columns + 1) / max(1.0, sampled * data.n_rows))
    return max(int(doubt * data.n_rows), _LEAST_BLOCK[data.backend.accelerated])


def _suits_one_block(data: Dataset, task: Task) -> bool:
    if not task.loss.is_sharp:
        return data.n_rows <= _PRIMAL_ROWS * data.n_columns
    size = _rows_in_doubt(data, task, _SAMPLE_SHARE)
    is_swept = methods_for(size, data.n_columns, data.is_sparse, data.backend)[0] == "sweeps"
    return size > _WHOLE_SHARE * data.n_rows or (is_swept and data.stored <= _SWEPT_ENTRIES)


def _squared_iterations(data: Dataset, task: Task, warm: Warm | None) -> Iterator[Progress]:
    flat = task.flat(data)
    steps = smoothed_iterations(data, task, flat, warm.model if warm else flat.model)
    return (best for best, _, _ in itertools.islice(steps, _PRIMAL_STEPS if is_in_one_place(data) else None))


def _tall_iterations(data: Dataset, task: Task, warm: Warm | None) -> Iterator[Progress]:
    """Blocks near the margin, with smoothed steps wherever the rows in doubt are too many for a block."""
    most, best = gatherable_share(data), task.flat(data)
    sampled, room = min(_SAMPLE_SHARE if len(data.sizes) == 1 else _SENT_SHARE, most), most * data.n_rows
    model, is_flat = (warm.model, False) if warm else _first_guess(data, task, sampled)
    size = _rows_in_doubt(data, task, sampled)
    doubt = 1.0 if is_flat else min(1.0, 2 * size / data.n_rows)
    is_heavy = (
        size > _HEAVY_SHARE * data.n_rows
        and size * data.stored / data.n_rows > _HEAVY_ENTRIES
        and not data.accelerated
    )
    if (size <= room or most == 1) and not (is_flat or is_heavy):
        for best in near_margin_iterations(data, task, best, model, size):  # noqa: B020
            yield best
        model, doubt = best.model, min(1.0, 4 * doubt)
    room = min(room, max(size, _WHOLE_SHARE * data.n_rows))
    steps = smoothed_iterations(data, task, best, model, doubt)
    for smoothed, model, in_doubt in steps:
        yield (best := best.improved(data, smoothed.model, smoothed.objective, smoothed.dual))
        # A step leaves the scores far closer than the width that it used.
        if (rows := in_doubt[task.unsolved(best)].max() / 2) <= room:
            for best in near_margin_iterations(data, task, best, model, int(max(rows, 10 * data.n_columns))):  # noqa: B020
                yield best
            room = rows / 8


def _first_guess(data: Dataset, task: Task, share: float) -> tuple[Model, bool]:
    """The solution for a sample of the rows, and whether it barely beats w = 0 for some output."""
    few = sample(data, task.constant, task.loss.classifies, int(share * data.n_rows))
    if few is None:
        return task.constant.model(data), True
    constant = baseline(few, task.loss, task.problem.fit_intercept)
    own = replace(task, constant=constant, tol=_SAMPLE_TOL, max_iter=20)
    *_, last = _iterations(few, own, None)
    return last.model, task.loss.classifies and bool((last.objective > _FLAT * own.flat(few).objective).any())
