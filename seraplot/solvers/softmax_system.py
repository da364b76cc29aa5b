"""The Newton system of the softmax, whose classes are coupled. Each pass works its probabilities out anew."""

from collections.abc import Callable

from seraplot.backend.base import Array
from seraplot.backend.matrix import Matrix, spans, summed
from seraplot.backend.memory import row_budget, workspace
from seraplot.data.dataset import Dataset
from seraplot.data.partition import Partition
from seraplot.data.source import joined
from seraplot.objectives.softmax import Softmax
from seraplot.solvers import moments
from seraplot.solvers.balance import class_overlaps, intercept_solver
from seraplot.solvers.direction import NewtonSystem
from seraplot.solvers.moments import Moments, Request
from seraplot.solvers.preconditioner import Preconditioner, hessian_rows, suits_full_hessian
from seraplot.solvers.problem import Model, Problem

# The most coefficients whose whole Hessian is formed, keyed by Backend.accelerated.
_EXACT_COEFFICIENTS = {False: 2048, True: 8192}
_SOFTMAX = Softmax()


def has_exact_hessian(data: Dataset) -> bool:
    size = data.n_outputs * (data.n_columns + 1)
    return size <= _EXACT_COEFFICIENTS[data.accelerated] and 96 * size**2 <= workspace()


class SoftmaxSystem(NewtonSystem):
    """All the classes' coefficients are one vector (1, K·p), on columns less their mean."""

    def __init__(self, problem: Problem, model: Model) -> None:
        data, backend, xp, penalty = problem.data, problem.backend, problem.backend.xp, problem.penalty
        self.problem, self.backend, self.model, self.w = problem, backend, model, _flat(backend, model.w)
        self._mean, self.is_exact = problem.columns.mean, has_exact_hessian(data)
        losses, v, self._excess, squares, overlaps = data.sum(_gradient_sums, model)
        problem.work.passes += 2
        self.objective = backend.to_host(problem.cost * losses + penalty.value(backend, self.w))
        self.dual_squares, self._solve_b = (
            problem.cost * backend.to_host(squares),
            intercept_solver(problem, overlaps),
        )
        if self.is_exact:
            self.inverse = self._exact_inverse()
        else:
            request = Request(
                cost=problem.cost,
                is_centred=problem.fit_intercept,
                is_full=suits_full_hessian(data, penalty),
                share=min(1.0, hessian_rows(data) / data.n_rows),
                is_rough=problem.suits_rough_hessian,
            )
            found = moments.with_heavy_block(
                data, _class_moments, request, model, data.n_outputs <= data.held_outputs
            )
            blocks = Preconditioner(data, found, penalty, problem.fit_intercept, penalty.curvature)
            self.inverse = _ByClass(blocks, model.w.shape)
        db = self._intercept_step(self._excess)
        gradient = self._centred(v, self._excess) - self._image(Model(0.0 * model.w, db))[0]
        self.gradient = penalty.gradient(self.w) - problem.cost * _flat(backend, gradient)
        self._intercept_gain = problem.cost * xp.sum(db * self._excess, keepdims=True)

    def _loss_product(self, dw: Array) -> Array:
        dw = self.backend.xp.reshape(dw, self.model.w.shape)
        image, total = self._image(Model(dw, -self.backend.dots(dw, self._mean)))
        if self.problem.fit_intercept:
            image = image - self._image(Model(0.0 * dw, self._intercept_step(total)))[0]
        return self.problem.cost * _flat(self.backend, image)

    def _move(self, dw: Array) -> Model:
        xp = self.backend.xp
        dw = xp.reshape(dw, self.model.w.shape)
        if self.problem.penalty.is_smooth:  # the loss is flat along a move of all classes alike
            dw = dw - xp.mean(dw + self.model.w, axis=0)
        db = -self.backend.dots(dw, self._mean)
        db = db + self._intercept_step(self._excess - self._image(Model(dw, db))[1])
        return Model(dw, db - xp.mean(db))

    def _intercept_step(self, total: Array) -> Array:
        return self._solve_b(total[None, :])[0, :] * float(self.problem.fit_intercept)

    def _centred(self, v: Array, total: Array) -> Array:
        return v - total[:, None] * self._mean

    def _image(self, direction: Model) -> tuple[Array, Array]:
        """The rows' Hessian times a direction: its part in w on centred columns, and its part in b."""
        image, total = self.problem.data.sum(_hessian_product, self.model, direction)
        self.problem.work.passes += 1
        return self._centred(image, total), total

    def _exact_inverse(self) -> Preconditioner:
        problem, backend, xp = self.problem, self.backend, self.backend.xp
        (count, p), size = self.model.w.shape, self.w.shape[1]
        eye = backend.eye(count)[:, None, :, None]
        products = problem.data.sum(_pair_products, self.model, self._mean[0, :])
        # As in `intercept_solver`, a class's own block is the sum of those that it shares with the others.
        products = xp.reshape(products, (count, p + 1, count, p + 1)) * (1.0 - eye)
        hessian = problem.cost * (eye * xp.sum(products, axis=2, keepdims=True) - products)
        problem.work.passes += hessian_passes(problem.data)
        scatter = xp.reshape(hessian[:, :p, :, :p], (size, size)) * (1.0 + 1e-14 * backend.eye(size))
        weights = xp.linalg.diagonal(hessian[:, p, :, p])
        if problem.fit_intercept:
            mixed = xp.reshape(hessian[:, :p, :, p], (size, count))
            scatter = scatter - (self._solve_b(mixed) / problem.cost) @ mixed.T
        found = Moments(
            xp.max(weights, keepdims=True),
            _flat(backend, self._mean + 0.0 * self.model.w),
            scatter[None, ...],
        )
        return Preconditioner(problem.data, found, problem.penalty, False, problem.penalty.curvature)


