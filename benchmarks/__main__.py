"""Time seraplot beside its peers. Each suite prints Markdown tables."""

import argparse
import importlib
import warnings
from pathlib import Path

from benchmarks.measure import Report

SUITES = {
    "fit": "default fits beside scikit-learn's",
    "interfaces": "predicting, memory, growth, other forms of input, and threads",
    "features": "L1, squared hinge, warm starts, checkpoints and the rest",
    "streams": "partial_fit on hashed, dense and changing streams",
    "many": "many classes, labels and targets",
    "path": "PathCV beside grid searches and scikit-learn's sweeps",
    "scaling": "a memory map, and Dask workers",
    "gpu": "fits on a GPU beside their peers, then the CuPy tests",
    "estimate": "launches and bytes of GPU fits, counted on the CPU",
}

if __name__ == "__main__":
    epilog = "\n".join(f"  {name:12}{about}" for name, about in SUITES.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=f"suites:\n{epilog}",
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("suite", nargs="?", default="fit", choices=SUITES)
    parser.add_argument("--data", type=Path, help="fit: a folder of more data sets, as .npz or LIBSVM files")
    parser.add_argument("--chart", type=Path, help="fit: draw the ratios to this file")
    parser.add_argument(
        "--scale", type=float, default=1.0, help="multiply the rows of generated data by this"
    )
    parser.add_argument("--rehearse", action="store_true", help="gpu: run on the CPU, at a small scale")
    parser.add_argument("--out", type=Path, help="also write the tables to this file")
    args = parser.parse_args()
    warnings.simplefilter("ignore")  # peers that stop short are shown by their excess
    importlib.import_module(f"benchmarks.{args.suite}").run(args, Report(args.out))
