"""The arrays among a function's arguments, and among the fields of those that are dataclasses."""

from collections.abc import Hashable, Sequence
from dataclasses import is_dataclass
from typing import Any


def _is_array(value: Any) -> bool:
    return hasattr(value, "ndim") and not isinstance(value, float | type)


def split(args: Sequence[Any]) -> tuple[list[Any], tuple[Hashable, ...]]:
    """The arrays, and a template of the rest, where `...` stands for each."""
    arrays: list[Any] = []

    def template(value: Any) -> Any:
        if _is_array(value):
            arrays.append(value)
            return ...
        if is_dataclass(value):
            return type(value), tuple((name, template(own)) for name, own in vars(value).items())
        return value

    return arrays, tuple(map(template, args))


def joined(arrays: Sequence[Any], templates: Sequence[Any]) -> list[Any]:
    """The inverse of `split`."""
    remaining = iter(arrays)

    def filled(template: Any) -> Any:
        if isinstance(template, tuple):
            return template[0](**{name: filled(own) for name, own in template[1]})
        return next(remaining) if template is ... else template

    return list(map(filled, templates))
