"""Loading a trained model, ours or stock nnU-Net's, from its results folder."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nnunet_axial.data.exposure import trained_cases
from nnunet_axial.data.run_folders import CheckpointName, RunFolder
from nnunet_axial.errors import InputError
from nnunet_axial.inference.architectures import build_network
from nnunet_axial.inference.checkpoints import read_checkpoint, training_cases_of
from nnunet_axial.inference.models import Model
from nnunet_axial.networks.acceleration import use_channels_last
from nnunet_axial.recipes.plans import read_recipe
from nnunet_axial.recipes.settings import RECIPES, StockRecipe


def load_model(
    run: RunFolder,
    folds: Sequence[int | str] = (),
    checkpoint: CheckpointName = "final",
    device: torch.device | str = "cpu",
) -> Model:
    """A cascade comes with its previous stage."""
    paths = run.checkpoints(folds, checkpoint)
    saved = [read_checkpoint(path, mapped=True) for path in paths]
    plans, dataset_json = PlansManager(dict(run.plans)), dict(run.dataset_json)
    try:
        configuration = plans.get_configuration(saved[0]["init_args"]["configuration"])
        labels = plans.get_label_manager(dataset_json)
        channels = determine_num_input_channels(plans, configuration, dataset_json)
    except (KeyError, TypeError, AttributeError, RuntimeError, AssertionError) as error:
        raise InputError(f"{run.path}: plans.json or dataset.json does not fit the model: {error}") from error
    networks = []
    for path, each in zip(paths, saved, strict=True):
        outputs = labels.num_segmentation_heads
        network = _empty_network(each["trainer_name"], plans, configuration, channels, outputs, path)
        try:
            network.load_state_dict(each["network_weights"])
        except RuntimeError as error:
            raise InputError(f"{path} does not fit the network in {run.path / 'plans.json'}.") from error
        networks.append(use_channels_last(network).to(device).eval().requires_grad_(False))
    mirror_axes = [set(each.get("inference_allowed_mirroring_axes") or ()) for each in saved]
    seen: set[str] = set()
    for path, each in zip(paths, saved, strict=True):  # a stock checkpoint does not list its cases
        seen.update(training_cases_of(each) or trained_cases(run, path.parent.name.removeprefix("fold_")))
    previous_stage = None
    if configuration.previous_stage_name:
        previous_stage = _load_previous_stage(
            run, configuration.previous_stage_name, folds, checkpoint, device
        )
    return Model(
        plans,
        configuration,
        dataset_json,
        labels,
        networks,
        mirror_axes=sorted(set.intersection(*mirror_axes)),
        device=torch.device(device),
        checkpoints=paths,
        training_cases=frozenset(seen),
        previous_stage=previous_stage,
    )


def _load_previous_stage(
    run: RunFolder,
    stage: str,
    folds: Sequence[int | str],
    checkpoint: CheckpointName,
    device: torch.device | str,
) -> Model:
    """With the folds named, where that stage has them."""
    path = run.path.with_name(str(replace(run.name, configuration=stage))) if run.name else None
    if not path or path == run.path or not path.is_dir():
        raise InputError(f"{run.path} is a cascade, and needs the results folder of {stage} beside it.")
    previous = RunFolder.open(path)
    has_folds = all(previous.fold_folder(fold).is_dir() for fold in folds)
    return load_model(previous, folds if has_folds else (), checkpoint, device)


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
    outputs: int,
    path: Path,
) -> nn.Module:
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
