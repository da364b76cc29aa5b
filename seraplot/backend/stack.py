"""A few rows of X for each output, held so that one product serves all the outputs.

Row values are (K, m), in the type of the stack.
"""

from abc import ABC, abstractmethod
from typing import Any

from seraplot.backend.base import Array
from seraplot.backend.matrix import Csr, Matrix


class Stack(ABC):
    @abstractmethod
    def gram(self, values: Array) -> Array:
        """The scores of each output's rows under its own `rmatvec`."""

    @abstractmethod
    def rmatvec(self, values: Array) -> Array:
        """Each output's rows summed with these multipliers: (K, p)."""

    @abstractmethod
    def square_lengths(self) -> Array: ...


class _DenseStack(Stack):
    def __init__(self, rows: Matrix, count: int) -> None:
        self.backend, self.array = (
            rows.backend,
            rows.backend.xp.reshape(rows.array, (count, -1, rows.n_columns)),
        )

    def gram(self, values: Array) -> Array:
        return (self.array @ self.rmatvec(values)[:, :, None])[:, :, 0]

    def rmatvec(self, values: Array) -> Array:
        return (values[:, None, :] @ self.array)[:, 0, :]

    def square_lengths(self) -> Array:
        return self.backend.dots(self.array, self.array)


class _CsrStack(Stack):
    """A block-diagonal matrix, in which each output has its own copy of the columns that its rows use."""

    def __init__(self, rows: Matrix, count: int) -> None:
        backend, array = rows.backend, rows.array
        self.backend, self.count, self.n_columns = backend, count, rows.n_columns
        ends = array.indptr[:: rows.n_rows // count]
        keys = backend.repeated(backend.arange(count) * rows.n_columns, ends)
        keys += array.indices
        self.kept, columns = backend.renumbered(keys, count * rows.n_columns)
        self.blocks = Csr(backend.csr_with_columns(array, columns, max(1, self.kept.shape[0])), backend)

    def gram(self, values: Array) -> Array:
        return self.blocks.rough_scores(self.blocks.rough_rmatvec(values.ravel())).reshape(self.count, -1)

    def rmatvec(self, values: Array) -> Array:
        sums = self.blocks.rough_rmatvec(values.ravel())[: self.kept.shape[0]]
        whole = self.backend.xp.zeros_like(sums, shape=self.count * self.n_columns)
        whole[self.kept] = sums
        return whole.reshape(self.count, -1)

    def square_lengths(self) -> Array:
        ones = self.backend.xp.ones(self.blocks.n_columns, dtype=self.blocks.dtype)
        return self.blocks.squared().rough_scores(ones).reshape(self.count, -1)


class SharedStack(Stack):
    """All the rows for every output, which needs no copy of them."""

    def __init__(self, rows: Matrix) -> None:
        self.rows = rows

    def gram(self, values: Array) -> Array:
        return self.rows.backend.packed(self.rows.rough_scores(self.rmatvec(values)))

    def rmatvec(self, values: Array) -> Array:
        return self.rows.rough_rmatvec(values)

    def square_lengths(self) -> Array:
        backend = self.rows.backend
        return backend.xp.astype(
            self.rows.square_scores(backend.zeros((1, self.rows.n_columns)) + 1.0), self.rows.dtype
        )


class KernelStack(SharedStack):
    """The same with their Gram matrix, for few rows."""

    def __init__(self, rows: Matrix) -> None:
        self.rows, self.kernel = rows, rows.backend.gram(rows.dense(rows.dtype))

    def gram(self, values: Array) -> Array:
        return values @ self.kernel

    def square_lengths(self) -> Array:
        return self.rows.backend.xp.linalg.diagonal(self.kernel)[None, :]


def stack_of(rows: Matrix, count: int, dtype: Any) -> Stack:
    """From the rows of `count` outputs, one after another."""
    return (_CsrStack if rows.is_sparse else _DenseStack)(rows.astype(dtype), count)
