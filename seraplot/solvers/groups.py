"""Outputs that step together. A run is a list of groups, which split as their outputs part ways."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from seraplot.backend.base import Array, Backend
from seraplot.data.dataset import Dataset, RowState
from seraplot.data.partition import Partition
from seraplot.solvers.certificate import Bound
from seraplot.solvers.method import HANDED_OVER, Progress
from seraplot.solvers.problem import Model


@dataclass(frozen=True, kw_only=True)
class Group(Progress):
    outputs: np.ndarray  # their numbers, ascending
    stage: int  # the place in the plan of the method that they are with; past its end if none is left
    round_off: np.ndarray  # what it may add to `objective − bound`
    record: np.ndarray  # `objective − bound` when the method last made headway
    waited: np.ndarray  # passes since then
    is_widened: bool = False  # whether float32 has proved too coarse

    @property
    def holds_rows(self) -> bool:
        return any(isinstance(value, RowState) for value in self.state.values())

    def restarted(self, stage: int, kept: tuple[str, ...] = HANDED_OVER) -> "Group":
        """At its best model, with the `kept` entries of its state, for the method at `stage`."""
        return replace(
            self,
            stage=stage,
            model=self.best,
            value=self.objective,
            scores=self.best_scores,
            state={name: self.state[name] for name in kept if name in self.state},
            record=self.objective - self.bound.value,
            waited=0.0 * self.waited,
        )

    def part(self, data: Dataset, chosen: np.ndarray) -> "Group":
        """The outputs at the true entries of `chosen`."""
        if chosen.all():
            return self
        places = np.flatnonzero(chosen).tolist()

        def cut(value: Any) -> Any:
            if isinstance(value, Model | Bound):
                return type(value)(*map(cut, vars(value).values()))
            if isinstance(value, dict):
                return {name: cut(entry) for name, entry in value.items()}
            if isinstance(value, RowState):
                return data.apply(_cut_rows, value, places)
            if type(value) is np.ndarray:
                return value[places]
            return _outputs_of(data.backend, value, places) if hasattr(value, "shape") else value

        # Scores are dropped, since a resumed run would compute them for fewer outputs and get other bits.
        part = Group(
            **cut(vars(self) | {"scores": None, "model": None if self.model is self.best else self.model})
        )
        return part if part.model else replace(part, model=part.best)


@dataclass(frozen=True, kw_only=True)
class Run:
    """The next iteration is a pure function of this, the problem and the plan."""

    groups: list[Group]
    iteration: int = 0
    passes: float = 0.0
    method: str = ""  # of the last iteration

    def result(self, backend: Backend) -> Progress:
        """All the outputs, in order."""
        if len(self.groups) == 1:
            return self.groups[0]
        places = [group.outputs for group in self.groups]
        w, b = zip(*((group.best.w, group.best.b) for group in self.groups), strict=True)
        best = Model(*(backend.assembled(part, places) for part in (w, b)))
        objective = self.vector(lambda group: group.objective)
        bound = Bound(self.vector(lambda g: g.bound.value), self.vector(lambda g: g.bound.dual_norm))
        return Progress(best=best, objective=objective, bound=bound, model=best, value=objective, state={})

    def vector(self, read: Any) -> np.ndarray:
        """What `read` gives of each group, in the order of the outputs."""
        parts = [read(group) for group in self.groups]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)[self._order]

    @property
    def _order(self) -> np.ndarray:
        return np.argsort(np.concatenate([group.outputs for group in self.groups]))


def _outputs_of(backend: Backend, values: Array, places: list[int]) -> Array:
    return backend.take_rows(values, backend.asarray(places))


def _cut_rows(partition: Partition, values: Array, places: list[int]) -> Array:
    return _outputs_of(partition.backend, values, places)
