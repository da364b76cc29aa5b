import inspect
import pickle

import numpy as np
import pytest
import scipy.sparse
import sklearn.linear_model
import sklearn.svm
from sklearn.base import clone, is_classifier
from sklearn.datasets import load_breast_cancer
from sklearn.utils import estimator_checks
from support import blobs, host

import seraplot as sp
from seraplot import sklearn as door

KINDS = [getattr(door, name) for name in door.__all__]
STREAMING = [door.SGDClassifier, door.SGDRegressor]


def theirs(kind):
    return getattr(sklearn.svm if kind.__name__.startswith("Linear") else sklearn.linear_model, kind.__name__)


def data(kind, classes=2, n=240):
    X, y = blobs(n, 6, classes, 0.8)
    X = X - X.mean(axis=0)
    return X, y if is_classifier(kind()) else X @ np.arange(6) / 5 + np.sin(np.arange(n))


def expected_failures(model):
    checks = [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")]
    reason = "as in scikit-learn, SGD divides by the number of rows, so a weight is not a repeated row"
    return dict.fromkeys(checks, reason) if isinstance(model, door.SGDRegressor) else {}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@estimator_checks.parametrize_with_checks(
    [kind() for kind in KINDS], expected_failed_checks=expected_failures
)
def test_conformance(estimator, check):
    check(estimator)


@pytest.mark.parametrize("kind", KINDS)
def test_parameters_and_methods_are_scikit_learns(kind):
    assert kind().get_params() == theirs(kind)().get_params() | {"device": "auto"}
    assert list(inspect.signature(kind).parameters)[:-1] == list(inspect.signature(theirs(kind)).parameters)
    for name in {"fit", "partial_fit"} & set(dir(theirs(kind))):
        own, other = (inspect.signature(getattr(owner, name)) for owner in (kind, theirs(kind)))
        assert list(own.parameters) == list(other.parameters)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("fit_intercept", [False, True])
@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("kind", KINDS)
def test_attributes_have_scikit_learns_shapes(kind, classes, fit_intercept, dtype):
    X, y = data(kind, classes)
    own, other = (make(fit_intercept=fit_intercept).fit(X.astype(dtype), y) for make in (kind, theirs(kind)))
    for name in (name for name in vars(other) if name.endswith("_") and name[0] != "_"):
        assert np.shape(getattr(own, name)) == np.shape(getattr(other, name)), name
    assert own.coef_.dtype == other.coef_.dtype
    assert own.predict(X).shape == other.predict(X).shape


TIGHT = {"tol": 1e-8, "max_iter": 100_000}
# LIBLINEAR's intercept is all but free at this scaling.
FREE = TIGHT | {"intercept_scaling": 1e3, "dual": False}
WEIGHTS = {0: 3.0, 1: 0.5}


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    ("kind", "params"),
    [
        (door.LinearSVC, FREE | {"C": 0.1}),
        (door.LinearSVC, FREE | {"class_weight": WEIGHTS}),
        (door.LinearSVC, FREE | {"class_weight": "balanced"}),
        (door.LinearSVC, TIGHT | {"penalty": "l1", "C": 0.05, "fit_intercept": False}),
        (door.LinearSVC, TIGHT | {"loss": "hinge", "C": 0.1, "fit_intercept": False}),
        (door.LinearSVR, TIGHT | {"C": 0.1, "epsilon": 0.2, "fit_intercept": False}),
        (door.LinearSVR, FREE | {"loss": "squared_epsilon_insensitive"}),
        (door.LogisticRegression, TIGHT | {"C": 0.3, "class_weight": WEIGHTS}),
        (door.LogisticRegression, TIGHT | {"class_weight": "balanced"}),
        (door.LogisticRegression, TIGHT | {"C": 0.1, "l1_ratio": 0.5, "solver": "saga"}),
    ],
)
def test_the_optimum_is_scikit_learns(kind, params, classes):
    X, y = data(kind, classes)
    weights = np.random.default_rng(0).uniform(0.2, 3, len(y))
    own, other = (make(**params).fit(X, y, weights) for make in (kind, theirs(kind)))
    np.testing.assert_allclose(own.coef_, other.coef_, atol=2e-3)
    np.testing.assert_allclose(own.intercept_, other.intercept_, atol=2e-3)


@pytest.mark.parametrize(
    ("kind", "params"),
    [
        (door.SGDClassifier, {"loss": "log_loss", "class_weight": WEIGHTS}),
        (door.SGDClassifier, {"loss": "modified_huber", "class_weight": "balanced"}),
        (door.SGDClassifier, {"loss": "squared_error"}),
        (door.SGDClassifier, {"loss": "huber", "epsilon": 0.7}),
        (door.SGDRegressor, {"loss": "squared_epsilon_insensitive"}),
        (door.SGDRegressor, {"penalty": "elasticnet"}),
    ],
)
def test_the_optimum_is_where_scikit_learns_sgd_heads(kind, params):
    X, y = data(kind, 3)
    weights = np.random.default_rng(0).uniform(0.2, 3, len(y))
    slow = {"tol": None, "max_iter": 3000, "learning_rate": "invscaling", "eta0": 3e-3, "power_t": 0.4}
    own = kind(alpha=0.3, tol=1e-8, **params).fit(X, y, sample_weight=weights)
    other = theirs(kind)(alpha=0.3, random_state=0, **slow, **params).fit(X, y, sample_weight=weights)
    np.testing.assert_allclose(own.coef_, other.coef_, atol=0.01)


