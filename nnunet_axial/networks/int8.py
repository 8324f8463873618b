"""A trained network with its convolutions in 8 bits. Its attention stays in floating point."""

from collections.abc import Iterable
from typing import Any

import torch
from dynamic_network_architectures.building_blocks.residual import BasicBlockD
from dynamic_network_architectures.building_blocks.simple_conv_blocks import ConvDropoutNormReLU
from torch import Tensor, nn

from nnunet_axial.networks.aabts import AabtsNet
from nnunet_axial.networks.int8_layers import FLOAT, Int8Block, Int8Upsampling, Map
from nnunet_axial.networks.lgmsu import LgmsuNet
from nnunet_axial.networks.norm import InstanceNorm
from nnunet_axial.networks.quantised import Int8Convolution, Quantised

STEEPEST_LEAK = 0.01  # nnU-Net's. What leaks through it is about as small as a step, and is dropped


class Int8Decoder(nn.Module):
    """In place of AABTS-Net's decoder, without deep supervision."""

    def __init__(self, decoder: Any) -> None:
        super().__init__()
        self.stages, self.upsamplings = decoder.stages, list(map(Int8Upsampling, decoder.transpconvs))
        self.attention, self.adds_skips = decoder.attention, decoder.options.fusion == "add"
        *_, head = decoder.seg_layers.children()
        self.head = Int8Convolution(head.weight, head.bias, head.stride, head.padding)

    def forward(self, skips: list[Map]) -> Tensor:
        x = skips.pop()
        for index, (upsampling, convolutions) in enumerate(zip(self.upsamplings, self.stages, strict=True)):
            if str(index) in self.attention:
                skip = skips.pop().to(FLOAT)
                attended = self.attention[str(index)](upsampling.values(x, skip.shape[2:]))
                x = convolutions(attended + skip if self.adds_skips else torch.cat([attended, skip], 1))
            else:
                in_bytes = Quantised.of(skips.pop())
                x = convolutions((upsampling.beside(x, in_bytes), in_bytes))
        return self.head(Quantised.of(x)).values(torch.float32)


def can_use_int8(network: nn.Module) -> bool:
    """Whether it is one of ours, with the usual layers in the usual order."""
    blocks = (module for module in network.modules() if isinstance(module, ConvDropoutNormReLU))
    is_ours = isinstance(network, AabtsNet | LgmsuNet)
    return is_ours and all(_is_usual(*_without_dropout(block.all_modules)) for block in blocks)


def _without_dropout(layers: Iterable[nn.Module]) -> list[nn.Module]:
    return [layer for layer in layers if not isinstance(layer, nn.Dropout | nn.Dropout2d | nn.Dropout3d)]


def _is_usual(convolution: Any, norm: Any = None, activation: Any = None) -> bool:
    is_batch_norm = isinstance(norm, nn.BatchNorm2d | nn.BatchNorm3d) and norm.affine
    has_norm = isinstance(norm, InstanceNorm) or (is_batch_norm and norm.track_running_stats)
    is_nearly_relu = isinstance(activation, nn.LeakyReLU) and abs(activation.negative_slope) <= STEEPEST_LEAK
    return has_norm and (activation is None or isinstance(activation, nn.ReLU) or is_nearly_relu)


def use_int8(network: Any) -> None:
    """Convert in place a channels-last network that `can_use_int8`. It can then only predict, on a CPU."""
    if isinstance(network, LgmsuNet):
        _convert_lgmsu(network)
        return
    is_residual = hasattr(network.encoder, "stem")
    feed_convolutions = {block.conv1 for block in network.modules() if isinstance(block, BasicBlockD)}
    feed_convolutions.update(network.decoder.stages.modules())
    for block in [module for module in network.modules() if isinstance(module, ConvDropoutNormReLU)]:
        gives_bytes = not is_residual or block in feed_convolutions
        block.all_modules = Int8Block(_without_dropout(block.all_modules), gives_bytes)
    network.decoder = Int8Decoder(network.decoder)


def _convert_lgmsu(network: Any) -> None:
    for stage in (*network.encoder.blocks, *network.decoder.blocks):
        for name, layers in list(stage.named_children()):
            if isinstance(layers, nn.Sequential):
                setattr(stage, name, Int8Block(layers, gives_bytes=name == "0" and len(stage) == 2))
