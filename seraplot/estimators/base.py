"""What all four models share: fitted attributes, the frame of a fit, scores and files."""

import copy
import functools
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.utils.validation import check_random_state, validate_data

from seraplot.backend import cuda, devices
from seraplot.backend.base import Array, Backend
from seraplot.backend.cpu import CPU
from seraplot.backend.matrix import Matrix
from seraplot.data.census import Origin, check_values
from seraplot.data.source import Source
from seraplot.estimators import parameters
from seraplot.estimators.parameters import Rule
from seraplot.inputs import dask_input
from seraplot.inputs.features import read_features
from seraplot.inputs.training import Training, training_data
from seraplot.persistence import files, values
from seraplot.persistence.files import Record
from seraplot.solvers.problem import Model

# Turns scores (K, n) on a backend into a prediction, which may be a NumPy array whatever the backend.
Finish: TypeAlias = Callable[[Backend, Array], Array]
# An intercept this large cancels a large offset in X, which float32 sums would not survive.
_SINGLE_INTERCEPT = 1e3
_PLAIN_ATTRIBUTES = ("n_iter_", "device_", "history_", "C_", "dual_gap_", "t_")


@dataclass(frozen=True)
class Outcome:
    """A finished fit: the attributes to set, and why it fell short, if it did."""

    attributes: dict[str, Any]
    shortfall: str | None = None


