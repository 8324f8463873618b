"""AABTS-Net: a U-Net with axial attention where the skips meet the decoder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, Literal

import torch
from dynamic_network_architectures.building_blocks.simple_conv_blocks import StackedConvBlocks
from dynamic_network_architectures.initialization.weight_init import InitWeights_He
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nnunet_axial.networks.acceleration import Precision, channels_last, mixed_precision, use_channels_last
from nnunet_axial.networks.attention import AxialAttention, ResidualAxialAttention
from nnunet_axial.networks.folding import upsample_and_convolve
from nnunet_axial.networks.kernels import kernels_for

AUXILIARY_HEADS = 3


@dataclass(frozen=True)
class AabtsOptions:
    attention_levels: int = 4
    fusion: Literal["add", "concat"] = "add"
    attention_form: Literal["paper", "residual"] = "paper"
    deep_supervision: bool = True
    precision: Precision = "auto"
    activation_checkpointing: bool = False


def _run(layers: Callable[..., Tensor], *inputs: Tensor, recompute: bool) -> Tensor:
    return checkpoint(layers, *inputs, use_reentrant=False) if recompute else layers(*inputs)


class AabtsDecoder(nn.Module):
    """Takes over a U-Net's decoder. Its lists run from coarse to fine, under the U-Net's own names."""

    def __init__(self, unet: Any, patch_size: Sequence[int], options: AabtsOptions) -> None:
        super().__init__()
        self.options = options
        self.deep_supervision = unet.decoder.deep_supervision  # nnU-Net switches this off to predict
        self.transpconvs, self.stages = unet.decoder.transpconvs, unet.decoder.stages
        self.seg_layers, self.attention = nn.ModuleDict(), nn.ModuleDict()
        encoder = unet.encoder
        attention = AxialAttention if options.attention_form == "paper" else ResidualAxialAttention
        sizes = list(accumulate(encoder.strides, _strided, initial=list(patch_size)))[1:]
        for index, level in enumerate(reversed(range(len(self.stages)))):
            channels = encoder.output_channels[level]
            if level <= AUXILIARY_HEADS * options.deep_supervision:
                self.seg_layers[str(index)] = unet.decoder.seg_layers[index]
            if 1 <= level <= options.attention_levels:
                heads, head_width = 2 * 2**level, 8 * 2**level
                self.attention[str(index)] = attention(channels, sizes[level], heads, head_width, True)
                if options.fusion == "add":
                    self.stages[index] = _convolutions(encoder, level, len(self.stages[index].convs))

    def forward(self, skips: list[Tensor]) -> Tensor | list[Tensor]:
        run = partial(_run, recompute=self.options.activation_checkpointing and self.training)
        x, outputs = skips.pop(), []
        for index, (upsample, convolutions) in enumerate(zip(self.transpconvs, self.stages, strict=True)):
            name, skip = str(index), skips.pop()
            if not skips and kernels_for(x).folds_layers:
                x = run(self._full_size_stage, x, skip)
            elif name in self.attention:
                x = run(self.attention[name], trimmed(upsample(x), skip.shape[2:]))
                x = x + skip if self.options.fusion == "add" else torch.cat([x, skip], 1)  # eq. 8
                x = run(convolutions, x)
            else:
                x = run(convolutions, torch.cat([trimmed(upsample(x), skip.shape[2:]), skip], 1))
            if name in self.seg_layers and (self.deep_supervision or not skips):
                outputs.append(self.seg_layers[name](x).to(upsample.weight.dtype))
        return outputs[::-1] if self.deep_supervision else outputs[-1]

    def _full_size_stage(self, coarse: Tensor, skip: Tensor) -> Tensor:
        first, *blocks = self.stages[-1].convs
        convolution, *after_convolution = first.all_modules
        x = upsample_and_convolve(self.transpconvs[-1], convolution, coarse, skip)
        for layer in (*after_convolution, *blocks):
            x = layer(x)
        return x


def trimmed(upsampled: Tensor, size: Sequence[int]) -> Tensor:
    """A side that was odd before it was halved comes back one too long."""
    for axis, length in enumerate(size, start=2):
        if upsampled.shape[axis] != length:
            upsampled = upsampled.narrow(axis, 0, length)
    return upsampled


def _strided(size: Sequence[int], stride: int | Sequence[int]) -> list[int]:
    strides = [stride] * len(size) if isinstance(stride, int) else stride
    return [length // step for length, step in zip(size, strides, strict=True)]


def _convolutions(encoder: Any, level: int, count: int) -> nn.Module:
    """A decoder stage like the U-Net's, for an input half as wide."""
    channels = encoder.output_channels[level]
    return StackedConvBlocks(
        count, encoder.conv_op, channels, channels, encoder.kernel_sizes[level], 1, encoder.conv_bias,
        encoder.norm_op, encoder.norm_op_kwargs, encoder.dropout_op, encoder.dropout_op_kwargs,
        encoder.nonlin, encoder.nonlin_kwargs,
    ).apply(InitWeights_He(1e-2))  # fmt: skip


class AabtsNet(nn.Module):
    """Built from a `PlainConvUNet` or `ResidualEncoderUNet`, in 2D or 3D, whose layers it takes over.

    Returns logits, or with `decoder.deep_supervision` a list of them from fine to coarse.
    """

    def __init__(self, unet: Any, patch_size: Sequence[int], options: AabtsOptions) -> None:
        super().__init__()
        self.options = options
        self.encoder = unet.encoder
        self.decoder = AabtsDecoder(unet, patch_size, options)
        use_channels_last(self)

    def forward(self, image: Tensor) -> Tensor | list[Tensor]:
        with mixed_precision(image.device, self.options.precision, self.training):
            x, skips = channels_last(image), []
            if getattr(self.encoder, "stem", None) is not None:
                x = self.encoder.stem(x)
            for stage in self.encoder.stages:
                x = _run(stage, x, recompute=self.options.activation_checkpointing and self.training)
                skips.append(x)
            return self.decoder(skips)
