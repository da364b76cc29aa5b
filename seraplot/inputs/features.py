"""X as users have it, as a matrix where it lies."""

import math
import mmap
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.utils import check_array

from seraplot.backend.base import Array
from seraplot.backend.cpu import CPU
from seraplot.backend.interchange import locate
from seraplot.backend.matrix import Csr, Dense, Matrix
from seraplot.backend.stored import RUN_ENTRIES, Stored, is_store

# A memory map of so few entries is as good as in memory.
_SMALL_MAP = 2**16


@dataclass(frozen=True)
class Features:
    matrix: Matrix
    is_single: bool  # whether it is computed with in float32
    on_disk: bool
    give_back: Callable[[Array], Any]


def read_features(X: Any) -> Features:
    """Check everything about X but its values, which the first pass over it checks."""
    located = locate(X)
    array, backend = located.value, located.backend
    # BLAS cannot read rows that lie at odd addresses, as those out of a message may.
    if backend is CPU and (
        is_store(array) or (type(array) in (np.ndarray, np.memmap) and not array.flags.aligned)
    ):
        _check_shape(shape := tuple(array.shape))
        array = _opened(array) if math.prod(shape) > RUN_ENTRIES else _loaded(array)
    if isinstance(array, Stored):
        return Features(array, array.dtype.kind == "f" and array.dtype.itemsize < 8, True, located.give_back)
    if hasattr(array, "iloc") and array.ndim == 2 and _is_sparse_frame(array):
        array = array.sparse.to_coo()
    is_sparse = not isinstance(array, np.ndarray) and hasattr(array, "tocsr")
    if backend is CPU and not is_sparse:
        array = _host_array(array)
    _check_shape(tuple(array.shape))
    if not (isinstance(array.dtype, np.dtype) and array.dtype.kind in "biuf"):
        _check_type(array.dtype, backend.xp)
    is_single = array.dtype == backend.xp.float32 or (
        isinstance(array.dtype, np.dtype) and array.dtype == np.float16
    )
    if is_sparse:
        matrix: Matrix = Csr(_host_csr(array) if backend is CPU else array, backend)
        if matrix.dtype.kind != "f":  # a GPU has no sparse integers, and the pattern is shared
            with backend.active():
                matrix = matrix.astype(np.float64)
        return Features(matrix, is_single, False, located.give_back)
    on_disk = backend is CPU and _is_mapped(array) and array.size > _SMALL_MAP
    if backend is CPU and not (on_disk or array.flags.forc or _suits_blas(array)):
        array = np.ascontiguousarray(array)
    return Features(Dense(array, backend), is_single, on_disk, located.give_back)


def _loaded(store: Any) -> Any:
    rows = store[0 : store.shape[0]]
    return np.require(rows, requirements="A") if isinstance(rows, np.ndarray) else rows


def _opened(store: Any) -> Any:
    """Dense numbers stay in their store. Sparse rows are loaded."""
    if hasattr(first := store[0:1], "tocsr"):
        return _loaded(store)
    if (dtype := np.asarray(first).dtype).kind not in "biuf":
        _check_type(dtype, np)
    return Stored(store)


def _host_array(X: Any) -> np.ndarray:
    names = getattr(X, "columns", None)
    if isinstance(X, np.ma.MaskedArray) and np.ma.is_masked(X):
        X = np.ma.filled(X.astype(float), np.nan)
    if hasattr(X, "columns") and hasattr(X, "dtypes"):
        _check_columns(X)
    if hasattr(X, "iloc") and X.ndim == 2 and not _is_plain_frame(X):
        X = X.to_numpy(
            dtype=object if any(dtype.kind in "Oc" for dtype in X.dtypes) else float, na_value=np.nan
        )
    try:
        array = np.asarray(X)
    except ValueError as error:
        raise ValueError(f"X must be a table whose rows all have the same length ({error})") from error
    if array.dtype == object and array.ndim == 1 and any(np.ndim(cell) for cell in array[:100]):
        array = _stacked(array)
    if array.dtype != object or array.ndim != 2:
        return array
    for (row, column), value in np.ndenumerate(array):
        if isinstance(value, str | bytes):
            place = f"row {row}, column {column if names is None else names[column]!r}"
            raise ValueError(f"X must hold numbers, but has the text {value!r} at {place}. Encode it.")
    return check_array(array, dtype=float, ensure_all_finite=False, ensure_min_samples=0, input_name="X")


