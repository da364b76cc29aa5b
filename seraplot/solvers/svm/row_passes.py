"""Passes over all rows that keep their dual variables, and that choose and gather each block."""

from dataclasses import dataclass

import numpy as np

from seraplot.backend.base import Array
from seraplot.backend.matrix import Matrix
from seraplot.data.dataset import row_pass, summed
from seraplot.data.partition import Partition
from seraplot.data.source import joined
from seraplot.objectives.losses import Piecewise
from seraplot.solvers.problem import Model, loss_sums, score_rows


@dataclass(frozen=True)
class Rows:
    """Row state (K, n): β, the scores of the model that ranks the rows, and those of the latest trial."""

    beta: Array
    scores: Array
    trial: Array = None


@dataclass(frozen=True)
class Gathered:
    """A partition's rows of one output's block."""

    rows: Array
    X: Matrix
    t: Array
    cost: Array
    beta: Array
    band: Array  # the farthest from a kink that a row was taken for being near one


def open_rows(
    partition: Partition, state: Rows | None, loss: Piecewise, cost: float, model: Model, chosen: Array
) -> tuple[Rows, tuple[Array, Array]]:
    """Rank by `model`, and put the β of the `chosen` (K,) outputs at the bounds that it implies.

    Returns `Xᵀβ`, and stacked: Σβ, the linear terms, and for chosen outputs the loss.
    """
    backend, xp = partition.backend, partition.backend.xp

    def open_chunk(X: Matrix, rows: slice) -> tuple[Array, Array, tuple[Array, Array]]:
        f, t = model.scores(X), partition.targets(rows)
        beta = partition.weighted(cost * loss.pull(backend, f, t), rows)
        if state is not None:
            beta = xp.where(chosen[:, None], beta, state.beta[:, rows])
        linear = xp.sum(loss.conjugate(backend, beta, t), axis=1)
        sums = xp.stack([xp.sum(beta, axis=1), linear, linear - backend.dots(beta, f)])
        return beta, f, (X.combine(beta), sums)

    beta, scores, sums = row_pass(partition, open_chunk)
    return Rows(beta, scores), sums


def open_fresh(
    partition: Partition, loss: Piecewise, cost: float, model: Model
) -> tuple[Rows, tuple[Array, Array]]:
    return open_rows(partition, None, loss, cost, model, None)


def gather(
    partition: Partition,
    state: Rows,
    loss: Piecewise,
    cost: float,
    outputs: list[int],
    shares: list[float],
    most: float,
    negligible: list[float],
) -> tuple[dict[int, Gathered], bool]:
    """For each output, the rows whose β disagrees with their score, then those nearest to a kink.

    A block takes `shares[output]` of the rows, or more to hold all that disagree, but at most `most`.
    Also returns whether that limit left any such row out. A row's gap under `negligible` is agreement.
    """
    backend, xp, n_rows = partition.backend, partition.backend.xp, partition.n_rows
    usable = n_rows if partition.weights is None else int(xp.count_nonzero(partition.weights))

    def urgency(output: int, rows: slice) -> Array:
        f, t, beta = (
            state.scores[output, rows],
            partition.targets(rows, output)[0, :],
            state.beta[output, rows],
        )
        excess = loss.excess(backend, f, t)
        own = partition.weighted(cost * xp.maximum(excess, 0.0), rows)
        gap = own + beta * f - loss.conjugate(backend, beta, t)
        rank = xp.where(gap > negligible[output], -gap, xp.abs(excess))
        if partition.weights is not None:
            rank = xp.where(partition.weights[rows] > 0.0, rank, float("inf"))
        # Ties are broken evenly over the rows, or a block of sorted rows could hold one class.
        return xp.astype(rank * (1.0 + 1e-3 * partition.lottery[rows]), xp.float32)

    ranks = backend.map(
        lambda k: joined(backend, [urgency(k, rows) for rows in partition.stretches(1)]), outputs
    )
    wrong = backend.read(*(xp.count_nonzero(rank < 0.0) for rank in ranks))
    near = np.take(shares, outputs) * n_rows
    wanted = np.ceil(np.maximum(near, 0.5 * near + 1.2 * wrong))
    limit = min(usable, int(np.ceil(most * n_rows)))
    sizes = np.minimum(wanted.max() if backend.accelerated else wanted, np.full(len(outputs), limit)).astype(
        int
    )

    def one(i: int) -> Gathered:
        rows = backend.smallest(ranks[i], int(sizes[i]))
        costs = partition.row_weights(cost, rows)
        t, beta = partition.targets(rows, outputs[i])[0, :], xp.take(state.beta[outputs[i], :], rows)
        band = backend.floats(xp.max(xp.take(ranks[i], rows), keepdims=True))
        return Gathered(rows, partition.source.take(rows), t, costs, beta, band)

    blocks = dict(zip(outputs, backend.map(one, range(len(outputs))), strict=True)) if limit else {}
    return blocks, bool((wrong > limit).any())


def try_model(
    partition: Partition, state: Rows, loss: Piecewise, model: Model, solved: dict[int, tuple[Array, Array]]
) -> tuple[Rows, Array]:
    """Store the (rows, β) of each solved block, and score the model that came with them."""
    backend = partition.backend

    scores, losses = score_rows(partition, loss, model)
    betas = [state.beta[k, :] for k in range(partition.n_outputs)]
    beta = backend.xp.stack(
        [backend.put(own, *solved[k]) if k in solved else own for k, own in enumerate(betas)]
    )
    return Rows(beta, state.scores, scores), losses


def losses_between(partition: Partition, state: Rows, loss: Piecewise, steps: tuple[float, ...]) -> Array:
    """The loss (len(steps), K) at these shares of the way from the ranking model to the trial."""

    def losses(rows: slice) -> Array:
        start, change = state.scores[:, rows], state.trial[:, rows] - state.scores[:, rows]
        return partition.backend.xp.stack(
            [loss_sums(partition, loss, start + s * change, rows) for s in steps]
        )

    return summed(partition.backend.map(losses, partition.stretches()))


def follow_trial(partition: Partition, state: Rows) -> tuple[Rows, None]:
    """Rank by the trial from now on."""
    return Rows(state.beta, state.trial), None
