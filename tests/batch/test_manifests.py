"""A run replaces or deletes only the files in its manifest, and detects corrupt ones."""

import json
import re
import shutil
import stat

import pandas as pd
import pytest

import smcgpu
from smcgpu.batch.csv_files import write_csv
from smcgpu.batch.manifests import MANIFEST

RESULT_NAMES = {"summary.json", "result.nc", "estimates.csv"}


def write_user_file(path, content="written by the user"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    return path


@pytest.mark.parametrize("flags", [(), ("--overwrite",)])
@pytest.mark.parametrize("name", [*sorted(RESULT_NAMES), "states.png", "forecast.csv"])
def test_an_unlisted_file_is_never_replaced(walk, name, flags):
    path = write_user_file(walk.output_directory / name, '{"files": ["result.nc"]}')
    assert str(path) in walk.run("plots=true", "forecast={steps=1}", *flags, exit_code=1)
    assert walk.read_files() == {path: b'{"files": ["result.nc"]}'}


def test_unlisted_files_that_the_run_does_not_write_are_ignored(walk):
    names = ["states.png", "failure.json", "sweep.csv", ".lock", ".unfinished-notes/a", "run-000/a"]
    paths = [write_user_file(walk.output_directory / name) for name in names]
    walk.run()
    walk.run("params.sd=2.0", "--overwrite")
    assert "states.png" in walk.run("plots=true", "--overwrite", exit_code=1)
    walk.assert_exact(2.0)
    assert {path.read_text() for path in paths} == {"written by the user"}


@pytest.mark.parametrize("exit_code", [0, 1])
def test_an_input_named_failure_json_is_kept(walk, exit_code, monkeypatch):
    def fail_forecast(key, model, result, *, steps, inputs):
        raise MemoryError

    if exit_code:
        monkeypatch.setattr(smcgpu, "forecast", fail_forecast)
    content = pd.read_csv(walk.directory / "walk.csv").to_json(orient="records")
    path = write_user_file(walk.directory / "failure.json", content)
    for _ in range(2):
        walk.run("data.file=failure.json", "output=.", "forecast={steps=1}", exit_code=exit_code)
    assert path.read_text() == content
    assert (walk.directory / "result.nc").exists()


def test_an_input_in_a_run_directory_is_kept(walk):
    content = (walk.directory / "walk.csv").read_text()
    path = write_user_file(walk.output_directory / "run-001/estimates.csv", content)
    printed = walk.run(f"sweep.data.file=['{path}', 'walk.csv']", "--overwrite", exit_code=1)
    assert f"would replace the input {path}" in printed
    assert walk.read_files() == {path: content.encode()}


def test_a_listed_file_that_is_now_an_input_is_kept(walk):
    walk.run("sweep.seed=[1, 2, 3]")
    path = walk.output_directory / "run-002/estimates.csv"
    content, column = path.read_bytes(), pd.read_csv(path).columns[1]
    overrides = f"data.file={path}", f"data.observe={{y='{column}'}}", "--overwrite"
    assert "replace the input" in walk.run("sweep.seed=[1, 2, 3]", *overrides, exit_code=1)
    walk.run("sweep.seed=[1, 2]", *overrides)
    assert (walk.list_names("run-002"), path.read_bytes()) == ({"estimates.csv"}, content)


def test_a_name_that_an_earlier_run_used_is_no_longer_listed(walk):
    walk.run("forecast={steps=1}")
    walk.run("--overwrite")
    path = write_user_file(walk.output_directory / "forecast.csv")
    assert str(path) in walk.run("forecast={steps=1}", "--overwrite", exit_code=1)


def test_a_manifest_cannot_list_a_file_outside_its_directory(walk):
    walk.run()
    outside = shutil.copy(walk.output_directory / "estimates.csv", walk.output_directory.parent)
    manifest = json.loads((walk.output_directory / MANIFEST).read_text())
    manifest["files"]["../estimates.csv"] = manifest["files"]["estimates.csv"]
    (walk.output_directory / MANIFEST).write_text(json.dumps(manifest))
    walk.run("--overwrite")
    assert len(pd.read_csv(outside)) == 8


def test_overwriting_keeps_modes_and_does_not_write_through_links(walk):
    walk.run()
    (walk.output_directory / "estimates.csv").chmod(0o600)
    target = (walk.output_directory / "result.nc").rename(walk.directory / "archived.nc")
    (walk.output_directory / "result.nc").symlink_to(target)
    content = target.read_bytes()
    assert "run before" in walk.run()
    walk.run("params.sd=2.0", "--overwrite")
    walk.assert_exact(2.0)
    assert stat.S_IMODE((walk.output_directory / "estimates.csv").stat().st_mode) == 0o600
    assert target.read_bytes() == content


@pytest.mark.parametrize(
    ("name", "fraction"), [("result.nc", 0), ("estimates.csv", 0.5), ("summary.json", 0.05)]
)
def test_a_truncated_output_is_made_again(walk, name, fraction):
    walk.run()
    content = (walk.output_directory / name).read_bytes()
    (walk.output_directory / name).write_bytes(content[: int(fraction * len(content))])
    assert f"{name} is corrupt" in walk.run()
    walk.assert_exact(1.0)
    assert walk.list_names() == RESULT_NAMES
    assert "run before" in walk.run()


def test_an_edited_output_is_moved_to_a_backup(walk):
    walk.run("sweep.params.sd=[1.0, 2.0]")
    path, summary = walk.output_directory / "run-001/estimates.csv", walk.read_summary("run-000")
    path.write_text(edited := path.read_text().replace("2001", "2000"))
    assert "backup-1" in walk.run("sweep.params.sd=[1.0, 2.0]")
    walk.assert_exact(2.0, "run-001")
    assert (path.parent / "backup-1/estimates.csv").read_text() == edited
    assert walk.read_summary("run-000") == summary


def test_plots_are_made_when_first_requested_and_an_edited_plot_is_not_deleted(walk):
    walk.run()
    walk.run("plots=true")
    assert (walk.output_directory / "states.png").read_bytes().startswith(b"\x89PNG")
    assert "run before" in walk.run("plots=true")
    assert "run before" in walk.run("plots=false")
    path = write_user_file(walk.output_directory / "states.png")
    walk.run("--overwrite")
    assert path.read_text() == "written by the user"


@pytest.mark.parametrize("content", [None, b"", b'{"format_version": 2, "fingerprint": 7}'])
def test_a_missing_or_corrupt_manifest_is_reconstructed_from_the_summary(walk, content):
    walk.run()
    (path := walk.output_directory / MANIFEST).unlink()
    if content is not None:
        path.write_bytes(content)
    assert "run before" in walk.run()
    assert "--overwrite" in walk.run("seed=1", exit_code=1)
    table_path = walk.output_directory / "estimates.csv"
    table_path.write_text(table_path.read_text().replace("2001", "2000"))
    assert "estimates.csv is corrupt" in walk.run()


def test_a_directory_whose_results_were_deleted_is_free(walk):
    walk.run()
    for name in RESULT_NAMES:
        (walk.output_directory / name).unlink()
    walk.run("params.sd=2.0")
    walk.assert_exact(2.0)


def test_a_newer_format_is_refused(walk):
    write_user_file(walk.output_directory / MANIFEST, '{"format_version": 3, "fingerprint": ""}')
    assert "format version 3" in walk.run("--overwrite", exit_code=1)


def test_text_is_never_written_as_a_formula(tmp_path):
    formulas = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1", " =1", "\n=1", "a;=1", "a\t@b", "\uff1d1"]
    plain_text = ["a=1", "2021-01-02", "a; b"]
    cells = [*formulas, *plain_text]
    frame = pd.DataFrame(
        {"=name": pd.Categorical(cells), "number": -1.5}, pd.Index(cells, name="@")
    )
    write_csv(frame, tmp_path / "table.csv")
    table = pd.read_csv(tmp_path / "table.csv")
    assert list(table) == ["'@", "'=name", "number"]
    assert set(table["number"]) == {-1.5}
    for column in ("'@", "'=name"):
        assert [cell.replace("'", "") for cell in table[column]] == cells
        assert list(table[column][len(formulas) :]) == plain_text
    text = (tmp_path / "table.csv").read_text("utf-8").replace("-1.5", "")
    assert not re.search(r"(^|[,;\t\n])[ \"]*[=+@\uff1d-]", text)
