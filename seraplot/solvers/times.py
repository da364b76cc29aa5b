"""Rough seconds that each method needs. Only their ratios matter, and only to the plan."""

import functools
import math
from dataclasses import dataclass

from seraplot.solvers.preconditioner import suits_full_hessian
from seraplot.solvers.problem import Problem

# Under a loss with kinks Newton's method takes about so many steps, or passes of conjugate gradients.
_NEWTON_STEPS, _ITERATED_PASSES = 25, 900
# Sweeps take about so many passes where they work well.
_SWEPT_PASSES = 35
# On a GPU, float32 products are so many times as fast.
_SINGLE_GAIN = 30


@dataclass(frozen=True)
class _Pace:
    """Seconds for an array call, each value that it touches, an entry of a product, and a multiplication."""

    call: float
    value: float
    entry: float
    sparse_entry: float
    multiplication: float  # in a large float64 matrix product


# Keyed by Backend.accelerated. The GPU is a workstation's, whose float64 is slow.
_PACES = {False: _Pace(9e-7, 3e-10, 2e-10, 8e-10, 1.6e-11), True: _Pace(7e-6, 2e-11, 5e-12, 2e-11, 1e-12)}


class Times:
    def __init__(self, problem: Problem) -> None:
        data = problem.data
        self._problem, self._pace = problem, _PACES[data.accelerated]
        self._n, self._p, self._outputs = data.n_rows, data.n_columns, data.n_outputs
        # A few common columns hold much of the variance of sparse rows.
        self._aspect = self._n / (min(self._p, 6 * data.stored / self._n + 1) if data.is_sparse else self._p)
        entry = self._pace.sparse_entry if data.is_sparse else self._pace.entry
        self._own_pass = 2 * data.stored * entry  # two products, for one output
        self._pass = self._own_pass * (1 + (self._outputs - 1) / (2 if data.is_sparse else 4))

    @functools.cached_property
    def interior(self) -> float:
        n, p, pace = self._n, self._p, self._pace
        variables = n * (1 if self._problem.loss.classifies else 2)
        over_columns = self._factor(min(n, p)) + n * p * (min(n, p) * pace.multiplication + 4 * pace.value)
        over_rows = self._factor(n) if self._problem.penalty.is_ridge else math.inf
        step = (
            self._calls(100, variables)
            + 6 * n * p * pace.entry
            + self._outputs * min(over_columns, over_rows)
        )
        return (9 + 1.5 * math.log(max(1.0, n / p))) * step + n * p * (
            min(n, p) * pace.multiplication + 10 * pace.value
        )

    @property
    def newton(self) -> float:
        """Under a loss with kinks. About three rows for each column are curved."""
        p = self._p
        if not suits_full_hessian(self._problem.data, self._problem.penalty):
            # Dense columns are more correlated, which is worst where few rows are curved.
            is_sharp = getattr(self._problem.loss, "is_sharp", False)
            share = 2.0 if is_sharp and not self._problem.data.is_sparse else 0.5
            return _ITERATED_PASSES * (self._calls(50, 0.1 * self._n) + share * self._pass)
        hessian = min(3 * p, self._n) * p * (p * self._pace.multiplication + 10 * self._pace.value)
        step = (
            self._calls(220, 0.4 * self._n) + 1.5 * self._pass + self._outputs * (hessian + self._factor(p))
        )
        return _NEWTON_STEPS * step

    @property
    def working_sets(self) -> float:
        """The least that a sample and a round on chosen rows take."""
        return self._calls(4000, 0.04 * self._n) + 10 * self._pass

    @property
    def has_dear_sets(self) -> bool:
        """Whether the calls of each further output's working set outlast the passes that they all save."""
        return (self._outputs - 1) * 500 * self._pace.call > 6 * self._pass

    @property
    def has_dear_passes(self) -> bool:
        """Whether the few that a minibatch epoch saves outlast its calls on a GPU."""
        return 5 * self._pass > 1000 * self._pace.call

    @property
    def shared_rounds(self) -> float:
        """The least for the methods whose outputs share their passes."""
        return 20_000 * self._pace.call + 5 * self._pass

    @property
    def has_dear_softmax(self) -> bool:
        """Whether its whole Hessian takes longer than a few calls."""
        return (
            self._n * (self._outputs * (self._p + 1)) ** 2 * self._pace.multiplication > 15 * self._pace.call
        )

    @property
    def sweeps(self) -> float:
        is_rotated = not self._problem.data.is_sparse and self._p <= min(self._n, 1024)
        layout = is_rotated * (12 * self._p + 3 * self._n) * self._p**2 * self._pace.multiplication
        return layout + _SWEPT_PASSES * self.swept_pass

    @property
    def swept_pass(self) -> float:
        return self._outputs * (110 * self._pace.call + 30 * self._n * self._pace.value + self._own_pass)

    @property
    def gradient_step(self) -> float:
        """Of the duals, in float32."""
        return self._calls(70, 0.8 * self._n) + (
            self._kernel_product if self.has_kernel else self._rough_pass
        )

    @property
    def condition_steps(self) -> float:
        """Of a first-order method, which grow as the root of the condition that the ridge leaves."""
        return 12 + 35 * math.sqrt(self._problem.stiffness * max(1.0, self._aspect))

    @property
    def gradient_steps(self) -> float:
        """Few rows in many columns are nearly orthogonal, whatever the ridge."""
        return min(self.condition_steps, 30 / (1 - math.sqrt(self._aspect)) if self._aspect < 1 else math.inf)

    @property
    def gradient(self) -> float:
        return self.has_kernel * self._kernel + self.gradient_steps * self.gradient_step

    @functools.cached_property
    def has_kernel(self) -> bool:
        """Whether the rows' Gram matrix repays itself in gradient steps."""
        return self._kernel < self.gradient_steps * (self._rough_pass - self._kernel_product)

    def normal_equations(self, size: int) -> float:
        """With so many unknowns, in passes for all outputs."""
        n, p = self._n, self._p
        is_single = self._problem.data.accelerated and self._problem.data.is_single and size == p
        whole = n * p * (
            size * self._pace.multiplication / (_SINGLE_GAIN if is_single else 1) + 5 * self._pace.entry
        ) + self._factor(size)
        return whole / (self._pass + 40 * self._pace.call)

    @property
    def _rough_pass(self) -> float:
        return self._pass + 25 * self._pace.call if self._problem.data.is_sparse else 0.7 * self._pass

    @property
    def _kernel(self) -> float:
        return self._n * self._p * (0.5 * self._n * self._pace.multiplication + self._pace.value)

    @property
    def _kernel_product(self) -> float:
        return 0.5 * self._n**2 * self._pace.entry * (3 + self._outputs) / 4

    def _calls(self, count: int, values: float) -> float:
        return count * (self._pace.call + self._outputs * values * self._pace.value)

    def _factor(self, size: int) -> float:
        return size * size * (0.4 * size * self._pace.multiplication + 8 * self._pace.value)
