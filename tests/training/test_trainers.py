import json
import shutil
from itertools import islice

import nibabel
import numpy as np
import pytest
import torch
from nnunetv2.evaluation.evaluate_predictions import compute_metrics_on_folder
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

from nnunet_axial.brats.editions import EDITIONS
from nnunet_axial.errors import InputError
from nnunet_axial.evaluation.evaluate import evaluate_folders
from nnunet_axial.inference.batch import predict_folder
from nnunet_axial.inference.predictor import Predictor
from nnunet_axial.recipes.variants import VARIANTS
from nnunet_axial.training import trainers
from nnunet_axial.training.trainers import AxialAttentionTrainer, LGMSUTrainer
from tests.tiny import CPU, make_plans


def stock_predictor(folder, fold=0):
    predictor = nnUNetPredictor(use_mirroring=False, device=CPU, allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(folder), [fold])
    return predictor


@pytest.mark.parametrize("name", VARIANTS)
def test_every_variant_takes_a_step_saves_and_predicts_through_stock_nnunet(name, make_dataset, monkeypatch):
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")
    recipe = VARIANTS[name].recipe
    dataset = make_dataset(count=2, target="labels" if name == "baseline-dice-ce" else "regions")
    trainer = dataset.trainer(getattr(trainers, recipe.trainer), **recipe.model_dump(mode="json"))
    trainer.on_train_start()
    assert np.isfinite(float(trainer.train_step(next(trainer.dataloader_train))["loss"]))
    without = [key for key, parameter in trainer.network.named_parameters() if parameter.grad is None]
    assert not without or name == "nnunet"  # stock gives its coarsest head no loss
    trainer.optimizer.state.clear()  # it would triple what is written
    trainer.on_train_end()

    patch = torch.randn(4, *[1, *trainer.configuration_manager.patch_size][-3:])
    trainer.set_deep_supervision_enabled(False)
    with torch.no_grad():
        expected = trainer.network.eval()(patch.squeeze(1)[None])[0]
    found = stock_predictor(trainer.fold_folder.parent).predict_sliding_window_return_logits(patch)
    middle = (
        slice(None),
        *[slice(6, -6)] * (expected.ndim - 1),
    )  # stock's half-precision weights fade outside
    torch.testing.assert_close(found.squeeze(1)[middle].float(), expected[middle], rtol=0.01, atol=0.01)
    shutil.rmtree(dataset.results)


def test_constructing_needs_no_data_and_defaults_to_the_papers(nnunet_folders):
    description = {"labels": {"background": 0, "tumour": 1}, "channel_names": {"0": "T1"}}
    trainer = AxialAttentionTrainer(make_plans("Dataset900_None"), "3d_fullres", 0, description, CPU)
    assert (trainer.num_epochs, trainer.num_iterations_per_epoch) == (300, 250)
    with pytest.raises(InputError, match="holds no cases"):
        trainer.run_training()
    with pytest.raises(InputError, match="2D network"):
        LGMSUTrainer(make_plans("Dataset900_None"), "3d_fullres", 0, description, CPU)


@pytest.mark.parametrize(("target", "biases"), [("regions", [-4, -4, -4]), ("labels", [0, -4, -4, -4])])
def test_the_output_bias_makes_tumour_unlikely_at_first(make_dataset, target, biases):
    trainer = make_dataset(count=2, target=target).trainer(output_bias=-4)
    trainer.on_train_start()
    assert [head.bias.tolist() for head in trainer.network.decoder.seg_layers.values()] == [biases] * 2


def test_a_cpu_run_starts_no_more_threads_than_the_job_has_cores(make_dataset, monkeypatch, request):
    trainer, threads = make_dataset(count=2).trainer(), torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    torch.set_num_threads(4)
    trainer.initialize()
    assert torch.get_num_threads() == 1


def test_a_recipes_patch_size_reaches_stock_prediction(dataset):
    folder = dataset.train(patch_size=[16, 24, 16]).fold_folder.parent
    assert stock_predictor(folder).configuration_manager.patch_size == [16, 24, 16]


