"""Datasets, plans and models that are small enough to train in a test."""

import json
import os
from copy import deepcopy
from pathlib import Path

import torch
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_axial.brats.phantoms import write_phantoms
from nnunet_axial.conversion import convert_dataset
from nnunet_axial.training.trainers import AxialAttentionTrainer

ROOTS = ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")
SHAPE = (20, 22, 18)
SHORT = {"epochs": 2, "steps_per_epoch": 2, "seed": 0}
CPU = torch.device("cpu")


def architecture(strides, features=(8, 16, 16, 16, 16, 16), residual=False):
    axes, stages = len(strides[0]), len(strides)
    name = "ResidualEncoderUNet" if residual else "PlainConvUNet"
    return {
        "network_class_name": f"dynamic_network_architectures.architectures.unet.{name}",
        "arch_kwargs": {
            "n_stages": stages,
            "features_per_stage": list(features[:stages]),
            "conv_op": f"torch.nn.modules.conv.Conv{axes}d",
            "kernel_sizes": [[3] * axes] * stages,
            "strides": [list(stride) for stride in strides],
            "n_blocks_per_stage" if residual else "n_conv_per_stage": [2] * stages,
            "n_conv_per_stage_decoder": [2] * (stages - 1),
            "conv_bias": True,
            "norm_op": f"torch.nn.modules.instancenorm.InstanceNorm{axes}d",
            "norm_op_kwargs": {"eps": 1e-5, "affine": True},
            "dropout_op": None,
            "dropout_op_kwargs": None,
            "nonlin": "torch.nn.LeakyReLU",
            "nonlin_kwargs": {"inplace": True},
        },
        "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
    }


def configuration(name, patch_size, channels=4):
    axes = len(patch_size)
    resampling = {}
    for what, is_seg, order in (("data", False, 3), ("seg", True, 1), ("probabilities", False, 1)):
        resampling[f"resampling_fn_{what}"] = "resample_data_or_seg_to_shape"
        resampling[f"resampling_fn_{what}_kwargs"] = {
            "is_seg": is_seg, "order": order, "order_z": 0, "force_separate_z": None,
        }  # fmt: skip
    return resampling | {
        "data_identifier": f"nnUNetPlans_{name}",
        "preprocessor_name": "DefaultPreprocessor",
        "batch_size": 2,
        "patch_size": list(patch_size),
        "spacing": [1.0] * axes,
        "normalization_schemes": ["ZScoreNormalization"] * channels,
        "use_mask_for_norm": [True] * channels,
        "architecture": architecture([[1] * axes, [2] * axes, [2] * axes]),
        "batch_dice": False,
    }


def make_plans(dataset_name, channels=4):
    return {
        "dataset_name": dataset_name,
        "plans_name": "nnUNetPlans",
        "image_reader_writer": "SimpleITKIO",
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "label_manager": "LabelManager",
        "foreground_intensity_properties_per_channel": {str(channel): {} for channel in range(channels)},
        "configurations": {
            "3d_fullres": configuration("3d_fullres", (16, 16, 16), channels),
            "2d": configuration("2d", (24, 24), channels),
        },
    }


class Dataset:
    """Phantoms, converted and preprocessed into the nnU-Net folders that the environment names."""

    def __init__(self, download, count=5, edition="2021", target="regions", edit=None):
        self.download = download
        self.case_ids = write_phantoms(download, count, shape=SHAPE, edition=edition)
        self.raw = convert_dataset(download, 900, edition=edition, target=target).folder
        self.name = self.raw.name
        self.dataset_json = json.loads((self.raw / "dataset.json").read_text())
        self.plans = make_plans(self.name, len(self.dataset_json["channel_names"]))
        self.folder = Path(os.environ["nnUNet_preprocessed"]) / self.name
        self.results = Path(os.environ["nnUNet_results"]) / self.name
        if edit:
            edit(self)
        self.folder.mkdir()
        (self.folder / "gt_segmentations").symlink_to(self.raw / "labelsTr")
        (self.folder / "splits_final.json").write_bytes((self.raw / "splits_final.json").read_bytes())
        (self.folder / "dataset_fingerprint.json").write_text("{}")
        self.save()
        for name in ("3d_fullres", "2d"):
            self.preprocess(name)

    def save(self):
        (self.folder / "nnUNetPlans.json").write_text(json.dumps(self.plans))
        (self.folder / "dataset.json").write_text(json.dumps(self.dataset_json))

    def preprocess(self, name):
        plans, folder = PlansManager(self.plans), self.folder / f"nnUNetPlans_{name}"
        folder.mkdir()
        for labels in sorted((self.raw / "labelsTr").iterdir()):
            case = labels.name.removesuffix(".nii.gz")
            images = sorted(map(str, (self.raw / "imagesTr").glob(f"{case}_*")))
            DefaultPreprocessor(verbose=False).run_case_save(
                str(folder / case),
                images,
                str(labels),
                plans,
                plans.get_configuration(name),
                self.dataset_json,
            )

    def set_recipe(self, name, **settings):
        self.plans["configurations"][name]["recipe"] = SHORT | settings
        self.save()

    def trainer(self, kind=AxialAttentionTrainer, fold=0, name=None, resume=False, device=CPU, **settings):
        name = name or kind.recipe_kind.configuration
        self.set_recipe(name, **settings)
        plans = deepcopy(self.plans) | {"continue_training": resume}
        return kind(plans, name, fold, deepcopy(self.dataset_json), device)

    def train(self, *arguments, **keywords):
        trainer = self.trainer(*arguments, **keywords)
        trainer.run_training()
        return trainer


def weights_in(path):
    return torch.load(path, weights_only=False)["network_weights"]


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)
