"""scikit-learn's linear models with seraplot's solvers. Changing the import is the only edit."""

from seraplot.sklearn.logistic import LogisticRegression
from seraplot.sklearn.sgd import SGDClassifier, SGDRegressor
from seraplot.sklearn.svm import LinearSVC, LinearSVR

__all__ = ["LinearSVC", "LinearSVR", "LogisticRegression", "SGDClassifier", "SGDRegressor"]
