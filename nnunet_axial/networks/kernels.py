"""Which kernels each device gets. All give the same result from the same weights, up to rounding."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor


@dataclass(frozen=True)
class Kernels:
    norm: Literal["columns", "batch", "formula", "library"]
    folds_layers: bool
    """Whether two linear layers run as one: less arithmetic, but in shapes that tensor cores dislike."""
    fuses_attention: bool
    """Whether PyTorch's fused attention serves short lines too."""


CPU = Kernels(norm="columns", folds_layers=True, fuses_attention=False)
ACCELERATOR = Kernels(norm="batch", folds_layers=False, fuses_attention=True)
# The compiler fuses the plain formula with its neighbours. Run eagerly, it would make float32 copies.
COMPILED = Kernels(norm="formula", folds_layers=False, fuses_attention=True)
# Other runtimes have an operator for the norm, and choose their own layout.
EXPORTED = Kernels(norm="library", folds_layers=False, fuses_attention=True)


def kernels_for(x: Tensor) -> Kernels:
    if torch.compiler.is_exporting():
        return EXPORTED
    if torch.compiler.is_compiling():
        return COMPILED
    return CPU if x.is_cpu else ACCELERATOR
