"""Predicting every case of a folder or an archive into another folder."""

import hashlib
import io
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_axial.brats.cases import Case, find_cases, read_case
from nnunet_axial.brats.editions import Edition, editions_of, stated_edition
from nnunet_axial.brats.label_order import label_order
from nnunet_axial.data.nifti import encode_volume, label_values_in
from nnunet_axial.errors import CaseError, InputError
from nnunet_axial.inference.pipelining import overlapped
from nnunet_axial.inference.predictor import Predictor
from nnunet_axial.locks import exclusive
from nnunet_axial.outputs import csv_text, write_text
from nnunet_axial.storage import atomic_write, read_json, version_stamp, write_json
from nnunet_axial.terminal import track

RECORDS = ".nnunet-axial"  # what each prediction was made from
PROBABILITIES = "probabilities"
VOLUMES = "volumes.csv"


@dataclass
class Report:
    volumes_ml: dict[str, dict[str, float]] = field(default_factory=dict)  # by case, then region
    editions: dict[str, Edition] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


def predict_folder(
    predictor: Predictor,
    source: Path | str,
    output: Path | str,
    *,
    edition: str | None = None,
    probabilities: bool = False,
    overwrite: bool = False,
    on_case: Callable[[str, dict[str, float]], None] = lambda case_id, volumes_ml: None,
) -> Report:
    """Write `<id>.nii.gz` for each case. Bad cases go into the report's faults, and the rest finish."""
    output = Path(output)
    named = stated_edition(edition)
    with find_cases(Path(source), predictor.scheme.modalities) as found:
        editions = editions_to_write(predictor, found.cases, named)
        _refuse_to_replace(output, found.cases, overwrite)
        (output / RECORDS).mkdir(parents=True, exist_ok=True)
        with exclusive(output / RECORDS / "lock", f"Another prediction is writing to {output}."):
            job = _Job(predictor, output, editions, probabilities)
            report = Report(editions=editions, faults=list(found.faults))
            depth = 1 if predictor.models[0].device.type == "cpu" else 3
            outcomes = overlapped(found.cases, job.read, job.compute, job.write, depth)
            for case, outcome in track(outcomes, "Predicting", len(found.cases)):
                try:
                    report.volumes_ml[case.id], was_done = outcome.result()
                except InputError as error:
                    report.faults += (
                        error if isinstance(error, CaseError) else CaseError(case.id, [error])
                    ).faults
                    continue
                if was_done:
                    report.skipped.append(case.id)
                on_case(case.id, report.volumes_ml[case.id])
            _write_volumes(output)
    return report


def editions_to_write(predictor: Predictor, cases: list[Case], named: Edition | None) -> dict[str, Edition]:
    """For each case: the edition named, else its own, else the model's."""
    labels = {case.id: case.labels for case in cases}
    editions = editions_of(
        labels, lambda case_id: label_values_in(labels[case_id]), named=named, prefer=predictor.scheme.edition
    )
    for edition in set(editions.values()):
        predictor.scheme.values_in(edition)  # refuses one that cannot hold the model's tissues
    return editions


def _refuse_to_replace(output: Path, cases: list[Case], overwrite: bool) -> None:
    if (order := label_order(output)).is_nnunet:
        raise InputError(f"Predictions in {output} would be read in {order}. Use another folder.")
    inputs = {path.resolve() for case in cases for path in (*case.images.values(), case.labels) if path}
    for case in cases:
        path = output / f"{case.id}.nii.gz"
        if path.resolve() in inputs:
            raise InputError(f"{path} is one of the input files. Use another output folder.")
        if path.exists() and not overwrite and not _record_path(output, case.id).exists():
            raise InputError(f"{path} was not written by this command. Use another folder, or --overwrite.")


def _record_path(output: Path, case_id: str) -> Path:
    return output / RECORDS / f"{case_id}.json"


def _digest(*parts: bytes | Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        for piece in [part] if isinstance(part, bytes) else part:
            digest.update(piece if isinstance(piece, bytes) else np.ascontiguousarray(piece).data)
    return digest.hexdigest()


class _Job:
    """The three stages of a case. One that is already done passes through them as its record."""

    def __init__(self, predictor: Predictor, output: Path, editions: dict[str, Edition], probabilities: bool):
        self.predictor, self.output = predictor, output
        self.editions, self.probabilities = editions, probabilities
        files = [path for model in predictor.models for path in model.checkpoints]
        files += [folder / name for folder in predictor.folders for name in ("plans.json", "dataset.json")]
        models = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
        self.options = repr((models, predictor.mirroring, predictor.fast, predictor.rules, version_stamp()))

    def _paths(self, case: Case) -> tuple[Path, Path, Path]:
        labels, maps = self.output / f"{case.id}.nii.gz", self.output / PROBABILITIES / f"{case.id}.npz"
        return labels, maps, _record_path(self.output, case.id)

    def read(self, case: Case) -> dict[str, Any]:
        labels_path, maps_path, record_path = self._paths(case)
        scan = read_case(case, self.predictor.scheme.modalities)
        options = f"{self.options} {self.editions[case.id].name}".encode()
        made_from = _digest(options, scan.like.header.binaryblock, (channel.T for channel in scan.channels))
        if record_path.exists() and labels_path.exists() and (maps_path.exists() or not self.probabilities):
            record = read_json(record_path)
            if (record["made_from"], record["file"]) == (made_from, _digest(labels_path.read_bytes())):
                return {"volumes_ml": record["volumes_ml"]}
        data = self.predictor.prepare(scan.channels, scan.spacing_mm)
        return {"data": data, "header": scan.like.header, "spacing": scan.spacing_mm, "made_from": made_from}

    def compute(self, loaded: dict[str, Any]) -> dict[str, Any]:
        return loaded | {"data": self.predictor.compute(loaded["data"])} if "data" in loaded else loaded

    def write(self, case: Case, computed: dict[str, Any]) -> tuple[dict[str, float], bool]:
        if "data" not in computed:
            return computed["volumes_ml"], True
        labels_path, maps_path, record_path = self._paths(case)
        edition = self.editions[case.id]
        prediction = self.predictor.finish(computed["data"], computed["spacing"], edition, self.probabilities)
        encoded = io.BytesIO()
        encode_volume(encoded, prediction.labels, computed["header"])
        # In this order, a kill at any point leaves nothing that would pass for this run's result.
        if record_path.exists():
            labels_path.unlink(missing_ok=True)
            maps_path.unlink(missing_ok=True)
        record = {"made_from": computed["made_from"], "file": _digest(encoded.getvalue())}
        write_json(record_path, record | {"volumes_ml": prediction.volumes_ml} | version_stamp())
        if prediction.probabilities is not None:
            maps_path.parent.mkdir(exist_ok=True)
            with atomic_write(maps_path) as file:
                np.savez_compressed(
                    file, probabilities=prediction.probabilities, names=self.predictor.output_names
                )
        with atomic_write(labels_path) as file:
            file.write(encoded.getvalue())
        return prediction.volumes_ml, False


def _write_volumes(output: Path) -> None:
    """For every prediction in the folder, those of earlier runs too."""
    rows = [
        (path.stem, region, round(ml, 3))
        for path in sorted((output / RECORDS).glob("*.json"))
        if (output / f"{path.stem}.nii.gz").exists()
        for region, ml in read_json(path)["volumes_ml"].items()
    ]
    write_text(output / VOLUMES, csv_text([("case", "region", "volume_ml"), *rows]))
