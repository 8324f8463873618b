from copy import deepcopy

import pytest
import torch
from torch import nn

from nnunet_axial.inference.architectures import build_network
from nnunet_axial.networks import kernels
from nnunet_axial.networks.folding import upsample_and_convolve
from nnunet_axial.networks.lgmsu import _convolve_with_image, logit_of_mean
from nnunet_axial.networks.norm import InstanceNorm
from nnunet_axial.recipes.settings import AabtsRecipe, LgmsuRecipe, StockRecipe
from nnunet_axial.recipes.variants import VARIANTS
from tests.tiny import architecture

PAPER = {
    "patch_size": [128] * 3,
    "architecture": architecture([[1] * 3] + [[2] * 3] * 5, (32, 64, 128, 256, 320, 320)),
}
SMALL = {"patch_size": [16] * 3, "architecture": architecture([[1] * 3, [2] * 3, [2] * 3])}
FLAT = {"patch_size": [32, 32]}
BOTH = [(AabtsRecipe, SMALL), (LgmsuRecipe, FLAT)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def count(recipe, configuration, outputs):
    with torch.device("meta"):
        return sum(p.numel() for p in build_network(recipe, configuration, 4, outputs, True).parameters())


@pytest.mark.parametrize(
    ("variant", "parameters"), [("aabts", 45_474_380), ("aabts-concat", 50_561_612), ("nnunet", 31_198_991)]
)
def test_sizes_on_the_papers_plan(variant, parameters):
    assert count(VARIANTS[variant].recipe, PAPER, 3) == parameters


@pytest.mark.parametrize(
    ("variant", "mebibytes"),
    [
        ("unet", 65.87), ("unet-ada", 62.47), ("unet-ada-p", 63.05), ("unet-ada-p-msi", 68.92),
        ("unet-ada-p-mso", 63.15), ("lgmsu", 69.02),
    ],
)  # fmt: skip
def test_lgmsu_sizes_are_within_a_hundredth_of_table_2(variant, mebibytes):
    found = count(VARIANTS[variant].recipe, {"patch_size": [240, 240]}, 1) * 4 / 2**20
    assert found == pytest.approx(mebibytes, rel=0.01)


def test_the_papers_plan_has_four_outputs_and_makes_no_tensor_on_another_device():
    network = build_network(AabtsRecipe(), PAPER, 4, 3, True).to("meta")
    outputs = network(torch.empty(2, 4, 128, 160, 96, device="meta"))
    assert [output.shape[2] for output in outputs] == [128, 64, 32, 16]


@pytest.mark.parametrize(
    ("patch_size", "strides", "residual"),
    [
        ((16, 20, 12), [(1, 1, 1), (2, 2, 2), (2, 2, 1)], False),
        ((4, 16, 16), [(1, 1, 1), (1, 2, 2), (1, 2, 2), (2, 2, 2)], False),
        ((24, 16), [(1, 1), (2, 2), (2, 2)], False),
        ((16, 16, 16), [(1, 1, 1), (2, 2, 2), (2, 2, 2)], True),
        ((8, 8, 8), [(1, 1, 1), (2, 2, 2)], False),
    ],
)
def test_aabts_follows_any_plan(patch_size, strides, residual):
    plan = {"patch_size": patch_size, "architecture": architecture(strides, residual=residual)}
    network = build_network(AabtsRecipe(), plan, 5, 2, True)
    outputs = network(torch.randn(2, 5, *patch_size))
    assert outputs[0].shape == (2, 2, *patch_size)
    sum(output.square().mean() for output in outputs).backward()
    assert all(parameter.grad is not None for parameter in network.parameters())


def test_the_skip_is_added_to_the_attentions_output():
    network, seen = build_network(AabtsRecipe(precision="fp32"), SMALL, 4, 3, False), {}
    network.encoder.stages[1].register_forward_hook(lambda _, i, o: seen.update(skip=o))
    network.decoder.attention["0"].register_forward_hook(lambda _, i, o: seen.update(attended=o))
    network.decoder.stages[0].register_forward_hook(lambda _, i, o: seen.update(fused=i[0]))
    network(torch.randn(1, 4, 16, 16, 16))
    torch.testing.assert_close(seen["fused"], seen["attended"] + seen["skip"])  # eq. 8


def output_and_gradient(network, x):
    outputs = network(x)
    sum(output.sigmoid().mean() for output in outputs).backward()
    return outputs[0].double(), torch.cat([p.grad.flatten() for p in network.parameters()]).double()


def with_plain_layers(network):
    for module in list(network.modules()):
        for name, child in module._modules.items():
            if isinstance(child, InstanceNorm):
                plain = nn.InstanceNorm3d(len(child.weight), affine=True)
                plain.weight, plain.bias = child.weight, child.bias
                setattr(module, name, plain)
    return network.double()


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.15)])
@pytest.mark.parametrize(("kind", "plan"), BOTH)
@pytest.mark.parametrize("on_cpu", [kernels.CPU, kernels.ACCELERATOR])
def test_the_tuned_path_equals_the_plain_computation(on_cpu, kind, plan, precision, tolerance, monkeypatch):
    monkeypatch.setattr(kernels, "CPU", on_cpu)
    monkeypatch.setattr("nnunet_axial.networks.acceleration.CPU_HAS_BF16", True)
    tuned = build_network(kind(precision=precision), plan, 4, 3, True).eval()
    plain = build_network(kind(precision="fp32"), plan, 4, 3, True).eval()
    plain.load_state_dict(tuned.state_dict())
    x = torch.randn(2, 4, *plan["patch_size"])
    results = output_and_gradient(tuned, x), output_and_gradient(with_plain_layers(plain), x.double())
    for found, exact in zip(*results, strict=True):
        assert (found - exact).norm() / exact.norm() < tolerance


