"""Multi-head self-attention within lines of tokens: equations 1-6 of the AABTS-Net paper."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nnunet_axial.networks.kernels import kernels_for

MOST_LINES_PER_KERNEL = 65_535  # the limit of CUDA's fused attention
LONGEST_SHORT_LINE = 128


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    """Equations 4-6 on (lines, heads, length, width). `mask` is added to the scores."""
    # Where plain products beat the fused CPU kernel, whose backward pass is slow. Not in float16, whose
    # scores would overflow.
    shortest = 1 if query.requires_grad else 32
    is_short_bf16 = query.dtype == torch.bfloat16 and shortest <= query.shape[-2] <= LONGEST_SHORT_LINE
    if is_short_bf16 and not kernels_for(query).fuses_attention:
        scores = (query * query.shape[-1] ** -0.5) @ key.contiguous().mT  # eq. 4
        weights = (scores if mask is None else scores + mask).softmax(-1)  # eq. 5
        return weights @ value  # eq. 6
    if (
        query.dtype == torch.bfloat16
        and query.shape[-2] < shortest
        and not kernels_for(query).fuses_attention
    ):
        with torch.autocast("cpu", enabled=False):  # on the shortest lines it is twice as fast in float32
            return attend(query.float(), key.float(), value.float(), mask).to(query.dtype)
    if mask is not None or not query.is_cuda or len(query) <= MOST_LINES_PER_KERNEL:
        return F.scaled_dot_product_attention(query, key, value, mask)
    parts = zip(*(x.split(MOST_LINES_PER_KERNEL) for x in (query, key, value)), strict=True)
    return torch.cat([attend(*part) for part in parts])


class SelfAttention(nn.Module):
    """Attends along the second last axis of (..., length, channels)."""

    def __init__(self, channels: int, heads: int, head_width: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(channels, heads * head_width, bias=False)  # eq. 1
        self.key = nn.Linear(channels, heads * head_width, bias=False)  # eq. 2
        self.value = nn.Linear(channels, heads * head_width, bias=False)  # eq. 3
        self.output = nn.Linear(heads * head_width, channels)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        lines = x.contiguous().flatten(0, -3)
        query, key, value = (
            project(lines).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        mixed = attend(query, key, value, None if mask is None else mask.to(query.dtype))
        return self.output(mixed.transpose(1, 2).flatten(2)).view(x.shape)

    def silence(self) -> None:
        for parameter in self.output.parameters():
            nn.init.zeros_(parameter)
