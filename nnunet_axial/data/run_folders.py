"""The one reader of an nnU-Net results folder, ours or stock, and the short way to name one."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from nnunetv2.utilities.file_path_utilities import convert_identifier_to_trainer_plans_config

from nnunet_axial.data.descriptions import DATASET_KEY, Description, read_description
from nnunet_axial.errors import InputError
from nnunet_axial.folders import Root, dataset_number, datasets_numbered
from nnunet_axial.locks import exclusive
from nnunet_axial.storage import check_format, read_mapping, version_stamp, write_json
from nnunet_axial.terminal import some_of

CheckpointName = Literal["final", "best"]
LOCK = "run.lock"
_NUMBERED_FOLD = re.compile(r"fold_(0|[1-9][0-9]*)")
_SHORT_NAME = re.compile(r"(\d{1,3}|Dataset\d{3}[^/:]*)[/:]([^/]+)")


@dataclass(frozen=True)
class RunName:
    trainer: str
    plans: str
    configuration: str

    @classmethod
    def of(cls, folder: Path) -> "RunName | None":
        """None for a folder that has been renamed."""
        parts = convert_identifier_to_trainer_plans_config(folder.name)
        return cls(*parts) if len(parts) == 3 else None

    def __str__(self) -> str:
        return f"{self.trainer}__{self.plans}__{self.configuration}"


@dataclass(frozen=True)
class HeldOut:
    """A cross-validation prediction."""

    fold: int
    path: Path


@dataclass(frozen=True)
class RunFolder:
    path: Path
    description: Description

    @classmethod
    def open(cls, run: Path | str) -> "RunFolder":
        path = locate_run(run)
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        if not (path / "plans.json").is_file():
            raise InputError(f"{path} is not a results folder: it has no plans.json. {_hint_for(path)}")
        path = Path(os.path.abspath(path))
        return cls(path, read_description(path / "dataset.json"))

    @property
    def plans(self) -> Mapping[str, Any]:
        return self.description.plans

    @property
    def dataset_json(self) -> Mapping[str, Any]:
        return self.description.content

    @property
    def name(self) -> RunName | None:
        return RunName.of(self.path)

    @property
    def dataset(self) -> str:
        return str(self.plans.get("dataset_name", self.path.parent.name))

    @property
    def folds(self) -> list[int]:
        """The numbered ones."""
        found = (_NUMBERED_FOLD.fullmatch(path.name) for path in self.path.iterdir())
        return sorted(int(match[1]) for match in found if match)

    def fold_folder(self, fold: int | str) -> Path:
        return self.path / f"fold_{fold}"

    def dataset_folder(self, root: Root) -> Path:
        """Without the environment variable, look beside the folder that holds the results."""
        return Path(os.environ.get(root) or self.path.parent.parent.parent / root, self.dataset)

    def checkpoints(self, folds: Sequence[int | str] = (), which: CheckpointName = "final") -> list[Path]:
        """Of the folds named; else of every numbered fold that has finished; else of `fold_all`."""
        name = f"checkpoint_{which}.pth"
        if folds:
            return [self.fold_folder(fold) / name for fold in dict.fromkeys(map(str, folds))]
        for candidates in (self.folds, ["all"]):
            paths = [self.fold_folder(fold) / name for fold in candidates if self._has_finished(fold)]
            if found := [path for path in paths if path.is_file()]:
                return found
        started = sorted(self.path.glob("fold_*/checkpoint_best.pth"))
        hint = ""
        if started:
            fold = started[0].parent.name.removeprefix("fold_")
            hint = f" Finish the training, or pass --fold {fold} --checkpoint best."
        raise InputError(f"No finished fold of {self.path} has a {name}.{hint}")

    def _has_finished(self, fold: int | str) -> bool:
        signs = ("checkpoint_final.pth", "validation/summary.json")  # a model may be shared without the first
        return any((self.fold_folder(fold) / sign).is_file() for sign in signs)

    @property
    def notes(self) -> Mapping[str, Any]:
        """Ours. They lie in the plans, because nnU-Net's export of a model takes no other file along."""
        notes = self.plans.get(DATASET_KEY, {})
        check_format(notes, self.path / "plans.json")
        return notes

    def add_notes(self, **notes: object) -> None:
        path = self.path / "plans.json"
        with exclusive(self.path / LOCK, f"A process is stuck in {self.path}.", wait_seconds=60):
            plans = read_mapping(path)
            write_json(path, plans | {DATASET_KEY: plans.get(DATASET_KEY, {}) | version_stamp() | notes})

    def first_fold(self, which: CheckpointName = "final") -> str:
        return self.checkpoints((), which)[0].parent.name.removeprefix("fold_")

    def validation_files(self, fold: int | str) -> dict[str, Path]:
        ending = self.description.file_ending
        paths = sorted(self.fold_folder(fold).glob(f"validation/[!.]*{ending}"))
        return {path.name.removesuffix(ending): path for path in paths}

    def predictions(self) -> dict[str, HeldOut]:
        """By case id. `fold_all` is passed over: it was trained on the cases that it validates on."""
        held_out: dict[str, HeldOut] = {}
        for fold in self.folds:
            for case_id, path in self.validation_files(fold).items():
                if case_id in held_out:
                    other = held_out[case_id].fold
                    raise InputError(f"{self.path}: folds {other} and {fold} both hold out {case_id}.")
                held_out[case_id] = HeldOut(fold, path)
        return held_out

    def validated_cases(self) -> list[str]:
        folds = [*map(str, self.folds), "all"]
        return [case_id for fold in folds for case_id in self.validation_files(fold)]


