"""What a run will be and how much memory it will take, before it is queued."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import psutil
import torch

from nnunet_axial.recipes.plans import architecture_of, attention_levels_built
from nnunet_axial.recipes.settings import AabtsRecipe, LgmsuRecipe, Recipe, TunedRecipe
from nnunet_axial.training.footprint import Task, step_footprint

GIB = 2**30


@dataclass(frozen=True)
class Overhead:
    """What a process takes beyond its tensors."""

    fixed_bytes: float  # libraries; on a card, CUDA's context
    factor: float  # workspaces, and gaps between blocks


STOCK_ON_CPU = Overhead(1.1 * GIB, 1.05)
TUNED_ON_CPU = Overhead(1.1 * GIB, 1.3)  # it keeps freed blocks for reuse
ON_GPU = Overhead(0.7 * GIB, 1.2)


@dataclass(frozen=True)
class Preview:
    name: str
    network: str
    parameters: int
    patch: list[int]
    batch: int
    steps: int | None  # None where an epoch is one pass over the slices
    epochs: int
    peak_bytes: float
    device: str
    room_bytes: float | None  # None if the device is not on this machine
    advice: str  # empty if it fits


def room_on(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total


def preview(name: str, task: Task, device: str, room_bytes: float | None) -> Preview:
    recipe, configuration = task.recipe, task.configuration
    parameters, peak = _measure(task, device)
    does_fit = room_bytes is None or peak <= room_bytes
    return Preview(
        name,
        _describe(recipe, dict(configuration)),
        parameters,
        configuration["patch_size"],
        configuration["batch_size"],
        recipe.steps_per_epoch and recipe.epochs * recipe.steps_per_epoch,
        recipe.epochs,
        peak,
        device,
        room_bytes,
        "" if does_fit or room_bytes is None else _advice(task, device, room_bytes),
    )


def _measure(task: Task, device: str) -> tuple[int, float]:
    footprint = step_footprint(task, on_gpu=device != "cpu")
    on_cpu = TUNED_ON_CPU if isinstance(task.recipe, TunedRecipe) else STOCK_ON_CPU
    overhead = on_cpu if device == "cpu" else ON_GPU
    return footprint.parameters, overhead.fixed_bytes + overhead.factor * footprint.peak_bytes


def _describe(recipe: Recipe, configuration: dict) -> str:
    if isinstance(recipe, LgmsuRecipe):
        return f"LGMSU-Net with attention on {recipe.attention_levels} level(s)"
    architecture = architecture_of(configuration)
    kind = architecture["network_class_name"].split(".")[-1]
    unet = f"{kind} of {architecture['arch_kwargs']['n_stages']} stages"
    if isinstance(recipe, AabtsRecipe):
        return f"{unet} with attention on {attention_levels_built(configuration)} level(s)"
    return unet


def _advice(task: Task, device: str, room_bytes: float) -> str:
    for settings, smaller in _savings(task):
        if (peak := _measure(smaller, device)[1]) <= room_bytes:
            options = " ".join(f"--set {setting}" for setting in settings)
            return f"With {options} it takes about {peak / GIB:.1f} GiB."
    return "Even the smallest batch is too large. Set a smaller patch_size."


def _savings(task: Task) -> Iterator[tuple[list[str], Task]]:
    """From the one that changes the model least. Each builds on the last."""
    settings = []
    if isinstance(task.recipe, AabtsRecipe) and not task.recipe.activation_checkpointing:
        task = replace(task, recipe=task.recipe.model_copy(update={"activation_checkpointing": True}))
        settings = ["activation_checkpointing=true"]
        yield settings, task
    batch = task.configuration["batch_size"]
    while batch := batch // 2:
        smaller = replace(task, configuration={**task.configuration, "batch_size": batch})
        yield [*settings, f"batch_size={batch}"], smaller
