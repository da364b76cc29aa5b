import numpy as np
import pytest
from scipy.special import expit
from sklearn.utils.class_weight import compute_sample_weight
from support import CLASSIFIERS, ESTIMATORS, SGDS, SVM_LOSSES, assert_same_objective, host, problem

import seraplot as sp


@pytest.mark.parametrize("kind", CLASSIFIERS)
@pytest.mark.parametrize("class_weight", ["balanced", {0: 5.0, 2: 0.5}])
def test_class_weight_is_a_row_weight(kind, class_weight, place):
    X, y = problem(kind, classes=3)
    weights = compute_sample_weight(class_weight, y)
    model = kind(class_weight=class_weight).fit(place(X), place(y))
    assert_same_objective(model, kind().fit(X, y, sample_weight=weights), X, y, weights)


@pytest.mark.parametrize("loss", ["log_loss", "modified_huber"])
@pytest.mark.parametrize("classes", [2, 3])
def test_probabilities(loss, classes, place):
    X, y = problem(sp.SGDClassifier, classes=classes)
    model = sp.SGDClassifier(loss=loss).fit(X, y)
    scores = model.decision_function(X)
    scores = np.column_stack([-scores, scores]) if classes == 2 else scores
    expected = expit(scores) if loss == "log_loss" else np.clip(scores, -1, 1) + 1 + 1e-300
    expected /= expected.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(host(model.predict_proba(place(X))), expected, atol=1e-12)
    np.testing.assert_allclose(np.exp(host(model.predict_log_proba(place(X)))), expected, atol=1e-12)
    model.intercept_ = model.intercept_ - 1e4
    np.testing.assert_allclose(host(model.predict_proba(place(X))).sum(axis=1), 1)
    assert loss != "log_loss" or np.isfinite(host(model.predict_log_proba(place(X)))).all()


def test_other_losses_have_no_probabilities():
    assert not hasattr(sp.SGDClassifier(), "predict_proba")


@pytest.mark.parametrize(("kind", "loss"), SVM_LOSSES)
@pytest.mark.parametrize(("n", "p", "density"), [(300, 6, 1), (20_000, 10, 1), (800, 2000, 0.02)])
def test_warm_path_reaches_each_optimum(kind, loss, n, p, density, place_sparse):
    X, y = problem(kind, n, p, density=density)
    given, model = X if density == 1 else place_sparse(X), kind(loss=loss, warm_start=True)
    for c in (0.01, 0.03, 1.0, 0.1):
        assert_same_objective(model.set_params(c=c).fit(given, y), kind(loss=loss, c=c).fit(given, y), X, y)


@pytest.mark.parametrize("kind", SGDS)
def test_warm_sgd_starts_from_the_last_fit(kind, place):
    X, y = problem(kind, n=2000)
    model = kind(warm_start=True, tol=1e-6).fit(place(X + 1e5), y)
    last = model.history_[-1]["objective"]
    assert model.set_params(max_iter=1, tol=None).fit(place(X + 1e5), y).history_[0]["objective"] <= last * (
        1 + 1e-9
    )


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_warm_start_on_other_data(kind):
    X, y = problem(kind)
    model = kind(warm_start=True).fit(1e-3 * X[::-1], y)
    assert_same_objective(model.fit(1e3 * X, y), kind().fit(1e3 * X, y), 1e3 * X, y)
    with pytest.raises(ValueError, match="expecting 6 features"):
        model.fit(X[:, :3], y)
    if kind in CLASSIFIERS:
        with pytest.raises(ValueError, match="classes of the last fit"):
            model.fit(X, y + 1)


@pytest.mark.parametrize("kind", SGDS)
@pytest.mark.parametrize("patience", [2, 4])
def test_early_stopping(kind, patience, place):
    X, y = problem(kind, n=2000, classes=3)
    settings = {"n_iter_no_change": patience, "validation_fraction": 0.3, "precondition": False, "tol": 1e-9}
    model = kind(early_stopping=True, **settings).fit(place(X), y)
    scores = [entry["validation_score"] for entry in model.history_]
    assert patience < model.n_iter_ < 100
    assert max(scores[-patience:]) <= max(scores[:-patience]) == scores[-patience - 1]
    assert scores[-1] == pytest.approx(model.score(X, y), abs=0.05)


def test_held_out_rows_are_not_trained_on():
    X, y = np.eye(200), np.arange(200) % 2
    model = sp.SGDClassifier(early_stopping=True, validation_fraction=0.25).fit(X, y)
    assert (abs(model.coef_) < 1e-6).sum() == pytest.approx(50, abs=3)


def test_early_stopping_trains_on_a_class_of_one_row():
    X, y = np.eye(30), np.minimum(np.arange(30), 10)
    for seed in range(5):
        model = sp.SGDClassifier(early_stopping=True, validation_fraction=0.5, random_state=seed).fit(X, y)
        assert model.predict(X[:10]).tolist() == list(range(10))


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_progress_bar_and_silence(kind, capsys):
    model = kind().fit(*problem(kind))
    assert capsys.readouterr() == ("", "")
    kind(verbose=True).fit(*problem(kind))
    shown = capsys.readouterr().err
    assert "objective=" in shown and "gap=" in shown and "100%" in shown
    times = [entry["time"] for entry in model.history_]
    assert times == sorted(times) and times[0] > 0


def test_plot():
    from matplotlib.figure import Figure

    data = problem(sp.LinearSVC)
    svm, sgd = sp.LinearSVC().fit(*data), sp.SGDClassifier().fit(*data)
    ax = sp.plot_convergence(svm, ax=Figure().subplots(), labels=[r"_$\bad{$"])
    assert ax.lines[0].get_ydata().tolist() == [entry["gap"] for entry in svm.history_]
    assert ax.get_legend().get_texts()[0].get_text() == r"_$\bad{$"
    ax.figure.draw_without_rendering()
    assert sp.plot_convergence(svm, sgd, ax=Figure().subplots()).get_ylabel() == "relative duality gap"
    sgd.partial_fit(*data)
    assert sp.plot_convergence(svm, sgd, ax=Figure().subplots()).get_ylabel() == "objective"
    with pytest.raises(ValueError, match="metric='gap'"):
        sp.plot_convergence(sgd, metric="gap")
