"""Blocks of the rows near the margin, with a pass over all rows between them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from seraplot.backend.base import Array
from seraplot.backend.matrix import stacked
from seraplot.data.dataset import Dataset, summed
from seraplot.solvers.problem import Model
from seraplot.solvers.svm import row_passes
from seraplot.solvers.svm.block import Block, Point
from seraplot.solvers.svm.row_passes import Gathered
from seraplot.solvers.svm.task import Progress, Task
from seraplot.solvers.svm.updates import BlockSolver, Start, advance_all, block_solvers

# At least this many entries of X may be gathered in one place (keyed by Backend.accelerated), and of larger
# data this share, up to the second limit unless it is all in memory anyway.
_GATHERED_ENTRIES = {False: 6_000_000, True: 2**28}
_GATHERED_SHARE, _MOST_GATHERED = 1 / 32, 2**25
_LADDER = (1.0, 0.5, 0.25, 0.1, 0.03, 0.01, 0.0)
_MOST_BLOCKS, _MOST_STRAYS = 8, 1
# Residuals are taken to be this many times the reach of a block from their final values, at first and later.
_FIRST_WIDTH, _LATER_WIDTH = 0.3, 0.7


@dataclass
class _Dual:
    """One output's sums over the rows that are not in its block."""

    v: Array  # Xᵀβ
    s: float  # Σβ
    linear: float

    def add(self, block: Block, beta: Array, sign: float) -> None:
        s, linear = block.backend.read(block.backend.xp.sum(beta), block.own_terms(beta, block.t)).tolist()
        self.v, self.s, self.linear = (
            self.v + sign * block.X.combine(beta),
            self.s + sign * s,
            self.linear + sign * linear,
        )


def gatherable_share(data: Dataset) -> float:
    """The share of the rows that may be copied to one place."""
    backend = data.backend
    share = data.stored * _GATHERED_SHARE
    entries = max(
        _GATHERED_ENTRIES[backend.accelerated], share if data.is_resident else min(share, _MOST_GATHERED)
    )
    return min(1.0, min(entries, backend.free_bytes() / 64) / max(1, data.stored))


def near_margin_iterations(
    data: Dataset, task: Task, best: Progress, centre: Model, size: int
) -> Iterator[Progress]:
    """The best so far after each block, of `size` rows at first. `centre` is the model that ranks the rows.

    It ends early if blocks keep straying, or if the rows in doubt are more than one may hold.
    """
    backend, problem, most = data.backend, task.problem, gatherable_share(data)
    state, sums = data.update(row_passes.open_fresh, task.loss, problem.cost, centre)
    duals, loss = _duals(data, sums)
    best = best.improved(
        data, centre, loss + backend.to_host(problem.penalty.value(backend, centre.w)), best.dual
    )
    if not task.unsolved(best).any():  # the centre fits exactly
        yield best
        return
    shares, gaps, strays = (
        np.full(data.n_outputs, min(most, size / data.n_rows)),
        np.full(data.n_outputs, np.inf),
        0,
    )
    for iteration in range(_MOST_BLOCKS):
        blocks = _Blocks(data, task, best, duals, centre, _LATER_WIDTH if iteration else _FIRST_WIDTH)
        for outputs in _groups(np.flatnonzero(task.unsolved(best)).tolist(), shares, most, backend.threads()):
            if not blocks.solve(state, outputs, shares.tolist(), most):
                return
        trial = Model(backend.xp.stack(blocks.ws), backend.xp.stack(blocks.bs))
        state, losses = data.update(row_passes.try_model, task.loss, trial, state=state, each=blocks.solved)
        value = backend.to_host(problem.cost * summed(losses) + problem.penalty.value(backend, trial.w))
        yield (best := best.improved(data, trial, value, blocks.dual))

        # A block's model is only right near the centre, so the next centre is the best point between them.
        step = np.ones(data.n_outputs)
        if (is_far := (value > best.objective) & task.unsolved(best)).any():
            step = np.where(is_far, _best_step(data, task, state, centre, trial), 1.0)
        has_strayed, moved = step < 1, backend.asarray(step)
        if (strays := strays + int(has_strayed.any())) > _MOST_STRAYS or (
            has_strayed & (shares >= most)
        ).any():
            return
        centre = Model(
            centre.w + moved[:, None] * (trial.w - centre.w), centre.b + moved * (trial.b - centre.b)
        )
        if has_strayed.any():  # starting over from the centre keeps the next block small
            args = (task.loss, problem.cost, centre, backend.asarray(has_strayed))
            state, sums = data.update(row_passes.open_rows, *args, state=state)
            duals, _ = _duals(data, sums)
        else:
            state, _ = data.update(row_passes.follow_trial, state=state)
        previous, gaps = gaps, task.relative(best.objective, best.dual)
        shares = np.minimum(most, shares * np.where(has_strayed | (gaps > 0.3 * previous), 2.0, 1.0))


