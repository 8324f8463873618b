import json

import numpy as np
import pytest

from nnunet_axial.brats.rules import RULES
from nnunet_axial.data.nifti import read_labels, write_labels
from nnunet_axial.data.run_folders import RunFolder
from nnunet_axial.evaluation.postprocessing import load_rules, save_rules
from nnunet_axial.evaluation.tuning import tune_run
from nnunet_axial.scoring.rules import Rules
from tests.evaluation.fake_runs import shifted, write_dataset, write_run

NAME = "T__P__3d_fullres"


@pytest.fixture
def raw(nnunet_folders, monkeypatch):
    """Five folds of two cases, each a cube of oedema around 512 mm³ of necrosis, with no enhancing tumour."""
    raw = write_dataset(nnunet_folders, monkeypatch)
    for path in (raw / "labelsTr").iterdir():
        like = read_labels(path)
        labels = np.zeros_like(like.voxels)
        labels[1:13, 1:13, 1:13] = 1
        labels[3:11, 3:11, 3:11] = 2
        write_labels(path, labels, like)
    return raw


def fold_cases(raw, fold):
    return json.loads((raw / "splits_final.json").read_text())[fold]["val"]


def with_false_et(labels, case):
    labels[4:8, 4:8, 4:8] = 3
    return labels


def with_far_speck(labels, case):
    labels[20:22, 24:26, 16:18] = 1
    return labels


def test_false_enhancing_tumour_is_tuned_away_and_saved(cli, raw):
    run = write_run(raw, NAME, with_false_et)
    assert (
        "Nothing was written" in cli("tune", run, "--dry-run").output
        and load_rules(RunFolder.open(run), RULES) is None
    )
    assert "Mean gain: +0.3333" in cli("tune", run).output
    assert load_rules(RunFolder.open(run), RULES) == Rules({"small_et": 100}, "legacy")


def test_the_gain_is_that_of_the_scoring_named(raw):
    run = write_run(raw, NAME, with_far_speck)
    legacy, lesion_wise = tune_run(run), tune_run(run, scoring="lesionwise-2023")
    assert legacy.rules.thresholds_mm3 == lesion_wise.rules.thresholds_mm3 == {"wt_components": 10}
    assert legacy.gain.mean == pytest.approx(8 / (2 * 12**3 + 8) / 3)
    assert lesion_wise.gain.mean == pytest.approx(0.5 / 3)
    assert tune_run(run, scoring="lesionwise-2024").rules.thresholds_mm3 == {}  # it ignores specks itself


def test_a_rule_that_helps_only_the_fold_that_chose_it_is_not_kept(raw):
    lucky = fold_cases(raw, 0)
    result = tune_run(
        write_run(raw, NAME, lambda labels, case: with_false_et(labels, case) if case in lucky else labels)
    )
    (trial,) = (trial for trial in result.trials if trial.rule == "small_et")
    assert (trial.threshold_mm3, trial.held_out_gain, trial.is_kept) == (100, 0, False)
    assert result.rules.thresholds_mm3 == {} and np.array_equal(result.before, result.after)


def test_when_nothing_helps_earlier_rules_are_withdrawn(cli, raw):
    run = write_run(raw, NAME, shifted(0))
    save_rules(Rules({"small_et": 200}), run)
    assert "No rule helps" in cli("tune", run).output and load_rules(RunFolder.open(run), RULES) is None


def test_one_fold_is_split_by_patient_and_training_cases_are_never_used(cli, raw):
    cases = fold_cases(raw, 0)
    result = tune_run(write_run(raw, NAME, with_false_et, folds={3: cases, "all": fold_cases(raw, 1)}))
    assert (len(result.before), result.folds, result.rules.thresholds_mm3) == (2, 2, {"small_et": 100})
    assert (
        "one patient only"
        in cli("tune", write_run(raw, "T__P__2d", with_false_et, folds={0: cases[:1]})).output
    )


@pytest.mark.parametrize(
    ("options", "metric", "sign"),
    [
        (("--scoring", "panoptica-2026", "--task", "MET"), "large_nsd", "gain: +"),
        (("--scoring", "panoptica-2026"), "all_f1", "gain: +"),
        ((), "hausdorff", "change: -"),
    ],
)
def test_the_metric_that_is_named_is_improved(cli, raw, options, metric, sign):
    run = write_run(raw, NAME, with_far_speck)
    assert f"Mean {sign}" in cli("tune", run, "--metric", metric, *options).output
    assert load_rules(RunFolder.open(run), RULES).thresholds_mm3 == {"wt_components": 10}
    assert "takes one of" in cli("tune", run, "--metric", "lesion_dice", *options).output
