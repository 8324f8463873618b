"""From a sample's box to its patch, in one resampling on the training device."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from nnunet_axial.training.samples import OUTSIDE, Sample

LABELS_AT_ONCE = 8


def resample(sample: Sample, patch_size: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor]:
    """The patch's image and labels."""
    image, labels = (tensor.to(device, non_blocking=True) for tensor in (sample.image, sample.labels))
    if sample.centre is None:
        return _turned(image, sample.matrix), _turned(labels, sample.matrix)
    grid = _grid(sample, patch_size, device)
    return _interpolate(image, grid), _interpolate_labels(labels, sample.values, grid)


def _turned(box: Tensor, matrix: Tensor) -> Tensor:
    """By a matrix of flips and quarter turns."""
    order = (0, *(matrix.abs().argmax(0) + 1).tolist())
    flipped = [axis + 1 for axis, sign in enumerate(matrix.sum(0).tolist()) if sign < 0]
    return box.permute(order).flip(flipped).contiguous()


def _interpolate_labels(labels: Tensor, values: Sequence[int], grid: Tensor) -> Tensor:
    """As in nnU-Net, each label is interpolated on its own and the strongest wins."""
    winners = labels.new_zeros(len(labels), *grid.shape[:-1])
    strongest = torch.zeros_like(winners, dtype=grid.dtype)
    outside = torch.ones_like(strongest)
    for start in range(0, len(values), LABELS_AT_ONCE):
        some = values[start : start + LABELS_AT_ONCE]
        indicators = torch.cat([labels == value for value in some]).to(grid.dtype)
        for value, share in zip(some, _interpolate(indicators, grid).split(len(labels)), strict=True):
            winners.masked_fill_(share > strongest, value)
            strongest.clamp_min_(share)
            outside -= share
    return winners.masked_fill_(strongest < outside, OUTSIDE)


def _grid(sample: Sample, patch_size: Sequence[int], device: torch.device) -> Tensor:
    """(*patch, axes) in `grid_sample`'s terms: -1 to 1 across the box, last axis first."""
    assert sample.centre is not None
    to_unit = 2 / torch.tensor(sample.image.shape[1:])
    rows = torch.cat([sample.matrix.T * to_unit, torch.stack([(sample.centre + 0.5) * to_unit - 1, to_unit])])
    *steps, grid, to_unit = rows.flip(1).to(device, non_blocking=True)
    for step, length in zip(steps, patch_size, strict=True):
        grid = grid.unsqueeze(-2) + (torch.arange(length, device=device) - (length - 1) / 2)[:, None] * step
    if sample.field is not None:
        mode = "trilinear" if len(patch_size) == 3 else "bilinear"
        coarse = sample.field.to(device, non_blocking=True).flip(0)
        grid.addcmul_(
            F.interpolate(coarse[None], patch_size, mode=mode, align_corners=True)[0].movedim(0, -1), to_unit
        )
    return grid


def _interpolate(source: Tensor, grid: Tensor) -> Tensor:
    # The CPU kernel runs one thread for each batch entry, so the patch goes in as slabs.
    slabs = 8 if source.is_cpu and len(grid) % 8 == 0 else 1
    result = F.grid_sample(
        source.expand(slabs, *source.shape), grid.unflatten(0, (slabs, -1)), align_corners=False
    )
    return result.transpose(0, 1).flatten(1, 2)
