"""Running a study as a Slurm job array. A job that is pre-empted or runs out of time goes on by itself."""

import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import submitit

from nnunet_axial.errors import InputError
from nnunet_axial.training.runs import Run

MOST_REQUEUES = 100
GPU_COUNTS = ("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket")
DEFAULT_OPTIONS = {"time": "1-00:00:00", "cpus-per-task": "8", "mem": "32G"}


class TrainingJob(submitit.helpers.Checkpointable):
    """submitit requeues it with the same arguments, which always include --c."""

    def __call__(self, arguments: list[str]) -> None:
        from nnunetv2.run.run_training import run_training_entry

        sys.argv = ["nnUNetv2_train", *arguments]
        run_training_entry()


def check_slurm(options: Mapping[str, str]) -> None:
    if not re.fullmatch(r"[1-9][0-9]*", cores := str(options.get("cpus-per-task", 1))):
        raise InputError(f"--slurm-option cpus-per-task takes a number of cores, not {cores!r}.")
    # Each becomes a line of a shell script.
    for text in (*options, *map(str, options.values())):
        if not text.isprintable():
            raise InputError(
                f"Slurm cannot take {text!r}, which holds a line break or another control character."
            )
    if not shutil.which("sbatch"):
        raise InputError("--slurm needs Slurm's sbatch, which is not on the PATH.")


def sbatch_options(options: Mapping[str, str], device: str) -> dict[str, object]:
    names_gpus = "gpu" in options.get("gres", "") or any(key in GPU_COUNTS for key in options)
    sbatch: dict[str, object] = {**DEFAULT_OPTIONS, "requeue": True, **options}
    if device.startswith("cuda") and not names_gpus:
        sbatch["gres"] = ",".join(filter(None, ["gpu:1", options.get("gres")]))
    if any(key.startswith("mem-per-") for key in options):
        del sbatch["mem"]
    if "cpus-per-gpu" in options:
        del sbatch["cpus-per-task"]
    return sbatch


def submit_to_slurm(
    runs: Sequence[Run], device: str, options: Mapping[str, str], logs: Path, probabilities: bool = False
) -> list[str]:
    """`options` are sbatch's, without their dashes. Returns each run's job id."""
    if not str(logs).isprintable():
        raise InputError(f"Slurm cannot take the path {str(logs)!r}, which holds a control character.")
    sbatch = sbatch_options(options, device)
    executor = submitit.SlurmExecutor(logs, max_num_timeout=MOST_REQUEUES)
    threads = "export nnUNet_n_proc_DA=${nnUNet_n_proc_DA:-$(nproc)}"
    executor.update_parameters(
        job_name="nnunet-axial", additional_parameters=sbatch, setup=[threads] if device == "cuda" else []
    )
    try:
        jobs = executor.map_array(TrainingJob(), [run.arguments(device, probabilities) for run in runs])
    except submitit.core.utils.FailedJobError as error:
        raise InputError(f"Slurm refused the jobs: {error} Set its options with --slurm-option.") from error
    return [job.job_id for job in jobs]
