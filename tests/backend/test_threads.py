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
