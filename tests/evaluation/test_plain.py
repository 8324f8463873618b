"""Scores, comparisons and tuning under the plain convention."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.distance import cdist
from skimage import measure

from nnunet_axial import InputError, compare_runs, evaluate_folders, read_table, tune_run, write_table
from nnunet_axial.data.run_folders import RunFolder
from nnunet_axial.data.schemes import read_scheme
from nnunet_axial.evaluation.postprocessing import load_rules
from nnunet_axial.scoring.rules import Rules, component_rules
from nnunet_axial.scoring.scores import Pair, score_pair
from nnunet_axial.scoring.scorings import RegionRules
from nnunet_axial.scoring.statistics import paired_differences
from nnunet_axial.scoring.surfaces import corner_surface
from tests.any_dataset import ORGANS, write_array, write_plain_run


def scores_of(prediction, reference, spacing, tolerance=None):
    pair = Pair.cropped(np.atleast_3d(prediction), np.atleast_3d(reference), (*spacing, 1)[:3])
    scores = score_pair(pair, {"a": (1,)}, rules=RegionRules(True, False, tolerance))
    return {metric: value for (_, metric), value in scores.items()}


def blob(random, shape):
    return (ndimage.gaussian_filter(random.normal(size=shape), 2) > 0).astype(np.uint8)


@given(st.integers(0, 999), st.sampled_from([(1.0, 1.0), (0.5, 2.0), (0.8, 0.8, 3.0)]))
def test_distances_equal_a_search_over_all_pairs(seed, spacing):
    random = np.random.default_rng(seed)
    masks = [blob(random, (17, 14, 8)[: len(spacing)]) for _ in range(2)]
    edges = [np.argwhere(mask & ~ndimage.binary_erosion(mask)) * spacing for mask in masks]
    if all(map(len, edges)):
        between = cdist(*edges)
        scores = scores_of(*masks, spacing, tolerance=1.1)
        assert scores["hd95"] == pytest.approx(np.percentile(np.r_[between.min(0), between.min(1)], 95))
        first, second = (corner_surface(mask.astype(bool), spacing) for mask in masks)
        between = cdist(*(np.column_stack(each.indices) * spacing for each in (first, second)))
        near = first.weights @ (between.min(1) <= 1.1) + second.weights @ (between.min(0) <= 1.1)
        assert scores["surface_dice"] == pytest.approx(near / (first.weights.sum() + second.weights.sum()))


@given(st.integers(0, 999))
def test_a_contour_is_as_long_as_marching_squares_has_it(seed):
    mask, spacing = blob(np.random.default_rng(seed), (15, 12)), (0.5, 2.0)
    contours = measure.find_contours(np.pad(mask, 1), 0.5)
    length = sum(np.linalg.norm(np.diff(line * spacing, axis=0), axis=1).sum() for line in contours)
    assert corner_surface(mask.astype(bool), spacing).weights.sum() == pytest.approx(length)


def test_a_miss_costs_the_diagonal_in_the_images_unit():
    reference = np.ones((3, 4, 2), np.uint8)
    assert scores_of(0 * reference, reference, (1, 1, 6))["hd95"] == 13
    assert scores_of(0 * reference[..., 0], reference[..., 0], (1, 1))["hd95"] == 5


def cubes(count=10, with_cyst=lambda number: True):
    references = np.zeros((count, 12, 14, 16), np.uint8)
    references[:, 1:7, 1:7, 1:7] = 1
    for number in filter(with_cyst, range(count)):
        references[number, 8:11, 8:11, 8:11] = 2
    return references


def test_an_absent_class_is_left_out_and_survives_the_table(nnunet_folders, cli):
    run = write_plain_run(nnunet_folders, "T__P__a", cubes(with_cyst=bool), lambda labels, _: labels, ORGANS)
    path, raw = nnunet_folders / "scores.csv", nnunet_folders / "nnUNet_raw/Dataset902_Many"
    assert cli("evaluate", "902/a", raw, "--tolerance", 2, "--out", path).code == 0
    frame = read_table(path).to_dataframe()
    assert frame.shape == (20, 10) and list(frame.region[:2]) == ["liver", "cyst"]
    assert frame.dice.isna().tolist() == [False, True] + [False] * 18
    assert frame.equals(evaluate_folders(run, raw, tolerance=2).table.to_dataframe())
    path.write_text(path.read_text().replace("nan", "").replace("liver", "LIVER"))
    assert compare_runs([run, path], tolerance=2).columns[:2] == [("liver", "dice"), ("cyst", "dice")]
    path.write_text(path.read_text().replace("LIVER,dice,1.0", "LIVER,dice,", 1))
    with pytest.raises(InputError, match="case00 LIVER is not a valid dice"):
        read_table(path)


def test_a_run_that_invents_a_class_is_worse_than_one_that_leaves_it_out(nnunet_folders):
    def invent(labels, number):
        labels[10, 10, 10] = 2
        return labels

    references, labels = cubes(12, with_cyst=lambda number: False), ORGANS | {"stone": 3}
    runs = [
        write_plain_run(nnunet_folders, f"T__P__{name}", references, predict, labels)
        for name, predict in (("right", lambda labels, _: labels), ("wrong", invent))
    ]
    comparison = compare_runs(runs)
    assert comparison.columns == [
        (region, metric) for metric in ("dice", "hd95") for region in ("liver", "cyst")
    ]
    assert [(each.mean, each.established) for each in comparison.contenders[1].differences[:2]] == [
        (0, 0),
        (-1, -1),
    ]


@given(st.integers(0, 99))
def test_a_gap_in_a_column_is_the_same_as_leaving_the_case_out(seed):
    random = np.random.default_rng(seed)
    changes, patients = random.normal(size=(14, 2)), [str(number // 2) for number in range(14)]
    changes[1, 1] = np.nan
    (alone,) = paired_differences(np.delete(changes[:, 1:], 1, 0), patients[:1] + patients[2:])
    found = paired_differences(changes, patients)[1]
    assert (found.mean, found.low, found.high, found.p) == pytest.approx(
        (alone.mean, alone.low, alone.high, alone.p)
    )


def test_without_a_dataset_json_each_value_is_a_class(tmp_path):
    for folder, shift in (("predictions", 2), ("references", 0)):
        picture = np.zeros((20, 30), np.uint8)
        picture[5:15, 5 + shift : 15 + shift] = 255
        write_array(tmp_path / folder / "a.png", picture, None)
    table = evaluate_folders(tmp_path / "predictions", tmp_path / "references").table
    assert (table.scores["a"]["label 255", "dice"], table.scores["a"]["label 255", "hd95"]) == (0.8, 2)
    write_table(table, str(tmp_path / "scores.csv"))
    assert read_table(tmp_path / "scores.csv") == table


def test_a_name_that_stands_for_other_values_is_refused(nnunet_folders):
    run = write_plain_run(nnunet_folders, "T__P__a", cubes(), lambda labels, _: labels, ORGANS)
    (run / "dataset.json").write_text('{"labels": {"background": 0, "cyst": 1, "liver": 2}}')
    with pytest.raises(InputError, match="gives cyst the values"):
        evaluate_folders(run, nnunet_folders / "nnUNet_raw/Dataset902_Many")


def test_each_class_gets_its_own_rule(nnunet_folders, cli):
    def with_speck(labels, number):
        labels[10:12, 1:3, 14:16] = 1
        return labels

    run = write_plain_run(nnunet_folders, "T__P__a", cubes(), with_speck, ORGANS, spacing=(2.0, 1.0, 1.0))
    result = tune_run("902/a")
    assert result.rules.thresholds_mm3 == {"liver_components": 20}
    assert result.gain.mean == pytest.approx((1 - 2 * 216 / (2 * 216 + 8)) / 2)
    assert "liver components under 20 mm³ are removed" in cli("tune", run).output
    assert load_rules(RunFolder.open(run), result.rules.known) == result.rules


def test_a_small_piece_of_an_inner_region_joins_the_one_around_it(tmp_path):
    scheme = read_scheme(
        {"labels": {"background": 0, "kidney": [1, 2, 3], "mass": [2, 3], "tumour": 3}}, tmp_path
    )
    labels = np.array([1, 3, 2, 1, 3, 3, 1, 2, 0, 1], np.uint8).reshape(1, -1, 1)
    thresholds = {f"{region}_components": 2 for region in scheme.regions}
    result = Rules(thresholds, known=component_rules(scheme)).apply(labels, scheme, (1, 1, 1))
    assert result.ravel().tolist() == [1, 2, 2, 1, 3, 3, 1, 1, 0, 0]


def test_a_report_of_many_classes_leads_to_the_worst_case(nnunet_folders, cli):
    reference = np.kron(
        np.arange(1, 301, 10, dtype=np.uint16).reshape(2, 3, 5), np.ones((4, 4, 4), np.uint16)
    )
    labels = {"background": 0} | {f"<bone> {value}": int(value) for value in np.unique(reference)}
    runs = [
        write_plain_run(nnunet_folders, f"T__P__{name}", [reference] * 6, predict, labels)
        for name, predict in (
            ("a", lambda labels, number: np.roll(labels, 1 + 2 * (number == 4), 2)),
            ("b", lambda labels, number: labels),
        )
    ]
    assert cli("compare", *runs, "--out", nnunet_folders / "report.html").code == 0
    page = (nnunet_folders / "report.html").read_text()
    target, case = re.search(r'<a href="#(case-\d)">(\w+)</a>', page).groups()
    assert case == "case04" and re.search(rf'<figure id="{target}">\n<img [^>]*alt="Worst case, case04', page)
    assert "<bone>" not in page and '<td class="l">&lt;bone&gt; 291</td>' in page and "tumour" not in page
