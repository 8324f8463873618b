from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from nnunet_axial.scoring import statistics
from nnunet_axial.scoring.statistics import fewest_patients, holm, paired_differences, signed_rank_test


def test_holm_by_hand():
    assert holm(np.array([0.04, 0.01, 0.03, 0.6])) == pytest.approx([0.09, 0.04, 0.09, 0.6])


@given(st.lists(st.integers(-3, 3), min_size=1, max_size=9))
def test_tied_ranks_equal_trying_every_sign(values):
    differences = np.array([value for value in values if value])
    ranks = stats.rankdata(abs(differences))
    observed = abs(ranks @ np.sign(differences))
    as_extreme = [abs(ranks @ signs) >= observed for signs in product((-1, 1), repeat=len(ranks))]
    assert signed_rank_test(np.array(values, float))[0] == pytest.approx(np.mean(as_extreme))


@pytest.mark.parametrize("count", [30, 200, 201])
def test_untied_ranks_equal_scipys_exact_test(count):
    differences = np.random.default_rng(1).normal(-0.1, 1, count)
    expected = stats.wilcoxon(differences, method="exact").pvalue
    assert signed_rank_test(differences)[0] == pytest.approx(expected, rel=1e-9 if count <= 200 else 0.03)


def test_the_interval_is_close_to_students_for_normal_differences():
    differences = np.random.default_rng(2).normal(0.3, 1, 40)
    (found,) = paired_differences(differences[:, None], list(map(str, range(40))))
    assert (found.low, found.high) == pytest.approx(
        stats.ttest_1samp(differences, 0).confidence_interval(), abs=0.02
    )


def test_more_scans_of_the_same_patients_are_no_more_evidence():
    differences, patients = np.random.default_rng(3).normal(0.3, 1, (12, 1)), list("abcdefghijkl")
    (once,) = paired_differences(differences, patients)
    (often,) = paired_differences(np.tile(differences, (6, 1)), patients * 6)
    assert (often.low, often.high, often.p) == pytest.approx((once.low, once.high, once.p))


def test_small_gains_for_most_and_a_large_loss_for_one_establish_nothing():
    (found,) = paired_differences(np.r_[np.full(29, 0.01), -0.9][:, None], list(map(str, range(30))))
    assert found.p_holm < 0.001 and found.mean < 0
    assert found.established == 0


def test_rounding_is_no_difference():
    patients, rounding = list(map(str, range(30))), np.full((30, 1), 4e-7)
    assert paired_differences(rounding, patients)[0].established == 1
    assert paired_differences(rounding, patients, resolution=5e-7)[0].established == 0


@pytest.mark.parametrize("tests", [1, 6, 21])
def test_the_fewest_patients_that_can_establish_anything(tests):
    def established(count):
        return paired_differences(np.ones((count, tests)), list(map(str, range(count))))[0].established

    assert (established(fewest_patients(tests) - 1), established(fewest_patients(tests))) == (0, 1)


def test_false_alarms_stay_below_the_stated_rate_and_a_real_gain_is_found(monkeypatch):
    monkeypatch.setattr(statistics, "RESAMPLES", 500)
    random = np.random.default_rng(4)
    patients = np.repeat(np.arange(20), random.integers(1, 5, 20))

    def alarms(gain, trials):
        for _ in range(trials):
            differences = random.normal(gain, 1, (20, 8))[patients] + random.normal(
                0, 0.3, (len(patients), 8)
            )
            yield any(found.established for found in paired_differences(differences, patients.astype(str)))

    # Uncorrected, eight tests would raise an alarm in a third of the trials.
    assert sum(alarms(0, 1000)) <= stats.binom.ppf(0.99, 1000, statistics.ALPHA)
    assert all(alarms(1, 10))


def test_five_patients_get_no_interval():
    (found,) = paired_differences(np.arange(1.0, 6)[:, None], list("abcde"))
    assert found.mean == 3 and np.isnan([found.low, found.high]).all()


def test_where_only_seeds_differ_the_test_is_students():
    first, second = np.array([0.70, 0.72, 0.75]), np.array([0.76, 0.80, 0.77, 0.79])
    same_in_every_case = np.full((30, 1), second.mean() - first.mean())
    noises = [statistics.seed_noise(first, second)]
    (found,) = paired_differences(same_in_every_case, list(map(str, range(30))), noises=noises)
    expected = stats.ttest_ind(second, first)
    assert (found.p, found.low, found.high) == pytest.approx(
        (expected.pvalue, *expected.confidence_interval())
    )


def test_a_lucky_seed_raises_false_alarms_unless_its_spread_is_known(monkeypatch):
    monkeypatch.setattr(statistics, "RESAMPLES", 500)
    random, patients = np.random.default_rng(1), list(map(str, range(30)))
    blind = aware = 0
    for _ in range(400):
        first, second = random.normal(size=(2, 3, 30, 1)) + random.normal(0, 0.6, (2, 3, 1, 1))
        changes, noise = second.mean(0) - first.mean(0), statistics.seed_noise(first.mean(1), second.mean(1))
        blind += abs(paired_differences(changes, patients)[0].established)
        aware += abs(paired_differences(changes, patients, noises=[noise])[0].established)
    assert aware <= stats.binom.ppf(0.99, 400, statistics.ALPHA) and blind > 100
