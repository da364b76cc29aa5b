"""A stream's mean Hessian on its core columns: a running estimate from a thinning share of the batches."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from seraplot.backend.base import TINY, Array, Backend
from seraplot.backend.cpu import CPU
from seraplot.backend.interchange import moved
from seraplot.data.dataset import LocalDataset
from seraplot.data.partition import Partition
from seraplot.objectives.penalty import Penalty, soft_threshold
from seraplot.solvers import moments
from seraplot.solvers.basis import Basis
from seraplot.solvers.lasso import exact_lasso_step
from seraplot.solvers.moments import Moments, Request
from seraplot.solvers.preconditioner import Preconditioner, suits_full_hessian
from seraplot.solvers.problem import EPS

# A full matrix is affordable for every row up to so many columns, and else for a quarter as many rows.
_ALWAYS_FULL = 128
# Outputs share one covariance where their own would have more entries than this together.
_OWN_ENTRIES = 2**18
# The estimate weighs a row by this power of its age, since curvature moves as a model sharpens.
_RECENCY = 2.5
# While the memory doubles, so many rows are measured for each column, or twice that if few are curved.
_ROWS_PER_COLUMN = 4
# Until it has this many rows for each column, a full matrix gets up to this share of its diagonal added.
_DAMPED_ROWS, _DAMPING = 8, 0.01
# Heavy columns are looked for in a batch of so many rows.
_TELLING_ROWS = 100


@dataclass(frozen=True)
class Inverse:
    """Of the stiffness, on a device. It acts on centred gradients, as a `Preconditioner` does."""

    backend: Backend
    mean: Array
    intercept_step: Array
    solve: Callable[[Array], Array]
    own: Preconditioner

    def shrunk(self, w: Array, force: Array, threshold: float) -> Array:
        """Where w ends under a force and this much L1. Beside a diagonal, the block is left out."""
        if self.own.moments.is_full:
            return exact_lasso_step(self.own, -force, w, threshold)
        steps = 1.0 / self.own.diagonal
        return soft_threshold(self.backend, w + steps * force, steps * threshold)

    def product(self, move: Array) -> Array:
        """With the stiffness that `shrunk` uses."""
        return self.own.product(move) if self.own.moments.is_full else self.own.diagonal * move


@dataclass
class Hessian:
    """On the host. The stiffness that the past gives a step is `level` times the Hessian, plus `ridge`."""

    own: Moments | None = None  # of each output
    shared: Moments | None = None  # of them all, where their own have only a diagonal
    rows: float = 0.0  # that have been measured
    covered: float = 0.0  # the share of the memory that those stand for
    due: float = 1.0  # the share at which the next batch is measured
    level: float = 0.0
    ridge: float = 0.0
    inverse: Inverse | None = field(default=None, repr=False)  # kept only to save time

    @property
    def is_due(self) -> bool:
        return self.covered <= self.due

    def measure(
        self,
        core: Partition,
        curvatures: Array,
        size: float,
        share: float,
        penalty: Penalty,
        is_centred: bool,
    ) -> None:
        """Blend in a batch worth `size` rows and this share of the memory. `curvatures` sum to a mean.

        One that was due also stands for the batches since the last. One that was a surprise is not sampled.
        """
        backend, xp, data, old = core.backend, core.backend.xp, LocalDataset(core), self.own
        is_due, m, quota = self.is_due, core.n_rows, _ROWS_PER_COLUMN * (data.n_columns + 10)
        stands_for = 1 - self.covered if is_due else share
        is_full, is_shared = self._form(data, curvatures.shape[0], penalty)
        totals = xp.sum(curvatures, axis=1)
        curved = (
            m
            if is_shared
            else float(xp.mean(totals * totals / (backend.dots(curvatures, curvatures) + TINY)))
        )
        # However many rows it stands for, a batch tells no more than its curved ones do.
        blend = min(1 - (1 - stands_for) ** _RECENCY, curved / (curved + 2 * data.n_columns))
        blend = max(blend, size / (size + self.rows))
        sampled = min(1.0, 2 * min(quota, curved) / m) if is_due else 1.0
        request = Request(cost=1.0, is_centred=is_centred, is_full=True, share=sampled)
        if is_shared:
            pooled = xp.mean(curvatures / (totals[:, None] + TINY), axis=0, keepdims=True)
            self.shared = _blended(
                self.shared, _on(moments.measure(core, pooled, request), backend, CPU), blend
            )
        heavy = None if old is None or old.heavy is None else backend.asarray(old.heavy)
        request = replace(request, is_full=is_full, heavy=heavy)
        measure = moments.with_heavy_block if m >= _TELLING_ROWS and not is_shared else moments.measured
        new = _on(measure(data, _of_rows, request, curvatures), backend, CPU)
        if heavy is None and new.heavy is not None:  # the past has no block to blend with
            old, self.rows = None, 0.0
        self.own, self.rows, self.inverse = _blended(old, new, blend), self.rows + size, None
        self.covered += stands_for
        if is_due:
            doublings = min(max(curved, m / 2) / quota, 0.7)
            self.due = 0.5**doublings if self.rows >= quota else 1.0

    def _form(self, data: LocalDataset, count: int, penalty: Penalty) -> tuple[bool, bool]:
        """Whether each output has a full matrix, and whether they share one. The first batch decides."""
        if self.own is not None:
            return self.own.is_full, self.shared is not None
        p = data.n_columns
        is_full = p <= max(_ALWAYS_FULL, 4 * data.n_rows) and suits_full_hessian(data, penalty)
        is_own = count == 1 or count * p * p <= _OWN_ENTRIES
        return is_full and is_own, is_full and not is_own and penalty.is_smooth

    def inverse_on(self, data: LocalDataset, penalty: Penalty, fit_intercept: bool) -> Inverse:
        if self.inverse and self.inverse.backend is data.backend:
            return self.inverse
        assert self.own is not None
        backend, xp = data.backend, data.backend.xp
        own = _on(self.own.scaled(np.array([self.level])), CPU, backend)
        rows = max(1.0, self.rows / own.mean.shape[1])
        damping = _DAMPING / rows**2 * (rows < _DAMPED_ROWS)
        ridge = self.ridge + damping * own.diagonal(backend) if own.is_full else self.ridge
        inverse = Preconditioner(data, own, penalty, fit_intercept, ridge)
        solve = inverse.solve
        if self.shared:
            covariance = backend.asarray(self.shared.scatter[0] / (self.shared.weight[0] + TINY))
            variances, axes = xp.linalg.eigh(covariance * (1.0 + damping * backend.eye(covariance.shape[0])))
            basis = Basis(axes, xp.maximum(variances, 16 * EPS[False] * variances[-1])[None, :])

            def solve(right: Array) -> Array:
                return basis.solve(backend, right, own.weight[:, None], self.ridge + 1e-100)

        self.inverse = Inverse(backend, own.mean, inverse.intercept_step, solve, inverse)
        return self.inverse

    def on_columns(self, places: np.ndarray, squares: np.ndarray) -> None:
        """Take other columns: the old ones at `places`, and where that is −1, new ones of these sizes."""
        is_old = places >= 0

        def taken(old: Moments) -> Moments:
            scatter = old.weight[:, None] * squares * ~is_old
            if old.is_full:
                kept = old.scatter[:, places][:, :, places] * np.outer(is_old, is_old)
                return Moments(
                    old.weight, old.mean[:, places] * is_old, kept + scatter[:, None] * np.eye(len(places))
                )
            return Moments(
                old.weight, old.mean[:, places] * is_old, scatter + old.scatter[:, places] * is_old
            )

        self.own, self.shared, self.inverse = (
            self.own and taken(self.own),
            self.shared and taken(self.shared),
            None,
        )

    def on_outputs(self, sources: np.ndarray) -> "Hessian":
        """Of other outputs: the old ones at `sources`, and where that is −1, new ones without curvature."""
        if not (own := self.own):
            return replace(self)
        block = None if own.block is None else own.block[sources]
        own = Moments(own.weight[sources], own.mean[sources], own.scatter[sources], own.heavy, block)
        return replace(self, own=own.scaled(1.0 * (sources >= 0)), inverse=None, due=1.0)


def _of_rows(core: Partition, request: Request, curvatures: Array) -> Moments:
    return moments.measure(core, curvatures, request)


def _blended(old: Moments | None, new: Moments, share: float) -> Moments:
    if old is None:
        return new
    return moments.merged(CPU, [old.scaled(np.array([1 - share])), new.scaled(np.array([share]))])


def _on(found: Moments, origin: Backend, target: Backend) -> Moments:
    return Moments(*(None if part is None else moved(part, origin, target) for part in vars(found).values()))
