"""Saving NIfTI files again, as other programs would."""

import nibabel
import numpy as np
from nibabel.orientations import axcodes2ornt, io_orientation, ornt_transform

PER_MM = {"mm": 1, "unknown": 1, "micron": 1e3, "meter": 1e-3}


def voxels_of(path):
    return np.asarray(nibabel.load(path).dataobj).copy()


def resave(
    path, change=np.asarray, *, affine=np.asarray, unit="mm", kind=nibabel.Nifti1Image, dtype=None, axes=None
):
    image = nibabel.load(path, mmap=False)
    if axes:
        image = image.as_reoriented(ornt_transform(io_orientation(image.affine), axcodes2ornt(axes)))
    scaled = np.diag([PER_MM[unit]] * 3 + [1]) @ affine(image.affine)
    saved = kind(change(image.get_fdata(dtype="f4")), scaled)
    saved.header.set_xyzt_units(unit)
    saved.set_data_dtype(dtype or "f4")
    nibabel.save(saved, path)


def set_field(path, name, value):
    image = nibabel.load(path, mmap=False)
    header, voxels = image.header.copy(), np.asarray(image.dataobj)
    header[name] = value
    nibabel.save(nibabel.Nifti1Image(voxels, None, header), path)