def test_without_attention_it_is_stock_nnunet():
    stock = build_network(StockRecipe(), SMALL, 4, 3, True)
    ours = build_network(AabtsRecipe(attention_levels=0, precision="fp32"), SMALL, 4, 3, True)
    assert not ours.load_state_dict(stock.state_dict(), strict=False).missing_keys
    x = torch.randn(2, 4, 16, 16, 16)
    torch.testing.assert_close(ours(x), stock(x), rtol=1e-4, atol=1e-4)


def test_activation_checkpointing_changes_nothing():
    network = build_network(AabtsRecipe(), SMALL, 4, 3, True)
    recomputing = build_network(AabtsRecipe(activation_checkpointing=True), SMALL, 4, 3, True)
    recomputing.load_state_dict(network.state_dict())
    x = torch.randn(2, 4, 16, 16, 16)
    torch.testing.assert_close(output_and_gradient(recomputing, x), output_and_gradient(network, x))


@pytest.mark.parametrize(("kind", "plan"), BOTH)
def test_every_convolution_gets_channels_last(kind, plan):
    network, channel_strides = build_network(kind(), plan, 4, 3, False), set()
    for module in network.modules():
        if isinstance(module, nn.Conv2d | nn.Conv3d) and module.kernel_size[0] == 3:
            module.register_forward_hook(lambda _, inputs, o: channel_strides.add(inputs[0].stride(1)))
    network(torch.randn(2, 4, *plan["patch_size"]))
    assert channel_strides == {1}


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.2)])
@pytest.mark.parametrize(("kind", "plan"), BOTH)
def test_no_graph_break(kind, plan, precision, tolerance):
    network = build_network(kind(precision=precision), plan, 4, 3, True).eval()
    x = torch.randn(2, 4, *plan["patch_size"])
    compiled = torch.compile(deepcopy(network), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), network(x), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("exclusive", [False, True])
def test_lgmsu_predicts_the_mean_of_its_four_maps_at_any_size(exclusive):
    trained = build_network(LgmsuRecipe(), FLAT, 4, 3, True).eval()
    trained.decoder.exclusive_labels = exclusive
    loaded = build_network(LgmsuRecipe(), FLAT, 4, 3, False).eval()
    loaded.load_state_dict(trained.state_dict())
    x, probability = torch.randn(1, 4, 37, 22), (lambda z: z.softmax(1)) if exclusive else torch.sigmoid
    _, *maps = trained(x)
    assert len(maps) == 4
    torch.testing.assert_close(probability(loaded(x)), sum(map(probability, maps)) / 4)


def test_the_logit_of_a_mean_stays_finite():
    assert logit_of_mean(torch.tensor([1e4, -1e4]).repeat(4, 1, 1), False).tolist() == [[80, -80]]


@pytest.mark.parametrize("channels", [1, 4, 9])
def test_the_folded_multi_scale_input_equals_two_convolutions(channels):
    widening, main = (nn.Conv2d(*widths, 3, padding=1).double() for widths in ((channels, 64), (70, 5)))
    image, x = (torch.randn(2, count, 5, 7, dtype=torch.float64) for count in (channels, 6))
    found, expected = _convolve_with_image(main, widening, image, x), main(torch.cat([widening(image), x], 1))
    parameters = [*widening.parameters(), *main.parameters()]
    results = [(y, *torch.autograd.grad(y.square().sum(), parameters)) for y in (found, expected)]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    ("stride", "kernel"),
    [((2, 2, 2), (3, 3, 3)), ((1, 2, 2), (1, 3, 3)), ((2, 1, 2), (1, 3, 5)), ((2, 2), (3, 3))],
)
def test_the_folded_upsampling_equals_its_two_layers(stride, kernel, bias):
    transposed, plain = (
        (nn.ConvTranspose3d, nn.Conv3d) if len(stride) == 3 else (nn.ConvTranspose2d, nn.Conv2d)
    )
    upsampling = transposed(5, 3, stride, stride, bias=bias).double()
    convolution = plain(7, 2, kernel, padding=[length // 2 for length in kernel], bias=bias).double()
    coarse = torch.randn(2, 5, *(3, 4, 2)[: len(stride)], dtype=torch.float64, requires_grad=True)
    skip = torch.randn(2, 4, *upsampling(coarse).shape[2:], dtype=torch.float64, requires_grad=True)
    found = upsample_and_convolve(upsampling, convolution, coarse, skip)
    expected = convolution(torch.cat([upsampling(coarse), skip], 1))
    inputs = [coarse, skip, *upsampling.parameters(), *convolution.parameters()]
    torch.testing.assert_close(
        *[(y, *torch.autograd.grad(y.square().sum(), inputs)) for y in (found, expected)]
    )
