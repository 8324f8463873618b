import json
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest

from nnunet_axial.brats.editions import EDITIONS
from nnunet_axial.brats.label_files import find_references
from nnunet_axial.brats.phantoms import write_phantoms
from nnunet_axial.data.nifti import read_labels, write_labels
from nnunet_axial.data.sources import open_source
from nnunet_axial.evaluation.tables import read_table
from tests.evaluation.fake_runs import shifted, write_dataset, write_run


def perfect_predictions(root, edition="2021", count=2, rename=("", "")):
    write_phantoms(root / "download", count, shape=(24, 28, 20), edition=edition)
    for path in sorted((root / "download").rglob("*"), reverse=True):
        path.rename(path.with_name(path.name.replace(*rename)))
    (root / "predictions").mkdir(exist_ok=True)
    with open_source(root / "download") as source:
        found = find_references(source)
        return [
            shutil.copy(path, root / "predictions" / f"{case}.nii.gz") for case, path in found.paths.items()
        ]


@pytest.fixture
def evaluate(cli, tmp_path):
    def run(*options, predictions=tmp_path / "predictions", references=tmp_path / "download"):
        outcome = cli("evaluate", predictions, references, "--out", tmp_path / "scores.csv", *options)
        outcome.table = read_table(tmp_path / "scores.csv") if outcome.code == 0 else None
        return outcome

    return run


def dice(table):
    return {
        value for scores in table.scores.values() for (_, name), value in scores.items() if "dice" in name
    }


@pytest.mark.parametrize("edition", list(EDITIONS))
def test_every_edition_gets_its_scoring_and_regions(evaluate, tmp_path, edition):
    perfect_predictions(tmp_path, edition)
    outcome = evaluate()
    tasks_of_2024 = {"2024": "GLI", "2024-ped": "PED", "2024-men-rt": "MEN-RT"}
    scoring = "lesionwise-2023, task GLI" if edition == "2023" else "legacy"
    scoring = f"lesionwise-2024, task {tasks_of_2024[edition]}" if edition in tasks_of_2024 else scoring
    assert outcome.table.scoring == scoring and f"Scoring: {scoring}" in outcome.output
    assert "not the official ones" not in outcome.output
    assert {region for region, _ in outcome.table.columns} == set(EDITIONS[edition].regions)
    assert len(outcome.table.scores) == 2 and dice(outcome.table) == {1}


@pytest.mark.parametrize(
    ("edition", "task"), [("2023", "goat"), ("2024", "MET"), ("2024-ped", "PED"), ("2024-men-rt", "MEN-RT")]
)
def test_2026_writes_no_row_for_what_is_undefined_and_its_tables_compare(
    cli, evaluate, tmp_path, edition, task
):
    path = Path(perfect_predictions(tmp_path, edition, count=3)[0])
    evaluate("--scoring", "panoptica-2026", "--task", task)
    perfect, like = shutil.copy(tmp_path / "scores.csv", tmp_path / "perfect.csv"), read_labels(path)
    write_labels(path, 0 * like.voxels, like)
    table = evaluate("--scoring", "panoptica-2026", "--task", task).table
    region, emptied = table.columns[0][0], table.scores[path.name.removesuffix(".nii.gz")]
    assert np.isnan(emptied[region, "all_precision"]) and emptied[region, "global_hd95"] == 373
    assert "nan" not in (tmp_path / "scores.csv").read_text()
    for options in ((), ("--metric", "all_precision")):
        outcome = cli(
            "compare", perfect, tmp_path / "scores.csv", "--out", tmp_path / "report.html", *options
        )
        assert outcome.code == 0 and ("identical" in outcome.output) == bool(options), outcome.output


def test_without_official_rules_only_whole_regions_are_scored(evaluate, tmp_path):
    perfect_predictions(tmp_path, "2023", rename=("GLI", "GoAT"))
    assert "Scoring: legacy (these whole-region metrics are not the official ones" in evaluate().output
    assert "has no rules for" in evaluate("--scoring", "lesionwise-2023").output


def test_each_case_gets_the_rules_of_its_own_task(evaluate, tmp_path):
    labels = np.zeros((20, 20, 20), np.uint8)
    labels[2:6, 2:6, 2:6] = labels[10:14, 2:6, 2:6] = 3  # one lesion for a glioma, two for metastases
    for folder in ("predictions", "download"):
        (tmp_path / folder).mkdir()
        for task in ("GLI", "MET"):
            nibabel.Nifti1Image(labels, np.eye(4)).to_filename(
                tmp_path / folder / f"BraTS-{task}-00001-000.nii"
            )

    def found(*options):
        return [scores["ET", "lesion_tp"] for scores in evaluate(*options).table.scores.values()]

    assert (found(), found("--task", "met")) == ([1, 2], [2, 2])


