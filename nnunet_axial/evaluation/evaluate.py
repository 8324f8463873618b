"""Score a folder of predictions against a folder of references."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from nnunet_axial.conventions import BratsOptions, Convention, OrderName, choose_convention
from nnunet_axial.data.cases import Pairing
from nnunet_axial.data.descriptions import description_for
from nnunet_axial.data.images import Unit
from nnunet_axial.data.parallel import map_cases
from nnunet_axial.data.records import records_of, refuse_mixture
from nnunet_axial.data.run_folders import locate_run
from nnunet_axial.data.sources import open_source
from nnunet_axial.errors import InputError, refuse_faults
from nnunet_axial.evaluation.pairing import PairReader
from nnunet_axial.evaluation.provenance import seen_cases, validating_fold
from nnunet_axial.evaluation.tables import ScoreTable
from nnunet_axial.scoring.scores import Scores, score_pair, worst_scores
from nnunet_axial.scoring.scorings import PLAIN, CaseRules, RegionRules, Scoring
from nnunet_axial.terminal import some_of


@dataclass(frozen=True)
class Evaluation:
    table: ScoreTable
    convention: Convention
    scoring: Scoring
    prediction_orders: list[str]
    reference_orders: list[str]
    notes: list[str]
    faults: list[str]  # of the cases that are not in the table


@dataclass(frozen=True)
class Scored:
    scores: Scores
    unit: Unit


def score_case(work: tuple[Pairing, CaseRules], reader: PairReader, whole_regions: RegionRules) -> Scored:
    pairing, rules = work
    pair, reference = reader.read(pairing)
    score = score_pair if pairing.prediction else worst_scores
    return Scored(score(pair, rules.regions, rules.lesions, whole_regions), reference.unit)


def score_cases(
    pairings: list[Pairing],
    convention: Convention,
    scoring: Scoring,
    ignore_affine: bool,
    workers: int | None,
) -> tuple[ScoreTable, list[str]]:
    """The table of the cases that could be scored, and the faults of the others."""
    reader = PairReader(convention, ignore_affine, scoring.measures_affine)
    work = {each.case.id: (each, scoring.of_case[each.case.id]) for each in pairings}
    score = partial(score_case, reader=reader, whole_regions=scoring.whole_regions)
    outcomes = map_cases(score, work, "Scoring", workers, holds_gil=True)
    scores = {
        case_id: {column: value for column, value in scored.scores.items() if column[0] in scoring.regions}
        for case_id, scored in outcomes.results.items()
    }
    missing = tuple(each.case.id for each in pairings if not each.prediction and each.case.id in scores)
    return ScoreTable(
        scores, scoring.title, scoring.edition, missing, _unit_of(outcomes.results)
    ), outcomes.faults


def _unit_of(results: Mapping[str, Scored]) -> str | None:
    example_of = {scored.unit: case_id for case_id, scored in results.items()}
    if len(example_of) > 1:
        raise InputError(
            f"The reference of {example_of['mm']} has a spacing and that of {example_of['px']} has none, "
            "so their distances cannot be averaged."
        )
    return next(iter(example_of), None)


def check_tolerance(tolerance: float | None) -> None:
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InputError(f"--tolerance must be a distance, 0 or above, not {tolerance}.")


def evaluate_folders(
    predictions: Path | str,
    references: Path | str,
    *,
    tolerance: float | None = None,
    edition: str | None = None,
    scoring: str | None = None,
    task: str | None = None,
    labels: OrderName | None = None,
    reference_labels: OrderName | None = None,
    patients: Path | str | None = None,
    ignore_affine: bool = False,
    only_predicted: bool = False,
    keep_going: bool = False,
    workers: int | None = None,
) -> Evaluation:
    """With `keep_going`, a case that cannot be scored goes into `faults` and is left out of the table."""
    check_tolerance(tolerance)
    with open_source(Path(references)) as true_source, open_source(locate_run(predictions)) as found_source:
        folders = [true_source.path, *true_source.folders, *found_source.folders]
        descriptions = [each for each in map(description_for, folders) if each]
        options = BratsOptions(edition, scoring, task, labels, reference_labels)
        names, files = true_source.names + found_source.names, found_source.files + true_source.files
        convention = choose_convention(descriptions, names, options, files)
        true = convention.find_references(true_source)
        found = convention.find_predictions(found_source, true.paths)
        refuse_faults(true.faults + found.faults)
        if not found.paths.keys() & true.paths.keys():
            raise InputError(
                f"No prediction in {predictions} ({some_of(found.paths, 3)}) has a reference in "
                f"{references} ({some_of(true.paths, 3)}), under the {convention.name} convention."
            )
        paths, notes = _predictions_to_score(found.paths, true.paths)
        # As in nnU-Net's summary.json: a fold was never meant to predict the other folds' cases.
        is_validation = convention.name == PLAIN and all(map(validating_fold, paths.values()))
        wanted = true.paths
        if (only_predicted or is_validation) and (left_out := len(wanted) - len(paths)):
            why = "as asked" if only_predicted else "as they are not in these folds"
            notes.append(f"References without a prediction, left out {why}: {left_out}.")
            wanted = {case: wanted[case] for case in paths}

        records = records_of(paths)
        refuse_mixture(records, folds_may_differ=True)
        seen = seen_cases(paths, records, descriptions, patients)
        pairings = convention.pair(paths, wanted)
        chosen = convention.scoring(pairings, tolerance)
        table, faults = score_cases(pairings, convention, chosen, ignore_affine, workers)
    if not (keep_going and table.scores):
        refuse_faults(faults)
    table = replace(table, seen=tuple(case for case in table.scores if case in seen))
    prediction_orders = sorted({each.prediction.origin for each in pairings if each.prediction})
    reference_orders = sorted({each.reference.origin for each in pairings})
    return Evaluation(table, convention, chosen, prediction_orders, reference_orders, notes, faults)


def _predictions_to_score(
    found: Mapping[str, Path], references: Mapping[str, Path]
) -> tuple[dict[str, Path], list[str]]:
    """By case id, with notes on the others."""
    known = {case: path for case, path in found.items() if case in references}
    # Where predictions lie inside the download, a label file must not stand in for a missing one.
    paths = {case: path for case, path in known.items() if not _is_same_file(path, references[case])}
    if not paths:
        raise InputError(
            f"{next(iter(known.values()))} and the other predictions are the references themselves."
        )
    notes = []
    if unknown := found.keys() - known.keys():
        notes.append(f"No reference, so not scored: {some_of(sorted(unknown))}.")
    return paths, notes


def _is_same_file(first: Path, second: Path) -> bool:
    return first.exists() and second.exists() and first.samefile(second)
