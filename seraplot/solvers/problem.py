"""The problem that every method minimises."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from seraplot.backend.base import TINY, Array, Backend
from seraplot.backend.matrix import Matrix
from seraplot.backend.memory import row_budget
from seraplot.data.conditioning import narrowed, widened
from seraplot.data.dataset import Dataset
from seraplot.data.partition import Partition, class_masses, total_weight
from seraplot.objectives.losses import Loss
from seraplot.objectives.penalty import Penalty
from seraplot.solvers import moments
from seraplot.solvers.moments import Moments, Request
from seraplot.solvers.preconditioner import suits_full_hessian

EPS = {True: 2.0**-24, False: 2.0**-52}  # keyed by single precision
# Outputs step on threads where X has this many entries, so that their calls release the interpreter.
THREADED_ENTRIES = 2**18
# An objective below this share of the constant model's counts as that share. Keyed by single precision.
FLOOR = {True: 1e-4, False: 1e-6}
# Float32 steers well enough for a gap of this much, up to this `c·‖x‖²`. Without a ridge the gap is linear in
# the gradient's round-off, and not quadratic.
ROUGH_GOAL, _ROUGH_L1_GOAL, _ROUGH_STIFFNESS = 1e-5, 3e-4, 1e5
_ROUGH_CONDITION = 1e8


@dataclass(frozen=True)
class Model:
    w: Array  # (K, p)
    b: Array  # (K,)

    def scores(self, X: Matrix) -> Array:
        return X.scores(self.w, self.b[:, None])

    def as_read_by(self, partition: Partition) -> "Model":
        """With w in the type of X, so that no chunk converts it again."""
        return Model(partition.backend.xp.astype(self.w, partition.source.dtype, copy=False), self.b)

    def moved(self, backend: Backend, direction: "Model", step: Array) -> "Model":
        return Model(
            backend.plus_product(self.w, step[:, None], direction.w),
            backend.plus_product(self.b, step, direction.b),
        )


def choose(backend: Backend, where: np.ndarray, first: Model, second: Model) -> Model:
    """The outputs of `first` at the true entries of `where`, and of `second` elsewhere."""
    if where.all() or not where.any():
        return first if where[0] else second
    xp, mask = backend.xp, backend.asarray(where)
    return Model(xp.where(mask[:, None], first.w, second.w), xp.where(mask, first.b, second.b))


def constant_model(data: Dataset, intercept: np.ndarray) -> Model:
    backend, shape = data.backend, (data.n_outputs, data.n_columns)
    # A sparse product wants the outputs of one column side by side in memory.
    w = backend.zeros(shape[::-1]).T if data.is_sparse else backend.zeros(shape)
    return Model(w, backend.asarray(intercept))


@dataclass(frozen=True)
class Baseline:
    """The model that ignores X and scores every row by the mean target."""

    weight: float  # of all rows
    mean: np.ndarray  # of each output's targets
    intercept: np.ndarray
    loss: np.ndarray  # Σ sᵢ L at that intercept
    # How many rows with weight have a target of +1. Of one output, as many as their share of the weight.
    positives: np.ndarray


def baseline(data: Dataset, loss: Loss, fit_intercept: bool) -> Baseline:
    backend = data.backend
    weight, sums, count, signs = data.sum(_target_sums, loss.classifies and data.n_outputs > 1)
    sums, signs = backend.read(sums, signs)
    mean = sums / weight
    positives = (count + signs) / 2 if data.n_outputs > 1 else data.n_rows * (1 + mean) / 2
    intercept = loss.constant(mean) if fit_intercept else np.zeros_like(mean)
    if loss.classifies:  # there are only two targets, so no pass is needed
        return Baseline(weight, mean, intercept, weight * loss.of_constant(intercept, mean), positives)
    losses = data.sum(_constant_loss, loss, backend.asarray(intercept))
    return Baseline(weight, mean, intercept, backend.to_host(losses), positives)


@dataclass
class Work:
    """Passes over X so far. A pass reads each row once, and a pass over some rows counts for their share."""

    passes: float = 0.0
    # A GPU runs each inner loop for a set count, without a look at it. The next count follows how it went.
    line_trials: int = 2
    iterations: int = 3


@dataclass(frozen=True, kw_only=True)
class Problem:
    """For each output, minimise `cost · Σ sᵢ L(tᵢ, w·xᵢ + b) + penalty(w)`; b is 0 without an intercept.

    Under a joint loss there is one such objective for all the outputs. Objectives are compared relative to
    their size, or to `floor` if that is larger.
    """

    data: Dataset
    loss: Loss
    penalty: Penalty
    cost: float
    fit_intercept: bool
    constant: Baseline
    floor: np.ndarray
    row_length: float  # the root mean square of ‖x‖
    seed: int
    work: Work = field(default_factory=Work)
    shared: dict[str, Any] = field(default_factory=dict)  # what is known of X, for all the outputs

    @property
    def backend(self) -> Backend:
        return self.data.backend

    @property
    def n_objectives(self) -> int:
        return len(self.floor)

    @property
    def total_cost(self) -> float:
        return self.cost * self.constant.weight

    @property
    def columns(self) -> Moments:
        """The mean and the scatter of each column, where a row counts for its cost.

        Heavy columns are named where neither a ridge nor a full Hessian would see to them.
        """
        if "columns" not in self.shared:
            is_plain = self.penalty.is_ridge or suits_full_hessian(self.data, self.penalty)
            measure = moments.measured if is_plain else moments.with_heavy_block
            request = Request(cost=self.cost, is_centred=self.fit_intercept)
            self.shared["columns"] = measure(self.data, moments.of_rows, request)
        return self.shared["columns"]

    @property
    def stiffness(self) -> float:
        """`c·‖x‖²` of a typical row, beside `‖w‖² / 2`."""
        return self.total_cost / self.data.n_rows * self.row_length**2 / (self.penalty.strength + TINY)

    @property
    def suits_rough_hessian(self) -> bool:
        """Whether a Hessian may come from float32 products, as where the ridge outweighs their round-off."""
        if self.data.accelerated and self.data.is_single and self.penalty.is_ridge:
            return True  # float64 may be 64 times slower there, and a fit that stalls goes on in it
        is_mild = self.penalty.is_ridge and self.stiffness * self.data.n_rows < _ROUGH_CONDITION
        return is_mild and 1e-6 < self.row_length < 1e6 and 1e-12 < self.cost < 1e12

    def rough_data(self, goal: np.ndarray) -> Dataset:
        """The rows in float32, whose products are twice as fast, if that can steer a classifier to `goal`."""
        data = self.data
        is_mild = (
            self.stiffness < _ROUGH_STIFFNESS
            and 1e-6 < self.row_length < 1e6
            and goal.min() >= (ROUGH_GOAL if self.penalty.is_ridge else _ROUGH_L1_GOAL)
        )
        is_small = data.is_resident and data.nbytes < row_budget(0)
        return (
            data.derive(narrowed)
            if is_mild and is_small and self.loss.classifies and not data.is_single
            else data
        )

    def scale(self, objective: np.ndarray) -> np.ndarray:
        return np.maximum(objective, self.floor)

    def residual_size(self, objective: np.ndarray) -> np.ndarray:
        """How far a typical score is from its target, under a model with this objective."""
        return self.loss.residual_size(self.scale(objective) / self.total_cost)

    def best_constant(self) -> tuple[np.ndarray, np.ndarray]:
        """Its intercept and its objective. The hinge is least with the larger class on its margin."""
        constant = self.constant
        if self.loss.classifies and self.loss.has_kinks and self.fit_intercept:
            return np.sign(constant.mean), self.total_cost * (1 - abs(constant.mean))
        return constant.intercept, self.cost * constant.loss

    def simplest(self, model: Model) -> Model:
        """The softmax is flat along a move of all classes alike, and L1 is least at a median of zero."""
        if not self.loss.is_joint or self.penalty.is_smooth or self.penalty.is_strongly_convex:
            return model
        return Model(model.w - self.backend.xp.sort(model.w, axis=0)[(model.w.shape[0] - 1) // 2, :], model.b)

    def of_outputs(self, outputs: list[int]) -> "Problem":
        if len(outputs) == self.n_objectives:
            return self
        own = self.constant
        constant = Baseline(
            own.weight, own.mean[outputs], own.intercept[outputs], own.loss[outputs], own.positives[outputs]
        )
        data = self.data.derive(Partition.of_outputs, outputs)
        return replace(self, data=data, constant=constant, floor=self.floor[outputs], work=Work())

    def widened(self) -> "Problem":
        """The same problem, with X read in float64."""
        return replace(self, data=self.data.derive(widened), shared={}, work=Work())

    def on_rows(self, data: Dataset, floor: np.ndarray) -> "Problem":
        """The same objective over other rows, which stand in for these."""
        constant = baseline(data, self.loss, self.fit_intercept)
        return replace(self, data=data, constant=constant, floor=floor, shared={}, work=Work())


def pose(
    data: Dataset,
    loss: Loss,
    penalty: Penalty,
    *,
    cost: float | None,
    fit_intercept: bool,
    is_single: bool,
    row_length: float,
    seed: int,
) -> Problem:
    """A `cost` of None takes the mean loss. `is_single` is the precision that X came in."""
    constant = baseline(data, loss, fit_intercept)
    cost = 1 / constant.weight if cost is None else cost
    # A label that never or always occurs leaves the constant model no loss to compare with.
    has_one_side = loss.classifies and not loss.is_joint and abs(constant.mean) > 1 - 1e-15
    return Problem(
        data=data,
        loss=loss,
        penalty=penalty,
        cost=cost,
        fit_intercept=fit_intercept,
        constant=constant,
        floor=FLOOR[is_single] * cost * np.where(has_one_side, constant.weight, constant.loss) + TINY,
        row_length=row_length,
        seed=seed,
    )


def _target_sums(partition: Partition, counts_rows: bool) -> tuple[float, Array, float, Array]:
    weight, sums = count, signs = _weighted_sums(partition)
    if counts_rows and partition.weights is not None:
        count, signs = _weighted_sums(
            replace(partition, weights=partition.backend.floats(partition.weights > 0.0))
        )
    return weight, sums, count, signs


def _weighted_sums(partition: Partition) -> tuple[float, Array]:
    weight = total_weight(partition)
    if partition.classes:
        backend = partition.backend
        masses = class_masses(partition, 1 + max(int(backend.xp.max(partition.y)), *partition.classes))
        return weight, 2.0 * backend.select(masses, backend.asarray(list(partition.classes))) - weight
    return weight, partition.sum_over_stretches(
        lambda rows: partition.row_sums(partition.targets(rows, is_packed=False), rows)
    )


def _constant_loss(partition: Partition, loss: Loss, intercept: Array) -> Array:
    def sums(rows: slice) -> Array:
        values = loss.value(partition.backend, intercept[:, None], partition.targets(rows, is_packed=False))
        return partition.row_sums(values, rows)

    return partition.sum_over_stretches(sums)
