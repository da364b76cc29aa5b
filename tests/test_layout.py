import ast
import re
import tomllib
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "seraplot"
LAYERS = [
    "backend",
    "objectives",
    "data",
    "solvers",
    "persistence",
    "inputs",
    "estimators",
    "tuning",
    "sklearn",
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.split(".")


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way(layer):
    for path in (PACKAGE / layer).rglob("*.py"):
        for top, *rest in imports(path):
            assert top != "seraplot" or LAYERS.index(rest[0]) <= LAYERS.index(layer), path
            assert top != "sklearn" or layer in ("inputs", "estimators", "tuning", "sklearn"), path
            assert top not in ("cupy", "cupyx") or path.name.startswith("cuda"), path


def test_the_distribution_is_not_named_after_a_strangers_package():
    project = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text("utf-8"))["project"]
    needed = [
        re.match(r"[\w-]+", line)[0] for extra in project["optional-dependencies"].values() for line in extra
    ]
    assert project["name"] == "seraplot-linear" and "seraplot" not in needed
