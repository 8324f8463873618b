"""`--fast`: look at every tile once, then spend mirrors and folds only where there may be foreground."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from nnunet_axial.inference.tiling import TileLogits, Tiling, View

SUSPECT_PROBABILITY = 0.1
VIEWS_A_TILE = 2  # the budget, on average
VIEWS_A_FURTHER_FOLD = 0.5
SLAB_DEPTH = 8


def predict_fast(tiling: Tiling, probabilities_of: Callable[[Tensor], Tensor]) -> Tensor:
    """Approaches `tiling.predict()`: the tiles and their weights are the same, but each gets fewer views."""
    return tiling.on_device_if_it_fits(partial(_screen, probabilities_of=probabilities_of))


def _screen(tiling: Tiling, probabilities_of: Callable[[Tensor], Tensor]) -> Tensor:
    orders = [_views_in_turn(tiling, number) for number in range(len(tiling.tiles))]
    kept: list[TileLogits] = []

    def first_looks() -> Iterator[TileLogits]:
        for look in tiling.look([views[:1] for views in orders]):
            if not tiling.is_large(len(look.logits)):  # else they would fill the memory, and are run again
                kept.append(look)
            yield look

    counts = _view_counts(tiling, _doubt(tiling.blend(first_looks(), [1] * len(orders)), probabilities_of))
    seen = 1 if kept else 0
    more = [views[seen:count] for views, count in zip(orders, counts, strict=True)]
    return tiling.blend(chain(kept, tiling.look(more)), counts)


def _doubt(logits: Tensor, probabilities_of: Callable[[Tensor], Tensor]) -> Tensor:
    """For each voxel. A doubtful one costs a small region more Dice than a large one."""
    slabs = logits.split(SLAB_DEPTH, dim=1)
    sizes = 1 + sum((probabilities_of(slab) > 0.5).sum((1, 2, 3), keepdim=True) for slab in slabs)
    doubts = []
    for probabilities in map(probabilities_of, slabs):
        variances = probabilities * (1 - probabilities) * (probabilities > SUSPECT_PROBABILITY)
        doubts.append((variances / sizes).sum(0))
    return torch.cat(doubts)


def _view_counts(tiling: Tiling, doubt: Tensor) -> list[int]:
    """Share the budget so that the blend varies least where it is in doubt (Neyman's allocation)."""
    weighted = torch.zeros_like(tiling.total_weight)
    weighted[tiling.unpadded] = doubt
    weighted /= tiling.total_weight.square()
    needs = torch.stack([(weighted[tile] * tiling.weight.square()).sum().sqrt() for tile in tiling.tiles])
    budget = len(needs) * (VIEWS_A_TILE + VIEWS_A_FURTHER_FOLD * (len(tiling.networks) - 1))
    shares = (needs / needs.sum()).nan_to_num()
    return (budget * shares).round().clamp(1, len(tiling.views)).int().tolist()


def _views_in_turn(tiling: Tiling, number: int) -> list[View]:
    """Every view, changing network at each step, from a start that differs between tiles."""
    networks, mirrors = len(tiling.networks), len(tiling.mirrors)
    # A mirror's index has a bit for each axis. Each is followed by its opposite, which cancels its bias.
    every_axis = mirrors - 1
    starts = [(pair ^ number) % mirrors for pair in range(mirrors)]
    order = [mirror for start in starts for mirror in (start, start ^ every_axis)][:mirrors]
    lap = math.lcm(networks, mirrors)
    views = []
    for step in range(len(tiling.views)):
        network = (number + step + step // lap) % networks
        views.append(View(network, tiling.mirrors[order[step % mirrors]]))
    return views
