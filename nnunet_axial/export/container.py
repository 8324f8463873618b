"""A folder that `docker build` turns into a challenge container."""

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name

from nnunet_axial.brats.editions import edition_named
from nnunet_axial.brats.schemes import values_in
from nnunet_axial.data.descriptions import DATASET_KEY
from nnunet_axial.data.run_folders import CheckpointName, RunFolder
from nnunet_axial.errors import InputError
from nnunet_axial.evaluation.postprocessing import RULES_FILE, stored_rules
from nnunet_axial.export import container_entry
from nnunet_axial.export.container_packages import pinned_requirements, write_wheel
from nnunet_axial.inference.checkpoints import CHECKPOINT_KEY, read_checkpoint
from nnunet_axial.inference.familiarity import training_orientations
from nnunet_axial.inference.models import Model
from nnunet_axial.inference.predictor import Labelling, Predictor
from nnunet_axial.recipes.settings import RECIPES
from nnunet_axial.storage import atomic_write, version_stamp, write_json

STAGING = ".partial"
CHALLENGE_ID = "BraTS-GLI-00000-000"
SHIPPED_PACKAGES = {"torch", "timm", "dynamic_network_architectures", "nnunetv2", "nnunet_axial"}
DOCKERFILE = """\
# PyTorch's wheel brings its CUDA libraries, so the host needs only the driver.
FROM python:{python}-slim
WORKDIR /app
COPY requirements.txt ./
RUN pip install --no-cache-dir -r requirements.txt
COPY {wheel} ./
RUN pip install --no-cache-dir --no-deps {wheel}
COPY entrypoint.py settings.json ./
COPY models models
# The challenge may run it as a user who has no name and no home.
RUN chmod -R a+rX /app
ENV HOME=/tmp USER=challenge
ENTRYPOINT ["python", "/app/entrypoint.py"]
"""


def write_container(
    output: Path,
    models: Sequence[Path | str],
    *,
    folds: Sequence[int | str] = (),
    checkpoint: CheckpointName = "final",
    edition: str | None = None,
    mirroring: bool = True,
    fast: bool = False,
    postprocessing: bool = True,
    allow_unfamiliar: bool = False,
) -> tuple[Predictor, Labelling]:
    """Returns what the container will run. What `predict` would refuse is refused now."""
    if output.exists() and (not output.is_dir() or any(path.name != STAGING for path in output.iterdir())):
        raise InputError(f"{output} already exists and is not an empty folder. Name a new one.")
    predictor = Predictor(
        models, folds=folds, checkpoint=checkpoint, device="cpu", postprocessing=postprocessing
    )
    # Whatever the model's own ids were, a challenge's make it follow BraTS.
    labelling = predictor.labelling(edition, [CHALLENGE_ID])
    if edition:
        values_in(labelling.convention.scheme, edition_named(edition))
    for run, model in zip(predictor.runs, predictor.models, strict=True):
        if model.previous_stage:
            raise InputError(f"{run.path} is a cascade, and a container holds models of one stage only.")
        _refuse_foreign_code(model)

    staged = output / STAGING
    shutil.rmtree(staged, ignore_errors=True)  # from a run that was killed
    staged.mkdir(parents=True)
    try:
        names = [f"models/{number}" for number in range(len(models))]
        for name, run, model in zip(names, predictor.runs, predictor.models, strict=True):
            _copy_description(run, staged / name)
            _copy_weights(model.checkpoints, staged / name)
        options = {
            "folds": [str(fold) for fold in folds],
            "mirroring": mirroring,
            "fast": fast,
            "postprocessing": postprocessing,
            "allow_unfamiliar": allow_unfamiliar,
        }
        write_json(staged / "settings.json", {"models": names, "edition": edition, "predictor": options})
        shutil.copyfile(container_entry.__file__, staged / "entrypoint.py")
        (staged / "requirements.txt").write_text("\n".join(pinned_requirements()) + "\n")
        python = f"{sys.version_info.major}.{sys.version_info.minor}"
        (staged / "Dockerfile").write_text(DOCKERFILE.format(python=python, wheel=write_wheel(staged).name))
        for path in list(staged.iterdir()):
            path.rename(output / path.name)
    finally:
        shutil.rmtree(staged)
    return predictor, labelling


def _refuse_foreign_code(model: Model) -> None:
    """Otherwise the model would fail only inside the container."""
    classes = {type(module) for module in model.networks[0].modules()}
    trainer = read_checkpoint(model.checkpoints[0], mapped=True)["trainer_name"]
    if trainer != "nnUNetTrainer" and trainer not in RECIPES:
        classes.add(recursive_find_trainer_class_by_name(trainer))
    if foreign := sorted(c.__name__ for c in classes if c.__module__.split(".")[0] not in SHIPPED_PACKAGES):
        raise InputError(
            f"{model.checkpoints[0]} needs {', '.join(foreign)}, but the container holds only the code of "
            "nnU-Net and nnunet-axial."
        )


def _copy_weights(checkpoints: Sequence[Path], target: Path) -> None:
    """Without the optimiser's state and the logs. Whichever were chosen become the final ones."""
    for path in checkpoints:
        saved = read_checkpoint(path, mapped=True)
        slim = {
            "network_weights": saved["network_weights"],
            "trainer_name": saved["trainer_name"],
            "init_args": {"configuration": saved["init_args"]["configuration"]},
            "inference_allowed_mirroring_axes": saved.get("inference_allowed_mirroring_axes"),
            CHECKPOINT_KEY: version_stamp(),
        }
        (target / path.parent.name).mkdir(parents=True)
        with atomic_write(target / path.parent.name / "checkpoint_final.pth") as file:
            torch.save(slim, file)


def _copy_description(run: RunFolder, target: Path) -> None:
    """With what `predict` would learn from the rest of the run, and without any case's id."""
    target.mkdir(parents=True)
    notes = version_stamp() | {"orientations": training_orientations(run)}
    write_json(target / "plans.json", {**run.plans, DATASET_KEY: notes})
    write_json(target / "dataset.json", run.description.without_cases())
    if (rules := stored_rules(run)) is not None:
        write_json(target / RULES_FILE, rules)
    if (fingerprint := run.path / "dataset_fingerprint.json").exists():
        shutil.copyfile(fingerprint, target / fingerprint.name)
