"""One pass over a chunk, in implicit steps. docs/maths.md describes them.

A batch moves the iterate by the d that minimises its own losses and penalty plus `dᵀ P d / 2`. The
stiffness P stands for the rows before it. It grows more slowly than their Hessian, and the average removes
the noise of the longer steps (Polyak and Juditsky 1992).
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from seraplot.backend.base import Array
from seraplot.backend.cpu import CPU
from seraplot.backend.matrix import Csr
from seraplot.backend.memory import row_budget
from seraplot.data.batches import Batch, batches
from seraplot.data.dataset import LocalDataset
from seraplot.data.partition import Partition
from seraplot.data.source import SCORE_BYTES, Source
from seraplot.objectives.losses import Loss
from seraplot.solvers.methods.steps import Options
from seraplot.solvers.problem import Model
from seraplot.solvers.streams.implicit import Rows, Stiffness, implicit_move
from seraplot.solvers.streams.stream import Stream

# The stiffness is that of a third of the rows at first, and in the end of the root of this many times them.
_YOUNG, _SETTLING_ROWS = 3, 3000
# Kinks are rounded over a typical residual up to so many rows, and then over less, by this power.

_WIDE_ROWS, _NARROWING = 2000, 0.4
# Outside the core, the prior is worth this many curved rows for each entry of a row. The diagonal that stands
# for the Hessian there misses the correlations, and so counts this many times.
_PRIOR, _TAIL_STIFFNESS = 0.1, 2.0
_LEAST_BATCH, _BATCH_LEVELS = 64, {False: 1, True: 8}  # keyed by Backend.accelerated
# A batch with this many times the usual loss is taken in so many parts, of which each can judge the last.
_UNEXPECTED, _PARTS, _LEAST_PART = 1.5, 6, 24


def stiff_rows(age: float, eta0: float = math.inf, strength: float = 0.0) -> float:
    """How many rows' curvature a step meets, when `age` rows count. `eta0` bounds one row's step."""
    own = age / (_YOUNG + math.sqrt(age / _SETTLING_ROWS))
    return max(own, min(age / _YOUNG, (1 + strength * age) / eta0))


def default_batch_size(stream: Stream, partition: Partition) -> int:
    """About as many rows as the stiffness stands for."""
    size = _BATCH_LEVELS[partition.backend.accelerated] * stiff_rows(stream.age + partition.n_rows)
    scored = row_budget(partition.source.nbytes) / (2 * SCORE_BYTES * partition.n_outputs)
    return int(max(1, min(max(size, _LEAST_BATCH), scored, partition.n_rows)))


@dataclass(frozen=True)
class Learner:
    stream: Stream
    loss: Loss
    fit_intercept: bool
    options: Options

    def learn(self, partition: Partition) -> float:
        """Returns the chunk's objective, each row's under the iterate that had not yet seen it."""
        total, weight = self._sums(partition, self.options.batch_size, may_part=True)
        return total / weight

    def _sums(self, partition: Partition, size: int, may_part: bool) -> tuple[float, float]:
        total, weight, seed = 0.0, 0.0, self.options.seed if self.options.shuffle else None
        for batch in batches(partition, size, seed, self.stream.rows_seen):
            own = float(n_rows := batch.X.n_rows)
            if partition.weights is not None:
                own = float(partition.backend.xp.sum(partition.row_weights(rows=batch.rows)))
            if not own:
                continue
            step = _Step(self, partition, batch, own)
            if may_part and n_rows >= 2 * _LEAST_PART and step.is_unexpected():
                rows = partition.backend.arange(partition.n_rows)
                part = partition.take(partition.backend.select(rows, batch.rows))
                total += self._sums(part, max(_LEAST_PART, -(-n_rows // _PARTS)), may_part=False)[0]
            else:
                total += own * step.take()
            weight += own
        return total, weight


class _Step:
    """Of one batch of so much weight. Within it, weights are in the stream's `unit`."""

    def __init__(self, learner: Learner, partition: Partition, batch: Batch, weight: float) -> None:
        self.learner, self.stream, self.loss, self.weight = learner, learner.stream, learner.loss, weight
        self.backend = backend = partition.backend
        stream, X, self.t = self.stream, batch.X, partition.targets(batch.rows)
        self.weights, squares = None, weight
        if partition.weights is not None or stream.unit != 1:
            self.weights = partition.row_weights(rows=batch.rows)
            squares = float(self.weights @ self.weights)
        self.unit = (stream.unit * stream.weight_seen + squares) / (stream.weight_seen + weight)
        self.size, self.weights = (
            weight / self.unit,
            None if self.weights is None else self.weights / self.unit,
        )
        self.stored = [stream.model, stream.average]
        self.slots: Any = None
        if stream.slots:
            X = X if X.is_sparse else Csr(backend.csr_from_dense(X.array), backend)
            X, self.columns = stream.slots.narrowed(X)
            self.slots = stream.claimed(self.columns)
            self.stored = [
                Model(CPU.floats(CPU.take_rows(own.w.T, self.slots)).T, own.b)
                for own in (stream.model, stream.average)
            ]
        self.X, self.core = X, None
        self.model, self.average = (
            Model(backend.asarray(own.w), backend.asarray(own.b)) for own in self.stored
        )
        self.f = self.model.scores(X)
        losses = self._weighted(self.loss.value(backend, self.f, self.t))
        self.losses = backend.to_host(backend.xp.sum(losses, axis=1)) / self.size

    def is_unexpected(self) -> bool:
        usual = self.stream.losses
        if not len(usual):
            return False
        ratios = self.losses.sum() / usual.sum() if self.loss.classifies else (self.losses / usual).max()
        return bool(ratios > _UNEXPECTED)

    def take(self) -> float:
        stream, backend = self.stream, self.backend
        self.penalty_terms = stream.penalty_terms()
        objective = float(self.losses.sum() + self.penalty_terms[0].sum())
        stream.count(self.X.n_rows, self.weight, self.unit, self.X.stored + self.X.n_rows, self.losses)
        rows = self._rows()
        if stream.memory > self.weight and self._has_forgotten(rows):
            rows = self._rows()
        if stream.slots:
            self._count_columns()
        move = None if stream.hessian.is_due else self._move(rows, may_refuse=True)
        if move is None:
            self._measure(rows)
            move = self._move(rows, may_refuse=False)
        assert move is not None
        model = Model(backend.to_host(self.model.w + move.w), backend.to_host(self.model.b + move.b))
        stream.move_to(model, self.slots, *self.stored)
        return objective

    def _weighted(self, values: Array) -> Array:
        return values if self.weights is None else values * self.weights

    def _smoothed(self, share: float) -> Loss:
        """With its kinks rounded over this share of a typical residual."""
        if not self.loss.has_kinks:
            return self.loss
        width = share * self.loss.residual_size(self.stream.losses)
        return self.loss.smoothed(self.backend, self.backend.asarray(width[:, None]))

    def _rows(self) -> Rows:
        smooth = self._smoothed(min(1.0, _WIDE_ROWS / self.stream.age) ** _NARROWING)
        return Rows(self.X, self.t, self.weights, smooth, self.f, smooth.dual(self.backend, self.f, self.t))

    def _has_forgotten(self, rows: Rows) -> bool:
        """Add the batch to the evidence, and let the stream forget if that shows it to have moved on."""
        stream, backend, xp = self.stream, self.backend, self.backend.xp
        behind, terms = self.average.scores(self.X), self.penalty_terms[1:]
        lead = self._weighted(self.f - behind)
        if not self.loss.classifies and len(self.losses) > 1:  # each target has its own unit
            lead, terms = lead / backend.asarray(stream.losses[:, None]), terms / stream.losses
        falls = rows.duals * lead
        falls = falls[0, :] if falls.shape[0] == 1 else xp.sum(falls, axis=0)
        at_average = xp.sum(backend.dots(rows.loss.dual(backend, behind, self.t), lead))
        fall, variance, at_average = backend.read(xp.sum(falls), falls @ falls, at_average).tolist()
        slope, curvature = (self.size * terms.sum(axis=1)).tolist()
        stream.evidence.add(
            fall - slope, variance, at_average - fall + curvature, self.weight / stream.memory
        )
        if (kept := stream.evidence.verdict(0.5 * self.loss.classifies)) < 1:
            stream.forget(kept, self.weight)
        return kept < 1

    def _count_columns(self) -> None:
        stream, backend, slots, n_rows = self.stream, self.backend, self.stream.slots, self.X.n_rows
        assert slots is not None
        shares = self._weighted(backend.zeros(n_rows) + 1 / self.size)
        squares = np.array(backend.to_host(self.X.squared().rmatvec(shares)))
        share = slots.blend(self.slots, squares, n_rows, self.weight / stream.memory)
        if stream.rows_seen.bit_length() > (stream.rows_seen - n_rows).bit_length() or not len(slots.core):
            places = slots.choose_core(self.columns)
            stream.hessian.on_columns(places, slots.mean_squares(slots.of_column[slots.core]))
        squares[core := np.searchsorted(self.columns, slots.core)] = 0.0
        slots.row_length += share * (squares.sum() - slots.row_length)
        self.core = backend.asarray(core)

    def _core_rows(self) -> Partition:
        X = self.X if self.core is None else self.X.columns(self.core)
        return Partition(Source(X, self.backend, X.dtype), self.t[0, :])

    def _measure(self, rows: Rows) -> None:
        stream, hessian, core, learner = self.stream, self.stream.hessian, self._core_rows(), self.learner
        # A young model tells little of which rows are curved, so one row for each column counts as such.
        least = min(0.5, (1 + core.source.matrix.n_columns) / stream.age)
        curvatures = rows.loss.curvature(self.backend, self.f, self.t, rows.duals)
        curvatures = self._weighted(curvatures + least * rows.loss.peak_curvature) / self.size
        hessian.measure(
            core, curvatures, self.size, self.weight / stream.memory, stream.penalty, learner.fit_intercept
        )
        hessian.level = stiff_rows(stream.age, learner.options.eta0, stream.penalty.strength)
        hessian.ridge = stream.penalty.curvature * stream.age

    def _move(self, rows: Rows, may_refuse: bool) -> Model | None:
        backend, hessian, penalty = self.backend, self.stream.hessian, self.stream.penalty
        inverse = hessian.inverse
        if not (inverse and inverse.backend is backend):
            inverse = hessian.inverse_on(LocalDataset(self._core_rows()), penalty, self.learner.fit_intercept)
        stiffness = Stiffness(inverse, self.core, None if self.core is None else self._tail_steps())
        w = stiffness.of_core(self.model.w)
        pull = (self.size * penalty.curvature) * w
        if penalty.is_smooth:
            return implicit_move(rows, stiffness, pull, may_refuse)
        # During the move L1 pulls as in an explicit step. Its prox then takes the place of that pull.
        beta, limit = rows.weighted(rows.duals), self.size * penalty.threshold
        force = stiffness.of_core(self.X.rmatvec(beta)) - inverse.mean * backend.xp.sum(beta, axis=1)[:, None]
        sharp = backend.clip(
            force - pull - inverse.product(inverse.shrunk(w, force - pull, limit) - w), -limit, limit
        )
        if (move := implicit_move(rows, stiffness, pull + sharp, may_refuse)) is None:
            return None
        moved = w + stiffness.of_core(move.w)
        shrunk = inverse.shrunk(moved, sharp, limit)
        own = shrunk - w if self.core is None else backend.put(move.w, self.core, shrunk - w)
        return Model(own, move.b - backend.dots(shrunk - moved, inverse.mean))

    def _tail_steps(self) -> Array:
        """They lack the penalty of the unsettled rows, which will shrink them along with the coefficients."""
        stream, backend, hessian = self.stream, self.backend, self.stream.hessian
        assert stream.slots is not None and hessian.own is not None
        peak = backend.to_host(backend.zeros((1, 1)) + self._smoothed(1.0).peak_curvature)[:, 0]
        parts = np.broadcast_arrays(
            hessian.level * hessian.own.weight * _TAIL_STIFFNESS, _PRIOR * stream.slots.row_length * peak
        )
        # Classes share their steps, which saves a pass over the coefficients. Targets have their own units.
        stream.slots.stiffness = (
            np.mean(parts, axis=1, keepdims=True) if self.loss.classifies else np.array(parts)
        )
        return backend.asarray(stream.tail_steps(self.slots))
