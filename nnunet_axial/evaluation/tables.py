"""Score tables: a plain CSV file, and beside it a JSON file that names its format and its rules.

The four columns never change, so a table opens without its companion, in any release and any program.
"""

import csv
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

import numpy as np

from nnunet_axial.errors import InputError
from nnunet_axial.outputs import csv_text, prepare_output, write_text
from nnunet_axial.scoring.metrics import METRICS
from nnunet_axial.storage import check_format, read_json, version_stamp, write_json
from nnunet_axial.terminal import some_of

COLUMNS = ("case", "region", "metric", "value")
MAX_TABLE_BYTES = 200 * 10**6  # some 40,000 cases under the widest scoring
MAX_TITLE_LINES = 50
MAX_VALUES = {"share": 1, "distance": 10**4, "count": 10**8}
_NUMBER = re.compile(r"\+?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)

Column = tuple[str, str]
"""A region and a metric."""


@dataclass(frozen=True)
class ScoreTable:
    scores: Mapping[str, Mapping[Column, float]]
    """By case id. Every case has the same columns."""
    scoring: str | None = None
    edition: str | None = None
    missing: tuple[str, ...] = ()
    """The cases that had no prediction, and took the worst scores."""

    @property
    def columns(self) -> list[Column]:
        return list(next(iter(self.scores.values())))

    @property
    def apparent_scoring(self) -> str:
        metrics = " ".join(metric for _, metric in self.columns)
        return (
            "lesionwise-2024" if "nsd" in metrics else "lesionwise-2023" if "lesion" in metrics else "legacy"
        )

    def values(self, cases: list[str], columns: list[Column]) -> np.ndarray:
        return np.array([[self.scores[case][column] for column in columns] for case in cases])


def companion_of(path: Path) -> Path:
    return path.with_name(path.name + ".json")


def prepare_table(path: Path) -> None:
    prepare_output(path, csv_text([COLUMNS]))
    prepare_output(companion_of(path), '{\n  "format_version"')


def write_table(table: ScoreTable, path: Path) -> None:
    prepare_table(path)
    rows = [
        (case, *column, value) for case, scores in table.scores.items() for column, value in scores.items()
    ]
    companion_of(path).unlink(missing_ok=True)  # so that it never describes another table
    write_text(path, csv_text([COLUMNS, *rows]))
    record = {"scoring": table.scoring, "edition": table.edition, "missing_predictions": table.missing}
    write_json(companion_of(path), version_stamp() | record)


def read_table(path: Path) -> ScoreTable:
    """A table as `write_table` left it, or as a spreadsheet saved it again."""
    record = read_json(companion_of(path)) if companion_of(path).exists() else {}
    if not isinstance(record, dict):
        raise InputError(f"{companion_of(path)} does not describe a score table. Delete or rename it.")
    check_format(record, companion_of(path))
    scores: dict[str, dict[Column, float]] = {}
    for line, (case, region, metric, text) in _rows(path):
        case, column = case.removeprefix("'"), (region.upper(), metric.lower())
        try:
            if not (case and region):
                raise ValueError("the case or the region is empty")
            value = _parse_value(text, column[1])
            if scores.setdefault(case, {}).setdefault(column, value) != value:
                raise ValueError(f"{case} has a second, different {region} {metric}")
        except ValueError as error:
            raise InputError(f"{path}, line {line}: {error}.") from error
    if not scores:
        raise InputError(f"{path} has a header but no scores.")
    columns = {column for of_case in scores.values() for column in of_case}
    for case, of_case in scores.items():
        if lacking := sorted(" ".join(column) for column in columns - of_case.keys()):
            raise InputError(f"{path}: {case} lacks scores that other cases have: {some_of(lacking, 5)}.")
    scoring, edition, missing = (record.get(key) for key in ("scoring", "edition", "missing_predictions"))
    missing = tuple(case for case in scores if isinstance(missing, list) and case in missing)
    return ScoreTable(scores, scoring and str(scoring), edition and str(edition), missing)


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The line number and the four cells of each row that is neither empty nor the header."""
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise InputError(f"{path} is past the limit of {MAX_TABLE_BYTES // 10**6} MB for a score table.")
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
        start, delimiter, header = _find_header(lines, path)
        places = [header.index(name) for name in COLUMNS]
        reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
        for row in reader:
            line, cells = start + 1 + reader.line_num, [cell.strip() for cell in row]
            if not any(cells) or [cell.lower() for cell in cells] == header:
                continue
            # An unquoted decimal comma spills into an unnamed column, and would turn 0,93 into 0.
            spills = any(
                cell and not name for cell, name in zip_longest(cells[places[3] :], header[places[3] :])
            )
            if spills or len(cells) <= max(places):
                raise InputError(f"{path}, line {line}: the cells {cells} do not fit the header.")
            yield line, [cells[place] for place in places]
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path} is not a CSV file in UTF-8. Save it as `CSV UTF-8`.") from error


def _find_header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines[:MAX_TITLE_LINES]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [cell.strip().lower() for cell in cells]
            if all(header.count(name) == 1 for name in COLUMNS):
                return number, delimiter, header
    raise InputError(f"{path} is not a score table: it has no header with one each of {', '.join(COLUMNS)}.")


def _parse_value(text: str, metric: str) -> float:
    if metric not in METRICS:
        raise ValueError(f"there is no metric {metric!r}. The metrics are {', '.join(METRICS)}")
    kind = METRICS[metric].kind
    digits = text.removesuffix("%").rstrip() if kind == "share" else text
    # No share or distance reaches the thousands, so a comma in one is a decimal comma.
    if kind == "count" and re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", digits):
        raise ValueError(f"the count {text!r} can be read in two ways. Save it without separators")
    if not _NUMBER.fullmatch(digits := digits.replace(",", ".")):
        raise ValueError(f"{text!r} is not a valid {metric}")
    value = float(digits) / (100 if text.endswith("%") else 1)
    if value > MAX_VALUES[kind]:
        raise ValueError(f"{metric} runs from 0 to {MAX_VALUES[kind]:,}, but here it is {text}")
    return value
