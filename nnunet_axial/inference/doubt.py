"""Where a first look is unsure, and which few tiles would settle most of that."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from nnunet_axial.inference.findings import LIKELY, Finding, cell_of
from nnunet_axial.inference.tiling import Window
from nnunet_axial.inference.windows import fading

LEAST_SHARE = 0.1  # of a finding, however small
OFF_CENTRE_COST = 0.1  # decides between tiles that both hold a finding


@dataclass(frozen=True)
class Tile:
    window: Window
    earlier_looks: int  # how many tiles before it saw what it is there for


class Doubt:
    """On a grid of cells. That of an output adds up to about 1, and to more where it outgrows a patch."""

    def __init__(self, findings: Sequence[Finding], shape: Sequence[int], patch: Sequence[int]) -> None:
        self.shape, self.patch, self.cell = shape, patch, cell_of(patch)
        self.cells = np.zeros(np.ceil(np.divide(shape, self.cell)).astype(int), np.float32)
        by_output: defaultdict[int, float] = defaultdict(float)
        for finding in findings:
            by_output[finding.output] += finding.variance.sum()
        for finding in findings:
            share = max(finding.variance.sum() / by_output[finding.output], LEAST_SHARE)
            patches = np.maximum(1, np.multiply(finding.is_own.shape, self.cell) / patch).prod()
            amount = share * patches * min(1, finding.peak / LIKELY)
            own = amount * finding.variance / finding.variance.sum()
            around = self.cells[finding.box]
            around[finding.is_own] = np.maximum(around[finding.is_own], own)  # regions may overlap

    def choose_tiles(self, wanted_looks: int, most: int, least_gain: float) -> list[Tile]:
        """One by one, each where it settles most, until every finding has had nearly `wanted_looks`."""
        spans, reaches = zip(*map(self._places, range(3)), strict=True)
        looks = np.zeros_like(self.cells)
        tiles: list[Tile] = []
        while len(tiles) < most:
            gains = unsettled = self.cells * (wanted_looks - looks).clip(0, 1)
            for reach in reaches:  # each product takes the first axis, and puts its own last
                gains = np.tensordot(gains, reach, (0, 1))
            if gains.max() < least_gain:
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
