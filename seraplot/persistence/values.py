"""Parameters and labels to JSON and back, with their types."""

import datetime
import decimal
import math
from collections.abc import Callable
from typing import Any

import numpy as np

# Subclasses come before their bases.
_TEXTUAL: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "datetime": (datetime.datetime, lambda value: value.isoformat(), datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
}


def encode(value: Any) -> Any:
    """Plain JSON as it is; anything else as `{type: content}`."""
    if isinstance(value, np.datetime64):
        return {"datetime64": str(value)}
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, list):
        return [encode(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": encode(list(value))}
    if isinstance(value, dict):
        return {"dict": [encode(list(pair)) for pair in value.items()]}
    if isinstance(value, np.random.RandomState):
        name, key, *rest = value.get_state()
        return {"random_state": encode([name, np.asarray(key).tolist(), *rest])}
    for tag, (kind, write, _) in _TEXTUAL.items():
        if isinstance(value, kind):
            return {tag: write(value)}
    raise TypeError(
        f"A model file cannot hold {value!r}, of type {type(value).__name__}. "
        "Use numbers, strings or dates as labels."
    )


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag == "random_state":
        generator = np.random.RandomState()
        generator.set_state(tuple(decode(content)))
        return generator
    readers: dict[str, Any] = {"datetime64": np.datetime64, "float": float, "tuple": tuple, "dict": dict}
    return (readers[tag] if tag in readers else _TEXTUAL[tag][2])(decode(content))
