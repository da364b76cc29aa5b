"""On tall data, only the rows near the margin are solved for.

Rows outside the working set lie on a linear piece of the loss. Those of each piece are replaced by their
weighted mean, as one heavy row (Portnoy and Koenker 1997). By Jensen's inequality that can only lower the
objective, so a bound on the small problem is a bound on the whole, and it is tight once no row changes piece.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from seraplot.backend.base import TINY, Array, Backend, Terms
from seraplot.backend.matrix import Matrix, spans
from seraplot.data.partition import Partition
from seraplot.data.source import joined
from seraplot.objectives.piecewise import Piecewise
from seraplot.solvers.certificate import Bound
from seraplot.solvers.method import STEP_PASSES, Method, Progress, Solve, Step
from seraplot.solvers.methods.gathering import LEAST_ROWS, Rows, dataset_of, gatherable_rows, working_rows
from seraplot.solvers.problem import THREADED_ENTRIES, Model, Problem
from seraplot.solvers.scoring import scores_of

# A classifier whose objective is this near the constant model's has nearly all of one class on its margin.
_FLAT = 0.98


@dataclass(frozen=True)
class WorkingSet(Method):
    """Each step solves, for each output, the rows that are nearest to the margin of the best model."""

    solve: Solve
    name = "working set"

    def step(self, problem: Problem, start: Progress, goal: np.ndarray) -> Step:
        data, backend, xp = problem.data, problem.backend, problem.backend.xp
        scores, other = scores_of(problem, start.model, start.scores), start.state.get("scores")
        if (
            other and (has_strayed := start.value > start.objective).any()
        ):  # then the best model is the earlier one
            where = backend.asarray(has_strayed[:, None])
            scores, other = (
                data.apply(_either, where, other, scores),
                data.apply(_either, where, scores, other),
            )
        sizes = np.minimum(_sizes(problem, start), gatherable_rows(data))
        solved: list[tuple[Progress, float]] = []
        entries = sizes.max() * data.stored / data.n_rows  # of a working set
        # Outputs share a pass over X for as many working sets as may be held at once.
        together = max(backend.threads(), int(2 * gatherable_rows(data) / sizes.max()))
        for first, stop in spans(len(goal), math.ceil(len(goal) / together)):
            shares = (sizes[first:stop] / data.n_rows).tolist()
            pieces = data.map(_working_sets, problem.loss, scores, other, first, shares)
            tasks = list(enumerate(zip(*pieces, strict=True), first))
            solve = functools.partial(self._solved, problem, start, goal)
            solved += (backend.map if entries >= THREADED_ENTRIES else map)(solve, tasks)
            del pieces, tasks
        found, passes = zip(*solved, strict=True)
        problem.work.passes += 1 + sum(passes) / len(passes)
        model = Model(xp.concat([own.best.w for own in found]), xp.concat([own.best.b for own in found]))
        bound = Bound(*np.concatenate([(own.bound.value, own.bound.dual_norm) for own in found], axis=1))
        state = {"scores": scores, "sizes": sizes, "objective": start.objective}
        state["is_retry"] = ("sizes" in start.state) & (start.value > start.objective)
        return Step(model, start.state | state, bound=bound)

    def _solved(
        self,
        problem: Problem,
        start: Progress,
        goal: np.ndarray,
        task: tuple[int, Sequence[tuple[Rows, float]]],
    ) -> tuple[Progress, float]:
        """One output's working set, from each partition's piece, and the passes over X that it is worth."""
        k, (rows, distances) = task[0], zip(*task[1], strict=True)
        small = problem.on_rows(dataset_of(problem.backend, rows), problem.floor[k : k + 1])
        model, share = (
            Model(start.best.w[k : k + 1, :], start.best.b[k : k + 1]),
            small.data.n_rows / problem.data.n_rows,
        )
        typical = problem.residual_size(start.objective)[k]
        width = np.array([min(max(0.5 * max(distances), 1e-3 * typical), typical)])
        # Its last iteration may take a step's passes beyond the limit.
        found, passes = self.solve(
            small, model, {"width": width}, 0.25 * goal[k], STEP_PASSES * (1 / share - 1)
        )
        return replace(found, state={}, scores=None), passes * share

    def is_spent(self, problem: Problem, progress: Progress) -> np.ndarray:
        data, sizes = problem.data, _sizes(problem, progress)
        is_flat = problem.loss.classifies & (progress.objective > _FLAT * problem.best_constant()[1])
        most = data.n_rows / 2 if data.is_resident else data.n_rows
        # A set at its limit that twice found no better model would only be chosen again.
        is_stuck = (progress.state.get("sizes", 0.0) >= gatherable_rows(data)) & progress.state.get(
            "is_retry", False
        )
        is_stuck = is_stuck & (progress.value > progress.objective)
        return (is_flat & (sizes < data.n_rows)) | (sizes > most) | is_stuck


def _sizes(problem: Problem, progress: Progress) -> np.ndarray:
    """The rows of the next working sets. Scores are off by about the square root of a model's gap."""
    state, bound = progress.state, progress.bound.value
    if "sizes" not in state:
        return np.full(len(bound), float(working_rows(problem)))
    kept = (progress.objective - bound) / (state["objective"] - bound + TINY)
    factor = np.maximum(2 * np.sqrt(abs(kept)), 0.25)
    return np.maximum(
        factor * state["sizes"], min(problem.data.n_rows, LEAST_ROWS[problem.backend.accelerated])
    )


