"""The validation at the end of training: nnU-Net's files, from the faster predictor."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nnunetv2.evaluation.evaluate_predictions import compute_metrics, save_summary_json
from nnunetv2.inference.export_prediction import export_prediction_from_logits, resample_and_save
from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class
from nnunetv2.utilities.json_export import recursive_fix_for_json_export
from nnunetv2.utilities.label_handling.label_handling import convert_labelmap_to_one_hot
from torch import Tensor, distributed

from nnunet_axial.inference.models import Model, Properties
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
        for case_id, outcome in overlapped(
            self.cases.identifiers[rank::ranks], self.read, self.compute, self.write
        ):
            own.append(outcome.result())
            log(f"Validated {case_id}")
        by_rank = [own] * ranks
        if is_ddp:
            distributed.all_gather_object(by_rank, own)
        return self.summarise([scores for part in by_rank for scores in part]) if rank == 0 else None

    def read(self, case_id: str) -> tuple[Tensor, Properties]:
        data, _, previous, properties = self.cases.load_case(case_id)
        data = np.array(data[:])
        if previous is not None:
            one_hot = convert_labelmap_to_one_hot(
                previous[:], self.model.labels.foreground_labels, data.dtype
            )
            data = np.vstack([data, one_hot])
        return torch.from_numpy(data), properties

    def compute(self, loaded: tuple[Tensor, Properties]) -> tuple[Tensor, Properties]:
        return self.model.predict_logits(loaded[0]), loaded[1]

    def write(self, case_id: str, computed: tuple[Tensor, Properties]) -> Scores:
        model, (logits, properties) = self.model, computed
        staging = self.fold_folder / f"{case_id}.tmp"  # nnU-Net writes in place
        staging.mkdir(exist_ok=True)
        export_prediction_from_logits(
            logits, properties, model.configuration, model.plans, model.dataset_json, str(staging / case_id),
            self.saves_probabilities, torch.get_num_threads(),
        )  # fmt: skip
        _move_files(staging, self.summary_path.parent)
        for stage in model.configuration.next_stage_names or ():
            folder = self.preprocessed / model.plans.get_configuration(stage).data_identifier
            if not folder.is_dir():  # nobody is training that stage
                continue
            kind = infer_dataset_class(str(folder))
            resample_and_save(
                logits, kind(str(folder), [case_id]).load_case(case_id)[0].shape[1:], str(staging / case_id),
                model.plans, model.configuration, properties, model.dataset_json, torch.get_num_threads(),
                kind,
            )  # fmt: skip
            _move_files(staging, self.fold_folder.parent / "predicted_next_stage" / stage)
        shutil.rmtree(staging)
        name, labels = case_id + model.dataset_json["file_ending"], model.labels
        return compute_metrics(
            str(self.preprocessed / "gt_segmentations" / name),
            str(self.summary_path.with_name(name)),
            model.plans.image_reader_writer_class(),
            labels.foreground_regions if labels.has_regions else labels.foreground_labels,
            labels.ignore_label,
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


def _move_files(source: Path, destination: Path) -> None:
    destination.mkdir(parents=True, exist_ok=True)
    for path in list(source.iterdir()):
        path.replace(destination / path.name)
