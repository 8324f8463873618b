"""Where a first look is unsure, and which few tiles would settle most of that."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional as F

from nnunet_axial.inference.tiling import Window
from nnunet_axial.inference.windows import fading

CELLS_A_PATCH = 16
SLAB_CELLS = 4  # the probabilities of many classes would not fit in memory all at once
SUSPECT_PROBABILITY = 0.1
LEAST_GAIN = 0.25  # of one finding's doubt
OFF_CENTRE_COST = 0.1  # decides between tiles that both hold a finding


@dataclass(frozen=True)
class Tile:
    window: Window
    earlier_looks: int  # how many tiles before it saw what it is there for


@dataclass(frozen=True)
class Doubt:
    """On a grid of cells. That of a finding adds up to 1 however small it is, and to more beyond a patch."""

    cells: np.ndarray
    cell: tuple[int, ...]
    shape: tuple[int, ...]
    patch: tuple[int, ...]

    @classmethod
    def of(cls, logits: Tensor, probabilities_of: Callable[[Tensor], Tensor], patch: Sequence[int]) -> Self:
        cell = tuple(max(1, length // CELLS_A_PATCH) for length in patch)
        variances, peaks = [], []
        for slab in logits.split(SLAB_CELLS * cell[0], dim=1):
            probabilities = F.threshold(probabilities_of(slab), SUSPECT_PROBABILITY, 0)
            variances.append(_pooled((probabilities * (1 - probabilities)).sum(0), cell, torch.sum))
            peaks.append(_pooled(probabilities.amax(0), cell, torch.amax))
        variance, peak = torch.stack([torch.cat(variances), torch.cat(peaks)]).cpu().numpy()
        return cls(_by_finding(variance, peak, np.divide(patch, cell)), cell, (*logits.shape[1:],), (*patch,))

    def choose_tiles(self, wanted_looks: int, most: int) -> list[Tile]:
        """One by one, each where it settles most, until every finding has had nearly `wanted_looks`."""
        spans, reaches = zip(*map(self._places, range(3)), strict=True)
        looks = np.zeros_like(self.cells)
        tiles: list[Tile] = []
        while len(tiles) < most:
            gains = unsettled = self.cells * (wanted_looks - looks).clip(0, 1)
            for reach in reaches:  # each product takes the first axis, and puts its own last
                gains = np.tensordot(gains, reach, (0, 1))
            if gains.max() < LEAST_GAIN:
                break
            best = np.unravel_index(gains.argmax(), gains.shape)
            seen = np.einsum("i,j,k", *(reach[place] for reach, place in zip(reaches, best, strict=True)))
            window = tuple(own[place] for own, place in zip(spans, best, strict=True))
            tiles.append(Tile(window, round(np.average(looks, weights=unsettled * seen))))
            looks += seen
        return tiles

    def _places(self, axis: int) -> tuple[list[slice], np.ndarray]:
        """Where a tile can lie along an axis, and (places, cells): how well it then sees each cell."""
        length, patch, cell = self.shape[axis], self.patch[axis], self.cell[axis]
        spans = [slice(start, start + patch) for start in (*range(0, length - patch, cell), length - patch)]
        centres = (torch.arange(self.cells.shape[axis]) * cell + (cell - 1) / 2).clamp(max=length - 1)
        reaches = []
        for span in spans:
            off_centre = (centres - span.start + 0.5) / patch - 0.5
            reaches.append(fading(centres, span, length, patch) * (1 - OFF_CENTRE_COST * off_centre**2))
        return spans, torch.stack(reaches).numpy()


def _by_finding(variance: np.ndarray, peak: np.ndarray, patch_cells: np.ndarray) -> np.ndarray:
    """A finding is a group of suspect cells that touch. One that is nowhere likely counts for less."""
    findings, _ = ndimage.label(peak > 0, np.ones((3, 3, 3)))
    doubt = np.zeros_like(variance)
    for number, box in enumerate(ndimage.find_objects(findings), start=1):
        is_own = findings[box] == number
        patches = math.prod(np.maximum(1, is_own.shape / patch_cells))
        likelihood = min(1, peak[box][is_own].max() / 0.5)
        own = variance[box][is_own] + 1e-6  # one that is certain throughout still gets its look
        doubt[box][is_own] = patches * likelihood * own / own.sum()
    return doubt


def _pooled(volume: Tensor, cell: Sequence[int], reduce: Callable[[Tensor, int], Tensor]) -> Tensor:
    for axis, step in enumerate(cell):
        padding = [0, 0] * (2 - axis) + [0, -volume.shape[axis] % step]
        volume = reduce(F.pad(volume, padding).unflatten(axis, (-1, step)), axis + 1)
    return volume
