"""The solvers, written once against the Array API. They know nothing of estimators or scikit-learn."""
