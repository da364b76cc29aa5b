"""Default fits on a GPU beside their peers on that GPU, and then the CuPy tests, within eight minutes.

Each case has a process of its own, so that a crash or a hang costs only its row.
"""

import json
import os
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from benchmarks.gpu_cases import CASES, COLUMNS
from benchmarks.measure import Report
from seraplot.backend import cuda

_ROOT = Path(__file__).parents[1]
_REHEARSAL_SCALE = 0.005
# Seconds for the whole command, and for its cases. A case may take this many times its share of what is left.
_LIMIT, _CASES_LIMIT, _SHARES = 465, 390, 2.5
_TESTS = "(cupy or real_gpu or cuda_tensors or cudf) and not beside_many_categories"


def run(args: Namespace, report: Report) -> None:
    began, failures = time.monotonic(), []
    if args.rehearse:
        report.line("\nA rehearsal on the CPU: none of these is a GPU figure.")
    else:
        report.line("\n" + subprocess.check_output([sys.executable, "-m", "seraplot"], text=True))
        cuda.device_count()  # says what is missing, if anything is
    scale = args.scale * (_REHEARSAL_SCALE if args.rehearse else 1)

    def rows() -> Iterator[list[str]]:
        for number, name in enumerate(CASES):
            seconds = (began + _CASES_LIMIT - time.monotonic()) * min(1, _SHARES / (len(CASES) - number))
            output, failure = _python(
                ["-m", "benchmarks.gpu_cases", name, str(scale), str(args.rehearse)], seconds
            )
            cells = dict(json.loads(line) for line in output.splitlines() if line.startswith('["'))
            failures.extend([f"{name}: {failure}"] * bool(failure))
            yield [name, *(cells.get(column, "") for column in COLUMNS)]

    report.table(["Generated float32 data", *COLUMNS], rows())
    for failure in failures:
        report.line(f"\n{failure}")
    output, failure = _python(
        ["-m", "pytest", "-q", "--tb=line", "-rf", "-k", _TESTS], began + _LIMIT - time.monotonic()
    )
    report.line(f"\nThe CuPy tests: {failure or 'no failure'}\n\n```text\n{output[-3000:]}\n```")
    sys.exit(bool(failures or failure))


def _python(arguments: list[str], seconds: float) -> tuple[str, str]:
    """What it printed, and why it did not finish, if it did not."""
    environment = os.environ | {"SCIPY_ARRAY_API": "1"}  # which scikit-learn's dispatch needs
    try:
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=_ROOT,
            env=environment,
            capture_output=True,
            timeout=max(1.0, seconds),
        )
    except subprocess.TimeoutExpired as late:
        return (late.stdout or b"").decode(), f"stopped after {late.timeout:.0f} s"
    last = (done.stderr.decode().strip().splitlines() or [f"exit status {done.returncode}"])[-1]
    return done.stdout.decode(), last if done.returncode else ""
