"""The container's entry point: python entrypoint.py [INPUT [OUTPUT]], by default /input and /output.

INPUT holds a folder for each case, or one case's files. OUTPUT gets `<id>.nii.gz` and nothing else.
"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from nnunet_axial.errors import InputError
from nnunet_axial.storage import atomic_write, read_json

TIME_LIMIT_HOURS = 8


def run(folder: Path, source: Path = Path("/input"), output: Path = Path("/output")) -> None:
    started = time.perf_counter()  # before PyTorch is imported, which the challenge's clock counts too
    from nnunet_axial.errors import refuse_faults
    from nnunet_axial.inference.batch import predict_folder
    from nnunet_axial.inference.models import Logits, Perturbation, Prepared
    from nnunet_axial.inference.predictor import Predictor, Sizes

    # Cases overlap, so the time between two deliveries is not the time of either.
    network_seconds: list[float] = []

    class TimedPredictor(Predictor):
        def compute(self, prepared: list[Prepared], perturb: Perturbation | None = None) -> list[Logits]:
            before = time.perf_counter()
            logits = super().compute(prepared, perturb)
            network_seconds.append(time.perf_counter() - before)
            return logits

    if output.resolve().is_relative_to(source.resolve()):
        raise InputError(f"The output, {output}, must lie outside the input.")
    output.mkdir(parents=True, exist_ok=True)
    settings = read_json(folder / "settings.json")
    predictor = TimedPredictor([folder / name for name in settings["models"]], **settings["predictor"])
    loaded = time.perf_counter()
    print(f"Loaded on {predictor.models[0].device} in {loaded - started:.1f} s", flush=True)

    # `predict` keeps records beside its predictions, which the challenges would reject.
    with TemporaryDirectory() as work:

        def deliver(case_id: str, sizes: Sizes) -> None:
            with atomic_write(output / f"{case_id}.nii.gz") as file:
                file.write(Path(work, f"{case_id}.nii.gz").read_bytes())
            print(f"{case_id}: {network_seconds.pop(0):.1f} s in the network", flush=True)

        report = predict_folder(predictor, source, work, edition=settings["edition"], on_case=deliver)
    finished = time.perf_counter()
    if count := len(report.sizes):
        each = (finished - loaded) / count
        print(f"Wrote {count} predictions to {output}, in the labels of {report.describe_labels()}.")
        print(
            f"{finished - started:.1f} s in all. With reading and writing, {each:.1f} s a case: about "
            f"{TIME_LIMIT_HOURS * 3600 / each:,.0f} such cases fit in {TIME_LIMIT_HOURS} hours here."
        )
    refuse_faults(report.faults, "Those cases were not predicted.")


if __name__ == "__main__":
    if len(sys.argv) > 3 or any(argument.startswith("-") for argument in sys.argv[1:]):
        sys.exit(__doc__)
    try:
        run(Path(__file__).parent, *map(Path, sys.argv[1:]))
    except (InputError, OSError) as error:
        sys.exit(f"Error: {error}")
