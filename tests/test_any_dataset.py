"""Every command on datasets that are not BraTS, against stock nnU-Net."""

import csv
import json
import shutil

import nibabel
import numpy as np
import pytest
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.utilities.crossval_split import generate_crossval_split
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

import nnunet_axial
from nnunet_axial.training.trainers import LGMSUTrainer, PlainNnUNetTrainer
from tests.any_dataset import KINDS, AnyDataset, Kind, write_array
from tests.tiny import CPU


@pytest.fixture
def make(nnunet_folders, without_plots, monkeypatch):
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")
    return AnyDataset


def stock_prediction(run, images, target, earlier=None):
    """What nnUNetv2_predict writes, without its worker processes."""
    stock = nnUNetPredictor(device=CPU, allow_tqdm=False)
    stock.initialize_from_trained_model_folder(str(run), (0,))
    image, properties = stock.plans_manager.image_reader_writer_class().read_images(list(map(str, images)))
    stock.predict_single_npy_array(image, properties, earlier, str(target))
    return target.with_name(target.name + stock.dataset_json["file_ending"])


def read(dataset, path):
    return PlansManager(dataset.plans).image_reader_writer_class().read_seg(str(path))


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_dataset_gets_nnunets_answers(make, cli, tmp_path, name):
    dataset = make(KINDS[name])
    run, case, ending = dataset.trained(precision="fp32"), dataset.case_ids[1], dataset.kind.ending
    outcome = cli("predict", dataset.raw, tmp_path / "out", "--model", run)
    assert outcome.code == 0 and "Convention: plain" in outcome.output, outcome.output
    ours, our_geometry = read(dataset, tmp_path / "out" / f"{case}{ending}")
    theirs, their_geometry = read(dataset, stock_prediction(run, dataset.files[case][0], tmp_path / "stock"))
    assert set(np.unique(ours)) == {0, *dataset.kind.values}
    # nnU-Net's export keeps only the low byte unless there are 255 classes.
    assert np.mean(ours % 256 == theirs) > 0.999
    np.testing.assert_equal(our_geometry, their_geometry)
    assert "(5 already done)" in cli("predict", dataset.raw, tmp_path / "out", "--model", run).output

    summary = json.loads((run / "fold_0/validation/summary.json").read_text())
    table = nnunet_axial.evaluate_folders(str(run / "fold_0/validation"), str(dataset.raw)).table
    (scores,) = table.scores.values()
    for metric, theirs in (("dice", "Dice"), ("iou", "IoU")):
        found = [value for (_, name), value in scores.items() if name == metric]
        np.testing.assert_allclose(found, [means[theirs] for means in summary["mean"].values()], atol=1e-12)
    counts = next(iter(summary["mean"].values()))
    first_region = table.columns[0][0]
    assert scores[first_region, "specificity"] == pytest.approx(counts["TN"] / (counts["TN"] + counts["FP"]))
    assert table.unit == ("px" if ending == ".png" else "mm")

    options = ("--model", run, "--out")
    outcome = cli("noise", dataset.raw, "--no-mirroring", "--sigma", 20, *options, tmp_path / "noise.csv")
    assert outcome.code == 0, outcome.output
    rows = [row for row in csv.DictReader((tmp_path / "noise.csv").open()) if row["region"] == first_region]
    clean, noisy = (np.mean([float(r["dice"]) for r in rows if r["sigma"] == s]) for s in ("0.0", "20.0"))
    assert noisy < clean - 0.05
    assert cli("heatmaps", dataset.raw, "--id", case, *options, tmp_path / "maps.png").code == 0
    assert cli("compare", run, run, "--out", tmp_path / "report.html").code == 0
    assert "No scan in" not in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("trainer", "name"), [(PlainNnUNetTrainer, "ct with thick slices"), (LGMSUTrainer, "rgb png")]
)
def test_the_other_trainers_predict_as_under_nnunet(make, tmp_path, trainer, name):
    dataset = make(KINDS[name])
    run, case = dataset.trained(trainer, steps_per_epoch=6), dataset.case_ids[1]
    images = dataset.files[case][0]
    report = nnunet_axial.predict_folder(nnunet_axial.Predictor(run), images[0], tmp_path / "out")
    ours = read(dataset, tmp_path / "out" / f"{case}{dataset.kind.ending}")[0]
    assert np.mean(ours == read(dataset, stock_prediction(run, images, tmp_path / "stock"))[0]) > 0.99
    size = (ours == 1).sum() * (1 if name == "rgb png" else np.prod(dataset.kind.spacing) / 1000)
    assert report.sizes[case].by_region["liver"] == pytest.approx(size)
    column = (tmp_path / "out/volumes.csv").read_text().splitlines()[0].split(",")[-1]
    assert column == ("size_px" if name == "rgb png" else "volume_ml")