def test_a_missing_prediction_is_named_and_scores_worst(evaluate, tmp_path):
    perfect_predictions(tmp_path)[1].rename(tmp_path / "predictions" / "BraTS2021_00099.nii.gz")
    outcome = evaluate()
    assert "worst scores (1): BraTS2021_00001" in outcome.output
    assert "No reference, so not scored: BraTS2021_00099" in outcome.output
    assert outcome.table.scores["BraTS2021_00001"]["WT", "dice"] == 0
    assert list(evaluate("--only-predicted").table.scores) == ["BraTS2021_00000"]


def test_inside_the_download_a_label_file_never_stands_in_for_a_prediction(evaluate, tmp_path):
    first, _ = perfect_predictions(tmp_path)
    first.rename(tmp_path / "download" / "BraTS2021_00000" / "BraTS2021_00000_pred.nii.gz")
    assert evaluate(predictions=tmp_path / "download").table.missing == ("BraTS2021_00001",)


def test_a_default_header_is_refused_until_voxel_for_voxel_is_asked_for(evaluate, tmp_path):
    for path in perfect_predictions(tmp_path):
        moved = np.roll(read_labels(path).voxels, 1, axis=0)
        nibabel.Nifti1Image(moved, np.diag([5, 5, 5, 1])).to_filename(path)
    refusal = evaluate()
    assert refusal.code == 1 and refusal.output.count("--ignore-affine") == 2
    assert not (tmp_path / "scores.csv").exists()
    assert evaluate("--ignore-affine").table.scores["BraTS2021_00000"]["WT", "hausdorff"] == 1


def test_all_faults_are_listed_at_once(evaluate, tmp_path):
    cut, cropped, swapped = perfect_predictions(tmp_path, count=3)
    cut.write_bytes(cut.read_bytes()[:300])
    nibabel.load(cropped).slicer[:-1].to_filename(cropped)
    write_labels(swapped, np.minimum(read_labels(swapped).voxels, 3), read_labels(swapped))
    output = evaluate("--ignore-affine").output
    assert all(text in output for text in ("3 faults", "truncated", "shape 23x28x20", "--labels nnunet"))


def test_nnunets_label_order_is_told_by_the_place_or_the_option(evaluate, nnunet_folders, monkeypatch):
    raw = write_dataset(nnunet_folders, monkeypatch, 5)
    outcome = evaluate(predictions=write_run(raw, "T__P__3d_fullres", shifted(0)))
    assert "in a results folder" in outcome.output and dice(outcome.table) == {1}

    loose = shutil.copytree(raw / "labelsTr", nnunet_folders / "predictions")
    assert evaluate("--labels", "edition").code == 1
    assert dice(evaluate("--labels", "nnunet").table) == {1}
    shutil.copy(raw / "dataset.json", loose)
    assert dice(evaluate().table) == dice(evaluate(references=raw).table) == {1}


def test_a_whole_tumour_model_is_scored_on_the_whole_tumour_only(evaluate, nnunet_folders, monkeypatch):
    raw = write_dataset(nnunet_folders, monkeypatch, 2, target="whole-tumour")
    table = evaluate(predictions=write_run(raw, "T__P__2d", lambda labels, case: labels > 0)).table
    assert {region for region, _ in table.columns} == {"WT"} and dice(table) == {1}


def test_only_a_score_table_is_overwritten(evaluate, tmp_path):
    perfect_predictions(tmp_path)
    assert evaluate().code == evaluate().code == 0
    assert json.loads((tmp_path / "scores.csv.json").read_text())["format_version"] == 1
    (tmp_path / "scores.csv").write_text("id,age\n")
    assert "has been changed" in evaluate().output
    assert (tmp_path / "scores.csv").read_text() == "id,age\n"


def test_processes_give_the_scores_and_faults_of_threads(evaluate, tmp_path, monkeypatch):
    first, _ = perfect_predictions(tmp_path, "2024")
    write_labels(first, np.roll(read_labels(first).voxels, 2, axis=1), read_labels(first))
    by_threads = evaluate().table
    monkeypatch.setattr("nnunet_axial.data.parallel.CASES_WORTH_PROCESSES", 1)
    assert evaluate("--workers", 2).table == by_threads
    first.write_text("<html>")
    assert "BraTS-GLI-00000-100: " in evaluate("--workers", 2).output
