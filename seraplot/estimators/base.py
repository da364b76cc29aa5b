"""What all four models share: fitted attributes, and the frame of a fit and of a prediction."""

import functools
import inspect
import os
import warnings
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from types import FunctionType
from typing import Any, BinaryIO, ClassVar, Self, TypeVar

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.utils.validation import check_random_state, validate_data

from seraplot.backend import cuda, devices
from seraplot.backend.interchange import on_host
from seraplot.data.columns import without_unused
from seraplot.data.conditioning import Origin, prepare
from seraplot.data.dataset import Dataset
from seraplot.estimators import foreign, parameters, records
from seraplot.estimators.fitting import Fit
from seraplot.estimators.outcome import Outcome
from seraplot.estimators.parameters import Rule
from seraplot.estimators.precision import suits_single
from seraplot.estimators.scorer import Finish, Scorer
from seraplot.estimators.stream_coefficients import Coefficients, as_array
from seraplot.inputs import dask_input
from seraplot.inputs.table import output_count
from seraplot.inputs.target_columns import column_count
from seraplot.inputs.training import Training, training_data
from seraplot.objectives.losses import Loss
from seraplot.objectives.penalty import Penalty
from seraplot.objectives.softmax import Softmax
from seraplot.persistence import files
from seraplot.persistence.checkpoints import checkpoint_path
from seraplot.solvers.method import Plan
from seraplot.solvers.methods.steps import Options
from seraplot.solvers.problem import Model

Kind = TypeVar("Kind", bound=type)


