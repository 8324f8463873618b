import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnunet_axial.brats.editions import EDITIONS
from nnunet_axial.brats.rules import RULES
from nnunet_axial.data.run_folders import RunFolder
from nnunet_axial.errors import InputError
from nnunet_axial.evaluation.postprocessing import RULES_FILE, load_rules, save_rules
from nnunet_axial.scoring.rules import Rules

ONE_MM = (1.0, 1.0, 1.0)


@pytest.fixture
def results_folder(tmp_path):
    for name in ("plans.json", "dataset.json"):
        (tmp_path / name).write_text("{}")


def processed(row, edition="2021", spacing=ONE_MM, **thresholds):
    """Labels are written as a row of digits."""
    labels = np.array([int(digit) for digit in row], np.uint8).reshape(1, -1, 1)
    return "".join(
        map(str, Rules(thresholds, known=RULES).apply(labels, EDITIONS[edition].scheme, spacing).ravel())
    )


def test_each_rule_by_hand():
    assert processed("0240022410", wt_components=3) == "0000022410"
    assert processed("2412411420", tc_components=3) == "2222411420"
    assert processed("4414440000", et_components=3) == "1114440000"
    assert processed("4414440000", small_et=5) == "4414440000"
    assert processed("4414440000", small_et=6) == "1111110000"
    assert processed("0000000000", small_et=6, wt_components=3) == "0000000000"


def test_thresholds_are_volumes():
    assert processed("4400", spacing=(2.0, 2.0, 2.0), small_et=16) == "4400"
    assert processed("4400", spacing=(2.0, 2.0, 1.0), small_et=16) == "1100"


@pytest.mark.parametrize(
    ("edition", "before", "after"),
    [
        ("2024", "3204", "1204"),
        ("decathlon", "3102", "2102"),
        ("2024-ped", "1430", "2430"),
        ("2024-men-rt", "1", "1"),
    ],
)
def test_rules_follow_the_meaning_of_each_editions_labels(edition, before, after):
    assert processed(before, edition, small_et=10) == after


@given(st.integers(0, 10**6), st.dictionaries(st.sampled_from(list(RULES)), st.integers(1, 30)))
def test_regions_only_shrink_and_the_input_and_its_layout_do_not_matter(seed, thresholds):
    edition, rules = EDITIONS["2024"].scheme, Rules(thresholds, known=RULES)
    labels = (
        np.random.default_rng(seed).choice(5, (9, 8, 7), p=[0.84, 0.04, 0.04, 0.04, 0.04]).astype(np.uint8)
    )
    original = labels.copy()
    result = rules.apply(labels, edition, ONE_MM)
    assert np.array_equal(labels, original)
    assert np.array_equal(result, rules.apply(labels.T.copy(), edition, ONE_MM).T)
    assert np.array_equal(result, rules.apply(np.asfortranarray(labels), edition, ONE_MM))
    assert np.array_equal(result == 4, labels == 4)
    for region in ("WT", "TC", "ET"):
        assert np.isin(labels[np.isin(result, edition.regions[region])], edition.regions[region]).all()


def test_rules_are_kept_with_the_model(tmp_path, results_folder):
    assert load_rules(RunFolder.open(tmp_path), RULES) is None
    save_rules(Rules({"small_et": 200}, "legacy"), tmp_path)
    assert (
        load_rules(RunFolder.open(tmp_path), RULES).describe()
        == "ET under 200 mm³ in all becomes non-enhancing core (tuned for legacy)"
    )
    save_rules(Rules(), tmp_path)
    assert load_rules(RunFolder.open(tmp_path), RULES) is None


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"format_version": 99}, "Upgrade"),
        ([], "thresholds_mm3"),
        ({"thresholds_mm3": {"small_et": "200"}}, "thresholds_mm3"),
        ({"thresholds_mm3": {"smal_et": 200}}, "small_et"),
    ],
)
def test_a_file_that_cannot_be_followed_is_refused(tmp_path, results_folder, content, cause):
    (tmp_path / RULES_FILE).write_text(json.dumps(content))
    with pytest.raises(InputError, match=cause):
        load_rules(RunFolder.open(tmp_path), RULES)
