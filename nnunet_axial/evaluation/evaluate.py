"""Score a folder of predictions against a folder of references."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from nnunet_axial.brats.editions import stated_edition
from nnunet_axial.brats.label_files import find_predictions, find_references
from nnunet_axial.brats.label_order import OrderName
from nnunet_axial.brats.scorings import Scoring
from nnunet_axial.errors import InputError, refuse_faults
from nnunet_axial.evaluation.pairing import PairedCase, for_each_case, pair_cases, scoring_for
from nnunet_axial.evaluation.tables import ScoreTable
from nnunet_axial.scoring.scores import Scores, score_pair, worst_scores
from nnunet_axial.terminal import some_of


@dataclass(frozen=True)
class Evaluation:
    table: ScoreTable
    scoring: Scoring
    prediction_orders: list[str]
    reference_orders: list[str]
    notes: list[str]


def score_case(case: PairedCase, scoring: Scoring) -> Scores:
    pair = case.read(spacing_from_affine=scoring.measures_affine)
    score = score_pair if case.prediction else worst_scores
    scores = score(pair, scoring.label_values(case.id, case.edition), scoring.rules_for(case.id))
    return {column: value for column, value in scores.items() if column[0] in scoring.regions}


def score_cases(cases: Sequence[PairedCase], scoring: Scoring, workers: int | None = None) -> ScoreTable:
    scores = for_each_case(partial(score_case, scoring=scoring), cases, "Scoring", workers)
    missing = tuple(case.id for case in cases if not case.prediction)
    return ScoreTable(scores, scoring.title, scoring.edition.name, missing)


def evaluate_folders(
    predictions: Path,
    references: Path,
    *,
    edition: str | None = None,
    scoring: str | None = None,
    task: str | None = None,
    labels: OrderName | None = None,
    ignore_affine: bool = False,
    only_predicted: bool = False,
    workers: int | None = None,
) -> Evaluation:
    named = stated_edition(edition)
    with find_references(references) as true, find_predictions(predictions, true.paths) as found:
        refuse_faults(true.faults + found.faults)
        if not (known := {case: path for case, path in found.paths.items() if case in true.paths}):
            raise InputError(
                f"No prediction in {predictions} ({some_of(found.paths, 3)}) has a reference in "
                f"{references} ({some_of(true.paths, 3)})."
            )
        # Where predictions lie inside the download, a label file must not stand in for a missing one.
        paths = {case: path for case, path in known.items() if not path.samefile(true.paths[case])}
        notes = [] if paths else ["The predictions are the reference files themselves."]
        paths = paths or known
        if unknown := found.paths.keys() - known.keys():
            notes.append(f"No reference, so not scored: {some_of(sorted(unknown))}.")
        if any(path.parent.parent.name == "fold_all" for path in paths.values()):
            notes.append("fold_all was trained on its validation cases, so these scores flatter it.")
        if only_predicted and (left_out := len(true.paths) - len(paths)):
            notes.append(f"References without a prediction, left out as asked: {left_out}.")

        wanted = {case: true.paths[case] for case in paths} if only_predicted else true.paths
        cases = pair_cases(paths, wanted, edition=named, labels=labels, ignore_affine=ignore_affine)
        chosen = scoring_for(cases, scoring, task)
        return Evaluation(
            score_cases(cases, chosen, workers),
            chosen,
            sorted({str(case.prediction.order) for case in cases if case.prediction}),
            sorted({str(case.reference.order) for case in cases}),
            notes,
        )
