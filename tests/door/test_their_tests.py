import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import sklearn

MODULES = [
    "sklearn.linear_model.tests.test_sgd",
    "sklearn.linear_model.tests.test_logistic",
    "sklearn.svm.tests.test_svm",
    "sklearn.svm.tests.test_sparse",
]


@pytest.mark.skipif(not sklearn.__version__.startswith("1.9."), reason="the failures are listed for 1.9")
def test_scikit_learns_own_tests_pass_but_for_the_listed_ones(tmp_path):
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "their_tests", "-q", "--tb=short", "--pyargs", *MODULES],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parent)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-5000:]
    assert int(re.findall(r"(\d+) passed", result.stdout)[-1]) > 300
