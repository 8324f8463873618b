"""The record that `predict` keeps of each prediction: what made it, and what its values mean."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from nnunet_axial.data.sources import stem_of
from nnunet_axial.errors import InputError
from nnunet_axial.outputs import RECORDS, Outputs, digest_of
from nnunet_axial.storage import check_format, read_mapping, version_stamp, write_json
from nnunet_axial.terminal import some_of


class ModelRecord(BaseModel, frozen=True):
    name: str  # of the dataset and the run
    path: str
    weights: dict[str, str]  # a digest for each checkpoint, by its place in the run's folder


class Record(BaseModel, frozen=True):
    made_from: str  # a digest of the scan, the models and the options
    file: str  # a digest of the label file
    volumes_ml: dict[str, float] = {}
    sizes: dict[str, float] = {}  # where they are no volumes
    unit: str | None = None
    edition: str | None = None  # whose label values it has; None for the dataset's own
    models: list[ModelRecord] = []
    trained_on: bool = False  # whether one of the models trained on this patient


def record_path(prediction: Path) -> Path:
    return prediction.parent / RECORDS / f"{stem_of(prediction)}.json"


def write_record(prediction: Path, record: Record) -> None:
    write_json(record_path(prediction), record.model_dump() | version_stamp())


def read_record(prediction: Path) -> Record | None:
    path = record_path(prediction)
    if not path.is_file():
        return None
    content: Mapping[str, Any] = read_mapping(path)
    check_format(content, path)
    try:
        return Record.model_validate(content)
    except ValidationError as error:
        raise InputError(f"{path} is damaged. Delete it, and predict that case again.") from error


def records_of(predictions: Mapping[str, Path]) -> dict[str, Record]:
    """By case id, for those that have one. Refuses a file whose record a kill cut off."""
    records = {}
    for case_id, path in predictions.items():
        record = read_record(path)
        if Outputs(path.parent).is_ours(path.name) and (not record or record.file != digest_of(path)):
            raise InputError(f"`predict` was stopped while it wrote {path}. Run it again.")
        if record:
            records[case_id] = record
    return records


def refuse_mixture(records: Mapping[str, Record], *, folds_may_differ: bool) -> None:
    """As a run into another model's folder leaves it, if it is stopped halfway."""
    by_models: dict[tuple[str, ...], list[str]] = {}
    versions: dict[tuple[str, str], set[str]] = {}
    for case_id, record in records.items():
        weights = tuple(sorted(digest for model in record.models for digest in model.weights.values()))
        by_models.setdefault(weights, []).append(case_id)
        for model in record.models:
            for place, digest in model.weights.items():
                versions.setdefault((model.name, Path(place).parent.name), set()).add(digest)
    runs = {tuple(sorted(model.name for model in record.models)) for record in records.values()}
    is_one_run = len(runs) == 1 and all(len(digests) == 1 for digests in versions.values())
    if len(by_models) > 1 and not (folds_may_differ and is_one_run):
        parts = [f"{some_of(ids, 3)} by {_describe(records[ids[0]].models)}" for ids in by_models.values()]
        raise InputError(
            f"These predictions are from different models or weights: {some_of(parts, 3)}. "
            "Predict all the cases again with one."
        )


def _describe(models: Iterable[ModelRecord]) -> str:
    described = (f"{model.name} (weights {next(iter(model.weights.values()), '?')[:8]})" for model in models)
    return " + ".join(described) or "an earlier release"


def has_records(folder: Path) -> bool:
    return any((folder / RECORDS).glob("*.json"))


def holds_edition_labels(folder: Path) -> bool:
    """`predict` leaves a dataset.json beside all predictions but those in a BraTS edition's labels."""
    return has_records(folder) and not (folder / "dataset.json").exists()
