"""LinearSVC and LinearSVR."""

from typing import Any, Self

import numpy as np

from seraplot.estimators.base import LinearModel, naming_its_methods
from seraplot.estimators.foreign import explains_foreign
from seraplot.estimators.kinds import LinearClassifier, LinearRegressor
from seraplot.estimators.parameters import one_of
from seraplot.objectives.losses import Loss
from seraplot.objectives.named import classification_loss, regression_loss
from seraplot.objectives.penalty import Penalty

_PENALTIES = one_of(("l2", "l1", "elasticnet"))


class _SVM(LinearModel):
    c: float
    C_: float
    l1_ratio: float
    penalty: str

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, checkpoint_id: str | None = None) -> Self:
        """Solve to a proven relative gap of `tol`, or warn with the gap that was reached.

        Parameters
        ----------
        X : array, sparse matrix, data frame, memory map or Dask collection of shape (n, p)
            The rows, which need no scaling and are never changed.
        y : array-like of shape (n,) or (n, K)
            Labels of any sortable type, or real targets. K columns are K targets, or for a classifier
            K labels as 0 and 1, dense or sparse.
        sample_weight : array-like of shape (n,), optional
            An integer weight equals repeating the row.
        checkpoint_id : str, optional
            Save the run under this name as it goes, and resume it if it exists.
        """
        return self._fit(X, y, sample_weight, checkpoint_id)

    def _penalty(self) -> Penalty:
        return Penalty.named(self.penalty, 1.0, self.l1_ratio)

    def _cost(self) -> float:
        return float(self.c)

    def _own_attributes(self, rows_seen: int) -> dict[str, Any]:
        return {"C_": float(self.c)}


@naming_its_methods
class LinearSVC(LinearClassifier, _SVM):
    """A linear support vector classifier, solved to a proven gap.

    It minimises `penalty(w) + c Σ sᵢ L(yᵢ, w·xᵢ + b)`. The intercept is not penalised. More than two
    classes are fitted one against the rest. A y of several columns of 0 and 1 is several labels.

    Parameters
    ----------
    c : float
        The weight of the loss beside the penalty; scikit-learn's `C`.
    max_iter : int
        The most iterations, counting those of a checkpoint. Each takes up to about 100 passes over X.
    tol : float
        The fit stops once its objective is proven to be within this share of the optimum.
        0 goes on to round-off.
    fit_intercept : bool
        With False, `b = 0`.
    loss : {"hinge", "squared_hinge"}
        `max(0, 1 − yf)` or its square.
    penalty : {"l2", "l1", "elasticnet"}
        `½‖w‖²`, `‖w‖₁`, or a mix of the two. L1 gives exact zeros.
    l1_ratio : float
        The share of L1 under "elasticnet".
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
        Show the progress of the gap toward `tol`.

    Attributes
    ----------
    dual_gap_ : float
        The proven relative gap, the worst over the classes.
    C_ : float
        The `c` of the fit.
    n_iter_ : int
        Iterations run.
    history_ : list of dict
        The `iteration`, `time`, `objective`, `gap` and `method` of each, and the `passes` over X so far.
    device_ : str
        "cpu" or "cuda:N": where the fit ran.
    n_features_in_ : int
        The number of columns.
    feature_names_in_ : ndarray
        The names of the columns, if X was a data frame.
    """

    _own_rules = {"loss": one_of(("hinge", "squared_hinge")), "penalty": _PENALTIES}

    @explains_foreign
    def __init__(
        self,
        c: float = 1.0,
        max_iter: int = 1000,
        tol: float = 1e-4,
        fit_intercept: bool = True,
        *,
        loss: str = "hinge",
        penalty: str = "l2",
        l1_ratio: float = 0.15,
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
        self.penalty = penalty
        self.l1_ratio = l1_ratio
        self.class_weight = class_weight
        self.warm_start = warm_start
        self.device = device
        self.output_type = output_type
        self.random_state = random_state
        self.verbose = verbose

    def _loss(self) -> Loss:
        return classification_loss(self.loss)


@naming_its_methods
class LinearSVR(LinearRegressor, _SVM):
    """A linear support vector regressor, solved to a proven gap.

    It minimises `penalty(w) + c Σ sᵢ L(yᵢ, w·xᵢ + b)`. The intercept is not penalised. The fitted
    attributes, and the parameters that are not listed here, are those of `LinearSVC`.

    Parameters
    ----------
    epsilon : float
        Errors up to this size, in the unit of y, cost nothing. The pinball loss has no such tube.
    loss : {"epsilon_insensitive", "squared_epsilon_insensitive", "quantile"}
        `max(0, |y − f| − ε)`, its square, or the pinball loss `max(q (y − f), (q − 1)(y − f))`.
    quantile : float
        The q of the last, between 0 and 1: the share of the targets that fall below the prediction.
    """

    _own_rules = {
        "loss": one_of(("epsilon_insensitive", "squared_epsilon_insensitive", "quantile")),
        "penalty": _PENALTIES,
    }

    @explains_foreign
    def __init__(
        self,
        c: float = 1.0,
        epsilon: float = 0.1,
        max_iter: int = 1000,
        tol: float = 1e-4,
        fit_intercept: bool = True,
        *,
        loss: str = "epsilon_insensitive",
        quantile: float = 0.5,
        penalty: str = "l2",
        l1_ratio: float = 0.15,
        warm_start: bool = False,
        device: str = "auto",
        output_type: str = "array",
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool = False,
    ) -> None:
        self.c = c
        self.epsilon = epsilon
        self.quantile = quantile
        self.max_iter = max_iter
        self.tol = tol
        self.fit_intercept = fit_intercept
        self.loss = loss
        self.penalty = penalty
        self.l1_ratio = l1_ratio
        self.warm_start = warm_start
        self.device = device
        self.output_type = output_type
        self.random_state = random_state
        self.verbose = verbose

    def _loss(self) -> Loss:
        return regression_loss(self.loss, self.epsilon, self.quantile)
