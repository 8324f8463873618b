"""A trained model, ours or stock nnU-Net's, loaded from its results folder."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from nnunetv2.inference.export_prediction import convert_predicted_logits_to_segmentation_with_correct_shape
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name
from nnunetv2.utilities.label_handling.label_handling import LabelManager, determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nnunet_axial.errors import InputError
from nnunet_axial.inference.architectures import build_network
from nnunet_axial.inference.checkpoints import read_checkpoint, training_cases_of
from nnunet_axial.inference.devices import reuse_freed_memory
from nnunet_axial.inference.screening import predict_fast
from nnunet_axial.inference.tiling import Tiling
from nnunet_axial.networks.acceleration import channels_last, mixed_precision, use_channels_last
from nnunet_axial.recipes.plans import read_recipe
from nnunet_axial.recipes.settings import RECIPES, StockRecipe
from nnunet_axial.storage import read_json

CheckpointName = Literal["final", "best"]
Properties = dict[str, Any]  # nnU-Net's record of how a case was cropped and resampled


@dataclass(frozen=True)
class Model:
    """One network for each fold. Arrays are in nnU-Net's axis order, the reverse of a NIfTI file's."""

    plans: PlansManager
    configuration: ConfigurationManager
    dataset_json: dict[str, Any]
    labels: LabelManager
    networks: Sequence[nn.Module]
    mirror_axes: Sequence[int]
    device: torch.device
    checkpoints: Sequence[Path] = ()
    training_cases: frozenset[str] = frozenset()  # stock checkpoints do not list theirs

    def preprocess(self, channels: np.ndarray, spacing: Sequence[float]) -> tuple[Tensor, Properties]:
        data, _, properties = self.configuration.preprocessor_class(verbose=False).run_case_npy(
            channels, None, {"spacing": list(spacing)}, self.plans, self.configuration, self.dataset_json
        )
        return torch.from_numpy(np.ascontiguousarray(data, np.float32)), properties

    @torch.inference_mode()
    def predict_logits(self, data: Tensor, *, mirroring: bool = True, fast: bool = False) -> Tensor:
        networks = [partial(run_network, network) for network in self.networks]
        mirror_axes = self.mirror_axes if mirroring else ()
        tiling = Tiling(data, networks, self.configuration.patch_size, mirror_axes, self.device)
        logits = predict_fast(tiling, self.tumour_probabilities) if fast else tiling.predict()
        if not logits.sum().isfinite():
            raise InputError("the network's output is not a number. Its weights may have diverged.")
        return logits

    def tumour_probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.labels.has_regions else logits.softmax(0)[1:]

    def restore(self, logits: Tensor, properties: Properties, *, probabilities: bool) -> tuple[Any, Any]:
        """Labels on the scan's own grid, and their probabilities or None."""
        restored = convert_predicted_logits_to_segmentation_with_correct_shape(
            logits,
            self.plans,
            self.configuration,
            self.labels,
            properties,
            probabilities,
            torch.get_num_threads(),
        )
        return restored if probabilities else (restored, None)


def run_network(network: nn.Module, batch: Tensor) -> Tensor:
    """Gives a stock network the tuned path. Ours choose their own precision."""
    with mixed_precision(batch.device, "auto"):
        return network(channels_last(batch))


def find_checkpoints(
    folder: Path, folds: Sequence[int | str] = (), checkpoint: CheckpointName = "final"
) -> list[Path]:
    """Of the folds named; else of every numbered fold; else of `fold_all`."""
    name = f"checkpoint_{checkpoint}.pth"
    if not (folder / "plans.json").is_file():
        raise InputError(
            f"{folder} is not a trained model: it has no plans.json. Name the folder that holds fold_0, "
            "such as $nnUNet_results/Dataset137_BraTS/AxialAttentionTrainer__nnUNetPlans__aabts."
        )
    if folds:
        return [folder / f"fold_{fold}" / name for fold in dict.fromkeys(map(str, folds))]
    found = sorted(folder.glob(f"fold_[0-9]*/{name}")) or list(folder.glob(f"fold_all/{name}"))
    if not found:
        unfinished = any(folder.glob("fold_*/checkpoint_best.pth"))
        hint = " Finish the training, or pass --checkpoint best." if unfinished else ""
        raise InputError(f"No fold of {folder} has a {name}.{hint}")
    return found


def first_fold(folder: Path, checkpoint: CheckpointName = "final") -> str:
    return find_checkpoints(folder, (), checkpoint)[0].parent.name.removeprefix("fold_")


def load_model(
    folder: Path,
    folds: Sequence[int | str] = (),
    checkpoint: CheckpointName = "final",
    device: torch.device | str = "cpu",
) -> Model:
    paths = find_checkpoints(folder, folds, checkpoint)
    saved = [read_checkpoint(path, mapped=True) for path in paths]
    plans, dataset_json = PlansManager(read_json(folder / "plans.json")), read_json(folder / "dataset.json")
    try:
        configuration = plans.get_configuration(saved[0]["init_args"]["configuration"])
        labels = plans.get_label_manager(dataset_json)
        channels = determine_num_input_channels(plans, configuration, dataset_json)
    except (KeyError, TypeError, AttributeError, RuntimeError, AssertionError) as error:
        raise InputError(f"{folder}: plans.json or dataset.json does not fit the model: {error}") from error
    if torch.device(device).type == "cpu":
        reuse_freed_memory()
    networks = []
    for path, each in zip(paths, saved, strict=True):
        network = _empty_network(each["trainer_name"], plans, configuration, channels, labels, path)
        try:
            network.load_state_dict(each["network_weights"])
        except RuntimeError as error:
            raise InputError(f"{path} does not fit the network in {folder / 'plans.json'}.") from error
        networks.append(use_channels_last(network).to(device).eval().requires_grad_(False))
    seen = frozenset(case for each in saved for case in training_cases_of(each))
    mirror_axes = saved[0].get("inference_allowed_mirroring_axes") or ()
    return Model(
        plans, configuration, dataset_json, labels, networks, mirror_axes, torch.device(device), paths, seen
    )


class _WithoutRandomWeights(TorchFunctionMode):
    """Drawing weights that a checkpoint then replaces takes longer than loading it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (nn.init.kaiming_uniform_, Tensor.normal_):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs or {})


def _empty_network(
    trainer: str,
    plans: PlansManager,
    configuration: ConfigurationManager,
    channels: int,
    labels: LabelManager,
    path: Path,
) -> nn.Module:
    outputs = labels.num_segmentation_heads
    # Known trainers need no search, which imports all of nnU-Net's and takes seconds.
    if trainer == "nnUNetTrainer" or trainer in RECIPES:
        entries, source = configuration.configuration, path.parents[1] / "plans.json"
        recipe = read_recipe(RECIPES[trainer], entries, source) if trainer in RECIPES else StockRecipe()
        with _WithoutRandomWeights():
            return build_network(recipe, entries, channels, outputs, False)
    try:
        found = recursive_find_trainer_class_by_name(trainer)
    except RuntimeError as error:
        raise InputError(f"{path} needs the trainer {trainer}, which is not installed.") from error
    return found.build_network_architecture(plans, configuration, channels, outputs, False)
