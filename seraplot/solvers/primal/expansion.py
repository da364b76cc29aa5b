"""The objective to second order around one model."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from seraplot.backend.base import Array
from seraplot.backend.matrix import Matrix
from seraplot.data.dataset import Dataset, row_pass, summed
from seraplot.data.partition import Partition
from seraplot.objectives.losses import Loss, Piecewise
from seraplot.objectives.penalty import soft_threshold
from seraplot.solvers.primal import curvature as curvatures
from seraplot.solvers.primal.curvature import Curvature, Plan
from seraplot.solvers.primal.lasso import lasso_step
from seraplot.solvers.primal.metric import Metric
from seraplot.solvers.problem import Model, Problem, gram_product
from seraplot.solvers.searches import TINY, conjugate_gradients, line_search

_CG_REDUCTION = 0.01
_CG_LIMIT, _LASSO_CG_LIMIT = 200, 30
_LASSO_ROUNDS = {True: 50, False: 3}  # keyed by whether the Hessian is at hand, or costs a pass
_LINE_TRIALS = 80
# With this share of the rows on the margin, the optimum is at or near w = 0.
_CROWDED = 0.6
_COPIED_SHARE = 0.3
# From this many rows, a line search leaves out the outputs that are done, at the price of more calls.
_SPLIT_ROWS = 2000


@dataclass(frozen=True)
class RowTerms:
    """Row state (K, n): the scores, and each row's weighted pull and curvature."""

    scores: Array
    pulls: Array
    curvatures: Array
    partition: Partition

    @functools.cached_property
    def curved(self) -> tuple[Partition, Array]:
        """Rows that include all with curvature, and their curvatures. Of sparse rows, often a small copy."""
        partition, backend = self.partition, self.partition.backend
        if partition.source.matrix.is_sparse and not backend.accelerated:
            rows = backend.where_true(backend.xp.any(self.curvatures > 0.0, axis=0))
            if 0 < rows.shape[0] < _COPIED_SHARE * partition.n_rows:
                return partition.take(rows), backend.select(self.curvatures, rows)
        return partition, self.curvatures


