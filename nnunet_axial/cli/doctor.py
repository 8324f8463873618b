"""`nnunet-axial doctor`."""

from nnunet_axial.cli.options import DeviceOption
from nnunet_axial.errors import InputError
from nnunet_axial.terminal import console


def doctor(device: DeviceOption = None) -> None:
    """Check this installation, in text that can go into a bug report. With a GPU, time it too."""
    try:
        from nnunet_axial.analysis.doctor import check_installation
    except (ImportError, RuntimeError) as error:  # such as a torchvision that is not this PyTorch's
        raise InputError(f"A library does not load: {error}. `pip check` may say why.") from error

    failed = []
    for check in check_installation(device):
        console.print(f"{'ok  ' if check.passed else 'FAIL'}  {check.subject}: {check.text}")
        failed += [] if check.passed else [check.subject]
    if failed:
        raise InputError(f"Put right: {', '.join(failed)}.")
    console.print("Next: nnunet-axial demo")
