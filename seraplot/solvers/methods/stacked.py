"""Rare classes of a margin loss under a ridge, each solved on its own few rows.

A rare class is decided by its own rows and the others that come near them. A round lists each class's support
vectors and worst violators, and solves the duals of all the lists as one stack. Rows that are left out have
no dual variable, so the stack's duals are a dual point of the whole problem.
"""

import math
from dataclasses import replace
from typing import cast

import numpy as np

from seraplot.backend.base import Array
from seraplot.backend.matrix import Matrix
from seraplot.data.dataset import Dataset
from seraplot.objectives.piecewise import Piecewise
from seraplot.solvers.duals import Listed
from seraplot.solvers.method import AIM, STEP_PASSES, Method, Progress, Step
from seraplot.solvers.methods.lists import (
    TALL_ROWS,
    Lists,
    list_bytes,
    may_share,
    merged,
    solved,
    stack_bytes,
    taken,
)
from seraplot.solvers.methods.projected_gradient import FIRST_STEP
from seraplot.solvers.methods.resident import only_partition
from seraplot.solvers.methods.violators import Survey, survey
from seraplot.solvers.problem import Model, Problem, choose

# A class with up to this share of the rows is rare.
_RARE = 1 / 8
# The first list has this many rows for each of the class's own, and any list this many to spare: more
# on a GPU, where they cost nothing and save rounds.
_FIRST_ROWS, _SPARE_ROWS = 2.2, {False: 32, True: 128}
# Where classes overlap it may be this much longer, or it would hold only rows beyond the class's own.
_OVERLAP_GROWTH, _MOST_OF_THE_WAY = 2.2, 0.7
# A later one has up to this many for each support vector, or the second where nearly all its rows were such.
_GROWTH, _FULL_GROWTH = 1.7, 2.3
# A longer list than this share of the rows, and than this many, is no quicker than passes over them all.
# Those are quickest for a smooth loss on dense rows.
_SHARP_SHARE, _SPARSE_SHARE, _DENSE_SHARE, _FEW_ROWS = 0.4, 1 / 4, 1 / 12, 700
# On a CPU the first stack of a batch stays in cache, unless fewer classes than this would share each pass.
_CACHED_BYTES, _LEAST_CLASSES = 6 * 2**20, 12
# While rows are missing, the others are solved to this multiple of the gap to the power of 1.5.
_FORCING = 0.1
# A row of a tall list takes as long to solve as so many passes over it.
_ROW_PASSES = 70


