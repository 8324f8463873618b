"""The 8-bit path against PyTorch's float32. It also guards oneDNN's operators, which are not public API."""

from copy import deepcopy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from nnunet_axial.inference.architectures import build_network
from nnunet_axial.inference.models import run_network
from nnunet_axial.networks.acceleration import CPU_HAS_INT8, use_channels_last
from nnunet_axial.networks.int8 import can_use_int8, use_int8
from nnunet_axial.networks.int8_layers import Int8Block, Int8Upsampling
from nnunet_axial.networks.quantised import Grid, Int8Convolution, Quantised
from nnunet_axial.recipes.variants import VARIANTS
from tests.tiny import architecture

pytestmark = pytest.mark.skipif(not CPU_HAS_INT8, reason="needs AVX2")


def error_of(found, exact):
    return float((found.float() - exact).std() / exact.std())


def smooth_noise(*shape):
    pool = F.avg_pool3d if len(shape) == 5 else F.avg_pool2d
    noise = pool(torch.randn(shape), 3, 1, 1)
    return noise / noise.std()


@given(
    st.lists(st.integers(3, 9), min_size=2, max_size=3),
    st.lists(st.tuples(st.integers(1, 20), st.integers(0, 255), st.integers(-1, 1)), min_size=1, max_size=2),
    st.sampled_from([1, 2]),
    st.sampled_from([1, 3]),
)
def test_a_convolution_of_bytes_equals_that_of_their_values(size, maps, stride, kernel):
    torch.manual_seed(0)
    parts = [
        Quantised(
            torch.randint(256, (2, *size, width), dtype=torch.uint8), Grid(0.1 * 2**power, zero), (*size,)
        )
        for width, zero, power in maps
    ]
    values = torch.cat([part.to(torch.float32) for part in parts], 1)
    layer = (nn.Conv3d if len(size) == 3 else nn.Conv2d)(values.shape[1], 7, kernel, stride, kernel // 2)
    layer.requires_grad_(False)
    product = Int8Convolution(layer.weight, layer.bias, layer.stride, layer.padding)(*parts)
    exact = layer(values)
    assert (product.values(torch.float32) - exact).abs().max() < 0.04 * exact.abs().max()


def test_bytes_are_rounded_and_cut_off_at_both_ends():
    ramp = torch.linspace(-3, 5, 255).view(1, 1, 15, 17)
    product = Int8Convolution(torch.ones(1, 1, 1, 1), None, (1, 1), (0, 0))(Quantised.of(ramp))
    found = product.bytes(Grid(0.01)).flatten()
    assert (found - (ramp.flatten() * 100).clamp(0, 255)).abs().max() < 2.1
    assert (found.min(), found.max()) == (0, 255)


@pytest.mark.parametrize("factors", [(2, 2, 2), (1, 2, 2), (2, 2)])
@pytest.mark.parametrize("trim", [0, 1])
def test_an_upsampling_equals_the_transposed_convolution(factors, trim):
    torch.manual_seed(0)
    kind = nn.ConvTranspose3d if len(factors) == 3 else nn.ConvTranspose2d
    layer, coarse = (
        kind(8, 16, factors, factors).requires_grad_(False),
        torch.randn(2, 8, *(3, 4, 5)[-len(factors) :]),
    )
    exact = layer(coarse)[..., : 10 - trim]
    assert error_of(Int8Upsampling(layer).values(coarse, exact.shape[2:]), exact) < 0.02
    beside = Int8Upsampling(layer).beside(coarse, Quantised.of(exact.relu()))
    assert error_of(beside.to(torch.float32), exact) < 0.03


def block(channels=2):
    torch.manual_seed(0)
    layers = nn.Conv3d(channels, 16, 3, padding=1), nn.InstanceNorm3d(16, affine=True), nn.LeakyReLU()
    plain = nn.Sequential(*layers).requires_grad_(False)
    return plain, Int8Block(use_channels_last(deepcopy(plain)), gives_bytes=True)


@pytest.mark.parametrize("size", [(32, 34, 40), (8, 9, 10)], ids=["sampled", "whole"])
@pytest.mark.parametrize("batch", [1, 2])
def test_a_block_normalises_with_its_edges_weighed_rightly(size, batch):
    plain, quantised = block()
    image = smooth_noise(batch, 2, *size) + 2  # so the padding stands out
    found = quantised(image)
    assert isinstance(found, Quantised) == (size[0] > 8 and batch == 1)
    assert error_of(found.to(torch.float32), plain(image)) < 0.08


def test_a_few_very_bright_voxels_leave_the_others_their_detail():
    plain, quantised = block()
    image = smooth_noise(1, 2, 32, 32, 32)
    image[0, 0, 1, 1, 1] = 300
    far = (..., slice(8, None))
    assert error_of(quantised(image).to(torch.float32)[far], plain(image)[far]) < 0.05


def network_of(variant, patch, residual=False):
    torch.manual_seed(0)
    strides = [[1] * len(patch), *[[2] * len(patch)] * 2]
    configuration = {"patch_size": patch, "architecture": architecture(strides, (16, 32, 32), residual)}
    recipe = VARIANTS[variant].recipe
    return build_network(recipe, configuration, 2, 3, False).eval().requires_grad_(False)


@pytest.mark.parametrize(
    ("variant", "patch", "residual"),
    [
        ("baseline", (32, 32, 36), False),
        ("baseline", (32, 32, 36), True),
        ("baseline", (160, 160), False),
        ("aabts", (32, 32, 36), False),
        ("aabts-quick", (32, 32, 34), False),
        ("lgmsu", (160, 160), False),
    ],
)
def test_a_network_gives_nearly_the_same_logits(variant, patch, residual):
    network, image = network_of(variant, patch, residual), smooth_noise(1, 2, *patch)
    for norm in (module for module in network.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.momentum = 1
    run_network(network.train(), image)  # gives the batch norms their statistics
    exact = run_network(network.eval(), image).float()
    assert can_use_int8(network)
    use_int8(network)
    # Random weights amplify an error far more than trained ones, but a wrong layer gives 1 or more.
    assert 0 < error_of(run_network(network, image), exact) < 0.3


def test_weights_that_are_not_numbers_reach_the_logits():
    network = network_of("baseline", (32, 32, 36))
    network.encoder.stages[0][0].convs[0].conv.weight[0] = torch.nan
    use_int8(network)
    assert run_network(network, torch.randn(1, 2, 32, 32, 36)).isnan().all()


def test_a_network_with_another_activation_is_left_alone():
    network = network_of("baseline", (16, 16, 16))
    network.encoder.stages[0][0].convs[0].all_modules[2] = nn.GELU()
    assert not can_use_int8(network) and not can_use_int8(nn.Conv3d(1, 1, 1))
