"""CSV files, as we write them or as a spreadsheet saved them."""

import csv
import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path

from nnunet_axial.errors import InputError

MAX_TABLE_BYTES = 200 * 10**6  # some 40,000 cases under the widest scoring
MAX_TITLE_LINES = 50


def read_rows(
    path: Path, columns: Sequence[str], kind: str, optional: Sequence[str] = ()
) -> Iterator[tuple[int, list[str]]]:
    """The line number and those cells of each row that is neither empty nor the header."""
    if not path.is_file():
        raise InputError(f"There is no {kind} {path}.")
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise InputError(f"{path} is past the limit of {MAX_TABLE_BYTES // 10**6} MB for a {kind}.")
    try:
        lines = unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig")).split("\n")
        if not (found := _find_header(lines, columns)):
            raise InputError(
                f"{path} is not a {kind}: it has no header with one each of {', '.join(columns)}."
            )
        start, delimiter, header = found
        last_place = max(map(header.index, columns))
        reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
        for row in reader:
            line, cells = start + 1 + reader.line_num, [cell.strip() for cell in row]
            if not any(cells) or list(map(_column_name, cells)) == header:
                continue
            # An unquoted decimal comma spills into an unnamed column, and would turn 0,93 into 0.
            beyond = zip_longest(cells[last_place:], header[last_place:])
            if len(cells) <= last_place or any(cell and not name for cell, name in beyond):
                raise InputError(f"{path}, line {line}: the cells {cells} do not fit the header.")
            by_name = dict(zip(header, cells, strict=False))
            yield (
                line,
                [by_name.get(_column_name(name), "").removeprefix("'") for name in (*columns, *optional)],
            )
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path} is not a CSV file in UTF-8. Save it as `CSV UTF-8`.") from error


def _column_name(cell: str) -> str:
    return re.sub(r"[-_\s]", "", cell.lower())


def _find_header(lines: list[str], columns: Sequence[str]) -> tuple[int, str, list[str]] | None:
    for number, line in enumerate(lines[:MAX_TITLE_LINES]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = list(map(_column_name, cells))
            if all(header.count(name) == 1 for name in columns):
                return number, delimiter, header
    return None
