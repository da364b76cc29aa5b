"""From the arguments of `fit` to a data set, in memory or on a cluster."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from seraplot.backend import memory
from seraplot.backend.base import Array
from seraplot.backend.cpu import CPU
from seraplot.data.conditioning import MAX_MAGNITUDE
from seraplot.data.dataset import Dataset
from seraplot.data.partition import Partition, class_masses
from seraplot.inputs import dask_input
from seraplot.inputs.table import Table, local_dataset, read_table
from seraplot.inputs.target_columns import column_count
from seraplot.inputs.targets import Labels


class NoWeightError(ValueError):
    """No row counts."""


def check_total_weight(weight: float) -> None:
    if not weight > 0:
        raise NoWeightError(
            "All sample weights are zero; sample_weight must hold at least one non-zero number."
        )


@dataclass(frozen=True)
class Training:
    data: Dataset
    classes: np.ndarray | None
    is_single: bool  # whether X came in float32 or less
    is_multilabel: bool  # whether `classes` number the columns of y


@dataclass(frozen=True)
class _Summary:
    classes: np.ndarray | None  # that have weight
    labels: list[Any]  # all of them
    weight: float
    layout: tuple[int, bool]  # columns, and whether they are sparse


@contextmanager
def training_data(
    X: Any,
    y: Any,
    sample_weight: Any,
    classifies: bool,
    device: str,
    on_upload: Callable[[], None],
    class_weight: Any = None,
    classes: np.ndarray | None = None,
    weighs_classes: bool = True,
) -> Iterator[Training]:
    """The data set, with its backend active. Given `classes`, y may hold any subset of them.

    `on_upload` is called just before host data starts for a device.
    """
    if classifies and column_count(y) > 1:
        if class_weight is not None:
            raise ValueError(
                "class_weight needs one class for each row, but y has several columns of labels. "
                "Pass sample_weight, or use OneVsRestClassifier to weigh each label's two sides."
            )
        classes = None
    factors = class_weight if isinstance(class_weight, dict) else None
    read = functools.partial(
        read_table, classifies=classifies, class_weight=factors if weighs_classes else None
    )
    with ExitStack() as stack:
        if dask_input.is_collection(X):
            chunks = dask_input.aligned_chunks(
                stack.enter_context(dask_input.cluster_client()), X, y, sample_weight, classifies
            )
            tables = dask_input.ClusterTables(chunks, read, _summarise)
            classes = _agreed_classes(tables.summaries, classes, factors)
            data = tables.dataset(classes, device)
        else:
            stack.enter_context(CPU.active())  # once, for all the steps that would each enter it
            table = read(X, dask_input.in_memory(y), dask_input.in_memory(sample_weight))
            classes = _agreed_classes([_summarise(table)], classes, factors)
            data = local_dataset([table], classes, device, on_upload)
            del table
        stack.enter_context(data.backend.active())
        stack.enter_context(memory.budget(data.workspace))
        if isinstance(class_weight, str) and weighs_classes:
            data = class_weighted(data, cast(np.ndarray, classes), class_weight)
        is_multilabel = classifies and classes is None
        yield Training(
            data, np.arange(data.n_outputs) if is_multilabel else classes, data.is_single, is_multilabel
        )


def class_weighted(data: Dataset, classes: np.ndarray, class_weight: Any) -> Dataset:
    """With each row's weight times that of its class. "balanced" evens out those that have any."""
    if isinstance(class_weight, dict):
        factors = np.array([float(class_weight.get(label, 1.0)) for label in classes])
    else:
        masses = data.backend.to_host(data.sum(class_masses, len(classes)))
        factors = masses[masses > 0].mean() / np.where(masses > 0, masses, np.inf)
    return data.derive(_scale_classes, data.backend.asarray(factors))


def _scale_classes(partition: Partition, factors: Array) -> Partition:
    return partition.with_same_rows(
        weights=partition.weighted(partition.backend.xp.take(factors, partition.codes))
    )


def _summarise(table: Table) -> _Summary:
    matrix = table.features.matrix
    classes = table.weighted_classes() if isinstance(table.y, Labels) else None
    return _Summary(
        classes,
        list(table.y.classes) if isinstance(table.y, Labels) else [],
        table.total_weight(),
        (matrix.n_columns, matrix.is_sparse),
    )


def _agreed_classes(
    summaries: list[_Summary], declared: np.ndarray | None, class_weight: dict[Any, float] | None
) -> np.ndarray | None:
    if 0 < (weight := sum(summary.weight for summary in summaries)) < 1 / MAX_MAGNITUDE:
        raise ValueError(
            f"sample_weight sums to {weight:.3g}, below the supported {1 / MAX_MAGNITUDE:.0e}. Rescale it."
        )
    check_total_weight(weight)
    if len({summary.layout for summary in summaries}) > 1:
        raise ValueError(
            "The chunks of X must all have the same number of columns, and be all dense or all sparse."
        )
    found = [summary.classes for summary in summaries if summary.classes is not None]
    if not found:
        return None
    classes = found[0] if len(found) == 1 else np.unique(np.concatenate(found))
    if declared is not None:
        known = set(declared.tolist())
        if unknown := [label for label in classes.tolist() if label not in known]:
            raise ValueError(
                f"y holds the labels {unknown[:10]}, which are not among classes={declared.tolist()}."
            )
        classes = declared
    labels = {*classes, *(label for summary in summaries for label in summary.labels)}
    # As in scikit-learn, a fold may lack a class as long as no class of its own lacks a weight.
    if (
        class_weight
        and (unknown := [key for key in class_weight if key not in labels])
        and labels - set(class_weight)
    ):
        raise ValueError(f"class_weight names {unknown}, which are not among the classes {classes.tolist()}.")
    if len(classes) < 2:
        raise ValueError(
            f"A classifier needs two classes, but the rows with weight hold one class: {classes.tolist()}."
        )
    return classes
