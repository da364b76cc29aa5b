"""A fitted model as arrays and JSON, and back."""

from typing import Any

import numpy as np

from seraplot.estimators import streams
from seraplot.estimators.stream_coefficients import as_array
from seraplot.persistence import values
from seraplot.persistence.files import Record

_PLAIN_ATTRIBUTES = (
    "n_iter_",
    "device_",
    "history_",
    "C_",
    "dual_gap_",
    "t_",
    "_posed",
    "_scores_in_single",
    "_is_multilabel",
)


def described(model: Any) -> dict[str, Any]:
    """Its class and its parameters. A subclass is saved as its seraplot base."""
    kind = next(base for base in type(model).__mro__ if base.__module__.startswith("seraplot."))
    return {
        "estimator": kind.__name__,
        "params": {name: values.encode(getattr(model, name)) for name in kind().get_params()},
    }


def to_record(model: Any, fitted: dict[str, Any]) -> Record:
    """The parameters of `model` with the `fitted` attributes."""
    arrays, classes = (
        {"coef": as_array(fitted["_coef"]), "intercept": fitted["_intercept"]},
        fitted.get("_classes"),
    )
    document = described(model) | {
        "attributes": {name: values.encode(fitted[name]) for name in _PLAIN_ATTRIBUTES if name in fitted},
    }
    if "feature_names_in_" in fitted:
        document["feature_names"] = fitted["feature_names_in_"].tolist()
    if classes is not None and classes.dtype.hasobject:
        document |= {"classes": values.encode(classes.tolist()), "classes_dtype": classes.dtype.kind}
    elif classes is not None:
        arrays["classes"] = classes
    stream = streams.stream_record(fitted["_stream"]) if fitted.get("_stream") else Record({}, {})
    return Record(document | stream.document, arrays | stream.arrays)


def from_record(kind: type, record: Record) -> Any:
    document, arrays = record.document, record.arrays
    model = kind(**{name: values.decode(value) for name, value in document["params"].items()})
    coef, intercept, classes = arrays["coef"], arrays["intercept"], arrays.get("classes")
    if "classes" in document:
        classes = np.fromiter(values.decode(document["classes"]), object).astype(document["classes_dtype"])
    (n_outputs, n_columns), n_classes = coef.shape, 0 if classes is None else len(classes)
    if intercept.shape != (n_outputs,) or n_classes != max(2, n_outputs) * model._classifies:
        raise ValueError("the coefficients, intercepts and classes do not match")
    if not all(array.dtype.kind == "f" and np.isfinite(array).all() for array in (coef, intercept)):
        raise ValueError("the coefficients are not all finite numbers")
    fitted = {
        name: values.decode(value)
        for name, value in document["attributes"].items()
        if name in _PLAIN_ATTRIBUTES
    }
    fitted |= {"_coef": coef, "_intercept": intercept, "_classes": classes, "n_features_in_": n_columns}
    if "feature_names" in document:
        fitted["feature_names_in_"] = np.array(document["feature_names"], object).reshape(n_columns)
    if "stream" in document:
        fitted["_stream"] = stream = streams.read_stream(record)
        if stream.shape != coef.shape:
            raise ValueError("the coefficients and the stream do not match")
    vars(model).update(fitted)
    return model
