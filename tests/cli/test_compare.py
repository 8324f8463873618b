import csv
import json
import re
import shutil

import numpy as np
import pytest

from nnunet_axial.errors import InputError
from nnunet_axial.evaluation import findings
from nnunet_axial.evaluation.comparison import compare_runs
from nnunet_axial.evaluation.evaluate import evaluate_folders
from nnunet_axial.evaluation.tables import ScoreTable, write_table
from tests.evaluation.fake_runs import shifted, write_dataset, write_run

NOISE = np.random.default_rng(0).uniform(0.6, 0.8, 20)


@pytest.fixture
def raw(nnunet_folders, monkeypatch):
    return write_dataset(nnunet_folders, monkeypatch, 12)


@pytest.fixture
def table(tmp_path):
    def write(name, scoring=None, **metrics):
        rows = zip(*metrics.values(), strict=True)
        scores = {
            f"case{number}": {
                ("WT", metric): float(value) for metric, value in zip(metrics, row, strict=True)
            }
            for number, row in enumerate(rows)
        }
        write_table(ScoreTable(scores, scoring), tmp_path / f"{name}.csv")
        return tmp_path / f"{name}.csv"

    return write


def headline(*sources, **options):
    return findings.verdicts(compare_runs(sources, **options))[0].headline


def test_two_results_folders_give_a_whole_report(cli, raw, tmp_path, monkeypatch):
    monkeypatch.setattr("nnunet_axial.cli.compare._count_parameters", lambda folder: 1000 * len(folder.name))
    stock = write_run(raw, "Stock__P__3d_fullres", shifted(2), seconds=7.0)
    ours = write_run(raw, "Ours__P__wide", shifted(1), seconds=3.5)
    outcome = cli("compare", stock, ours, "--out", tmp_path / "new" / "report.html")
    assert "wide is better than Stock" in outcome.output
    assert re.search(r"wide +13,000 +3\.5 +3 +5", outcome.output)
    assert "differ in: trainer, configuration, patch_size, recipe.epochs." in outcome.output

    page = (tmp_path / "new" / "report.html").read_text(encoding="utf-8")
    assert page.index("wide is better") < page.index("<table>")
    assert (
        re.findall(r'(?:src|href)="(?!#)([^;"]*)', page)
        == ["data:image/svg+xml"] * 2 + ["data:image/png"] * 5 + ["data:image/svg+xml"] * 2
    )

    with (tmp_path / "new" / "report.csv").open() as file:
        (row,) = (
            r
            for r in csv.DictReader(file)
            if (r["model"], r["region"], r["metric"]) == ("wide", "WT", "dice")
        )
    before, after = (
        np.array([scores["WT", "dice"] for scores in evaluate_folders(run, raw).table.scores.values()])
        for run in (stock, ours)
    )
    assert (after > before).all()
    assert [float(row[key]) for key in ("mean", "median", "difference", "p")] == pytest.approx(
        [after.mean(), np.median(after), (after - before).mean(), 2 / 2**12]
    )
    both = sum(contender.values[:, :3].sum(axis=1) for contender in compare_runs([stock, ours]).contenders)
    means = [
        np.array([np.mean([case[r, "dice"] for r in ("WT", "TC", "ET")]) for case in scores.values()])
        for scores in (evaluate_folders(run, raw).table.scores for run in (stock, ours))
    ]
    assert f"their mean {(means[1] - means[0]).mean():+.4f} (95% CI +" in outcome.output
    assert f"{means[1].mean():.4f} ± {means[1].std(ddof=1):.4f}" in page
    assert f"Worst case, BraTS2021_{both.argmin():05d}" in page
    assert f"Best case, BraTS2021_{both.argmax():05d}" in page


def test_other_folds_are_refused_unless_the_common_cases_are_asked_for(raw):
    splits = [fold["val"] for fold in json.loads((raw / "splits_final.json").read_text())]
    full = write_run(raw, "A__P__3d_fullres", shifted(1))
    partial = write_run(raw, "B__P__3d_fullres", shifted(1), folds={0: splits[0], "all": splits[1]})
    resplit = write_run(raw, "C__P__3d_fullres", shifted(1), folds=dict(enumerate(reversed(splits))))
    with pytest.raises(InputError, match=r"(?s)--common.*B has folds 0\..*B lacks 9 of the 12 cases"):
        compare_runs([full, partial])
    with pytest.raises(InputError, match="split the cases differently"):
        compare_runs([full, resplit])
    comparison = compare_runs([full, partial], common=True)
    assert comparison.cases == splits[0] and "Only the 3 common cases" in comparison.notes[0]


def test_folders_that_cannot_be_compared_say_why(raw):
    trained_on_all = write_run(raw, "A__P__3d_fullres", shifted(0), folds={"all": ["BraTS2021_00000"]})
    run = write_run(raw, "B__P__3d_fullres", shifted(0))
    for other, cause in (
        (trained_on_all, "trained on every case"),
        (run / "fold_0", "Did you mean"),
        (raw, "evaluate"),
    ):
        with pytest.raises(InputError, match=cause):
            compare_runs([run, other])
    shutil.rmtree(raw)
    with pytest.raises(InputError, match="Set nnUNet_preprocessed"):
        compare_runs([run, run])


def test_a_stock_run_on_renamed_cases_equals_its_own_score_table(raw, tmp_path):
    run = write_run(raw, "nnUNetTrainer__nnUNetPlans__3d_fullres", shifted(1))
    for path in (raw / "dataset.json", run / "dataset.json"):
        path.write_text(
            json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "nnunet_axial"})
        )
    for path in [*raw.rglob("*.nii.gz"), *run.rglob("*.nii.gz")]:
        path.rename(path.with_name(path.name.replace("BraTS2021", "mine")))
    write_table(evaluate_folders(run, raw, edition="2021").table, tmp_path / "scores.csv")
    (verdict,) = findings.verdicts(compare_runs([run, tmp_path / "scores.csv"]))
    assert "identical in every case" in verdict.details[0]


