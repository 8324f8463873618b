"""What a training step of a run would take, from a simulation of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from nnunetv2.training.loss.compound_losses import DC_and_BCE_loss, DC_and_CE_loss
from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss
from torch import Tensor

from nnunet_axial.inference.architectures import build_network
from nnunet_axial.recipes.plans import architecture_of
from nnunet_axial.recipes.settings import Recipe, TunedRecipe
from nnunet_axial.training.losses import SegmentationLoss
from nnunet_axial.training.simulation import simulated

COPIES_IN_OPTIMISER = {"adam": 2, "rmsprop": 2, "sgd": 1, "muon": 1}  # of the weights


@dataclass(frozen=True)
class Task:
    recipe: Recipe
    configuration: Mapping[str, Any]
    channels: int
    outputs: int
    has_regions: bool


@dataclass(frozen=True)
class Footprint:
    parameters: int
    moved_bytes: int
    peak_bytes: int  # of tensors, with the weights, their gradients and the optimiser's state


def step_footprint(task: Task, on_gpu: bool) -> Footprint:
    """Of an eager step, without its augmentation and its optimiser's arithmetic."""
    recipe, configuration = task.recipe, dict(task.configuration)
    configuration["architecture"] = architecture_of(configuration)
    if isinstance(recipe, TunedRecipe) and on_gpu and recipe.precision == "auto":
        recipe = recipe.model_copy(update={"precision": "fp16"})
    batch, patch = configuration["batch_size"], configuration["patch_size"]
    with simulated(on_accelerator=on_gpu) as counts:
        network = build_network(recipe, configuration, task.channels, task.outputs, True)
        copies = COPIES_IN_OPTIMISER[recipe.optimizer if isinstance(recipe, TunedRecipe) else "sgd"]
        state = [torch.empty_like(weight) for weight in network.parameters() for _ in range(copies)]
        image = torch.empty(batch, task.channels, *patch)
        counts.restart()
        if isinstance(recipe, TunedRecipe):
            _our_loss(recipe, task, network(image)).backward()
        else:
            with torch.autocast("cpu", torch.float16, enabled=on_gpu):
                loss = stock_loss(network(image), task.has_regions)
            loss.backward()
        del state
    parameters = sum(weight.numel() for weight in network.parameters())
    return Footprint(parameters, counts.moved_bytes, counts.peak_bytes)


def _our_loss(recipe: TunedRecipe, task: Task, outputs: list[Tensor]) -> Tensor:
    loss = SegmentationLoss(recipe.loss, [1] * len(outputs), task.outputs, task.has_regions)
    return loss(outputs, torch.empty(outputs[0].shape))


def stock_loss(outputs: list[Tensor], has_regions: bool) -> Tensor:
    """nnU-Net's, against an empty reference."""
    dice = {"batch_dice": False, "do_bg": has_regions, "ddp": False}
    if has_regions:
        loss = DC_and_BCE_loss({}, dice, dice_class=MemoryEfficientSoftDiceLoss)
    else:
        loss = DC_and_CE_loss(dice, {}, dice_class=MemoryEfficientSoftDiceLoss)
    terms = []
    for logits in outputs[:-1] or outputs:  # nnU-Net gives the coarsest no weight
        shape = logits.shape if has_regions else (len(logits), 1, *logits.shape[2:])
        terms.append(loss(logits, logits.new_zeros(shape, dtype=torch.bool if has_regions else torch.int16)))
    return torch.stack(terms).sum()
