"""What must be true of a preprocessed dataset before anything trains on it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from nnunet_axial.brats.editions import patient_of
from nnunet_axial.data.parallel import map_with_progress
from nnunet_axial.data.schemes import DATASET_KEY, check_regions
from nnunet_axial.data.splits import cross_validation, group_by_patient
from nnunet_axial.errors import InputError, refuse_faults
from nnunet_axial.locks import exclusive
from nnunet_axial.storage import check_format, read_json, write_json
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
    same_scans = dataset_json.get(DATASET_KEY, {}).get("same_scans", ())
    if not path.exists():
        with exclusive(folder / "splits_final.lock", f"Another process is writing {path}.", wait_seconds=60):
            write_json(path, cross_validation(group_by_patient(case_ids, patient_of, same_scans)))
    folds = read_json(path)
    if not 0 <= int(fold) < len(folds):
        offered = ", ".join([*map(str, range(len(folds))), "all"])
        raise InputError(f"{path} has no fold {fold}. Choose from: {offered}.")
    training, validation = (list(folds[int(fold)].get(side, ())) for side in ("train", "val"))
    if not training or not validation:
        raise InputError(f"{path}: fold {fold} needs cases under both `train` and `val`.")
    if missing := sorted({*training, *validation} - set(case_ids)):
        raise InputError(f"{path} names cases that are not preprocessed: {some_of(missing)}.")
    trained, validated = set(training), set(validation)
    patients = group_by_patient(trained | validated, patient_of, same_scans)
    if leaks := [
        cases for cases in patients if trained.intersection(cases) and validated.intersection(cases)
    ]:
        raise InputError(
            f"{path}: fold {fold} has {len(leaks)} patient(s) in both training and validation, such as "
            f"{' and '.join(leaks[0])}. Delete that file to get folds grouped by patient."
        )
    return training, validation


def check_labels(cases: Any, labels: LabelManager) -> None:
    """nnU-Net would train a label outside the scheme as background."""
    allowed = [OUTSIDE, *labels.all_labels, *([labels.ignore_label] if labels.has_ignore_label else [])]

    def fault_of(case_id: str) -> str | None:
        values = cases.load_case(case_id)[1][:]
        unknown = np.setdiff1d(values[values > 0], allowed)
        return f"{case_id} has the label {', '.join(map(str, unknown))}" if len(unknown) else None

    faults = [fault for fault in map_with_progress(fault_of, cases.identifiers, "Checking labels") if fault]
    known = ", ".join(map(str, allowed[1:]))
    refuse_faults(
        faults, f"dataset.json allows only the labels {known}. Convert with `nnunet-axial convert`."
    )
