"""Compare runs or score tables with a baseline, case by case."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from nnunet_axial.brats.editions import stated_edition
from nnunet_axial.errors import InputError
from nnunet_axial.evaluation.curves import Epoch, read_epochs
from nnunet_axial.evaluation.evaluate import score_cases
from nnunet_axial.evaluation.pairing import PairedCase, scoring_for
from nnunet_axial.evaluation.results import Results, patients_of, read_results
from nnunet_axial.evaluation.tables import Column, ScoreTable, read_table
from nnunet_axial.scoring.metrics import METRICS
from nnunet_axial.scoring.statistics import Difference, paired_differences
from nnunet_axial.terminal import some_of

MAX_CONTENDERS = 20
STOCK_CONFIGURATIONS = ("2d", "3d_fullres", "3d_lowres", "3d_cascade_fullres")
USUAL_REGION_ORDER = ("WT", "TC", "ET")


@dataclass(frozen=True)
class Contender:
    name: str
    values: np.ndarray
    """Shape (cases, columns)."""
    differences: list[Difference]
    """From the baseline, for each column. The baseline has none."""
    overall: Difference | None
    """The same for the first metric's mean over regions. It has an interval, but is not among the tests."""
    run: Results | None = None
    paired: list[PairedCase] = field(default_factory=list)
    epochs: list[list[Epoch]] = field(default_factory=list)
    """For each fold."""
    parameters: int | None = None


@dataclass(frozen=True)
class Comparison:
    contenders: list[Contender]
    """The baseline first."""
    cases: list[str]
    patients: int
    columns: list[Column]
    scoring: str
    notes: list[str]

    @property
    def tests(self) -> int:
        return len(self.columns) * (len(self.contenders) - 1)

    @property
    def main_metrics(self) -> list[str]:
        """Those that the challenge ranks by come first in METRICS, and so in the columns."""
        return list(dict.fromkeys(metric for _, metric in self.columns))[:2]

    def regions_of(self, metric: str) -> dict[str, int]:
        """Each region's column number."""
        return {region: number for number, (region, name) in enumerate(self.columns) if name == metric}


def compare_runs(
    sources: Sequence[Path],
    *,
    names: Sequence[str] = (),
    metrics: Sequence[str] = (),
    common: bool = False,
    edition: str | None = None,
    scoring: str | None = None,
    task: str | None = None,
    count_parameters: Callable[[Path], int] | None = None,
    workers: int | None = None,
) -> Comparison:
    """Each source is a results folder or a score table. The first is the baseline."""
    if not 2 <= len(sources) <= MAX_CONTENDERS:
        raise InputError(
            f"Give from 2 to {MAX_CONTENDERS} results folders or score tables, the baseline first."
        )
    if names and not len(set(names)) == len(names) == len(sources):
        raise InputError(f"Give --name {len(sources)} times, with another name for each run.")
    if unknown := [metric for metric in metrics if metric not in METRICS]:
        raise InputError(f"There is no metric {unknown[0]!r}. Choose from: {', '.join(METRICS)}.")
    names = names or _short_names(sources)
    read = {
        name: read_table(path) if path.is_file() else read_results(path)
        for name, path in zip(names, sources, strict=True)
    }
    runs = {name: run for name, run in read.items() if isinstance(run, Results)}
    if not runs and (edition or scoring or task):
        raise InputError(
            "Score tables are scored already: give --edition, --scoring and --task to `evaluate`."
        )
    cases, notes = _shared_cases(read, common)

    paired = {name: run.paired(cases, stated_edition(edition)) for name, run in runs.items()}
    scorings = {name: scoring_for(of_run, scoring, task) for name, of_run in paired.items()}
    title = _shared_scoring(
        {name: each if isinstance(each, ScoreTable) else scorings[name].title for name, each in read.items()}
    )
    notes += {f"Scoring: {each.caveat}." for each in scorings.values() if each.caveat}
    tables = {
        name: each if isinstance(each, ScoreTable) else score_cases(paired[name], scorings[name], workers)
        for name, each in read.items()
    }
    columns = _shared_columns(tables, metrics, notes)
    values = [table.values(cases, columns) for table in tables.values()]
    patient_of = patients_of(cases, runs.values())
    patients, changes = [patient_of[case] for case in cases], [other - values[0] for other in values[1:]]
    differences = paired_differences(np.hstack(changes), patients, max(map(_rounding_error, values)))
    of_first_metric = [metric == columns[0][1] for _, metric in columns]
    means = np.column_stack([change[:, of_first_metric].mean(axis=1) for change in changes])
    overall = [None, *paired_differences(means, patients)]

    contenders = []
    for number, name in enumerate(names):
        own = differences[(number - 1) * len(columns) :][: len(columns)] if number else []
        run, parameters = runs.get(name), None
        if run and count_parameters:
            with suppress(InputError):  # the predictions can be compared without the checkpoints
                parameters = count_parameters(run.folder)
        folds = sorted({run.fold_of[case] for case in cases}) if run else []
        epochs = [read_epochs(run.folder / f"fold_{fold}") for fold in folds if run]
        contenders.append(
            Contender(
                name, values[number], own, overall[number], run, paired.get(name, []), epochs, parameters
            )
        )
    return Comparison(contenders, cases, len(set(patients)), columns, title, notes)


