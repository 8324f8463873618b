"""What we write remembers what it is."""

import shutil
import zipfile
from pathlib import Path

import nibabel
import numpy as np
import pytest
from nnunetv2.model_sharing.model_export import export_pretrained_model

from nnunet_axial import InputError, Predictor, convert_dataset, evaluate_folders, predict_folder, save_rules
from nnunet_axial.brats.phantoms import write_phantoms
from nnunet_axial.data.nifti import read_labels, write_labels
from nnunet_axial.data.records import record_path
from nnunet_axial.data.run_folders import RunFolder
from nnunet_axial.scoring.rules import Rules
from tests.faults.files import voxels_of
from tests.tiny import SHAPE


def zipped(folder):
    return Path(shutil.make_archive(folder, "zip", folder))


def copied(folder, name="copy"):
    """The label files alone."""
    target = folder.parent / name
    target.mkdir()
    for path in folder.glob("*.nii.gz"):
        shutil.copy(path, target)
    return target


def dice_of(*arguments, **options):
    scores = evaluate_folders(*arguments, **options).table.scores
    return {
        (case, region): value
        for case in scores
        for (region, name), value in scores[case].items()
        if name == "dice"
    }


@pytest.mark.parametrize("carry", [Path, zipped, copied])
def test_an_adult_model_on_paediatric_cases_is_read_as_written(cli, predictor, tmp_path, carry):
    (case,) = write_phantoms(tmp_path / "ped", 1, shape=SHAPE, edition="2024-ped")
    predict_folder(predictor, tmp_path / "ped", tmp_path / "out", edition="2023")
    found = voxels_of(tmp_path / "out" / f"{case}.nii.gz") == 3
    true = voxels_of(tmp_path / "ped" / case / f"{case}-seg.nii.gz") == 1
    predictions = carry(tmp_path / "out")
    assert (
        dice_of(predictions, tmp_path / "ped")[case, "ET"]
        == 2 * (found & true).sum() / (found.sum() + true.sum())
        > 0
    )
    outcome = cli(
        "submit",
        predictions,
        "--cases",
        tmp_path / "ped",
        "--edition",
        "2024-ped",
        "--out",
        tmp_path / "s.zip",
    )
    assert outcome.code == 1 and "written in the labels of edition 2023" in outcome.output


def test_copies_of_files_in_nnunets_order_are_read_in_it_or_refused(nnunet_folders, monkeypatch, tmp_path):
    write_phantoms(download := tmp_path / "download", 2, shape=SHAPE, edition="2023")
    labels = convert_dataset(download, 1).folder / "labelsTr"
    copy = shutil.copytree(labels, tmp_path / "copy")
    assert set(dice_of(zipped(copy), download).values()) == {1}

    for path in labels.iterdir():  # as another program writes them, without our note
        write_labels(path, read_labels(path).voxels, read_labels(path))
        shutil.copy(path, copy)
    assert set(dice_of(copy, download).values()) == {1}
    monkeypatch.delenv("nnUNet_raw")
    (copy / "summary.json").write_text("{}")
    with pytest.raises(InputError, match="--labels nnunet or --labels edition"):
        dice_of(zipped(copy), download)
    references = shutil.copytree(labels, tmp_path / "labelsTr")
    with pytest.raises(InputError, match="--reference-labels"):
        dice_of(labels, references)
    assert set(dice_of(labels, references, reference_labels="nnunet").values()) == {1}


def test_a_relabelled_file_that_kept_our_note_is_not_believed(nnunet_folders, tmp_path):
    (case,) = write_phantoms(download := tmp_path / "download", 1, shape=SHAPE, edition="2023")
    image = nibabel.load(convert_dataset(download, 1).folder / "labelsTr" / f"{case}.nii.gz")
    swapped = np.array([0, 2, 1, 3], np.uint8)[np.asarray(image.dataobj)]
    (tmp_path / "out").mkdir()
    nibabel.Nifti1Image(swapped, image.affine, image.header).to_filename(tmp_path / "out" / f"{case}.nii.gz")
    with pytest.raises(InputError, match="edited since we wrote it"):
        dice_of(tmp_path / "out", download)
    assert set(dice_of(tmp_path / "out", download, labels="edition").values()) == {1}


