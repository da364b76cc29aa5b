"""Dask arrays and data frames. Dask is imported only once one of its collections has been passed."""

import itertools
import math
import os
import platform
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from seraplot.backend import devices
from seraplot.backend.cpu import CPU
from seraplot.backend.matrix import spans
from seraplot.backend.stored import is_store
from seraplot.data.cluster import ClusterDataset
from seraplot.data.dataset import Dataset
from seraplot.inputs.table import Table, local_dataset
from seraplot.inputs.target_columns import column_count, read_columns
from seraplot.inputs.targets import length_message, read_vector

Reader: TypeAlias = Callable[[Any, Any, Any, int], Table]  # X, y, weights and the first row


def is_collection(value: Any) -> bool:
    return hasattr(type(value), "__dask_graph__")


def in_memory(value: Any) -> Any:
    """A vector that goes with an X in memory, which it may as well join there."""
    if is_collection(value):
        return value.compute()
    return value[0 : value.shape[0]] if is_store(value) and value.shape else value


@contextmanager
def cluster_client() -> Iterator[Any]:
    """The user's client, or else one that runs on threads of this process for the duration."""
    import dask
    import distributed

    client = dask.config.get("scheduler", None)
    if not isinstance(client, distributed.Client):
        try:
            client = distributed.get_client()
        except ValueError:
            client = None
    if client is not None:
        yield client
        return
    # Schedulers and workers serve HTTP even without a dashboard, by default on every interface.
    loopback = {
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with distributed.Client(processes=False, dashboard_address=None, **loopback) as client:
        yield client


def rows_in_memory(X: Any, rows: np.ndarray) -> Any:
    """The numbered rows of an array or a frame."""
    distinct, order = np.unique(rows, return_inverse=True)
    if hasattr(X, "chunks"):
        X = X.compute_chunk_sizes() if np.isnan(X.shape[0]) else X
        return X[distinct].compute()[order]
    starts = np.cumsum([0, *X.map_partitions(len).compute()])

    def picked(frame: Any, partition_info: dict[str, int]) -> Any:
        first = starts[partition_info["number"]]
        return frame.iloc[distinct[(distinct >= first) & (distinct < first + len(frame))] - first]

    return X.map_partitions(picked, meta=X._meta).compute().iloc[order]


def whole_rows(X: Any) -> Any:
    """X with each row in one chunk."""
    if hasattr(X, "to_dask_array") and X.ndim == 1:  # a series, whose cells may be vectors
        return X
    if X.ndim != 2:
        raise ValueError(f"X must be a 2D array, but is {X.ndim}D with shape {X.shape}.")
    return X if hasattr(X, "columns") or X.numblocks[1] == 1 else X.rechunk({1: -1})


@dataclass(frozen=True)
class Chunks:
    """Futures of the non-empty chunks of X, each with its part of y and of the weights."""

    client: Any
    triples: list[tuple[Any, Any, Any]]
    first_rows: list[int]

    def each(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """Futures of `function(X, y, weights, *args, first_row)`."""
        places = zip(self.triples, self.first_rows, strict=True)
        return [
            self.client.submit(function, *triple, *args, first_row, pure=False)
            for triple, first_row in places
        ]


def _as_array(series: Any) -> Any:
    with warnings.catch_warnings():  # labels are meant to become objects
        warnings.filterwarnings("ignore", ".*converting pandas extension dtypes")
        return series.to_dask_array()


def _persisted(client: Any, values: list[Any]) -> list[Any]:
    """X and its vectors, computed together so that steps which they share, such as a shuffle, agree.

    Dask computes frames and arrays apart, so an array X takes its vectors as arrays.
    """
    if hasattr(values[0], "chunks"):
        values = [_as_array(value) if hasattr(value, "to_dask_array") else value for value in values]
    for mark in ("chunks", "to_dask_array"):
        places = [i for i, value in enumerate(values) if is_collection(value) and hasattr(value, mark)]
        done = dict(zip(places, client.persist([values[i] for i in places]) if places else [], strict=True))
        values = [done.get(i, value) for i, value in enumerate(values)]
    return values


def aligned_chunks(client: Any, X: Any, y: Any, weights: Any, classifies: bool) -> Chunks:
    import dask
    import dask.array as da
    from distributed import futures_of

    X, y, weights = _persisted(client, [whole_rows(X), y, weights])

    def chunk_futures(collection: Any) -> list[Any]:
        return sorted(futures_of(collection), key=lambda future: future.key[1:])

    blocks = chunk_futures(X)
    sizes = list(X.chunks[0]) if hasattr(X, "chunks") else [math.nan]
    if np.isnan(sizes).any():
        sizes = [shape[0] for shape in client.gather(client.map(np.shape, blocks))]
    blocks = [block for block, size in zip(blocks, sizes, strict=True) if size]
    sizes = [size for size in sizes if size]
    if not sizes:
        raise ValueError("X has no rows: found 0 sample(s) while a minimum of 1 is required.")
    starts = np.cumsum([0, *sizes]).tolist()

    def cut(vector: Any, name: str) -> list[Any]:
        if vector is None or np.isscalar(vector):
            return [vector] * len(sizes)
        if hasattr(vector, "to_dask_array"):
            vector = _as_array(vector)
        elif name == "y" and column_count(vector) > 1 and not is_collection(vector):
            matrix = devices.place(read_columns(vector, starts[-1], classifies).matrix, CPU, is_whole=True)
            pieces = (matrix.take(np.arange(a, b)).array for a, b in itertools.pairwise(starts))
            return list(client.compute([dask.delayed(piece, traverse=False) for piece in pieces]))
        elif not is_collection(vector):
            own = read_vector(vector, name, starts[-1])
            vector = da.from_array(own.backend.to_host(own.values), chunks=-1, name=False)
        if np.isnan(vector.shape[0]):
            vector = client.persist(vector)
            lengths = client.gather(client.map(len, chunk_futures(vector)))[
                :: math.prod(vector.numblocks[1:])
            ]
            vector = da.Array(
                vector.dask, vector.name, (tuple(lengths), *vector.chunks[1:]), meta=vector._meta
            )
        if vector.shape[0] != starts[-1]:
            raise ValueError(length_message(name, starts[-1], vector.shape[0]))
        return chunk_futures(client.persist(vector.rechunk((tuple(sizes), *vector.shape[1:]))))

    return Chunks(
        client, list(zip(blocks, cut(y, "y"), cut(weights, "sample_weight"), strict=True)), starts[:-1]
    )


class ClusterTables:
    """Tables on the workers that hold their chunks of X."""

    def __init__(self, chunks: Chunks, read: Reader, summarise: Callable[[Table], Any]) -> None:
        self._chunks, self._read = chunks, read
        self.summaries = chunks.client.gather(chunks.each(_summarise, read, summarise))

    def dataset(self, classes: np.ndarray | None, device: str) -> Dataset:
        client, triples = self._chunks.client, self._chunks.triples
        holders, threads = client.who_has([triple[0] for triple in triples]), client.nthreads()
        by_worker = defaultdict(list)
        for i, triple in enumerate(triples):
            by_worker[min(holders.get(triple[0].key, ()), default=None)].append(i)
        workers, members = zip(
            *(
                (worker, own[a:b])
                for worker, own in by_worker.items()
                for a, b in spans(len(own), threads.get(worker, 1))
            ),
            strict=True,
        )
        # Workers of one machine that see the same GPUs share their memory.
        seen = client.run(_devices_seen)
        sharers, groups = Counter(seen.get(worker) for worker in workers), []
        for worker, group in zip(workers, members, strict=True):
            own, first_rows = [list(triples[i]) for i in group], [self._chunks.first_rows[i] for i in group]
            settings = self._read, classes, device, sharers[seen.get(worker)]
            groups.append(client.submit(_build, own, first_rows, *settings, pure=False))
        return ClusterDataset(
            client, groups, [[triples[i][0] for i in group] for group in members], Counter()
        )


def _devices_seen() -> tuple[str, str | None]:
    return platform.node(), os.environ.get("CUDA_VISIBLE_DEVICES")


def _summarise(
    X: Any, y: Any, weights: Any, read: Reader, summarise: Callable[[Table], Any], first_row: int
) -> Any:
    return summarise(read(X, y, weights, first_row))


def _build(
    triples: list[Any], first_rows: list[int], read: Reader, classes: Any, device: str, sharers: int
) -> Dataset:
    return local_dataset(
        [read(X, y, weights, row) for (X, y, weights), row in zip(triples, first_rows, strict=True)],
        classes,
        device,
        sharers=sharers,
    )


def map_rows(X: Any, function: Callable[[Any], Any], empty: Any) -> Any:
    """A lazy Dask array of `function` of each chunk of rows; `empty` is its result for no rows."""
    import dask
    import dask.array as da

    X = whole_rows(X)
    blocks = np.ravel(X.to_delayed()) if hasattr(X, "chunks") else X.to_delayed()
    sizes = X.chunks[0] if hasattr(X, "chunks") else [np.nan] * len(blocks)
    task = dask.delayed(_on_rows, pure=False)
    shared = dask.delayed(function, traverse=False, pure=False)
    parts = [
        da.from_delayed(task(block, shared, empty), (size, *empty.shape[1:]), meta=empty)
        for block, size in zip(blocks, sizes, strict=True)
    ]
    return da.concatenate(parts)


def _on_rows(block: Any, function: Callable[[Any], Any], empty: Any) -> Any:
    return function(block) if block.shape[0] else empty
