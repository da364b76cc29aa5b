import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from support import columns_problem, problem, softmax

import seraplot as sp

MODELS = [
    sp.LinearSVC(),
    sp.LinearSVC(loss="squared_hinge", penalty="l1", fit_intercept=False),
    sp.LinearSVC(penalty="elasticnet"),
    sp.SGDClassifier(),
    sp.SGDClassifier("log_loss", penalty=None),
    sp.SGDClassifier("modified_huber", output_type="list"),
    softmax(),
    softmax(penalty="elasticnet"),
    sp.LinearSVR(),
    sp.LinearSVR(loss="quantile", quantile=0.8),
    sp.SGDRegressor(),
    sp.SGDRegressor("huber"),
    sp.SGDRegressor("quantile", penalty="l1"),
]


def fitted(model, form):
    if form == "columns":
        if getattr(model, "multi_class", "") == "multinomial":
            pytest.skip("a softmax takes one column")
        X, y = columns_problem(type(model))
    else:
        X, y = problem(type(model), classes=2 if form == "two" else 4)
        y = np.array(list("dcba"))[y] if is_classifier(model) else y
    return clone(model), X, y


def assert_same_predictions(model, exported, X):
    assert b"seraplot" not in pickle.dumps(exported)
    for name in ("predict", "decision_function", "predict_proba"):
        if hasattr(model, name):
            own, other = np.asarray(getattr(model, name)(X)), getattr(exported, name)(X)
            assert own.shape == other.shape
            assert np.allclose(own, other, atol=1e-5) if own.dtype.kind == "f" else (own == other).all()


@pytest.mark.parametrize("form", ["two", "four", "columns"])
@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_predictions_labels_and_names_are_the_same(model, form):
    model, X, y = fitted(model, form)
    X = pd.DataFrame(X).add_prefix("x")
    exported = model.fit(X, y).to_sklearn()
    assert_same_predictions(model, exported, X)
    assert exported.feature_names_in_.tolist() == X.columns.tolist()
    assert exported.score(X, y) == pytest.approx(model.score(X, y))


def test_streams_searches_and_loaded_models_export(tmp_path):
    X, y = problem(sp.SGDClassifier, classes=3)
    stream = sp.SGDClassifier("log_loss").partial_fit(X, y, [0, 1, 2])
    stream.save(tmp_path / "model")
    for model in (stream, sp.load(tmp_path / "model"), sp.PathCV(softmax(), [0.1, 1e-3]).fit(X, y)):
        assert_same_predictions(model, model.to_sklearn(), X)


def test_an_export_is_a_copy():
    model = sp.LinearSVR()
    with pytest.raises(NotFittedError):
        model.to_sklearn()
    model.fit(*problem(sp.LinearSVR)).to_sklearn().coef_[:] = 0.0
    assert model.coef_.any()


def test_a_softmax_refits_to_the_same_model():
    X, y = problem(sp.SGDClassifier, classes=3)
    model = softmax(alpha=0.05, tol=1e-10).fit(X, y)
    np.testing.assert_allclose(clone(model.to_sklearn()).fit(X, y).coef_, model.coef_, atol=2e-3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("form", ["two", "four", "columns"])
@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_through_onnx(model, form):
    skl2onnx, runtime = pytest.importorskip("skl2onnx"), pytest.importorskip("onnxruntime")
    model, X, y = fitted(model, form)
    X = X.astype(np.float32)
    exported = model.fit(X, y).to_sklearn()
    options = {id(exported): {"zipmap": False}} if hasattr(exported, "predict_proba") else None
    graph = skl2onnx.to_onnx(exported, X[:1], options=options).SerializeToString()
    found, *more = runtime.InferenceSession(graph).run(None, {"X": X})
    expected = np.asarray(model.predict(X))
    if is_classifier(model):
        np.testing.assert_array_equal(found, expected)
    else:
        np.testing.assert_allclose(found.reshape(expected.shape), expected, atol=1e-4)
    if hasattr(model, "predict_proba"):
        np.testing.assert_allclose(more[0], model.predict_proba(X), atol=1e-4)
