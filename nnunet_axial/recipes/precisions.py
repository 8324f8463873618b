"""The number types that a prediction can be asked to use."""

from typing import Literal

# half: the device's 16-bit type, if it has one. auto: that, but int8 where `--fast` can use it.
PredictionPrecision = Literal["auto", "int8", "half", "fp32"]
