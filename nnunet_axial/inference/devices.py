"""Choosing a device, and preparing it for large tensors."""

import ctypes
import os
import platform
import re
import shutil
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from nnunet_axial.errors import InputError

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
NVIDIA_VENDOR, DISPLAY_CLASS = "0x10de", "0x03"
# PyTorch's allocator has an error of its own, but cuDNN, cuBLAS, the driver and Metal only have words.
OUT_OF_MEMORY_WORDS = (
    "out of memory",
    "alloc_failed",
    "allocation_failed",
    "cudnn_status_not_initialized",
    "cublas_status_not_initialized",
    "unable to find an engine",
    "unable to find a valid cudnn algorithm",
)


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """The device named, or else the best one present. A card that cannot be used is refused."""
    kind, _, index = str(name or "").partition(":")
    if kind == "cpu" and not index:
        return torch.device("cpu")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        has_cuda = torch.cuda.is_available()
    if not has_cuda and kind in ("", "cuda") and (card := nvidia_card()):
        raise _unusable(card, str(caught[0].message) if caught else "It finds no driver that fits.")
    present = {"cuda": has_cuda, "mps": torch.backends.mps.is_available(), "cpu": True}
    kinds = [each for each, is_present in present.items() if is_present]
    kind = kind or kinds[0]
    if kind not in kinds or (index and not (index.isdigit() and int(index) < torch.cuda.device_count())):
        raise InputError(f"There is no device {name} here. Choose from: {', '.join(kinds)}.")
    device = torch.device(kind, int(index)) if index else torch.device(kind)
    if kind == "cuda":
        _check_architecture(device)
    return device


def nvidia_card() -> str | None:
    """One that is installed and not hidden on purpose, whether or not PyTorch can use it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    if program := shutil.which("nvidia-smi"):
        query = [program, "--query-gpu=name,driver_version", "--format=csv,noheader"]
        with suppress(OSError, subprocess.SubprocessError):
            cards = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout
            return cards.splitlines()[0].replace(", ", " with driver ") if cards.strip() else None
    for slot in Path("/sys/bus/pci/devices").glob("*"):  # without a driver, only the bus knows of it
        with suppress(OSError):
            vendor, kind = ((slot / name).read_text() for name in ("vendor", "class"))
            if vendor.startswith(NVIDIA_VENDOR) and kind.startswith(DISPLAY_CLASS):
                return "an NVIDIA card"
    return None


def _check_architecture(device: torch.device) -> None:
    """By the list of what was compiled, since a trial would take memory on a card that another run needs."""
    major, minor = torch.cuda.get_device_capability(device)
    built = [int(found[0]) for name in torch.cuda.get_arch_list() if (found := re.search(r"\d+", name))]
    if torch.version.cuda and built and 10 * major + minor < min(built):
        cause = f"Its compute capability is {major}.{minor}, and this build needs {min(built) / 10}."
        raise _unusable(torch.cuda.get_device_name(device), cause)


def _unusable(card: str, cause: str) -> InputError:
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    return InputError(
        f"This machine has {card}, which PyTorch {torch.__version__}, built {build}, cannot use. {cause} "
        "Update the driver, or install the build that fits it from https://pytorch.org/get-started/locally. "
        "To work on the CPU, which is far slower, pass --device cpu."
    )


def is_out_of_memory(error: RuntimeError) -> bool:
    text = str(error).lower()
    return isinstance(error, torch.OutOfMemoryError) or any(words in text for words in OUT_OF_MEMORY_WORDS)


def free_bytes(device: torch.device) -> int:
    """On a CUDA card, with what this process holds but does not use."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


@contextmanager
def tuned_convolutions() -> Iterator[None]:
    """Have cuDNN time its algorithms once for each shape, as nnU-Net does."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


def reuse_freed_memory() -> None:
    """Have glibc keep this process's freed blocks. Otherwise every large tensor is paged in afresh."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
