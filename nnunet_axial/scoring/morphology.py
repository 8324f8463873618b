"""Boxes, dilation and components of 3-D masks."""

from collections.abc import Iterable

import cc3d
import numpy as np
from scipy import ndimage

Box = tuple[slice, ...]


def bounding_box(*volumes: np.ndarray, margin: int = 0) -> Box:
    """The box around every non-zero voxel, grown by `margin` inside the image. One voxel if none is set."""
    footprint = np.any([volume.any(axis=2) for volume in volumes], axis=0)
    if not footprint.any():
        return (slice(0, 1),) * 3

    def span(occupied: np.ndarray) -> slice:
        indices = np.flatnonzero(occupied)
        return slice(max(int(indices[0]) - margin, 0), int(indices[-1]) + 1 + margin)

    first, second = span(footprint.any(axis=1)), span(footprint.any(axis=0))
    return first, second, span(np.any([v[first, second].any(axis=(0, 1)) for v in volumes], axis=0))


class LabelBoxes:
    """Where each value lies in some label maps. One pass finds them all, however many there are."""

    def __init__(self, *maps: np.ndarray) -> None:
        self.boxes = [ndimage.find_objects(labels) for labels in maps]

    def around(self, values: Iterable[int], margin: int = 0) -> Box:
        """One voxel if none of the values occurs."""
        if 0 in (values := list(values)):
            return (slice(None),) * 3
        listed = [boxes[value - 1] for boxes in self.boxes for value in values if value <= len(boxes)]
        found = [box for box in listed if box]
        if not found:
            return (slice(0, 1),) * 3
        starts = np.min([[side.start for side in box] for box in found], axis=0) - margin
        stops = np.max([[side.stop for side in box] for box in found], axis=0) + margin
        return tuple(slice(max(start, 0), stop) for start, stop in zip(starts, stops, strict=True))


def mask_of(labels: np.ndarray, values: tuple[int, ...]) -> np.ndarray:
    """`np.isin`, but several times faster for a handful of values."""
    mask = np.zeros_like(labels, dtype=bool)
    for value in values:
        mask |= labels == value
    return mask


def _widen(mask: np.ndarray, axis: int) -> np.ndarray:
    wider = mask.copy()
    source, target = mask.swapaxes(0, axis), wider.swapaxes(0, axis)
    target[1:] |= source[:-1]
    target[:-1] |= source[1:]
    return wider


def dilate(mask: np.ndarray, times: int) -> np.ndarray:
    """Dilate with the 18-neighbour element: the union of a 3x3 square in each of the three planes."""
    box = bounding_box(mask, margin=times)
    part = mask[box]
    for _ in range(times):
        along_last = _widen(part, 2)
        part = _widen(along_last | _widen(part, 1), 0) | _widen(along_last, 1)
    dilated = np.zeros_like(mask)
    dilated[box] = part
    return dilated


def components(mask: np.ndarray) -> tuple[np.ndarray, int]:
    """26-connected components, numbered from 1 by their first voxel in row-major order, and their count."""
    as_bytes = np.ascontiguousarray(mask).view(np.uint8)  # cc3d's path for booleans fails on some thin arrays
    return cc3d.connected_components(as_bytes, connectivity=26, return_N=True)
