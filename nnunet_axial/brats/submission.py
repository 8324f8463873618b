"""Predictions checked against the input cases, and packed as the challenge wants them."""

import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from nnunet_axial.brats.cases import CaseFiles, find_cases, read_volumes
from nnunet_axial.brats.editions import Edition, case_id_in, editions_of, task_of
from nnunet_axial.brats.label_files import find_predictions
from nnunet_axial.brats.label_order import LabelOrder, LabelOrders, OrderName
from nnunet_axial.brats.schemes import to_edition
from nnunet_axial.data.headers import in_mm
from nnunet_axial.data.images import affine_mismatch, describe_shape, shape_mismatch
from nnunet_axial.data.nifti import encode_volume, label_values_in, read_labels
from nnunet_axial.data.orientations import turned
from nnunet_axial.data.parallel import map_cases
from nnunet_axial.data.records import records_of, refuse_mixture
from nnunet_axial.data.sources import open_source
from nnunet_axial.errors import InputError, refuse_faults
from nnunet_axial.outputs import Outputs


@dataclass(frozen=True)
class Submission:
    edition: Edition
    case_ids: list[str]
    label_orders: list[str]
    notes: list[str]  # what is allowed, but worth a look before uploading


@dataclass(frozen=True)
class _Packed:
    shape: tuple[int, ...]
    is_empty: bool


def write_submission(
    predictions: Path,
    cases: Path,
    archive: Path,
    *,
    edition: Edition | None = None,
    labels: OrderName | None = None,
    voxel_for_voxel: bool = False,
    overwrite: bool = False,
) -> Submission:
    _check_destination(archive, (predictions, cases))
    outputs = Outputs(archive.parent, overwrite)
    outputs.claim_new(archive.name)
    with open_source(cases) as scans, open_source(predictions) as label_files, TemporaryDirectory() as staged:
        found = find_cases(scans, edition.modalities if edition else None)
        inputs = {case_id_in(case.id) or case.id: case for case in found.cases}
        if not inputs:
            refuse_faults(found.faults)
        known = inputs.keys() | {case_id_in(case.id) or case.id for case in found.incomplete}
        predicted = find_predictions(label_files, known)
        paths = predicted.paths
        edition = edition or _edition_of(inputs, paths, cases)
        faults = found.faults + predicted.faults + _naming_faults(found.cases, edition)
        faults += [f"{each}: {paths[each]} has no case in {cases}." for each in paths.keys() - known]
        missing = inputs.keys() - paths.keys() - predicted.doubled
        faults += [f"{case_id}: there is no prediction in {predictions}." for case_id in missing]
        refuse_mixture(records_of(paths), folds_may_differ=False)
        label_orders = LabelOrders(labels)
        orders = {case_id: label_orders.of(path) for case_id, path in paths.items()}

        def pack(case_id: str) -> _Packed:
            path, target = paths[case_id], Path(staged, f"{case_id}.nii.gz")
            return _pack(inputs[case_id], path, orders[case_id], edition, voxel_for_voxel, target)

        case_ids = sorted(inputs.keys() & paths.keys())
        packed = map_cases(pack, {case_id: case_id for case_id in case_ids}, "Checking")
        refuse_faults(faults + packed.faults)
        with outputs.staging(archive.name, must_be_new=True) as file, zipfile.ZipFile(file, "w") as zipped:
            for path in sorted(Path(staged).iterdir()):
                zipped.write(path, path.name)
    notes = _notes(packed.results, edition)
    if any(order.tissues and order.tissues.is_whole_tumour for order in orders.values()):
        notes.append("The model predicts only the whole tumour, so the other regions are empty.")
    return Submission(edition, case_ids, sorted(set(map(str, orders.values()))), notes)


def _check_destination(archive: Path, sources: tuple[Path, ...]) -> None:
    if archive.suffix.lower() != ".zip" or archive.is_dir():
        raise InputError(f"--out must name a .zip file, not {archive}.")
    if any(archive.resolve() == source.resolve() for source in sources):
        raise InputError(f"{archive} is an input. Choose another --out.")


def _edition_of(inputs: dict[str, CaseFiles], predictions: dict[str, Path], cases: Path) -> Edition:
    editions = set(editions_of(inputs, lambda case_id: label_values_in(predictions.get(case_id))).values())
    if len(editions) > 1:
        names = ", ".join(sorted(edition.name for edition in editions))
        raise InputError(f"{cases} mixes the editions {names}, but a submission is for one challenge.")
    return editions.pop()


def _naming_faults(cases: list[CaseFiles], edition: Edition) -> list[str]:
    ending = re.compile(r"(?<!\d)" + edition.submitted_name.replace("d", r"\d") + "$")
    faults, seen = [], set()
    for case in cases:
        case_id = case_id_in(case.id)
        if not case_id or (edition.submitted_name and not ending.search(case_id)):
            faults.append(f"{case.id}: edition {edition.name} has no such ids. Keep the organisers' names.")
        elif case_id in seen:
            faults.append(f"{case.id}: {case_id} occurs twice among the cases.")
        seen.add(case_id)
    return faults


def _pack(
    case: CaseFiles,
    prediction: Path,
    order: LabelOrder,
    edition: Edition,
    voxel_for_voxel: bool,
    target: Path,
) -> _Packed:
    (scan,) = read_volumes(case, list(case.images)[:1]).values()
    if order.written and order.written.labels.keys() != edition.labels.keys():
        raise InputError(
            f"{prediction} was written in the labels of edition {order.written.name}, whose tissues are not "
            f"those of {edition.name}. Predict with --edition {edition.name}."
        )
    predicted = read_labels(prediction).as_image()
    if not voxel_for_voxel:
        predicted = turned(predicted, scan.as_image().orientation)
    if mismatch := shape_mismatch(predicted, scan):
        raise InputError(mismatch)
    if not voxel_for_voxel and (mismatch := affine_mismatch(predicted, scan)):
        raise InputError(f"{mismatch} If only the header is wrong, pass --voxel-for-voxel.")
    voxels = to_edition(predicted.voxels[0], order.scheme_for(edition), edition, prediction)
    with target.open("wb") as file:
        encode_volume(file, voxels, like=in_mm(scan.header))  # 2023 compares the qform exactly
    return _Packed(voxels.shape, not voxels.any())


def _notes(packed: dict[str, _Packed], edition: Edition) -> list[str]:
    notes = []
    # Metastases come in their native space from 2025 on.
    fixed = [case_id for case_id in packed if task_of(case_id) != "MET"] if edition.shape else []
    if edition.shape and (odd := [case_id for case_id in fixed if packed[case_id].shape != edition.shape]):
        notes.append(
            f"{len(odd)} input cases, such as {odd[0]} ({describe_shape(packed[odd[0]].shape)}), do not have "
            f"this edition's shape, {describe_shape(edition.shape)}. The challenge takes only its own cases."
        )
    if empty := [case_id for case_id, result in packed.items() if result.is_empty]:
        notes.append(f"No tumour is predicted in {', '.join(empty)}.")
    return notes
