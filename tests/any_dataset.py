"""Small nnU-Net datasets that are not BraTS, in each file format, with plans and preprocessed data."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import SimpleITK
import tifffile
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from skimage import io

from nnunet_axial.training.trainers import AxialAttentionTrainer
from tests.tiny import Dataset, make_plans

ORGANS = {"background": 0, "liver": 1, "cyst": 2}
CT_STATISTICS = {"mean": 60, "std": 80, "percentile_00_5": 20, "percentile_99_5": 250}


@dataclass(frozen=True)
class Kind:
    ending: str = ".nii.gz"
    reader: str = "SimpleITKIO"
    shape: tuple = (18, 22, 20)  # in nnU-Net's order
    spacing: tuple = (1.0, 1.0, 1.0)
    channels: tuple = ("MR",)
    normalisation: str = "ZScoreNormalization"
    labels: dict = field(default_factory=lambda: ORGANS)
    values: tuple = (1, 2)  # of a blob, and of one inside it
    extra: dict = field(default_factory=dict)  # for dataset.json
    transpose: tuple = (0, 1, 2)
    is_listed: bool = False  # under the `dataset` key

    @property
    def is_colour(self):
        return self.channels == ("R", "G", "B")


KINDS = {
    "ct with thick slices": Kind(
        spacing=(3.5, 0.8, 0.9),
        shape=(7, 26, 24),
        channels=("CT",),
        normalisation="CTNormalization",
    ),
    "nrrd with regions over 255": Kind(
        ".nrrd",
        channels=("T2", "ADC"),
        spacing=(1.2, 0.9, 1.1),
        values=(1, 300),
        transpose=(2, 0, 1),
        labels={"background": 0, "gland": [1, 300], "lesion": 300},
        extra={"regions_class_order": [1, 300]},
    ),
    "mha with an ignore label, listed": Kind(".mha", labels=ORGANS | {"ignore": 3}, is_listed=True),
    "reoriented nifti": Kind(reader="NibabelIOWithReorient"),
    "rgb png": Kind(
        ".png",
        "NaturalImage2DIO",
        (30, 36),
        channels=("R", "G", "B"),
        normalisation="RGBTo01Normalization",
    ),
    "tiff stack": Kind(".tif", "Tiff3DIO", spacing=(1.1, 0.9, 1.0)),
}


def write_array(path, array, spacing):
    """`array` and `spacing` are in nnU-Net's order."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".png":
        io.imsave(path, array, check_contrast=False)
    elif path.suffix == ".tif":
        tifffile.imwrite(path, array)
        case = path.stem.removesuffix("_0000")
        path.with_name(f"{case}.json").write_text(json.dumps({"spacing": spacing}))
    else:
        image = SimpleITK.GetImageFromArray(array)
        image.SetSpacing(spacing[::-1])
        image.SetOrigin([-7.5, 3.25, 11][: array.ndim])
        SimpleITK.WriteImage(image, path, True)


def blobs(kind, number):
    """An image and its labels. Every third case lacks the inner blob."""
    random = np.random.default_rng(number)
    axes = np.meshgrid(*(np.linspace(-1, 1, length) for length in kind.shape), indexing="ij")
    distance = np.sqrt(sum((axis - random.uniform(-0.2, 0.2)) ** 2 for axis in axes))
    depth = (distance < 0.7).astype(int) + (distance < 0.4) * bool(number % 3)
    image = 40 + 70 * depth + random.normal(0, 8, kind.shape)
    return image.clip(1, 255), np.array([0, *kind.values])[depth]