class Stacked(Method):
    name = "stacked"
    is_lean = True

    def prepare(self, problem: Problem) -> None:
        problem.rough_data(np.ones(1))

    def batches(self, problem: Problem, progress: Progress) -> list[np.ndarray]:
        """Classes of like size go together, since their lists are of one length."""
        data, rows = problem.data, progress.state.get("needed", first_rows(problem))
        order = np.argsort(-rows, kind="stable")
        sizes = np.maximum(list_bytes(data, rows[order]), 4 * data.n_columns)
        shares = sizes / (stack_bytes(data) / (4 if data.accelerated else 8))  # which leaves room to grow
        if not data.accelerated:
            shares = np.maximum(shares, np.minimum(sizes / _CACHED_BYTES, 1 / _LEAST_CLASSES))
        if shares[0] * len(order) <= 2:
            return _of_like_length(data, order, rows)
        shares, cuts = shares * (2 * math.ceil(shares.sum() / 2) / shares.sum()), [0]
        while cuts[-1] < len(order):
            cuts.append(cuts[-1] + math.ceil(1 / shares[cuts[-1]] - 1e-9))
        return [part for batch in np.split(order, cuts[1:-1]) for part in _of_like_length(data, batch, rows)]

    def is_spent(self, problem: Problem, progress: Progress) -> np.ndarray:
        return cast(np.ndarray, progress.state.get("is_crowded", ~suits_list(problem)))

    def step(self, problem: Problem, start: Progress, goal: np.ndarray) -> Step:
        data, backend, outputs, ended = problem.data, problem.backend, np.arange(len(goal)), []
        own, lists, is_solved = problem, _first_lists(problem, start), False
        while True:
            found, lists, objective = _surveyed(own, lists, goal)
            best = np.fmin(start.objective[outputs], objective if is_solved else np.inf)
            lists = lists if is_solved else replace(lists, b=start.model.b)  # the first one only chose rows
            gap = (best - lists.bound) / own.scale(best)
            ends = (gap <= (1 + AIM) / 2 * goal[outputs]) | lists.is_crowded
            # Lists that have outgrown the memory of a batch, or each other, wait for `batches` to part them.
            needed = lists.needed[~ends]
            is_full = len(needed) * list_bytes(data, needed.max(initial=0)) > stack_bytes(data)
            ends |= is_full or _is_ragged(data, needed) or problem.work.passes >= STEP_PASSES
            if is_solved and ends.any():
                ended.append((outputs[ends], taken(backend, lists, ends)))
                if ends.all():
                    break
                lists, found = taken(backend, lists, ~ends), taken(backend, found, ~ends)
                outputs, best, gap = outputs[~ends], best[~ends], gap[~ends]
                own = problem.of_outputs(outputs.tolist())
            aim = np.maximum(0.5 * goal[outputs], _FORCING * np.median(abs(gap)) ** 1.5)
            listed = found.most_urgent(backend, int(lists.needed.max())).listed(backend)
            del found
            earlier = lists.bound
            lists, passes = solved(own, lists, listed, best, aim)
            # A list whose bound fell has dropped rows that it needed, and could cycle. It keeps all.
            has_risen = lists.bound > earlier
            lists = replace(lists, negligible=lists.negligible * backend.asarray(1.0 * has_risen[:, None]))
            lists, is_solved = replace(lists, needed=_grown(own, lists)), True
            problem.work.passes += (1 + passes) * len(outputs) / len(goal)
        lists = merged(problem, ended)
        state = {name: value for name, value in vars(lists).items() if name not in ("w", "b")}
        return Step(
            Model(backend.floats(lists.w), backend.floats(lists.b)),
            state,
            duals=Listed(lists.rows, lists.values),
        )


def suits_list(problem: Problem) -> np.ndarray:
    """The rare classes, and on a GPU all that would otherwise take their own calls."""
    return (_own_rows(problem) <= _RARE * problem.data.n_rows) | (
        problem.data.accelerated and _takes_all(problem)
    )


def first_rows(problem: Problem) -> np.ndarray:
    n_rows, spare = problem.data.n_rows, _SPARE_ROWS[problem.data.accelerated]
    return np.minimum(_FIRST_ROWS * _own_rows(problem) + spare, n_rows)


def _own_rows(problem: Problem) -> np.ndarray:
    """Those of each output's rarer side."""
    return np.minimum(problem.constant.positives, problem.data.n_rows - problem.constant.positives)


def _rare_signs(problem: Problem) -> np.ndarray:
    return np.where(2 * problem.constant.positives <= problem.data.n_rows, 1.0, -1.0)


def most_rows(problem: Problem) -> float:
    data = problem.data
    share = _SPARSE_SHARE if data.is_sparse else _SHARP_SHARE if problem.loss.has_kinks else _DENSE_SHARE
    most = min(max(share * data.n_rows, _FEW_ROWS), data.n_rows - 1)
    return most * min(1.0, float(stack_bytes(data) / list_bytes(data, most))) + 1


def _is_ragged(data: Dataset, rows: np.ndarray) -> bool:
    """Whether padding tall lists to one length would double the time of a CPU's round."""
    if data.accelerated or rows.max(initial=0) <= TALL_ROWS * data.n_columns:
        return False
    return bool(rows.max() > 2 * rows.mean() + data.n_rows / _ROW_PASSES)


