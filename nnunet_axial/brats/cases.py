"""Finding the cases of a BraTS download, and reading them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nnunet_axial.brats.editions import MODALITIES, candidate_editions, case_id_in
from nnunet_axial.brats.filenames import LABELS, STACKED, STACKED_MODALITIES, meaning_of
from nnunet_axial.data.images import Image, grid_mismatches
from nnunet_axial.data.nifti import Volume, read_labels, read_volume
from nnunet_axial.data.sources import Source
from nnunet_axial.errors import CaseError, InputError

FilesByRole = dict[str | int, list[Path]]


@dataclass(frozen=True, slots=True)
class CaseFiles:
    id: str
    images: Mapping[str, Path]  # by modality; the Decathlon has all four in one file
    labels: Path | None
    is_stacked: bool = False


@dataclass(frozen=True)
class Download:
    cases: list[CaseFiles]  # complete ones, sorted by id
    faults: list[str]  # one message for each thing that is wrong with the others
    incomplete: list[CaseFiles]  # what there is of those others


def group_files(files: Iterable[Path]) -> dict[str, FilesByRole]:
    named: dict[str, FilesByRole] = {}
    by_folder: dict[str, FilesByRole] = {}
    for path in files:
        if meaning := meaning_of(path):
            groups = by_folder if meaning.is_from_folder else named
            groups.setdefault(meaning.case_id, {}).setdefault(meaning.role, []).append(path)
    for case_id, roles in by_folder.items():
        named[case_id] = roles | named.get(case_id, {})
    if any(map(case_id_in, named)):  # then a lone `atlas_t1.nii.gz` is a stray
        named = {case_id: roles for case_id, roles in named.items() if len(roles) > 1 or case_id_in(case_id)}
    return dict(sorted(named.items()))


def find_cases(source: Source, modalities: Sequence[str] | None = None, *, numbered: bool = True) -> Download:
    """The cases in a download, an archive, one case's folder, or a folder of `<id>_0000.nii.gz` files.

    `modalities` are those that a case needs, in channel order. They default to those of its edition.
    With `numbered` off, a channel number is a fault.
    """
    files = source.nifti_files
    found = Download([], [], [])
    for case_id, roles in group_files(files).items():
        case, causes = _assemble(case_id, roles, modalities, numbered)
        (found.incomplete if causes else found.cases).append(case)
        found.faults.extend(CaseError(case_id, causes).faults)
    if not found.cases and not found.faults:
        raise InputError(
            f"Found no case in {source.path}. Scans need names such as <id>_t1ce.nii.gz, <id>-t1c.nii.gz or "
            f"<id>_0000.nii.gz; the first file there is {files[0].name}."
        )
    return found


def _assemble(
    case_id: str, roles: FilesByRole, modalities: Sequence[str] | None, numbered: bool
) -> tuple[CaseFiles, list[str]]:
    editions = candidate_editions(case_id)
    needed = modalities or (editions[0].modalities if editions else MODALITIES)
    present = [paths[0] for paths in roles.values()]
    labels = roles[LABELS][0] if LABELS in roles else None
    if doubled := {role: paths for role, paths in roles.items() if len(paths) > 1}:
        return CaseFiles(case_id, {}, None), _describe_doubles(doubled)

    if numbers := sorted(role for role in roles if isinstance(role, int)):
        first = roles[numbers[0]][0]
        if not numbered:
            cause = f"{first} has a channel number, which does not say its modality. Use the original files."
            return CaseFiles(case_id, {}, None), [cause]
        if numbers != list(range(len(needed))):
            have = ", ".join(f"_{number:04d}" for number in numbers)
            want = ", ".join(f"_{number:04d} ({modality})" for number, modality in enumerate(needed))
            return CaseFiles(case_id, {}, None), [
                f"{first.parent} has the channels {have}, but needs {want}."
            ]
        if named := [paths[0] for role, paths in roles.items() if role in MODALITIES]:
            return CaseFiles(case_id, {}, None), [f"this id occurs twice, as {first} and as {named[0]}."]
        return CaseFiles(case_id, {name: roles[number][0] for number, name in enumerate(needed)}, labels), []

    if is_stacked := STACKED in roles and not roles.keys() & set(MODALITIES):
        roles = dict.fromkeys(STACKED_MODALITIES, roles[STACKED])
    images = {modality: roles[modality][0] for modality in needed if modality in roles}
    missing = ", ".join(modality for modality in needed if modality not in images)
    listed = ", ".join([str(present[0]), *(path.name for path in present[1:])])
    causes = [f"the {missing} scan is missing. Found only {listed}."] if missing else []
    return CaseFiles(case_id, images, labels, is_stacked), causes


def _describe_doubles(doubled: FilesByRole) -> list[str]:
    folders = {tuple(path.parent for path in paths) for paths in doubled.values()}
    if len(doubled) > 1 and len(folders) == 1 and len(places := set(folders.pop())) > 1:
        return [f"this id occurs twice, in {' and '.join(sorted(map(str, places)))}."]
    names = {role: role if isinstance(role, str) else f"channel {role}" for role in doubled}
    return [f"two files are its {names[role]}: {' and '.join(map(str, doubled[role]))}." for role in doubled]


def read_volumes(
    case: CaseFiles, modalities: Iterable[str], *, with_labels: bool = False
) -> dict[str, Volume]:
    """The case's files by modality, and under LABELS, once all are whole and lie on one grid."""
    volumes: dict[str, Volume] = {}
    causes: dict[str, None] = {}  # an ordered set
    stack = None
    for role in (*modalities, *([LABELS] if with_labels else [])):
        try:
            if role == LABELS:
                if case.labels:
                    volumes[role] = read_labels(case.labels)
            elif role not in case.images:
                raise InputError(f"the {role} scan is missing.")
            elif case.is_stacked:
                stack = stack or _read_stack(case.images[role])
                volumes[role] = replace(stack, voxels=stack.voxels[..., STACKED_MODALITIES.index(role)])
            else:
                volumes[role] = read_volume(case.images[role])
        except InputError as error:
            causes[str(error)] = None
    causes |= dict.fromkeys(grid_mismatches(list(volumes.values())))
    if causes:
        raise CaseError(case.id, causes)
    return volumes


def _read_stack(path: Path) -> Volume:
    stack = read_volume(path, dimensions=4)
    if stack.voxels.shape[3] != len(STACKED_MODALITIES):
        raise InputError(f"{path} has {stack.voxels.shape[3]} channels, not {', '.join(STACKED_MODALITIES)}.")
    return stack


def read_case(case: CaseFiles, modalities: Sequence[str]) -> Image:
    volumes = read_volumes(case, modalities)
    like = volumes[modalities[0]]
    # Stacked as (channel, z, y, x), the order of the files and of nnU-Net, so no voxel is reordered.
    stacked = np.stack([volumes[modality].voxels.T for modality in modalities], dtype=np.float32)
    return like.as_image(stacked.transpose(0, 3, 2, 1))