def _short_names(sources: Sequence[Path]) -> list[str]:
    """The first way of naming that tells them all apart."""

    def ways(path: Path) -> list[str]:
        parts = path.name.split("__") if path.is_dir() else [path.stem]
        trainer, configuration = parts[0], parts[-1]
        variant = trainer if configuration in STOCK_CONFIGURATIONS else configuration
        both = " ".join(dict.fromkeys([trainer, configuration]))
        return [variant, trainer, configuration, both, path.name, path.parent.name]

    for names in zip(*(ways(path.resolve()) for path in sources), strict=True):
        if len(set(names)) == len(sources):
            return list(names)
    return [f"{path.resolve().stem} ({number})" for number, path in enumerate(sources, 1)]


def _shared_cases(read: dict[str, Results | ScoreTable], common: bool) -> tuple[list[str], list[str]]:
    own = {
        name: set(each.fold_of if isinstance(each, Results) else each.scores) for name, each in read.items()
    }
    runs = {name: run for name, run in read.items() if isinstance(run, Results)}
    everyone, shared = set.union(*own.values()), set.intersection(*own.values())
    mismatches = []
    if len({tuple(run.folds) for run in runs.values()}) > 1:
        mismatches += [f"{name} has folds {', '.join(map(str, run.folds))}." for name, run in runs.items()]
    if moved := sorted(case for case in shared if len({run.fold_of[case] for run in runs.values()}) > 1):
        mismatches.append(
            f"The runs split the cases differently, and so trained on other data: {some_of(moved, 5)}."
        )
    for name, cases in own.items():
        if lacking := sorted(everyone - cases):
            mismatches.append(
                f"{name} lacks {len(lacking)} of the {len(everyone)} cases: {some_of(lacking, 5)}."
            )
    if mismatches and not (common and shared):
        advice = f"Pass --common to use the {len(shared)} that all have." if shared else "No case is in all."
        raise InputError("\n  ".join([f"The runs differ in their folds or cases. {advice}", *mismatches]))

    notes = (
        [" ".join([f"Only the {len(shared)} common cases are compared.", *mismatches])] if mismatches else []
    )
    for name, each in read.items():
        if isinstance(each, ScoreTable) and (missing := sorted(shared.intersection(each.missing))):
            notes.append(f"{name} had no prediction, and takes the worst scores, for {some_of(missing)}.")
    if left_out := sorted({case for run in runs.values() for case in run.unpredicted()} - everyone):
        notes.append(f"No run has a prediction for these cases of its folds: {some_of(left_out)}.")
    return sorted(shared), notes


def _shared_scoring(scored: dict[str, ScoreTable | str]) -> str:
    """Without its companion file, a table still shows its scoring by its metrics, though not its task."""
    titles = {
        name: each if isinstance(each, str) else each.scoring or each.apparent_scoring
        for name, each in scored.items()
    }
    fullest = max(titles.values(), key=len)
    if any(title not in (fullest, fullest.split(",")[0]) for title in titles.values()):
        listed = "; ".join(f"{name} by {title}" for name, title in titles.items())
        raise InputError(
            f"The scores follow different rules: {listed}. Use the same --scoring and --task for all."
        )
    return fullest


def _shared_columns(tables: dict[str, ScoreTable], metrics: Sequence[str], notes: list[str]) -> list[Column]:
    own = [
        {column for column in table.columns if not metrics or column[1] in metrics}
        for table in tables.values()
    ]
    shared = set.intersection(*own)
    if lacking := [metric for metric in metrics if all(metric != name for _, name in shared)]:
        raise InputError(f"Not all of {', '.join(tables)} have the metric {lacking[0]}.")
    if not shared:
        raise InputError(f"{', '.join(tables)} have no region and metric in common.")
    if left_out := sorted(map(" ".join, set.union(*own) - shared)):
        notes.append(f"Left out, because not every run has them: {some_of(left_out)}.")
    regions = [*USUAL_REGION_ORDER, *sorted({region for region, _ in shared})]
    return sorted(shared, key=lambda column: (list(METRICS).index(column[1]), regions.index(column[0])))


def _rounding_error(values: np.ndarray) -> float:
    """How far a spreadsheet may have moved these values. Such noise must not pass for a difference."""
    decimals = next((count for count in range(6) if np.allclose(values, values.round(count), 0, 1e-12)), 6)
    return 0.5001 * 10.0 ** -(
        decimals if decimals >= 2 else 6
    )  # fewer decimals: hand-made, or perfect scores
