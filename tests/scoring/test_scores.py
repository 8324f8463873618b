import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from nnunet_axial.brats.editions import EDITIONS
from nnunet_axial.brats.scorings import LESION_RULES
from nnunet_axial.scoring.morphology import components, dilate
from nnunet_axial.scoring.scores import Pair, score_pair, worst_scores
from nnunet_axial.scoring.surfaces import block_areas_mm2, corner_surface
from tests.scoring import plain_scores

REGIONS = {"WT": (1, 2, 3), "TC": (1, 3), "ET": (3,), "RC": (4,), "NETC": (1,), "SNFH": (2,)}
GLI_2023, GLI_2024 = LESION_RULES["lesionwise-2023"]["GLI"], LESION_RULES["lesionwise-2024"]["GLI"]
ONE_MM = (1.0, 1.0, 1.0)

seeds = st.integers(0, 10**6)
spacings = st.sampled_from([ONE_MM, (0.5, 1.0, 2.5), (0.859375, 0.75, 1.5)])


def boxes(*placed, shape=(60, 20, 20)):
    """Each box is (label, start on axis 0, extents), and starts at 4 on the other axes."""
    labels = np.zeros(shape, np.uint8)
    for label, start, (a, b, c) in placed:
        labels[start : start + a, 4 : 4 + b, 4 : 4 + c] = label
    return labels


def et_scores(prediction, reference, rules=None, spacing=ONE_MM):
    regions = {name: REGIONS[name] for name in (rules.dilations if rules else ["ET"])}
    scores = score_pair(Pair.cropped(prediction, reference, spacing), regions, rules)
    return {metric: value for (region, metric), value in scores.items() if region == "ET"}


def scattered(seed, shape=(44, 22, 12), count=14):
    """A reference of random boxes, and a prediction that shifts some of them and invents others."""
    random = np.random.default_rng(seed)
    prediction, reference = np.zeros((2, *shape), np.uint8)
    for _ in range(count):
        start, size, label = random.integers(shape), random.integers(1, 7, 3), random.integers(1, 5)
        for labels, corner in ((reference, start), (prediction, abs(start + random.integers(-2, 3, 3)))):
            if random.random() < 0.8:
                labels[tuple(map(slice, corner, corner + size))] = label
    prediction[random.random(shape) < 0.001] = 3
    return prediction, reference


def test_a_cube_inside_a_longer_box():
    scores = et_scores(boxes((3, 4, (4, 4, 4))), boxes((3, 4, (6, 4, 4))), spacing=(2.0, 1.0, 1.0))
    assert scores == pytest.approx(
        {"dice": 0.8, "iou": 2 / 3, "sensitivity": 2 / 3, "precision": 1, "specificity": 1}
        | {"hd95": 4, "hausdorff": 4}
    )


def test_a_stray_voxel_moves_the_maximum_distance_and_not_hd95():
    scores = et_scores(boxes((3, 4, (5, 5, 5)), (3, 38, (1, 1, 1))), boxes((3, 4, (5, 5, 5))))
    assert (scores["hd95"], scores["hausdorff"]) == (0, 30)
    assert scores["specificity"] == pytest.approx(1 - 1 / (60 * 20 * 20 - 125))


def test_empty_masks():
    empty, cube = boxes(), boxes((3, 4, (5, 5, 5)))
    assert set(et_scores(empty, empty).items()) >= {("dice", 1), ("hd95", 0), ("precision", 1), ("iou", 1)}
    for pair in ((empty, cube), (cube, empty)):
        scores = et_scores(*pair, spacing=(2.0, 2.0, 2.0))
        assert scores["dice"] == scores["sensitivity"] == scores["precision"] == scores["iou"] == 0
        assert scores["hd95"] == scores["hausdorff"] == pytest.approx(math.sqrt(60**2 + 20**2 + 20**2))


def test_a_missing_prediction_scores_worst_even_where_the_reference_is_empty():
    pair = Pair.cropped(boxes(), boxes((2, 4, (5, 5, 5))), ONE_MM)
    scores = worst_scores(pair, {"WT": (1, 2, 3), "ET": (3,)}, GLI_2023)
    assert scores["ET", "dice"] == scores["ET", "lesion_dice"] == scores["ET", "specificity"] == 0
    assert (scores["ET", "lesion_hd95"], scores["WT", "lesion_fn"], scores["ET", "lesion_fn"]) == (374, 1, 0)


def test_one_lesion_found_one_missed_and_one_invented():
    cube = (4, 4, 4)
    scores = et_scores(boxes((3, 4, cube), (3, 50, (1, 1, 1))), boxes((3, 4, cube), (3, 24, cube)), GLI_2023)
    assert (scores["lesion_tp"], scores["lesion_fn"], scores["lesion_fp"]) == (1, 1, 1)
    assert (scores["lesion_dice"], scores["lesion_hd95"]) == pytest.approx((1 / 3, 2 * 374 / 3))


@pytest.mark.parametrize(("gap", "lesions"), [(6, 1), (7, 2)])
def test_a_gap_of_twice_the_dilation_still_joins(gap, lesions):
    reference = boxes((3, 4, (4, 4, 4)), (3, 8 + gap, (4, 4, 4)))
    assert et_scores(reference, reference, GLI_2023)["lesion_tp"] == lesions


