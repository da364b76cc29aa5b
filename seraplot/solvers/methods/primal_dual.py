"""Finds the saddle point of `cost · Σ sᵢ (conjugate(uᵢ) − uᵢ fᵢ) + penalty(w)` in the model and the duals u.

Under L1, wide data has about as many coefficients as rows on the margin, and Newton steps change either set
only a few at a time. Here one pass moves all of both: a proximal step in the model, then one in the duals
(PDHG; Chambolle and Pock 2011). Steps are reflected and drawn back toward the start of their cycle (restarted
Halpern iteration; Lu and Yang 2024). Between cycles the two step lengths are rebalanced.

A step needs of each side only its *lead*, the point plus its step length times its gradient.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from seraplot.backend.base import TINY, Array
from seraplot.backend.matrix import Matrix
from seraplot.data.dataset import row_pass
from seraplot.data.partition import Partition
from seraplot.data.source import joined
from seraplot.objectives.piecewise import Piecewise
from seraplot.solvers.duals import dual_sums
from seraplot.solvers.expansion import gram_product
from seraplot.solvers.lasso import exact_lasso_step
from seraplot.solvers.method import STEP_PASSES, Method, Progress, State, Step
from seraplot.solvers.preconditioner import Preconditioner
from seraplot.solvers.problem import EPS, Model, Problem
from seraplot.solvers.scoring import row_scores, scores_of, smoothed_duals

# A cycle takes this share of the steps so far, and at least this many.
_CYCLE_SHARE, _SHORTEST_CYCLE = 0.3, 20
_POWER_STEPS, _NORM_MARGIN = 20, 1.15


class _Scaling:
    """Step lengths, for centred columns and x = (w, the score of the mean row).

    A column's or a row's is inverse to its squared length, and heavy columns share a dense block. Steps
    converge if X has a norm under 1 in those scales, which the power method finds.
    """

    def __init__(self, problem: Problem) -> None:
        data, backend, xp, columns = problem.data, problem.backend, problem.backend.xp, problem.columns
        self.problem, self.mean, scatter = problem, columns.mean[0, :], columns.scatter[0, :]
        # The scatter of a constant column is round-off.
        noise = (EPS[data.is_single] ** 0.6 * problem.total_cost) * self.mean**2
        gain = backend.floats(scatter > 0.0) / (scatter + noise + TINY)
        typical = float(xp.sum(gain * scatter)) / problem.total_cost + TINY
        self.of_rows = data.apply(_row_steps, gain, self.mean, typical)
        self.of_columns = xp.concat([gain, backend.asarray([problem.fit_intercept / problem.total_cost])])
        self.penalised = backend.asarray(np.append(np.ones(data.n_columns), 0.0))
        self.heavy, self.norm = columns.heavy, 1.0
        if self.heavy is not None:
            self.block = Preconditioner(data, columns.of_heavy(backend), problem.penalty, True, 0.0)
        force = backend.asarray(np.random.default_rng(problem.seed).standard_normal((1, data.n_columns + 1)))
        for _ in range(_POWER_STEPS):
            x = self.move(force)
            norm = xp.sqrt(backend.dots(x, force))
            force = self.force(*data.sum(_image, self.of_rows, self.model(x / (norm + TINY))))
        self.norm = _NORM_MARGIN * float(norm[0]) + TINY

    def model(self, x: Array) -> Model:
        w = 1.0 * x[:, :-1]  # a view would be summed in another order than its copy in a checkpoint
        return Model(w, x[:, -1] - w @ self.mean)

    def force(self, v: Array, total: Array) -> Array:
        """`Xᵀβ` and `Σβ` in the coordinates of x."""
        total = total[:, None]
        return self.problem.cost * self.problem.backend.xp.concat([v - total * self.mean, total], axis=1)

    def move(self, force: Array) -> Array:
        """The step in x for a force, times `norm`."""
        backend, move = self.problem.backend, self.of_columns * force
        return (
            move
            if self.heavy is None
            else backend.put(move, self.heavy, self.block.solve(backend.select(force, self.heavy)))
        )

    def squared_length(self, move: Array) -> Array:
        """In the norm that the steps are taken in."""
        backend, force = self.problem.backend, move / (self.of_columns + TINY)
        if self.heavy is not None:
            force = backend.put(force, self.heavy, self.block.product(backend.select(move, self.heavy)))
        return self.norm * backend.dots(move, force)

    def prox(self, step: Array) -> Callable[[Array, Array], Array]:
        """Of the penalty, for steps of `step` (K, 1) times `move`. It takes the lead and a guess."""
        problem, backend, penalty, heavy = (
            self.problem,
            self.problem.backend,
            self.problem.penalty,
            self.heavy,
        )
        steps = step * (self.penalised * self.of_columns)
        if heavy is None:
            return lambda lead, _: penalty.prox(backend, lead, steps)
        block = self.block.moments.scaled(1.0 / step[:, 0])
        hessian = Preconditioner(problem.data, block, penalty, True, penalty.curvature)

        def prox(lead: Array, guess: Array) -> Array:
            w, own = backend.select(guess, heavy), backend.select(lead, heavy)
            w = exact_lasso_step(
                hessian, hessian.product(w - own) + penalty.gradient(own), w, penalty.threshold
            )
            return backend.put(penalty.prox(backend, lead, steps), heavy, w)

        return prox


class PrimalDual(Method):
    name = "primal-dual"

    def entry_passes(self, problem: Problem) -> float:
        return 25 * STEP_PASSES

    def prepare(self, problem: Problem) -> None:
        if "scaling" not in problem.shared:
            problem.shared["scaling"] = _Scaling(problem)

    def step(self, problem: Problem, start: Progress, goal: np.ndarray) -> Step:
        data, backend, scaling = problem.data, problem.backend, problem.shared["scaling"]
        state = dict(start.state) if "x" in start.state else _first_state(problem, start, scaling)
        while problem.work.passes < STEP_PASSES:
            if state["steps"] == state["cycle_end"]:
                state = _restarted(problem, state, scaling)
            ratio = backend.asarray(state["balance"][:, None])
            step, rows = ratio / scaling.norm, data.apply(_pair, state["duals"], state["row_lead"])
            prox = scaling.prox(step)
            last = min(state["cycle_end"], state["steps"] + STEP_PASSES - int(problem.work.passes))
            for number in range(state["steps"] + 1, last + 1):
                kept = 1 - 1 / (number - state["cycle_start"] + 1)
                state["x"] = x = prox(state["lead"], state["x"])
                own = problem.loss, scaling.model(x), scaling.of_rows, 1.0 / ratio, kept
                rows, sums = data.update(_step_rows, rows, state["first_row_lead"], *own)
                state["move"] = move = scaling.move(scaling.force(*sums))
                state["lead"] = backend.fused(_reflected)(
                    x, step, move, state["lead"], state["first_lead"], kept
                )
            problem.work.passes += last - state["steps"]
            state |= {
                "steps": last,
                "duals": data.apply(_entry, rows, 0),
                "row_lead": data.apply(_entry, rows, 1),
            }
        return Step(scaling.model(state["x"]), state, duals=state["duals"])


def _first_state(problem: Problem, start: Progress, scaling: _Scaling) -> State:
    model, loss, size = start.model, problem.loss, problem.residual_size(start.objective)
    duals = start.state.get("duals") or smoothed_duals(problem, scores_of(problem, model, start.scores), size)
    return {
        "x": problem.backend.xp.concat([model.w, (model.b + model.w @ scaling.mean)[:, None]], axis=1),
        "move": scaling.move(scaling.force(*problem.data.sum(dual_sums, loss, duals)[:2])),
        "duals": duals,
        "balance": size / loss.cap if loss.has_kinks else np.ones_like(size),  # x's step over the duals'
        "steps": 0,
        "cycle_end": 0,
    }


def _restarted(problem: Problem, state: State, scaling: _Scaling) -> State:
    """A new cycle. The balance moves toward the ratio of how far each side went in the last."""
    data, backend, x, balance = problem.data, problem.backend, state["x"], state["balance"]
    if state["steps"]:
        of_rows = problem.cost * data.sum(_moved, state["duals"], state["first_duals"], scaling.of_rows)
        of_x, of_rows = backend.read(scaling.squared_length(x - state["first_x"]), of_rows)
        wanted = np.where(of_x * of_rows > 0, np.sqrt(of_x / (of_rows + TINY)), balance)
        balance = balance * (wanted / balance) ** 0.7
    ratio = backend.asarray(balance[:, None])
    lead = x + (ratio / scaling.norm) * state["move"]
    row_lead = data.apply(_row_lead, state["duals"], scaling.model(x), scaling.of_rows, 1.0 / ratio)
    problem.work.passes += 1
    return state | {
        "balance": balance,
        "first_x": x,
        "first_duals": state["duals"],
        **dict.fromkeys(("lead", "first_lead"), lead),
        **dict.fromkeys(("row_lead", "first_row_lead"), row_lead),
        "cycle_start": state["steps"],
        "cycle_end": state["steps"] + max(_SHORTEST_CYCLE, int(_CYCLE_SHARE * state["steps"])),
    }


def _reflected(
    _: Any, point: Array, step: Array, force: Array, lead: Array, first: Array, kept: float
) -> Array:
    return first + kept * (2.0 * (point + step * force) - lead - first)


def _row_steps(partition: Partition, gain: Array, mean: Array, typical: float) -> Array:
    """No row counts as shorter than a tenth of a typical one."""

    def lengths(X: Matrix, _: slice) -> Array:
        return X.square_scores(gain) - 2.0 * X.scores(gain * mean) + (gain * mean) @ mean

    squares = joined(partition.backend, partition.source.over_chunks(lengths))
    return 1.0 / partition.backend.xp.maximum(squares / typical, 0.01)


def _image(partition: Partition, steps: Array, direction: Model) -> tuple[Array, Array]:
    return gram_product(partition, partition.weighted(steps)[None, :], direction)


def _row_lead(partition: Partition, duals: Array, model: Model, steps: Array, ratio: Array) -> Array:
    return duals + (ratio * steps) * row_scores(partition, model)


def _step_rows(
    partition: Partition,
    state: tuple[Array, Array],
    first_lead: Array,
    loss: Piecewise,
    model: Model,
    steps: Array,
    ratio: Array,
    kept: float,
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    backend = partition.backend

    def step_chunk(X: Matrix, rows: slice) -> tuple[Array, Array, tuple[Array, Array]]:
        f, lead, step = model.scores(X), state[1][:, rows], ratio * steps[rows]
        duals = loss.envelope(1.0 / step).dual(backend, 2.0 * f - lead / step, partition.targets(rows))
        lead = backend.fused(_reflected)(duals, step, f, lead, first_lead[:, rows], kept)
        beta = partition.weighted(duals, rows)
        return duals, lead, (X.rmatvec(beta), backend.xp.sum(beta, axis=1))

    duals, lead, sums = row_pass(partition, step_chunk)
    return (duals, lead), sums


def _moved(partition: Partition, duals: Array, first: Array, steps: Array) -> Array:
    return partition.row_sums((duals - first) * (duals - first) / steps)


def _pair(_: Partition, first: Array, second: Array) -> tuple[Array, Array]:
    return first, second


def _entry(_: Partition, pair: tuple[Array, Array], index: int) -> Array:
    return pair[index]
