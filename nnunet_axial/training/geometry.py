"""Where a training patch comes from: one random map from its voxels to the scan's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

from nnunet_axial.recipes.settings import Augmentation

AABTS_PROBABILITY = 0.3
NNUNET_PROBABILITY = 0.2


@dataclass(frozen=True)
class Warp:
    """The patch voxel at `p` from its centre is read at `matrix @ p + field(p)` from the source's."""

    matrix: np.ndarray
    field: np.ndarray | None = None  # (axes, *coarse grid), in voxels; it spans the patch corner to corner
    squares_intensities: bool = False  # drawn here because LGMSU-Net does this instead of a warp

    @property
    def keeps_voxels(self) -> bool:
        """Flips and quarter turns need no interpolation."""
        return self.field is None and bool(np.isin(self.matrix, (-1, 0, 1)).all())

    def reach(self, patch_size: Sequence[int]) -> np.ndarray:
        """How far from the centre, along each axis of the scan, the patch's corners can land."""
        bulge = 0 if self.field is None else np.abs(self.field).reshape(len(self.field), -1).max(1)
        return np.abs(self.matrix) @ ((np.array(patch_size) - 1) / 2) + bulge


@dataclass(frozen=True)
class WarpDrawer:
    augmentation: Augmentation
    patch_size: Sequence[int]
    rotation_range: tuple[float, float]
    in_plane_only: bool  # nnU-Net's choice for 3D patches with thick slices
    mirror_axes: Sequence[int] = (0, 1, 2)

    def __call__(self, random: np.random.Generator) -> Warp:
        if self.augmentation == "lgmsu":
            return self._one_of_three(random)
        axes = len(self.patch_size)
        warped = 2 if self.in_plane_only else axes
        probability = {"aabts": AABTS_PROBABILITY, "nnunet": NNUNET_PROBABILITY, "none": 0}[self.augmentation]
        rotates, scales, deforms = random.random(3) < probability
        matrix, field = np.eye(axes), None
        if rotates:
            matrix[-warped:, -warped:] = rotation(random.uniform(*self.rotation_range, 3), warped)
        if scales:
            is_papers = self.augmentation == "aabts"
            matrix[:, -warped:] *= (
                random.uniform(0.65, 1.6, warped) if is_papers else random.uniform(0.7, 1.4)
            )
        if deforms and self.augmentation == "aabts":
            # The paper gives no strength. This is nnU-Net v1's, on which it builds.
            strength = random.uniform(0, 900 if axes == 3 else 200)
            field = elastic_field(random, self.patch_size, random.uniform(9, 13), strength)
            field[: axes - warped] = 0
        return Warp(matrix * self._flips(random), field)

    @property
    def _may_mirror(self) -> np.ndarray:
        return np.isin(range(len(self.patch_size)), self.mirror_axes)

    def _flips(self, random: np.random.Generator) -> np.ndarray:
        return np.where(self._may_mirror, random.choice((-1, 1), len(self.patch_size)), 1)

    def _one_of_three(self, random: np.random.Generator) -> Warp:
        matrix = np.eye(len(self.patch_size))
        match random.integers(3):
            case 0:
                swapped = random.permutation(matrix[-2:])
                if self._may_mirror[-2:].all():  # swapping two axes mirrors too
                    matrix[-2:] = swapped
                return Warp(matrix * self._flips(random))
            case 1:
                return Warp(matrix, elastic_field(random, self.patch_size, sigma=3, alpha=15))
        return Warp(matrix, squares_intensities=True)


def rotation(angles: np.ndarray, axes: int) -> np.ndarray:
    """About the three axes in turn; in 2D, by the last angle."""
    return Rotation.from_euler("xyz", angles if axes == 3 else (0, 0, angles[-1])).as_matrix()[:axes, :axes]


def elastic_field(
    random: np.random.Generator, patch_size: Sequence[int], sigma: float, alpha: float
) -> np.ndarray:
    """Uniform noise, smoothed by `sigma` and scaled by `alpha`, on a grid no finer than it needs."""
    step, axes = max(1, int(sigma / 2)), len(patch_size)
    noise = random.uniform(-1, 1, (axes, *(max(2, length // step) for length in patch_size)))
    smooth = gaussian_filter(noise, (0, *[sigma / step] * axes), mode="constant")
    return (smooth * alpha / step ** (axes / 2)).astype(np.float32)
