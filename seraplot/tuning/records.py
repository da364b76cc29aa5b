"""A search as arrays and JSON, and back."""

from dataclasses import asdict, dataclass
from typing import Any, NoReturn

import numpy as np

from seraplot.backend.base import Backend
from seraplot.estimators import records
from seraplot.estimators.registry import KINDS
from seraplot.objectives.penalty import Penalty
from seraplot.persistence import values
from seraplot.persistence.files import Record
from seraplot.solvers.driver import Status
from seraplot.solvers.problem import Model
from seraplot.tuning.fits import PathFits
from seraplot.tuning.interpolation import Solution
from seraplot.tuning.results import Path, Point

_BEST, _OF_SOLUTION = "best/", ("w", "b", "objective", "gap")
_PARAMETERS = ("values", "cv", "scoring", "refit", "verbose")


@dataclass(frozen=True)
class Unsaved:
    """Stands for a splitter or a function, since a model file holds no code."""

    text: str

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(f"{self.text} was not saved with this search. Give it again with set_params.")

    split = __call__


def scoring_name(scoring: Any) -> Any:
    """What tells scorers apart between processes."""
    if isinstance(scoring, dict):
        return [[name, scoring_name(own)] for name, own in scoring.items()]
    if isinstance(scoring, list | tuple | set):
        return sorted(scoring)
    return scoring if scoring is None or isinstance(scoring, str) else _text(scoring)


def to_record(search: Any, path: Path, best: Any, refit_time: float, known: dict[str, Any]) -> Record:
    params = {name: getattr(search, name) for name in _PARAMETERS}
    params["values"] = None if search.values is None else search._values()
    document = {
        "estimator": "PathCV",
        "params": {name: _encoded(value) for name, value in params.items()},
        "tuned": records.described(search.estimator),
        "points": [values.encode(asdict(point)) for point in path.points],
        "places": path.places,
        "refit_time": refit_time,
        "n_features": known["n_features_in_"],
        "feature_names": known["feature_names_in_"].tolist() if "feature_names_in_" in known else None,
    }
    if best is None:
        return Record(document, {})
    own = records.to_record(best, vars(best))
    return Record(
        document | {"best": own.document}, {_BEST + name: array for name, array in own.arrays.items()}
    )


def from_record(kind: type, record: Record) -> Any:
    document, tuned = record.document, record.document["tuned"]
    params = {
        name: Unsaved(own["unsaved"]) if isinstance(own, dict) and "unsaved" in own else values.decode(own)
        for name, own in document["params"].items()
    }
    search = kind(
        KINDS[tuned["estimator"]](**{name: values.decode(own) for name, own in tuned["params"].items()}),
        **params,
    )
    known = {"n_features_in_": document["n_features"]}
    if document["feature_names"] is not None:
        known["feature_names_in_"] = np.array(document["feature_names"], object)
    search._adopt(path_of(record), best_model(record), document["refit_time"], known)
    return search


def path_of(record: Record) -> Path:
    return Path([Point(**values.decode(own)) for own in record.document["points"]], record.document["places"])


def best_model(record: Record) -> Any:
    if "best" not in record.document:
        return None
    arrays = {
        name.removeprefix(_BEST): array for name, array in record.arrays.items() if name.startswith(_BEST)
    }
    return records.from_record(
        KINDS[record.document["best"]["estimator"]], Record(record.document["best"], arrays)
    )


def with_fits(record: Record, fits: PathFits, planned: list[float], backend: Backend) -> Record:
    """A search's record as a checkpoint."""
    arrays: dict[str, np.ndarray] = {}
    last = fits.last or []
    with backend.active():
        for i, own in enumerate(last):
            parts = backend.to_host(own.model.w), backend.to_host(own.model.b), own.objective, own.gap
            arrays |= {f"last/{i}/{name}": part for name, part in zip(_OF_SOLUTION, parts, strict=True)}
    state = {"planned": planned, "is_together": fits.is_together, "is_level": fits.is_level}
    state["last"] = [[own.penalty.curvature, own.penalty.threshold, own.status.value] for own in last]
    return Record(record.document | {"checkpoint": state}, record.arrays | arrays)


def restore_fits(fits: PathFits, record: Record, backend: Backend) -> None:
    stored, fits.last = record.document["checkpoint"], []
    fits.is_together, fits.is_level = fits.is_together and stored["is_together"], stored["is_level"]
    for i, (*penalty, status) in enumerate(stored["last"]):
        w, b, objective, gap = (record.arrays[f"last/{i}/{name}"] for name in _OF_SOLUTION)
        model = Model(backend.asarray(w), backend.asarray(b))
        fits.last.append(
            Solution(
                model=model, penalty=Penalty(*penalty), objective=objective, gap=gap, status=Status(status)
            )
        )


def _encoded(value: Any) -> Any:
    try:
        return values.encode(sorted(value) if isinstance(value, set) else value)
    except TypeError:
        return {"unsaved": _text(value)}


def _text(value: Any) -> str:
    if isinstance(value, Unsaved):
        return value.text
    # A plain object's own text is its address, and that of a list of folds is too long.
    has_text = type(value).__repr__ is not object.__repr__ and not isinstance(value, list | tuple)
    return getattr(value, "__qualname__", None) or (repr(value) if has_text else type(value).__name__)
