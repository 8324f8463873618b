"""Lesion-wise scores: cut masks into lesions, match them, and score each one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np

from nnunet_axial.data.images import Spacing
from nnunet_axial.scoring.morphology import components, dilate
from nnunet_axial.scoring.surfaces import (
    Surface,
    corner_surface,
    surface_dice,
    voxel_surface,
    weighted_hd95_mm,
)

NEIGHBOURS_18 = [step for step in product((-1, 0, 1), repeat=3) if 1 <= np.abs(step).sum() <= 2]


@dataclass(frozen=True)
class Lesions:
    """A mask cut into lesions, which are numbered from 1. Lesion 0 stands for none."""

    mask: np.ndarray
    zones: np.ndarray
    """The components of the dilated mask."""
    lesion_of_zone: np.ndarray

    @classmethod
    def grouped(cls, mask: np.ndarray, dilations: int) -> "Lesions":
        zones, count = components(dilate(mask, dilations) if dilations else mask)
        return cls(mask, zones, np.arange(count + 1))

    def lesion_at(self, voxels: np.ndarray) -> np.ndarray:
        """The lesion whose dilation covers each row-major index."""
        return self.lesion_of_zone[self.zones.ravel()[voxels]]

    @cached_property
    def voxels(self) -> np.ndarray:
        return np.flatnonzero(self.mask)

    @cached_property
    def owners(self) -> np.ndarray:
        return self.lesion_at(self.voxels)

    @cached_property
    def sizes(self) -> np.ndarray:
        sizes = np.bincount(self.owners, minlength=len(self.lesion_of_zone))
        sizes[0] = 0
        return sizes

    def larger_than(self, voxel_count: float) -> "Lesions":
        kept = self.sizes[self.lesion_of_zone] > voxel_count
        return replace(self, lesion_of_zone=self.lesion_of_zone * kept)

    def merged_through(self, tissue: "Lesions") -> "Lesions":
        """Unite the lesions whose lowest-numbered touching group of `tissue` is the same."""
        if not (self.sizes.any() and tissue.sizes.any()):
            return self
        near = dilate(tissue.mask, 1).ravel()[self.voxels] & (self.owners > 0)
        positions = np.array(np.unravel_index(self.voxels[near], self.mask.shape))
        owners = self.owners[near]
        untouched = len(tissue.sizes)
        lowest = np.full(len(self.sizes), untouched)
        for step in NEIGHBOURS_18:
            # A step clipped at the image's edge lands on another neighbour, or on the voxel itself.
            beside = np.ravel_multi_index(tuple(positions + np.c_[[*step]]), self.mask.shape, mode="clip")
            groups = tissue.lesion_at(beside) * tissue.mask.ravel()[beside]
            np.minimum.at(lowest, owners[groups > 0], groups[groups > 0])
        keys = np.where(lowest < untouched, len(lowest) + lowest, np.arange(len(lowest)))
        return replace(self, lesion_of_zone=np.unique(keys, return_inverse=True)[1][self.lesion_of_zone])


def merge_through_tissues(
    groups: Mapping[str, Lesions], passes: Mapping[str, tuple[str, ...]]
) -> dict[str, Lesions]:
    merged = dict(groups)
    for region in groups:
        for tissue in passes.get(region, ()):
            if tissue in groups:
                merged[region] = merged[region].merged_through(groups[tissue])
    return merged


class Matching:
    """Which predicted lesions (the candidates) lie within the dilation of each reference lesion."""

    def __init__(
        self,
        prediction: Lesions,
        reference: Lesions,
        spacing_mm: Spacing,
        min_volume_mm3: float,
        penalises_false: bool = True,
    ):
        self.prediction, self.reference, self.spacing_mm = prediction, reference, spacing_mm
        nearby = reference.lesion_at(prediction.voxels)
        paired = (nearby > 0) & (prediction.owners > 0)
        width = len(prediction.sizes)
        lesions, candidates = np.divmod(np.unique(nearby[paired] * width + prediction.owners[paired]), width)
        overlapping = paired & reference.mask.ravel()[prediction.voxels]
        self.overlaps = np.bincount(nearby[overlapping], minlength=len(reference.sizes))

        kept = np.flatnonzero(reference.sizes * math.prod(spacing_mm) > min_volume_mm3)
        self.matches = {lesion: candidates[lesions == lesion] for lesion in np.intersect1d(kept, lesions)}
        self.found = len(self.matches)
        self.missed = len(kept) - self.found
        # A candidate on a lesion that is too small to be scored is still no false positive.
        self.false = int(np.count_nonzero(prediction.sizes)) - len(np.unique(candidates))
        self.penalised = self.missed + self.false * penalises_false

    def _mean(self, of_found: list[float], best: float, worst: float) -> float:
        count = self.found + self.penalised
        return (sum(of_found) + worst * self.penalised) / count if count else best

    def _surface_pairs(self, predicted: Surface, true: Surface) -> list[tuple[Surface, Surface]]:
        # No two lesions share a 2x2x2 block, so each one's surface is a part of the whole mask's.
        candidate_at = self.prediction.lesion_at(predicted.voxels)
        lesion_at = self.reference.lesion_at(true.voxels)
        return [
            (predicted.part(np.isin(candidate_at, candidates)), true.part(lesion_at == lesion))
            for lesion, candidates in self.matches.items()
        ]

    def dice(self) -> float:
        sizes, true_sizes = self.prediction.sizes, self.reference.sizes
        scores = [
            float(2 * self.overlaps[lesion] / (sizes[candidates].sum() + true_sizes[lesion]))
            for lesion, candidates in self.matches.items()
        ]
        return self._mean(scores, best=1.0, worst=0.0)

    def hd95_mm(self, penalty: float) -> float:
        surfaces = [corner_surface(side.mask, self.spacing_mm) for side in (self.prediction, self.reference)]
        scores = [weighted_hd95_mm(*pair) for pair in self._surface_pairs(*surfaces)]
        return self._mean(scores, best=0.0, worst=penalty)

    def nsd(self, tolerances_mm: tuple[float, ...]) -> list[float]:
        surfaces = [voxel_surface(side.mask, self.spacing_mm) for side in (self.prediction, self.reference)]
        scores = [surface_dice(*pair, tolerances_mm) for pair in self._surface_pairs(*surfaces)]
        return [
            self._mean([nsd[n] for nsd in scores], best=1.0, worst=0.0) for n in range(len(tolerances_mm))
        ]
