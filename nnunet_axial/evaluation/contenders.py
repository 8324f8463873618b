"""What the runs and score tables of a comparison have in common: cases, scoring and columns."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from nnunet_axial.data.patients import Patients
from nnunet_axial.data.run_folders import RunName
from nnunet_axial.errors import InputError
from nnunet_axial.evaluation.results import Results, describe_leaks
from nnunet_axial.evaluation.tables import Column, ScoreTable, column_key
from nnunet_axial.recipes.settings import FREE_SETTINGS
from nnunet_axial.scoring.metrics import METRICS
from nnunet_axial.terminal import some_of

STOCK_CONFIGURATIONS = ("2d", "3d_fullres", "3d_lowres", "3d_cascade_fullres")
FREE_IN_REPEATS = {
    "seed", "configuration", "previous_stage", "device", "gpu_name", "torch_version", "package_version",
    *FREE_SETTINGS,
}  # fmt: skip


def short_names(sources: Sequence[Path]) -> list[str]:
    """The first way of naming that tells them all apart."""
    resolved = [path.resolve() for path in sources]
    for names in zip(*map(_ways_to_name, resolved), strict=True):
        if len(set(names)) == len(sources):
            return list(names)
    return [f"{path.stem} ({number})" for number, path in enumerate(resolved, 1)]


def _ways_to_name(path: Path) -> list[str]:
    name = None if path.is_file() else RunName.of(path)
    if not name:
        return [path.name if path.is_dir() else path.stem] * 4 + [path.name, path.parent.name]
    variant = name.trainer if name.configuration in STOCK_CONFIGURATIONS else name.configuration
    both = f"{name.trainer} {name.configuration}"
    return [variant, name.trainer, name.configuration, both, path.name, path.parent.name]


def check_repeats(repeats: Sequence[Results]) -> None:
    first, *others = (run.settings() for run in repeats)
    for run, settings in zip(repeats[1:], others, strict=True):
        differing = [key for key in first | settings if first.get(key) != settings.get(key)]
        if learned := [key for key in differing if key.removeprefix("recipe.") not in FREE_IN_REPEATS]:
            raise InputError(
                f"{run.folder} is no repeat of {repeats[0].folder}: they differ in {some_of(learned)}. "
                "Name each run by itself."
            )


def cases_of(source: Results | ScoreTable) -> set[str]:
    return set(source.held_out if isinstance(source, Results) else source.scores)


def shared_cases(read: Mapping[str, Results | ScoreTable], common: bool, notes: list[str]) -> list[str]:
    own = {name: cases_of(source) for name, source in read.items()}
    runs = {name: run for name, run in read.items() if isinstance(run, Results)}
    everyone, shared = set.union(*own.values()), set.intersection(*own.values())
    mismatches = _fold_mismatches(runs, shared)
    for name, cases in own.items():
        if lacking := sorted(everyone - cases):
            mismatches.append(
                f"{name} lacks {len(lacking)} of the {len(everyone)} cases: {some_of(lacking, 5)}."
            )
    if mismatches and not (common and shared):
        advice = f"Pass --common to use the {len(shared)} that all have." if shared else "No case is in all."
        raise InputError("\n  ".join([f"The runs differ in their folds or cases. {advice}", *mismatches]))

    if mismatches:
        notes.append(" ".join([f"Only the {len(shared)} common cases are compared.", *mismatches]))
    for name, source in read.items():
        if isinstance(source, ScoreTable) and (missing := sorted(shared.intersection(source.missing))):
            notes.append(f"{name} had no prediction, and takes the worst scores, for {some_of(missing)}.")
    unpredicted = {case for run in runs.values() for case in run.unpredicted()}
    if left_out := sorted(unpredicted - everyone):
        notes.append(f"No run has a prediction for these cases of its folds: {some_of(left_out)}.")
    return sorted(shared)


def unseen_cases(
    read: Mapping[str, Results | ScoreTable], cases: list[str], patients: Patients, notes: list[str]
) -> list[str]:
    """Those whose patient no contender trained on."""
    leaks: dict[str, str] = {}
    for source in read.values():
        leaks |= (
            source.leaked(patients) if isinstance(source, Results) else {case: case for case in source.seen}
        )
    leaks = {case: leaks[case] for case in cases if case in leaks}
    if len(leaks) == len(cases):
        raise InputError(
            f"A model trained on the patient of every case, so they show nothing: {describe_leaks(leaks)}. "
            "Train on folds that keep patients apart. If those are different people, say so with --patients."
        )
    if leaks:
        notes.append(
            f"Left out {len(leaks)} case(s) of patients that a model trained on: {describe_leaks(leaks)}."
        )
    return [case for case in cases if case not in leaks]


def _fold_mismatches(runs: Mapping[str, Results], shared: set[str]) -> list[str]:
    mismatches = []
    if len({tuple(run.folds) for run in runs.values()}) > 1:
        mismatches += [f"{name} has folds {', '.join(map(str, run.folds))}." for name, run in runs.items()]
    moved = [case for case in sorted(shared) if len({run.held_out[case].fold for run in runs.values()}) > 1]
    if moved:
        mismatches.append(
            f"The runs split the cases differently, and so trained on other data: {some_of(moved, 5)}."
        )
    return mismatches


def shared_scoring(titles: Mapping[str, str]) -> str:
    """Without its companion file, a table still shows its scoring by its metrics, though not its task."""
    fullest = max(titles.values(), key=len)
    if any(not f"{fullest},".startswith(f"{title},") for title in titles.values()) or _mixes_tasks(titles):
        listed = "; ".join(f"{name} by {title}" for name, title in titles.items())
        raise InputError(f"The scores follow different rules: {listed}. Score all with the same options.")
    return fullest


def _mixes_tasks(titles: Mapping[str, str]) -> bool:
    """`task GLI` is the start of `task GLI, MET`, but not the same."""
    with_tasks = {title.split(", tolerance")[0] for title in titles.values() if ", task " in title}
    return len(with_tasks) > 1


def shared_unit(tables: Mapping[str, ScoreTable]) -> str | None:
    name_of = {table.unit: name for name, table in tables.items() if table.unit}
    if len(name_of) > 1:
        listed = " and ".join(f"{name} in {unit}" for unit, name in name_of.items())
        raise InputError(f"The distances are in different units: {listed}.")
    return next(iter(name_of), None)


def shared_columns(
    tables: Mapping[str, ScoreTable], metrics: Sequence[str], notes: list[str]
) -> list[Column]:
    """By metric, then in the baseline's order of regions. With no `metrics`, all of them."""
    own = [
        {column_key(column): column for column in table.columns if not metrics or column[1] in metrics}
        for table in tables.values()
    ]
    shared = [column for key, column in own[0].items() if all(key in columns for columns in own)]
    if not shared:
        raise InputError(f"{', '.join(tables)} have no region and metric in common.")
    kept = set(map(column_key, shared))
    others = {key: column for columns in own for key, column in columns.items() if key not in kept}
    if others:
        notes.append(
            f"Left out, because not every run has them: {some_of(sorted(map(' '.join, others.values())))}."
        )
    regions = list(dict.fromkeys(region for region, _ in shared))
    return sorted(shared, key=lambda column: (list(METRICS).index(column[1]), regions.index(column[0])))
