"""Files as people save them give the clean file's numbers, or a message that says why not."""

import json

import numpy as np
import pandas as pd
import pytest

from smcgpu.batch import limits
from smcgpu.batch.config import ArrayFile, Data
from smcgpu.batch.data import read_array, read_table
from smcgpu.errors import ModelError

CLEAN = [1500.5, np.nan, -7]
FRAME = pd.DataFrame({"when": pd.date_range("2024-01-30", periods=3), "y": CLEAN})


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.csv", encoding="utf-8", **data):
        path = tmp_path / name
        content(path) if callable(content) else path.write_bytes(content.encode(encoding))
        return read_table(path, Data(**{"file": "", "time": "when", "observe": ["y"]} | data))

    return read


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("\ufeffwhen, y \r\n1, 1500.5\r\n2,NA\r\n\r\n3,-7\r\n,\r\n", {}),
        ("When;Y\r1;1.500,5\r2;#N/A\r3;\u22127\r", {}),
        ("Débit, à Assouan\n\nwhen;y;é\n1;1500,5;à\n2;-;\n3;-7;è\n", {"encoding": "cp1252"}),
        ("when\ty\n1\t1 500.5\n2\n3\t-7\t\n", {"encoding": "utf-16"}),
        ('y\n"when","y"\n# a note\n1,"1,500.5"\n2,n/a\n3,-7e0\n', {}),
        ("id,when,y\n#1,1,1500.5\n#2,2,\n#3,3,-7\n", {}),
        ("y\n1500.5\n#N/A\n#Note\n-7\n", {"time": None}),
        ("when y \n1 1500.5\n2 NA  \n3 -7\n", {}),
        ("when   y\n1   1500.5\n2   .\n3   -7\n", {}),
        ("when,y\n1,1500.5\n2,-999\n3,-7\n", {"missing": [-999]}),
        ("when,y\n1,1500.5\n3,-7\n4,1\n", {"gaps": "fill"}),
        ("when,y\n1,1500.5\n2.5,\n9,-7\n", {"gaps": "ignore"}),
        ("y\n1500,5\nNA\n-7\n\n", {"time": None}),
        ('y\n1500.5\n""\n-7\n', {"time": None}),
        ("y\n1500.5\n\n-7\n", {"time": None, "empty_rows": "missing"}),
        ("y,x\n1500.5,1\n,\n\n,1\n-7,1\n", {"time": None, "empty_rows": "skip"}),
    ],
)
def test_ordinary_text_is_read_rightly(read, text, options):
    np.testing.assert_array_equal(read(text, **options).observed["y"][:3], CLEAN)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.xlsx", lambda path: FRAME.to_excel(path, startrow=2, startcol=1)),
        ("a.parquet", lambda path: FRAME.set_index("when").to_parquet(path)),
        ("a.json", lambda path: FRAME.to_json(path, date_format="iso")),
        ("a.json", lambda path: FRAME.to_json(path, orient="records", date_format="iso")),
        ("a.json", lambda path: FRAME.to_json(path, orient="split", date_format="iso")),
        (
            "a.jsonl",
            lambda path: FRAME.to_json(path, orient="records", lines=True, date_format="iso"),
        ),
        ("a.npz", lambda path: np.savez(path, **FRAME)),
        ("a.npy", lambda path: np.save(path, FRAME.to_records())),
    ],
)
def test_every_format_gives_the_same_table(read, name, write):
    table = read(write, name)
    np.testing.assert_array_equal(table.observed["y"], CLEAN)
    assert list(table.times) == list(FRAME.when)


@pytest.mark.parametrize(
    ("cells", "second"),
    [
        ("2024-01-31|2024-02-29|2024-03-31", "2024-02-29"),
        ("31/01/2024|01/02/2024|02/02/2024", "2024-02-01"),
        ("1/31/2024|2/1/2024|2/2/2024", "2024-02-01"),
        ("01/11/2023|01/12/2023|01/01/2024", "2023-12-01"),
        ("31.01.24|01.02.24|02.02.24", "2024-02-01"),
        ("Nov 2023|Dec 2023|Jan 2024", "2023-12-01"),
        ("202311|202312|202401", "2023-12-01"),
        ("2023Q4|2024Q1|2024Q2", "2024-01-01"),
        (
            "2024-03-31T01:00+01:00|2024-03-31T03:00+02:00|2024-03-31T04:00+02:00",
            "2024-03-31 01:00",
        ),
    ],
)
def test_dates_are_read_rightly(read, cells, second):
    text = "when,y\n" + "".join(f"{cell},1\n" for cell in cells.split("|"))
    assert read(text).times[1] == pd.Timestamp(second)


