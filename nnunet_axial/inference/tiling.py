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
Window = tuple[slice, ...]
Mirror = tuple[int, ...]

TILE_STEP, TILE_DEVIATION = (
    0.5,
    1 / 8,
)  # nnU-Net's, in patches: between tiles, and of a tile's Gaussian weight
CPU_BATCH_VOXELS = 2**18  # larger batches only fall out of the cache
GPU_BATCH_VOXELS = 2**21  # enough to fill a card
GPU_BYTES_PER_VOXEL = 1_000  # a generous guess; a batch that does not fit is halved
OUTPUTS_AT_ONCE = 8
MOST_FLOAT32_LOGITS = 2**27  # more are blended in float16, as nnU-Net blends all


@dataclass(frozen=True)
class Look:
    """One network's look at one window of the volume, mirrored along each of these sets of axes."""

    network: int
    window: Window
    mirrors: Sequence[Mirror]


@dataclass(frozen=True)
class _Pass:
    look: Look
    mirror: Mirror
    ends_look: bool


class Tiling:
    """Blends looks at a (channels, depth, height, width) volume. A 2D patch is one slice deep."""

    def __init__(
        self,
        volume: Tensor,
        networks: Sequence[Network],
        patch_size: Sequence[int],
        mirror_axes: Sequence[int],
        device: torch.device,
        batch_voxels: int | None = None,
    ) -> None:
        self.networks, self.device, self.is_2d = networks, device, len(patch_size) == 2
        self.patch = (1, *patch_size)[-3:]
        self.volume, self.unpadded = _padded(volume, self.patch)
        self.shape = tuple(self.volume.shape[1:])
        self.tiles = tiles_in(self.shape, patch_size)
        axes = [axis - len(patch_size) for axis in mirror_axes]
        self.mirrors = [tuple(compress(axes, flips)) for flips in product((0, 1), repeat=len(axes))]
        self.logits = self.total_weight = torch.empty(0)  # the weighted mean so far, and its weight
        self._batch_voxels = batch_voxels or _batch_voxels(device)

    def predict(self) -> Tensor:
        """Logits (outputs, depth, height, width), from every network and mirror on nnU-Net's tiles."""
        return self.on_device_if_it_fits(Tiling._add_every_tile)

    def _add_every_tile(self) -> None:
        weight = _gaussian(self.patch).to(self.volume.device)
        pairs = product(range(len(self.networks)), self.tiles)
        self.add([Look(network, tile, self.mirrors) for network, tile in pairs], lambda _: weight)

    def on_device_if_it_fits(self, *attempts: Callable[["Tiling"], None]) -> Tensor:
        """The logits that the first of the attempts to fit in memory adds.

        The volume and its blend stay on the device, unless they leave no room for one window's pass.
        """
        volume = self.volume
        for home, attempt in product(dict.fromkeys((self.device, torch.device("cpu"))), attempts):
            try:
                self._settle(volume, home)
                attempt(self)
                return self.logits[:, *self.unpadded]
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            self.volume = self.logits = self.total_weight = volume  # frees the device's copies
            torch.cuda.empty_cache()
        raise InputError(
            f"the memory of {self.device} ran out even for one tile. Free some, or pass --device cpu."
        )

    def _settle(self, volume: Tensor, home: torch.device) -> None:
        self.volume = volume.to(home)
        self.logits, self.total_weight = torch.empty(0), self.volume.new_zeros(volume.shape[1:])

    def add(self, looks: Sequence[Look], weight_of: Callable[[Window], Tensor]) -> None:
        """Run looks of one size, and blend in the mean of each one's mirrors."""
        for network, own in groupby(sorted(looks, key=attrgetter("network")), key=attrgetter("network")):
            for window, logits in self._run(self.networks[network], list(own)):
                inside = self._inside(window)
                within = (
                    slice(cut.start - span.start, cut.stop - span.start)
                    for cut, span in zip(inside, window, strict=True)
                )
                self._blend(inside, logits[:, *within], weight_of(inside))
                del logits  # or they would still be held during the next pass

    def _blend(self, window: Window, logits: Tensor, weight: Tensor) -> None:
        """As a running mean, because a sum of a tile's own weights would underflow float16 in its corners."""
        if not self.logits.numel():
            is_large = len(logits) * self.total_weight.numel() > MOST_FLOAT32_LOGITS
            dtype = torch.float16 if is_large else torch.float32
            self.logits = self.volume.new_zeros(len(logits), *self.total_weight.shape, dtype=dtype)
        share = (weight / self.total_weight[window].add_(weight)).to(self.logits.dtype)
        # On a CPU, a few outputs at a time: PyTorch converts between types by copying.
        step = OUTPUTS_AT_ONCE if self.logits.is_cpu else len(logits)
        for mean, new in zip(self.logits[:, *window].split(step), logits.split(step), strict=True):
            mean.lerp_(new.to(mean.dtype), share)

    def _run(self, network: Network, looks: list[Look]) -> Iterator[tuple[Window, Tensor]]:
        """The mean over each look's mirrors, as soon as its last pass is done."""
        passes = [
            _Pass(look, mirror, mirror == look.mirrors[-1]) for look in looks for mirror in look.mirrors
        ]
        voxels = math.prod(span.stop - span.start for span in looks[0].window)
        total: Tensor | None = None
        done = 0
        while done < len(passes):
            batch = passes[done : done + self._batch_size(voxels)]
            try:
                outputs = list(self._run_batch(network, batch))
            except RuntimeError as error:
                if len(batch) == 1 or not is_out_of_memory(error):
                    raise
                self._batch_voxels = len(batch) // 2 * voxels
                continue
            for each in batch:
                logits = _mirrored(outputs.pop(0), each.mirror)
                if len(each.look.mirrors) > 1:
                    total = logits.float() if total is None else total.add_(logits)
                    logits = total.div_(len(each.look.mirrors)) if each.ends_look else total
                if each.ends_look:
                    yield each.look.window, logits.to(self.volume.device)
                    total = None
                del logits
            done += len(batch)

    def _batch_size(self, voxels: int) -> int:
        fitting = max(1, self._batch_voxels // voxels)
        # Few sizes on a GPU, because cuDNN tunes itself anew for each.
        return 2 ** (fitting.bit_length() - 1) if self.device.type == "cuda" else fitting

    def _run_batch(self, network: Network, batch: list[_Pass]) -> Tensor:
        windows = (self._cut_out(each.look.window).to(self.device) for each in batch)
        inputs = torch.stack([_mirrored(one, each.mirror) for one, each in zip(windows, batch, strict=True)])
        return network(inputs[:, :, 0])[:, :, None] if self.is_2d else network(inputs)

    def _cut_out(self, window: Window) -> Tensor:
        """With zeros where it reaches beyond the volume."""
        inside = self._inside(window)
        margins = [
            (cut.start - span.start, span.stop - cut.stop) for cut, span in zip(inside, window, strict=True)
        ]
        padding = [margin for pair in reversed(margins) for margin in pair]
        return F.pad(self.volume[:, *inside], padding) if any(padding) else self.volume[:, *inside]

    def _inside(self, window: Window) -> Window:
        axes = zip(window, self.shape, strict=True)
        return tuple(slice(max(span.start, 0), min(span.stop, length)) for span, length in axes)


def _mirrored(tensor: Tensor, axes: Mirror) -> Tensor:
    return tensor.flip(axes) if axes else tensor


def _padded(volume: Tensor, patch: Sequence[int]) -> tuple[Tensor, Window]:
    """At least as large as a patch, and where in that the volume lies."""
    padding: list[int] = []
    inside = []
    for length, least in zip(volume.shape[1:], patch, strict=True):
        missing = max(0, least - length)
        before = missing // 2
        padding = [before, missing - before, *padding]  # PyTorch takes the last axis first
        inside.append(slice(before, before + length))
    return (F.pad(volume, padding) if any(padding) else volume), tuple(inside)


def tiles_in(shape: Sequence[int], patch_size: Sequence[int]) -> list[Window]:
    """nnU-Net's."""
    padded = list(map(max, shape[-len(patch_size) :], patch_size))
    starts = compute_steps_for_sliding_window(padded, patch_size, TILE_STEP)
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
        deviations = (torch.arange(length) - length // 2) / (length * TILE_DEVIATION)
        weight = weight[..., None] * torch.exp(-0.5 * deviations**2)
    return weight


def _batch_voxels(device: torch.device) -> int:
    if device.type != "cuda":
        return CPU_BATCH_VOXELS
    return min(free_bytes(device) // GPU_BYTES_PER_VOXEL, GPU_BATCH_VOXELS)
