"""Variants x folds: checking them all, then writing them into the plans."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_axial.data.run_folders import RunName
from nnunet_axial.data.splits import read_folds
from nnunet_axial.folders import nnunet_folder
from nnunet_axial.locks import exclusive
from nnunet_axial.recipes.choices import Choice, as_typed
from nnunet_axial.recipes.plans import entries_for, read_recipe, resolve
from nnunet_axial.recipes.settings import AabtsRecipe, Recipe, TunedRecipe
from nnunet_axial.storage import read_json, write_json
from nnunet_axial.training.data_checks import check_consecutive, check_description, split_for
from nnunet_axial.training.losses import check_loss
from nnunet_axial.training.preparation import case_ids_of, ensure_planned, ensure_preprocessed
from nnunet_axial.training.runs import Definition, Run, is_in_use
from nnunet_axial.training.warm_start import read_baseline

Folds = Sequence[int | str]


@dataclass
class Study:
    runs: list[Run] = field(default_factory=list)
    first_stages: list[Run] = field(default_factory=list)  # of cascades; they must finish before the runs
    notes: list[str] = field(default_factory=list)


def prepare_study(
    dataset: int | str, choices: Sequence[Choice], folds: Folds = (), plans_name: str = "nnUNetPlans"
) -> Study:
    """Plan and preprocess if needed. With no `folds`, every fold of the dataset. Nothing trains yet."""
    results = nnunet_folder("nnUNet_results")
    plans_path = ensure_planned(dataset, plans_name)
    folder = plans_path.parent
    with exclusive(folder / "plans.lock", f"Another command is still preparing {folder}.", wait_seconds=3600):
        planner = _Planner(plans_path, results / folder.name)
        folds = planner.checked_folds(folds)
        for choice in choices:
            planner.add(choice, folds)
        planner.save()
    return planner.study


class _Planner:
    """Writes nothing but the folds until `save`, so that every refusal comes first."""

    def __init__(self, plans_path: Path, results: Path) -> None:
        self.plans_path, self.folder, self.results = plans_path, plans_path.parent, results
        self.plans = read_json(plans_path)
        self.dataset_json = read_json(self.folder / "dataset.json")
        check_description(self.dataset_json, self.folder / "dataset.json")
        self.labels = PlansManager(self.plans).get_label_manager(self.dataset_json)
        self.study = Study()
        self.bases: dict[str, None] = {}  # an ordered set

    def checked_folds(self, folds: Folds) -> Folds:
        case_ids = case_ids_of(self.folder)
        if not folds:
            split_for(0, case_ids, self.dataset_json, self.folder)  # makes the folds if there are none
            folds = range(len(read_folds(self.folder / "splits_final.json")))
        for fold in folds:
            split_for(fold, case_ids, self.dataset_json, self.folder)
        return folds

    def add(self, choice: Choice, folds: Folds) -> None:
        choice = self._with_stored_settings(choice)
        base = resolve(self.plans, choice.base_among(self.plans["configurations"]))
        links = {}
        if previous := base.get("previous_stage"):
            first = replace(choice, stated_base=previous)
            if is_in_use(self._model_folder(first)):
                first = self._with_stored_settings(first)
            # The cascade trains on that stage's predictions of every case, so it needs all its folds.
            runs = self._define(first, self.checked_folds(()), {"next_stage": choice.name})
            self.study.first_stages += [replace(run, next_stage=choice.name) for run in runs]
            links = {"previous_stage": first.name}
        self.study.runs += self._define(choice, folds, links)

    def _model_folder(self, choice: Choice) -> Path:
        return self.results / str(RunName(choice.recipe.trainer, self.plans_path.stem, choice.name))

    def _with_stored_settings(self, choice: Choice) -> Choice:
        """A run keeps its settings, unless it has saved nothing yet and others are typed."""
        path = self._model_folder(choice) / "plans.json"
        starts_afresh = (choice.stated or choice.ignored) and not is_in_use(path.parent)
        if starts_afresh or not path.exists():
            return choice
        stored = read_recipe(type(choice.recipe), resolve(read_json(path), choice.name), path)
        resumed = choice.on_top_of(stored)
        kept = [
            f"{key}={as_typed(value)}"
            for key, value in resumed.recipe
            if value != getattr(choice.recipe, key)
        ]
        if kept:
            self.study.notes.append(f"{choice.name} keeps its settings: {' '.join(kept)}")
        return resumed

    def _define(self, choice: Choice, folds: Folds, links: Mapping[str, str]) -> list[Run]:
        configurations = self.plans["configurations"]
        base_name = choice.base_among(configurations)
        recipe = choice.recipe
        if isinstance(recipe, TunedRecipe):
            check_loss(
                recipe.loss,
                self.labels.num_segmentation_heads,
                self.labels.has_regions,
                recipe.positive_weight,
            )
        else:
            check_consecutive(self.labels, self.folder / "dataset.json")
        recipe = _fit_to_baseline(recipe, folds, self.folder.name, self.dataset_json)
        waiting_stage = {
            key: value for key, value in configurations.get(choice.name, {}).items() if key == "next_stage"
        }
        entries = entries_for(recipe, resolve(self.plans, base_name))
        configurations[choice.name] = {"inherits_from": base_name, **waiting_stage, **links, **entries}
        definition = Definition(
            type(recipe), choice.name, resolve(self.plans, choice.name), self.dataset_json
        )
        definition.check_folder(self._model_folder(choice))
        self.bases[base_name] = None
        return [Run(self._model_folder(choice), str(fold), recipe.epochs) for fold in folds]

    def save(self) -> None:
        for base_name in self.bases:
            ensure_preprocessed(self.plans_path, base_name)
        write_json(self.plans_path, self.plans)
        # Each run gets its settings now, so that one whose turn never came still has them after a kill.
        for folder in {run.model_folder for run in (*self.study.first_stages, *self.study.runs)}:
            if not is_in_use(folder):
                folder.mkdir(parents=True, exist_ok=True)
                write_json(folder / "dataset.json", self.dataset_json)
                write_json(folder / "plans.json", self.plans)


def _fit_to_baseline(
    recipe: Recipe, folds: Sequence[int | str], dataset: str, dataset_json: Mapping[str, Any]
) -> Recipe:
    """Check what each fold would start from, and take its patch size."""
    if not (isinstance(recipe, AabtsRecipe) and recipe.start_from):
        return recipe
    for fold in folds:
        saved = read_baseline(recipe.start_from, fold, dataset, dataset_json)["init_args"]
    patch_size = recipe.patch_size or tuple(resolve(saved["plans"], saved["configuration"])["patch_size"])
    return recipe.model_copy(update={"patch_size": patch_size})
