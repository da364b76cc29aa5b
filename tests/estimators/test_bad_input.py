"""Bad input gets an error that names the cause, and leaves a fitted model as it was."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from support import CLASSIFIERS, ESTIMATORS, problem

import seraplot as sp

X = problem(sp.LinearSVC, n=20, p=3)[0]
Y = np.arange(20) % 2


def spoiled(array, value, dtype=float):
    array = np.array(array, dtype)
    array[(7, 2)[: array.ndim]] = value
    return array


def assert_refused(model, message, *args, **kwargs):
    before = pickle.dumps(model)
    with pytest.raises((ValueError, TypeError), match=message):
        model.fit(*args, **kwargs)
    assert pickle.dumps(model) == before


@pytest.mark.parametrize("kind", ESTIMATORS)
@pytest.mark.parametrize(
    ("X_given", "y", "weights", "message"),
    [
        (spoiled(X, np.nan), Y, None, "X contains NaN at row 7, column 2"),
        (spoiled(X, -np.inf, np.float32), Y, None, "X contains infinity at row 7, column 2"),
        (scipy.sparse.csr_array(spoiled(X, np.nan)), Y, None, "NaN at row 7, column 2"),
        (
            pd.DataFrame(spoiled(X, np.nan), columns=list("abc")).convert_dtypes(),
            Y,
            None,
            "NaN at row 7, column 2",
        ),
        (np.ma.masked_equal(spoiled(X, 9), 9), Y, None, "NaN at row 7, column 2"),
        (spoiled(X, None, object), Y, None, "NaN at row 7, column 2"),
        (spoiled(X, 1e150), Y, None, "row 7, column 2, outside the supported range"),
        (X, spoiled(Y, np.nan), None, "y contains NaN at row 7"),
        (X, spoiled(Y, np.inf), None, "y contains infinity at row 7"),
        (X, spoiled(Y, None, object), None, "y contains .* at row 7"),
        (X, Y, spoiled(Y, np.nan), "sample_weight contains NaN at row 7"),
        (X, Y, spoiled(Y, -1), "negative, but is -1.0 at row 7"),
        (X, Y, 0 * Y, "All sample weights are zero"),
        (X[:0], Y[:0], None, "no rows"),
        (X[:, :0], Y, None, "no columns"),
        (X[:, 0], Y, None, "is 1D"),
        (X[None], Y, None, "is 3D"),
        ([[1, 2], [3]], [0, 1], None, "same length"),
        (X, Y[:5], None, "20 rows and 5 values"),
        (X, Y, Y[:5], "sample_weight have inconsistent"),
        (X, Y[:, None, None], None, "y should be a 1d array"),
        (X, None, None, "y is None"),
        (X.astype(str), Y, None, "text"),
        (spoiled(X, "tall", object), Y, None, "text 'tall' at row 7, column 2"),
        (pd.DataFrame({"a": Y, "city": "Oslo"}), Y, None, "city"),
        (pd.DataFrame({"a": Y, "day": pd.Timestamp("2020")}), Y, None, "column 'day'"),
        (pl.DataFrame({"a": Y, "day": Y}).cast({"day": pl.Date}), Y, None, "column 'day'"),
        (X, Y, 1e-310 * (Y + 1), "sample_weight sums to"),
        (X + 1j, Y, None, "omplex"),
        (X, Y + 1j, None, "omplex"),
    ],
)
def test_bad_data(kind, X_given, y, weights, message):
    assert_refused(kind().fit(X[:, :2], Y), message, X_given, y, sample_weight=weights)


@pytest.mark.parametrize("kind", CLASSIFIERS)
@pytest.mark.parametrize(
    ("y", "weights", "message"),
    [
        (0 * Y, None, "one class"),
        (Y, Y, "one class"),
        (Y + 0.5, None, "continuous"),
        (["a", 1] * 10, None, "one type"),
        (["a", "b", np.nan, "a"] * 5, None, "missing label .* row 2"),
        (pd.Series(["a", "b", None, "a"] * 5, dtype="string"), None, "missing"),
    ],
)
def test_bad_labels(kind, y, weights, message):
    assert_refused(kind().fit(X, Y), message, X, y, sample_weight=weights)


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_every_parameter_is_checked_by_name(kind):
    for name in kind().get_params():
        for value in ("nonsense", -1, np.nan, [1]):
            assert_refused(kind().fit(X, Y).set_params(**{name: value}), f"'{name}' parameter", X, Y)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (sp.SGDClassifier(loss="log"), "'hinge', 'squared_hinge', 'log_loss', 'modified_huber'"),
        (sp.LinearSVC(c=0), "positive"),
        (sp.LinearSVC(tol=None), "a number from 0"),
        (sp.SGDRegressor(loss="huber", epsilon=0), "epsilon"),
        (sp.SGDRegressor(early_stopping=True, validation_fraction=1e-9), "validation_fraction"),
        (sp.LinearSVC(class_weight={5: 2.0}), r"class_weight names \[5\]"),
        (sp.LinearSVC(class_weight={0: 0.0}), "one class"),
    ],
)
def test_unsupported_settings(model, message):
    assert_refused(model, message, X, Y)


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_model_too_large_for_memory(kind):
    assert_refused(kind(), "too large for memory.*GiB", scipy.sparse.csr_array((20, 10**13)), Y)


@pytest.mark.parametrize("kind", ESTIMATORS)
@pytest.mark.parametrize("n", [20, 200_000])
@pytest.mark.parametrize("order", ["C", "F"])
def test_predict_refuses_nan_even_under_a_zero_coefficient(kind, n, order, place):
    model = kind().fit(X * [1, 1, 0], Y)
    with pytest.raises(ValueError, match="NaN at row 7, column 2"):
        model.predict(place(np.asarray(spoiled(np.ones((n, 3)), np.nan), order=order)))
    with pytest.raises(ValueError, match="has 2 features.*expecting 3"):
        model.predict(place(X[:, :2]))
