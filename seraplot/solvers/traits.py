"""Which methods suit a problem, by its shape, its stiffness and its device."""

import math
from enum import Enum

import numpy as np

from seraplot.backend.base import TINY
from seraplot.backend.memory import workspace
from seraplot.objectives.piecewise import Piecewise
from seraplot.solvers.methods.column_set import suits_column_set
from seraplot.solvers.methods.gathering import LEAST_ROWS, gatherable_rows, working_rows
from seraplot.solvers.methods.interior import Interior, most_outputs, system_size
from seraplot.solvers.methods.lists import TALL_ROWS, list_bytes, stack_bytes
from seraplot.solvers.methods.normal_equations import suits_normal_equations
from seraplot.solvers.methods.stacked import first_rows, most_rows, suits_list
from seraplot.solvers.preconditioner import suits_full_hessian
from seraplot.solvers.problem import THREADED_ENTRIES, Problem
from seraplot.solvers.times import Times

# Without a ridge, the interior point comes first for so few multiplications in a step (keyed by
# Backend.accelerated), and on a CPU so few rows.
_INTERIOR_WORK, _INTERIOR_ROWS = {False: 2**20, True: 2**37}, 1200
# Under L1 it comes before the primal-dual method where it takes the time of fewer passes than this.
_CHEAP_INTERIOR = 1000
# Where conjugate gradients stall under L1, Newton's method may take so many multiplications for a Hessian.
_EXACT_WORK = 2**29
# Newton's systems are cheap for so few dense columns.
NEWTON_COLUMNS = 256
# Sweeps over this many entries are quicker than finding a working set.
_SWEPT_ENTRIES = 2**21
# Working sets still close in on the margin when this many times their rows may change sides.
_OVERFLOW = 2.25
# With this many rows for each column, a smooth loss is close to its quadratic model.
_SMOOTH_ROWS = 20
# On fewer rows, a rough start costs more calls than the steps that it saves.
_STARTED_ROWS = 8000
# Under L1, quasi-Newton trials come first on up to so many entries.
_LIGHT_ENTRIES = 2**22
# So many outputs are many.
_MANY = 4
# A stack's lists are short at so many entries, where calls dominate, or at these shares of all rows.
_DENSE_ENTRIES, _SPARSE_ENTRIES, _DENSE_SHARE, _SPARSE_SHARE = 2**19, 2**17, 1 / 12, 1 / 20


class Role(Enum):
    """What part of the data a problem holds."""

    WHOLE = "whole"
    SAMPLE = "sample"
    WORKING_SET = "working set"
    COLUMN_SET = "column set"


