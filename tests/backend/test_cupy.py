"""What only CuPy's backend does."""

import numpy as np
import pytest
import scipy.sparse

import seraplot as sp
from seraplot.backend import cuda, memory
from seraplot.backend.matrix import Csr


@pytest.fixture
def gpu(cupy):
    with (backend := cuda.working_backend(0)).active(), memory.budget(2**28):
        yield backend


@pytest.mark.parametrize(("count", "size"), [(1, 5), (3, 5), (2, 300)])
def test_a_system_is_solved_and_its_right_side_kept(gpu, count, size):
    rng = np.random.default_rng(0)
    rows, right = rng.normal(size=(count, size, 2 * size)), rng.normal(size=(count, size))
    solve, placed = gpu.solver(gpu.asarray(rows @ rows.mT)), gpu.asarray(right)
    for _ in range(2):
        np.testing.assert_allclose(
            (rows @ rows.mT @ solve(placed).get()[..., None])[..., 0], right, atol=1e-9
        )


@pytest.mark.parametrize("count", [1, 3])
def test_a_factorisation_that_fails_is_lifted(gpu, count):
    matrices = np.ones((count, 4, 4)) - 1e-12 * np.eye(4)
    solution = gpu.solver(gpu.asarray(matrices))(gpu.asarray(np.ones((count, 4)))).get()
    np.testing.assert_allclose(solution.sum(axis=1), 1.0, rtol=1e-6)


@pytest.mark.parametrize("shape", [(9000,), (1, 9000), (3, 9000), (2, 3, 9000), (3, 10), (1, 1)])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("keepdims", [False, True])
def test_reductions_are_numpys(gpu, shape, order, keepdims):
    values = np.asarray(np.random.default_rng(0).normal(size=shape), order=order)
    placed = gpu.asarray(values)
    for name in ("sum", "mean", "max"):
        for axis in (None, 0, -1):
            found, expected = (
                getattr(xp, name)(own, axis=axis, keepdims=keepdims)
                for xp, own in ((gpu.xp, placed), (np, values))
            )
            np.testing.assert_allclose(found.get(), expected, atol=1e-10, strict=True)
    np.testing.assert_allclose(gpu.dots(placed, placed).get(), np.vecdot(values, values), strict=True)
    np.testing.assert_allclose(gpu.square_sums(placed, None).get(), (values**2).sum())


@pytest.mark.parametrize("budget", [2**28, 1000])
def test_a_matrix_that_is_used_again_gets_a_transposed_copy_if_there_is_room(gpu, budget):
    matrix = scipy.sparse.random_array((50, 40), density=0.2, rng=0, format="csr")
    placed, values = Csr(gpu.upload(matrix), gpu), np.arange(50.0)[None]
    with memory.budget(budget):
        for _ in range(3):
            np.testing.assert_allclose(placed.rmatvec(gpu.asarray(values)).get(), values @ matrix)
    assert placed._transposed.format == ("csr" if budget > 1000 else "csc")
    np.testing.assert_array_equal(placed.dense().get(), matrix.toarray())


@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, lambda X: X.astype(">f4")])
def test_an_upload_in_pieces_is_whole(gpu, form, monkeypatch):
    monkeypatch.setattr(cuda, "_PINNED_BYTES", 1000)
    X = np.arange(7007.0).reshape(-1, 7)
    np.testing.assert_array_equal(gpu.upload(form(X)).get(), X)


def test_tf32_is_off_during_a_fit_and_back_after_it(cupy, monkeypatch):
    core, seen = cupy._core, set()
    before, tf32, read = (
        core.get_compute_type(np.float32),
        core._routines_linalg.COMPUTE_TYPE_TF32,
        cuda.CupyBackend.read,
    )
    monkeypatch.setattr(
        cuda.CupyBackend, "read", lambda *args: seen.add(core.get_compute_type(np.float32)) or read(*args)
    )
    core.set_compute_type(np.float32, tf32)
    try:
        sp.LinearSVC(device="cuda").fit(np.eye(4, dtype=np.float32), [0, 1, 0, 1])
        assert seen and tf32 not in seen and core.get_compute_type(np.float32) == tf32
    finally:
        core.set_compute_type(np.float32, before)
