"""The squared error under a smooth penalty, solved outright. All targets share one Gram matrix.

That is the columns' matrix, or where the rows are fewer, theirs: `w = Xᵀ (X Xᵀ + λ)⁻¹ t`.
"""

import numpy as np

from seraplot.backend.base import Array
from seraplot.backend.matrix import Matrix
from seraplot.backend.memory import workspace
from seraplot.data.partition import Partition
from seraplot.solvers.duals import Implied
from seraplot.solvers.method import Method, Progress, Step
from seraplot.solvers.methods.resident import resident_partition
from seraplot.solvers.moments import Moments
from seraplot.solvers.preconditioner import Preconditioner
from seraplot.solvers.problem import Model, Problem

# A Gram matrix may take the multiplications of this many passes for all targets. Sparse ones are slow.
_AFFORDABLE_PASSES, _SPARSE_COST = 40, 20


class NormalEquations(Method):
    name = "normal equations"
    is_lean = True

    def batches(self, problem: Problem, progress: Progress) -> list[np.ndarray]:
        return [np.arange(problem.n_objectives)]

    def step(self, problem: Problem, start: Progress, goal: np.ndarray) -> Step:
        data, backend = problem.data, problem.backend
        level, mean = backend.asarray(problem.constant.intercept), backend.zeros(data.n_columns)
        if problem.fit_intercept:
            mean = data.sum(_row_sum) / problem.constant.weight
        w = (_over_rows if _is_wide(problem) else _over_columns)(problem, mean, level)
        problem.work.passes += 2
        model = Model(w, level - w @ mean)
        return Step(model, {"is_done": True}, duals=Implied(model))

    def is_spent(self, problem: Problem, progress: Progress) -> bool:
        return "is_done" in progress.state


def suits_normal_equations(problem: Problem) -> bool:
    data = problem.data
    n, p = data.n_rows, data.n_columns
    size, copied = (n, n * p) if _is_wide(problem) else (p, 0)
    pass_work = 4 * data.stored * (data.n_outputs + 8) * (_SPARSE_COST if data.is_sparse else 1)
    is_affordable = (
        n * p + size**2
    ) * size <= _AFFORDABLE_PASSES * pass_work and 48 * size**2 + 24 * copied <= workspace()
    return problem.loss.is_quadratic and problem.penalty.is_smooth and is_affordable


def _is_wide(problem: Problem) -> bool:
    data = problem.data
    return data.n_rows < data.n_columns and data.is_resident and problem.penalty.is_ridge


def _over_columns(problem: Problem, mean: Array, level: Array) -> Array:
    scatter, v, total = problem.data.sum(_sums, mean, level)
    found = Moments(
        problem.backend.zeros(1) + problem.total_cost, mean[None, :], problem.cost * scatter[None, ...]
    )
    inverse = Preconditioner(
        problem.data, found, problem.penalty, problem.fit_intercept, problem.penalty.curvature
    )
    return inverse.solve(problem.cost * inverse.centred(v, total))


def _over_rows(problem: Problem, mean: Array, level: Array) -> Array:
    backend, partition = problem.backend, resident_partition(problem)
    roots = backend.xp.sqrt(partition.row_weights(problem.cost))
    rows = partition.source.whole().dense() - mean
    rows *= roots[:, None]
    gram = rows @ rows.T + problem.penalty.curvature * backend.eye(rows.shape[0])
    return backend.solver(gram[None, ...])(roots * (partition.targets() - level[:, None])) @ rows


def _row_sum(partition: Partition) -> Array:
    return partition.source.rmatvec(partition.row_weights()[None, :])[0, :]


def _sums(partition: Partition, mean: Array, level: Array) -> tuple[Array, Array, Array]:
    """The scatter matrix, and `Xᵀr` and `Σr` of the constant model's weighted residuals."""

    def sums(X: Matrix, rows: slice) -> tuple[Array, Array, Array]:
        residuals = partition.weighted(partition.targets(rows, is_packed=False) - level[:, None], rows)
        scatter = X.scatter(
            None if partition.weights is None else partition.weights[rows], mean, is_rough=True
        )
        return scatter, X.rmatvec(residuals), partition.backend.xp.sum(residuals, axis=1)

    return partition.sum_over_chunks(sums)
