"""Which block update runs, for how long, and what follows when it stalls."""

import itertools
import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace

from seraplot.backend.base import Backend
from seraplot.solvers.svm.block import Block, Point
from seraplot.solvers.svm.interior import interior_steps
from seraplot.solvers.svm.layout import Layout, arrange
from seraplot.solvers.svm.newton import newton_steps
from seraplot.solvers.svm.sweeps import sweep_rounds

# The interior point comes first on an accelerator, and on a CPU for so few multiplications and rows.
_INTERIOR_WORK, _INTERIOR_ROWS = 2**20, 1200
# It needs a dense copy of the block, of at most this many entries (keyed by Backend.accelerated).
_INTERIOR_ENTRIES = {False: 2**26, True: 2**29}
_INTERIOR_COLUMNS = 4096
# Newton steps come first for a dense block of so few columns or rows that their systems are cheap.
_NEWTON_COLUMNS, _NEWTON_ROWS = 256, 500
# An update has stalled when its best gap has not halved in this many steps,
_PATIENCE = {"sweeps": 12, "newton": 40, "interior": 40, "careful": 40}
# or in this many where nothing else can follow it.
_LAST_PATIENCE = 200
# Below this many entries in all, a CPU solves blocks as one stack to save array calls.
_STACKED_ENTRIES = 2**17
_THREADED_ENTRIES = 2**18


@dataclass(frozen=True)
class Start:
    point: Point
    width: float  # how far the residuals may be from their final values
    hopeless: float = -math.inf  # a primal objective at which to give up


def methods_for(n_rows: int, n_columns: int, is_sparse: bool, backend: Backend) -> list[str]:
    """The updates to try on a block of this shape, in order."""
    size, entries = min(n_rows, n_columns), n_rows * n_columns
    fits = entries <= _interior_entries(backend) and size <= _INTERIOR_COLUMNS
    if fits and (
        backend.accelerated or (entries * max(size, 24) <= _INTERIOR_WORK and n_rows <= _INTERIOR_ROWS)
    ):
        return ["interior", "careful"]
    is_small = not is_sparse and (n_columns <= _NEWTON_COLUMNS or n_rows <= min(n_columns, _NEWTON_ROWS))
    return ["sweeps"] * (not is_small) + ["newton"] + ["interior", "careful"] * fits


class BlockSolver:
    """Solves blocks that step together: a stack for the interior point, or else a single block."""

    def __init__(
        self, blocks: list[Block], starts: list[Start], layout: Layout | None, tol: float, seed: int
    ) -> None:
        self.blocks, self._starts, self._layout, self._seed = blocks, starts, layout, seed
        self._tol = tol
        self.points = [start.point for start in starts]  # the best so far
        self.gaps = [math.inf] * len(blocks)  # theirs, relative
        self.is_exhausted = False
        self._lowest = list(self.points)  # in the primal alone
        self._is_proven = [False] * len(blocks)
        self._steps = self._all_steps()

    def advance(self, enough: float = 0.0, limit: int | None = None) -> None:
        """Step until each gap is under `enough` or is proven to be under `tol`, or `limit` times."""
        tol = self._tol
        for points in itertools.islice(self._steps, limit):
            for k, (block, point) in enumerate(zip(self.blocks, points, strict=True)):
                if self.gaps[k] <= tol or self._is_hopeless(k):
                    continue
                if point.primal < self._lowest[k].primal:
                    self._lowest[k] = point
                if is_close := block.relative_gap(point) <= tol:
                    point = block.certified(point)
                if block.relative_gap(point) < self.gaps[k]:
                    self.points[k], self.gaps[k], self._is_proven[k] = (
                        point,
                        block.relative_gap(point),
                        is_close,
                    )
            if all(gap <= max(enough, tol) or self._is_hopeless(k) for k, gap in enumerate(self.gaps)):
                return

    def finish(self) -> list[Point]:
        """The best points, with feasible β and exact gaps."""
        self._steps.close()  # its frame refers to this solver, and would keep the block until a collection
        for k, block in enumerate(self.blocks):
            if not self._is_proven[k] or self.is_exhausted:
                models = (self.points[k], self._lowest[k], self._starts[k].point)
                certified = [block.certified(replace(model, beta=self.points[k].beta)) for model in models]
                self.points[k] = min(
                    certified, key=lambda point: point.primal if point.primal == point.primal else math.inf
                )
                self.gaps[k] = block.relative_gap(self.points[k])
        return self.points

    def _is_hopeless(self, k: int) -> bool:
        return self._lowest[k].primal < self._starts[k].hopeless

    def _all_steps(self) -> Generator[list[Point], None, None]:
        methods = _methods(self.blocks[0])
        for method in methods:
            patience = _LAST_PATIENCE if method == methods[-1] else _PATIENCE[method]
            record, waited = math.inf, 0
            for points in self._run(method, is_first=method == methods[0]):
                yield points
                gap = sum(point.gap for point in points)
                record, waited = (gap, 0) if 0 < gap < record / 2 else (record, waited + 1)
                if waited >= patience or not math.isfinite(gap):
                    break
        self.is_exhausted = True

    def _run(self, method: str, is_first: bool) -> Iterator[list[Point]]:
        block, start, width = self.blocks[0], self.points[0], self._starts[0].width
        if method in ("interior", "careful"):
            return interior_steps(self.blocks, [start.point for start in self._starts], method == "careful")
        if method == "sweeps":
            assert self._layout is not None
            return ([point] for point in sweep_rounds(block, start, width, self._layout, self._seed))
        if not is_first and 16 * block.X.stored < block.backend.free_bytes():
            block = replace(block, X=block.X.astype(block.backend.xp.float64))
        return ([point] for point in newton_steps(block, start, width, self._tol))


def advance_all(solvers: list[BlockSolver], advance: Callable[[BlockSolver], None]) -> None:
    """Advance each solver, on threads where its calls are long enough to release the interpreter."""
    X = solvers[0].blocks[0].X
    if X.stored >= _THREADED_ENTRIES:
        X.backend.map(advance, solvers)
        return
    for solver in solvers:
        advance(solver)


def block_solvers(blocks: list[Block], starts: list[Start], tol: float, seed: int) -> list[BlockSolver]:
    """Solvers that cover the blocks, in order."""
    X, backend = blocks[0].X, blocks[0].backend
    is_small = len(blocks) * X.n_rows * X.n_columns <= (
        _interior_entries(backend) if backend.accelerated else _STACKED_ENTRIES
    )
    is_alike = all(block.X.n_rows == X.n_rows for block in blocks) and X.n_rows >= X.n_columns
    if is_small and is_alike and _methods(blocks[0])[0] == "interior":
        return [BlockSolver(blocks, starts, None, tol, seed)]

    def layout(sharing: list[Block]) -> Layout | None:
        return arrange(sharing, seed) if _methods(sharing[0])[0] == "sweeps" else None

    is_shared = all(block.X is X for block in blocks)
    layouts = (
        [layout(blocks)] * len(blocks) if is_shared else backend.map(layout, [[block] for block in blocks])
    )
    return [
        BlockSolver([block], [start], own, tol, seed)
        for block, start, own in zip(blocks, starts, layouts, strict=True)
    ]


def _interior_entries(backend: Backend) -> float:
    return min(_INTERIOR_ENTRIES[backend.accelerated], backend.free_bytes() / 48)


def _methods(block: Block) -> list[str]:
    return methods_for(block.X.n_rows, block.X.n_columns, block.X.is_sparse, block.backend)
