"""A splitter's folds as weights on the same rows: a row that a fold leaves out weighs nothing."""

import functools
import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.model_selection import check_cv

from seraplot.backend.base import Array
from seraplot.backend.cpu import CPU
from seraplot.backend.interchange import locate, on_host
from seraplot.backend.stored import is_store
from seraplot.data.dataset import Dataset
from seraplot.data.partition import Partition, class_masses, total_weight
from seraplot.inputs import dask_input
from seraplot.inputs.training import Training, class_weighted

Split = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Fold:
    training: Dataset
    held_out: Dataset
    held_rows: np.ndarray
    # The numbers of the classes that have training rows, where a row has one class.
    present: np.ndarray | None

    @functools.cached_property
    def held_weight(self) -> float:
        return float(self.held_out.sum(total_weight))


def for_scikit_learn(values: Any) -> Any:
    """A y, weights or groups in host memory."""
    values = dask_input.in_memory(values)
    return values if is_indexable(values) else on_host(values)


def is_indexable(values: Any) -> bool:
    """Whether scikit-learn can take it as it is, which it cannot from a device or a tensor."""
    return locate(values).value is values and locate(values).backend is CPU


def splits_of(cv: Any, X: Any, y: Any, groups: Any, n_rows: int, classifies: bool) -> list[Split]:
    """The rows of each fold, as scikit-learn's searches would choose them."""
    rows, numbers = (
        np.empty((n_rows, 0)) if dask_input.is_collection(X) or is_store(X) else X,
        np.arange(n_rows),
    )
    splitter = check_cv(cv, y, classifier=classifies)
    splits = [
        (numbers[train], numbers[test]) for train, test in splitter.split(rows, y, for_scikit_learn(groups))
    ]
    if not splits:
        raise ValueError("cv gave no folds. A generator of folds can be used only once.")
    return splits


def fingerprint(splits: list[Split]) -> str:
    digest = hashlib.sha256()
    for rows in (rows for split in splits for rows in split):
        digest.update(np.append(rows, -1).astype("<i8").tobytes())
    return digest.hexdigest()


def fold_of(data: Dataset, training: Training, class_weight: Any, split: Split, number: int) -> Fold:
    own, held_out = (data.derive(_counted, _counts(data, rows)) for rows in split)
    if class_weight is not None and training.classes is not None and own.sum(total_weight) > 0:
        own = class_weighted(own, training.classes, class_weight)
    present = None
    if training.classes is not None and not training.is_multilabel:
        present = np.flatnonzero(data.backend.to_host(own.sum(class_masses, len(training.classes))))
        if len(present) < 2:
            raise ValueError(
                f"The training rows of fold {number} hold only {training.classes[present].tolist()}, "
                "and a classifier needs two. Use a stratified splitter, or fewer folds."
            )
        if len(present) < len(training.classes):
            own = own.derive(Partition.of_outputs, present[int(len(present) == 2) :].tolist())
    fold = Fold(own, held_out, split[1], present)
    if not (own.sum(total_weight) > 0 and fold.held_weight > 0):
        raise ValueError(f"Fold {number} has no training rows or no held-out rows with any weight.")
    return fold


def _counts(data: Dataset, rows: np.ndarray) -> Array:
    """How often each row occurs, in the smallest type, since a cluster sends them to every worker."""
    counts = np.bincount(rows, minlength=data.n_rows)
    return data.backend.asarray(counts.astype(np.min_scalar_type(counts.max())))


def _counted(partition: Partition, counts: Array) -> Partition:
    own = counts[partition.first_row : partition.first_row + partition.n_rows]
    return partition.with_same_rows(weights=partition.weighted(partition.backend.floats(own)))
