"""The separate things that a first look found, or nearly found."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional as F

from nnunet_axial.inference.tiling import Window
from nnunet_axial.scoring.morphology import components

Probabilities = Callable[[Tensor], Tensor]  # of the foreground's outputs, from (outputs, ...) logits

CELLS_A_PATCH = 16
SLAB_CELLS = 2  # the probabilities of many classes would not fit in memory all at once
SUSPECT, LIKELY = 0.1, 0.5


@dataclass(frozen=True)
class Finding:
    """Touching cells in which one output is suspect."""

    output: int
    box: Window  # in cells
    is_own: np.ndarray  # of each cell in the box
    variance: np.ndarray  # of the voxels' labels, summed in each of its own cells
    peak: float  # its highest probability


def cell_of(patch: Sequence[int]) -> tuple[int, ...]:
    return tuple(max(1, length // CELLS_A_PATCH) for length in patch)


def findings_in(logits: Tensor, probabilities_of: Probabilities, patch: Sequence[int]) -> list[Finding]:
    cell, slabs = cell_of(patch), []
    for slab in logits.split(SLAB_CELLS * cell[0], dim=1):
        probabilities = F.threshold(probabilities_of(slab), SUSPECT, 0)
        variances = _pooled(probabilities * (1 - probabilities), cell, torch.sum)
        slabs.append(torch.stack([variances, _pooled(probabilities, cell, torch.amax)], 1))
    findings = []
    for output, (variance, peak) in enumerate(torch.cat(slabs, 2).cpu().numpy()):
        groups, _ = components(peak > 0)
        for number, box in enumerate(ndimage.find_objects(groups), start=1):
            is_own = groups[box] == number
            own_variance = variance[box][is_own] + 1e-6  # one that is certain throughout still gets its look
            findings.append(Finding(output, box, is_own, own_variance, peak[box][is_own].max()))
    return findings


def _pooled(maps: Tensor, cell: Sequence[int], reduce: Callable[[Tensor, int], Tensor]) -> Tensor:
    for axis, step in enumerate(cell, start=1):
        padding = [0, 0] * (3 - axis) + [0, -maps.shape[axis] % step]
        maps = reduce(F.pad(maps, padding).unflatten(axis, (-1, step)), axis + 1)
    return maps
