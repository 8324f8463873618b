"""Two linear layers as one, with less arithmetic."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval

from nnunet_axial.networks.acceleration import channels_last, mixed_precision


def fold_batch_norms(network: nn.Module) -> None:
    """Into the convolutions before them. The network can then only predict."""
    for layers in [module for module in network.modules() if isinstance(module, nn.Sequential)]:
        if [type(layer) for layer in layers][:2] == [nn.Conv2d, nn.BatchNorm2d]:
            convolution, norm = cast(tuple[nn.Conv2d, nn.BatchNorm2d], tuple(layers)[:2])
            layers[0], layers[1] = fuse_conv_bn_eval(convolution, norm), nn.Identity()


def upsample_and_convolve(upsampling: Any, convolution: Any, coarse: Tensor, skip: Tensor) -> Tensor:
    """`convolution(cat([upsampling(coarse), skip]))`, without making the two tensors in between.

    Both layers are linear, so together they are one transposed convolution with a wider kernel. Working
    out that kernel pays only where voxels far outnumber channels.
    """
    convolve, transposed = (
        (F.conv3d, F.conv_transpose3d) if skip.ndim == 5 else (F.conv2d, F.conv_transpose2d)
    )
    on_upsampled, on_skip = convolution.weight.split([upsampling.out_channels, skip.shape[1]], 1)
    kernel = upsampling.weight
    if upsampling.bias is not None:
        # It meets the zero padding at the edges, so it is no constant. A channel of ones carries it.
        kernel = torch.cat([kernel, upsampling.bias.view(-1, *[1] * (skip.ndim - 2)).expand_as(kernel[:1])])
        coarse = F.pad(coarse.movedim(1, -1), (0, 1), value=1).movedim(-1, 1)
    with mixed_precision(skip.device, "fp32"):
        kernel = convolve(kernel, on_upsampled, padding=[length - 1 for length in convolution.kernel_size])
    result = convolve(skip, channels_last(on_skip), convolution.bias, padding=convolution.padding)
    return result.add_(
        transposed(coarse, channels_last(kernel), None, upsampling.stride, convolution.padding)
    )
