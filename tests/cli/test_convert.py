import io
import json
import os
import runpy
import shutil
import subprocess
import sys
import tarfile
import time
import zipfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from filelock import FileLock
from nnunetv2.experiment_planning.verify_dataset_integrity import check_cases
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO

from nnunet_axial.brats.editions import EDITIONS
from nnunet_axial.brats.phantoms import write_phantoms

SHAPE = (20, 22, 18)
SCRIPTS = sorted((Path(__file__).parents[2] / "dataset_conversion").glob("Dataset*.py"))


@pytest.fixture
def raw(nnunet_folders):
    return nnunet_folders / "nnUNet_raw"


@pytest.fixture
def source(tmp_path):
    write_phantoms(tmp_path / "download", 2, shape=SHAPE)
    return tmp_path / "download"


def file_of(source, word, number=0):
    return source / f"BraTS2021_{number:05d}" / f"BraTS2021_{number:05d}_{word}.nii.gz"


def voxels(path):
    return np.asarray(nib.load(path, mmap=False).dataobj)


def resave(path, change=lambda array: array, *, to=None, affine=None, codes=(1, 1)):
    array, old_affine = change(voxels(path)), nib.load(path).affine
    image = nib.Nifti1Image(array, None)
    image.set_qform(old_affine if affine is None else affine, codes[0])
    image.set_sform(old_affine if affine is None else affine, codes[1])
    path.unlink()
    nib.save(image, to or path)


def contents(raw, dataset_id):
    (folder,) = raw.glob(f"Dataset{dataset_id:03d}_*")
    return {
        str(path.relative_to(folder)): (voxels(path).astype(float).tobytes(), nib.load(path).affine.tolist())
        for path in folder.rglob("*.nii.gz")
    } | {path.name: path.read_text() for path in folder.glob("*.json")}


def snapshot(folder):
    return {path: path.read_bytes() for path in [folder, *folder.rglob("*")] if path.is_file()}


def zipped(source):
    return Path(shutil.make_archive(source.parent / "a", "zip", source.parent, source.name))


def tarred(source):
    return Path(shutil.make_archive(source.parent / "a", "gztar", source))


def tar_in_a_zip(source):
    shutil.make_archive(source.parent / "outer" / "training", "tar", source)
    return zipped(source.parent / "outer")


def wrapped(source):
    (source.parent / "données [x]" / "a b").mkdir(parents=True)
    return source.rename(source.parent / "données [x]" / "a b" / "c").parents[1]


def flat(source):
    for path in list(source.glob("*/*")):
        path.rename(source / path.name)


def uncompressed(source):
    for path in list(source.glob("*/*")):
        resave(path, to=path.with_suffix(""))


def other_names(source):
    for number, words in enumerate(
        [("T1", "T1CE", "T2", "Flair", "SEG"), ("t1n", "t1c", "t2w", "t2f", "seg")]
    ):
        for old, new in zip(("t1", "t1ce", "t2", "flair", "seg"), words, strict=True):
            file_of(source, old, number).rename(file_of(source, new, number))


def kaggle(source):
    resave(file_of(source, "seg"), to=file_of(source, "seg").with_name("W39_1998.09.19_Segm.nii"))
    (folder := file_of(source, "t1ce").with_suffix("")).mkdir()
    resave(file_of(source, "t1ce"), to=folder / "00000057_brain_t1ce.nii")


def strays(source):
    for name in (
        "survival.csv", "mask.nii.gz", "atlas_t1.nii.gz", ".DS_Store", "BraTS2021_00000/mask.nii.gz",
        "BraTS2021_00000/BraTS2021_00000_pred.nii.gz", "BraTS2021_00000/BraTS2021_00000_pred_seg.nii.gz",
        "BraTS2021_00000/._BraTS2021_00000_t1.nii.gz", "__MACOSX/BraTS2021_00000_t1.nii.gz",
    ):  # fmt: skip
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("stray")
    (source / "BraTS2021_00009").mkdir()


