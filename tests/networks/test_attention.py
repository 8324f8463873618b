import math
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nnunet_axial.networks.attention import AxialAttention, ResidualAxialAttention, ShiftedWindowAttention
from nnunet_axial.networks.deformable import POINTS, AxialDeformableAttention, DeformableAttention
from nnunet_axial.networks.lgmsu import ATTENTION_KINDS
from nnunet_axial.networks.positions import PositionTables


def places(x):
    return product(*map(range, x.shape[:-1]))


def with_positions(x, positions):
    result = x.clone()
    for place in places(x):
        result[place] = x[place] + sum(table[i] for table, i in zip(positions.tables, place, strict=True))
    return result


def attention_by_loop(x, layer, keys_of):
    """Equations 1-6 of the AABTS-Net paper on (*space, channels)."""
    result = torch.zeros_like(x)
    for place in places(x):
        heads = []
        for wq, wk, wv in zip(
            *(w.weight.chunk(layer.heads) for w in (layer.query, layer.key, layer.value)), strict=True
        ):
            powers = [
                torch.exp((wq @ x[place]) @ (wk @ x[key]) / math.sqrt(len(wq))) for key in keys_of(place)
            ]
            heads.append(
                sum(p * (wv @ x[key]) for p, key in zip(powers, keys_of(place), strict=True)) / sum(powers)
            )
        result[place] = layer.output.weight @ torch.cat(heads) + layer.output.bias
    return result


def sampling_by_loop(x, layer, shift_of):
    """Formula 1 of the LGMSU-Net paper on (height, width, channels)."""
    values, queries = layer.value(x).chunk(layer.heads, -1), layer.query(with_positions(x, layer.positions))
    result = torch.zeros_like(x)
    for row, column in places(x):
        offsets = layer.offsets(queries[row, column]).view(layer.heads, POINTS, -1)
        weights = layer.weights(queries[row, column]).view(layer.heads, POINTS).softmax(-1)
        heads = [torch.zeros(value.shape[-1], dtype=x.dtype) for value in values]
        for m, k in product(range(layer.heads), range(POINTS)):
            at = shift_of(offsets[m, k]) + torch.tensor([row, column])
            for r, c in product(*((math.floor(a), math.floor(a) + 1) for a in at.detach())):
                if 0 <= r < x.shape[0] and 0 <= c < x.shape[1]:
                    share = (1 - (at[0] - r).abs()) * (1 - (at[1] - c).abs())
                    heads[m] = heads[m] + weights[m, k] * share * values[m][r, c]
        result[row, column] = layer.output(torch.cat(heads))
    return result


def assert_same_as_loop(module, size, loop):
    module.double()
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    x = torch.randn(2, 4, *size, dtype=torch.float64, requires_grad=True)
    found, expected = module(x)[1], loop(x[1].movedim(0, -1)).movedim(-1, 0)
    torch.testing.assert_close(found, expected)
    towards, inputs = torch.randn_like(found), [x, *module.parameters()]
    gradients = [torch.autograd.grad(y, inputs, towards) for y in (found, expected)]
    torch.testing.assert_close(*gradients)
    assert all(gradient.any() for gradient in gradients[0])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("size", [(2, 3, 4), (4, 3)])
def test_residual_attention_starts_as_the_identity_and_adds_each_axis_in_turn(size):
    module, features = ResidualAxialAttention(4, size, 2, 3, True), torch.randn(1, 4, *size)
    assert torch.equal(module(features), features)

    def loop(x):
        for axis, layer in enumerate(module.axes):
            read = with_positions(x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt(), module.positions)
            x = x + attention_by_loop(
                read, layer, lambda p, a=axis: [(*p[:a], i, *p[a + 1 :]) for i in range(size[a])]
            )
        return x

    assert_same_as_loop(module, size, loop)


@pytest.mark.parametrize("size", [(2, 3, 4), (4, 3)])
def test_axial_attention_follows_equations_1_to_7(size):
    module = AxialAttention(4, size, 2, 3, True)

    def loop(features):
        x = with_positions(features, module.positions)
        for axis, layer in enumerate(module.axes):
            x = attention_by_loop(
                x, layer, lambda p, a=axis: [(*p[:a], i, *p[a + 1 :]) for i in range(size[a])]
            )
        return x + features

    assert_same_as_loop(module, size, loop)


def test_ada_follows_formula_1():
    module = AxialDeformableAttention(4, (5, 4), 2, 2, True)

    def loop(x):
        x = x + sampling_by_loop(x, module.vertical, lambda offset: offset * torch.tensor([1, 0]))
        return x + sampling_by_loop(x, module.horizontal, lambda offset: offset * torch.tensor([0, 1]))

    assert_same_as_loop(module, (5, 4), loop)


def test_deformable_attention_samples_the_plane():
    module = DeformableAttention(4, (5, 4), 2, 2, True)
    assert_same_as_loop(module, (5, 4), lambda x: x + sampling_by_loop(x, module, lambda offset: offset))


def test_shifted_windows_attend_within_their_windows():
    module = ShiftedWindowAttention(4, (9, 2), 1, 2, True)

    def loop(x):
        def window(shift):
            return lambda p: [q for q in places(x) if (q[0] + shift) // 7 == (p[0] + shift) // 7]

        y = x + attention_by_loop(with_positions(x, module.positions), module.layers[0], window(0))
        return y + attention_by_loop(y, module.layers[1], window(3))

    assert_same_as_loop(module, (9, 2), loop)


@given(st.sampled_from(sorted(ATTENTION_KINDS)), st.integers(1, 12), st.integers(1, 12))
def test_every_kind_takes_any_size_and_keeps_samples_apart(kind, height, width):
    module, x = ATTENTION_KINDS[kind](8, (6, 6), 2, 4, True), torch.randn(2, 8, height, width)
    assert module(x).shape == x.shape
    torch.testing.assert_close(module(x)[1:], module(x[1:]), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ATTENTION_KINDS)
def test_large_inputs_stay_finite_in_fp16(kind):
    x = (torch.randn(1, 16, 8, 8) * 3000).half().requires_grad_()
    with torch.autocast("cpu", torch.float16):
        assert ATTENTION_KINDS[kind](16, (8, 8), 2, 8, True)(x).isfinite().all()


def test_position_tables_stretch():
    positions = PositionTables(1, (2,))
    positions.tables[0].data = torch.tensor([[0.0], [4.0]])
    assert positions(torch.zeros(1, 4, 1)).flatten().tolist() == [0, 1, 3, 4]
