"""`python -m seraplot`: the versions, the devices, and where "auto" would fit."""

import argparse
import platform
import sys
from importlib import metadata

import seraplot
from seraplot.backend import cuda, devices, threads


def report() -> list[str]:
    lines = [f"seraplot {seraplot.__version__}", f"Python {platform.python_version()}"]
    names = [
        "numpy",
        "scipy",
        "scikit-learn",
        "array-api-compat",
        *metadata.packages_distributions().get("cupy", ()),
    ]
    lines += [f"{name} {metadata.version(name)}" for name in dict.fromkeys(names)]
    lines.append(f"GPUs need CuPy {'.'.join(map(str, cuda.OLDEST))} or later, for CUDA 12 or 13")
    with threads.own_threads:
        lines += ["", "Devices", f"  cpu: {threads.thread_count()} threads"]
    request, obstacle = devices.resolve("auto"), None
    try:
        lines += [f"  cuda:{index}: {cuda.describe(index)}" for index in range(cuda.device_count())]
        name = devices.gpu(request if request.startswith("cuda") else "cuda").name
    except RuntimeError as error:
        obstacle = str(error)
    setting = f"{devices.VARIABLE}={request}"
    if request == "cpu":
        choice = f"uses the CPU, because {setting}"
    elif obstacle:
        choice = (
            f"uses the CPU, because {obstacle}"
            if request == "auto"
            else f"fails, because {setting} and {obstacle}"
        )
    elif request == "auto":
        choice = f"uses {name} for data that is on it or large enough to repay the transfer, and else the CPU"
    else:
        choice = f"uses {name}, because {setting}"
    return [*lines, "", f'device="auto" {choice}.', f"Checkpoints are in {seraplot.checkpoint_dir()}"]


if __name__ == "__main__":
    argparse.ArgumentParser("python -m seraplot", description=__doc__).parse_args()
    try:
        print("\n".join(report()))
    except ValueError as error:
        sys.exit(str(error))
