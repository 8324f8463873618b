"""Compare runs or score tables with a baseline, case by case."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from nnunet_axial.conventions import BratsOptions, Convention, choose_convention, patients_of
from nnunet_axial.data.cases import Pairing
from nnunet_axial.data.run_folders import locate_run
from nnunet_axial.errors import InputError, refuse_faults
from nnunet_axial.evaluation import contenders as shared
from nnunet_axial.evaluation.curves import Epoch, read_epochs
from nnunet_axial.evaluation.evaluate import check_tolerance, score_cases
from nnunet_axial.evaluation.results import Results, read_results
from nnunet_axial.evaluation.tables import Column, ScoreTable, read_table
from nnunet_axial.scoring.averages import row_means
from nnunet_axial.scoring.metrics import METRICS
from nnunet_axial.scoring.scorings import PLAIN
from nnunet_axial.scoring.statistics import Difference, paired_differences
from nnunet_axial.terminal import some_of

MAX_CONTENDERS = 20
# Every further test costs the others power, and a dataset may have a hundred classes.
PLAIN_METRICS = ("dice", "hd95", "surface_dice")


@dataclass(frozen=True)
class Contender:
    name: str
    values: np.ndarray
    """Shape (cases, columns). NaN where no run and no reference has the region."""
    differences: list[Difference]
    """From the baseline, for each column. The baseline has none."""
    overall: Difference | None
    """The same for the first metric's mean over regions. It has an interval, but is not among the tests."""
    run: Results | None = None
    paired: list[Pairing] = field(default_factory=list)
    epochs: list[list[Epoch]] = field(default_factory=list)
    """For each fold."""
    parameters: int | None = None


@dataclass(frozen=True)
class Comparison:
    contenders: list[Contender]
    """The baseline first."""
    cases: list[str]
    patient_ids: list[str]
    """For each case."""
    columns: list[Column]
    convention: Convention
    scoring: str
    unit: str | None
    notes: list[str]

    @property
    def patients(self) -> int:
        return len(set(self.patient_ids))

    @property
    def tests(self) -> int:
        return len(self.columns) * (len(self.contenders) - 1)

    @property
    def main_metrics(self) -> list[str]:
        """Those that a challenge ranks by come first in METRICS, and so in the columns."""
        return list(dict.fromkeys(metric for _, metric in self.columns))[:2]

    def regions_of(self, metric: str) -> dict[str, int]:
        """Each region's column number."""
        return {region: number for number, (region, name) in enumerate(self.columns) if name == metric}

    def heading(self, metric: str) -> str:
        return METRICS[metric].heading(self.unit)

    def case_means(self, contender: Contender, metric: str) -> np.ndarray:
        """Each case's mean over its regions."""
        return row_means(contender.values[:, list(self.regions_of(metric).values())])


def compare_runs(
    sources: Sequence[Path | str],
    *,
    names: Sequence[str] = (),
    metrics: Sequence[str] = (),
    common: bool = False,
    patients: Path | str | None = None,
    tolerance: float | None = None,
    edition: str | None = None,
    scoring: str | None = None,
    task: str | None = None,
    count_parameters: Callable[[Path], int] | None = None,
    workers: int | None = None,
) -> Comparison:
    """Each source is a run or a score table. The first is the baseline."""
    _check_request(sources, names, metrics)
    check_tolerance(tolerance)
    options = BratsOptions(edition, scoring, task)
    paths = [locate_run(source) for source in sources]
    read = {
        name: read_table(path) if path.is_file() else read_results(path, options)
        for name, path in zip(names or shared.short_names(paths), paths, strict=True)
    }
    runs = {name: run for name, run in read.items() if isinstance(run, Results)}
    if not runs and (edition or scoring or task or tolerance is not None):
        raise InputError("Score tables are scored already: give the options for scoring to `evaluate`.")
    notes: list[str] = []
    cases = shared.shared_cases(read, common, notes)
    known = patients_of([each.run.description for each in runs.values()], patients, cases)
    cases = shared.unseen_cases(read, cases, known, notes)
    convention = next(iter(runs.values())).convention if runs else _convention_of_tables(read, cases)

    paired = {name: run.paired(cases) for name, run in runs.items()}
    scorings = {name: runs[name].convention.scoring(paired[name], tolerance) for name in runs}
    tables = {name: table for name, table in read.items() if isinstance(table, ScoreTable)}
    titles = {name: t.scoring or t.apparent_scoring(convention.default_scoring) for name, t in tables.items()}
    title = shared.shared_scoring(titles | {name: each.title for name, each in scorings.items()})
    notes += {f"Scoring: {each.caveat}." for each in scorings.values() if each.caveat}
    for name, run in runs.items():
        # nnU-Net trains and validates voxel for voxel, whatever the headers say.
        tables[name], faults = score_cases(paired[name], run.convention, scorings[name], True, workers)
        refuse_faults(faults)
    tables = {name: tables[name] for name in read}

    is_plain = any((table.scoring or "").startswith(PLAIN) for table in tables.values())
    columns = shared.shared_columns(tables, metrics or (PLAIN_METRICS if is_plain else ()), notes)
    if lacking := [metric for metric in metrics if all(metric != name for _, name in columns)]:
        raise InputError(f"Not all of {', '.join(tables)} have the metric {lacking[0]}.")
    values = np.array([table.values(cases, columns) for table in tables.values()])
    values, columns = _settle_absent_regions(values, columns, notes)
    first_cases = known.first_cases(cases)
    patient_ids = [first_cases[case] for case in cases]
    differences, overall = _test_against_baseline(values, columns, patient_ids)

    contenders = []
    for number, name in enumerate(read):
        contender = Contender(name, values[number], differences[number], overall[number])
        if name in runs:
            contender = _with_run(contender, runs[name], paired[name], count_parameters)
        contenders.append(contender)
    unit = shared.shared_unit(tables) or (None if title.startswith(PLAIN) else "mm")
    return Comparison(contenders, cases, patient_ids, columns, convention, title, unit, notes)


