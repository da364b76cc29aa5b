"""The state of SGD as arrays and JSON, and the fingerprint of the data that it belongs to."""

from dataclasses import replace
from typing import Any

import numpy as np

from seraplot.backend.base import Backend
from seraplot.backend.checksum import MODULUS, checksum
from seraplot.backend.cpu import CPU
from seraplot.backend.interchange import moved
from seraplot.backend.matrix import Dense
from seraplot.data.census import Origin
from seraplot.data.dataset import Dataset
from seraplot.data.partition import Partition
from seraplot.persistence.files import Record
from seraplot.solvers.primal.curvature import Curvature
from seraplot.solvers.problem import Model
from seraplot.solvers.sgd.state import Options, State
from seraplot.solvers.sgd.stream import Stream

_VECTORS = ("objective", "reached", "gain", "width", "progress", "promise", "estimate", "damping")
_FLAGS = ("is_full_batch", "idle", "has_used_dual", "is_widened")


def fingerprint(data: Dataset) -> dict[str, Any]:
    """One pass over the data, by the names that an error gives them."""
    sums = data.sum(_checksums)
    names = ("the X data", "the y data", "the sample_weight data")
    identity = {
        "the shape of X": [data.n_rows, data.n_columns],
        "the dtype of X": "float32" if data.is_single else "float64",
    }
    return identity | {name: f"{value % MODULUS:016x}" for name, value in zip(names, sums, strict=True)}


def _checksums(partition: Partition) -> tuple[int, ...]:
    backend, first_row = partition.backend, partition.first_row
    weights = partition.row_weights()
    of_X = sum(partition.source.over_chunks(lambda X, rows: checksum(X, first_row + rows.start)))
    return of_X, *(checksum(Dense(vector[:, None], backend), first_row) for vector in (partition.y, weights))


def with_state(record: Record, backend: Backend, state: State, options: Options, origin: Origin) -> Record:
    """A model's record as a checkpoint."""
    arrays = {name: getattr(state, name) for name in _VECTORS}
    for name, model in (("model", state.model), ("best", state.best)):
        arrays |= {f"{name}_w": backend.to_host(model.w), f"{name}_b": backend.to_host(model.b)}
    if origin.x is not None:
        arrays["origin_x"] = origin.x
    run = {
        "batch_size": options.batch_size,
        "seed": options.seed,
        **{name: getattr(state, name) for name in _FLAGS},
        "origin_y": origin.y,
    }
    return Record(
        record.document | {"checkpoint": run}, record.arrays | {f"state/{k}": v for k, v in arrays.items()}
    )


def read_state(record: Record, backend: Backend, options: Options, origin: Origin) -> tuple[State, Options]:
    run, arrays = record.document["checkpoint"], record.arrays
    # Other partitions may have chosen another origin; the same one moves nothing.
    then = Origin(arrays.get("state/origin_x"), run["origin_y"])

    def model(name: str) -> Model:
        w, b = arrays[f"state/{name}_w"].reshape(arrays["coef"].shape), arrays[f"state/{name}_b"]
        return Model(backend.asarray(w), backend.asarray(b + (then.offset(w) - origin.offset(w))))

    vectors: dict[str, Any] = {
        name: arrays[f"state/{name}"].reshape(arrays["intercept"].shape) for name in _VECTORS
    }
    state = State(
        model("model"),
        model("best"),
        epoch=int(run["epoch"]),
        **vectors,
        **{name: run[name] for name in _FLAGS},
    )
    return state, replace(options, batch_size=run["batch_size"], seed=run["seed"])


def stream_on(stream: Stream, origin: Backend, target: Backend) -> Stream:
    """The state of `partial_fit` on another backend."""
    if origin is target:
        return stream

    def move(value: Any) -> Any:
        return value and replace(
            value,
            **{
                name: moved(array, origin, target) for name, array in vars(value).items() if array is not None
            },
        )

    return replace(
        stream,
        model=move(stream.model),
        average=move(stream.average),
        curvature=move(stream.curvature),
        metric=None,
    )


def with_stream(record: Record, stream: Stream) -> Record:
    """A model's record with the state of `partial_fit`, which is on the host."""
    arrays = {"objective": stream.objective}
    for name in ("model", "average", "curvature"):
        if part := getattr(stream, name):
            arrays |= {f"{name}_{field}": array for field, array in vars(part).items()}
    counts = {name: getattr(stream, name) for name in ("rows_seen", "weight_seen", "rows_measured")}
    stored = {f"stream/{name}": array for name, array in arrays.items() if array is not None}
    return Record(record.document | {"stream": counts}, record.arrays | stored)


def read_stream(record: Record) -> Stream:
    def part(name: str, *fields: str) -> list[np.ndarray]:
        return [CPU.floats(record.arrays[f"stream/{name}_{field}"]) for field in fields]

    curvature = None
    if "stream/curvature_mass" in record.arrays:
        corner = (record.arrays.get(f"stream/curvature_{field}") for field in ("heavy", "corner"))
        curvature = Curvature(*part("curvature", "mass", "mean", "spread"), *corner)
    return Stream(
        Model(*part("model", "w", "b")),
        Model(*part("average", "w", "b")),
        objective=record.arrays.get("stream/objective"),
        curvature=curvature,
        **record.document["stream"],
    )
