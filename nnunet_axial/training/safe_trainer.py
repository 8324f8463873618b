"""nnU-Net's trainer with a recipe, and without the ways in which it loses a run. It learns the same."""

import random
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any, ClassVar

import joblib
import numpy as np
import torch
from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import distributed, nn

from nnunet_axial.data.descriptions import DATASET_KEY
from nnunet_axial.data.run_folders import RunFolder
from nnunet_axial.errors import InputError
from nnunet_axial.inference.architectures import build_network
from nnunet_axial.inference.checkpoints import CHECKPOINT_KEY, read_checkpoint, training_cases_of
from nnunet_axial.inference.models import Model
from nnunet_axial.locks import exclusive
from nnunet_axial.networks.acceleration import use_channels_last
from nnunet_axial.recipes.choices import as_typed
from nnunet_axial.recipes.plans import entries_for, read_recipe, resolve
from nnunet_axial.recipes.settings import Recipe, TunedRecipe
from nnunet_axial.stopping import exit_on_sigterm, plain_errors
from nnunet_axial.storage import read_json, version_stamp, write_json
from nnunet_axial.training.data_checks import (
    check_cases,
    check_consecutive,
    check_description,
    split_for,
    with_patients,
)
from nnunet_axial.training.mirroring import mirror_axes_for
from nnunet_axial.training.resuming import newest_checkpoint, write_checkpoint
from nnunet_axial.training.runs import LOCK, Definition, checkpoints_in, is_in_use
from nnunet_axial.training.validation import Validation, next_stages

CUDA = torch.device("cuda")


