"""Keeping the small lesions of a first look. With two or three looks, one dissent would outvote the rest."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nnunet_axial.inference.findings import LIKELY, Finding, Probabilities, cell_of
from nnunet_axial.scoring.morphology import components

LARGEST_KEPT = 1 / 64  # of a patch's voxels


@dataclass(frozen=True)
class _Lesions:
    """The small components of one output within a box."""

    output: int
    around: Tensor  # a view of all the logits in that box
    voxels: Tensor  # (3, count)
    owners: Tensor  # each voxel's component
    logits: Tensor  # (outputs, count), as they were


@contextmanager
def keeping_lesions(
    findings: Sequence[Finding], logits: Tensor, probabilities_of: Probabilities, patch: Sequence[int]
) -> Iterator[None]:
    """What the block does to the logits may reshape a small lesion, but not erase it."""
    labelled = (finding for finding in findings if finding.peak > LIKELY)
    kept = [_small_lesions(finding, logits, probabilities_of, patch) for finding in labelled]
    yield
    for each in kept:
        is_labelled = probabilities_of(each.around[:, *each.voxels])[each.output] > LIKELY
        is_erased = ~torch.isin(each.owners, each.owners[is_labelled])
        each.around[:, *each.voxels[:, is_erased]] = each.logits[:, is_erased]


def _small_lesions(
    finding: Finding, logits: Tensor, probabilities_of: Probabilities, patch: Sequence[int]
) -> _Lesions:
    cell = cell_of(patch)
    sides = zip(finding.box, cell, strict=True)
    around = logits[:, *(slice(span.start * step, span.stop * step) for span, step in sides)]
    slabs = [probabilities_of(slab)[finding.output] > LIKELY for slab in around.split(cell[0], dim=1)]
    voxels = np.array(np.nonzero(is_labelled := torch.cat(slabs).cpu().numpy()))
    owners = components(is_labelled)[0][*voxels].astype(np.int64)
    is_small = np.bincount(owners)[owners] <= LARGEST_KEPT * math.prod(patch)
    is_kept = is_small & finding.is_own[*(voxels // np.c_[[*cell]])]
    places, numbers = (torch.from_numpy(each[..., is_kept]).to(logits.device) for each in (voxels, owners))
    return _Lesions(finding.output, around, places, numbers, around[:, *places])
