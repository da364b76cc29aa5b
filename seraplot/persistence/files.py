"""The file format: an uncompressed ZIP of one JSON document and NumPy arrays. See docs/files.md."""

import json
import math
import os
import shutil
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from seraplot.persistence.migrations import MIGRATIONS

FORMAT, VERSION = "seraplot", 2
MAX_BYTES = 2**35
MAX_DOCUMENT_BYTES = 2**28
_DOCUMENT = "seraplot.json"
_ZIP_SIGNATURE = b"PK\x03\x04"
_NAME_OFFSET = 30  # of the first member's name, in any ZIP file


@dataclass(frozen=True)
class Record:
    document: dict[str, Any]
    arrays: dict[str, np.ndarray]


def write(path: Path, record: Record, temporary: Path | None = None) -> None:
    """Replace `path` with the record, or leave it as it was. Through a symbolic link, replace its target."""
    document = json.dumps({"format": FORMAT, "version": VERSION, **record.document}, allow_nan=False).encode()
    if len(document) > MAX_DOCUMENT_BYTES or sum(a.nbytes for a in record.arrays.values()) > MAX_BYTES / 1.01:
        raise ValueError(f"The model is too large for a file: {_limits()}.")
    target = Path(os.path.realpath(path))
    temporary = temporary or target.with_name(f".seraplot-{uuid.uuid4().hex}.tmp")
    try:
        with open(temporary, "wb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(target, temporary)  # a private file stays private
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(_DOCUMENT, document)
                for name, array in record.arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, array, version=(1, 0), allow_pickle=False)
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


def read(path: Path, with_arrays: bool = True) -> Record:
    """The record in `path`, in today's format, or a `ValueError` that says what is wrong with the file."""
    size = path.stat().st_size
    if size > MAX_BYTES:
        raise ValueError(f"{path} is too large, at {size:,} bytes: {_limits()}.")
    with open(path, "rb") as file:
        head = file.read(_NAME_OFFSET + len(_DOCUMENT))
        if not (_ZIP_SIGNATURE.startswith(head[:4]) and _DOCUMENT.encode().startswith(head[_NAME_OFFSET:])):
            raise ValueError(f"{path} is not a seraplot file.")
        with damage_reported(path):
            archive = zipfile.ZipFile(file)
            members = archive.infolist()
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
def damage_reported(path: Path) -> Iterator[None]:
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


def _limits() -> str:
    return f"a file holds at most {MAX_BYTES >> 30} GiB, of which {MAX_DOCUMENT_BYTES >> 20} MiB of JSON"