class _Blocks:
    """One iteration's blocks, and what their solutions leave: models, bounds and each partition's new β."""

    def __init__(
        self, data: Dataset, task: Task, best: Progress, duals: list[_Dual], centre: Model, width: float
    ) -> None:
        self._data, self._task, self._duals, self._width = data, task, duals, width
        self._primal = np.maximum(best.objective, task.problem.floor)
        self.ws = [centre.w[k, :] for k in range(data.n_outputs)]
        self.bs = [centre.b[k] for k in range(data.n_outputs)]
        self.dual = best.dual.copy()
        self.solved: list[dict[int, tuple[Array, Array]]] = [{} for _ in data.sizes]

    def solve(self, state: Any, outputs: list[int], shares: list[float], most: float) -> bool:
        """Gather and solve these outputs' blocks. False if they could not hold the rows that are wrong."""
        data, task = self._data, self._task
        negligible = (0.1 * task.tol * self._primal / data.n_rows).tolist()
        args = (task.loss, task.problem.cost, outputs, shares, most, negligible)
        gathered, overflows = zip(*data.map(row_passes.gather, *args, state=state), strict=True)
        if all(overflows):
            return False
        blocks, starts = [], []
        for k in outputs:
            block, beta, band = _open_block(
                task, k, [own[k] for own in gathered if own], self._duals[k], self._primal[k]
            )
            blocks.append(block)
            # No objective is negative, so a block whose own goes far below zero has strayed beyond use.
            starts.append(
                Start(Point(self.ws[k], self.bs[k], beta), band * self._width, -0.1 * self._primal[k])
            )
        solvers = block_solvers(blocks, starts, 0.5 * task.tol, task.seed)
        advance_all(solvers, BlockSolver.advance)
        points = [point for solver in solvers for point in solver.finish()]
        for k, block, point in zip(outputs, blocks, points, strict=True):
            if block.s == self._duals[k].s:  # or the block had no room to make β feasible
                self.dual[k] = point.primal - point.gap
            self.ws[k], self.bs[k] = point.w, point.b
            self._duals[k].add(block, point.beta, 1.0)
            _hand_back(k, point.beta, gathered, self.solved)
        return True


def _duals(data: Dataset, sums: list[tuple[Array, Array]]) -> tuple[list[_Dual], np.ndarray]:
    v, small = summed(sums)
    s, linear, loss = data.backend.to_host(small)
    return [_Dual(v[k, :], float(s[k]), float(linear[k])) for k in range(data.n_outputs)], loss


def _groups(outputs: list[int], shares: np.ndarray, most: float, threads: int) -> list[list[int]]:
    """The outputs in groups whose blocks fit in memory together."""
    size = max(threads, int(2 * most / shares[outputs].max()))
    return [outputs[start : start + size] for start in range(0, len(outputs), size)]


def _open_block(
    task: Task, output: int, pieces: list[Gathered], others: _Dual, primal: float
) -> tuple[Block, Array, float]:
    """The gathered rows' block, their β and their reach from a kink. Takes them out of `others`."""
    X = stacked([piece.X for piece in pieces])
    backend, xp = X.backend, X.backend.xp
    t, cost, beta, bands = (
        xp.concat([getattr(piece, name) for piece in pieces]) for name in ("t", "cost", "beta", "band")
    )
    block = task.block(output, X, t, cost)
    others.add(block, beta, -1.0)
    lowest, highest, band = backend.read(xp.sum(block.lo), xp.sum(block.hi), xp.max(bands)).tolist()
    s, v = others.s, others.v
    if block.has_intercept and not lowest < -s < highest:
        # The block cannot cancel the other rows' sum. It does what it can, and the next one goes on.
        margin = 0.1 * (highest - lowest)
        s = -min(max(-s, lowest + margin), highest - margin)
        v = v + (s - others.s) * block.mean
    block = replace(block, v=v, s=s, linear=others.linear, floor=max(block.floor, 0.5 * float(primal)))
    return block, beta, max(band, 1e-3 * task.residual_size(output))


def _hand_back(output: int, beta: Array, gathered: Any, solved: list[dict[int, tuple[Array, Array]]]) -> None:
    """Cut a block's β into the pieces that its partitions gave."""
    offset = 0
    for own, target in zip(gathered, solved, strict=True):
        if own:
            rows = own[output].rows
            target[output] = rows, beta[offset : offset + rows.shape[0]]
            offset += rows.shape[0]


def _best_step(data: Dataset, task: Task, state: Any, centre: Model, trial: Model) -> np.ndarray:
    backend, problem = data.backend, task.problem
    losses = problem.cost * data.sum(row_passes.losses_between, task.loss, _LADDER, state=state)
    penalties = [problem.penalty.value(backend, centre.w + step * (trial.w - centre.w)) for step in _LADDER]
    return np.take(_LADDER, np.argmin(backend.to_host(losses + backend.xp.stack(penalties)), axis=0))
