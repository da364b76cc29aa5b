"""What the five classes share. Each is a subclass of scikit-learn's, which gives it its parameters."""

import copy
import functools
import inspect
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils.validation import check_is_fitted

from seraplot.estimators.stream_coefficients import as_array
from seraplot.sklearn.targets import Targets, read_targets

Kind = TypeVar("Kind", bound=type[BaseEstimator])

# X of so few entries is solved to round-off, which costs next to nothing more.
_TINY_ENTRIES = 1000
_ROUND_OFF = 1e-13
# A smaller gap would not survive in the float32 coefficients that float32 X must give.
_SINGLE_GAP = 1e-6
# Rounding an intercept up to this size to float32 moves no score that matters.
_SINGLE_INTERCEPT = 1e3
_OF_THE_FIT = ("n_features_in_", "feature_names_in_", "device_", "dual_gap_")


def with_device(kind: Kind) -> Kind:
    """Gives a class the constructor of its last base, whatever release that is from, plus `device`."""
    theirs = kind.__bases__[-1]
    signature = inspect.signature(theirs.__init__)  # type: ignore[misc]

    def __init__(self: Any, *args: Any, device: str = "auto", **params: Any) -> None:
        theirs.__init__(self, *args, **params)  # type: ignore[misc]
        self.device = device

    device = inspect.Parameter("device", inspect.Parameter.KEYWORD_ONLY, default="auto")
    vars(__init__)["__signature__"] = signature.replace(parameters=[*signature.parameters.values(), device])
    kind.__init__, kind._theirs = __init__, theirs
    return kind


