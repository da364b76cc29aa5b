import numpy as np
import pytest
import sklearn
from sklearn.calibration import CalibratedClassifierCV
from sklearn.feature_selection import RFE
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks
from support import CLASSIFIERS, ESTIMATORS, REGRESSORS, problem

import seraplot as sp

WEIGHT_CHECKS = [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")]
WEIGHT_REASON = "asks for predictions equal to 1e-7, which is more than the default tol gives"


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@estimator_checks.parametrize_with_checks(
    [kind() for kind in ESTIMATORS] + [sp.SGDClassifier(loss="log_loss")],
    expected_failed_checks=lambda _: dict.fromkeys(WEIGHT_CHECKS, WEIGHT_REASON),
)
def test_conformance(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning"
)  # tol is below round-off on purpose
@pytest.mark.parametrize("name", WEIGHT_CHECKS)
@pytest.mark.parametrize("kind", ESTIMATORS)
def test_weight_equivalence_at_a_tight_tol(kind, name):
    getattr(estimator_checks, name)(kind.__name__, kind(tol=1e-15))


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_column_name_conformance(kind):
    estimator_checks.check_dataframe_column_names_consistency(kind.__name__, kind())


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_parallel_search_over_a_pipeline(kind):
    X, y = problem(kind)
    name, grid = ("c", [1e-7, 1.0]) if hasattr(kind(), "c") else ("alpha", [1e4, 1e-3])
    key = f"{kind.__name__.lower()}__{name}"
    search = GridSearchCV(make_pipeline(StandardScaler(), kind()), {key: grid}, n_jobs=2, cv=3).fit(X, y)
    assert search.best_params_ == {key: grid[1]}


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_feature_elimination(kind):
    X, y = problem(kind, n=1000, p=2, classes=3)
    X = np.column_stack([np.random.default_rng(1).normal(size=(len(X), 3)), X])
    assert RFE(kind(), n_features_to_select=2).fit(X, y).support_.tolist() == [False] * 3 + [True] * 2


@pytest.mark.parametrize("kind", CLASSIFIERS)
@pytest.mark.parametrize("classes", [2, 3])
def test_calibration(kind, classes):
    X, y = problem(kind, classes=classes)
    assert (CalibratedClassifierCV(kind()).fit(X, y).predict_proba(X).argmax(axis=1) == y).mean() > 0.7


@pytest.mark.parametrize("kind", REGRESSORS)
def test_several_outputs(kind):
    X, y = problem(kind)
    Y = np.column_stack([y, -y])
    assert MultiOutputRegressor(kind()).fit(X, Y).score(X, Y) > 0.6


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_weights_are_routed(kind):
    X, y = problem(kind)
    weights, rows = np.linspace(0.1, 5, len(y)), np.arange(len(y))
    with sklearn.config_context(enable_metadata_routing=True):
        model = kind().set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
        result = cross_validate(model, X, y, params={"sample_weight": weights}, cv=[(rows, rows)])
    assert result["test_score"][0] == kind().fit(X, y, sample_weight=weights).score(X, y, weights)
