"""Which block update runs, for how long, and what follows when it stalls."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from seraplot.solvers.svm.block import Block, Point
from seraplot.solvers.svm.interior import interior_steps
from seraplot.solvers.svm.newton import newton_steps
from seraplot.solvers.svm.sweeps import sweep_rounds

# Keyed by Backend.accelerated: the interior point comes first up to this many columns (or rows, if fewer),
_INTERIOR_FIRST = {False: 24, True: 4096}
# and is the last resort while a dense copy of the block has at most this many entries.
_INTERIOR_ENTRIES = {False: 2**26, True: 2**29}
_INTERIOR_COLUMNS = 4096
_NEWTON_COLUMNS = 1000
# An update has stalled when its best gap has not halved in this many steps.
_PATIENCE = {"sweeps": 6, "newton": 40, "interior": 40}
_LAST_PATIENCE = 200
# Below this many entries in all, a CPU solves blocks as one stack to save array calls.
_STACKED_ENTRIES = 2**17


@dataclass(frozen=True)
class Start:
    point: Point
    width: float  # how far the residuals may be from their final values
    seed: int


def _interior_first(block: Block) -> bool:
    X, accelerated = block.X, block.backend.accelerated
    size = min(X.n_rows, X.n_columns)
    is_cheap = size <= _INTERIOR_FIRST[accelerated] or X.n_rows * X.n_columns * size <= 2**21
    return is_cheap and _interior_fits(block)


def _interior_fits(block: Block) -> bool:
    X = block.X
    fits = X.n_rows * X.n_columns <= _INTERIOR_ENTRIES[block.backend.accelerated]
    return fits and min(X.n_rows, X.n_columns) <= _INTERIOR_COLUMNS


def _methods(block: Block) -> list[str]:
    last = ["interior"] if _interior_fits(block) else []
    if _interior_first(block):
        return ["interior", "newton"]
    is_narrow = (
        min(block.X.n_rows, block.X.n_columns) <= _NEWTON_COLUMNS
        and block.X.n_columns <= 20 * _NEWTON_COLUMNS
    )
    return ["newton", *last] if is_narrow and not block.backend.accelerated else ["sweeps", "newton", *last]


class BlockSolver:
    """Solves blocks that step together: a stack for the interior point, or else a single block."""

    def __init__(self, blocks: list[Block], starts: list[Start]) -> None:
        self.blocks, self._starts = blocks, starts
        self.points = [start.point for start in starts]  # the best so far
        self.is_exhausted = False
        self._is_proven = [False] * len(blocks)
        self._steps = self._all_steps()

    def gaps(self) -> list[float]:
        return [block.relative_gap(point) for block, point in zip(self.blocks, self.points, strict=True)]

    def advance(self, goal: float, tol: float, limit: int | None = None) -> None:
        """Step until each gap is under `goal`, and is proven where it is under `tol`, or for `limit` steps."""
        for points in itertools.islice(self._steps, limit):
            for k, (block, point) in enumerate(zip(self.blocks, points, strict=True)):
                if self._is_proven[k] and block.relative_gap(self.points[k]) <= tol:
                    continue
                is_close = block.relative_gap(point) <= tol
                point = block.certified(point) if is_close else point
                if block.relative_gap(point) < block.relative_gap(self.points[k]) or math.isinf(
                    self.points[k].gap
                ):
                    self.points[k], self._is_proven[k] = point, is_close
            if max(self.gaps()) <= max(goal, tol):
                return

    def proven(self) -> list[Point]:
        """The best points, with feasible β and exact gaps."""
        for k, block in enumerate(self.blocks):
            if not self._is_proven[k]:
                self.points[k], self._is_proven[k] = block.certified(self.points[k]), True
        return self.points

    def _all_steps(self) -> Iterator[list[Point]]:
        methods = _methods(self.blocks[0])[: 1 if len(self.blocks) > 1 else None]
        for method in methods:
            patience = _LAST_PATIENCE if method == methods[-1] == "newton" else _PATIENCE[method]
            record, waited = math.inf, 0
            for points in self._run(method, is_first=method == methods[0]):
                yield points
                if any(math.isnan(point.gap) for point in points):
                    break
                gap = max(point.gap for point in points)
                record, waited = (gap, 0) if 0 < gap < record / 2 else (record, waited + 1)
                if waited >= patience:
                    break
        self.is_exhausted = True

    def _run(self, method: str, is_first: bool) -> Iterator[list[Point]]:
        block, start = self.blocks[0], self._starts[0]
        if method == "interior":
            return interior_steps(self.blocks, [start.point for start in self._starts])
        if not is_first:
            block = replace(block, X=block.X.astype(block.backend.xp.float64))
        if method == "sweeps":
            return ([point] for point in sweep_rounds(block, self.points[0], start.width, start.seed))
        return ([point] for point in newton_steps(block, self.points[0], start.width))


def block_solvers(blocks: list[Block], starts: list[Start]) -> list[BlockSolver]:
    """Solvers that cover the blocks, in order."""
    X = blocks[0].X
    entries = len(blocks) * X.n_rows * X.n_columns
    is_small = entries <= (_INTERIOR_ENTRIES[True] if X.backend.accelerated else _STACKED_ENTRIES)
    is_alike = all(block.X.n_rows == X.n_rows for block in blocks) and X.n_rows >= X.n_columns
    if is_small and is_alike and _interior_first(blocks[0]):
        return [BlockSolver(blocks, starts)]
    return [BlockSolver([block], [start]) for block, start in zip(blocks, starts, strict=True)]
