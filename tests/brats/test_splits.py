import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from nnunet_axial.brats.editions import patient_of
from nnunet_axial.data.patients import Patients
from nnunet_axial.data.splits import cross_validation, hold_out
from nnunet_axial.data.surveys import fingerprint

groups = Patients(patient_of, {}).groups
time_points = st.lists(st.integers(1, 4), min_size=3, max_size=60)


def ids_of(counts):
    return [f"BraTS-GLI-{patient:05d}-{time:03d}" for patient, n in enumerate(counts) for time in range(n)]


def patients_in(case_ids):
    return {case_id[:-4] for case_id in case_ids}


@given(time_points)
def test_each_case_is_validated_once_and_apart_from_its_patient(counts):
    case_ids = ids_of(counts)
    folds = cross_validation(groups(case_ids))
    assert folds == cross_validation(groups(reversed(case_ids)))
    assert len(folds) == min(5, len(counts))
    assert sorted(case_id for fold in folds for case_id in fold["val"]) == case_ids
    assert np.ptp([len(fold["val"]) for fold in folds]) <= max(counts)
    for fold in folds:
        assert sorted(fold["train"] + fold["val"]) == case_ids
        assert not patients_in(fold["train"]) & patients_in(fold["val"])


@given(time_points)
def test_seven_one_two_is_by_patient(counts):
    fold, test = hold_out(groups(ids_of(counts)))
    sizes = [len(patients_in(part)) for part in (fold["train"], fold["val"], test)]
    assert sorted(fold["train"] + fold["val"] + test) == ids_of(counts)
    assert sum(sizes) == len(counts) and min(sizes) > 0
    np.testing.assert_allclose(sizes, np.array([0.7, 0.1, 0.2]) * len(counts), atol=1.2)


def test_a_shared_scan_joins_whole_patients():
    first, second, old = "BraTS-GLI-00008-000", "BraTS-GLI-00008-001", "BraTS2021_00700"
    assert Patients(patient_of, {}, [(second, old)]).groups([first, second, old, "x"]) == [
        [first, second, old],
        ["x"],
    ]


@given(st.integers(0, 999))
def test_a_fingerprint_ignores_storage_but_not_one_voxel(seed):
    scan = np.random.default_rng(seed).integers(-9, 3000, (7, 8, 9), np.int16)
    assert fingerprint(np.pad(scan[::-1].T.astype(np.float32), 2)) == fingerprint(scan)
    changed = scan.copy()
    changed[3, 3, 3] += 1
    assert fingerprint(changed) != fingerprint(scan)
    assert fingerprint(np.zeros_like(scan)) is None
