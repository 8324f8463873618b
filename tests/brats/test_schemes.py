import json
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from nnunet_axial.brats.editions import EDITIONS
from nnunet_axial.brats.label_order import LabelOrders
from nnunet_axial.brats.schemes import describe_dataset, read_tissues, standard_tissues, to_edition, values_in
from nnunet_axial.data.schemes import check_regions
from nnunet_axial.errors import InputError

SOURCE = Path("dataset.json")
STOCK = {
    "channel_names": {"0": "T1", "1": "T1ce", "2": "T2", "3": "Flair"},
    "labels": {"background": 0, "whole tumor": [1, 2, 3], "tumor core": [2, 3], "enhancing tumor": [3]},
    "regions_class_order": [1, 2, 3],
}


def perfect_prediction(labels, dataset_json):
    """What nnU-Net writes for a network whose outputs equal its training targets."""
    manager = LabelManager(dataset_json["labels"], dataset_json.get("regions_class_order"))
    heads = manager.foreground_regions if manager.has_regions else manager.all_labels
    return manager.convert_probabilities_to_segmentation(np.stack([np.isin(labels, h) * 1.0 for h in heads]))


def described(name, target="regions"):
    return json.loads(json.dumps(describe_dataset(EDITIONS[name], target)))


@pytest.mark.parametrize("target", ["regions", "labels", "whole-tumour"])
@pytest.mark.parametrize("name", EDITIONS)
def test_labels_come_back_through_nnunet(name, target):
    edition, dataset_json = EDITIONS[name], described(name, target)
    labels = np.array([0, *edition.labels.values()], np.uint8)
    predicted = perfect_prediction(
        standard_tissues(edition, target).from_edition(labels, edition), dataset_json
    )
    scheme = read_tissues(dataset_json, SOURCE)
    back = to_edition(predicted, scheme.scheme, edition, SOURCE)
    assert (back.dtype, scheme.edition, scheme.modalities) == (np.uint8, edition, edition.modalities)
    if target == "whole-tumour" and name != "2024-men-rt":
        np.testing.assert_array_equal(back, np.isin(labels, edition.regions["WT"]) * edition.labels["ED"])
    else:
        np.testing.assert_array_equal(back, labels)


def test_our_2021_dataset_is_nnunets_own():
    assert list(described("2021")["labels"].items()) == list(STOCK["labels"].items())
    assert described("2021")["regions_class_order"] == STOCK["regions_class_order"]


@pytest.mark.parametrize(
    ("model", "edition", "expected"),
    [
        ("2021", "2021", [0, 2, 1, 4]),
        ("2021", "2023", [0, 2, 1, 3]),
        ("2023", "decathlon", [0, 1, 2, 3]),
        ("2024", "2024", [0, 2, 1, 3, 4]),
        ("2024", "2021", [0, 2, 1, 4, 0]),
        ("2024-ped", "2024-ped", [0, 4, 2, 1, 3]),
        ("2024-ped", "2023", [0, 2, 1, 3, 1]),
    ],
)
def test_a_model_writes_another_editions_labels(model, edition, expected):
    written = to_edition(
        np.arange(len(expected)), read_tissues(described(model), SOURCE).scheme, EDITIONS[edition], SOURCE
    )
    assert written.tolist() == expected


@pytest.mark.parametrize(
    ("model", "edition"), [("2021", "2024-ped"), ("2021", "2024-men-rt"), ("2024-men-rt", "2023")]
)
def test_tissues_that_an_edition_cannot_hold_are_refused(model, edition):
    with pytest.raises(InputError, match="cannot be written"):
        values_in(read_tissues(described(model), SOURCE).scheme, EDITIONS[edition])


