"""The objective to second order around one model."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from seraplot.backend.base import Array, Backend, Terms
from seraplot.backend.matrix import Matrix
from seraplot.backend.memory import workspace
from seraplot.data.dataset import RowState, row_pass
from seraplot.data.partition import Partition
from seraplot.objectives.losses import Loss
from seraplot.solvers import moments
from seraplot.solvers.moments import Moments, Request
from seraplot.solvers.preconditioner import Preconditioner, hessian_rows, is_small_lasso, suits_full_hessian
from seraplot.solvers.problem import Model, Problem

# Curved rows are copied while they are under this share of all rows and, if dense, this many entries.
_COPIED_SHARE, _COPIED_ENTRIES = 0.3, 2**22
# So many multiplications take as long as the waits that an exact Hessian saves.
_REMOTE_WORK = 2**31


@dataclass(frozen=True)
class RowTerms:
    """Row state (K, n): the scores that the smooth loss is taken at, and its unweighted derivatives there."""

    scores: Array
    duals: Array
    curvatures: Array
    partition: Partition

    @functools.cached_property
    def curved(self) -> tuple[Partition, Array]:
        """Rows that include all with curvature, often a small copy, and their weighted curvatures."""
        partition, backend, X = self.partition, self.partition.backend, self.partition.source.matrix
        rows = backend.where_true(backend.xp.any(self.curvatures > 0.0, axis=0))
        if 0 < rows.shape[0] < _copied_share(backend, X.stored, X.is_sparse) * X.n_rows:
            return partition.take(rows), partition.weighted(backend.select(self.curvatures, rows), rows)
        return partition, partition.weighted(self.curvatures)


class Expansion:
    """The gradient and the Hessian of `problem` at `model`, with `smooth` in place of its loss.

    That is taken at the scores less `shift` (K, 1) times the multipliers, where there are any. `is_exact`
    asks for the full Hessian of all rows, whatever it costs.
    """

    def __init__(
        self,
        problem: Problem,
        smooth: Loss,
        model: Model,
        scores: RowState,
        multipliers: RowState | None = None,
        shift: Array = None,
        is_exact: bool = False,
    ) -> None:
        backend = problem.backend
        self.problem, self.smooth, self.model, self.is_exact = problem, smooth, model, is_exact
        # Where a pass is a wait, the same one measures the Hessian.
        self.measured_rows = 0 if is_exact else remote_hessian_rows(problem)
        request = self._request(self.measured_rows, has_exact_mean=True) if self.measured_rows else None
        self.rows, (v, sums, self._measured) = problem.data.update(
            _differentiate, problem.loss, smooth, scores, multipliers, shift, request
        )
        problem.work.passes += 1
        balance, squares, curved, losses, *of_kinks = problem.cost * backend.to_host(sums).astype(float)
        self.loss_gradient = Model(backend.scaled(v, -problem.cost), backend.asarray(-balance))
        self.dual_squares: np.ndarray = squares
        self.most_curved = round(curved.max() / problem.cost)  # rows of any one output
        self.objective: np.ndarray = losses + backend.to_host(problem.penalty.value(backend, model.w))
        # The duality gap that smoothing leaves even where the smooth gradient vanishes.
        self.smoothing_gap: np.ndarray = of_kinks[0] if of_kinks else 0.0 * losses
        # How far the duals are from the multipliers, as the proximal term measures it.
        self.movement: np.ndarray = of_kinks[-1] if multipliers else 0.0 * losses

    def preconditioner(self, rows: float, has_exact_mean: bool = False) -> Preconditioner:
        """From about `rows` of the curved rows, unless it has `measured_rows`."""
        problem, data = self.problem, self.problem.data
        request = self._request(rows if self.most_curved > rows else data.n_rows, has_exact_mean)
        if self._measured:
            found = moments.merged(data.backend, self._measured)
        elif problem.loss.is_quadratic:  # all outputs have one Hessian
            found = moments.with_heavy_block(data, moments.of_rows, request)
        else:
            found = moments.with_heavy_block(data, _curvature_moments, request, self.rows)
        problem.work.passes += self._curved_pass
        return Preconditioner(data, found, problem.penalty, problem.fit_intercept, problem.penalty.curvature)

    def _request(self, rows: float, has_exact_mean: bool) -> Request:
        problem, data = self.problem, self.problem.data
        return Request(
            cost=problem.cost,
            is_centred=problem.fit_intercept,
            is_full=self.is_exact or suits_full_hessian(problem.data, problem.penalty),
            share=min(1.0, rows / problem.data.n_rows),
            has_exact_mean=has_exact_mean,
            is_rough=(rows < data.n_rows or (data.accelerated and data.is_single))
            and problem.suits_rough_hessian,
        )

    def loss_product(self, direction: Model) -> tuple[Array, Array]:
        """The loss's Hessian times a direction: its parts in w and in b."""
        image, image_b = self.problem.data.sum(_hessian_product, self.rows, direction)
        self.problem.work.passes += self._curved_pass
        return self.problem.cost * image, self.problem.cost * image_b

    @functools.cached_property
    def _curved_pass(self) -> float:
        data = self.problem.data
        share = _copied_share(data.backend, data.stored, data.is_sparse)
        return _COPIED_SHARE if self.most_curved * data.n_outputs < share * data.n_rows else 1.0


