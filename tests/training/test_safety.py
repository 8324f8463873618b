"""Each fault of stock nnU-Net, really caused."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from nnunetv2.run.run_training import maybe_load_checkpoint

from nnunet_axial.errors import InputError
from nnunet_axial.inference.checkpoints import read_checkpoint
from nnunet_axial.recipes.variants import VARIANTS
from nnunet_axial.training import trainers
from nnunet_axial.training.local import TRAIN
from nnunet_axial.training.trainers import AxialAttentionTrainer, LGMSUTrainer
from tests.tiny import same_weights, weights_in

KILLS = int(os.environ.get("NNUNET_AXIAL_TEST_KILLS", "2"))
both = pytest.mark.parametrize("kind", [AxialAttentionTrainer, LGMSUTrainer])


def resumed(dataset, *arguments, **settings):
    trainer = dataset.trainer(*arguments, resume=True, **settings)
    maybe_load_checkpoint(trainer, True, False)
    return trainer


def interrupt_in_epoch(trainer, epoch):
    step = trainer.train_step

    def interrupted(batch):
        result = step(batch)
        if trainer.current_epoch == epoch:
            raise KeyboardInterrupt
        return result

    trainer.train_step = interrupted
    with pytest.raises(KeyboardInterrupt):
        trainer.run_training()
    return trainer.fold_folder


def stored(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.suffix in (".pth", ".json")}


def relabel_files(dataset, old, new):
    for path in (dataset.raw / "labelsTr").iterdir():
        image = nibabel.load(path)
        labels = np.asarray(image.dataobj)
        nibabel.save(
            nibabel.Nifti1Image(np.where(labels == old, new, labels), image.affine, image.header), path
        )


def start(dataset, kind, **options):
    arguments = [
        dataset.name,
        kind.recipe_kind.configuration,
        "0",
        "-tr",
        kind.__name__,
        "-device",
        "cpu",
        "--c",
    ]
    return subprocess.Popen(
        [*TRAIN, *arguments], stdout=subprocess.PIPE, text=True, start_new_session=True, **options
    )


def wait_for(process, text):
    assert any(text in line for line in process.stdout)


@pytest.mark.parametrize("kind", [AxialAttentionTrainer, LGMSUTrainer][: 1 + (KILLS > 2)])
def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(dataset, kind):
    settings = {"epochs": KILLS + 3, "checkpoint_minutes": 0}
    folder, chance = dataset.trainer(kind, **settings).fold_folder, random.Random(0)
    assert start(dataset, kind).communicate() and (folder / "validation").exists()
    unbroken = weights_in(folder / "checkpoint_final.pth")
    shutil.rmtree(dataset.results)

    half_written = 0
    for kill in range(KILLS):
        for partial in folder.glob("*.pth.tmp"):
            partial.unlink()
        with start(dataset, kind) as process:
            wait_for(process, "Current learning rate")
            if kill % 2:
                while not any(folder.glob("*.pth.tmp")):
                    assert process.poll() is None
            else:
                time.sleep(chance.uniform(0, 2))
            process.kill()
        assert process.returncode == -signal.SIGKILL
        half_written += any(folder.glob("*.pth.tmp"))
    print(f"{half_written} of {KILLS} kills came during a checkpoint's write")
    assert list(folder.glob("*.pth"))
    with start(dataset, kind) as process:
        assert "epochs done" in process.communicate()[0]
    assert process.returncode == 0
    assert same_weights(weights_in(folder / "checkpoint_final.pth"), unbroken)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_leaves_no_worker_and_no_half_epoch_and_a_second_process_is_refused(dataset, number):
    settings = {"epochs": 1000, "steps_per_epoch": 30, "checkpoint_minutes": 0}
    folder = dataset.trainer(**settings).fold_folder
    environment = os.environ | {"nnUNet_n_proc_DA": "2"}
    with start(dataset, AxialAttentionTrainer, env=environment, preexec_fn=listen_to_interrupts) as process:
        wait_for(process, "Epoch 1")
        process.send_signal(signal.SIGSTOP)
        assert len(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()) >= 2
        with pytest.raises(InputError, match="Another process"):
            resumed(dataset, **settings).run_training()
        process.send_signal(number)
        process.send_signal(signal.SIGCONT)
        finished = 1 + process.communicate(timeout=30)[0].count("Epoch time")
    assert process.returncode != 0
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)
    checkpoint = read_checkpoint(folder / "checkpoint_latest.pth")
    assert checkpoint["current_epoch"] <= finished
    assert checkpoint["optimizer_state"]["state"][0]["step"] == 30 * checkpoint["current_epoch"]


def listen_to_interrupts():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore them


@pytest.mark.parametrize("variant", ["aabts", "aabts-quick", "lgmsu"])
def test_a_resume_equals_an_unbroken_run_and_skips_a_damaged_checkpoint(dataset, variant):
    recipe = VARIANTS[variant].recipe
    kind = getattr(trainers, recipe.trainer)
    settings = recipe.model_dump(exclude_defaults=True) | {"epochs": 3, "checkpoint_minutes": 0}
    unbroken = dataset.train(kind, **settings).network.state_dict()
    shutil.rmtree(dataset.results)
    folder = interrupt_in_epoch(dataset.trainer(kind, **settings), 2)
    (folder / "checkpoint_final.pth").write_bytes((folder / "checkpoint_latest.pth").read_bytes()[:5000])
    trainer = resumed(dataset, kind, **settings)
    assert trainer.current_epoch == 2
    trainer.run_training()
    assert same_weights(weights_in(folder / "checkpoint_final.pth"), unbroken)


def test_the_plateau_schedule_survives_a_resume(dataset):
    settings = {"epochs": 7, "checkpoint_minutes": 0, "schedule": "plateau", "learning_rate": 1e-20}
    interrupt_in_epoch(dataset.trainer(**settings), 3)
    trainer = resumed(dataset, **settings)
    trainer.run_training()
    assert trainer.logger.get_value("lrs", None) == [1e-20] * 5 + [5e-21] * 2


def test_runs_without_a_seed_differ(dataset):
    assert dataset.trainer(seed=None).seed != dataset.trainer(seed=None).seed


def test_a_failed_write_leaves_the_earlier_checkpoint_whole(dataset):
    settings = {"epochs": 3, "checkpoint_minutes": 0}
    folder = interrupt_in_epoch(dataset.trainer(**settings), 1)
    before, limits = weights_in(folder / "checkpoint_latest.pth"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
    try:
        with pytest.raises(InputError, match=r"Could not write .* File too large"):
            resumed(dataset, **settings).run_training()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert same_weights(weights_in(folder / "checkpoint_latest.pth"), before)
    assert not list(folder.glob("*.tmp"))


@both
def test_what_would_change_a_run_is_refused_before_it_touches_it(dataset, kind):
    folder = dataset.train(kind, epochs=1).fold_folder
    before = stored(dataset.results)
    with pytest.raises(InputError, match="Add --c"):
        dataset.train(kind, epochs=1)
    with pytest.raises(InputError, match="epochs was 1, now 5"):
        resumed(dataset, kind, epochs=5)
    with pytest.raises(InputError, match="learning_rate was"):
        dataset.train(kind, fold=1, epochs=1, learning_rate=0.5)
    with pytest.raises(InputError, match="has no fold 7"):
        dataset.train(kind, fold=7, epochs=1)
    splits = dataset.folder / "splits_final.json"
    splits.write_text(json.dumps(json.loads(splits.read_text())[::-1]))
    with pytest.raises(InputError, match="other cases"):
        resumed(dataset, kind, epochs=1, checkpoint_minutes=9).run_training()
    assert stored(dataset.results) == before and (folder / "checkpoint_final.pth") in before


def test_a_fold_that_has_only_just_started_holds_its_recipe(dataset):
    running = dataset.trainer()
    running.on_train_start()
    with pytest.raises(InputError, match="other settings"):
        dataset.train(fold=1, learning_rate=0.5)


def poison(trainer, steps):
    """Make the loss NaN in the training steps with these numbers."""
    trainer.initialize()
    count = iter(range(99))
    trainer.loss.register_forward_hook(
        lambda _, i, loss: loss * torch.nan if loss.requires_grad and next(count) in steps else loss
    )
    return trainer


@pytest.mark.parametrize(("kind", "precision"), [(LGMSUTrainer, "auto"), (AxialAttentionTrainer, "fp16")])
def test_a_nan_loss_stops_the_run_with_good_weights_on_disk(dataset, kind, precision):
    trainer = poison(dataset.trainer(kind, precision=precision, epochs=3), range(2, 99))
    with pytest.raises(InputError, match="NaN or infinite in epoch 1"):
        trainer.run_training()
    (path,) = trainer.fold_folder.glob("*.pth")
    assert all(tensor.isfinite().all() for tensor in weights_in(path).values())


@pytest.mark.parametrize(("before", "after"), [("fp16", "fp32"), ("fp32", "fp16")])
def test_a_run_goes_on_in_another_precision(dataset, before, after):
    folder = interrupt_in_epoch(dataset.trainer(precision=before, checkpoint_minutes=0), 1)
    trainer = resumed(dataset, AxialAttentionTrainer, precision=after)
    assert trainer.current_epoch == 1
    trainer.run_training()
    assert (folder / "checkpoint_final.pth").exists()


def test_a_step_that_the_scaler_skips_does_not_stop_the_run(dataset):
    trainer = poison(dataset.trainer(precision="fp16", epochs=1, steps_per_epoch=3), [1])
    trainer.run_training()
    assert trainer.grad_scaler.get_scale() < 65536
    assert np.isfinite(trainer.logger.get_value("train_losses", -1))


def test_nan_weights_are_never_saved(dataset):
    trainer = dataset.trainer()
    trainer.initialize()
    next(trainer.network.parameters()).data[0] = torch.nan
    with pytest.raises(InputError, match="weights became NaN"):
        trainer.save_checkpoint(str(trainer.fold_folder / "checkpoint_latest.pth"))
    assert not list(trainer.fold_folder.glob("*.pth"))


def test_a_label_outside_the_scheme_is_refused(make_dataset):
    dataset = make_dataset(edit=lambda dataset: relabel_files(dataset, 3, 4))
    with pytest.raises(InputError, match=f"{dataset.case_ids[0]}: it has the label 4"):
        dataset.train()


def test_a_wrong_region_order_and_a_newer_dataset_are_refused(dataset):
    dataset.dataset_json["regions_class_order"] = [2, 1, 3]
    with pytest.raises(InputError, match="regions_class_order"):
        dataset.train()
    dataset.dataset_json["nnunet_axial"]["format_version"] = 2
    with pytest.raises(InputError, match="Upgrade"):
        dataset.train()


def test_one_patient_never_lies_on_both_sides_of_a_fold(dataset):
    names = {
        case: f"BraTS-GLI-0000{number // 2}-00{number % 2}" for number, case in enumerate(dataset.case_ids)
    }
    for path in list((dataset.folder / "nnUNetPlans_3d_fullres").iterdir()):
        path.rename(path.with_name(names[path.name[:15]] + path.name[15:]))
    first, *others = names.values()
    splits = dataset.folder / "splits_final.json"
    splits.write_text(json.dumps([{"train": others, "val": [first]}]))
    with pytest.raises(InputError, match="BraTS-GLI-00000-000 and BraTS-GLI-00000-001"):
        dataset.train()
    splits.unlink()
    dataset.train()
    for fold in json.loads(splits.read_text()):
        assert not {case[:-4] for case in fold["train"]} & {case[:-4] for case in fold["val"]}


def test_without_enhancing_tumour_the_best_checkpoint_still_moves(make_dataset):
    dataset = make_dataset(edit=lambda dataset: relabel_files(dataset, 3, 2))
    trainer = dataset.trainer(epochs=3, steps_per_epoch=8, learning_rate=3e-3)
    trainer.initialize()
    trainer.network.decoder.seg_layers["1"].bias.data[:] = torch.tensor([0, 0, -50])  # never predicts it
    trainer.run_training()
    assert np.isfinite([trainer.logger.get_value(key, None) for key in ("train_losses", "ema_fg_dice")]).all()
    assert read_checkpoint(trainer.fold_folder / "checkpoint_best.pth")["current_epoch"] > 1


def test_a_validation_with_nothing_in_it_scores_a_number(dataset):
    trainer, nothing = dataset.trainer(), np.zeros(3, np.float32)
    trainer.on_validation_epoch_end(
        [{"loss": 0.0, "tp_hard": nothing, "fp_hard": nothing, "fn_hard": nothing}]
    )
    assert trainer.logger.get_value("ema_fg_dice", -1) == 0


def test_a_class_that_the_patches_lack_does_not_count(dataset):
    trainer = dataset.trainer()
    counts = {"tp_hard": np.array([1, 0, 0]), "fp_hard": np.array([2, 0, 9]), "fn_hard": np.zeros(3)}
    trainer.on_validation_epoch_end([{"loss": 0.0, **counts}])
    assert trainer.logger.get_value("mean_fg_dice", -1) == 0.5
