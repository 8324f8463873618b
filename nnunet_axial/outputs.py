"""Writing results without harming other files, and with users' text kept as text."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path

from nnunet_axial.errors import InputError
from nnunet_axial.storage import atomic_write

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


def prepare_output(path: Path, opening: str) -> None:
    """Make the folder of `path`. A file that is there may be replaced only if it opens like one of ours."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give --out the name of a file.")
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if not file.read(1024).decode(errors="ignore").startswith(opening):
                raise InputError(f"{path} exists, and this command did not write it. Choose another --out.")
    path.parent.mkdir(parents=True, exist_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="replace"))


def csv_text(rows: Iterable[Iterable[str | float]]) -> str:
    """A spreadsheet would run text that starts like a formula, unless it follows an apostrophe."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) else cell for cell in row]
        for row in rows
    )
    return text.getvalue()
