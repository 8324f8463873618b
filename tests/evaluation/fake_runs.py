"""Results folders as nnU-Net leaves them, with predictions made from the references."""

import json
import shutil

import numpy as np

from nnunet_axial.brats.phantoms import write_phantoms
from nnunet_axial.conversion import convert_dataset
from nnunet_axial.data.nifti import read_labels, write_labels

PLANS = {
    "3d_fullres": {"batch_size": 2, "patch_size": [32, 32, 32]},
    "wide": {"inherits_from": "3d_fullres", "patch_size": [48, 48, 32], "recipe": {"epochs": 3}},
}


def log_text(epochs, seconds=2.0, loss=0.5):
    lines = []
    for epoch in epochs:
        lines += [
            "",
            f"Epoch {epoch}",
            "Current learning rate: 0.01",
            f"train_loss {loss - 0.1 * epoch**0.5:.4f}",
            f"val_loss {loss - 0.08 * epoch**0.5:.4f}",
            f"Pseudo dice [np.float32({1 - 1 / (epoch + 2):.4f}), np.float32(nan), np.float32(0.25)]",
            f"Epoch time: {seconds} s",
        ]
    return "".join(f"2026-09-30 10:00:00.123456: {line} \n" for line in lines)


def shifted(voxels):
    return lambda labels, case: np.roll(labels, voxels, axis=0)


def write_run(raw, name, predict, *, folds=None, seconds=2.0, epochs=3):
    """`raw` is a converted dataset, and `predict(labels, case)` works in nnU-Net's label order."""
    run = raw.parent.parent / "nnUNet_results" / raw.name / name
    run.mkdir(parents=True)
    shutil.copy(raw / "dataset.json", run)
    (run / "plans.json").write_text(json.dumps({"dataset_name": raw.name, "configurations": PLANS}))
    splits = [fold["val"] for fold in json.loads((raw / "splits_final.json").read_text())]
    for fold, cases in (folds or dict(enumerate(splits))).items():
        validation = run / f"fold_{fold}" / "validation"
        validation.mkdir(parents=True)
        log = log_text(range(epochs), seconds, loss=0.5 + 0.01 * len(list(run.iterdir())))
        (validation.parent / "training_log_2026_9_30_10_00_00.txt").write_text(log)
        (validation.parent / "debug.json").write_text(
            json.dumps({"num_epochs": str(epochs), "device": "cpu"})
        )
        for case in cases:
            reference = read_labels(raw / "labelsTr" / f"{case}.nii.gz")
            write_labels(validation / f"{case}.nii.gz", predict(reference.voxels.copy(), case), reference)
    return run


def write_dataset(root, monkeypatch, count=10, *, edition="2021", **options):
    """Phantoms, converted into `root`, which holds nnU-Net's folders."""
    monkeypatch.setenv("nnUNet_raw", str(root / "nnUNet_raw"))
    write_phantoms(root / "download", count, shape=(24, 28, 20), edition=edition)
    return convert_dataset(root / "download", 137, edition=edition, **options).folder
