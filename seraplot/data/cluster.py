"""Partitions that stay on the workers of a `dask.distributed` cluster.

Each worker thread holds one `LocalDataset`, and a pass is one task for each of them. Row state is the
result of a pure task, so Dask computes it again from its inputs if a worker dies.
"""

import io
import pickle
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from seraplot.backend.base import Backend, Result
from seraplot.backend.cpu import CPU
from seraplot.data.dataset import Dataset, LocalDataset, summed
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
    is_resident = False

    def __init__(
        self, client: Any, groups: list[Any], anchors: list[list[Any]], counter: Counter[str]
    ) -> None:
        self._client, self._groups, self._anchors, self._counter = client, groups, anchors, counter
        facts = client.gather([client.submit(_describe, *own) for own in zip(groups, anchors, strict=True)])
        counter["rounds"] += 1
        self._counts = [len(fact["sizes"]) for fact in facts]
        self.sizes = [size for fact in facts for size in fact["sizes"]]
        self.stored = sum(fact["stored"] for fact in facts)
        self.is_single = any(fact["is_single"] for fact in facts)
        self.n_columns, self.n_outputs, self.is_sparse, self.device, self.accelerated = itemgetter(
            "n_columns", "n_outputs", "is_sparse", "device", "accelerated"
        )(facts[0])

    def traffic(self) -> dict[str, int]:
        return dict(self._counter)

    def map(self, function: Callable[..., Result], *args: Any, state: Any = None) -> list[Result]:
        return self._results(self._submit("map", function, args, state))

    def sum(self, function: Callable[..., Any], *args: Any, state: Any = None) -> Any:
        return summed(self._results(self._submit("sum", function, args, state)))

    def update(
        self,
        function: Callable[..., tuple[Any, Result]],
        *args: Any,
        state: Any = None,
        each: Sequence[Any] | None = None,
    ) -> tuple[Any, list[Result]]:
        pairs = self._submit("update", function, args, state, each)
        return pairs, self._results([self._client.submit(_reply, pair) for pair in pairs])

    def derive(self, function: Callable[..., Partition], *args: Any) -> Dataset:
        return ClusterDataset(
            self._client, self._submit("derive", function, args, None), self._anchors, self._counter
        )

    def _submit(
        self, method: str, function: Callable[..., Any], args: tuple[Any, ...], state: Any, each: Any = None
    ) -> list[Any]:
        futures, start = [], 0
        for i, count in enumerate(self._counts):
            message = pack((function, args, None if each is None else each[start : start + count]), CPU)
            self._counter["bytes"] += len(message)
            start += count
            task = (method, self._groups[i], None if state is None else state[i], message, self._anchors[i])
            with warnings.catch_warnings():
                # Dask's advice is to scatter, but scattered data cannot be recovered when a worker dies.
                warnings.filterwarnings("ignore", "Sending large graph")
                futures.append(self._client.submit(_run, *task, pure=False))
        return futures

    def _results(self, futures: list[Any]) -> list[Any]:
        messages = self._client.gather(futures)
        self._counter.update(rounds=1, bytes=sum(map(len, messages)))
        return [result for message in messages for result in unpack(message, CPU)]


def _describe(local: LocalDataset, _anchors: Any) -> dict[str, Any]:
    names = ("sizes", "stored", "n_columns", "n_outputs", "is_sparse", "is_single", "device", "accelerated")
    return {name: getattr(local, name) for name in names}


def _reply(pair: tuple[Any, bytes]) -> bytes:
    return pair[1]


def _run(method: str, local: LocalDataset, pair: Any, message: bytes, _anchors: Any) -> Any:
    backend, state = local.backend, None if pair is None else pair[0]
    with backend.active():
        function, args, each = unpack(message, backend)
        if method == "derive":
            return local.derive(function, *args)
        if method == "update":
            state, results = local.update(function, *args, state=state, each=each)
            return state, pack(results, backend)
        results = local.map(function, *args, state=state)
        return pack([summed(results)] if method == "sum" else results, backend)
