"""The file that keeps post-processing rules with a model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from nnunet_axial.data.run_folders import locate_run
from nnunet_axial.errors import InputError
from nnunet_axial.scoring.rules import Rule, Rules
from nnunet_axial.storage import check_format, read_json, version_stamp, write_json
from nnunet_axial.terminal import some_of

RULES_FILE = "nnunet_axial_postprocessing.json"


class StoredRules(BaseModel):
    thresholds_mm3: dict[str, Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)]]
    tuned_for: str = ""
    unit: str = "mm³"


def save_rules(rules: Rules, model_folder: Path | str) -> Path:
    path = locate_run(model_folder) / RULES_FILE
    stored = StoredRules(
        thresholds_mm3=dict(rules.thresholds_mm3), tuned_for=rules.tuned_for, unit=rules.unit
    )
    write_json(path, version_stamp() | stored.model_dump())
    return path


def load_rules(model_folder: Path, known: Mapping[str, Rule]) -> Rules | None:
    """None if the model has not been tuned, or if no rule helped."""
    path = model_folder / RULES_FILE
    if not path.exists():
        return None
    content = read_json(path)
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