def test_filled_gaps_get_labels(read):
    times = read("when,y\n2024-01-01,1\n2024-04-01,1\n2024-05-01,1\n", gaps="fill").times
    assert list(times) == list(pd.date_range("2024-01-01", periods=5, freq="MS"))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("when,y\n1,5\n2,five\n", {}, "line 3, column 'y': 'five' is not a number"),
        ("when,y\n1,5\n2,1,120\n", {}, "line 3 has 3 cells"),
        ('when,y\n1,"5\n2,6\n', {}, "quotes"),
        ("when,y\n1,5\n2,6\n4,7\n5,8\n", {}, "line 4, column 'when': 4 follows 2.*gaps"),
        ("when,y\n1,5\n2,6\n4,7\n", {}, "line 4"),
        ("when,y\n2,5\n1,6\n", {"gaps": "ignore"}, "1 follows 2.*Sort"),
        ("when,y\n1,5\n1,6\n", {"gaps": "fill"}, "1 follows 1"),
        ("when,y\n1,5\n2,5\n99999999999,6\n", {"gaps": "fill"}, "would make over"),
        ("when,y\n1,5\n,6\n", {}, "line 3, column 'when'"),
        ("when,y\n01/02/2024,5\n01/03/2024,5\n", {}, "line 2.*time_format"),
        ('when,y\n1,"1,120"\n', {}, "may be 1120 or 1.12"),
        ("when;y\n1;1.120\n", {}, "may be 1.12 or 1120"),
        ("when;y\n1;1,5\n2;2.5\n3;3,5\n", {}, "line 3"),
        ("when,y,Y \n1,5,6\n", {"observe": [" y"]}, "2 columns named"),
        ("y\n5\n\n7\n", {"time": None}, "line 3 is empty"),
        ("name,y\na,5\nTotal,5\n", {"time": None}, "line 3 is a total"),
        ("mean y\n5\n6\n", {"time": None}, "line 2 has 1 cells"),
        ("when,y\n", {}, "no rows"),
        ("", {}, "no table"),
        ("{", {"name": "a.json"}, "cannot be read"),
        ("x", {"name": "a.xlsx"}, "cannot be read"),
        ("x", {"name": "a.parquet"}, "cannot be read"),
        ("x", {"name": "a.npy"}, "cannot be read"),
    ],
)
def test_doubtful_files_are_refused(read, text, options, message):
    with pytest.raises(ModelError, match=message):
        read(text, **options)


def test_one_column_settles_the_decimal_mark_of_another(read):
    assert read("when\ty\tx\n1\t1.120\t0,5\n", inputs=["x"]).observed["y"] == 1120
    assert read("when;y\n1;1.120\n", decimal=".").observed["y"] == 1.12
    frame = pd.DataFrame({"when": [1], "y": [1.125], "x": ["0,5"]})
    assert read(frame.to_excel, "a.xlsx", inputs=["x"]).observed["y"] == 1.125


@pytest.mark.parametrize("seed", range(5))
def test_any_numbers_survive_any_dialect(read, seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=20) * 10.0 ** rng.integers(-9, 9, 20)
    for separator, decimal in (",.", ";,", "\t,", "|."):
        text = pd.DataFrame({"y": values}).to_csv(
            sep=separator, decimal=decimal, index_label="when"
        )
        np.testing.assert_array_equal(read(text).observed["y"], values)


def test_cells_may_hold_arrays_and_whole_inputs_stay_whole(read):
    rows = [{"y": [1, None], "k": 3}, {"k": 4}]
    table = read(json.dumps(rows), "a.json", time=None, inputs=["k"])
    np.testing.assert_array_equal(table.observed["y"], [[1, np.nan], [np.nan] * 2])
    assert table.inputs["k"].dtype.kind == "i"


def test_arrays_come_with_or_without_a_header(tmp_path):
    matrix = np.array([[1.5, 2], [3, 4]])
    np.save(tmp_path / "a.npy", matrix)
    (tmp_path / "a.csv").write_text("1,5;2\n3;4\n")
    (tmp_path / "b.csv").write_text("q,p\n2,1.5\n4,3\n")
    (tmp_path / "a.json").write_text(json.dumps(matrix.tolist()))
    for name, columns in (
        ("a.npy", None),
        ("a.csv", None),
        ("a.json", None),
        ("b.csv", ["p", "q"]),
    ):
        found = read_array(tmp_path / name, ArrayFile(file="", columns=columns))
        np.testing.assert_array_equal(found, matrix)
    with pytest.raises(ModelError, match="name its columns"):
        read_array(tmp_path / "b.csv", ArrayFile(file=""))


def test_a_file_past_the_limit_is_refused_unread(read, monkeypatch):
    monkeypatch.setattr(limits, "MAX_DATA_BYTES", 2000)
    with pytest.raises(ModelError, match="the limit"):
        read(lambda path: np.savez_compressed(path, y=np.zeros(10**4)), "a.npz")
