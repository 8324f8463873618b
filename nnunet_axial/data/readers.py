"""nnU-Net's readers and writers, for formats other than NIfTI, with the checks that they leave out."""

import io
import math
from contextlib import redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK
from nnunetv2.imageio.reader_writer_registry import (
    determine_reader_writer_from_dataset_json,
    recursive_find_reader_writer_by_name,
)

from nnunet_axial.data.descriptions import Description
from nnunet_axial.data.images import FLAT_DEPTH, MAX_VOXELS, Image, describe_shape
from nnunet_axial.data.orientations import orientation_of
from nnunet_axial.data.sources import ITK_ENDINGS, ending_of, split_channel
from nnunet_axial.errors import InputError

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])


@dataclass(frozen=True)
class Reader:
    kind: Any  # one of nnU-Net's reader and writer classes

    @classmethod
    def chosen_for(cls, description: Description | None, example: Path) -> "Reader":
        """The one that the plans name, or else the one that nnU-Net's planner would choose."""
        if ending_of(example) in ITK_ENDINGS:  # never the one that reorients: a model turns its own input
            return cls(recursive_find_reader_writer_by_name("SimpleITKIO"))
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

    def read(self, path: Path, is_labels: bool = False) -> Image:
        try:
            _check_size(path)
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

    def write_labels(self, path: Path, labels: np.ndarray, like: Image) -> None:
        properties = like.geometry if isinstance(like.geometry, dict) else _itk_properties(like)
        try:
            self.kind().write_seg(labels.T, str(path), properties)
        except RuntimeError as error:
            raise InputError(f"{path.name} cannot be written: {_cause(error)}") from error


def _itk_header(path: Path) -> SimpleITK.ImageFileReader:
    header = SimpleITK.ImageFileReader()
    header.SetFileName(str(path))
    header.ReadImageInformation()
    return header


def itk_orientation(path: Path) -> str | None:
    """From the header alone."""
    try:
        header = _itk_header(path)
    except RuntimeError:
        return None
    stored = {
        "spacing": header.GetSpacing(),
        "origin": header.GetOrigin(),
        "direction": header.GetDirection(),
    }
    return orientation_in({"sitk_stuff": stored})


def _check_size(path: Path) -> None:
    if not path.stat().st_size:
        raise InputError(f"{path} is empty. Download or copy it again.")
    if ending_of(path) in ITK_ENDINGS and math.prod(size := _itk_header(path).GetSize()) > MAX_VOXELS:
        raise InputError(f"{path} claims {describe_shape(size)} voxels; the limit is {MAX_VOXELS:,} in all.")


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
        raise InputError(f"{path} has four axes. Save each channel as a file of its own.")
    is_2d = array.shape[1] == 1 and math.isclose(z, FLAT_DEPTH * max(x, y))
    spacing = (x, y, 1.0 if is_2d else z)
    affine = _affine_in(properties)
    return Image(
        array.transpose(0, 3, 2, 1),
        spacing,
        unit="mm" if affine is not None or spacing != (1, 1, 1) else "px",
        is_2d=is_2d,
        affine=affine,
        geometry=properties,
        path=path,
        orientation=orientation_in(properties),
    )


def orientation_in(properties: dict[str, Any]) -> str | None:
    """Of the array that one of nnU-Net's readers returned with these."""
    affine = _affine_in(properties)
    is_2d = len(properties.get("sitk_stuff", {}).get("spacing", ())) == 2
    return None if affine is None or is_2d else orientation_of(affine)


def _affine_in(properties: dict[str, Any]) -> np.ndarray | None:
    if stored := properties.get("nibabel_stuff"):
        return stored.get("reoriented_affine", stored["original_affine"])
    if not (stored := properties.get("sitk_stuff")):
        return None
    axes = len(stored["spacing"])
    affine = np.eye(4)
    affine[:axes, :axes] = np.reshape(stored["direction"], (axes, axes)) * stored["spacing"]
    affine[:axes, 3] = stored["origin"]
    return LPS_TO_RAS @ affine


def _itk_properties(image: Image) -> dict[str, Any]:
    """For one that was read from NIfTI."""
    assert image.affine is not None
    axes = 2 if image.is_2d else 3
    affine, spacing = LPS_TO_RAS @ image.affine, image.spacing[:axes]
    direction = (affine[:axes, :axes] / spacing).ravel().tolist()
    return {"sitk_stuff": {"spacing": spacing, "origin": affine[:axes, 3].tolist(), "direction": direction}}
