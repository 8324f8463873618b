"""The image files in a folder or an archive."""

import lzma
import os
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from gzip import BadGzipFile
from pathlib import Path, PurePath, PurePosixPath
from tempfile import TemporaryDirectory, mkdtemp
from typing import IO

from nnunet_axial.data.cases import LABEL_FOLDERS
from nnunet_axial.errors import InputError
from nnunet_axial.outputs import RECORDS
from nnunet_axial.stopping import exit_on_sigterm
from nnunet_axial.terminal import track

NIFTI_ENDING = re.compile(r"\.nii(\.gz)?$", re.IGNORECASE)
IMAGE_ENDING = re.compile(r"\.(nii|nii\.gz|nrrd|mha|gipl|png|bmp|tiff?)$", re.IGNORECASE)
PICTURE_ENDINGS = (".png", ".bmp")
ITK_ENDINGS = (".nrrd", ".mha", ".gipl")
ARCHIVE_ENDING = re.compile(r"\.(zip|tar|tgz|tar\.gz|tar\.bz2|tar\.xz)$", re.IGNORECASE)
MAX_ARCHIVE_DEPTH = 2  # Kaggle serves a zip of tar files
MAX_SCAN_BYTES = 4 * 2**30
MAX_ARCHIVE_BYTES = 2**40
MAX_PADDING_BYTES = 2**24


@dataclass(frozen=True)
class Source:
    """What a user named, and the images in it. Files from an archive lie in a temporary folder."""

    path: Path
    files: list[Path]

    @property
    def nifti_files(self) -> list[Path]:
        files = [path for path in self.files if NIFTI_ENDING.search(path.name)]
        if not files:
            raise InputError(f"There is no .nii or .nii.gz file in {self.path}.")
        return files

    @property
    def names(self) -> list[str]:
        """Each file's name and its folder's, either of which may hold a case id."""
        return [f"{path.parent.name}/{path.name}" for path in self.files]

    @property
    def folders(self) -> list[Path]:
        return list(dict.fromkeys(path.parent for path in self.files))


def ending_of(path: PurePath) -> str:
    found = IMAGE_ENDING.search(path.name)
    return found[0].lower() if found else path.suffix


def split_channel(path: Path) -> tuple[str, int | None]:
    """The case id and channel number in nnU-Net's `<id>_0000` name. Without a number, the whole stem."""
    stem = stem_of(path)
    numbered = re.fullmatch(r"(.+)_([0-9]{4})", stem)
    return (numbered[1], int(numbered[2])) if numbered else (stem, None)


def stem_of(path: PurePath) -> str:
    return path.name[: len(path.name) - len(ending_of(path))]


@contextmanager
def open_source(path: Path, scratch: Path | None = None) -> Iterator[Source]:
    """Archives are unpacked into `scratch`, or the temporary folder, and last until the block ends."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    with exit_on_sigterm(), TemporaryDirectory(prefix="nnunet-axial-", dir=scratch) as unpacked:
        # Absolute, because the name of the folder `.` may be a case id.
        yield Source(path, _collect(Path(os.path.abspath(path)), Path(unpacked), MAX_ARCHIVE_DEPTH, set()))


def _collect(source: Path, unpacked: Path, depth: int, unpacked_before: set[str]) -> list[Path]:
    files = list(_walk(source)) if source.is_dir() else [source]
    images = [path for path in files if IMAGE_ENDING.search(path.name)]
    if not depth or source in images:
        return images
    # An archive beside scans is often the one that they came from, but it may hold more.
    known = unpacked_before | set(map(_identity, images))
    for archive in files:
        if ARCHIVE_ENDING.search(archive.name) or archive == source:
            folder = Path(mkdtemp(dir=unpacked)) / archive.name
            _unpack(archive, folder, known)
            images += _collect(folder, unpacked, depth - 1, known)
    return images


def _identity(path: PurePath) -> str:
    """Equal for a file and its copy in an archive. A name such as `t1.nii` needs its folder's too."""
    stem = stem_of(path)
    is_telling = re.search(r"\d\d", stem) and not NIFTI_ENDING.search(path.parent.name)
    kind = "labels" if path.parent.name in LABEL_FOLDERS else ""
    return f"{kind}/{stem}" if is_telling else f"{path.parent.name}/{stem}"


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


def _is_wanted(member: PurePosixPath, known: set[str]) -> bool:
    hidden = [part for part in member.parts if _is_hidden(part)]
    if member.suffix == ".json":
        return hidden in ([], [RECORDS])
    if IMAGE_ENDING.search(member.name):
        return not hidden and _identity(member) not in known
    return not hidden and bool(ARCHIVE_ENDING.search(member.name))


def _unpack(archive: Path, folder: Path, known: set[str]) -> None:
    folder.mkdir()
    total_bytes = 0
    try:
        for name, size, open_member in track(_members(archive), f"Unpacking {archive.name}"):
            member = PurePosixPath(name.replace("\\", "/"))
            if member.is_absolute() or ".." in member.parts or re.match(r"[A-Za-z]:", name):
                raise InputError(f"{archive} holds {name!r}, which points outside the archive.")
            is_archive = ARCHIVE_ENDING.search(name)
            if not _is_wanted(member, known):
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
