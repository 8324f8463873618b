"""The choice of settings, on machines whose timings are a formula."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnunet_axial.errors import InputError
from nnunet_axial.recipes.choices import choose
from nnunet_axial.recipes.plans import entries_for, plain_configuration
from nnunet_axial.storage import read_json
from nnunet_axial.training.budget import parse_budget, pick_settings
from nnunet_axial.training.stopwatch import Timings

BASE = plain_configuration(128, (32, 64, 128, 256, 320, 320)) | {"spacing": [1, 1, 1], "batch_size": 4}


def timings_of(recipe, speed):
    width = getattr(recipe, "width", None) or 32
    step = width**2 * math.prod(recipe.patch_size or BASE["patch_size"]) * (recipe.batch_size or 4) / speed
    return Timings(10, step, step / 3, checkpoint=0.3, plot=1, final_validation=20 * step)


def picked(variant, seconds, speed=1e9, **stated):
    (choice,) = choose([variant], stated)
    settings = pick_settings(
        choice, BASE, seconds, lambda own: timings_of(choice.with_settings(own).recipe, speed)
    )
    assert not settings.keys() & stated.keys()
    return choice.with_settings(settings).recipe


def duration(recipe, speed):
    """Epoch by epoch, as the trainer goes, if every epoch is the best yet."""
    timings = timings_of(recipe, speed)
    clock = saved_at = timings.start
    for _ in range(recipe.epochs):
        clock += recipe.steps_per_epoch * timings.step + recipe.validation_steps * timings.validation_step
        clock += timings.checkpoint
        if clock - saved_at > 60 * recipe.checkpoint_minutes:
            clock = saved_at = clock + timings.checkpoint + timings.plot
    return clock + timings.checkpoint + timings.plot + timings.final_validation


@given(
    st.sampled_from(["baseline-quick", "aabts", "nnunet"]),
    st.integers(1_500, 200_000),
    st.sampled_from([1e9, 1e10, 1e11]),
    st.sampled_from([{}, {"epochs": 7}, {"batch_size": 3}, {"patch_size": "96,96,96"}]),
)
def test_the_run_fills_its_budget_with_settings_that_can_be_built(variant, seconds, speed, stated):
    recipe = picked(variant, seconds, speed, **stated)
    assert duration(recipe, speed) == pytest.approx(seconds, rel=0.05)
    assert entries_for(recipe, BASE)


def test_more_time_buys_a_larger_run_up_to_the_planned_one():
    recipes = [picked("aabts-quick", seconds) for seconds in (60, 300, 3_000, 12_000, 40_000, 400_000)]
    costs = [timings_of(recipe, 1).step for recipe in recipes]
    assert costs == sorted(set(costs))
    assert (recipes[-1].width, recipes[-1].batch_size, recipes[-1].patch_size) == (32, 4, (128, 128, 128))


@pytest.mark.parametrize("variant", ["nnunet", "aabts", "baseline"])
def test_a_published_variant_keeps_its_network(variant):
    recipe = picked(variant, 3_000)
    assert not (recipe.patch_size or recipe.batch_size or getattr(recipe, "width", None))


def test_a_budget_that_cannot_be_met_is_refused():
    with pytest.raises(InputError, match="learns nothing"):
        picked("nnunet", 300)
    with pytest.raises(InputError, match="too long to fill"):
        picked("nnunet", 3_000, steps_per_epoch=250)


def test_a_time_needs_its_unit():
    assert [parse_budget(text) for text in ("90s", "30m", "1.5H", "1h30m", "2d")] == [
        90,
        1800,
        5400,
        5400,
        172800,
    ]
    for text in ("30", "0m", "-5m", "soon", "999d", "5m3"):
        with pytest.raises(InputError, match="--budget"):
            parse_budget(text)


def test_seeds_share_one_choice_and_a_resume_never_chooses_again(cli, dataset, monkeypatch):
    trials = []
    monkeypatch.setattr(
        "nnunet_axial.training.budget.time_trial",
        lambda trial: trials.append(trial) or Timings(0, 0.5, 0, 0, 0, 0),
    )

    def start_the_first(runs, *_):
        runs[0].folder.mkdir(exist_ok=True)
        (runs[0].folder / "checkpoint_best.pth").touch()

    monkeypatch.setattr("nnunet_axial.training.launch.run_locally", start_the_first)
    command = ("train", 900, "--variant", "baseline-quick", "--fold", 0, "--fold", 1, "--device", "cpu")
    outcome = cli(*command, "--budget", "10m", "--seeds", 2)
    assert "--set width=16" in outcome.output and "--set epochs=20 --set steps_per_epoch=60" in outcome.output
    timed = len(trials)
    assert "budget is not applied" in cli(*command, "--budget", "2h", "--seeds", 3).output
    assert len(trials) == timed
    configurations = read_json(dataset.folder / "nnUNetPlans.json")["configurations"]
    repeats = [configurations[f"baseline-quick-seed{seed}"] for seed in (1, 2, 3)]
    assert [each["recipe"].pop("seed") for each in repeats] == [1, 2, 3]
    assert repeats[0] == repeats[1] == repeats[2] and repeats[0]["recipe"]["steps_per_epoch"] == 60
    assert repeats[0]["architecture"]["arch_kwargs"]["features_per_stage"] == [16, 32, 32]


def test_the_real_trainer_is_timed_and_leaves_nothing_behind(cli, dataset, nnunet_folders):
    outcome = cli("train", 900, "--fold", 0, "--device", "cpu", "--budget", "1s")
    assert outcome.code == 1 and "leaves aabts 0 steps" in outcome.output, outcome.output
    assert not any((nnunet_folders / "nnUNet_results").iterdir())