def test_the_verdict_follows_each_metrics_direction(table):
    same = {"dice": NOISE, "hd95": NOISE, "precision": NOISE}
    baseline = table("a", **same)
    assert (
        headline(baseline, table("b", **same | {"hd95": NOISE - 0.1}))
        == "b is better than a in 1 of 3 scores."
    )
    assert (
        headline(baseline, table("b", **same | {"dice": NOISE - 0.1}))
        == "b is worse than a in 1 of 3 scores."
    )
    assert "and worse in 1" in headline(
        baseline, table("b", **same | {"dice": NOISE + 0.1, "hd95": NOISE + 1})
    )
    assert "no difference is established in Dice or HD95" in headline(
        baseline, table("b", **same | {"precision": NOISE + 0.1})
    )
    assert "is not established" in headline(baseline, table("b", **same | {"dice": NOISE[::-1]}))


def test_time_points_of_three_patients_are_three_patients(table):
    sources = []
    for name, gain in (("a", 0), ("b", 0.1)):
        sources.append(table(name, dice=NOISE + gain))
        text = re.sub(
            r"case(\d+)", lambda m: f"BraTS-GLI-0000{int(m[1]) % 3}-{int(m[1]):03d}", sources[-1].read_text()
        )
        sources[-1].write_text(text)
    comparison = compare_runs(sources)
    assert (len(comparison.cases), comparison.patients) == (20, 3)
    assert "too few patients" in findings.verdicts(comparison)[0].details[0]


def test_a_table_that_a_spreadsheet_rounded_is_no_better_than_itself(table):
    specificity = 0.999 + NOISE / 1000
    assert "not established" in headline(
        table("a", specificity=specificity, dice=NOISE),
        table("b", specificity=specificity.round(2), dice=NOISE.round(2)),
    )


def test_tables_scored_by_other_rules_are_refused(table):
    glioma = table("a", "lesionwise-2023, task GLI", lesion_dice=NOISE)
    assert compare_runs([table("b", lesion_dice=NOISE), glioma]).scoring == "lesionwise-2023, task GLI"
    for other in (
        table("c", "lesionwise-2023, task MET", lesion_dice=NOISE),
        table("d", **{"lesion_dice": NOISE, "lesion_nsd_1.0": NOISE}),
    ):
        with pytest.raises(InputError, match="different rules"):
            compare_runs([glioma, other])


def test_names_stay_text_in_every_file(cli, table, tmp_path):
    name = r"=<b>a|b_$\x$%"
    sources = table("a", dice=NOISE), table("b", dice=NOISE + 0.1)
    assert cli("compare", *sources, "--name", "_a", "--name", name, "--out", tmp_path / "r.html").code == 0
    page, markdown, latex, rows = (
        (tmp_path / f"r.{end}").read_text(encoding="utf-8") for end in ("html", "md", "tex", "csv")
    )
    assert name not in page and r"=&lt;b&gt;a|b_$\x$%" in page
    assert r"| =\<b\>a\|b\_\$\\x\$% |" in markdown
    assert r"=\textless{}b\textgreater{}a\textbar{}b\_\$\textbackslash{}x\$\% &" in latex and latex.isascii()
    assert f"\n'{name}," in rows


def test_a_report_replaces_a_report_and_nothing_else(cli, table, tmp_path):
    sources = table("a", dice=NOISE[:1]), table("b", dice=NOISE[1:2])
    assert [cli("compare", *sources, "--out", tmp_path / "r.html").code for _ in range(2)] == [0, 0]
    scores = sources[0].read_text()
    assert "a.csv is one of the tables" in cli("compare", *sources, "--out", tmp_path / "a.html").output
    assert sources[0].read_text() == scores


def test_repeats_are_one_contender_whose_interval_covers_its_seeds(cli, raw, tmp_path):
    for name, shifts in (("base", (2, 2, 3)), ("new", (0, 1, 4))):
        for seed, shift in enumerate(shifts, start=1):
            write_run(raw, f"T__P__{name}-seed{seed}", shifted(shift))
    lucky = compare_runs(["137/base-seed1", "137/new-seed1"], metrics=["dice"])
    assert "is better" in findings.verdicts(lucky)[0].headline and "luckier seed" in lucky.notes[-1]

    repeated = compare_runs(["137/base-seeds", "137/new"], metrics=["dice"])
    assert [(each.name, each.seeds) for each in repeated.contenders] == [("base", 3), ("new", 3)]
    singles = compare_runs([f"137/new-seed{seed}" for seed in (1, 2, 3)], metrics=["dice"]).contenders
    np.testing.assert_allclose(repeated.contenders[1].values, np.mean([each.values for each in singles], 0))
    assert "not established" in findings.verdicts(repeated)[0].headline
    assert repeated.contenders[1].overall.low < 0 < repeated.contenders[1].overall.high

    outcome = cli("compare", "137/base-seed1", "137/new-seeds", "--out", tmp_path / "report.html")
    assert outcome.code == 0 and "base-seed1 ran once" in outcome.output


def test_runs_with_other_settings_are_not_taken_for_repeats(raw):
    base = write_run(raw, "T__P__base", shifted(1))
    for seed, epochs in ((1, 3), (2, 4)):
        write_run(raw, f"T__P__new-seed{seed}", shifted(1), epochs=epochs)
    with pytest.raises(InputError, match=r"no repeat of .* num_epochs"):
        compare_runs([base, base.with_name("T__P__new-seeds")])
