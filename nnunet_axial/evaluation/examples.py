"""The cases of a comparison, from the worst to the best, and pictures of a few."""

import io
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from nnunet_axial.data.cases import LabelFile, Pairing
from nnunet_axial.data.images import Image
from nnunet_axial.data.legends import Key
from nnunet_axial.errors import InputError
from nnunet_axial.evaluation.comparison import Comparison, Contender
from nnunet_axial.evaluation.overlays import save_overlay
from nnunet_axial.evaluation.results import Results
from nnunet_axial.scoring.metrics import ABSENT, METRICS

WORST_SHOWN = ("Worst", "Second worst", "Third worst")
IGNORED = Key("not annotated", "#9CA3AF")


@dataclass(frozen=True)
class Cell:
    text: str
    order: float | str  # what its column is sorted by


@dataclass(frozen=True)
class CaseRow:
    number: int  # among the comparison's cases
    cells: list[Cell]


@dataclass(frozen=True)
class CaseTable:
    caption: str
    header: list[str]
    rows: list[CaseRow]


@dataclass(frozen=True)
class Example:
    number: int
    caption: str
    png: bytes


def _worst_first(comparison: Comparison) -> list[int]:
    """By the mean of all the runs, which favours none of them. Cases without any label come last."""
    name = comparison.main_metrics[0]
    scores = np.mean([comparison.case_means(each, name) for each in comparison.contenders], axis=0)
    return np.argsort(scores if METRICS[name].higher_is_better else -scores, kind="stable").tolist()


def case_table(comparison: Comparison) -> CaseTable:
    name = comparison.main_metrics[0]
    metric, regions = METRICS[name], comparison.regions_of(name)
    baseline, *others = comparison.contenders
    means = np.array([comparison.case_means(each, name) for each in comparison.contenders])
    by_region = np.mean([each.values[:, list(regions.values())] for each in comparison.contenders], axis=0)

    def weakest_region(scores: np.ndarray) -> Cell:
        if np.isnan(scores).all():
            return Cell(ABSENT, "")
        worst = np.nanargmin(scores) if metric.higher_is_better else np.nanargmax(scores)
        region = list(regions)[worst]
        return Cell(f"{region} ({metric.format(scores[worst])})", region)

    rows = []
    for number in _worst_first(comparison):
        own = means[:, number]
        cells = [Cell(comparison.cases[number], comparison.cases[number])]
        cells += [Cell(metric.format(score), float(score)) for score in own]
        cells += [Cell(metric.format(change, "+"), float(change)) for change in own[1:] - own[0]]
        cells += [weakest_region(by_region[number])] * (len(regions) > 1)
        rows.append(CaseRow(number, cells))
    changes = [f"{each.name} \N{MINUS SIGN} {baseline.name}" for each in others]
    header = ["Case", *(each.name for each in comparison.contenders), *changes]
    header += ["Weakest region"] * (len(regions) > 1)
    caption = (
        f"{comparison.heading(name)} of each case, as a mean of its regions, with the worst cases first. "
        "Click a heading to sort by it."
    )
    return CaseTable(caption, header, rows)


def examples(comparison: Comparison) -> list[Example]:
    shown = [contender for contender in comparison.contenders if contender.run]
    if not shown:
        return []
    name = comparison.main_metrics[0]
    scores = {each.name: comparison.case_means(each, name) for each in shown}
    ranking = [number for number in _worst_first(comparison) if not np.isnan(scores[shown[0].name][number])]
    places = dict(zip(ranking[: len(ranking) // 2 or 1], WORST_SHOWN, strict=False))
    places.setdefault(ranking[-1], "Best")
    places.setdefault(ranking[len(ranking) // 2], "Median")

    found = []
    for number in sorted(places, key=ranking.index):
        listed = ", ".join(f"{title} {METRICS[name].format(own[number])}" for title, own in scores.items())
        caption = (
            f"{places[number]} case, {comparison.cases[number]}. "
            f"{comparison.heading(name)}, as a mean of the regions: {listed}."
        )
        found.append(Example(number, caption, _picture(shown, number)))
    return found


def _picture(contenders: list[Contender], number: int) -> bytes:
    run, pairing = contenders[0].run, contenders[0].paired[number]
    assert run
    convention, scheme = run.convention, pairing.case.scheme
    stored = convention.read_labels(pairing.reference.path)

    def labels_in(file: LabelFile, image: Image) -> np.ndarray:
        is_annotated = image.voxels[0] != file.scheme.ignore
        return convention.translate(image.voxels[0] * is_annotated, file.scheme, scheme, file.path)

    reference, legend = labels_in(pairing.reference, stored), convention.legend(scheme)
    if pairing.reference.scheme.ignore is not None:
        unused = max(legend) + 1
        reference = np.where(
            stored.voxels[0] == pairing.reference.scheme.ignore, np.uint16(unused), reference
        )
        legend[unused] = IGNORED
    files = {each.name: each.paired[number].prediction for each in contenders}
    predictions = {
        name: labels_in(file, convention.read_labels(file.path)) for name, file in files.items() if file
    }
    title, scan = _scan_of(run, pairing, stored)
    png = io.BytesIO()
    save_overlay(png, scan, reference, predictions, legend, title)
    return png.getvalue()


def _scan_of(run: Results, pairing: Pairing, reference: Image) -> tuple[str, Image]:
    """The channels to show, and their title."""
    convention, paths = run.convention, run.scans(pairing.case.id)
    modalities = convention.scheme.modalities
    with suppress(InputError):  # the labels are worth seeing without their scan
        scan = convention.read(replace(pairing.case, images=paths)) if paths else None
        if scan and scan.shape == reference.shape:
            if len(paths) == 1 and len(modalities) in (3, 4):  # one colour picture
                return "Image", replace(scan, voxels=scan.voxels[:3])
            channel = convention.shown_channel
            return modalities[channel], replace(scan, voxels=scan.voxels[channel : channel + 1])
    return "No scan in nnUNet_raw", replace(reference, voxels=np.zeros_like(reference.voxels))
