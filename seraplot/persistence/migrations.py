"""From each older format to the next. Arrays may be absent, when only the document was read."""

from collections.abc import Callable
from typing import Any

import numpy as np

Contents = tuple[dict[str, Any], dict[str, np.ndarray]]


def _from_version_1(document: dict[str, Any], arrays: dict[str, np.ndarray]) -> Contents:
    """A checkpoint becomes one group at its best model, with no bound yet, that keeps its count of epochs."""
    fields = {"mass": "weight", "mean": "mean", "spread": "scatter", "heavy": "heavy", "corner": "block"}
    names = {f"stream/curvature_{old}": f"stream/hessian_{new}" for old, new in fields.items()}
    names["state/origin_x"] = "origin_x"
    new = {
        names.get(name, name): a
        for name, a in arrays.items()
        if name in names or not name.startswith("state/")
    }
    if "checkpoint" not in document:
        return document, new
    old, is_plain = document["checkpoint"], not document["params"]["precondition"]
    # Only the textbook rule has a schedule that must go on. Otherwise the model is a warm start.
    group = {"stage": 0, "method": "minibatch" if is_plain else "", "is_widened": old["is_widened"]}
    group |= {"state": {"epoch": old["epoch"]}, "outputs": list(range(len(arrays.get("intercept", ()))))}
    if arrays:
        objective, zeros = arrays["state/objective"], np.zeros_like(arrays["state/objective"])
        own = {name: arrays[f"state/{name}"] for name in ("best_w", "best_b")}
        own |= dict.fromkeys(("objective", "value", "record"), objective)
        own |= dict.fromkeys(("bound", "dual_norm", "waited"), zeros)
        # Version 1 stored the factor of the next epoch, and version 2 stores the one before it grows.
        own["host/factor"] = arrays["state/gain"] / 1.2
        new |= {f"group/0/{name}": array for name, array in own.items()}
    checkpoint = {name: old[name] for name in ("identity", "seed", "batch_size", "origin_y")}
    checkpoint |= {"iteration": old["epoch"], "passes": float(old["epoch"]), "revision": 1, "groups": [group]}
    return document | {"checkpoint": checkpoint}, new


def _from_version_2(document: dict[str, Any], arrays: dict[str, np.ndarray]) -> Contents:
    """A checkpoint must not resume under another value of a parameter that it did not have."""
    if "checkpoint" in document:
        checkpoint = document["checkpoint"]
        identity = {"multi_class": "ovr", "penalty": "l2"} | checkpoint["identity"]
        document = document | {"checkpoint": checkpoint | {"identity": identity}}
    return document, arrays


def _from_version_3(document: dict[str, Any], arrays: dict[str, np.ndarray]) -> Contents:
    """A stream keeps its iterate, its average and its counts, and measures its Hessian anew."""
    if not (old := document.get("stream")):
        return document, arrays
    curvature, threshold = document["attributes"]["_posed"][2:4]
    stream = {name: old[name] for name in ("rows_seen", "weight_seen")}
    stream |= {"memory": old["weight_seen"], "unsettled": 0.0, "unsettled_entries": 0, "is_averaged": True}
    stream["unit"] = old["weight_seen"] / old["rows_seen"]
    stream |= {"penalty": {"curvature": curvature, "threshold": threshold}, "evidence": {}, "hessian": {}}
    new = {name: array for name, array in arrays.items() if not name.startswith("stream/hessian")}
    if arrays:
        new.pop("stream/objective", None)
        new |= {"stream/losses": np.zeros(0), "stream/sums": np.zeros((5 if threshold else 3, 1))}
    return document | {"stream": stream}, new


# The entry at index v − 1 turns version v into version v + 1.
MIGRATIONS: list[Callable[[dict[str, Any], dict[str, np.ndarray]], Contents]] = [
    _from_version_1,
    _from_version_2,
    _from_version_3,
]
