"""Under the squared error, p + 1 rows have the same objective as all the rows of a fold.

They are a square root of the centred columns' scatter matrix, and one empty row for what no model explains.
"""

from dataclasses import dataclass, replace

import numpy as np

from seraplot.backend.base import Array
from seraplot.backend.matrix import Dense
from seraplot.backend.memory import workspace
from seraplot.data.dataset import LocalDataset
from seraplot.solvers.methods.gathering import Rows, dataset_of
from seraplot.solvers.methods.normal_equations import mean_row, normal_sums
from seraplot.solvers.methods.resident import only_partition
from seraplot.solvers.problem import EPS, Model, Problem, baseline

# A scatter matrix costs less than the passes that it saves up to so many columns. Keyed by sparsity.
_MOST_COLUMNS = {False: 2000, True: 200}


@dataclass(frozen=True)
class Centre:
    """A fold's mean row and mean targets, which the compressed rows have lost."""

    row: Array
    targets: Array

    def restored(self, model: Model) -> Model:
        return Model(model.w, self.targets - model.w @ self.row)


def suits_compression(problem: Problem, n_folds: int) -> bool:
    data, p = problem.data, problem.data.n_columns
    is_tall = data.n_rows >= 2 * n_folds * (p + 1) and 64 * n_folds * (p * p + n_folds * p) <= workspace()
    return problem.loss.is_quadratic and is_tall and p <= _MOST_COLUMNS[data.is_sparse]


def compressed(problems: list[Problem]) -> tuple[list[Problem], list[Centre]]:
    """The folds' problems without an intercept, as weights on one small set of rows."""
    backend = problems[0].backend
    pieces, centres = zip(*map(_roots, problems), strict=True)
    partition, size = only_partition(dataset_of(backend, pieces)), problems[0].data.n_columns + 1
    found = []
    for number, problem in enumerate(problems):
        weights = backend.asarray(1.0 * (np.arange(partition.n_rows) // size == number))
        data = LocalDataset(partition.with_same_rows(weights=weights))
        constant = baseline(data, problem.loss, fit_intercept=False)
        length = problem.row_length * (problem.constant.weight / size) ** 0.5
        found.append(
            replace(problem, data=data, fit_intercept=False, constant=constant, row_length=length, shared={})
        )
    return found, list(centres)


def _roots(problem: Problem) -> tuple[Rows, Centre]:
    backend, xp, mean = problem.backend, problem.backend.xp, mean_row(problem)
    scatter, v = normal_sums(problem, mean, is_rough=False)
    units = xp.sqrt(xp.linalg.diagonal(scatter)[0, :])
    units = xp.where(units > 0.0, units, 1.0)  # or the largest columns would decide what is round-off
    variances, axes = xp.linalg.eigh(scatter[0, ...] / (units[:, None] * units))
    is_seen = variances > 4 * EPS[False] * variances[-1]
    roots = xp.sqrt(xp.where(is_seen, variances, 1.0))
    t = backend.floats(is_seen) * ((v / units) @ axes) / roots
    rest = xp.maximum(2.0 * backend.asarray(problem.constant.loss) - backend.dots(t, t), 0.0)
    X = xp.concat([(backend.floats(is_seen) * roots)[:, None] * axes.T * units, 0.0 * units[None, :]])
    rows = Rows(
        Dense(X, backend), xp.concat([t, xp.sqrt(rest)[:, None]], axis=1), backend.zeros(X.shape[0]) + 1.0
    )
    return rows, Centre(mean, backend.asarray(problem.constant.intercept))
