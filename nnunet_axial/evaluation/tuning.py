"""Choose post-processing on cross-validation predictions, and measure it on folds that had no say."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from nnunet_axial.conventions import BratsOptions, Convention, patients_of
from nnunet_axial.data.cases import Pairing
from nnunet_axial.data.parallel import map_cases
from nnunet_axial.data.schemes import Regions
from nnunet_axial.data.splits import balanced_folds
from nnunet_axial.errors import InputError, refuse_faults
from nnunet_axial.evaluation.contenders import unseen_cases
from nnunet_axial.evaluation.pairing import PairReader, by_case
from nnunet_axial.evaluation.results import Results, read_results
from nnunet_axial.scoring.averages import row_means
from nnunet_axial.scoring.metrics import METRICS, Metric
from nnunet_axial.scoring.rules import Rule, Rules
from nnunet_axial.scoring.scores import Pair, score_pair
from nnunet_axial.scoring.scorings import Scoring
from nnunet_axial.scoring.statistics import Difference, paired_differences
from nnunet_axial.scoring.trials import Trials
from nnunet_axial.terminal import some_of

LEAST_GAIN = 1e-5  # in the mean score; less is a few voxels' luck


@dataclass(frozen=True)
class Trial:
    rule: str
    threshold_mm3: float
    """The best one on all cases, in the unit of the rules. 0 if none helps."""
    held_out_gain: float
    is_kept: bool


@dataclass(frozen=True)
class Tuning:
    rules: Rules
    folder: Path
    convention: Convention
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


@dataclass(frozen=True)
class Round:
    """Rules that touch no region in common, and so can be tried in one pass over the cases."""

    rules: dict[str, Rule]
    columns: dict[str, list[int]]  # for each rule, the regions whose scores it can change


def tune_run(
    folder: Path | str,
    *,
    metric: str | None = None,
    patients: Path | str | None = None,
    edition: str | None = None,
    scoring: str | None = None,
    task: str | None = None,
    workers: int | None = None,
) -> Tuning:
    """Try the rules in the order in which they apply, each on top of those that were kept. Saves nothing."""
    run = read_results(folder, BratsOptions(edition, scoring, task))
    notes = [f"No prediction, so not used: {some_of(lacking)}."] if (lacking := run.unpredicted()) else []
    known = patients_of([run.run.description], patients, run.held_out)
    cases = unseen_cases({"": run}, list(run.held_out), known, notes)
    convention, pairings = run.convention, run.paired(cases)
    chosen = convention.scoring(pairings)
    metric = _checked_metric(metric, chosen, pairings[0])
    patient_of = known.first_cases(cases)
    if len(set(patient_of.values())) < 2:
        raise InputError(f"{folder} has predictions for one patient only. Train more folds, then tune.")
    fold_of = _folds_by_patient(run, patient_of, notes)
    _, folds = np.unique([fold_of[pairing.case.id] for pairing in pairings], return_inverse=True)
    reader = PairReader(convention, ignore_affine=True, measures_affine=chosen.measures_affine)
    example = convention.read_labels(pairings[0].reference.path)

    # One choice without each fold, and a last one with all of them, which is the one to save.
    choices = [Rules({}, chosen.title, example.size_unit, convention.rules)] * (int(folds.max()) + 2)
    everyone = np.arange(len(pairings))
    trials, before = [], None
    for each in _rounds(convention.rules, chosen, pairings[0].case.scheme.regions):
        ladders = {rule: rule.thresholds(example.voxel_size) for rule in each.rules.values()}
        work = partial(
            _scores_by_step, reader=reader, scoring=chosen, metric=metric, earlier=choices, ladders=ladders
        )
        outcomes = map_cases(
            work, by_case(pairings), f"Trying {some_of(each.rules, 2)}", workers, holds_gil=True
        )
        refuse_faults(outcomes.faults)
        scores = np.array(list(outcomes.results.values()))  # (cases, choices, steps, regions)
        after = scores[everyone, folds, 0]
        before = after.copy() if before is None else before
        for name, rule in each.rules.items():
            own = scores[..., each.columns[name]]
            best, held_out_gain = _best_steps(own, folds, len(chosen.regions), METRICS[metric])
            is_kept = held_out_gain >= LEAST_GAIN and bool(best[-1])
            trials.append(Trial(name, ladders[rule][best[-1]], held_out_gain, is_kept))
            if is_kept:
                after[:, each.columns[name]] = own[everyone, folds, best[folds]]
                choices = [
                    _with(rules, name, ladders[rule][step]) for rules, step in zip(choices, best, strict=True)
                ]

    assert before is not None
    perfect = METRICS[metric].perfect
    is_absent = np.isnan(before) & np.isnan(after) & chosen.whole_regions.leaves_out_absent
    before, after = (np.where(is_absent, np.nan, np.nan_to_num(own, nan=perfect)) for own in (before, after))
    changes = row_means(after - before)
    if np.isnan(changes).all():
        raise InputError(f"No case of {folder} has a value for {metric}.")
    (gain,) = paired_differences(changes[:, None], [patient_of[pairing.case.id] for pairing in pairings])
    fold_count = len(choices) - 1
    return Tuning(
        choices[-1], run.folder, convention, chosen, metric, trials, before, after, gain, fold_count, notes
    )


def _checked_metric(metric: str | None, scoring: Scoring, example: Pairing) -> str:
    """By default the scoring's own Dice."""
    rules, blank = scoring.of_case[example.case.id], np.zeros((2, 2, 2), np.uint8)
    scored = score_pair(Pair.cropped(blank, blank, (1, 1, 1)), rules.regions, rules.lesions)
    offered = [
        name for name in dict.fromkeys(name for _, name in scored) if METRICS[name].is_perfect_if_undefined
    ]
    if metric and metric not in offered:
        raise InputError(f"Under {scoring.name}, --metric takes one of: {', '.join(offered)}.")
    return metric or next(name for name in ("global_dice", "lesion_dice", "dice") if name in offered)


