"""The NIfTI files in a folder or an archive."""

import lzma
import os
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from gzip import BadGzipFile
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory, mkdtemp
from typing import IO

from nnunet_axial.errors import InputError
from nnunet_axial.terminal import track

NIFTI_ENDING = re.compile(r"\.nii(\.gz)?$", re.IGNORECASE)
ARCHIVE_ENDING = re.compile(r"\.(zip|tar|tgz|tar\.gz|tar\.bz2|tar\.xz)$", re.IGNORECASE)
MAX_ARCHIVE_DEPTH = 2  # Kaggle serves a zip of tar files
MAX_SCAN_BYTES = 4 * 2**30
MAX_ARCHIVE_BYTES = 2**40
MAX_PADDING_BYTES = 2**24


@contextmanager
def nifti_files(source: Path, scratch: Path | None = None) -> Iterator[list[Path]]:
    """Every NIfTI file under `source`. Archives are unpacked into `scratch`, or the temporary folder."""
    if not source.exists():
        raise InputError(f"{source} does not exist.")
    with TemporaryDirectory(prefix="nnunet-axial-", dir=scratch) as unpacked:
        # Absolute, because the name of the folder `.` may be a case id.
        files = _collect(Path(os.path.abspath(source)), Path(unpacked), MAX_ARCHIVE_DEPTH)
        if not files:
            raise InputError(f"There is no .nii or .nii.gz file in {source}.")
        yield files


def _collect(source: Path, unpacked: Path, depth: int) -> list[Path]:
    files = list(_walk(source)) if source.is_dir() else [source]
    # An archive beside scans is nearly always the one that they came from.
    if (scans := [path for path in files if NIFTI_ENDING.search(path.name)]) or not depth:
        return scans
    for archive in files:
        if ARCHIVE_ENDING.search(archive.name) or archive == source:
            folder = Path(mkdtemp(dir=unpacked)) / archive.name
            _unpack(archive, folder)
            scans += _collect(folder, unpacked, depth - 1)
    return scans


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _walk(root: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.")

    visited = set()
    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not _is_hidden(name))
        parent = Path(folder)
        yield from (parent / name for name in sorted(names) if not _is_hidden(name))


def _members(archive: Path) -> Iterator[tuple[str, int, Callable[[], IO[bytes] | None]]]:
    """Name, size and opener of each file. We only ever write their bytes, so no link is made."""
    if not archive.name.lower().endswith(".zip") and tarfile.is_tarfile(archive):
        with tarfile.open(archive) as tar:
            for member in tar:
                if member.isfile() or member.islnk():
                    size = (tar.getmember(member.linkname) if member.islnk() else member).size
                    yield member.name, size, partial(tar.extractfile, member)
            # tarfile takes a cut between two members for the end, and stops before gzip's checksum.
            tar.fileobj.seek(tar.offset)
            if not tar.fileobj.read(MAX_PADDING_BYTES).startswith(bytes(tarfile.BLOCKSIZE)):
                raise EOFError("it is truncated")
    else:
        with zipfile.ZipFile(archive) as zipped:
            for entry in zipped.infolist():
                if not entry.is_dir():
                    yield entry.filename, entry.file_size, partial(zipped.open, entry)


def _unpack(archive: Path, folder: Path) -> None:
    folder.mkdir()
    total_bytes = 0
    try:
        for name, size, open_member in track(_members(archive), f"Unpacking {archive.name}"):
            member = PurePosixPath(name.replace("\\", "/"))
            if member.is_absolute() or ".." in member.parts or re.match(r"[A-Za-z]:", name):
                raise InputError(f"{archive} holds {name!r}, which points outside the archive.")
            is_archive = ARCHIVE_ENDING.search(name)
            is_wanted = is_archive or NIFTI_ENDING.search(name) or name.endswith(".json")
            if not is_wanted or any(map(_is_hidden, member.parts)):
                continue
            total_bytes += size
            if total_bytes > MAX_ARCHIVE_BYTES or (size > MAX_SCAN_BYTES and not is_archive):
                raise InputError(f"{archive}: {name} is past the limit of 4 GiB a file and 1 TiB in all.")
            if size > shutil.disk_usage(folder).free:
                raise InputError(f"{archive} does not fit in {folder.parent}. Unpack it somewhere larger.")
            target = folder / member
            if target.exists():
                raise InputError(f"{archive} holds {name} twice.")
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as file, open_member() or open(os.devnull, "rb") as content:
                shutil.copyfileobj(content, file)
    except (
        zipfile.BadZipFile, tarfile.TarError, zlib.error, BadGzipFile, lzma.LZMAError, EOFError, KeyError,
        RuntimeError,  # a password, or a compression method that Python lacks
    ) as error:  # fmt: skip
        raise InputError(f"{archive} is not a whole zip or tar archive that can be read: {error}") from error
