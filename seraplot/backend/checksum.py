"""A checksum of numbers that is the same on every device and for every layout or partitioning.

It is integer arithmetic modulo 2⁶⁴ on the float64 bits of each value, so the order of the sum does not
matter, and a zero adds nothing whether it is stored or not. A change to any one value changes it.
"""

from typing import Any

import numpy as np

from seraplot.backend.base import Array
from seraplot.backend.matrix import Matrix, spans
from seraplot.backend.memory import workspace

MODULUS = 2**64
_ODD = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93)


def checksum(X: Matrix, first_row: int) -> int:
    """Of rows that start at `first_row` of the whole; the checksums of all rows add up modulo `MODULUS`."""
    backend = X.backend
    library = backend.integer_library or np

    def piece(span: tuple[int, int]) -> Array:
        array: Any = X.rows(*span).array
        array = array if backend.integer_library else backend.to_host(array)
        if X.is_sparse:
            terms = _bits(library, array.data) * _keys(array.indices.astype(np.uint64))
            running = library.concatenate([library.zeros(1, np.uint64), library.cumsum(terms)])
            rows = running[array.indptr[1:]] - running[array.indptr[:-1]]
        else:
            terms = _bits(library, array)
            terms *= _keys(library.arange(X.n_columns, dtype=np.uint64))
            rows = terms.sum(axis=1)
        places = library.arange(first_row + span[0], first_row + span[1], dtype=np.uint64)
        return (_mixed(rows) * _keys(places)).sum()

    entries = min(2**25, int(workspace() / 128)) if backend.accelerated else 2**16
    return sum(map(int, backend.map(piece, spans(X.n_rows, -(-X.stored // entries))))) % MODULUS


def _bits(library: Any, values: Array) -> Array:
    if values.dtype == np.float32:  # a GPU reads float32's subnormal numbers as zero
        values = values * (abs(values) >= np.finfo(np.float32).tiny)
    bits = library.add(values, 0.0, dtype=np.float64).view(np.uint64)  # the sum turns −0 into 0
    bits ^= bits >> np.uint64(32)  # or two changes of sign in one row would cancel
    return bits


def _mixed(words: Array) -> Array:
    """A bijection that spreads each bit over the word."""
    for odd in _ODD:
        words = (words ^ (words >> np.uint64(31))) * odd
    return words ^ (words >> np.uint64(31))


def _keys(places: Array) -> Array:
    """An odd number for each place: multiplying by it loses nothing."""
    return _mixed(places + np.uint64(1)) | np.uint64(1)
