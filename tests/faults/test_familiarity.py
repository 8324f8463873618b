"""A model gets only what it was trained for."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from nnunet_axial import InputError, Predictor, convert_dataset, predict_folder
from nnunet_axial.data.images import Image
from nnunet_axial.inference.familiarity import TrainingData
from tests.faults.files import resave, voxels_of


def predicted(predictor, source, out):
    report = predict_folder(predictor, source, out)
    assert not report.faults
    return voxels_of(next(out.glob("*.nii.gz")))


def scans_of(case):
    return [path for path in case.iterdir() if "_seg" not in path.name]


def test_a_scan_with_its_skull_on_is_refused_until_it_is_asked_for(cli, trained, case, tmp_path):
    for path in scans_of(case):
        resave(path, lambda scan: np.where(scan > 0, scan, np.random.default_rng(0).rayleigh(9, scan.shape)))
    command = ("predict", case, tmp_path / "out", "--model", trained.stock, "--no-mirroring")
    outcome = cli(*command)
    assert outcome.code == 1 and "skull-stripped" in outcome.output and "--allow-unfamiliar" in outcome.output
    assert cli(*command, "--allow-unfamiliar").code == 0


def test_a_head_in_zeroed_air_is_told_by_its_size(model, case, tmp_path):
    fingerprint = {"spacings": [[1, 1, 1]] * 2, "shapes_after_crop": [[16, 19, 17], [16, 20, 18]]}
    (model / "dataset_fingerprint.json").write_text(json.dumps(fingerprint))
    predictor = Predictor(model, mirroring=False)
    for path in scans_of(case):
        resave(path, lambda scan: np.pad(scan, 6))
    predicted(predictor, case, tmp_path / "padded")
    for path in scans_of(case):
        resave(path, lambda scan: np.maximum(scan, 99 * ndimage.binary_dilation(scan, iterations=2)))
    assert "Mask it as those were" in predict_folder(predictor, case, tmp_path / "out").faults[0]


@pytest.mark.parametrize(
    "change",
    [lambda scan: (scan - scan.mean()) / scan.std(), lambda scan: scan * 37],
    ids=["z-scored", "rescaled"],
)
def test_another_intensity_scale_gives_the_clean_result(predictor, case, tmp_path, change):
    clean = predicted(predictor, case, tmp_path / "clean")
    for path in scans_of(case):
        resave(path, change)
    assert clean.any() and np.mean(predicted(predictor, case, tmp_path / "out") == clean) > 0.999


def test_an_empty_channel_is_refused_and_a_partly_covered_one_is_not(
    nnunet_folders, predictor, case, tmp_path
):
    resave(next(case.glob("*flair*")), lambda scan: scan * (np.arange(18) < 11))
    predicted(predictor, case, tmp_path / "partly")
    resave(next(case.glob("*t1ce*")), np.zeros_like)
    assert "T1ce channel is empty" in predict_folder(predictor, case, tmp_path / "out").faults[0]
    with pytest.raises(InputError, match=r"t1ce\.nii\.gz has an empty channel"):
        convert_dataset(case, 1)


def test_numbered_files_follow_the_dataset_json_beside_them(trained, predictor, case, tmp_path):
    clean, names = predicted(predictor, case, tmp_path / "clean"), ["flair", "t1", "t1ce", "t2"]
    (images := tmp_path / "raw" / "imagesTs").mkdir(parents=True)
    for number, name in enumerate(names):
        shutil.copy(case / f"{case.name}_{name}.nii.gz", images / f"{case.name}_{number:04d}.nii.gz")
    description = images.with_name("dataset.json")
    description.write_text(json.dumps({"channel_names": dict(enumerate(["FLAIR", "T1w", "t1gd", "T2w"]))}))
    np.testing.assert_array_equal(predicted(predictor, images, tmp_path / "out"), clean)
    description.write_text(json.dumps({"channel_names": dict(enumerate(["FLAIR", "T1w", "ADC", "T2w"]))}))
    assert "lists the channels" in predict_folder(predictor, images, tmp_path / "other").faults[0]


LIVER = {"0": {"percentile_00_5": -17, "percentile_99_5": 201, "min": -983}}
CT_DATA = TrainingData(["CT"], ["CTNormalization"], False, LIVER, np.array([0.7, 5]), np.array([4e7]))


def abdomen():
    """In Hounsfield units, with a table, and padding outside the field of view."""
    scan = np.random.default_rng(0).normal(-1000, 9, (40, 40, 12))
    scan[8:32, 10:28] += 1040
    scan[12:20, 14:22] += 80
    scan[4:36, 31:33], scan[:2] = 400, -3024
    return scan


@pytest.mark.parametrize(
    "change",
    [
        lambda scan: scan.clip(-1024) + 1024,
        lambda scan: scan.clip(-160, 240) / 400,
        lambda scan: scan.clip(0, 255),
    ],
    ids=["unsigned", "normalised", "windowed"],
)
def test_a_ct_must_be_in_hounsfield_units(change):
    image = Image(abdomen()[None], (0.8, 0.8, 2.5))
    assert CT_DATA.admit(image) is image
    with pytest.raises(InputError, match="before any windowing"):
        CT_DATA.admit(replace(image, voxels=change(image.voxels)))


def test_one_scan_given_for_two_channels_is_refused():
    known = replace(CT_DATA, channels=["T2", "ADC"], normalisations=["ZScoreNormalization"] * 2)
    with pytest.raises(InputError, match="T2 and ADC channels are the same scan"):
        known.admit(Image(np.stack([abdomen()] * 2), (1, 1, 1)))
