"""Each class's list of rows, solved by gradient steps or, where those crawl, by the interior point."""

from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import numpy as np

from seraplot.backend.base import Array, Backend
from seraplot.backend.cpu import CPU
from seraplot.backend.memory import row_budget
from seraplot.backend.stack import SharedStack, Stack, stack_of
from seraplot.data.dataset import Dataset
from seraplot.objectives.piecewise import Piecewise
from seraplot.solvers.certificate import Bound
from seraplot.solvers.duals import Listed
from seraplot.solvers.method import STEP_PASSES, Progress
from seraplot.solvers.methods.interior import Point
from seraplot.solvers.methods.projected_gradient import ProjectedGradient, suits_single
from seraplot.solvers.methods.resident import only_partition, resident_partition, row_costs
from seraplot.solvers.problem import ROUGH_GOAL, Model, Problem

Record = TypeVar("Record")

# Gradient steps are checked every few, and end once this share of the classes have met their aim.
_CHECKED_STEPS, _MOST_STEPS = 4, 400
_READY_SHARE = {False: 0.75, True: 0.98}  # keyed by Backend.accelerated
# What gradient steps hold for each row of a list, and the interior point for each entry.
_VECTOR_BYTES, _INTERIOR_BYTES = 100, 24
# Gradient steps crawl on more than this many rows for each column.
TALL_ROWS = 20


@dataclass(frozen=True, kw_only=True)
class Lists:
    """Where some classes stand after a round."""

    w: Array
    b: Array
    rows: Array  # (K, m), ascending
    values: Array  # (K, m): their dual variables
    negligible: (
        Array  # (K, m): the size up to which each counts as zero, which the interior point never reaches
    )
    step: Array  # (K, 1): of the projected gradient
    bound: np.ndarray  # about what the duals prove
    needed: np.ndarray  # the rows of the next list
    is_stiff: np.ndarray  # whether gradient steps have proved dearer than the interior point
    is_crowded: np.ndarray  # whether the class needs more rows than a list may have

    @property
    def are_empty(self) -> bool:
        """Before the first round a list holds only its filling, and any later one has rows to spare."""
        return bool(self.rows.shape[1] == 1)

    def support(self, backend: Backend) -> Listed:
        return Listed(
            self.rows, backend.xp.where(backend.xp.abs(self.values) > self.negligible, self.values, 0.0)
        )


def stack_bytes(data: Dataset) -> float:
    """What one batch of classes may take. Threads take a batch each."""
    return row_budget(data.nbytes) * (1.5 if data.accelerated else 0.5)


def may_share(data: Dataset) -> bool:
    """Whether gradient steps may take all of X as a list: as it lies, or as one copy in another type."""
    is_wide = data.n_rows <= TALL_ROWS * data.n_columns
    return is_wide and data.is_resident and 2 * data.nbytes + _VECTOR_BYTES * data.n_rows <= stack_bytes(data)


def list_bytes(data: Dataset, rows: Any) -> Any:
    """Of lists of so many rows."""
    copied = (8 if data.is_sparse else 4) * data.stored / data.n_rows
    own = np.where(rows > TALL_ROWS * data.n_columns, _INTERIOR_BYTES * data.n_columns, copied)
    return rows * (_VECTOR_BYTES + own * np.logical_not((rows >= data.n_rows) & may_share(data)))


