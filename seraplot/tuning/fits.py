"""The folds' fits along the path, each from its own solution at the value before.

No fit starts from another fold's model, which has seen its held-out rows and might pass for its optimum.
With one output, the folds and a block of values first step together as variants of one problem. Once the path
has levelled off, the weakest value is solved next, and the others are interpolated where that is proven.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import numpy as np

from seraplot.backend.memory import row_budget, workspace
from seraplot.data.dataset import LocalDataset
from seraplot.objectives.penalty import Penalty
from seraplot.solvers.driver import Driver, Status
from seraplot.solvers.groups import Run
from seraplot.solvers.methods.resident import only_partition
from seraplot.solvers.plan import most_variants, plan_for, plan_for_variants
from seraplot.solvers.problem import THREADED_ENTRIES, Baseline, Model, Problem, Work
from seraplot.tuning.compression import compressed, suits_compression
from seraplot.tuning.interpolation import Solution, between, has_levelled

# On a CPU, values step together while their scores are this few: calls then cost more than warm starts save.
_BLOCK_SCORES = 2**17
# What a variant holds for each row.
_VARIANT_BYTES = 24
# Folds take a thread each up to this many entries. Beyond that their passes use the threads.
_THREADED_FOLDS = 2**24


class PathFits:
    """`problems` are the folds' mean losses. `penalty(value, weight)` is that of a fold of so much weight.

    `last` holds each fold's latest solution, `is_together` whether variants still pay, and `is_level` whether
    the path has levelled off: all that a checkpoint needs.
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
        self.last: list[Solution] | None = None
        self.is_level = False
        is_single = (
            first.data.is_local
            and first.data.n_outputs == 1
            and not any(only_partition(own.data).classes for own in problems)
        )
        self.is_together = is_penalised and is_single and self._most_values() > 0

    def block_size(self) -> float:
        """How many values `solve` should be given at once."""
        return math.inf if self.is_level else self._values_together()

    def solve(self, values: list[float]) -> list[list[Solution]]:
        """For each value, each fold's solution."""
        found: list[list[Solution]] = []
        start, end = self.last, []
        if self.is_level and start and len(values) > self._values_together():
            end, values = self._solved(values[-1:]), values[:-1]
            self.last = start
        while left := values[len(found) :]:
            own = end and self._between(end[0], left[0])
            found += [own] if own else self._solved(left[: self._values_together()])
        *_, before, self.last = None, start, *(found := found + end)
        self.is_level = bool(before and has_levelled(self._problems[0], before[0], found[-1][0]))
        if not self._centres:
            return found
        return [
            [
                replace(one, model=centre.restored(one.model))
                for one, centre in zip(own, self._centres, strict=True)
            ]
            for own in found
        ]

    def solve_aside(self, values: list[float]) -> list[list[Solution]]:
        """The same for values that do not follow the last, which leaves the path as it was."""
        kept, self.last, self.is_level = (self.last, self.is_level), None, False
        try:
            return self.solve(values)
        finally:
            self.last, self.is_level = kept

    def _values_together(self) -> int:
        data, most = self._problems[0].data, self._most_values() if self.is_together else 1
        cached = _BLOCK_SCORES // (len(self._problems) * (data.n_rows + 8 * data.n_columns))
        return max(1, most if data.accelerated else min(most, cached))

    def _most_values(self) -> int:
        data, count = self._problems[0].data, len(self._problems)
        most = min(
            row_budget(data.nbytes) / (_VARIANT_BYTES * data.n_rows + 200 * data.n_columns),
            most_variants(self._problems[0]),
        )
        return int((min(most, workspace() / (32 * data.stored)) if self._centres else most) / count)

    def _between(self, weakest: list[Solution], value: float) -> list[Solution] | None:
        folds = zip(self._problems, self.last or (), weakest, self._weights, strict=True)
        found = [
            between(own, strong, weak, self._penalty(value, weight), self._tol)
            for own, strong, weak, weight in folds
        ]
        return cast(list[Solution], found) if all(found) else None

    def _solved(self, values: list[float]) -> list[list[Solution]]:
        data, found = self._problems[0].data, []
        together = self._together(values) if self.is_together else None
        is_threaded = data.is_resident and THREADED_ENTRIES <= data.stored * data.n_outputs <= _THREADED_FOLDS
        for i, value in enumerate(values):
            tasks = [
                (fold, value, together[i][fold] if together else None) for fold in range(len(self._problems))
            ]
            self.last = data.backend.map(self._alone, tasks) if is_threaded else list(map(self._alone, tasks))
            found.append(self.last)
        return found

    def _alone(self, task: tuple[int, float, Solution | None]) -> Solution:
        fold, value, known = task
        if known and known.status is Status.PROVEN:
            return known
        own, start = self._problems[fold], known or (self.last[fold] if self.last else None)
        shared: dict[str, Any] = {
            name: own.shared[name] for name in ("columns", "basis") if name in own.shared
        }
        self._problems[fold] = own = replace(
            own, penalty=self._penalty(value, self._weights[fold]), shared=shared, work=Work()
        )
        driver = Driver(own, plan_for(own), self._tol)
        run = self._finished(driver, driver.warm(start.model if start else None))
        found = run.result(own.backend)
        return Solution(
            model=found.best,
            penalty=own.penalty,
            objective=found.objective,
            gap=driver.gap(run),
            status=driver.status(run),
        )

    def _together(self, values: list[float]) -> list[list[Solution]] | None:
        penalties = [self._penalty(value, weight) for value in values for weight in self._weights]
        problem, count = self._variants(penalties), len(self._problems)
        backend, plan, start = problem.backend, plan_for_variants(problem), None
        if not plan:
            self.is_together = False
            return None
        if self.last:
            start = Model(
                *(
                    backend.xp.concat([getattr(own.model, name) for own in self.last] * len(values))
                    for name in "wb"
                )
            )
        driver = Driver(problem, plan, self._tol)
        run = self._finished(driver, driver.start(start))
        result, gaps = run.result(backend), driver.gap(run)
        found = [
            Solution(
                model=Model(result.best.w[k : k + 1, :], result.best.b[k : k + 1]),
                penalty=penalty,
                objective=result.objective[k : k + 1] * (penalty.strength / problem.penalty.strength),
                gap=gaps[k : k + 1],
                status=Status.PROVEN if gaps[k] <= self._tol else Status.RUNNING,
            )
            for k, penalty in enumerate(penalties)
        ]
        self.is_together = bool(gaps[-count:].min() <= self._tol)  # weaker values would only be harder
        return [found[first : first + count] for first in range(0, len(found), count)]

    def _variants(self, penalties: list[Penalty]) -> Problem:
        """Each fold at each value, under the weakest penalty. The others' losses count for less."""
        problems, backend, count = (
            self._problems,
            self._problems[0].backend,
            len(penalties) // len(self._problems),
        )
        weakest = min(penalties, key=lambda penalty: penalty.strength)
        factors = np.array([weakest.strength / penalty.strength for penalty in penalties])
        costs = factors * np.tile([problem.cost for problem in problems], count)
        weights = backend.stack([only_partition(problem.data).weights for problem in problems])
        weights = backend.asarray(costs.reshape(count, -1, 1)) * weights
        partition = only_partition(problems[0].data)
        data = LocalDataset(partition.with_same_rows(weights=backend.xp.reshape(weights, (len(costs), -1))))

        def of_each(read: Callable[[Problem], np.ndarray]) -> np.ndarray:
            return np.tile(np.concatenate([read(problem) for problem in problems]), count)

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
