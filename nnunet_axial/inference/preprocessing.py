"""nnU-Net's preprocessing of a case to predict: its own normalisation, after a quicker crop."""

from functools import cache
from typing import Any

import cc3d
import numpy as np
from nnunetv2.preprocessing import normalization
from nnunetv2.utilities.find_class_by_name import recursive_find_python_class
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_axial.errors import InputError
from nnunet_axial.inference.resampling import FastConfiguration

Properties = dict[str, Any]  # nnU-Net's record of how a case was cropped and resampled
INSIDE, OUTSIDE = np.int8(0), np.int8(-1)


def preprocess(
    data: np.ndarray, spacing: list[float], plans: PlansManager, configuration: FastConfiguration
) -> tuple[np.ndarray, Properties]:
    """What `DefaultPreprocessor.run_case_npy` gives for (channel, z, y, x), with its arguments."""
    data = data.transpose(0, *(axis + 1 for axis in plans.transpose_forward))
    is_nonzero = data[0] != 0
    for channel in data[1:]:
        is_nonzero |= channel != 0
    box = _box_around(is_nonzero)
    cropped = data[:, *box].astype(np.float32, order="C")
    properties = {
        "spacing": spacing,
        "shape_before_cropping": data.shape[1:],
        "bbox_used_for_cropping": [[span.start, span.stop] for span in box],
        "shape_after_cropping_and_before_resampling": cropped.shape[1:],
    }
    mask = np.where(_outside(is_nonzero[box]), OUTSIDE, INSIDE)
    for number, channel in enumerate(cropped):
        intensities = plans.foreground_intensity_properties_per_channel[str(number)]
        kind = _normalisation_named(configuration.normalization_schemes[number])
        channel[:] = kind(configuration.use_mask_for_norm[number], intensities).run(channel, mask)

    own_spacing = [spacing[axis] for axis in plans.transpose_forward]
    planned = [own_spacing[0], *configuration.spacing][-3:]
    axes = zip(own_spacing, planned, cropped.shape[1:], strict=True)
    shape = [round(old / new * length) for old, new, length in axes]
    return configuration.resampling_fn_data(cropped, shape, own_spacing, planned), properties


@cache
def _normalisation_named(name: str) -> Any:
    """Where nnU-Net's preprocessor looks, which itself takes half a second to import."""
    found = recursive_find_python_class(normalization.__path__[0], name, normalization.__name__)
    if not found:
        raise InputError(f"the plans name the normalisation {name}, which this nnU-Net does not have.")
    return found


def _box_around(mask: np.ndarray) -> tuple[slice, ...]:
    """All of it, if it is empty."""
    plane = mask.max(axis=0)
    lines = (mask.max(axis=(1, 2)), plane.max(axis=1), plane.max(axis=0))
    return tuple(slice(int(line.argmax()), len(line) - int(line[::-1].argmax())) for line in lines)


def _outside(mask: np.ndarray) -> np.ndarray:
    """The background that reaches the edge. SciPy's filling of holes takes ten times as long."""
    if mask.all():
        return ~mask
    parts = cc3d.connected_components(np.pad(~mask, 1, constant_values=True), connectivity=6)
    return parts[1:-1, 1:-1, 1:-1] == parts[0, 0, 0]
