"""Results and output directories of every released format open, and runs continue in them."""

import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import smcgpu
from smcgpu.batch.manifests import read_manifest
from smcgpu.models import nile
from tests.support import KEY, ROOT

FIXTURES = ROOT / "tests/fixtures"
RESULT_NAMES = {"summary.json", "result.nc", "estimates.csv"}
STORED_SWEEP = "sweep.params.sd=[1.0, -1.0, 2.0]"


def restore_directory(walk, name, version=1):
    shutil.copy(FIXTURES / "version_1/batch/walk.py", walk.directory)
    shutil.copytree(FIXTURES / f"version_{version}/batch" / name, walk.output_directory)


def test_a_version_1_result_has_the_layout_and_values_of_a_new_one():
    flows = pd.read_csv(ROOT / "configs/nile.csv", index_col="year")[:8]
    result = smcgpu.filter(KEY, nile.plain, flows, {"sd_level": 38.0, "sd_flow": 123.0})
    with xr.open_datatree(FIXTURES / "version_1/result.nc") as stored_tree:
        assert stored_tree.attrs["format_version"] == 1
        np.testing.assert_allclose(stored_tree.attrs["log_evidence"], result.log_evidence, 1e-5)
        assert stored_tree.children
        for name, node in stored_tree.children.items():
            dataset = result.to_xarray()[name].to_dataset()[list(node.data_vars)]
            xr.testing.assert_allclose(node.to_dataset(), dataset, rtol=1e-4)


def test_a_finished_version_1_directory_is_reused_and_gets_a_manifest(walk):
    restore_directory(walk, "finished")
    files = walk.read_files()
    assert "run before" in walk.run()
    assert walk.read_files().items() > files.items()
    walk.assert_exact(1.0)
    assert read_manifest(walk.output_directory).model_identity
    assert "--overwrite" in walk.run("params.sd=2.0", exit_code=1)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_directory_is_overwritten(walk, version):
    restore_directory(walk, "finished", version)
    walk.assert_exact(1.0)
    walk.run("params.sd=2.0", "--overwrite")
    walk.assert_exact(2.0)
    assert (walk.list_names(), walk.read_summary()["format_version"]) == (RESULT_NAMES, 2)


def test_a_version_2_directory_is_continued(walk):
    """The model's identity depends on the versions of JAX and Python, so it may run again."""
    restore_directory(walk, "finished", 2)
    assert read_manifest(walk.output_directory).files.keys() == RESULT_NAMES
    assert "corrupt" not in walk.run()
    walk.assert_exact(1.0)


@pytest.mark.parametrize(
    ("name", "size"),
    [("result.nc", 0), ("result.nc", 20_000), ("estimates.csv", 200), ("estimates.csv", None)],
)
def test_a_truncated_version_1_file_is_made_again(walk, name, size):
    restore_directory(walk, "finished")
    content = (walk.output_directory / name).read_bytes()
    size = content.rindex(b"2008") if size is None else size  # all but the last line
    (walk.output_directory / name).write_bytes(content[:size])
    assert f"{name} is corrupt" in walk.run()
    walk.assert_exact(1.0)


@pytest.mark.parametrize(("flags", "row_count"), [((), 3), (("--overwrite",), 8)])
def test_an_interrupted_version_1_run_resumes_unless_overwritten(
    walk, filtered_row_counts, flags, row_count
):
    restore_directory(walk, "interrupted")
    walk.run(*flags)
    assert sum(filtered_row_counts) == row_count
    walk.assert_exact(1.0)
    assert walk.list_names() == RESULT_NAMES


def test_a_version_1_run_killed_between_two_files_is_completed(walk):
    restore_directory(walk, "interrupted")
    (work_path,) = walk.output_directory.glob(".unfinished-*")
    drafts = shutil.copytree(FIXTURES / "version_1/batch/finished", work_path / "drafts")
    (drafts / "result.nc").rename(walk.output_directory / "result.nc")
    walk.run()
    walk.assert_exact(1.0)
    assert walk.list_names() == RESULT_NAMES


def test_a_version_1_sweep_continues(walk):
    restore_directory(walk, "sweep")
    shutil.rmtree(walk.output_directory / "run-002")
    assert "2 done, 1 failed" in walk.run(STORED_SWEEP, exit_code=1)
    assert [walk.read_summary(name)["format_version"] for name in ("run-000", "run-002")] == [1, 2]
    walk.assert_exact(2.0, "run-002")
    assert walk.list_names("run-001") == {"failure.json"}


def test_overwrite_deletes_the_runs_of_a_version_1_sweep(walk):
    restore_directory(walk, "sweep")
    walk.run("--overwrite")
    assert walk.list_names() == RESULT_NAMES
