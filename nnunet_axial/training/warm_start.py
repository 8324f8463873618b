"""Starting AABTS-Net from a trained stock nnU-Net, so that at first it predicts the same."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnunet_axial.conventions import patients_of
from nnunet_axial.data.descriptions import Description
from nnunet_axial.data.exposure import knows_its_folds, trained_cases, validated_by
from nnunet_axial.data.patients import Patients
from nnunet_axial.data.run_folders import RunFolder
from nnunet_axial.errors import InputError
from nnunet_axial.inference.checkpoints import read_checkpoint, training_cases_of
from nnunet_axial.networks.aabts import AabtsNet
from nnunet_axial.networks.attention import AxialAttention
from nnunet_axial.training.data_checks import split_for, with_patients
from nnunet_axial.training.runs import MEANINGS


@dataclass(frozen=True)
class Target:
    """The preprocessed dataset that is to be trained on."""

    folder: Path
    dataset_json: Mapping[str, Any]
    case_ids: Sequence[str]


def read_baseline(start_from: str, fold: int | str, target: Target) -> dict[str, Any]:
    """The checkpoint, or that fold's final one in a results folder, if this fold may start from it."""
    path, dataset_json = Path(start_from), target.dataset_json
    if path.is_dir():
        path = (path if path.name.startswith("fold_") else path / f"fold_{fold}") / "checkpoint_final.pth"
    checkpoint = read_checkpoint(path, mapped=True)
    theirs = checkpoint["init_args"]
    if theirs["plans"]["dataset_name"] == target.folder.name and str(fold) not in (
        "all",
        str(theirs["fold"]),
    ):
        raise InputError(
            f"{path} is from fold {theirs['fold']} of this dataset, so it has seen the validation cases of "
            f"fold {fold}. Use the same fold's checkpoint, or name the results folder."
        )
    if fold != "all":
        _refuse_seen_patients(path, checkpoint, fold, target)
    for key in MEANINGS:
        if _in_order(theirs["dataset_json"].get(key)) != _in_order(dataset_json.get(key)):
            raise InputError(
                f"{path} has the {key} {theirs['dataset_json'].get(key)}, not {dataset_json.get(key)}."
            )
    return checkpoint


def _refuse_seen_patients(path: Path, checkpoint: Mapping[str, Any], fold: int | str, target: Target) -> None:
    theirs = checkpoint["init_args"]
    ours = with_patients(target.dataset_json, target.folder)
    patients = patients_of([Description(path, theirs["dataset_json"]), Description(target.folder, ours)])
    _, validation = split_for(fold, target.case_ids, target.dataset_json, target.folder)
    trained = set(training_cases_of(checkpoint))
    if not trained and (path.parent.parent / "plans.json").is_file():
        run = RunFolder.open(path.parent.parent)
        trained = trained_cases(run, theirs["fold"]) | _probably_trained(
            run, theirs["fold"], patients, target
        )
    if seen := patients.shared(validation, trained):
        case, other = next(iter(seen.items()))
        raise InputError(
            f"{path} was trained on the patients of {len(seen)} of fold {fold}'s validation cases, "
            f"such as {case}{'' if case == other else f' (as {other})'}. Start from a model with the "
            "same folds, or train fold `all`."
        )


def _probably_trained(run: RunFolder, fold: int | str, patients: Patients, target: Target) -> set[str]:
    """Without its own dataset at hand: if it held out some of our patients, it trained on the others."""
    held_out = patients.shared(target.case_ids, validated_by(run, fold))
    if not held_out or knows_its_folds(run, fold):
        return set()
    return set(target.case_ids) - held_out.keys()


def _in_order(entry: Any) -> str:
    """What a dataset.json entry means, apart from the names of labels and how lists are spelt."""
    values = entry.values() if isinstance(entry, dict) else entry or ()
    return str(
        [sorted(v) if isinstance(v, list | tuple) else v if isinstance(v, str) else [v] for v in values]
    ).lower()


def start_from_baseline(network: AabtsNet, checkpoint: Mapping[str, Any]) -> None:
    theirs = checkpoint["network_weights"]
    ours = {key: value for key, value in network.state_dict().items() if ".attention." not in key}
    unused = [
        key for key in theirs.keys() - ours.keys() if not key.startswith(("decoder.encoder.", "decoder.seg"))
    ]
    if misfits := [key for key in ours if key not in theirs or theirs[key].shape != ours[key].shape] + unused:
        raise InputError(
            f"The baseline's network is not the U-Net in these plans (it differs at {misfits[0]}). "
            "Use the plans and the patch_size that it was trained with."
        )
    network.load_state_dict({key: theirs[key] for key in ours}, strict=False)
    for module in network.modules():
        if isinstance(module, AxialAttention):
            module.silence()
