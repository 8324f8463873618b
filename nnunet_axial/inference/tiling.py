"""Sliding-window prediction over any callables, with nnU-Net's tiles, mirrors and blending."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, groupby, product
from operator import attrgetter

import torch
from nnunetv2.inference.sliding_window_prediction import compute_steps_for_sliding_window
from torch import Tensor
from torch.nn import functional as F

from nnunet_axial.errors import InputError
from nnunet_axial.inference.devices import free_bytes, is_out_of_memory

Network = Callable[[Tensor], Tensor]
Tile = tuple[slice, ...]

CPU_BATCH_VOXELS = 2**18  # larger batches only fall out of the cache
GPU_BATCH_VOXELS = 2**21  # enough to fill a card
GPU_BYTES_PER_VOXEL = 1_000  # a generous guess; a batch that does not fit is halved
OUTPUTS_AT_ONCE = 8
MOST_FLOAT32_LOGITS = 2**27  # more are blended in float16, as nnU-Net blends all


@dataclass(frozen=True, order=True)
class View:
    """One way of looking at a tile: through this network, mirrored along these axes."""

    network: int
    mirror: tuple[int, ...]


@dataclass(frozen=True, order=True)
class Pass:
    network: int
    tile: int
    mirror: tuple[int, ...]


@dataclass(frozen=True)
class TileLogits:
    tile: int
    logits: Tensor  # the sum over some of its views


class Tiling:
    """The tiles of a (channels, depth, height, width) volume. A 2D patch is one slice deep."""

    def __init__(
        self,
        volume: Tensor,
        networks: Sequence[Network],
        patch_size: Sequence[int],
        mirror_axes: Sequence[int],
        device: torch.device,
    ) -> None:
        self.networks, self.device, self.is_2d = networks, device, len(patch_size) == 2
        patch = (1, *patch_size)[-3:]
        self.volume, self.unpadded = _padded(volume, patch)
        self.tiles = _tiles(self.volume.shape[1:], patch_size)
        axes = [axis - len(patch_size) for axis in mirror_axes]
        self.mirrors = [tuple(compress(axes, flips)) for flips in product((0, 1), repeat=len(axes))]
        self.views = [View(*view) for view in product(range(len(networks)), self.mirrors)]
        self.weight = _gaussian(patch)
        self.batch_size = _batch_size(device, math.prod(patch))

    def on_device_if_it_fits(self, work: Callable[["Tiling"], Tensor]) -> Tensor:
        """The volume and its blend stay on the device, unless they leave no room for one tile's pass."""
        volume = self.volume
        for home in dict.fromkeys((self.device, torch.device("cpu"))):
            try:
                self._settle(volume, home)
                return work(self)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            self.volume = self.total_weight = volume  # frees the device's copies
            torch.cuda.empty_cache()
        raise InputError(
            f"the memory of {self.device} ran out even for one tile. Free some, or pass --device cpu."
        )

    def _settle(self, volume: Tensor, home: torch.device) -> None:
        self.volume, self.weight = volume.to(home), self.weight.to(home)
        self.total_weight = self.volume.new_zeros(volume.shape[1:])
        for tile in self.tiles:
            self.total_weight[tile] += self.weight

    def is_large(self, outputs: int) -> bool:
        return outputs * self.total_weight.numel() > MOST_FLOAT32_LOGITS

    def predict(self) -> Tensor:
        """From every view of every tile."""
        return self.on_device_if_it_fits(Tiling._blend_every_view)

    def _blend_every_view(self) -> Tensor:
        return self.blend(self.look([self.views] * len(self.tiles)), [len(self.views)] * len(self.tiles))

    def look(self, views: Sequence[Sequence[View]]) -> Iterator[TileLogits]:
        """Run the views that are listed for each tile."""
        passes = sorted(
            Pass(view.network, tile, view.mirror) for tile, own in enumerate(views) for view in own
        )
        for network, of_network in groupby(passes, key=attrgetter("network")):
            yield from self._run(self.networks[network], list(of_network))

    def blend(self, sums: Iterable[TileLogits], view_counts: Sequence[int]) -> Tensor:
        """Logits (outputs, depth, height, width), from what `look` yields."""
        blended = torch.empty(0)
        for each in sums:
            if not blended.numel():
                dtype = torch.float16 if self.is_large(len(each.logits)) else torch.float32
                blended = self.volume.new_zeros(len(each.logits), *self.total_weight.shape, dtype=dtype)
            tile = self.tiles[each.tile]
            # Shares that add up to 1, because a tile's own weights would underflow float16 in its corners.
            share = self.weight / self.total_weight[tile] / view_counts[each.tile]
            # On a CPU, a few outputs at a time: PyTorch converts between types by copying.
            step = OUTPUTS_AT_ONCE if blended.is_cpu else len(blended)
            for outputs, logits in zip(blended[:, *tile].split(step), each.logits.split(step), strict=True):
                outputs.addcmul_(logits, share)
            del each, logits  # or they would still be held during the next pass
        return blended[:, *self.unpadded]

    def _run(self, network: Network, passes: list[Pass]) -> Iterator[TileLogits]:
        """One sum for each tile, as soon as its last pass is done."""
        sums: dict[int, Tensor] = {}
        done = 0
        while done < len(passes):
            batch = passes[done : done + self.batch_size]
            try:
                outputs = self._run_batch(network, batch)
            except RuntimeError as error:
                if len(batch) == 1 or not is_out_of_memory(error):
                    raise
                self.batch_size = len(batch) // 2
                continue
            _add_unmirrored(outputs, batch, sums)
            del outputs
            done += len(batch)
            upcoming = passes[done].tile if done < len(passes) else None
            for tile in [tile for tile in sums if tile != upcoming]:
                yield TileLogits(tile, sums.pop(tile).to(self.volume.device))

    def _run_batch(self, network: Network, batch: list[Pass]) -> Tensor:
        tiles = {each.tile: self.volume[:, *self.tiles[each.tile]] for each in batch}
        tiles = {number: tile.to(self.device) for number, tile in tiles.items()}
        inputs = torch.stack([_mirrored(tiles[each.tile], each.mirror) for each in batch])
        return network(inputs[:, :, 0])[:, :, None] if self.is_2d else network(inputs)


