"""Linear SVMs and SGD that run on NumPy and CuPy."""

from seraplot.backend.devices import DeviceWarning
from seraplot.estimators.sgd import SGDClassifier, SGDRegressor
from seraplot.estimators.svm import LinearSVC, LinearSVR
from seraplot.loading import load
from seraplot.persistence.checkpoints import (
    checkpoint_dir,
    checkpoint_path,
    delete_checkpoint,
    list_checkpoints,
)
from seraplot.plotting import plot_convergence, plot_path
from seraplot.tuning.path_cv import PathCV

__version__ = "0.2.0"
__all__ = [
    "DeviceWarning",
    "LinearSVC",
    "LinearSVR",
    "PathCV",
    "SGDClassifier",
    "SGDRegressor",
    "checkpoint_dir",
    "checkpoint_path",
    "delete_checkpoint",
    "list_checkpoints",
    "load",
    "plot_convergence",
    "plot_path",
]
