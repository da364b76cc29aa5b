"""The state of `partial_fit` as arrays and JSON, and back."""

from dataclasses import asdict
from typing import Any

import numpy as np

from seraplot.objectives.penalty import Penalty
from seraplot.persistence.files import Record
from seraplot.solvers.moments import Moments
from seraplot.solvers.problem import Model
from seraplot.solvers.streams.evidence import Evidence
from seraplot.solvers.streams.hessian import Hessian
from seraplot.solvers.streams.slots import Slots
from seraplot.solvers.streams.stream import Stream, with_slot_zero

_OF_STREAM = ("is_averaged", "rows_seen", "weight_seen", "unit", "memory", "unsettled", "unsettled_entries")
_OF_HESSIAN, _OF_SLOTS = ("rows", "covered", "due", "level", "ridge"), ("total", "rows", "row_length")
_MOMENTS = ("weight", "mean", "scatter", "heavy", "block")


def stream_record(stream: Stream) -> Record:
    """With slots, it holds only the columns that have occurred, in their own order."""
    slots, hessian = stream.slots, stream.hessian
    document = _numbers(stream, _OF_STREAM) | {"hessian": _numbers(hessian, _OF_HESSIAN)}
    document |= {"penalty": asdict(stream.penalty), "evidence": asdict(stream.evidence)}
    arrays: dict[str, Any] = {"losses": stream.losses, "sums": stream.sums}
    order: slice | np.ndarray = slice(None)
    if slots:
        order, document["slots"] = slots.of_column[slots.columns()], _numbers(slots, _OF_SLOTS)
        document["slots"]["width"] = len(slots.of_column)
        arrays |= {"has_occurred": np.packbits(slots.of_column > 0), "squares": slots.squares[order]}
        arrays |= {"core": slots.core, "stiffness": slots.stiffness}
    for name, model in (("model", stream.model), ("average", stream.average)):
        arrays |= {f"{name}_w": model.w[:, order], f"{name}_b": model.b}
    for name, moments in (("own", hessian.own), ("shared", hessian.shared)):
        arrays |= {f"{name}_{part}": getattr(moments, part) for part in _MOMENTS if moments}
    stored = {f"stream/{name}": array for name, array in arrays.items() if array is not None}
    return Record({"stream": document}, stored)


def read_stream(record: Record) -> Stream:
    """It shares no memory with the record, whose arrays may be read-only."""
    document, slots = record.document["stream"], None
    arrays = {
        name.removeprefix("stream/"): np.array(array)
        for name, array in record.arrays.items()
        if name.startswith("stream/")
    }
    models = {name: Model(arrays[f"{name}_w"], arrays[f"{name}_b"]) for name in ("model", "average")}
    if own := document.get("slots"):
        slots = Slots.of(own["width"], np.flatnonzero(np.unpackbits(arrays["has_occurred"])))
        slots.squares[1:], slots.core, slots.stiffness = (
            arrays[name] for name in ("squares", "core", "stiffness")
        )
        vars(slots).update({name: own[name] for name in _OF_SLOTS})
        models = {name: Model(with_slot_zero(model.w), model.b) for name, model in models.items()}
    own, shared = (
        Moments(*(arrays.get(f"{name}_{part}") for part in _MOMENTS)) if f"{name}_weight" in arrays else None
        for name in ("own", "shared")
    )
    stream = Stream(
        model=models["model"],
        average=models["average"],
        slots=slots,
        penalty=Penalty(**document["penalty"]),
        losses=arrays["losses"],
        evidence=Evidence(**document["evidence"]),
        hessian=Hessian(own, shared, **document["hessian"]),
        **{name: document[name] for name in _OF_STREAM},
    )
    stream.sums = arrays["sums"]
    return stream


def _numbers(part: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: np.asarray(getattr(part, name)).item() for name in names}
