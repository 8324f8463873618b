"""Variants x folds: checking them all, then writing them into the plans."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_axial.data.repeats import repeat_suffix
from nnunet_axial.data.run_folders import RunFolder, RunName
from nnunet_axial.data.schemes import channel_names
from nnunet_axial.data.splits import read_folds
from nnunet_axial.errors import InputError
from nnunet_axial.folders import nnunet_folder
from nnunet_axial.inference.checkpoints import DamagedCheckpoint, read_checkpoint, training_cases_of
from nnunet_axial.locks import exclusive
from nnunet_axial.recipes.choices import Choice, as_typed
from nnunet_axial.recipes.plans import (
    attention_levels_built,
    check_attention,
    entries_for,
    read_recipe,
    resolve,
)
from nnunet_axial.recipes.settings import AabtsRecipe, Recipe, TunedRecipe
from nnunet_axial.storage import read_json, read_mapping, write_json
from nnunet_axial.training.budget import Budget, Settings, check_can_be_timed
from nnunet_axial.training.data_checks import check_consecutive, check_description, save_patients, split_for
from nnunet_axial.training.footprint import Task
from nnunet_axial.training.losses import check_loss
from nnunet_axial.training.mirroring import has_sides
from nnunet_axial.training.preparation import case_ids_of, ensure_planned, ensure_preprocessed
from nnunet_axial.training.runs import Definition, Run, checkpoints_in, is_in_use
from nnunet_axial.training.warm_start import Target, read_baseline

Folds = Sequence[int | str]


@dataclass
class Study:
    runs: list[Run] = field(default_factory=list)
    first_stages: list[Run] = field(default_factory=list)  # of cascades; they must finish before the runs
    notes: list[str] = field(default_factory=list)
    tasks: dict[str, Task] = field(default_factory=dict)  # by the name of each run's configuration


def prepare_study(
    dataset: int | str,
    choices: Sequence[Choice],
    folds: Folds = (),
    plans_name: str = "nnUNetPlans",
    patients: Path | str | None = None,
    dry_run: bool = False,
    budget: Budget | None = None,
    seeds: int = 1,
) -> Study:
    """Plan and preprocess if needed. With no `folds`, every fold of the dataset. Nothing trains yet.

    A dry run plans if it must, and writes nothing else.
    """
    results = nnunet_folder("nnUNet_results")
    plans_path = ensure_planned(dataset, plans_name)
    folder = plans_path.parent
    with exclusive(folder / "plans.lock", f"Another command is still preparing {folder}.", wait_seconds=3600):
        planner = _Planner(plans_path, results / folder.name, dry_run)
        if patients and not dry_run:
            save_patients(patients, planner.target.case_ids, folder)
        folds = planner.checked_folds(folds)
        for choice in choices:
            repeats = _repeats(choice, seeds)
            picked = planner.fit_to(budget, choice, repeats, folds[0]) if budget else {}
            for repeat in planner.alike([each.with_settings(picked) for each in repeats]):
                planner.add(repeat, folds)
        if not dry_run:
            planner.save()
    return planner.study


def _repeats(choice: Choice, count: int) -> list[Choice]:
    if count == 1:
        return [choice]
    first = 1 if choice.recipe.seed is None else choice.recipe.seed
    seeds = range(first, first + count)
    return [replace(choice, repeat=repeat_suffix(seed)).with_settings({"seed": seed}) for seed in seeds]


class _Planner:
    """Writes nothing but the folds until `save`, so that every refusal comes first."""

    def __init__(self, plans_path: Path, results: Path, dry_run: bool) -> None:
        self.dry_run = dry_run
        self.plans_path, self.folder, self.results = plans_path, plans_path.parent, results
        self.plans = read_mapping(plans_path)
        if not isinstance(self.plans.get("configurations"), dict):
            raise InputError(
                f"{plans_path} is not nnU-Net's plans. Delete it to have the dataset planned again."
            )
        self.dataset_json = read_mapping(self.folder / "dataset.json")
        check_description(self.dataset_json, self.folder / "dataset.json")
        self.labels = PlansManager(self.plans).get_label_manager(self.dataset_json)
        self.target = Target(self.folder, self.dataset_json, case_ids_of(self.folder))
        self.study = Study()
        self.bases: dict[str, None] = {}  # an ordered set

    def checked_folds(self, folds: Folds) -> Folds:
        if self.dry_run and not (self.folder / "splits_final.json").exists():
            return folds or [0]
        case_ids = self.target.case_ids
        if not folds:
            split_for(0, case_ids, self.dataset_json, self.folder)  # makes the folds if there are none
            folds = range(len(read_folds(self.folder / "splits_final.json")))
        for fold in folds:
            split_for(fold, case_ids, self.dataset_json, self.folder)
        return folds

    def fit_to(self, budget: Budget, choice: Choice, repeats: Sequence[Choice], fold: int | str) -> Settings:
        base_name = choice.base_among(self.plans["configurations"])
        check_can_be_timed(choice, resolve(self.plans, base_name))
        if any(is_in_use(self._model_folder(each)) for each in repeats):
            self.study.notes.append(
                f"{choice.name} has begun, so the budget is not applied. --tag starts anew."
            )
            return {}
        ensure_preprocessed(self.plans_path, base_name)
        choice = replace(choice, recipe=_fit_to_baseline(choice.recipe, [fold], self.target))
        return budget.fit(choice, self.plans, fold, self.dataset_json)

    def alike(self, repeats: list[Choice]) -> list[Choice]:
        """Further seeds of a run that has begun take its settings."""
        begun = next((each for each in repeats if is_in_use(self._model_folder(each))), None)
        if len(repeats) == 1 or not begun:
            return repeats
        stored = self._stored_recipe(begun).model_dump()
        return [each.with_settings(stored | dict(each.stated)) for each in repeats]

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

    def _stored_recipe(self, choice: Choice) -> Recipe:
        path = self._model_folder(choice) / "plans.json"
        return read_recipe(type(choice.recipe), resolve(read_json(path), choice.name), path)

    def _with_stored_settings(self, choice: Choice) -> Choice:
        """A run keeps its settings, unless it has saved nothing yet and others are typed."""
        path = self._model_folder(choice) / "plans.json"
        by_itself = {"seed"} if choice.repeat else set()  # nobody typed a repeat's seed
        starts_afresh = (choice.stated.keys() - by_itself or choice.ignored) and not is_in_use(path.parent)
        if starts_afresh or not path.exists():
            return choice
        resumed = choice.on_top_of(self._stored_recipe(choice))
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
        recipe = _fit_to_baseline(recipe, folds, self.target)
        waiting_stage = {
            key: value for key, value in configurations.get(choice.name, {}).items() if key == "next_stage"
        }
        entries = entries_for(recipe, resolve(self.plans, base_name))
        configurations[choice.name] = {"inherits_from": base_name, **waiting_stage, **links, **entries}
        definition = Definition(
            type(recipe), choice.name, resolve(self.plans, choice.name), self.dataset_json
        )
        definition.check_folder(self._model_folder(choice))
        if is_in_use(self._model_folder(choice)):
            self._check_trained_cases(self._model_folder(choice))
        else:
            check_attention(definition.configuration)
        self._note_surprises(choice.name, recipe, definition)
        self.study.tasks[choice.name] = self._task(recipe, definition.configuration)
        self.bases[base_name] = None
        return [Run(self._model_folder(choice), str(fold), recipe.epochs) for fold in folds]

    def _task(self, recipe: Recipe, configuration: Mapping[str, Any]) -> Task:
        channels = len(channel_names(self.dataset_json))
        if configuration.get("previous_stage"):
            channels += len(self.labels.foreground_labels)
        return Task(
            recipe, configuration, channels, self.labels.num_segmentation_heads, self.labels.has_regions
        )

    def _check_trained_cases(self, model_folder: Path) -> None:
        """Of every fold, since they predict together. The dataset may have been converted again."""
        run, splits = RunFolder.open(model_folder), self.folder / "splits_final.json"
        folds = read_folds(splits) if splits.exists() else []
        now = {str(number): fold["train"] for number, fold in enumerate(folds)} | {
            "all": list(self.target.case_ids)
        }
        for fold in (*map(str, run.folds), "all"):
            trained = None
            for path in checkpoints_in(run.fold_folder(fold)):
                with suppress(DamagedCheckpoint):
                    trained = trained or training_cases_of(read_checkpoint(path, mapped=True))
            if trained and set(trained) != set(now.get(fold, ())):
                raise InputError(
                    f"{run.fold_folder(fold)} was trained on other cases than that fold now has, so it may "
                    "have seen today's validation or test cases. Give the new run its own name with --tag."
                )

    def _note_surprises(self, name: str, recipe: Recipe, definition: Definition) -> None:
        built = attention_levels_built(definition.configuration)
        if isinstance(recipe, AabtsRecipe) and built != recipe.attention_levels:
            self.study.notes.append(
                f"{name} has attention on {built} level(s): this U-Net has room for no more."
            )
        if recipe.mirror_axes == "auto" and has_sides(self.dataset_json["labels"]):
            self.study.notes.append(
                f"{name} starts new folds without mirroring, since labels are left and right."
            )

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


def _fit_to_baseline(recipe: Recipe, folds: Folds, target: Target) -> Recipe:
    """Check what each fold would start from, and take its patch size."""
    if not (isinstance(recipe, AabtsRecipe) and recipe.start_from):
        return recipe
    for fold in folds:
        saved = read_baseline(recipe.start_from, fold, target)["init_args"]
    patch_size = recipe.patch_size or tuple(resolve(saved["plans"], saved["configuration"])["patch_size"])
    return recipe.model_copy(update={"patch_size": patch_size})
