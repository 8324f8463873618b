"""AABTS-Net and LGMSU-Net for nnU-Net v2. Imported at every Python start, so it stays light."""

import os

__version__ = "0.1.0"

# Each public name, and the module that defines it. They load on first use.
_PUBLIC = {
    "convert_dataset": "conversion",
    "train_variants": "training.launch",
    "Predictor": "inference.predictor",
    "predict_folder": "inference.batch",
    "evaluate_folders": "evaluation.evaluate",
    "read_table": "evaluation.tables",
    "write_table": "evaluation.tables",
    "compare_runs": "evaluation.comparison",
    "write_report": "evaluation.report",
    "tune_run": "evaluation.tuning",
    "save_rules": "evaluation.postprocessing",
    "export_onnx": "export.onnx_files",
    "InputError": "errors",
}
__all__ = ["register", *_PUBLIC]

TYPE_CHECKING = False  # type checkers go by the name, and importing `typing` would slow every start
if TYPE_CHECKING:
    from nnunet_axial.conversion import convert_dataset as convert_dataset
    from nnunet_axial.errors import InputError as InputError
    from nnunet_axial.evaluation.comparison import compare_runs as compare_runs
    from nnunet_axial.evaluation.evaluate import evaluate_folders as evaluate_folders
    from nnunet_axial.evaluation.postprocessing import save_rules as save_rules
    from nnunet_axial.evaluation.report import write_report as write_report
    from nnunet_axial.evaluation.tables import read_table as read_table
    from nnunet_axial.evaluation.tables import write_table as write_table
    from nnunet_axial.evaluation.tuning import tune_run as tune_run
    from nnunet_axial.export.onnx_files import export_onnx as export_onnx
    from nnunet_axial.inference.batch import predict_folder as predict_folder
    from nnunet_axial.inference.predictor import Predictor as Predictor
    from nnunet_axial.training.launch import train_variants as train_variants


def __getattr__(name: str) -> object:
    if name not in _PUBLIC:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f"{__name__}.{_PUBLIC[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_PUBLIC})


def register() -> None:
    """Let nnU-Net find our trainers, after any folders that the user has named."""
    ours = os.path.join(os.path.dirname(os.path.abspath(__file__)), "discovery")
    folders = [folder for folder in os.environ.get("nnUNet_extTrainer", "").split(os.pathsep) if folder]
    if ours not in folders:
        os.environ["nnUNet_extTrainer"] = os.pathsep.join([*folders, ours])
