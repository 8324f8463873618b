"""What goes into each attention module and what comes out: Figure 4 of the LGMSU-Net paper."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from acvl_utils.cropping_and_padding.bounding_boxes import crop_and_pad_nd
from matplotlib.figure import Figure
from torch import Tensor, nn

from nnunet_axial.brats.cases import Scan
from nnunet_axial.errors import InputError
from nnunet_axial.inference.predictor import Predictor
from nnunet_axial.networks.attention import ResidualAxialAttention
from nnunet_axial.networks.lgmsu import ATTENTION_KINDS
from nnunet_axial.networks.resizing import upsample
from nnunet_axial.storage import atomic_write


@dataclass(frozen=True)
class HeatMap:
    """Mean absolute activation over the channels, on one slice of the patch."""

    size: tuple[int, ...]  # of the module's feature map
    before: np.ndarray
    after: np.ndarray


@torch.inference_mode()
def heat_maps(predictor: Predictor, scan: Scan) -> tuple[np.ndarray, list[HeatMap]]:
    """The last channel's slice with the most predicted tumour, and its maps from fine to coarse."""
    model = predictor.models[0]
    network, patch_size = model.networks[0], model.configuration.patch_size
    kinds = {*ATTENTION_KINDS.values(), ResidualAxialAttention}
    modules = [module for module in network.modules() if type(module) in kinds]
    if not modules:
        raise InputError(f"{predictor.folders[0]} has no attention module.")
    data, _ = predictor.prepare(scan.channels, scan.spacing_mm)[0]
    tumour = model.tumour_probabilities(model.predict_logits(data, mirroring=False)).amax(0) > 0.5
    depth = int(tumour.sum((1, 2)).argmax()) if tumour.any() else len(tumour) // 2
    middle = (
        tumour[depth].nonzero().float().mean(0).tolist() if tumour.any() else np.array(tumour.shape[1:]) / 2
    )
    box = []
    for centre, length, extent in zip((depth, *middle), tumour.shape, (1, *patch_size)[-3:], strict=True):
        start = min(max(int(centre) - extent // 2, 0), length - extent)
        start = start // 2 if start < 0 else start  # a scan smaller than the patch lies in its middle
        box.append([start, start + extent])
    patch, shown = crop_and_pad_nd(data, box), depth - box[0][0]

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
    return patch[-1, shown].numpy(), sorted(maps, key=lambda each: each.size, reverse=True)


def save_heat_maps(path: Path, image: np.ndarray, image_title: str, maps: list[HeatMap]) -> None:
    figure = Figure(figsize=(9, 2.9 * len(maps)), layout="constrained")
    for axes, each in zip(figure.subplots(len(maps), 3, squeeze=False), maps, strict=True):
        size = "x".join(map(str, each.size))
        axes[0].imshow(image, cmap="gray")
        for axis, values in zip(axes[1:], (each.before, each.after), strict=True):
            figure.colorbar(axis.imshow(values, cmap="magma"), ax=axis, shrink=0.8)
        for axis, title in zip(axes, (image_title, f"Input at {size}", f"Output at {size}"), strict=True):
            axis.set_title(title)
            axis.set_axis_off()
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=130)
