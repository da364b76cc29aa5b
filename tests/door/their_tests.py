"""A pytest plugin that runs scikit-learn's own tests, from the installed package, on `seraplot.sklearn`."""

import inspect
import re

import pytest
import sklearn.linear_model
import sklearn.svm
from their_failures import FAILURES

import seraplot.sklearn

OURS = re.compile(rf"\b(?:{'|'.join(seraplot.sklearn.__all__)})\b")


def pytest_configure():
    for module in (sklearn.linear_model, sklearn.linear_model._logistic, sklearn.svm):
        vars(module).update(
            {name: getattr(seraplot.sklearn, name) for name in vars(module) if OURS.fullmatch(name)}
        )


def pytest_collection_modifyitems(items):
    """Keeps those that name one of the classes, in their source or their id."""
    items[:] = [
        item
        for item in items
        if OURS.search(inspect.getsource(item.function) + item.name.replace("Sparse", ""))
    ]
    items[:] = [
        item for item in items if not re.search(r"OneClass|Perceptron|LogisticRegressionCV", item.name)
    ]
    for item in items:
        for reason, patterns in FAILURES.items():
            if any(re.fullmatch(rf"test_{pattern}(\[.*)?", item.name) for pattern in patterns):
                item.add_marker(pytest.mark.xfail(reason=reason))
