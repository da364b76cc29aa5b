"""From the arguments of `fit` to a data set, in memory or on a cluster."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from seraplot.backend.base import Array
from seraplot.data.dataset import Dataset
from seraplot.data.partition import Partition
from seraplot.inputs import dask_input
from seraplot.inputs.table import Table, local_dataset, read_table
from seraplot.inputs.targets import Labels


@dataclass(frozen=True)
class Training:
    data: Dataset
    classes: np.ndarray | None
    is_single: bool  # whether X came in float32 or less
    is_uploaded: bool  # whether X came from the host and the fit runs on a device


@dataclass(frozen=True)
class _Summary:
    classes: np.ndarray | None
    weight: float
    layout: tuple[int, bool]  # columns, and whether they are sparse


@contextmanager
def training_data(
    X: Any,
    y: Any,
    sample_weight: Any,
    *,
    classifies: bool,
    device: str,
    class_weight: Any = None,
    classes: np.ndarray | None = None,
) -> Iterator[Training]:
    """The data set, with its backend active. Given `classes`, y may hold any subset of them."""
    with ExitStack() as stack:
        if dask_input.is_collection(X):
            chunks = dask_input.aligned_chunks(
                stack.enter_context(dask_input.cluster_client()), X, y, sample_weight
            )
            tables = dask_input.ClusterTables(chunks, _summarise, classifies)
            classes = _agreed_classes(tables.summaries, classes)
            data, is_uploaded = tables.dataset(classes, device), False
        else:
            table = read_table(X, dask_input.in_memory(y), dask_input.in_memory(sample_weight), classifies)
            classes = _agreed_classes([_summarise(table)], classes)
            data = local_dataset([table], classes, device)
            is_uploaded = data.backend.accelerated and not table.features.matrix.backend.accelerated
            del table
        stack.enter_context(data.backend.active())
        if class_weight is not None:
            assert classes is not None
            data = data.derive(
                scale_classes, data.backend.asarray(_class_factors(data, classes, class_weight))
            )
        yield Training(data, classes, data.is_single, is_uploaded)


def class_masses(partition: Partition) -> Array:
    """The total weight of each class."""
    xp, codes = partition.backend.xp, partition.codes
    ones = partition.weighted(partition.backend.zeros(partition.n_rows) + 1.0)
    return xp.stack([xp.sum(xp.where(codes == k, ones, 0.0)) for k in range(max(2, partition.n_outputs))])


def scale_classes(partition: Partition, factors: Array) -> Partition:
    return replace(partition, weights=partition.weighted(partition.backend.xp.take(factors, partition.codes)))


def _summarise(table: Table) -> _Summary:
    matrix = table.features.matrix
    classes = table.weighted_classes() if isinstance(table.y, Labels) else None
    return _Summary(classes, table.total_weight(), (matrix.n_columns, matrix.is_sparse))


def _agreed_classes(summaries: list[_Summary], declared: np.ndarray | None) -> np.ndarray | None:
    if not sum(summary.weight for summary in summaries) > 0:
        raise ValueError("All sample weights are zero; sample_weight must hold at least one non-zero number.")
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
    if len(classes) < 2:
        raise ValueError(
            f"A classifier needs at least two classes, but the weighted rows hold one class: {classes.tolist()}."
        )
    return classes


def _class_factors(data: Dataset, classes: np.ndarray, class_weight: Any) -> np.ndarray:
    if class_weight == "balanced":
        masses = data.backend.to_host(data.sum(class_masses))
        return masses.sum() / (len(classes) * masses)
    labels = list(classes) if classes.dtype.kind == "M" else classes.tolist()
    # As in scikit-learn, a fold may lack a class as long as no class of its own lacks a weight.
    unknown = [key for key in class_weight if key not in labels]
    if unknown and any(label not in class_weight for label in labels):
        raise ValueError(f"class_weight names {unknown}, which are not among the classes {labels}.")
    return np.array([class_weight.get(label, 1.0) for label in labels], float)
