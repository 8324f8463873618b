"""Training and prediction beside stock nnU-Net: `python -m benchmarks.speed`. Run nothing else meanwhile."""

import argparse
import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import torch

from benchmarks.fixtures import SIZES, prepare
from benchmarks.measuring import STOCK_PREDICT, Job, measure, table_row
from nnunet_axial.inference.devices import choose_device

GPU_SECONDS = 470


def rows(
    device: str, sizes: list[str], folder: Path, real: dict[str, Path | None]
) -> Iterator[tuple[str, Job, Job, str]]:
    """Title, the reference, ours, and the target."""
    on_gpu = device == "cuda"

    def work(name: str, compiled: bool = False, cores: int | None = None, **arguments) -> Job:
        environment = {"nnUNet_compile": str(compiled)} | ({"nnUNet_n_proc_DA": str(cores)} if cores else {})
        call = ("-m", "benchmarks.workloads", name, json.dumps(arguments | {"device": device}))
        return Job(call, tuple(environment.items()))

    def both(name: str, **arguments) -> tuple[Job, Job]:
        return work(name, variant="nnunet", **arguments), work(name, variant="aabts", **arguments)

    def predict(size: str, variant: str, *options: str, stock: bool = False) -> Job:
        paths = fixtures(size, folder, 4 if on_gpu else 2 if size == "small" else 1, real[size])
        if stock:
            call = ("-c", STOCK_PREDICT, "-i", paths["cases"], "-o", "OUT", "-m", paths[variant], "-f", "0")
            return Job((*call, "-device", device, *options))
        call = ("-m", "nnunet_axial", "predict", paths["cases"], "OUT", "--model", paths[variant])
        return Job((*call, "--device", device, *options))

    for size in sizes:
        patch, scan = f"{SIZES[size].patch.split(',')[0]}³", "x".join(map(str, SIZES[size].scan))
        stock = predict(size, "nnunet", stock=True)
        once, ours = predict(size, "nnunet", "--disable_tta", stock=True), "`nnunet-axial predict`"
        if on_gpu:
            eager = {"size": size, "variant": "aabts", "cores": 8}
            stock_step, our_step = both("step", size=size, cores=8)
            yield f"Step, 2 x {patch}, 8 loader cores, eager fp16", stock_step, our_step, "2"
            yield "The same in bf16", stock_step, work("step", **eager, precision="bf16"), ""
            yield "The same without channels-last", stock_step, work("step", **eager, channels_last=False), ""
            yield "The same with torch.compile", stock_step, work("step", **eager, compiled=True), "2"
            yield f"Step, 2 x {patch}, 4 loader cores, eager fp16", *both("step", size=size, cores=4), "2"
        else:
            stock_step, our_step = both("step", size=size)
            yield f"Forward, 1 x {patch}", *both("forward", size=size), "2.5"
            yield f"Step with loading, 2 x {patch}", stock_step, our_step, "2.7"
            yield f"Step in fp32, 2 x {patch}", stock_step, work("step", size=size, variant="aabts-fp32"), "1"
            recomputing = work("step", size=size, variant="aabts", activation_checkpointing=True)
            yield f"Step with activation checkpointing, 2 x {patch}", stock_step, recomputing, ""
            yield f"Loader CPU a sample, {patch}", *both("loader", size=size), "5"
            with_ours = predict(size, "aabts", "--disable_tta", stock=True)
            yield f"`nnUNetv2_predict` with our model, {scan}, no mirroring", once, with_ours, ""
            for variant, model in (("aabts", ""), ("nnunet", ", stock model")):
                in_int8 = predict(size, variant, "--precision", "int8")
                yield f"`nnunet-axial predict --precision int8`{model}, {scan}", stock, in_int8, "6"
            yield f"{ours}, stock model, {scan}", stock, predict(size, "nnunet"), "3"
            yield f"{ours}, {scan}, no mirroring", once, predict(size, "aabts", "--no-mirroring"), "3"
            yield (
                f"{ours}, stock model, {scan}, no mirroring",
                once,
                predict(size, "nnunet", "--no-mirroring"),
                "3",
            )
        yield f"`nnunet-axial predict`, {scan}", stock, predict(size, "aabts"), "2" if on_gpu else "3"
        for variant, model in (("aabts", ""), ("nnunet", ", stock model")):
            title = f"`nnunet-axial predict --fast`{model}, {scan}, against no mirroring"
            yield title, once, predict(size, variant, "--fast"), ""
    for batch in (4,) if on_gpu else (1, 4):
        unet, lgmsu = (work("flat_forward", variant=name, batch=batch) for name in ("unet", "lgmsu"))
        yield f"LGMSU-Net forward, {batch} x 240², against its U-Net", unet, lgmsu, "0.87"
    plain, tuned = (work("flat_step", is_plain=is_plain) for is_plain in (True, False))
    yield "LGMSU-Net step, 4 x 240², against itself in plain fp32", plain, tuned, "2"
    by_slice = work("flat_volume", precision=None)
    for precision in ("auto",) if on_gpu else ("auto", "int8"):
        title = f"LGMSU-Net on a volume, precision {precision}, against stock's slice loop"
        yield title, by_slice, work("flat_volume", precision=precision), "3"


fixtures = cache(lambda size, *others: prepare(SIZES[size], *others))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="cuda or cpu; default: the best one present")
    parser.add_argument(
        "--size", action="append", choices=SIZES, help="default: large on a GPU, both on a CPU"
    )
    parser.add_argument("--only", default="", help="a regular expression for the rows to run")
    for size, spacing in zip(SIZES, (2, 1), strict=True):
        parser.add_argument(
            f"--real-{size}", type=Path, help=f"BraTS cases at {spacing} mm; default: phantoms"
        )
    options = parser.parse_args()
    real = {size: getattr(options, f"real_{size}") for size in SIZES}
    device = choose_device(options.device).type
    deadline = time.time() + GPU_SECONDS if device == "cuda" else None
    hardware = torch.cuda.get_device_name() if deadline else torch.cpu.get_capabilities()["cpu_name"]
    table = sys.stdout
    print(f"{hardware}, {os.cpu_count()} cores, torch {torch.__version__}\n")
    print("| Work | Reference | Ours | Speed-up | Target |\n|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as name, open(os.devnull, "w") as sys.stdout:
        folder = Path(name)
        for root in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"):
            os.environ[root] = str(folder / root)
        for title, *jobs, target in rows(
            device, options.size or list(SIZES)[device == "cuda" :], folder, real
        ):
            if re.search(options.only, title):
                theirs, ours = (measure(job, folder, deadline) for job in jobs)
                print(table_row(title, theirs, ours, target), file=table, flush=True)
    sys.stdout = table


if __name__ == "__main__":
    main()
