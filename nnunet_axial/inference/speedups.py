"""A loaded model, rearranged to predict as fast as its precision allows."""

import math
from dataclasses import replace
from typing import Any, get_args

from dynamic_network_architectures.architectures.unet import PlainConvUNet, ResidualEncoderUNet
from torch import nn

from nnunet_axial.errors import InputError
from nnunet_axial.inference.models import Model
from nnunet_axial.networks.aabts import AabtsNet, AabtsOptions
from nnunet_axial.networks.acceleration import CPU_HAS_INT8
from nnunet_axial.networks.folding import fold_batch_norms
from nnunet_axial.networks.int8 import can_use_int8, use_int8
from nnunet_axial.networks.lgmsu import LgmsuNet
from nnunet_axial.recipes.precisions import PredictionPrecision

AS_PLAIN_UNET = AabtsOptions(attention_levels=0, deep_supervision=False)
FINEST_SIZE_STEP = 8  # each new size of window has its kernels made afresh, so there should be few


def sped_up(model: Model, precision: PredictionPrecision, fast: bool) -> Model:
    """It takes over the networks of `model`, and of a cascade's previous stage."""
    if precision not in get_args(PredictionPrecision):
        raise InputError(f"The precision {precision} is none of {', '.join(get_args(PredictionPrecision))}.")
    networks = [_with_our_decoder(network, model) for network in model.networks]
    obstacle = _obstacle_to_int8(model, networks[0])
    if precision == "int8" and obstacle:
        raise InputError(f"{model.checkpoints[0].parents[1]} cannot run in int8: {obstacle}")
    is_int8 = precision == "int8" or (fast and precision == "auto" and not obstacle)
    size_steps = _size_steps(networks[0])
    for network in networks:
        if isinstance(network, AabtsNet | LgmsuNet) and (is_int8 or precision == "fp32"):
            network.options = replace(network.options, precision="auto" if is_int8 else "fp32")
        if is_int8:
            use_int8(network)
        elif isinstance(network, LgmsuNet):
            fold_batch_norms(network)
    return replace(
        model,
        networks=networks,
        precision="int8" if is_int8 else precision,
        size_steps=size_steps,
        previous_stage=model.previous_stage and sped_up(model.previous_stage, precision, fast),
    )


def _with_our_decoder(network: nn.Module, model: Model) -> nn.Module:
    """The same function of the same weights, with the last upsampling folded and more sizes of input."""
    if type(network) not in (PlainConvUNet, ResidualEncoderUNet):
        return network
    return AabtsNet(network, model.configuration.patch_size, AS_PLAIN_UNET).eval()


def _obstacle_to_int8(model: Model, network: nn.Module) -> str | None:
    if model.device.type != "cpu":
        return "that is for CPUs. Leave out --precision, or pass --device cpu."
    if not CPU_HAS_INT8:
        return "that needs an x86 processor with AVX2 or later. Leave out --precision."
    if not can_use_int8(network):
        return "its network is not one of ours, nor one of nnU-Net's usual U-Nets. Leave out --precision."
    return None


def _size_steps(network: Any) -> tuple[int, ...] | None:
    """Of what each side of an input must be a multiple. Another's network may take only its patch."""
    if isinstance(network, LgmsuNet):
        return (FINEST_SIZE_STEP,) * 2
    if not isinstance(network, AabtsNet):
        return None
    strides = [stage.stride for stage in network.decoder.transpconvs]
    whole = [math.prod(axis) for axis in zip(*strides, strict=True)]
    if hasattr(network.encoder, "stem"):  # a residual block's two paths would round an odd side differently
        return tuple(whole)
    # The coarsest map may have an odd side, because the decoder trims its first upsampling.
    return tuple(
        step // last if step > FINEST_SIZE_STEP else step
        for step, last in zip(whole, strides[0], strict=True)
    )
