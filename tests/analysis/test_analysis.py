import csv

import numpy as np
import pytest
import torch
from matplotlib.image import imread

from nnunet_axial.analysis.heatmaps import heat_maps
from nnunet_axial.analysis.noise import add_noise
from nnunet_axial.analysis.sizes import count_parameters
from nnunet_axial.evaluation.evaluate import evaluate_folders
from nnunet_axial.inference.predictor import Predictor
from tests.tiny import weights_in


def test_noise_has_the_strength_asked_and_spares_the_background(trained):
    image = torch.zeros(4, 40, 40, 40)
    image[:, :20] = 1
    added = add_noise(image, Predictor(trained.stock).models[0], 0.3, seed=0) - image
    assert added[:, :20].std() == pytest.approx(0.3, rel=0.02) and not added[:, 20:].any()


def test_no_noise_gives_the_plain_dice_and_much_noise_less(cli, trained, tmp_path):
    case, options = trained.case_ids[0], ("--model", trained.aabts, "--no-mirroring")
    source = trained.download / case
    outcome = cli("noise", source, *options, "--sigma", 4, "--out", tmp_path / "noise.csv")
    assert outcome.code == 0 and f"of 1 case(s): {case}" in outcome.output
    rows = csv.DictReader((tmp_path / "noise.csv").read_text().splitlines())
    dice = {row["sigma"]: float(row["dice"]) for row in rows if row["region"] == "WT"}
    cli("predict", source, tmp_path / "out", *options)
    assert dice["0.0"] == evaluate_folders(tmp_path / "out", source).table.scores[case]["WT", "dice"]
    assert dice["4.0"] < dice["0.0"] - 0.05


@pytest.mark.parametrize(("model", "sizes"), [("aabts", [(8, 8, 8)]), ("lgmsu", [(6, 6), (3, 3), (2, 2)])])
def test_heat_maps_cover_each_attention_module(cli, trained, tmp_path, model, sizes):
    source, predictor = trained.download / trained.case_ids[0], Predictor(getattr(trained, model))
    found = heat_maps(predictor, source)
    image, maps = found.image, found.maps
    assert [each.size for each in maps] == sizes and image.any()
    assert all(each.after.shape == image.shape and not np.allclose(each.before, each.after) for each in maps)
    for _ in range(2):  # it may replace its own picture
        assert (
            cli("heatmaps", source, "--model", getattr(trained, model), "--out", tmp_path / "a.png").code == 0
        )
    assert imread(tmp_path / "a.png").std() > 0


def test_a_stock_model_has_a_size_but_no_heat_map(cli, trained, tmp_path):
    weights = weights_in(trained.stock / "fold_0" / "checkpoint_final.pth")
    assert count_parameters(trained.stock) == sum(
        {w.data_ptr(): w.numel() for w in weights.values()}.values()
    )
    source = trained.download / trained.case_ids[0]
    assert (
        "no attention"
        in cli("heatmaps", source, "--model", trained.stock, "--out", tmp_path / "a.png").output
    )
