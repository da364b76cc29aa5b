"""The file format: an uncompressed ZIP of one JSON document and NumPy arrays. See docs/files.md."""

import io
import json
import math
import os
import platform
import re
import shutil
import time
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, cast

import numpy as np
import psutil

from seraplot.persistence.migrations import MIGRATIONS

FORMAT, VERSION = "seraplot", 4
MAX_BYTES = 2**35
MAX_DOCUMENT_BYTES = 2**28
_IDLE_SECONDS = 24 * 3600
_DOCUMENT = "seraplot.json"
_ZIP_SIGNATURE = b"PK\x03\x04"
_NAME_OFFSET = 30  # of the first member's name, in any ZIP file


@dataclass(frozen=True)
class Record:
    document: dict[str, Any]
    arrays: dict[str, np.ndarray]


def save(target: str | os.PathLike[str] | BinaryIO, record: Record) -> None:
    """To a path or to an open file."""
    if hasattr(target, "write"):
        write_to(cast(BinaryIO, target), record)
    else:
        write(Path(target), record)


def write(path: Path, record: Record, temporary: Path | None = None) -> None:
    """Replace `path` with the record, or leave it as it was. Through a symbolic link, replace its target."""
    target = Path(os.path.realpath(path))
    if temporary is None:
        _remove_abandoned(target.parent)
        temporary = target.with_name(f".seraplot-{_machine()}-{os.getpid()}-{uuid.uuid4().hex}.tmp")
    try:
        with open(temporary, "wb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(target, temporary)  # a private file stays private
            write_to(file, record)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        raise OSError(
            error.errno, f"Cannot write the file, and any earlier one is intact: {error.strerror}", str(path)
        ) from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_to(file: BinaryIO, record: Record) -> None:
    _check_binary(file)
    document = json.dumps({"format": FORMAT, "version": VERSION, **record.document}, allow_nan=False).encode()
    if len(document) > MAX_DOCUMENT_BYTES or sum(a.nbytes for a in record.arrays.values()) > MAX_BYTES / 1.01:
        raise ValueError(f"The model is too large for a file: {_limits()}.")
    # With no way to seek, ZIP writes each member once. Compressed files claim one, and cannot go back.
    with zipfile.ZipFile(SimpleNamespace(write=file.write, flush=file.flush), "w") as archive:
        archive.writestr(_DOCUMENT, document)
        for name, array in record.arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, version=(1, 0), allow_pickle=False)


def read(path: Path, with_arrays: bool = True) -> Record:
    with open(path, "rb") as file:
        return read_from(file, str(path), with_arrays)


def read_from(file: BinaryIO, path: str, with_arrays: bool = True) -> Record:
    """The rest of `file` in today's format, or a `ValueError` that says what is wrong with `path`."""
    _check_binary(file)
    file = file if file.seekable() else io.BytesIO(file.read())
    start = file.tell()
    if (size := file.seek(0, os.SEEK_END) - start) > MAX_BYTES:
        raise ValueError(f"{path} is too large, at {size:,} bytes: {_limits()}.")
    file.seek(start)
    head = file.read(_NAME_OFFSET + len(_DOCUMENT))
    if not (_ZIP_SIGNATURE.startswith(head[:4]) and _DOCUMENT.encode().startswith(head[_NAME_OFFSET:])):
        raise ValueError(f"{path} is not a seraplot file.")
    with damage_reported(path):
        archive = zipfile.ZipFile(file)
        members = archive.infolist()
        if members[0].header_offset != start:
            raise ValueError("it is followed by another archive")
    if members[0].file_size > MAX_DOCUMENT_BYTES or sum(member.file_size for member in members) > size:
        raise ValueError(
            f"{path} is too large: it declares more than it holds, or than is allowed; {_limits()}."
        )
    with damage_reported(path):
        document = json.loads(archive.read(_DOCUMENT))
        kind, version = document["format"], int(document["version"])
    if kind != FORMAT or version < 1:
        raise ValueError(f"{path} is not a seraplot file.")
    if version > VERSION:
        raise ValueError(
            f"{path} was written by a newer seraplot: its format is version {version}, and this "
            f"release reads up to {VERSION}. Upgrade seraplot."
        )
    with damage_reported(path):
        wanted = members[1:] if with_arrays else []
        arrays = {m.filename.removesuffix(".npy"): _read_array(archive, m) for m in wanted}
        for migrate in MIGRATIONS[version - 1 :]:
            document, arrays = migrate(document, arrays)
        return Record(document, arrays)


@contextmanager
def damage_reported(path: Path | str) -> Iterator[None]:
    """Whatever goes wrong in making sense of a file's content is damage to that file."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"{path} is truncated or damaged ({type(error).__name__}: {error}).") from error


def _read_array(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(info) as member:
        np.lib.format.read_magic(member)
        shape, _, dtype = np.lib.format.read_array_header_1_0(member)
        # Checked before NumPy allocates what the header asks for.
        if member.tell() + math.prod(shape) * dtype.itemsize != info.file_size:
            raise ValueError(f"the shape {shape} of {info.filename} is too large or small for its bytes")
        member.seek(0)
        return np.lib.format.read_array(member, allow_pickle=False)


def _check_binary(file: Any) -> None:
    if isinstance(file, io.TextIOBase):
        raise TypeError("A model file is binary. Open it with 'rb' or 'wb'.")


def _machine() -> str:
    return f"{zlib.crc32(platform.node().encode()):08x}"


def _remove_abandoned(folder: Path) -> None:
    """What killed saves left: the temporary files of dead processes, and any that have long been idle."""
    for path in folder.glob(".seraplot-*.tmp"):
        writer = re.fullmatch(rf"\.seraplot-{_machine()}-([0-9]{{1,9}})-\w+\.tmp", path.name)
        with suppress(OSError):
            if (
                writer and not psutil.pid_exists(int(writer[1]))
            ) or time.time() - path.stat().st_mtime > _IDLE_SECONDS:
                path.unlink()


def _limits() -> str:
    return f"a file holds at most {MAX_BYTES >> 30} GiB, of which {MAX_DOCUMENT_BYTES >> 20} MiB of JSON"
