"""A user's file is never lost."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import zipfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nnunet_axial import (
    InputError,
    convert_dataset,
    evaluate_folders,
    predict_folder,
    save_rules,
    write_table,
)
from nnunet_axial.brats.submission import write_submission
from nnunet_axial.evaluation.postprocessing import RULES_FILE
from nnunet_axial.outputs import Outputs
from nnunet_axial.scoring.rules import Rules
from tests.faults.files import resave


def contents(folder):
    return {path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_corrected_mask_stays_and_the_other_cases_finish(cli, trained, predictor, tmp_path):
    out = tmp_path / "out"
    predict_folder(predictor, trained.download, out)
    resave(mask := out / f"{trained.case_ids[0]}.nii.gz", lambda labels: labels * (labels != 4))
    corrected = mask.read_bytes()
    command = ("predict", trained.download, out, "--model", trained.stock, "--no-mirroring")
    outcome = cli(*command)
    assert outcome.code == 1 and f"{mask} has been changed" in outcome.output and "Wrote 4" in outcome.output
    assert mask.read_bytes() == corrected and trained.case_ids[0] not in (out / "volumes.csv").read_text()
    assert cli(*command, "--overwrite").code == 0
    assert mask.read_bytes() != corrected and corrected in contents(out)


def test_no_command_replaces_a_file_of_the_users(cli, trained, model, case, tmp_path):
    out, options = tmp_path / "out", ("--model", model, "--fold", 0)
    out.mkdir()
    for path, text, command in (
        (out / "volumes.csv", "case,region,volume_ml\n", ("predict", case, out, *options)),
        (
            out / "r.tex",
            "% Written by nnunet-axial compare",
            ("compare", model, model, "--out", out / "r.html"),
        ),
        (model / RULES_FILE, '{"format_version": 1, "thresholds_mm3": {}}', ("tune", model)),
        (out / "a.png", "\x89PNG", ("heatmaps", case, *options, "--out", out / "a.png")),
        (out / "n.csv", "case,region,sigma,dice\n", ("noise", case, *options, "--out", out / "n.csv")),
    ):
        path.write_text(text)
        outcome = cli(*command)
        assert outcome.code == 1 and f"{path} exists, and we did not write it" in outcome.output
        assert path.read_text() == text


@settings(max_examples=12)
@given(
    st.lists(
        st.tuples(st.integers(0, 4), st.booleans(), st.none() | st.integers(0, 99)), min_size=3, max_size=9
    )
)
def test_after_any_commands_no_file_that_the_user_changed_is_gone(
    trained, predictor, tmp_path_factory, steps
):
    root, case = tmp_path_factory.mktemp("work"), trained.download / trained.case_ids[0]
    out, clean = root / "out", tmp_path_factory.mktemp("clean")
    predict_folder(predictor, case, clean)
    (root / "run").mkdir()
    for name in ("plans.json", "dataset.json"):
        shutil.copy(trained.aabts / name, root / "run")
    commands = [
        lambda **option: predict_folder(predictor, case, out, probabilities=True, **option),
        lambda **option: predict_folder(predictor, case, out, edition="2023", **option),
        lambda **option: write_table(evaluate_folders(clean, case).table, out / "scores.csv", **option),
        lambda **option: write_submission(clean, case, out / "s.zip", **option),
        lambda **option: save_rules(Rules({"small_et": 9}), root / "run", **option),
    ]
    edits = {}
    for number, (command, overwrite, edited) in enumerate(steps):
        with suppress(InputError):
            commands[command](overwrite=overwrite)
        assert set(edits.values()) <= contents(root)
        files = sorted(
            p for p in (*out.rglob("*.*"), *root.glob(f"run/{RULES_FILE}")) if "/.nnunet-axial" not in str(p)
        )
        if edited is not None and files:
            path = files[edited % len(files)]
            edits = {key: text for key, text in edits.items() if text != path.read_bytes()}
            path.write_bytes(edits.setdefault(number, f"edit {number}".encode()))


def test_converting_again_keeps_a_corrected_label_file(nnunet_folders, case):
    raw = convert_dataset(case, 1).folder
    convert_dataset(case, 1, overwrite=True)
    assert os.listdir(raw.parent) == [raw.name]
    resave(labels := next(raw.glob("labelsTr/*")), lambda labels: labels * (labels != 3))
    corrected = labels.read_bytes()
    convert_dataset(case, 1, overwrite=True)
    assert labels.read_bytes() != corrected and contents(raw.parent / ".nnunet-axial") == {corrected}


def test_of_two_writers_of_one_new_file_the_second_is_refused(tmp_path):
    outputs = Outputs(tmp_path)
    with (
        pytest.raises(InputError, match="already exists"),
        outputs.staging("s.zip", must_be_new=True) as slow,
    ):
        slow.write_text("slow")
        with outputs.staging("s.zip", must_be_new=True) as quick:
            quick.write_text("quick")
    assert (tmp_path / "s.zip").read_text() == "quick"


@contextmanager
def disk_full_after(size):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_leaves_every_earlier_file_and_names_the_new_one(predictor, case, tmp_path):
    out = tmp_path / "out"
    predict_folder(predictor, case, out, probabilities=True)
    table = evaluate_folders(out, case).table
    write_table(table, out / "scores.csv")
    before = contents(out)
    with disk_full_after(200):
        with pytest.raises(InputError, match=r"scores\.csv could not be written"):
            write_table(table, out / "scores.csv")
        report = predict_folder(predictor, case, out, edition="2023")
    assert f"{case.name}.nii.gz could not be written" in report.faults[0]
    assert before - contents(out) <= {text for text in before if b"sha256" in text}


def test_sigterm_removes_unpacked_scans(case, tmp_path):
    archive = shutil.make_archive(tmp_path / "scans", "zip", case)
    program = (
        "import os, pathlib, sys, time; from nnunet_axial.data.sources import open_source\n"
        "with open_source(pathlib.Path(sys.argv[1])) as source:\n"
        "    print(len(source.files), flush=True); os.kill(os.getpid(), 15); time.sleep(60)"
    )
    (tmp_path / "tmp").mkdir()
    environment = os.environ | {"TMPDIR": str(tmp_path / "tmp")}
    ended = subprocess.run(
        [sys.executable, "-c", program, archive], env=environment, capture_output=True, check=False
    )
    assert (ended.returncode, ended.stdout, os.listdir(tmp_path / "tmp")) == (143, b"5\n", [])


def test_an_output_folder_of_the_first_release_is_read_and_renewed(nnunet_folders, cli):
    for name in ("format-1.zip", "format-1-predictions.zip"):
        zipfile.ZipFile(Path(__file__).parents[1] / "data" / name).extractall(nnunet_folders)
    out, raw = nnunet_folders / "predictions", nnunet_folders / "nnUNet_raw/Dataset900_BraTS2021"
    assert evaluate_folders(out, raw).table.scores["BraTS2021_00000"]["WT", "dice"] > 0.5
    assert cli("submit", out, "--cases", raw / "imagesTr", "--out", nnunet_folders / "s.zip").code == 0
    resave(out / "BraTS2021_00001.nii.gz")
    outcome = cli("predict", raw / "imagesTr", out, "--model", "900/3d_fullres", "--probabilities")
    assert "Found 1 fault" in outcome.output and "BraTS2021_00001.nii.gz has been changed" in outcome.output
