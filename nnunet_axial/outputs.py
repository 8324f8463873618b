"""The one writer of results. It replaces only what we wrote and nobody has changed since."""

import csv
import hashlib
import io
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from nnunet_axial.errors import InputError
from nnunet_axial.locks import exclusive
from nnunet_axial.storage import check_format, read_mapping, version_stamp, write_json
from nnunet_axial.terminal import error_console

RECORDS = ".nnunet-axial"  # the folder in which we note what we wrote beside it
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
LOCK_SECONDS = 60


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Outputs:
    """Files in one folder, by their names within it."""

    folder: Path
    overwrite: bool = False
    """Whether a user's file may give way. It is then moved aside, not deleted."""

    def _entry(self, name: str) -> Path:
        return self.folder / RECORDS / "written" / f"{name}.json"

    def was_written(self, name: str) -> bool:
        return self._entry(name).exists()

    def is_ours(self, name: str) -> bool:
        """Whether the file is there, and as we left it."""
        if not (self.was_written(name) and (self.folder / name).is_file()):
            return False
        entry = read_mapping(self._entry(name))
        check_format(entry, self._entry(name))
        return digest_of(self.folder / name) in entry.get("sha256", ())

    def adopt(self, name: str, digests: Collection[str]) -> None:
        """Note that a file with one of these digests is ours."""
        self._entry(name).parent.mkdir(parents=True, exist_ok=True)
        write_json(self._entry(name), version_stamp() | {"sha256": list(digests)})

    def _is_users(self, name: str) -> bool:
        path = self.folder / name
        return path.is_file() and path.stat().st_size > 0 and not self.is_ours(name)

    def claim(self, *names: str) -> None:
        """Refuse now what `staging` would refuse once the work is done."""
        for name in names:
            path = self.folder / name
            if path.exists() and not path.is_file():
                raise InputError(f"{path} is not a file. Name a file to write.")
            if not self.overwrite and self._is_users(name):
                why = (
                    "has been changed since we wrote it"
                    if self.was_written(name)
                    else "exists, and we did not write it"
                )
                raise InputError(f"{path} {why}. Write elsewhere, or pass --overwrite to move it aside.")

    @contextmanager
    def staging(self, name: str, *, must_be_new: bool = False) -> Iterator[Path]:
        """A path for the file `name`. If the block ends well, it and any files beside it go into place."""
        try:
            (self.folder / RECORDS).mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(prefix="staging-", dir=self.folder / RECORDS) as temporary:
                yield Path(temporary, name)
                staged = [path for path in Path(temporary).rglob("*") if path.is_file()]
                by_name = {path.relative_to(temporary).as_posix(): path for path in staged}
                refusal = f"Another process is stuck writing to {self.folder}."
                with exclusive(self.folder / RECORDS / "writing.lock", refusal, LOCK_SECONDS):
                    if must_be_new:
                        self.claim_new(name)
                    self._put_in_place(by_name)
        except OSError as error:
            cause = error.strerror or error
            raise InputError(
                f"{self.folder / name} could not be written: {cause}. Nothing was lost."
            ) from error

    def claim_new(self, name: str) -> None:
        """For a file that not even our own next one may replace unasked."""
        if (self.folder / name).exists() and not self.overwrite:
            raise InputError(f"{self.folder / name} already exists. Write elsewhere, or pass --overwrite.")

    def _put_in_place(self, staged: dict[str, Path]) -> None:
        """All that needs room on the disk comes before the first file is replaced."""
        self.claim(*staged)
        users_files = [name for name in staged if self._is_users(name)]
        for name, path in staged.items():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
            (self.folder / name).parent.mkdir(exist_ok=True)
            # The old file stays ours too, in case a kill comes before it is replaced.
            still_ours = [digest_of(self.folder / name)] if self.is_ours(name) else []
            self.adopt(name, [digest_of(path), *still_ours])
        for name in users_files:
            move_aside(self.folder / name, self.folder / RECORDS / "replaced" / name)
        for name, path in staged.items():
            path.replace(self.folder / name)

    def discard(self, name: str) -> None:
        if self.is_ours(name):
            (self.folder / name).unlink()

    def write_texts(self, texts: dict[str, str]) -> None:
        """All of them, or none."""
        with self.staging(next(iter(texts))) as first:
            for name, text in texts.items():
                first.with_name(name).write_bytes(text.encode(errors="replace"))


def free_name(path: Path) -> Path:
    numbered = (path.with_name(f"{number}-{path.name}") for number in count(2))
    return path if not path.exists() else next(other for other in numbered if not other.exists())


def move_aside(path: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    kept = path.rename(free_name(target))
    error_console.print(f"Moved your {path.name} to {kept}")


def csv_text(rows: Iterable[Iterable[str | float]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_as_text, row) for row in rows)
    return text.getvalue()


def _as_text(cell: str | float) -> str | float:
    """A spreadsheet would run text that starts like a formula, unless it follows an apostrophe."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) else cell
