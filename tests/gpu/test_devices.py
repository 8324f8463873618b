"""Cards that are full, or that PyTorch cannot use, played by stand-ins."""

from importlib import metadata
from types import SimpleNamespace

import pytest
import torch

from nnunet_axial.errors import InputError
from nnunet_axial.export.container_packages import pinned_requirements
from nnunet_axial.inference import tiling
from nnunet_axial.inference.devices import choose_device
from nnunet_axial.inference.tiling import Tiling
from nnunet_axial.networks.acceleration import compute_dtype
from tests.tiny import CPU

WAYS_TO_RUN_OUT = [
    torch.OutOfMemoryError(),
    RuntimeError("CUDA error: out of memory"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    RuntimeError("cuDNN error: CUDNN_STATUS_NOT_INITIALIZED"),
    RuntimeError("FIND was unable to find an engine to execute this computation"),
]


def predict_with(network, device=CPU):
    torch.manual_seed(0)
    volume = torch.randn(1, 12, 12, 12)
    return Tiling(volume, [network], (8, 8, 8), (0, 1, 2), device).predict(), volume


def card_for(tiles, error):
    def network(batch):
        if len(batch) > tiles:
            raise error
        return batch

    return network


@pytest.mark.parametrize("error", WAYS_TO_RUN_OUT)
def test_a_batch_that_does_not_fit_is_halved(error):
    torch.testing.assert_close(*predict_with(card_for(3, error)))
    with pytest.raises(InputError, match="even for one tile"):
        predict_with(card_for(0, error))


def test_another_error_is_not_taken_for_a_full_card():
    with pytest.raises(RuntimeError, match="illegal"):
        predict_with(card_for(3, RuntimeError("CUDA error: an illegal memory access was encountered")))


def test_a_volume_that_does_not_fit_is_blended_on_the_host(monkeypatch):
    settle = Tiling._settle

    def without_room(self, volume, home):
        if home != CPU:
            raise torch.OutOfMemoryError
        settle(self, volume, home)

    monkeypatch.setattr(Tiling, "_settle", without_room)
    torch.testing.assert_close(*predict_with(lambda batch: batch, torch.device("cpu", 0)))


def test_the_batch_follows_the_free_memory(monkeypatch):
    sizes = []
    for free in (0, 2**29, 80 * 2**30):
        monkeypatch.setattr(tiling, "free_bytes", lambda _, free=free: free)
        card = Tiling(torch.zeros(1, 8, 8, 8), [], (8, 8, 8), (), torch.device("cuda"))
        sizes.append(card._batch_size(64**3))
    assert sizes == [1, 2, 8]


@pytest.fixture
def unusable_card(tmp_path, monkeypatch):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho 'Tesla V100, 535.104'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_a_card_without_a_fitting_driver_is_refused_unless_the_cpu_is_wanted(unusable_card, monkeypatch):
    with pytest.raises(InputError, match=r"Tesla V100 with driver 535\.104.*--device cpu"):
        choose_device()
    assert choose_device("cpu") == CPU
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device().type != "cuda"


def test_a_card_that_is_older_than_the_build_is_refused(monkeypatch):
    answers = {
        "is_available": True,
        "get_device_capability": (7, 0),
        "get_arch_list": ["sm_75", "sm_120"],
        "get_device_name": "Tesla V100",
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(InputError, match=r"7\.0, and this build needs 7\.5"):
        choose_device()


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_cpu_never_emulates_the_precision_that_a_model_trained_in(precision, monkeypatch):
    monkeypatch.setattr("nnunet_axial.networks.acceleration.CPU_HAS_BF16", False)
    assert compute_dtype(CPU, precision, training=False) == torch.float32
    assert compute_dtype(CPU, precision, training=True) != torch.float32


def test_a_container_gets_the_same_build_of_pytorch(monkeypatch):
    installed, built = metadata.distribution, SimpleNamespace(version="2.14.1+cu126", requires=[])
    monkeypatch.setattr(metadata, "distribution", lambda name: built if name == "torch" else installed(name))
    pins = pinned_requirements()
    assert "torch==2.14.1+cu126" in pins and pins[0].endswith("download.pytorch.org/whl/cu126")
