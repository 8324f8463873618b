"""From the loader's samples to a batch on the training device: one pipeline for CPU and GPU, 2D and 3D."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from batchgeneratorsv2.transforms.base.basic_transform import BasicTransform, ImageOnlyTransform
from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
from batchgeneratorsv2.transforms.intensity.gaussian_noise import GaussianNoiseTransform
from batchgeneratorsv2.transforms.nnunet.random_binary_operator import ApplyRandomBinaryOperatorTransform
from batchgeneratorsv2.transforms.nnunet.remove_connected_components import (
    RemoveRandomConnectedComponentFromOneHotEncodingTransform,
)
from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform, blur_dimension
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from batchgeneratorsv2.transforms.utils.random import RandomTransform
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import Tensor

from nnunet_axial.recipes.settings import Augmentation
from nnunet_axial.training.geometry import AABTS_PROBABILITY
from nnunet_axial.training.resampling import resample
from nnunet_axial.training.samples import OUTSIDE, Sample

_CASCADE_TRANSFORMS = (
    ApplyRandomBinaryOperatorTransform,
    RemoveRandomConnectedComponentFromOneHotEncodingTransform,
)


class Batch(NamedTuple):
    image: Tensor  # (batch, channels, *patch)
    target: Tensor  # (batch, outputs, *patch): 1 where the voxel belongs to that output's region or label
    annotated: Tensor | None  # (batch, 1, *patch): 0 on the ignore label, if there is one


class DrawnOnHost(ImageOnlyTransform):
    """Reading a transform's parameters back from a GPU would wait for the step before."""

    def __init__(self, stock: ImageOnlyTransform) -> None:
        self.stock = stock

    def get_parameters(self, **data: Any) -> dict:
        return self.stock.get_parameters(image=torch.empty(()).expand(data["image"].shape))

    def _apply_to_image(self, img: Tensor, **params: Any) -> Tensor:
        return self.stock._apply_to_image(img, **params)


def gamma(exponent: float | tuple[float, float], keeps_statistics: bool) -> DrawnOnHost:
    return DrawnOnHost(
        GammaTransform(
            exponent, 0, synchronize_channels=False, p_per_channel=1, p_retain_stats=keeps_statistics
        )
    )


class AddBrightness(ImageOnlyTransform):
    """An N(0, 0.1²) offset for each channel. batchgeneratorsv2's own waits for the device."""

    def _apply_to_image(self, img: Tensor, **params: Any) -> Tensor:
        for channel in img:
            channel.add_(np.random.normal(0, 0.1))
        return img


class Noise(DrawnOnHost):
    """batchgeneratorsv2's noise, with one sigma for all channels as in nnU-Net."""

    def _apply_to_image(self, img: Tensor, **params: Any) -> Tensor:
        for channel in params["apply_idx"].tolist():
            img[channel].add_(torch.randn_like(img[channel]), alpha=params["sigmas"])
        return img


class Blur(DrawnOnHost):
    """batchgeneratorsv2's blur, whose own kernel would have the image copied to the host."""

    def _apply_to_image(self, img: Tensor, **params: Any) -> Tensor:
        channels = params["apply_to_channel"].nonzero()[:, 0].tolist()
        for channel, sigmas in zip(channels, params["sigmas"], strict=True):
            for axis, sigma in enumerate(sigmas):
                matrix = _blur_matrix(sigma, img.shape[axis + 1]).to(img.device, non_blocking=True)
                img[channel] = (img[channel].movedim(axis, -1) @ matrix).movedim(-1, axis)
        return img


def _blur_matrix(sigma: float, length: int) -> Tensor:
    """What it makes of each voxel of a line alone."""
    return blur_dimension(torch.eye(length), sigma, 0)


class OnHost(BasicTransform):
    """For a transform that cannot run on a GPU."""

    def __init__(self, transform: BasicTransform) -> None:
        self.transform = transform

    def __call__(self, **data: Any) -> dict:
        return {"image": self.transform(image=data["image"].cpu())["image"].to(data["image"].device)}


_WITHOUT_WAITS = {GaussianNoiseTransform: Noise, GaussianBlurTransform: Blur}


def _stock_transforms(
    patch_size: Sequence[int], in_plane_only: bool, labels: Sequence[int]
) -> tuple[list, list]:
    """nnU-Net's own transforms of intensities, and of a cascade's previous stage."""
    pipeline = nnUNetTrainer.get_training_transforms(
        patch_size, (0, 0), None, (), in_plane_only, is_cascaded=True, foreground_labels=labels
    )
    intensities: list[RandomTransform] = []
    cascade: list[RandomTransform] = []
    for step in (step for step in pipeline.transforms if isinstance(step, RandomTransform)):
        if isinstance(step.transform, _CASCADE_TRANSFORMS):
            step.transform = OnHost(step.transform)
            cascade.append(step)
        else:
            step.transform = _WITHOUT_WAITS.get(type(step.transform), DrawnOnHost)(step.transform)
            intensities.append(step)
    return intensities, cascade


class BatchMaker:
    def __init__(
        self,
        augmentation: Augmentation,
        patch_size: Sequence[int],
        in_plane_only: bool,
        masked_channels: Sequence[bool],
        labels: LabelManager,
        device: torch.device,
    ) -> None:
        self.patch_size, self.masked_channels = patch_size, masked_channels
        self.labels, self.device = labels, device
        stock_intensities, cascade = _stock_transforms(patch_size, in_plane_only, labels.foreground_labels)
        papers = [RandomTransform(t, AABTS_PROBABILITY) for t in (AddBrightness(), gamma((0.7, 1.5), True))]
        self.intensities = ComposeTransforms(
            {"aabts": papers, "nnunet": stock_intensities}.get(augmentation, [])
        )
        self.previous_stage = ComposeTransforms([] if augmentation == "none" else cascade)
        self.square = gamma(2, keeps_statistics=False)
        label_count = int(max(labels.all_labels)) + 1 + labels.has_ignore_label
        outputs = labels.foreground_regions if labels.has_regions else labels.all_labels
        members = np.array([np.isin(range(label_count), output) for output in outputs])
        self.members = torch.tensor(members, dtype=torch.float32, device=device)

    def __call__(self, samples: Sequence[Sample]) -> Batch:
        images, label_maps = zip(*map(self._patch, samples), strict=True)
        labels = torch.stack(label_maps).clamp_min(0)
        indices = labels.flatten().int()
        target = torch.stack([row.index_select(0, indices).view(labels.shape) for row in self.members], 1)
        annotated = (
            (labels != self.labels.ignore_label)[:, None].float() if self.labels.has_ignore_label else None
        )
        return Batch(torch.stack(images), target, annotated)

    def _patch(self, sample: Sample) -> tuple[Tensor, Tensor]:
        image, labels = resample(sample, self.patch_size, self.device)
        image = (self.square if sample.squares_intensities else self.intensities)(image=image)["image"]
        outside = labels[0] == OUTSIDE
        for channel, is_masked in zip(image, self.masked_channels, strict=True):
            if is_masked:
                channel.masked_fill_(outside, 0)
        if len(labels) > 1:
            one_hot = torch.stack([labels[1] == int(label) for label in self.labels.foreground_labels])
            image = self.previous_stage(image=torch.cat([image, one_hot]))["image"]
        return image, labels[0]
