import os
import shutil

import nibabel
import numpy as np
import pytest
import torch
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

from nnunet_axial.brats.phantoms import write_phantoms
from nnunet_axial.brats.rules import RULES
from nnunet_axial.errors import InputError
from nnunet_axial.evaluation.postprocessing import save_rules
from nnunet_axial.inference.checkpoints import read_checkpoint
from nnunet_axial.inference.predictor import Predictor
from nnunet_axial.networks.acceleration import CPU_HAS_INT8
from nnunet_axial.scoring.rules import Rules
from tests.tiny import CPU, SHAPE

TO_2021 = np.array([0, 2, 1, 4])


def files_of(trained):
    return sorted((trained.raw / "imagesTr").glob(f"{trained.case_ids[0]}_*"))


def channels_of(trained):
    return np.stack([nibabel.load(path).get_fdata() for path in files_of(trained)])


@pytest.mark.parametrize("spacing", [(1, 1, 1), (0.9, 1.2, 1.5)])
@pytest.mark.parametrize("model", ["aabts", "lgmsu", "stock"])
def test_prediction_equals_stock_nnunets(trained, model, spacing):
    folder, mirrors = getattr(trained, model), model != "lgmsu"
    stock = nnUNetPredictor(use_mirroring=mirrors, device=CPU, allow_tqdm=False)
    stock.initialize_from_trained_model_folder(str(folder), None)
    image, properties = SimpleITKIO().read_images(list(map(str, files_of(trained))))
    properties["spacing"] = spacing[::-1]
    labels, probabilities = stock.predict_single_npy_array(
        image, properties, save_or_return_probabilities=True
    )

    found = Predictor(folder, mirroring=mirrors).predict(channels_of(trained), spacing, probabilities=True)
    assert labels.any() and np.mean(found.labels == TO_2021[labels.T]) > 0.995
    assert np.abs(found.probabilities - probabilities.transpose(0, 3, 2, 1)).mean() < 2e-3
    assert found.volumes_ml["WT"] == pytest.approx(np.count_nonzero(found.labels) * np.prod(spacing) / 1000)


@pytest.mark.parametrize("model", ["aabts", "lgmsu", "stock"])
@pytest.mark.parametrize(
    ("options", "least"),
    [({"precision": "fp32"}, 0.995), ({"precision": "int8"}, 0.98), ({"fast": True}, 0.95)],
    ids=["fp32", "int8", "fast"],
)
def test_other_precisions_and_fast_give_nearly_the_default_labels(trained, model, options, least):
    if options.get("precision") == "int8" and not CPU_HAS_INT8:
        pytest.skip("needs AVX2")
    expected, found = (
        Predictor(getattr(trained, model), device="cpu", **own).predict(channels_of(trained)).labels
        for own in ({}, options)
    )
    assert np.mean(found == expected) > least


def test_without_the_instructions_int8_is_refused_and_fast_does_without(predict, monkeypatch):
    monkeypatch.setattr("nnunet_axial.inference.speedups.CPU_HAS_INT8", False)
    outcome = predict("--precision", "int8", "--device", "cpu")
    assert outcome.code == 1 and "AVX2" in outcome.output
    outcome = predict("--fast")
    assert outcome.code == 0 and "int8" not in outcome.output.split(" on ")[1].splitlines()[0]


def test_an_ensemble_of_2d_and_3d_averages_probabilities(trained):
    def predict(*models):
        return Predictor(models, mirroring=False).predict(channels_of(trained), probabilities=True)

    mean = (predict(trained.aabts).probabilities + predict(trained.lgmsu).probabilities) / 2
    together = predict(trained.aabts, trained.lgmsu)
    np.testing.assert_allclose(together.probabilities, mean, atol=1e-6)
    assert np.array_equal(together.labels > 0, (mean > 0.5).any(0))


@pytest.mark.parametrize(
    ("channels", "spacing", "message"),
    [
        (np.ones((3, 9, 9, 9)), (1, 1, 1), "T1, T1ce, T2, FLAIR"),
        (np.full((4, 9, 9, 9), np.nan), (1, 1, 1), "NaN"),
        (np.zeros((4, 9, 9, 9)), (1, 1, 1), "empty"),
        (np.ones((4, 9, 9, 9)), (999, 999, 999), "Check its header"),
    ],
)
def test_bad_arrays_are_refused(trained, channels, spacing, message):
    with pytest.raises(InputError, match=message):
        Predictor(trained.stock).predict(channels, spacing)


def test_a_checkpoint_that_would_run_code_is_refused(trained, tmp_path, cli):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    model = shutil.copytree(trained.stock, tmp_path / "model")
    path = model / "fold_0" / "checkpoint_final.pth"
    torch.save(torch.load(path, weights_only=False) | {"logging": Trap()}, path)
    outcome = cli("predict", trained.download, tmp_path / "out", "--model", model)
    assert outcome.code == 1 and "would run code" in outcome.output and str(path) in outcome.output
    assert not (tmp_path / "ran").exists()


