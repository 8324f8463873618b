import base64
import csv
import hashlib
import json
import os
import subprocess
import sys
import zipfile
from importlib import metadata
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
import torch
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

from nnunet_axial.brats.editions import EDITIONS
from nnunet_axial.brats.phantoms import write_phantoms
from nnunet_axial.brats.rules import RULES
from nnunet_axial.brats.schemes import describe_dataset
from nnunet_axial.errors import InputError
from nnunet_axial.evaluation.postprocessing import save_rules
from nnunet_axial.export import container_entry
from nnunet_axial.export.container_entry import run
from nnunet_axial.inference.predictor import Predictor
from nnunet_axial.scoring.rules import Rules

SHAPE = (20, 22, 18)
ARCHITECTURE = {
    "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
    "arch_kwargs": {
        "n_stages": 2, "features_per_stage": [8, 8], "conv_op": "torch.nn.Conv3d",
        "kernel_sizes": [[3] * 3] * 2, "strides": [[1] * 3, [2] * 3],
        "n_conv_per_stage": [1, 1], "n_conv_per_stage_decoder": [1],
    },
    "_kw_requires_import": ["conv_op"],
}  # fmt: skip
CONFIGURATION = {
    "preprocessor_name": "DefaultPreprocessor",
    "patch_size": [20, 20, 20],
    "spacing": [1, 1, 1],
    "normalization_schemes": ["ZScoreNormalization"] * 4,
    "use_mask_for_norm": [True] * 4,
    "architecture": ARCHITECTURE,
    **{f"resampling_fn_{kind}": "resample_data_or_seg_to_shape" for kind in ("data", "seg", "probabilities")},
    **{
        f"resampling_fn_{kind}_kwargs": {"is_seg": kind == "seg"} for kind in ("data", "seg", "probabilities")
    },
}
PLANS = {
    "image_reader_writer": "SimpleITKIO",
    "label_manager": "LabelManager",
    "transpose_forward": [0, 1, 2],
    "transpose_backward": [0, 1, 2],
    "foreground_intensity_properties_per_channel": {str(channel): {} for channel in range(4)},
    "configurations": {"3d_fullres": CONFIGURATION},
}


@pytest.fixture
def model(tmp_path):
    """Two folds of an untrained stock model, whose random weights give every label."""
    folder = tmp_path / "model"
    for fold in range(2):
        torch.manual_seed(fold)
        network = get_network_from_plans(*ARCHITECTURE.values(), 4, 3, deep_supervision=False)
        (folder / f"fold_{fold}").mkdir(parents=True)
        checkpoint = {
            "network_weights": network.state_dict(),
            "optimizer_state": {"momentum": torch.ones(10**6)},
            "trainer_name": "nnUNetTrainer",
            "init_args": {"configuration": "3d_fullres", "fold": fold},
            "inference_allowed_mirroring_axes": (0, 2),
        }
        torch.save(checkpoint, folder / f"fold_{fold}" / "checkpoint_final.pth")
    (folder / "plans.json").write_text(json.dumps(PLANS))
    (folder / "dataset.json").write_text(json.dumps(describe_dataset(EDITIONS["2021"], "regions")))
    return folder


def predictions(folder):
    return {path.name: np.asarray(nib.load(path).dataobj).tobytes() for path in folder.glob("*.nii.gz")}