def _folds_by_patient(run: Results, patient_of: Mapping[str, str], notes: list[str]) -> dict[str, int]:
    """Each case's fold. If there is only one, its patients are split."""
    fold_of = {case: run.held_out[patient].fold for case, patient in patient_of.items()}
    if len(set(fold_of.values())) > 1:
        return fold_of
    groups: dict[str, list[str]] = {}
    for case, patient in patient_of.items():
        groups.setdefault(patient, []).append(case)
    parts = balanced_folds(list(groups.values()))
    notes.append(f"The cases are all from one fold, so their patients were split into {len(parts)} folds.")
    return {case: number for number, part in enumerate(parts) for case in part["val"]}


def _rounds(rules: Mapping[str, Rule], scoring: Scoring, values: Regions) -> list[Round]:
    fitting = {name: rule for name, rule in rules.items() if rule.region in scoring.regions}
    every_value = [value for region in scoring.regions for value in values.get(region, ())]
    are_exclusive = not scoring.tasks and len(set(every_value)) == len(every_value)
    if are_exclusive:
        return [
            Round(fitting, {name: [scoring.regions.index(rule.region)] for name, rule in fitting.items()})
        ]
    all_columns = list(range(len(scoring.regions)))
    return [Round({name: rule}, {name: all_columns}) for name, rule in fitting.items()]


def _scores_by_step(
    pairing: Pairing,
    reader: PairReader,
    scoring: Scoring,
    metric: str,
    earlier: Sequence[Rules],
    ladders: Mapping[Rule, Sequence[float]],
) -> np.ndarray:
    """Shape (earlier, steps, regions): the scores with the rules applied after each set of earlier rules."""
    pair, _ = reader.read(pairing)
    trials = Trials(pair, pairing.case.scheme, scoring, pairing.case.id, metric)
    distinct = {rules.describe(): rules for rules in earlier}
    tables = {description: trials.scores_by_step(rules, ladders) for description, rules in distinct.items()}
    return np.array([tables[rules.describe()] for rules in earlier])


def _best_steps(
    scores: np.ndarray, folds: np.ndarray, regions: int, metric: Metric
) -> tuple[np.ndarray, float]:
    """The best step for each choice, and what those gain on the folds that were left out of them."""
    scores = np.nan_to_num(scores, nan=metric.perfect)  # for a region that is rightly absent
    gains = (scores - scores[:, :, :1]).sum(axis=3) / regions * (1 if metric.higher_is_better else -1)
    best = np.array([gains[folds != fold, fold].sum(axis=0).argmax() for fold in range(gains.shape[1])])
    held_out = gains[np.arange(len(folds)), folds, best[folds]]
    return best, float(held_out.mean())


def _with(rules: Rules, name: str, threshold: float) -> Rules:
    return replace(rules, thresholds_mm3={**rules.thresholds_mm3, name: threshold}) if threshold else rules
