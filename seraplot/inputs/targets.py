"""Targets, labels and weights as users have them, as checked vectors."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.exceptions import DataConversionWarning

from seraplot.backend.base import Array, Backend
from seraplot.backend.cpu import CPU
from seraplot.backend.interchange import locate
from seraplot.data.conditioning import MAX_MAGNITUDE, describe_value

# With no more labels than this, comparing with each is quicker than sorting the rows.
_FEW_CLASSES = 12


@dataclass(frozen=True)
class Vector:
    values: Array
    backend: Backend


@dataclass(frozen=True)
class Labels:
    """`classes[codes]` are the labels; the codes are int64."""

    classes: np.ndarray
    codes: Vector


def length_message(name: str, n_rows: int, n_values: int) -> str:
    return f"X and {name} have inconsistent numbers of samples: {n_rows} rows and {n_values} values."


def read_vector(values: Any, name: str, n_rows: int) -> Vector:
    """One value for each row, of any type, where it lies."""
    if (
        hasattr(values, "to_pandas")
        and type(values).__module__.startswith("cudf")
        and values.dtype.kind == "O"
    ):
        values = values.to_pandas()  # strings and categories have no CuPy form
    if hasattr(values, "tocsr"):
        raise TypeError(f"{name} must be dense, not a sparse matrix.")
    located = locate(values)
    array, backend = located.value, located.backend
    if backend is CPU:
        if isinstance(array, np.ma.MaskedArray) and np.ma.is_masked(array):
            raise ValueError(f"{name} has masked values. Drop or fill those rows.")
        array = np.asarray(array)
        # NumPy would turn a list's numbers, NaN and enum members into text beside its strings.
        if array.dtype.kind == "U" and isinstance(values, list | tuple) and array.ndim == 1:
            array = array if set(map(type, values)) <= {str, np.str_} else np.array(values, object)
    if name == "y" and array.ndim == 2 and array.shape[1] == 1:
        message = "A column-vector y was passed when a 1d array was expected. It is read as y.ravel()."
        warnings.warn(message, DataConversionWarning, stacklevel=2)
        array = array[:, 0]
    if array.ndim != 1:
        raise ValueError(
            f"{name} should be a 1d array with one value for each row, but has shape {array.shape}."
        )
    if array.shape[0] != n_rows:
        raise ValueError(length_message(name, n_rows, array.shape[0]))
    return Vector(array, backend)


def read_numbers(values: Any, name: str, n_rows: int, first_row: int = 0) -> Vector:
    """Finite float64 values."""
    vector = read_vector(values, name, n_rows)
    array, backend = vector.values, vector.backend
    if isinstance(array.dtype, np.dtype) and array.dtype.kind not in "biufO":
        lead = "Complex data not supported: " * (array.dtype.kind == "c")
        raise ValueError(f"{lead}{name} must hold real numbers, but is of type {array.dtype}.")
    with backend.active():
        try:
            array = backend.floats(array)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must hold numbers, with none missing ({error}).") from error
        _check_range(array, backend, name, first_row)
    return Vector(array, backend)


def read_weights(values: Any, n_rows: int, first_row: int = 0) -> Vector | None:
    if values is None:
        return None
    weights = read_numbers(
        np.full(n_rows, values) if np.isscalar(values) else values, "sample_weight", n_rows, first_row
    )
    xp = weights.backend.xp
    with weights.backend.active():
        if n_rows and bool(xp.min(weights.values) < 0.0):
            row = int(xp.argmin(weights.values))
            value = float(weights.values[row])
            raise ValueError(f"sample_weight must not be negative, but is {value} at row {first_row + row}.")
    return weights


def read_labels(values: Any, n_rows: int, first_row: int = 0) -> Labels:
    if getattr(values, "shape", None) == (n_rows,) and hasattr(values, "iloc") and values.dtype.kind == "O":
        codes, distinct = values.factorize()  # pandas does this without making an object for each row
        if isinstance(codes, np.ndarray) and n_rows and codes.min() >= 0:
            labels = read_labels(np.asarray(distinct), len(distinct))
            return Labels(labels.classes, Vector(labels.codes.values.take(codes), CPU))
    vector = read_vector(values, "y", n_rows)
    array, backend = vector.values, vector.backend
    with backend.active():
        if backend is CPU and array.dtype.kind in "OSUT":
            classes, codes = _encode_objects(array, first_row)
        else:
            if backend.kind(array.dtype) == "c":
                raise ValueError("Complex data not supported: y holds complex numbers.")
            if backend.kind(array.dtype) == "f":
                _check_range(backend.floats(array), backend, "y", first_row)
            classes, codes = _encode_sortable(array, backend)
    if classes.dtype.kind in "Mm" and np.isnat(classes).any():
        raise ValueError("y contains a missing date (NaT). Drop or fill those rows.")
    if classes.dtype.kind in "fO":
        for label in classes:
            if isinstance(label, float | np.floating) and not float(label).is_integer():
                raise ValueError(
                    f"Unknown label type: continuous. y holds values such as {label}, and a classifier "
                    "needs discrete classes. For a continuous target use a regressor."
                )
    return Labels(classes, Vector(codes, backend))


def _encode_sortable(array: Array, backend: Backend) -> tuple[np.ndarray, Array]:
    xp = backend.xp
    if array.dtype == xp.bool:
        numbers, codes = _encode_sortable(xp.astype(array, xp.int8), backend)
        return numbers.astype(bool), codes
    if array.shape[0] and backend.kind(array.dtype) in "iuf":
        first, last = xp.min(array), xp.max(array)
        ends, (codes, is_either) = backend.read(first, last), backend.fused(_of_two)(array, first, last)
        # Two classes need no sort.
        if ends[0] != ends[1] and bool(xp.all(is_either)):
            return ends, codes
    classes = xp.sort(xp.unique_values(array))
    return backend.to_host(classes), xp.searchsorted(classes, array)


def _of_two(backend: Backend, labels: Array, first: Array, last: Array) -> tuple[Array, Array]:
    is_last = labels == last
    return backend.xp.astype(is_last, backend.xp.int64), is_last | (labels == first)


def _encode_objects(array: np.ndarray, first_row: int) -> tuple[np.ndarray, np.ndarray]:
    if array.dtype != object:
        classes = np.unique(array[:: max(1, len(array) // 512)])
        if len(classes) <= _FEW_CLASSES:
            matches = [array == label for label in classes]
            if sum(map(np.count_nonzero, matches)) == len(array):
                return classes, sum(
                    (code * match for code, match in enumerate(matches)), np.zeros(len(array), np.int64)
                )
    items = array.tolist()
    try:
        distinct = set(items)
        missing = [label for label in distinct if label is None or (label != label) not in (False,)]
    except TypeError as error:  # pandas' NA has no truth value, and a list has no hash
        raise ValueError(f"y must hold one label for each row, with none missing ({error}).") from error
    if missing:
        row = next(row for row, label in enumerate(items) if label is missing[0])
        raise ValueError(
            f"y contains a missing label (None or NaN) at row {first_row + row}. Drop or fill it."
        )
    try:
        ordered = sorted(distinct)
    except TypeError as error:
        raise TypeError(f"The labels in y must be of one type that can be sorted ({error}).") from error
    code_of = {label: code for code, label in enumerate(ordered)}
    classes = np.fromiter(ordered, object, len(ordered)).astype(array.dtype)
    return classes, np.fromiter(map(code_of.__getitem__, items), np.int64, len(items))


def _check_range(array: Array, backend: Backend, name: str, first_row: int) -> None:
    if not bool(backend.square_sums(array, None) < MAX_MAGNITUDE**2):
        values = backend.to_host(array)
        if (bad := np.flatnonzero(~(abs(values) <= MAX_MAGNITUDE))).size:
            raise ValueError(describe_value(name, values[bad[0]], f"row {first_row + bad[0]}"))