class LinearModel(BaseEstimator):
    _classifies: ClassVar[bool]
    _own_rules: ClassVar[dict[str, Rule]]
    _coef: np.ndarray  # (K, p)
    _intercept: np.ndarray  # (K,), float64
    _classes: np.ndarray | None
    device: str
    fit_intercept: bool
    max_iter: int
    output_type: str
    random_state: int | np.random.RandomState | None
    verbose: bool
    warm_start: bool

    @property
    def coef_(self) -> Any:
        """The coefficients: `(p,)`, or `(K, p)` for more than two classes."""
        self._check_fitted()
        return self._exposed(self._coef[0] if len(self._coef) == 1 else self._coef)

    @coef_.setter
    def coef_(self, coef: Any) -> None:
        coef = np.atleast_2d(coef)
        self._coef = coef if coef.dtype == np.float32 else coef.astype(float)

    @property
    def intercept_(self) -> Any:
        """The intercept: a float, or `(K,)` for more than two classes."""
        self._check_fitted()
        return float(self._intercept[0]) if len(self._intercept) == 1 else self._exposed(self._intercept)

    @intercept_.setter
    def intercept_(self, intercept: Any) -> None:
        self._intercept = np.atleast_1d(intercept).astype(float)

    def set_params(self, **params: Any) -> Self:
        """Set parameters by name. They are checked at the next fit."""
        if "c" in self._rules():
            parameters.refuse_upper_c(params, ValueError)
        return super().set_params(**params)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model to exactly `path`, atomically. `seraplot.load` reads it."""
        self._check_fitted()
        files.write(Path(path), self._to_record())

    def __sklearn_is_fitted__(self) -> bool:
        return "_coef" in self.__dict__

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    # Fitting

    @classmethod
    @functools.cache
    def _rules(cls) -> dict[str, Rule]:
        rules = parameters.RULES | cls._own_rules
        return {name: rules[name] for name in cls._get_param_names() if name in rules}

    def _check_parameters(self) -> None:
        parameters.check_parameters(self, self._rules())

    def _seed(self) -> int:
        if self.random_state is None or isinstance(self.random_state, np.random.RandomState):
            return int(check_random_state(self.random_state).randint(2**31 - 1))
        return int(self.random_state)

    def _train(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        run: Callable[[Training, dict[str, Any]], Outcome],
        classes: np.ndarray | None = None,
    ) -> Self:
        """Fit by `run(training, attributes of the data)`. The model changes only once that has returned."""
        self._check_parameters()
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        names, may_fall_back = self._column_names(X), False

        def on_upload() -> None:
            nonlocal may_fall_back
            may_fall_back = devices.resolve(self.device) == "auto"

        def attempt(device: str) -> Outcome:
            settings = {
                "class_weight": getattr(self, "class_weight", None),
                "classes": classes,
                "device": device,
            }
            with training_data(
                X, y, sample_weight, classifies=self._classifies, on_upload=on_upload, **settings
            ) as training:
                data = training.data
                known = {
                    "_classes": training.classes,
                    "n_features_in_": data.n_columns,
                    "device_": data.device,
                }
                return run(training, known | names)

        try:
            outcome = attempt(self.device)
        except Exception as error:
            if not (may_fall_back and cuda.is_failure(error)):
                raise
            devices.warn_of_fallback(RuntimeError(f"the GPU failed ({type(error).__name__}: {error})."))
            outcome = attempt("cpu")
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update(outcome.attributes)
        if outcome.shortfall:
            warnings.warn(f"{type(self).__name__} {outcome.shortfall}", ConvergenceWarning, stacklevel=3)
        return self

    def _column_names(self, X: Any) -> dict[str, Any]:
        if not hasattr(X, "columns"):
            return {}
        probe = copy.copy(self)
        validate_data(
            probe, X._meta if dask_input.is_collection(X) else X, skip_check_array=True, ensure_2d=False
        )
        return {name: value for name, value in vars(probe).items() if name == "feature_names_in_"}

    def _coefficients(self, training: Training, model: Model, origin: Origin) -> dict[str, Any]:
        """The solver's model as fitted attributes."""
        backend = training.data.backend
        w = np.array(backend.to_host(model.w), np.float32 if training.is_single else np.float64, order="C")
        # The offset of the rounded w, so that a column far from zero does not magnify the rounding.
        b = backend.to_host(model.b) + origin.offset(w)
        if not (np.isfinite(w).all() and np.isfinite(b).all()):
            raise ValueError(
                f"The coefficients for this data are outside the range of {w.dtype}. Rescale X or y."
            )
        return {"_coef": w, "_intercept": b}

    def _previous_model(self, training: Training, origin: Origin) -> Model:
        """The fitted model as the start of a fit on `training`."""
        data, backend = training.data, training.data.backend
        self._check_width(data.n_columns)
        if self._classes is not None and not np.array_equal(self._classes, training.classes):
            raise ValueError(
                f"warm_start=True needs the classes of the last fit, {self._classes.tolist()}, "
                f"but y has {np.asarray(training.classes).tolist()}."
            )
        b = (self._intercept - origin.offset(self._coef)) * self.fit_intercept
        return Model(backend.asarray(self._coef.astype(float)), backend.asarray(b))

    # Predicting

    def _check_fitted(self) -> None:
        if "_coef" not in self.__dict__:
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call 'fit' before using it.")

    def _check_names(self, X: Any) -> None:
        if hasattr(X, "columns") or "feature_names_in_" in self.__dict__:
            frame = X._meta if dask_input.is_collection(X) else X
            validate_data(self, frame, reset=False, skip_check_array=True, ensure_2d=False)

    def _check_width(self, n_columns: int) -> None:
        if n_columns != self._coef.shape[1]:
            raise ValueError(
                f"X has {n_columns} features, but {type(self).__name__} is expecting {self._coef.shape[1]} features as input."
            )

    def _exposed(self, array: Any) -> Any:
        return array.tolist() if self.output_type == "list" else array

    def _predicted(self, X: Any, finish: Finish) -> Any:
        """`finish` of the scores of X, in the form that X came in."""
        self._check_fitted()
        self._check_names(X)
        if not dask_input.is_collection(X):
            return (
                self._on_host(X, finish).tolist() if self.output_type == "list" else self._in_place(X, finish)
            )
        self._check_width(dask_input.whole_rows(X).shape[1])
        dtype = self._coef.dtype if getattr(X, "dtype", None) == np.float32 else float
        empty = finish(CPU, np.zeros((len(self._coef), 0), dtype))
        # A copy, so that a later fit does not change a prediction that is still to be computed.
        frozen = copy.copy(self)
        lazy = dask_input.map_rows(X, functools.partial(frozen._in_place, finish=finish), empty)
        return lazy.compute().tolist() if self.output_type == "list" else lazy

    def _in_place(self, X: Any, finish: Finish) -> Any:
        result, backend, give_back = self._finished(X, finish)
        return (
            give_back(result)
            if backend.owns(result) and (backend is not CPU or result.dtype.kind in "biuf")
            else result
        )

    def _on_host(self, X: Any, finish: Finish) -> np.ndarray:
        result, backend, _ = self._finished(X, finish)
        return result if isinstance(result, np.ndarray) else backend.to_host(result)

    def _finished(self, X: Any, finish: Finish) -> tuple[Array, Backend, Callable[[Array], Any]]:
        features = read_features(X)
        backend, xp = features.matrix.backend, features.matrix.backend.xp
        self._check_width(features.matrix.n_columns)
        is_single = features.is_single and self._coef.dtype == np.float32
        is_narrow = is_single and abs(self._intercept).max() < _SINGLE_INTERCEPT
        source = Source(features.matrix, backend, xp.float32 if is_narrow else xp.float64)
        with backend.active():
            w, b = backend.asarray(self._coef), backend.asarray(self._intercept)[:, None]

            def predict(chunk: Matrix, _: slice) -> Array | None:
                scores = chunk.scores(w)
                scores += b
                scores = xp.astype(scores, xp.float32) if is_single else scores
                # NaN or infinity in X always shows in the scores.
                return finish(backend, scores) if bool(xp.all(xp.isfinite(scores))) else None

            pieces = source.over_chunks(predict)
            if any(piece is None for piece in pieces):
                check_values(source)
                raise ValueError("X holds values so large that their scores overflow. Rescale it.")
            concat = np.concatenate if isinstance(pieces[0], np.ndarray) else xp.concat
            return pieces[0] if len(pieces) == 1 else concat(pieces), backend, features.give_back

    def _score_parts(self, X: Any, y: Any, sample_weight: Any, part: Callable[..., Any]) -> list[Any]:
        """`part(X, y, weights, first_row)` of each chunk, computed where the chunk lies."""
        self._check_fitted()
        self._check_names(X)
        if not dask_input.is_collection(X):
            return [part(X, dask_input.in_memory(y), dask_input.in_memory(sample_weight), 0)]
        with dask_input.cluster_client() as client:
            return list(client.gather(dask_input.aligned_chunks(client, X, y, sample_weight).each(part)))

    # Files

    def _to_record(self) -> Record:
        kind = next(base for base in type(self).__mro__ if base.__module__.startswith("seraplot."))
        arrays = {"coef": self._coef, "intercept": self._intercept}
        document = {
            "estimator": kind.__name__,
            "params": {name: values.encode(getattr(self, name)) for name in kind._get_param_names()},  # type: ignore[attr-defined]
            "attributes": {
                name: values.encode(vars(self)[name]) for name in _PLAIN_ATTRIBUTES if name in vars(self)
            },
        }
        if "feature_names_in_" in vars(self):
            document["feature_names"] = self.feature_names_in_.tolist()
        if self._classes is not None and self._classes.dtype.hasobject:
            document["classes"] = values.encode(self._classes.tolist())
            document["classes_dtype"] = self._classes.dtype.kind
        elif self._classes is not None:
            arrays["classes"] = self._classes
        return Record(document, arrays)

    @classmethod
    def _from_record(cls, record: Record) -> Self:
        document, arrays = record.document, record.arrays
        model = cls(**{name: values.decode(value) for name, value in document["params"].items()})
        attributes = document["attributes"]
        vars(model).update(
            {name: values.decode(attributes[name]) for name in _PLAIN_ATTRIBUTES if name in attributes}
        )
        model._coef, model._intercept, model._classes = (
            arrays["coef"],
            arrays["intercept"],
            arrays.get("classes"),
        )
        if "classes" in document:
            model._classes = np.fromiter(values.decode(document["classes"]), object).astype(
                document["classes_dtype"]
            )
        n_outputs, model.n_features_in_ = model._coef.shape
        if "feature_names" in document:
            model.feature_names_in_ = np.array(document["feature_names"], object).reshape(
                model.n_features_in_
            )
        n_classes = 0 if model._classes is None else len(model._classes)
        if model._intercept.shape != (n_outputs,) or n_classes != max(2, n_outputs) * cls._classifies:
            raise ValueError("the coefficients, intercepts and classes do not match")
        if not all(
            array.dtype.kind == "f" and np.isfinite(array).all() for array in (model._coef, model._intercept)
        ):
            raise ValueError("the coefficients are not all finite numbers")
        return model
