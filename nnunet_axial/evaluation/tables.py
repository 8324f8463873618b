"""Score tables: a plain CSV file, and beside it a JSON file that names its format and its rules.

The four columns never change, so a table opens without its companion, in any release and any program.
"""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nnunet_axial.data.spreadsheets import read_rows
from nnunet_axial.errors import InputError
from nnunet_axial.outputs import Outputs, csv_text
from nnunet_axial.scoring.metrics import INSTANCE_METRICS, METRICS
from nnunet_axial.scoring.scorings import PANOPTICA, PLAIN
from nnunet_axial.storage import check_format, json_text, read_json, version_stamp
from nnunet_axial.terminal import some_of

if TYPE_CHECKING:
    import pandas

COLUMNS = ("case", "region", "metric", "value")
TRAINED_ON, YES, NO = "trained_on", "yes", "no"
MAX_VALUES = {"share": 1, "distance": 10**6, "count": 10**8}
UNDEFINED = ("nan", "na", "")  # as we, R and pandas write it
_NUMBER = re.compile(r"\+?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)

Column = tuple[str, str]
"""A region and a metric."""


def column_key(column: Column) -> Column:
    """Regions match whatever their letter case."""
    region, metric = column
    return unicodedata.normalize("NFC", region).strip().casefold(), metric


@dataclass(frozen=True)
class ScoreTable:
    scores: Mapping[str, Mapping[Column, float]]
    """By case id. Every case has the same columns. NaN: undefined, as for a region in neither map."""
    scoring: str | None = None
    edition: str | None = None
    missing: tuple[str, ...] = ()
    """The cases that had no prediction, and took the worst scores."""
    unit: str | None = None
    """Of the distances."""
    seen: tuple[str, ...] = ()
    """The cases of patients that the model trained on."""

    @property
    def columns(self) -> list[Column]:
        return list(next(iter(self.scores.values())))

    def apparent_scoring(self, of_whole_regions: str) -> str:
        metrics = {metric for _, metric in self.columns}
        if metrics & INSTANCE_METRICS.keys():
            return PANOPTICA
        if any(metric.startswith("lesion_nsd") for metric in metrics):
            return "lesionwise-2024"
        if any(metric.startswith("lesion") for metric in metrics):
            return "lesionwise-2023"
        return of_whole_regions

    def values(self, cases: list[str], columns: list[Column]) -> np.ndarray:
        spelling = {column_key(column): column for column in self.columns}
        own = [spelling[column_key(column)] for column in columns]
        return np.array([[self.scores[case][column] for column in own] for case in cases])

    def rows(self) -> list[tuple[str, str, str, float]]:
        return [
            (case, region, metric, value)
            for case, scores in self.scores.items()
            for (region, metric), value in scores.items()
        ]

    def to_dataframe(self) -> "pandas.DataFrame":
        """A row for each case and region, and a column for each metric."""
        import pandas

        by_row: dict[tuple[str, str], dict[str, float]] = {}
        for case, region, metric, value in self.rows():
            by_row.setdefault((case, region), {})[metric] = value
        records = [{"case": case, "region": region, **values} for (case, region), values in by_row.items()]
        frame = pandas.DataFrame(records)
        return frame.assign(trained_on=frame.case.isin(self.seen)) if self.seen else frame


def companion_of(path: Path) -> Path:
    return path.with_name(path.name + ".json")


def claim_table(path: Path, overwrite: bool) -> None:
    Outputs(path.parent, overwrite).claim(path.name, companion_of(path).name)


def marked_rows(header: Sequence[str], rows: Iterable[Sequence], seen: Collection[str]) -> list[Sequence]:
    """Rows that start with a case, under their header. A last column marks the `seen`, if any."""
    if not seen:
        return [header, *rows]
    return [(*header, TRAINED_ON), *((*row, YES if row[0] in seen else NO) for row in rows)]


def write_table(table: ScoreTable, path: Path | str, *, overwrite: bool = False) -> None:
    path = Path(path)
    record = {
        "scoring": table.scoring,
        "edition": table.edition,
        "missing_predictions": table.missing,
        "unit": table.unit,
    }
    # As the official program of 2026 does, and so that no reader takes an undefined value for 0.
    rows = [row for row in table.rows() if not (row[2] in INSTANCE_METRICS and math.isnan(row[3]))]
    texts = {
        path.name: csv_text(marked_rows(COLUMNS, rows, set(table.seen))),
        companion_of(path).name: json_text(version_stamp() | record),
    }
    Outputs(path.parent, overwrite).write_texts(texts)


def read_table(path: Path | str) -> ScoreTable:
    """A table as `write_table` left it, or as a spreadsheet saved it again."""
    path = Path(path)
    record = read_json(companion_of(path)) if companion_of(path).exists() else {}
    if not isinstance(record, dict):
        raise InputError(f"{companion_of(path)} does not describe a score table. Delete or rename it.")
    check_format(record, companion_of(path))
    scoring, edition, unit = (record.get(key) and str(record[key]) for key in ("scoring", "edition", "unit"))
    scores, seen = _read_scores(path)
    scores = _with_undefined(scores)
    _check_complete(scores, path, may_leave_out=not scoring or scoring.startswith(PLAIN))
    listed = record.get("missing_predictions")
    missing = tuple(case for case in scores if isinstance(listed, list) and case in listed)
    return ScoreTable(scores, scoring, edition, missing, unit, tuple(case for case in scores if case in seen))


def _read_scores(path: Path) -> tuple[dict[str, dict[Column, float]], set[str]]:
    seen = set()
    scores: dict[str, dict[Column, float]] = {}
    spellings: dict[str, str] = {}
    for line, (case, region, metric, text, trained_on) in read_rows(
        path, COLUMNS, "score table", [TRAINED_ON]
    ):
        if trained_on.lower() not in (NO, "", "false", "0"):
            seen.add(case)
        key = column_key((region, metric.lower()))
        spellings[key[0]] = min(region, spellings.get(key[0], region))  # capitals sort first
        try:
            if not (case and region):
                raise ValueError("the case or the region is empty")
            value = _parse_value(text, key[1])
            earlier = scores.setdefault(case, {}).setdefault(key, value)
            if earlier != value and not (math.isnan(earlier) and math.isnan(value)):
                raise ValueError(f"{case} has a second, different {region} {metric}")
        except ValueError as error:
            raise InputError(f"{path}, line {line}: {error}.") from error
    if not scores:
        raise InputError(f"{path} has a header but no scores.")
    spelt = {
        case: {(spellings[region], metric): value for (region, metric), value in of_case.items()}
        for case, of_case in scores.items()
    }
    return spelt, seen


def _with_undefined(scores: dict[str, dict[Column, float]]) -> dict[str, dict[Column, float]]:
    optional = (column for of_case in scores.values() for column in of_case if column[1] in INSTANCE_METRICS)
    undefined = dict.fromkeys(optional, math.nan)
    return {case: undefined | of_case for case, of_case in scores.items()}


def _check_complete(scores: Mapping[str, Mapping[Column, float]], path: Path, may_leave_out: bool) -> None:
    """An absent region lacks all its values at once. Any other gap is a cell that got lost."""
    columns = {column for of_case in scores.values() for column in of_case}
    for case, of_case in scores.items():
        if lacking := sorted(" ".join(column) for column in columns - of_case.keys()):
            raise InputError(f"{path}: {case} lacks scores that other cases have: {some_of(lacking, 5)}.")
        scored = {region for (region, _), value in of_case.items() if not math.isnan(value)}
        for (region, metric), value in of_case.items():
            is_needed = metric not in INSTANCE_METRICS and (region in scored or not may_leave_out)
            if math.isnan(value) and is_needed:
                raise InputError(f"{path}: the empty value of {case} {region} is not a valid {metric}.")


def _parse_value(text: str, metric: str) -> float:
    if metric not in METRICS:
        raise ValueError(f"there is no metric {metric!r}. The metrics are {', '.join(METRICS)}")
    if text.lower() in UNDEFINED:
        return math.nan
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
