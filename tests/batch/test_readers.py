"""Comments, encodings, spreadsheet cells, times and config words are read rightly or rejected."""

import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from typer.testing import CliRunner

from smcgpu.batch import config
from smcgpu.batch.cli import app
from smcgpu.batch.config import ArrayFile, Data
from smcgpu.batch.data import read_array, read_table
from smcgpu.batch.text import read_text
from smcgpu.errors import ModelError


def read_file(path, **options):
    return read_table(path, Data(**{"file": "", "time": "when", "observe": ["y"]} | options))


@pytest.fixture
def read_csv(tmp_path):
    def read(text, **options):
        (tmp_path / "data.csv").write_text(text, "utf-8")
        return read_file(tmp_path / "data.csv", **options)

    return read


def write_workbook(path, rows, replacements=()):
    """Write `rows` with openpyxl, then make each (old, new) replacement in the XML."""
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    workbook.save(path)
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    for old, new in replacements:
        assert any(old in text for text in parts.values())
        parts = {name: text.replace(old, new) for name, text in parts.items()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in parts.items():
            archive.writestr(name, text)
    return path


def write_ods(path, rows_xml):
    prefixes = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text", "calcext")
    )
    header = '<table:table-cell office:value-type="string"><text:p>y</text:p></table:table-cell>'
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {prefixes}><office:body><office:spreadsheet>"
            f'<table:table table:name="data"><table:table-row>{header}</table:table-row>{rows_xml}'
            "</table:table></office:spreadsheet></office:body></office:document-content>",
        )
    return path


@pytest.mark.parametrize("time", ["when", None])
@pytest.mark.parametrize(
    "labels",
    [
        ["a", "#2 pump off", "c", "d", "e"],
        ["a", "#¡DIV/0!", "#ЗНАЧ!", "#BEZUG!", "###"],
        ["#1", "#2", "#3", "#4", ""],
        ["#ff0000", "#rain", "c", "d", "#last"],
    ],
)
def test_full_row_with_a_hash_label_is_data(read_csv, labels, time):
    rows = [f"{label},{number},{number}0\n" for number, label in enumerate(labels, 1)]
    comments = "# a note\n#note, with, commas\n# padded by a spreadsheet,,\n#id,when,y\n"
    text = "id,when,y\n" + rows[0] + comments + "".join(rows[1:])
    assert read_csv(text, time=time).observed["y"].tolist() == [10, 20, 30, 40, 50]


