"""Timing each part of a run with the real trainer, in a process of its own and in a scratch folder."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import torch

from nnunet_axial.errors import InputError
from nnunet_axial.inference.models import Logits
from nnunet_axial.inference.tiling import tiles_in
from nnunet_axial.storage import read_json, write_json
from nnunet_axial.training import trainers
from nnunet_axial.training.local import environment_for
from nnunet_axial.training.preparation import PYTHON
from nnunet_axial.training.validation import Validation

WARM_UP_SECONDS = 2
SAMPLED_CASES = 50
LOG_LINES_SHOWN = 10


@dataclass(frozen=True)
class Trial:
    trainer: str
    plans: Mapping[str, Any]
    configuration: str
    fold: int | str
    dataset_json: Mapping[str, Any]
    device: str
    seconds: float  # for which to time the steps


@dataclass(frozen=True)
class Timings:
    """In seconds."""

    start: float  # of the process, up to a step at full speed
    step: float
    validation_step: float
    checkpoint: float
    plot: float
    final_validation: float


def time_trial(trial: Trial) -> Timings:
    results = Path(os.environ["nnUNet_results"])  # on whose disk the checkpoints will be written
    results.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".timing-", dir=results) as scratch:
        write_json(Path(scratch, "trial.json"), asdict(trial))
        ended = subprocess.run(
            [*PYTHON, "-m", __name__, scratch],
            env=environment_for(torch.device(trial.device)) | {"nnUNet_results": scratch},
            capture_output=True,
            text=True,
            errors="replace",
        )
        if ended.returncode:
            last_lines = "\n".join(ended.stderr.splitlines()[-LOG_LINES_SHOWN:])
            raise InputError(
                f"The timing of {trial.configuration} ended with status {ended.returncode}:\n{last_lines}"
            )
        return Timings(**read_json(Path(scratch, "timings.json")))


def _measure(trial: Trial) -> Timings:
    device = torch.device(torch.device(trial.device).type)
    torch.backends.cudnn.benchmark = True  # as nnUNetv2_train sets it
    kind = getattr(trainers, trial.trainer)
    trainer = kind(dict(trial.plans), trial.configuration, trial.fold, dict(trial.dataset_json), device)

    def seconds_of(work: Callable[[], object], least_seconds: float = 0, fewest_calls: int = 1) -> float:
        started, calls = time.perf_counter(), 0
        while calls < fewest_calls or time.perf_counter() - started < least_seconds:
            work()
            calls += 1
        torch.ones((), device=device).item()  # waits for the device
        return (time.perf_counter() - started) / calls

    def step() -> None:
        trainer.train_step(next(trainer.dataloader_train))

    @torch.no_grad()
    def validation_step() -> None:
        trainer.validation_step(next(trainer.dataloader_val))

    with trainer.resources:
        trainer.on_train_start()
        trainer.on_train_epoch_start()
        step()
        start = time.time() - psutil.Process().create_time()
        seconds_of(step, WARM_UP_SECONDS)  # also uses up the loaders' head start
        each_step = seconds_of(step, trial.seconds, fewest_calls=3)
        trainer.network.eval()
        start += seconds_of(validation_step)
        each_validation_step = seconds_of(validation_step, trial.seconds / 10)
        checkpoint = seconds_of(lambda: trainer.save_checkpoint(str(trainer.fold_folder / "timed.pth")))
        plot = seconds_of(lambda: trainer.logger.plot_progress_png(trainer.output_folder))
    final = 0.0 if trial.fold == "all" else _final_validation_seconds(trainer, seconds_of)
    return Timings(start, each_step, each_validation_step, checkpoint, plot, final)


def _final_validation_seconds(trainer: Any, seconds_of: Callable[[Callable[[], object]], float]) -> float:
    """From one tile's passes and one case's files, since a whole case may take minutes."""
    case_ids = trainer.do_split()[1]
    validation = trainer.validation_of(case_ids, save_probabilities=False)
    model, patch = validation.model, trainer.configuration_manager.patch_size
    tile = torch.randn(trainer.num_input_channels, *(1, *patch)[-3:])
    start = seconds_of(lambda: model.predict_logits(tile, mirroring=model.device.type != "cpu"))
    each_tile = seconds_of(lambda: model.predict_logits(tile))
    each_case = seconds_of(lambda: _write_blank(validation, case_ids[0]))
    shapes = [validation.cases.load_case(case)[0].shape[1:] for case in case_ids[:SAMPLED_CASES]]
    tiles = sum(len(tiles_in(shape, patch)) for shape in shapes) / len(shapes)
    return start + len(case_ids) * (tiles * each_tile + each_case)


def _write_blank(validation: Validation, case_id: str) -> None:
    loaded, outputs = validation.read(case_id), validation.model.labels.num_segmentation_heads
    blank = torch.zeros(outputs, *loaded.data.shape[1:], device=validation.model.device)
    validation.write(case_id, Logits(blank, loaded.properties))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    timings = _measure(Trial(**read_json(folder / "trial.json")))
    write_json(folder / "timings.json", asdict(timings))
