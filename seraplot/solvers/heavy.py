"""A few columns far larger than the rest, such as raw prices and times beside words or categories.

A diagonal preconditioner undoes their scale but not their correlation, and the penalty that bounds its
error elsewhere is nothing to them. So they get a full corner of it.
"""

import numpy as np

from seraplot.backend.base import Array, Backend

_MOST = 64


def heavy_columns(backend: Backend, spread: Array) -> Array | None:
    """The columns, ascending, down to the last whose `spread` (p,) exceeds that of all lighter ones together.

    None unless there are at least two.
    """
    xp = backend.xp
    largest, whole = backend.read(xp.max(spread), xp.sum(spread))
    if not largest * (_MOST + 1) > whole:
        return None
    top = backend.smallest(-spread, min(_MOST, spread.shape[0]))
    sizes = xp.take(spread, top)
    rest, sizes = float(xp.sum(backend.put(spread, top, 0.0 * sizes))), backend.to_host(sizes)
    order = np.argsort(sizes)
    lighter = rest + np.append(0.0, np.cumsum(sizes[order])[:-1])
    chosen = order[np.logical_or.accumulate(sizes[order] > lighter)]
    return xp.take(top, backend.asarray(np.sort(chosen))) if len(chosen) > 1 else None
