import numpy as np
import pytest
import scipy.sparse
from support import host

from seraplot.backend.checksum import MODULUS, checksum
from seraplot.inputs.features import read_features


def example(n=40, p=7, dtype=np.float64):
    rng = np.random.default_rng(0)
    return (rng.normal(size=(n, p)) * (rng.random((n, p)) < 0.5)).astype(dtype)


def check_operations(X, placed):
    matrix, rng = read_features(placed).matrix, np.random.default_rng(1)
    backend, (n, p), tolerance = matrix.backend, X.shape, 1e3 * np.finfo(X.dtype).eps * len(X) ** 0.5
    W, R, weights, centre = (
        rng.normal(size=(3, p)),
        rng.normal(size=(3, n)),
        rng.random(n),
        rng.normal(size=p),
    )
    put, centred = backend.asarray, X - centre
    with backend.active():
        pairs = [
            (matrix.scores(put(W)), W @ X.T),
            (matrix.scores(put(W[0])), X @ W[0]),
            (matrix.rmatvec(put(R)), R @ X),
            (matrix.square_rmatvec(put(R)), R @ X**2),
            (matrix.square_scores(put(W[0])), X**2 @ W[0]),
            (matrix.scatter(put(weights), put(centre)), centred.T @ (weights[:, None] * centred)),
            (matrix.rows(3, 9).dense(), X[3:9]),
            (matrix.take(put([8, 2, 5])).dense(), X[[8, 2, 5]]),
            (matrix.columns(put([1, 4])).dense(), X[:, [1, 4]]),
            (matrix.take_runs(put([1, 4]), 3).dense(), X[[3, 4, 5, 12, 13, 14]]),
            (matrix.take(put([8, 2, 5])).ending_in(put(X[:2].astype(float))).dense(), X[[8, 0, 1]]),
        ]
    for result, expected in pairs:
        assert host(result).dtype == np.float64
        np.testing.assert_allclose(host(result), expected, atol=tolerance)
    assert host(matrix.array).dtype == X.dtype


# The larger size is spread over threads.
@pytest.mark.parametrize("shape", [(40, 7), (30_000, 80)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
class TestOperations:
    @pytest.mark.parametrize("order", ["C", "F"])
    def test_dense(self, place, shape, dtype, order):
        X = np.asarray(example(*shape, dtype), order=order)
        check_operations(X, place(X))

    def test_sparse(self, place_sparse, shape, dtype):
        X = example(*shape, dtype)
        check_operations(X, place_sparse(X))


def checksum_of(X, first_row=0):
    matrix = read_features(X).matrix
    with matrix.backend.active():
        return checksum(matrix, first_row)


def test_checksum_ignores_device_layout_and_partitioning(place, place_sparse):
    X = example(dtype=np.float32)
    forms = [place(X), place_sparse(X), np.asfortranarray(X), X.astype(float), scipy.sparse.coo_array(X)]
    assert {checksum_of(form) for form in forms} == {(checksum_of(X[:9]) + checksum_of(X[9:], 9)) % MODULUS}


def test_checksum_sees_small_changes():
    X = example() + 1
    nudged, flipped = X.copy(), X.copy()
    nudged[7, 3] = np.nextafter(X[7, 3], 9)
    flipped[7, :2] *= -1
    variants = [X, nudged, flipped, X[::-1], X[:, ::-1], -X]
    assert len({checksum_of(variant) for variant in variants}) == len(variants)
