"""What each parameter may be."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import numpy as np

from seraplot.backend.devices import DEVICE_PATTERN
from seraplot.data.conditioning import MAX_MAGNITUDE

_IMMUTABLE = {bool, int, float, str, type(None)}


@dataclass(frozen=True)
class Rule:
    allowed: str  # completes "must be ..."
    accepts: Callable[[Any], bool]
    passed: list[Any] = field(default_factory=lambda: [object()], compare=False)  # the last value that did

    def or_none(self) -> "Rule":
        return Rule(f"{self.allowed}, or None", lambda value: value is None or self.accepts(value))


def _is_number(value: Any) -> bool:
    return (type(value) is float or isinstance(value, Real)) and not isinstance(value, bool)


def _is_count(value: Any, least: int) -> bool:
    return (
        (type(value) is int or isinstance(value, Integral))
        and not isinstance(value, bool)
        and int(value) >= least
    )


def one_of(choices: Collection[Any]) -> Rule:
    return Rule(
        "one of " + ", ".join(map(repr, choices)),
        lambda value: (value is None or isinstance(value, str)) and value in choices,
    )


_POSITIVE = Rule(
    f"a positive number, from {1 / MAX_MAGNITUDE:.0e} to {MAX_MAGNITUDE:.0e}",
    lambda value: _is_number(value) and 1 / MAX_MAGNITUDE <= float(value) <= MAX_MAGNITUDE,
)
_NOT_NEGATIVE = Rule(
    f"a number from 0 to {MAX_MAGNITUDE:.0e}",
    lambda value: _is_number(value) and 0 <= float(value) <= MAX_MAGNITUDE,
)
_COUNT = Rule("a positive integer", lambda value: _is_count(value, 1))
_SHARE = Rule("a number between 0 and 1", lambda value: _is_number(value) and 0 < value < 1)
_FLAG = Rule("True or False", lambda value: isinstance(value, bool | np.bool_))


def _is_class_weight(value: Any) -> bool:
    if isinstance(value, dict):
        return all(_is_number(weight) and 0 <= weight < math.inf for weight in value.values())
    return isinstance(value, str) and value == "balanced"


RULES = {
    "alpha": _NOT_NEGATIVE,
    "average": _FLAG,
    "batch_size": _COUNT.or_none(),
    "c": _POSITIVE,
    "class_weight": Rule(
        "'balanced', a dict from labels to weights that are not negative", _is_class_weight
    ).or_none(),
    "device": Rule(
        "'auto', 'cpu', 'cuda' or 'cuda:N'",
        lambda value: isinstance(value, str) and bool(DEVICE_PATTERN.fullmatch(value)),
    ),
    "early_stopping": _FLAG,
    "epsilon": _NOT_NEGATIVE,
    "eta0": _POSITIVE,
    "fit_intercept": _FLAG,
    "l1_ratio": Rule("a number from 0 to 1", lambda value: _is_number(value) and 0 <= value <= 1),
    "max_iter": _COUNT,
    "n_iter_no_change": _COUNT,
    "output_type": one_of(("array", "list")),
    "penalty": one_of(("l2", "l1", "elasticnet", None)),
    "precondition": _FLAG,
    "quantile": _SHARE,
    "random_state": Rule(
        "an integer that is not negative, a numpy.random.RandomState",
        lambda value: _is_count(value, 0) or isinstance(value, np.random.RandomState),
    ).or_none(),
    "shuffle": _FLAG,
    "tol": _NOT_NEGATIVE,
    "validation_fraction": _SHARE,
    "verbose": Rule("True, False or an integer", lambda value: _FLAG.accepts(value) or _is_count(value, 0)),
    "warm_start": _FLAG,
}
OPTIONAL_TOL = _NOT_NEGATIVE.or_none()


def check_parameters(estimator: Any, rules: dict[str, Rule]) -> None:
    for name, rule in rules.items():
        # A stream is checked at each call, with the very same values.
        if (value := getattr(estimator, name)) is not rule.passed[0]:
            if not rule.accepts(value):
                owner = type(estimator).__name__
                raise ValueError(f"The {name!r} parameter of {owner} must be {rule.allowed}; got {value!r}.")
            if type(value) in _IMMUTABLE:
                rule.passed[0] = value
