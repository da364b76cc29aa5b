"""A block's rows in the order and the basis that suit the sweeps. Blocks of the same rows share one."""

from dataclasses import dataclass, replace

import numpy as np

from seraplot.backend.base import Array
from seraplot.backend.matrix import Dense, Matrix, spans
from seraplot.data.batches import is_mixed
from seraplot.solvers.svm.block import Block, Point

# Dense columns are rotated to their principal axes, in a copy, up to this many columns and entries.
_ROTATED_COLUMNS, _ROTATED_ENTRIES = 1024, 2**26
_ROWS_PER_COLUMN = 10


@dataclass(frozen=True)
class Layout:
    """`X` is the block's rows in `order`, less `shift`, times the orthogonal `basis`; None leaves them be."""

    X: Matrix
    order: Array
    shift: Array
    basis: Array
    mean: Array  # of X
    energy: Array  # each column's squared distance from its mean, weighted by the boxes

    def inward(self, block: Block, point: Point) -> tuple[Block, Point]:
        w, b, v = point.w, point.b, block.v
        rows = slice(None) if self.order is None else self.order
        if self.basis is not None:
            w, b, v = w @ self.basis, b + self.shift @ w, (v - block.s * self.shift) @ self.basis
        return replace(block.restricted(rows, self.X), v=v), Point(
            w, b, block.backend.select(point.beta, rows)
        )

    def outward(self, point: Point) -> Point:
        if self.order is not None:
            xp = self.X.backend.xp
            point = replace(point, beta=xp.take(point.beta, xp.argsort(self.order)))
        if self.basis is None:
            return point
        w = self.basis @ point.w
        return replace(point, w=w, b=point.b - self.shift @ w)


def arrange(blocks: list[Block], seed: int) -> Layout:
    """Shuffle rows that are sorted, and decorrelate dense columns, since the sweeps scale each one alone."""
    first, backend = blocks[0], blocks[0].backend
    xp, X, box, mean = backend.xp, first.X, first.cost, first.mean
    (m, p), order, shift, basis = (X.n_rows, X.n_columns), None, None, None
    if not all(is_mixed(backend, block.t, max(1, m // 16)) for block in blocks):
        order = backend.asarray(np.random.default_rng(seed).permutation(m))
        X, box = X.take(order), xp.take(box, order)
    if (
        not X.is_sparse
        and p <= min(m, _ROTATED_COLUMNS)
        and m * p <= min(_ROTATED_ENTRIES, backend.free_bytes() / 32)
    ):
        basis = xp.linalg.eigh(X.rows(0, min(m, max(2000, _ROWS_PER_COLUMN * p))).scatter(None, mean))[1]
        shift, mean, rotated = mean, 0.0 * mean, backend.zeros((m, p))

        def rotate(span: tuple[int, int]) -> None:
            rotated[span[0] : span[1], :] = (X.rows(*span).dense() - shift) @ basis

        backend.map(rotate, spans(m, 8))
        X = Dense(rotated, backend)
    energy = xp.maximum(X.combine_squares(box) - xp.sum(box) * mean * mean, 0.0)
    return Layout(X, order, shift, basis, mean, energy)
