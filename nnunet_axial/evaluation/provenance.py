"""Which predictions are of patients that their model trained on."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from nnunet_axial.conventions import patients_of
from nnunet_axial.data.descriptions import Description
from nnunet_axial.data.exposure import trained_cases
from nnunet_axial.data.records import Record
from nnunet_axial.data.run_folders import RunFolder
from nnunet_axial.errors import InputError


def validating_fold(prediction: Path) -> Path | None:
    """The fold's folder, for a file of its validation."""
    fold = prediction.parent.parent
    return fold if prediction.parent.name == "validation" and fold.name.startswith("fold_") else None


def seen_cases(
    predictions: Mapping[str, Path],
    records: Mapping[str, Record],
    descriptions: list[Description],
    table: Path | str | None,
) -> set[str]:
    """By their records, and by the folds that made them where those can still be found."""
    seen = {case for case, record in records.items() if record.trained_on}
    by_fold: dict[Path, list[str]] = {}
    for case, path in predictions.items():
        if fold := validating_fold(path):
            by_fold.setdefault(fold, []).append(case)
        elif table and case in records:  # `predict` knew nothing of this table
            for model in records[case].models:
                for place in model.weights:
                    by_fold.setdefault(Path(model.path, place).parent, []).append(case)
    runs = {}
    for folder in {fold.parent for fold in by_fold}:
        with suppress(InputError):
            runs[folder] = RunFolder.open(folder)
    patients = patients_of([*descriptions, *(run.description for run in runs.values())], table, predictions)
    for fold, cases in by_fold.items():
        name = fold.name.removeprefix("fold_")
        if name == "all" and validating_fold(predictions[cases[0]]):
            seen.update(cases)
        elif fold.parent in runs:
            seen.update(patients.shared(cases, trained_cases(runs[fold.parent], name)))
    return seen