def test_a_2d_dataset_gets_2d_and_nnunets_folds_and_resumes_with_its_settings(make, cli):
    dataset = make(KINDS["rgb png"], count=7)
    short = {"epochs": 1, "steps_per_epoch": 2}
    (folder,) = nnunet_axial.train_variants("901", "aabts-quick", folds=["all"], settings=short).folders
    assert not (folder / "fold_all" / "validation").exists()
    outcome = cli("train", 901, "--variant", "aabts-quick", "--fold", "all", "--fold", 0)
    assert "keeps its settings: epochs=1 steps_per_epoch=2" in outcome.output
    assert "fold all: already finished" in outcome.output and "fold 0: epoch 1/1" in outcome.output
    assert "--model 901/aabts-quick" in outcome.output
    folds = json.loads((dataset.folder / "splits_final.json").read_text())
    assert folds == generate_crossval_split(dataset.case_ids)

    picture = np.moveaxis(
        PlansManager(dataset.plans)
        .image_reader_writer_class()
        .read_images([str(dataset.files["organ-1"][0][0])])[0][:, 0],
        1,
        2,
    )
    assert nnunet_axial.Predictor("901/aabts-quick").predict(picture).labels.shape == (36, 30)
    assert "Choose from: 901/aabts-quick" in cli("tune", "901/aabts").output


def test_a_cascade_trains_and_predicts_with_one_command_each(make, tmp_path, monkeypatch):
    from nnunetv2.run.run_training import run_training

    def run_here(runs, *_):
        for run in runs:
            run_training(
                "901", run.name.configuration, run.fold, run.name.trainer, continue_training=True, device=CPU
            )

    dataset = make(Kind(), count=3)
    configurations = dataset.plans["configurations"]
    configurations["3d_lowres"] = configurations["3d_fullres"] | {
        "data_identifier": "nnUNetPlans_3d_lowres", "spacing": [1.3] * 3, "next_stage": "3d_cascade_fullres",
    }  # fmt: skip
    configurations["3d_cascade_fullres"] = {"inherits_from": "3d_fullres", "previous_stage": "3d_lowres"}
    dataset.save()
    dataset.preprocess("3d_lowres")
    monkeypatch.setattr("nnunet_axial.training.launch.run_locally", run_here)
    settings = {"epochs": 1, "steps_per_epoch": 12, "learning_rate": 1e-2, "precision": "fp32", "seed": 0}
    (first,) = nnunet_axial.train_variants(
        901, configuration="3d_lowres", folds=[0], settings=settings
    ).folders
    (run,) = nnunet_axial.train_variants(
        901, configuration="3d_cascade_fullres", folds=[0], settings=settings
    ).folders

    images = dataset.files["organ-1"][0]
    nnunet_axial.predict_folder(nnunet_axial.Predictor(run, folds=[0]), images[0], tmp_path / "out")
    earlier = read(dataset, stock_prediction(first, images, tmp_path / "first"))[0]
    theirs = read(dataset, stock_prediction(run, images, tmp_path / "stock", earlier))[0]
    assert earlier.any() and np.mean(read(dataset, tmp_path / "out/organ-1.nii.gz")[0] == theirs) > 0.999

    nnunet_axial.predict_folder(
        nnunet_axial.Predictor(run, folds=[0], fast=True), images[0], tmp_path / "fast"
    )
    assert np.mean(read(dataset, tmp_path / "fast/organ-1.nii.gz")[0] == theirs) > 0.95
    exported = nnunet_axial.export_onnx(run, tmp_path / "onnx", folds=[0])
    low, full = json.loads(exported.description.read_text())["stages"]
    assert [path.name for path in exported.errors] == low["files"] + full["files"]
    assert full["input"]["shape"][1] == low["input"]["shape"][1] + len(full["previous_stage_values"]) > 1


