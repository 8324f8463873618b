"""This installation, as a wheel and a list of pinned requirements."""

import base64
import hashlib
import zipfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

import nnunet_axial

DISTRIBUTION = "nnunet-axial"
# PyTorch's Linux wheel chooses these itself. Pins from another of its builds would conflict with it.
GPU_LIBRARIES = ("nvidia-", "cuda-", "triton")
PYTORCH, PYTORCH_INDEX = ("torch", "torchvision"), "https://download.pytorch.org/whl"
WHEEL = b"Wheel-Version: 1.0\nGenerator: nnunet-axial\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def pinned_requirements() -> list[str]:
    """Everything that we need, directly or not, at its installed version."""
    versions: dict[str, str] = {}
    waiting, visited = [(DISTRIBUTION, "")], set()
    while waiting:
        name, extra = entry = waiting.pop()
        if entry in visited or name.startswith(GPU_LIBRARIES):
            continue
        visited.add(entry)
        try:
            installed = metadata.distribution(name)
        except metadata.PackageNotFoundError:
            continue  # needed only on Linux, so pip chooses it there
        version = Version(installed.version)
        is_gpu_build = name in PYTORCH and (version.local or "").startswith(("cu", "rocm"))
        versions[name] = str(version) if is_gpu_build else version.public  # PyPI's build in place of `+cpu`
        for needed in map(Requirement, installed.requires or ()):
            on_linux = {
                "extra": extra,
                "sys_platform": "linux",
                "platform_system": "Linux",
                "os_name": "posix",
            }
            if not needed.marker or needed.marker.evaluate(on_linux):
                waiting += [(canonicalize_name(needed.name), each) for each in ("", *needed.extras)]
    builds = {Version(version).local for version in versions.values()} - {None}
    indexes = [f"--extra-index-url {PYTORCH_INDEX}/{build}" for build in sorted(map(str, builds))]
    return indexes + [
        f"{name}=={version}" for name, version in sorted(versions.items()) if name != DISTRIBUTION
    ]


def write_wheel(folder: Path) -> Path:
    """Pack the code that is running. Building it would need a checkout, which a user may not have."""
    installed, package = metadata.distribution(DISTRIBUTION), Path(nnunet_axial.__file__).parent
    name = f"nnunet_axial-{installed.version}"
    files = {
        path.relative_to(package.parent).as_posix(): path.read_bytes()
        for path in sorted(package.rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    }
    for path in installed.files or ():
        if path.name in ("nnunet_axial.pth", "METADATA", "entry_points.txt", "LICENSE"):
            files[path.as_posix()] = path.read_binary()
    files[f"{name}.dist-info/WHEEL"] = WHEEL
    record = [f"{path},sha256={_digest(content)},{len(content)}\n" for path, content in files.items()]
    files[f"{name}.dist-info/RECORD"] = "".join([*record, f"{name}.dist-info/RECORD,,\n"]).encode()

    wheel = folder / f"{name}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as archive:
        for member, content in files.items():
            archive.writestr(member, content)
    return wheel


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
