"""What must be true of a preprocessed dataset before anything trains on it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from nnunet_axial.conventions import choose_convention
from nnunet_axial.data.descriptions import DATASET_KEY, Description
from nnunet_axial.data.parallel import map_cases
from nnunet_axial.data.schemes import check_regions
from nnunet_axial.data.splits import cross_validation, group_by_patient, patients_on_both_sides, read_folds
from nnunet_axial.errors import InputError, refuse_faults
from nnunet_axial.locks import exclusive
from nnunet_axial.storage import check_format, write_json
from nnunet_axial.terminal import some_of
from nnunet_axial.training.samples import OUTSIDE


def check_description(dataset_json: Mapping[str, Any], source: Path) -> None:
    check_format(dataset_json.get(DATASET_KEY, {}), source)
    check_regions(dataset_json, source)


def split_for(
    fold: int | str, case_ids: Sequence[str], dataset_json: Mapping[str, Any], folder: Path
) -> tuple[list[str], list[str]]:
    """Training and validation cases. A dataset with no folds gets them, grouped by patient."""
    if fold == "all":
        return list(case_ids), list(case_ids)
    path = folder / "splits_final.json"
    description = Description(folder / "dataset.json", dataset_json)
    patient_of = choose_convention([description], case_ids).patient_of
    patients = group_by_patient(case_ids, patient_of, description.ours.get("same_scans", ()))
    if not path.exists():
        with exclusive(folder / "splits_final.lock", f"Another process is writing {path}.", wait_seconds=60):
            write_json(path, cross_validation(patients))
    folds = read_folds(path)
    if not 0 <= int(fold) < len(folds):
        offered = ", ".join([*map(str, range(len(folds))), "all"])
        raise InputError(f"{path} has no fold {fold}. Choose from: {offered}.")
    training, validation = folds[int(fold)]["train"], folds[int(fold)]["val"]
    if not training or not validation:
        raise InputError(f"{path}: fold {fold} needs cases under both `train` and `val`.")
    if missing := sorted({*training, *validation} - set(case_ids)):
        raise InputError(f"{path} names cases that are not preprocessed: {some_of(missing)}.")
    if leaks := patients_on_both_sides(folds[int(fold)], patients):
        raise InputError(
            f"{path}: fold {fold} has {len(leaks)} patient(s) in both training and validation, such as "
            f"{' and '.join(leaks[0])}. Delete that file to get folds grouped by patient."
        )
    return training, validation


def check_labels(cases: Any, labels: LabelManager) -> None:
    """nnU-Net would train a label outside the scheme as background."""
    allowed = [OUTSIDE, *labels.all_labels, *([labels.ignore_label] if labels.has_ignore_label else [])]

    def check(case_id: str) -> None:
        values = cases.load_case(case_id)[1][:]
        if len(unknown := np.setdiff1d(values[values > 0], allowed)):
            raise InputError(f"it has the label {some_of([str(value) for value in unknown])}.")

    faults = map_cases(check, {case_id: case_id for case_id in cases.identifiers}, "Checking labels").faults
    known = some_of([str(value) for value in allowed[1:]], 20)
    refuse_faults(faults, f"dataset.json allows only the labels {known}. List the others there, or relabel.")


def check_consecutive(labels: LabelManager, source: Path) -> None:
    """nnU-Net's own loss takes a label's value for its place among the outputs."""
    if not labels.has_regions and max(labels.all_labels) >= len(labels.all_labels):
        raise InputError(f"{source}: nnU-Net needs its labels numbered 0, 1, 2 and so on, without gaps.")
