"""Opening a saved model."""

import os
from pathlib import Path
from typing import BinaryIO, cast

from seraplot.estimators import records
from seraplot.estimators.sgd import SGDClassifier, SGDRegressor
from seraplot.estimators.svm import LinearSVC, LinearSVR
from seraplot.persistence import files

Estimator = SGDClassifier | SGDRegressor | LinearSVC | LinearSVR
_KINDS: dict[str, type[Estimator]] = {
    kind.__name__: kind for kind in (SGDClassifier, SGDRegressor, LinearSVC, LinearSVR)
}


def load(path: str | os.PathLike[str] | BinaryIO) -> Estimator:
    """Open what `model.save` wrote, or a checkpoint as the model trained so far.

    An open binary file is read from where it stands to its end.
    This runs no code from the file and needs no GPU. A file that is truncated, foreign, newer
    or too large is a `ValueError` that says which.
    """
    is_open = hasattr(path, "read")
    name = str(getattr(path, "name", "The file") if is_open else path)
    record = files.read_from(cast(BinaryIO, path), name) if is_open else files.read(Path(cast(str, path)))
    with files.damage_reported(name):
        return records.from_record(_KINDS[record.document["estimator"]], record)
