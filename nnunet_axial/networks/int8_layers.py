"""Layers in 8 bits. They need no calibration, because each map sets its own range.

A norm, an activation and a rounding would cost half as much again as the convolution. So a large map is first
worked out at a sample of its voxels. That gives the norm's statistics and the range, and the convolution then
does all four things as it writes its result.
"""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from nnunet_axial.networks.aabts import trimmed
from nnunet_axial.networks.acceleration import compute_dtype
from nnunet_axial.networks.norm import InstanceNorm
from nnunet_axial.networks.quantised import Grid, Int8Convolution, Product, Quantised, exponent_between

Map = Tensor | Quantised

FLOAT = compute_dtype(torch.device("cpu"), "auto", training=False)
FEWEST_SAMPLES, LEAST_SAVING = 1000, 9
HEADROOM = 1.25  # for the voxels between the samples
MOST_IMAGE_CHANNELS, FEWEST_STEPS_A_DEVIATION = 7, 8
# A batch shares its ranges, which costs precision. Only the smallest patches gain enough from one.
BATCH_VOXELS = 2**15


class Int8Block(nn.Sequential):
    """A convolution, a norm and perhaps a ReLU. With `gives_bytes`, what follows must take `Quantised`."""

    def __init__(self, layers: Iterable[nn.Module], gives_bytes: bool) -> None:
        super().__init__(*layers)
        self.gives_bytes = gives_bytes and len(self) == 3
        first: Any = self[0]
        self.convolve = Int8Convolution(first.weight, first.bias, first.stride, first.padding)

    def forward(self, x: Map | tuple[Quantised, ...]) -> Map:
        _, norm, *activation = self
        parts = x if isinstance(x, tuple) else (Quantised.of(x),)
        if isinstance(x, Tensor) and x.shape[1] <= MOST_IMAGE_CHANNELS and _is_too_coarse(parts[0].grid, x):
            return super().forward(x)
        product, size = self.convolve(*parts), self.convolve.output_size(parts[-1].size)
        every = _sampling(size)
        if every and len(product.inputs) == 1:
            sample = product.values(torch.float32, every).movedim(1, -1).flatten(0, -2)
            scale, shift = _scale_and_shift(norm, sample, _shares(size, every))
            product = product.scaled(scale, shift)
            if self.gives_bytes:
                grid = Grid.spanning(0, HEADROOM * float(torch.addcmul(shift, sample, scale).max()))
                return Quantised(product.bytes(grid), grid, size)
            normalised = product.values(FLOAT)
        else:
            normalised = norm(product.values(FLOAT))
        return activation[0](normalised) if activation else normalised


def _is_too_coarse(grid: Grid, image: Tensor) -> bool:
    """A few very bright voxels, as of metal, would leave the rest of a scan only a few values."""
    some_voxels = image.movedim(1, -1).flatten()[::11]
    return grid.step * FEWEST_STEPS_A_DEVIATION > float(some_voxels.std())


def _sampling(size: Sequence[int]) -> tuple[int, ...] | None:
    """Every how many voxels, along each axis. Odd, because upsampling leaves a pattern of period two."""
    every = tuple(5 if length >= 56 else 3 if length >= 24 else 1 for length in size)
    saving = math.prod(every)
    return every if saving >= LEAST_SAVING and math.prod(size) >= FEWEST_SAMPLES * saving else None


@lru_cache(maxsize=64)
def _shares(size: tuple[int, ...], every: tuple[int, ...]) -> Tensor:
    """How much of the map each sample stands for. One at an edge met the padding, and stands for edges."""
    shares = torch.ones(())
    for length, step in zip(size, every, strict=True):
        places = torch.arange(0, length, step)
        is_edge = (places == 0) | (places == length - 1)
        voxels = torch.where(is_edge, 2 / is_edge.sum(), (length - 2) / (~is_edge).sum())
        shares = shares[..., None] * voxels / voxels.sum()
    return shares.flatten()


def _scale_and_shift(norm: Any, sample: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """What the norm does to each channel of a map with this (voxels, channels) sample."""
    if isinstance(norm, InstanceNorm):
        mean = shares @ sample
        variance = shares @ (sample - mean).square_()
    else:
        mean, variance = norm.running_mean, norm.running_var
    scale = norm.weight * torch.rsqrt(variance + norm.eps)
    return scale, norm.bias - mean * scale


class Int8Upsampling:
    """A transposed convolution whose kernel is its stride: each coarse voxel makes a block of fine ones."""

    def __init__(self, layer: Any) -> None:
        self.factors = layer.stride
        axes = len(self.factors)
        weight = layer.weight.movedim(1, -1).flatten(1).T.reshape(-1, layer.in_channels, *[1] * axes)
        bias = None if layer.bias is None else layer.bias.repeat(math.prod(self.factors))
        self.convolve = Int8Convolution(weight, bias, [1] * axes, [0] * axes)

    def values(self, x: Map, size: Sequence[int]) -> Tensor:
        coarse = Quantised.of(x)
        blocks = self._interleaved(self.convolve(coarse).values(FLOAT).movedim(1, -1))
        return self._gathered(blocks, coarse, size)

    def beside(self, x: Map, skip: Quantised) -> Quantised:
        """On a grid that one convolution can read together with the skip's."""
        coarse = Quantised.of(x)
        product = self.convolve(coarse)
        grid = _grid_beside(product, coarse.size, skip.grid)
        blocks = self._interleaved(product.bytes(grid))
        if self._size(coarse) != skip.size:
            blocks = self._gathered(blocks, coarse, skip.size).movedim(1, -1)
        return Quantised(blocks, grid, skip.size)

    def _size(self, coarse: Quantised) -> tuple[int, ...]:
        return tuple(length * factor for length, factor in zip(coarse.size, self.factors, strict=True))

    def _gathered(self, blocks: Tensor, coarse: Quantised, size: Sequence[int]) -> Tensor:
        return trimmed(blocks.reshape(len(blocks), *self._size(coarse), -1).movedim(-1, 1), size)

    def _interleaved(self, blocks: Tensor) -> Tensor:
        """(batch, *space, block x channels) as (batch, depth, in block, height, in block, ..., channels)."""
        axes = len(self.factors)
        order = chain.from_iterable((axis, axis + axes) for axis in range(1, axes + 1))
        return blocks.unflatten(-1, (*self.factors, -1)).permute(0, *order, -1)


def _grid_beside(product: Product, size: Sequence[int], other: Grid) -> Grid:
    sample = product.values(torch.float32, _sampling(size)).movedim(1, -1)
    low, high = map(float, sample.aminmax())
    finest = Grid.spanning(low, high)
    return Grid(other.step * 2.0 ** exponent_between(other.step, finest.step), finest.zero)