def labels_elsewhere(source):
    (source / "images_segm").mkdir()
    for path in list(source.glob("Br*/*_seg*")):
        path.rename(source / "images_segm" / path.name.replace("_seg", "_segm"))


def other_types_and_codes(source):
    resave(file_of(source, "seg"), lambda labels: labels.astype(np.float32), codes=(1, 0))
    resave(file_of(source, "seg", 1), lambda labels: labels.astype(np.uint16), codes=(0, 2))
    resave(file_of(source, "t2"), lambda scan: scan.astype(np.float64)[..., None], codes=(2, 1))


@pytest.mark.parametrize(
    "form",
    [
        zipped,
        tarred,
        tar_in_a_zip,
        wrapped,
        flat,
        uncompressed,
        other_names,
        kaggle,
        strays,
        labels_elsewhere,
        other_types_and_codes,
    ],
)
def test_a_real_downloads_form_gives_the_clean_result(cli, raw, source, form):
    assert cli("convert", source, "--id", 1).code == 0
    source = form(source) or source
    before = snapshot(source)
    outcome = cli("convert", source, "--id", 2)
    assert outcome.code == 0, outcome.output
    assert contents(raw, 2) == contents(raw, 1)
    assert snapshot(source) == before
    assert sorted(os.listdir(raw)) == ["Dataset001_BraTS2021", "Dataset002_BraTS2021"]
    images = sorted(map(str, raw.glob("Dataset002*/imagesTr/*00000_*")))
    assert check_cases(images, str(next(raw.glob("Dataset002*/labelsTr/*00000*"))), 4, SimpleITKIO)


@pytest.mark.parametrize("name", EDITIONS)
def test_every_edition_lands_in_one_order(cli, raw, tmp_path, source, name):
    case_id, _ = write_phantoms(tmp_path / name, 2, shape=SHAPE, edition=name)
    outcome = cli("convert", tmp_path / name, "--id", 5)
    assert f"Edition: {name}\n" in outcome.output and "too few patients" in outcome.output
    (folder,) = raw.iterdir()
    labels = voxels(folder / "labelsTr" / f"{case_id}.nii.gz")
    plain = np.array([0, 2, 1, 0, 3])[voxels(file_of(source, "seg"))]
    if name == "2024-men-rt":
        assert set(np.unique(labels)) == {0, 1} and len(os.listdir(folder / "imagesTr")) == 2
        return
    unchanged = labels != 4  # a cavity or cyst is painted over the same tumour
    assert unchanged.all() != name.startswith("2024")
    np.testing.assert_array_equal(labels[unchanged], plain[unchanged])
    for number, word in enumerate(("t1", "t1ce", "t2", "flair") if unchanged.all() else ()):
        converted = voxels(folder / "imagesTr" / f"{case_id}_{number:04d}.nii.gz")
        np.testing.assert_array_equal(converted, voxels(file_of(source, word)))


@pytest.mark.parametrize("option", [["--id", 1], ["--dry-run"]])
def test_all_faults_are_listed_in_one_pass(cli, raw, source, option):
    write_phantoms(source, 11, shape=SHAPE)
    file_of(source, "t2", 1).unlink()
    file_of(source, "t1", 1).write_text("<html>")
    shutil.copy(file_of(source, "t1ce", 2), file_of(source, "t1c", 2))
    file_of(source, "flair", 3).write_bytes(file_of(source, "flair", 3).read_bytes()[:900])
    resave(file_of(source, "seg", 3), lambda labels: labels * 2)
    file_of(source, "seg", 4).write_text("version https://git-lfs.github.com/spec/v1")
    resave(file_of(source, "t1", 5), lambda scan: scan[1:])
    resave(file_of(source, "t2", 6), affine=np.eye(4))
    resave(file_of(source, "t2", 7), lambda scan: np.where(scan == scan.max(), np.nan, scan))
    resave(file_of(source, "seg", 8), lambda labels: np.minimum(labels, 3))
    shutil.copytree(source / "BraTS2021_00009", source / "copy" / "BraTS2021_00009")
    expected = [
        (1, "T2 scan is missing"), (1, "_t1.nii.gz is an HTML page"), (2, "two files are its T1ce"),
        (3, "_flair.nii.gz is truncated"), (3, "_seg.nii.gz holds label 8"), (4, "_seg.nii.gz is a Git LFS"),
        (5, "_t1.nii.gz has shape 19x22x18"), (6, "_t2.nii.gz has the affine"), (7, "NaN"),
        (8, "_seg.nii.gz holds label 3"), (9, "id occurs twice"),
    ]  # fmt: skip
    outcome = cli("convert", source, *option)
    assert outcome.code == 1 and f"Found {len(expected)} faults" in outcome.output
    for number, cause in expected:
        lines = outcome.output.splitlines()
        assert any(line.startswith(f"  BraTS2021_{number:05d}: ") and cause in line for line in lines), cause
    assert os.listdir(raw) == []


