"""The state of `partial_fit` on another device, and as arrays and JSON."""

from dataclasses import replace
from typing import Any

import numpy as np

from seraplot.backend.base import Backend
from seraplot.backend.cpu import CPU
from seraplot.backend.interchange import moved
from seraplot.persistence.files import Record
from seraplot.solvers.moments import Moments
from seraplot.solvers.problem import Model
from seraplot.solvers.stream import Stream

_PARTS = ("model", "average", "hessian")


def stream_on(stream: Stream, origin: Backend, target: Backend) -> Stream:
    if origin is target:
        return stream

    def move(part: Any) -> Any:
        arrays = {name: array for name, array in vars(part).items() if array is not None}
        return replace(part, **{name: moved(array, origin, target) for name, array in arrays.items()})

    parts = {name: move(part) for name in _PARTS if (part := getattr(stream, name))}
    return replace(stream, **parts, inverse=None)


def with_stream(record: Record, stream: Stream) -> Record:
    """A model's record with its stream, which is on the host."""
    arrays = {"objective": stream.objective}
    for name in _PARTS:
        if part := getattr(stream, name):
            arrays |= {f"{name}_{field}": array for field, array in vars(part).items()}
    counts = {name: getattr(stream, name) for name in ("rows_seen", "weight_seen", "rows_measured")}
    stored = {f"stream/{name}": array for name, array in arrays.items() if array is not None}
    return Record(record.document | {"stream": counts}, record.arrays | stored)


def read_stream(record: Record) -> Stream:
    def part(name: str, *fields: str) -> list[np.ndarray]:
        return [CPU.floats(record.arrays[f"stream/{name}_{field}"]) for field in fields]

    hessian = None
    if "stream/hessian_weight" in record.arrays:
        block = (record.arrays.get(f"stream/hessian_{field}") for field in ("heavy", "block"))
        hessian = Moments(*part("hessian", "weight", "mean", "scatter"), *block)
    return Stream(
        Model(*part("model", "w", "b")),
        Model(*part("average", "w", "b")),
        objective=record.arrays.get("stream/objective"),
        hessian=hessian,
        **record.document["stream"],
    )
