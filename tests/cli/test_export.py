"""An export is judged by a deployer's own loop, which knows only model.json and ONNX Runtime."""

import json
from itertools import product

import nibabel
import numpy as np
import onnxruntime
import pytest
import torch
from scipy import ndimage

from nnunet_axial import Predictor
from nnunet_axial.export import onnx_files
from nnunet_axial.inference.architectures import build_network
from nnunet_axial.recipes.variants import VARIANTS
from tests.tiny import configuration


def deploy(folder, scan):
    """Labels for a (channel, x, y, z) scan that has the planned spacing, and is larger than a patch."""
    described = json.loads((folder / "model.json").read_text())
    (stage,) = described["stages"]
    image = scan.transpose(0, 3, 2, 1).astype(np.float32)
    mask = ndimage.binary_fill_holes(image.any(0))
    (box,) = ndimage.find_objects(mask.astype(np.uint8))
    assert described["transpose"] == [0, 1, 2] and described["activation"] == "sigmoid"
    for channel, rule in zip(image, stage["normalisation"], strict=True):
        assert rule == {"scheme": "ZScoreNormalization", "within_mask": True}
        channel[mask] = (channel[mask] - channel[mask].mean()) / channel[mask].std()
    image, patch = image[:, *box], np.array(stage["patch_size"])
    room = image.shape[1:] - patch
    counts = np.ceil(room / (patch * stage["tile_step"])).astype(int) + 1
    offsets = (np.indices(patch).T - patch // 2) / (patch * stage["tile_deviation"])
    weight = np.exp(-0.5 * np.square(offsets).sum(-1)).T
    total = np.zeros((len(described["outputs"]), *image.shape[1:]))
    for name in stage["files"]:
        session = onnxruntime.InferenceSession(folder / name)
        for corner in product(
            *(np.linspace(0, *axis).round().astype(int) for axis in zip(room, counts, strict=True))
        ):
            tile = (slice(None), *map(slice, corner, corner + patch))
            total[tile] += weight * session.run(None, {stage["input"]["name"]: image[tile][None]})[0][0]
    labels = np.zeros(mask.shape, int)
    for logits, value in zip(total, described["written_values"], strict=True):
        labels[box][logits > 0] = value
    return labels.T


@pytest.mark.parametrize(("model", "files"), [("aabts", 2), ("stock", 1)])
def test_a_deployer_gets_our_labels_from_the_files_alone(cli, trained, tmp_path, model, files):
    run = getattr(trained, model)
    outcome = cli("export", run, "--out", tmp_path)
    assert outcome.code == 0 and outcome.output.count("within") == files
    paths = sorted((trained.raw / "imagesTr").glob(f"{trained.case_ids[0]}_*"))
    scan = np.stack([nibabel.load(path).get_fdata() for path in paths]).repeat(2, axis=3)
    expected = Predictor(run, mirroring=False, precision="fp32").predict(scan).labels
    assert expected.any() and np.mean(deploy(tmp_path, scan) == expected) > 0.9995
    for path in (tmp_path / "model.json", tmp_path / "fold_0.onnx"):
        assert not any(private in path.read_bytes() for private in (b"site-packages", b"BraTS2021_0"))


@pytest.mark.parametrize("variant", ["lgmsu", "lgmsu-deformable", "lgmsu-swin", "aabts-quick"])
def test_each_kind_of_attention_survives_for_any_batch(tmp_path, monkeypatch, variant):
    torch.manual_seed(0)
    monkeypatch.setattr("nnunet_axial.networks.lgmsu.ENCODER_WIDTHS", (8, 16, 16, 16, 16))
    monkeypatch.setattr("nnunet_axial.networks.lgmsu.DECODER_WIDTHS", (16, 16, 8, 8))
    recipe = VARIANTS[variant].recipe.model_copy(update={"precision": "fp32", "attention_levels": 1})
    patch = (40, 56) if recipe.configuration == "2d" else (8, 12, 16)
    network = build_network(recipe, configuration("", patch), 4, 3, False).eval().requires_grad_(False)
    for weight in network.parameters():
        weight += 0.05 * torch.randn_like(weight)  # some attention starts as the identity
    path = tmp_path / "network.onnx"
    onnx_files.write_onnx(network, torch.randn(2, 4, *patch), path, path)
    assert onnx_files.relative_error(network, path, torch.randn(3, 4, *patch)) < 1e-4


def test_an_export_that_differs_from_pytorch_is_not_written(cli, trained, tmp_path, monkeypatch):
    write = onnx_files.write_onnx
    monkeypatch.setattr(
        onnx_files, "write_onnx", lambda _, *rest: write(torch.nn.Conv3d(4, 3, 1).eval(), *rest)
    )
    outcome = cli("export", trained.stock, "--out", tmp_path)
    assert outcome.code == 1 and "other logits" in outcome.output
    assert not any(tmp_path.glob("[!.]*"))


def test_someone_elses_file_is_not_replaced(cli, trained, tmp_path):
    (tmp_path / "fold_0.onnx").write_text("precious")
    assert "--overwrite" in cli("export", trained.stock, "--out", tmp_path).output
    assert (tmp_path / "fold_0.onnx").read_text() == "precious"


def test_missing_packages_are_named(cli, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_files, "PACKAGES", ("onnx", "not_installed"))
    outcome = cli("export", trained.stock, "--out", tmp_path)
    assert outcome.code == 1 and "needs not_installed" in outcome.output and "[onnx]" in outcome.output
