"""SGDClassifier and SGDRegressor."""

import functools
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.utils.metaestimators import available_if

from seraplot.backend.base import Array, Backend
from seraplot.estimators.base import naming_its_methods
from seraplot.estimators.foreign import explains_foreign
from seraplot.estimators.kinds import LinearClassifier, LinearRegressor
from seraplot.estimators.parameters import OPTIONAL_TOL, one_of
from seraplot.estimators.sgd_fit import SGD
from seraplot.inputs.dask_input import in_memory
from seraplot.inputs.target_columns import column_count
from seraplot.inputs.targets import read_labels
from seraplot.objectives.losses import Loss
from seraplot.objectives.named import classification_loss, regression_loss
from seraplot.objectives.probabilities import (
    label_log_probabilities,
    label_probabilities,
    log_probabilities,
    probabilities,
)

CLASSIFICATION_LOSSES = ("hinge", "squared_hinge", "log_loss", "modified_huber")


def has_probabilities(model: Any) -> bool:
    if model.loss not in ("log_loss", "modified_huber"):
        raise AttributeError(
            f"Probabilities need loss='log_loss' or 'modified_huber', not loss={model.loss!r}."
        )
    return True


def stream_classes(classes: Any, known: np.ndarray | None) -> np.ndarray:
    """Those of a stream that had the `known` ones, after a call that declares `classes`."""
    if classes is None:
        if known is None:
            raise ValueError("classes must be passed on the first call to partial_fit.")
        return known
    labels = [] if known is None else known.tolist()
    is_plain = isinstance(classes, np.ndarray | list)
    if known is not None and is_plain and np.asarray(classes).tolist() == labels:
        return known
    classes = list(classes) if isinstance(classes, set | frozenset) else in_memory(classes)
    classes = read_labels(classes, len(classes) if hasattr(classes, "__len__") else classes.shape[0]).classes
    if lost := set(labels) - set(classes.tolist()):
        raise ValueError(
            f"classes={classes.tolist()} differs from those of the model, {labels}, and lacks "
            f"{[label for label in labels if label in lost]}. A stream can only gain classes."
        )
    return classes if known is None or len(classes) > len(known) else known


def _by_row(function: Any, link: str, backend: Backend, scores: Array) -> Array:
    # In float32 they would not sum to one closely enough for scikit-learn's metrics.
    return function(backend, link, backend.floats(scores)).T


