"""Predicting every case of a folder or an archive into another folder."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from nnunet_axial.data.cases import RECORDS, Case
from nnunet_axial.data.images import Image
from nnunet_axial.data.schemes import Scheme
from nnunet_axial.data.sources import open_source
from nnunet_axial.errors import InputError, faults_of
from nnunet_axial.inference.models import Logits, Prepared
from nnunet_axial.inference.pipelining import overlapped
from nnunet_axial.inference.predictor import ML, Labelling, Predictor, Sizes
from nnunet_axial.locks import exclusive
from nnunet_axial.outputs import csv_text, write_text
from nnunet_axial.storage import atomic_write, read_json, version_stamp, write_json
from nnunet_axial.terminal import track

PROBABILITIES = "probabilities"
VOLUMES = "volumes.csv"
SIZE_COLUMNS = {ML: "volume_ml", "mm²": "area_mm2", "px": "size_px"}


@dataclass
class Report:
    labelling: Labelling
    sizes: dict[str, Sizes] = field(default_factory=dict)  # by case
    schemes: dict[str, Scheme] = field(default_factory=dict)  # the values in which each case is written
    skipped: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)

    @property
    def volumes_ml(self) -> dict[str, dict[str, float]]:
        """By case, then region."""
        return {case_id: sizes.volumes_ml for case_id, sizes in self.sizes.items()}

    def describe_labels(self) -> str:
        return ", ".join(sorted({self.labelling.convention.describe(each) for each in self.schemes.values()}))


def predict_folder(
    predictor: Predictor,
    source: Path | str,
    output: Path | str,
    *,
    edition: str | None = None,
    probabilities: bool = False,
    overwrite: bool = False,
    on_start: Callable[[Labelling], None] = lambda labelling: None,
    on_case: Callable[[str, Sizes], None] = lambda case_id, sizes: None,
) -> Report:
    """Write a label file for each case. Bad cases go into the report's faults, and the rest finish."""
    output = Path(output)
    with open_source(Path(source)) as files:
        labelling = predictor.labelling(edition, files.names)
        on_start(labelling)
        found = labelling.convention.find_cases(files)
        job = _Job(predictor, labelling, output, probabilities)
        descriptions = labelling.convention.output_description(output)
        job.refuse_to_replace(found.cases, overwrite)
        (output / RECORDS).mkdir(parents=True, exist_ok=True)
        with exclusive(output / RECORDS / "lock", f"Another prediction is writing to {output}."):
            for name, content in descriptions.items():
                write_json(output / name, content)
            report = Report(labelling, faults=list(found.faults))
            depth = 1 if predictor.models[0].device.type == "cpu" else 3
            outcomes = overlapped(found.cases, job.read, job.compute, job.write, depth)
            for case, outcome in track(outcomes, "Predicting", len(found.cases)):
                try:
                    done = outcome.result()
                except InputError as error:
                    report.faults += faults_of(case.id, error)
                    continue
                report.sizes[case.id], report.schemes[case.id] = done.sizes, case.scheme
                if done.is_from_earlier_run:
                    report.skipped.append(case.id)
                on_case(case.id, done.sizes)
            job.write_sizes()
    return report


@dataclass(frozen=True)
class _Done:
    sizes: Sizes
    is_from_earlier_run: bool


@dataclass(frozen=True)
class _Loaded:
    like: Image  # without its voxels
    made_from: str
    inputs: list[Prepared]


@dataclass(frozen=True)
class _Computed:
    like: Image
    made_from: str
    logits: list[Logits]