@pytest.mark.parametrize("kind", KINDS)
def test_a_loose_tol_and_few_iterations_change_nothing(kind):
    X, y = data(kind)
    np.testing.assert_array_equal(kind(tol=0.5, max_iter=1).fit(X, y).coef_, kind().fit(X, y).coef_)


def test_a_class_without_weight_is_kept():
    X, y = data(door.LinearSVC, 3)
    model = door.LinearSVC().fit(X, y, 1.0 * (y != 1))
    assert model.classes_.tolist() == [0, 1, 2] and set(model.predict(X)) == {0, 2}


def test_what_is_lacking_is_named_with_an_alternative():
    X, y = data(door.LinearSVC, 3)
    with pytest.raises(ValueError, match="crammer_singer.*LogisticRegression"):
        door.LinearSVC(multi_class="crammer_singer").fit(X, y)
    with pytest.raises(ValueError, match="perceptron.*hinge"):
        door.SGDClassifier(loss="perceptron").fit(X, y)


@pytest.mark.parametrize("kind", KINDS[:1] + KINDS[2:])
def test_sparsify_and_edited_coefficients_are_predicted_with(kind):
    X, y = data(kind, 3)
    model = kind().fit(X, y)
    model.coef_[..., :3] = 0.0
    scores = getattr(model, "decision_function", model.predict)
    expected = X @ model.coef_.T + model.intercept_
    np.testing.assert_allclose(scores(X), expected)
    assert scipy.sparse.issparse(model.sparsify().coef_)
    np.testing.assert_allclose(scores(scipy.sparse.csr_array(X)), expected)
    np.testing.assert_allclose(getattr(model.densify(), scores.__name__)(X), expected)


@pytest.mark.parametrize("kind", STREAMING)
def test_a_start_at_the_optimum_is_kept(kind):
    X, y = data(kind, 3)
    best = kind(alpha=0.1, tol=1e-10).fit(X, y)
    model = kind(alpha=0.1).fit(X, y, best.coef_, best.intercept_)
    np.testing.assert_allclose(model.coef_, best.coef_, atol=1e-4)


@pytest.mark.parametrize("kind", STREAMING)
def test_a_stream_is_the_native_one_through_reads_and_pickles(kind):
    X, y = data(kind, 3)
    own, native = kind(), getattr(sp, kind.__name__)(eta0=1.0)
    for rows in np.split(np.arange(len(y)), 6):
        for model in (own, native):
            model.partial_fit(X[rows], y[rows], *[[0, 1, 2]] * is_classifier(own))
        own = pickle.loads(pickle.dumps(own))
        np.testing.assert_allclose(own.coef_, native.coef_, atol=1e-12)
    assert own.t_ == len(y) + 1


@pytest.mark.parametrize("kind", KINDS)
def test_on_every_backend(kind, place):
    X, y = data(kind, 3)
    model, expected = kind().fit(place(X), place(y)), kind().fit(X, y)
    assert type(predicted := model.predict(place(X))) is type(place(X))
    assert np.mean(abs(host(predicted) - expected.predict(X))) < 0.03


@pytest.mark.parametrize("kind", KINDS)
def test_frames_keep_their_names_and_export(kind):
    X, y = load_breast_cancer(return_X_y=True, as_frame=True)
    y = y.map({0: "no", 1: "yes"}) if is_classifier(kind()) else y
    model = clone(kind()).fit(X, y)
    exported = model.to_sklearn()
    assert type(exported) is theirs(kind) and b"seraplot" not in pickle.dumps(exported)
    assert exported.score(X, y) == pytest.approx(model.score(X, y))
    with pytest.raises(ValueError, match="feature names"):
        model.predict(X[X.columns[::-1]])


@pytest.mark.parametrize("name", ["dual", "n_jobs", "learning_rate", "intercept_scaling", "solver"])
@pytest.mark.parametrize("kind", [sp.LinearSVC, sp.LinearSVR, sp.SGDClassifier, sp.SGDRegressor])
def test_native_classes_say_what_to_use_instead(kind, name):
    with pytest.raises(TypeError, match=f"{name}.*seraplot.sklearn"):
        kind(**{name: 1})
    with pytest.raises(ValueError, match=f"{name}.*seraplot.sklearn"):
        kind().set_params(**{name: 1})
