import pytest

from nnunet_axial.brats.editions import (
    EDITIONS,
    case_id_in,
    edition_named,
    editions_of,
    is_brats_id,
    patient_of,
    task_of,
)
from nnunet_axial.errors import InputError


@pytest.mark.parametrize(
    ("case_id", "values", "edition", "task"),
    [
        ("Brats18_TCIA01_231_1", (), "2018", "GLI"),
        ("BraTS19_2013_10_1", (), "2019", "GLI"),
        ("BraTS20_Validation_001", (), "2020", "GLI"),
        ("BraTS2021_00000", (), "2021", "GLI"),
        ("BraTS-GLI-00000-001", (), "2023", "GLI"),
        ("BraTS-GLI-00005-100", (), "2024", "GLI"),
        ("BraTS-SSA-00002-000", (), "2023", "SSA"),
        ("BraTS-MEN-00004-000", (), "2023", "MEN"),
        ("BraTS-GoAT-00007", (), "2023", "GoAT"),
        ("BraTS-MET-00630-001", (1, 2, 3), "2023", "MET"),
        ("BraTS-MET-00630-001", (3, 4), "2024", "MET"),
        ("BraTS-PED-00001-000", (1, 4), "2024-ped", "PED"),
        ("BraTS-MEN-RT-0002-1", (), "2024-men-rt", "MEN-RT"),
        ("BRATS_001", (), "decathlon", "GLI"),
        ("UPENN-GBM-00003_11", (), "upenn-gbm", "GLI"),
    ],
)
def test_an_id_gives_its_edition_and_task(case_id, values, edition, task):
    assert is_brats_id(case_id)
    assert case_id_in(f"{case_id}_t1ce.nii.gz") == case_id_in(f"run 2 {case_id}_0000") == case_id
    assert (editions_of([case_id], lambda _: values)[case_id].name, task_of(case_id)) == (edition, task)


@pytest.mark.parametrize("case_id", ["case_007", "BraTS_001", "BraTS2021_000001", "BraTS-GLI-00000", ""])
def test_another_id_has_no_task_and_no_official_patient(case_id):
    assert (is_brats_id(case_id), task_of(case_id), patient_of(case_id)) == (False, None, None)


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("BraTS-GLI-00008-000", "BraTS-GLI-00008-101", True),
        ("Brats18_TCIA01_231_1", "BraTS19_TCIA01_231_1", True),
        ("UPENN-GBM-00003_11", "UPENN-GBM-00003_21", True),
        ("BraTS-MEN-RT-0002-1", "BraTS-MEN-RT-0002-2", True),
        ("BraTS-GLI-00008-000", "BraTS-MET-00008-000", False),
        ("BraTS-GoAT-00007", "BraTS-GoAT-00008", False),
        ("Brats18_2013_2_1", "Brats18_2013_20_1", False),
        ("BraTS20_Training_001", "BraTS20_Validation_001", False),
    ],
)
def test_patients(first, second, same):
    assert (patient_of(first) == patient_of(second)) is same


def test_an_open_edition_is_asked_for():
    with pytest.raises(InputError, match=r"--edition with one of: 2023, 2024-ped\."):
        editions_of(["BraTS-PED-00001-000"], lambda _: [1, 2, 3])
    with pytest.raises(InputError, match="--edition with one of: 2018, "):
        editions_of(["case_1"], lambda _: [1, 2, 4])
    with pytest.raises(InputError, match="Choose from: 2018"):
        edition_named("2022")


def test_a_model_settles_only_what_the_files_leave_open():
    found = editions_of(["BraTS-MET-00001-000", "BraTS2021_00000", "mine"], prefer=EDITIONS["2024"])
    assert [edition.name for edition in found.values()] == ["2024", "2021", "2024"]


def test_a_named_edition_does_not_swap_the_labels_of_the_rest_of_a_pool():
    found = editions_of(["BraTS-PED-00001-000", "BRATS_001"], named=EDITIONS["2023"])
    assert [edition.name for edition in found.values()] == ["2023", "decathlon"]