class AnyDataset(Dataset):
    def __init__(self, kind, count=5):
        self.kind, self.name = kind, "Dataset901_Organs"
        self.case_ids = [f"organ-{number}" for number in range(count)]
        self.raw, self.folder, self.results = (
            Path(os.environ[root]) / self.name
            for root in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")
        )
        self.files = {case: self._write_case(case, number) for number, case in enumerate(self.case_ids)}
        self.dataset_json = kind.extra | {
            "channel_names": {str(number): name for number, name in enumerate(kind.channels)},
            "labels": kind.labels,
            "numTraining": count,
            "file_ending": kind.ending,
        }
        if kind.is_listed:
            self.dataset_json["dataset"] = {
                case: {"images": [str(path.relative_to(self.raw)) for path in images], "label": str(labels)}
                for case, (images, labels) in self.files.items()
            }
        (self.raw / "dataset.json").write_text(json.dumps(self.dataset_json))
        self.configuration = "2d" if len(kind.shape) == 2 else "3d_fullres"
        self.plans = self._plans()
        (self.folder / "gt_segmentations").mkdir(parents=True)
        (self.folder / "dataset_fingerprint.json").write_text("{}")
        self.save()
        self.preprocess(self.configuration)
        for number, case in enumerate(self.case_ids):
            write_array(
                self.folder / "gt_segmentations" / f"{case}{kind.ending}", self.labels(number), kind.spacing
            )

    def labels(self, number):
        labels = blobs(self.kind, number)[1].astype(np.min_scalar_type(max(self.kind.values)))
        if "ignore" in self.kind.labels:
            labels[:8] = self.kind.labels["ignore"]
        return labels

    def _write_case(self, case, number):
        kind, image = self.kind, blobs(self.kind, number)[0]
        channels = [image * (1 - index / 5) for index in range(len(kind.channels))]
        arrays = [np.dstack(channels).astype(np.uint8)] if kind.is_colour else np.int16(channels)
        images = [self.raw / "imagesTr" / f"{case}_{index:04d}{kind.ending}" for index in range(len(arrays))]
        labels = self.raw / "labelsTr" / f"{case}{kind.ending}"
        if kind.is_listed:
            images, labels = [self.raw / case / f"scan{kind.ending}"], self.raw / case / f"mask{kind.ending}"
        for path, array in zip([*images, labels], [*arrays, self.labels(number)], strict=True):
            write_array(path, array, kind.spacing)
        return images, labels

    def _plans(self):
        kind, channels = self.kind, len(self.kind.channels)
        plans = make_plans(self.name, channels) | {
            "image_reader_writer": kind.reader,
            "transpose_forward": list(kind.transpose),
            "transpose_backward": np.argsort(kind.transpose).tolist(),
            "foreground_intensity_properties_per_channel": {str(n): CT_STATISTICS for n in range(channels)},
        }
        configuration = plans["configurations"][self.configuration] | {
            "normalization_schemes": [kind.normalisation] * channels,
            "use_mask_for_norm": [False] * channels,
        }
        return plans | {"configurations": {self.configuration: configuration}}

    def preprocess(self, name):
        plans, folder = PlansManager(self.plans), self.folder / f"nnUNetPlans_{name}"
        folder.mkdir()
        for case, (images, labels) in self.files.items():
            DefaultPreprocessor(verbose=False).run_case_save(
                str(folder / case),
                list(map(str, images)),
                str(labels),
                plans,
                plans.get_configuration(name),
                self.dataset_json,
            )

    def trained(self, trainer=AxialAttentionTrainer, **settings):
        """The results folder, with fold 0 validated."""
        quick = {"learning_rate": 1e-2} if trainer is AxialAttentionTrainer else {}
        done = self.train(trainer, name=self.configuration, **{"steps_per_epoch": 20} | quick | settings)
        done.perform_actual_validation()
        return done.fold_folder.parent


def write_plain_run(root, name, references, predict, labels, spacing=(1.0, 1.0, 1.0), ending=".nii.gz"):
    """A results folder of five folds, whose predictions `predict(reference, number)` makes."""
    description = json.dumps({"channel_names": {"0": "CT"}, "labels": labels, "file_ending": ending})
    raw, run = root / "nnUNet_raw" / "Dataset902_Many", root / "nnUNet_results" / "Dataset902_Many" / name
    for number, reference in enumerate(references):
        case = f"case{number:02d}"
        write_array(raw / "labelsTr" / f"{case}{ending}", reference, spacing)
        write_array(raw / "imagesTr" / f"{case}_0000{ending}", reference % 7 * 30 + 1, spacing)
        path = run / f"fold_{number % 5}" / "validation" / f"{case}{ending}"
        write_array(path, predict(reference.copy(), number), spacing)
    for folder in (raw, run):
        (folder / "dataset.json").write_text(description)
    (run / "plans.json").write_text(json.dumps({"dataset_name": raw.name}))
    return run
