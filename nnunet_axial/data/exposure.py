"""Which cases a fold was trained on, as far as its results folder and its dataset show."""

from pathlib import PurePath

from nnunet_axial.data.run_folders import RunFolder
from nnunet_axial.data.sources import stem_of
from nnunet_axial.data.splits import Fold, read_folds
from nnunet_axial.storage import read_mapping


def validated_by(run: RunFolder, fold: int | str) -> set[str]:
    """An exported model has only the summary of its validation."""
    summary = run.fold_folder(fold) / "validation" / "summary.json"
    if (files := run.validation_files(fold)) or not summary.is_file():
        return set(files)
    entries = read_mapping(summary).get("metric_per_case", ())
    return {stem_of(PurePath(entry["prediction_file"].replace("\\", "/"))) for entry in entries}


def knows_its_folds(run: RunFolder, fold: int | str) -> bool:
    """The folds on this machine count only if they agree with what the fold validated on."""
    folds = _folds_of(run)
    is_listed = str(fold).isdecimal() and int(fold) < len(folds)
    return is_listed and validated_by(run, fold) <= set(folds[int(fold)]["val"])


def trained_cases(run: RunFolder, fold: int | str) -> set[str]:
    folds = _folds_of(run)
    if knows_its_folds(run, fold):
        return set(folds[int(fold)]["train"])
    everyone = {case for each in folds for case in (*each["train"], *each["val"])}
    everyone.update(*(validated_by(run, other) for other in (*map(str, run.folds), "all")))
    if fold == "all":
        return everyone
    validated = validated_by(run, fold)
    return everyone - validated if validated else set()


def _folds_of(run: RunFolder) -> list[Fold]:
    folders = run.dataset_folder("nnUNet_preprocessed"), run.dataset_folder("nnUNet_raw")
    paths = [folder / "splits_final.json" for folder in folders]
    return next((read_folds(path) for path in paths if path.is_file()), [])