def test_the_entry_point_predicts_from_the_wheel_as_predict_does(cli, tmp_path, model):
    case_ids = write_phantoms(tmp_path / "input", 2, shape=SHAPE, edition="2023")
    assert cli("container", tmp_path / "box", "--model", model).code == 0
    assert (
        cli("predict", tmp_path / "input", tmp_path / "expected", "--model", model, "--device", "cpu").code
        == 0
    )
    model.rename(tmp_path / "gone")
    (wheel,) = tmp_path.glob("box/*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    finished = subprocess.run(
        [sys.executable, "-v", "box/entrypoint.py", "input", "output"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site"), "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        check=True,
    )
    assert str(tmp_path / "site" / "nnunet_axial" / "inference" / "predictor.py") in finished.stderr
    assert all(f"{case_id}: " in finished.stdout for case_id in case_ids) and "8 hours" in finished.stdout
    assert sorted(os.listdir(tmp_path / "output")) == [f"{case_id}.nii.gz" for case_id in case_ids]
    assert predictions(tmp_path / "output") == predictions(tmp_path / "expected")
    assert all(set(labels) == {0, 1, 2, 3} for labels in predictions(tmp_path / "output").values())


@pytest.mark.parametrize(
    "options", [["--fold", 1], ["--no-mirroring"], ["--edition", "2023"], ["--no-postprocessing"]]
)
def test_options_and_tuned_rules_hold_for_one_flat_case(cli, tmp_path, model, options):
    save_rules(Rules(dict.fromkeys(RULES, 3.0)), model)
    (case_id,) = write_phantoms(tmp_path, 1, shape=SHAPE)
    cli("container", tmp_path / "box", "--model", model, *options)
    run(tmp_path / "box", tmp_path / case_id, tmp_path / "output")
    cli("predict", tmp_path / case_id, tmp_path / "same", "--model", model, *options)
    cli("predict", tmp_path / case_id, tmp_path / "default", "--model", model)
    assert (
        predictions(tmp_path / "output")
        == predictions(tmp_path / "same")
        != predictions(tmp_path / "default")
    )


def test_a_bad_case_does_not_cost_the_others(cli, tmp_path, model):
    bad, good = write_phantoms(tmp_path / "input", 2, shape=SHAPE)
    (tmp_path / "input" / bad / f"{bad}_t2.nii.gz").write_text("")
    cli("container", tmp_path / "box", "--model", model, "--model", model)
    with pytest.raises(InputError, match=f"{bad}_t2.nii.gz is empty"):
        run(tmp_path / "box", tmp_path / "input", tmp_path / "output")
    assert os.listdir(tmp_path / "output") == [f"{good}.nii.gz"]


def test_each_case_is_given_its_own_time(cli, tmp_path, model, monkeypatch, capsys):
    case_ids = write_phantoms(tmp_path / "input", 3, shape=SHAPE)
    cli("container", tmp_path / "box", "--model", model, "--fold", 0, "--no-mirroring")
    clock, costs, compute = [0], iter([10, 20, 60]), Predictor.compute

    def slow_compute(self, *arguments):
        clock[0] += next(costs)
        return compute(self, *arguments)

    monkeypatch.setattr(Predictor, "compute", slow_compute)
    monkeypatch.setattr(container_entry, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    run(tmp_path / "box", tmp_path / "input", tmp_path / "output")
    printed = capsys.readouterr().out
    assert all(
        f"{case_id}: {cost}.0 s" in printed for case_id, cost in zip(case_ids, [10, 20, 60], strict=True)
    )
    assert "30.0 s a case: about 960 such cases" in printed


def test_the_folder_holds_what_the_dockerfile_needs_and_no_more(cli, tmp_path, model):
    box = tmp_path / "box"
    cli("container", box, "--model", model)
    lines = [line.split() for line in (box / "Dockerfile").read_text().splitlines()]
    copied = [name for words in lines if words[0] == "COPY" for name in words[1:-1]]
    assert sorted(os.listdir(box)) == sorted([*copied, "Dockerfile"])
    assert [path.stat().st_size < 10**5 for path in box.rglob("*.pth")] == [True, True]

    requirements = (box / "requirements.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in requirements if not line.startswith("--"))
    assert {"nnunetv2", "torch", "simpleitk", "sympy"} <= pins.keys() and "pytest" not in pins
    assert all(
        metadata.version(name).split("+")[0] == version.split("+")[0] for name, version in pins.items()
    )

    with zipfile.ZipFile(next(box.glob("*.whl"))) as wheel:
        *_, record = wheel.namelist()
        rows = list(csv.reader(wheel.read(record).decode().splitlines()))
        assert [row[0] for row in rows] == wheel.namelist() and "nnunet_axial.pth" in wheel.namelist()
        for name, digest, _ in rows[:-1]:
            assert base64.urlsafe_b64decode(digest[7:] + "=") == hashlib.sha256(wheel.read(name)).digest()


def test_what_would_fail_in_the_container_is_refused_before(cli, tmp_path, model, monkeypatch):
    def refusal(output, *options):
        outcome = cli("container", output, "--model", model, *options)
        assert outcome.code == 1 and not (tmp_path / "box").exists()
        return outcome.output

    assert "not an empty folder" in refusal(model)
    assert "no checkpoint" in refusal(tmp_path / "box", "--fold", 4)
    assert "cannot be written" in refusal(tmp_path / "box", "--edition", "2024-ped")

    (tmp_path / "my_networks.py").write_text(
        "from dynamic_network_architectures.architectures.unet import PlainConvUNet\n"
        "class MyUNet(PlainConvUNet): ..."
    )
    monkeypatch.syspath_prepend(tmp_path)
    plans = json.dumps(PLANS).replace(ARCHITECTURE["network_class_name"], "my_networks.MyUNet")
    (model / "plans.json").write_text(plans)
    assert "needs MyUNet" in refusal(tmp_path / "box")
