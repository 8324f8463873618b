"""From a network's outputs to labels. They come one at a time, so memory does not grow with the classes."""

from collections.abc import Iterable

import numpy as np
import torch
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import Tensor


def labels_from(outputs: Iterable[Tensor], manager: LabelManager, threshold: float) -> np.ndarray:
    """Decided on the outputs' device. `threshold` is where a region begins: 0, or 0.5 for probabilities."""
    is_byte = max(manager.all_labels) <= 255
    label_type = torch.uint8 if is_byte else torch.int16
    if manager.has_regions:
        labels = _paint_regions(outputs, manager.regions_class_order, threshold, label_type)
    else:
        labels = _strongest(outputs, manager.all_labels, label_type)
    return labels.cpu().numpy().view(np.uint8 if is_byte else np.uint16)


def _paint_regions(
    outputs: Iterable[Tensor], values: Iterable[int], threshold: float, label_type: torch.dtype
) -> Tensor:
    labels = None
    for value, output in zip(values, outputs, strict=True):
        labels = torch.zeros_like(output, dtype=label_type) if labels is None else labels
        labels.masked_fill_(output > threshold, int(value))
    assert labels is not None
    return labels


def _strongest(outputs: Iterable[Tensor], values: Iterable[int], label_type: torch.dtype) -> Tensor:
    classes = zip(values, outputs, strict=True)
    _, background = next(classes)
    best = background.clone()
    labels = torch.zeros_like(best, dtype=label_type)
    for value, output in classes:
        labels.masked_fill_(output > best, int(value))
        torch.maximum(best, output, out=best)
    return labels
