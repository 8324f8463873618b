"""Compare runs or score tables with a baseline, case by case."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import permutations
from pathlib import Path

import numpy as np

from nnunet_axial.conventions import BratsOptions, Convention, choose_convention, patients_of
from nnunet_axial.data.cases import Pairing
from nnunet_axial.data.repeats import locate_repeats, without_seed
from nnunet_axial.errors import InputError, refuse_faults
from nnunet_axial.evaluation import contenders as shared
from nnunet_axial.evaluation.curves import Epoch, read_epochs
from nnunet_axial.evaluation.evaluate import check_tolerance, score_cases
from nnunet_axial.evaluation.results import Results, read_results
from nnunet_axial.evaluation.tables import Column, ScoreTable, read_table
from nnunet_axial.scoring.averages import row_means
from nnunet_axial.scoring.metrics import METRICS
from nnunet_axial.scoring.scorings import PANOPTICA, PLAIN
from nnunet_axial.scoring.statistics import Difference, paired_differences, seed_noise
from nnunet_axial.terminal import some_of

MAX_CONTENDERS = 20
# Every further test costs the others power, and a dataset may have a hundred classes.
PLAIN_METRICS = ("dice", "hd95", "surface_dice")
PANOPTICA_METRICS = ("large_dice", "large_nsd", "small_f1", "global_dice", "global_nsd")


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
    """For each fold of each seed."""
    parameters: int | None = None
    seeds: int = 1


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
    """Each source is a run, a run's repeats or a score table. The first is the baseline."""
    _check_request(sources, names, metrics)
    check_tolerance(tolerance)
    options = BratsOptions(edition, scoring, task)
    groups = _named_groups([locate_repeats(source) for source in sources], names)
    read = {
        name: read_table(path) if path.is_file() else read_results(path, options)
        for repeats in groups.values()
        for name, path in repeats.items()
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
    usual = PLAIN_METRICS if is_plain else PANOPTICA_METRICS if title.startswith(PANOPTICA) else ()
    columns = shared.shared_columns(tables, metrics or usual, notes)
    if lacking := [metric for metric in metrics if all(metric != name for _, name in columns)]:
        raise InputError(f"Not all of {', '.join(tables)} have the metric {lacking[0]}.")
    values = np.array([table.values(cases, columns) for table in tables.values()])
    values, columns = _settle_absent_regions(values, columns, notes)
    first_cases = known.first_cases(cases)
    patient_ids = [first_cases[case] for case in cases]
    by_name = dict(zip(read, values, strict=True))
    by_group = [np.array([by_name[name] for name in repeats]) for repeats in groups.values()]
    differences, overall = _test_against_baseline(by_group, columns, patient_ids)

    contenders = []
    for number, (name, repeats) in enumerate(groups.items()):
        mean = by_group[number].mean(axis=0)
        contender = Contender(name, mean, differences[number], overall[number], seeds=len(repeats))
        if own := [runs[each] for each in repeats if each in runs]:
            contender = _with_runs(contender, own, paired[next(iter(repeats))], count_parameters)
        contenders.append(contender)
    notes += _notes_on_seeds(contenders)
    unit = shared.shared_unit(tables) or (None if title.startswith(PLAIN) else "mm")
    return Comparison(contenders, cases, patient_ids, columns, convention, title, unit, notes)


def _check_request(sources: Sequence[Path | str], names: Sequence[str], metrics: Sequence[str]) -> None:
    if not 2 <= len(sources) <= MAX_CONTENDERS:
        raise InputError(f"Give from 2 to {MAX_CONTENDERS} runs or score tables, the baseline first.")
    if names and not len(set(names)) == len(names) == len(sources):
        raise InputError(f"Give --name {len(sources)} times, with another name for each run.")
    if unknown := [metric for metric in metrics if metric not in METRICS]:
        raise InputError(f"There is no metric {unknown[0]!r}. Choose from: {', '.join(METRICS)}.")


def _named_groups(repeats: list[list[Path]], names: Sequence[str]) -> dict[str, dict[str, Path]]:
    """By contender, then by a name for each of its repeats."""
    named = [own[0].with_name(without_seed(own[0].name)) if len(own) > 1 else own[0] for own in repeats]
    return {
        name: {name if len(own) == 1 else f"{name} ({path.name.split('-')[-1]})": path for path in own}
        for name, own in zip(names or shared.short_names(named), repeats, strict=True)
    }


def _convention_of_tables(read: Mapping[str, Results | ScoreTable], cases: list[str]) -> Convention:
    scorings = [table.scoring for table in read.values() if isinstance(table, ScoreTable) and table.scoring]
    official = next((title for title in scorings if not title.startswith(PLAIN)), None)
    return choose_convention([], cases, table_scoring=official)


def _settle_absent_regions(
    values: np.ndarray, columns: list[Column], notes: list[str]
) -> tuple[np.ndarray, list[Column]]:
    """In (runs, cases, columns). Where only some runs invent a region, the others are right and score so."""
    is_absent = np.isnan(values)
    may_be_perfect = [METRICS[metric].is_perfect_if_undefined for _, metric in columns]
    in_no_run = np.where(may_be_perfect, is_absent.all(axis=0), is_absent.any(axis=0))
    values = np.where(in_no_run, np.nan, values)
    is_rightly_absent = is_absent & ~in_no_run
    if is_rightly_absent.any():
        notes.append(
            "Where one run predicts a class that the reference lacks, a run that leaves it out scores "
            "perfectly. nnU-Net's summary.json and `evaluate` skip such cases, so their means are lower."
        )
    values = np.where(is_rightly_absent, [METRICS[metric].perfect for _, metric in columns], values)
    occurs = ~in_no_run.all(axis=0)
    if not occurs.any():
        raise InputError("No reference and no prediction holds any label, so there is nothing to compare.")
    kept = [column for column, does_occur in zip(columns, occurs, strict=True) if does_occur]
    if never := dict.fromkeys(region for region, _ in columns if region not in dict(kept)):
        notes.append(f"In no reference and no prediction, so left out: {some_of(never)}.")
    return values[:, :, occurs], kept


def _test_against_baseline(
    by_group: list[np.ndarray], columns: list[Column], patients: list[str]
) -> tuple[list[list[Difference]], list[Difference | None]]:
    """For each contender's (seeds, cases, columns): the difference in each column, and in the first metric's
    mean over regions."""
    resolution = max(_rounding_error(values) for group in by_group for values in group)
    tests = _differences(by_group, patients, resolution)
    by_run = [tests[start : start + len(columns)] for start in range(0, len(tests), len(columns))]
    of_first_metric = [metric == columns[0][1] for _, metric in columns]
    means = [np.array([row_means(values[:, of_first_metric]) for values in group]) for group in by_group]
    return [[], *by_run], [None, *_differences([group[..., None] for group in means], patients)]


def _differences(by_group: list[np.ndarray], patients: list[str], resolution: float = 0) -> list[Difference]:
    baseline, *others = by_group
    changes = np.hstack([other.mean(axis=0) - baseline.mean(axis=0) for other in others])
    baseline_means, *other_means = (np.nanmean(group, axis=1).T for group in by_group)  # (columns, seeds)
    noises = [seed_noise(*pair) for own in other_means for pair in zip(baseline_means, own, strict=True)]
    return paired_differences(changes, patients, resolution, noises)


def _notes_on_seeds(contenders: list[Contender]) -> list[str]:
    baseline, *others = contenders
    notes = []
    if single := [each.name for each in others if each.seeds == baseline.seeds == 1]:
        notes.append(
            f"{some_of([baseline.name, *single])} each ran once, so this cannot tell a better recipe from a "
            "luckier seed. `train --seeds 3` can."
        )
    borrowing = (pair for each in others for pair in permutations((baseline, each)))
    notes += {
        f"{one.name} ran once, and is taken to vary between seeds as {other.name} does."
        for one, other in borrowing
        if one.seeds == 1 < other.seeds
    }
    if any(each.seeds > 1 for each in contenders):
        notes.append("A case's score is its mean over the seeds. Pictures and settings are the first seed's.")
    return notes


def _rounding_error(values: np.ndarray) -> float:
    """How far a spreadsheet may have moved these values. Such noise must not pass for a difference."""
    fitting = (
        count for count in range(6) if np.allclose(values, values.round(count), 0, 1e-12, equal_nan=True)
    )
    decimals = next(fitting, 6)
    if decimals < 2:  # made by hand, or perfect scores
        decimals = 6
    return 0.5001 * 10.0**-decimals


def _with_runs(
    contender: Contender,
    repeats: list[Results],
    paired: list[Pairing],
    count_parameters: Callable[[Path], int] | None,
) -> Contender:
    shared.check_repeats(repeats)
    run, parameters = repeats[0], None
    if count_parameters:
        with suppress(InputError):  # the predictions can be compared without the checkpoints
            parameters = count_parameters(run.folder)
    folds = sorted({run.held_out[pairing.case.id].fold for pairing in paired})
    epochs = [read_epochs(each.run.fold_folder(fold)) for each in repeats for fold in folds]
    return replace(contender, run=run, paired=paired, epochs=epochs, parameters=parameters)
