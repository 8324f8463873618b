"""Feature maps and convolutions in 8 bits, through the oneDNN operators that come with PyTorch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nnunet_axial.networks.acceleration import CPU_HAS_VNNI, channels_last

LARGEST_BYTE = 255
LARGEST_WEIGHT = 127 if CPU_HAS_VNNI else 63  # without VNNI, each two products are summed in 16 bits
SMALLEST_STEP = 1e-12  # for a map or a filter that is all zeros


@dataclass(frozen=True)
class Grid:
    """A byte stands for (byte - zero) * step."""

    step: float
    zero: int = 0

    @classmethod
    def spanning(cls, low: float, high: float) -> "Grid":
        low, high = min(low, 0), max(high, 0)
        if not math.isfinite(high - low):
            return cls(math.nan)  # reaches the logits, where it is reported
        step = max((high - low) / (LARGEST_BYTE - 1), SMALLEST_STEP)
        return cls(step, round(-low / step))


@dataclass(frozen=True)
class Quantised:
    values: Tensor  # uint8 (batch, *space, channels)
    grid: Grid
    size: tuple[int, ...]  # of the space; the values of an upsampling have each axis split in two

    @classmethod
    def of(cls, x: "Tensor | Quantised") -> "Quantised":
        if isinstance(x, Quantised):
            return x
        voxels = x.movedim(1, -1).contiguous()
        grid = Grid.spanning(*map(float, voxels.aminmax()))
        rounded = voxels.to(torch.float32, copy=True).mul_(1 / grid.step).add_(grid.zero + 0.5)
        return cls(rounded.to(torch.uint8), grid, tuple(x.shape[2:]))

    def to(self, dtype: torch.dtype) -> Tensor:
        """(batch, channels, *space)."""
        voxels = self.values.to(dtype).reshape(len(self.values), *self.size, -1)
        return voxels.sub_(self.grid.zero).mul_(self.grid.step).movedim(-1, 1)


@dataclass(frozen=True)
class _Filters:
    packed: Tensor
    steps: Tensor  # one for each output channel
    sums: Tensor  # (outputs, parts): of the whole numbers that meet each part


@dataclass(frozen=True)
class Product:
    """A convolution with its input, which can be worked out more than once and in several forms."""

    inputs: Tensor  # uint8 (batch, channels, *space)
    filters: _Filters
    scale: Tensor  # from the sums of whole numbers to the true values
    shift: Tensor
    stride: Sequence[int]
    padding: Sequence[int]

    def scaled(self, scale: Tensor, shift: Tensor) -> "Product":
        """Each output channel times `scale` plus `shift`, which costs nothing here."""
        return replace(self, scale=self.scale * scale, shift=self.shift * scale + shift)

    def values(self, dtype: torch.dtype, every: Sequence[int] | None = None) -> Tensor:
        """(batch, outputs, *space); with `every`, at only every so many voxels along each axis."""
        stride = [own * skipped for own, skipped in zip(self.stride, every or [1] * 3, strict=False)]
        return self._run(self.scale, self.shift, stride, dtype)

    def bytes(self, grid: Grid) -> Tensor:
        """(batch, *space, outputs). What lies beyond the grid is cut off, so a zero of 0 is a ReLU."""
        scale, shift = self.scale / grid.step, self.shift / grid.step + grid.zero
        return self._run(scale, shift, self.stride, None).movedim(1, -1)

    def _run(self, scale: Tensor, shift: Tensor, stride: Sequence[int], dtype: torch.dtype | None) -> Tensor:
        no_zeros, dilation = torch.zeros(len(scale), dtype=torch.long), [1] * len(stride)
        return torch.ops.onednn.qconv_pointwise(
            self.inputs, 1.0, 0, self.filters.packed, scale, no_zeros, shift,
            stride, self.padding, dilation, 1, 1.0, 0, dtype, "none", [], "",
        )  # fmt: skip


class Int8Convolution:
    """Reads one map, or several as if they were concatenated. Their steps must be powers of two apart."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int]
    ) -> None:
        self.weight, self.stride, self.padding = weight, list(stride), list(padding)
        self.bias = weight.new_zeros(len(weight)) if bias is None else bias
        self._filters: dict[tuple[int, ...], _Filters] = {}

    def output_size(self, size: Sequence[int]) -> tuple[int, ...]:
        axes = zip(size, self.weight.shape[2:], self.stride, self.padding, strict=True)
        return tuple((length + 2 * pad - kernel) // stride + 1 for length, kernel, stride, pad in axes)

    def __call__(self, *parts: Quantised) -> Product:
        step = parts[-1].grid.step
        zeros = torch.tensor([part.grid.zero for part in parts], dtype=torch.float32)
        # oneDNN can take a zero off by itself, but only one, and it sums the filters for that at each call.
        is_plain = len(parts) == 1 and not zeros.any()
        voxels = parts[0].values if is_plain else _joined(parts, self.padding)
        inputs = channels_last(voxels.movedim(-1, 1))
        padding = self.padding if is_plain else [0] * len(self.padding)
        exponents = tuple(exponent_between(step, part.grid.step) for part in parts)
        if exponents not in self._filters:
            widths = [part.values.shape[-1] for part in parts]
            self._filters[exponents] = self._packed(widths, exponents, inputs.shape, padding)
        filters = self._filters[exponents]
        scale = filters.steps * step
        shift = self.bias - scale * (filters.sums * zeros).sum(1)
        return Product(inputs, filters, scale, shift, self.stride, padding)

    def _packed(
        self, widths: list[int], exponents: Sequence[int], shape: Sequence[int], padding: Sequence[int]
    ) -> _Filters:
        """A part with coarser steps meets filters that are larger by as much."""
        gains = torch.tensor([2.0**exponent for exponent in exponents])
        weight = self.weight.movedim(1, -1) * gains.repeat_interleave(torch.tensor(widths))
        rows = weight.contiguous().flatten(1)
        steps = torch.maximum(rows.amax(1), -rows.amin(1)).clamp_(min=SMALLEST_STEP) / LARGEST_WEIGHT
        whole = rows.div_(steps[:, None]).round_().view(weight.shape)
        by_input = whole.flatten(1, -2).sum(1)
        sums = torch.stack([part.sum(1) for part in by_input.split(widths, 1)], 1)
        packed = torch.ops.onednn.qconv_prepack(
            whole.to(torch.int8).movedim(-1, 1), steps, 1.0, 0,
            self.stride, padding, [1] * len(padding), 1, list(shape),
        )  # fmt: skip
        return _Filters(packed, steps, sums)


def exponent_between(step: float, other: float) -> int:
    """The least power of two that takes `step` to `other` or beyond."""
    return math.ceil(math.log2(other / step) - 1e-6) if other / step > 0 else 0


def _joined(parts: Sequence[Quantised], padding: Sequence[int]) -> Tensor:
    """Concatenated, and each padded with its own zero."""
    size, widths = parts[-1].size, [part.values.shape[-1] for part in parts]
    padded = [length + 2 * pad for length, pad in zip(size, padding, strict=True)]
    joined = parts[0].values.new_empty(len(parts[0].values), *padded, sum(widths))
    for part, inside in zip(parts, joined.split(widths, -1), strict=True):
        for axis, (length, pad) in enumerate(zip(size, padding, strict=True), start=1):
            before, inside, after = inside.split([pad, length, pad], axis)
            before.fill_(part.grid.zero)
            after.fill_(part.grid.zero)
        _copy(part.values, inside.view(part.values.shape))
    return joined


def _copy(source: Tensor, target: Tensor) -> None:
    """A shuffle of short runs of bytes goes twice as fast when each 16 are one element."""
    is_aligned = not any(each % 16 for each in (source.shape[-1], target.stride(-2), target.storage_offset()))
    if source.is_contiguous() or not is_aligned or source.shape[-1] > 64:
        target.copy_(source)
        return
    columns = (each.view(torch.complex128).unbind(-1) for each in (source, target))
    for column, place in zip(*columns, strict=True):
        place.copy_(column)
