"""Predicting every case of a folder or an archive into another folder."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from nnunet_axial.data.cases import Case
from nnunet_axial.data.images import Image
from nnunet_axial.data.records import ModelRecord, Record, read_record, write_record
from nnunet_axial.data.schemes import Scheme
from nnunet_axial.data.sources import open_source
from nnunet_axial.errors import InputError, faults_of
from nnunet_axial.inference.checkpoints import weights_digest
from nnunet_axial.inference.models import Logits, Prepared
from nnunet_axial.inference.pipelining import overlapped
from nnunet_axial.inference.predictor import ML, Labelling, Predictor, Sizes
from nnunet_axial.locks import exclusive
from nnunet_axial.outputs import RECORDS, Outputs, csv_text, digest_of
from nnunet_axial.scoring.scorings import PLAIN
from nnunet_axial.storage import json_text, version_stamp
from nnunet_axial.terminal import track

PROBABILITIES = "probabilities"
VOLUMES = "volumes.csv"
SIZE_COLUMNS = {ML: "volume_ml", "mm²": "area_mm2", "px": "size_px"}


@dataclass
class Report:
    labelling: Labelling
    sizes: dict[str, Sizes] = field(default_factory=dict)  # by case
    schemes: dict[str, Scheme] = field(default_factory=dict)  # the values in which each case is written
    seen: dict[str, str] = field(default_factory=dict)  # cases of patients that a model trained on
    turned: list[str] = field(default_factory=list)  # predicted in another orientation than they are stored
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
    patients: Path | str | None = None,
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
        descriptions = labelling.convention.output_description(output)
        report = Report(labelling, faults=list(found.faults))
        report.seen = predictor.seen_among([case.id for case in found.cases], patients)
        job = _Job(predictor, report, Outputs(output, overwrite), probabilities)
        job.refuse_to_replace(found.cases)
        (output / RECORDS).mkdir(parents=True, exist_ok=True)
        with exclusive(output / RECORDS / "lock", f"Another prediction is writing to {output}."):
            if descriptions:
                job.outputs.write_texts({name: json_text(content) for name, content in descriptions.items()})
            depth = 1 if predictor.models[0].device.type == "cpu" else 3
            outcomes = overlapped(found.cases, job.read, job.compute, job.write, depth)
            for case, outcome in track(outcomes, "Predicting", len(found.cases)):
                try:
                    done = outcome.result()
                except InputError as error:
                    report.faults += faults_of(case.id, error)
                    continue
                except (MemoryError, OSError) as error:
                    report.faults.append(f"{case.id}: {str(error) or 'the memory ran out.'}")
                    continue
                report.sizes[case.id], report.schemes[case.id] = done.sizes, case.scheme
                if done.is_from_earlier_run:
                    report.skipped.append(case.id)
                on_case(case.id, done.sizes)
            try:
                job.write_sizes()
            except InputError as error:  # it must not hide the faults of the cases
                report.faults.append(str(error))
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

    def __init__(self, predictor: Predictor, report: Report, outputs: Outputs, probabilities: bool) -> None:
        self.predictor, self.report, self.outputs, self.probabilities = (
            predictor,
            report,
            outputs,
            probabilities,
        )
        self.convention = report.labelling.convention
        self.models = _model_records(predictor)
        settings = [
            (model.configuration.configuration, model.dataset_json["labels"]) for model in predictor.models
        ]
        options = (predictor.mirroring, predictor.fast, predictor.allow_unfamiliar, report.labelling.rules)
        weights = [model.weights for model in self.models]
        precisions = [stage.precision for model in predictor.models for stage in model.stages]
        self.options = repr((weights, settings, precisions, predictor.orientations, options, version_stamp()))

    def _labels_path(self, case_id: str) -> Path:
        return self.outputs.folder / (case_id + self.convention.ending)

    def _records(self) -> dict[str, Record]:
        """Of every prediction in the folder, those of earlier runs too."""
        case_ids = sorted(path.stem for path in (self.outputs.folder / RECORDS).glob("*.json"))
        paths = {case_id: self._labels_path(case_id) for case_id in case_ids}
        return {
            case: record for case, path in paths.items() if path.exists() and (record := read_record(path))
        }

    def refuse_to_replace(self, cases: list[Case]) -> None:
        """A file of ours that was edited is only its own case's fault."""
        self._adopt_earlier_releases_files()
        inputs = {path.resolve() for case in cases for path in (*case.images, case.labels) if path}
        for path in (self._labels_path(case.id) for case in cases):
            if path.resolve() in inputs:
                raise InputError(f"{path} is one of the input files. Use another output folder.")
            if not self.outputs.was_written(path.name):
                self.outputs.claim(path.name)
        self.outputs.claim(VOLUMES)

    def _adopt_earlier_releases_files(self) -> None:
        """Records that name no model are from before `Outputs`, and hold all that there is to know."""
        records = self._records()
        earlier = {case_id: record for case_id, record in records.items() if not record.models}
        for case_id, record in earlier.items():
            name, maps = self._labels_path(case_id).name, _maps_name(case_id)
            if not self.outputs.was_written(name):
                self.outputs.adopt(name, [record.file])
                if (self.outputs.folder / maps).exists():
                    self.outputs.adopt(maps, [digest_of(self.outputs.folder / maps)])
        if earlier and not self.outputs.was_written(VOLUMES):
            self.outputs.adopt(VOLUMES, [hashlib.sha256(_sizes_text(records).encode()).hexdigest()])

    def read(self, case: Case) -> _Done | _Loaded:
        self.outputs.claim(self._labels_path(case.id).name)
        image = self.convention.read(case)
        made_from = self._made_from(case, image)
        if sizes := self._earlier_result(case.id, made_from):
            return _Done(sizes, is_from_earlier_run=True)
        inputs = self.predictor.prepare(image, self.convention)
        if any(each.turn.known for each in inputs):
            self.report.turned.append(case.id)
        return _Loaded(replace(image, voxels=np.empty((0, *image.shape))), made_from, inputs)

    def _made_from(self, case: Case, image: Image) -> str:
        geometry = (image.shape, image.spacing, None if image.affine is None else image.affine.tolist())
        case_facts = (case.scheme.labels, case.id in self.report.seen, geometry)
        digest = hashlib.sha256(f"{self.options} {case_facts}".encode())
        for channel in image.voxels:
            digest.update(np.ascontiguousarray(channel.T).data)
        return digest.hexdigest()

    def _earlier_result(self, case_id: str, made_from: str) -> Sizes | None:
        path = self._labels_path(case_id)
        lacks_maps = self.probabilities and not (self.outputs.folder / _maps_name(case_id)).exists()
        if lacks_maps or not path.exists() or not (record := read_record(path)):
            return None
        return _sizes_in(record) if (record.made_from, record.file) == (made_from, digest_of(path)) else None

    def compute(self, work: _Done | _Loaded) -> _Done | _Computed:
        if isinstance(work, _Done):
            return work
        return _Computed(work.like, work.made_from, self.predictor.compute(work.inputs))

    def write(self, case: Case, work: _Done | _Computed) -> _Done:
        if isinstance(work, _Done):
            return work
        labelling, path = self.report.labelling, self._labels_path(case.id)
        prediction = self.predictor.finish(work.logits, work.like, labelling, case.scheme, self.probabilities)
        with self.outputs.staging(path.name) as staged:
            self.convention.write(staged, prediction.labels, work.like, case.scheme)
            digest = digest_of(staged)
            if prediction.probabilities is not None:
                maps = staged.parent / _maps_name(case.id)
                maps.parent.mkdir()
                np.savez_compressed(
                    maps, probabilities=prediction.probabilities, names=self.predictor.output_names
                )
        if prediction.probabilities is None:
            self.outputs.discard(_maps_name(case.id))  # they are another prediction's
        sizes = prediction.sizes
        record = Record(
            made_from=work.made_from,
            file=digest,
            volumes_ml=sizes.volumes_ml,
            sizes={} if sizes.unit == ML else sizes.by_region,
            unit=sizes.unit,
            edition=None if self.convention.name == PLAIN else case.scheme.name,
            models=self.models,
            trained_on=case.id in self.report.seen,
        )
        write_record(path, record)
        return _Done(sizes, is_from_earlier_run=False)

    def write_sizes(self) -> None:
        """An edited file no longer has the sizes in its record."""
        records = {
            case: record
            for case, record in self._records().items()
            if self.outputs.is_ours(self._labels_path(case).name)
        }
        self.outputs.write_texts({VOLUMES: _sizes_text(records)})


def _maps_name(case_id: str) -> str:
    return f"{PROBABILITIES}/{case_id}.npz"


def _model_records(predictor: Predictor) -> list[ModelRecord]:
    records = []
    for stage in (stage for model in predictor.models for stage in model.stages):
        folder = stage.checkpoints[0].parents[1]
        weights = {path.relative_to(folder).as_posix(): weights_digest(path) for path in stage.checkpoints}
        records.append(
            ModelRecord(name=f"{folder.parent.name}/{folder.name}", path=str(folder), weights=weights)
        )
    return records


def _sizes_in(record: Record) -> Sizes:
    return Sizes(record.sizes or record.volumes_ml, record.unit or ML)


def _sizes_text(records: Mapping[str, Record]) -> str:
    by_case = {case_id: _sizes_in(record) for case_id, record in records.items()}
    units = list(dict.fromkeys(sizes.unit for sizes in by_case.values())) or [ML]
    rows = [
        (case_id, region, *(round(size, 3) if unit == sizes.unit else "" for unit in units))
        for case_id, sizes in by_case.items()
        for region, size in sizes.by_region.items()
    ]
    return csv_text([("case", "region", *(SIZE_COLUMNS[unit] for unit in units)), *rows])
