"""NIfTI files, read with every voxel checked and written with their geometry kept exactly."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from gzip import BadGzipFile
from pathlib import Path
from typing import IO, Any

import numpy as np
from isal import igzip, isal_zlib
from nibabel.nifti1 import Nifti1Header
from nibabel.spatialimages import HeaderDataError
from nibabel.volumeutils import apply_read_scaling

from nnunet_axial.data import headers
from nnunet_axial.data.images import MAX_VOXELS, Image, Spacing, describe_shape
from nnunet_axial.data.labels import as_labels, count_labels
from nnunet_axial.errors import InputError
from nnunet_axial.storage import atomic_write

MAX_HEADER_BYTES = 2**26
MAX_GZIP_RATIO = 1040  # deflate packs no tighter


@dataclass(frozen=True)
class Volume:
    voxels: np.ndarray  # (x, y, z), or (x, y, z, channel), in Fortran order as in the file
    header: Nifti1Header
    path: Path
    is_gzipped: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.voxels.shape[:3]

    @property
    def affine(self) -> np.ndarray:
        return headers.affine_mm(self.header)

    @property
    def spacing(self) -> Spacing:
        return headers.spacing_mm(self.header)

    def as_image(self, voxels: np.ndarray | None = None) -> Image:
        """Its own voxels as one channel, or other (channel, x, y, z) voxels on its grid."""
        return Image(
            self.voxels[None] if voxels is None else voxels,
            self.spacing,
            is_2d=headers.is_2d(self.header),
            affine=self.affine,
            geometry=self.header,
            path=self.path,
            orientation=headers.orientation(self.header),
            mm_per_stored_unit=headers.mm_per_unit(self.header),
        )


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file:
            yield igzip.IGzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except EOFError as error:
        raise InputError(f"{path} is truncated. Download or copy it again.") from error
    except (isal_zlib.error, BadGzipFile) as error:  # type: ignore[misc]  # isal's stub has an instance
        raise InputError(f"{path} is damaged ({error}). Download or copy it again.") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except (HeaderDataError, KeyError, ValueError, OverflowError) as error:
        raise InputError(f"{path} has a damaged NIfTI header: {error}.") from error
    except MemoryError as error:
        raise InputError(f"{path} does not fit in memory.") from error


def read_header(path: Path) -> Nifti1Header:
    with _opened(path) as stream:
        return headers.parse(stream, path)


def read_volume(path: Path, *, dimensions: int = 3, needs_spacing: bool = True) -> Volume:
    """A 2-D image gets a depth of 1. Without `needs_spacing`, its two voxel sizes may disagree."""
    with _opened(path) as stream:
        is_gzipped = isinstance(stream, igzip.IGzipFile)
        header = headers.parse(stream, path)
        most_bytes = path.stat().st_size * (MAX_GZIP_RATIO if is_gzipped else 1)
        voxels = _read_voxels(stream, header, path, dimensions, most_bytes)
        stream.read(MAX_HEADER_BYTES // 64)  # gzip checks its CRC only at the end of the stream
    if needs_spacing:
        headers.check_spacing(header, path)
    if voxels.dtype.kind == "f" and (bad := voxels.size - np.count_nonzero(np.isfinite(voxels))):
        raise InputError(f"{path} has {bad} NaN or infinite voxels.")
    return Volume(voxels, header, path, is_gzipped)


def _read_voxels(
    stream: Any, header: Nifti1Header, path: Path, dimensions: int, most_bytes: int
) -> np.ndarray:
    shape = headers.grid_shape(header) + header.get_data_shape()[3:]
    if any(size < 1 for size in shape) or math.prod(shape) > MAX_VOXELS:
        raise InputError(f"{path} claims {describe_shape(shape)} voxels; the limit is {MAX_VOXELS:,} in all.")
    if len(shape) < dimensions or math.prod(shape[dimensions:]) != 1:
        raise InputError(f"{path} has shape {describe_shape(shape)}, but a {dimensions}-D image is needed.")
    dtype = header.get_data_dtype()
    if dtype.kind not in "iuf":
        raise InputError(f"{path} holds {dtype} voxels, not real numbers.")
    if not 0 <= header["vox_offset"] <= MAX_HEADER_BYTES:
        raise ValueError(f"its voxels start at byte {header['vox_offset']}")
    if math.prod(shape) * dtype.itemsize > most_bytes:
        raise EOFError
    start = max(header.get_data_offset(), header.single_vox_offset)  # as the standard reads a smaller one
    stream.read(start - header.sizeof_hdr)
    flat = np.empty(math.prod(shape), dtype)
    if stream.readinto(flat.view(np.uint8)) < flat.nbytes:
        raise EOFError
    flat = apply_read_scaling(flat.astype(dtype.newbyteorder("="), copy=False), *header.get_slope_inter())
    return flat.reshape(shape[:dimensions], order="F")


def read_labels(path: Path, *, needs_spacing: bool = False) -> Volume:
    volume = read_volume(path, needs_spacing=needs_spacing)
    return replace(volume, voxels=as_labels(volume.voxels, path))


def label_values_in(path: Path | None) -> list[int]:
    """An unreadable file has none here, and is reported when it is used."""
    try:
        return list(count_labels(read_labels(path).voxels)) if path else []
    except InputError:
        return []


def encode_volume(
    file: IO[bytes],
    voxels: np.ndarray,
    like: Volume | Nifti1Header,
    *,
    note: str = "",
    compressed: bool = True,
) -> None:
    """Write NIfTI-1 with the qform, sform and codes of `like`. `note` takes the place of its free text."""
    header = headers.for_voxels(voxels, like.header if isinstance(like, Volume) else like)
    header["descrip"] = note.encode()
    parts = (
        header.binaryblock + bytes(4),
        voxels.ravel(order="F").view(np.uint8).data,
    )  # 4 zeros: no extensions
    if not compressed:
        file.writelines(parts)
        return
    with igzip.IGzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as stream:
        stream.writelines(parts)


def write_volume(path: Path, voxels: np.ndarray, like: Volume | Nifti1Header, note: str = "") -> None:
    with atomic_write(path) as file:
        encode_volume(file, voxels, like, note=note, compressed=path.suffix.lower() == ".gz")


def write_labels(path: Path, labels: np.ndarray, like: Volume | Nifti1Header, note: str = "") -> None:
    write_volume(path, as_labels(labels, path), like, note)
