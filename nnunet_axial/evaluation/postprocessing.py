"""The file that keeps post-processing rules with a model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from nnunet_axial.data.run_folders import RunFolder
from nnunet_axial.errors import InputError
from nnunet_axial.outputs import Outputs
from nnunet_axial.scoring.rules import Rule, Rules
from nnunet_axial.storage import check_format, json_text, read_json, version_stamp
from nnunet_axial.terminal import some_of

RULES_FILE = "nnunet_axial_postprocessing.json"


class StoredRules(BaseModel):
    thresholds_mm3: dict[str, Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)]]
    tuned_for: str = ""
    unit: str = "mm³"


def save_rules(rules: Rules, model_folder: Path | str, *, overwrite: bool = False) -> Path:
    run = RunFolder.open(model_folder)
    stored = StoredRules(
        thresholds_mm3=dict(rules.thresholds_mm3), tuned_for=rules.tuned_for, unit=rules.unit
    )
    content = version_stamp() | stored.model_dump()
    Outputs(run.path, overwrite).write_texts({RULES_FILE: json_text(content)})
    run.add_notes(postprocessing=content)
    return run.path / RULES_FILE


def stored_rules(run: RunFolder) -> object | None:
    """The file's; or for a model that was exported without it, the copy in its plans."""
    if (run.path / RULES_FILE).exists():
        return read_json(run.path / RULES_FILE)
    was_deleted = Outputs(run.path).was_written(RULES_FILE)
    return None if was_deleted else run.notes.get("postprocessing")


def load_rules(run: RunFolder, known: Mapping[str, Rule]) -> Rules | None:
    """None if the model has not been tuned, or if no rule helped."""
    path, content = run.path / RULES_FILE, stored_rules(run)
    if content is None:
        return None
    check_format(content if isinstance(content, dict) else {}, path)
    refusal = InputError(
        f"{path} needs `thresholds_mm3`, with a size for any of: {some_of(known)}. "
        "Run `nnunet-axial tune` again, or delete the file."
    )
    try:
        stored = StoredRules.model_validate(content)
    except ValidationError as error:
        raise refusal from error
    if stored.thresholds_mm3.keys() - known.keys():
        raise refusal
    return (
        Rules(stored.thresholds_mm3, stored.tuned_for, stored.unit, known) if stored.thresholds_mm3 else None
    )