class LinearModel(BaseEstimator):
    _classifies: ClassVar[bool]
    _own_rules: ClassVar[dict[str, Rule]]
    _coef: Coefficients  # (K, p)
    # The defaults are for coefficients that are set by hand.
    _intercept = np.zeros(1)  # (K,), float64
    _classes: np.ndarray | None = None
    _is_multilabel = False
    _scores_in_single = False
    device: str
    fit_intercept: bool
    max_iter: int
    output_type: str
    random_state: int | np.random.RandomState | None
    verbose: bool
    warm_start: bool

    @property
    def coef_(self) -> Any:
        """The coefficients: `(p,)`, or `(K, p)` for more than two classes or several columns of y."""
        self._check_fitted()
        self._coef = coef = as_array(self._coef)  # from here on the user may write to it
        return self._exposed(coef[0] if len(coef) == 1 else coef)

    @coef_.setter
    def coef_(self, coef: Any) -> None:
        coef = self._by_hand("coef_", coef, 2)
        self._coef = coef if coef.dtype == np.float32 else coef.astype(float)

    @property
    def intercept_(self) -> Any:
        """The intercept: a float, or `(K,)` where `coef_` has K rows."""
        self._check_fitted()
        intercept = self._own_scorer().intercept
        return float(intercept[0]) if len(intercept) == 1 else self._exposed(intercept)

    @intercept_.setter
    def intercept_(self, intercept: Any) -> None:
        self._intercept = self._by_hand("intercept_", intercept, 1).astype(float)

    def set_params(self, **params: Any) -> Self:
        """Set parameters by name. They are checked at the next fit."""
        foreign.refuse_foreign(self, params, self._get_param_names(), ValueError)
        return super().set_params(**params)

    def save(self, path: str | os.PathLike[str] | BinaryIO) -> None:
        """Write the model for `seraplot.load`: to exactly `path`, atomically, or to an open binary file."""
        self._check_fitted()
        files.save(
            path, records.to_record(self, vars(self) | {"_intercept": self._complete_scorer().intercept})
        )

    def to_sklearn(self) -> Any:
        """A fitted estimator of scikit-learn's own that predicts the same, and needs no seraplot."""
        from seraplot.estimators.export import exported  # which imports scikit-learn's linear models

        self._check_fitted()
        return exported(self)

    def __sklearn_is_fitted__(self) -> bool:
        return "_coef" in self.__dict__

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _by_hand(self, name: str, value: Any, ndim: int) -> np.ndarray:
        """A copy of `value` on the host. What the last fit showed of its own coefficients no longer holds."""
        array = np.array(on_host(value), ndmin=ndim)
        if array.ndim != ndim or array.dtype.kind not in "biuf" or not np.isfinite(array).all():
            raise ValueError(f"{name} must be finite numbers in at most {ndim} dimensions; got {value!r}.")
        for outdated in ("dual_gap_", "_scores_in_single"):
            self.__dict__.pop(outdated, None)
        if name == "coef_":
            self.n_features_in_ = array.shape[1]
        return array

    # Fitting

    @classmethod
    @functools.cache
    def _rules(cls) -> dict[str, Rule]:
        rules = parameters.RULES | cls._own_rules
        return {
            name: Rule(rules[name].allowed, rules[name].accepts)
            for name in cls._get_param_names()
            if name in rules
        }

    def _check_parameters(self) -> None:
        parameters.check_parameters(self, self._rules())
        if type(self).__module__.startswith("seraplot."):  # a subclass may have attributes of any name
            foreign.refuse_ignored(self, self._rules())

    def _seed(self) -> int:
        if self.random_state is None or isinstance(self.random_state, np.random.RandomState):
            return int(check_random_state(self.random_state).randint(2**31 - 1))
        return int(self.random_state)

    @abstractmethod
    def _loss(self) -> Loss: ...

    def _is_multinomial(self) -> bool:
        return False

    def _loss_on(self, data: Dataset) -> Loss:
        """With two classes the softmax is the binary model."""
        return Softmax() if self._is_multinomial() and data.n_outputs > 1 else self._loss()

    @abstractmethod
    def _penalty(self) -> Penalty: ...

    @abstractmethod
    def _cost(self) -> float | None:
        """What a row's loss counts for, or None for the mean loss."""

    @abstractmethod
    def _own_attributes(self, rows_seen: int) -> dict[str, Any]:
        """What `fit` sets on this family of models alone."""

    def _minibatch_options(self, data: Dataset, seed: int, batch_size: int | None) -> Options | None:
        """For a model that starts with minibatch epochs. A given `batch_size` replaces the default."""
        return None

    def _prepared(self, data: Dataset, may_shift: bool) -> tuple[Dataset, Origin, float]:
        # Shifting X or y, or dropping columns that a warm start uses, would change the textbook rule's steps.
        is_free = may_shift and bool(getattr(self, "precondition", True))
        centred = is_free and bool(self.fit_intercept)
        cost, penalty = self._cost(), self._penalty()
        # With no penalty the proof needs `Xᵀβ = 0`, which float32 cannot tell from nearly so.
        stiffness = (
            (cost or 1.0) / penalty.curvature if penalty.curvature else 0.0 if penalty.strength else np.inf
        )
        centre_y = centred and not self._classifies
        data, origin, row_length = prepare(
            data, centre_x=centred, centre_y=centre_y, cost=stiffness, cost_is_mean=cost is None
        )
        if is_free:
            width, (data, used) = data.n_columns, without_unused(data)
            origin = replace(origin, columns=used, width=width)
        return data, origin, row_length

    def _fit(self, X: Any, y: Any, sample_weight: Any, checkpoint_id: str | None, plan: Plan = ()) -> Self:
        """A `plan` replaces the one that the problem would get."""
        if checkpoint_id is not None:
            checkpoint_path(checkpoint_id)
        return self._train(X, y, sample_weight, lambda *data: Fit(self, checkpoint_id, plan, *data).finish())

    def _train(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        run: Callable[[Training, dict[str, Any]], Outcome],
        classes: np.ndarray | None = None,
        weighs_classes: bool = True,
    ) -> Self:
        """Fit by `run(training, attributes of the data)`. The model changes only once that has returned.

        Without `weighs_classes`, `class_weight` is only checked, and left for `run` to apply.
        """
        self._check_parameters()
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        if self._is_multinomial() and (count := column_count(y)) > 1:
            raise ValueError(
                f"multi_class='multinomial' needs one class for each row, but y has {count} columns. "
                "Pass y.argmax(axis=1) for one-hot rows, or multi_class='ovr' for several labels."
            )
        names, may_fall_back = self._column_names(X), False
        class_weight = getattr(self, "class_weight", None)

        def on_upload() -> None:
            nonlocal may_fall_back
            may_fall_back = devices.resolve(self.device) == "auto"

        def attempt(device: str) -> Outcome:
            with training_data(
                X,
                y,
                sample_weight,
                self._classifies,
                device,
                on_upload,
                class_weight,
                classes,
                weighs_classes,
            ) as training:
                known = {"n_features_in_": training.data.n_columns, "device_": training.data.device}
                of_y = {"_classes": training.classes, "_is_multilabel": training.is_multilabel}
                outcome = run(training, known | names | of_y)
                own = outcome.attributes
                if "_coef" in own and "_scores_in_single" not in own:
                    own["_scores_in_single"] = suits_single(
                        training.data, own["_coef"], own["_intercept"], self._classifies
                    )
                return outcome

        try:
            outcome = attempt(self.device)
        except Exception as error:
            if not (may_fall_back and cuda.is_failure(error)):
                raise
            devices.warn_of_fallback(RuntimeError(f"the GPU failed ({type(error).__name__}: {error})."))
            outcome = attempt("cpu")
        for name in ("feature_names_in_", "dual_gap_"):  # which not every fit sets
            self.__dict__.pop(name, None)
        self.__dict__.update(outcome.attributes)
        if outcome.shortfall:
            warnings.warn(f"{type(self).__name__} {outcome.shortfall}", ConvergenceWarning, stacklevel=4)
        return self

    def _column_names(self, X: Any) -> dict[str, Any]:
        if not hasattr(X, "columns"):
            return {}
        probe = BaseEstimator()
        validate_data(probe, _named(X), skip_check_array=True, ensure_2d=False)
        return {name: value for name, value in vars(probe).items() if name == "feature_names_in_"}

    def _is_warm(self) -> bool:
        return bool(self.warm_start) and self.__sklearn_is_fitted__()

    def _previous_model(self, training: Training, origin: Origin) -> Model:
        """The fitted model as the start of a fit on `training`."""
        self._check_continuation(training)
        if self._classes is not None and not np.array_equal(self._classes, np.asarray(training.classes)):
            raise ValueError(
                f"warm_start=True needs the classes of the last fit, {self._classes.tolist()}, "
                f"but y has {np.asarray(training.classes).tolist()}."
            )
        self._check_rows_of_coef(training.data.n_outputs)
        coef, backend = as_array(self._coef), training.data.backend
        b = (self._own_scorer().intercept - origin.offset(coef)) * self.fit_intercept
        return Model(backend.asarray(origin.kept(coef).astype(float)), backend.asarray(b))

    def _check_continuation(self, training: Training) -> None:
        """That X and y have the columns of the last fit."""
        self._own_scorer().check_width(training.data.n_columns)
        has_columns = training.is_multilabel or not self._classifies
        if has_columns or self._is_multilabel:
            self._check_target_columns(training.data.n_outputs if has_columns else 1)

    def _check_rows_of_coef(self, count: int) -> None:
        if len(self._coef) != count:
            raise ValueError(f"coef_ has {len(self._coef)} rows, but y needs {count}.")

    def _check_target_columns(self, count: int) -> None:
        expected = len(self._coef) if self._is_multilabel or not self._classifies else 1
        if count != expected:
            raise ValueError(
                f"y has {count} column{'s' * (count != 1)}, but the model was fitted on {expected}."
            )

    # Predicting

    def _check_fitted(self) -> None:
        if "_coef" not in self.__dict__:
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call 'fit' before using it.")

    def _exposed(self, array: Any) -> Any:
        return _as_list(array) if self.output_type == "list" else array

    def _scorer(self, X: Any) -> Scorer:
        """For X, whose column names it checks."""
        self._check_fitted()
        self._check_column_names(X)
        return self._complete_scorer()

    def _check_column_names(self, X: Any) -> None:
        if hasattr(X, "columns") or "feature_names_in_" in self.__dict__:
            validate_data(self, _named(X), reset=False, skip_check_array=True, ensure_2d=False)

    def _complete_scorer(self) -> Scorer:
        if self._classifies and self._classes is None:
            raise NotFittedError(f"This {type(self).__name__} has coef_ but no classes_. Set those too.")
        return self._own_scorer()

    def _own_scorer(self) -> Scorer:
        count, intercept = len(self._coef), self._intercept
        expected = count
        if self._classes is not None:
            expected = len(self._classes) if self._is_multilabel else output_count(self._classes)
        if len(intercept) not in (1, count) or count != expected:
            raise ValueError(
                f"coef_ has {count} rows and intercept_ {len(intercept)} values, "
                f"where the model needs {expected} of each."
            )
        intercept = intercept if len(intercept) == count else np.repeat(intercept, count)
        return Scorer(type(self).__name__, self._coef, intercept, self._scores_in_single)

    def _predicted(self, X: Any, finish: Finish) -> Any:
        """`finish` of the scores of X, in the form that X came in or that `output_type` asks for."""
        scorer, wants_list = self._scorer(X), self.output_type == "list"
        if dask_input.is_collection(X):
            return _as_list(scorer.lazily(X, finish).compute()) if wants_list else scorer.lazily(X, finish)
        return _as_list(scorer.on_host(X, finish)) if wants_list else scorer.in_place(X, finish)

    def _score_parts(self, X: Any, y: Any, sample_weight: Any, part: Callable[..., Any]) -> list[Any]:
        """`part(X, y, weights, scorer, first_row)` of each chunk, computed where the chunk lies."""
        scorer = self._scorer(X)
        self._check_target_columns(max(1, column_count(y)))
        if not dask_input.is_collection(X):
            return [part(X, dask_input.in_memory(y), dask_input.in_memory(sample_weight), scorer, 0)]
        with dask_input.cluster_client() as client:
            return list(
                client.gather(
                    dask_input.aligned_chunks(client, X, y, sample_weight, self._classifies).each(
                        part, scorer
                    )
                )
            )


def naming_its_methods(kind: Kind) -> Kind:
    """Gives a public class its own copy of each inherited method, since Python's errors name the owner."""
    for name, method in inspect.getmembers(kind, inspect.isfunction):
        if not (name.startswith("_") or name in vars(kind)) and method.__module__.startswith("seraplot."):
            own = FunctionType(
                method.__code__, method.__globals__, name, method.__defaults__, method.__closure__
            )
            own.__kwdefaults__, own.__annotations__ = method.__kwdefaults__, method.__annotations__
            own.__qualname__, own.__module__ = f"{kind.__name__}.{name}", kind.__module__
            setattr(kind, name, own)
    return kind


def _as_list(array: np.ndarray) -> Any:
    # Python's dates stop at microseconds, and NumPy turns finer ones into integers.
    is_finer = array.dtype.kind in "Mm" and np.datetime_data(array.dtype)[0] == "ns"
    return (array.astype(f"{array.dtype.kind}8[us]") if is_finer else array).tolist()


def _named(X: Any) -> Any:
    """Something with the column names of X that scikit-learn can read them from."""
    return X._meta if dask_input.is_collection(X) else X
