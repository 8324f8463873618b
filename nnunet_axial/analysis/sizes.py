"""How large a trained model is."""

from pathlib import Path

from nnunet_axial.data.run_folders import RunFolder
from nnunet_axial.inference.loading import load_model


def count_parameters(model_folder: Path) -> int:
    """Of one fold, ours or stock nnU-Net's, with both stages of a cascade."""
    run = RunFolder.open(model_folder)
    model = load_model(run, [run.first_fold()])
    return sum(weight.numel() for stage in model.stages for weight in stage.networks[0].parameters())
