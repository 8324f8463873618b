"""`--budget`: the settings with which a run takes a given time."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from nnunetv2.experiment_planning.experiment_planners.network_topology import get_pool_and_conv_props

from nnunet_axial.errors import InputError
from nnunet_axial.recipes.choices import Choice, as_options
from nnunet_axial.recipes.plans import SMALLEST_MAP, Configuration, entries_for, resolve
from nnunet_axial.recipes.variants import variant_named
from nnunet_axial.training.stopwatch import Timings, Trial, time_trial

Settings = dict[str, Any]

UNIT_SECONDS = {"d": 86_400, "h": 3_600, "m": 60, "s": 1}
LONGEST_DAYS = 365
TIMED_SHARE, SHORTEST_TIMING, LONGEST_TIMING = 0.02, 8, 60  # of the budget, and in seconds
FEWEST_STEPS = 100
LARGEST_MISFIT = 0.1  # of the budget
USUAL_EPOCHS, LONGEST_EPOCH, SHORTEST_EPOCH = 20, 250, 25  # the last two in steps
STEPS_A_VALIDATION_STEP = 25
NARROW = 16
SMALL_BATCH = {3: 2, 2: 16}  # by the number of axes
SMALL_PATCH_VOXELS = 70**3  # a patch up to this size is not cut down


@dataclass(frozen=True)
class Budget:
    seconds: float  # for each fold of each run
    device: str
    report: Callable[[str], None]

    def fit(
        self, choice: Choice, plans: Mapping[str, Any], fold: int | str, dataset_json: Mapping
    ) -> Settings:
        """Times the choice on its preprocessed data."""
        base_name = choice.base_among(plans["configurations"])
        base = resolve(plans, base_name)

        def time_with(settings: Settings) -> Timings:
            self.report(f"Timing {choice.name} on {self.device} {as_options(settings)}".strip())
            recipe = choice.with_settings(settings).recipe
            own = {choice.name: {"inherits_from": base_name, **entries_for(recipe, base)}}
            tried = {**plans, "configurations": plans["configurations"] | own}
            seconds = min(max(self.seconds * TIMED_SHARE, SHORTEST_TIMING), LONGEST_TIMING)
            return time_trial(
                Trial(recipe.trainer, tried, choice.name, fold, dataset_json, self.device, seconds)
            )

        picked = pick_settings(choice, base, self.seconds, time_with)
        self.report(f"The budget gives {choice.name}: {as_options(picked)}")
        return picked


@dataclass(frozen=True)
class Size:
    """Of the network, batch and patch. It is worth taking if the budget pays for `fewest_steps` of it."""

    settings: Settings
    fewest_steps: int


def parse_budget(budget: str | timedelta) -> float:
    """Seconds, from such as 90s, 30m, 1.5h or 1h30m."""
    if isinstance(budget, timedelta):
        seconds = budget.total_seconds()
    else:
        part = r"(\d+(?:\.\d+)?) ?([dhms]) ?"
        if not re.fullmatch(f"({part})+", str(budget).lower()):
            raise InputError(
                f"--budget takes a time with its unit, such as 30m, 2h or 1h30m, not {budget!r}."
            )
        seconds = sum(float(count) * UNIT_SECONDS[unit] for count, unit in re.findall(part, budget.lower()))
    if not 0 < seconds <= LONGEST_DAYS * UNIT_SECONDS["d"]:
        raise InputError(f"--budget must be above 0, and at most {LONGEST_DAYS}d.")
    return seconds


def check_can_be_timed(choice: Choice, base: Configuration) -> None:
    if {"epochs", "steps_per_epoch"} <= choice.stated.keys():
        raise InputError("--budget chooses a run's length. Leave out epochs or steps_per_epoch.")
    if base.get("previous_stage"):
        raise InputError("--budget cannot time a cascade, which has no input before its first stage has run.")


def pick_settings(
    choice: Choice, base: Configuration, seconds: float, time_with: Callable[[Settings], Timings]
) -> Settings:
    """The largest size that still gets its steps, and the length that then fills the time."""
    sizes, place = _sizes(choice, base)

    def fitted(size: Size) -> Settings:
        return size.settings | _length(choice, time_with(size.settings), seconds)

    def steps_of(settings: Settings) -> int:
        return settings["epochs"] * settings["steps_per_epoch"]

    picked = fitted(sizes[place])
    if steps_of(picked) < sizes[place].fewest_steps:
        while place > 0 and steps_of(picked) < sizes[place].fewest_steps:
            place -= 1
            picked = fitted(sizes[place])
    else:
        # A larger size is no faster, so one that needs more steps than these need not be timed.
        for size in sizes[place + 1 :]:
            if steps_of(picked) < size.fewest_steps or steps_of(larger := fitted(size)) < size.fewest_steps:
                break
            picked = larger
    if steps_of(picked) < FEWEST_STEPS:
        raise InputError(
            f"Here the budget leaves {choice.name} {steps_of(picked)} steps after its start and its "
            f"validation, and it learns nothing in under {FEWEST_STEPS}. Give it more time."
        )
    return {key: value for key, value in picked.items() if key not in choice.stated}


def _sizes(choice: Choice, base: Configuration) -> tuple[list[Size], int]:
    """From the smallest, and which of them to time first. Each differs in what the user left free."""
    if not variant_named(choice.variant).is_resizable or choice.stated.get("start_from"):
        return [Size({}, 0)], 0
    patch, cut = base["patch_size"], _smaller_patches(base)
    batch = min(SMALL_BATCH[len(patch)], base["batch_size"])
    ladder = [
        (NARROW // 2, batch, [patch, *cut][-1], 0),
        *((NARROW, batch, smaller, 600) for smaller in reversed(cut)),
        (NARROW, batch, patch, 1_500 if cut else 600),
        (24, batch, patch, 4_000),
        (32, batch, patch, 6_000),
        (32, base["batch_size"], patch, 25_000),
    ]
    sizes: list[Size] = []
    for width, batch_size, patch_size, fewest_steps in ladder:
        settings = {"width": width, "batch_size": batch_size, "patch_size": tuple(patch_size)}
        free = {key: value for key, value in settings.items() if key not in choice.stated}
        if all(free != size.settings for size in sizes):
            sizes.append(Size(free, fewest_steps))
    return sizes, min(1, len(sizes) - 1)


def _smaller_patches(base: Configuration) -> list[list[int]]:
    """Each with about half the voxels of the one before."""
    patches, scale = [base["patch_size"]], 1.0
    while math.prod(patches[-1]) > SMALL_PATCH_VOXELS:
        scale *= 0.5 ** (1 / len(patches[-1]))
        wanted = [max(1, round(length * scale)) for length in base["patch_size"]]
        *_, steps = get_pool_and_conv_props(base["spacing"], wanted, SMALLEST_MAP, 99)
        nearest = [max(step, round(length / step) * step) for length, step in zip(wanted, steps, strict=True)]
        *_, fitting, _ = get_pool_and_conv_props(base["spacing"], nearest, SMALLEST_MAP, 99)
        if math.prod(fitting) < math.prod(patches[-1]):
            patches.append([int(length) for length in fitting])
    return patches[1:]


def _length(choice: Choice, timings: Timings, seconds: float) -> Settings:
    stated: Mapping[str, Any] = {key: getattr(choice.recipe, key) for key in choice.stated}
    spare = _seconds_for_epochs(timings, seconds, choice.recipe.checkpoint_minutes)
    epoch_steps = stated.get("steps_per_epoch") or _rough_epoch(spare / timings.step, stated.get("epochs"))
    validation_steps = stated.get("validation_steps") or math.ceil(epoch_steps / STEPS_A_VALIDATION_STEP) or 1
    # Most epochs are the best yet, and so are saved.
    epoch_end = validation_steps * timings.validation_step + timings.checkpoint
    epoch_seconds = epoch_steps * timings.step + epoch_end
    epochs = stated.get("epochs") or round(spare / epoch_seconds)
    if not stated.get("steps_per_epoch"):
        epoch_steps = max(0, round((spare / max(1, epochs) - epoch_end) / timings.step))
    elif epochs and abs(epochs * epoch_seconds - spare) > LARGEST_MISFIT * seconds:
        raise InputError(f"Epochs of {epoch_steps} steps are too long to fill the budget. Give fewer steps.")
    return {"epochs": epochs, "steps_per_epoch": epoch_steps, "validation_steps": validation_steps}


def _seconds_for_epochs(timings: Timings, seconds: float, checkpoint_minutes: float) -> float:
    between_saves = max(60 * checkpoint_minutes, SHORTEST_EPOCH * timings.step)
    saving = (seconds / between_saves + 1) * (timings.checkpoint + timings.plot)
    return max(0, seconds - timings.start - saving - timings.final_validation)


def _rough_epoch(steps: float, epochs: int | None) -> float:
    return steps / epochs if epochs else min(max(steps / USUAL_EPOCHS, SHORTEST_EPOCH), LONGEST_EPOCH)
