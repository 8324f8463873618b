"""`--fast` and int8 beside nnU-Net's unmirrored tiles on OpenVINO in int8. Run nothing else meanwhile.

python -m benchmarks.rival RUN LABELLED_CASES [--only PATTERN]

It takes the run's first fold. The rival's packages are installed without the one that sends usage data:

    pip install --no-deps openvino nncf && pip install ninja pydot safetensors scikit-learn tabulate
"""

import argparse
import re
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import mean, median

import joblib
import torch
from torch import Tensor

from nnunet_axial import Predictor, evaluate_folders, predict_folder
from nnunet_axial.data.run_folders import RunFolder
from nnunet_axial.data.sources import open_source
from nnunet_axial.export.onnx_files import write_onnx
from nnunet_axial.inference.models import run_network
from nnunet_axial.inference.tiling import Tiling

CALIBRATION_TILES = 8
WAYS = {
    "The default": {},
    "`--precision int8`": {"precision": "int8"},
    "`--no-mirroring`": {"mirroring": False},
    "`--no-mirroring --precision int8`": {"mirroring": False, "precision": "int8"},
    "`--fast --precision half`": {"fast": True, "precision": "half"},
    "`--fast`": {"fast": True},
}


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def tiles_by_case(predictor: Predictor, source: Path) -> list[list[Tensor]]:
    """nnU-Net's, each as a batch of one."""
    model, by_case = predictor.models[0], []
    with open_source(source) as files:
        convention = predictor.labelling(None, files.names).convention
        for case in convention.find_cases(files).cases:
            (prepared,) = predictor.prepare(convention.read(case), convention)
            tiling = Tiling(prepared.data, [], model.configuration.patch_size, (), model.device)
            tiles = [tiling.volume[None, :, *tile] for tile in tiling.tiles]
            by_case.append([tile[:, :, 0] if tiling.is_2d else tile for tile in tiles])
    return by_case


def on_openvino(
    network: torch.nn.Module, calibration: list[Tensor], folder: Path
) -> Callable[[Tensor], object]:
    if find_spec("openvino_telemetry"):
        raise SystemExit("Uninstall openvino-telemetry first: it would send usage data.")
    import nncf
    import openvino

    path = folder / "network.onnx"
    write_onnx(network, torch.cat(calibration[:1] * 2), path, path)
    graph = openvino.convert_model(path, input=list(calibration[0].shape))
    with redirect_stdout(None):
        graph = nncf.quantize(
            graph, nncf.Dataset([tile.numpy() for tile in calibration]), subset_size=len(calibration)
        )
    compiled = openvino.compile_model(graph, "CPU", {"INFERENCE_NUM_THREADS": joblib.cpu_count()})
    return lambda tile: compiled(tile.contiguous().numpy(), share_outputs=True)


@torch.inference_mode()
def race_passes(runners: dict[str, Callable[[Tensor], object]], tiles: list[Tensor]) -> dict[str, float]:
    """In alternation, because a shared host drifts."""
    rounds = [[seconds_of(partial(run, tile)) for run in runners.values()] for tile in tiles]
    return dict(zip(runners, map(median, zip(*rounds[1:], strict=True)), strict=True))


def mean_dice(predictions: Path, references: Path) -> float:
    scores = evaluate_folders(predictions, references).table.scores
    return mean(value for own in scores.values() for (_, metric), value in own.items() if metric == "dice")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("cases", type=Path)
    parser.add_argument("--only", default="", help="a regular expression for the rows to run")
    options = parser.parse_args()
    load = partial(Predictor, options.run, folds=[RunFolder.open(options.run).first_fold()], device="cpu")
    exact = load(precision="fp32")
    by_case = tiles_by_case(exact, options.cases)
    tiles = [tile for own in by_case for tile in own]
    some = tiles[:: max(1, len(tiles) // CALIBRATION_TILES)]

    with tempfile.TemporaryDirectory() as name:
        rival = on_openvino(exact.models[0].networks[0], some, Path(name))
        ours = {
            each: partial(run_network, load(precision=each).models[0].networks[0])
            for each in ("half", "int8")
        }
        passes = race_passes({"OpenVINO": rival} | ours, some * 3)
        print(
            f"{joblib.cpu_count()} core(s). One pass:", ", ".join(f"{k} {v:.3f} s" for k, v in passes.items())
        )
        print("\n| Way | Seconds a case | Mean Dice |\n|---|---|---|")
        for number, (title, choices) in enumerate(WAYS.items()):
            if re.search(options.only, title):
                output = Path(name, str(number))
                seconds = seconds_of(partial(predict_folder, load(**choices), options.cases, output))
                dice = mean_dice(output, options.cases)
                print(f"| {title} | {seconds / len(by_case):.3g} | {dice:.4f} |", flush=True)
        seconds = sum(seconds_of(partial(rival, tile)) for tile in tiles)
        title = f"OpenVINO's passes alone, {len(tiles) / len(by_case):.1f} a case"
        print(f"| {title} | {seconds / len(by_case):.3g} | |")


if __name__ == "__main__":
    main()
