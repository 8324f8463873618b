"""Write a comparison as one HTML page that needs no other file, and its tables for other documents."""

import io
import re
from base64 import b64encode
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from nnunet_axial import __version__
from nnunet_axial.data.nifti import read_labels, read_volume, shape_mismatch
from nnunet_axial.errors import InputError
from nnunet_axial.evaluation import figures, findings
from nnunet_axial.evaluation.comparison import Comparison
from nnunet_axial.evaluation.overlays import save_overlay
from nnunet_axial.outputs import csv_text, prepare_output, write_text
from nnunet_axial.scoring.metrics import METRICS

SIGNATURE = "Written by nnunet-axial compare"
OPENINGS = {
    ".html": f"<!DOCTYPE html>\n<!-- {SIGNATURE}",
    ".md": f"<!-- {SIGNATURE}",
    ".tex": f"% {SIGNATURE}",
    ".csv": "model,baseline,region,metric,",
}
LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}",
    "±": r"$\pm$", "†": r"$^\dagger$", "‡": r"$^\ddagger$", findings.ABSENT: "--", "\N{MINUS SIGN}": "$-$",
}  # fmt: skip


@dataclass(frozen=True)
class Example:
    caption: str
    png: bytes


def report_paths(out: Path) -> list[Path]:
    """The files that a report takes, checked before the long work starts."""
    if out.suffix.lower() != ".html":
        raise InputError(f"--out must name an .html file, not {out}.")
    paths = [out, *(out.with_suffix(suffix) for suffix in list(OPENINGS)[1:])]
    for path in paths:
        prepare_output(path, OPENINGS[path.suffix.lower()])
    return paths


def write_report(comparison: Comparison, out: Path, *, overlays: bool = True) -> list[Path]:
    paths = report_paths(out)
    content = {
        "signature": f"{SIGNATURE} {__version__}",
        "names": [contender.name for contender in comparison.contenders],
        "verdicts": findings.verdicts(comparison),
        "basis": findings.basis(comparison),
        "notes": comparison.notes,
        "method": findings.method(comparison),
        "summaries": findings.summary_tables(comparison),
        "differences": [findings.difference_table(comparison, each) for each in comparison.contenders[1:]],
        "models": [table for table in (findings.model_table(comparison),) if table],
        "settings": [table for table in (findings.settings_table(comparison),) if table],
        "box_plots": figures.box_plots(comparison),
        "difference_plots": figures.difference_plots(comparison),
        "learning_curves": figures.learning_curves(comparison),
        "examples": _examples(comparison) if overlays else [],
    }
    templates = _templates()
    texts = [templates.get_template(f"report{path.suffix.lower()}").render(content) for path in paths[:-1]]
    for path, text in zip(paths, [*texts, csv_text(findings.statistics_rows(comparison))], strict=True):
        write_text(path, text)
    return paths


def _typeset(text: str) -> str:
    """On one line, and with true minus signs."""
    return re.sub(r"(?<![^ (])-(?=\d)", "\N{MINUS SIGN}", " ".join(text.split()))


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>#|~&$]", r"\\\g<0>", _typeset(text))


def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("nnunet_axial.evaluation"),
        autoescape=select_autoescape(["html"]),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {
        "typeset": _typeset,
        "markdown": _markdown,
        "latex": lambda text: _typeset(text).translate(str.maketrans(LATEX)),
        "base64": lambda data: b64encode(data).decode(),
    }
    return templates


def _examples(comparison: Comparison) -> list[Example]:
    """The best, median and worst case by the mean of all the runs, which favours none of them."""
    shown = [contender for contender in comparison.contenders if contender.run]
    if not shown or not (run := shown[0].run):
        return []
    name = comparison.main_metrics[0]
    metric, columns = METRICS[name], list(comparison.regions_of(name).values())
    scores = np.array([contender.values[:, columns].mean(axis=1) for contender in shown])
    ranking = np.argsort(scores.mean(axis=0) * (-1 if metric.higher_is_better else 1), kind="stable")
    places = {ranking[0]: "Best", ranking[len(ranking) // 2]: "Median"} | {ranking[-1]: "Worst"}

    examples = []
    for number, place in places.items():
        case = shown[0].paired[number]
        reference = read_labels(case.reference.path)
        modality, path = run.scan(case.id)
        scan = read_volume(path) if path.is_file() else None
        if not scan or shape_mismatch(scan, reference):
            modality, scan = (
                "No scan in nnUNet_raw",
                replace(reference, voxels=np.zeros_like(reference.voxels)),
            )
        files = {contender.name: contender.paired[number].prediction for contender in shown}
        predictions = {title: file.read(case.edition) for title, file in files.items() if file}
        png = io.BytesIO()
        save_overlay(png, scan, case.reference.read(case.edition), predictions, case.edition, modality)
        listed = ", ".join(
            f"{title} {metric.format(own[number])}" for title, own in zip(files, scores, strict=True)
        )
        examples.append(
            Example(
                f"{place} case, {case.id}. {metric.heading}, as a mean of the regions: {listed}.",
                png.getvalue(),
            )
        )
    return examples
