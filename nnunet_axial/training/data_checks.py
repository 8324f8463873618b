"""What must be true of a preprocessed dataset before anything trains on it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from nnunet_axial.conventions import patients_of
from nnunet_axial.data.descriptions import DATASET_KEY, Description
from nnunet_axial.data.parallel import map_cases
from nnunet_axial.data.patients import read_patient_table
from nnunet_axial.data.readers import orientation_in
from nnunet_axial.data.schemes import check_regions, read_scheme
from nnunet_axial.data.splits import cross_validation, read_folds
from nnunet_axial.errors import InputError, refuse_faults
from nnunet_axial.inference.familiarity import commonest_first
from nnunet_axial.locks import exclusive
from nnunet_axial.storage import check_format, read_mapping, version_stamp, write_json
from nnunet_axial.terminal import some_of
from nnunet_axial.training.samples import OUTSIDE

PATIENTS_FILE = "nnunet_axial_patients.json"


def check_description(dataset_json: Mapping[str, Any], source: Path) -> None:
    check_format(dataset_json.get(DATASET_KEY, {}), source)
    read_scheme(dataset_json, source)
    check_regions(dataset_json, source)


def with_patients(dataset_json: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """With the table that `train --patients` left in the preprocessed folder."""
    if not (path := folder / PATIENTS_FILE).exists():
        return dict(dataset_json)
    stored = read_mapping(path)
    check_format(stored, path)
    return {**dataset_json, DATASET_KEY: dataset_json.get(DATASET_KEY, {}) | stored}


def save_patients(table: Path | str, case_ids: Sequence[str], folder: Path) -> None:
    """Not in its dataset.json, which nnU-Net's planner replaces."""
    write_json(
        folder / PATIENTS_FILE, version_stamp() | {"patients": read_patient_table(Path(table), case_ids)}
    )


def split_for(
    fold: int | str, case_ids: Sequence[str], dataset_json: Mapping[str, Any], folder: Path
) -> tuple[list[str], list[str]]:
    """Training and validation cases. A dataset with no folds gets them, grouped by patient."""
    if fold == "all":
        return list(case_ids), list(case_ids)
    path = folder / "splits_final.json"
    patients = patients_of([Description(folder / "dataset.json", with_patients(dataset_json, folder))])
    if not path.exists():
        with exclusive(folder / "splits_final.lock", f"Another process is writing {path}.", wait_seconds=60):
            write_json(path, cross_validation(patients.groups(case_ids)))
    folds = read_folds(path)
    if not 0 <= int(fold) < len(folds):
        offered = ", ".join([*map(str, range(len(folds))), "all"])
        raise InputError(f"{path} has no fold {fold}. Choose from: {offered}.")
    training, validation = folds[int(fold)]["train"], folds[int(fold)]["val"]
    if not training or not validation:
        raise InputError(f"{path}: fold {fold} needs cases under both `train` and `val`.")
    if missing := sorted({*training, *validation} - set(case_ids)):
        raise InputError(f"{path} names cases that are not preprocessed: {some_of(missing)}.")
    if leaks := patients.shared(validation, training):
        raise InputError(
            f"{path}: fold {fold} validates on {len(leaks)} case(s) of patients that it trains on, such as "
            f"{' and '.join(next(iter(leaks.items())))}. Delete that file to get folds grouped by patient. "
            "If those are different people, say so with `nnunet-axial train --patients`."
        )
    return training, validation


def check_cases(cases: Any, labels: LabelManager) -> tuple[str, ...]:
    """nnU-Net would train a label outside the scheme as background. Returns the scans' orientations."""
    allowed = [OUTSIDE, *labels.all_labels, *([labels.ignore_label] if labels.has_ignore_label else [])]

    def check(case_id: str) -> str | None:
        _, stored, _, properties = cases.load_case(case_id)
        values = stored[:]
        if len(unknown := np.setdiff1d(values[values > 0], allowed)):
            raise InputError(f"it has the label {some_of([str(value) for value in unknown])}.")
        return orientation_in(properties)

    outcomes = map_cases(check, {case_id: case_id for case_id in cases.identifiers}, "Checking labels")
    known = some_of([str(value) for value in allowed[1:]], 20)
    refuse_faults(
        outcomes.faults, f"dataset.json allows only the labels {known}. List the others, or relabel."
    )
    return commonest_first(outcomes.results.values())


def check_consecutive(labels: LabelManager, source: Path) -> None:
    """nnU-Net's own loss takes a label's value for its place among the outputs."""
    if not labels.has_regions and max(labels.all_labels) >= len(labels.all_labels):
        raise InputError(f"{source}: nnU-Net needs its labels numbered 0, 1, 2 and so on, without gaps.")
