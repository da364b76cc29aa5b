"""Opening a saved model."""

import os
from pathlib import Path

from seraplot.estimators import records
from seraplot.estimators.sgd import SGDClassifier, SGDRegressor
from seraplot.estimators.svm import LinearSVC, LinearSVR
from seraplot.persistence import files

Estimator = SGDClassifier | SGDRegressor | LinearSVC | LinearSVR
_KINDS: dict[str, type[Estimator]] = {
    kind.__name__: kind for kind in (SGDClassifier, SGDRegressor, LinearSVC, LinearSVR)
}


def load(path: str | os.PathLike[str]) -> Estimator:
    """Open what `model.save` wrote, or a checkpoint as the model trained so far.

    This runs no code from the file and needs no GPU. A file that is truncated, foreign, newer
    or too large is a `ValueError` that says which.
    """
    record = files.read(Path(path))
    with files.damage_reported(Path(path)):
        return records.from_record(_KINDS[record.document["estimator"]], record)
