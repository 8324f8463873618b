"""Images and label files in any format that nnU-Net reads."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nnunet_axial.data import headers, nifti
from nnunet_axial.data.descriptions import Description
from nnunet_axial.data.images import Image, grid_mismatches
from nnunet_axial.data.labels import as_labels
from nnunet_axial.data.sources import ITK_ENDINGS, NIFTI_ENDING, ending_of
from nnunet_axial.errors import InputError

if TYPE_CHECKING:
    from nnunet_axial.data.readers import Reader


@dataclass(frozen=True)
class Formats:
    """NIfTI goes through our own reader, since SimpleITK takes half a file and nibabel ignores the unit."""

    description: Description | None
    _readers: dict[str, "Reader"] = field(default_factory=dict)

    def _reader(self, path: Path) -> "Reader":
        from nnunet_axial.data.readers import Reader  # its libraries take a second to import

        if (ending := ending_of(path)) not in self._readers:
            self._readers[ending] = Reader.chosen_for(self.description, path)
        return self._readers[ending]

    def read(self, paths: Sequence[Path], channels: int) -> Image:
        """The channels of all the files, once each is whole and all lie on one grid."""
        images = [self._read_file(path, is_stack=len(paths) == 1 < channels) for path in paths]
        if mismatches := grid_mismatches(images):
            raise InputError(" ".join(mismatches))
        stacked = np.concatenate([image.voxels.transpose(0, 3, 2, 1) for image in images], dtype=np.float32)
        return replace(images[0], voxels=stacked.transpose(0, 3, 2, 1))

    def _read_file(self, path: Path, is_stack: bool) -> Image:
        if not NIFTI_ENDING.search(path.name):
            return self._reader(path).read(path)
        if is_stack and len(nifti.read_header(path).get_data_shape()) == 4:
            stack = nifti.read_volume(path, dimensions=4)
            return stack.as_image(np.moveaxis(stack.voxels, -1, 0))
        return nifti.read_volume(path).as_image()

    def read_labels(self, path: Path, needs_spacing: bool) -> Image:
        if NIFTI_ENDING.search(path.name):
            return nifti.read_labels(path, needs_spacing=needs_spacing).as_image()
        image = self._reader(path).read(path, is_labels=True)
        if len(image.voxels) > 1:
            raise InputError(f"{path} has {len(image.voxels)} channels, but a label file has one.")
        return replace(image, voxels=as_labels(image.voxels, path))

    def write_labels(self, path: Path, labels: np.ndarray, like: Image) -> None:
        is_from_nifti = NIFTI_ENDING.search(like.path.name)
        if is_from_nifti and NIFTI_ENDING.search(path.name):
            nifti.write_labels(path, labels, like.geometry)
        else:
            self._reader(path if is_from_nifti else like.path).write_labels(path, labels, like)


def stored_orientation(path: Path) -> str | None:
    """From the header alone. None if it states none, or cannot be read."""
    if ending_of(path) in ITK_ENDINGS:
        from nnunet_axial.data.readers import itk_orientation

        return itk_orientation(path)
    try:
        return headers.orientation(nifti.read_header(path)) if NIFTI_ENDING.search(path.name) else None
    except InputError:
        return None
