"""A file's geometry has one reading."""

import gzip
import json
import shutil
import struct

import nibabel
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nnunetv2.imageio.reader_writer_registry import determine_reader_writer_from_dataset_json

from nnunet_axial import InputError, Predictor, convert_dataset, evaluate_folders, predict_folder
from nnunet_axial.data.nifti import read_volume
from nnunet_axial.training.preparation import ensure_planned
from tests.any_dataset import AnyDataset, Kind
from tests.faults.files import PER_MM, resave, set_field, voxels_of

ways = st.fixed_dictionaries(
    {
        "unit": st.sampled_from(list(PER_MM)),
        "kind": st.sampled_from([nibabel.Nifti1Image, nibabel.Nifti2Image]),
        "dtype": st.sampled_from(["f4", "f8"]),
        "axes": st.tuples(*map(st.sampled_from, ("LR", "PA", "IS"))).flatmap(st.permutations),
    }
)


def outcome_of(predictor, source, out):
    """The prediction in LPS, its sizes, and its scores."""
    report = predict_folder(
        predictor, source, out, edition="2021" if len(predictor.scheme.modalities) > 1 else None
    )
    assert not report.faults
    (path,) = out.glob("*.nii.gz")
    ((_, scores),) = evaluate_folders(out, source).table.scores.items()
    return np.asarray(nibabel.as_closest_canonical(nibabel.load(path)).dataobj), report.volumes_ml, scores


def assert_same(first, second):
    np.testing.assert_array_equal(first[0], second[0])
    assert first[0].any() and list(first[1].values()) == [pytest.approx(each) for each in second[1].values()]
    assert first[2] == pytest.approx(second[2], nan_ok=True)


@settings(max_examples=12)
@given(ways, ways)
def test_a_brats_case_saved_in_any_equivalent_way_gives_the_same(
    trained, predictor, tmp_path_factory, way, other
):
    folder = tmp_path_factory.mktemp("way")
    source = shutil.copytree(trained.download / trained.case_ids[0], folder / trained.case_ids[0])
    clean = outcome_of(predictor, source, folder / "clean")
    for path in source.iterdir():
        resave(path, **(other | {"dtype": "i2"} if "_seg" in path.name else way))  # scaled, as 2.00003
    assert_same(outcome_of(predictor, source, folder / "other"), clean)


def test_a_plain_case_saved_in_any_equivalent_way_gives_the_same(
    nnunet_folders, without_plots, tmp_path_factory
):
    dataset = AnyDataset(Kind(spacing=(1.3, 0.9, 1.1)))
    predictor = Predictor(dataset.trained(), mirroring=False)

    @settings(max_examples=10)
    @given(ways)
    def check(way):
        source = tmp_path_factory.mktemp("way") / "in"
        source.mkdir()
        (image,), labels = dataset.files["organ-1"]
        copies = [shutil.copy(path, source) for path in (image, labels)]
        clean = outcome_of(predictor, source, source.with_name("clean"))
        for path in copies:
            resave(path, **way)
        assert_same(outcome_of(predictor, source, source.with_name("other")), clean)

    check()


def test_a_voxel_offset_of_zero_reads_as_the_standard_says(case):
    path = next(case.glob("*t1.nii.gz"))
    clean, content = read_volume(path).voxels, bytearray(gzip.decompress(path.read_bytes()))
    struct.pack_into("<f", content, 108, 0)
    path.write_bytes(gzip.compress(content))
    np.testing.assert_array_equal(read_volume(path).voxels, clean)


@pytest.mark.parametrize(
    "way",
    [{"unit": "micron"}, {"kind": nibabel.Nifti2Image}, {"axes": "SLA"}],
    ids=["microns", "nifti-2", "permuted"],
)
def test_convert_writes_the_clean_case(nnunet_folders, case, way):
    clean = convert_dataset(case, 1).folder
    for path in case.iterdir():
        resave(path, **way)
    other = convert_dataset(case, 2).folder
    for path in clean.glob("*Tr/*"):
        ours, theirs = nibabel.load(other / path.relative_to(clean)), nibabel.load(path)
        np.testing.assert_array_equal(ours.dataobj, theirs.dataobj)
        np.testing.assert_allclose(ours.affine, theirs.affine, atol=1e-4)


def test_a_sheared_case_gets_a_reader_that_takes_it(nnunet_folders, case):
    shear = np.eye(4) + np.diag([0, 0.05, 0], 1)
    for path in case.iterdir():
        resave(path, affine=lambda affine: affine @ shear)
    raw = convert_dataset(case, 1).folder
    reader = determine_reader_writer_from_dataset_json(json.loads((raw / "dataset.json").read_text()))
    assert reader().read_images(sorted(map(str, raw.glob("imagesTr/*"))))[0].shape == (4, 18, 22, 20)


def test_two_voxel_sizes_are_refused_with_both(nnunet_folders, predictor, case, tmp_path):
    raw = convert_dataset(case, 1).folder
    predict_folder(predictor, case, tmp_path / "clean")
    for path in (*case.iterdir(), *raw.glob("imagesTr/*")):
        set_field(path, "pixdim", [1, 4, 4, 4, 1, 1, 1, 1])
    both = "4x4x4 mm by its pixdim, but of 1x1x1 mm by its affine"
    assert both in predict_folder(predictor, case, tmp_path / "out").faults[0]
    for work in (
        lambda: convert_dataset(case, 2),
        lambda: evaluate_folders(tmp_path / "clean", case),
        lambda: ensure_planned(1, "nnUNetPlans"),
    ):
        with pytest.raises(InputError, match=both):
            work()


def test_a_prediction_is_measured_with_its_references_spacing(predictor, case, tmp_path):
    predict_folder(predictor, case, tmp_path / "out")
    clean = evaluate_folders(tmp_path / "out", case).table.scores
    set_field(next((tmp_path / "out").glob("*.nii.gz")), "pixdim", [1, 0.25, 0.25, 0.25, 1, 1, 1, 1])
    assert evaluate_folders(tmp_path / "out", case).table.scores == clean


@pytest.mark.parametrize("options", [(), ("--allow-unfamiliar",)])
def test_absurdly_thin_voxels_are_named_and_the_others_finish(cli, trained, tmp_path, options):
    source = shutil.copytree(trained.download, tmp_path / "in")
    for path in (source / trained.case_ids[0]).iterdir():
        resave(path, affine=lambda affine: affine @ np.diag([4, 4, 0.01, 1]))
    outcome = cli("predict", source, tmp_path / "out", "--model", trained.stock, "--no-mirroring", *options)
    assert outcome.code == 1 and "4x4x0.01" in outcome.output and "Wrote 4 predictions" in outcome.output
    assert voxels_of(tmp_path / "out" / f"{trained.case_ids[1]}.nii.gz").any()