@pytest.mark.parametrize(("spacing", "missed"), [(ONE_MM, 0), ((1.0, 1.0, 1.25), 1)])
def test_a_lesion_of_exactly_the_threshold_volume_is_not_scored(spacing, missed):
    scores = et_scores(boxes(), boxes((3, 4, (5, 5, 2))), GLI_2023, spacing)
    assert (scores["lesion_fn"], scores["lesion_dice"]) == (missed, 1 - missed)


@pytest.mark.parametrize(("length", "false"), [(10, 0), (11, 1)])
def test_2024_drops_predicted_groups_by_voxel_count(length, false):
    assert et_scores(boxes((3, 4, (length, 1, 1))), boxes(), GLI_2024, (2.0, 2.0, 2.0))["lesion_fp"] == false


@pytest.mark.parametrize(("bridge", "lesions"), [(1, 1), (4, 1), (2, 2)])
def test_2024_merges_enhancing_lesions_through_necrosis_or_cavity_but_not_oedema(bridge, lesions):
    labels = boxes((3, 4, (4, 4, 4)), (bridge, 8, (20, 4, 4)), (3, 28, (4, 4, 4)))
    assert et_scores(labels, labels, GLI_2024)["lesion_tp"] == lesions


def test_every_block_has_the_area_of_its_pieces():
    spacing = (0.5, 1.25, 3.0)
    codes = [int(block.ravel() @ 2 ** np.arange(8)) for block in plain_scores.every_block()]
    expected = [plain_scores.block_area(block, spacing) for block in plain_scores.every_block()]
    assert block_areas_mm2(spacing)[codes] == pytest.approx(expected)


def test_one_voxel_is_an_octahedron():
    assert corner_surface(np.ones((1, 1, 1), bool), ONE_MM).weights.sum() == pytest.approx(math.sqrt(3))


@given(seeds, st.integers(1, 5))
def test_dilation_and_component_order_are_scipys(seed, times):
    mask = np.random.default_rng(seed).random((25, 21, 18)) < 0.03 / times**3
    dilated = dilate(np.asfortranarray(mask), times)
    assert np.array_equal(dilated, plain_scores.grow(mask, times))
    assert np.array_equal(components(dilated)[0], ndimage.label(dilated, np.ones((3, 3, 3)))[0])


@given(seeds, spacings)
def test_whole_region_distances_equal_a_full_distance_matrix(seed, spacing):
    prediction, reference = (3 * (labels > 0) for labels in scattered(seed, count=25))
    pooled = np.concatenate(plain_scores.voxel_distances(prediction > 0, reference > 0, spacing))
    scores = et_scores(prediction, reference, spacing=spacing)
    assert (scores["hd95"], scores["hausdorff"]) == pytest.approx((np.percentile(pooled, 95), pooled.max()))


@pytest.mark.parametrize(
    ("scoring", "task"),
    [("lesionwise-2023", "GLI"), ("lesionwise-2023", "MET")]
    + [("lesionwise-2024", task) for task in LESION_RULES["lesionwise-2024"]],
)
@settings(max_examples=10)
@given(seed=seeds, spacing=spacings)
def test_lesion_scores_equal_plain_loops(scoring, task, seed, spacing):
    rules = LESION_RULES[scoring][task]
    known = {"PED": EDITIONS["2024-ped"].regions, "MEN-RT": {"GTV": (1, 2, 3)}}.get(task, REGIONS)
    regions = {name: known[name] for name in rules.dilations}
    prediction, reference = scattered(seed, count=24)
    scores = score_pair(Pair.cropped(prediction, reference, spacing), regions, rules)
    lesion_wise = {key: value for key, value in scores.items() if key[1].startswith("lesion")}
    assert lesion_wise == pytest.approx(
        plain_scores.lesion_scores(prediction, reference, regions, rules, spacing)
    )


def scores_of_2026(prediction, reference, task, spacing=ONE_MM, score=score_pair):
    pair = Pair.cropped(prediction, reference, spacing)
    scores = score(pair, {"WT": REGIONS["WT"]}, LESION_RULES["panoptica-2026"][task])
    return {metric: value for (_, metric), value in scores.items()}


@given(seeds, spacings)
def test_the_matching_of_2026_is_the_best_of_all_assignments(seed, spacing):
    prediction, reference = scattered(seed, count=12)
    masks = (np.isin(labels, REGIONS["WT"]) for labels in (prediction, reference))
    expected = plain_scores.matched_scores(*masks, spacing)
    found = scores_of_2026(prediction, reference, "GoAT", spacing)
    assert {metric: found[metric] for metric in expected} == pytest.approx(expected)


def test_2026_splits_metastases_at_27_mm3_and_leaves_undefined_what_is_absent():
    large, small, false = (3, 4, (3, 3, 3)), (3, 20, (2, 3, 4)), (3, 40, (1, 1, 1))
    scores = scores_of_2026(boxes(large, false), boxes(large, small), "MET")
    assert [scores[name] for name in ("large_tp", "small_fn", "large_fp", "small_f1")] == [1, 1, 1, 0]
    assert (scores["large_dice"], scores["large_hd95"], scores["large_dice_std"]) == (0.5, 373 / 2, 0.5)
    without_large = scores_of_2026(boxes(small, false), boxes(small), "MET")
    assert {name[:5] for name, value in without_large.items() if math.isnan(value)} == {"large"}
    missing = scores_of_2026(boxes(), boxes(small), "MET", score=worst_scores)
    assert {name for name, value in missing.items() if value} == {"global_hd95", "large_hd95"}
