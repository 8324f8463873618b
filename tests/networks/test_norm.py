import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from nnunet_axial.networks.acceleration import channels_last
from nnunet_axial.networks.norm import InstanceNorm
from nnunet_axial.networks.resizing import upsample

sizes = st.lists(st.integers(2, 24), min_size=2, max_size=3)


def outputs_and_gradients(x, norm):
    x = x.clone().requires_grad_()
    weight, bias = (
        nn.Parameter(
            torch.linspace(0.5, 2, x.shape[1], dtype=torch.promote_types(x.dtype, torch.float32)) * s
        )
        for s in (1, -1)
    )
    y = norm(x, weight, bias)
    towards = torch.linspace(0, 99, y.numel(), dtype=torch.float64).sin().view(y.shape) + 1
    return y, *torch.autograd.grad(y, (x, weight, bias), towards.to(y.dtype))


def ours(x, weight, bias):
    return InstanceNorm(weight, bias, 1e-5)(x)


def plain(x, weight, bias):
    return F.instance_norm(x, weight=weight, bias=bias)


@given(st.integers(1, 3), st.integers(1, 9), sizes, st.booleans())
def test_norm_equals_pytorchs_in_outputs_and_gradients(batch, channels, size, is_channels_last):
    torch.manual_seed(0)
    x = torch.randn(batch, channels, *size, dtype=torch.float64) * 3 + 2
    found = outputs_and_gradients(channels_last(x) if is_channels_last else x, ours)
    torch.testing.assert_close(found, outputs_and_gradients(x, plain))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 1e-2)])
def test_norm_is_accurate_on_a_large_constant_background(dtype, tolerance):
    torch.manual_seed(0)
    x = torch.randn(1, 8, 1, 1, 1).repeat(1, 1, 96, 96, 96)
    x[..., :20, :20, :20] += torch.randn(1, 8, 20, 20, 20)
    x = channels_last(x).to(dtype)
    found = outputs_and_gradients(x, ours)
    assert found[0].dtype == dtype and found[0].stride() == x.stride()
    for value, exact in list(zip(found, outputs_and_gradients(x.double(), plain), strict=True))[:2]:
        assert (value - exact).norm() / exact.norm() < tolerance


def test_the_formula_for_other_devices_is_the_same_norm():
    x = torch.randn(2, 3, 5, 6, 7)
    compiled = torch.compile(lambda x, norm: norm(x), backend="eager", fullgraph=True)
    found = outputs_and_gradients(x, lambda x, w, b: compiled(x, InstanceNorm(w, b, 1e-5)))
    torch.testing.assert_close(found, outputs_and_gradients(x, plain), rtol=1e-4, atol=1e-4)


@given(sizes, st.lists(st.integers(0, 20), min_size=3, max_size=3))
def test_upsampling_equals_interpolation(size, growth):
    x = channels_last(torch.randn(2, 3, *size, dtype=torch.float64))
    larger = [length + more for length, more in zip(size, growth, strict=False)]
    expected = F.interpolate(x, larger, mode="trilinear" if len(size) == 3 else "bilinear")
    torch.testing.assert_close(upsample(x, larger), expected)
