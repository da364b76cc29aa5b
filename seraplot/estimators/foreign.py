"""What to say of a parameter that scikit-learn, cuML or another of our models has, and this model lacks."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Any, ParamSpec

Arguments = ParamSpec("Arguments")

_DOOR = " The classes of seraplot.sklearn take scikit-learn's parameters."
_CHOSEN = "Leave it out: the solver and its steps are chosen for you." + _DOOR
_ADVICE = {
    "C": "seraplot spells it in lower case, as in LinearSVC(c=1.0). SGD takes alpha = 1 / (C · n_rows).",
    "c": "Use alpha = 1 / (c · n_rows).",
    "alpha": "Use c = 1 / (alpha · n_rows).",
    **dict.fromkeys(("dual", "solver", "learning_rate", "power_t"), _CHOSEN),
    "n_jobs": "Leave it out: threads follow the BLAS limit, which threadpoolctl sets." + _DOOR,
    "intercept_scaling": "Leave it out: the intercept is never penalised." + _DOOR,
    "multi_class": "Classes are fitted one against the rest. SGDClassifier has multi_class='multinomial'.",
    "epsilon": "It belongs to the regressors. seraplot.sklearn.SGDClassifier takes their losses.",
    "epochs": "Use max_iter.",
}
# As attributes, these would pose another problem on another model.
_POSING = {
    "C",
    "alpha",
    "c",
    "class_weight",
    "early_stopping",
    "epsilon",
    "l1_ratio",
    "multi_class",
    "penalty",
    "quantile",
}


def refuse_foreign(model: Any, names: Iterable[str], own: Collection[str], error: type[Exception]) -> None:
    for name in names:
        if name in _ADVICE and name not in own:
            raise error(f"{type(model).__name__} has no parameter {name!r}. {_ADVICE[name]}")


def refuse_ignored(model: Any, own: Collection[str]) -> None:
    """An attribute must not be set in vain."""
    for name in _POSING.intersection(vars(model)).difference(own):
        text = f"{type(model).__name__} has no parameter {name!r}, so setting it would do nothing."
        raise ValueError(f"{text} {_ADVICE.get(name, '')}".strip())


def explains_foreign(init: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """Keeps the signature of `init`, which scikit-learn reads the parameters from."""
    own = frozenset(inspect.signature(init).parameters)

    @functools.wraps(init)
    def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        refuse_foreign(args[0], kwargs, own, TypeError)
        init(*args, **kwargs)

    return checked
