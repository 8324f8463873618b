"""Learning curves, from a fold's training logs."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from nnunet_axial.data import logs


@dataclass(frozen=True)
class Epoch:
    number: float
    train_loss: float
    val_loss: float
    pseudo_dice: float
    seconds: float


def read_epochs(fold_folder: Path) -> list[Epoch]:
    """The finished epochs. One that was run again replaces the first try, and all that followed it."""
    epochs: list[Epoch] = []
    for log in sorted(fold_folder.glob("training_log_*.txt"), key=_started):
        for epoch in _finished_epochs(log):
            while epochs and epochs[-1].number >= epoch.number:
                epochs.pop()
            epochs.append(epoch)
    return epochs


def _started(log: Path) -> list[int]:
    """The date in a name has no leading zeros, so the names do not sort as text."""
    return [int(number) for number in re.findall(r"\d+", log.name)]


def _finished_epochs(log: Path) -> list[Epoch]:
    lines = log.read_text(encoding="utf-8", errors="replace").splitlines()
    keys = (logs.EPOCH, logs.TRAIN_LOSS, logs.VAL_LOSS, logs.PSEUDO_DICE, logs.SECONDS)
    epochs = []
    logged: dict[str, float] = {}
    for entry in filter(None, map(logs.parse_line, lines)):
        if entry.key == logs.EPOCH:
            logged = {}
        if not math.isnan(entry.value):
            logged[entry.key] = entry.value
        if entry.key == logs.SECONDS and {logs.EPOCH, logs.SECONDS} <= logged.keys():
            epochs.append(Epoch(*(logged.get(key, math.nan) for key in keys)))
    return epochs