def _hint_for(folder: Path) -> str:
    candidates = (folder.parent / "plans.json", *sorted(folder.glob("*/plans.json")))
    if nearby := [path.parent for path in candidates if path.is_file()]:
        return f"Did you mean {nearby[0]}?"
    return "Name the folder that holds fold_0, or DATASET/VARIANT. Score other predictions with `evaluate`."


def locate_run(run: Path | str) -> Path:
    """A path as it is, or the folder that `DATASET/VARIANT` names, such as `4/aabts-quick`."""
    short = _SHORT_NAME.fullmatch(Path(run).as_posix())
    if Path(run).exists() or not short:
        return Path(run)
    folders = runs_beside(run)
    matching = [folder for folder in folders if short[2] in _ways_to_call(folder)]
    if len(matching) == 1:
        return matching[0]
    offered = some_of([short_name(folder) for folder in matching or folders], 20)
    if matching:
        raise InputError(f"{run} fits {len(matching)} runs. Name one of: {offered}.")
    choice = f"Choose from: {offered}." if offered else "That dataset has none in nnUNet_results."
    raise InputError(f"There is no folder or run {run}. {choice}")


def runs_beside(run: Path | str) -> list[Path]:
    """Those of the dataset that a short name names, or else of the path's own folder."""
    short = _SHORT_NAME.fullmatch(Path(run).as_posix())
    datasets = [Path(run).parent]
    if short and not any(datasets[0].glob("*/plans.json")):
        datasets = datasets_numbered("nnUNet_results", dataset_number(short[1]))
    return [path.parent for dataset in datasets for path in sorted(dataset.glob("*/plans.json"))]


def _ways_to_call(folder: Path) -> list[str]:
    """From the shortest."""
    name = RunName.of(folder)
    return [name.configuration, folder.name] if name else [folder.name]


def short_name(folder: Path) -> str:
    """For a folder in nnUNet_results: the shortest name that `locate_run` takes for it."""
    others = [other for other in folder.parent.iterdir() if other != folder]
    taken = {way for other in others for way in _ways_to_call(other)}
    variant = next((way for way in _ways_to_call(folder) if way not in taken), folder.name)
    return f"{dataset_number(folder.parent.name)}/{variant}"