@naming_its_methods
class SGDClassifier(LinearClassifier, SGD):
    """A linear classifier fitted by minibatch SGD where that pays, and finished to a proven gap.

    It minimises `Σ sᵢ L(yᵢ, w·xᵢ + b) / Σ sᵢ + alpha · penalty(w)`, and by default is proven
    to end within 0.1% of the optimum. The intercept is not penalised. More than two classes are fitted
    one against the rest, or as one softmax. A y of several columns of 0 and 1 is several labels.

    Parameters
    ----------
    loss : {"hinge", "squared_hinge", "log_loss", "modified_huber"}
        The last two give probabilities.
    alpha : float
        The weight of the penalty.
    max_iter : int
        The most iterations, counting those of a checkpoint. One is an epoch, or up to about 100 passes
        over X by the methods that finish the fit.
    tol : float or None
        The fit stops once its objective is proven to be within this share of the optimum. 0 goes on to
        round-off, and None counts exactly `max_iter` iterations.
    fit_intercept : bool
        With False, `b = 0`.
    eta0 : float
        A batch of m rows steps by `m · eta0 / (1 + alpha · t)` after t rows, or by what is stable.
    penalty : {"l2", "l1", "elasticnet", None}
        `½‖w‖²`, `‖w‖₁`, a mix of the two, or none. L1 gives exact zeros.
    l1_ratio : float
        The share of L1 under "elasticnet".
    multi_class : {"ovr", "multinomial"}
        With "multinomial" and "log_loss", L is the softmax's: logistic regression with `alpha = 1 / (C Σs)`.
    class_weight : dict or "balanced", optional
        Multiplies each row's weight by that of its class.
    batch_size : int, optional
        Rows in a minibatch. By default it follows from the data and the device.
    precondition : bool
        With False, epochs take plain gradient steps, for as long as they gain; with `tol=None`, throughout.
    average : bool
        Average the iterates of each epoch.
    shuffle : bool
        With False, take the rows in order.
    early_stopping : bool
        Also stop when the score on held-out rows no longer improves by `tol`, unless that is None.
    validation_fraction : float
        The share of the rows that `early_stopping` holds out.
    n_iter_no_change : int
        How many iterations `early_stopping` waits for an improvement.
    warm_start : bool
        Start from the last fit.
    device : {"auto", "cpu", "cuda", "cuda:N"}
        Where to fit.
    output_type : {"array", "list"}
        With "list", predictions, scores and fitted arrays are plain Python lists.
    random_state : int, RandomState or None
        Seeds the order of the batches and the held-out rows.
    verbose : bool
        Show the progress of the gap toward `tol`.

    Attributes
    ----------
    dual_gap_ : float
        The proven relative gap, the worst over the classes. `partial_fit` proves none, and removes it.
    n_iter_ : int
        Iterations run.
    t_ : int
        The rows times the iterations of `fit`, and the rows of each later chunk.
    history_ : list of dict
        The `iteration`, `time`, `objective`, `gap` and `method` of each, the `passes` over X so far, and
        the `validation_score` if any.
    device_ : str
        "cpu" or "cuda:N": where the fit ran.
    n_features_in_ : int
        The number of columns.
    feature_names_in_ : ndarray
        The names of the columns, if X was a data frame.
    """

    _own_rules = {
        "loss": one_of(CLASSIFICATION_LOSSES),
        "multi_class": one_of(("ovr", "multinomial")),
        "tol": OPTIONAL_TOL,
    }

    @explains_foreign
    def __init__(
        self,
        loss: str = "hinge",
        alpha: float = 1e-4,
        max_iter: int = 1000,
        tol: float | None = 1e-3,
        fit_intercept: bool = True,
        eta0: float = 1.0,
        *,
        penalty: str | None = "l2",
        l1_ratio: float = 0.15,
        multi_class: str = "ovr",
        class_weight: dict[Any, float] | str | None = None,
        batch_size: int | None = None,
        precondition: bool = True,
        average: bool = True,
        shuffle: bool = True,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 5,
        warm_start: bool = False,
        device: str = "auto",
        output_type: str = "array",
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool = False,
    ) -> None:
        self.loss = loss
        self.alpha = alpha
        self.max_iter = max_iter
        self.tol = tol
        self.fit_intercept = fit_intercept
        self.eta0 = eta0
        self.penalty = penalty
        self.l1_ratio = l1_ratio
        self.multi_class = multi_class
        self.class_weight = class_weight
        self.batch_size = batch_size
        self.precondition = precondition
        self.average = average
        self.shuffle = shuffle
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.n_iter_no_change = n_iter_no_change
        self.warm_start = warm_start
        self.device = device
        self.output_type = output_type
        self.random_state = random_state
        self.verbose = verbose

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Take one pass over a chunk of any size, going on from earlier calls or from `fit`.

        The first call needs `classes`: the labels that chunks may hold. A later call may give more, which
        extends the model. A y of several columns needs none.
        """
        if isinstance(self.class_weight, str):
            raise ValueError(
                f"class_weight={self.class_weight!r} cannot be used with partial_fit, which does not see "
                "all the rows at once. Pass a dict of weights."
            )
        if (count := column_count(y)) > 1:
            if classes is not None and len(classes) != count and list(classes) != [0, 1]:
                raise ValueError(
                    f"classes has {len(classes)} labels, but y has {count} columns. Leave classes out."
                )
            return self._learn_chunk(X, y, sample_weight, None)
        if self._is_multilabel:
            self._check_target_columns(1)
        return self._learn_chunk(X, y, sample_weight, stream_classes(classes, self._sorted_classes()))

    @available_if(has_probabilities)
    def predict_proba(self, X: Any) -> Any:
        """Of each class or label, `(n, len(classes_))`, for "log_loss" and "modified_huber"."""
        return self._probabilities(X, label_probabilities if self._is_multilabel else probabilities)

    @available_if(has_probabilities)
    def predict_log_proba(self, X: Any) -> Any:
        """The logarithm of `predict_proba`; for "log_loss" it is finite at any score."""
        return self._probabilities(X, label_log_probabilities if self._is_multilabel else log_probabilities)

    def _probabilities(self, X: Any, function: Callable[[Backend, str, Array], Array]) -> Any:
        link = "softmax" if self._is_multinomial() else self.loss
        return self._predicted(X, functools.partial(_by_row, function, link))

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self._is_multinomial() and self.loss != "log_loss":
            raise ValueError(f"multi_class='multinomial' needs loss='log_loss', not loss={self.loss!r}.")

    def _is_multinomial(self) -> bool:
        return self.multi_class == "multinomial"

    def _loss(self) -> Loss:
        return classification_loss(self.loss)


@naming_its_methods
class SGDRegressor(LinearRegressor, SGD):
    """A linear regressor fitted by minibatch SGD where that pays, and finished to a proven gap.

    It minimises `Σ sᵢ L(yᵢ, w·xᵢ + b) / Σ sᵢ + alpha · penalty(w)`, and by default is proven
    to end within 0.1% of the optimum. The intercept is not penalised. The fitted attributes, and the
    parameters that are not listed here, are those of `SGDClassifier`.

    Parameters
    ----------
    loss : {"squared_error", "huber", "epsilon_insensitive", "squared_epsilon_insensitive", "quantile"}
        `½(y − f)²`; the same, but linear beyond `epsilon`; `max(0, |y − f| − ε)`; its square; or the pinball
        loss `max(q (y − f), (q − 1)(y − f))`.
    epsilon : float
        The ε of the second to fourth, in the unit of y.
    quantile : float
        The q of the last, between 0 and 1: the share of the targets that fall below the prediction.
    """

    _own_rules = {
        "loss": one_of(
            ("squared_error", "huber", "epsilon_insensitive", "squared_epsilon_insensitive", "quantile")
        ),
        "tol": OPTIONAL_TOL,
    }

    @explains_foreign
    def __init__(
        self,
        loss: str = "squared_error",
        alpha: float = 1e-4,
        max_iter: int = 1000,
        tol: float | None = 1e-3,
        fit_intercept: bool = True,
        eta0: float = 0.01,
        epsilon: float = 0.1,
        *,
        quantile: float = 0.5,
        penalty: str | None = "l2",
        l1_ratio: float = 0.15,
        batch_size: int | None = None,
        precondition: bool = True,
        average: bool = True,
        shuffle: bool = True,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 5,
        warm_start: bool = False,
        device: str = "auto",
        output_type: str = "array",
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool = False,
    ) -> None:
        self.loss = loss
        self.alpha = alpha
        self.max_iter = max_iter
        self.tol = tol
        self.fit_intercept = fit_intercept
        self.eta0 = eta0
        self.epsilon = epsilon
        self.quantile = quantile
        self.penalty = penalty
        self.l1_ratio = l1_ratio
        self.batch_size = batch_size
        self.precondition = precondition
        self.average = average
        self.shuffle = shuffle
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.n_iter_no_change = n_iter_no_change
        self.warm_start = warm_start
        self.device = device
        self.output_type = output_type
        self.random_state = random_state
        self.verbose = verbose

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Take one pass over a chunk of any size, going on from earlier calls or from `fit`."""
        return self._learn_chunk(X, y, sample_weight, None)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.loss == "huber" and not self.epsilon:
            raise ValueError(
                "epsilon must be positive with loss='huber', which is otherwise zero everywhere."
            )

    def _loss(self) -> Loss:
        return regression_loss(self.loss, self.epsilon, self.quantile)
