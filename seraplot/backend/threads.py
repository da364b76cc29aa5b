"""CPU threads for a fit.

BLAS threads spin while they wait, which makes small products slow and shared cores ruinous.
So a fit holds BLAS to one thread and spreads whole chunks over threads that sleep when idle.
It takes as many as BLAS was allowed, which honours threadpoolctl and joblib.
"""

import contextvars
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import scipy.linalg  # noqa: F401  (loads SciPy's BLAS before the libraries are listed)
from threadpoolctl import OpenBLASController, ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")

_inside_task = contextvars.ContextVar("inside_task", default=False)


@functools.cache
def _blas_libraries(is_per_thread: bool) -> list[Any]:
    found = ThreadpoolController().select(user_api="blas").lib_controllers
    return [library for library in found if _is_per_thread(library) == is_per_thread]


def _is_per_thread(library: Any) -> bool:
    """Whether threadpoolctl sets its limit for the calling thread alone."""
    return bool(
        library.internal_api == "mkl"
        or getattr(library, "threading_layer", None) == "openmp"
        and library.internal_api == "openblas"
    )


def _limit(is_per_thread: bool, counts: list[int] | None = None) -> list[int]:
    """Set the limits of one kind of library to 1 and return what they were, or give `counts` back."""
    if not (libraries := _blas_libraries(is_per_thread)):
        return []
    before = counts or [library.get_num_threads() for library in libraries]
    if max(before) == 1:
        return before
    # threadpoolctl obeys only the first thread that set a shared OpenBLAS, until that claim is cleared.
    OpenBLASController.clear_controlling_thread(force=True)
    for library, count in zip(libraries, counts or [1] * len(libraries), strict=True):
        library.set_num_threads(count)
    OpenBLASController.clear_controlling_thread()
    return before


class _Own(threading.local):
    depth = 0
    limits: list[int]


class _Threads:
    """A context that holds BLAS to one thread, and lets `parallel_map` use those it had.

    Nested and concurrent fits share one hold on the limits that belong to the process. Those that belong
    to a thread are held by each.
    """

    def __init__(self) -> None:
        self.holders, self.own = 0, _Own()
        self.limits: list[int] = []
        self.renew()

    def renew(self) -> None:
        self.lock = threading.Lock()
        self.pool = ThreadPoolExecutor(os.cpu_count(), "seraplot", initializer=_limit, initargs=(True,))

    def hold(self) -> bool:
        """Enter, unless this thread is inside already. Returns whether it did."""
        if is_first := not self.own.depth:
            self.__enter__()
        return is_first

    def __enter__(self) -> None:
        if not self.own.depth:
            with self.lock:
                self.limits = self.limits if self.holders else _limit(False)
                self.holders += 1
            self.own.limits = _limit(True)
        self.own.depth += 1

    def __exit__(self, *_: Any) -> None:
        self.own.depth -= 1
        if not self.own.depth:
            _limit(True, self.own.limits)
            with self.lock:
                self.holders -= 1
                if not self.holders:
                    _limit(False, self.limits)


own_threads = _Threads()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=own_threads.renew)  # a child inherits the pool without its threads


def thread_count() -> int:
    """How many threads `parallel_map` would use here."""
    if _inside_task.get() or not own_threads.own.depth:
        return 1
    return min(own_threads.limits + own_threads.own.limits, default=1)


def parallel_map(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`function` of each item, in order. The caller works too, so a busy machine costs no waiting."""
    if len(items) < 2 or (helpers := min(thread_count(), len(items)) - 1) < 1:
        return [function(item) for item in items]
    results: list[Any] = [None] * len(items)
    pending = iter(range(len(items)))

    def work() -> None:
        _inside_task.set(True)
        try:
            for index in pending:
                results[index] = function(items[index])
        finally:
            for _ in pending:  # after an error or Ctrl-C the other threads start nothing new
                pass

    futures = [own_threads.pool.submit(contextvars.copy_context().run, work) for _ in range(helpers)]
    contextvars.copy_context().run(work)
    for future in futures:
        if not future.cancel():
            future.result()
    return results


def prefetched(load: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`load` of each item, running one item ahead of the consumer on another thread."""
    with ThreadPoolExecutor(1, thread_name_prefix="seraplot-upload") as loader:
        ready = None
        for item in items:
            following = loader.submit(load, item)
            if ready is not None:
                yield ready.result()
            ready = following
        if ready is not None:
            yield ready.result()