def test_a_dry_run_needs_no_nnunet_folder_and_gives_volumes(cli, source, monkeypatch):
    monkeypatch.delenv("nnUNet_raw", raising=False)
    resave(file_of(source, "seg"), np.zeros_like)
    resave(file_of(source, "seg", 1), lambda labels: np.full_like(labels, 4))
    outcome = cli("convert", source, "--dry-run")
    assert outcome.code == 0
    assert "ET: in 1 of 2 cases, median 7.9 mL" in outcome.output and "NCR: in 0 of 2" in outcome.output


def test_one_scan_under_two_ids_stays_on_one_side(cli, raw, source):
    old = write_phantoms(source, 6, shape=SHAPE)
    new = write_phantoms(source, 6, shape=SHAPE, edition="decathlon")
    outcome = cli("convert", source, "--id", 1)
    assert "Patients with labels: 6" in outcome.output and f"{new[0]} = {old[0]}" in outcome.output
    for fold in json.loads(next(raw.glob("*/splits_final.json")).read_text()):
        assert [case_id in fold["val"] for case_id in old] == [case_id in fold["val"] for case_id in new]


def test_editions_with_other_tissues_are_pooled_only_when_asked(cli, raw, tmp_path):
    for edition in ("2023", "2024"):
        write_phantoms(tmp_path / "pool", 1, shape=SHAPE, edition=edition)
    assert "different tissues" in cli("convert", tmp_path / "pool", "--id", 1).output
    assert cli("convert", tmp_path / "pool", "--id", 1, "--edition", "2024").code == 0


def test_an_edition_against_the_ids_is_pointed_out(cli, raw, tmp_path):
    write_phantoms(tmp_path / "msd", 1, shape=SHAPE, edition="decathlon")
    assert (
        "are from edition decathlon"
        in cli("convert", tmp_path / "msd", "--dry-run", "--edition", "2023").output
    )


def test_test_cases_and_unlabelled_cases_are_kept_out_of_training(cli, raw, source):
    write_phantoms(source, 11, shape=SHAPE)
    file_of(source, "seg", 10).unlink()
    outcome = cli(
        "convert", source, "--id", 1, "--split", "7:1:2", "--target", "whole-tumour", "--name", "WT"
    )
    folder = raw / "Dataset001_WT"
    (fold,) = json.loads((folder / "splits_final.json").read_text())
    assert "so in imagesTs: BraTS2021_00010" in outcome.output
    assert (len(fold["train"]), len(fold["val"])) == (7, 1)
    assert sorted(os.listdir(folder / "labelsTr")) == sorted(
        f"{c}.nii.gz" for c in fold["train"] + fold["val"]
    )
    assert [len(os.listdir(folder / part)) for part in ("imagesTr", "imagesTs", "labelsTs")] == [32, 12, 2]
    assert json.loads((folder / "dataset.json").read_text())["numTraining"] == 8


