"""A y of several columns as users have it: a regressor's targets, or a classifier's labels as 0 and 1."""

from typing import Any

import numpy as np

from seraplot.backend.base import Array, Backend
from seraplot.backend.cpu import CPU
from seraplot.backend.interchange import locate
from seraplot.backend.matrix import Csr, Dense, Matrix, spans
from seraplot.data.conditioning import check_values
from seraplot.data.source import Source
from seraplot.data.target_table import TargetTable
from seraplot.inputs.targets import length_message

_CHECKED_ENTRIES = 2**22


def column_count(y: Any) -> int:
    """1 for anything but a table."""
    if isinstance(y, list | tuple):
        return len(y[0]) if y and np.ndim(y[0]) == 1 else 1
    if hasattr(y, "columns"):  # whose shape Dask would have to compute
        return len(y.columns)
    return int(y.shape[1]) if getattr(y, "ndim", 1) == 2 else 1


def read_columns(y: Any, n_rows: int, classifies: bool, first_row: int = 0) -> TargetTable:
    """Checked, where it lies. Dense labels become booleans, and sparse ones stay sparse."""
    located = locate(y)
    array, backend, xp = located.value, located.backend, located.backend.xp
    with backend.active():
        if is_sparse := hasattr(array, "tocsr"):
            array = backend.sparse.csr_matrix(array).astype(np.float64)
            array.sum_duplicates()
        elif backend is CPU:
            array = _host_numbers(array)
        if array.shape[0] != n_rows:
            raise ValueError(length_message("y", n_rows, array.shape[0]))
        if xp.isdtype(array.dtype, "complex floating"):
            raise ValueError("Complex data not supported: y holds complex numbers.")
        if classifies:
            return TargetTable(_labels(array, backend, is_sparse, first_row), holds_labels=True)
        array = array.toarray() if is_sparse else array
        matrix = Dense(array if array.dtype == xp.float32 else backend.floats(array), backend)
        check_values(Source(matrix, backend, matrix.dtype), first_row, "y")
        return TargetTable(matrix, holds_labels=False)


def _host_numbers(y: Any) -> np.ndarray:
    if isinstance(y, np.ma.MaskedArray) and np.ma.is_masked(y):
        raise ValueError("y has masked values. Drop or fill those rows.")
    try:
        array = np.asarray(y)
    except ValueError as error:
        raise ValueError(
            "The rows of y must all have the same length. For lists of labels, use MultiLabelBinarizer."
        ) from error
    try:
        if array.dtype.kind not in "biufcO" or (
            array.dtype == object and any(isinstance(cell, str) for cell in array.flat)
        ):
            raise TypeError(f"it holds {'text' if array.dtype.kind in 'OSUT' else array.dtype}")
        return array.astype(float) if array.dtype == object else array
    except (TypeError, ValueError) as error:
        raise ValueError(f"A y of several columns must hold numbers, with none missing ({error}).") from error


def _labels(array: Any, backend: Backend, is_sparse: bool, first_row: int) -> Matrix:
    xp, (n_rows, count) = backend.xp, array.shape
    if is_sparse:
        if (entry := _first_other(backend, array.data)) is not None:
            row = int(np.searchsorted(backend.to_host(array.indptr), entry, side="right")) - 1
            raise ValueError(_not_a_label(array.data[entry], first_row + row, int(array.indices[entry])))
        return Csr(array, backend).astype(np.float32)
    for start, stop in spans(n_rows, -(-n_rows * count // _CHECKED_ENTRIES)) * (array.dtype != xp.bool):
        if (entry := _first_other(backend, values := xp.reshape(array[start:stop, :], (-1,)))) is not None:
            raise ValueError(_not_a_label(values[entry], first_row + start + entry // count, entry % count))
    return Dense(xp.astype(array, xp.bool, copy=False), backend)


def _first_other(backend: Backend, values: Array) -> int | None:
    others = backend.where_true((values != 0) & (values != 1))
    return int(others[0]) if others.shape[0] else None


def _not_a_label(value: Array, row: int, column: int) -> str:
    return (
        f"A classifier reads a y of several columns as labels, each 0 or 1, but y holds {float(value):g} at "
        f"row {row}, column {column}. For one class in each row pass a 1d y, and for numbers use a regressor."
    )
