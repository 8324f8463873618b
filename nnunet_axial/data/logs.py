"""The lines that nnU-Net's trainer logs."""

import math
import re
from dataclasses import dataclass
from statistics import fmean

STAMP = r"[\d-]+ [\d:.]+: "
EPOCH, SECONDS, PSEUDO_DICE, FINAL_DICE = "Epoch", "Epoch time:", "Pseudo dice", "Mean Validation Dice:"
TRAIN_LOSS, VAL_LOSS = "train_loss", "val_loss"

_KEYS = (SECONDS, EPOCH, TRAIN_LOSS, VAL_LOSS, PSEUDO_DICE, FINAL_DICE)
_LINE = re.compile(rf"{STAMP}({'|'.join(_KEYS)}) (.*)")
_NUMBER = re.compile(r"(?<![\w.])-?\d+\.?\d*(?:e[-+]?\d+)?")  # not the 32 of np.float32(0.5)


@dataclass(frozen=True)
class Entry:
    key: str
    value: float  # the mean of the line's numbers; NaN if it has none


def parse_line(line: str) -> Entry | None:
    if not (found := _LINE.match(line)):
        return None
    numbers = [float(number) for number in _NUMBER.findall(found[2])]
    return Entry(found[1], fmean(numbers) if numbers else math.nan)
