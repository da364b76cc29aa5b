"""`place` runs a test on every backend, and `place_sparse` on those that have sparse matrices."""

import array_api_strict
import numpy as np
import pytest
import scipy.sparse
from support import STAND_IN

from seraplot.backend import cuda


def require_cupy():
    try:
        cuda.device_count()
    except cuda.NoGpu:
        pytest.skip("no GPU is present")
    return pytest.importorskip("cupy")


@pytest.fixture(params=["numpy", "strict", "torch", "cupy"])
def place(request):
    """Puts a NumPy array on a backend. array-api-strict's second device stands in for a GPU."""
    if request.param == "strict":
        return lambda array: array_api_strict.asarray(array, device=STAND_IN)
    if request.param == "torch":
        return pytest.importorskip("torch").tensor
    return require_cupy().asarray if request.param == "cupy" else np.asarray


@pytest.fixture(params=["scipy", "cupyx"])
def place_sparse(request):
    if request.param == "scipy":
        return scipy.sparse.csr_array
    require_cupy()
    import cupyx.scipy.sparse

    return lambda array: cupyx.scipy.sparse.csr_matrix(scipy.sparse.csr_matrix(array))


@pytest.fixture
def cupy():
    return require_cupy()


@pytest.fixture(autouse=True)
def own_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("SERAPLOT_CHECKPOINT_DIR", str(tmp_path / "checkpoints"))
    monkeypatch.delenv("SERAPLOT_DEVICE", raising=False)
