"""A run's cross-validation: its predictions, their references and scans, and its settings."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnunet_axial.conventions import BratsOptions, Convention, choose_convention
from nnunet_axial.data.cases import Pairing
from nnunet_axial.data.descriptions import ListedCase, read_description
from nnunet_axial.data.exposure import trained_cases
from nnunet_axial.data.patients import Patients
from nnunet_axial.data.run_folders import HeldOut, RunFolder
from nnunet_axial.data.splits import read_folds
from nnunet_axial.errors import InputError
from nnunet_axial.recipes.plans import BOOKKEEPING, attention_levels_built, resolve
from nnunet_axial.storage import read_mapping
from nnunet_axial.terminal import some_of

DEBUG_SETTINGS = (
    "num_epochs", "num_iterations_per_epoch", "initial_lr", "weight_decay", "oversample_foreground_percent",
    "enable_deep_supervision", "inference_allowed_mirroring_axes", "device", "gpu_name", "torch_version",
)  # fmt: skip
HIDDEN_SETTINGS = {*BOOKKEEPING, "recipe.format_version"}


@dataclass(frozen=True)
class Results:
    run: RunFolder
    convention: Convention
    held_out: Mapping[str, HeldOut]

    @property
    def folder(self) -> Path:
        return self.run.path

    @property
    def folds(self) -> list[int]:
        return sorted({each.fold for each in self.held_out.values()})

    def paired(self, case_ids: Collection[str]) -> list[Pairing]:
        references = self._references(sorted(case_ids))
        predictions = {case: self.held_out[case].path for case in references}
        return self.convention.pair(predictions, references, is_run=True)

    def _references(self, case_ids: list[str]) -> dict[str, Path]:
        preprocessed = self.run.dataset_folder("nnUNet_preprocessed") / "gt_segmentations"
        raw = self.run.dataset_folder("nnUNet_raw") / "labelsTr"
        folder = preprocessed if preprocessed.is_dir() else raw
        listed = {} if preprocessed.is_dir() else self._listed_cases()
        if not (listed or folder.is_dir()):
            raise InputError(
                f"The references of {self.folder} are in neither {preprocessed} nor {raw}. "
                "Set nnUNet_preprocessed or nnUNet_raw."
            )
        ending = self.run.description.file_ending
        references = {
            case: listed[case].labels if case in listed else folder / (case + ending) for case in case_ids
        }
        if lacking := [case for case, path in references.items() if not path.is_file()]:
            raise InputError(f"{folder} has no reference for {some_of(lacking)}.")
        return references

    def _listed_cases(self) -> dict[str, ListedCase]:
        path = self.run.dataset_folder("nnUNet_raw") / "dataset.json"
        return read_description(path).listed_cases() if path.is_file() else {}

    def scans(self, case_id: str) -> tuple[Path, ...]:
        """Empty if the raw dataset is not on this machine."""
        if listed := self._listed_cases().get(case_id):
            return listed.images
        folder, ending = self.run.dataset_folder("nnUNet_raw") / "imagesTr", self.run.description.file_ending
        channels = range(len(self.convention.scheme.modalities))
        paths = [folder / f"{case_id}_{number:04d}{ending}" for number in channels]
        return tuple(path for path in paths if path.is_file())

    def unpredicted(self) -> list[str]:
        """Cases that the split file gives to this run's folds, but that have no prediction."""
        path = self.run.dataset_folder("nnUNet_preprocessed") / "splits_final.json"
        splits = dict(enumerate(read_folds(path))) if path.is_file() else {}
        expected = {case for fold in self.folds if fold in splits for case in splits[fold]["val"]}
        return sorted(expected - self.held_out.keys())

    def leaked(self, patients: Patients) -> dict[str, str]:
        """Each case whose fold trained on its patient, with that patient's other case."""
        leaks: dict[str, str] = {}
        for fold in self.folds:
            validated = [case for case, each in self.held_out.items() if each.fold == fold]
            leaks |= patients.shared(validated, trained_cases(self.run, fold))
        return leaks

    def settings(self) -> dict[str, str]:
        debug_files = [self.run.fold_folder(fold) / "debug.json" for fold in self.folds]
        of_folds = [read_mapping(path) for path in debug_files if path.is_file()]
        found = {"dataset": self.run.dataset}
        if self.run.name:
            found |= vars(self.run.name)
        if of_folds and "configuration_name" in of_folds[0]:  # right even if the folder has been renamed
            found["configuration"] = str(of_folds[0]["configuration_name"])
        for key in DEBUG_SETTINGS:
            if values := dict.fromkeys(str(debug[key]) for debug in of_folds if key in debug):
                found[key] = " / ".join(values)
        if found.get("configuration") in self.run.plans.get("configurations", ()):
            configuration = resolve(self.run.plans, found["configuration"])
            found |= _flatten(configuration)
            if (built := attention_levels_built(configuration)) is not None:
                found["recipe.attention_levels"] = str(built)
        return {key.replace("arch_kwargs.", ""): found[key] for key in found if key not in HIDDEN_SETTINGS}


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = str(value)
    return flat


def read_results(folder: Path | str, options: BratsOptions) -> Results:
    run = RunFolder.open(folder)
    held_out = run.predictions()
    if not held_out:
        cause = "fold_all was trained on every case. " if run.fold_folder("all").is_dir() else ""
        raise InputError(
            f"{run.path} has no cross-validation predictions. {cause}Train a numbered fold to its end."
        )
    return Results(run, choose_convention([run.description], held_out, options), held_out)


def describe_leaks(leaks: Mapping[str, str]) -> str:
    return some_of([case if case == other else f"{case} (as {other})" for case, other in leaks.items()], 5)
