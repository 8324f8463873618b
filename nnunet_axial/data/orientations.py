"""Which way an image's axes point, and turning it to point another way without resampling."""

from dataclasses import replace

import numpy as np
from nibabel.orientations import aff2axcodes, apply_orientation, axcodes2ornt, inv_ornt_aff, ornt_transform

from nnunet_axial.data.images import Image


def orientation_of(affine: np.ndarray) -> str | None:
    """Such as `LPS`: the sides of the patient towards which x, y and z run."""
    codes = aff2axcodes(affine)
    return None if None in codes else "".join(codes)


def same_axis_order(first: str, second: str) -> bool:
    """Whether they differ by flips at most."""
    return np.array_equal(axcodes2ornt(first)[:, 0], axcodes2ornt(second)[:, 0])


def turn_channels(channels: np.ndarray, source: str | None, target: str | None) -> np.ndarray:
    """A view of (channel, x, y, z)."""
    if not source or not target or source == target:
        return channels
    turned = apply_orientation(np.moveaxis(channels, 0, -1), _transform(source, target))
    return np.moveaxis(turned, -1, 0)


def turned(image: Image, target: str | None) -> Image:
    """An image that states no orientation stays as it is."""
    if not image.orientation or not target or image.orientation == target:
        return image
    assert image.affine is not None
    transform = _transform(image.orientation, target)
    x, y, z = (image.spacing[axis] for axis in np.argsort(transform[:, 0]))
    return replace(
        image,
        voxels=turn_channels(image.voxels, image.orientation, target),
        spacing=(x, y, z),
        affine=image.affine @ inv_ornt_aff(transform, image.shape),
        orientation=target,
        geometry=None,
    )


def _transform(source: str, target: str) -> np.ndarray:
    return ornt_transform(axcodes2ornt(source), axcodes2ornt(target))
