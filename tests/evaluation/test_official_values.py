import csv
import math

import pytest

from nnunet_axial.evaluation.evaluate import evaluate_folders


def test_all_values_of_the_official_programs(real_data):
    with (real_data / "scores" / "expected.csv").open() as file:
        expected = list(csv.DictReader(file))
    assert len(expected) == 1205
    for scoring, task in sorted({(row["scoring"], row["task"]) for row in expected}):
        folder = real_data / "scores" / task
        scores = evaluate_folders(
            folder / "predictions", folder / "references", edition="2024", scoring=scoring
        ).table.scores
        for row in (row for row in expected if (row["scoring"], row["task"]) == (scoring, task)):
            found = scores[row["case"]][row["region"], row["metric"]]
            assert found == pytest.approx(float(row["value"]), rel=0, abs=1e-6), row


@pytest.mark.parametrize(("name", "count"), [("expected-2026", 1454), ("expected-2026-other-tasks", 3223)])
def test_all_values_and_gaps_of_the_official_program_of_2026(real_data, name, count):
    with (real_data / "scores" / f"{name}.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == count
    for task, source in sorted({(row["task"], row["case"].split("-")[1]) for row in rows}):
        own = (row for row in rows if row["task"] == task and source in row["case"])
        expected = {(row["case"], row["region"], row["metric"]): float(row["value"]) for row in own}
        folder = real_data / "scores" / source
        edition = "2024-ped" if task == "PED" else "2024"
        table = evaluate_folders(
            folder / "predictions",
            folder / "references",
            edition=edition,
            scoring="panoptica-2026",
            task=task,
        ).table
        cases = {case for case, _, _ in expected}
        found = {row[:3]: row[3] for row in table.rows() if row[0] in cases and not math.isnan(row[3])}
        assert found == pytest.approx(expected, rel=0, abs=1e-6)
