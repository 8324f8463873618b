"""Files that are written whole or not at all, and that say which format they are in."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from nnunet_axial import __version__
from nnunet_axial.errors import InputError

FORMAT_VERSION = 1


def version_stamp() -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "package_version": __version__}


def check_format(stamp: object, source: Path | str) -> None:
    """Refuse what a later release wrote. No stamp means that stock nnU-Net or a person wrote it."""
    found = stamp.get("format_version", FORMAT_VERSION) if isinstance(stamp, Mapping) else stamp
    if not isinstance(stamp, Mapping) or not isinstance(found, int):
        raise InputError(f'{source} has {found!r} where "format_version": {FORMAT_VERSION} belongs.')
    if found > FORMAT_VERSION:
        raise InputError(
            f"{source} is in format {found}, but nnunet-axial {__version__} reads formats up to "
            f"{FORMAT_VERSION}. Upgrade nnunet-axial."
        )


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Open `<path>.tmp`, and rename it to `path` once it is whole and on the disk."""
    partial = path.with_name(path.name + ".tmp")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)  # a full disk names none
        raise
    finally:
        partial.unlink(missing_ok=True)


def json_text(content: Any) -> str:
    return json.dumps(content, indent=2) + "\n"


def write_json(path: Path, content: Any) -> None:
    with atomic_write(path) as file:
        file.write(json_text(content).encode())


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error


def read_mapping(path: Path) -> dict[str, Any]:
    content = read_json(path)
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold entries by name, between {{ and }}.")
    return content