class Translation(BaseEstimator):
    """Keeps scikit-learn's attributes, and has native models fit and predict.

    There is one of those, or one for each class where the classes weigh the rows differently.
    """

    _theirs: ClassVar[type]
    _weighs_rows_alike: ClassVar[bool] = False  # whether a class's weight counts in every class's problem
    _balances_by_weight: ClassVar[bool] = True  # whether "balanced" counts the rows' weights
    _natives: list[Any]
    classes_: np.ndarray
    intercept_: Any
    n_iter_: Any

    @functools.cached_property
    def coef_(self) -> Any:
        """A stream's are written out only once they are read."""
        if "_natives" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute 'coef_'")
        parts = [as_array(native._coef) for native in self._natives]
        coef = parts[0] if len(parts) == 1 else np.concatenate(parts)
        coef = coef if self._keeps_single() else coef.astype(float, copy=False)
        return coef if is_classifier(self) else coef[0]

    def predict(self, X: Any) -> Any:
        """The prediction for each row, in the library and on the device of X."""
        return self._delegated("predict", X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Accuracy, or R²."""
        return float(self._delegated("score", X, y, sample_weight))

    def to_sklearn(self) -> Any:
        """The same fitted model as scikit-learn's own class, which needs no seraplot."""
        check_is_fitted(self)
        params = {name: value for name, value in self.get_params().items() if name != "device"}
        fitted = {name: value for name, value in vars(self).items() if name.endswith("_") and name[0] != "_"}
        model = self._theirs(**params)
        vars(model).update(copy.deepcopy(fitted | {"coef_": self.coef_}))
        return model

    def __sklearn_is_fitted__(self) -> bool:
        return "_natives" in vars(self) or "coef_" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.array_api_support = False  # which would mean that `coef_` follows X to its device
        return tags

    @abstractmethod
    def _native(self) -> Any:
        """An unfitted model of the same problem, with the default `tol`."""

    def _keeps_single(self) -> bool:
        """Whether float32 X gives float32 attributes."""
        return True

    def _gap(self, promise: float) -> float:
        """The relative gap for `tol`. A looser one than the default does not loosen the fit."""
        default = inspect.signature(self._theirs).parameters["tol"].default
        return promise * (1.0 if self.tol is None else min(1.0, self.tol / default))

    def _configured(self, **params: Any) -> dict[str, Any]:
        """With the native parameters that all five have."""
        seed = 0 if self.random_state is None else self.random_state
        params |= {
            "fit_intercept": self.fit_intercept,
            "max_iter": max(1000, self.max_iter),
            "device": self.device,
        }
        return params | {"random_state": seed, "verbose": bool(self.verbose)}

    def _fit_natively(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        start: Callable[[Targets], tuple[Any, Any] | None] = lambda _: None,
    ) -> Self:
        """`start` gives the coefficients (K, p) and the intercepts to start from, if any."""
        self._validate_params()
        targets, natives = self._targets(X, y, sample_weight), []
        first, problems = start(targets), targets.problems(self._weighs_rows_alike)
        least = _SINGLE_GAP * (self._keeps_single() and str(getattr(X, "dtype", "")).endswith("float32"))
        for number, (own, weights) in enumerate(problems):
            native = self._weighted(self._native(), weights, len(own))
            gap = self._gap(native.promise)
            native.tol = max(0.0 if _is_tiny(X, len(own)) or gap < _ROUND_OFF else gap, least)
            if first is not None:
                rows = slice(number, number + 1) if len(problems) > 1 else slice(None)
                native.coef_, native.intercept_, native.warm_start = first[0][rows], first[1][rows], True
            natives.append(native.fit(X, own, sample_weight=weights))
        return self._adopt(natives, targets.classes)

    def _targets(self, X: Any, y: Any, sample_weight: Any, classes: np.ndarray | None = None) -> Targets:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        class_weight = getattr(self, "class_weight", None)
        return read_targets(
            y, sample_weight, is_classifier(self), class_weight, classes, self._balances_by_weight
        )

    def _weighted(self, native: Any, weights: np.ndarray | None, n_rows: int) -> Any:
        """The native model, told of the weights where its objective depends on their sum."""
        return native

    def _adopt(self, natives: list[Any], classes: np.ndarray | None) -> Self:
        fitted = {name: vars(natives[0])[name] for name in _OF_THE_FIT if name in vars(natives[0])}
        if "dual_gap_" in fitted:
            fitted["dual_gap_"] = max(native.dual_gap_ for native in natives)
        intercept = np.concatenate([native._intercept for native in natives])
        is_single = self._keeps_single() and all(native._coef.dtype == np.float32 for native in natives)
        is_single = is_single and abs(intercept).max() < _SINGLE_INTERCEPT
        fitted |= {"intercept_": intercept.astype(np.float32 if is_single else float), "_natives": natives}
        fitted |= {"n_iter_": max(native.n_iter_ for native in natives)}
        fitted |= {} if classes is None else {"classes_": classes}
        for name in ("coef_", *_OF_THE_FIT):
            self.__dict__.pop(name, None)
        self.__dict__.update(fitted)
        if isinstance(natives[0]._coef, np.ndarray):
            _ = self.coef_
        return self

    def _dense_coefficients(self) -> tuple[np.ndarray, np.ndarray]:
        """As they now stand, (K, p) and (K,)."""
        coef = np.atleast_2d(self.coef_.toarray() if scipy.sparse.issparse(self.coef_) else self.coef_)
        return coef, np.zeros(len(coef)) + self.intercept_

    def _delegated(self, name: str, *args: Any) -> Any:
        """A method of a native model that has these attributes, which users may have set."""
        check_is_fitted(self)
        if (
            scipy.sparse.issparse(vars(self).get("coef_"))
            and self.coef_.ndim == 2
            and self.coef_.shape[0] > 1
        ):
            theirs: Any = object.__new__(self._theirs)  # whose products keep them sparse
            vars(theirs).update(vars(self))
            return getattr(theirs, name)(*args)
        native, natives = self._native(), vars(self).get("_natives", ())
        own = {name: vars(self)[name] for name in ("feature_names_in_",) if name in vars(self)}
        own["_coef"] = (
            natives[0]._coef
            if len(natives) == 1 and "coef_" not in vars(self)
            else self._dense_coefficients()[0]
        )
        own |= {
            "_intercept": np.atleast_1d(self.intercept_).astype(float),
            "_classes": vars(self).get("classes_"),
        }
        own["_scores_in_single"] = self._keeps_single() and all(other._scores_in_single for other in natives)
        vars(native).update(own)
        return getattr(native, name)(*args)


class ClassifierTranslation(Translation):
    def decision_function(self, X: Any) -> Any:
        """The score of each row: `(n,)` for two classes, and else `(n, K)`."""
        return self._delegated("decision_function", X)


def _is_tiny(X: Any, n_rows: int) -> bool:
    shape: tuple[int, ...] = np.shape(X[:1]) if isinstance(X, list) else getattr(X, "shape", ())
    return len(shape) == 2 and bool(n_rows * shape[1] <= _TINY_ENTRIES)