class Expansion:
    """The gradient and the Hessian of `problem` at `model`, with `smooth` in place of its loss.

    `scores` is the row state that `evaluate` returned. Full Hessians are built for `active` outputs.
    With `damping` (K,), a row counts for at least that share of the loss's peak curvature. That fades with
    the distance from a kink, as a barrier's would, so that a step foresees the rows it is about to meet.
    """

    def __init__(
        self,
        data: Dataset,
        problem: Problem,
        smooth: Loss,
        model: Model,
        scores: Any,
        active: np.ndarray,
        damping: np.ndarray | None = None,
    ) -> None:
        self.data, self.problem, self.smooth, self.model, self.active = data, problem, smooth, model, active
        least = None if damping is None else data.backend.asarray(damping[:, None]) * smooth.peak_curvature
        self.rows, sums = data.update(_differentiate, problem.loss, smooth, least, state=scores)
        pull_w, small = summed(sums)
        # The gradient of the loss alone.
        self.loss_gw, self.gb = -problem.cost * pull_w, -problem.cost * small[0, :]
        _, rounding, mass, mass_of_squares, self.curved = data.backend.to_host(small)
        # The duality gap that smoothing leaves even where the smoothed gradient vanishes.
        self.rounding = problem.cost * rounding
        self.is_crowded = (self.curved > _CROWDED * data.n_rows) & (
            problem.loss.classifies and problem.loss.has_kinks
        )
        # With many curved rows for each column, the objective is close to its quadratic model.
        self.rows_per_column = mass * mass / ((data.n_columns + 1) * mass_of_squares + TINY)

    @functools.cached_property
    def metric(self) -> Metric:
        data, problem, backend = self.data, self.problem, self.data.backend
        share = curvatures.sample_size(data) / data.n_rows if self._is_sampled else 1.0
        plan = self._plan(share, curvatures.fits_full(data, problem))
        curvature = curvatures.with_corner(data, _curvature, plan, state=self.rows)
        if share < 1 and curvature.is_full and not problem.penalty.l2:
            curvature = self._with_rare_columns(curvature)
        return Metric(backend, curvature, problem, data.is_single, active=self.active.tolist())

    @functools.cached_property
    def gradient(self) -> Array:
        """The centred gradient in w of the loss and the L2 penalty."""
        return self.metric.centre(self.loss_gw + self.problem.penalty.l2 * self.model.w, self.gb)

    @property
    def is_exact(self) -> bool:
        """Whether the Newton step solves the quadratic model to round-off."""
        return self.metric.curvature.is_full and not self._is_sampled

    def decrement(self, exact: bool) -> np.ndarray:
        """What a Newton step would gain: in the metric alone, or with the Hessian of all rows if `exact`."""
        slope = self._newton[1] if exact else self._estimated[1]
        return -0.5 * self.data.backend.to_host(slope)

    def narrowed(self, model: Model, ratio: np.ndarray) -> Model:
        """Where to go on from `model` once the width is `ratio` (K,) times what it was.

        With one class crowded on its margin, w and that class's excess shrink in step with the width.
        """
        backend, xp = self.data.backend, self.data.backend.xp
        ratio = np.where(self.is_crowded & self.active, ratio, 1.0)
        if not self.problem.fit_intercept or (ratio == 1).all():
            return model
        kept = backend.asarray(ratio)
        margin = xp.copysign(0.0 * kept + 1.0, model.b + backend.dots(model.w, self.metric.mean))
        return Model(kept[:, None] * model.w, margin + kept * (model.b - margin))

    def newton_step(self) -> tuple[Model, np.ndarray]:
        """The model after a Newton step over all rows, and the length that the line search gave it."""
        data, backend, xp = self.data, self.data.backend, self.data.backend.xp
        (direction, first_slope), model, problem = self._newton, self.model, self.problem
        l2, l1 = problem.penalty.l2, problem.penalty.l1
        line, _ = data.update(_along, direction, state=self.rows)
        along, length = backend.dots(model.w, direction.w), backend.dots(direction.w, direction.w)

        pending, is_pending = np.flatnonzero(self.active).tolist(), backend.asarray(self.active.astype(float))

        def derivatives(step: Array) -> tuple[Array, Array]:
            pull, curvature = data.sum(_line_sums, self.smooth, step, pending, state=line)
            slope = l2 * (along + step * length) - problem.cost * pull
            if l1:  # at a step of 1 coefficients reach zero, and the slope jumps
                left, right = (
                    slope
                    + l1
                    * backend.dots(
                        xp.copysign(direction.w * 0.0 + 1.0, model.w + near[:, None] * direction.w),
                        direction.w,
                    )
                    for near in ((1 - 1e-9) * step, (1 + 1e-9) * step)
                )
                slope = backend.clip(0.0 * slope, left, right)
            return slope * is_pending, l2 * length + problem.cost * curvature

        def is_done(found: Array) -> bool:
            nonlocal pending, is_pending
            pending, is_pending = np.flatnonzero(~backend.to_host(found)).tolist(), backend.floats(~found)
            return not pending

        step = line_search(backend, derivatives, first_slope * is_pending, _LINE_TRIALS, is_done)
        return Model(model.w + step[:, None] * direction.w, model.b + step * direction.b), backend.to_host(
            step
        )

    def _plan(self, share: float, full: bool) -> Plan:
        return Plan(self.problem.cost, self.problem.fit_intercept, full, share, self.active.tolist())

    def _with_rare_columns(self, sampled: Curvature) -> Curvature:
        """A column that the sample missed takes its spread from all rows, since no penalty supplies one."""
        data, backend = self.data, self.data.backend
        is_missed = (sampled.diagonal(backend) == 0.0) & (sampled.mass > 0.0)[:, None]
        if not bool(backend.xp.any(is_missed)):
            return sampled
        whole = curvatures.measured(data, _curvature, self._plan(1.0, full=False), state=self.rows)
        added = (backend.floats(is_missed) * whole.spread)[:, :, None] * backend.eye(data.n_columns)
        return Curvature(sampled.mass, sampled.mean, sampled.spread + added)

    @property
    def _is_sampled(self) -> bool:
        return bool((self.curved[self.active] > curvatures.sample_size(self.data)).any())

    @functools.cached_property
    def intercept_decrement(self) -> Array:
        return self.gb * self.gb * self.metric.intercept_gain

    @functools.cached_property
    def _estimated(self) -> tuple[Model, Array]:
        """The Newton direction as far as the metric knows it, and the objective's slope along it."""
        metric, w, l1 = self.metric, self.model.w, self.problem.penalty.l1
        if not l1:
            return self._completed(-metric.solve(self.gradient))
        if not metric.curvature.is_full:
            gain = 1.0 / metric.diagonal
            return self._completed(soft_threshold(self.data.backend, w - gain * self.gradient, l1 * gain) - w)
        return self._lasso(
            metric.product, lambda free, right: metric.solver_on(free)(right), _LASSO_ROUNDS[True]
        )

    @functools.cached_property
    def _newton(self) -> tuple[Model, Array]:
        backend, metric = self.data.backend, self.metric
        if metric.curvature.is_full and (self.problem.penalty.l1 or not self._is_sampled):
            return self._estimated
        if self.problem.penalty.l1:
            return self._lasso(self._hessian_product, self._solve_on, _LASSO_ROUNDS[False])
        return self._completed(
            self._solve_on(backend.asarray(self.active.astype(float))[:, None], -self.gradient)
        )

    def _solve_on(self, free: Array, right: Array) -> Array:
        """Conjugate gradients with the Hessian of all rows, on the coefficients where `free` is 1."""
        backend, metric, product = self.data.backend, self.metric, self._hessian_product
        solve, limit = (
            (metric.solver_on(free), _LASSO_CG_LIMIT)
            if self.problem.penalty.l1
            else (metric.solve, _CG_LIMIT)
        )
        args = (free * right, _CG_REDUCTION, limit, _all(backend.xp))
        return conjugate_gradients(backend, lambda dw: free * product(dw), solve, *args)

    def _lasso(self, product: Any, solve: Any, rounds: int) -> tuple[Model, Array]:
        w, l1 = self.model.w, self.problem.penalty.l1
        diagonal = None if self.metric.curvature.is_full else self.metric.diagonal
        return self._completed(
            lasso_step(self.data.backend, product, solve, diagonal, self.gradient, w, l1, rounds) - w
        )

    def _completed(self, dw: Array) -> tuple[Model, Array]:
        backend, xp, w, l1 = self.data.backend, self.data.backend.xp, self.model.w, self.problem.penalty.l1
        slope = backend.dots(self.gradient, dw) - self.intercept_decrement
        if l1:
            slope = slope + l1 * xp.sum(xp.abs(w + dw) - xp.abs(w), axis=1)
        return Model(dw, self.metric.intercept_step(dw, -self.gb)), slope

    def _hessian_product(self, dw: Array) -> Array:
        centred = Model(dw, -self.data.backend.dots(dw, self.metric.mean))
        image, image_b = self.data.sum(_hessian_product, centred, state=self.rows)
        return self.problem.cost * self.metric.centre(image, image_b) + (self.problem.penalty.l2 + TINY) * dw


