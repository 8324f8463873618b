"""Making a dataset in nnUNet_raw that appears whole or not at all."""

import filecmp
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnunet_axial.data import headers
from nnunet_axial.data.nifti import Volume, encode_volume
from nnunet_axial.errors import InputError
from nnunet_axial.folders import Root, datasets_numbered, nnunet_folder
from nnunet_axial.locks import exclusive
from nnunet_axial.outputs import RECORDS, free_name
from nnunet_axial.storage import read_mapping, version_stamp, write_json
from nnunet_axial.terminal import error_console

ENDING = ".nii.gz"
MANIFEST = Path(RECORDS, "converted")
DERIVED_ENDINGS = (".b2nd", ".npz", ".npy", ".pkl", ".lock", ".log", "dataset_fingerprint.json")
_DERIVED_ROOTS: tuple[Root, Root] = ("nnUNet_preprocessed", "nnUNet_results")


@dataclass(frozen=True)
class Destination:
    replaced: list[Path]  # the preprocessed folder first
    name: str | None  # if that is settled


@contextmanager
def workspace_for(dataset_id: int, source: Path) -> Iterator[Path]:
    """A hidden folder in nnUNet_raw for one conversion at a time. What a killed one left is cleared."""
    raw = nnunet_folder("nnUNet_raw")
    if not source.exists():
        raise InputError(f"{source} does not exist.")
    if raw.resolve().is_relative_to(source.resolve()):
        raise InputError(f"nnUNet_raw ({raw}) lies inside {source}. Name the folder of the download itself.")
    raw.mkdir(parents=True, exist_ok=True)
    workspace = raw / f".converting-{dataset_id:03d}"
    lock = workspace.with_suffix(".lock")
    with exclusive(lock, f"Another process is converting dataset {dataset_id} in {raw}."):
        shutil.rmtree(workspace, ignore_errors=True)
        workspace.mkdir()
        try:
            yield workspace
        finally:
            shutil.rmtree(workspace, ignore_errors=True)
            lock.unlink(missing_ok=True)


def check_destination(dataset_id: int, source: Path, name: str | None, overwrite: bool) -> Destination:
    preprocessed, results = (
        datasets_numbered(root, dataset_id) if os.environ.get(root) else [] for root in _DERIVED_ROOTS
    )
    # The preprocessed folder goes first: left behind, its old folds and voxels would be trained on.
    replaced = preprocessed + datasets_numbered("nnUNet_raw", dataset_id)
    if (taken := replaced[::-1] + results) and not overwrite:
        raise InputError(
            f"{taken[0]} already exists. Choose another --id, or pass --overwrite to replace this dataset's "
            "raw and preprocessed data."
        )
    for old in replaced:
        if source.resolve().is_relative_to(old.resolve()):
            raise InputError(f"{source} lies inside {old}, which --overwrite would delete.")
        if any(old.resolve() == trained.resolve() for trained in results):
            raise InputError(f"{old} is also a results folder, and trained models are never deleted.")
    if results:  # nnU-Net refuses two names for one id
        kept_name = results[0].name.split("_", 1)[1]
        if name not in (None, kept_name):
            raise InputError(f"{results[0]} exists, so dataset {dataset_id} must keep the name {kept_name}.")
        name = kept_name
    return Destination(list(dict.fromkeys(replaced)), name)


def write_case(
    staged: Path, case_id: str, scans: Sequence[Volume], labels: np.ndarray | None, note: str = ""
) -> None:
    """Readers differ in which header fields they trust, so all files get the first scan's, in mm."""
    images = staged / ("imagesTs" if labels is None else "imagesTr")
    images.mkdir(exist_ok=True)
    like = headers.in_mm(scans[0].header)
    for number, scan in enumerate(scans):
        path = images / f"{case_id}_{number:04d}{ENDING}"
        if _is_plain(scan) and headers.same_geometry_fields(scan.header, like):
            shutil.copyfile(scan.path, path)
        else:
            with path.open("wb") as file:
                encode_volume(file, scan.voxels, like)
    if labels is not None:
        with (staged / "labelsTr" / f"{case_id}{ENDING}").open("wb") as file:
            encode_volume(file, labels, like, note=note)


def _is_plain(scan: Volume) -> bool:
    """Whether every reader takes its file as it is."""
    header = scan.header
    is_nifti_1 = header["magic"] == b"n+1" and header["vox_offset"] >= header.single_vox_offset
    return scan.is_gzipped and is_nifti_1 and len(header.get_data_shape()) == 3


def move_to_test_set(staged: Path, case_ids: Sequence[str], channels: int) -> None:
    endings = {"images": [f"_{number:04d}{ENDING}" for number in range(channels)], "labels": [ENDING]}
    for kind, of_kind in endings.items():
        (staged / f"{kind}Ts").mkdir(exist_ok=True)
        for name in (case_id + ending for case_id in case_ids for ending in of_kind):
            (staged / f"{kind}Tr" / name).rename(staged / f"{kind}Ts" / name)


def put_in_place(staged: Path, folder: Path, replaced: Sequence[Path]) -> None:
    (staged / RECORDS).mkdir()
    write_json(staged / MANIFEST, version_stamp() | {"files": _stamps(staged)})
    for number, old in enumerate(replaced):
        _keep_users_files(old, staged, free_name(folder.parent / RECORDS / "replaced" / old.name))
        if old.parent == folder.parent or old.is_symlink():
            shutil.move(old, staged.with_name(f"replaced-{number}"))  # in one step, unlike deleting
        else:
            shutil.rmtree(old)
    staged.rename(folder)


def _stamps(folder: Path) -> dict[str, list[int]]:
    """Each file's size and time. Digests of a whole dataset would take as long as converting it."""
    paths = [
        path for path in folder.rglob("*") if path.is_file() and RECORDS not in path.relative_to(folder).parts
    ]
    return {
        path.relative_to(folder).as_posix(): [path.stat().st_size, path.stat().st_mtime_ns] for path in paths
    }


def _keep_users_files(old: Path, new: Path, keep_in: Path) -> None:
    """Copy what we did not write, unless the new dataset has the same or nnU-Net can make it again."""
    if old.is_symlink():  # only the link goes
        return
    ours = read_mapping(old / MANIFEST).get("files", {}) if (old / MANIFEST).exists() else {}
    kept = 0
    for name, stamp in _stamps(old).items():
        is_derived = name.endswith(DERIVED_ENDINGS) or name.startswith("gt_segmentations/")
        if is_derived or ours.get(name) == stamp:
            continue
        if not ((new / name).is_file() and filecmp.cmp(old / name, new / name, shallow=False)):
            (keep_in / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(old / name, keep_in / name)
            kept += 1
    if kept:
        error_console.print(f"Kept {kept} file(s) of {old} that may be yours in {keep_in}")
