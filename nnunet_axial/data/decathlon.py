"""A task of the Medical Segmentation Decathlon, checked voxel by voxel and written as an nnU-Net dataset."""

import re
from dataclasses import replace
from pathlib import Path

from nibabel.orientations import aff2axcodes

from nnunet_axial.data.cases import Case
from nnunet_axial.data.descriptions import DATASET_KEY, Description
from nnunet_axial.data.images import affine_mismatch, shape_mismatch
from nnunet_axial.data.labels import count_labels
from nnunet_axial.data.nifti import Volume, read_labels, read_volume
from nnunet_axial.data.parallel import by_id, map_cases
from nnunet_axial.data.schemes import Scheme, read_scheme
from nnunet_axial.data.sources import stem_of
from nnunet_axial.data.staging import write_case
from nnunet_axial.data.surveys import CaseSummary, Survey, label_volumes_ml, summarise
from nnunet_axial.errors import InputError
from nnunet_axial.storage import read_mapping, version_stamp
from nnunet_axial.terminal import some_of


def convert_cases(description: Description, staged: Path | None, workers: int | None) -> Survey:
    """Read every case, and write the sound ones into `staged`."""
    scheme = read_scheme(description.content, description.path)
    cases = _cases_of(description.path, scheme)
    moved_labels = []

    def visit(case: Case) -> CaseSummary:
        scans = _read_channels(case.images[0], len(scheme.modalities))
        labels, volumes_ml = None, None
        if case.labels:
            volume = read_labels(case.labels)
            _check_grid(volume, scans[0])
            if affine_mismatch(volume, scans[0]):
                moved_labels.append(case.id)
            counts = count_labels(volume.voxels)
            if unknown := sorted(counts.keys() - scheme.labels.keys()):
                raise InputError(f"{case.labels} holds label {unknown[0]}, which dataset.json does not list.")
            labels, volumes_ml = volume.voxels, label_volumes_ml(counts, scans[0], scheme)
        summary = summarise(case.id, scans, volumes_ml)
        if staged:
            write_case(staged, case.id, scans, labels)
        return summary

    outcomes = map_cases(visit, by_id(cases), "Converting" if staged else "Checking", workers)
    notes = [f"Channels: {', '.join(scheme.modalities)}"]
    if moved_labels:
        notes.append(
            "These label files have another origin or spacing than their scans, and get the scans', since "
            f"the Decathlon pairs them voxel for voxel: {some_of(sorted(moved_labels))}."
        )
    content = {**description.content, DATASET_KEY: version_stamp()}
    return Survey(_name_of(description), content, list(outcomes.results.values()), outcomes.faults, notes)


def _cases_of(path: Path, scheme: Scheme) -> list[Case]:
    """Those in the folders, and any training case that dataset.json lists but the download lacks."""

    def files_in(folder: str) -> dict[str, Path]:
        return {stem_of(file): file for file in sorted((path.parent / folder).glob("[!._]*.nii*"))}

    images, labels = files_in("imagesTr"), files_in("labelsTr")
    try:
        listed = {stem_of(Path(entry["image"])) for entry in read_mapping(path).get("training", ())}
    except (KeyError, TypeError) as error:
        raise InputError(f"{path}: each entry of `training` needs an `image`.") from error
    cases = []
    for case_id in sorted(listed | images.keys() | labels.keys()):
        image = images.get(case_id, path.parent / "imagesTr" / f"{case_id}.nii.gz")
        reference = labels.get(case_id, path.parent / "labelsTr" / f"{case_id}.nii.gz")
        cases.append(Case(case_id, (image,), reference, scheme))
    for case_id, image in files_in("imagesTs").items():
        if case_id in images:
            raise InputError(f"{case_id} is in both imagesTr and imagesTs of {path.parent}.")
        cases.append(Case(case_id, (image,), None, scheme))
    return cases


def _read_channels(path: Path, count: int) -> list[Volume]:
    if count == 1:
        return [read_volume(path)]
    stack = read_volume(path, dimensions=4)
    if stack.voxels.shape[3] != count:
        raise InputError(f"{path} has {stack.voxels.shape[3]} channels, but dataset.json lists {count}.")
    return [replace(stack, voxels=stack.voxels[..., number]) for number in range(count)]


def _check_grid(labels: Volume, scan: Volume) -> None:
    if mismatch := shape_mismatch(labels, scan):
        raise InputError(mismatch)
    if aff2axcodes(labels.affine) != aff2axcodes(scan.affine):
        raise InputError(f"{affine_mismatch(labels, scan)} Their axes point different ways.")


def _name_of(description: Description) -> str:
    """As nnU-Net's own converter has it: Hippocampus for Task04_Hippocampus."""
    task = re.fullmatch(r"Task\d+_(.+)", description.path.parent.name)
    words = task[1] if task else str(description.content.get("name", ""))
    return re.sub(r"[^A-Za-z0-9]", "", words) or "Decathlon"
