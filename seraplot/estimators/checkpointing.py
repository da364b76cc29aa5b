"""A run of the driver as arrays and JSON, and the identity of the fit that it belongs to."""

from typing import Any

import numpy as np

from seraplot.backend.checksum import MODULUS, checksum
from seraplot.backend.matrix import Dense
from seraplot.data.conditioning import Origin
from seraplot.data.dataset import RowState
from seraplot.data.partition import Partition
from seraplot.inputs.training import Training
from seraplot.persistence import values
from seraplot.persistence.files import Record
from seraplot.solvers.certificate import Bound
from seraplot.solvers.driver import Driver
from seraplot.solvers.groups import Group, Run
from seraplot.solvers.method import STATE_REVISION
from seraplot.solvers.problem import Model

_MAY_CHANGE = ("max_iter", "tol", "device", "verbose", "output_type")
_VECTORS = ("objective", "value", "record", "waited")


def identity(model: Any, training: Training, known: dict[str, Any]) -> dict[str, Any]:
    """What may not change between the calls of one run, by the names that an error gives."""
    params, classes, data = model.get_params(), training.classes, training.data
    named: dict[str, Any] = {"the estimator": type(model).__name__}
    named |= {name: value for name, value in params.items() if name not in _MAY_CHANGE}
    # A generator moves on with each call, so the checkpoint stores the seed that was drawn.
    if isinstance(params["random_state"], np.random.RandomState):
        named["random_state"] = "a RandomState"
    if isinstance(params.get("class_weight"), dict):
        named["class_weight"] = dict(sorted(params["class_weight"].items(), key=str))
    if "feature_names_in_" in known:
        named["the list of column names in the X data"] = known["feature_names_in_"].tolist()
    if classes is not None:
        labels = classes if classes.dtype.hasobject else classes.astype(str)
        named["the list of classes in the y data"] = labels.tolist()
    named["the shape of X"] = [data.n_rows, data.n_columns]
    named["the number of outputs"] = data.n_outputs
    named["the dtype of X"] = "float32" if data.is_single else "float64"
    for name, value in zip(("X", "y", "sample_weight"), data.sum(_checksums), strict=True):
        named[f"the {name} data"] = f"{value % MODULUS:016x}"
    return {name: values.encode(value) for name, value in named.items()}


def _checksums(partition: Partition) -> tuple[int, ...]:
    backend, first_row = partition.backend, partition.first_row
    weights = partition.row_weights()
    of_X = sum(partition.source.over_chunks(lambda X, rows: checksum(X, first_row + rows.start)))
    y = partition.table.matrix if partition.table else Dense(partition.y[:, None], backend)
    return of_X, checksum(y, first_row), checksum(Dense(weights[:, None], backend), first_row)


def with_run(record: Record, driver: Driver, run: Run, origin: Origin, batch_size: int | None) -> Record:
    """A model's record as a checkpoint."""
    problem, groups = driver.problem, []
    arrays: dict[str, np.ndarray] = {}
    to_host = problem.backend.to_host
    for number, group in enumerate(run.groups):
        own = {name: getattr(group, name) for name in _VECTORS}
        own |= {"bound": group.bound.value, "dual_norm": group.bound.dual_norm}
        own |= {"best_w": to_host(group.best.w), "best_b": to_host(group.best.b)}
        if group.model is not group.best:
            own |= {"model_w": to_host(group.model.w), "model_b": to_host(group.model.b)}
        numbers = {}
        for name, value in group.state.items():
            if isinstance(value, RowState):
                own[f"rows/{name}"] = problem.data.collect(value)
            elif type(value) is np.ndarray:
                own[f"host/{name}"] = value
            elif isinstance(value, int | float):
                numbers[name] = values.encode(value)
            else:
                own[f"device/{name}"] = to_host(value)
        arrays |= {f"group/{number}/{name}": array for name, array in own.items()}
        groups.append(
            {
                "outputs": group.outputs.tolist(),
                "stage": group.stage,
                "method": _name_at(driver, group.stage),
                "is_widened": group.is_widened,
                "state": numbers,
            }
        )
    if origin.x is not None:
        arrays["origin_x"] = origin.x
    document: dict[str, Any] = {
        "seed": problem.seed,
        "batch_size": batch_size,
        "passes": run.passes,
        "origin_y": np.asarray(origin.y).tolist(),
    }
    document |= {"revision": STATE_REVISION, "groups": groups}
    return Record(record.document | {"checkpoint": document}, record.arrays | arrays)


def read_run(record: Record, driver: Driver, origin: Origin) -> Run:
    """A method's state is kept only where that method will find everything as it left it."""
    document, data, backend = record.document["checkpoint"], driver.problem.data, driver.problem.backend
    # Other partitions may have chosen another origin; the same one moves nothing.
    y = document["origin_y"]
    then = Origin(record.arrays.get("origin_x"), np.array(y) if isinstance(y, list) else y)
    is_unchanged = (
        document["revision"] == STATE_REVISION
        and np.array_equal(then.y, origin.y)
        and np.array_equal(np.asarray(then.x), np.asarray(origin.x))
    )
    readers: dict[str, Any] = {"rows": data.distribute, "host": np.asarray, "device": backend.asarray}

    is_joint = driver.problem.loss.is_joint

    def read_group(number: int, stored: dict[str, Any]) -> Group:
        prefix, count = f"group/{number}/", len(stored["outputs"])
        own: dict[str, Any] = {
            name.removeprefix(prefix): a for name, a in record.arrays.items() if name.startswith(prefix)
        }

        has_same_columns = own["best_w"].shape[-1] == data.n_columns

        def model(name: str) -> Model:
            rows, outputs = data.n_outputs if is_joint else count, np.array(stored["outputs"])
            w = own[f"{name}_w"] if has_same_columns else origin.kept(own[f"{name}_w"])
            w, b = w.reshape(rows, data.n_columns), own[f"{name}_b"].reshape(rows)
            return Model(
                backend.asarray(w), backend.asarray(b + (then.offset(w, outputs) - origin.offset(w, outputs)))
            )

        state = {name: values.decode(value) for name, value in stored["state"].items()}
        places = (name.partition("/") for name in own)
        state |= {name: readers[kind](own[f"{kind}/{name}"]) for kind, _, name in places if name}
        group = Group(
            best=(best := model("best")),
            model=model("model") if "model_w" in own else best,
            bound=Bound(own["bound"].reshape(count), own["dual_norm"].reshape(count)),
            state=state,
            round_off=np.zeros(count),
            outputs=np.array(stored["outputs"]),
            stage=stored["stage"],
            is_widened=stored["is_widened"],
            **{name: own[name].reshape(count) for name in _VECTORS},
        )
        if is_unchanged and has_same_columns and stored["method"] == _name_at(driver, group.stage):
            return group
        return group.restarted(driver.first_warm_stage, kept=())

    groups = [read_group(number, stored) for number, stored in enumerate(document["groups"])]
    if sorted(output for group in groups for output in group.outputs) != list(
        range(driver.problem.n_objectives)
    ):
        raise ValueError("the groups do not hold each output once")
    return driver.resumed(Run(groups=groups, iteration=int(document["iteration"]), passes=document["passes"]))


def _name_at(driver: Driver, stage: int) -> str | None:
    return driver.plan[stage].name if stage < len(driver.plan) else None
