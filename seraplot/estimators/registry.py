"""The four models, by the names that files give them."""

from seraplot.estimators.sgd import SGDClassifier, SGDRegressor
from seraplot.estimators.svm import LinearSVC, LinearSVR

Estimator = SGDClassifier | SGDRegressor | LinearSVC | LinearSVR
KINDS: dict[str, type[Estimator]] = {
    kind.__name__: kind for kind in (SGDClassifier, SGDRegressor, LinearSVC, LinearSVR)
}
