"""What goes into each attention module and what comes out: Figure 4 of the LGMSU-Net paper."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from acvl_utils.cropping_and_padding.bounding_boxes import crop_and_pad_nd
from matplotlib.figure import Figure
from torch import Tensor, nn

from nnunet_axial.conventions import Convention
from nnunet_axial.data.cases import Case, FoundCases
from nnunet_axial.data.sources import open_source
from nnunet_axial.errors import InputError, refuse_faults
from nnunet_axial.inference.decisions import labels_from
from nnunet_axial.inference.models import Prepared
from nnunet_axial.inference.predictor import Predictor
from nnunet_axial.networks.attention import ResidualAxialAttention
from nnunet_axial.networks.lgmsu import ATTENTION_KINDS
from nnunet_axial.networks.resizing import upsample
from nnunet_axial.outputs import Outputs
from nnunet_axial.terminal import some_of


@dataclass(frozen=True)
class HeatMap:
    """Mean absolute activation over the channels, on one slice of the patch."""

    size: tuple[int, ...]  # of the module's feature map
    before: np.ndarray
    after: np.ndarray


@dataclass(frozen=True)
class HeatMaps:
    convention: Convention
    image: np.ndarray  # the slice of the last channel
    channel: str
    maps: list[HeatMap]  # from fine to coarse


def heat_maps(
    predictor: Predictor, source: Path | str, case_id: str | None = None, edition: str | None = None
) -> HeatMaps:
    """Of the one case in `source`, or of the one named, on the slice with the most predicted foreground."""
    with open_source(Path(source)) as files:
        convention = predictor.labelling(edition, files.names).convention
        scan = convention.read(_one_case(convention.find_cases(files), case_id, source))
    image, maps = _record(predictor, predictor.prepare(scan, convention)[0], len(scan.voxels) - 1)
    return HeatMaps(convention, image, convention.scheme.modalities[-1], maps)


def _one_case(found: FoundCases, case_id: str | None, source: Path | str) -> Case:
    chosen = [case for case in found.cases if case_id in (None, case.id)]
    if len(chosen) == 1:
        return chosen[0]
    refuse_faults([] if chosen else found.faults)
    offered = some_of([case.id for case in found.cases], 5)
    raise InputError(f"{source} holds {len(found.cases)} cases. Name one with --id: {offered}.")


def _patch_around(foreground: Tensor, patch_size: Sequence[int]) -> tuple[list[list[int]], int]:
    """The box of a patch around the fullest slice, and that slice's depth within it."""
    centre = [length // 2 for length in foreground.shape]
    if foreground.any():
        depth = int(foreground.sum((1, 2)).argmax())
        centre = [depth, *foreground[depth].nonzero().float().mean(0).int().tolist()]
    box = []
    for middle, length, extent in zip(centre, foreground.shape, (1, *patch_size)[-3:], strict=True):
        start = min(max(middle - extent // 2, 0), length - extent)
        if start < 0:  # a scan smaller than the patch lies in its middle
            start //= 2
        box.append([start, start + extent])
    return box, centre[0] - box[0][0]


@torch.inference_mode()
def _record(predictor: Predictor, prepared: Prepared, channel: int) -> tuple[np.ndarray, list[HeatMap]]:
    model = predictor.models[0]
    network, patch_size = model.networks[0], model.configuration.patch_size
    kinds = {*ATTENTION_KINDS.values(), ResidualAxialAttention}
    modules = [module for module in network.modules() if type(module) in kinds]
    if not modules:
        raise InputError(f"{predictor.runs[0].path} has no attention module.")
    data, _ = model.inputs(prepared, mirroring=False)
    logits = model.predict_logits(data, mirroring=False)
    labels = labels_from(logits, model.labels, threshold=0)
    box, shown = _patch_around(torch.from_numpy(labels > 0), patch_size)
    patch = crop_and_pad_nd(data, box)

    def strength(features: Tensor) -> np.ndarray:
        full_size = upsample(features.float().abs().mean(1, keepdim=True), patch_size)
        return full_size.reshape(patch.shape[1:])[shown].cpu().numpy()

    maps = []

    def record(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        maps.append(HeatMap(tuple(output.shape[2:]), strength(inputs[0]), strength(output)))

    hooks = [module.register_forward_hook(record) for module in modules]
    try:
        network(patch.reshape(1, -1, *patch_size).to(model.device))
    finally:
        for hook in hooks:
            hook.remove()
    return patch[channel, shown].numpy(), sorted(maps, key=lambda each: each.size, reverse=True)


def save_heat_maps(path: Path, found: HeatMaps, overwrite: bool = False) -> None:
    image, image_title, maps = found.image, found.channel, found.maps
    figure = Figure(figsize=(9, 2.9 * len(maps)), layout="constrained")
    for axes, each in zip(figure.subplots(len(maps), 3, squeeze=False), maps, strict=True):
        size = "x".join(map(str, each.size))
        axes[0].imshow(image, cmap="gray")
        for axis, values in zip(axes[1:], (each.before, each.after), strict=True):
            figure.colorbar(axis.imshow(values, cmap="magma"), ax=axis, shrink=0.8)
        for axis, title in zip(axes, (image_title, f"Input at {size}", f"Output at {size}"), strict=True):
            axis.set_title(title, parse_math=False)
            axis.set_axis_off()
    with Outputs(path.parent, overwrite).staging(path.name) as file:
        figure.savefig(file, format="png", dpi=130)