def remote_hessian_rows(problem: Problem) -> int:
    """How many rows a full Hessian of remote data is drawn from, or 0 for any other Hessian."""
    data = problem.data
    if not (data.is_remote and suits_full_hessian(data, problem.penalty)):
        return 0
    is_cheap = data.n_outputs * data.n_rows * data.n_columns**2 <= _REMOTE_WORK
    return data.n_rows if is_cheap or is_small_lasso(data, problem.penalty) else hessian_rows(data)


def gram_product(partition: Partition, weights: Array, direction: Model) -> tuple[Array, Array]:
    """`Xᵀu` and `Σu`, where u is the scores of `direction` times `weights` (K, n)."""

    def product(X: Matrix, rows: slice) -> tuple[Array, Array]:
        values = weights[:, rows] * direction.scores(X)
        return X.rmatvec(values), partition.backend.xp.sum(values, axis=1)

    return partition.sum_over_chunks(product)


def _copied_share(backend: Backend, stored: int, is_sparse: bool) -> float:
    entries = min(stored if is_sparse else _COPIED_ENTRIES, workspace() / 64)
    return min(_COPIED_SHARE, entries / max(1, stored))


def _differentiate(
    partition: Partition,
    loss: Loss,
    smooth: Loss,
    scores: Array,
    multipliers: Array,
    shift: Array,
    request: Request | None,
) -> tuple[RowTerms, tuple[Array, Array, list[Moments]]]:
    backend = partition.backend

    def differentiate(X: Matrix, rows: slice) -> tuple[Any, ...]:
        own = None if multipliers is None else multipliers[:, rows]
        of_rows = scores[:, rows], partition.targets(rows), partition.weights_at(rows), own, shift
        values, sums = backend.reduced(_row_terms, loss, smooth, *of_rows, dtype=partition.steering_type)
        return *values[: 2 + (own is not None)], (
            X.rmatvec(values[0 if partition.weights is None else -1]),
            sums,
        )

    duals, curvatures, *shifted, (v, sums) = row_pass(partition, differentiate)
    terms = RowTerms(shifted[0] if shifted else scores, duals, curvatures, partition)
    if request is None:
        return terms, (v, sums, [])
    found = (
        moments.of_rows(partition, request)
        if loss.is_quadratic
        else _curvature_moments(partition, request, terms)
    )
    return terms, (v, sums, [found])


def _row_terms(
    backend: Backend,
    loss: Loss,
    smooth: Loss,
    f: Array,
    t: Array,
    weights: Array,
    multipliers: Array,
    shift: Array,
) -> Terms:
    """The duals and the curvatures, then the shifted scores and the weighted duals where those differ."""
    shifted = f if multipliers is None else f - shift * multipliers
    u, curvature = smooth.derivatives(backend, shifted, t)
    beta, losses = u if weights is None else u * weights, loss.value(backend, f, t)
    terms = [(beta, None), (beta, u), (curvature > 0.0, None), (losses, weights)]
    if loss.has_kinks:
        terms.append((losses + u * f - loss.conjugate(backend, u, t), weights))
    if multipliers is not None:
        move = u - multipliers
        terms.append((shift * move, move if weights is None else move * weights))
    return (u, curvature, *[shifted] * (multipliers is not None), *[beta] * (weights is not None)), terms


def _curvature_moments(partition: Partition, request: Request, terms: RowTerms) -> Moments:
    if request.is_full and not (request.has_exact_mean and request.share < 1):
        return moments.measure(partition, partition.weighted(terms.curvatures), request)
    curved, weights = terms.curved
    share = min(1.0, request.share * partition.n_rows / curved.n_rows)
    return moments.measure(curved, weights, replace(request, share=share))


def _hessian_product(partition: Partition, terms: RowTerms, direction: Model) -> tuple[Array, Array]:
    return gram_product(*terms.curved, direction)
