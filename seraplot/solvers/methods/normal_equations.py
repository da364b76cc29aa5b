"""The squared error, solved outright. All targets share one Gram matrix.

That is the columns' matrix, on which L1 takes an active set, or under a ridge on fewer rows, theirs:
 `w = Xᵀ (X Xᵀ + λ)⁻¹ t`.
"""

import numpy as np

from seraplot.backend.base import Array
from seraplot.backend.matrix import Matrix
from seraplot.backend.memory import workspace
from seraplot.data.partition import Partition
from seraplot.solvers.duals import Implied
from seraplot.solvers.lasso import exact_lasso_step
from seraplot.solvers.method import Method, Progress, Step
from seraplot.solvers.methods.resident import resident_partition
from seraplot.solvers.moments import Moments
from seraplot.solvers.preconditioner import LASSO_COLUMNS, Preconditioner, suits_full_hessian
from seraplot.solvers.problem import Model, Problem
from seraplot.solvers.times import Times

# A Gram matrix may take the time of so many passes on tall rows, and so many more on square ones.
_TALL_PASSES, _SQUARE_PASSES = 5, 100
# The least where it serves several targets, or an active set, or saves rounds.
_SHARED_PASSES = 30


class NormalEquations(Method):
    name = "normal equations"
    is_lean = True

    def batches(self, problem: Problem, progress: Progress) -> list[np.ndarray]:
        return [np.arange(problem.n_objectives)]

    def step(self, problem: Problem, start: Progress, goal: np.ndarray) -> Step:
        level, mean = problem.backend.asarray(problem.constant.intercept), mean_row(problem)
        w = _over_rows(problem, mean, level) if _is_wide(problem) else _over_columns(problem, mean)
        problem.work.passes += 2
        model = Model(w, level - w @ mean)
        return Step(model, {"is_done": True}, duals=Implied(model))

    def is_spent(self, problem: Problem, progress: Progress) -> bool:
        return "is_done" in progress.state


def suits_normal_equations(problem: Problem) -> bool:
    data = problem.data
    n, p = data.n_rows, data.n_columns
    size, copied = (n, n * p) if _is_wide(problem) else (p, 0)
    # Conjugate gradients on a sample's Hessian take few passes where rows abound or the ridge is strong.
    times = Times(problem)
    passes = min(_TALL_PASSES + _SQUARE_PASSES * (min(n, p) / max(n, p)) ** 0.5, times.condition_steps / 4)
    if data.is_remote or not problem.penalty.is_smooth or data.n_outputs > 1:
        passes = max(passes, _SHARED_PASSES)
    is_affordable = times.normal_equations(size) <= passes and 48 * size**2 + 24 * copied <= workspace()
    is_solvable = problem.loss.is_quadratic and (problem.penalty.is_smooth or _suits_lasso(problem))
    return is_solvable and is_affordable


def _suits_lasso(problem: Problem) -> bool:
    return problem.data.n_columns <= LASSO_COLUMNS and suits_full_hessian(problem.data, problem.penalty)


def _is_wide(problem: Problem) -> bool:
    data = problem.data
    return data.n_rows < data.n_columns and data.is_resident and problem.penalty.is_ridge


def mean_row(problem: Problem) -> Array:
    """Zero without an intercept."""
    if not problem.fit_intercept:
        return problem.backend.zeros(problem.data.n_columns)
    return problem.data.sum(_row_sum) / problem.constant.weight


def normal_sums(problem: Problem, mean: Array, is_rough: bool) -> tuple[Array, Array]:
    """Weighted products of the centred columns: with each other (1, p, p), and with the targets (K, p)."""
    scatter, v, total = problem.data.sum(
        _sums, mean, problem.backend.asarray(problem.constant.intercept), is_rough
    )
    return scatter, v - total[:, None] * mean


def _over_columns(problem: Problem, mean: Array) -> Array:
    scatter, v = normal_sums(problem, mean, is_rough=True)
    found = Moments(problem.backend.zeros(1) + problem.total_cost, mean[None, :], problem.cost * scatter)
    inverse = Preconditioner(
        problem.data, found, problem.penalty, problem.fit_intercept, problem.penalty.curvature
    )
    descent = problem.cost * v
    if problem.penalty.is_smooth:
        return inverse.solve(descent)
    return exact_lasso_step(inverse, -descent, 0.0 * descent, problem.penalty.threshold)


def _over_rows(problem: Problem, mean: Array, level: Array) -> Array:
    backend, partition = problem.backend, resident_partition(problem)
    roots = backend.xp.sqrt(partition.row_weights(problem.cost))
    rows = partition.source.whole().dense() - mean
    rows *= roots[:, None]
    ridge = backend.zeros((1, rows.shape[0])) + problem.penalty.curvature
    gram = backend.with_diagonal(backend.gram(rows)[None, ...], ridge)
    return backend.solver(gram)(roots * (partition.targets() - level[:, None])) @ rows


def _row_sum(partition: Partition) -> Array:
    return partition.source.rmatvec(partition.row_weights()[None, :])[0, :]


def _sums(partition: Partition, mean: Array, level: Array, is_rough: bool) -> tuple[Array, Array, Array]:
    """The scatter matrix or each variant's, and `Xᵀr` and `Σr` of the constant model's residuals."""

    def sums(X: Matrix, rows: slice) -> tuple[Array, Array, Array]:
        residuals = partition.weighted(partition.targets(rows, is_packed=False) - level[:, None], rows)
        if partition.has_variants:  # which have few rows, and no intercept
            scatter = (X.dense().T * partition.weights[:, None, rows]) @ X.dense()
        else:
            weights = None if partition.weights is None else partition.weights[rows]
            scatter = X.scatter(weights, mean, X.dtype if is_rough else None)[None, ...]
        return scatter, X.rmatvec(residuals), partition.backend.xp.sum(residuals, axis=1)

    return partition.sum_over_chunks(sums)
