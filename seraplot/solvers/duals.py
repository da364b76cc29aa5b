"""The dual variables that a method offers: stored for each row or for a few, or implied by a model."""

from dataclasses import dataclass
from typing import TypeAlias, cast

from seraplot.backend.base import Array, Backend
from seraplot.backend.matrix import Matrix
from seraplot.data.dataset import RowState
from seraplot.data.partition import Partition
from seraplot.objectives.losses import Loss
from seraplot.objectives.softmax import Softmax
from seraplot.solvers.problem import Model


@dataclass(frozen=True)
class Implied:
    """`−∂L/∂f` at a model's scores. Under the softmax, as a step along `direction` would leave them."""

    model: Model
    direction: Model | None = None


@dataclass(frozen=True)
class Listed:
    """`values` (K, m) at each output's ascending `rows` of the only partition, and zero elsewhere.

    A shorter list is filled up with zeros at the row past the last.
    """

    rows: Array
    values: Array

    def of_rows(self, backend: Backend, rows: slice) -> Array:
        xp, count, width = backend.xp, self.rows.shape[0], rows.stop - rows.start + 2
        # Rows outside the slice land in a spare column at either end.
        places = (
            backend.clip(self.rows - (rows.start - 1), 0, width - 1) + width * backend.arange(count)[:, None]
        )
        zeros = xp.zeros(count * width, dtype=self.values.dtype, device=backend.device)
        filled = backend.put(zeros, xp.reshape(places, (-1,)), xp.reshape(self.values, (-1,)))
        return xp.reshape(filled, (count, width))[:, 1:-1]


Duals: TypeAlias = RowState | Implied | Listed


def in_box(
    backend: Backend, loss: Loss, duals: Array | Implied | Listed, X: Matrix, rows: slice, t: Array
) -> Array:
    """The dual variables of a chunk whose targets are t, projected onto the loss's box."""
    u = offered(backend, loss, duals, X, rows, t)
    return u if isinstance(duals, Implied) else loss.projected(backend, u, t)


def offered(
    backend: Backend, loss: Loss, duals: Array | Implied | Listed, X: Matrix, rows: slice, t: Array
) -> Array:
    """The same as they come. Implied ones are in the box."""
    if not isinstance(duals, Implied):
        return duals.of_rows(backend, rows) if isinstance(duals, Listed) else duals[:, rows]
    u = loss.dual(backend, duals.model.scores(X), t)
    return cast(Softmax, loss).moved(backend, u, t, duals.direction.scores(X)) if duals.direction else u


def dual_sums(partition: Partition, loss: Loss, duals: Array | Implied) -> tuple[Array, Array, Array]:
    """`Xᵀu`, `Σu` and `Σu²`, weighted."""
    backend = partition.backend

    def sums(X: Matrix, rows: slice) -> tuple[Array, Array, Array]:
        beta = partition.weighted(u := in_box(backend, loss, duals, X, rows, partition.targets(rows)), rows)
        return X.rmatvec(beta), backend.xp.sum(beta, axis=1), backend.dots(beta, u)

    return partition.sum_over_chunks(sums)