@pytest.mark.parametrize(
    ("labels", "order", "as_2021"),
    [
        (STOCK["labels"], [1, 2, 3], [2, 1, 4]),
        ({"background": 0, "WT": [1, 2, 3], "TC": [1, 3], "ET": 3}, [2, 1, 3], [1, 2, 4]),
        ({"background": 0, "edema": 1, "non-enhancing tumor": 2, "enhancing tumour": 3}, None, [2, 1, 4]),
        ({"background": 0, "NCR": "1", "Oedema": "2", "ET": "3", "ignore": 4}, None, [1, 2, 4]),
        ({"background": 0, "Whole_Tumour": 1}, None, [2]),
    ],
)
def test_a_stock_dataset_is_read_from_its_names(labels, order, as_2021):
    channels = {"0": "FLAIR", "1": "T1w", "2": "t1gd", "3": "T2w"}
    scheme = read_tissues({"channel_names": channels, "labels": labels, "regions_class_order": order}, SOURCE)
    assert (scheme.modalities, scheme.edition) == (("FLAIR", "T1", "T1ce", "T2"), None)
    assert (
        to_edition(np.arange(1, len(as_2021) + 1), scheme.scheme, EDITIONS["2021"], SOURCE).tolist()
        == as_2021
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"channel_names": {"0": "zscore", "1": "T2"}}, "unclear which modalities"),
        ({"channel_names": {"0": "T1", "1": "t1n"}}, "unclear which modalities"),
        ({"labels": {"background": 0, "a": 1, "b": 2}}, "unclear which tissues"),
        ({"labels": {"background": 0, "WT": 1, "TC": 2, "ET": 3}}, "unclear which tissues"),
        ({"labels": {"background": 0, "WT": [1, 2], "ET": 2}, "regions_class_order": [1, 2]}, "unclear"),
        ({"labels": {"0": "background", "1": "edema"}}, "does not list"),
        ({"nnunet_axial": {"format_version": 99}}, "Upgrade"),
    ],
)
def test_unclear_meanings_are_refused(change, message):
    with pytest.raises(InputError, match=message):
        read_tissues(STOCK | change, SOURCE)


@pytest.mark.parametrize("name", ["2024", "2024-ped", "2024-men-rt"])
def test_tissues_of_one_edition_only_give_a_stock_model_its_edition(name):
    stock = {key: value for key, value in described(name).items() if key != "nnunet_axial"}
    assert read_tissues(stock, SOURCE).edition == EDITIONS[name]


def is_accepted(dataset_json):
    try:
        check_regions(dataset_json, SOURCE)
    except InputError:
        return False
    return True


@pytest.mark.parametrize("regions", [[[1, 2, 3], [2, 3], [3]], [[1, 2, 3], [2, 3], 2], [[1, 2], [2], 3]])
def test_an_order_is_accepted_exactly_when_nnunet_gives_the_labels_back(regions):
    verdicts = set()
    for listed in permutations(regions):
        for order in permutations([1, 2, 3]):
            labels = {"background": 0, **dict(zip("abc", listed, strict=True)), "ignore": 4}
            dataset_json = {"labels": labels, "regions_class_order": order}
            is_right = perfect_prediction(np.arange(4), dataset_json).tolist() == [0, 1, 2, 3]
            assert is_accepted(dataset_json) is is_right
            verdicts.add(is_right)
    assert verdicts == {True, False}


def test_other_valid_datasets_pass_and_a_missing_order_does_not():
    assert is_accepted({"labels": {"background": 0, "liver": 1, "lesion": 2}})
    assert is_accepted({"labels": {"background": 0, "organ": [1, 2]}, "regions_class_order": [2]})
    assert not is_accepted({"labels": STOCK["labels"]})


@pytest.mark.parametrize(
    ("files", "folder", "stated", "is_nnunet"),
    [
        ([], "out", None, False),
        ([], "out", "nnunet", True),
        (["out/dataset.json"], "out", None, True),
        (["out/dataset.json"], "out", "edition", False),
        (["dataset.json"], "out", None, False),
        (["run/dataset.json", "run/plans.json"], "run/fold_0/validation", None, True),
        (["raw/dataset.json"], "raw/labelsTs", None, True),
    ],
)
def test_the_place_decides_the_label_order(tmp_path, files, folder, stated, is_nnunet):
    (tmp_path / folder).mkdir(parents=True)
    for name in files:
        (tmp_path / name).write_text(json.dumps(STOCK))
    scheme = LabelOrders(stated).of(tmp_path / folder / "a.nii.gz").scheme_for(EDITIONS["2023"])
    written = to_edition(np.arange(4), scheme, EDITIONS["2023"], SOURCE)
    assert written.tolist() == ([0, 2, 1, 3] if is_nnunet else [0, 1, 2, 3])
