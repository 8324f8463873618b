"""NIfTI files, read with every voxel checked and written with their geometry kept exactly."""

import math
from dataclasses import dataclass, replace
from gzip import BadGzipFile
from pathlib import Path
from typing import IO, Any

import numpy as np
from isal import igzip, isal_zlib
from nibabel.nifti1 import Nifti1Header
from nibabel.spatialimages import HeaderDataError
from nibabel.volumeutils import apply_read_scaling

from nnunet_axial.data.images import MAX_VOXELS, Image, Spacing, describe_shape
from nnunet_axial.data.labels import as_labels, count_labels
from nnunet_axial.errors import InputError
from nnunet_axial.storage import atomic_write

MAX_HEADER_BYTES = 2**26
HEADER_BYTES = 348
GEOMETRY_FIELDS = (
    "pixdim", "xyzt_units", "qform_code", "quatern_b", "quatern_c", "quatern_d",
    "qoffset_x", "qoffset_y", "qoffset_z", "sform_code", "srow_x", "srow_y", "srow_z",
)  # fmt: skip


@dataclass(frozen=True)
class Volume:
    voxels: np.ndarray  # (x, y, z), or (x, y, z, channel), in Fortran order as in the file
    header: Nifti1Header
    path: Path
    is_gzipped: bool

    @property
    def affine(self) -> np.ndarray:
        return self.header.get_best_affine()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.voxels.shape[:3]

    @property
    def spacing(self) -> Spacing:
        x, y, z = (abs(float(size)) for size in self.header["pixdim"][1:4])
        return x, y, z

    def as_image(self, voxels: np.ndarray | None = None) -> Image:
        """Its own voxels as one channel, or other (channel, x, y, z) voxels on its grid."""
        voxels = self.voxels[None] if voxels is None else voxels
        return Image(voxels, self.spacing, affine=self.affine, geometry=self.header, path=self.path)


def read_volume(path: Path, *, dimensions: int | None = 3) -> Volume:
    """With `dimensions` None, the voxels have as many axes as the file."""
    try:
        with path.open("rb") as file:
            is_gzipped = file.peek(2).startswith(b"\x1f\x8b")
            stream: Any = igzip.IGzipFile(fileobj=file) if is_gzipped else file
            header = _parse_header(stream.read(HEADER_BYTES), path)
            voxels = _read_voxels(stream, header, path, dimensions)
            stream.read(MAX_HEADER_BYTES // 64)  # gzip checks its CRC only at the end of the stream
    except EOFError as error:
        raise InputError(f"{path} is truncated. Download or copy it again.") from error
    except (isal_zlib.error, BadGzipFile) as error:  # type: ignore[misc]  # isal's stub has an instance
        raise InputError(f"{path} is damaged ({error}). Download or copy it again.") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except (HeaderDataError, KeyError, ValueError) as error:
        raise InputError(f"{path} has a damaged NIfTI header: {error}.") from error
    if voxels.dtype.kind == "f" and (bad := voxels.size - np.count_nonzero(np.isfinite(voxels))):
        raise InputError(f"{path} has {bad} NaN or infinite voxels.")
    return Volume(voxels, header, path, is_gzipped)


def _parse_header(start: bytes, path: Path) -> Nifti1Header:
    if not start:
        raise InputError(f"{path} is empty. Download or copy it again.")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not a scan. Run `git lfs pull` in its repository.")
    if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<"):
        raise InputError(f"{path} is an HTML page, not a scan. The download probably needed a login.")
    if start[:4] not in (HEADER_BYTES.to_bytes(4, "little"), HEADER_BYTES.to_bytes(4, "big")):
        raise InputError(f"{path} is not a NIfTI-1 file.")
    if len(start) < HEADER_BYTES:
        raise EOFError
    header = Nifti1Header(start, check=False)
    if header["magic"] != b"n+1":
        raise InputError(f"{path} is not a NIfTI-1 file.")
    if header["pixdim"][0] != -1:
        header["pixdim"][0] = 1  # the standard reads any other handedness as 1
    sizes = header["pixdim"][1:4]
    if not (np.isfinite(header.get_best_affine()).all() and np.isfinite(sizes).all() and sizes.all()):
        raise ValueError("its voxel size or affine is zero or not a number")
    return header


def _read_voxels(stream: Any, header: Nifti1Header, path: Path, dimensions: int | None) -> np.ndarray:
    shape = header.get_data_shape()
    dimensions = dimensions or len(shape)
    if any(size < 1 for size in shape) or math.prod(shape) > MAX_VOXELS:
        raise InputError(f"{path} claims {describe_shape(shape)} voxels; the limit is {MAX_VOXELS:,} in all.")
    if len(shape) < dimensions or math.prod(shape[dimensions:]) != 1:
        raise InputError(f"{path} has shape {describe_shape(shape)}, but a {dimensions}-D image is needed.")
    dtype = header.get_data_dtype()
    if dtype.kind not in "iuf":
        raise InputError(f"{path} holds {dtype} voxels, not real numbers.")
    if not HEADER_BYTES <= header["vox_offset"] <= MAX_HEADER_BYTES:
        raise ValueError(f"its voxels start at byte {header['vox_offset']}")
    stream.read(header.get_data_offset() - HEADER_BYTES)
    flat = np.empty(math.prod(shape), dtype)
    if stream.readinto(flat.view(np.uint8)) < flat.nbytes:
        raise EOFError
    flat = apply_read_scaling(flat.astype(dtype.newbyteorder("="), copy=False), *header.get_slope_inter())
    return flat.reshape(shape[:dimensions], order="F")


def read_labels(path: Path) -> Volume:
    volume = read_volume(path)
    return replace(volume, voxels=as_labels(volume.voxels, path))


def label_values_in(path: Path | None) -> list[int]:
    """An unreadable file has none here, and is reported when it is used."""
    try:
        return list(count_labels(read_labels(path).voxels)) if path else []
    except InputError:
        return []


def same_geometry_fields(first: Nifti1Header, second: Nifti1Header) -> bool:
    return all(np.array_equal(first[name], second[name]) for name in GEOMETRY_FIELDS)


def encode_volume(file: IO[bytes], voxels: np.ndarray, like: Volume | Nifti1Header) -> None:
    """Write a `.nii.gz` with the qform, sform and codes of `like`, and none of its free text."""
    geometry = like.header if isinstance(like, Volume) else like
    if voxels.shape[:3] != geometry.get_data_shape()[:3]:
        raise ValueError(f"voxels of shape {voxels.shape} do not fit a grid of {geometry.get_data_shape()}")
    header = Nifti1Header()
    header.set_data_shape(voxels.shape)
    header.set_data_dtype(voxels.dtype)
    header.set_data_offset(HEADER_BYTES + 4)
    for name in GEOMETRY_FIELDS:
        header[name] = geometry[name]
    with igzip.IGzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as stream:
        stream.write(header.binaryblock + bytes(4))  # four zero bytes: no extensions
        stream.write(voxels.ravel(order="F").view(np.uint8))


def write_volume(path: Path, voxels: np.ndarray, like: Volume | Nifti1Header) -> None:
    with atomic_write(path) as file:
        encode_volume(file, voxels, like)


def write_labels(path: Path, labels: np.ndarray, like: Volume | Nifti1Header) -> None:
    write_volume(path, as_labels(labels, path), like)