def test_a_dataset_is_replaced_only_when_asked_and_only_by_a_whole_one(cli, raw, source, nnunet_folders):
    cli("convert", source, "--id", 1, "--name", "First")
    stale, trained = (
        nnunet_folders / root / "Dataset001_First" for root in ("nnUNet_preprocessed", "nnUNet_results")
    )
    stale.mkdir()
    trained.mkdir()
    before = snapshot(raw)
    assert "already exists" in cli("convert", source, "--id", 1).output
    file_of(source, "t1").write_text("")
    assert "is empty" in cli("convert", source, "--id", 1, "--overwrite").output
    assert "lies inside" in cli("convert", raw / "Dataset001_First", "--id", 1, "--overwrite").output
    assert snapshot(raw) == before and stale.exists()
    write_phantoms(source, 3, shape=SHAPE)
    assert cli("convert", source, "--id", 1, "--overwrite").code == 0
    assert len(os.listdir(raw / "Dataset001_First" / "labelsTr")) == 3
    assert trained.exists() and not stale.exists()


def test_an_nnunet_dataset_is_not_converted_twice(cli, raw, source):
    cli("convert", source, "--id", 1)
    outcome = cli("convert", raw / "Dataset001_BraTS2021", "--id", 2, "--edition", "2023")
    assert outcome.code == 1 and "channel number" in outcome.output


@pytest.mark.parametrize(
    ("options", "message"),
    [([], "--id 137"), (["--id", 1000], "1 to 999"), (["--id", 1, "--name", "../a"], "only letters")],
)
def test_bad_options(cli, raw, source, options, message):
    outcome = cli("convert", source, *options)
    assert outcome.code == 1 and message in outcome.output


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_an_archive_cannot_write_outside_its_folder(cli, raw, tmp_path, kind):
    for name in ("../../../../../escaped_t1.nii.gz", f"{tmp_path}/escaped_t1.nii.gz"):
        if kind == "zip":
            with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
                archive.writestr(name, "x")
        else:
            with tarfile.open(tmp_path / "a.tar", "w") as archive:
                archive.addfile(tarfile.TarInfo(name), io.BytesIO())
        assert "points outside" in cli("convert", tmp_path / f"a.{kind}", "--id", 1).output
    assert not list(tmp_path.rglob("escaped*"))


def test_a_link_in_an_archive_is_not_followed(cli, raw, tmp_path, source):
    (tmp_path / "outside").mkdir()
    link = tarfile.TarInfo("folder")
    link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "outside")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.addfile(link)
        archive.add(source, "folder")
    assert cli("convert", tmp_path / "a.tar", "--id", 1).code == 0
    assert os.listdir(tmp_path / "outside") == []


@pytest.mark.parametrize("kind", ["zip", "gztar", "tar"])
def test_a_cut_archive_is_refused(cli, raw, tmp_path, source, kind):
    path = Path(shutil.make_archive(tmp_path / "a", kind, source))
    end = path.stat().st_size // 2
    if kind == "tar":  # between two cases, where nothing else would show it
        with tarfile.open(path) as archive:
            end = archive.getmember("./BraTS2021_00001").offset
    path.write_bytes(path.read_bytes()[:end])
    outcome = cli("convert", path, "--id", 1)
    assert outcome.code == 1 and f"{path} is not a whole" in outcome.output


def test_a_tar_with_a_wrong_checksum_is_refused(cli, raw, source):
    content = bytearray((path := tarred(source)).read_bytes())
    content[-6] ^= 0xFF
    path.write_bytes(content)
    assert "CRC check failed" in cli("convert", path, "--id", 1).output


def test_a_hard_link_in_a_tar_is_a_copy(cli, raw, source):
    file_of(source, "t1", 1).unlink()
    file_of(source, "t1", 1).hardlink_to(file_of(source, "t1"))
    assert "BraTS2021_00000 = BraTS2021_00001" in cli("convert", tarred(source), "--id", 1).output