class SafeTrainer(nnUNetTrainer):
    recipe_kind: ClassVar[type[Recipe]]
    best_by: ClassVar[str] = "ema_fg_dice"  # the logged value that picks checkpoint_best.pth
    current_epoch: int
    inference_allowed_mirroring_axes: tuple[int, ...] | None
    _best_ema: float | None

    def __init__(
        self, plans: dict, configuration: str, fold: int, dataset_json: dict, device: torch.device = CUDA
    ) -> None:
        with plain_errors():
            base = resolve(plans, configuration)
            source = f"{plans['plans_name']}.json, configuration {configuration}"
            self.recipe: Any = read_recipe(self.recipe_kind, base, source)
            # Written into the plans themselves, because they are what is saved with the model.
            own = plans["configurations"][configuration] | entries_for(self.recipe, base)
        self._continues = plans.get("continue_training", False)
        plans = plans | {"continue_training": self._continues}
        plans["configurations"] = plans["configurations"] | {configuration: own}
        super().__init__(plans, configuration, fold, dataset_json, device)

        self.fold_folder = Path(self.output_folder)
        self.definition = Definition(
            self.recipe_kind, configuration, resolve(plans, configuration), dataset_json
        )
        self.num_epochs = self.recipe.epochs
        self._set_epoch_length(self.recipe.steps_per_epoch or 1)
        self.seed = np.random.SeedSequence(self.recipe.seed).generate_state(2).tolist()
        self.resources = ExitStack()
        self._resumed_cases: list[str] | None = None
        self._training_cases: list[str] = []
        self._saved_at = time.monotonic()
        self._has_trained = False

    @classmethod
    def build_network_architecture(
        cls,
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = True,
    ) -> nn.Module:
        configuration = configuration_manager.configuration
        with plain_errors():
            recipe = read_recipe(cls.recipe_kind, configuration, "The plans")
            return build_network(
                recipe, configuration, num_input_channels, num_output_channels, enable_deep_supervision
            )

    @property
    def bare_network(self) -> Any:
        """Without the wrappers of DDP and `torch.compile`."""
        network = self.network.module if self.is_ddp else self.network
        return getattr(network, "_orig_mod", network)

    def _set_epoch_length(self, steps: int) -> None:
        self.num_iterations_per_epoch = steps
        self.num_val_iterations_per_epoch = self.recipe.validation_steps or max(1, steps // 5)

    def _seed_everything(self, stage: int) -> None:
        """From the epoch's number, so that a resumed run goes on as an unbroken one would."""
        fold = 0 if self.fold == "all" else self.fold + 1
        entropy = [*self.seed, fold, self.local_rank, self.current_epoch, stage]
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        for set_seed in (random.seed, np.random.seed, torch.manual_seed):
            set_seed(seed)

    def _fold_lock(self) -> Any:
        refusal = f"Another process is working on {self.fold_folder}. Wait for it, or stop it."
        return exclusive(self.fold_folder / LOCK, refusal, 1) if self.local_rank == 0 else nullcontext()

    def _cases(self, case_ids: list[str] | None = None) -> Any:
        folder = self.preprocessed_dataset_folder
        if not any(Path(folder).glob("*.pkl")):
            raise InputError(f"{folder} holds no cases. Run nnUNetv2_preprocess for this configuration.")
        return infer_dataset_class(folder)(folder, case_ids)

    @plain_errors()
    def initialize(self) -> None:
        self._cases()
        if self.device.type == "cpu":
            # nnU-Net starts a thread for each of the machine's cores, even those that this job may not use.
            torch.set_num_threads(min(torch.get_num_threads(), joblib.cpu_count()))
        self._seed_everything(stage=0)
        super().initialize()

    def configure_rotation_dummyDA_mirroring_and_inital_patch_size(self) -> tuple:
        """A resumed run keeps the axes that it began with, and prediction follows the checkpoint."""
        resumed_axes = self.inference_allowed_mirroring_axes
        *others, _ = super().configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        axes = mirror_axes_for(
            self.recipe, len(self.configuration_manager.patch_size), self.dataset_json["labels"]
        )
        # nnU-Net fails on an empty tuple.
        self.inference_allowed_mirroring_axes = (
            (axes or None) if self._resumed_cases is None else resumed_axes
        )
        self.print_to_log_file(
            f"Mirrored axes: {as_typed(tuple(self.inference_allowed_mirroring_axes or ()))}"
        )
        return *others, self.inference_allowed_mirroring_axes

    def do_split(self) -> tuple[list[str], list[str]]:
        folder = Path(self.preprocessed_dataset_folder_base)
        return split_for(self.fold, self._cases().identifiers, self.dataset_json, folder)

    @plain_errors()
    def run_training(self) -> None:
        with exit_on_sigterm(), self.resources:
            super().run_training()

    @plain_errors()
    def on_train_start(self) -> None:
        with ExitStack() as held:
            held.enter_context(self._fold_lock())
            self._claim_run()
            self.resources.push(held.pop_all())
        self._seed_everything(stage=1)
        self.dataloader_train, self.dataloader_val = self.get_dataloaders()
        for loader in (self.dataloader_train, self.dataloader_val):
            # Ours are generators. nnU-Net's have a `_finish` if they have workers.
            self.resources.callback(getattr(loader, "close", None) or getattr(loader, "_finish", int))
        self.set_deep_supervision_enabled(self.enable_deep_supervision)
        self.print_plans()
        if self.local_rank == 0:
            self.dataset_class.unpack_dataset(self.preprocessed_dataset_folder)
        if self.is_ddp:
            distributed.barrier()
        self._save_debug_information()

    def _claim_run(self) -> None:
        """Every refusal comes before the first write."""
        model_folder, preprocessed = self.fold_folder.parent, Path(self.preprocessed_dataset_folder_base)
        if checkpoints_in(self.fold_folder) and self._resumed_cases is None:
            raise InputError(
                f"{self.fold_folder} already holds a run. Add --c to continue it, or --val to validate it "
                "again. To start afresh, delete that folder."
            )
        check_description(self.dataset_json, preprocessed / "dataset.json")
        if not isinstance(self.recipe, TunedRecipe):
            check_consecutive(self.label_manager, preprocessed / "dataset.json")
        training, validation = self.do_split()
        self._training_cases = sorted(training)
        if self._resumed_cases not in (None, self._training_cases):
            raise InputError(f"{self.fold_folder} was trained on other cases than its fold now has.")
        orientations = check_cases(self._cases(sorted({*training, *validation})), self.label_manager)
        if not self.was_initialized:
            self.initialize()
        if self._resumed_cases is None:
            self._start_afresh()
        if self.local_rank == 0:
            with exclusive(model_folder / LOCK, f"A process is stuck starting in {model_folder}.", 60):
                self.definition.check_folder(model_folder, self.fold_folder)
                notes = version_stamp() | {"orientations": orientations}
                if is_in_use(model_folder, self.fold_folder):
                    notes = {**RunFolder.open(model_folder).notes, **notes}
                write_json(model_folder / "dataset.json", with_patients(self.dataset_json, preprocessed))
                write_json(model_folder / "plans.json", self.plans_manager.plans | {DATASET_KEY: notes})
                fingerprint = "dataset_fingerprint.json"
                write_json(model_folder / fingerprint, read_json(preprocessed / fingerprint))
        self.print_to_log_file(f"{len(training)} training and {len(validation)} validation cases")

    def _start_afresh(self) -> None:
        """A hook for the first weights of a new run."""

    def on_epoch_start(self) -> None:
        self._seed_everything(stage=2)
        super().on_epoch_start()

    def on_train_epoch_end(self, train_outputs: list[dict]) -> None:
        losses = np.array([float(output["loss"]) for output in train_outputs])
        finite = losses[np.isfinite(losses)]
        # The gradient scaler skips a step that overflows, so with one only a lasting NaN is a fault.
        if len(finite) < len(losses) * (0.5 if self.grad_scaler else 1):
            self._stop_diverged("loss")
        super().on_train_epoch_end([{"loss": finite.mean()}])

    def _stop_diverged(self, what: str) -> None:
        kept = (
            "The checkpoints are from before that" if checkpoints_in(self.fold_folder) else "Nothing is saved"
        )
        advice = "Start again under a new --tag with a lower learning_rate"
        if isinstance(self.recipe, TunedRecipe):
            advice += ", or go on with --set precision=bf16 or fp32"
        message = (
            f"The {what} became NaN or infinite in epoch {self.current_epoch} of {self.fold_folder}. "
            f"{kept}. {advice}."
        )
        self.print_to_log_file(message, also_print_to_console=False)
        raise InputError(message)

    def on_validation_epoch_end(self, val_outputs: list[dict]) -> None:
        """A class that the patches lack does not count. If they lack all, the pseudo Dice is 0."""
        present = np.sum([output["tp_hard"] + output["fn_hard"] for output in val_outputs], axis=0) > 0
        if self.is_ddp:
            of_ranks = [present] * distributed.get_world_size()
            distributed.all_gather_object(of_ranks, present)
            present = np.any(of_ranks, axis=0)
        # nnU-Net leaves out a class without any count, but a mean of none would freeze the best checkpoint.
        outputs = [
            each | {"fp_hard": each["fp_hard"] * present + (not present.any())} for each in val_outputs
        ]
        with np.errstate(invalid="ignore"):
            super().on_validation_epoch_end(outputs)

    def on_epoch_end(self) -> None:
        self.logger.log("epoch_end_timestamps", time.time(), self.current_epoch)
        last = {key: values[-1] for key, values in self.logger.get_checkpoint().items()}
        self.print_to_log_file("train_loss", round(float(last["train_losses"]), 4))
        self.print_to_log_file("val_loss", round(float(last["val_losses"]), 4))
        self.print_to_log_file("Pseudo dice", [round(float(d), 4) for d in last["dice_per_class_or_region"]])
        self.print_to_log_file(
            f"Epoch time: {last['epoch_end_timestamps'] - last['epoch_start_timestamps']:.2f} s"
        )
        # The best goes first: a later checkpoint must not know of a best one that was never written.
        if self._best_ema is None or last[self.best_by] >= self._best_ema:
            self._best_ema = last[self.best_by]
            self.save_checkpoint(str(self.fold_folder / "checkpoint_best.pth"))
        is_last = self.current_epoch == self.num_epochs - 1
        is_due = time.monotonic() - self._saved_at >= 60 * self.recipe.checkpoint_minutes
        if is_due and not is_last:
            self.save_checkpoint(str(self.fold_folder / "checkpoint_latest.pth"))
        if self.local_rank == 0 and (is_due or is_last):
            self._saved_at = time.monotonic()
            self.logger.plot_progress_png(self.output_folder)
        self.current_epoch += 1

    def on_train_end(self) -> None:
        super().on_train_end()
        self.resources.close()
        self._has_trained = True

    def save_checkpoint(self, filename: str) -> None:
        """Records the current epoch as finished."""
        if self.local_rank != 0 or self.disable_checkpointing:
            return
        weights = self.bare_network.state_dict()
        if not all(tensor.sum().isfinite() for tensor in weights.values()):
            self._stop_diverged("weights")
        checkpoint = {
            "network_weights": weights,
            "optimizer_state": self.optimizer.state_dict(),
            "grad_scaler_state": self.grad_scaler.state_dict() if self.grad_scaler else None,
            "logging": self.logger.get_checkpoint(),
            "_best_ema": self._best_ema,
            "current_epoch": self.current_epoch + 1,
            "init_args": self.my_init_kwargs,
            "trainer_name": type(self).__name__,
            "inference_allowed_mirroring_axes": self.inference_allowed_mirroring_axes,
            CHECKPOINT_KEY: version_stamp() | {"training_cases": self._training_cases},
        }
        write_checkpoint(Path(filename), checkpoint)

    @plain_errors()
    def load_checkpoint(self, filename_or_checkpoint: dict | str) -> None:
        if isinstance(filename_or_checkpoint, dict):
            path, checkpoint = self.fold_folder, filename_or_checkpoint
        else:
            path = Path(filename_or_checkpoint)
            # nnU-Net chooses by name. With --c, the one to go on from is the newest that is whole.
            if self._continues and self.current_epoch == 0 and path.parent == self.fold_folder:
                path = newest_checkpoint(self.fold_folder, self.print_to_log_file)
            checkpoint = read_checkpoint(path)
        saved = checkpoint["init_args"]
        self.definition.check_against(saved["plans"], saved["dataset_json"], path)
        if not self.was_initialized:
            self.initialize()
        self.bare_network.load_state_dict(checkpoint["network_weights"])
        self.optimizer.load_state_dict(checkpoint["optimizer_state"])
        if self.grad_scaler and checkpoint["grad_scaler_state"]:
            self.grad_scaler.load_state_dict(checkpoint["grad_scaler_state"])
        self.logger.load_checkpoint(checkpoint["logging"])
        self.current_epoch, self._best_ema = checkpoint["current_epoch"], checkpoint["_best_ema"]
        self.inference_allowed_mirroring_axes = checkpoint["inference_allowed_mirroring_axes"]
        self._resumed_cases = self._training_cases = training_cases_of(checkpoint)
        self.print_to_log_file(
            f"Loaded {path.name}, with {self.current_epoch} of {self.num_epochs} epochs done"
        )

    @plain_errors()
    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        case_ids = sorted(self.do_split()[1])
        if self.fold != "all" and (seen := sorted(set(self._training_cases).intersection(case_ids))):
            raise InputError(f"{self.fold_folder} was trained on {seen[0]}, which its fold now validates on.")
        preprocessed = Path(self.preprocessed_dataset_folder_base)
        is_needed = save_probabilities or next_stages(
            self.plans_manager, self.configuration_manager, preprocessed
        )
        if self.fold == "all" and self._has_trained and not is_needed:
            self.print_to_log_file(
                "Fold all has no unseen case, so it is not validated. --val does it anyway."
            )
            return
        validation = self.validation_of(case_ids, save_probabilities)
        with exit_on_sigterm(), self._fold_lock():
            summary = validation.run(self.print_to_log_file)
        self.set_deep_supervision_enabled(self.enable_deep_supervision)
        if summary:
            self.logger.log_summary("final_val/foreground_dice", summary["foreground_mean"]["Dice"])
            self.print_to_log_file("Mean Validation Dice: ", summary["foreground_mean"]["Dice"])

    def validation_of(self, case_ids: list[str], save_probabilities: bool) -> Validation:
        """It leaves the network set to predict."""
        self.set_deep_supervision_enabled(False)
        model = Model(
            self.plans_manager,
            self.configuration_manager,
            self.dataset_json,
            self.label_manager,
            networks=[use_channels_last(self.bare_network).eval()],
            mirror_axes=self.inference_allowed_mirroring_axes or (),
            device=self.device,
        )
        cases = self.dataset_class(
            self.preprocessed_dataset_folder, case_ids, self.folder_with_segs_from_previous_stage
        )
        preprocessed = Path(self.preprocessed_dataset_folder_base)
        return Validation(model, cases, preprocessed, self.fold_folder, save_probabilities)
