"""What a deployer must do around an exported network to get the labels that `predict` gives."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels

from nnunet_axial.conventions import Convention
from nnunet_axial.data.schemes import channel_names
from nnunet_axial.errors import InputError
from nnunet_axial.inference.models import Model
from nnunet_axial.inference.predictor import Predictor
from nnunet_axial.inference.tiling import TILE_DEVIATION, TILE_STEP
from nnunet_axial.storage import version_stamp

INPUT, OUTPUT = "image", "logits"


def file_names(stages: Sequence[Model]) -> list[list[str]]:
    """For each stage of a cascade, those of its folds."""
    prefixes = [*(f"stage_{number}_" for number in range(1, len(stages))), ""]
    return [
        [f"{prefix}{path.parent.name}.onnx" for path in stage.checkpoints]
        for prefix, stage in zip(prefixes, stages, strict=True)
    ]


def input_channels(model: Model) -> int:
    return determine_num_input_channels(model.plans, model.configuration, model.dataset_json)


def describe(predictor: Predictor) -> dict[str, Any]:
    """It names no case and no folder."""
    model, labelling = predictor.models[0], predictor.labelling()
    labels, stages = model.labels, model.stages
    values = labels.regions_class_order if labels.has_regions else labels.all_labels
    return version_stamp() | {
        "channels": list(channel_names(model.dataset_json)),
        "orientations": list(predictor.orientations[0] or labelling.convention.usual_orientations),
        "transpose": model.plans.transpose_forward,
        "stages": [_stage(*each) for each in zip(stages, file_names(stages), strict=True)],
        "outputs": predictor.output_names,
        "activation": "sigmoid" if labels.has_regions else "softmax",
        "output_values": list(map(int, values)),
        "labels": model.dataset_json["labels"],
        "written_values": _as_written(values, labelling.convention),
        "postprocessing": labelling.rules.describe() if labelling.rules else None,
    }


def _as_written(values: Sequence[int], convention: Convention) -> list[int] | None:
    """None for a BraTS model that does not say its edition."""
    try:
        written = convention.written_scheme()
    except InputError:
        return None
    voxels = np.array(values, convention.scheme.label_type).reshape(-1, 1, 1)
    return convention.translate(voxels, convention.scheme, written, "The model").ravel().tolist()


def _stage(model: Model, files: list[str]) -> dict[str, Any]:
    configuration = model.configuration
    patch_size = list(configuration.patch_size)
    return {
        "files": files,
        "input": {"name": INPUT, "shape": ["batch", input_channels(model), *patch_size]},
        "output": {"name": OUTPUT, "shape": ["batch", model.labels.num_segmentation_heads, *patch_size]},
        "previous_stage_values": list(map(int, model.labels.foreground_labels))
        if model.previous_stage
        else [],
        "preprocessor": configuration.preprocessor_name,
        "normalisation": [
            _normalisation(model, each) for each in range(len(configuration.use_mask_for_norm))
        ],
        "spacing": list(configuration.spacing),
        "resampling": {
            what: _resampling(model, key) for what, key in (("image", "data"), ("logits", "probabilities"))
        },
        "patch_size": patch_size,
        "tile_step": TILE_STEP,
        "tile_deviation": TILE_DEVIATION,
        "mirror_axes": list(model.mirror_axes),
    }


def _normalisation(model: Model, channel: int) -> dict[str, Any]:
    scheme = model.configuration.normalization_schemes[channel]
    described = {"scheme": scheme, "within_mask": model.configuration.use_mask_for_norm[channel]}
    if scheme != "CTNormalization":
        return described
    known = model.plans.foreground_intensity_properties_per_channel[str(channel)]
    clip = [known["percentile_00_5"], known["percentile_99_5"]]
    return described | {"clip": clip, "mean": known["mean"], "std": known["std"]}


def _resampling(model: Model, key: str) -> dict[str, Any]:
    entries = model.configuration.configuration
    return {"function": entries[f"resampling_fn_{key}"], **entries[f"resampling_fn_{key}_kwargs"]}
