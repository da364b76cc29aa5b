"""What a fit leaves on an estimator, and what it says when it falls short."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from seraplot.backend.base import Backend
from seraplot.data.conditioning import Origin
from seraplot.solvers.driver import Status
from seraplot.solvers.problem import Model

# With `tol=0`, methods that stall at a gap this small have met round-off.
_NEAR_ROUND_OFF = 1e-6


@dataclass(frozen=True)
class Outcome:
    """A finished fit: the attributes to set, and why it fell short, if it did."""

    attributes: dict[str, Any]
    shortfall: str | None = None


def coefficients(backend: Backend, model: Model, origin: Origin, is_single: bool) -> dict[str, Any]:
    """The solver's model as fitted attributes, which may share its memory."""
    w = np.ascontiguousarray(backend.to_host(model.w), np.float32 if is_single else np.float64)
    # The offset of the rounded w, so that a column far from zero does not magnify the rounding.
    b = backend.to_host(model.b) + origin.offset(w)
    if not (np.isfinite(w).all() and np.isfinite(b).all()):
        raise ValueError(
            f"The coefficients for this data are outside the range of {w.dtype}. Rescale X or y."
        )
    return {"_coef": origin.restored(w if w.flags.writeable else w.copy()), "_intercept": b}


def shortfall(model: Any, status: Status, gap: float) -> str | None:
    """The text of the warning for a fit that ended so, if it needs one."""
    if status is Status.PROVEN or (not model.tol and status is not Status.RUNNING and gap <= _NEAR_ROUND_OFF):
        return None
    if not model.tol and status is Status.ROUND_OFF:
        return None
    stronger = "lower c" if hasattr(model, "c") else "use a stronger penalty"
    cause = {
        Status.RUNNING: f" within max_iter={model.max_iter} iterations. Raise max_iter.",
        Status.ROUND_OFF: ", since the rest is round-off in float64. Raise tol, or scale large columns down.",
        Status.STALLED: (
            ", since every method stalled: the problem is too ill-conditioned. "
            f"Scale the largest columns down, drop nearly equal ones, or {stronger}."
        ),
    }[status]
    return f"reached a relative gap of {gap:.2e}, and could not prove tol={model.tol:g}{cause}"
