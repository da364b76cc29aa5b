"""Partitions that stay on the workers of a `dask.distributed` cluster.

Each worker thread holds one `LocalDataset`, and a pass is one task for each of them. Row state is the
result of a pure task, so Dask computes it again from its inputs if a worker dies.
"""

import io
import pickle
import warnings
from collections import Counter
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import numpy as np

from seraplot.backend import memory
from seraplot.backend.base import Backend, Result
from seraplot.backend.cpu import CPU
from seraplot.backend.matrix import summed
from seraplot.data.dataset import Dataset, LocalDataset, RowState
from seraplot.data.partition import Partition


def pack(value: Any, backend: Backend) -> bytes:
    """`value` as bytes, with its arrays and its references to `backend` marked for `unpack`."""
    arrays: list[Any] = []

    class Packer(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            if isinstance(item, Backend):
                return -1
            if isinstance(item, np.generic) or not backend.owns(item):
                return None
            arrays.append(backend.to_host(item))
            return len(arrays) - 1

    structure = io.BytesIO()
    Packer(structure).dump(value)
    return pickle.dumps((structure.getvalue(), arrays))


def unpack(message: bytes, backend: Backend) -> Any:
    """What `pack` was given, on `backend`. Messages pass only between a client and its own workers."""
    structure, arrays = pickle.loads(message)

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            if index < 0:
                return backend
            return arrays[index] if backend is CPU else backend.asarray(arrays[index])

    return Unpacker(io.BytesIO(structure)).load()


class ClusterDataset(Dataset):
    """`groups` are futures of local data sets, and `anchors` the futures of the chunks that each holds.

    Tasks name their anchors so that the scheduler knows what moving them would cost.
    """

    backend = CPU
    is_resident = is_local = False
    is_remote = True

    def __init__(
        self, client: Any, groups: list[Any], anchors: list[list[Any]], counter: Counter[str]
    ) -> None:
        self._client, self._groups, self._anchors, self._counter = client, groups, anchors, counter
        facts = client.gather([client.submit(_describe, *own) for own in zip(groups, anchors, strict=True)])
        counter["rounds"] += 1
        self._group_rows = [sum(fact["sizes"]) for fact in facts]
        self.sizes = [size for fact in facts for size in fact["sizes"]]
        self.stored = sum(fact["stored"] for fact in facts)
        self.workspace = min(fact["workspace"] for fact in facts)
        self.is_single = any(fact["is_single"] for fact in facts)
        self.n_columns, self.n_outputs, self.is_sparse, self.device, self.accelerated = itemgetter(
            "n_columns", "n_outputs", "is_sparse", "device", "accelerated"
        )(facts[0])

    @property
    def held_outputs(self) -> int:
        """Each worker thread has a budget of its own."""
        share = max(self._group_rows) / self.n_rows
        return memory.held_outputs(max(self._group_rows), share * self.nbytes)

    def traffic(self) -> dict[str, int]:
        return dict(self._counter)

    def map(self, function: Callable[..., Result], *args: Any) -> list[Result]:
        return [result for part in self._results(self._submit("map", function, args)) for result in part]

    def sum(self, function: Callable[..., Any], *args: Any) -> Any:
        return summed(self._results(self._submit("sum", function, args)))

    def apply(self, function: Callable[..., Any], *args: Any) -> RowState:
        return RowState(self._submit("apply", function, args))

    def update(self, function: Callable[..., tuple[Any, Any]], *args: Any) -> tuple[RowState, Any]:
        pairs = self._submit("update", function, args)
        return RowState(pairs), summed(self._results([self._client.submit(_reply, pair) for pair in pairs]))

    def derive(self, function: Callable[..., Partition], *args: Any) -> Dataset:
        groups = self._submit("derive", function, args)
        return ClusterDataset(self._client, groups, self._anchors, self._counter)

    def distribute(self, values: np.ndarray) -> RowState:
        pieces = np.split(values, np.cumsum(self._group_rows)[:-1], axis=-1)
        return RowState([self._task(i, _distribute, pack(piece, CPU)) for i, piece in enumerate(pieces)])

    def _submit(self, method: str, function: Callable[..., Any], args: tuple[Any, ...]) -> list[Any]:
        states = {place: arg for place, arg in enumerate(args) if isinstance(arg, RowState)}
        plain = [None if place in states else arg for place, arg in enumerate(args)]
        message = pack((method, function, plain, list(states)), CPU)
        return [
            self._task(i, _run, message, *(state.parts[i] for state in states.values()))
            for i in range(len(self._groups))
        ]

    def _task(self, group: int, function: Callable[..., Any], message: bytes, *pairs: Any) -> Any:
        self._counter["bytes"] += len(message)
        with warnings.catch_warnings():
            # Dask's advice is to scatter, but scattered data cannot be recovered when a worker dies.
            warnings.filterwarnings("ignore", "Sending large graph")
            own = self._groups[group], self._anchors[group]
            return self._client.submit(function, *own, message, *pairs, pure=False)

    def _results(self, futures: list[Any]) -> list[Any]:
        messages = self._client.gather(futures)
        self._counter.update(rounds=1, bytes=sum(map(len, messages)))
        return [unpack(message, CPU) for message in messages]


def _describe(local: LocalDataset, _anchors: Any) -> dict[str, Any]:
    names = ("sizes", "stored", "n_columns", "n_outputs", "is_sparse", "is_single", "device", "accelerated")
    return {name: getattr(local, name) for name in (*names, "workspace")}


def _reply(pair: tuple[RowState, bytes]) -> bytes:
    return pair[1]


def _distribute(local: LocalDataset, _anchors: Any, message: bytes) -> tuple[RowState, None]:
    with local.backend.active():
        return local.distribute(unpack(message, CPU)), None


def _run(local: LocalDataset, _anchors: Any, message: bytes, *pairs: tuple[RowState, Any]) -> Any:
    """One of the data set's methods. A task that makes row state returns it first in a pair."""
    backend = local.backend
    with backend.active(), memory.budget(local.workspace):
        method, function, args, places = unpack(message, backend)
        for place, pair in zip(places, pairs, strict=True):
            args[place] = pair[0]
        result = getattr(local, method)(function, *args)
        if method == "derive":
            return result
        if method == "apply":
            return result, None
        return (result[0], pack(result[1], backend)) if method == "update" else pack(result, backend)