@pytest.mark.parametrize(
    "name", ["ct with thick slices", "nrrd with regions over 255", "rgb png", "tiff stack"]
)
def test_a_file_that_cannot_be_read_is_named_and_the_others_finish(make, cli, tmp_path, name):
    dataset = make(KINDS[name])
    run = dataset.trained(steps_per_epoch=1)
    for case, damage in (
        ("organ-0", lambda data: data[: len(data) // 2]),
        ("organ-2", lambda data: b"<html>"),
    ):
        for path in (dataset.files[case][0][0], dataset.files[case][1]):
            path.write_bytes(damage(path.read_bytes()))
    outcome = cli("predict", dataset.raw / "imagesTr", tmp_path / "out", "--model", run, "--no-mirroring")
    assert (
        outcome.code == 1 and "Found 2 faults" in outcome.output and "Wrote 3 predictions" in outcome.output
    )
    assert all(str(dataset.files[case][0][0]) in outcome.output for case in ("organ-0", "organ-2"))

    outcome = cli("evaluate", tmp_path / "out", dataset.raw, "--out", tmp_path / "scores.csv")
    assert outcome.code == 1 and str(dataset.files["organ-0"][1]) in outcome.output
    assert list(nnunet_axial.read_table(tmp_path / "scores.csv").scores) == ["organ-1", "organ-3", "organ-4"]
    with pytest.raises(nnunet_axial.InputError, match="Found 2 faults"):
        nnunet_axial.evaluate_folders(tmp_path / "out", dataset.raw)


def test_a_refusal_by_brats_never_falls_back(make, cli, tmp_path):
    dataset = make(Kind())
    run = dataset.trained(steps_per_epoch=1)
    (tmp_path / "in").mkdir()
    shutil.copy(dataset.files["organ-0"][0][0], tmp_path / "in" / "BraTS2021_00001_0000.nii.gz")
    command = ("predict", tmp_path / "in", tmp_path / "out", "--model", run)
    outcome = cli(*command)
    assert outcome.code == 1 and "--edition none" in outcome.output and not (tmp_path / "out").exists()
    assert cli(*command, "--edition", "none").code == 0


def write_task(folder, channels):
    """As the Decathlon ships a task, with macOS's hidden files."""
    affine, random = np.diag([0.6, 0.6, 3.0, 1]), np.random.default_rng(0)
    for part, numbers in (("imagesTr", range(6)), ("labelsTr", range(6)), ("imagesTs", [9])):
        (folder / part).mkdir(parents=True)
        (folder / part / "._prostate_00.nii.gz").write_text("")
        for number in numbers:
            shape = (9, 8, 7) if part == "labelsTr" or len(channels) == 1 else (9, 8, 7, len(channels))
            voxels = random.integers(3 if part == "labelsTr" else 999, size=shape).astype(np.float32)
            nibabel.Nifti1Image(voxels, affine).to_filename(folder / part / f"prostate_{number:02d}.nii.gz")
    training = [{"image": f"./imagesTr/prostate_{number:02d}.nii.gz"} for number in range(6)]
    labels = {"0": "background", "1": "PZ", "2": "TZ"}
    content = {"modality": dict(enumerate(channels)), "labels": labels, "training": training, "test": []}
    (folder / "dataset.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize("channels", [["CT"], ["T2", "ADC"]])
def test_a_decathlon_task_converts_from_its_archive(nnunet_folders, cli, tmp_path, channels):
    task = write_task(tmp_path / "download" / "Task05_Prostate", channels)
    archive = shutil.make_archive(tmp_path / "task", "tar", task.parent)
    outcome = cli("convert", archive, "--id", 5)
    assert outcome.code == 0 and "Convention: plain" in outcome.output, outcome.output
    raw = nnunet_folders / "nnUNet_raw" / "Dataset005_Prostate"
    content = json.loads((raw / "dataset.json").read_text())
    assert content["labels"] == {"background": 0, "PZ": 1, "TZ": 2} and content["numTraining"] == 6
    assert list(content["channel_names"].values()) == channels
    for name in ("imagesTr/prostate_03", "imagesTs/prostate_09"):
        source, last = (
            nibabel.load(task / f"{name}.nii.gz"),
            nibabel.load(raw / f"{name}_000{len(channels) - 1}.nii.gz"),
        )
        np.testing.assert_array_equal(last.get_fdata(), source.get_fdata().reshape(9, 8, 7, -1)[..., -1])
        np.testing.assert_array_equal(last.affine, source.affine)
    folds = json.loads((raw / "splits_final.json").read_text())
    assert folds == generate_crossval_split([f"prostate_{number:02d}" for number in range(6)])

    (raw / "splits_final.json").write_text(json.dumps(folds[::-1]))
    assert nnunet_axial.convert_dataset(str(task), 5, overwrite=True).folds == folds[::-1]
    (task / "imagesTr" / "prostate_02.nii.gz").unlink()
    write_array(task / "labelsTr" / "prostate_04.nii.gz", np.zeros((7, 8, 8), np.uint8), (3, 0.6, 0.6))
    faults = nnunet_axial.convert_dataset(task, dry_run=True).survey.faults
    assert [fault.split(":")[0] for fault in faults] == ["prostate_02", "prostate_04"]


def test_every_public_name_imports():
    assert all(callable(getattr(nnunet_axial, name)) for name in nnunet_axial.__all__)