def _all(xp: Any) -> Any:
    """Here each trial is a pass over the rows, which is worth waiting for the device to avoid."""
    return lambda flags: bool(xp.all(flags))


def _differentiate(
    partition: Partition, scores: Array, loss: Loss, smooth: Loss, least: Array
) -> tuple[RowTerms, tuple[Array, Array]]:
    backend, xp = partition.backend, partition.backend.xp

    def differentiate(X: Matrix, rows: slice) -> tuple[Array, Array, tuple[Array, Array]]:
        f, t = scores[:, rows], partition.targets(rows)
        pull, curvature = smooth.pull(backend, f, t), smooth.curvature(backend, f, t)
        if least is not None:
            away = 0.0
            if isinstance(smooth, Piecewise) and loss.has_kinks:
                away = smooth.excess(backend, f, t) / smooth.softness
            curvature = xp.maximum(curvature, least / (1.0 + away * away) ** 1.5)
        curvature = partition.weighted(curvature, rows)
        mass = xp.sum(curvature, axis=1)
        rounding = 0.0 * mass
        if isinstance(loss, Piecewise) and loss.has_kinks:
            rounding = xp.sum(partition.weighted(loss.row_gap(backend, f, t, pull), rows), axis=1)
        pull = partition.weighted(pull, rows)
        curved = backend.count_positive(curvature)
        small = xp.stack(
            [
                xp.sum(pull, axis=1),
                rounding,
                mass,
                backend.dots(curvature, curvature),
                curved,
            ]
        )
        return pull, curvature, (X.combine(pull), small)

    pulls, bends, sums = row_pass(partition, differentiate)
    return RowTerms(scores, pulls, bends, partition), sums


def _curvature(partition: Partition, terms: RowTerms, plan: Plan) -> Curvature:
    rows = (partition, terms.curvatures) if plan.full else terms.curved
    return curvatures.measure(*rows, plan)


def _hessian_product(partition: Partition, terms: RowTerms, direction: Model) -> tuple[Array, Array]:
    return gram_product(*terms.curved, direction)


def _along(partition: Partition, terms: RowTerms, direction: Model) -> tuple[tuple[Array, Array], None]:
    return (terms.scores, partition.source.scores(direction.w) + direction.b[:, None]), None


def _line_sums(
    partition: Partition, line: tuple[Array, Array], smooth: Loss, step: Array, outputs: list[int]
) -> tuple[Array, Array]:
    """The pull and the curvature along the line at `step` (K,). They may be left at 0 but for `outputs`."""
    backend, xp = partition.backend, partition.backend.xp

    def sums(output: int | None, rows: slice) -> tuple[Array, Array]:
        own, loss = (
            (slice(None), smooth) if output is None else (slice(output, output + 1), smooth.of_output(output))
        )
        change, t = line[1][own, rows], partition.targets(rows, output)
        f, weighted = line[0][own, rows] + step[own, None] * change, partition.weighted(change, rows)
        return backend.dots(loss.pull(backend, f, t), weighted), backend.dots(
            loss.curvature(backend, f, t) * change, weighted
        )

    if backend.accelerated or 2 * len(outputs) > partition.n_outputs or partition.n_rows < _SPLIT_ROWS:
        return summed(backend.map(lambda rows: sums(None, rows), partition.stretches()))
    found = backend.map(lambda k: summed([sums(k, rows) for rows in partition.stretches(1)]), outputs)
    pull, curvature = (backend.put(0.0 * step, outputs, xp.concat(part)) for part in zip(*found, strict=True))
    return pull, curvature
