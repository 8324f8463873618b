"""An nnU-Net results folder: its cross-validation predictions, their references, and its settings."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnunet_axial.brats.editions import EDITIONS, Edition, patient_of
from nnunet_axial.brats.schemes import DATASET_KEY, Scheme, read_scheme
from nnunet_axial.data.splits import group_by_patient
from nnunet_axial.errors import InputError
from nnunet_axial.evaluation.pairing import PairedCase, pair_cases
from nnunet_axial.folders import Root
from nnunet_axial.recipes.plans import BOOKKEEPING, resolve
from nnunet_axial.storage import read_json
from nnunet_axial.terminal import some_of

ENDING = ".nii.gz"
REFERENCE_FOLDERS: dict[Root, str] = {"nnUNet_preprocessed": "gt_segmentations", "nnUNet_raw": "labelsTr"}
PLAIN_EDITIONS = ("2021", "2024", "2024-ped", "2024-men-rt")
DEBUG_SETTINGS = (
    "num_epochs", "num_iterations_per_epoch", "initial_lr", "weight_decay", "oversample_foreground_percent",
    "enable_deep_supervision", "device", "gpu_name", "torch_version",
)  # fmt: skip


@dataclass(frozen=True)
class Results:
    folder: Path
    plans: Mapping[str, Any]
    scheme: Scheme
    same_scans: list[list[str]]
    fold_of: Mapping[str, int]
    """For each case with a prediction, the fold that held it out."""

    @property
    def dataset(self) -> str:
        return str(self.plans.get("dataset_name", self.folder.parent.name))

    @property
    def folds(self) -> list[int]:
        return sorted(set(self.fold_of.values()))

    def _dataset_path(self, root: Root, *parts: str) -> Path:
        """Without the environment variable, look beside the folder that holds the results."""
        return Path(os.environ.get(root) or self.folder.parent.parent.parent / root, self.dataset, *parts)

    def paired(self, case_ids: Collection[str], edition: Edition | None = None) -> list[PairedCase]:
        folders = [self._dataset_path(root, name) for root, name in REFERENCE_FOLDERS.items()]
        folder = next((folder for folder in folders if folder.is_dir()), None)
        if not folder:
            raise InputError(
                f"The references of {self.folder} are in neither {folders[0]} nor {folders[1]}. "
                "Set nnUNet_preprocessed or nnUNet_raw."
            )
        references = {case: folder / f"{case}{ENDING}" for case in sorted(case_ids)}
        if lacking := [case for case, path in references.items() if not path.is_file()]:
            raise InputError(f"{folder} has no reference for {some_of(lacking)}.")
        predictions = {
            case: self.folder / f"fold_{self.fold_of[case]}" / "validation" / path.name
            for case, path in references.items()
        }
        return pair_cases(predictions, references, edition=edition, fallback=self._plain_edition())

    def _plain_edition(self) -> Edition | None:
        """For a stock run on renamed cases. Both sides are in nnU-Net's order, so only the tissues matter."""
        tissues = set(self.scheme.tissues.values())
        return next(
            (EDITIONS[name] for name in PLAIN_EDITIONS if tissues <= set(EDITIONS[name].labels)), None
        )

    def scan(self, case_id: str) -> tuple[str, Path]:
        """The modality that shows the most of a tumour, and where its file should be."""
        modalities = self.scheme.modalities
        channel = modalities.index("FLAIR") if "FLAIR" in modalities else 0
        return modalities[channel], self._dataset_path(
            "nnUNet_raw", "imagesTr", f"{case_id}_{channel:04d}{ENDING}"
        )

    def unpredicted(self) -> list[str]:
        """Cases that the split file gives to this run's folds, but that have no prediction."""
        path = self._dataset_path("nnUNet_preprocessed", "splits_final.json")
        try:
            splits = dict(enumerate(read_json(path))) if path.is_file() else {}
            expected = {case for fold in self.folds if fold in splits for case in splits[fold]["val"]}
        except (KeyError, TypeError) as error:
            raise InputError(f"{path} does not list each fold's `val` cases.") from error
        return sorted(expected - self.fold_of.keys())

    def settings(self) -> dict[str, str]:
        debug_files = [self.folder / f"fold_{fold}" / "debug.json" for fold in self.folds]
        of_folds = [_read_mapping(path) for path in debug_files if path.is_file()]
        found = {"dataset": self.dataset}
        if len(parts := self.folder.name.split("__", 2)) == 3:
            found |= dict(zip(("trainer", "plans", "configuration"), parts, strict=True))
        if of_folds and "configuration_name" in of_folds[0]:  # right even if the folder has been renamed
            found["configuration"] = str(of_folds[0]["configuration_name"])
        for key in DEBUG_SETTINGS:
            if values := dict.fromkeys(str(debug[key]) for debug in of_folds if key in debug):
                found[key] = " / ".join(values)
        if found.get("configuration") in self.plans.get("configurations", ()):
            found |= _flatten(resolve(self.plans, found["configuration"]))
        hidden = {*BOOKKEEPING, "recipe.format_version"}
        return {key.replace("arch_kwargs.", ""): found[key] for key in found if key not in hidden}


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = str(value)
    return flat


def _read_mapping(path: Path) -> dict[str, Any]:
    if not isinstance(content := read_json(path), dict):
        raise InputError(f"{path} is not as nnU-Net writes it.")
    return content


def read_results(folder: Path) -> Results:
    if not folder.exists():
        raise InputError(f"{folder} does not exist.")
    folder = Path(os.path.abspath(folder))
    if not (folder / "plans.json").is_file():
        nearby = [
            path.parent
            for path in (folder.parent / "plans.json", *folder.glob("*/plans.json"))
            if path.is_file()
        ]
        hint = (
            f"Did you mean {nearby[0]}?"
            if nearby
            else "Score other predictions with `nnunet-axial evaluate`."
        )
        raise InputError(f"{folder} is not a results folder: it has no plans.json. {hint}")
    fold_of: dict[str, int] = {}
    # fold_all is passed over: it was trained on the cases that it validates on.
    for path in sorted(folder.glob(f"fold_*/validation/[!.]*{ENDING}")):
        if match := re.fullmatch(r"fold_(0|[1-9][0-9]*)", path.parent.parent.name):
            case, fold = path.name.removesuffix(ENDING), int(match[1])
            if fold_of.setdefault(case, fold) != fold:
                raise InputError(f"{folder}: folds {fold_of[case]} and {fold} both hold out {case}.")
    if not fold_of:
        cause = "fold_all was trained on every case. " if (folder / "fold_all").is_dir() else ""
        raise InputError(
            f"{folder} has no cross-validation predictions. {cause}Train a numbered fold to its end."
        )
    dataset = _read_mapping(folder / "dataset.json")
    scheme = read_scheme(dataset, folder / "dataset.json")
    same_scans = dataset.get(DATASET_KEY, {}).get("same_scans", [])
    return Results(folder, _read_mapping(folder / "plans.json"), scheme, same_scans, fold_of)


def patients_of(case_ids: Collection[str], runs: Collection[Results]) -> dict[str, str]:
    """For each case, the first case of its patient."""
    groups = group_by_patient(case_ids, patient_of, [twins for run in runs for twins in run.same_scans])
    return {case: group[0] for group in groups for case in group}