def test_an_lgmsu_epoch_is_one_pass_and_validates_on_fixed_slices(dataset):
    trainer = dataset.trainer(LGMSUTrainer, steps_per_epoch=None)
    trainer.on_train_start()
    cases = trainer.get_tr_and_val_datasets()[0]
    slices = sum(cases.load_case(case)[0].shape[1] for case in cases.identifiers)
    assert trainer.num_iterations_per_epoch == -(-slices // 4)
    first, second = (
        [batch[0].image for batch in islice(trainer.dataloader_val, trainer.num_val_iterations_per_epoch)]
        for _ in range(2)
    )
    torch.testing.assert_close(first, second)


def test_the_validation_summary_is_nnunets(dataset, tmp_path):
    trainer = dataset.train()
    trainer.perform_actual_validation(save_probabilities=True)
    folder = trainer.fold_folder / "validation"
    compute_metrics_on_folder(
        str(dataset.folder / "gt_segmentations"), str(folder), str(tmp_path / "summary.json"), SimpleITKIO(),
        ".nii.gz", trainer.label_manager.foreground_regions, num_processes=1,
    )  # fmt: skip
    assert (folder / "summary.json").read_text() == (tmp_path / "summary.json").read_text()
    assert sorted(path.suffix for path in folder.iterdir()) == [".gz", ".json", ".npz", ".pkl"]


@pytest.mark.parametrize("target", ["regions", "labels"])
def test_an_ignore_label_is_left_out(make_dataset, target):
    def ignore_a_slab(dataset):
        dataset.dataset_json["labels"]["ignore"] = 4
        for path in (dataset.raw / "labelsTr").iterdir():
            image = nibabel.load(path)
            labels = np.asarray(image.dataobj).copy()
            labels[:9] = 4
            nibabel.save(nibabel.Nifti1Image(labels, image.affine, image.header), path)

    trainer = make_dataset(target=target, edit=ignore_a_slab).trainer()
    trainer.on_train_start()
    samples = next(trainer.dataloader_val)
    annotated = trainer.make_validation_batch(samples).annotated
    assert 0 < annotated.mean() < 1 and torch.equal(annotated[0] == 0, samples[0].labels == 4)
    assert trainer.train_step(samples)["loss"].isfinite()
    assert trainer.validation_step(samples)["tp_hard"].shape == (3,)


def test_the_cascade(dataset):
    configurations = dataset.plans["configurations"]
    configurations["3d_lowres"] = configurations["3d_fullres"] | {
        "data_identifier": "nnUNetPlans_3d_lowres", "spacing": [1.3] * 3, "next_stage": "3d_cascade_fullres",
    }  # fmt: skip
    configurations["3d_cascade_fullres"] = {"inherits_from": "3d_fullres", "previous_stage": "3d_lowres"}
    dataset.preprocess("3d_lowres")
    dataset.train(name="3d_lowres", fold="all").perform_actual_validation()
    trainer = dataset.train(name="3d_cascade_fullres", steps_per_epoch=4)
    trainer.perform_actual_validation()
    assert trainer.num_input_channels == 7
    assert (
        len(json.loads((trainer.fold_folder / "validation/summary.json").read_text())["metric_per_case"]) == 1
    )


@pytest.mark.parametrize("edition", EDITIONS)
def test_every_edition_trains_predicts_and_scores(edition, make_dataset, tmp_path):
    dataset = make_dataset(count=2, edition=edition)
    predictor = Predictor(dataset.train().fold_folder.parent, mirroring=False)
    assert not predict_folder(predictor, dataset.download, tmp_path / "out").faults
    table = evaluate_folders(tmp_path / "out", dataset.download, edition=edition).table
    assert sorted(table.scores) == sorted(dataset.case_ids) and not table.missing


@pytest.mark.parametrize("target", ["whole-tumour", "labels"])
def test_lgmsu_takes_other_targets(make_dataset, target):
    trainer = make_dataset(count=2, target=target).train(LGMSUTrainer, epochs=1)
    decoder = stock_predictor(trainer.fold_folder.parent).network.decoder
    assert (decoder.heads[0].out_channels, decoder.exclusive_labels) == (
        (4, True) if target == "labels" else (1, False)
    )


def test_a_run_from_a_baseline_first_predicts_what_the_baseline_did(dataset, trained):
    trainer = dataset.trainer(fusion="concat", start_from=str(trained.stock), precision="fp32")
    trainer.on_train_start()
    x = torch.randn(2, 4, 16, 16, 16)
    torch.testing.assert_close(
        trainer.network(x)[0], stock_predictor(trained.stock).network(x), rtol=1e-4, atol=1e-4
    )
    trainer.train_step(next(trainer.dataloader_train))
    assert trainer.network.decoder.attention["0"].axes[-1].output.weight.any()


def test_a_baseline_from_another_fold_or_network_is_refused(dataset, trained):
    checkpoint = str(trained.stock / "fold_0" / "checkpoint_final.pth")
    with pytest.raises(InputError, match="has seen the validation cases"):
        dataset.train(fold=1, fusion="concat", start_from=checkpoint)
    with pytest.raises(InputError, match="not the U-Net in these plans"):
        dataset.train(fusion="concat", start_from=checkpoint, patch_size=[8, 8, 8], attention_levels=0)