def test_row_that_is_commented_out_is_skipped(read_csv, tmp_path):
    assert read_csv("when,y\n1,5\n#2,99\n# 2,98\n2,6\n").observed["y"].tolist() == [5, 6]
    np.savetxt(tmp_path / "array.txt", [[1.5, 2], [3, 4]], header="first and second")
    assert read_array(tmp_path / "array.txt", ArrayFile(file="")).tolist() == [[1.5, 2], [3, 4]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y\n5\n#¡DIV/0!\n7\n", "line 3, column 'y': '#¡DIV/0!' is not a number"),
        ("y,x\n5,1\n#2 pump off,2\n7,3\n", "line 3, column 'y'"),
        ("id,y\na,5\n# 2,6\nc,7\n", "line 3 .* may be a comment or data"),
        ("y\n10²\n", "line 2"),
    ],
)
def test_doubtful_cell_is_rejected(read_csv, text, message):
    with pytest.raises(ModelError, match=message):
        read_csv(text, time=None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_default_encodings_round_trip(tmp_path, encoding):
    rng, path = np.random.default_rng(0), tmp_path / "data.csv"
    words = ["Höhe", "µg/m³", "°C", "€", "é", ";", "1,5", "\n", "x y", "\u2013", "ß", "\xa0"]
    for word_count in [1, 3, 30, 300] * 25:
        text = "".join(rng.choice(words, word_count))
        path.write_bytes(text.encode(encoding))
        assert read_text(path) == read_text(path, encoding) == text


def test_invalid_json_line_is_rejected_by_line(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"y": 1, "note": "\u2028"}\n\n{"y": 2,}\n', "utf-8")
    with pytest.raises(ModelError, match="line 3, character"):
        read_file(path, time=None)


def test_windows_1252_heading_is_found(tmp_path):
    (tmp_path / "data.csv").write_bytes("when;Höhe\n1;2,5\n2;3,5\n".encode("cp1252"))
    assert read_file(tmp_path / "data.csv", observe=["Höhe"]).observed["Höhe"].tolist() == [
        2.5,
        3.5,
    ]


@pytest.mark.parametrize("encoding", ["shift_jis", "utf-16-le"])
def test_other_encodings_need_the_option(tmp_path, encoding):
    (path := tmp_path / "data.csv").write_bytes("when,高さ、\n1,2\n".encode(encoding))
    with pytest.raises(ModelError, match="set encoding"):
        read_file(path)
    assert read_file(path, observe=["高さ、"], encoding=encoding).observed["高さ、"] == 2


@pytest.mark.parametrize("zero", ["\uff10", "\u0660"])
def test_non_ascii_digits_are_read(read_csv, zero):
    table = str.maketrans({str(digit): chr(ord(zero) + digit) for digit in range(10)})
    result = read_csv("when,y\n2024-01-01,12\uff0e5\n2024-01-02,\uff0d7\n".translate(table))
    assert result.observed["y"].tolist() == [12.5, -7]
    assert result.times[1] == pd.Timestamp("2024-01-02")


@pytest.mark.parametrize("gaps", ["refuse", "fill", "ignore"])
@pytest.mark.parametrize("dtype", ["uint8", "uint32", "uint64", "int8"])
def test_falling_integer_times_are_rejected(tmp_path, dtype, gaps):
    pd.DataFrame({"when": np.array([3, 2, 1], dtype), "y": 1.0}).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(ModelError, match="2 follows 3, but times must rise"):
        read_file(tmp_path / "a.parquet", gaps=gaps)


@pytest.mark.parametrize(
    ("expected", "indices"),
    [
        (pd.Index(np.arange(-120, 121, 40, dtype=np.int8)), [0, 1, 6]),
        (pd.Index(np.arange(5, dtype=np.uint64) + 2**63), [0, 1, 4]),
        (pd.Index(1_700_000_000 * 10**9 + np.arange(5)), [0, 1, 4]),
        (pd.date_range("2001-01-01", periods=400, freq="MS"), [0, 1, 399]),
        (pd.date_range("2001-01-31", periods=40, freq="ME"), [0, 1, 39]),
        (pd.date_range("2001-01-01", periods=80, freq="QS"), [0, 1, 79]),
        (pd.date_range("2024-03-25", periods=10, tz="Europe/Paris"), [0, 1, 9]),
    ],
)
def test_filled_times_are_exact(tmp_path, expected, indices):
    pd.DataFrame({"when": expected[indices], "y": 1.0}).to_parquet(tmp_path / "a.parquet")
    table = read_file(tmp_path / "a.parquet", gaps="fill")
    assert table.times.tolist() == expected.tolist()
    assert np.flatnonzero(table.observed["y"] == 1).tolist() == indices


@pytest.mark.parametrize("gaps", ["refuse", "fill"])
@pytest.mark.parametrize(
    "times",
    [
        [0, 10, 22, 32, 42],
        [0, 1, 1.8, 2.8, 3.8],
        [0, 30, 66, 96, 126],
        [0, 1, 2.1, 3.1, 4.1, 5.1],
        ["2024-01-01", "2024-01-06", "2024-01-12", "2024-01-17", "2024-01-22"],
    ],
)
def test_uneven_spacing_is_rejected(read_csv, times, gaps):
    text = "when,y\n" + "".join(f"{time},1\n" for time in times)
    with pytest.raises(ModelError, match=r"line 4, .*gaps"):
        read_csv(text, gaps=gaps)
    assert len(read_csv(text, gaps="ignore").times) == len(times)


@pytest.mark.parametrize(
    "times",
    [
        np.round(1958 + np.arange(30) / 12, 2),
        np.round(1958 + np.arange(60) / 52, 3),
        np.round(np.arange(30) * 1000 / 60),
        pd.date_range("2023-01-01", periods=30, freq="BME").date,
        pd.date_range("2023-01-01", periods=30, freq="MS").as_unit("s").astype("int64"),
    ],
)
def test_calendar_and_rounded_times_are_even(read_csv, times):
    assert len(read_csv("when,y\n" + "".join(f"{t},1\n" for t in times)).times) == len(times)


@pytest.mark.parametrize("last", ["1e19", "9223372036854775807", "1e300"])
def test_huge_gap_is_rejected_by_line(read_csv, last):
    with pytest.raises(ModelError, match=r"line 4, .*the limit"):
        read_csv(f"when,y\n1,5\n2,5\n{last},6\n", gaps="fill")


@pytest.mark.parametrize("error", ["#DIV/0!", "#REF!", "#VALUE!"])
def test_spreadsheet_error_is_rejected_by_cell(tmp_path, error):
    rows = [["note", "when", "y"], [error, 1, 5], [None, 2, error], [None, 3, "#N/A"]]
    path = write_workbook(tmp_path / "a.xlsx", rows)
    with pytest.raises(ModelError, match=r"row 3, column 'y' \(cell C3\): '#"):
        read_file(path)
    np.testing.assert_array_equal(
        read_file(path, missing=[error]).observed["y"], [5, np.nan, np.nan]
    )


@pytest.mark.parametrize(
    ("rows", "options", "cell"),
    [
        ([["when", "y"], [1, 5], [2, "=B2+1"], [3, 7]], {}, "B3"),
        ([["when", "y"], [1, 5], ["=A2+1", 6]], {}, "A3"),
        ([["y"], [5], ["=A2+1"]], {"time": None}, "A3"),
    ],
)
@pytest.mark.parametrize("stored", ["<v />", "", "<v>0</v>"])
def test_formula_without_a_value_is_rejected_by_cell(tmp_path, rows, options, cell, stored):
    path = write_workbook(tmp_path / "a.xlsx", rows, [("<v />", stored)])
    with pytest.raises(ModelError, match=rf"\(cell {cell}\): its formula has no stored value"):
        read_file(path, **options)


def test_computed_and_unused_formulas_are_accepted(tmp_path):
    rows = [["when", "y", "x"], [1, "=1-1", "=A1"], [2, '=""', "=A2"], [3, 7]]
    replacements = [
        ("1-1</f><v />", "1-1</f><v>0</v>"),
        ('<c r="B3">', '<c r="B3" t="str">'),
        ('fullCalcOnLoad="1"', ""),
    ]
    table = read_file(write_workbook(tmp_path / "a.xlsx", rows, replacements))
    np.testing.assert_array_equal(table.observed["y"], [0, np.nan, 7])


def test_ods_error_is_rejected_by_cell(tmp_path):
    row = "<table:table-row><table:table-cell {}/></table:table-row>".format
    value = row('office:value-type="float" office:value="5"')
    error = row(
        'table:formula="of:=1/0" office:value-type="string" office:string-value="" '
        'calcext:value-type="error"'
    )
    assert read_file(write_ods(tmp_path / "a.ods", value), time=None).observed["y"] == 5
    with pytest.raises(ModelError, match=r"\(cell A3\)"):
        read_file(write_ods(tmp_path / "a.ods", value + error + value), time=None)


@pytest.fixture
def read_config(tmp_path):
    def read(text, *overrides):
        (tmp_path / "run.yaml").write_text(f"model: m.py:model\n{text}\n")
        return [variant.config for variant in config.read(tmp_path / "run.yaml", overrides)]

    return read


@pytest.mark.parametrize(
    ("text", "overrides"),
    [
        ("params: {shift: no}", []),
        ("params:\n  flags: [true, Off]", []),
        ("args: [YES]", []),
        ("sweep: {params.shift: [yes, no]}", []),
        ("", ["params.shift=no"]),
        ("", ["params.shift=None"]),
    ],
)
def test_unquoted_boolean_word_is_rejected(read_config, text, overrides):
    with pytest.raises(ModelError, match="may or may not be a string"):
        read_config(text, *overrides)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("False", False), ("TRUE", True), ('"no"', "no"), ("north", "north"), (".5", 0.5)],
)
def test_yaml_and_overrides_give_the_same_value(read_config, text, expected):
    for (run,) in (read_config(f"params: {{x: {text}}}"), read_config("", f"params.x={text}")):
        assert (run.params["x"], type(run.params["x"])) == (expected, type(expected))


