"""Checks of an installation. Their text names no path and no case, so it can go into a bug report."""

import os
import platform
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import get_args

import joblib
import torch
from packaging.requirements import Requirement

from nnunet_axial import __version__
from nnunet_axial.analysis.trials import agreement_with_cpu, race_against_stock
from nnunet_axial.errors import InputError
from nnunet_axial.folders import Root
from nnunet_axial.inference.devices import choose_device, free_bytes, is_out_of_memory
from nnunet_axial.recipes.settings import RECIPES
from nnunet_axial.training.preparation import PYTHON

SHOWN_PACKAGES = ("nnunetv2", "torch", "numpy", "batchgeneratorsv2")
FIND_TRAINERS = (
    "import sys; from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name as find; "
    "[find(name) for name in sys.argv[1:]]"
)
BYTES_FOR_FULL_RACE = 10 * 2**30


@dataclass(frozen=True)
class Check:
    subject: str
    passed: bool
    text: str


def check_installation(device: str | None = None) -> Iterator[Check]:
    # In a new Python, as nnUNetv2_train starts. It takes seconds, so the other checks run meanwhile.
    environment = {key: value for key, value in os.environ.items() if key != "nnUNet_extTrainer"}
    command = [*PYTHON, "-c", FIND_TRAINERS, *RECIPES]
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as search:
        yield _versions()
        yield from map(_folder, get_args(Root))
        chosen = None
        try:
            chosen = choose_device(device)
            yield Check("Device", True, _describe(chosen))
            yield _computation(chosen)
        except (InputError, RuntimeError) as error:
            chosen = None
            yield Check("Device", False, str(error))
        yield _trainers(search)
    if chosen and chosen.type == "cuda":
        yield from _races(chosen)


def _versions() -> Check:
    listed = ", ".join(f"{name} {metadata.version(name)}" for name in SHOWN_PACKAGES)
    text = (
        f"nnunet-axial {__version__}, {listed}; Python {platform.python_version()} on {platform.platform()}"
    )
    unmet = []
    for needed in map(Requirement, metadata.requires("nnunet-axial") or ()):
        try:
            is_met = needed.marker or needed.specifier.contains(
                metadata.version(needed.name), prereleases=True
            )
        except metadata.PackageNotFoundError:
            is_met = False
        unmet += [] if is_met else [str(needed)]
    return Check("Versions", not unmet, text + (f". Install {', '.join(unmet)}" if unmet else ""))


def _folder(root: Root) -> Check:
    if not os.environ.get(root):
        return Check(root, False, f"not set. Run: export {root}=/path/to/{root}")
    folder = Path(os.environ[root]).absolute()
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    is_writable = nearest.is_dir() and os.access(nearest, os.W_OK)
    if not is_writable and not (root == "nnUNet_raw" and folder.is_dir()):
        return Check(root, False, "names no folder that you can write to")
    state = f"{len(list(folder.glob('Dataset*')))} dataset(s)" if folder.is_dir() else "not made yet"
    return Check(root, True, f"{state}, {shutil.disk_usage(nearest).free / 1e9:.0f} GB free")


def _describe(device: torch.device) -> str:
    cores = f"{joblib.cpu_count()} core(s), {torch.backends.cpu.get_cpu_capability()}"
    if device.type != "cuda":
        return f"{device}; {cores}"
    card = torch.cuda.get_device_properties(device)
    return (
        f"{card.name}, {card.total_memory / 2**30:.0f} GiB, compute capability {card.major}.{card.minor}, "
        f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}; {cores}"
    )


def _computation(device: torch.device) -> Check:
    found = agreement_with_cpu(device)
    text = (
        f"against float32 on the CPU, the loss is off by {found.loss_error:.2%}, the gradients have a cosine "
        f"of {found.gradient_cosine:.4f}, and probabilities are off by {found.probability_error:.4f}"
    )
    return Check("Step and prediction", found.is_close, text)


def _trainers(search: subprocess.Popen) -> Check:
    search.communicate()
    if not search.returncode:
        return Check("Trainers", True, f"nnU-Net finds {', '.join(RECIPES)}")
    remedy = "Install with pip into this environment, or call nnunet_axial.register() first"
    return Check("Trainers", False, f"nnU-Net does not find ours. {remedy}")


def _races(device: torch.device) -> Iterator[Check]:
    try:
        races = race_against_stock(device, 128 if free_bytes(device) > BYTES_FOR_FULL_RACE else 64)
    except (InputError, RuntimeError) as error:
        is_full = isinstance(error, InputError) or is_out_of_memory(error)
        yield Check("Speed", is_full, "not timed, because the card is too full" if is_full else str(error))
        return
    for race in races:
        times = f"nnU-Net {1000 * race.stock_seconds:.0f} ms, AABTS-Net {1000 * race.our_seconds:.0f} ms"
        yield Check("Speed", True, f"{race.work}: {times} ({race.stock_seconds / race.our_seconds:.2f}x)")
