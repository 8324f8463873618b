"""One or several models, from an image's channels to its labels."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from nnunet_axial.conventions import BratsOptions, Convention, choose_convention, patients_of
from nnunet_axial.data.images import Image
from nnunet_axial.data.labels import count_labels
from nnunet_axial.data.run_folders import CheckpointName, RunFolder
from nnunet_axial.data.schemes import Scheme, channel_names
from nnunet_axial.errors import InputError
from nnunet_axial.evaluation.postprocessing import load_rules
from nnunet_axial.inference.decisions import labels_from
from nnunet_axial.inference.devices import choose_device
from nnunet_axial.inference.familiarity import TrainingData, training_orientations
from nnunet_axial.inference.loading import load_model
from nnunet_axial.inference.models import Logits, Model, Perturbation, Prepared
from nnunet_axial.inference.speedups import sped_up
from nnunet_axial.recipes.precisions import PredictionPrecision
from nnunet_axial.scoring.rules import Rules

ML = "mL"


@dataclass(frozen=True)
class Sizes:
    by_region: dict[str, float]
    unit: str  # mL; for a 2D image mm², and px where there is no spacing

    @property
    def volumes_ml(self) -> dict[str, float]:
        return self.by_region if self.unit == ML else {}


@dataclass(frozen=True)
class Prediction:
    labels: np.ndarray  # (x, y, z)
    probabilities: np.ndarray | None  # float32 (outputs, x, y, z), in the order of `Predictor.output_names`
    sizes: Sizes

    @property
    def volumes_ml(self) -> dict[str, float]:
        return self.sizes.volumes_ml


@dataclass(frozen=True)
class Labelling:
    """How the models' outputs become the labels that are written."""

    convention: Convention
    rules: Rules | None
    ignores_rules: bool  # the models of an ensemble were not tuned to the same ones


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
        precision: PredictionPrecision = "auto",
        postprocessing: bool = True,
        allow_unfamiliar: bool = False,
    ) -> None:
        named = [models] if isinstance(models, Path | str) else models
        if not named:
            raise InputError("Name at least one model.")
        self.runs = [RunFolder.open(model) for model in named]
        self.mirroring, self.fast, self.postprocessing = mirroring, fast, postprocessing
        loaded = (load_model(run, folds, checkpoint, choose_device(device)) for run in self.runs)
        self.models = [sped_up(model, precision, fast) for model in loaded]
        self.allow_unfamiliar = allow_unfamiliar
        self.orientations = [training_orientations(run) for run in self.runs]
        self._training_data = [
            TrainingData.of(run, model.configuration.configuration, channel_names(run.dataset_json))
            for run, model in zip(self.runs, self.models, strict=True)
        ]

    def seen_among(self, case_ids: Collection[str], table: Path | str | None = None) -> dict[str, str]:
        """Each case of a patient that one of the models trained on, with a case that it had of them."""
        trained = {case for model in self.models for stage in model.stages for case in stage.training_cases}
        return patients_of([run.description for run in self.runs], table, case_ids).shared(case_ids, trained)

    @cached_property
    def _own_labelling(self) -> Labelling:
        return self.labelling()

    @property
    def scheme(self) -> Scheme:
        return self._own_labelling.convention.scheme

    @property
    def rules(self) -> Rules | None:
        return self._own_labelling.rules

    def labelling(self, edition: str | None = None, names: Iterable[str] = ()) -> Labelling:
        """For input files with these names. Refuses models that cannot form an ensemble."""
        names = [*names, *(case for run in self.runs for case in run.validated_cases())]
        descriptions = [run.description for run in self.runs]
        options = BratsOptions(edition)
        conventions = [choose_convention([own, *descriptions], names, options) for own in descriptions]
        for run, model, convention in zip(self.runs, self.models, conventions, strict=True):
            self._check(run, model, convention, conventions[0].scheme)
        first = conventions[0]
        rules = [load_rules(run, first.rules) if self.postprocessing else None for run in self.runs]
        # Rules were chosen for one model's own mistakes, so an ensemble takes only those that all agree on.
        agreed = rules[0] if all(each == rules[0] for each in rules) else None
        return Labelling(first, agreed, ignores_rules=any(rules) and not agreed)

    def _check(self, run: RunFolder, model: Model, convention: Convention, first: Scheme) -> None:
        scheme = convention.scheme
        same_inputs = scheme.modalities == first.modalities
        same_outputs = scheme.labels == first.labels and _outputs(model) == _outputs(self.models[0])
        if not (same_inputs and same_outputs):
            raise InputError(f"{run.path} and {self.runs[0].path} differ in channels or labels: no ensemble.")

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
        spacing_mm: Sequence[float] | None = None,
        *,
        edition: str | None = None,
        probabilities: bool = False,
    ) -> Prediction:
        """`channels` is (modality, x, y, z) as nibabel reads it, in the order of `scheme.modalities`.

        A 2D image is (modality, x, y), and so is its result. The spacing defaults to 1.
        """
        labelling = self.labelling(edition) if edition else self._own_labelling
        written = labelling.convention.written_scheme()
        image = self._as_image(channels, spacing_mm, labelling.convention.scheme)
        logits = self.compute(self.prepare(image, labelling.convention))
        found = self.finish(logits, image, labelling, written, probabilities)
        if not image.is_2d:
            return found
        maps = None if found.probabilities is None else found.probabilities[..., 0]
        return Prediction(found.labels[..., 0], maps, found.sizes)

    def _as_image(self, channels: np.ndarray, spacing: Sequence[float] | None, scheme: Scheme) -> Image:
        is_2d = channels.ndim == 3 and len(self.models[0].configuration.patch_size) == 2
        if not (is_2d or channels.ndim == 4) or len(channels) != len(scheme.modalities):
            wanted = ", ".join(scheme.modalities)
            raise InputError(f"the array has shape {channels.shape}, not (channel, x, y, z) with {wanted}.")
        if spacing is not None and len(spacing) != channels.ndim - 1:
            raise InputError(f"the spacing {tuple(spacing)} does not fit an array of shape {channels.shape}.")
        if not np.isfinite(channels).all():
            raise InputError("the scan has NaN or infinite voxels.")
        if spacing is not None and not all(0 < size < np.inf for size in spacing):
            raise InputError(f"the spacing {tuple(spacing)} is not one of lengths above 0.")
        x, y, z = (*(() if spacing is None else map(float, spacing)), 1.0, 1.0, 1.0)[:3]
        if is_2d:
            return Image(channels[..., None], (x, y, z), "px" if spacing is None else "mm", is_2d=True)
        return Image(channels, (x, y, z), path=Path("the array"))

    def prepare(self, image: Image, convention: Convention) -> list[Prepared]:
        if not (image.is_2d or image.voxels.any()):  # a black picture is ordinary
            raise InputError("the scan is empty: every voxel is 0.")
        prepared = []
        for model, known, orientations in zip(
            self.models, self._training_data, self.orientations, strict=True
        ):
            own = model.in_planned_unit(image)
            own = own if self.allow_unfamiliar else known.admit(own)
            prepared.append(model.prepare(own, orientations or convention.usual_orientations))
        return prepared

    def compute(self, prepared: list[Prepared], perturb: Perturbation | None = None) -> list[Logits]:
        return [
            model.compute(own, mirroring=self.mirroring, fast=self.fast, perturb=perturb)
            for model, own in zip(self.models, prepared, strict=True)
        ]

    def finish(
        self,
        logits: list[Logits],
        like: Image,
        labelling: Labelling,
        written: Scheme,
        probabilities: bool = False,
    ) -> Prediction:
        """Labels in the values of `written`, on the grid of `like`."""
        mean = None
        if probabilities or len(self.models) > 1:
            mean = self._mean_probabilities(logits)
            labels = labels_from(torch.from_numpy(mean), self.models[0].labels, threshold=0.5)
        else:
            labels = self.models[0].restore_labels(logits[0])
        convention = labelling.convention
        labels = convention.translate(labels, convention.scheme, written, "The prediction")
        if labelling.rules:
            labels = labelling.rules.apply(labels, written, like.spacing)
        sizes = _sizes(labels, like, written, convention.reported_regions(written))
        return Prediction(labels, mean if probabilities else None, sizes)

    def _mean_probabilities(self, logits: list[Logits]) -> np.ndarray:
        total = self.models[0].restore_probabilities(logits[0])
        for model, own in zip(self.models[1:], logits[1:], strict=True):
            total += model.restore_probabilities(own)
        total /= len(self.models)
        return total


def _sizes(labels: np.ndarray, like: Image, scheme: Scheme, regions: Iterable[str]) -> Sizes:
    is_volume = like.size_unit == "mm³"
    voxel = like.voxel_size / 1000 if is_volume else like.voxel_size
    counts = count_labels(labels)
    by_region = {
        name: sum(counts.get(value, 0) for value in scheme.regions[name]) * voxel for name in regions
    }
    return Sizes(by_region, ML if is_volume else like.size_unit)


def _outputs(model: Model) -> list[list[int]]:
    outputs = model.labels.foreground_regions if model.labels.has_regions else model.labels.all_labels
    return [sorted(np.ravel(output).tolist()) for output in outputs]
