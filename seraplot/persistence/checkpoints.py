"""The folder of checkpoints: one file for each id."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import platformdirs
from filelock import FileLock

from seraplot.persistence import files
from seraplot.persistence.files import Record

VARIABLE = "SERAPLOT_CHECKPOINT_DIR"
_SUFFIX = ".seraplot"
_LONGEST_NAME = 200
# Waiting this many times as long as a save takes keeps saving under 5% of a fit.
_SAVE_INTERVAL = 25


def checkpoint_dir() -> Path:
    """The folder of checkpoints: `SERAPLOT_CHECKPOINT_DIR`, or else one in the user's state folder."""
    chosen = os.environ.get(VARIABLE)
    return (
        Path(chosen).expanduser().absolute()
        if chosen
        else platformdirs.user_state_path("seraplot") / "checkpoints"
    )


def checkpoint_path(checkpoint_id: str) -> Path:
    """The file of a checkpoint, which `seraplot.load` opens as the model trained so far."""
    if not isinstance(checkpoint_id, str):
        raise TypeError(
            f"checkpoint_id must be a string, not {type(checkpoint_id).__name__}. "
            "Sample weights are passed by keyword: fit(X, y, sample_weight=...)."
        )
    if checkpoint_id in ("", ".", "..") or any(character in checkpoint_id for character in "/\\\0"):
        raise ValueError(
            f"checkpoint_id={checkpoint_id!r} must be a name, and not a path that could leave its folder."
        )
    name = quote(checkpoint_id, safe=" =,+@")
    if len(name) > _LONGEST_NAME:
        raise ValueError(f"checkpoint_id is too long: its file name would pass {_LONGEST_NAME} characters.")
    return checkpoint_dir() / (name + _SUFFIX)


def list_checkpoints() -> list[str]:
    """The ids of all checkpoints, sorted."""
    return sorted(unquote(path.name.removesuffix(_SUFFIX)) for path in checkpoint_dir().glob(f"*{_SUFFIX}"))


def delete_checkpoint(checkpoint_id: str) -> None:
    """Delete a checkpoint, so that its id starts afresh. An unknown id is a `FileNotFoundError`."""
    checkpoint_path(checkpoint_id).unlink()


class Checkpoint:
    """The file of one run. `identity` maps what may not change, by name, to its JSON value."""

    def __init__(self, checkpoint_id: str, identity: dict[str, Any]) -> None:
        self.path, self._id, self._identity = checkpoint_path(checkpoint_id), checkpoint_id, identity
        self._due = 0.0

    def load(self) -> Record | None:
        """The saved run, if there is one. An unwritable folder fails here, before any work is done."""
        with self._locked():
            return self._stored(with_arrays=True)

    def save(self, make_record: Callable[[], Record], iteration: int, only_if_due: bool = False) -> None:
        started = time.perf_counter()
        if only_if_due and started < self._due:
            return
        record = make_record()
        record.document["checkpoint"] |= {"identity": self._identity, "iteration": iteration}
        with self._locked():
            # Another process on this id may have begun another run, or have come further in this one.
            stored = self._stored(with_arrays=False)
            if stored is None or stored.document["checkpoint"]["iteration"] <= iteration:
                # One temporary name, so that killed writers leave at most one file behind.
                files.write(self.path, record, Path(os.path.realpath(self.path)).with_name(".writing"))
        ended = time.perf_counter()
        self._due = ended + _SAVE_INTERVAL * (ended - started)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        folder = self.path.parent
        lock = FileLock(folder / ".lock")
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock.acquire()
        except OSError as error:
            message = f"Cannot write checkpoints here; set {VARIABLE} to another folder. {error.strerror}"
            raise OSError(error.errno, message, str(folder)) from error
        try:
            yield
        finally:
            lock.release()

    def _stored(self, with_arrays: bool) -> Record | None:
        if not self.path.exists():
            return None
        record = files.read(self.path, with_arrays)
        if "checkpoint" not in record.document:
            raise ValueError(f"{self.path} is a saved model, not a checkpoint. Choose another checkpoint_id.")
        with files.damage_reported(self.path):
            stored = dict(record.document["checkpoint"]["identity"])
        changes = [
            f"{name} differs"
            if name.endswith("data")
            else f"{name} was {stored[name]!r} and is now {value!r}"
            for name, value in self._identity.items()
            if stored.get(name, value) != value
        ]
        if changes:
            raise ValueError(
                f"Checkpoint {self._id!r} belongs to another fit: {'; '.join(changes)}. Choose another "
                f"checkpoint_id, or call seraplot.delete_checkpoint({self._id!r}) to start over."
            )
        return record
