"""Paired statistics in which the patient, not the scan, is the independent unit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Literal

import numpy as np
from scipy import optimize, special, stats

ALPHA = 0.05
LEAST_P = 1e-12
RESAMPLES = 10_000
RESAMPLES_AT_ONCE = 500

Direction = Literal[-1, 0, 1]


@dataclass(frozen=True)
class Difference:
    mean: float
    low: float
    high: float
    p: float
    p_holm: float
    rank_direction: Direction
    """Whether the positive or the negative ranks weigh more."""

    @property
    def established(self) -> Direction:
        """The sign of a difference on which the corrected test and the interval agree, else 0."""
        beyond_zero = self.low > 0 if self.rank_direction > 0 else self.high < 0
        return self.rank_direction if self.p_holm < ALPHA and beyond_zero else 0


@dataclass(frozen=True)
class SeedNoise:
    """The standard error that the draw of seeds gives a difference between two means."""

    error: float
    degrees: int  # of freedom


def seed_noise(first: np.ndarray, second: np.ndarray) -> SeedNoise | None:
    """From each repeat's mean score. The spread is pooled, so a single run borrows that of the other's."""
    degrees = len(first) + len(second) - 2
    if not degrees:
        return None
    variance = (len(first) * first.var() + len(second) * second.var()) / degrees
    return SeedNoise(float(np.sqrt(variance * (1 / len(first) + 1 / len(second)))), degrees)


def _widened(test: Difference, noise: SeedNoise | None) -> Difference:
    """The interval's two parts add in quadrature, and p is no less than the level at which it reaches 0.

    Welch's degrees of freedom would raise false alarms whenever a few seeds happen to lie close together.
    """
    if not (noise and noise.error > 0):
        return test
    below, above = test.mean - test.low, test.high - test.mean
    case_error = np.nan_to_num((below + above) / 2 / stats.norm.isf(ALPHA / 2))

    def by_seeds(level: float) -> float:
        return noise.error * special.stdtrit(noise.degrees, level / 2)

    def beyond_zero(level: float) -> float:
        return abs(test.mean) - np.hypot(case_error * special.ndtri(level / 2), by_seeds(level))

    p = max(test.p, LEAST_P)
    if beyond_zero(p) < 0 and p < 1:
        p = optimize.brentq(beyond_zero, p, 1) if beyond_zero(1) > 0 else 1
    low, high = test.mean - np.hypot(below, by_seeds(ALPHA)), test.mean + np.hypot(above, by_seeds(ALPHA))
    return replace(test, low=float(low), high=float(high), p=float(p))


def holm(p_values: np.ndarray) -> np.ndarray:
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)


def signed_rank_test(differences: np.ndarray) -> tuple[float, Direction]:
    """Wilcoxon's two-sided p, with zeros left out. Exact up to 200 differences, tied ones included."""
    # Rounded, so that 0.3 - 0.2 ties with 0.2 - 0.1.
    differences = differences.round(12)
    differences = differences[differences != 0]
    doubled_ranks = (2 * stats.rankdata(np.abs(differences))).astype(int)
    positive, negative = doubled_ranks[differences > 0].sum(), doubled_ranks[differences < 0].sum()
    if positive == negative:
        return 1.0, 0
    if len(differences) > 200:
        p = stats.wilcoxon(differences, method="asymptotic").pvalue
    else:
        # SciPy's exact test does not allow for ties, which distances and counts are full of.
        chance_of_sum = np.zeros(min(positive, negative) + 1)
        chance_of_sum[0] = 1
        for rank in doubled_ranks:
            chance_of_sum[rank:] += chance_of_sum[:-rank].copy()
            chance_of_sum /= 2
        p = 2 * chance_of_sum.sum()
    return min(float(p), 1.0), 1 if positive > negative else -1


def bootstrap_intervals(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Intervals (2, columns) of the mean over cases, from each patient's column sums and case count."""
    patients = len(counts)
    if patients < fewest_patients(1):  # then even the range of the data is no 95% interval
        return np.full((2, sums.shape[1]), np.nan)
    random = np.random.default_rng(0)
    means = []
    for _ in range(RESAMPLES // RESAMPLES_AT_ONCE):
        draws = random.integers(patients, size=(RESAMPLES_AT_ONCE, patients))
        draws += patients * np.arange(RESAMPLES_AT_ONCE)[:, None]
        times_drawn = np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape).astype(float)
        means.append(times_drawn @ sums / (times_drawn @ counts)[:, None])
    # Plain percentiles are too narrow for few patients, so they are widened as Student's t is.
    tail = stats.norm.cdf(np.sqrt(patients / (patients - 1)) * stats.t.ppf(ALPHA / 2, patients - 1))
    return np.quantile(np.concatenate(means), [tail, 1 - tail], axis=0)


def paired_differences(
    differences: np.ndarray,
    patients: Sequence[str],
    resolution: float = 0.0,
    noises: Sequence[SeedNoise | None] = (),
) -> list[Difference]:
    """Test each column of (cases, columns), with Holm's correction over all the columns.

    A NaN leaves that case out of that column, which must keep at least one. Differences up to `resolution`
    are the rounding of the scores, and the test takes them as ties.
    Where the differences are of means over seeds, `noises` has each column's.
    """
    with_same_cases: dict[bytes, list[int]] = {}
    for column, is_missing in enumerate(np.isnan(differences).T):
        with_same_cases.setdefault(is_missing.tobytes(), []).append(column)
    found: dict[int, Difference] = {}
    for columns in with_same_cases.values():
        kept = ~np.isnan(differences[:, columns[0]])
        tests = _uncorrected(differences[kept][:, columns], np.array(patients)[kept], resolution)
        found |= zip(columns, tests, strict=True)
    in_order = [_widened(found[column], noise) for column, noise in zip_longest(sorted(found), noises)]
    corrected = holm(np.array([test.p for test in in_order]))
    return [replace(test, p_holm=float(p)) for test, p in zip(in_order, corrected, strict=True)]


def _uncorrected(differences: np.ndarray, patients: np.ndarray, resolution: float) -> list[Difference]:
    _, patient_of_case, counts = np.unique(patients, return_inverse=True, return_counts=True)
    by_patient = np.argsort(patient_of_case, kind="stable")
    first_cases = np.cumsum(counts) - counts

    def patient_sums(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values[by_patient], first_cases)

    lows, highs = bootstrap_intervals(patient_sums(differences), counts)
    beyond_rounding = differences * (np.abs(differences) > resolution)
    patient_means = patient_sums(beyond_rounding) / counts[:, None]
    tests = []
    for column, mean in enumerate(differences.mean(axis=0)):
        p, direction = signed_rank_test(patient_means[:, column])
        tests.append(Difference(float(mean), float(lows[column]), float(highs[column]), p, p, direction))
    return tests


def fewest_patients(tests: int) -> int:
    """How many patients it takes before the most lopsided outcome can pass among this many tests."""
    return int(np.log2(2 * tests / ALPHA)) + 1