def test_column_may_be_named_no(read_config):
    assert read_config("data: {file: a.csv, observe: [NO, y]}")[0].data.observe == ["NO", "y"]


def test_malformed_list_override_is_rejected(read_config):
    with pytest.raises(ModelError, match="not valid TOML"):
        read_config("", "params.flags=[True, False]")


def test_override_changes_one_use_of_an_alias(read_config):
    text = "params: {a: &shared {x: 1}, b: *shared}\nsweep: {params.a.x: [2, 3]}"
    assert [run.params for run in read_config(text)] == [
        {"a": {"x": value}, "b": {"x": 1}} for value in (2, 3)
    ]


@pytest.mark.parametrize("name", ["/", "."])
def test_time_column_may_have_a_name_that_netcdf_reserves(tmp_path, name):
    (tmp_path / "a.csv").write_text(f"{name},flow\n1871,1120\n1872,1160\n")
    (path := tmp_path / "run.yaml").write_text(
        "model: smcgpu.models.nile:plain\nplots: false\nparams: {sd_level: 38, sd_flow: 123}\n"
        f"data: {{file: a.csv, time: '{name}', observe: [flow]}}\n"
    )
    outcome = CliRunner().invoke(app, ["run", str(path)])
    assert outcome.exit_code == 0, outcome.output
    assert pd.read_csv(tmp_path / "out/run/estimates.csv")[name].tolist() == [1871, 1872]
