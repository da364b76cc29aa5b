"""All that a stream keeps between chunks, on the host, and the model that it gives the user.

The iterate follows each batch. The average of the iterates, and the penalty on the columns outside the core,
touch every coefficient. So they wait until the batches since the last time hold about as many entries.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from seraplot.backend.base import TINY
from seraplot.backend.cpu import CPU
from seraplot.objectives.penalty import Penalty
from seraplot.solvers.problem import Model
from seraplot.solvers.streams.evidence import Evidence
from seraplot.solvers.streams.hessian import Hessian
from seraplot.solvers.streams.slots import Slots

# The average weighs an iterate by the square of its age.
_RECENCY = 3.0
# Settling waits for this many entries for each slot, or for this share of the memory.
_ENTRIES_PER_SLOT, _LONGEST_WAIT = 2, 0.1


@dataclass(kw_only=True)
class Stream:
    """With `slots`, w has a column for each slot, and may have room for more."""

    model: Model
    average: Model
    slots: Slots | None
    penalty: Penalty
    is_averaged: bool = True
    rows_seen: int = 0
    weight_seen: float = 0.0
    unit: float = 1.0  # the weight of a row that is drawn by weight, so that a few heavy rows count as few
    memory: float = 0.0  # the weight of the rows that still count
    unsettled: float = 0.0  # the weight since the last settling
    unsettled_entries: int = 0
    # The running mean of batches' losses, each before its own step. It is empty at first.
    losses: np.ndarray = field(default_factory=lambda: np.zeros(0))
    sums: np.ndarray = field(default_factory=lambda: np.zeros(0))  # the `_sums` of all the coefficients
    evidence: Evidence = field(default_factory=Evidence)
    hessian: Hessian = field(default_factory=Hessian)

    @classmethod
    def from_zero(cls, intercept: np.ndarray, width: int, penalty: Penalty, slot_type: Any) -> "Stream":
        """With a `slot_type`, coefficients are kept in slots of that type."""
        slots = None if slot_type is None else Slots.of(width, np.zeros(0, int))
        return cls._at(
            Model(np.zeros((len(intercept), 1 if slots else width), slot_type), intercept), slots, penalty
        )

    @classmethod
    def starting_at(cls, model: Model, penalty: Penalty, slot_type: Any) -> "Stream":
        if slot_type is None:
            return cls._at(Model(model.w.astype(float), model.b), None, penalty)
        slots = Slots.of(model.w.shape[1], columns := np.flatnonzero(model.w.any(axis=0)))
        return cls._at(Model(with_slot_zero(model.w[:, columns].astype(slot_type)), model.b), slots, penalty)

    @classmethod
    def _at(cls, model: Model, slots: Slots | None, penalty: Penalty) -> "Stream":
        stream = cls(model=model, average=Model(model.w.copy("K"), model.b), slots=slots, penalty=penalty)
        stream.settle()
        return stream

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.model.b), len(self.slots.of_column) if self.slots else self.model.w.shape[1]

    @property
    def age(self) -> float:
        """The memory, in rows of the `unit` of weight."""
        return self.memory / self.unit

    def fits_single(self) -> bool:
        """Whether float32 has the range for the coefficients."""
        return bool(self.sums[:3].max() < 1e70)

    def intercept(self) -> np.ndarray:
        return self.average.b + self._mix() * (self.model.b - self.average.b)

    def coefficients(self, dtype: Any, columns: np.ndarray | None = None) -> np.ndarray:
        """The user's: all of them, or of a stream with slots those of some columns that include the core."""
        if not self.slots:
            return self._mixed(self.model.w, self.average.w).astype(dtype, order="C", copy=False)
        own = self.slots.columns() if columns is None else columns
        slots = self.slots.of_column[own]
        self._penalise(w := self.model.w[:, slots], slots, np.searchsorted(own, self.slots.core))
        w = self._mixed(w, self.average.w[:, slots]).astype(dtype, copy=False)
        if columns is not None:
            return w
        whole = np.zeros(self.shape, dtype)
        whole[:, own] = w
        return whole

    def claimed(self, columns: np.ndarray) -> np.ndarray:
        """The slots of distinct columns, with room for the new ones."""
        assert self.slots is not None
        slots, room = self.slots.claimed(columns), len(self.slots.squares)
        if self.slots.count > room:
            room = min(2 * self.slots.count, self.shape[1] + 1)
            self.slots.squares = _padded(self.slots.squares, room)
            self.model = Model(_padded(self.model.w, room), self.model.b)
            self.average = Model(_padded(self.average.w, room), self.average.b)
        return slots

    def count(self, n_rows: int, weight: float, unit: float, entries: int, losses: np.ndarray) -> None:
        """Take note of a batch with these mean losses."""
        self.rows_seen, self.weight_seen = self.rows_seen + n_rows, self.weight_seen + weight
        self.unit = unit
        self.hessian.covered *= self.memory / (self.memory + weight)
        self.memory, self.unsettled = self.memory + weight, self.unsettled + weight
        self.unsettled_entries += entries
        share = min(1.0, _RECENCY * weight / self.memory)
        self.losses = TINY + ((1 - share) * self.losses + share * losses if len(self.losses) else losses)

    def forget(self, kept: float, weight: float) -> None:
        """Keep this share of what came before the last batch, which has this weight."""
        self.memory = weight + kept * (self.memory - weight)
        self.unsettled = weight + kept * (self.unsettled - weight)
        self.hessian.covered, self.hessian.due = 1 - weight / self.memory, 1.0

    def tail_steps(self, slots: np.ndarray | slice) -> np.ndarray:
        """The inverse stiffness of coefficients outside the core, with the penalty of the settled rows."""
        assert self.slots is not None
        gains, rest = self.slots.stiffness
        ridge = self.penalty.curvature * max(0.0, self.memory - self.unsettled) / self.unit
        return (1.0 / (self.slots.mean_squares(slots)[:, None] * gains + (rest + (ridge + 1e-100)))).T

    def settle(self) -> None:
        """Bring the penalty and the average up to date."""
        w, average, share = self.model.w, self.average.w, self._unsettled_share()
        if self.slots:
            used = slice(self.slots.count)
            w, average = w[:, used], average[:, used]
            self._penalise(w, used, self.slots.of_column[self.slots.core])
            self.slots.rescale()
        average *= 1 - share
        average += share * w
        self.average = Model(self.average.w, self.average.b + share * (self.model.b - self.average.b))
        self.unsettled, self.unsettled_entries, self.sums = 0.0, 0, self._sums(w, average)

    def move_to(self, model: Model, slots: np.ndarray | None, before: Model, average: Model) -> None:
        """Take a new iterate: with slots, on those alone, where the old one and the average are given."""
        dtype = self.model.w.dtype
        if not math.isfinite(model.w.astype(dtype, copy=False).sum() + model.b.sum()):
            raise ValueError(
                f"The coefficients for this data are outside the range of {dtype}. Rescale X or y."
            )
        if slots is None:
            self.model = model
        else:
            self.model.w.T[slots] = model.w.T
            self.model = Model(self.model.w, model.b)
        if self._is_due():
            self.settle()
        else:
            self.sums = self.sums + (self._sums(model.w, average.w) - self._sums(before.w, average.w))

    def penalty_terms(self) -> np.ndarray:
        """(3, K): the iterate's penalty, and its slope and curvature there on the line from the average."""
        return _forms(self.penalty) @ self.sums

    def on_outputs(self, change: Callable[[Model], Model], sources: np.ndarray) -> "Stream":
        """With other outputs, which `change` makes of a model. Each is like its source, or new at −1."""
        model, average = (change(own) for own in (self.model, self.average))
        stream = replace(self, model=model, average=average, losses=np.zeros(0), evidence=Evidence())
        stream.hessian = self.hessian.on_outputs(sources)
        used = slice(self.slots.count if self.slots else None)
        stream.sums = self._sums(model.w[:, used], average.w[:, used])
        return stream

    def _is_due(self) -> bool:
        return (
            not self.slots
            or self.unsettled_entries >= _ENTRIES_PER_SLOT * self.slots.count
            or self.unsettled >= _LONGEST_WAIT * self.memory
        )

    def _sums(self, w: np.ndarray, average: np.ndarray) -> np.ndarray:
        pairs = [(w, w), (w, average), (average, average)]
        if not self.penalty.is_smooth:
            pairs += [(signs := np.sign(w), w), (signs, average)]
        return np.array([CPU.dots(*pair) for pair in pairs], float)

    def _unsettled_share(self) -> float:
        """Of the iterate in the next average."""
        return min(1.0, _RECENCY * self.unsettled / self.memory) if self.unsettled else 0.0

    def _mix(self) -> float:
        return 1 - self.is_averaged * (1 - self.evidence.mix) * (1 - self._unsettled_share())

    def _mixed(self, w: np.ndarray, average: np.ndarray) -> np.ndarray:
        mixed = average + self._mix() * (w - average)
        # Averaging would blur the zeros that the last proximal step left.
        return mixed if self.penalty.is_smooth else np.where(w == 0, 0, mixed)

    def _penalise(self, w: np.ndarray, slots: np.ndarray | slice, core: np.ndarray) -> None:
        """Give w the penalty of the unsettled rows. The coefficients at `core` have had theirs."""
        if self.unsettled:
            steps = (self.unsettled / self.unit) * self.tail_steps(slots)
            steps[:, core] = 0.0
            np.multiply(self.penalty.shrunk(CPU, w, steps), 1 / (1 + self.penalty.curvature * steps), out=w)


@functools.lru_cache(maxsize=16)
def _forms(penalty: Penalty) -> np.ndarray:
    ridge, sharp = penalty.curvature, penalty.threshold
    forms = [[ridge / 2, 0, 0, sharp, 0], [ridge, -ridge, 0, sharp, -sharp], [ridge, -2 * ridge, ridge, 0, 0]]
    return np.array(forms)[:, : 3 if penalty.is_smooth else 5]


def with_slot_zero(w: np.ndarray) -> np.ndarray:
    return np.asfortranarray(np.pad(w, ((0, 0), (1, 0))))


def _padded(values: np.ndarray, room: int) -> np.ndarray:
    """A sparse product wants the outputs of one column side by side."""
    padded = np.zeros((*values.shape[:-1], room), values.dtype, order="F")
    padded[..., : values.shape[-1]] = values
    return padded
