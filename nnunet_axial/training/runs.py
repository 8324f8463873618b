"""A run's results folder: what it holds, and what may not be done to it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnunet_axial.data.run_folders import LOCK, RunFolder, RunName
from nnunet_axial.errors import InputError
from nnunet_axial.locks import is_locked
from nnunet_axial.recipes.plans import Configuration, differences, resolve
from nnunet_axial.recipes.settings import Recipe

CHECKPOINTS = ("checkpoint_final.pth", "checkpoint_latest.pth", "checkpoint_best.pth")
MEANINGS = ("channel_names", "labels", "regions_class_order")


def checkpoints_in(fold_folder: Path) -> list[Path]:
    return [fold_folder / name for name in CHECKPOINTS if (fold_folder / name).exists()]


@dataclass(frozen=True)
class Run:
    """One fold of one model."""

    model_folder: Path
    fold: str
    epochs: int
    next_stage: str | None = None  # the configuration of a cascade that is waiting for this one's predictions

    @property
    def folder(self) -> Path:
        return self.model_folder / f"fold_{self.fold}"

    @property
    def name(self) -> RunName:
        name = RunName.of(self.model_folder)
        assert name
        return name

    @property
    def title(self) -> str:
        return f"{self.name.configuration}, fold {self.fold}"

    def is_finished(self, probabilities: bool = False) -> bool:
        if not (self.folder / CHECKPOINTS[0]).exists():
            return False
        if self.fold == "all" and not probabilities:
            return True
        validation = self.folder / "validation"
        if not (validation / "summary.json").exists() or (
            probabilities and not any(validation.glob("*.npz"))
        ):
            return False
        return not self.next_stage or self._has_served_next_stage(self.next_stage)

    def _has_served_next_stage(self, stage: str) -> bool:
        served = {path.stem for path in (self.model_folder / "predicted_next_stage" / stage).glob("*")}
        return served >= RunFolder.open(self.model_folder).validation_files(self.fold).keys()

    def arguments(self, device: str, probabilities: bool) -> list[str]:
        """For nnUNetv2_train, to start this run or go on with it."""
        name = self.name
        options = [
            "-tr",
            name.trainer,
            "-p",
            name.plans,
            "-device",
            device,
            "--c",
            *["--npz"] * probabilities,
        ]
        return [self.model_folder.parent.name, name.configuration, self.fold, *options]


@dataclass(frozen=True)
class Definition:
    """What all folds of a run must share."""

    kind: type[Recipe]
    name: str  # of the configuration
    configuration: Configuration
    dataset_json: Mapping[str, Any]

    def check_against(self, plans: Mapping[str, Any], dataset_json: Mapping[str, Any], source: Path) -> None:
        changes = differences(self.kind, resolve(plans, self.name), self.configuration, source)
        changes += [
            f"{key} differs" for key in MEANINGS if dataset_json.get(key) != self.dataset_json.get(key)
        ]
        if changes:
            raise InputError(
                f"{source} was trained with other settings: {'; '.join(changes)}. Restore them, or give the "
                "new run a name of its own (`nnunet-axial train --tag NAME`), or delete the old one."
            )

    def check_folder(self, model_folder: Path, own_fold: Path | None = None) -> None:
        """Refuse to redefine a run that has results, or that another process is training."""
        if is_in_use(model_folder, own_fold):
            run = RunFolder.open(model_folder)
            self.check_against(run.plans, run.dataset_json, model_folder)


def is_in_use(model_folder: Path, own_fold: Path | None = None) -> bool:
    folds = list(model_folder.glob("fold_*"))
    has_results = any(map(checkpoints_in, folds))
    is_training = any(is_locked(fold / LOCK) for fold in folds if fold != own_fold and fold.is_dir())
    return (has_results or is_training) and (model_folder / "plans.json").exists()
