"""A slightly longer model, for the methods that reach a hinge's optimum through its dual variables."""

from seraplot.backend.base import Array, Backend
from seraplot.objectives.piecewise import Piecewise


def lengthened(
    backend: Backend,
    loss: Piecewise,
    rows: tuple[Array, Array, Array, Array],
    penalty: Array,
    spare: float = 0.0,
) -> tuple[Array, Array]:
    """1, or a multiple of the model that is better, and its objective. `rows` are f, t, the costs and β.

    When costs are large, margins that fall just short cost far more than a slightly longer w. The multiple
    takes them `spare` beyond the margin, where round-off cannot undo it.
    """
    xp, (f, t, costs, beta) = backend.xp, rows
    primal = backend.dots(costs, loss.value(backend, f, t)) + penalty
    if not (loss.classifies and loss.is_sharp):
        return 0.0 * primal + 1.0, primal
    shortfall = xp.max(xp.where(xp.abs(beta) < 0.5 * costs, loss.violation(backend, f, t), 0.0), axis=-1)
    factor = (1.0 + spare) / (1.0 - xp.minimum(shortfall, 0.5))
    longer = backend.dots(costs, loss.value(backend, factor[..., None] * f, t)) + penalty * factor * factor
    is_longer = longer < primal * (1.0 + 3.0 * spare)
    return xp.where(is_longer, factor, 1.0), xp.where(is_longer, longer, primal)
