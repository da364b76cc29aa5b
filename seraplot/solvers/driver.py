"""The only loop. It asks methods for steps, keeps the best model and bound, and stops on the gap."""

from collections.abc import Iterator
from dataclasses import replace
from enum import Enum

import numpy as np

from seraplot.solvers.certificate import Bound, certify, round_off
from seraplot.solvers.groups import Group, Run
from seraplot.solvers.method import STEP_PASSES, Plan, State
from seraplot.solvers.problem import EPS, THREADED_ENTRIES, Model, Problem, choose, constant_model

# One iteration aims to cut the gap by no more than this, so that a tight tol still shows progress.
_DEEPEST_CUT = 2e-5
# A method makes headway by cutting the gap to this share. Less is asked of the last in a plan.
_HEADWAY, _LAST_HEADWAY = 0.5, 0.99
_MOST_PATIENCE = 25 * STEP_PASSES
# After a warm start, scores are taken to be this share of a typical residual from their final values.
_WARM_WIDTH = 0.2
# A gap within this many times its round-off cannot be expected to fall.
_ROUND_OFF_MARGIN = 8


class Status(Enum):
    PROVEN = "proven"
    RUNNING = "running"
    ROUND_OFF = "round-off"
    STALLED = "stalled"


class Driver:
    """Minimises `problem` to a relative gap of `tol`, or as far as round-off allows if that is 0."""

    def __init__(self, problem: Problem, plan: Plan, tol: float, keeps_duals: bool = False) -> None:
        self.problem, self.plan, self.tol, self._keeps_duals = problem, plan, tol, keeps_duals
        self._holds_all = problem.data.n_outputs <= problem.data.held_outputs
        self._wholes: dict[bool, Problem] = {}  # keyed by whether it is widened
        self._problems: dict[tuple[int, ...], Problem] = {}

    def start(self, model: Model | None = None, state: State | None = None, is_cold: bool = False) -> Run:
        """From `model` where it beats the constant one, and then past the plan's starters.

        With `is_cold` the model is taken as it is, through the whole plan.
        """
        problem, count = self.problem, self.problem.n_objectives
        intercept, lowest = problem.best_constant()
        best, stage, scores = constant_model(problem.data, intercept), 0, None
        if model is not None:
            known = certify(problem, model, keeps_scores=self._holds_all)
            is_better = (known.objective < lowest) | is_cold
            best = choose(problem.backend, is_better, known.model, best)
            lowest, scores = np.where(is_better, known.objective, lowest), known.scores
            stage = 0 if is_cold or not is_better.any() else self.first_warm_stage
        zeros = np.zeros(count)
        group = Group(
            best=best,
            objective=lowest,
            bound=Bound(zeros, zeros),
            model=best,
            value=lowest,
            state=state or {},
            scores=scores if model is not None and best is known.model else None,
            outputs=np.arange(count),
            stage=stage,
            round_off=zeros,
            record=lowest,
            waited=zeros,
        )
        return Run(groups=[group])

    def warm(self, model: Model | None, state: State | None = None) -> Run:
        """From the solution of a problem like this one, if there is any."""
        run = self.start(model)
        if model is None or (group := run.groups[0]).stage != self.first_warm_stage:
            return run
        width = _WARM_WIDTH * self.problem.residual_size(group.objective)
        return Run(groups=[replace(group, state={"width": width} | (state or {}))])

    def resumed(self, run: Run) -> Run:
        """A stored run, with its round-off judged as finely as this `tol` needs."""
        return replace(run, groups=[self._with_round_off(group) for group in run.groups])

    @property
    def first_warm_stage(self) -> int:
        return next((stage for stage, method in enumerate(self.plan) if not method.is_starter), 0)

    def iterations(self, run: Run) -> Iterator[Run]:
        """The run after each iteration, which is as many steps as there are unfinished objectives.

        Where the rows of all outputs cannot be held at once, those that hold theirs go on first.
        """
        done, going = self._routed(run.groups)
        while going:
            due, passes = sum(len(group.outputs) for group in going), 0.0
            names: dict[str, None] = {}
            while going and due > 0:
                active, going = self._admitted(going)
                due -= sum(len(group.outputs) for group in active)
                names |= dict.fromkeys(self.plan[group.stage].name for group in active)
                active, work = self._stepped(active)
                finished, active = self._routed(active)
                done, going, passes = done + finished, active + going, passes + work
                live = {(group.is_widened, *group.outputs.tolist()) for group in going}
                self._problems = {key: own for key, own in self._problems.items() if key in live}
            run = Run(
                groups=done + going,
                iteration=run.iteration + 1,
                passes=run.passes + passes,
                method="+".join(names),
            )
            yield run

    def gap(self, run: Run) -> np.ndarray:
        """The proven relative gap of each output."""
        return run.vector(self._gap)

    def status(self, run: Run) -> Status:
        """That of the output that is worst off."""
        found = {status for group in run.groups for status in self._statuses(group)}
        return next(
            s for s in (Status.RUNNING, Status.STALLED, Status.ROUND_OFF, Status.PROVEN) if s in found
        )

    def _gap(self, group: Group) -> np.ndarray:
        scale = np.maximum(group.objective, self.problem.floor[group.outputs])
        return np.minimum((abs(group.objective - group.bound.value) + group.round_off) / scale, 1.0)

    def _statuses(self, group: Group) -> list[Status]:
        is_exact = group.objective - group.bound.value <= _ROUND_OFF_MARGIN * group.round_off
        rest = Status.RUNNING if group.stage < len(self.plan) else Status.STALLED
        return [
            Status.PROVEN if gap <= self.tol else Status.ROUND_OFF if exact else rest
            for gap, exact in zip(self._gap(group).tolist(), is_exact.tolist(), strict=True)
        ]

    def _problem_of(self, group: Group) -> Problem:
        if group.is_widened not in self._wholes:
            self._wholes[group.is_widened] = whole = (
                self.problem.widened() if group.is_widened else self.problem
            )
            if not whole.penalty.is_ridge:
                _ = whole.columns  # as `Method.prepare` does, for the certificate
        if (key := (group.is_widened, *group.outputs.tolist())) not in self._problems:
            self._problems[key] = self._wholes[group.is_widened].of_outputs(group.outputs.tolist())
        return self._problems[key]

    def _admitted(self, groups: list[Group]) -> tuple[list[Group], list[Group]]:
        """Those that step now, and those that wait until there is room for their row state."""
        if self._holds_all:
            return groups, []
        active, waiting, room = [], [], self.problem.data.held_outputs
        for group in sorted(groups, key=lambda group: not group.holds_rows):
            method = self.plan[group.stage]
            need = 0 if method.is_lean or method.is_starter else len(group.outputs)
            if need <= room or group.holds_rows:
                active.append(group)
                room = max(0, room - need)
            else:
                waiting.append(group)
        return active, waiting

    def _stepped(self, groups: list[Group]) -> tuple[list[Group], float]:
        """The groups after a step each, and the passes over all outputs that it was worth."""
        data, problems = self.problem.data, [self._problem_of(group) for group in groups]
        for group, own in zip(groups, problems, strict=True):
            self.plan[group.stage].prepare(own)
        tasks = list(zip(groups, problems, strict=True))
        is_threaded = data.is_resident and data.stored * data.n_outputs >= THREADED_ENTRIES
        # Each batch of a starter is as large as the budget allows.
        is_threaded &= self._holds_all or not any(self.plan[group.stage].is_starter for group in groups)
        stepped = data.backend.map(self._step, tasks) if is_threaded else list(map(self._step, tasks))
        return stepped, sum(own.work.passes * own.data.n_outputs for own in problems) / data.n_outputs

    def _step(self, task: tuple[Group, Problem]) -> Group:
        group, problem = task
        problem.work.passes = 1.0  # the certificate's
        floor = 0.5 * _ROUND_OFF_MARGIN * group.round_off / problem.scale(group.objective)
        gap = self._gap(group)
        # A gap just over tol shows that the method's own estimate runs low, so more is asked of it.
        goal = np.maximum(np.maximum(np.minimum(self.tol, gap / 3), floor), _DEEPEST_CUT * gap)
        method = self.plan[group.stage]
        step = method.step(problem, group, goal)
        keeps_scores = not method.is_lean and (self._holds_all or not method.is_starter)
        known = certify(problem, step.model, step.duals, keeps_scores, 0.9 * self.tol)

        # Between objectives that differ by round-off, the later model has had more steps.
        is_better = known.objective <= group.objective + group.round_off * (self.tol == 0)
        objective, bound = np.where(is_better, known.objective, group.objective), group.bound
        if offered := known.bound or step.bound:
            is_higher = offered.value > bound.value
            bound = Bound(
                np.where(is_higher, offered.value, bound.value),
                np.where(is_higher, offered.dual_norm, bound.dual_norm),
            )
            if self._keeps_duals and is_higher.all():
                group = replace(group, duals=step.duals)
        best = choose(problem.backend, is_better, known.model, group.best)
        group = replace(
            group, model=known.model, value=known.objective, scores=known.scores, state=step.state
        )
        group = self._with_round_off(replace(group, best=best, objective=objective, bound=bound), problem)
        return self._assessed(group, problem.work.passes, step.estimate)

    def _assessed(self, group: Group, passes: float, estimate: np.ndarray | None) -> Group:
        """With its wait for headway after a step of this many passes."""
        left, is_last = group.objective - group.bound.value, group.stage == len(self.plan) - 1
        left = left if estimate is None else estimate
        has_headway = left < (_LAST_HEADWAY if is_last else _HEADWAY) * group.record
        # A short step counts for more than its passes, or they could go on for hundreds of iterations.
        waited = np.where(has_headway, 0.0, group.waited + max(passes, STEP_PASSES / 4))
        return replace(group, record=np.where(has_headway, left, group.record), waited=waited)

    def _with_round_off(self, group: Group, problem: Problem | None = None) -> Group:
        problem, bound = problem or self._problem_of(group), group.bound
        left = group.objective - bound.value
        negligible = 0.1 * np.maximum(self.tol * problem.scale(group.objective), left / _ROUND_OFF_MARGIN)
        error = round_off(problem, group.best, group.objective, bound.dual_norm, negligible)
        # No true bound is above an objective. One that is has lost its digits, and proves nothing.
        # The two are sums over the rows, perhaps in different orders.
        summing = EPS[False] * problem.data.n_rows**0.5 * group.objective
        is_true = left >= -_ROUND_OFF_MARGIN * (error + summing)
        return replace(
            group, round_off=error, bound=Bound(np.where(is_true, bound.value, 0.0), bound.dual_norm)
        )

    def _routed(self, groups: list[Group]) -> tuple[list[Group], list[Group]]:
        """The finished groups and the others, each with the method that is next for it."""
        done, going, pending = [], [], groups[::-1]
        while pending:
            group = pending.pop()
            statuses = self._statuses(group)
            is_single = self.problem.data.is_single and not group.is_widened
            if is_single and self.tol and (Status.ROUND_OFF in statuses or Status.STALLED in statuses):
                pending.append(self._widened(group))
                continue
            is_running = np.array([status is Status.RUNNING for status in statuses])
            if not is_running.all():
                data = self._problem_of(group).data
                done.append(
                    replace(group.restarted(group.stage, kept=()), scores=None).part(data, ~is_running)
                )
                pending += [group.part(data, is_running)] if is_running.any() else []
                continue
            problem, method = self._problem_of(group), self.plan[group.stage]
            has_stalled = group.waited >= self._patience(problem, group)
            if (leaves := has_stalled | method.is_spent(problem, group)).any():
                pending += [] if leaves.all() else [group.part(problem.data, ~leaves)]
                leaving = group.restarted(group.stage + 1).part(problem.data, leaves)
                pending.append(self._widened(leaving) if is_single and has_stalled.any() else leaving)
            elif len(group.outputs) > 1 and len(batches := method.batches(problem, group)) > 1:
                numbers = np.arange(len(group.outputs))
                going += [group.part(problem.data, np.isin(numbers, batch)) for batch in batches]
            else:
                going.append(group)
        return done, going

    def _patience(self, problem: Problem, group: Group) -> float:
        """The passes that a method may take without headway: more, the dearer it or the next one is."""
        own, *later = self.plan[group.stage :]
        if own.is_starter:  # it offers no bound, and knows when it is spent
            return np.inf
        if not later:
            return _MOST_PATIENCE
        return min(max(own.entry_passes(problem), later[0].entry_passes(problem) / 8), _MOST_PATIENCE)

    def _widened(self, group: Group) -> Group:
        """The group in float64. What float32 proved stands, less its round-off."""
        bound = Bound(np.maximum(group.bound.value - group.round_off, 0.0), group.bound.dual_norm)
        group = replace(group, is_widened=True, bound=bound, scores=None)
        group = replace(group, objective=certify(self._problem_of(group), group.best).objective)
        stage = group.stage if group.stage < len(self.plan) else self.first_warm_stage
        return self._with_round_off(group).restarted(stage)
