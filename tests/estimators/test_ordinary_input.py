"""Input as users have it gives the result of clean input."""

import enum

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from sklearn.exceptions import DataConversionWarning
from support import CLASSIFIERS, ESTIMATORS, REGRESSORS, assert_same_objective, objective, problem, promise

import seraplot as sp
from seraplot.inputs.features import read_features


def read_only(X):
    X = X.copy()
    X.flags.writeable = False
    return X


def wide_indices(X):
    X = scipy.sparse.csr_array(X)
    X.indices, X.indptr = X.indices.astype(np.int64), X.indptr.astype(np.int64)
    return X


def unsorted_duplicates(X):
    n, p = X.shape
    columns = np.tile(np.arange(p)[::-1], 2 * n)
    return scipy.sparse.csr_matrix(
        (np.tile(X[:, ::-1] / 2, 2).ravel(), columns, 2 * p * np.arange(n + 1)), X.shape
    )


FORMS = {
    "lists": np.ndarray.tolist,
    "integers": lambda X: X.astype(np.int8),
    "booleans": lambda X: X.astype(bool),
    "float16": lambda X: X.astype(np.float16),
    "long double": lambda X: X.astype(np.longdouble),
    "big-endian": lambda X: X.astype(">f8"),
    "objects": lambda X: X.astype(object),
    "masked": np.ma.masked_invalid,
    "fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    "reversed": lambda X: X[::-1].copy()[::-1],
    "read-only": read_only,
    "pandas": pd.DataFrame,
    "pandas mixed": lambda X: pd.DataFrame(X).astype(
        {0: "Int64", 1: bool, 2: "Float32", 3: "boolean", 4: "category"}
    ),
    "pandas sparse": lambda X: pd.DataFrame(X).astype(pd.SparseDtype(float, 0)),
    "polars": lambda X: pl.DataFrame(X).with_columns(pl.nth(0).cast(pl.Boolean), pl.nth(1).cast(pl.Int32)),
    "csc": scipy.sparse.csc_array,
    "coo": scipy.sparse.coo_matrix,
    "lil": scipy.sparse.lil_array,
    "sparse booleans": lambda X: scipy.sparse.csr_array(X.astype(bool)),
    "int64 indices": wide_indices,
    "unsorted duplicates": unsorted_duplicates,
}


@pytest.mark.parametrize("kind", ESTIMATORS)
@pytest.mark.parametrize("form", FORMS)
def test_forms_of_x(kind, form):
    X, y = problem(kind)
    X = (X > 0).astype(float)
    given = FORMS[form](X)
    before = [part.copy() for part in (given.data, given.indices)] if hasattr(given, "indices") else None
    model = kind().fit(given, y)
    assert_same_objective(model, kind().fit(X, y), X, y)
    scores = model.decision_function(given) if kind in CLASSIFIERS else model.predict(given)
    np.testing.assert_allclose(scores, X @ model.coef_ + model.intercept_, atol=1e-5)
    if before:
        np.testing.assert_array_equal([given.data, given.indices], before)


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_forms_of_y(kind):
    X, y = problem(kind)
    expected = kind().fit(X, y).coef_
    forms = [
        y.tolist(),
        pd.Series(y, index=np.arange(len(y))[::-1]),
        pl.Series(y),
        pd.Series(y).convert_dtypes(),
    ]
    if kind in CLASSIFIERS:
        names = np.array(["no", "yes"])[y]
        forms += [
            pd.Categorical(names, ["yes", "unused", "no"]),
            pd.Series(names, dtype="string"),
            pl.Series(names, dtype=pl.Categorical),
        ]
    for form in forms:
        np.testing.assert_array_equal(kind().fit(X, form).coef_, expected)
    for column in (y[:, None], pd.DataFrame({"y": y})):
        with pytest.warns(DataConversionWarning):
            np.testing.assert_array_equal(kind().fit(X, column).coef_, expected)


