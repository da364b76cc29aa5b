"""LinearSVC and LinearSVR."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any, Self

import numpy as np

from seraplot.data.census import prepare
from seraplot.estimators.base import LinearModel, Outcome, coefficients
from seraplot.estimators.history import History
from seraplot.estimators.kinds import LinearClassifier, LinearRegressor
from seraplot.estimators.parameters import explains_upper_c, one_of
from seraplot.inputs.training import Training
from seraplot.objectives.losses import Loss, Piecewise, classification_loss, regression_loss
from seraplot.objectives.penalty import Penalty
from seraplot.solvers.problem import rounded_objective
from seraplot.solvers.svm.solver import solve
from seraplot.solvers.svm.task import Warm


class _SVM(LinearModel):
    c: float
    tol: float
    C_: float
    _beta: np.ndarray | None = None  # the last dual point, kept only for a warm start

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Solve to a proven relative gap of `tol`, or warn with the gap that was reached.

        Parameters
        ----------
        X : array, sparse matrix, data frame, memory map or Dask collection of shape (n, p)
            The rows, which need no scaling and are never changed.
        y : array-like of shape (n,)
            Labels of any sortable type, or real targets.
        sample_weight : array-like of shape (n,), optional
            An integer weight equals repeating the row.
        """
        return self._train(X, y, sample_weight, self._solve)

    @abstractmethod
    def _loss(self) -> Loss: ...

    def _solve(self, training: Training, known: dict[str, Any]) -> Outcome:
        loss, c, tol, centred = self._loss(), float(self.c), float(self.tol), bool(self.fit_intercept)
        assert isinstance(loss, Piecewise)
        with History(type(self).__name__, "it", self.max_iter, self.verbose) as history:
            data, origin = prepare(
                training.data, centre_x=centred, centre_y=centred and not self._classifies, cost=c
            )
            warm = None
            if self._is_warm():
                beta = None if self._beta is None else data.backend.asarray(self._beta)
                warm = Warm(self._previous_model(training, origin), beta, c / self.C_)
            limits: dict[str, Any] = {"tol": tol, "max_iter": int(self.max_iter), "seed": self._seed()}
            for report in solve(data, loss, c, centred, single=training.is_single, warm=warm, **limits):
                progress, gap = report.progress, float(report.gap.max())
                history.add(objective=float(progress.objective.sum()), gap=gap, **data.traffic())
        is_single = training.is_single
        if is_single and not data.is_single:
            # Data that needed float64 may need it in its coefficients too, for the gap to hold.
            rise = rounded_objective(data, loss, Penalty(1.0), c, progress.model) - progress.objective
            rounded_gap = float((report.gap + np.maximum(rise, 0) / report.scale).max())
            if is_single := rounded_gap <= max(tol, 1.01 * gap):
                history.entries[-1]["gap"] = gap = rounded_gap
        n_iter, keeps_beta = len(history.entries), self.warm_start and progress.beta is not None
        attributes = known | coefficients(replace(training, is_single=is_single), progress.model, origin)
        attributes |= {"n_iter_": n_iter, "history_": history.entries, "C_": c, "dual_gap_": gap}
        attributes["_beta"] = data.backend.to_host(progress.beta) if keeps_beta else None
        if gap <= tol:
            return Outcome(attributes)
        if n_iter >= self.max_iter:
            advice = f"within max_iter={self.max_iter} iterations. Raise max_iter."
        else:
            precision = "float32" if training.is_single else "float64"
            advice = f"in {precision}. Raise tol, lower c, or scale the largest columns down."
        return Outcome(
            attributes, f"reached a relative gap of {gap:.2e}, and could not prove tol={tol:g} {advice}"
        )


class LinearSVC(LinearClassifier, _SVM):
    """A linear support vector classifier, solved to a proven gap.

    It minimises `½‖w‖² + c Σ sᵢ L(yᵢ, w·xᵢ + b)`. The intercept is not penalised. More than two
    classes are fitted one against the rest.

    Parameters
    ----------
    c : float
        The weight of the loss beside the penalty; scikit-learn's `C`.
    max_iter : int
        The most outer iterations.
    tol : float
        The fit stops once its objective is proven to be within this share of the optimum.
    fit_intercept : bool
        With False, `b = 0`.
    loss : {"hinge", "squared_hinge"}
        `max(0, 1 − yf)` or its square.
    class_weight : dict or "balanced", optional
        Multiplies each row's weight by that of its class.
    warm_start : bool
        Start from the last fit.
    device : {"auto", "cpu", "cuda", "cuda:N"}
        Where to fit.
    output_type : {"array", "list"}
        With "list", predictions, scores and fitted arrays are plain Python lists.
    random_state : int, RandomState or None
        Seeds the samples and sweep orders, which change the path and not the optimum.
    verbose : bool
        Show a progress bar with the objective and the gap.

    Attributes
    ----------
    dual_gap_ : float
        The proven relative gap, the worst over the classes.
    C_ : float
        The `c` of the fit.
    n_iter_ : int
        Outer iterations run.
    history_ : list of dict
        The `iteration`, `time`, `objective` and `gap` of each.
    device_ : str
        "cpu" or "cuda:N": where the fit ran.
    n_features_in_ : int
        The number of columns.
    feature_names_in_ : ndarray
        The names of the columns, if X was a data frame.
    """

    _own_rules = {"loss": one_of(("hinge", "squared_hinge"))}

    @explains_upper_c
    def __init__(
        self,
        c: float = 1.0,
        max_iter: int = 1000,
        tol: float = 1e-4,
        fit_intercept: bool = True,
        *,
        loss: str = "hinge",
        class_weight: dict[Any, float] | str | None = None,
        warm_start: bool = False,
        device: str = "auto",
        output_type: str = "array",
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool = False,
    ) -> None:
        self.c = c
        self.max_iter = max_iter
        self.tol = tol
        self.fit_intercept = fit_intercept
        self.loss = loss
        self.class_weight = class_weight
        self.warm_start = warm_start
        self.device = device
        self.output_type = output_type
        self.random_state = random_state
        self.verbose = verbose

    def _loss(self) -> Loss:
        return classification_loss(self.loss)


class LinearSVR(LinearRegressor, _SVM):
    """A linear support vector regressor, solved to a proven gap.

    It minimises `½‖w‖² + c Σ sᵢ L(yᵢ, w·xᵢ + b)`. The intercept is not penalised. The fitted
    attributes, and the parameters that are not listed here, are those of `LinearSVC`.

    Parameters
    ----------
    epsilon : float
        Errors up to this size, in the unit of y, cost nothing.
    loss : {"epsilon_insensitive", "squared_epsilon_insensitive"}
        `max(0, |y − f| − ε)` or its square.
    """

    _own_rules = {"loss": one_of(("epsilon_insensitive", "squared_epsilon_insensitive"))}

    @explains_upper_c
    def __init__(
        self,
        c: float = 1.0,
        epsilon: float = 0.1,
        max_iter: int = 1000,
        tol: float = 1e-4,
        fit_intercept: bool = True,
        *,
        loss: str = "epsilon_insensitive",
        warm_start: bool = False,
        device: str = "auto",
        output_type: str = "array",
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool = False,
    ) -> None:
        self.c = c
        self.epsilon = epsilon
        self.max_iter = max_iter
        self.tol = tol
        self.fit_intercept = fit_intercept
        self.loss = loss
        self.warm_start = warm_start
        self.device = device
        self.output_type = output_type
        self.random_state = random_state
        self.verbose = verbose

    def _loss(self) -> Loss:
        return regression_loss(self.loss, self.epsilon)
