"""Each fold of a model as an ONNX file, checked in ONNX Runtime, beside a description for its deployer."""

import logging
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from nnunet_axial.data.run_folders import CheckpointName
from nnunet_axial.errors import InputError
from nnunet_axial.export.description import INPUT, OUTPUT, describe, file_names, input_channels
from nnunet_axial.inference.models import Model
from nnunet_axial.inference.predictor import Predictor
from nnunet_axial.outputs import Outputs
from nnunet_axial.storage import json_text

DESCRIPTION = "model.json"
PACKAGES = ("onnx", "onnxscript", "onnxruntime")
OPSET = 20
TOLERANCE = 1e-3  # as a share of the largest logit


@dataclass(frozen=True)
class Export:
    description: Path
    errors: dict[Path, float]  # of each file against PyTorch, as a share of the largest logit


def export_onnx(
    model: Path | str,
    output: Path | str,
    *,
    folds: Sequence[int | str] = (),
    checkpoint: CheckpointName = "final",
    overwrite: bool = False,
) -> Export:
    """Writes all of the files, or none."""
    if missing := [name for name in PACKAGES if not find_spec(name)]:
        raise InputError(f"Exporting needs {', '.join(missing)}. In the clone, run: pip install '.[onnx]'")
    predictor = Predictor(model, folds=folds, checkpoint=checkpoint, device="cpu", precision="fp32")
    stages, outputs = predictor.models[0].stages, Outputs(Path(output), overwrite)
    names = file_names(stages)
    outputs.claim(DESCRIPTION, *(name for own in names for name in own))
    errors = {}
    with outputs.staging(DESCRIPTION) as staged:
        staged.write_bytes(json_text(describe(predictor)).encode())
        for stage, own_names in zip(stages, names, strict=True):
            for network, source, name in zip(stage.networks, stage.checkpoints, own_names, strict=True):
                write_onnx(network, _trial_input(stage, 2), staged.with_name(name), source)
                error = relative_error(network, staged.with_name(name), _trial_input(stage, 1))
                if not error <= TOLERANCE:
                    raise InputError(
                        f"{source} gives other logits in ONNX Runtime than in PyTorch: they differ by "
                        f"{error:.2g} of the largest. Nothing was written."
                    )
                errors[outputs.folder / name] = error
    return Export(outputs.folder / DESCRIPTION, errors)


def _trial_input(model: Model, batch: int) -> Tensor:
    """Noise, with the flat background of a masked scan at one side."""
    shape = (batch, input_channels(model), *model.configuration.patch_size)
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(batch))
    noise[..., : shape[-1] // 4] = 0
    return noise


def write_onnx(network: nn.Module, example: Tensor, path: Path, source: Path) -> None:
    """For any batch of the example's patch. The example needs two or more, or its batch would be fixed."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):  # of PyTorch's own deprecations
            program = torch.onnx.export(
                network,
                (example,),
                input_names=[INPUT],
                output_names=[OUTPUT],
                dynamic_shapes=({0: "batch"},),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise InputError(f"PyTorch cannot turn the network of {source} into ONNX: {cause}") from error
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which name the user's folders
    program.save(path, external_data=False)


def relative_error(network: nn.Module, path: Path, image: Tensor) -> float:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (found,) = session.run([OUTPUT], {INPUT: image.numpy()})
    with torch.inference_mode():
        expected = network(image).numpy()
    return float(np.abs(found - expected).max() / np.abs(expected).max())
