"""Generated datasets and models for the speed benchmark, which needs no real scan and no training."""

import os
from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np
import torch
from nnunetv2.run.run_training import get_trainer_from_args

from nnunet_axial.brats.phantoms import write_phantoms
from nnunet_axial.conversion import convert_dataset
from nnunet_axial.recipes.choices import choose
from nnunet_axial.storage import write_json
from nnunet_axial.training.study import prepare_study


@dataclass(frozen=True)
class Size:
    dataset: int
    phantom: tuple[int, int, int]  # its brain is as large as a real one's
    scan: tuple[int, int, int]
    patch: str


SIZES = {
    "small": Size(1, (80, 99, 78), (120, 120, 78), "64,64,64"),
    "large": Size(2, (160, 196, 155), (240, 240, 155), "128,128,128"),
}
TRAINERS = {"nnunet": "nnUNetTrainer", "aabts": "AxialAttentionTrainer"}


def prepare(size: Size, folder: Path, cases_to_predict: int, real: Path | None = None) -> dict[str, str]:
    """Returns each variant's model folder, and under `cases` the scans to predict.

    With `real`, a BraTS download of this size, those have its voxels.
    """
    download, cases = folder / f"download{size.dataset}", folder / f"cases{size.dataset}"
    write_phantoms(download, 3, shape=size.phantom)
    raw = convert_dataset(download, size.dataset).folder
    settings = {"patch_size": size.patch, "batch_size": 2}
    choices = choose(list(TRAINERS), settings) + choose(
        ["aabts"], settings | {"precision": "fp32"}, tag="fp32"
    )
    prepare_study(size.dataset, choices, [0])
    cases.mkdir()
    sources = sorted((raw / "imagesTr").iterdir())
    affine = nibabel.load(sources[0]).affine
    if real:
        sources = sorted((convert_dataset(real, size.dataset + len(SIZES)).folder / "imagesTr").iterdir())
    for number in range(4 * cases_to_predict):
        image = nibabel.load(sources[number % len(sources)])
        margins = [((n - m) // 2, (n - m + 1) // 2) for n, m in zip(size.scan, image.shape, strict=True)]
        padded = nibabel.Nifti1Image(np.pad(image.dataobj, margins), affine)
        nibabel.save(padded, cases / f"BraTS2021_{number // 4:05d}_{number % 4:04d}.nii.gz")
    return {variant: _save_model(size, variant) for variant in TRAINERS} | {"cases": str(cases)}


def make_trainer(size: Size, configuration: str, device: str):
    trainer = TRAINERS[configuration.split("-")[0]]
    return get_trainer_from_args(str(size.dataset), configuration, 0, trainer, device=torch.device(device))


def _save_model(size: Size, variant: str) -> str:
    trainer = make_trainer(size, variant, "cpu")
    trainer.initialize()
    trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
    _find_bright_flair(trainer.network)
    trainer.save_checkpoint(os.path.join(trainer.output_folder, "checkpoint_final.pth"))
    folder = Path(trainer.output_folder_base)
    write_json(folder / "plans.json", trainer.plans_manager.plans)
    write_json(folder / "dataset.json", trainer.dataset_json)
    os.rename(folder, folder := folder.with_name(f"model-{variant}"))  # leaves the name free to train under
    return str(folder)


@torch.no_grad()
def _find_bright_flair(network) -> None:
    """Wire one channel from FLAIR to the output, so that `--fast` has tumours to find."""
    encoder, decoder = network.encoder.stages[0][0].convs, network.decoder.stages[-1].convs
    skip = encoder[-1].conv.out_channels
    for block, source in zip((*encoder, *decoder), (3, 0, skip, 0), strict=True):
        block.conv.weight[0] = 0
        block.conv.weight[0, source] = 1 / 27
    head = list(network.decoder.seg_layers.children())[-1]
    head.weight.zero_()
    head.weight[:, 0], head.bias[:] = 8, -16