@pytest.mark.parametrize("kind", ESTIMATORS)
@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_column_names_are_kept_and_checked(kind, frame):
    X, y = problem(kind, p=2)
    model = kind().fit(frame({"a": X[:, 0], "b": X[:, 1]}), y)
    assert model.feature_names_in_.tolist() == ["a", "b"]
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame({"b": X[:, 1], "a": X[:, 0]}))
    assert not hasattr(model.fit(X, y), "feature_names_in_")


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_caller_arrays_are_unchanged(kind):
    X, y = problem(kind, n=5000)
    model = kind().fit(read_only(X + 1e6), read_only(y), sample_weight=read_only(np.linspace(0, 1, len(y))))
    assert model.score(read_only(X + 1e6), y) > 0.7


@pytest.mark.parametrize("kind", ESTIMATORS)
@pytest.mark.parametrize("n", [40, 8000])
def test_weights_are_repeats(kind, n, place):
    X, y = problem(kind, n=n, p=3, classes=3)
    weights = np.random.default_rng(0).integers(0, 4, n)
    weighted = kind().fit(place(X), y, sample_weight=weights)
    assert_same_objective(weighted, kind().fit(X.repeat(weights, axis=0), y.repeat(weights)), X, y, weights)


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_class_without_weight_is_dropped(kind):
    X, y = problem(kind, classes=3)
    model, kept = kind().fit(X, y, sample_weight=y != 1), y != 1
    assert model.classes_.tolist() == [0, 2]
    assert_same_objective(model, kind().fit(X[kept], y[kept]), X[kept], y[kept])


def test_scale_of_sgd_weights_does_not_matter():
    X, y = problem(sp.SGDClassifier)
    heavy = sp.SGDClassifier().fit(X, y, sample_weight=np.full(len(y), 1e4))
    np.testing.assert_allclose(heavy.coef_, sp.SGDClassifier().fit(X, y).coef_, rtol=1e-6)


