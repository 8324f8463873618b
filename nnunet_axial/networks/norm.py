"""An instance norm that keeps channels-last tensors as they are. PyTorch's copies them twice."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nnunet_axial.networks.kernels import kernels_for

# PyTorch's channels-last CPU kernels add a channel's voxels one by one in float32, which goes badly
# wrong on a large constant background. Treating runs of voxels as extra channels keeps each sum short.
COLUMNS = 16_384


class InstanceNorm(nn.Module):
    """Replaces an affine `InstanceNorm2d` or `InstanceNorm3d`, under the same parameter names."""

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter, eps: float) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = weight, bias, eps

    def forward(self, x: Tensor) -> Tensor:
        norm = NORMS[kernels_for(x).norm]
        return norm(x, self.weight, self.bias, self.eps)


def _by_formula(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    voxels = x.movedim(1, -1).float()
    variance, mean = torch.var_mean(voxels, tuple(range(1, x.ndim - 1)), correction=0, keepdim=True)
    scale = weight * torch.rsqrt(variance + eps)
    return torch.addcmul(bias - mean * scale, voxels, scale).to(x.dtype).movedim(-1, 1)


def _by_library(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return F.instance_norm(x, weight=weight, bias=bias, eps=eps)


def _by_batch_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Over one sample the two norms are the same, and a GPU's batch norm takes channels-last as it is."""
    samples = [F.batch_norm(sample, None, None, weight, bias, True, 0.0, eps) for sample in x.split(1)]
    return torch.cat(samples) if len(samples) > 1 else samples[0]


def _as_rows(x: Tensor) -> Tensor:
    """(batch, channels, *space) as (batch, rows, voxels of a row x channels)."""
    batch, channels, *space = x.shape
    voxels = math.prod(space)
    run = math.gcd(voxels, 1 << (max(1, min(COLUMNS // channels, voxels // 256)).bit_length() - 1))
    return x.movedim(1, -1).contiguous().view(batch, voxels // run, run * channels)


def _scale_and_shift(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """x * scale + shift per sample and channel, in one pass with float32 arithmetic."""
    source = x.movedim(1, -1).contiguous().movedim(-1, 1)
    result = torch.empty_like(source)
    zeros, ones = torch.zeros_like(scale[0]), torch.ones_like(scale[0])
    for sample in range(len(x)):
        rows, out = (t[sample].movedim(0, -1).flatten(0, -2) for t in (source, result))
        unused = zeros.new_empty(0), zeros.new_empty(0)
        torch.native_batch_norm(
            rows, scale[sample], shift[sample], zeros, ones, False, 0.0, 0.0, out=(out, *unused)
        )
    return result


class _CpuInstanceNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        rows = _as_rows(x)
        # Running statistics in the weight's type make the kernel return that type, not bfloat16.
        running = weight.new_zeros(2, rows.shape[-1])
        columns = [torch.stack(torch.batch_norm_update_stats(r, running[0], running[1], 0.0)) for r in rows]
        means, variances = torch.stack(columns, 1).unflatten(-1, (-1, len(weight)))
        mean = means.mean(1)
        inverse_std = torch.rsqrt((variances + (means - mean[:, None]).square()).mean(1) + eps)
        ctx.save_for_backward(x, weight, mean, inverse_std)
        scale = weight * inverse_std
        return _scale_and_shift(x, scale, bias - mean * scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, weight, mean, inverse_std = ctx.saved_tensors
        rows, gradient_rows = _as_rows(x), _as_rows(gradient)
        run = rows.shape[-1] // len(weight)
        columns = [
            torch.ops.aten.native_batch_norm_backward(
                g, r, weight.repeat(run), None, None, m.repeat(run), s.repeat(run), True, 0.0,
                (False, True, True),
            )[1:]
            for g, r, m, s in zip(gradient_rows, rows, mean, inverse_std, strict=True)
        ]  # fmt: skip
        to_weight, to_bias = torch.stack([torch.stack(c) for c in columns], 1).unflatten(-1, (run, -1)).sum(2)
        voxels = x[0, 0].numel()
        # Rounded first, so that the three terms of the gradient cancel as they should.
        scale = (weight * inverse_std).to(x.dtype)
        slope = -scale * to_weight * inverse_std / voxels
        to_x = _scale_and_shift(x, slope, -scale * to_bias / voxels - slope * mean)
        _as_rows(to_x).addcmul_(gradient_rows, scale.repeat(1, run)[:, None])
        return to_x, to_weight.sum(0), to_bias.sum(0), None


NORMS: dict[str, Callable[[Tensor, Tensor, Tensor, float], Tensor]] = {
    "columns": _CpuInstanceNorm.apply,
    "batch": _by_batch_norm,
    "formula": _by_formula,
    "library": _by_library,
}
