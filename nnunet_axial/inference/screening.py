"""`--fast`: see each voxel once, in large windows, then lay mirrored tiles where that look left doubt."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import chain, product

import torch
from torch import Tensor

from nnunet_axial.inference.doubt import Doubt
from nnunet_axial.inference.findings import Probabilities, findings_in
from nnunet_axial.inference.lesions import keeping_lesions
from nnunet_axial.inference.tiling import Look, Mirror, Tiling, Window
from nnunet_axial.inference.windows import covering, fading, window_size

FIRST_LOOK_WEIGHT = 0.5  # against a tile's: the networks did not train on windows so large
# The doubt that a tile must settle is this, over the number of nnU-Net's: in a large volume one costs little.
TILE_PRICE, FEWEST_TILES = 3, 8


def predict_fast(
    tiling: Tiling, probabilities_of: Probabilities, size_steps: Sequence[int] | None = None
) -> Tensor:
    """It never runs more voxels than nnU-Net's tiles do without mirroring.

    The networks take any size that is a multiple of `size_steps`, and without them only their patch.
    """
    sizes = [tiling.patch]
    if size_steps:
        sizes.insert(0, window_size(tiling.shape, tiling.patch, (1, *size_steps)[-3:]))
    return tiling.on_device_if_it_fits(*(partial(_screen, size, probabilities_of) for size in sizes))


def _screen(size: Sequence[int], probabilities_of: Probabilities, tiling: Tiling) -> None:
    folds, mirrors = len(tiling.networks), _in_opposite_pairs(tiling.mirrors)

    def look(turn: int, window: Window) -> Look:
        return Look(turn % folds, window, [mirrors[turn % len(mirrors)]])

    windows = covering(tiling.shape, size, tiling.patch)
    first_looks = [look(turn, window) for turn, window in product(range(folds), windows)]
    tiling.add(first_looks, lambda window: FIRST_LOOK_WEIGHT * _weight(tiling, window))

    spent = len(first_looks) * math.prod(size) / math.prod(tiling.patch)
    affordable = math.floor(folds * len(tiling.tiles) - spent)
    if affordable < 1:
        return
    findings = findings_in(tiling.logits, probabilities_of, tiling.patch)
    least_gain = TILE_PRICE / max(len(tiling.tiles), FEWEST_TILES)
    doubt = Doubt(findings, tiling.shape, tiling.patch)
    tiles = doubt.choose_tiles(math.ceil(folds / 2), affordable, least_gain)
    further_looks = [look(folds + tile.earlier_looks, tile.window) for tile in tiles]
    with keeping_lesions(findings, tiling.logits, probabilities_of, tiling.patch):
        tiling.add(further_looks, partial(_weight, tiling))


def _weight(tiling: Tiling, window: Window) -> Tensor:
    device = tiling.volume.device
    weight = torch.ones((), device=device)
    for span, length, patch in zip(window, tiling.shape, tiling.patch, strict=True):
        voxels = torch.arange(span.start, span.stop, device=device)
        weight = weight[..., None] * fading(voxels, span, length, patch)
    return weight


def _in_opposite_pairs(mirrors: Sequence[Mirror]) -> list[Mirror]:
    """A mirror's opposite cancels its bias best."""
    pairs = zip(mirrors, reversed(mirrors), strict=True)
    return list(dict.fromkeys(chain.from_iterable(pairs)))