def _mirrored(tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
    return tensor.flip(axes) if axes else tensor


def _add_unmirrored(outputs: Tensor, batch: list[Pass], sums: dict[int, Tensor]) -> None:
    for each, output in zip(batch, outputs, strict=True):
        logits = _mirrored(output, each.mirror)
        sums[each.tile] = sums[each.tile].add_(logits) if each.tile in sums else logits.float()


def _padded(volume: Tensor, patch: Sequence[int]) -> tuple[Tensor, Tile]:
    """At least as large as a patch, and where in that the volume lies."""
    padding: list[int] = []
    inside = []
    for length, least in zip(volume.shape[1:], patch, strict=True):
        missing = max(0, least - length)
        before = missing // 2
        padding = [before, missing - before, *padding]  # PyTorch takes the last axis first
        inside.append(slice(before, before + length))
    return (F.pad(volume, padding) if any(padding) else volume), tuple(inside)


def _tiles(shape: Sequence[int], patch_size: Sequence[int]) -> list[Tile]:
    starts = compute_steps_for_sliding_window(shape[-len(patch_size) :], patch_size, 0.5)
    spans = [
        [slice(start, start + length) for start in axis]
        for axis, length in zip(starts, patch_size, strict=True)
    ]
    if len(patch_size) == 2:
        spans.insert(0, [slice(depth, depth + 1) for depth in range(shape[0])])
    return list(product(*spans))


def _gaussian(patch: Iterable[int]) -> Tensor:
    weight = torch.ones(())
    for length in patch:
        deviations = (torch.arange(length) - length // 2) / (length / 8)
        weight = weight[..., None] * torch.exp(-0.5 * deviations**2)
    return weight


def _batch_size(device: torch.device, patch_voxels: int) -> int:
    if device.type != "cuda":
        return max(1, CPU_BATCH_VOXELS // patch_voxels)
    fitting = min(free_bytes(device) // GPU_BYTES_PER_VOXEL, GPU_BATCH_VOXELS) // patch_voxels
    return 2 ** max(0, fitting.bit_length() - 1)  # few sizes, because cuDNN tunes itself anew for each
