"""An image in memory, whatever file it came from, and whether two lie on one grid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np

Spacing = tuple[float, float, float]
Unit = Literal["mm", "px"]

MAX_VOXELS = 2**30  # four whole-body CTs
GEOMETRY_TOLERANCE_MM = 1e-3
FLAT_DEPTH = 999  # nnU-Net gives a 2D image a depth of this many of its pixels


@dataclass(frozen=True)
class Image:
    """A 2D image is one voxel deep, and that voxel's size is 1, so that products of sizes are areas."""

    voxels: np.ndarray  # (channel, x, y, z): a transposed view of nnU-Net's array
    spacing: Spacing
    unit: Unit = "mm"
    is_2d: bool = False
    affine: np.ndarray | None = None  # from voxels to RAS
    geometry: Any = None  # whatever its writer needs
    path: Path = Path()
    orientation: str | None = None  # such as LPS, if its file states one
    mm_per_stored_unit: float = 1.0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.voxels.shape[1:]

    @property
    def voxel_size(self) -> float:
        return math.prod(self.spacing)

    @property
    def size_unit(self) -> str:
        """Of `voxel_size`."""
        if self.unit == "px":
            return "px"
        return "mm²" if self.is_2d else "mm³"


class Grid(Protocol):
    @property
    def path(self) -> Path: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def spacing(self) -> Spacing: ...
    @property
    def affine(self) -> np.ndarray | None: ...


def describe_shape(shape: Sequence[float]) -> str:
    return "x".join(f"{length:g}" for length in shape)


def shape_mismatch(image: Grid, reference: Grid) -> str | None:
    if image.shape == reference.shape:
        return None
    ours, theirs = describe_shape(image.shape), describe_shape(reference.shape)
    return f"{image.path} has shape {ours}, but {reference.path.name} has {theirs}."


def affine_mismatch(image: Grid, reference: Grid) -> str | None:
    if image.affine is None or reference.affine is None:
        return None
    if np.allclose(image.affine, reference.affine, rtol=1e-6, atol=GEOMETRY_TOLERANCE_MM):
        return None
    ours, theirs = _rounded(image.affine), _rounded(reference.affine)
    return f"{image.path} has the affine {ours}, but {reference.path.name} has {theirs}."


def _rounded(affine: np.ndarray) -> list[list[float]]:
    return (affine[:3].round(3) + 0.0).tolist()  # adding 0 turns -0.0 into 0.0


def grid_mismatches(images: Sequence[Grid]) -> list[str]:
    """What keeps these images from lying on one grid. The odd one out gets the blame."""

    def against(reference: Grid) -> list[str]:
        found = (shape_mismatch(each, reference) or affine_mismatch(each, reference) for each in images)
        return [message for message in found if message]

    if not images or not against(images[0]):
        return []
    return min((against(image) for image in images), key=len)