def _check_request(sources: Sequence[Path | str], names: Sequence[str], metrics: Sequence[str]) -> None:
    if not 2 <= len(sources) <= MAX_CONTENDERS:
        raise InputError(f"Give from 2 to {MAX_CONTENDERS} runs or score tables, the baseline first.")
    if names and not len(set(names)) == len(names) == len(sources):
        raise InputError(f"Give --name {len(sources)} times, with another name for each run.")
    if unknown := [metric for metric in metrics if metric not in METRICS]:
        raise InputError(f"There is no metric {unknown[0]!r}. Choose from: {', '.join(METRICS)}.")


def _convention_of_tables(read: Mapping[str, Results | ScoreTable], cases: list[str]) -> Convention:
    scorings = [table.scoring for table in read.values() if isinstance(table, ScoreTable) and table.scoring]
    official = next((title for title in scorings if not title.startswith(PLAIN)), None)
    return choose_convention([], cases, table_scoring=official)


def _settle_absent_regions(
    values: np.ndarray, columns: list[Column], notes: list[str]
) -> tuple[np.ndarray, list[Column]]:
    """In (runs, cases, columns). Where only some runs invent a region, the others are right and score so."""
    is_absent = np.isnan(values)
    in_no_run = is_absent.all(axis=0)
    is_rightly_absent = is_absent & ~in_no_run
    if is_rightly_absent.any():
        notes.append(
            "Where one run predicts a class that the reference lacks, a run that leaves it out scores "
            "perfectly. nnU-Net's summary.json skips such cases, so its means are lower."
        )
    values = np.where(is_rightly_absent, [METRICS[metric].perfect for _, metric in columns], values)
    occurs = ~in_no_run.all(axis=0)
    if not occurs.any():
        raise InputError("No reference and no prediction holds any label, so there is nothing to compare.")
    kept = [column for column, does_occur in zip(columns, occurs, strict=True) if does_occur]
    if never := dict.fromkeys(region for region, metric in columns if (region, metric) not in kept):
        notes.append(f"In no reference and no prediction, so left out: {some_of(never)}.")
    return values[:, :, occurs], kept


def _test_against_baseline(
    values: np.ndarray, columns: list[Column], patients: list[str]
) -> tuple[list[list[Difference]], list[Difference | None]]:
    """For each run: the difference in each column, and in the first metric's mean over regions."""
    changes = values[1:] - values[0]
    tests = paired_differences(np.hstack(list(changes)), patients, max(map(_rounding_error, values)))
    by_run = [tests[start : start + len(columns)] for start in range(0, len(tests), len(columns))]
    of_first_metric = [metric == columns[0][1] for _, metric in columns]
    means = np.column_stack([row_means(change[:, of_first_metric]) for change in changes])
    return [[], *by_run], [None, *paired_differences(means, patients)]


def _rounding_error(values: np.ndarray) -> float:
    """How far a spreadsheet may have moved these values. Such noise must not pass for a difference."""
    fitting = (
        count for count in range(6) if np.allclose(values, values.round(count), 0, 1e-12, equal_nan=True)
    )
    decimals = next(fitting, 6)
    if decimals < 2:  # made by hand, or perfect scores
        decimals = 6
    return 0.5001 * 10.0**-decimals


def _with_run(
    contender: Contender, run: Results, paired: list[Pairing], count_parameters: Callable[[Path], int] | None
) -> Contender:
    parameters = None
    if count_parameters:
        with suppress(InputError):  # the predictions can be compared without the checkpoints
            parameters = count_parameters(run.folder)
    folds = sorted({run.held_out[pairing.case.id].fold for pairing in paired})
    epochs = [read_epochs(run.run.fold_folder(fold)) for fold in folds]
    return replace(contender, run=run, paired=paired, epochs=epochs, parameters=parameters)
