"""One or several models, from a scan's channels to an edition's labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from nnunet_axial.brats.editions import Edition, stated_edition
from nnunet_axial.brats.schemes import read_scheme
from nnunet_axial.data.nifti import MAX_VOXELS, Spacing
from nnunet_axial.errors import InputError
from nnunet_axial.evaluation.postprocessing import load_rules
from nnunet_axial.inference.devices import choose_device
from nnunet_axial.inference.models import CheckpointName, Model, Properties, load_model

PerModel = list[tuple[Tensor, Properties]]
PLAIN_READERS = ("SimpleITKIO", "NibabelIO")


@dataclass(frozen=True)
class Prediction:
    labels: np.ndarray  # uint8 (x, y, z), in the edition's values
    probabilities: np.ndarray | None  # float32 (outputs, x, y, z), in the order of `Predictor.output_names`
    volumes_ml: dict[str, float]  # by region


class Predictor:
    """Keeps every fold of every model loaded. Folds average their logits, and models their probabilities."""

    def __init__(
        self,
        models: Path | str | Sequence[Path | str],
        *,
        folds: Sequence[int | str] = (),
        checkpoint: CheckpointName = "final",
        device: str | torch.device | None = None,
        mirroring: bool = True,
        fast: bool = False,
        postprocessing: bool = True,
    ) -> None:
        self.folders = [Path(models)] if isinstance(models, Path | str) else [Path(m) for m in models]
        self.mirroring, self.fast = mirroring, fast
        self.models = [
            load_model(folder, folds, checkpoint, choose_device(device)) for folder in self.folders
        ]
        self.scheme = read_scheme(self.models[0].dataset_json, self.folders[0] / "dataset.json")
        for folder, model in zip(self.folders, self.models, strict=True):
            self._check(folder, model)
        rules = [load_rules(folder) if postprocessing else None for folder in self.folders]
        # Rules were chosen for one model's own mistakes, so an ensemble takes only those that all agree on.
        self.rules = rules[0] if all(each == rules[0] for each in rules) else None
        self.ignores_rules = any(rules) and not self.rules

    def _check(self, folder: Path, model: Model) -> None:
        if (
            model.configuration.previous_stage_name
            or model.plans.plans["image_reader_writer"] not in PLAIN_READERS
        ):
            raise InputError(f"{folder} is a cascade, or reads its images specially. Use nnUNetv2_predict.")
        scheme = read_scheme(model.dataset_json, folder / "dataset.json")
        if (scheme.modalities, scheme.tissues, _outputs(model)) != (
            self.scheme.modalities, self.scheme.tissues, _outputs(self.models[0]),
        ):  # fmt: skip
            raise InputError(f"{folder} and {self.folders[0]} differ in channels or labels: no ensemble.")

    @property
    def output_names(self) -> list[str]:
        labels = self.models[0].labels
        if labels.has_regions:
            return [name for name in labels.label_dict if name not in ("background", "ignore")]
        names = {int(np.ravel(value)[0]): name for name, value in labels.label_dict.items()}
        return [names[value] for value in labels.all_labels]

    def predict(
        self,
        channels: np.ndarray,
        spacing_mm: Spacing = (1, 1, 1),
        *,
        edition: Edition | str | None = None,
        probabilities: bool = False,
    ) -> Prediction:
        """`channels` is (modality, x, y, z) as nibabel reads it, in the order of `scheme.modalities`."""
        edition = stated_edition(edition) or self.scheme.edition
        if edition is None:
            raise InputError(
                f"{self.folders[0]} does not say its edition. Name the one whose labels you want."
            )
        logits = self.compute(self.prepare(channels, spacing_mm))
        return self.finish(logits, spacing_mm, edition, probabilities)

    def prepare(self, channels: np.ndarray, spacing_mm: Spacing) -> PerModel:
        if channels.ndim != 4 or len(channels) != len(self.scheme.modalities):
            wanted = ", ".join(self.scheme.modalities)
            raise InputError(f"the array has shape {channels.shape}, not (channel, x, y, z) with {wanted}.")
        if not np.isfinite(channels).all():
            raise InputError("the scan has NaN or infinite voxels.")
        if not channels.any():
            raise InputError("the scan is empty: every voxel is 0.")
        for model in self.models:
            planned = model.configuration.spacing
            stretch = np.prod(sorted(spacing_mm)[: len(planned)]) / np.prod(planned)
            if not (min(spacing_mm) > 0 and channels[0].size * stretch <= MAX_VOXELS):
                raise InputError(
                    f"voxels of {spacing_mm} mm cannot be resampled: the limit is {MAX_VOXELS:,} voxels."
                )
        return [model.preprocess(channels.transpose(0, 3, 2, 1), spacing_mm[::-1]) for model in self.models]

    def compute(self, prepared: PerModel) -> PerModel:
        return [
            (model.predict_logits(data, mirroring=self.mirroring, fast=self.fast), properties)
            for model, (data, properties) in zip(self.models, prepared, strict=True)
        ]

    def finish(
        self, logits: PerModel, spacing_mm: Spacing, edition: Edition, probabilities: bool
    ) -> Prediction:
        is_ensemble = len(self.models) > 1
        labels, mean = self.models[0].restore(*logits[0], probabilities=probabilities or is_ensemble)
        if is_ensemble:
            for model, own in zip(self.models[1:], logits[1:], strict=True):
                mean += model.restore(*own, probabilities=True)[1]
            mean /= len(self.models)
            labels = self.models[0].labels.convert_probabilities_to_segmentation(mean)
        labels = self.scheme.to_edition(labels.astype(np.uint8, copy=False).T, edition)
        if self.rules:
            labels = self.rules.apply(labels, edition, spacing_mm)
        tumour, voxel_ml = labels.T[labels.T > 0], float(np.prod(spacing_mm)) / 1000
        regions = ["WT"] if self.scheme.is_whole_tumour else edition.regions
        volumes = {name: int(np.isin(tumour, edition.regions[name]).sum()) * voxel_ml for name in regions}
        return Prediction(labels, mean.transpose(0, 3, 2, 1) if probabilities else None, volumes)


def _outputs(model: Model) -> list[list[int]]:
    outputs = model.labels.foreground_regions if model.labels.has_regions else model.labels.all_labels
    return [sorted(np.ravel(output).tolist()) for output in outputs]
