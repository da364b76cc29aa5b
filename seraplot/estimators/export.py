"""A fitted model as the nearest of scikit-learn's estimators that predicts the same."""

import math
from typing import Any

import numpy as np
from sklearn import linear_model, svm
from sklearn.base import clone
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import LabelBinarizer

from seraplot.estimators.stream_coefficients import as_array


def exported(model: Any) -> Any:
    scorer = model._complete_scorer()
    coef, intercept = as_array(scorer.coef).astype(float), scorer.intercept.astype(float)
    of_columns = {"n_features_in_": coef.shape[1]}
    if hasattr(model, "feature_names_in_"):
        of_columns["feature_names_in_"] = model.feature_names_in_.copy()
    if not model._is_multilabel:
        return _fitted(_unfitted(model, len(coef)), model, coef, intercept, model._classes, of_columns)
    # skl2onnx cuts a label's output at 0.5, which suits a probability and not a margin.
    of_label = _unfitted(model, 1) if hasattr(model, "predict_proba") else linear_model.LogisticRegression()
    whole = OneVsRestClassifier(of_label)
    whole.label_binarizer_ = LabelBinarizer(sparse_output=True).fit(np.eye(2, len(coef), dtype=int))
    whole.classes_ = whole.label_binarizer_.classes_
    whole.estimators_ = [
        _fitted(clone(of_label), model, coef[k : k + 1], intercept[k : k + 1], np.arange(2), of_columns)
        for k in range(len(coef))
    ]
    vars(whole).update(of_columns)
    return whole


def _fitted(
    theirs: Any, model: Any, coef: np.ndarray, intercept: np.ndarray, classes: Any, of_columns: dict[str, Any]
) -> Any:
    n_iter = getattr(model, "n_iter_", 0)
    theirs.coef_ = coef if model._classifies or len(coef) > 1 else coef[0]
    theirs.intercept_ = intercept[0] if isinstance(theirs, linear_model.QuantileRegressor) else intercept
    if model._classifies:
        theirs.classes_ = classes.copy()
    if isinstance(theirs, linear_model.SGDClassifier | linear_model.SGDRegressor):
        theirs.t_ = 1.0 + getattr(model, "t_", 0)
    theirs.n_iter_ = (
        np.array([n_iter], np.int32) if isinstance(theirs, linear_model.LogisticRegression) else n_iter
    )
    vars(theirs).update(of_columns)
    return theirs


def _unfitted(model: Any, n_outputs: int) -> Any:
    """With the parameters of the problem, as far as the class has them."""
    shared = {"fit_intercept": model.fit_intercept}
    if not model._classifies and n_outputs > 1:
        return linear_model.LinearRegression(**shared)
    if model.loss == "quantile":
        return linear_model.QuantileRegressor(quantile=model.quantile, alpha=_l1_alpha(model), **shared)
    shared |= {"class_weight": model.class_weight} if model._classifies else {"epsilon": model.epsilon}
    if hasattr(model, "c"):
        if not model._classifies:
            return svm.LinearSVR(C=model.c, loss=model.loss, **shared)
        return svm.LinearSVC("l1" if model.penalty == "l1" else "l2", model.loss, C=model.c, **shared)
    if model._is_multinomial():
        penalty, n_rows = model._penalty(), getattr(model, "t_", 1) / getattr(model, "n_iter_", 1)
        C = 1 / (penalty.strength * n_rows) if penalty.strength else math.inf
        ratio = penalty.threshold / penalty.strength if penalty.strength else 0.0
        return linear_model.LogisticRegression(
            C=C, l1_ratio=ratio, solver="saga" if ratio else "lbfgs", **shared
        )
    kind = linear_model.SGDClassifier if model._classifies else linear_model.SGDRegressor
    return kind(model.loss, penalty=model.penalty, alpha=model.alpha, l1_ratio=model.l1_ratio, **shared)


def _l1_alpha(model: Any) -> float:
    return 0.0 if hasattr(model, "c") else model._penalty().threshold
