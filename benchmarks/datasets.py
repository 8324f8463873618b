"""`predict` and `evaluate` beside nnU-Net's commands, on data other than BraTS. Run nothing else meanwhile.

python -m benchmarks.datasets [--hippocampus TASK04_FOLDER] [--only PATTERN]

The networks have nnU-Net's shapes and random weights, which take the time that trained ones do.
"""

import argparse
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import nibabel
import numpy as np
import torch
from scipy import ndimage

from benchmarks.measuring import STOCK_PREDICT, Job, measure, table_row
from nnunet_axial.inference.architectures import build_network
from nnunet_axial.recipes.variants import VARIANTS
from tests.tiny import architecture, make_plans

STOCK_EVALUATE = "from nnunetv2.evaluation.evaluate_predictions import evaluate_folder_entry_point as f; f()"
CT_STATISTICS = {"mean": 60, "std": 200, "percentile_00_5": -900, "percentile_99_5": 900}


@dataclass(frozen=True)
class Task:
    title: str
    cases: int
    shape: tuple[int, int, int]
    spacing: tuple[float, float, float]
    classes: int
    planned_mm: float
    patch: tuple[int, int, int]
    stages: int
    normalisation: str


CROPS = Task(
    "100 hippocampus crops", 100, (35, 50, 35), (1, 1, 1), 2, 1, (40, 56, 40), 4, "ZScoreNormalization"
)
CT = Task(
    "A 512x512x200 CT", 1, (512, 512, 200), (0.7, 0.7, 1.5), 3, 2, (128, 128, 128), 6, "CTNormalization"
)
# On the whole CT, nnU-Net's export of 100 classes would need over 20 GB.
ORGANS = replace(
    CT, title="A 256x256x200 CT with 100 classes", shape=(256, 256, 200), spacing=(1.4, 1.4, 1.5), classes=100
)


def phantom(task: Task, number: int) -> tuple[np.ndarray, np.ndarray]:
    """A scan, and labels that cut an ellipsoid into cells."""
    random, coarse = np.random.default_rng(number), np.minimum(task.shape, 64)
    places = np.stack(np.meshgrid(*(np.linspace(-1, 1, length) for length in coarse), indexing="ij"), -1)
    centres = random.uniform(-0.45, 0.45, (task.classes, 3))
    nearest = np.argmin([np.linalg.norm(places - centre, axis=-1) for centre in centres], axis=0)
    cells = (nearest + 1) * (np.linalg.norm(places, axis=-1) < 0.7)
    labels = ndimage.zoom(cells.astype(np.uint8), np.divide(task.shape, coarse), order=0)
    brightness = np.r_[-500, random.uniform(0, 300, task.classes)].astype(np.int16)
    return brightness[labels] + random.integers(1, 40, task.shape, np.int16), labels


@cache
def prepare(task: Task, root: Path, real: Path | None) -> Path:
    folder = Path(tempfile.mkdtemp(dir=root))
    for part in ("images", "references", "predictions"):
        (folder / part).mkdir()
    real_names = sorted(path.name for path in real.glob("labelsTr/[!.]*")) if real else []
    for number in range(task.cases):
        scan_path, name = folder / f"images/case{number}_0000.nii.gz", f"case{number}.nii.gz"
        if real:
            shutil.copyfile(real / "imagesTr" / real_names[number], scan_path)
            reference = nibabel.load(real / "labelsTr" / real_names[number])
            labels, affine = np.asarray(reference.dataobj, np.uint8), reference.affine
        else:
            (scan, labels), affine = phantom(task, number), np.diag([*task.spacing, 1.0])
            nibabel.Nifti1Image(scan, affine).to_filename(scan_path)
        moved = np.roll(labels, (2, 1, 1), (0, 1, 2))
        for part, voxels in (("references", labels), ("predictions", moved)):
            nibabel.Nifti1Image(voxels, affine).to_filename(folder / part / name)
    for variant in ("nnunet", "aabts"):
        _save_model(task, variant, folder / variant)
    shutil.copy(folder / "nnunet/dataset.json", folder / "predictions")
    return folder