def test_a_ras_case_keeps_its_orientation_and_its_intensities(cli, raw, source):
    to_ras = nib.load(file_of(source, "t1")).slicer[::-1, ::-1].affine
    for path in list(source.glob("*00000/*")):
        resave(path, lambda array: array[::-1, ::-1], affine=to_ras)
    resave(file_of(source, "t2"), lambda scan: np.where(scan > 600, 32767, scan - 99).astype(np.int16))
    assert cli("convert", source, "--id", 1).code == 0
    image, labels = (next(raw.glob(f"*/*/BraTS2021_00000{ending}.nii.gz")) for ending in ("_0002", ""))
    assert nib.aff2axcodes(nib.load(labels).affine) == nib.aff2axcodes(nib.load(image).affine) == tuple("RAS")
    np.testing.assert_array_equal(voxels(image), voxels(file_of(source, "t2")))
    np.testing.assert_array_equal(voxels(labels) == 3, voxels(file_of(source, "seg")) == 4)


def test_converting_again_after_a_kill(cli, raw, source):
    cli("convert", source, "--id", 1)
    # A pipe that nobody writes to holds the conversion after its first case.
    blocked = file_of(source, "t1", 1)
    content = blocked.read_bytes()
    blocked.unlink()
    os.mkfifo(blocked)
    process = subprocess.Popen([sys.executable, "-m", "nnunet_axial", "convert", source, "--id", "2"])
    try:
        while not list(raw.glob(".*/*/labelsTr/*")):
            assert process.poll() is None
            time.sleep(0.02)
    finally:
        process.kill()
        process.wait()
    assert not list(raw.glob("Dataset002*"))
    blocked.unlink()
    blocked.write_bytes(content)
    assert cli("convert", source, "--id", 2).code == 0
    assert contents(raw, 2) == contents(raw, 1) and len(os.listdir(raw)) == 2


def test_two_conversions_of_one_id_do_not_mix(cli, raw, source):
    with FileLock(raw / ".converting-001.lock"):
        assert "Another process" in cli("convert", source, "--id", 1).output


def test_there_is_a_working_script_for_each_edition(raw, tmp_path, monkeypatch):
    converted = set()
    for script in SCRIPTS:
        (name,) = [name for name in EDITIONS if f'"{name}"' in script.read_text()]
        write_phantoms(tmp_path / name, 1, shape=SHAPE, edition=name)
        monkeypatch.setattr(sys, "argv", [str(script), str(tmp_path / name)])
        with pytest.raises(SystemExit):
            runpy.run_path(str(script), run_name="__main__")
        converted.add(json.loads((raw / script.stem / "dataset.json").read_text())["nnunet_axial"]["edition"])
    assert converted == set(EDITIONS)


def test_real_cases_of_two_eras_convert_to_the_same_voxels(cli, raw, tmp_path, real_data):
    old, new = "BraTS2021_00000", "BraTS-GLI-00000-000"
    (tmp_path / "pool").mkdir()
    for folder in (f"brats2021/{old}", f"brats2023_gli/{new}"):
        (tmp_path / "pool" / Path(folder).name).symlink_to(real_data / "full" / folder)
    assert f"{new} = {old}" in cli("convert", tmp_path / "pool", "--id", 1).output
    paths = list(raw.glob(f"*/*/{old}*"))
    assert len(paths) == 5
    for path in paths:
        assert np.array_equal(voxels(path), voxels(path.with_name(path.name.replace(old, new))))


def test_the_real_decathlon_has_the_contrasts_that_its_order_implies(cli, raw, real_data):
    cli("convert", real_data / "full" / "decathlon", "--id", 1)
    labels = voxels(next(raw.glob("*/labelsTr/*")))
    t1, t1ce, t2, flair = (voxels(path) for path in sorted(raw.glob("*/imagesTr/*")))
    healthy = (t1 > 0) & (labels == 0)

    def brightness(scan, value):
        return scan[labels == value].mean() / scan[healthy].mean()

    assert brightness(t1ce, 3) > 1.3 * brightness(t1, 3)
    assert brightness(t1ce, 3) > 1.3 * brightness(t1ce, 2)
    assert brightness(flair, 1) > 1.3 > brightness(t1, 1)
    assert brightness(t2, 2) > 1.3
