"""nnU-Net's readers and writers, with the checks that they leave out."""

import io
import math
from collections.abc import Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK
from nnunetv2.imageio.reader_writer_registry import (
    determine_reader_writer_from_dataset_json,
    recursive_find_reader_writer_by_name,
)

from nnunet_axial.data.descriptions import Description
from nnunet_axial.data.images import FLAT_DEPTH, MAX_VOXELS, Image, describe_shape, grid_mismatches
from nnunet_axial.data.labels import as_labels
from nnunet_axial.data.nifti import read_volume
from nnunet_axial.data.sources import NIFTI_ENDING, ending_of, split_channel
from nnunet_axial.errors import InputError

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])


@dataclass(frozen=True)
class Reader:
    kind: Any  # one of nnU-Net's reader and writer classes

    @classmethod
    def chosen_for(cls, description: Description | None, example: Path) -> "Reader":
        """The one that the plans name, or else the one that nnU-Net's planner would choose."""
        if description and (name := description.plans.get("image_reader_writer")):
            try:
                return cls(recursive_find_reader_writer_by_name(name))
            except RuntimeError as error:
                raise InputError(f"The plans beside {description.path} need the reader {name}.") from error
        content = dict(description.content if description else {}) | {"file_ending": ending_of(example)}
        # Only its content tells whether a .tif is a picture or a stack.
        sample = str(example) if content["file_ending"] == ".tif" else None
        try:
            with redirect_stderr(io.StringIO()):  # the traceback of each reader that it tries in vain
                return cls(determine_reader_writer_from_dataset_json(content, sample, verbose=False))
        except RuntimeError as error:
            raise InputError(f"{example} cannot be read by any of nnU-Net's readers.") from error

    def read(self, paths: Sequence[Path]) -> Image:
        """The channels of all the files, once each is whole and all lie on one grid."""
        images = [self._read_file(path) for path in paths]
        if mismatches := grid_mismatches(images):
            raise InputError(" ".join(mismatches))
        if len(images) == 1:
            return images[0]
        stacked = np.concatenate([image.voxels.transpose(0, 3, 2, 1) for image in images])
        return replace(images[0], voxels=stacked.transpose(0, 3, 2, 1))

    def read_labels(self, path: Path) -> Image:
        image = self._read_file(path, is_labels=True)
        if len(image.voxels) > 1:
            raise InputError(f"{path} has {len(image.voxels)} channels, but a label file has one.")
        return replace(image, voxels=as_labels(image.voxels, path))

    def write_labels(self, path: Path, labels: np.ndarray, like: Image) -> None:
        try:
            self.kind().write_seg(labels.T, str(path), like.geometry)
        except RuntimeError as error:
            raise InputError(f"{path.name} cannot be written: {_cause(error)}") from error

    def _read_file(self, path: Path, is_labels: bool = False) -> Image:
        try:
            _check_file(path)
            # For a stack of TIFFs the two differ in where they look for the spacing.
            if is_labels or split_channel(path)[1] is None:
                array, properties = self.kind().read_seg(str(path))
            else:
                array, properties = self.kind().read_images([str(path)])
        except InputError:
            raise
        except Exception as error:  # each library has errors of its own for a damaged file
            raise InputError(f"{path} cannot be read: {_cause(error)}") from error
        if bad := array.size - np.count_nonzero(np.isfinite(array)):
            raise InputError(f"{path} has {bad} NaN or infinite voxels.")
        return _as_image(array, properties, path)


def _check_file(path: Path) -> None:
    if not path.stat().st_size:
        raise InputError(f"{path} is empty. Download or copy it again.")
    if NIFTI_ENDING.search(path.name):
        read_volume(path, dimensions=None)  # SimpleITK takes half a file without a word, and turns NaN into 0
    elif ending_of(path) in (".nrrd", ".mha", ".gipl"):
        header = SimpleITK.ImageFileReader()
        header.SetFileName(str(path))
        header.ReadImageInformation()
        if math.prod(header.GetSize()) > MAX_VOXELS:
            claim = describe_shape(header.GetSize())
            raise InputError(f"{path} claims {claim} voxels; the limit is {MAX_VOXELS:,} in all.")


def _cause(error: Exception) -> str:
    """ITK puts the names of its own source files first."""
    lines = [line for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    is_from_itk = lines[0].startswith("Exception thrown in SimpleITK")
    return (lines[-1] if is_from_itk else lines[0]).strip().rstrip(".") + "."


def _as_image(array: np.ndarray, properties: dict[str, Any], path: Path) -> Image:
    z, y, x = map(float, properties["spacing"])
    if not all(0 < size < math.inf for size in (x, y, z)):
        raise InputError(f"{path} has voxels of size {describe_shape((x, y, z))}.")
    if len(properties.get("sitk_stuff", {}).get("spacing", ())) > 3:
        raise InputError(f"{path} has four axes. Split it into channels, as `nnunet-axial convert` does.")
    is_2d = array.shape[1] == 1 and math.isclose(z, FLAT_DEPTH * max(x, y))
    spacing = (x, y, 1.0 if is_2d else z)
    affine = _affine_of(properties)
    has_unit = affine is not None or spacing != (1, 1, 1)
    return Image(
        array.transpose(0, 3, 2, 1), spacing, "mm" if has_unit else "px", is_2d, affine, properties, path
    )


def _affine_of(properties: dict[str, Any]) -> np.ndarray | None:
    if stored := properties.get("nibabel_stuff"):
        return stored.get("reoriented_affine", stored["original_affine"])
    if not (stored := properties.get("sitk_stuff")):
        return None
    axes = len(stored["spacing"])
    affine = np.eye(4)
    affine[:axes, :axes] = np.reshape(stored["direction"], (axes, axes)) * stored["spacing"]
    affine[:axes, 3] = stored["origin"]
    return LPS_TO_RAS @ affine