def solved(
    problem: Problem, lists: Lists, listed: Listed, best: np.ndarray, aim: np.ndarray
) -> tuple[Lists, float]:
    """The lists on their new rows, within a share `aim` of the `best` objectives, and the passes taken."""
    data, (count, m) = problem.data, listed.rows.shape
    p, most_steps = data.n_columns, min(_MOST_STEPS, STEP_PASSES * data.n_rows // m)
    if p <= m and _INTERIOR_BYTES * count * m * p <= stack_bytes(data):
        if lists.is_stiff.any() or m > TALL_ROWS * p:
            return _by_interior_point(problem, lists, listed, best, aim)
        # Gradient steps get half the time of its 16 steps. On a CPU these take p² / 50 + 100 nanoseconds
        # for a row, and those p / 8 + 12. On a GPU they take five times the calls.
        ratio = (
            5 if data.accelerated and p <= 256 else (p * p / 50 + 100) / (data.stored / data.n_rows / 8 + 12)
        )
        most_steps = min(most_steps, int(8 * ratio))
    return _by_gradient_steps(problem, lists, listed, best, aim, most_steps)


def _by_gradient_steps(
    problem: Problem, lists: Lists, listed: Listed, best: np.ndarray, aim: np.ndarray, most_steps: int
) -> tuple[Lists, float]:
    backend, xp, partition, (count, m) = (
        problem.backend,
        problem.backend.xp,
        resident_partition(problem),
        listed.rows.shape,
    )
    strength, length = problem.penalty.curvature, problem.row_length
    costs, typical = (
        row_costs(problem, listed.rows) / strength,
        problem.total_cost / (strength * partition.n_rows),
    )
    stiffness = float(xp.max(xp.abs(listed.values) * costs)) * length**2
    is_single = suits_single(problem, stiffness) and aim.min() >= ROUGH_GOAL
    dtype, costs = (xp.float32, xp.maximum(costs, 1e-12 * typical)) if is_single else (xp.float64, costs)
    source = only_partition(problem.rough_data(aim) if is_single else problem.data).source
    if m == partition.n_rows and may_share(problem.data):
        stack: Stack = SharedStack(source.whole().astype(dtype))
    else:
        stack = stack_of(source.take(xp.reshape(listed.rows, (-1,))), count, dtype)
    t, costs, duals, b, step = (
        xp.astype(own, dtype)
        for own in (partition.own_targets(listed.rows), costs, listed.values, lists.b, lists.step)
    )
    solver = ProjectedGradient(backend, stack, cast(Piecewise, problem.loss), t, costs, problem.fit_intercept)
    solver.start(duals, b, step)
    steps, is_done = 0, False
    while not is_done and steps < most_steps:
        for _ in range(_CHECKED_STEPS):
            solver.advance()
        objective, bound = strength * solver.objectives(spare=0.05 * float(aim.min()))
        objective, steps = np.fmin(objective, best), steps + _CHECKED_STEPS
        is_done = bool(
            np.mean(objective - bound <= aim * problem.scale(objective)) >= _READY_SHARE[backend.accelerated]
        )
    model, values = solver.model(), backend.floats(solver.beta / costs)
    lists = replace(
        lists,
        step=backend.floats(solver.step),
        is_stiff=np.full(count, not is_done),
        negligible=0.0 * values,
    )
    return replace(lists, w=model.w, b=model.b, rows=listed.rows, values=values, bound=bound), (
        steps + 3
    ) * m / partition.n_rows


def _by_interior_point(
    problem: Problem, lists: Lists, listed: Listed, best: np.ndarray, aim: np.ndarray
) -> tuple[Lists, float]:
    backend, xp, partition, rows = (
        problem.backend,
        problem.backend.xp,
        resident_partition(problem),
        listed.rows,
    )
    model, bound = Model(backend.floats(lists.w), backend.floats(lists.b)), Bound(lists.bound, 0.0 * best)
    start = Progress(best=model, objective=best, bound=bound, model=model, value=best, state={})
    X = partition.source.take(xp.reshape(rows, (-1,)))
    point = Point(problem, start, X, partition.own_targets(rows), row_costs(problem, rows))
    del X
    steps = point.approach(aim, STEP_PASSES // 2)
    model, values = point.model(), point.duals()
    negligible = backend.asarray(4 * aim[:, None]) * xp.mean(xp.abs(values), axis=1, keepdims=True)
    # A long row can hold the model back with a tiny dual variable.
    negligible = negligible * backend.floats(point.are_vanishing())
    lists = replace(
        lists, w=model.w, b=model.b, rows=rows, values=values, bound=point.bound, negligible=negligible
    )
    return lists, 3 * steps * rows.shape[1] / partition.n_rows


def taken(backend: Backend, record: Record, chosen: np.ndarray) -> Record:
    """The chosen classes of a record whose arrays all have a row for each."""
    places = backend.asarray(np.flatnonzero(chosen))
    parts: dict[str, Any] = {
        name: own[chosen] if type(own) is np.ndarray else backend.take_rows(own, places)
        for name, own in vars(record).items()
    }
    return type(record)(**parts)


def merged(problem: Problem, ended: list[tuple[np.ndarray, Lists]]) -> Lists:
    """The lists of all the classes, from those of the numbered ones."""
    backend, xp, (outputs, parts) = problem.backend, problem.backend.xp, zip(*ended, strict=True)
    longest = max(part.rows.shape[1] for part in parts)

    def padded(part: Lists) -> Lists:
        spare = backend.zeros((part.rows.shape[0], longest - part.rows.shape[1]))
        rows = xp.concat([part.rows, xp.astype(spare, xp.int64) + problem.data.n_rows], axis=1)
        values, negligible = (xp.concat([own, spare], axis=1) for own in (part.values, part.negligible))
        return replace(part, rows=rows, values=values, negligible=negligible)

    def joined(arrays: tuple[Array, ...]) -> Array:
        return (CPU if type(arrays[0]) is np.ndarray else backend).assembled(arrays, outputs)

    fields = zip(*(vars(padded(part)).values() for part in parts), strict=True)
    return Lists(**dict(zip(vars(parts[0]), map(joined, fields), strict=True)))