class Traits:
    """What the plan's table asks."""

    def __init__(self, problem: Problem, role: Role, is_sgd: bool) -> None:
        data, loss = problem.data, problem.loss
        self._problem, self._role, self.times = problem, role, Times(problem)
        self._has_dual_box = isinstance(loss, Piecewise)
        self.is_sharp = isinstance(loss, Piecewise) and loss.is_sharp
        self._is_wide = data.is_sparse or data.n_columns > NEWTON_COLUMNS
        self.suits_threads = (
            self.is_sharp
            and data.is_resident
            and data.stored >= THREADED_ENTRIES
            and not data.backend.accelerated
        )
        self._weigh_whole_solves()
        self._weigh_row_sets(is_sgd)
        self._weigh_programmes()
        self._weigh_starts(is_sgd)

    def _weigh_whole_solves(self) -> None:
        """The methods on all the duals, each of which gives way once it has cost as much as the next."""
        problem, times, data, loss = self._problem, self.times, self._problem.data, self._problem.loss
        has_few_rows = data.n_rows <= _SMOOTH_ROWS * data.n_columns
        is_one_system = loss.is_quadratic and problem.penalty.is_smooth
        # They take a copy of X, and a GPU copies each block of sparse rows too.
        entry_bytes = 24 if data.is_sparse else 4 if data.is_single else 8
        can_copy = data.is_resident and data.stored * entry_bytes <= workspace()
        has_dual = self._has_dual_box and problem.penalty.is_ridge and can_copy and not is_one_system
        self.fits_interior = self._has_dual_box and data.n_outputs <= most_outputs(problem)

        # Newton's method takes fewer steps on a smooth loss, and from a good start or to a loose tol.
        newton = times.newton * (1.0 if loss.has_kinks else 0.4 if has_few_rows else 0.2)
        newton *= 0.4 if self._role in (Role.SAMPLE, Role.WORKING_SET) and not has_few_rows else 1.0
        self._has_quick_interior = self.fits_interior and not is_one_system and times.interior < newton
        interior = times.interior if self._has_quick_interior else math.inf
        self.suits_sweeps = (
            has_dual and (self.is_sharp or has_few_rows) and self._is_wide and 2 * times.sweeps < interior
        )
        # A sweep takes a GPU more calls than a Newton step does.
        self.suits_sweeps &= not (data.accelerated and suits_full_hessian(data, problem.penalty))
        self.most_swept_passes = interior / times.swept_pass
        rival = min(interior, newton, 1.5 * times.sweeps if self.suits_sweeps else math.inf)
        self.most_gradient_steps = rival / times.gradient_step
        self.suits_dual_gradient = has_dual and times.gradient < rival and data.n_outputs <= data.held_outputs
        self._whole_solve = min(interior, times.gradient if self.suits_dual_gradient else math.inf)

    def _weigh_row_sets(self, is_sgd: bool) -> None:
        problem, role, data = self._problem, self._role, self._problem.data
        n, on_gpu, rows = data.n_rows, data.backend.accelerated, working_rows(problem)
        # Where the rows are elsewhere, even a working set of them all saves the rounds of other methods.
        most = min(n / 3 if data.is_resident else n, _OVERFLOW * gatherable_rows(data))
        self._is_tall = self.is_sharp and role is not Role.WORKING_SET and rows <= most
        self._is_tall &= self._whole_solve > self.times.working_sets
        # To a loose tol Newton takes few steps, and where calls are the cost that is quicker.
        is_rough = (role is Role.SAMPLE and n < 12 * LEAST_ROWS[on_gpu]) or (
            on_gpu and (is_sgd or self.times.has_dear_sets)
        )
        is_swept = self.suits_sweeps and data.stored <= _SWEPT_ENTRIES and not on_gpu
        self.suits_working_set = self._is_tall and not (is_rough or is_swept)
        self.is_sampled = (
            self.suits_working_set or (self._is_tall and on_gpu and role is Role.WHOLE)
        ) and rows < n
        # An epoch takes three passes, and its batches must mix rows from all over a store.
        self.prefers_sample = data.is_remote and role is Role.WHOLE and rows < n

        self._has_many = data.n_outputs >= _MANY and role in (Role.WHOLE, Role.COLUMN_SET)
        self._is_one_solve = self._whole_solve < self.times.shared_rounds
        # A sample holds too few of the rows that come near a rare class.
        for_any = self._is_tall and role is Role.WHOLE and not (self._is_wide or on_gpu)
        wants_stack = for_any or (self._has_many and not self._is_one_solve)
        self.suits_stack = wants_stack and _has_short_lists(problem, for_any)
        self.suits_dual_gradient &= not (self._is_tall or self.suits_stack)

    def _weigh_programmes(self) -> None:
        problem, penalty = self._problem, self._problem.penalty
        self.is_wide_l1 = not penalty.is_smooth and not suits_full_hessian(problem.data, penalty)
        n, p = problem.data.n_rows, problem.data.n_columns
        work = problem.data.n_outputs * max(n, p) * p * p
        self.fits_exact_lasso = (
            self.is_wide_l1 and work <= _EXACT_WORK and 64 * work / max(n, p) <= workspace()
        )
        self.fits_primal_dual = self._has_dual_box and self.is_wide_l1
        self.suits_primal_dual = self.fits_primal_dual and not (
            self.fits_interior and Interior().entry_passes(problem) < _CHEAP_INTERIOR
        )
        # In a linear programme, Newton steps would change a few rows or columns at a time.
        is_programme = (
            self.fits_interior and self.is_sharp and not (penalty.is_ridge or self.suits_primal_dual)
        )
        is_quick = self._has_quick_interior and (penalty.is_ridge or is_small(problem))
        self.suits_interior = (is_programme or is_quick) and not self._is_tall

    def _weigh_starts(self, is_sgd: bool) -> None:
        problem, role, data, penalty = self._problem, self._role, self._problem.data, self._problem.penalty
        self.suits_normal_equations = suits_normal_equations(problem)
        self.suits_column_set = role is Role.WHOLE and suits_column_set(problem)
        has_many_rows = self.times.has_dear_passes if data.accelerated else data.n_rows >= _STARTED_ROWS
        # On many rows an epoch saves passes, and then a few Hessians cost less than the trials that remain.
        is_light_l1 = not penalty.is_smooth and (self.is_wide_l1 or data.stored <= _LIGHT_ENTRIES)
        has_dear_steps = not is_sgd if has_many_rows else data.n_columns > NEWTON_COLUMNS
        has_dear_steps &= penalty.is_ridge and not (data.is_remote or data.is_sparse or self.suits_sweeps)
        self.suits_quasi_newton = (
            (self._has_many or (role in (Role.WHOLE, Role.COLUMN_SET) and (is_light_l1 or has_dear_steps)))
            and not (problem.loss.has_kinks or self.suits_normal_equations)
            and not (self._is_one_solve and penalty.is_ridge)
        )
        # An epoch or a sample costs these as much as the steps that it would save them.
        self.suits_start = not (
            self.suits_column_set
            or self.suits_stack
            or self.suits_quasi_newton
            or self.suits_normal_equations
            or self.suits_dual_gradient
            or (self.suits_interior and not self.suits_sweeps)
        )
        self.suits_epoch = has_many_rows or not data.is_resident or self.is_wide_l1 or self.suits_sweeps


def _has_short_lists(problem: Problem, for_any: bool) -> bool:
    """For most classes, or `for_any`."""
    data, loss = problem.data, problem.loss
    if not (isinstance(loss, Piecewise) and loss.classifies and problem.penalty.is_ridge and data.is_local):
        return False
    rows, p = float((np.min if for_any else np.median)(first_rows(problem))), data.n_columns
    if not suits_list(problem).mean() >= (TINY if for_any else 0.5):
        return False
    if data.accelerated and loss.is_sharp:  # other ways take calls for each class, and this for each batch
        return bool(rows <= TALL_ROWS * p or data.n_outputs * list_bytes(data, rows) <= 2 * stack_bytes(data))
    if data.is_sparse:
        is_short = rows * data.stored / data.n_rows <= _SPARSE_ENTRIES or rows <= _SPARSE_SHARE * data.n_rows
    else:
        is_short = rows <= max(min(TALL_ROWS * p, _DENSE_ENTRIES / p), _DENSE_SHARE * data.n_rows)
    return bool(is_short and 1.5 * rows <= most_rows(problem))


def is_small(problem: Problem) -> bool:
    """For the interior point."""
    n, on_gpu = problem.data.n_rows, problem.data.accelerated
    work = n * problem.data.n_columns * max(system_size(problem), 24)
    return work <= _INTERIOR_WORK[on_gpu] and (on_gpu or n <= _INTERIOR_ROWS)