def _either(partition: Partition, where: Array, first: Array, second: Array) -> Array:
    return partition.backend.xp.where(where, first, second)


def _nearest_rows(
    partition: Partition, loss: Piecewise, scores: Array, earlier: Array, shares: list[float]
) -> tuple[list[Array], np.ndarray]:
    """For each output, its share of the rows that are nearest to a kink, and the distance of the farthest.

    Rows whose scores are far from the `earlier` ones may move as far again, so they count as nearer.
    """
    backend, xp, n_rows = partition.backend, partition.backend.xp, partition.n_rows
    typical = None if earlier is None else xp.mean(xp.abs(scores - earlier), axis=1, keepdims=True) + TINY

    def distances_of(rows: slice) -> Array:
        distances = xp.abs(loss.violation(backend, scores[:, rows], partition.targets(rows)))
        if earlier is not None:
            distances = distances / (1.0 + xp.abs(scores[:, rows] - earlier[:, rows]) / typical)
        if partition.weights is not None:
            distances = xp.where(partition.weights[rows] > 0.0, distances, math.inf)
        return xp.astype(distances, xp.float32)

    distances = joined(backend, backend.map(distances_of, partition.stretches()))
    sizes = [min(math.ceil(share * n_rows), n_rows) for share in shares]
    chosen = backend.map(lambda k: backend.smallest(distances[k, :], sizes[k]), range(len(sizes)))
    return chosen, backend.read(*(xp.max(xp.take(distances[k, :], rows)) for k, rows in enumerate(chosen)))


def _piece_terms(
    backend: Backend, loss: Piecewise, signs: Array, f: Array, t: Array, rests: Array, weights: Array
) -> Terms:
    """The weight of each resting row on the piece of either sign: (2, K, n)."""
    own = backend.floats(rests & (signs * loss.dual(backend, f, t) > 0.0))
    own = own if weights is None else own * weights
    return (own,), [(own, None), (own, t)]


def _working_sets(
    partition: Partition, loss: Piecewise, scores: Array, earlier: Array, first: int, shares: list[float]
) -> list[tuple[Rows, float]]:
    """For each output from `first`: the nearest rows, each piece's mean, and their reach from a kink."""
    backend, xp, count = partition.backend, partition.backend.xp, len(shares)
    partition, own = partition.of_outputs(list(range(first, first + count))), slice(first, first + count)
    scores, earlier = scores[own, :], None if earlier is None else earlier[own, :]
    chosen, distances = _nearest_rows(partition, loss, scores, earlier, shares)
    everyone = xp.ones_like(partition.y, dtype=xp.bool)
    rests = backend.stack(
        [backend.put(everyone, rows, xp.zeros_like(rows, dtype=xp.bool)) for rows in chosen]
    )
    signs = backend.asarray([[[1.0]], [[-1.0]]])

    def sums_by_sign(X: Matrix, rows: slice) -> tuple[Array, Array]:
        of_rows = scores[:, rows], partition.targets(rows), rests[:, rows], partition.weights_at(rows)
        (weights,), totals = backend.reduced(_piece_terms, loss, signs, *of_rows)
        return X.rmatvec(xp.reshape(weights, (2 * count, -1))), xp.reshape(totals, (2, 2 * count))

    sums, totals = partition.sum_over_chunks(sums_by_sign)
    weights, target_sums = backend.to_host(totals)

    def gather(k: int) -> tuple[Rows, float]:
        rows, pieces = chosen[k], [piece for piece in (k, count + k) if weights[piece] > 0]
        y, own = partition.targets(rows)[k : k + 1, :], partition.row_weights(rows=rows)
        if not pieces:
            return Rows(partition.source.take(rows), y, own), float(distances[k])
        heavy, targets = (
            backend.asarray(weights[pieces]),
            backend.asarray(target_sums[pieces] / weights[pieces]),
        )
        X = partition.source.take(xp.concat([rows, *[rows[:1]] * len(pieces)]))
        X = X.ending_in(backend.take_rows(sums, backend.asarray(pieces)) / heavy[:, None])
        return Rows(X, xp.concat([y, targets[None, :]], axis=1), xp.concat([own, heavy])), float(distances[k])

    return backend.map(gather, range(count))
