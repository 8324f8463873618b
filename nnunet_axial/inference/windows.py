"""Windows larger than a patch, which span a volume with little overlap."""

import math
from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor

from nnunet_axial.inference.tiling import Window

LONGEST_WINDOWS = (1.5, 1.25)  # in patches, along each axis: the first that keeps within the voxels below
MOST_VOXELS = 2**23  # about 6 GB in float32. A CPU that runs out of memory gives no second try
OVERLAP = 1 / 8  # of a patch: what neighbouring windows share at least, and over which a look fades out


def window_size(shape: Sequence[int], patch: Sequence[int], steps: Sequence[int]) -> tuple[int, ...]:
    for longest in LONGEST_WINDOWS:
        size = tuple(_window_length(*axis, longest) for axis in zip(shape, patch, steps, strict=True))
        if math.prod(size) <= MOST_VOXELS:
            return size
    return tuple(patch)


def _window_length(length: int, patch: int, step: int, longest: float) -> int:
    """The shortest multiple of `step` with which the fewest windows span an axis."""
    if patch in (1, length):
        return patch
    overlap = int(OVERLAP * patch)
    count = math.ceil((length - overlap) / (longest * patch - overlap))
    needed = (length + (count - 1) * overlap) / count
    return max(patch, math.ceil(needed / step) * step)


def covering(shape: Sequence[int], size: Sequence[int], patch: Sequence[int]) -> list[Window]:
    return list(product(*(_spans(*axis) for axis in zip(shape, size, patch, strict=True))))


def _spans(length: int, window: int, patch: int) -> list[slice]:
    """Evenly spread. A window that is longer than the axis reaches beyond both of its ends."""
    room = length - window
    gaps = math.ceil(room / (window - int(OVERLAP * patch)))
    starts = [round(gap * room / gaps) for gap in range(gaps + 1)] if room > 0 else [room // 2]
    return [slice(start, start + window) for start in starts]


def fading(places: Tensor, span: slice, length: int, patch: int) -> Tensor:
    """1 inside the span, falling towards each end at which it cuts the volume, and 0 outside."""
    never = torch.full_like(places, math.inf, dtype=torch.float32)
    from_start = places - span.start + 0.5 if span.start > 0 else never
    to_stop = span.stop - places - 0.5 if span.stop < length else never
    return (torch.minimum(from_start, to_stop) / (OVERLAP * patch)).clamp(0, 1).square()
