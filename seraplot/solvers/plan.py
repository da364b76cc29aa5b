"""Which methods a problem gets, in order. A wrong choice here costs time, and never the answer."""

import functools
import math

from seraplot.solvers.driver import Driver
from seraplot.solvers.method import Method, Plan, Progress, State
from seraplot.solvers.methods.column_set import ColumnSet, suits_column_set
from seraplot.solvers.methods.dual_gradient import DualGradient
from seraplot.solvers.methods.interior import Interior, most_outputs
from seraplot.solvers.methods.minibatch import Minibatch, PlainMinibatch
from seraplot.solvers.methods.newton import Newton
from seraplot.solvers.methods.normal_equations import NormalEquations, suits_normal_equations
from seraplot.solvers.methods.primal_dual import PrimalDual
from seraplot.solvers.methods.quasi_newton import QuasiNewton
from seraplot.solvers.methods.softmax_newton import SoftmaxNewton
from seraplot.solvers.methods.stacked import Stacked
from seraplot.solvers.methods.steps import Options
from seraplot.solvers.methods.subsample import Subsample
from seraplot.solvers.methods.sweeps import Sweeps
from seraplot.solvers.methods.working_set import WorkingSet
from seraplot.solvers.preconditioner import hessian_rows, suits_full_hessian
from seraplot.solvers.problem import Model, Problem
from seraplot.solvers.softmax_system import has_exact_hessian, hessian_passes
from seraplot.solvers.traits import NEWTON_COLUMNS, Role, Traits, is_small

# Newton's method finishes in about this many steps from where a quasi-Newton one leaves off. Beside
# its Hessian, each costs as much as so many of those trials.
_NEWTON_STEPS, _SOFTMAX_STEPS, _STEP_TRIALS = 5, 2, 5


def plan_for(
    problem: Problem, sgd: Options | None = None, has_tol: bool = True, role: Role = Role.WHOLE
) -> Plan:
    """The methods to try. `sgd` asks for minibatch epochs first."""
    it = Traits(problem, role, is_sgd=bool(sgd))
    first: Method
    first = subsample = Subsample(functools.partial(solve_part, Role.SAMPLE))
    if sgd and not sgd.precondition:
        first = PlainMinibatch(sgd, hands_over=has_tol)
    elif sgd and it.suits_epoch and not it.prefers_sample:
        # Later epochs only pay under L1, where they clear the support for Newton's active set.
        first = Minibatch(sgd, epochs=4 if it.is_wide_l1 else 1)
    column_set = ColumnSet(functools.partial(solve_part, Role.COLUMN_SET))
    is_textbook = isinstance(first, PlainMinibatch)
    if problem.loss.is_joint:
        starts = [first] * is_textbook + [column_set] * it.suits_column_set
        # Newton's steps are few only under a ridge.
        has_trials = it.times.has_dear_softmax or not problem.penalty.is_ridge
        return starts + [QuasiNewton(_most_trials(problem))] * has_trials + [SoftmaxNewton()]
    has_start = isinstance(first, Minibatch) or it.is_sampled or it.prefers_sample
    table: list[tuple[Method, bool]] = [
        (first, is_textbook or (has_start and it.suits_start)),
        (NormalEquations(), it.suits_normal_equations),
        (Stacked(), it.suits_stack),
        (DualGradient(it.most_gradient_steps, it.times.has_kernel), it.suits_dual_gradient),
        (column_set, it.suits_column_set),
        (QuasiNewton(_most_trials(problem)), it.suits_quasi_newton),
        (subsample, it.suits_stack and it.is_sampled),  # for the classes that are not rare
        (WorkingSet(functools.partial(solve_part, Role.WORKING_SET)), it.suits_working_set),
        (Sweeps(it.most_swept_passes), it.suits_sweeps),
        (Interior(), it.suits_interior),
        (PrimalDual(), it.suits_primal_dual and it.is_sharp and problem.penalty.is_strongly_convex),
        (Newton(is_separate=it.suits_threads), True),
        # What follows is for the problems that those stall on.
        (PrimalDual(), it.fits_primal_dual),
        (Interior(), it.fits_interior),
        (Interior(is_refined=True), it.fits_interior),
        (Newton(is_exact=it.fits_exact_lasso), True),
    ]
    return [method for method, suits in table if suits]


def _most_trials(problem: Problem) -> float:
    """The quasi-Newton trials that take as long as Newton's method would need to finish."""
    data, n, p = problem.data, problem.data.n_rows, problem.data.n_columns
    if problem.loss.is_joint:
        return _SOFTMAX_STEPS * (_STEP_TRIALS + hessian_passes(data)) if has_exact_hessian(data) else math.inf
    if (
        (data.accelerated and data.n_outputs > 1)
        or p > NEWTON_COLUMNS
        or not suits_full_hessian(data, problem.penalty)
    ):  # where each output's Hessian is dear
        return math.inf
    trials = _NEWTON_STEPS * (_STEP_TRIALS + min(1, hessian_rows(data) / n) * p * p / (8 * p + 400))
    return trials / 3 if data.n_outputs == 1 and problem.penalty.is_ridge else trials  # which shares no pass


def plan_for_variants(problem: Problem) -> Plan:
    """The methods that can take outputs which weigh the rows each in their own way. It may be empty."""
    if problem.loss.is_quadratic and not problem.fit_intercept and suits_normal_equations(problem):
        return [NormalEquations()]
    if problem.loss.has_kinks:
        return [Interior()]
    return [] if suits_column_set(problem) else [QuasiNewton(_most_trials(problem))]


def most_variants(problem: Problem) -> float:
    """How many variants of a problem of one output may step together."""
    if not problem.loss.has_kinks:
        return math.inf
    return (
        most_outputs(problem)
        if is_small(problem) and suits_full_hessian(problem.data, problem.penalty)
        else 0
    )


def solve_part(
    role: Role, problem: Problem, model: Model | None, state: State, tol: float, passes: float
) -> tuple[Progress, float]:
    """Iterate until the run ends, or has taken this many passes."""
    driver = Driver(
        problem,
        plan_for(problem, role=role),
        tol,
        keeps_duals=role is Role.COLUMN_SET and problem.n_objectives == 1,
    )
    run = driver.start(model, state)
    for run in driver.iterations(run):  # noqa: B020
        # A sample needs no proof, so one iteration over all its rows will do.
        is_enough = role is Role.SAMPLE and run.method not in (Subsample.name, WorkingSet.name)
        if is_enough or run.passes >= passes:
            break
    return run.result(problem.backend), run.passes
