"""A file larger than the memory that the fit takes, and Dask workers."""

import importlib
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import seraplot as sp
from benchmarks.measure import Report, objective, peak_bytes, ratio, seconds, timed
from benchmarks.peers import optimum, sklearn_twin
from benchmarks.problems import dense

KINDS = (sp.LinearSVC, sp.SGDClassifier)
Rows = Iterator[list[Any]]
_LOOPBACK = {"host": "127.0.0.1", "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
_PEER_PASSES = 30


def run(args: Namespace, report: Report) -> None:
    report.table(["Model", "File", "In memory", "Memory map", "Ratio", "Allocated"], _mapped(args.scale))
    report.table(["Model", "Where", "Time", "excess", "Rounds", "Bytes"], _cluster(args.scale))


def _mapped(scale: float) -> Rows:
    X, y = dense(1e7 * scale, 100, dtype=np.float32)
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder, "X.npy"), X)
        mapped = np.load(path, mmap_mode="r")
        for model in (kind(device="cpu") for kind in KINDS):
            allocated = peak_bytes(
                lambda m=model: m.fit(mapped, y)
            )  # which also brings the file into the cache
            own, on_disk = (
                min(timed(lambda m=model, X=form: m.fit(X, y))[0] for _ in range(2)) for form in (X, mapped)
            )
            figures = seconds(own), seconds(on_disk), ratio(on_disk / own), f"{allocated / 1e9:.2f} GB"
            yield [type(model).__name__, f"{X.nbytes / 1e9:.1f} GB", *figures]


def _cluster(scale: float) -> Rows:
    import dask.array as da
    from distributed import Client, wait

    X, y = dense(2e6 * scale, 100, dtype=np.float32)
    best = {kind: optimum(kind(device="cpu"), X, y) for kind in KINDS}

    def row(model: Any, where: str, elapsed: float) -> list[Any]:
        last, excess = model.history_[-1], objective(model, X, y) / best[type(model)] - 1
        traffic = [last["rounds"], f"{last['bytes'] / 1e6:.1f} MB"] if "rounds" in last else ["", ""]
        return [type(model).__name__, where, seconds(elapsed), f"{excess:.0e}", *traffic]

    for model in (kind(device="cpu") for kind in KINDS):
        yield row(model, "in memory", timed(lambda m=model: m.fit(X, y))[0])
    with tempfile.TemporaryDirectory() as folder:
        da.to_npy_stack(folder, da.from_array(X, chunks=(len(X) // 16, -1), name=False))
        for count in (1, 2):
            with Client(n_workers=count, threads_per_worker=1, dashboard_address=None, **_LOOPBACK) as client:
                lazy = client.persist(
                    [da.from_npy_stack(folder, mmap_mode=None), da.from_array(y, chunks=len(X) // 16)]
                )
                wait(lazy)
                for library in ("seraplot", "dask_ml.wrappers"):  # or a first fit would time their import
                    client.run(_load, library)
                where = f"{count} worker{'s' * (count > 1)}"
                for model in (kind(device="cpu") for kind in KINDS):
                    yield row(model, where, timed(lambda m=model, lazy=lazy: m.fit(*lazy))[0])
                once = sp.SGDClassifier(device="cpu", max_iter=1)
                yield row(once, f"{where}, one iteration", timed(lambda m=once, lazy=lazy: m.fit(*lazy))[0])
                for name, settings in (
                    ("defaults", {}),
                    ("averaged", {"average": True, "learning_rate": "constant", "eta0": 1e-3}),
                ):
                    elapsed, excess, passes = _incremental(lazy, X, y, best[sp.SGDClassifier], settings)
                    yield [
                        f"dask-ml Incremental, {name}, {passes} pass{'es' * (passes > 1)}",
                        where,
                        seconds(elapsed),
                        f"{excess:.0e}",
                        "",
                        "",
                    ]


def _load(library: str) -> None:
    importlib.import_module(library)


def _incremental(
    lazy: Any, X: np.ndarray, y: np.ndarray, best: float, settings: dict[str, Any]
) -> tuple[float, float, int]:
    """Passes until the objective is within 1% of the optimum. Checking that is not timed."""
    from dask_ml.wrappers import Incremental

    ours, elapsed = sp.SGDClassifier(), 0.0
    peer = Incremental(sklearn_twin(ours, **settings), random_state=0)
    for passes in range(1, _PEER_PASSES + 1):  # noqa: B007
        start = time.perf_counter()
        peer.partial_fit(*lazy, classes=[0, 1])
        elapsed += time.perf_counter() - start
        if (excess := objective(ours, X, y, peer.estimator_) / best - 1) <= 0.01:
            break
    return elapsed, excess, passes
