"""Write a comparison as one HTML page that needs no other file, and its tables for other documents."""

import re
from base64 import b64encode
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from nnunet_axial import __version__
from nnunet_axial.errors import InputError
from nnunet_axial.evaluation import examples, figures, findings
from nnunet_axial.evaluation.comparison import Comparison
from nnunet_axial.evaluation.tables import companion_of
from nnunet_axial.outputs import Outputs, csv_text
from nnunet_axial.scoring.metrics import ABSENT

SIGNATURE = "Written by nnunet-axial compare"
TEMPLATES = (".html", ".md", ".tex")
LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}",
    "±": r"$\pm$", "†": r"$^\dagger$", "‡": r"$^\ddagger$", ABSENT: "--", "\N{MINUS SIGN}": "$-$",
}  # fmt: skip


def report_paths(out: Path, overwrite: bool = False) -> list[Path]:
    """The files that a report takes, checked before the long work starts."""
    if out.suffix.lower() != ".html":
        raise InputError(f"--out must name an .html file, not {out}.")
    paths = [out, *(out.with_suffix(suffix) for suffix in (*TEMPLATES[1:], ".csv"))]
    if companion_of(paths[-1]).exists():
        raise InputError(
            f"{paths[-1]} is one of the tables that `evaluate` writes. Give the report another name."
        )
    Outputs(out.parent, overwrite).claim(*(path.name for path in paths))
    return paths


def write_report(
    comparison: Comparison, out: Path | str, *, overlays: bool = True, overwrite: bool = False
) -> list[Path]:
    paths = report_paths(Path(out), overwrite)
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
        "dice_against_time": figures.dice_against_time(comparison),
        "has_many_regions": figures.has_many_regions(comparison),
        "cases": examples.case_table(comparison),
        "examples": examples.examples(comparison) if overlays else [],
        "glossary": comparison.convention.glossary,
    }
    templates = _templates()
    texts = [templates.get_template(f"report{suffix}").render(content) for suffix in TEMPLATES]
    texts.append(csv_text(findings.statistics_rows(comparison)))
    by_name = {path.name: text for path, text in zip(paths, texts, strict=True)}
    Outputs(paths[0].parent, overwrite).write_texts(by_name)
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
