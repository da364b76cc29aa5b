"""Find the saddle point of `cost · Σ sᵢ (conjugate(uᵢ) − uᵢ fᵢ) + penalty(w)` in the model and the pulls u.

Under L1, wide data has about as many coefficients as rows on the margin, and Newton steps change
either set only a few at a time. Here a step is one pass that moves all of both: a proximal step in the
model, then one in the pulls (Chambolle and Pock 2011). Steps are reflected and drawn back toward the
start of their cycle (Lu and Yang 2024). Between cycles, the pulls prove a gap and the two step lengths
are rebalanced.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from seraplot.backend.base import Array
from seraplot.backend.matrix import Matrix
from seraplot.data.dataset import Dataset, row_pass, summed
from seraplot.data.partition import Partition
from seraplot.data.source import joined
from seraplot.objectives.losses import Piecewise
from seraplot.objectives.penalty import soft_threshold
from seraplot.solvers.duality import dual_objective
from seraplot.solvers.primal import curvature as curvatures
from seraplot.solvers.primal.curvature import Curvature, Plan
from seraplot.solvers.problem import Model, Problem, choose, evaluate, gram_product
from seraplot.solvers.searches import TINY

# A cycle takes this share of the steps so far, and at least this many.
_CYCLE_SHARE, _SHORTEST_CYCLE = 0.3, 20
_MOST_STEPS = 30_000
# After this many steps, it gives up unless the gap has fallen to this share since a third as many.
_PATIENCE, _HEADWAY = 5000, 0.8
_REBALANCING = 0.7
_POWER_STEPS, _NORM_MARGIN = 20, 1.15
# A spread under this share of the squared mean is round-off. Keyed by single precision.
_CONSTANT = {True: 1e-4, False: 1e-10}
_LEAST_ROW = 0.01  # no row counts as shorter than this share of the mean, squared


@dataclass(frozen=True)
class _Rows:
    """Row state (K, n). A step starts from `lead = pulls + step · scores`, which is all it needs of them."""

    reach: Array  # (n,): each row's step, relative to the others'
    pulls: Array
    scores: Array
    first_pulls: Array = None  # of the cycle
    first_lead: Array = None
    lead: Array = None


def primal_dual(
    data: Dataset, problem: Problem, model: Model, residual: np.ndarray, goal: float, seed: int
) -> tuple[Model, np.ndarray]:
    """The best model found and its proven gap, sought down to `goal`. `residual` (K,) is a typical one."""
    assert isinstance(problem.loss, Piecewise)
    saddle = _Saddle(data, problem, model, seed)
    balance = residual / problem.loss.cap if problem.loss.has_kinks else np.ones(data.n_outputs)
    lowest, bound, gaps, steps = evaluate(data, problem, model)[1], np.zeros(data.n_outputs), [(0, np.inf)], 0
    while steps < _MOST_STEPS:
        count = max(_SHORTEST_CYCLE, int(_CYCLE_SHARE * steps))
        wanted = saddle.cycle(count, balance)
        balance, steps = (
            np.where(wanted > 0, balance * (wanted / balance) ** _REBALANCING, balance),
            steps + count,
        )
        objective = evaluate(data, problem, saddle.model)[1]
        model, lowest = choose(data, objective < lowest, saddle.model, model), np.fmin(objective, lowest)
        bound = np.fmax(bound, dual_objective(data, problem, _pulls, saddle.rows))
        gap = np.maximum(lowest - bound, 0.0) / np.maximum(lowest, problem.floor)
        left = float((lowest - bound)[gap > goal].sum())
        earlier = min(then for when, then in gaps if 3 * when <= steps)
        if not left or (steps > _PATIENCE and left > _HEADWAY * earlier):
            break
        gaps.append((steps, left))
    return model, gap


class _Saddle:
    """The iterate, on centred columns: `x` is (w, the score of the mean row)."""

    def __init__(self, data: Dataset, problem: Problem, model: Model, seed: int) -> None:
        backend, xp = data.backend, data.backend.xp
        self.data, self.problem = data, problem
        plan = Plan(problem.cost, problem.fit_intercept, False, 1.0, [True])
        moments = curvatures.measured(data, _moments, plan)
        self.mean, spread = moments.mean[0, :], moments.spread[0, :]
        gain = backend.floats(spread > 0.0) / (spread + _CONSTANT[data.is_single] * self.mean**2 + TINY)
        self.rows, _ = data.update(_open, model, gain, self.mean, float(xp.sum(gain * spread)) + TINY)
        self.reach = xp.concat([gain, backend.asarray([float(problem.fit_intercept)])])
        self.reach = self.reach / (_NORM_MARGIN * self._squared_norm(seed) + TINY)
        self.x = xp.concat([model.w, (model.b + model.w @ self.mean)[:, None]], axis=1)
        self.force = 0.0 * self.x  # of the pulls on x
        self.penalised = backend.asarray(np.append(np.ones(data.n_columns), 0.0))

    @property
    def model(self) -> Model:
        return self._model(self.x)

    def cycle(self, count: int, balance: np.ndarray) -> np.ndarray:
        """Take steps, x's `balance` times as long as the pulls'. Returns the ratio of how far each went."""
        data, problem, backend = self.data, self.problem, self.data.backend
        ratio = backend.asarray(balance[:, None])
        step, row_step = ratio * self.reach, 1.0 / ratio
        threshold = (problem.penalty.l1 * self.penalised) * step
        decay = 1.0 / (1.0 + (problem.penalty.l2 * self.penalised) * step)
        first, first_lead = self.x, self.x + step * self.force
        lead = first_lead
        self.rows, _ = data.update(_restart, row_step, state=self.rows)
        for k in range(1, count + 1):
            self.x = decay * soft_threshold(backend, lead, threshold)
            self.rows, sums = data.update(
                _step, problem.loss, self.model, row_step, k / (k + 1), state=self.rows
            )
            self.force = self._force(*summed(sums))
            lead = backend.fused(_reflected)(self.x, step, self.force, lead, first_lead, k / (k + 1))
        moved = self.x - first
        own, rows = backend.read(
            backend.dots(moved, moved / (self.reach + TINY)), problem.cost * data.sum(_moved, state=self.rows)
        )
        return np.where(rows > 0, np.sqrt(own / (rows + TINY)), 0.0)

    def _model(self, x: Array) -> Model:
        w = 1.0 * x[:, :-1]  # a view would be summed in another order than its copy in a checkpoint
        return Model(w, x[:, -1] - w @ self.mean)

    def _force(self, combined: Array, total: Array) -> Array:
        total = total[:, None]
        return self.problem.cost * self.data.backend.xp.concat([combined - total * self.mean, total], axis=1)

    def _squared_norm(self, seed: int) -> Array:
        """Of X in the scales of the two steps, by the power method. Steps converge if it is under 1."""
        backend, xp = self.data.backend, self.data.backend.xp
        root = xp.sqrt(self.reach)
        v = backend.asarray(np.random.default_rng(seed).standard_normal((1, self.data.n_columns + 1)))
        for _ in range(_POWER_STEPS):
            v = root * self._force(*self.data.sum(_image, self._model(root * v), state=self.rows))
            norm = xp.sqrt(xp.sum(v * v))
            v = v / (norm + TINY)
        return norm


def _reflected(
    _: Any, point: Array, step: Array, force: Array, lead: Array, first: Array, kept: float
) -> Array:
    return first + kept * (2.0 * (point + step * force) - lead - first)


def _moments(partition: Partition, plan: Plan) -> Curvature:
    return curvatures.measure(partition, partition.row_weights()[None, :], plan)


def _open(partition: Partition, model: Model, gain: Array, mean: Array, typical: float) -> tuple[_Rows, None]:
    """A row's step is inverse to its squared length, as a column's is."""
    backend, lean = partition.backend, gain * mean

    def open_chunk(X: Matrix, _: slice) -> tuple[Array, Array]:
        return X.square_scores(gain) - 2.0 * X.scores(lean) + lean @ mean, model.scores(X)

    lengths, scores = (
        joined(backend, list(part)) for part in zip(*partition.source.over_chunks(open_chunk), strict=True)
    )
    return _Rows(1.0 / backend.xp.maximum(lengths / typical, _LEAST_ROW), 0.0 * scores, scores), None


def _image(partition: Partition, state: _Rows, direction: Model) -> tuple[Array, Array]:
    return gram_product(partition, partition.weighted(state.reach)[None, :], direction)


def _restart(partition: Partition, state: _Rows, step: Array) -> tuple[_Rows, None]:
    lead = state.pulls + (step * state.reach) * state.scores
    return replace(state, first_pulls=state.pulls, first_lead=lead, lead=lead), None


def _step(
    partition: Partition, state: _Rows, loss: Piecewise, model: Model, step: Array, kept: float
) -> tuple[_Rows, tuple[Array, Array]]:
    backend = partition.backend

    def step_chunk(X: Matrix, rows: slice) -> tuple[Array, Array, Array, tuple[Array, Array]]:
        f, lead, own = model.scores(X), state.lead[:, rows], step * state.reach[rows]
        # The proximal step of a pull is the pull of a loss that is softer by the inverse of the step.
        softer = Piecewise(loss.classifies, loss.edge, loss.softness + 1.0 / own, loss.cap)
        pulls = softer.pull(backend, 2.0 * f - lead / own, partition.targets(rows))
        lead = backend.fused(_reflected)(pulls, own, f, lead, state.first_lead[:, rows], kept)
        weighted = partition.weighted(pulls, rows)
        return pulls, f, lead, (X.combine(weighted), backend.xp.sum(weighted, axis=1))

    pulls, scores, lead, sums = row_pass(partition, step_chunk)
    return replace(state, pulls=pulls, scores=scores, lead=lead), sums


def _moved(partition: Partition, state: _Rows) -> Array:
    moved = state.pulls - state.first_pulls
    return partition.backend.dots(partition.weighted(moved / state.reach), moved)


def _pulls(_: Partition, state: _Rows, rows: slice) -> Array:
    return state.pulls[:, rows]
