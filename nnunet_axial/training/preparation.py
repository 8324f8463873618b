"""Having nnU-Net plan and preprocess a dataset, where it has not yet."""

import os
import subprocess
import sys
from pathlib import Path

import joblib

from nnunet_axial.data.descriptions import read_description
from nnunet_axial.data.formats import Formats
from nnunet_axial.data.headers import check_spacing, is_sheared
from nnunet_axial.data.nifti import read_header
from nnunet_axial.data.parallel import map_cases
from nnunet_axial.data.schemes import read_scheme
from nnunet_axial.data.sources import NIFTI_ENDING, stem_of
from nnunet_axial.errors import InputError, refuse_faults
from nnunet_axial.folders import dataset_number, datasets_numbered, nnunet_folder
from nnunet_axial.recipes.plans import resolve
from nnunet_axial.storage import read_json
from nnunet_axial.terminal import console

MOST_PROCESSES = 8
LOG_LINES_SHOWN = 3
# Without -P it would import from the working folder, where a user's script may have a library's name.
PYTHON = (sys.executable, "-P")


def ensure_planned(dataset: int | str, plans_name: str) -> Path:
    """The plans file. `dataset` is a number or a name."""
    number = dataset_number(dataset)
    found = datasets_numbered("nnUNet_preprocessed", number) or datasets_numbered("nnUNet_raw", number)
    if len(found) != 1:
        names = " and ".join(path.name for path in found) or "none: run `nnunet-axial convert` first"
        raise InputError(f"One dataset must have the number {number}, but there are {names}.")
    plans_path = nnunet_folder("nnUNet_preprocessed") / found[0].name / f"{plans_name}.json"
    if not plans_path.exists():
        if plans_name != "nnUNetPlans":
            raise InputError(f"There is no {plans_path}. Make it with nnUNetv2_plan_experiment.")
        _check_raw_headers(nnunet_folder("nnUNet_raw") / found[0].name)
        console.print(f"Planning {found[0].name}")
        _call_nnunet(plans_path.parent, "plan_and_preprocess_entry", "--no_pp", "-npfp", _processes())
    return plans_path


def case_ids_of(preprocessed: Path) -> list[str]:
    """From the raw dataset; on a machine that has only the preprocessed one, from its references."""
    description = read_description(preprocessed / "dataset.json")
    if listed := description.listed_cases():
        return list(listed)
    raw = Path(os.environ.get("nnUNet_raw", preprocessed)) / preprocessed.name / "labelsTr"
    folder = raw if raw.is_dir() else preprocessed / "gt_segmentations"
    ending = description.file_ending
    if case_ids := sorted(path.name.removesuffix(ending) for path in folder.glob(f"[!.]*{ending}")):
        return case_ids
    raise InputError(f"{folder} holds no {ending} label file to train on.")


def ensure_preprocessed(plans_path: Path, configuration: str) -> None:
    folder = plans_path.parent
    data = folder / resolve(read_json(plans_path), configuration)["data_identifier"]
    ending = read_json(folder / "dataset.json")["file_ending"]
    unfinished = data.with_name(f"{data.name}.unfinished")
    # nnU-Net writes a case's .pkl after its arrays, and the references after all cases.
    needed = [(data / f"{c}.pkl", folder / "gt_segmentations" / f"{c}{ending}") for c in case_ids_of(folder)]
    if unfinished.exists() or not all(path.exists() for paths in needed for path in paths):
        console.print(f"Preprocessing {folder.name} for {configuration}")
        unfinished.touch()
        options = ["-plans_name", plans_path.stem, "-c", configuration, "-np", _processes()]
        _call_nnunet(folder, "preprocess_entry", *options)
        unfinished.unlink()


def _raw_scans(raw: Path) -> list[Path]:
    listed = read_description(raw / "dataset.json").listed_cases()
    return [path for case in listed.values() for path in case.images] or sorted(raw.glob("imagesTr/[!.]*"))


def _check_raw_headers(raw: Path) -> None:
    """nnU-Net would plan and train on whichever of two voxel sizes its reader believes."""
    description = read_description(raw / "dataset.json")
    read_scheme(description.content, description.path)
    paths = {stem_of(path): path for path in _raw_scans(raw) if NIFTI_ENDING.search(path.name)}
    outcomes = map_cases(lambda path: check_spacing(read_header(path), path), paths, "Checking headers")
    refuse_faults(outcomes.faults, "Nothing was planned.")


def _name_unreadable_files(raw: Path) -> None:
    """nnU-Net's workers die without saying on which file."""
    description = read_description(raw / "dataset.json")
    formats = Formats(description)
    labels = [case.labels for case in description.listed_cases().values()] or raw.glob("labelsTr/[!.]*")

    def check(path: Path) -> None:
        image = formats.read([path], channels=1)
        is_sheared_nifti = NIFTI_ENDING.search(path.name) and is_sheared(image.geometry)
        if is_sheared_nifti and "overwrite_image_reader_writer" not in description.content:
            raise InputError(
                f"{path} has a sheared affine, which SimpleITK refuses. Add "
                f'"overwrite_image_reader_writer": "NibabelIO" to {description.path}, and plan again.'
            )

    paths = [path for path in (*_raw_scans(raw), *labels) if path.name.endswith(description.file_ending)]
    by_name = {f"{path.parent.name}/{path.name}": path for path in paths}
    refuse_faults(
        map_cases(check, by_name, "Looking for the cause").faults, "nnU-Net cannot prepare the dataset."
    )


def _processes() -> str:
    return str(min(joblib.cpu_count(), MOST_PROCESSES))


def _call_nnunet(folder: Path, entry: str, *arguments: str) -> None:
    """In a process of its own, because nnU-Net's workers import the main module again."""
    nnunet_folder("nnUNet_raw")
    folder.mkdir(parents=True, exist_ok=True)
    log = folder / "preparation.log"
    program = f"from nnunetv2.experiment_planning.plan_and_preprocess_entrypoints import {entry}; {entry}()"
    command = [*PYTHON, "-c", program, "-d", str(dataset_number(folder.name)), *arguments]
    # 0 loader processes is a valid wish for training, but the planner takes it for its number of threads.
    environment = {
        key: value for key, value in os.environ.items() if (key, value) != ("nnUNet_n_proc_DA", "0")
    }
    with log.open("w") as file:
        failed = subprocess.call(command, stdout=file, stderr=subprocess.STDOUT, env=environment)
    if failed:
        _name_unreadable_files(nnunet_folder("nnUNet_raw") / folder.name)
        last_lines = "\n".join(log.read_text(errors="replace").splitlines()[-LOG_LINES_SHOWN:])
        raise InputError(f"nnU-Net could not prepare {folder.name}. The end of {log}:\n{last_lines}")
