"""The attention kinds that are built on self-attention.

Every kind is made as `Kind(channels, size, heads, head_width, positions)`, maps
(batch, channels, *space) to the same shape, and adds its own input to the result.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nnunet_axial.networks.positions import position_tables
from nnunet_axial.networks.self_attention import SelfAttention

WINDOW = 7


class AxialAttention(nn.Module):
    """Self-attention along each axis in turn, in 2D or 3D."""

    def __init__(self, channels: int, size: Sequence[int], heads: int, head_width: int, positions: bool):
        super().__init__()
        self.positions = position_tables(channels, size, positions)
        self.axes: Any = nn.ModuleList(SelfAttention(channels, heads, head_width) for _ in size)

    def forward(self, features: Tensor) -> Tensor:
        x = self.positions(features.movedim(1, -1))
        for axis, attention in enumerate(self.axes, start=1):
            x = attention(x.movedim(axis, -2)).movedim(-2, axis)
        return features + x.movedim(-1, 1)  # eq. 7

    def silence(self) -> None:
        """Make a new module return its input until it has learned."""
        self.axes[-1].silence()


class ResidualAxialAttention(AxialAttention):
    """Each axis adds to its input, so three averages in a row cannot blur every voxel into one value.

    It starts as the identity, with each voxel attending to those that resemble it.
    """

    def __init__(self, channels: int, size: Sequence[int], heads: int, head_width: int, positions: bool):
        super().__init__(channels, size, heads, head_width, positions)
        with torch.no_grad():
            for table in self.positions.parameters():
                table.mul_(0.3)  # the three together then weigh less than the features
            for attention in self.axes:
                attention.key.weight.copy_(attention.query.weight.mul_(1.5))
                attention.silence()

    def forward(self, features: Tensor) -> Tensor:
        x = features.movedim(1, -1)
        for axis, attention in enumerate(self.axes, start=1):
            normalised = self.positions(_rms_norm(x))
            x = x + attention(normalised.movedim(axis, -2)).movedim(-2, axis)
        return x.movedim(-1, 1)


def _rms_norm(x: Tensor) -> Tensor:
    with torch.autocast("cuda", enabled=False):  # it sums in float32 anyway; autocast would store that too
        return F.rms_norm(x, x.shape[-1:], eps=1e-6)


class FullAttention(nn.Module):
    """Every position attends to every other."""

    def __init__(self, channels: int, size: Sequence[int], heads: int, head_width: int, positions: bool):
        super().__init__()
        self.positions = position_tables(channels, size, positions)
        self.attention = SelfAttention(channels, heads, head_width)

    def forward(self, features: Tensor) -> Tensor:
        x = self.positions(features.movedim(1, -1))
        return features + self.attention(x.flatten(1, -2)).view(x.shape).movedim(-1, 1)


class ShiftedWindowAttention(nn.Module):
    """Attention within 7x7 windows, then within windows shifted by three pixels. 2D only."""

    def __init__(self, channels: int, size: Sequence[int], heads: int, head_width: int, positions: bool):
        super().__init__()
        self.positions = position_tables(channels, size, positions)
        self.layers = nn.ModuleList(SelfAttention(channels, heads, head_width) for _ in range(2))

    def forward(self, features: Tensor) -> Tensor:
        x = features.movedim(1, -1)
        x = x + _within_windows(self.layers[0], self.positions(x), shift=0)
        x = x + _within_windows(self.layers[1], x, shift=WINDOW // 2)
        return x.movedim(-1, 1)


def _within_windows(attention: nn.Module, x: Tensor, shift: int) -> Tensor:
    """Shift by padding (batch, height, width, channels); no pixel attends to the padding."""
    batch, height, width, _ = x.shape
    padding = (0, 0, shift, -(width + shift) % WINDOW, shift, -(height + shift) % WINDOW)

    def windows(image: Tensor) -> Tensor:
        return image.unflatten(2, (-1, WINDOW)).unflatten(1, (-1, WINDOW)).transpose(2, 3)

    tiles = windows(F.pad(x, padding))
    mask = windows(F.pad(x.new_zeros(batch, height, width, 1), padding, value=-torch.inf))
    mixed = attention(tiles.flatten(3, 4), mask.reshape(-1, 1, 1, WINDOW**2)).view(tiles.shape)
    image = mixed.transpose(2, 3).flatten(3, 4).flatten(1, 2)
    return image[:, shift : shift + height, shift : shift + width]
