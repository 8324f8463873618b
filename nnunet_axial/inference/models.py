"""A trained model, from an image to its labels. Only here are arrays in nnU-Net's axis order."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from acvl_utils.cropping_and_padding.bounding_boxes import bounding_box_to_slice
from nnunetv2.utilities.label_handling.label_handling import LabelManager, convert_labelmap_to_one_hot
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import Tensor, nn

from nnunet_axial.data.images import FLAT_DEPTH, MAX_VOXELS, Image, describe_shape
from nnunet_axial.data.orientations import turn_channels, turned
from nnunet_axial.errors import InputError
from nnunet_axial.inference.decisions import labels_from
from nnunet_axial.inference.devices import is_out_of_memory, reuse_freed_memory, tuned_convolutions
from nnunet_axial.inference.preprocessing import Properties, preprocess
from nnunet_axial.inference.resampling import FastConfiguration
from nnunet_axial.inference.screening import predict_fast
from nnunet_axial.inference.tiling import Tiling
from nnunet_axial.networks import int8_layers
from nnunet_axial.networks.acceleration import channels_last, mixed_precision
from nnunet_axial.recipes.precisions import PredictionPrecision

Perturbation = Callable[[Tensor, "Model"], Tensor]


@dataclass(frozen=True)
class Turn:
    """From the orientation of a file to one that the model knows."""

    stored: str | None = None
    known: str | None = None


NO_TURN = Turn()


@dataclass(frozen=True)
class Prepared:
    """What the first stage of a model reads."""

    data: Tensor
    properties: Properties
    turn: Turn = NO_TURN
    image: Image | None = None  # kept only for a cascade, whose next stage starts from it again


@dataclass(frozen=True)
class Logits:
    values: Tensor
    properties: Properties
    turn: Turn = NO_TURN


@dataclass(frozen=True)
class Model:
    """One network for each fold."""

    plans: PlansManager
    configuration: ConfigurationManager
    dataset_json: dict[str, Any]
    labels: LabelManager
    networks: Sequence[nn.Module]
    mirror_axes: Sequence[int]
    device: torch.device
    checkpoints: Sequence[Path] = ()
    training_cases: frozenset[str] = frozenset()
    previous_stage: "Model | None" = None
    precision: PredictionPrecision = "auto"
    size_steps: Sequence[int] | None = None  # its networks take any multiples of these, not only their patch

    def __post_init__(self) -> None:
        if self.device.type == "cpu":
            reuse_freed_memory()

    @cached_property
    def _fast_configuration(self) -> FastConfiguration:
        return FastConfiguration(self.configuration.configuration)

    @property
    def stages(self) -> list["Model"]:
        return [*self.previous_stage.stages, self] if self.previous_stage else [self]

    def prepare(self, image: Image, orientations: Sequence[str] = ()) -> Prepared:
        """An image that lies otherwise than all the training scans is turned to their commonest way."""
        turn = NO_TURN
        if orientations and image.orientation and image.orientation not in orientations:
            turn, image = Turn(image.orientation, orientations[0]), turned(image, orientations[0])
        for stage in self.stages:
            stage._check_size(image)
        data, properties = self.stages[0]._preprocess(image, None)
        return Prepared(data, properties, turn, image if self.previous_stage else None)

    def in_planned_unit(self, image: Image) -> Image:
        """nnU-Net's nibabel readers ignore a header's unit, so their plans may be in microns or metres."""
        scale = image.mm_per_stored_unit
        if scale == 1 or not self.plans.plans["image_reader_writer"].startswith("Nibabel"):
            return image
        misfit = np.log(min(image.spacing) / min(self.configuration.spacing))
        if abs(misfit) <= abs(misfit - np.log(scale)):
            return image
        x, y, z = (size / scale for size in image.spacing)
        return replace(image, spacing=(x, y, z), mm_per_stored_unit=1.0)

    def _check_size(self, image: Image) -> None:
        planned = self.configuration.spacing
        in_plane = image.spacing[:2] if image.is_2d else sorted(image.spacing)[: len(planned)]
        stretch = np.prod(in_plane) / np.prod(planned)
        extents = np.multiply(image.shape, image.spacing)[: 2 if image.is_2d else 3]
        is_too_thin = len(planned) == len(extents) and extents.min() < min(planned) / 2
        if is_too_thin or not (min(image.spacing) > 0 and image.voxels[0].size * stretch <= MAX_VOXELS):
            raise InputError(
                f"voxels of {describe_shape(image.spacing)} {image.unit} cannot be resampled to the model's "
                f"{describe_shape(planned)}: an image needs from 1 to {MAX_VOXELS:,} of those."
            )

    def _preprocess(self, image: Image, earlier_labels: np.ndarray | None) -> tuple[Tensor, Properties]:
        x, y, z = image.spacing
        spacing = [FLAT_DEPTH * max(x, y) if image.is_2d else z, y, x]
        data, configuration = image.voxels.transpose(0, 3, 2, 1), self._fast_configuration
        if earlier_labels is None and configuration.preprocessor_name == "DefaultPreprocessor":
            data, properties = preprocess(data, spacing, self.plans, configuration)
        else:
            earlier = None if earlier_labels is None else earlier_labels.T[None].astype(np.int16)
            data, earlier, properties = configuration.preprocessor_class(verbose=False).run_case_npy(
                data, earlier, {"spacing": spacing}, self.plans, configuration, self.dataset_json
            )
            data = data if earlier_labels is None else self.with_earlier_labels(data, earlier[0])
        return torch.from_numpy(np.ascontiguousarray(data, np.float32)), properties

    def with_earlier_labels(self, data: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """A cascade reads the labels of its previous stage as further channels."""
        return np.vstack(
            [data, convert_labelmap_to_one_hot(labels, self.labels.foreground_labels, data.dtype)]
        )

    def inputs(
        self, prepared: Prepared, *, mirroring: bool, fast: bool = False, perturb: Perturbation | None = None
    ) -> tuple[Tensor, Properties]:
        """What this stage's networks read. In a cascade, that takes running the stage before."""
        data, properties = prepared.data, prepared.properties
        if self.previous_stage:
            assert prepared.image
            earlier = self.previous_stage.compute(prepared, mirroring=mirroring, fast=fast, perturb=perturb)
            data, properties = self._preprocess(
                prepared.image, self.previous_stage.restore_labels(replace(earlier, turn=NO_TURN))
            )
        return (perturb(data, self) if perturb else data), properties

    def compute(
        self,
        prepared: Prepared,
        *,
        mirroring: bool = True,
        fast: bool = False,
        perturb: Perturbation | None = None,
    ) -> Logits:
        data, properties = self.inputs(prepared, mirroring=mirroring, fast=fast, perturb=perturb)
        return Logits(self.predict_logits(data, mirroring=mirroring, fast=fast), properties, prepared.turn)

    @torch.inference_mode()
    def predict_logits(self, data: Tensor, *, mirroring: bool = True, fast: bool = False) -> Tensor:
        networks = [partial(run_network, each, in_fp32=self.precision == "fp32") for each in self.networks]
        mirror_axes = self.mirror_axes if mirroring else ()
        batch_voxels = int8_layers.BATCH_VOXELS if self.precision == "int8" else None
        tiling = Tiling(data, networks, self.configuration.patch_size, mirror_axes, self.device, batch_voxels)
        if fast:  # too few passes of each size to repay cuDNN's search
            return predict_fast(tiling, self.foreground_probabilities, self.size_steps)
        with tuned_convolutions():
            return tiling.predict()

    def foreground_probabilities(self, logits: Tensor) -> Tensor:
        logits = logits.float()
        return logits.sigmoid() if self.labels.has_regions else logits.softmax(0)[1:]

    def restore_labels(self, logits: Logits) -> np.ndarray:
        """(x, y, z) on the image's own grid."""
        cropped = self._restored(logits, partial(labels_from, manager=self.labels, threshold=0))
        return self._uncropped(cropped[None], logits, background=0)[0]

    def restore_probabilities(self, logits: Logits) -> np.ndarray:
        """(output, x, y, z) on the image's own grid."""

        def probabilities(outputs: Iterator[Tensor]) -> np.ndarray:
            return self.labels.apply_inference_nonlin(torch.stack(list(outputs))).cpu().numpy()

        cropped = self._restored(logits, probabilities)
        return self._uncropped(cropped, logits, background=0 if self.labels.has_regions else 1)

    @torch.inference_mode()
    def _restored(self, logits: Logits, decide: Callable[[Iterator[Tensor]], np.ndarray]) -> np.ndarray:
        """On the logits' device, so that only the result is copied; on the host if there is no room."""
        try:
            return decide(self._resampled(logits))
        except RuntimeError as error:
            if logits.values.is_cpu or not is_out_of_memory(error):
                raise
        return decide(self._resampled(replace(logits, values=logits.values.cpu())))

    def _resampled(self, logits: Logits) -> Iterator[Tensor]:
        extremes = torch.stack([logits.values.amin(), logits.values.amax()])
        if not extremes.isfinite().all():
            raise InputError("the network's output is not a number. Its weights may have diverged.")
        shape = logits.properties["shape_after_cropping_and_before_resampling"]
        spacing = [logits.properties["spacing"][axis] for axis in self.plans.transpose_forward]
        planned = [spacing[0], *self.configuration.spacing][-3:]
        for output in logits.values:
            yield self._fast_configuration.resample_logits(output[None], shape, planned, spacing)[0]

    def _uncropped(self, cropped: np.ndarray, logits: Logits, background: int) -> np.ndarray:
        """Outside the crop, the first channel is `background` and the others are 0."""
        properties, turn = logits.properties, logits.turn
        whole = np.zeros((len(cropped), *properties["shape_before_cropping"]), cropped.dtype)
        whole[0] = background
        whole[:, *bounding_box_to_slice(properties["bbox_used_for_cropping"])] = cropped
        as_read = whole.transpose(0, *(axis + 1 for axis in self.plans.transpose_backward))
        return turn_channels(as_read.transpose(0, 3, 2, 1), turn.known, turn.stored)


def run_network(network: nn.Module, batch: Tensor, in_fp32: bool = False) -> Tensor:
    """Gives a stock network the tuned path. Ours choose their own precision."""
    with mixed_precision(batch.device, "fp32" if in_fp32 else "auto", training=False):
        return network(channels_last(batch))
