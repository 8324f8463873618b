"""From a BraTS download to a dataset in nnUNet_raw, which appears whole or not at all."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from nnunet_axial.brats.cases import Case, find_cases
from nnunet_axial.brats.editions import Edition, stated_edition
from nnunet_axial.brats.filenames import LABELS
from nnunet_axial.brats.schemes import DATASET_KEY, Target, describe_dataset, standard_scheme
from nnunet_axial.brats.survey import Survey, survey_cases
from nnunet_axial.data.nifti import Volume, encode_volume, same_geometry_fields
from nnunet_axial.data.splits import Fold, cross_validation, hold_out
from nnunet_axial.errors import InputError, refuse_faults
from nnunet_axial.folders import Root, datasets_numbered, nnunet_folder
from nnunet_axial.locks import exclusive
from nnunet_axial.storage import write_json

Split = Literal["5-fold", "7:1:2"]
_DERIVED_ROOTS: tuple[Root, Root] = ("nnUNet_preprocessed", "nnUNet_results")


@dataclass(frozen=True)
class Conversion:
    folder: Path
    survey: Survey
    folds: list[Fold]
    held_out: list[str]  # labelled cases in imagesTs and labelsTs


def survey_source(
    source: Path, *, edition: Edition | str | None = None, workers: int | None = None
) -> Survey:
    """Check a download as `convert_dataset` would, and write nothing."""
    named = stated_edition(edition)
    with find_cases(source, named.modalities if named else None, numbered=False) as found:
        return survey_cases(found, named, workers=workers)


def convert_dataset(
    source: Path,
    dataset_id: int,
    *,
    edition: Edition | str | None = None,
    target: Target = "regions",
    split: Split = "5-fold",
    name: str | None = None,
    overwrite: bool = False,
    workers: int | None = None,
) -> Conversion:
    named = stated_edition(edition)
    if not 1 <= dataset_id <= 999:
        raise InputError(f"The dataset id must be from 1 to 999, not {dataset_id}.")
    if name is not None and not re.fullmatch(r"[A-Za-z0-9]+([-_][A-Za-z0-9]+)*", name):
        raise InputError(f"The name {name!r} may hold only letters, digits and single - or _ between them.")
    with _workspace(dataset_id, source) as workspace:
        replaced, name = _check_destination(dataset_id, source, name, overwrite)
        staged = workspace / "dataset"
        for part in ("imagesTr", "labelsTr"):
            (staged / part).mkdir(parents=True)
        modalities = named.modalities if named else None
        with find_cases(source, modalities, numbered=False, scratch=workspace) as found:
            survey = survey_cases(found, named, partial(_write_case, staged, target), workers)
        refuse_faults(survey.faults)

        held_out: list[str] = []
        if split == "7:1:2":
            fold, held_out = hold_out(survey.patients)
            _move_to_test_set(staged, held_out, len(survey.edition.modalities))
        folds = [fold] if held_out else cross_validation(survey.patients)
        description = describe_dataset(survey.edition, target)
        description[DATASET_KEY]["same_scans"] = survey.same_scans
        training_cases = sum(map(len, survey.patients)) - len(held_out)
        description |= {"numTraining": training_cases, "file_ending": ".nii.gz"}
        write_json(staged / "dataset.json", description)
        write_json(staged / "splits_final.json", folds)

        folder = workspace.parent / f"Dataset{dataset_id:03d}_{name or _default_name(survey.edition)}"
        for number, old in enumerate(replaced):
            if old.parent == workspace.parent or old.is_symlink():
                shutil.move(old, workspace / f"replaced-{number}")  # in one step, unlike deleting
            else:
                shutil.rmtree(old)
        staged.rename(folder)
    return Conversion(folder, survey, folds, held_out)


def _default_name(edition: Edition) -> str:
    return ("BraTS" if edition.name[0].isdigit() else "") + edition.name.upper().replace("-", "")


@contextmanager
def _workspace(dataset_id: int, source: Path) -> Iterator[Path]:
    """A hidden folder in nnUNet_raw for one conversion at a time. What a killed one left is cleared."""
    raw = nnunet_folder("nnUNet_raw")
    if not source.exists():
        raise InputError(f"{source} does not exist.")
    if raw.resolve().is_relative_to(source.resolve()):
        raise InputError(f"nnUNet_raw ({raw}) lies inside {source}. Name the folder of the download itself.")
    raw.mkdir(parents=True, exist_ok=True)
    workspace = raw / f".converting-{dataset_id:03d}"
    lock = workspace.with_suffix(".lock")
    with exclusive(lock, f"Another process is converting dataset {dataset_id} in {raw}."):
        shutil.rmtree(workspace, ignore_errors=True)
        workspace.mkdir()
        try:
            yield workspace
        finally:
            shutil.rmtree(workspace, ignore_errors=True)
            lock.unlink(missing_ok=True)


def _check_destination(
    dataset_id: int, source: Path, name: str | None, overwrite: bool
) -> tuple[list[Path], str | None]:
    """The folders that the new dataset replaces, and its name if that is settled."""
    preprocessed, results = (
        datasets_numbered(root, dataset_id) if os.environ.get(root) else [] for root in _DERIVED_ROOTS
    )
    # The preprocessed folder goes first: left behind, its old folds and voxels would be trained on.
    replaced = preprocessed + datasets_numbered("nnUNet_raw", dataset_id)
    if (taken := replaced[::-1] + results) and not overwrite:
        raise InputError(
            f"{taken[0]} already exists. Choose another --id, or pass --overwrite to replace this dataset's "
            "raw and preprocessed data."
        )
    for old in replaced:
        if source.resolve().is_relative_to(old.resolve()):
            raise InputError(f"{source} lies inside {old}, which --overwrite would delete.")
        if any(old.resolve() == trained.resolve() for trained in results):
            raise InputError(f"{old} is also a results folder, and trained models are never deleted.")
    if results:  # nnU-Net refuses two names for one id
        kept_name = results[0].name.split("_", 1)[1]
        if name not in (None, kept_name):
            raise InputError(f"{results[0]} exists, so dataset {dataset_id} must keep the name {kept_name}.")
        name = kept_name
    return list(dict.fromkeys(replaced)), name


def _write_case(
    staged: Path, target: Target, case: Case, edition: Edition, volumes: dict[str, Volume]
) -> None:
    images = staged / ("imagesTr" if case.labels else "imagesTs")
    images.mkdir(exist_ok=True)
    like = volumes[edition.modalities[0]]
    for number, modality in enumerate(edition.modalities):
        volume, path = volumes[modality], images / f"{case.id}_{number:04d}.nii.gz"
        # Readers differ in which header fields they trust, so all files of a case get the same ones.
        is_plain = volume.is_gzipped and len(volume.header.get_data_shape()) == 3
        if is_plain and same_geometry_fields(volume.header, like.header):
            shutil.copyfile(volume.path, path)
        else:
            with path.open("wb") as file:
                encode_volume(file, volume.voxels, like)
    if case.labels:
        labels = standard_scheme(edition, target).from_edition(volumes[LABELS].voxels, edition)
        with (staged / "labelsTr" / f"{case.id}.nii.gz").open("wb") as file:
            encode_volume(file, labels, like)


def _move_to_test_set(staged: Path, case_ids: list[str], channels: int) -> None:
    endings = {"images": [f"_{number:04d}.nii.gz" for number in range(channels)], "labels": [".nii.gz"]}
    for kind, of_kind in endings.items():
        (staged / f"{kind}Ts").mkdir(exist_ok=True)
        for name in (case_id + ending for case_id in case_ids for ending in of_kind):
            (staged / f"{kind}Tr" / name).rename(staged / f"{kind}Ts" / name)
