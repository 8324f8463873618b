"""Averages of scores, among which NaN stands for a region that is in neither map."""

import math

import numpy as np


def defined(values: np.ndarray) -> np.ndarray:
    return values[~np.isnan(values)]


def mean(values: np.ndarray) -> float:
    kept = defined(values)
    return float(kept.mean()) if len(kept) else math.nan


def median(values: np.ndarray) -> float:
    kept = defined(values)
    return float(np.median(kept)) if len(kept) else math.nan


def deviation(values: np.ndarray) -> float:
    kept = defined(values)
    return float(kept.std(ddof=1)) if len(kept) > 1 else math.nan


def row_means(values: np.ndarray) -> np.ndarray:
    return np.array([mean(row) for row in values])
