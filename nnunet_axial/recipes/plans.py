"""A recipe's place in nnU-Net's plans: the `recipe` block of a configuration."""

import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from nnunetv2.experiment_planning.experiment_planners.network_topology import get_pool_and_conv_props

from nnunet_axial.errors import InputError
from nnunet_axial.recipes.settings import FREE_SETTINGS, AabtsRecipe, LgmsuRecipe, Recipe, make_recipe
from nnunet_axial.storage import check_format, version_stamp

Configuration = dict[str, Any]
SMALLEST_MAP = 4  # nnU-Net's planner pools no further
BOOKKEEPING = ("inherits_from", "next_stage", "median_image_size_in_voxels")  # these change no run
_PER_STAGE = ("features_per_stage", "n_conv_per_stage", "n_blocks_per_stage", "n_conv_per_stage_decoder")


def resolve(plans: Mapping[str, Any], name: str, _seen: tuple[str, ...] = ()) -> Configuration:
    """A configuration with all that it inherits. nnU-Net's own way to get one imports PyTorch."""
    configurations = plans["configurations"]
    if name not in configurations or name in _seen:
        raise InputError(f"The plans have no usable configuration {name}, but: {', '.join(configurations)}.")
    own = deepcopy(configurations[name])
    return resolve(plans, own["inherits_from"], (*_seen, name)) | own if "inherits_from" in own else own


def read_recipe(kind: type[Recipe], configuration: Mapping[str, Any], source: Path | str) -> Recipe:
    """Whatever the configuration leaves out is the paper's."""
    block = configuration.get("recipe", {})
    if not isinstance(block, dict):
        raise InputError(f'{source}: "recipe" must hold settings by name, such as {{"epochs": 10}}.')
    check_format(block, source)
    try:
        return make_recipe(kind, {key: value for key, value in block.items() if key not in version_stamp()})
    except InputError as error:
        raise InputError(f"{source}: {error}") from error


def entries_for(recipe: Recipe, base: Configuration) -> Configuration:
    """What to put in a configuration so that all of nnU-Net, its prediction too, follows the recipe."""
    entries: Configuration = {"recipe": recipe.model_dump(mode="json") | version_stamp()}
    dimensions, patch_size = len(base["patch_size"]), list(recipe.patch_size or base["patch_size"])
    if isinstance(recipe, LgmsuRecipe) and dimensions != 2:
        raise InputError(
            "LGMSU-Net is a 2D network, but this configuration is 3D. Use the configuration 2d, "
            "or AxialAttentionTrainer for a 3D network."
        )
    if len(patch_size) != dimensions:
        raise InputError(f"patch_size has {len(patch_size)} values, but the configuration is {dimensions}D.")
    if recipe.mirror_axes != "auto" and max(recipe.mirror_axes, default=0) >= dimensions:
        raise InputError(f"mirror_axes counts from 0, and the configuration has {dimensions} axes.")
    if recipe.batch_size:
        entries["batch_size"] = recipe.batch_size
    if patch_size != base["patch_size"]:
        entries["patch_size"] = patch_size
        if not isinstance(recipe, LgmsuRecipe):
            entries["architecture"] = _architecture_for(patch_size, base)
    if isinstance(recipe, AabtsRecipe) and recipe.width:
        entries["architecture"] = _with_width(architecture_of(base | entries), recipe.width)
    return entries


def architecture_of(configuration: Configuration) -> dict[str, Any]:
    if "architecture" in configuration:
        return configuration["architecture"]
    # Plans from before nnU-Net 2.4, which it can still convert.
    from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager

    return ConfigurationManager(deepcopy(configuration)).configuration["architecture"]


def attention_levels_built(configuration: Configuration) -> int | None:
    """AABTS-Net's U-Net may have fewer levels than its recipe asks for. None for any other network."""
    recipe = configuration.get("recipe", {})
    if "fusion" not in recipe or "attention_levels" not in recipe:
        return None
    levels_between_ends = architecture_of(configuration)["arch_kwargs"]["n_stages"] - 2
    return max(0, min(recipe["attention_levels"], levels_between_ends))


