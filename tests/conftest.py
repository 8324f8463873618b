import os
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from nnunet_axial.cli.main import main

# Threads that spin while they wait for a core make parallel tests several times slower.
os.environ |= {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "PASSIVE"}

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@dataclass
class Outcome:
    code: int
    output: str


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run `nnunet-axial ARGUMENTS` in this process."""
    monkeypatch.setenv("PYTHONSAFEPATH", "")  # the command sets it, which must not outlast the test

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["nnunet-axial", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return Outcome(stop.value.code or 0, "".join(capsys.readouterr()))

    return run


@pytest.fixture
def nnunet_folders(tmp_path, monkeypatch):
    """Empty nnU-Net folders: the parent of nnUNet_raw, nnUNet_preprocessed and nnUNet_results."""
    for name in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"):
        (tmp_path / name).mkdir()
        monkeypatch.setenv(name, str(tmp_path / name))
    return tmp_path


@pytest.fixture(scope="session")
def real_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs real scans in ../shared/data")
    return folder


@pytest.fixture
def without_plots(monkeypatch):
    """nnU-Net's progress picture takes longer than a tiny model's whole training."""
    monkeypatch.setattr(
        "nnunetv2.training.logging.nnunet_logger.LocalLogger.plot_progress_png", lambda *_: None
    )


@pytest.fixture
def make_dataset(nnunet_folders, without_plots):
    from tests.tiny import Dataset

    return lambda **options: Dataset(nnunet_folders / "download", **options)


@pytest.fixture
def dataset(make_dataset):
    return make_dataset()


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Tiny trained models: `.aabts` (two folds), `.lgmsu`, and `.stock` as nnUNetTrainer saves it."""
    import torch

    from nnunet_axial.training.trainers import LGMSUTrainer, PlainNnUNetTrainer
    from tests.tiny import ROOTS, Dataset

    root = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("nnUNet_n_proc_DA", "0")
        patch.setattr(
            "nnunetv2.training.logging.nnunet_logger.LocalLogger.plot_progress_png", lambda *_: None
        )
        for name in ROOTS:
            (root / name).mkdir()
            patch.setenv(name, str(root / name))
        data = Dataset(root / "download")
        for fold in (0, 1):
            data.aabts = data.train(fold=fold, steps_per_epoch=40, learning_rate=1e-2).fold_folder.parent
        data.lgmsu = data.train(LGMSUTrainer, steps_per_epoch=8, learning_rate=1e-4).fold_folder.parent
        data.stock = data.train(PlainNnUNetTrainer, steps_per_epoch=30).fold_folder.parent
    path = data.stock / "fold_0" / "checkpoint_final.pth"
    checkpoint = torch.load(path, weights_only=False) | {"trainer_name": "nnUNetTrainer"}
    del checkpoint["nnunet_axial"]
    torch.save(checkpoint, path)
    return data
