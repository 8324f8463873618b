"""A dataset.json, and which one describes a folder of files."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nnunet_axial.data.cases import LABEL_FOLDERS
from nnunet_axial.errors import InputError
from nnunet_axial.storage import check_format, read_mapping

DATASET_KEY = "nnunet_axial"  # ours, in dataset.json
CASE_KEYS = ("same_scans", "patients")
DATASET_FOLDERS = (*LABEL_FOLDERS[1:], "imagesTr", "imagesTs")


@dataclass(frozen=True)
class ListedCase:
    images: tuple[Path, ...]
    labels: Path


@dataclass(frozen=True)
class Description:
    path: Path
    content: Mapping[str, Any]  # in nnU-Net v2's form
    plans: Mapping[str, Any] = field(default_factory=dict)  # where they lie beside it
    place: str = ""  # why it describes the files that it was found for
    is_decathlon: bool = False

    @property
    def ours(self) -> Mapping[str, Any]:
        return self.content.get(DATASET_KEY, {})

    @property
    def file_ending(self) -> str:
        return self.content.get("file_ending", ".nii.gz")

    def without_cases(self) -> dict[str, Any]:
        """The content, for a copy that leaves the dataset and so must not name its patients."""
        content = {key: value for key, value in self.content.items() if key != "dataset"}
        if self.ours:
            content[DATASET_KEY] = {key: value for key, value in self.ours.items() if key not in CASE_KEYS}
        return content

    def listed_cases(self) -> dict[str, ListedCase]:
        """Those under the `dataset` key, with which a dataset names files that lie anywhere."""

        def locate(name: str) -> Path:
            return Path(os.path.abspath(self.path.parent / os.path.expandvars(name)))

        try:
            return {
                case_id: ListedCase(tuple(map(locate, entry["images"])), locate(entry["label"]))
                for case_id, entry in sorted(self.content.get("dataset", {}).items())
            }
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{self.path}: each case under `dataset` needs `images` and `label`.") from error


def read_description(path: Path, place: str = "") -> Description:
    content = read_mapping(path)
    check_format(content.get(DATASET_KEY, {}), path)
    _check_patients(content.get(DATASET_KEY, {}), path)
    if _is_decathlon(content):
        return Description(path, _from_decathlon(content, path), {}, place, is_decathlon=True)
    plans_path = path.with_name("plans.json")
    return Description(path, content, read_mapping(plans_path) if plans_path.is_file() else {}, place)


def _check_patients(ours: Mapping[str, Any], path: Path) -> None:
    table, same_scans = ours.get("patients", {}), ours.get("same_scans", [])
    is_table = isinstance(table, dict) and all(isinstance(name, str) for name in table.values())
    if not (is_table and isinstance(same_scans, list) and all(isinstance(ids, list) for ids in same_scans)):
        raise InputError(f"{path}: `patients` must give each case a name, and `same_scans` be lists of ids.")


def _is_decathlon(content: Mapping[str, Any]) -> bool:
    """Its labels run from value to name, the other way round from nnU-Net v2's."""
    labels = content.get("labels")
    is_by_value = isinstance(labels, dict) and "background" not in labels and all(map(str.isdecimal, labels))
    return is_by_value and "modality" in content and "channel_names" not in content


def _from_decathlon(content: Mapping[str, Any], path: Path) -> dict[str, Any]:
    names = {int(value): str(name) for value, name in content["labels"].items()} | {0: "background"}
    labels = {name: value for value, name in sorted(names.items())}
    if len(labels) < len(names):
        raise InputError(f"{path} gives two labels the same name.")
    kept = {key: value for key, value in content.items() if key not in ("modality", "training", "test")}
    return kept | {"channel_names": content["modality"], "labels": labels, "file_ending": ".nii.gz"}


def description_for(folder: Path) -> Description | None:
    """The one for the files directly in `folder`."""
    folder = folder.absolute()
    if (path := folder / "dataset.json").is_file():
        return read_description(path, "a dataset.json lies beside the files")
    for parent in folder.resolve().parents:
        if (parent / "plans.json").is_file() and (parent / "dataset.json").is_file():
            return read_description(parent / "dataset.json", "the files are in a results folder")
    if folder.name in DATASET_FOLDERS and (path := folder.parent / "dataset.json").is_file():
        return read_description(path, "the files are in an nnU-Net dataset")
    return None