def _save_model(task: Task, variant: str, folder: Path) -> None:
    plans = make_plans("Dataset001_Benchmark", channels=1)
    plans["foreground_intensity_properties_per_channel"] = {"0": CT_STATISTICS}
    strides = [[1] * 3, *[[2] * 3] * (task.stages - 1)]
    configuration = plans["configurations"]["3d_fullres"]
    configuration |= {
        "patch_size": list(task.patch),
        "spacing": [task.planned_mm] * 3,
        "normalization_schemes": [task.normalisation],
        "use_mask_for_norm": [False],
        "architecture": architecture(strides, (32, 64, 128, 256, 320, 320)),
    }
    torch.manual_seed(0)
    recipe = VARIANTS[variant].recipe
    checkpoint = {
        "network_weights": build_network(recipe, configuration, 1, task.classes + 1, False).state_dict(),
        "trainer_name": "nnUNetTrainer" if variant == "nnunet" else recipe.trainer,
        "init_args": {"configuration": "3d_fullres"},
        "inference_allowed_mirroring_axes": (0, 1, 2),
    }
    labels = {"background": 0} | {f"organ {value}": value for value in range(1, task.classes + 1)}
    dataset = {"channel_names": {"0": "scan"}, "labels": labels, "file_ending": ".nii.gz"}
    (folder / "fold_0").mkdir(parents=True)
    torch.save(checkpoint, folder / "fold_0/checkpoint_final.pth")
    for name, content in (("plans.json", plans), ("dataset.json", dataset)):
        (folder / name).write_text(json.dumps(content))


@dataclass(frozen=True)
class Row:
    task: Task
    variant: str | None = None  # of our model; None stands for `evaluate`
    mirroring: bool = True

    @property
    def title(self) -> str:
        if not self.variant:
            return f"`evaluate`: {self.task.title}"
        model = "stock model" if self.variant == "nnunet" else "AABTS-Net"
        return f"`predict`, {model}: {self.task.title}" + ("" if self.mirroring else ", no mirroring")

    def jobs(self, folder: Path, device: str) -> tuple[Job, Job]:
        images, references, predictions = (
            str(folder / part) for part in ("images", "references", "predictions")
        )
        stock = str(folder / "nnunet")
        if not self.variant:
            files = ("-djfile", f"{stock}/dataset.json", "-pfile", f"{stock}/plans.json", "-o", "OUT.json")
            ours = ("-m", "nnunet_axial", "evaluate", predictions, references, "--out", "OUT.csv")
            return Job(("-c", STOCK_EVALUATE, references, predictions, *files)), Job(ours)
        theirs = ("-c", STOCK_PREDICT, "-i", images, "-o", "OUT", "-m", stock, "-f", "0", "-device", device)
        ours = ("-m", "nnunet_axial", "predict", images, "OUT", "--model", str(folder / self.variant))
        ours += ("--device", device)
        if self.mirroring:
            return Job(theirs), Job(ours)
        return Job((*theirs, "--disable_tta")), Job((*ours, "--no-mirroring"))


def rows() -> Iterator[Row]:
    for task, mirroring in ((CROPS, True), (CT, True), (CT, False), (ORGANS, False)):
        yield from (Row(task, variant, mirroring) for variant in ("nnunet", "aabts"))
    yield from map(Row, (CROPS, CT, ORGANS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--hippocampus", type=Path, help="the Decathlon's task 4; default: phantoms of its size"
    )
    parser.add_argument("--only", default="", help="a regular expression for the rows to run")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    print("| Work | nnU-Net | Ours | Speed-up | Target |\n|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as name:
        for row in (row for row in rows() if re.search(options.only, row.title)):
            folder = prepare(row.task, Path(name), options.hippocampus if row.task == CROPS else None)
            theirs, ours = (measure(job, Path(name)) for job in row.jobs(folder, options.device))
            print(table_row(row.title, theirs, ours, "3" if row.variant else "1"), flush=True)


if __name__ == "__main__":
    main()
