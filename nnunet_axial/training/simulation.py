"""Running PyTorch code on tensors that have shapes but no data, and counting what it would do.

These are counts, not speed. They need no GPU and no memory.
"""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
WITHOUT_TRAFFIC = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view)


@dataclass
class Counts:
    moved_bytes: int = 0  # read and written by every operator
    live_bytes: int = 0
    peak_bytes: int = 0

    def restart(self) -> None:
        """What is alive stays counted."""
        self.moved_bytes, self.peak_bytes = 0, self.live_bytes


class _Counter(TorchDispatchMode):
    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self.counts, self.storages = counts, set[int]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        inputs, outputs = (_tensors_in(each) for each in ((args, kwargs), result))
        if outputs and not func.is_view and func.overloadpacket not in WITHOUT_TRAFFIC:
            self.counts.moved_bytes += sum(map(_bytes_of, inputs + outputs))
        for tensor in outputs:
            self._track(tensor.untyped_storage())
        return result

    def _track(self, storage: torch.UntypedStorage) -> None:
        if id(storage) in self.storages:
            return
        self.storages.add(id(storage))
        self.counts.live_bytes += storage.nbytes()
        self.counts.peak_bytes = max(self.counts.peak_bytes, self.counts.live_bytes)
        weakref.finalize(storage, self._release, id(storage), storage.nbytes())

    def _release(self, key: int, size: int) -> None:
        self.storages.discard(key)
        self.counts.live_bytes -= size


def _tensors_in(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _bytes_of(tensor: Tensor) -> int:
    """A broadcast value is read once."""
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


@contextmanager
def simulated(*, on_accelerator: bool) -> Iterator[Counts]:
    """Tensors that are made in this block are fake.

    A backward pass on fake CUDA tensors needs a driver, so they lie on the CPU and only get a GPU's kernels.
    """
    counts = Counts()
    with ExitStack() as stack:
        if on_accelerator:
            stack.enter_context(mock.patch.object(FakeTensor, "is_cpu", False, create=True))
            # A GPU has one kernel for each norm. The CPU has none for the first.
            stack.enter_context(mock.patch.object(torch.nn.functional, "rms_norm", torch.layer_norm))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        stack.enter_context(_Counter(counts))
        yield counts
