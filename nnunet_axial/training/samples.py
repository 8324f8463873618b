"""The loader's work: choose a case, a place and a warp, and read only the box that they need."""

import math
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from acvl_utils.cropping_and_padding.bounding_boxes import crop_and_pad_nd
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from nnunet_axial.data.labels import count_labels
from nnunet_axial.training.geometry import Warp

OUTSIDE = -1  # nnU-Net's label for what is not part of the scan


class Sample(NamedTuple):
    image: Tensor  # (channels, *box)
    labels: Tensor  # (1, *box); in a cascade the second row is the previous stage's
    matrix: Tensor
    field: Tensor | None
    centre: Tensor | None  # within the box. None: the box is the patch, give or take flips and turns
    squares_intensities: bool
    values: tuple[int, ...]  # the labels in the box, if it is to be interpolated


@dataclass
class Batches(Dataset):
    """Batch number `step` depends on nothing but the seed, so any worker can make it, after a resume too."""

    cases: Any  # an nnU-Net dataset
    patch_size: Sequence[int]
    seed: Sequence[int]
    places_in_batch: range  # this process's part of the whole batch
    foreground_share: float
    annotated_key: tuple[int, ...] | None  # with an ignore label: where nnU-Net lists the labelled voxels
    draw_warp: Callable[[np.random.Generator], Warp] | None = None
    every_slice: bool = False  # go through all slices in turn, instead of drawing cases

    @cached_property
    def slice_ends(self) -> list[int]:
        return list(accumulate(self.cases.load_case(name)[0].shape[1] for name in self.cases.identifiers))

    @property
    def steps_per_pass(self) -> int:
        return math.ceil(self.slice_ends[-1] / self.places_in_batch.stop)

    def __getitem__(self, step: int) -> list[Sample]:
        first = step * self.places_in_batch.stop
        places = enumerate(self.places_in_batch)
        return [self._sample(first + place, self._wants_foreground(step, index)) for index, place in places]

    def _wants_foreground(self, step: int, index: int) -> bool:
        """The end of each batch, as in nnU-Net; where that rounds to nothing, of every few batches."""
        size, share = len(self.places_in_batch), self.foreground_share
        if (free := round(size * (1 - share))) < size or self.places_in_batch.stop > 1:
            return index >= free
        return math.ceil((step + 1) * share) > math.ceil(step * share)

    def _sample(self, number: int, wants_foreground: bool) -> Sample:
        random = np.random.default_rng([*self.seed, 0, number])
        case, depth = (
            self._slice(number) if self.every_slice else (random.integers(len(self.cases.identifiers)), None)
        )
        image, labels, previous, properties = self.cases.load_case(self.cases.identifiers[case])
        voxel = None
        if depth is None:
            voxel = self._voxel(random, properties["class_locations"], wants_foreground)
        elif wants_foreground and np.greater(image.shape[-2:], self.patch_size).any():
            voxel = self._voxel_in_slice(random, labels[0, depth])
        warp = self.draw_warp(random) if self.draw_warp else Warp(np.eye(len(self.patch_size)))
        axes = len(self.patch_size)
        extent = (
            np.abs(warp.matrix).astype(int) @ self.patch_size
            if warp.keeps_voxels
            else np.array(self.patch_size)
        )
        shape = np.array(image.shape[-axes:])

        # As in nnU-Net: inside the scan if it fits, else centred. A chosen voxel overrules the far edge.
        first = np.minimum((shape - extent) // 2, 0)
        if voxel is None:
            lower = random.integers(first, np.maximum(shape - extent, first), endpoint=True)
        else:
            lower = np.maximum(first, voxel[-axes:] - extent // 2)
        upper, centre = lower + extent, None
        if not warp.keeps_voxels:
            centre, reach = lower + (extent - 1) / 2, warp.reach(self.patch_size)
            lower = np.clip(np.floor(centre - reach), 0, shape - 1).astype(int)
            upper = np.clip(np.ceil(centre + reach) + 1, 1, shape).astype(int)

        box = np.stack([lower, upper], 1).tolist()
        if axes == 2:
            if depth is None:
                depth = random.integers(image.shape[1]) if voxel is None else voxel[0]
            box = [[int(depth), int(depth) + 1], *box]

        def read(array: Any, outside: int) -> Tensor:
            return torch.from_numpy(crop_and_pad_nd(array, box, outside)).reshape(-1, *(upper - lower))

        rows = [read(labels, OUTSIDE)] + ([] if previous is None else [read(previous, 0).to(torch.int16)])
        label_rows = torch.cat(rows)
        return Sample(
            read(image, 0).float(),
            label_rows,
            torch.tensor(warp.matrix, dtype=torch.float32),
            None if warp.field is None else torch.from_numpy(warp.field),
            None if centre is None else torch.tensor(centre - lower, dtype=torch.float32),
            warp.squares_intensities,
            () if centre is None else _values_in(label_rows),
        )

    def _slice(self, number: int) -> tuple[int, int]:
        lap, place = divmod(number, self.slice_ends[-1])
        chosen = np.random.default_rng([*self.seed, 1, lap]).permutation(self.slice_ends[-1])[place]
        case = int(np.searchsorted(self.slice_ends, chosen, side="right"))
        return case, int(chosen - (self.slice_ends[case - 1] if case else 0))

    def _voxel_in_slice(self, random: np.random.Generator, labels: np.ndarray) -> np.ndarray | None:
        """Of a random class. nnU-Net's list of locations is a sample of the volume, and may skip a slice."""
        values = [
            value for value in count_labels(labels[labels > 0]) if value in (self.annotated_key or [value])
        ]
        if not values:
            return None
        voxels = np.argwhere(labels == random.choice(values))
        return voxels[random.integers(len(voxels))]

    def _voxel(
        self, random: np.random.Generator, locations: dict, wants_foreground: bool
    ) -> np.ndarray | None:
        """A voxel that the patch must hold: of a random class, or else any that is labelled."""
        present = [key for key, voxels in locations.items() if len(voxels)]
        classes = [key for key in present if not (isinstance(key, tuple) and key == self.annotated_key)]
        if not (wants_foreground and classes):
            classes = [key for key in present if isinstance(key, tuple) and key == self.annotated_key]
        if not classes:
            return None
        voxels = locations[classes[random.integers(len(classes))]]
        return voxels[random.integers(len(voxels))][1:]


def _values_in(labels: Tensor) -> tuple[int, ...]:
    """Found here, because a GPU would have to be waited for. The background is always among them."""
    array = labels.numpy()
    return (0, *count_labels(array[array > 0]))


def load_batches(
    batches: Batches, steps: Iterable[int], workers: int, pinned: bool
) -> Generator[list[Sample], None, None]:
    """Closing the generator stops the workers."""
    yield from DataLoader(
        batches,
        batch_size=None,
        sampler=steps,
        num_workers=workers,
        pin_memory=pinned,
        generator=torch.Generator(),
    )
