"""Training tells the truth, and a user's mistake gets a message."""

import json
import struct

import nibabel
import numpy as np
import pytest
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

from nnunet_axial import InputError, Predictor, compare_runs, tune_run
from nnunet_axial.data.nifti import read_volume
from nnunet_axial.recipes.choices import choose
from nnunet_axial.training.mirroring import has_sides
from nnunet_axial.training.runs import Run
from nnunet_axial.training.samples import Batches
from nnunet_axial.training.slurm import sbatch_options, submit_to_slurm
from nnunet_axial.training.study import prepare_study
from nnunet_axial.training.trainers import AxialAttentionTrainer, PlainNnUNetTrainer
from tests.any_dataset import ORGANS, AnyDataset, Kind, write_plain_run
from tests.tiny import CPU
from tests.training.test_augmentation import Cases


@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_small_target_in_a_large_picture_is_oversampled(batch_size):
    cases = Cases(shape=(1, 200, 200))
    cases.labels[:] = 0
    cases.labels[0, 0, 150:153, 20:23] = 1
    batches = Batches(cases, (16, 16), [0], range(batch_size), 0.33, None, every_slice=True)
    share = np.mean([bool((sample.labels > 0).any()) for step in range(24) for sample in batches[step]])
    assert 0.25 <= share < 0.5


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["kidney_left", "kidney_right"], True),
        (["Left Lung", "Right Lung", "heart"], True),
        (["ParotidL", "ParotidR"], True),
        (["left atrium", "liver"], False),
        (["LV", "RV", "vertebra_L1", "vertebra_L2"], False),
    ],
)
def test_labels_with_sides(names, expected):
    assert has_sides(names) == expected


@pytest.mark.parametrize(
    ("trainer", "labels", "setting", "axes"),
    [
        (AxialAttentionTrainer, ORGANS, "0,1", (0, 1)),
        (PlainNnUNetTrainer, ORGANS, "none", None),
        (AxialAttentionTrainer, {"background": 0, "left eye": 1, "right eye": 2}, "auto", None),
    ],
)
def test_every_predictor_follows_the_mirror_axes(
    nnunet_folders, without_plots, monkeypatch, trainer, labels, setting, axes
):
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")
    run = AnyDataset(Kind(labels=labels)).trained(trainer, steps_per_epoch=1, mirror_axes=setting)
    stock = nnUNetPredictor(device=CPU, allow_tqdm=False)
    stock.initialize_from_trained_model_folder(str(run), (0,))
    assert stock.allowed_mirroring_axes == axes and tuple(Predictor(run).models[0].mirror_axes) == (
        axes or ()
    )


def test_the_attention_that_was_built_is_reported_and_none_is_refused(nnunet_folders, without_plots):
    dataset = AnyDataset(Kind())
    assert "attention on 1 level(s)" in prepare_study(901, choose(["aabts"], {}), [0]).notes[0]
    with pytest.raises(InputError, match="no level for attention"):
        prepare_study(901, choose(["aabts"], {"patch_size": "8,8,8"}), [0])
    with pytest.raises(InputError, match="no level for attention"):
        dataset.train(patch_size=[8, 8, 8])
    run = dataset.trained(steps_per_epoch=1)
    assert any("Attention on 1 level(s)" in log.read_text() for log in run.glob("fold_0/training_log*"))
    assert compare_runs([run, run]).contenders[0].run.settings()["recipe.attention_levels"] == "1"


def test_a_gain_too_small_to_show_keeps_no_rule(nnunet_folders):
    def with_speck(labels, number):
        labels[-1, -1, -1] = 1
        return labels

    reference = np.pad(np.ones((50, 50, 50), np.uint8), 2)
    result = tune_run(write_plain_run(nnunet_folders, "T__P__a", [reference] * 5, with_speck, ORGANS))
    assert 0 < result.trials[0].held_out_gain < 5e-6 and not result.rules.thresholds_mm3


def test_a_finished_fold_is_validated_again_for_its_probabilities(dataset):
    trainer = dataset.train()
    trainer.perform_actual_validation()
    run = Run(trainer.fold_folder.parent, "0", 2)
    assert run.is_finished() and not run.is_finished(probabilities=True)
    trainer.perform_actual_validation(save_probabilities=True)
    assert run.is_finished(probabilities=True)


@pytest.mark.parametrize(
    ("options", "gres"),
    [({"mem-per-gpu": "16G"}, "gpu:1"), ({"gres": "tmp:9G"}, "gpu:1,tmp:9G"), ({"gpus": "a100:1"}, None)],
)
def test_a_job_asks_for_one_gpu(options, gres):
    sbatch = sbatch_options(options, "cuda")
    assert sbatch.get("gres") == gres and ("mem" in sbatch) != ("mem-per-gpu" in options)


def test_nothing_leaves_its_sbatch_line(cli, tmp_path):
    for option, cause in (("cpus-per-task=8x", "number of cores"), ("comment=a\nrm x", "line break")):
        assert cause in cli("train", 900, "--slurm", "--slurm-option", option).output
    with pytest.raises(InputError, match="control character"):
        submit_to_slurm([], "cpu", {}, tmp_path / "a\nb")


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("splits_final.json", lambda folds: folds[0], "must hold a list of folds"),
        (
            "dataset.json",
            lambda d: d | {"labels": {"background": 0, "a": float("inf")}},
            "does not list `labels`",
        ),
        ("dataset.json", lambda d: d | {"nnunet_axial": {"format_version": "1"}}, "has '1' where"),
        ("dataset.json", lambda d: d | {"nnunet_axial": [1]}, "has [1] where"),
        ("dataset.json", lambda d: [d], "must hold entries by name"),
        ("nnUNetPlans.json", lambda plans: {}, "not nnU-Net's plans"),
    ],
)
def test_a_file_edited_wrongly_is_named(cli, dataset, name, change, cause):
    path = dataset.folder / name
    path.write_text(json.dumps(change(json.loads(path.read_text()))))
    outcome = cli("train", 900)
    assert outcome.code == 1 and str(path) in outcome.output and cause in outcome.output


def test_plans_from_before_nnunet_2_4_take_a_patch_size(dataset):
    configuration = dataset.plans["configurations"]["3d_fullres"]
    arguments = configuration.pop("architecture")["arch_kwargs"]
    configuration |= {
        "UNet_class_name": "PlainConvUNet", "UNet_base_num_features": 8, "unet_max_num_features": 16,
        "n_conv_per_stage_encoder": [2] * 3, "n_conv_per_stage_decoder": [2] * 2,
        "num_pool_per_axis": [2] * 3,
        "pool_op_kernel_sizes": arguments["strides"], "conv_kernel_sizes": arguments["kernel_sizes"],
    }  # fmt: skip
    dataset.save()
    prepare_study(900, choose(["aabts"], {"patch_size": "32,32,32"}), [0])
    assert len(dataset.train(patch_size=[32, 32, 32], epochs=1).bare_network.encoder.stages) == 4


def test_a_tiny_file_that_claims_gigabytes_takes_none(tmp_path, monkeypatch):
    content = bytearray(nibabel.Nifti1Image(np.zeros((2, 2, 2)), np.eye(4)).to_bytes())
    struct.pack_into("<3h", content, 42, 1024, 1024, 256)
    (tmp_path / "scan.nii").write_bytes(content)
    monkeypatch.setattr(np, "empty", None)
    with pytest.raises(InputError, match="truncated"):
        read_volume(tmp_path / "scan.nii")
