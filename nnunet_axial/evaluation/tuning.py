"""Choose post-processing on cross-validation predictions, and measure it on folds that had no say."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from nnunet_axial.brats.editions import stated_edition
from nnunet_axial.brats.scorings import Scoring
from nnunet_axial.data.splits import cross_validation, group_by_patient
from nnunet_axial.errors import InputError
from nnunet_axial.evaluation.pairing import PairedCase, for_each_case, scoring_for
from nnunet_axial.evaluation.postprocessing import RULES, Rules
from nnunet_axial.evaluation.results import patients_of, read_results
from nnunet_axial.scoring.scores import match_lesions, overlap_scores, reference_lesions, region_masks
from nnunet_axial.scoring.statistics import Difference, paired_differences
from nnunet_axial.terminal import some_of

# 0 switches a rule off. The 2021 winner took 200 for all ET; that of 2023 took 250, 150 and 100.
COMPONENT_THRESHOLDS_MM3 = (0, 5, 10, 25, 50, 100, 150, 250, 500)
TOTAL_THRESHOLDS_MM3 = (0, 50, 100, 200, 300, 500, 1000)


@dataclass(frozen=True)
class Trial:
    rule: str
    threshold_mm3: int
    """The best one on all cases. 0 if none helps."""
    held_out_gain: float
    is_kept: bool


@dataclass(frozen=True)
class Tuning:
    rules: Rules
    scoring: Scoring
    metric: str
    trials: list[Trial]
    before: np.ndarray
    after: np.ndarray
    """Both of shape (cases, regions). Each case is processed with thresholds chosen without its fold."""
    gain: Difference
    """In the mean over regions."""
    folds: int
    notes: list[str]


def _dice_by_threshold(
    case: PairedCase, scoring: Scoring, earlier: Sequence[Rules], rule: str, thresholds: Sequence[int]
) -> np.ndarray:
    """Shape (earlier, thresholds, regions): the Dice with `rule` applied after each set of earlier rules."""
    pair = case.read(spacing_from_affine=scoring.measures_affine)
    regions, lesion_rules = scoring.label_values(case.id, case.edition), scoring.rules_for(case.id)
    true = region_masks(pair.reference, regions)
    lesions = reference_lesions(true, lesion_rules) if lesion_rules else {}
    known: dict[bytes, list[float]] = {}  # most thresholds change nothing in most cases

    def dice(labels: np.ndarray) -> list[float]:
        masks = region_masks(labels, regions)
        if lesion_rules:
            matchings = match_lesions(masks, lesions, lesion_rules, pair.spacing_mm)
            return [matchings[region].dice() for region in scoring.regions]
        return [
            overlap_scores(masks[r], true[r], math.prod(pair.image_shape))["dice"] for r in scoring.regions
        ]

    def scores_after(rules: Rules) -> list[list[float]]:
        start, rows = rules.apply(pair.prediction, case.edition, pair.spacing_mm), []
        for labels in RULES[rule].outcomes(start, case.edition, pair.spacing_mm, thresholds):
            if (key := hashlib.sha256(labels.tobytes()).digest()) not in known:
                known[key] = dice(labels)
            rows.append(known[key])
        return rows

    distinct = {rules.describe(): rules for rules in earlier}
    tables = {description: scores_after(rules) for description, rules in distinct.items()}
    return np.array([tables[rules.describe()] for rules in earlier])


def tune_run(
    folder: Path,
    *,
    edition: str | None = None,
    scoring: str | None = None,
    task: str | None = None,
    workers: int | None = None,
) -> Tuning:
    """Try the rules in the order in which they apply, each on top of those that were kept. Saves nothing."""
    run = read_results(folder)
    cases = run.paired(run.fold_of, stated_edition(edition))
    chosen = scoring_for(cases, scoring, task)
    patient_of = patients_of(run.fold_of, [run])
    if len(set(patient_of.values())) < 2:
        raise InputError(f"{folder} has predictions for one patient only. Train more folds, then tune.")
    notes = [f"No prediction, so not used: {some_of(lacking)}."] if (lacking := run.unpredicted()) else []
    # Stock nnU-Net splits by case, so a patient is held out whole, with the fold of their first case.
    fold_of = {case: run.fold_of[patient] for case, patient in patient_of.items()}
    if len(set(fold_of.values())) == 1:
        parts = cross_validation(group_by_patient(run.fold_of, patient_of.__getitem__))
        fold_of = {case: number for number, part in enumerate(parts) for case in part["val"]}
        notes.append(f"Only one fold is trained, so its patients were split into {len(parts)} folds.")
    _, folds = np.unique([fold_of[case.id] for case in cases], return_inverse=True)

    # One choice without each fold, and a last one with all of them, which is the one to save.
    choices = [Rules()] * (int(folds.max()) + 2)
    everyone = np.arange(len(cases))
    trials, outcomes = [], []
    for name in (name for name, rule in RULES.items() if rule.region in chosen.regions):
        thresholds = COMPONENT_THRESHOLDS_MM3 if RULES[name].by_component else TOTAL_THRESHOLDS_MM3
        work = partial(_dice_by_threshold, scoring=chosen, earlier=choices, rule=name, thresholds=thresholds)
        dice = np.array(list(for_each_case(work, cases, f"Trying {name}", workers).values()))
        gains = (dice - dice[:, :, :1]).mean(axis=3)
        best = np.array([gains[folds != fold, fold].sum(axis=0).argmax() for fold in range(len(choices))])
        held_out_gain = float(gains[everyone, folds, best[folds]].mean())
        is_kept = held_out_gain > 0 and bool(best[-1])
        trials.append(Trial(name, thresholds[best[-1]], held_out_gain, is_kept))
        outcomes.append((dice[everyone, folds, 0], dice[everyone, folds, best[folds] * is_kept]))
        if is_kept:
            choices = [
                Rules({**rules.thresholds_mm3, name: thresholds[pick]}) if pick else rules
                for rules, pick in zip(choices, best, strict=True)
            ]

    before, after = outcomes[0][0], outcomes[-1][1]
    (gain,) = paired_differences(
        (after - before).mean(axis=1, keepdims=True), [patient_of[c.id] for c in cases]
    )
    metric = "lesion_dice" if chosen.tasks else "dice"
    rules = Rules(choices[-1].thresholds_mm3, chosen.title)
    return Tuning(rules, chosen, metric, trials, before, after, gain, len(choices) - 1, notes)
