"""Opening a saved model."""

import os
from pathlib import Path
from typing import BinaryIO, cast

from seraplot.estimators import records
from seraplot.estimators.registry import KINDS, Estimator
from seraplot.persistence import files
from seraplot.tuning import records as search_records
from seraplot.tuning.path_cv import PathCV


def load(path: str | os.PathLike[str] | BinaryIO) -> Estimator | PathCV:
    """Open what `model.save` wrote, or a checkpoint as the model or the search so far.

    An open binary file is read from where it stands to its end.
    This runs no code from the file and needs no GPU. A file that is truncated, foreign, newer
    or too large is a `ValueError` that says which.
    """
    is_open = hasattr(path, "read")
    name = str(getattr(path, "name", "The file") if is_open else path)
    record = files.read_from(cast(BinaryIO, path), name) if is_open else files.read(Path(cast(str, path)))
    with files.damage_reported(name):
        if record.document["estimator"] == "PathCV":
            return search_records.from_record(PathCV, record)
        return records.from_record(KINDS[record.document["estimator"]], record)