def hessian_passes(data: Dataset) -> float:
    """The time of a whole Hessian. For each row and class, a pass does as much as 8 p + 1000 of its terms."""
    return data.n_outputs * (data.n_columns + 1) ** 2 / (8 * data.stored / data.n_rows + 1000)


def line_sums(partition: Partition, model: Model, direction: Model, step: Array) -> Array:
    """The slope and the curvature of the rows' losses along a line, at `step` (1, 1)."""
    backend = partition.backend

    def sums(X: Matrix, rows: slice) -> Array:
        change, t = direction.scores(X), partition.targets(rows)
        u = _SOFTMAX.dual(backend, model.scores(X) + step * change, t)
        fall = _SOFTMAX.hessian_product(backend, _SOFTMAX.probabilities(backend, u, t), change)
        terms = (partition.row_sums(own * change, rows) for own in (-u, fall))
        return backend.stack([_SOFTMAX.pooled(backend, own) for own in terms])

    return partition.sum_over_chunks(sums)


class _ByClass:
    """Each class's own preconditioner, on one vector of all the coefficients."""

    def __init__(self, blocks: Preconditioner, shape: tuple[int, int]) -> None:
        self._blocks, self._shape, self.moments, backend = blocks, shape, blocks.moments, blocks.backend
        self.diagonal, self.ridge = (
            _flat(backend, own + backend.zeros(shape)) for own in (blocks.diagonal, blocks.ridge)
        )
        self.solve = self._flattened(blocks.solve)

    def solver_on(self, free: Array) -> Callable[[Array], Array]:
        return self._flattened(self._blocks.solver_on(self._blocks.backend.xp.reshape(free, self._shape)))

    def _flattened(self, solve: Callable[[Array], Array]) -> Callable[[Array], Array]:
        backend = self._blocks.backend
        return lambda right: _flat(backend, solve(backend.xp.reshape(right, self._shape)))


_flat = _SOFTMAX.flat


def _probabilities(partition: Partition, model: Model, X: Matrix, rows: slice) -> Array:
    t = partition.targets(rows)
    return _SOFTMAX.probabilities(partition.backend, _SOFTMAX.dual(partition.backend, model.scores(X), t), t)


def _gradient_sums(partition: Partition, model: Model) -> tuple[Array, ...]:
    """Of the losses, `Xᵀu`, u, u² and the classes' overlaps."""
    backend = partition.backend

    def sums(X: Matrix, rows: slice) -> tuple[Array, ...]:
        values, u = _SOFTMAX.value_and_dual(backend, model.scores(X), t := partition.targets(rows))
        beta, overlaps = (
            partition.weighted(u, rows),
            class_overlaps(partition, _SOFTMAX.probabilities(backend, u, t), rows),
        )
        squares = _SOFTMAX.pooled(backend, backend.dots(beta, u))
        return (
            partition.row_sums(values, rows),
            X.rmatvec(beta),
            backend.xp.sum(beta, axis=1),
            squares,
            overlaps,
        )

    return partition.sum_over_chunks(sums)


def _hessian_product(partition: Partition, model: Model, direction: Model) -> tuple[Array, Array]:
    def product(X: Matrix, rows: slice) -> tuple[Array, Array]:
        fall = _SOFTMAX.hessian_product(
            partition.backend, _probabilities(partition, model, X, rows), direction.scores(X)
        )
        fall = partition.weighted(fall, rows)
        return X.rmatvec(fall), partition.backend.xp.sum(fall, axis=1)

    return partition.sum_over_chunks(product)


def _pair_products(partition: Partition, model: Model, mean: Array) -> Array:
    """`Σ s z zᵀ`, where z holds the centred row and a 1 for each class, times that class's probability."""
    backend, xp, size = partition.backend, partition.backend.xp, model.w.shape[0] * (mean.shape[0] + 1)
    most_rows = int(row_budget(0) / (32 * size)) if backend.accelerated else max(2**18 // size, size)

    def of_piece(X: Matrix, rows: slice) -> Array:
        p = _probabilities(partition, model, X, rows) * xp.sqrt(partition.row_weights(rows=rows))
        columns = backend.packed(xp.concat([(X.dense() - mean).T, backend.zeros((1, X.n_rows)) + 1.0]))
        z = xp.reshape(backend.packed(p)[:, None, :] * columns, (size, -1))
        return z @ z.T

    def of_chunk(X: Matrix, rows: slice) -> Array:
        pieces = spans(X.n_rows, -(-X.n_rows // most_rows))
        return summed(of_piece(X.rows(a, b), slice(rows.start + a, rows.start + b)) for a, b in pieces)

    return partition.source.sum_over_chunks(of_chunk, size)


def _class_moments(partition: Partition, request: Request, model: Model, is_each: bool) -> Moments:
    """Weighted by each class's curvature, or else by their mean."""
    backend = partition.backend

    def curvatures(X: Matrix, rows: slice) -> Array:
        own = _SOFTMAX.derivatives(backend, model.scores(X), partition.targets(rows))[1]
        return partition.weighted(own if is_each else backend.xp.mean(own, axis=0, keepdims=True), rows)

    return moments.measure(partition, joined(backend, partition.over_chunks(curvatures)), request)
