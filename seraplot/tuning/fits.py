"""The folds' fits along the path, each from its own solution at the value before.

No fit starts from another fold's model, which has seen its held-out rows and might pass for its optimum.
With one output, the folds and a block of values first step together as variants of one problem.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from seraplot.backend.memory import row_budget, workspace
from seraplot.data.dataset import LocalDataset
from seraplot.objectives.penalty import Penalty
from seraplot.solvers.driver import Driver, Status
from seraplot.solvers.groups import Run
from seraplot.solvers.methods.resident import only_partition
from seraplot.solvers.plan import plan_for, plan_for_variants
from seraplot.solvers.problem import THREADED_ENTRIES, Baseline, Model, Problem, Work
from seraplot.tuning.compression import compressed, suits_compression

# On a CPU, values step together while their scores are this few: calls then cost more than warm starts save.
_BLOCK_SCORES = 2**17
# What a variant holds for each row.
_VARIANT_BYTES = 24
# Folds take a thread each up to this many entries. Beyond that their passes use the threads.
_THREADED_FOLDS = 2**24


@dataclass(frozen=True)
class Solution:
    model: Model
    gap: float
    status: Status


class PathFits:
    """`problems` are the folds' mean losses. `penalty(value, weight)` is that of a fold of so much weight.

    `last` holds each fold's latest model, and `is_together` whether variants still pay: all that a
    checkpoint needs.
    """

    def __init__(
        self,
        problems: list[Problem],
        penalty: Callable[[float, float], Penalty],
        tol: float,
        max_iter: int,
        is_penalised: bool,
    ) -> None:
        self._weights, self._penalty = [problem.constant.weight for problem in problems], penalty
        self._tol, self._max_iter, self._centres = tol, max_iter, None
        if is_penalised and suits_compression(problems[0], len(problems)):
            problems, self._centres = compressed(problems)
        self._problems, first = problems, problems[0]
        self._shared: dict[str, Any] = {}
        self.last: list[Model] | None = None
        is_single = (
            first.data.is_local
            and first.data.n_outputs == 1
            and not any(only_partition(own.data).classes for own in problems)
        )
        self.is_together = is_penalised and is_single and not first.loss.has_kinks and self._most_values() > 0

    def block_size(self) -> int:
        """How many values `solve` should be given at once."""
        data = self._problems[0].data
        if not self.is_together:
            return 1
        most = (
            self._most_values()
            if data.accelerated
            else _BLOCK_SCORES // (len(self._problems) * (data.n_rows + 8 * data.n_columns))
        )
        return max(1, min(most, self._most_values()))

    def solve(self, values: list[float]) -> list[list[Solution]]:
        """For each value, each fold's solution."""
        data, found = self._problems[0].data, []
        together = self._together(values) if self.is_together else None
        is_threaded = data.is_resident and THREADED_ENTRIES <= data.stored * data.n_outputs <= _THREADED_FOLDS
        for i, value in enumerate(values):
            tasks = [
                (fold, value, together[i][fold] if together else None) for fold in range(len(self._problems))
            ]
            own = data.backend.map(self._alone, tasks) if is_threaded else list(map(self._alone, tasks))
            self.last = [solution.model for solution in own]
            if self._centres:
                own = [
                    replace(one, model=centre.restored(one.model))
                    for one, centre in zip(own, self._centres, strict=True)
                ]
            found.append(own)
        return found

    def _most_values(self) -> int:
        data, count = self._problems[0].data, len(self._problems)
        most = row_budget(data.nbytes) / (count * (_VARIANT_BYTES * data.n_rows + 200 * data.n_columns))
        return int(min(most, workspace() / (count * 32 * data.stored)) if self._centres else most)

    def _alone(self, task: tuple[int, float, Solution | None]) -> Solution:
        fold, value, known = task
        if known and known.status is Status.PROVEN:
            return known
        own = self._problems[fold]
        shared: dict[str, Any] = {
            name: own.shared[name] for name in ("columns", "basis") if name in own.shared
        }
        self._problems[fold] = own = replace(
            own, penalty=self._penalty(value, self._weights[fold]), shared=shared, work=Work()
        )
        driver = Driver(own, plan_for(own), self._tol)
        run = self._finished(
            driver, driver.warm(known.model if known else self.last[fold] if self.last else None)
        )
        return Solution(run.result(own.backend).best, float(driver.gap(run).max()), driver.status(run))

    def _together(self, values: list[float]) -> list[list[Solution]] | None:
        problem, count = self._variants(values), len(self._problems)
        backend, plan, start = problem.backend, plan_for_variants(problem), None
        if not plan:
            self.is_together = False
            return None
        if self.last:
            start = Model(
                *(
                    backend.xp.concat([getattr(model, name) for model in self.last] * len(values))
                    for name in "wb"
                )
            )
        driver = Driver(problem, plan, self._tol)
        run = self._finished(driver, driver.start(start))
        best, gaps = run.result(backend).best, driver.gap(run).tolist()
        found = [
            Solution(
                Model(best.w[k : k + 1, :], best.b[k : k + 1]),
                gap,
                Status.PROVEN if gap <= self._tol else Status.RUNNING,
            )
            for k, gap in enumerate(gaps)
        ]
        self.is_together = min(gaps[-count:]) <= self._tol  # weaker values would only be harder
        return [found[first : first + count] for first in range(0, len(found), count)]

    def _variants(self, values: list[float]) -> Problem:
        """Each fold at each value, under the weakest penalty. The others' losses count for less."""
        problems, backend = self._problems, self._problems[0].backend
        penalties = [self._penalty(value, weight) for value in values for weight in self._weights]
        weakest = min(penalties, key=lambda penalty: penalty.strength)
        factors = np.array([weakest.strength / penalty.strength for penalty in penalties])
        costs = factors * np.tile([problem.cost for problem in problems], len(values))
        weights = backend.stack([only_partition(problem.data).weights for problem in problems])
        weights = backend.asarray(costs.reshape(len(values), -1, 1)) * weights
        partition = only_partition(problems[0].data)
        data = LocalDataset(partition.with_same_rows(weights=backend.xp.reshape(weights, (len(costs), -1))))

        def of_each(read: Callable[[Problem], np.ndarray]) -> np.ndarray:
            return np.tile(np.concatenate([read(problem) for problem in problems]), len(values))

        mean, intercept, loss, positives = (
            of_each(lambda problem, name=name: getattr(problem.constant, name))  # type: ignore[misc]
            for name in ("mean", "intercept", "loss", "positives")
        )
        constant = Baseline(problems[0].total_cost, mean, intercept, costs * loss, positives)
        floor = factors * of_each(lambda problem: problem.floor)
        return replace(
            problems[0],
            data=data,
            penalty=weakest,
            cost=1.0,
            constant=constant,
            floor=floor,
            shared=self._shared,
            work=Work(),
        )

    def _finished(self, driver: Driver, run: Run) -> Run:
        for run in driver.iterations(run):  # noqa: B020
            if run.iteration >= self._max_iter:
                break
        return run
