"""No patient is on both sides."""

import csv
import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nnunet_axial import InputError, compare_runs, convert_dataset, read_table, train_variants, tune_run
from nnunet_axial.brats.phantoms import write_phantoms
from nnunet_axial.conventions import patients_of
from nnunet_axial.recipes.choices import choose
from nnunet_axial.training.study import prepare_study
from tests.any_dataset import ORGANS, AnyDataset, Kind, write_plain_run
from tests.evaluation.test_plain import cubes
from tests.tiny import SHAPE

BY_ID = patients_of([])


@pytest.mark.parametrize(
    "pair",
    [
        ("SITE-00000-000", "SITE-00000-001"), ("patient002_frame01", "patient002_frame09"),
        ("sub-ab1_ses-1", "sub-ab1_ses-2"), ("017_ED", "017_ES"), ("liver12_visit1", "liver12_visit2"),
        ("Brats18_TCIA01_231_1", "BraTS19_TCIA01_231_1"), ("Patient_7_left", "patient_7_right"),
    ],
)  # fmt: skip
def test_ids_that_show_one_patient(pair):
    assert len(BY_ID.groups(pair)) == 1


@pytest.mark.parametrize(
    "form",
    [
        "hippocampus_{:03d}", "case_{:05d}", "amos22_{:04d}", "site1_case{}", "LUNG1-{:03d}",
        "Study_2019_{:03d}", "FLARE22_Tr_{:04d}", "img-{}",
        "patient{:03d}_frame01", "SITE-{:05d}-000", "s{:04d}", "scan_{}", "CT2_{}",
    ],
)  # fmt: skip
def test_ids_of_different_patients_stay_apart(form):
    assert len(BY_ID.groups(form.format(number) for number in range(12))) == 12


def write_patients(path, patient_of):
    with path.open("w") as file:
        csv.writer(file).writerows([("case", "patient"), *patient_of.items()])
    return path


