"""From a network's outputs to labels. They come one at a time, so memory does not grow with the classes."""

from collections.abc import Iterable

import numpy as np
from nnunetv2.utilities.label_handling.label_handling import LabelManager


def labels_from(outputs: Iterable[np.ndarray], manager: LabelManager, threshold: float) -> np.ndarray:
    """`threshold` is where a region begins: 0 for logits, and 0.5 for probabilities."""
    label_type = np.min_scalar_type(max(manager.all_labels))
    if manager.has_regions:
        return _paint_regions(outputs, manager.regions_class_order, threshold, label_type)
    return _strongest(outputs, manager.all_labels, label_type)


def _paint_regions(
    outputs: Iterable[np.ndarray], values: Iterable[int], threshold: float, label_type: np.dtype
) -> np.ndarray:
    labels = None
    for value, output in zip(values, outputs, strict=True):
        labels = np.zeros_like(output, label_type) if labels is None else labels
        labels[output > threshold] = value
    assert labels is not None
    return labels


def _strongest(outputs: Iterable[np.ndarray], values: Iterable[int], label_type: np.dtype) -> np.ndarray:
    classes = zip(values, outputs, strict=True)
    _, background = next(classes)
    best = background.copy(order="K")
    labels = np.zeros_like(best, label_type)
    for value, output in classes:
        wins = output > best
        labels[wins] = value
        np.copyto(best, output, where=wins)
    return labels
