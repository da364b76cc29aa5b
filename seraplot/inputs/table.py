"""X, y and weights that lie together, on their way to being a partition."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from seraplot.backend import devices, memory
from seraplot.backend.base import Backend
from seraplot.backend.cpu import CPU
from seraplot.backend.interchange import moved
from seraplot.backend.matrix import Dense
from seraplot.backend.memory import Job
from seraplot.data.dataset import LocalDataset
from seraplot.data.partition import Partition
from seraplot.data.source import Source
from seraplot.data.target_table import TargetTable
from seraplot.inputs.features import Features, read_features
from seraplot.inputs.target_columns import column_count, read_columns
from seraplot.inputs.targets import Labels, Vector, read_labels, read_numbers, read_weights


@dataclass(frozen=True)
class Table:
    features: Features
    y: Vector | Labels | TargetTable
    weights: Vector | None
    first_row: int

    @property
    def y_columns(self) -> int:
        """0 for a vector."""
        return self.y.matrix.n_columns if isinstance(self.y, TargetTable) else 0

    def weighted_classes(self) -> np.ndarray:
        """The classes that have a row of positive weight. A weight of zero is a dropped row."""
        assert isinstance(self.y, Labels)
        if self.weights is None:
            return self.y.classes
        backend, xp = self.weights.backend, self.weights.backend.xp
        with backend.active():
            if bool(xp.all(self.weights.values > 0.0)):
                return self.y.classes
            codes = moved(self.y.codes.values, self.y.codes.backend, backend)
            present = xp.unique_values(xp.take(codes, backend.where_true(self.weights.values > 0.0)))
            return self.y.classes[np.sort(backend.to_host(present))]

    def total_weight(self) -> float:
        if self.weights is None:
            return self.features.matrix.n_rows
        with self.weights.backend.active():
            return float(self.weights.backend.xp.sum(self.weights.values))


def read_table(
    X: Any,
    y: Any,
    sample_weight: Any,
    first_row: int = 0,
    *,
    classifies: bool,
    class_weight: dict[Any, float] | None,
) -> Table:
    features = read_features(X)
    n_rows = features.matrix.n_rows
    targets: Vector | Labels | TargetTable
    if column_count(y) > 1:
        targets = read_columns(y, n_rows, classifies, first_row)
    else:
        targets = read_labels(y, n_rows, first_row) if classifies else read_numbers(y, "y", n_rows, first_row)
    weights = read_weights(sample_weight, n_rows, first_row)
    if class_weight and isinstance(targets, Labels):
        backend, factors = (
            targets.codes.backend,
            [float(class_weight.get(label, 1.0)) for label in targets.classes],
        )
        with backend.active():
            values = backend.xp.take(backend.asarray(factors), targets.codes.values)
            weights = Vector(
                values if weights is None else values * moved(weights.values, weights.backend, backend),
                backend,
            )
    return Table(features, targets, weights, first_row)


def output_count(classes: np.ndarray | None) -> int:
    return 1 if classes is None or len(classes) == 2 else len(classes)


def local_dataset(
    tables: list[Table],
    classes: np.ndarray | None,
    device: str,
    on_upload: Callable[[], None] = lambda: None,
    sharers: int = 1,
) -> LocalDataset:
    """The tables as partitions on the device that suits them, which `sharers` such data sets share."""
    matrices = [table.features.matrix for table in tables]
    first, stored = matrices[0], sum(matrix.stored for matrix in matrices)
    entry_bytes = (4 if tables[0].features.is_single else 8) + 4 * first.is_sparse
    n_rows = sum(matrix.n_rows for matrix in matrices)
    job = Job(
        n_rows,
        first.n_columns,
        tables[0].y_columns or output_count(classes),
        stored,
        stored * entry_bytes,
        first.is_sparse,
        sharers,
    )
    backend, is_whole = devices.select(device, first.backend, job), True
    if backend is CPU:
        workspace = memory.host_workspace(job)
    else:
        is_whole = devices.fits_whole(backend, job)
        uploaded = job.x_bytes * (is_whole and first.backend is not backend)
        workspace = job.workspace(backend.free_bytes() / sharers - uploaded)
        if first.backend is CPU:
            on_upload()
    with backend.active():
        partitions = [_partition(table, classes, backend, is_whole) for table in tables]
    return LocalDataset(*partitions, workspace=workspace)


def _partition(table: Table, classes: np.ndarray | None, backend: Backend, is_whole: bool) -> Partition:
    features, xp = table.features, backend.xp
    matrix = devices.place(features.matrix, backend, is_whole)
    on_disk = features.on_disk and matrix is features.matrix
    source = Source(matrix, backend, xp.float32 if features.is_single else xp.float64, on_disk=on_disk)
    columns = None
    if isinstance(table.y, TargetTable):
        own = table.y.matrix
        if own.is_sparse and backend.integer_library is None:  # a namespace without sparse matrices
            own = Dense(own.array.toarray(), own.backend)
        columns = replace(table.y, matrix=devices.place(own, backend, is_whole=True))
        y = backend.packed(columns.of_outputs([0]).values(slice(None), xp.float64)[:, 0])
    elif isinstance(table.y, Labels):
        assert classes is not None
        # A class without weight is not among `classes`; its rows count for nothing, whatever they become.
        places = np.minimum(np.searchsorted(classes, table.y.classes), len(classes) - 1).astype(float)
        targets = backend.asarray(2 * places - 1 if len(classes) == 2 else places)
        y = xp.take(targets, moved(table.y.codes.values, table.y.codes.backend, backend))
    else:
        y = moved(table.y.values, table.y.backend, backend)
    weights = None if table.weights is None else moved(table.weights.values, table.weights.backend, backend)
    outputs = tuple(range(count)) if (count := output_count(classes)) > 1 and not columns else ()
    return Partition(source, y, weights, outputs, table.first_row, columns)
