import nibabel as nib
import numpy as np
import pytest
import torch

from nnunet_axial.analysis.doctor import check_installation
from nnunet_axial.training.trainers import AxialAttentionTrainer, LGMSUTrainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("kind", [AxialAttentionTrainer, LGMSUTrainer])
@pytest.mark.parametrize("settings", [{}, {"precision": "bf16", "augmentation": "nnunet"}])
def test_training(dataset, kind, settings):
    trainer = dataset.train(
        kind, device=torch.device("cuda"), steps_per_epoch=40, learning_rate=1e-4, **settings
    )
    trainer.perform_actual_validation()
    first, second = trainer.logger.get_value("train_losses", None)
    assert second < first


@pytest.mark.parametrize("options", [(), ("--fast",)])
@pytest.mark.parametrize("model", ["aabts", "lgmsu", "stock"])
def test_prediction_equals_the_cpus(cli, trained, tmp_path, model, options):
    for device in ("cpu", "cuda"):
        chosen = ("--model", getattr(trained, model), "--device", device, *options)
        assert cli("predict", trained.download, tmp_path / device, *chosen).code == 0
    names = [f"{case}.nii.gz" for case in trained.case_ids]
    on_cpu, on_card = (
        [nib.load(tmp_path / each / name).get_fdata() for name in names] for each in ("cpu", "cuda")
    )
    assert np.equal(on_cpu, on_card).mean() > 0.99


def test_doctor_times_ours_beside_stock(nnunet_folders):
    checks = list(check_installation("cuda"))
    assert all(check.passed for check in checks), checks
    assert [check.subject for check in checks].count("Speed") == 2
