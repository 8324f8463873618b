"""The `nnunet-axial` entry point."""

import os
import sys
from importlib import import_module

import typer

from nnunet_axial.errors import InputError
from nnunet_axial.stopping import exit_on_sigterm
from nnunet_axial.terminal import error_console

COMMANDS = (
    "doctor", "demo", "convert", "variants", "train", "predict", "evaluate", "compare", "tune",
    "noise", "heatmaps", "submit", "container", "export",
)  # fmt: skip

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def overview() -> None:
    """AABTS-Net and LGMSU-Net for nnU-Net v2, with fast prediction and a fair comparison."""


for name in COMMANDS:
    app.command()(getattr(import_module(f"nnunet_axial.cli.{name}"), name))


def main() -> None:
    # Child processes would import from the working folder, where a user's script may have a library's name.
    os.environ["PYTHONSAFEPATH"] = "1"
    try:
        with exit_on_sigterm():
            app()
    except (InputError, OSError) as error:
        error_console.print(f"Error: {error}")
        sys.exit(1)
    except MemoryError:
        error_console.print(
            "Error: the memory ran out. Free some, or where a command has --workers, lower it."
        )
        sys.exit(1)
