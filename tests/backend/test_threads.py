import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import ESTIMATORS, problem
from threadpoolctl import threadpool_info, threadpool_limits

from seraplot.backend import threads


def blas_limits():
    return [library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"]


def test_limit_of_one_is_respected():
    with threadpool_limits(1), threads.own_threads:
        assert set(threads.parallel_map(lambda _: threading.get_ident(), range(50))) == {
            threading.get_ident()
        }


def test_blas_limits_come_back_after_an_error():
    before = blas_limits()
    with pytest.raises(ZeroDivisionError), threads.own_threads:
        assert set(blas_limits()) == {1}
        threads.parallel_map(lambda i: 1 / (i - 7), range(50))
    assert blas_limits() == before


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_concurrent_fits_equal_the_serial_fit(kind):
    X, y = problem(kind, n=40_000, p=20, classes=3)
    before, serial = blas_limits(), kind().fit(X, y)
    with ThreadPoolExecutor(8) as pool:
        for model in pool.map(lambda _: kind().fit(X, y), range(8)):
            np.testing.assert_allclose(model.coef_, serial.coef_, rtol=1e-9)
    assert blas_limits() == before


def on_another_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def held_limits():
    with threads.own_threads:
        return set(blas_limits()), threads.thread_count()


def test_any_thread_holds_blas_and_gives_it_back():
    with threadpool_limits(2):  # which makes this thread the one that threadpoolctl obeys
        assert held_limits() == on_another_thread(held_limits) == ({1}, 2)
        assert set(blas_limits()) == {2}


def test_the_last_thread_out_restores_what_the_first_one_held():
    entered, may_leave = threading.Event(), threading.Event()

    def hold():
        with threads.own_threads:
            entered.set()
            may_leave.wait(10)

    with threadpool_limits(2):
        with threads.own_threads:
            (other := threading.Thread(target=hold)).start()
            entered.wait(10)
        assert set(blas_limits()) == {1}
        may_leave.set()
        other.join()
        assert set(blas_limits()) == {2}


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_fit_on_another_thread_gives_the_same_bits(kind):
    X, y = problem(kind, n=40_000, p=60, classes=3)
    with threadpool_limits(2):
        np.testing.assert_array_equal(
            kind().fit(X, y).coef_, on_another_thread(lambda: kind().fit(X, y)).coef_
        )


class Mkl(threading.local):
    """A library whose limit belongs to each thread."""

    internal_api, count = "mkl", 3

    def get_num_threads(self):
        return self.count

    def set_num_threads(self, count):
        self.count = count


def test_limits_that_belong_to_a_thread_are_held_on_each(monkeypatch):
    library, together = Mkl(), threading.Barrier(2, timeout=10)
    monkeypatch.setattr(
        threads, "_blas_libraries", lambda own: [library] * (threads._is_per_thread(library) == own)
    )
    monkeypatch.setattr(threads, "own_threads", threads._Threads())

    def counts():
        with threads.own_threads:
            inside = threads.parallel_map(lambda _: (together.wait(), library.count)[1], range(2))
        return inside, library.count

    with threads.own_threads:
        assert on_another_thread(counts) == ([1, 1], 3)
    assert library.count == 3
