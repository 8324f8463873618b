"""Speed that is applied to a network from outside: memory layout and precision."""

from typing import Literal, TypeVar

import torch
from torch import Tensor, nn

from nnunet_axial.networks.norm import InstanceNorm

Precision = Literal["auto", "fp32", "bf16", "fp16"]
Network = TypeVar("Network", bound=nn.Module)

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Emulated bfloat16 is slower than float32. Older PyTorch releases cannot tell, and so get float32.
_CPU_FEATURES: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
CPU_HAS_BF16 = bool(_CPU_FEATURES.get("avx512_bf16") or _CPU_FEATURES.get("amx_bf16"))
CPU_HAS_INT8 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith(
    "AVX"
)
CPU_HAS_VNNI = any(map(_CPU_FEATURES.get, ("avx512_vnni", "avx_vnni", "amx_int8")))


def compute_dtype(device: torch.device, precision: Precision, training: bool = True) -> torch.dtype:
    """A model may predict on another device than it trained on, where its precision would be emulated."""
    if precision == "fp32" or (precision != "auto" and training):
        return _DTYPES[precision]
    if device.type == "cpu":
        return torch.bfloat16 if CPU_HAS_BF16 else torch.float32
    if device.type != "cuda":
        return torch.float32
    if precision == "bf16":  # perhaps chosen because float16 overflowed
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    return torch.float16


def mixed_precision(device: torch.device, precision: Precision, training: bool = True) -> torch.autocast:
    dtype = compute_dtype(device, precision, training)
    kind = "cpu" if device.type == "meta" else device.type
    if dtype == torch.float32:
        return torch.autocast(kind, enabled=False)
    return torch.autocast(kind, dtype)


def channels_last(x: Tensor) -> Tensor:
    layout = torch.channels_last_3d if x.ndim == 5 else torch.channels_last
    # With one channel both layouts are contiguous, and only `to` sets the strides that convolutions go by.
    return x.to(memory_format=layout) if x.shape[1] == 1 else x.contiguous(memory_format=layout)


def use_channels_last(network: Network) -> Network:
    """Convert any convolutional network in place. Its state dict keeps its keys and values."""
    for module in list(network.modules()):
        if isinstance(module, nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d | nn.ConvTranspose3d):
            module.weight.data = channels_last(module.weight.data)
        # Not named_children(), which lists a layer only once however often it is used.
        for name, child in module._modules.items():
            is_instance_norm = type(child) in (nn.InstanceNorm2d, nn.InstanceNorm3d)
            if is_instance_norm and child.affine and not child.track_running_stats:  # type: ignore[union-attr]
                setattr(module, name, InstanceNorm(child.weight, child.bias, child.eps))  # type: ignore[union-attr, arg-type]
    return network
