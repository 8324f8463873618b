"""nnU-Net's resampling as one matrix product for each axis, which is many times faster."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from nnunetv2.configuration import ANISO_THRESHOLD
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager
from scipy import ndimage
from torch import Tensor

STOCK_FUNCTION = "resample_data_or_seg_to_shape"
NEGLIGIBLE_WEIGHT = 1e-9  # a spline's tails end as denormal numbers, which are slow to multiply


class FastConfiguration(ConfigurationManager):
    """For nnU-Net's preprocessing and export. Plans that name another function keep it."""

    def _ours(self, what: str) -> Any:
        is_stock = self.configuration[f"resampling_fn_{what}"] == STOCK_FUNCTION
        return partial(resample, **self.configuration[f"resampling_fn_{what}_kwargs"]) if is_stock else None

    @property
    def resampling_fn_data(self) -> Any:
        ours = self._ours("data")
        return (lambda *arguments: ours(*arguments).numpy()) if ours else super().resampling_fn_data

    def resample_logits(self, logits: Tensor, *grids: Sequence[float]) -> Tensor:
        """On their own device, if the function is ours."""
        if ours := self._ours("probabilities"):
            return ours(logits, *grids)
        return torch.as_tensor(self.resampling_fn_probabilities(logits.float().cpu(), *grids))


def resample(
    data: np.ndarray | Tensor,
    shape: Sequence[int],
    spacing: Sequence[float],
    new_spacing: Sequence[float],
    *,
    is_seg: bool = False,
    order: int = 3,
    order_z: int = 0,
    force_separate_z: bool | None = False,
    separate_z_anisotropy_threshold: float = ANISO_THRESHOLD,
) -> Tensor:
    """(channels, *shape) in float32. The arguments are those of nnU-Net's function."""
    source = torch.as_tensor(data).float()
    if list(source.shape[1:]) == list(shape):
        return source
    # Only now, because it loads pandas.
    from nnunetv2.preprocessing.resampling.default_resampling import determine_do_sep_z_and_axis

    _, thick_axis = determine_do_sep_z_and_axis(
        force_separate_z, spacing, new_spacing, separate_z_anisotropy_threshold
    )
    channels = [_resample_channel(channel, shape, thick_axis, order, order_z) for channel in source]
    return channels[0][None] if len(channels) == 1 else torch.stack(channels)


def _resample_channel(
    source: Tensor, shape: Sequence[int], thick_axis: int | None, order: int, order_z: int
) -> Tensor:
    fine_axes = [axis for axis in range(3) if axis != thick_axis]
    result = source
    for axis in sorted(fine_axes, key=lambda axis: shape[axis] / source.shape[axis]):  # shrink first
        result = _along(result, axis, shape[axis], order)
    if order > 1:  # a spline overshoots, and nnU-Net clips it
        result = result.clamp(source.amin(fine_axes, keepdim=True), source.amax(fine_axes, keepdim=True))
    return result if thick_axis is None else _along(result, thick_axis, shape[thick_axis], order_z)


def _along(source: Tensor, axis: int, length: int, order: int) -> Tensor:
    if source.shape[axis] == length:
        return source
    weights = _weights(source.shape[axis], int(length), order, source.device)
    if order == 0:
        return source.index_select(axis, weights.argmax(1))
    if axis == 0:
        return (weights @ source.flatten(1)).unflatten(1, source.shape[1:])
    return weights @ source if axis == 1 else source @ weights.T


@lru_cache(maxsize=16)
def _weights(old_length: int, new_length: int, order: int, device: torch.device) -> Tensor:
    """(new, old): what SciPy makes of each voxel alone."""
    places = old_length / new_length * (np.arange(new_length) + 0.5) - 0.5
    columns = [
        ndimage.map_coordinates(one, [places], order=order, mode="nearest") for one in np.eye(old_length)
    ]
    weights = np.column_stack(columns)
    weights[np.abs(weights) < NEGLIGIBLE_WEIGHT] = 0
    return torch.from_numpy(weights.astype(np.float32)).to(device)
