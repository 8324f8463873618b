from copy import deepcopy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from nnunet_axial.inference.architectures import build_network
from nnunet_axial.networks.acceleration import use_channels_last
from nnunet_axial.recipes.settings import AabtsRecipe, LgmsuRecipe
from nnunet_axial.training.optimisers import Muon, make_optimizer, orthogonalise
from nnunet_axial.training.schedules import learning_rate
from nnunet_axial.training.trainers import AxialAttentionTrainer, LGMSUTrainer
from tests.tiny import architecture


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_polynomial_schedule():
    assert learning_rate(AabtsRecipe(), 150 * 250 + 7, 250) == pytest.approx(1e-4 * 0.5**0.9)


def test_the_plateau_schedule_is_pytorchs():
    optimizer = make_optimizer(LgmsuRecipe(), nn.Linear(1, 1))
    reference = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, 3, threshold=0, eps=0)
    history = torch.rand(40).tolist()
    for epoch, dice in enumerate(history):
        assert learning_rate(LgmsuRecipe(), epoch, 1, history) == optimizer.param_groups[0]["lr"]
        reference.step(dice)
    assert optimizer.param_groups[0]["lr"] < 1e-5 / 4


@given(st.sampled_from([1, 2, 3, 12, 600]), st.integers(0, 599))
def test_the_linear_schedule_depends_only_on_the_share_of_the_run(epochs, step):
    recipe = AabtsRecipe(epochs=epochs, schedule="linear", warmup=0.05, learning_rate=1)
    expected = (600 - step) / 600 * (1 if step >= 30 else (step + 1) / 30)
    assert learning_rate(recipe, step, 600 // epochs) == pytest.approx(expected)


def test_each_step_of_a_run_gets_its_own_rate(dataset):
    trainer, rates = dataset.trainer(schedule="linear", warmup=0.5, learning_rate=1e-3), []
    trainer.initialize()
    trainer.optimizer.register_step_pre_hook(
        lambda optimizer, *_: rates.append(optimizer.param_groups[0]["lr"])
    )
    trainer.run_training()
    assert rates == pytest.approx([5e-4, 7.5e-4, 5e-4, 2.5e-4])


@pytest.mark.parametrize("kind", [AxialAttentionTrainer, LGMSUTrainer])
def test_the_attention_learns_at_its_own_rate(dataset, kind):
    trainer = dataset.trainer(kind, optimizer="adam", learning_rate=1e-3, attention_rate=0.25)
    trainer.on_train_start()
    before = deepcopy(trainer.network.state_dict())
    trainer.train_step(next(trainer.dataloader_train))
    moved = {True: 0, False: 0}  # Adam's first step is as long as its rate
    for name, weight in trainer.network.named_parameters():
        moved["attention" in name] = max(
            moved["attention" in name], (weight - before[name]).abs().max().item()
        )
    assert moved == pytest.approx({True: 2.5e-4, False: 1e-3}, rel=0.01)


def test_the_fused_optimiser_is_right_on_channels_last_weights():
    layer = use_channels_last(nn.Conv3d(3, 4, 3))
    twin, x = deepcopy(layer), torch.randn(1, 3, 5, 5, 5)
    for each in (layer, twin):
        each(x).square().sum().backward()
    make_optimizer(AabtsRecipe(weight_decay=0), layer).step()
    torch.optim.Adam(twin.parameters(), 1e-4).step()
    torch.testing.assert_close(layer.weight, twin.weight, rtol=0, atol=1e-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(8, 100), (40, 6)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_the_values(shape, dtype):
    matrix = 1e-6 * torch.randn(shape) * torch.linspace(0.1, 1, shape[1])
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    values = left.T @ orthogonalise(matrix, dtype).float() @ right.T
    assert 0.6 < values.diag().min() <= values.diag().max() < 1.25
    assert (values - values.diag().diag()).abs().max() < 0.1
    assert not orthogonalise(0 * matrix, dtype).any()


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs PyTorch 2.9")
def test_muon_is_pytorchs_muon_on_hidden_layers_and_its_adam_on_the_rest():
    network = use_channels_last(nn.Sequential(nn.Conv3d(4, 8, 3), nn.Conv3d(8, 6, 3), nn.Conv3d(6, 3, 1)))
    ours = make_optimizer(AabtsRecipe(optimizer="muon", learning_rate=0.01, weight_decay=0.3), network)
    twins = {name: weight.detach().clone() for name, weight in network.named_parameters()}
    twins["1.weight"] = twins["1.weight"].flatten(1)
    references = (
        torch.optim.Muon([twins["1.weight"]], 0.01, 0.3, 0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam([twin for name, twin in twins.items() if name != "1.weight"], 0.01, (0.9, 0.99)),
    )
    for _ in range(5):
        for name, weight in network.named_parameters():
            weight.grad = torch.randn_like(weight)
            twins[name].grad = weight.grad.reshape(twins[name].shape).clone()
        for optimizer in (ours, *references):
            optimizer.step()
    for name, weight in network.named_parameters():
        tolerance = 5e-4 if name == "1.weight" else 1e-6  # PyTorch's orthogonalises in bfloat16
        torch.testing.assert_close(weight.reshape(twins[name].shape), twins[name], rtol=0, atol=tolerance)


@pytest.mark.parametrize("residual", [False, True])
def test_muon_leaves_the_first_layer_and_the_heads_to_adam_however_wide(residual):
    plans = {"patch_size": [8, 8, 8], "architecture": architecture([[1] * 3, [2] * 3], residual=residual)}
    recipe = AabtsRecipe(optimizer="muon", attention_levels=0)
    network = build_network(recipe, plans, 7, 9, True)
    hidden = make_optimizer(recipe, network).hidden
    kernels = [weight for weight in network.parameters() if weight.ndim == 5]
    assert [tuple(weight.shape[:2]) for weight in kernels if weight not in hidden] == [(8, 7), (9, 8)]


def test_a_resumed_weight_keeps_the_rule_that_it_began_with():
    weight = torch.nn.Parameter(torch.randn(8, 8))
    weight.grad = torch.randn(8, 8)
    began = Muon([{"params": [weight]}], 0.1, 0, {weight}, torch.float32)
    began.step()
    resumed = Muon([{"params": [weight]}], 0.1, 0, set(), torch.float32)
    resumed.load_state_dict(began.state_dict())
    resumed.step()
    assert resumed.state[weight].keys() == {"momentum"}