def test_a_newer_or_foreign_checkpoint_is_refused(tmp_path):
    torch.save({"nnunet_axial": {"format_version": 2}}, tmp_path / "new.pth")
    (tmp_path / "page.pth").write_text("<html>")
    for name, message in (("new.pth", "Upgrade"), ("page.pth", "damaged")):
        with pytest.raises(InputError, match=message):
            read_checkpoint(tmp_path / name)


@pytest.fixture
def predict(cli, trained, tmp_path):
    def run(*options, source=trained.download, model=trained.aabts):
        return cli("predict", source, tmp_path / "out", "--model", model, "--fold", 0, *options)

    return run


def test_labels_follow_the_inputs_edition_and_geometry(predict, tmp_path):
    (case,) = write_phantoms(tmp_path / "new", 1, shape=SHAPE, edition="2023")
    outcome = predict("--probabilities", source=tmp_path / "new")
    assert outcome.code == 0 and " mL" in outcome.output
    found, scan = (
        nibabel.load(p) for p in (tmp_path / f"out/{case}.nii.gz", tmp_path / f"new/{case}/{case}-t1c.nii.gz")
    )
    assert 3 in found.get_fdata() and 4 not in found.get_fdata()
    for form in ("get_qform", "get_sform"):
        np.testing.assert_equal(getattr(found, form)(coded=True), getattr(scan, form)(coded=True))
    saved = np.load(tmp_path / f"out/probabilities/{case}.npz")
    assert np.array_equal(saved["probabilities"][2] > 0.5, found.get_fdata() == 3)
    assert predict("--edition", "2021", source=tmp_path / "new").code == 0
    assert 4 in nibabel.load(tmp_path / f"out/{case}.nii.gz").get_fdata()


def test_only_what_the_same_model_and_options_finished_is_skipped(predict, trained, tmp_path):
    assert "already done" not in predict("--no-mirroring").output
    path = tmp_path / "out" / f"{trained.case_ids[0]}.nii.gz"
    whole = path.read_bytes()
    path.unlink()
    assert "(4 already done)" in predict("--no-mirroring").output
    assert path.read_bytes() == whole
    assert "already done" not in predict("--no-mirroring", model=trained.stock).output
    assert "already done" not in predict("--fast", model=trained.stock).output
    assert "already done" not in predict("--fast", "--precision", "fp32", model=trained.stock).output
    assert len((tmp_path / "out/volumes.csv").read_text().splitlines()) == 1 + 5 * 3


def test_bad_cases_are_named_and_the_rest_finish(predict, trained, tmp_path):
    source = shutil.copytree(trained.download, tmp_path / "in")
    missing, not_a_number, flipped, *good = trained.case_ids
    (source / missing / f"{missing}_t2.nii.gz").unlink()
    for case, factor, flip in ((not_a_number, np.nan, 1), (flipped, 1, -1)):
        image = nibabel.load(path := source / case / f"{case}_flair.nii.gz")
        nibabel.save(nibabel.Nifti1Image(image.get_fdata() * factor, image.affine * [flip, 1, 1, 1]), path)
    outcome = predict("--no-mirroring", source=source)
    assert outcome.code == 1 and "Found 3 faults" in outcome.output
    assert all(f"{case}: " in outcome.output for case in (missing, not_a_number, flipped))
    assert sorted(path.name[:-7] for path in (tmp_path / "out").glob("*.nii.gz")) == good


def test_someone_elses_file_is_not_replaced(predict, trained, tmp_path):
    (tmp_path / "out").mkdir()
    theirs = tmp_path / "out" / f"{trained.case_ids[0]}.nii.gz"
    theirs.write_text("precious")
    assert "--overwrite" in predict().output and theirs.read_text() == "precious"


def test_saved_post_processing_is_applied_and_named(predict, trained, tmp_path):
    model = shutil.copytree(trained.aabts, tmp_path / "model")
    assert predict("--no-mirroring", model=model).output.count("ET 0.0 mL") < 5
    save_rules(Rules(dict.fromkeys(RULES, 1e6), "legacy"), model)
    output = predict("--no-mirroring", model=model).output
    assert "Post-processing" in output and output.count("ET 0.0 mL") == 5


def test_a_folder_whose_labels_would_be_misread_is_refused(cli, trained):
    outcome = cli("predict", trained.download, trained.aabts / "predictions", "--model", trained.aabts)
    assert outcome.code == 1 and "in a results folder" in outcome.output


def test_an_output_inside_the_input_is_not_taken_for_input(cli, trained, tmp_path):
    source = shutil.copytree(trained.download / trained.case_ids[0], tmp_path / "case")
    for _ in range(2):
        outcome = cli("predict", source, source / "out", "--model", trained.stock, "--no-mirroring")
    assert outcome.code == 0 and "1 already done" in outcome.output
