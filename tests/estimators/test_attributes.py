"""Attributes that users set by hand."""

import inspect
import pickle

import numpy as np
import pytest
import scipy.sparse
from sklearn.exceptions import NotFittedError
from support import CLASSIFIERS, ESTIMATORS, SGDS, SVMS, assert_same_objective, objective, problem

import seraplot as sp


@pytest.mark.parametrize(
    ("kind", "name", "message"),
    [(kind, "C", "lower case") for kind in SVMS]
    + [(sp.LinearSVC, "quantile", "no parameter 'quantile'"), (sp.SGDClassifier, "c", "no parameter 'c'")]
    + [(sp.LinearSVR, "alpha", "no parameter 'alpha'"), (sp.SGDRegressor, "class_weight", "no parameter")],
)
def test_parameter_of_another_model_is_not_ignored(kind, name, message):
    setattr(model := kind(), name, 0.01)
    with pytest.raises(ValueError, match=message):
        model.fit(*problem(kind))


def by_hand(kind, fitted, place, **settings):
    model = kind(**settings)
    model.coef_, model.intercept_ = place(fitted.coef_), place(np.asarray(fitted.intercept_))
    return model


@pytest.mark.parametrize("kind", ESTIMATORS)
@pytest.mark.parametrize("classes", [2, 3])
def test_coefficients_predict_and_save(kind, classes, place, tmp_path):
    X, y = problem(kind, classes=classes)
    model = by_hand(kind, fitted := kind().fit(X, y), place)
    if kind in CLASSIFIERS:
        with pytest.raises(NotFittedError, match="no classes_"):
            model.predict(X)
        model.classes_ = place(fitted.classes_)
    assert all(type(value) is np.ndarray for value in vars(model).values() if hasattr(value, "shape"))
    model.save(tmp_path / "model")
    for copy in (model, sp.load(tmp_path / "model")):
        np.testing.assert_array_equal(copy.predict(X), fitted.predict(X))
        assert copy.n_features_in_ == X.shape[1]


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_coefficients_start_a_warm_fit(kind, place):
    X, y = problem(kind, n=2000, classes=3)
    model = by_hand(kind, fitted := kind().fit(X, y), place, warm_start=True).fit(X, y)
    assert model.history_[0]["objective"] <= objective(fitted, X, y) * (1 + 1e-12)
    assert_same_objective(model, fitted, X, y)


@pytest.mark.parametrize("kind", SGDS)
def test_coefficients_start_a_stream(kind, place):
    X, y = problem(kind, n=2000, classes=3)
    model = by_hand(kind, fitted := kind().fit(X, y), place)
    model.partial_fit(X, y, **({"classes": [0, 1, 2]} if kind in CLASSIFIERS else {}))
    assert objective(model, X, y) <= 1.05 * objective(fitted, X, y)


def test_coefficients_are_copied_and_outdate_the_gap():
    X, y = problem(sp.LinearSVR)
    model, coef = sp.LinearSVR().fit(X, y), np.ones(6)
    model.coef_ = coef
    coef[0] = 5
    assert model.coef_[0] == 1 and not hasattr(model, "dual_gap_")
    model.coef_ = scipy.sparse.csr_array(np.eye(6)[:1])
    np.testing.assert_allclose(model.predict(X), X[:, 0] + model.intercept_)


def test_coefficients_that_do_not_fit_together():
    X, y = problem(sp.SGDClassifier, classes=3)
    model = sp.SGDClassifier(warm_start=True)
    for bad in ([np.nan], np.ones((1, 1, 6)), ["a"]):
        with pytest.raises(ValueError, match="coef_ must be finite numbers"):
            model.coef_ = bad
    model.coef_ = np.ones(6)
    with pytest.raises(ValueError, match="coef_ has 1 rows, but y needs 3"):
        model.fit(X, y)
    model.classes_ = [2, 1, 0]
    with pytest.raises(ValueError, match="needs 3 of each"):
        model.predict(X)
    model.coef_ = np.ones((3, 6))
    with pytest.raises(ValueError, match="must be sorted"):
        model.partial_fit(X, y)


@pytest.mark.parametrize("kind", ESTIMATORS)
@pytest.mark.parametrize("name", ["fit", "predict", "score", "save"])
def test_errors_name_the_public_class(kind, name):
    with pytest.raises(TypeError, match=rf"^{kind.__name__}\.{name}\(\) got an unexpected"):
        getattr(kind(), name)(unknown=1)
    method = getattr(kind, name)
    assert pickle.loads(pickle.dumps(method)) is method and inspect.getdoc(method)