@given(st.lists(st.integers(0, 4), min_size=1, max_size=12))
def test_a_table_decides_whatever_the_ids_suggest(tmp_path_factory, numbers):
    table = {f"SITE-00000-{case:03d}": f"Person {number}" for case, number in enumerate(numbers)}
    patients = patients_of([], write_patients(tmp_path_factory.mktemp("table") / "p.csv", table), table)
    assert sorted(patients.groups(table)) == sorted(
        [c for c in table if table[c] == p] for p in set(table.values())
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("case,patient\n1,a\n", "does not list the patient of 001"),
        ("case,patient\n001,a\n001,b\n", "line 3: 001 is given to both a and b"),
        ("case,patient\n001,\n", "line 2"),
        ("id,age\n001,7\n", "no header with one each of case, patient"),
    ],
)
def test_a_table_that_leaves_a_case_open_is_refused(tmp_path, text, cause):
    (tmp_path / "p.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        patients_of([], tmp_path / "p.csv", ["001"])


def test_convert_groups_by_ids_or_a_table_and_says_when_it_cannot(nnunet_folders, cli, tmp_path):
    def download(name, form):
        for number, case in enumerate(write_phantoms(tmp_path / name, 6, shape=SHAPE)):
            for path in list((tmp_path / name / case).iterdir()):
                path.rename(tmp_path / name / path.name.replace(case, form(number)))
        return tmp_path / name

    def validated(folder):
        return sorted(fold["val"] for fold in json.loads((folder / "splits_final.json").read_text()))

    pairs = [[f"SITE-0000{patient}-00{time}" for time in range(2)] for patient in range(3)]
    assert (
        validated(convert_dataset(download("a", lambda n: pairs[n // 2][n % 2]), 1, edition="2021").folder)
        == pairs
    )
    source = download("b", "scan{}".format)
    assert "folds by case" in cli("convert", source, "--id", 2, "--edition", "2021").output
    table = write_patients(tmp_path / "p.csv", {f"scan{number}": "xyz"[number % 3] for number in range(6)})
    again = convert_dataset(source, 2, edition="2021", patients=table, overwrite=True)
    assert validated(again.folder) == [[f"scan{number}", f"scan{number + 3}"] for number in range(3)]


def test_train_takes_a_table_and_the_trainer_follows_it(nnunet_folders, without_plots, tmp_path):
    dataset = AnyDataset(Kind(), count=6)
    table = write_patients(tmp_path / "p.csv", {case: str(n // 2) for n, case in enumerate(dataset.case_ids)})
    prepare_study(901, choose(["aabts"], {}), [0], patients=table)
    splits = dataset.folder / "splits_final.json"
    assert [len(fold["val"]) for fold in json.loads(splits.read_text())] == [2] * 3
    splits.write_text(json.dumps([{"train": dataset.case_ids[1:], "val": dataset.case_ids[:1]}]))
    with pytest.raises(InputError, match="organ-0 and organ-1"):
        dataset.train()


def test_a_run_whose_fold_has_changed_is_not_finished(dataset):
    settings = {"epochs": 1, "steps_per_epoch": 1}
    prepare_study(900, choose(["aabts"], settings), [0])
    dataset.plans = json.loads((dataset.folder / "nnUNetPlans.json").read_text())
    dataset.train(name="aabts", **settings, seed=None)
    splits = dataset.folder / "splits_final.json"
    fold = json.loads(splits.read_text())[0]
    splits.write_text(json.dumps([fold | {"train": fold["train"][1:]}]))
    with pytest.raises(InputError, match="trained on other cases"):
        train_variants(900)


@pytest.mark.parametrize("is_other_dataset", [False, True])
def test_a_stock_model_that_saw_our_validation_patients_cannot_start_a_run(
    dataset, trained, tmp_path, is_other_dataset
):
    stock = shutil.copytree(
        trained.stock, tmp_path / "elsewhere" / "results" / "Dataset7" / trained.stock.name
    )
    fold = json.loads((dataset.folder / "splits_final.json").read_text())[0]
    (stock / "fold_0" / "validation").mkdir()
    (stock / "fold_0" / "validation" / f"{fold['train'][0]}.nii.gz").touch()
    if is_other_dataset:
        path = stock / "fold_0" / "checkpoint_final.pth"
        saved = torch.load(path, weights_only=False)
        saved["init_args"]["plans"]["dataset_name"] = "Dataset007_Other"
        torch.save(saved, path)
        (stock / "plans.json").write_text(json.dumps(saved["init_args"]["plans"]))
    with pytest.raises(InputError, match=f"trained on the patients of 1 .* such as {fold['val'][0]}"):
        train_variants(900, start_from=stock, folds=[0])


def test_leaked_cases_give_no_verdict(nnunet_folders, tmp_path):
    runs = [
        write_plain_run(nnunet_folders, f"T__P__{n}", cubes(), lambda labels, _: labels, ORGANS) for n in "ab"
    ]
    cases = [f"case{number:02d}" for number in range(10)]
    table = write_patients(tmp_path / "p.csv", dict(zip(cases, "aabcdefghi", strict=True)))
    comparison = compare_runs(runs, patients=table)
    assert comparison.cases == cases[2:] and "case00 (as case01)" in comparison.notes[0]
    assert len(tune_run(runs[0], patients=table).before) == 8
    write_patients(table, dict(zip(cases, "aabbccddee", strict=True)))
    for work in (lambda: compare_runs(runs, patients=table), lambda: tune_run(runs[0], patients=table)):
        with pytest.raises(InputError, match="patient of every case"):
            work()


@pytest.mark.parametrize("name", ["aabts", "stock"])
def test_training_patients_are_marked_and_kept_out_of_the_means(cli, trained, tmp_path, name):
    options, table = (
        ("--model", getattr(trained, name), "--fold", 0, "--no-mirroring"),
        tmp_path / "scores.csv",
    )
    seen = json.loads((trained.folder / "splits_final.json").read_text())[0]["train"]
    cli("predict", trained.download, tmp_path / "out", *options)
    command = ("evaluate", shutil.make_archive(tmp_path / "out", "zip", tmp_path / "out"), trained.download)
    assert "of 1 case\n" in cli(*command, "--out", table).output
    assert list(read_table(table).seen) == seen and read_table(table).to_dataframe().trained_on.sum() == 12
    assert len(compare_runs([table, table]).cases) == 1
    assert "of 5 cases" in cli(*command, "--out", table, "--include-seen").output
    assert (
        "of 1 case(s)\n"
        in cli("noise", trained.download, *options, "--sigma", 0, "--out", tmp_path / "n.csv").output
    )
    assert (
        sorted(
            {row["case"] for row in csv.DictReader((tmp_path / "n.csv").open()) if row["trained_on"] == "yes"}
        )
        == seen
    )

    write_patients(tmp_path / "p.csv", dict.fromkeys(trained.case_ids, "one person"))
    assert "Mean" not in cli(*command, "--out", table, "--patients", tmp_path / "p.csv").output