@pytest.mark.parametrize("kind", ESTIMATORS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_useless_columns_do_no_harm(kind, dtype, place):
    X, y = problem(kind)
    extra = [
        np.zeros(len(X)),
        np.full(len(X), 1.7e9),
        X[:, 0],
        1e6 * np.random.default_rng(1).normal(size=len(X)),
    ]
    padded = np.column_stack([X, *extra]).astype(dtype)
    model = kind().fit(place(padded), y)
    assert objective(model, padded, y) <= (1 + promise(model)) * objective(kind().fit(X, y), X, y)


@pytest.mark.parametrize("kind", ESTIMATORS)
@pytest.mark.parametrize("n", [300, 30_000])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("spread", [1e3, 3e7])
def test_timestamp_column(kind, n, form, spread):
    X, y = problem(kind, n=n)
    X[:, 0] *= spread
    moved = X + np.eye(6)[0] * 1.7e9
    model = kind().fit(form(moved), y)
    assert objective(model, moved, y) == pytest.approx(objective(kind().fit(X, y), X, y), rel=promise(model))


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_rare_classes(kind):
    X, y = problem(kind, n=50_000)
    rare = np.isin(np.arange(len(X)), np.argsort(X[:, 0])[-10:])
    assert kind(class_weight="balanced").fit(X, rare).predict(X[rare]).all()
    assert objective(model := kind().fit(X, rare), X, rare) < objective(
        model, X, rare, at=(np.zeros(6), -1.0)
    )
    y[17] = 2
    assert kind().fit(X, y).coef_.shape == (3, 6)


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_duplicated_rows_with_opposite_labels(kind):
    X = np.tile(problem(kind)[0], (2, 1))
    y = np.arange(len(X)) < len(X) // 2
    model = kind().fit(X, y)
    assert objective(model, X, y) <= (1 + promise(model)) * objective(model, X, y, at=(np.zeros(6), 0.0))


@pytest.mark.parametrize("kind", REGRESSORS)
@pytest.mark.parametrize("value", [0.0, 0.1, -3e12])
@pytest.mark.parametrize("n", [1, 300])
def test_constant_y(kind, value, n):
    X = problem(kind)[0][:n]
    np.testing.assert_allclose(kind().fit(X, np.full(n, value)).predict(X), value)


@pytest.mark.parametrize("kind", ESTIMATORS)
@pytest.mark.parametrize("X", [np.zeros((4, 3)), scipy.sparse.csr_array((4, 3000))])
def test_all_zero_x(kind, X):
    assert not kind().fit(X, [0, 1, 1, 1]).coef_.any()


def test_raw_units():
    x = np.arange(100, 1001, 100)[:, None]
    assert sp.SGDRegressor().fit(x, 2 * x[:, 0]).score(x, 2 * x[:, 0]) > 0.999


def test_no_penalty_on_separable_rows():
    for loss in ("hinge", "log_loss"):
        assert sp.SGDClassifier(loss=loss, alpha=0).fit([[-1], [1]], [0, 1]).predict(
            [[-1], [1]]
        ).tolist() == [0, 1]


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_tiny_magnitudes(kind):
    assert abs(kind().fit([[-1e-200], [1e-200]], [0, 1]).coef_[0]) < 1e-190


@pytest.mark.parametrize("kind", REGRESSORS)
def test_float32_beyond_the_range_of_its_squares(kind):
    X, y = problem(kind, n=20_000)
    X = (1e25 * X).astype(np.float32)
    strength = {"c": 1e-50} if kind is sp.LinearSVR else {"alpha": 1e46}
    assert kind(**strength).fit(X, y).score(X, y) > 0.7


def test_enum_labels_stay_apart():
    Pet = enum.Enum("Pet", {"cat1": "aaaa", "cat2": "bbbb", "dog": "cccc"}, type=str)
    assert sp.LinearSVC().fit(np.eye(3), list(Pet)).predict(np.eye(3)).tolist() == list(Pet)


def test_dates_in_nanoseconds_stay_dates():
    days = np.array(["2020-01-01", "2020-01-02"], "M8[ns]")
    model = sp.SGDClassifier(output_type="list").fit(np.eye(2), days, "run")
    assert model.predict(np.eye(2)) == model.classes_ == days.astype("M8[us]").tolist()
    with pytest.raises(ValueError, match="labels such as"):
        model.score(np.eye(2), [0, 1])


def test_sparse_frame_stays_sparse():
    frame = pd.DataFrame(np.eye(4)).astype(pd.SparseDtype(float, 0))
    assert read_features(frame).matrix.stored == 4


def test_numpy_scalars_as_parameters():
    model = sp.LinearSVC(c=np.float32(2), max_iter=np.int8(9), fit_intercept=np.True_)
    assert model.fit(*problem(sp.LinearSVC)).C_ == 2


@pytest.mark.parametrize(
    "form",
    [
        lambda X: pd.Series(list(X)),
        lambda X: pd.Series(list(X), index=np.arange(len(X))[::-1]).to_numpy(),
        lambda X: pd.Series(list(X), dtype=pd.ArrowDtype(pa.list_(pa.float32()))),
        lambda X: pl.Series(list(X), dtype=pl.List(pl.Float32)),
        lambda X: pl.Series(X),
        lambda X: pa.array(list(X)),
    ],
)
def test_column_of_vectors(form):
    X, y = problem(sp.LinearSVC)
    X = X.astype(np.float32)
    model, expected = sp.LinearSVC().fit(form(X), y), sp.LinearSVC().fit(X, y)
    np.testing.assert_array_equal(model.coef_, expected.coef_, strict=True)
    np.testing.assert_array_equal(model.predict(form(X)), expected.predict(X))


@pytest.mark.parametrize("cell", [None, np.nan, [1.0]])
@pytest.mark.parametrize("row", [0, 2])
def test_column_of_vectors_with_a_bad_cell(cell, row):
    cells = [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0], [7.0, 8.0]]
    cells[row] = cell
    with pytest.raises(ValueError, match=f"same length.*row {row} "):
        sp.LinearSVC().fit(pd.Series(cells), [0, 1, 0, 1])
