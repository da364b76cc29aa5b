"""For a smooth loss under L1 on wide data, only the columns in the model or about to enter are solved.

A round takes the support and the columns nearest to their threshold in the dual, `(λ₁ − |Xᵀβ|) / ‖x‖`
(Massias, Gramfort and Salmon 2018), and solves them to a share of the gap that the others leave. Its dual
variables are a dual point of the whole problem once no other column passes the threshold.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from seraplot.backend.base import TINY, Array
from seraplot.backend.matrix import stacked
from seraplot.backend.memory import workspace
from seraplot.data.dataset import Dataset, RowState
from seraplot.data.partition import Partition
from seraplot.data.source import Source
from seraplot.solvers.duals import Duals, Implied, dual_sums
from seraplot.solvers.method import AIM, STEP_PASSES, Method, Progress, Solve, Step
from seraplot.solvers.methods.quasi_newton import QuasiNewton
from seraplot.solvers.problem import Model, Problem, Work, constant_model

# A set has up to this many columns for each one in the model, or this many if that is more.
_GROWTH, _FIRST_COLUMNS = 4, 200
# A step starts no new round after so many passes.
_ROUND_PASSES = 8
# The work of a trial on one coefficient is that on so many sparse entries.
_ENTRIES_PER_COEFFICIENT = 20
# A round is solved to this share of the gap.
_FORCING = 0.3


@dataclass(frozen=True)
class ColumnSet(Method):
    solve: Solve
    name = "column set"
    is_lean = True

    def step(self, problem: Problem, start: Progress, goal: np.ndarray) -> Step:
        backend, model, objective = problem.backend, start.best, start.objective
        duals: Duals = Implied(model)
        gap, is_solved = 1 - start.bound.value / problem.scale(objective), False
        while True:
            columns, lost = _chosen(problem, model, duals, objective)
            is_crowded = columns.shape[0] > most_columns(problem.data)
            is_ready = is_solved and bool((gap + lost <= AIM * goal).all())
            if is_ready or (is_solved and is_crowded) or problem.work.passes >= _ROUND_PASSES:
                break
            aim = max(0.5 * goal.min(), _FORCING * float(np.minimum(lost, 1.0).max()))
            part = replace(problem, data=problem.data.derive(_on_columns, columns), shared={}, work=Work())
            share = max(part.data.stored / problem.data.stored, 0.1)
            own = Model(backend.select(model.w, columns), model.b)
            found, passes = self.solve(part, own, {}, aim, STEP_PASSES / 2 / share)
            problem.work.passes += 1 + passes * share
            model, objective, is_solved = _widened(problem, found.best, columns), found.objective, True
            gap, duals = (
                1 - found.bound.value / problem.scale(objective),
                _widened_duals(problem, found, model, columns),
            )
        if is_ready:
            return Step(model, {"is_crowded": is_crowded}, duals=duals)
        return Step(model, {"is_crowded": is_crowded}, estimate=(gap + lost) * problem.scale(objective))

    def batches(self, problem: Problem, progress: Progress) -> list[np.ndarray]:
        """Outputs share a set, and the gathering of it."""
        return QuasiNewton().batches(problem, progress)

    def entry_passes(self, problem: Problem) -> float:
        return 2 * STEP_PASSES

    def is_spent(self, problem: Problem, progress: Progress) -> bool:
        return bool(progress.state.get("is_crowded", False))


def most_columns(data: Dataset) -> float:
    """A set is copied, and with more than half the columns it saves little."""
    return data.n_columns * min(0.5, workspace() / (16 * data.stored if data.is_sparse else 2 * data.nbytes))


def suits_column_set(problem: Problem) -> bool:
    """Of sparse rows a set keeps most entries, in the common columns. It only saves work on coefficients."""
    data = problem.data
    if problem.loss.has_kinks or not problem.penalty.is_mostly_l1:
        return False
    is_wide = not data.is_sparse or _ENTRIES_PER_COEFFICIENT * data.n_outputs * data.n_columns >= data.stored
    return is_wide and most_columns(data) >= _FIRST_COLUMNS * 1.5


def _chosen(problem: Problem, model: Model, duals: Duals, objective: np.ndarray) -> tuple[Array, np.ndarray]:
    """The next set, and the relative gap that the columns outside the model leave."""
    backend, xp, penalty, columns = problem.backend, problem.backend.xp, problem.penalty, problem.columns
    v, total, _ = problem.data.sum(dual_sums, problem.loss, duals)
    problem.work.passes += 1
    v, is_zero = problem.cost * (v - total[:, None] * columns.mean), model.w == 0.0
    excess = problem.loss.flat(backend, xp.where(is_zero, penalty.shrunk(backend, v, 1.0), 0.0))
    w = problem.loss.flat(backend, model.w) if problem.loss.is_unclipped else None
    lost = backend.to_host(penalty.residual_cost(backend, excess, backend.asarray(objective), w))
    distances = (penalty.threshold - xp.max(xp.abs(v), axis=0)) / xp.sqrt(columns.scatter[0, :] + TINY)
    distances = xp.where(xp.all(is_zero, axis=0), distances, -math.inf)
    support, wanted = backend.to_host(
        backend.count_positive(backend.stack([backend.floats(distances == -math.inf), -distances]))
    )
    # Some that are just short of the threshold will pass it as the others move.
    size = min(1.1 * wanted + 20, max(_GROWTH * support, _FIRST_COLUMNS), problem.data.n_columns)
    return backend.smallest(distances, int(size)), lost / problem.scale(objective)


def _widened(problem: Problem, model: Model, columns: Array) -> Model:
    return Model(problem.backend.put(constant_model(problem.data, np.zeros(0)).w, columns, model.w), model.b)


def _widened_duals(problem: Problem, found: Progress, model: Model, columns: Array) -> Duals:
    duals = found.duals
    if isinstance(duals, Implied) and duals.direction:
        return Implied(*(_widened(problem, own, columns) for own in (duals.model, duals.direction)))
    return duals if isinstance(duals, RowState) else Implied(model)


def _on_columns(partition: Partition, columns: Array) -> Partition:
    X = stacked(partition.source.over_chunks(lambda X, _: X.columns(columns)))
    return replace(partition, source=Source(X, partition.backend, X.dtype))
