"""LGMSU-Net: a 2D U-Net with attention in its encoder, and multi-scale input and output."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nnunet_axial.networks.acceleration import Precision, channels_last, mixed_precision, use_channels_last
from nnunet_axial.networks.attention import AxialAttention, FullAttention, ShiftedWindowAttention
from nnunet_axial.networks.deformable import AxialDeformableAttention, DeformableAttention
from nnunet_axial.networks.kernels import kernels_for
from nnunet_axial.networks.resizing import upsample

ENCODER_WIDTHS = (64, 128, 256, 512, 512)
DECODER_WIDTHS = (256, 128, 64, 64)
SCALED_INPUTS = 3
HEADS = 8

ATTENTION_KINDS: dict[str, Callable[[int, Sequence[int], int, int, bool], nn.Module]] = {
    "ada": AxialDeformableAttention,
    "full": FullAttention,
    "axial": AxialAttention,
    "deformable": DeformableAttention,
    "swin": ShiftedWindowAttention,
}


@dataclass(frozen=True)
class LgmsuOptions:
    attention: str = "ada"
    attention_levels: int = 3
    position_tables: bool = True
    multi_scale_input: bool = True
    multi_scale_output: bool = True
    dropout: float = 0.1
    precision: Precision = "auto"


def _convolution(inputs: int, outputs: int, kernel: int = 3) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class LgmsuEncoder(nn.Module):
    def __init__(self, channels: int, patch_size: Sequence[int], options: LgmsuOptions) -> None:
        super().__init__()
        self.scaled_inputs = nn.ModuleList(
            nn.Conv2d(channels, width, 3, padding=1)
            for width in ENCODER_WIDTHS[: SCALED_INPUTS * options.multi_scale_input]
        )
        self.blocks: Any = nn.ModuleList()
        for level, width in enumerate(ENCODER_WIDTHS):
            inputs = channels * 2 if 1 <= level <= len(self.scaled_inputs) else channels
            block = nn.Sequential(_convolution(inputs, width))
            if level >= len(ENCODER_WIDTHS) - options.attention_levels:
                size = [math.ceil(length / 2**level) for length in patch_size]
                kind = ATTENTION_KINDS[options.attention]
                block.add_module(
                    "attention", kind(width, size, HEADS, width // HEADS, options.position_tables)
                )
                block.extend([nn.Dropout(options.dropout), _convolution(width, width, kernel=1)])
            else:
                block.append(_convolution(width, width))
            self.blocks.append(block)
            channels = width

    def forward(self, image: Tensor) -> list[Tensor]:
        skips = [self.blocks[0](image)]
        for level in range(1, len(self.blocks)):
            (first, *after_first), *others = self.blocks[level]
            x = F.max_pool2d(skips[-1], 2, ceil_mode=True)
            if level <= len(self.scaled_inputs):
                image = F.avg_pool2d(image, 2, ceil_mode=True)
                x = _convolve_with_image(first, self.scaled_inputs[level - 1], image, x)
            else:
                x = first(x)
            for layer in (*after_first, *others):
                x = layer(x)
            skips.append(x)
        return skips


def _convolve_with_image(main: Any, widening: Any, image: Tensor, x: Tensor) -> Tensor:
    """`main(cat([widening(image), x]))`, with less work.

    Nothing lies between the two convolutions, and the widened image has no more in it than each pixel's 3x3
    neighbourhood and a 1 for the bias. So `main` reads those, through the product of the two weights.
    """
    width = widening.out_channels
    matrix = torch.cat([widening.weight.flatten(1), widening.bias[:, None]], 1)
    filler = -matrix.shape[1] % 16  # convolutions are fastest on whole blocks of channels
    if matrix.shape[1] + filler >= width or not kernels_for(x).folds_layers:
        return main(torch.cat([widening(image), x], 1))
    neighbourhoods = F.unfold(image, 3, padding=1).mT.unflatten(1, image.shape[2:]).to(x.dtype)
    neighbourhoods = F.pad(F.pad(neighbourhoods, (0, 1), value=1), (0, filler))
    weight = main.weight.movedim(1, -1).to(x.dtype)
    weight = torch.cat([weight[..., :width] @ F.pad(matrix, (0, filler)), weight[..., width:]], -1)
    both = torch.cat([neighbourhoods, x.movedim(1, -1)], -1)
    return F.conv2d(both.movedim(-1, 1), weight.movedim(-1, 1), main.bias, padding=1)


class LgmsuDecoder(nn.Module):
    def __init__(self, outputs: int, options: LgmsuOptions) -> None:
        super().__init__()
        self.deep_supervision = False  # nnU-Net switches this on to train
        # nnU-Net does not tell a network whether its outputs are regions, so the weights remember.
        self.exclusive_labels = False
        self.blocks = nn.ModuleList(
            nn.Sequential(_convolution(2 * skip, skip), _convolution(skip, width))
            for skip, width in zip(ENCODER_WIDTHS[-2::-1], DECODER_WIDTHS, strict=True)
        )
        widths = DECODER_WIDTHS if options.multi_scale_output else DECODER_WIDTHS[-1:]
        self.heads = nn.ModuleList(nn.Conv2d(width, outputs, 1) for width in widths)
        self.mergers = nn.ModuleList(
            nn.Conv2d(outputs * min(index + 1, 2), outputs, 1) if len(widths) > 1 else nn.Identity()
            for index in range(len(widths))
        )

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.exclusive_labels, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self.exclusive_labels = bool(state)

    def forward(self, skips: list[Tensor]) -> Tensor | list[Tensor]:
        size, x, levels = skips[0].shape[2:], skips.pop(), []
        for block in self.blocks:
            skip = skips.pop()
            x = block(torch.cat([skip, F.interpolate(x, skip.shape[2:], mode="bilinear")], 1))
            levels.append(x)
        maps: list[Tensor] = []
        for head, merger, x in zip(self.heads, self.mergers, levels[-len(self.heads) :], strict=True):
            logits = upsample(head(x).to(head.weight.dtype), size)
            if isinstance(merger, nn.Conv2d):
                logits = _mix_channels(merger, torch.cat([logits, *maps[-1:]], 1))
            maps.append(logits)
        if len(maps) == 1:
            return maps if self.deep_supervision else maps[0]
        mean = logit_of_mean(torch.stack(maps), self.exclusive_labels)
        return [mean, *maps] if self.deep_supervision else mean


def _mix_channels(convolution: Any, x: Tensor) -> Tensor:
    """A 1x1 convolution in full precision. With so few channels, a matrix product is quicker."""
    with mixed_precision(x.device, "fp32"):
        mixed = (
            convolution.weight.flatten(1).expand(len(x), -1, -1) @ x.flatten(2) + convolution.bias[:, None]
        )
    return mixed.unflatten(2, x.shape[2:])


def logit_of_mean(logits: Tensor, exclusive_labels: bool) -> Tensor:
    """The logits of the mean probability over (maps, batch, outputs, *space), finite for any input."""
    if exclusive_labels:
        return logits.log_softmax(2).logsumexp(0)
    # Beyond 80 a sigmoid underflows, and its complement has long been exactly 1.
    logits = logits.clamp(-80, 80)
    return logits.sigmoid().sum(0).log() - (-logits).sigmoid().sum(0).log()


class LgmsuNet(nn.Module):
    """Returns logits for any image size; with `decoder.deep_supervision`, those and then each scale's."""

    def __init__(self, channels: int, outputs: int, patch_size: Sequence[int], options: LgmsuOptions) -> None:
        super().__init__()
        self.options = options
        self.encoder = LgmsuEncoder(channels, patch_size, options)
        self.decoder = LgmsuDecoder(outputs, options)
        use_channels_last(self)

    def forward(self, image: Tensor) -> Tensor | list[Tensor]:
        with mixed_precision(image.device, self.options.precision, self.training):
            return self.decoder(self.encoder(channels_last(image)))
