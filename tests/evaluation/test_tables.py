import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnunet_axial.data import spreadsheets
from nnunet_axial.errors import InputError
from nnunet_axial.evaluation.tables import ScoreTable, read_table, write_table

CLEAN = "case,region,metric,value\na,WT,dice,0.925\na,WT,hd95,1.414\n"
SCORES = {"a": {("WT", "dice"): 0.925, ("WT", "hd95"): 1.414}}


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "scores.csv").write_bytes(text.encode(encoding))
    return read_table(tmp_path / "scores.csv")


@given(st.text("ab1é=+-@',;\" ", min_size=1).filter(lambda text: text == text.strip()), st.floats(0, 1))
def test_any_id_and_value_come_back_exactly_and_never_as_a_formula(tmp_path_factory, case, value):
    path = tmp_path_factory.mktemp("table") / "scores.csv"
    table = ScoreTable({case: {("WT", "dice"): value}}, "legacy", "2021", (case,))
    write_table(table, path)
    assert read_table(path) == table
    header, row = csv.reader(path.read_text(encoding="utf-8").splitlines())
    assert header == ["case", "region", "metric", "value"] and row[0][0] not in "=+-@"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
        'My scores,,,,\n,,,,\nCase, Region, Metric, Value,\n"a",wt,Dice,92.5%,\n,,,,\na,WT,HD95,"1,414",\n',
        ",value,metric,region,case,note\n0,9.25E-01,dice,WT,a,good\n1,1.414,hd95,WT,a,\n",
        CLEAN + CLEAN,
    ],
)
def test_what_spreadsheets_save_reads_as_the_clean_table(tmp_path, text):
    assert read(tmp_path, text).scores == SCORES


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("0.925", "0,925"), "line 2: the cells"),
        (CLEAN.replace("0.925", "92.5"), "line 2: dice runs from 0 to 1"),
        (CLEAN.replace("1.414", "1.414.213.562"), "line 3: '1.414.213.562' is not a valid hd95"),
        (CLEAN.replace("0.925", "nan"), "not a valid dice"),
        (CLEAN.replace("hd95", "lesion_fp"), "two ways"),
        (CLEAN.replace("hd95", "hd"), "no metric 'hd'"),
        (CLEAN + "a,WT,dice,0.5\n", "line 4: a has a second, different WT dice"),
        (CLEAN + "b,WT,dice,0.5\n", "b lacks scores that other cases have: WT hd95"),
        ("case,region,metric,value\n", "no scores"),
        ("id,dice\na,0.9\n", "not a score table"),
    ],
)
def test_an_ambiguous_or_broken_table_is_refused(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, text)


def test_other_encodings_later_formats_and_huge_files_are_refused(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="CSV UTF-8"):
        read(tmp_path, CLEAN, "utf-16")
    monkeypatch.setattr(spreadsheets, "MAX_TABLE_BYTES", 10)
    with pytest.raises(InputError, match="past the limit"):
        read(tmp_path, CLEAN)
    (tmp_path / "scores.csv.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(InputError, match="Upgrade"):
        read(tmp_path, CLEAN)


def test_format_1_still_opens(tmp_path):
    record = '{"format_version": 1, "scoring": "legacy", "edition": "2021", "missing_predictions": ["a"]}'
    (tmp_path / "scores.csv.json").write_text(record)
    assert read(tmp_path, CLEAN) == ScoreTable(SCORES, "legacy", "2021", ("a",))
