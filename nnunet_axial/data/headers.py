"""The one reading of a NIfTI header's geometry, in mm."""

from pathlib import Path
from typing import IO

import numpy as np
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header

from nnunet_axial.data.images import Spacing, describe_shape
from nnunet_axial.data.orientations import orientation_of
from nnunet_axial.errors import InputError

GEOMETRY_FIELDS = (
    "pixdim", "xyzt_units", "qform_code", "quatern_b", "quatern_c", "quatern_d",
    "qoffset_x", "qoffset_y", "qoffset_z", "sform_code", "srow_x", "srow_y", "srow_z",
)  # fmt: skip
LENGTH_FIELDS = ("qoffset_x", "qoffset_y", "qoffset_z", "srow_x", "srow_y", "srow_z")
UNIT_BITS, MM_CODE = 0b111, 2
MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # by the codes of metres and microns; a file that names no unit is in mm
SPACING_TOLERANCE = 0.01
SHEAR_TOLERANCE = 1e-4  # about where ITK refuses a file
LONGEST_NIFTI_1_AXIS = 2**15 - 1
_KINDS = {
    kind.sizeof_hdr.to_bytes(4, order): kind
    for kind in (Nifti1Header, Nifti2Header)
    for order in ("little", "big")
}


def parse(stream: IO[bytes], path: Path) -> Nifti1Header:
    start = stream.read(Nifti1Header.sizeof_hdr)
    if not start:
        raise InputError(f"{path} is empty. Download or copy it again.")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not a scan. Run `git lfs pull` in its repository.")
    if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<"):
        raise InputError(f"{path} is an HTML page, not a scan. The download probably needed a login.")
    if not (kind := _KINDS.get(start[:4])):
        raise InputError(f"{path} is not a NIfTI file.")
    start += stream.read(kind.sizeof_hdr - len(start))
    if len(start) < kind.sizeof_hdr:
        raise EOFError
    header = kind(start, check=False)
    if header["magic"] != kind.single_magic:
        raise InputError(f"{path} is not a NIfTI file.")
    if header["pixdim"][0] != -1:
        header["pixdim"][0] = 1  # the standard reads any other handedness as 1
    sizes = np.array(spacing_mm(header))
    if not (np.isfinite(affine_mm(header)).all() and np.isfinite(sizes).all() and sizes.all()):
        raise ValueError("its voxel size or affine is zero or not a number")
    return header


def is_2d(header: Nifti1Header) -> bool:
    return len(header.get_data_shape()) < 3


def grid_shape(header: Nifti1Header) -> tuple[int, ...]:
    return (*header.get_data_shape(), 1, 1)[:3]


def mm_per_unit(header: Nifti1Header) -> float:
    return MM_PER_UNIT.get(int(header["xyzt_units"]) & UNIT_BITS, 1.0)


def spacing_mm(header: Nifti1Header) -> Spacing:
    # Rounded as a header in mm would have it.
    sizes = np.abs(header["pixdim"][1:4].astype(float) * mm_per_unit(header)).astype(np.float32)
    x, y, z = sizes.tolist()
    return x, y, 1.0 if is_2d(header) else z


def affine_mm(header: Nifti1Header) -> np.ndarray:
    affine = header.get_best_affine()
    affine[:3] *= mm_per_unit(header)
    return affine


def orientation(header: Nifti1Header) -> str | None:
    is_stated = header["sform_code"] or header["qform_code"]
    return orientation_of(affine_mm(header)) if is_stated and not is_2d(header) else None


def is_sheared(header: Nifti1Header) -> bool:
    axes = affine_mm(header)[:3, :3]
    directions = axes / np.linalg.norm(axes, axis=0)
    return not np.allclose(directions.T @ directions, np.eye(3), rtol=0, atol=SHEAR_TOLERANCE)


def check_spacing(header: Nifti1Header, path: Path) -> None:
    """A header gives its voxel size twice, and programs differ in which they believe."""
    count = 2 if is_2d(header) else 3
    stated, axes = np.array(spacing_mm(header)[:count]), affine_mm(header)[:3, :count]
    along_axes = np.linalg.norm(axes, axis=0)
    between_slices = np.abs(np.diag(np.linalg.qr(axes, mode="r")))  # less, where the gantry was tilted
    if not any(np.allclose(stated, sizes, SPACING_TOLERANCE, 0) for sizes in (along_axes, between_slices)):
        raise InputError(
            f"{path} has voxels of {describe_shape(stated.tolist())} mm by its pixdim, but of "
            f"{describe_shape(along_axes.tolist())} mm by its affine. Correct the one that is wrong."
        )


def same_geometry_fields(first: Nifti1Header, second: Nifti1Header) -> bool:
    return all(np.array_equal(first[name], second[name]) for name in GEOMETRY_FIELDS)


def in_mm(header: Nifti1Header) -> Nifti1Header:
    """The same geometry, for readers that take no notice of the unit."""
    if (scale := mm_per_unit(header)) == 1:
        return header
    scaled = header.copy()
    scaled["pixdim"][1:4] = spacing_mm(header)
    for name in LENGTH_FIELDS:
        scaled[name] = header[name].astype(float) * scale
    scaled["xyzt_units"] = MM_CODE
    return scaled


def from_affine(affine: np.ndarray, shape: tuple[int, ...]) -> Nifti1Header:
    header = Nifti1Header()
    header.set_data_shape(shape)
    header.set_qform(affine, code=1)
    header.set_sform(affine, code=1)
    header.set_xyzt_units("mm")
    return header


def for_voxels(voxels: np.ndarray, like: Nifti1Header) -> Nifti1Header:
    """A header that takes nothing from `like` but its geometry."""
    if voxels.shape[:3] != grid_shape(like):
        raise ValueError(f"voxels of shape {voxels.shape} do not fit a grid of {like.get_data_shape()}")
    header = Nifti1Header() if max(voxels.shape) <= LONGEST_NIFTI_1_AXIS else Nifti2Header()
    header.set_data_shape(like.get_data_shape() if is_2d(like) else voxels.shape)
    header.set_data_dtype(voxels.dtype)
    header.set_data_offset(header.single_vox_offset)
    for name in GEOMETRY_FIELDS:
        header[name] = like[name]
    return header
