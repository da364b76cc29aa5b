"""One pass that finds, for each class, the rows that its model is furthest from getting right."""

import math
from dataclasses import dataclass, replace

import numpy as np

from seraplot.backend.base import Array, Backend
from seraplot.backend.matrix import spans
from seraplot.backend.memory import row_budget
from seraplot.data.partition import Partition
from seraplot.data.source import joined
from seraplot.objectives.piecewise import Piecewise
from seraplot.solvers.duals import Listed
from seraplot.solvers.problem import Model

# What the pass holds at once for each score.
_SCORE_BYTES = 32
# A row with a dual variable comes before any without.
_URGENT = 1e30


@dataclass(frozen=True)
class Survey:
    """`rows`, their `duals` and their `urgency` are (K, m), in no order."""

    rows: Array
    duals: Array
    urgency: Array
    losses: Array  # (K,): Σ sᵢ L
    violators: Array  # (K,): how many rows have a loss or a dual variable

    def most_urgent(self, backend: Backend, count: int) -> "Survey":
        if count >= self.rows.shape[1]:
            return self
        return self._at(backend, backend.largest_in_rows(self.urgency, count))

    def listed(self, backend: Backend) -> Listed:
        ordered = self._at(backend, backend.xp.argsort(self.rows, axis=1))
        return Listed(ordered.rows, ordered.duals)

    def _at(self, backend: Backend, places: Array) -> "Survey":
        taken = {name: backend.xp.take_along_axis(getattr(self, name), places, axis=1) for name in _OF_ROWS}
        return replace(self, **taken)


_OF_ROWS = ("rows", "duals", "urgency")


def survey(
    partition: Partition, loss: Piecewise, model: Model, duals: Listed | None, count: int, signs: np.ndarray
) -> Survey:
    """Up to `count` rows for each class: those that have a dual variable, and then by their violation.

    With no `duals` yet, the violators of other classes are drawn at random. The worst may all lie
    beyond the class's own rows, and would turn its first solution the wrong way round.
    `signs` are the targets of each class's own rows.
    """
    backend, xp, source = partition.backend, partition.backend.xp, partition.source
    model = Model(*(xp.astype(part, source.dtype, copy=False) for part in (model.w, model.b)))

    def of_stretch(rows: slice) -> Survey:
        stretch = replace(source, matrix=source.matrix.rows(rows.start, rows.stop))
        f = backend.packed(joined(backend, stretch.over_chunks(lambda X, _: X.rough_scores(model.w))))
        f += model.b[:, None]
        t = partition.targets(rows, source.dtype, is_packed=True)
        losses, urgency = partition.row_sums(loss.value(backend, f, t), rows), loss.violation(backend, f, t)
        if duals is None:
            luck = xp.astype(0.1 * partition.uniforms[rows], urgency.dtype)  # a class's own rows are near 2
            urgency = xp.where(
                (t != backend.asarray(signs[:, None], t.dtype)) & (urgency > 0.0), luck, urgency
            )
        del f, t
        urgency = xp.astype(urgency, xp.float32, copy=False)
        if partition.weights is not None:
            urgency = xp.where(partition.weights[rows] > 0.0, urgency, -math.inf)
        own = duals.of_rows(backend, rows) if duals else xp.zeros_like(urgency)
        urgency += _URGENT * xp.astype(own != 0.0, xp.float32)
        numbers = xp.broadcast_to(backend.arange(rows.stop - rows.start) + rows.start, urgency.shape)
        found = Survey(numbers, own, urgency, backend.floats(losses), backend.count_positive(urgency))
        return found.most_urgent(backend, count)

    room = row_budget(source.nbytes) / (1 if backend.accelerated else 4)  # threads take a batch each
    first, *others = spans(
        partition.n_rows, math.ceil(partition.n_rows * partition.n_outputs * _SCORE_BYTES / room)
    )
    found = of_stretch(slice(*first))
    for span in others:
        more = of_stretch(slice(*span))
        both = {name: xp.concat([getattr(found, name), getattr(more, name)], axis=1) for name in _OF_ROWS}
        found = Survey(**both, losses=found.losses + more.losses, violators=found.violators + more.violators)
        found = found.most_urgent(backend, count)
    return found