def _of_like_length(data: Dataset, order: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
    if not _is_ragged(data, own := rows[order]):
        return [order]
    return [order[own > own.max() / 2], *_of_like_length(data, order[own <= own.max() / 2], rows)]


def _takes_all(problem: Problem) -> bool:
    """Whether a list that grows too long becomes all the rows. A smooth loss has better methods."""
    return problem.loss.has_kinks and may_share(problem.data)


def _first_lists(problem: Problem, start: Progress) -> Lists:
    """With no model yet, a class's own rows come first, and then those that lie toward their mean.

    The violators of this first model are its own rows and those that lie most of the way there.
    """
    backend, xp, model, count = problem.backend, problem.backend.xp, start.model, len(start.objective)
    if "rows" in start.state:
        return Lists(w=model.w, b=model.b, **start.state)
    if (is_cold := start.objective >= problem.best_constant()[1]).any():
        partition = only_partition(problem.rough_data(np.ones(1)))
        mean = backend.asarray(problem.constant.mean[:, None], dtype := partition.source.dtype)

        def sums(X: Matrix, rows: slice) -> tuple[Array, Array]:
            toward = X.rmatvec(partition.weighted(partition.targets(rows, dtype) - mean, rows))
            return toward, X.rmatvec(partition.row_weights(1 / problem.constant.weight, rows))

        toward, centre = partition.sum_over_chunks(sums)
        w = toward / (4.0 * problem.row_length * xp.sqrt(backend.dots(toward, toward))[:, None] + 1e-200)
        signs = _rare_signs(problem)
        masses = problem.constant.weight * (1 + signs * problem.constant.mean) + 1e-200  # twice each class's
        reach = 1.0 + backend.dots(w, toward) * backend.asarray(_MOST_OF_THE_WAY / masses)
        b = -backend.asarray(signs) * reach - w @ centre
        model = choose(backend, is_cold, Model(w, b), model)
        problem.work.passes += 1
    return Lists(
        w=model.w,
        b=model.b,
        rows=backend.asarray(np.full((count, 1), problem.data.n_rows)),
        values=backend.zeros((count, 1)),
        negligible=backend.zeros((count, 1)),
        step=backend.zeros((count, 1)) + FIRST_STEP,
        bound=np.zeros(count),
        needed=_OVERLAP_GROWTH * first_rows(problem),
        is_stiff=np.zeros(count, bool),
        is_crowded=np.zeros(count, bool),
    )


def _surveyed(problem: Problem, lists: Lists, goal: np.ndarray) -> tuple[Survey, Lists, np.ndarray]:
    """The candidates for the next lists, the lists with their next length, and the objectives."""
    backend, most, partition = problem.backend, most_rows(problem), only_partition(problem.rough_data(goal))
    takes_all = _takes_all(problem)
    count = (
        partition.n_rows if takes_all and lists.needed.max() > most else int(min(lists.needed.max(), most))
    )
    listed = None if lists.are_empty else lists.support(backend)
    found = survey(
        partition, cast(Piecewise, problem.loss), Model(lists.w, lists.b), listed, count, _rare_signs(problem)
    )
    penalty = backend.floats(problem.penalty.value(backend, lists.w))
    objective, violators = backend.read(problem.cost * found.losses + penalty, found.violators)
    needed = np.minimum(lists.needed, 1.03 * violators + _SPARE_ROWS[backend.accelerated])
    if lists.are_empty:
        # Words that a class shares with others draw in more rows than its mean shows.
        needed = np.maximum(
            np.minimum(lists.needed if problem.data.is_sparse else needed, most), first_rows(problem)
        )
    needed = np.minimum(needed, partition.n_rows)
    if takes_all:
        return found, replace(lists, needed=np.where(needed > most, partition.n_rows, needed)), objective
    return found, replace(lists, needed=needed, is_crowded=needed > most), objective


def _grown(problem: Problem, lists: Lists) -> np.ndarray:
    """The most rows that the next lists may need."""
    backend = problem.backend
    support = backend.to_host(backend.count_positive(backend.xp.abs(lists.support(backend).values)))
    return (
        np.where(support > 0.9 * lists.rows.shape[1], _FULL_GROWTH, _GROWTH) * support
        + _SPARE_ROWS[backend.accelerated]
    )