class _Job:
    """The three stages of a case. One that is already done passes straight through them."""

    def __init__(self, predictor: Predictor, labelling: Labelling, output: Path, probabilities: bool) -> None:
        self.predictor, self.labelling, self.convention = predictor, labelling, labelling.convention
        self.output, self.probabilities = output, probabilities
        files = [path for model in predictor.models for stage in model.stages for path in stage.checkpoints]
        files += [run.path / name for run in predictor.runs for name in ("plans.json", "dataset.json")]
        models = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
        self.options = repr((models, predictor.mirroring, predictor.fast, labelling.rules, version_stamp()))

    def _labels_path(self, case_id: str) -> Path:
        return self.output / (case_id + self.convention.ending)

    def _maps_path(self, case_id: str) -> Path:
        return self.output / PROBABILITIES / f"{case_id}.npz"

    def _record_path(self, case_id: str) -> Path:
        return self.output / RECORDS / f"{case_id}.json"

    def refuse_to_replace(self, cases: list[Case], overwrite: bool) -> None:
        inputs = {path.resolve() for case in cases for path in (*case.images, case.labels) if path}
        for case in cases:
            path = self._labels_path(case.id)
            if path.resolve() in inputs:
                raise InputError(f"{path} is one of the input files. Use another output folder.")
            if path.exists() and not overwrite and not self._record_path(case.id).exists():
                raise InputError(
                    f"{path} was not written by this command. Use another folder, or --overwrite."
                )

    def read(self, case: Case) -> _Done | _Loaded:
        image = self.convention.read(case)
        made_from = self._made_from(case, image)
        if sizes := self._earlier_result(case.id, made_from):
            return _Done(sizes, is_from_earlier_run=True)
        without_voxels = replace(image, voxels=np.empty((0, *image.shape)))
        return _Loaded(without_voxels, made_from, self.predictor.prepare(image))

    def _made_from(self, case: Case, image: Image) -> str:
        geometry = (image.shape, image.spacing, None if image.affine is None else image.affine.tolist())
        digest = hashlib.sha256(f"{self.options} {case.scheme.labels} {geometry}".encode())
        for channel in image.voxels:
            digest.update(np.ascontiguousarray(channel.T).data)
        return digest.hexdigest()

    def _earlier_result(self, case_id: str, made_from: str) -> Sizes | None:
        needed = [self._record_path(case_id), self._labels_path(case_id)]
        needed += [self._maps_path(case_id)] * self.probabilities
        if not all(path.exists() for path in needed):
            return None
        record = read_json(self._record_path(case_id))
        is_same = record["made_from"] == made_from and record["file"] == _digest(self._labels_path(case_id))
        return _sizes_in(record) if is_same else None

    def compute(self, work: _Done | _Loaded) -> _Done | _Computed:
        if isinstance(work, _Done):
            return work
        return _Computed(work.like, work.made_from, self.predictor.compute(work.inputs))

    def write(self, case: Case, work: _Done | _Computed) -> _Done:
        if isinstance(work, _Done):
            return work
        prediction = self.predictor.finish(
            work.logits, work.like, self.labelling, case.scheme, self.probabilities
        )
        labels_path, maps_path = self._labels_path(case.id), self._maps_path(case.id)
        # Writers go by a file's ending, and some put a second file beside it.
        with TemporaryDirectory(dir=self.output / RECORDS) as name:
            staged = Path(name, labels_path.name)
            self.convention.write(staged, prediction.labels, work.like)
            # In this order, a kill at any point leaves nothing that would pass for this run's result.
            if self._record_path(case.id).exists():
                labels_path.unlink(missing_ok=True)
                maps_path.unlink(missing_ok=True)
            record = {"made_from": work.made_from, "file": _digest(staged)} | _stored(prediction.sizes)
            write_json(self._record_path(case.id), record | version_stamp())
            if prediction.probabilities is not None:
                maps_path.parent.mkdir(exist_ok=True)
                with atomic_write(maps_path) as file:
                    np.savez_compressed(
                        file, probabilities=prediction.probabilities, names=self.predictor.output_names
                    )
            for path in sorted(Path(name).iterdir(), key=lambda path: path == staged):
                path.replace(self.output / path.name)
        return _Done(prediction.sizes, is_from_earlier_run=False)

    def write_sizes(self) -> None:
        """For every prediction in the folder, those of earlier runs too."""
        records = sorted((self.output / RECORDS).glob("*.json"))
        by_case = {
            path.stem: _sizes_in(read_json(path)) for path in records if self._labels_path(path.stem).exists()
        }
        units = list(dict.fromkeys(sizes.unit for sizes in by_case.values())) or [ML]
        rows = [
            (case_id, region, *(round(size, 3) if unit == sizes.unit else "" for unit in units))
            for case_id, sizes in by_case.items()
            for region, size in sizes.by_region.items()
        ]
        header = ("case", "region", *(SIZE_COLUMNS[unit] for unit in units))
        write_text(self.output / VOLUMES, csv_text([header, *rows]))


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _stored(sizes: Sizes) -> dict[str, object]:
    return (
        {"volumes_ml": sizes.by_region}
        if sizes.unit == ML
        else {"sizes": sizes.by_region, "unit": sizes.unit}
    )


def _sizes_in(record: dict) -> Sizes:
    return Sizes(record["sizes"], record["unit"]) if "unit" in record else Sizes(record["volumes_ml"], ML)
