import json
import re
import subprocess
import sys

import pytest
import submitit
import torch

from nnunet_axial.recipes.choices import choose
from nnunet_axial.recipes.settings import RECIPES
from nnunet_axial.recipes.variants import VARIANTS
from nnunet_axial.training import local
from nnunet_axial.training.preparation import ensure_planned
from nnunet_axial.training.runs import Run
from nnunet_axial.training.slurm import TrainingJob
from nnunet_axial.training.study import prepare_study

SHORT = ("--set", "epochs=1", "--set", "steps_per_epoch=2", "--device", "cpu", "--fold", "0")


def test_a_study_runs_skips_what_is_finished_and_never_redefines_it(cli, dataset):
    study = ("train", 900, "--variant", "nnunet", "--variant", "aabts", *SHORT)
    outcome = cli(*study)
    assert outcome.code == 0 and outcome.output.count("epoch 1/1") == 2, outcome.output
    assert cli(*study).output.count("already finished") == 2
    plans = (dataset.folder / "nnUNetPlans.json").read_text()
    outcome = cli(*study, "--set", "batch_size=3")
    assert outcome.code == 1 and "batch_size was 2, now 3" in outcome.output
    assert (dataset.folder / "nnUNetPlans.json").read_text() == plans
    assert json.loads(plans)["configurations"]["aabts"]["inherits_from"] == "3d_fullres"


def test_a_dry_run_writes_nothing_and_its_advice_fits(cli, dataset, nnunet_folders):
    def files():
        return {p: p.read_bytes() for p in nnunet_folders.rglob("*.*") if p.is_file() and p.suffix != ".lock"}

    before = files()
    command = ("train", 900, "--set", "patch_size=[128,128,128]", "--dry-run", "--card-gib")
    roomy = cli(*command, 80, "--set", "batch_size=16", "--variant", "aabts", "--variant", "nnunet").output
    assert roomy.count("patch 128x128x128, batch 16") == 2 and "does not fit" not in roomy
    advice = re.search(r"With (.*) it takes", cli(*command, 4, "--set", "batch_size=16").output)[1]
    followed = cli(*command, 4, *advice.split()).output
    assert "of 4.0 GiB" in followed and "does not fit" not in followed
    assert files() == before and not dataset.results.exists()


def test_a_script_in_the_working_folder_is_not_taken_for_a_library(cli, dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "statistics.py").write_text("raise SystemExit('the script ran')")
    outcome = cli("train", 900, *SHORT)
    assert outcome.code == 0 and "mean validation Dice" in outcome.output, outcome.output


def test_planning_works_without_loader_processes(make_dataset, monkeypatch):
    dataset = make_dataset(count=2)
    (dataset.folder / "nnUNetPlans.json").unlink()
    (dataset.folder / "dataset_fingerprint.json").unlink()
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")
    assert "3d_fullres" in json.loads(ensure_planned(900, "nnUNetPlans").read_text())["configurations"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((901,), "convert"),
        ((900, "--fold", 5), "has no fold 5"),
        ((900, "--set", "epochs"), "KEY=VALUE"),
        ((900, "--variant", "baseline-dice-ce"), "--target labels"),
        ((900, "--variant", "lgmsu", "--configuration", "3d_fullres"), "2D network"),
        ((900, "--device", "tpu"), "no device tpu"),
        ((900, "--tag", "a__b"), "tag"),
        ((900, "--from", "missing.pth"), "no checkpoint"),
    ],
)
def test_mistakes_are_refused_before_any_work(cli, dataset, arguments, message):
    outcome = cli("train", *arguments)
    assert outcome.code == 1 and message in outcome.output
    assert not dataset.results.exists()


def test_each_gpu_takes_one_run_at_a_time_and_a_failure_spares_the_rest(tmp_path, monkeypatch):
    program = (
        "import os, sys, time; card = os.environ['CUDA_VISIBLE_DEVICES']; os.mkdir(card); time.sleep(0.5); "
        "os.rename(card, f'{sys.argv[3]} on {card}'); sys.exit('broken' if sys.argv[3] == '0' else 0)"
    )
    monkeypatch.setattr(local, "TRAIN", [sys.executable, "-c", program])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    monkeypatch.chdir(tmp_path)
    runs = [Run(tmp_path / "Dataset900_X" / "T__p__c", str(fold), 1) for fold in range(4)]
    failures = local.run_locally(runs, [torch.device("cuda", index) for index in range(2)])
    assert failures == ["c, fold 0 ended with status 1:\nbroken"]
    names = sorted(path.name for path in tmp_path.iterdir())
    assert [name[0] for name in names] == list("0123") and {name[-1] for name in names} == {"5", "7"}


def test_a_submitted_job_trains_and_asks_to_be_requeued_as_it_is(dataset, tmp_path):
    (run,) = prepare_study(900, choose(["aabts"], {"epochs": 1, "steps_per_epoch": 1}), [0]).runs
    executor, arguments = submitit.LocalExecutor(tmp_path / "logs"), run.arguments("cpu", False)
    executor.update_parameters(timeout_min=10)
    executor.submit(TrainingJob(), arguments).result()
    assert run.is_finished()
    assert "--c" in TrainingJob().checkpoint(arguments).args[0]


def test_variants_lists_every_variant_and_setting(cli):
    first_words = {line.split()[0] for line in cli("variants").output.splitlines() if line.strip()}
    assert first_words >= {*VARIANTS, *(key for kind in RECIPES.values() for key in kind.model_fields)}


def test_help_does_not_import_torch():
    program = "import sys, nnunet_axial.cli.main; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
