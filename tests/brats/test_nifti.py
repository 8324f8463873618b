import gzip
import io

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from scipy.spatial.transform import Rotation

from nnunet_axial.data.nifti import read_labels, read_volume, write_labels
from nnunet_axial.errors import InputError


def plain_bytes(voxels=None, **fields):
    voxels = np.random.default_rng(0).integers(0, 999, (9, 8, 7), np.int16) if voxels is None else voxels
    content = nib.Nifti1Image(voxels, np.eye(4)).to_bytes()
    header = nib.Nifti1Header.from_fileobj(io.BytesIO(content))
    for name, value in fields.items():
        header[name] = value
    return header.binaryblock + content[348:]


@given(
    shape=array_shapes(min_dims=3, max_dims=3, max_side=6),
    dtype=st.sampled_from(["u1", "i2", "u2", "i4", "f4", "f8"]),
    endianness=st.sampled_from("<>"),
    ending=st.sampled_from([".nii", ".nii.gz"]),
    codes=st.tuples(st.integers(0, 2), st.integers(0, 2)),
    seed=st.integers(0, 99),
)
def test_files_read_as_in_nibabel_and_geometry_survives(
    tmp_path_factory, shape, dtype, endianness, ending, codes, seed
):
    random, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("nifti")
    affine = nib.affines.from_matvec(
        Rotation.from_rotvec(random.normal(size=3)).as_matrix() * [-0.5, 1, 3], random.normal(0, 99, 3)
    )
    # Floats saved as integers make nibabel use a slope and an intercept.
    image = nib.Nifti1Image(random.normal(50, 9, shape), None, nib.Nifti1Header(endianness=endianness))
    image.set_data_dtype(dtype)
    image.set_qform(affine, codes[0])
    image.set_sform(affine, codes[1])
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"a name"))
    nib.save(image, folder / f"scan{ending}")

    volume, expected = read_volume(folder / f"scan{ending}"), nib.load(folder / f"scan{ending}")
    np.testing.assert_allclose(volume.voxels, expected.get_fdata(), rtol=1e-6)
    np.testing.assert_array_equal(volume.affine, expected.affine)
    assert volume.spacing == expected.header.get_zooms()

    labels = random.integers(0, 5, shape)
    write_labels(folder / "labels.nii.gz", labels, volume)
    written = nib.load(folder / "labels.nii.gz")
    assert written.get_data_dtype() == np.uint8
    assert (written.header["qform_code"], written.header["sform_code"]) == codes
    np.testing.assert_array_equal(written.get_fdata(), labels)
    np.testing.assert_array_equal(written.header.get_qform(), expected.header.get_qform())
    np.testing.assert_array_equal(written.header.get_sform(), expected.header.get_sform())


def flip_a_byte(content, index):
    return content[:index] + bytes([content[index] ^ 0xFF]) + content[index + 1 :]


BAD_FILES = {
    "empty": b"",
    "truncated": gzip.compress(plain_bytes())[:-200],
    "truncated.": gzip.compress(plain_bytes())[:-4],
    "truncated. ": plain_bytes()[:-1],
    "damaged": flip_a_byte(gzip.compress(plain_bytes()), -6),
    "HTML page": b"\n<!DOCTYPE html><html>Sign in</html>",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n",
    "not a NIfTI": b"id,grade\n" * 99,
    "NaN": plain_bytes(np.full((2, 2, 2), np.nan, np.float32)),
    "the limit is": plain_bytes(dim=[3, 32000, 32000, 32000, 1, 1, 1, 1]),
    "3-D image is needed": plain_bytes(np.zeros((2, 2, 2, 4), np.uint8)),
    "damaged NIfTI header": plain_bytes(datatype=77),
    "voxel size": plain_bytes(pixdim=[1, 0, 1, 1, 1, 1, 1, 1]),
    "not real numbers": plain_bytes(np.zeros((2, 2, 2), np.complex64)),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named_with_its_cause(tmp_path, cause):
    (tmp_path / "scan.nii.gz").write_bytes(BAD_FILES[cause])
    with pytest.raises(InputError) as refusal:
        read_volume(tmp_path / "scan.nii.gz")
    assert cause in str(refusal.value).split("scan.nii.gz")[1]


def test_no_damaged_header_byte_gives_a_traceback(tmp_path):
    content, refused = plain_bytes(qform_code=1, sform_code=0), 0
    for index in range(348):
        (tmp_path / "scan.nii").write_bytes(flip_a_byte(content, index))
        try:
            assert np.isfinite(read_volume(tmp_path / "scan.nii").affine).all()
        except InputError:
            refused += 1
    assert refused > 10


def test_a_wrong_ending_and_a_fourth_axis_of_one_do_not_matter(tmp_path):
    voxels = np.arange(24, dtype=np.int16).reshape(2, 3, 4)
    (tmp_path / "plain.nii.gz").write_bytes(plain_bytes(voxels[..., None]))
    (tmp_path / "zipped.nii").write_bytes(gzip.compress(plain_bytes(voxels)))
    for name in ("plain.nii.gz", "zipped.nii"):
        np.testing.assert_array_equal(read_volume(tmp_path / name).voxels, voxels)


@pytest.mark.parametrize("value", [0.5, -1, 65537])
def test_labels_are_never_rounded_or_wrapped(tmp_path, value):
    (tmp_path / "seg.nii").write_bytes(plain_bytes(np.full((2, 2, 2), value, np.float32)))
    with pytest.raises(InputError, match=f"holds {value}"):
        read_labels(tmp_path / "seg.nii")
