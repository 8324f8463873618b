"""Finding cases and label files that are named as nnU-Net names them."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from glob import escape
from pathlib import Path

from nnunet_axial.data.cases import LABEL_FOLDERS, Case, FoundCases, LabelFiles
from nnunet_axial.data.descriptions import ListedCase, read_description
from nnunet_axial.data.records import has_records
from nnunet_axial.data.schemes import Scheme
from nnunet_axial.data.sources import PICTURE_ENDINGS, Source, ending_of, split_channel, stem_of
from nnunet_axial.errors import InputError

Channels = dict[int | None, list[Path]]  # by number; under None, files that have none
REFERENCE, PREDICTION = "label file", "prediction"
COLOUR_CHANNELS = (1, 3, 4)  # what one picture can hold


def listed_cases(source: Source) -> dict[str, ListedCase]:
    """Empty unless the source is a dataset that lists its files under the `dataset` key."""
    path = source.path / "dataset.json"
    is_dataset = path.is_file() and not path.with_name("plans.json").exists()
    return read_description(path).listed_cases() if is_dataset else {}


def find_cases(source: Source, scheme: Scheme, endings: Collection[str]) -> FoundCases:
    """`<id>_0000` files, at any depth. A file without a number is a whole case."""
    if listed := listed_cases(source):
        return FoundCases([Case(name, c.images, c.labels, scheme) for name, c in listed.items()])
    written = {folder for folder in source.folders if has_records(folder) and folder != source.path}
    by_case: dict[str, Channels] = defaultdict(lambda: defaultdict(list))
    for path in _with_other_channels(source):
        is_scan = path.parent.name not in LABEL_FOLDERS and path.parent not in written
        if is_scan and ending_of(path) in endings:
            case_id, number = split_channel(path)
            by_case[case_id][number].append(path)
    if not by_case:
        wanted = " or ".join(sorted(endings))
        raise InputError(f"Found no case in {source.path}. This model reads <id>_0000 files in {wanted}.")

    found = FoundCases()
    for case_id, channels in sorted(by_case.items()):
        try:
            images = _in_channel_order(channels, scheme)
        except InputError as error:
            found.faults.append(f"{case_id}: {error}")
        else:
            found.cases.append(Case(case_id, images, _labels_of(case_id, images[0]), scheme))
    return found


def _with_other_channels(source: Source) -> list[Path]:
    """One numbered file stands for its case."""
    if source.files != [source.path.absolute()]:
        return source.files
    (path,) = source.files
    case_id, number = split_channel(path)
    pattern = escape(case_id) + "_" + "[0-9]" * 4 + ending_of(path)
    return [path] if number is None else sorted({path, *path.parent.glob(pattern)})


def _in_channel_order(channels: Channels, scheme: Scheme) -> tuple[Path, ...]:
    numbers = sorted(number for number in channels if number is not None)
    groups = [channels[number] for number in numbers] or [channels[None]]
    for paths in groups:
        if len(paths) > 1:
            raise InputError(f"it occurs twice, as {paths[0]} and as {paths[1]}.")
    # A picture may hold several channels, so they are counted again once it is read.
    may_be_whole = not numbers or any(
        len(groups) * count == len(scheme.modalities) for count in COLOUR_CHANNELS
    )
    if numbers != list(range(len(numbers))) or not may_be_whole:
        have = ", ".join(paths[0].name for paths in groups)
        raise InputError(f"{groups[0][0].parent} has {have}, but needs {describe_channels(scheme)}.")
    return tuple(paths[0] for paths in groups)


def describe_channels(scheme: Scheme) -> str:
    return ", ".join(f"_{number:04d} ({name})" for number, name in enumerate(scheme.modalities))


def _labels_of(case_id: str, image: Path) -> Path | None:
    """In `labelsTr` for an image in `imagesTr`, and so on; or else beside it."""
    name = case_id + ending_of(image)
    sibling = image.parent.with_name(image.parent.name.replace("images", "labels") or "labels")
    candidates = (sibling / name, image.with_name(name))
    return next((path for path in candidates if path != image and path.is_file()), None)


def find_label_files(source: Source, kind: str, endings: Collection[str] | None = None) -> LabelFiles:
    """`<id>` files, at any depth. `kind` is REFERENCE or PREDICTION."""
    listed = {case_id: case.labels for case_id, case in listed_cases(source).items()}
    if listed and kind == REFERENCE:
        return LabelFiles(listed)
    wanted = [path for path in source.files if endings is None or ending_of(path) in endings]
    if endings is None:  # beside scans, a picture is no more than a preview
        wanted = [path for path in wanted if ending_of(path) not in PICTURE_ENDINGS] or wanted
    if kind == PREDICTION and any(folder.name.startswith("images") for folder in source.folders):
        wanted = [path for path in wanted if path.parent.name not in LABEL_FOLDERS]  # the dataset's own
    by_case = defaultdict(list)
    for path in _without_scans(wanted):
        by_case[stem_of(path)].append(path)
    if not by_case:
        in_format = f" in {' or '.join(sorted(endings))}" if endings else ""
        raise InputError(f"Found no {kind}{in_format} in {source.path}.")
    found = LabelFiles()
    for case_id, paths in sorted(by_case.items()):
        found.add(case_id, paths, kind)
    return found


def _without_scans(files: list[Path]) -> Iterable[Path]:
    stems = set(map(stem_of, files))
    for path in files:
        case_id, number = split_channel(path)
        is_channel = number is not None and case_id in stems
        is_plot = path.name == "progress.png"  # nnU-Net's, in each fold
        if not (is_channel or is_plot or path.parent.name.startswith("images")):
            yield path
