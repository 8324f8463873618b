from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from nnunet_axial.brats.cases import find_cases, read_case
from nnunet_axial.brats.label_files import find_predictions, find_references
from nnunet_axial.brats.phantoms import write_phantoms
from nnunet_axial.data.sources import open_source
from nnunet_axial.errors import InputError

SHAPE = (12, 14, 10)
CASE = "BraTS-GLI-00001-000"


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


@pytest.mark.parametrize("edition", ["2021", "decathlon"])
def test_channels_come_in_the_order_asked(tmp_path, edition):
    (reference,) = write_phantoms(tmp_path / "reference", 1, shape=SHAPE)
    write_phantoms(tmp_path / "case", 1, shape=SHAPE, edition=edition)
    with open_source(tmp_path / "case") as source:
        found = find_cases(source)
        scan = read_case(found.cases[0], ["T2", "FLAIR", "T1ce"])
    files = [
        tmp_path / "reference" / reference / f"{reference}_{word}.nii.gz" for word in ("t2", "flair", "t1ce")
    ]
    np.testing.assert_array_equal(scan.voxels, [nib.load(path).get_fdata() for path in files])
    assert (scan.voxels.dtype, scan.spacing) == (np.float32, (1, 1, 1))


def test_one_cases_folder_can_be_the_working_folder(tmp_path, monkeypatch):
    touch(tmp_path / CASE, "t1.nii", "T1_ce.nii", "t2.nii", "T2-FLAIR.nii", "my_seg.nii")
    monkeypatch.chdir(tmp_path / CASE)
    with open_source(Path(".")) as source:
        found = find_cases(source)
        (case,) = found.cases
    assert (case.id, case.labels) == (CASE, None)
    assert [path.stem for path in case.images.values()] == ["t1", "T1_ce", "t2", "T2-FLAIR"]


def test_channel_numbers_mean_the_models_modalities(tmp_path):
    touch(tmp_path, "a_0000.nii.gz", "a_0001.nii.gz", "b_0001.nii.gz", "b_0002.nii.gz")
    touch(tmp_path, *(f"c_000{number}.nii.gz" for number in range(3)))
    with open_source(tmp_path) as source:
        found = find_cases(source, ["FLAIR", "T1"])
        assert [case.images for case in found.cases] == [
            {"FLAIR": tmp_path / "a_0000.nii.gz", "T1": tmp_path / "a_0001.nii.gz"}
        ]
        assert [fault[0] for fault in found.faults] == ["b", "c"]
        assert "has the channels _0001, _0002, but needs _0000 (FLAIR), _0001 (T1)" in found.faults[0]


def test_a_link_that_loops_ends(tmp_path):
    write_phantoms(tmp_path, 1, shape=SHAPE)
    (tmp_path / "again").symlink_to(tmp_path)
    with open_source(tmp_path) as source:
        found = find_cases(source)
        assert (len(found.cases), found.faults) == (1, [])


@pytest.mark.parametrize(
    "name",
    [
        f"{CASE}.nii.gz", f"deep/er/{CASE}_pred.nii", f"team_{CASE.lower()}-seg.nii.gz", "00001-000.nii.gz",
        f"{CASE}/prediction.nii.gz",
    ],
)  # fmt: skip
def test_a_prediction_is_found_however_it_is_named(tmp_path, name):
    touch(
        tmp_path, name, "mask.nii.gz", f"._{CASE}.nii.gz", f"{CASE}/{CASE}-t1c.nii.gz", f"{CASE}_0000.nii.gz"
    )
    with open_source(tmp_path) as source:
        found = find_predictions(source, [CASE])
        assert (found.paths, found.faults) == ({CASE: tmp_path / name}, [])


@pytest.mark.parametrize("prediction", [f"{CASE}_pred.nii.gz", "prediction.nii.gz", f"{CASE}.nii.gz"])
def test_a_reference_beside_a_prediction_is_never_taken_for_it(tmp_path, prediction):
    touch(tmp_path / CASE, f"{CASE}-seg.nii.gz", prediction)
    with open_source(tmp_path) as source:
        references, predictions = find_references(source), find_predictions(source)
        assert references.paths[CASE].name == f"{CASE}-seg.nii.gz"
        assert predictions.paths[CASE].name == prediction


@pytest.mark.parametrize("edition", ["2018", "2024-men-rt", "upenn-gbm", "decathlon"])
def test_references_are_a_downloads_label_files(tmp_path, edition):
    write_phantoms(tmp_path, 2, shape=SHAPE, edition=edition)
    with open_source(tmp_path) as source:
        references, found = find_references(source), find_cases(source)
        assert references.paths == {case.id: case.labels for case in found.cases} != {}


def test_other_ids_are_matched_whole(tmp_path):
    touch(tmp_path, "case_0001.nii.gz", "case_0002.nii.gz")
    with open_source(tmp_path) as source:
        references, predictions = find_references(source), find_predictions(source)
        assert list(references.paths) == list(predictions.paths) == ["case_0001", "case_0002"]


@pytest.mark.parametrize(
    "names", [(f"a/{CASE}.nii", f"b/{CASE}.nii"), (f"{CASE}-seg.nii", f"{CASE}/my_seg.nii")]
)
def test_two_predictions_of_a_case_are_a_fault(tmp_path, names):
    touch(tmp_path, *names)
    with open_source(tmp_path) as source:
        found = find_predictions(source)
        assert found.paths == {} and "occurs twice" in found.faults[0]


def test_a_source_without_cases_is_refused(tmp_path):
    touch(tmp_path, "empty/notes.csv", "strays/mask.nii.gz")
    for name, message in {"absent": "does not exist", "empty": "no .nii", "strays": "Found no case"}.items():
        with pytest.raises(InputError, match=message), open_source(tmp_path / name) as source:
            find_cases(source)
