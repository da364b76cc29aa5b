"""Every Python example in the docs runs."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file
from support import ESTIMATORS, blobs, problem

ROOT = Path(__file__).parents[1]


def scripts():
    """A page's examples share one script, but one with a `__main__` guard is a script of its own.

    Its workers import it, and would otherwise all run the rest of the page at once, on the same files.
    """
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        blocks = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)
        blocks = [block for block in blocks if "import torch" not in block or find_spec("torch")]
        programs = [block for block in blocks if "__main__" in block]
        shared = "\n".join(block for block in blocks if block not in programs)
        yield from (pytest.param(code, id=page.name) for code in [shared, *programs] if code)


def run(*args, cwd=None):
    environment = os.environ | {"MPLBACKEND": "agg", "PYTHONUTF8": "1"}
    return subprocess.run(
        [sys.executable, *map(str, args)], cwd=cwd, env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize("code", list(scripts()))
def test_examples(code, tmp_path, request):
    if "import cupy" in code:
        request.getfixturevalue("cupy")
    (tmp_path / "example.py").write_text(code, "utf-8")
    result = run("example.py", cwd=tmp_path)
    assert result.returncode == 0 and "Warning" not in result.stderr, result.stderr


def test_main_job(tmp_path):
    X, y = problem(ESTIMATORS[0])
    dump_svmlight_file(X, y, str(tmp_path / "data.svm"))
    for args in ([], [tmp_path / "data.svm"]):
        result = run(ROOT / "docs/examples/compare.py", *args)
        assert (result.returncode, result.stderr) == (0, "")
        assert all(kind.__name__ in result.stdout for kind in ESTIMATORS)
    (tmp_path / "bad.svm").write_text("a,b\n1,2\n")
    result = run(ROOT / "docs/examples/compare.py", tmp_path / "bad.svm")
    assert result.returncode == 1 and "bad.svm" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("form", ["npy", "npz", "pt"])
def test_probe_reads_embeddings_and_matches_logistic_regression(form, tmp_path):
    X, y = blobs(600, 8, 12, 1.0)
    files = [tmp_path / name for name in (["y.npy", "X.npy"] if form == "npy" else [f"both.{form}"])]
    if form == "npy":
        np.save(files[0], y.astype(str))
        np.save(files[1], X.astype(np.float16))
    elif form == "npz":
        np.savez(files[0], labels=y[:, None], features=X)
    else:
        torch = pytest.importorskip("torch")
        torch.save({"features": torch.tensor(X).bfloat16(), "labels": torch.tensor(y)}, files[0])
    result = run(ROOT / "docs/examples/probe.py", *files, "-C", 1)
    assert (result.returncode, result.stderr) == (0, "")
    ours, theirs = (np.array(line.split()[1:4], float) for line in result.stdout.splitlines()[-2:])
    np.testing.assert_allclose(ours, theirs, atol=0.02)
    assert 0.5 < ours[0] < ours[1]


def test_probe_makes_its_own_embeddings_and_names_a_bad_file(tmp_path):
    assert "proven within" in run(ROOT / "docs/examples/probe.py", "--alone").stdout
    np.save(tmp_path / "X.npy", np.eye(3))
    result = run(ROOT / "docs/examples/probe.py", tmp_path / "X.npy")
    assert result.returncode == 1 and "found [(3, 3)]" in result.stderr and "Traceback" not in result.stderr
