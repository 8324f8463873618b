"""The validation at the end of training: nnU-Net's files, from the faster predictor."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from batchgenerators.utilities.file_and_folder_operations import save_pickle
from nnunetv2.evaluation.evaluate_predictions import compute_metrics, save_summary_json
from nnunetv2.inference.export_prediction import resample_and_save
from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class
from nnunetv2.utilities.json_export import recursive_fix_for_json_export
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import distributed

from nnunet_axial.conventions import choose_convention
from nnunet_axial.data.descriptions import Description
from nnunet_axial.inference.models import Logits, Model, Prepared
from nnunet_axial.inference.pipelining import overlapped

Scores = dict[str, Any]


@dataclass(frozen=True)
class Validation:
    model: Model
    cases: Any  # an nnU-Net dataset
    preprocessed: Path  # the dataset's folder
    fold_folder: Path
    saves_probabilities: bool

    @property
    def summary_path(self) -> Path:
        return self.fold_folder / "validation" / "summary.json"

    def run(self, log: Callable[[str], None]) -> Scores | None:
        """Under DDP the ranks share the cases, and only the first returns the summary."""
        is_ddp = distributed.is_available() and distributed.is_initialized()
        rank, ranks = (distributed.get_rank(), distributed.get_world_size()) if is_ddp else (0, 1)
        self.summary_path.unlink(missing_ok=True)
        own = []
        case_ids = self.cases.identifiers[rank::ranks]
        for case_id, outcome in overlapped(case_ids, self.read, self.compute, self.write):
            own.append(outcome.result())
            log(f"Validated {case_id}")
        by_rank = [own] * ranks
        if is_ddp:
            distributed.all_gather_object(by_rank, own)
        return self.summarise([scores for part in by_rank for scores in part]) if rank == 0 else None

    def read(self, case_id: str) -> Prepared:
        data, _, previous, properties = self.cases.load_case(case_id)
        data = np.array(data[:])
        if previous is not None:
            data = self.model.with_earlier_labels(data, previous[:])
        return Prepared(torch.from_numpy(data), properties)

    def compute(self, loaded: Prepared) -> Logits:
        return Logits(self.model.predict_logits(loaded.data), loaded.properties)

    def write(self, case_id: str, logits: Logits) -> Scores:
        model, name = self.model, case_id + self.model.dataset_json["file_ending"]
        reader = model.plans.image_reader_writer_class()
        staging = self.fold_folder / f"{case_id}.tmp"  # nnU-Net's writers write in place
        staging.mkdir(exist_ok=True)
        reader.write_seg(model.restore_labels(logits).T, str(staging / name), logits.properties)
        description = Description(self.preprocessed / "dataset.json", model.dataset_json)
        choose_convention([description], [case_id]).mark_validation(staging / name)
        if self.saves_probabilities:
            probabilities = model.restore_probabilities(logits).transpose(0, 3, 2, 1)
            np.savez_compressed(staging / f"{case_id}.npz", probabilities=probabilities)
            save_pickle(logits.properties, str(staging / f"{case_id}.pkl"))
        _move_files(staging, self.summary_path.parent)
        for stage, folder in next_stages(model.plans, model.configuration, self.preprocessed).items():
            self._write_for_next_stage(case_id, logits, folder, staging)
            _move_files(staging, self.fold_folder.parent / "predicted_next_stage" / stage)
        shutil.rmtree(staging)
        labels = model.labels
        return compute_metrics(
            str(self.preprocessed / "gt_segmentations" / name),
            str(self.summary_path.with_name(name)),
            reader,
            labels.foreground_regions if labels.has_regions else labels.foreground_labels,
            labels.ignore_label,
        )

    def _write_for_next_stage(self, case_id: str, logits: Logits, data_folder: Path, staging: Path) -> None:
        model, kind = self.model, infer_dataset_class(str(data_folder))
        shape = kind(str(data_folder), [case_id]).load_case(case_id)[0].shape[1:]
        resample_and_save(
            logits.values.cpu(),
            shape,
            str(staging / case_id),
            model.plans,
            model.configuration,
            logits.properties,
            model.dataset_json,
            torch.get_num_threads(),
            kind,
        )

    def summarise(self, per_case: list[Scores]) -> Scores:
        """Write nnU-Net's summary.json, which marks the fold as finished."""

        def mean(rows: list[Scores]) -> dict[str, float]:
            columns = {key: [row[key] for row in rows if not np.isnan(row[key])] for key in rows[0]}
            return {key: float(np.mean(values)) if values else np.nan for key, values in columns.items()}

        means = {
            region: mean([case["metrics"][region] for case in per_case]) for region in per_case[0]["metrics"]
        }
        summary = {"metric_per_case": per_case, "mean": means, "foreground_mean": mean(list(means.values()))}
        for part in (*per_case, means):
            recursive_fix_for_json_export(part)
        partial = self.summary_path.with_suffix(".tmp")
        save_summary_json(summary, str(partial))
        partial.replace(self.summary_path)
        return summary


def next_stages(
    plans: PlansManager, configuration: ConfigurationManager, preprocessed: Path
) -> dict[str, Path]:
    """Each cascade that builds on this configuration, and its data. One without data is not in use."""
    stages = configuration.next_stage_names or ()
    folders = {stage: preprocessed / plans.get_configuration(stage).data_identifier for stage in stages}
    return {stage: folder for stage, folder in folders.items() if folder.is_dir()}


def _move_files(source: Path, destination: Path) -> None:
    destination.mkdir(parents=True, exist_ok=True)
    for path in list(source.iterdir()):
        path.replace(destination / path.name)
