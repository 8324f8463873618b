"""Running a study on this machine: each device takes one run at a time, through nnUNetv2_train."""

import math
import os
import re
import subprocess
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from queue import SimpleQueue
from threading import Lock

import torch
from rich.progress import Progress

from nnunet_axial.data import logs
from nnunet_axial.inference.devices import choose_device
from nnunet_axial.stopping import exit_on_sigterm
from nnunet_axial.terminal import console, progress_bars
from nnunet_axial.training.preparation import PYTHON
from nnunet_axial.training.runs import Run

TRAIN = [*PYTHON, "-u", "-c", "from nnunetv2.run.run_training import run_training_entry as run; run()"]
OWN_LINE = re.compile(rf"{logs.STAMP}|#{{20}}")  # the trainer's log, or the frame around its citation


def local_devices(name: str | None) -> list[torch.device]:
    """`cuda` means every visible GPU."""
    device = choose_device(name)
    if device.type == "cuda" and device.index is None:
        return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [device]


def environment_for(device: torch.device) -> dict[str, str]:
    """nnU-Net always trains on the first GPU that it can see."""
    if device.type != "cuda":
        return dict(os.environ)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return os.environ | {
        "CUDA_VISIBLE_DEVICES": visible.split(",")[device.index] if visible else str(device.index)
    }


def run_locally(
    runs: Sequence[Run],
    devices: Sequence[torch.device],
    probabilities: bool = False,
    report: Callable[[str], None] = console.print,
) -> list[str]:
    """Returns a message for each run that failed. The others still finish."""
    idle: SimpleQueue[torch.device] = SimpleQueue()
    for device in devices:
        idle.put(device)
    started: list[subprocess.Popen] = []
    starting, is_stopping = Lock(), False

    def train(run: Run) -> str | None:
        device = idle.get()
        try:
            with starting:
                if is_stopping:
                    return None
                process = _start(run, device, probabilities)
                started.append(process)
            report(f"{run.title}: training on {device}")
            with process:
                last_lines = _follow(run, process, bars, report)
            if process.returncode:
                return f"{run.title} ended with status {process.returncode}:\n{last_lines}"
            return None
        finally:
            idle.put(device)

    with exit_on_sigterm(), progress_bars() as bars, ThreadPoolExecutor(len(devices)) as threads:
        try:
            return [failure for failure in threads.map(train, runs) if failure]
        finally:
            with starting:
                is_stopping = True
            for process in started:
                process.terminate()


def _start(run: Run, device: torch.device, probabilities: bool) -> subprocess.Popen:
    return subprocess.Popen(
        [*TRAIN, *run.arguments(device.type, probabilities)],
        env=environment_for(device),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )


def _follow(run: Run, process: subprocess.Popen, bars: Progress, report: Callable[[str], None]) -> str:
    """Turn the trainer's log into progress. Returns what it printed after its last log line."""
    bar = bars.add_task(run.title, total=run.epochs)
    other_lines: deque[str] = deque(maxlen=25)
    epoch, dice = 0, math.nan
    for line in process.stdout or ():
        other_lines.append(line)
        if OWN_LINE.match(line):
            other_lines.clear()
        match logs.parse_line(line):
            case logs.Entry(logs.EPOCH, number):
                epoch = int(number) + 1
            case logs.Entry(logs.PSEUDO_DICE, mean):
                dice = mean
            case logs.Entry(logs.SECONDS, seconds):
                left = timedelta(seconds=round(seconds * (run.epochs - epoch)))
                bars.update(bar, completed=epoch)
                report(f"{run.title}: epoch {epoch}/{run.epochs}, pseudo Dice {dice:.3f}, {left} left")
            case logs.Entry(logs.FINAL_DICE, mean):
                report(f"{run.title}: finished, mean validation Dice {mean:.3f}")
    bars.remove_task(bar)
    return "".join(other_lines).strip()