def _stacked(cells: np.ndarray) -> np.ndarray:
    """A column of vectors, as embeddings come out of Parquet."""
    try:
        return np.array(cells.tolist())
    except ValueError as error:
        usual = Counter(map(np.shape, cells)).most_common(1)[0][0]
        row = next((row for row, cell in enumerate(cells) if np.shape(cell) != usual), 0)
        raise ValueError(
            f"X must hold a vector of the same length in each row, but row {row} is not of shape {usual}."
        ) from error


def _check_columns(frame: Any) -> None:
    """Refuse dates, which would silently become counts of some unit, and categories that are not numbers."""
    dtypes = list(frame.dtypes)
    for dtype in set(dtypes):
        # Polars types have the method, and pandas types a kind.
        is_temporal = dtype.is_temporal() if hasattr(dtype, "is_temporal") else dtype.kind in "Mm"
        if is_temporal or (hasattr(dtype, "ordered") and dtype.categories.dtype.kind not in "biuf"):
            name = frame.columns[dtypes.index(dtype)]
            raise TypeError(f"X must hold numbers, but its column {name!r} is of type {dtype}. Encode it.")


def _is_sparse_frame(frame: Any) -> bool:
    return bool(frame.shape[1]) and all(getattr(dtype, "fill_value", None) == 0 for dtype in frame.dtypes)


def _is_plain_frame(frame: Any) -> bool:
    """Whether NumPy gets numbers from this pandas frame, rather than objects."""
    dtypes = set(frame.dtypes)
    kinds = {dtype.kind if isinstance(dtype, np.dtype) else "O" for dtype in dtypes}
    return kinds <= set("iuf") or kinds == {"b"}


def _host_csr(X: Any) -> Any:
    X = X.tocsr()
    X = CPU.csr_rows(X, 0, X.shape[0])  # a view of our own, so that nothing is cached on the caller's
    # Products add duplicates up, so they only mislead a preconditioner, and only if they are common.
    middle = X.shape[0] // 2
    sample = CPU.csr_rows(X, middle, min(middle + 64, X.shape[0]))
    if not sample.has_canonical_format:
        merged = scipy.sparse.csr_array(sample, copy=True)
        merged.sum_duplicates()
        if merged.nnz < sample.nnz:
            X = X.copy()
            X.sum_duplicates()
    return X


def _suits_blas(array: np.ndarray) -> bool:
    return min(array.strides) == array.itemsize


def _is_mapped(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def _check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        advice = " Reshape your data: X.reshape(-1, 1) for one column, X.reshape(1, -1) for one row."
        raise ValueError(
            f"X must be a 2D array, but is {len(shape)}D with shape {shape}.{advice * (len(shape) == 1)}"
        )
    if not shape[0]:
        raise ValueError(
            f"X has no rows: found 0 sample(s) (shape={shape}) while a minimum of 1 is required."
        )
    if not shape[1]:
        raise ValueError(
            f"X has no columns: found 0 feature(s) (shape={shape}) while a minimum of 1 is required."
        )


def _check_type(dtype: Any, xp: Any) -> None:
    if isinstance(dtype, np.dtype) and dtype.kind != "c":
        kind = "text" if dtype.kind in "SUT" else "values"
        raise ValueError(f"X must hold numbers, but holds {kind} of type {dtype}. Encode or convert it.")
    if xp.isdtype(dtype, "complex floating"):
        raise ValueError("Complex data not supported: X holds complex numbers.")