def check_attention(configuration: Configuration) -> None:
    if attention_levels_built(configuration) == 0 and configuration["recipe"]["attention_levels"]:
        patch = ",".join(map(str, configuration["patch_size"]))
        raise InputError(
            f"With a patch of {patch} the U-Net has no level for attention. Set a larger patch_size, "
            "or attention_levels=0."
        )


def _with_width(architecture: dict[str, Any], width: int) -> dict[str, Any]:
    arguments = architecture["arch_kwargs"]
    planned = arguments["features_per_stage"]
    widths = [round(features * width / planned[0]) for features in planned]
    return architecture | {"arch_kwargs": arguments | {"features_per_stage": widths}}


def _architecture_for(patch_size: list[int], base: Configuration) -> dict[str, Any]:
    """The planned U-Net, with the stages that nnU-Net's planner gives this patch."""
    _, strides, kernels, fitting, _ = get_pool_and_conv_props(base["spacing"], patch_size, SMALLEST_MAP, 99)
    if list(fitting) != patch_size:
        asked, offered = (",".join(map(str, size)) for size in (patch_size, fitting))
        raise InputError(f"The U-Net cannot halve patch_size={asked} often enough. Try {offered}.")
    if len(strides) < 2:
        raise InputError(f"patch_size={','.join(map(str, patch_size))} is too small for a U-Net.")
    architecture = deepcopy(architecture_of(base))
    arguments = architecture["arch_kwargs"]
    widest = max(*arguments["features_per_stage"], 320 if len(patch_size) == 3 else 512)
    added = len(strides) - arguments["n_stages"]
    for key in arguments.keys() & set(_PER_STAGE):
        values = list(arguments[key])
        for _ in range(added):
            values.append(min(2 * values[-1], widest) if key == "features_per_stage" else values[-1])
        arguments[key] = values[: len(arguments[key]) + added]
    arguments |= {
        "n_stages": len(strides),
        "strides": [list(stride) for stride in strides],
        "kernel_sizes": [list(kernel) for kernel in kernels],
    }
    return architecture


def differences(kind: type[Recipe], saved: Configuration, wanted: Configuration, source: Path) -> list[str]:
    """How training under `wanted` would differ from the run that was saved, in words."""

    def settings(configuration: Configuration) -> dict[str, Any]:
        recipe = read_recipe(kind, configuration, source).model_dump(mode="json", exclude=FREE_SETTINGS)
        if recipe.get("start_from"):  # each fold starts from its own fold of one baseline
            recipe["start_from"] = re.sub(r"[/\\]fold_\w+([/\\][^/\\]+)?$", "", recipe["start_from"])
        return recipe | {
            key: value for key, value in configuration.items() if key not in ("recipe", *BOOKKEEPING)
        }

    before, after = settings(saved), settings(wanted)
    return [
        f"{key} differs"
        if isinstance(after.get(key), dict)
        else f"{key} was {before.get(key)}, now {after.get(key)}"
        for key in before | after
        if before.get(key) != after.get(key)
    ]


def plain_configuration(length: int, widths: Sequence[int]) -> Configuration:
    """As nnU-Net plans a cubic patch, for trials that have no dataset."""
    stages = len(widths)
    arguments = {
        "n_stages": stages,
        "features_per_stage": list(widths),
        "kernel_sizes": [[3] * 3] * stages,
        "strides": [[1] * 3] + [[2] * 3] * (stages - 1),
        "n_conv_per_stage": [2] * stages,
        "n_conv_per_stage_decoder": [2] * (stages - 1),
        "conv_op": "torch.nn.Conv3d",
        "conv_bias": True,
        "norm_op": "torch.nn.InstanceNorm3d",
        "norm_op_kwargs": {"eps": 1e-5, "affine": True},
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    }
    architecture = {
        "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
        "arch_kwargs": arguments,
        "_kw_requires_import": ["conv_op", "norm_op", "nonlin"],
    }
    return {"patch_size": [length] * 3, "batch_size": 2, "architecture": architecture}