def test_a_validation_keeps_its_order_when_it_is_copied(make_dataset, tmp_path):
    dataset = make_dataset(count=2, edition="2023")
    trainer = dataset.train()
    trainer.perform_actual_validation()
    validation = trainer.fold_folder / "validation"
    copy = shutil.move(copied(validation), tmp_path)
    assert dice_of(copy, dataset.download, only_predicted=True) == dice_of(
        validation, dataset.download, only_predicted=True
    )
    assert "nnU-Net's label order" in evaluate_folders(copy, dataset.download).prediction_orders[0]


def test_a_mixture_of_two_models_is_refused(cli, trained, predictor, case, tmp_path):
    out, submit = tmp_path / "out", ("--cases", trained.download, "--out", tmp_path / "s.zip")
    predict_folder(predictor, trained.download, out)
    predict_folder(Predictor(trained.aabts, folds=[1], mirroring=False), case, out)
    assert len(dice_of(out, trained.download)) == 15  # each fold may predict its own cases
    assert "different models or weights" in cli("submit", zipped(out), *submit).output
    predict_folder(Predictor(trained.stock, mirroring=False), case, out)
    with pytest.raises(InputError, match="different models or weights"):
        dice_of(out, trained.download)
    predict_folder(predictor, trained.download, out)
    assert cli("submit", out, *submit).code == 0
    record_path(out / f"{case.name}.nii.gz").unlink()
    assert "was stopped" in cli("submit", out, *submit, "--overwrite").output


def test_a_reference_is_never_a_prediction(cli, trained, predictor, tmp_path):
    download = shutil.copytree(trained.download, tmp_path / "dl")
    archive, (first, *others) = zipped(download), trained.case_ids
    predict_folder(predictor, download / first, download / "predictions")
    assert evaluate_folders(download, archive).table.missing == tuple(others)
    outcome = cli("submit", download, "--cases", download, "--out", tmp_path / "s.zip")
    assert outcome.code == 1 and outcome.output.count("there is no prediction") == 4


def test_rules_survive_nnunets_export_and_go_when_they_are_deleted(model, trained, tmp_path, monkeypatch):
    path = save_rules(Rules({"small_et": 200}), model)
    for name in ("progress.png", "validation/summary.json"):
        (model / "fold_0" / name).parent.mkdir(exist_ok=True)
        (model / "fold_0" / name).write_text("{}")
    monkeypatch.setenv("nnUNet_results", str(model.parents[1]))
    export_pretrained_model(
        trained.name, str(tmp_path / "model.zip"), ("3d_fullres",), "AxialAttentionTrainer", folds=(0,)
    )
    zipfile.ZipFile(tmp_path / "model.zip").extractall(tmp_path / "imported")
    assert Predictor(tmp_path / "imported" / trained.name / model.name).rules == Rules({"small_et": 200})
    path.unlink()
    assert Predictor(model).rules is None


def test_only_finished_numbered_folds_join_unless_named(model):
    shutil.copytree(model / "fold_0", model / "fold_0_old")
    (model / "fold_1" / "checkpoint_final.pth").unlink()
    run = RunFolder.open(model)
    assert [path.parent.name for which in ("final", "best") for path in run.checkpoints((), which)] == [
        "fold_0"
    ] * 2
    assert run.checkpoints([1], "best")[0].is_file()


def test_archives_beside_unpacked_cases_are_opened(trained, predictor, tmp_path):
    source = tmp_path / "in"
    for number, case in enumerate(trained.case_ids[:3]):
        shutil.copytree(trained.download / case, source / ("HGG" if number else "LGG") / case)
    zipped(source / "HGG"), zipped(source / "LGG")
    shutil.rmtree(source / "LGG")
    for _ in range(2):
        report = predict_folder(predictor, source, source / "out")
        assert list(report.sizes) == trained.case_ids[:3] and not report.faults
