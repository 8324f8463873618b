"""From a download, of BraTS or of the Decathlon, to a dataset in nnUNet_raw."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from nnunet_axial.brats import conversion as brats
from nnunet_axial.brats.convention import Brats
from nnunet_axial.brats.schemes import Target
from nnunet_axial.conventions import BratsOptions, Convention, choose_convention, patients_of
from nnunet_axial.data import decathlon, staging
from nnunet_axial.data.descriptions import DATASET_KEY, description_for
from nnunet_axial.data.patients import Patients
from nnunet_axial.data.sources import open_source
from nnunet_axial.data.splits import Fold, cross_validation, hold_out, read_folds
from nnunet_axial.data.surveys import Survey
from nnunet_axial.errors import InputError, refuse_faults
from nnunet_axial.storage import write_json

Split = Literal["5-fold", "7:1:2"]


@dataclass(frozen=True)
class Conversion:
    convention: Convention
    survey: Survey
    patients: list[list[str]]  # the labelled cases, grouped
    folder: Path | None = None  # None after a dry run
    folds: list[Fold] = field(default_factory=list)
    held_out: list[str] = field(default_factory=list)  # labelled cases in imagesTs and labelsTs
    keeps_folds: bool = False  # those of the dataset that it replaced


def convert_dataset(
    source: Path | str,
    dataset_id: int | None = None,
    *,
    edition: str | None = None,
    target: Target | None = None,
    split: Split = "5-fold",
    name: str | None = None,
    patients: Path | str | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    workers: int | None = None,
) -> Conversion:
    """A dry run checks every file, writes nothing, and leaves what it found in `survey.faults`."""
    source = Path(source)
    if dry_run:
        convention, survey = _convert_cases(source, None, edition, target, workers)
        return Conversion(convention, survey, _patients_in(survey, patients).groups(survey.labelled))
    if dataset_id is None:
        raise InputError("Give the dataset a number, such as --id 137, or pass --dry-run.")
    if not 1 <= dataset_id <= 999:
        raise InputError(f"The dataset id must be from 1 to 999, not {dataset_id}.")
    if name is not None and not re.fullmatch(r"[A-Za-z0-9]+([-_][A-Za-z0-9]+)*", name):
        raise InputError(f"The name {name!r} may hold only letters, digits and single - or _ between them.")
    with staging.workspace_for(dataset_id, source) as workspace:
        destination = staging.check_destination(dataset_id, source, name, overwrite)
        staged = workspace / "dataset"
        for part in ("imagesTr", "labelsTr"):
            (staged / part).mkdir(parents=True)
        convention, survey = _convert_cases(source, staged, edition, target, workers)
        refuse_faults(survey.faults)
        known = _patients_in(survey, patients)
        groups = known.groups(survey.labelled)

        held_out: list[str] = []
        earlier_folds: list[Fold] = []
        if split == "7:1:2":
            fold, held_out = hold_out(groups)
            staging.move_to_test_set(staged, held_out, len(survey.description["channel_names"]))
            folds = [fold]
        else:
            earlier_folds = _folds_that_still_fit(destination.replaced, survey.labelled, known)
            folds = earlier_folds or cross_validation(groups)
        write_json(staged / "dataset.json", _dataset_json(survey, known, len(held_out)))
        write_json(staged / "splits_final.json", folds)

        folder = workspace.parent / f"Dataset{dataset_id:03d}_{destination.name or survey.name}"
        staging.put_in_place(staged, folder, destination.replaced)
    return Conversion(convention, survey, groups, folder, folds, held_out, bool(earlier_folds))


def _convert_cases(
    path: Path, staged: Path | None, edition: str | None, target: Target | None, workers: int | None
) -> tuple[Convention, Survey]:
    options = BratsOptions(edition=edition)
    with open_source(path, staged.parent if staged else None) as source:
        descriptions = {found.path: found for found in map(description_for, source.folders) if found}
        convention = choose_convention(descriptions.values(), source.names, options)
        if not descriptions and not edition and not isinstance(convention, Brats):
            convention = Brats("the download has no dataset.json of the Decathlon", options, None)
        if isinstance(convention, Brats):
            return convention, brats.convert_cases(source, staged, edition, target or "regions", workers)
        if len(descriptions) != 1:
            raise InputError(f"{path} has {len(descriptions)} dataset.json files. Name one Decathlon task.")
        (description,) = descriptions.values()
        if not description.is_decathlon:
            raise InputError(
                f"{description.path} is an nnU-Net dataset's already. Put its folder in nnUNet_raw."
            )
        if target not in (None, "labels"):
            raise InputError(f"--target {target} is for BraTS. A Decathlon task is trained on its labels.")
        return convention, decathlon.convert_cases(description, staged, workers)


def _patients_in(survey: Survey, table: Path | str | None) -> Patients:
    return replace(patients_of([], table, survey.labelled), same_scans=survey.same_scans)


def _folds_that_still_fit(replaced: Sequence[Path], case_ids: list[str], patients: Patients) -> list[Fold]:
    """Models may have been trained on them."""
    paths = [folder / "splits_final.json" for folder in replaced]
    folds = next((read_folds(path) for path in paths if path.is_file()), [])
    named = {case_id for fold in folds for case_id in (*fold["train"], *fold["val"])}
    has_leak = any(patients.shared(fold["val"], fold["train"]) for fold in folds)
    return folds if named == set(case_ids) and not has_leak else []


def _dataset_json(survey: Survey, patients: Patients, held_out: int) -> dict[str, object]:
    ours = survey.description[DATASET_KEY] | {"same_scans": survey.same_scans}
    if patients.table:
        ours["patients"] = patients.table
    content = {
        **survey.description,
        DATASET_KEY: ours,
        "numTraining": len(survey.labelled) - held_out,
        "file_ending": staging.ENDING,
    }
    if any(case.is_sheared for case in survey.cases):
        content["overwrite_image_reader_writer"] = "NibabelIO"  # SimpleITK refuses such a file
    return content
