import contextlib
import itertools
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from typer.testing import CliRunner

from smcgpu.batch.cli import app
from smcgpu.inference import jobs
from tests.support import ROOT, kalman

VERSION_1 = ROOT / "tests/fixtures/version_1/batch"


class Config:
    """The Nile's config in a folder of its own."""

    def __init__(self, folder):
        for name in ("nile.toml", "nile.csv"):
            shutil.copy(ROOT / "configs" / name, folder)
        self.path, self.out = folder / "nile.toml", folder / "out/nile"
        self.path.write_text(self.path.read_text().replace("200_000", "500"))

    def run(self, *settings, flags=()):
        pairs = [part for each in ("plots=false", *settings) for part in ("--set", each)]
        return CliRunner().invoke(app, ["run", str(self.path), *pairs, *map(str, flags)])

    def summary(self, run=""):
        return json.loads((self.out / run / "summary.json").read_text())


@pytest.fixture
def config(tmp_path):
    return Config(tmp_path)


class WalkProject:
    """A random walk's model, data and config. Its filter is exact."""

    def __init__(self, directory):
        for name in ("walk.csv", "walk.toml"):
            shutil.copy(VERSION_1 / name, directory)
        # An imported model is compiled once for all runs.
        (directory / "walk.py").write_text("from tests.fixtures.version_1.batch.walk import model")
        self.directory, self.output_directory = directory, directory / "out/walk"

    def build_arguments(self, *arguments):
        """An argument that contains "=" is an override."""
        pairs = (("--set", each) if "=" in str(each) else (str(each),) for each in arguments)
        return ["run", str(self.directory / "walk.toml"), *itertools.chain(*pairs)]

    def run(self, *arguments, exit_code=0):
        """Return what the command printed."""
        outcome = CliRunner().invoke(app, self.build_arguments(*arguments))
        assert outcome.exit_code == exit_code, outcome.output
        return outcome.output

    def read_summary(self, subdirectory=""):
        return json.loads((self.output_directory / subdirectory / "summary.json").read_text())

    def list_names(self, subdirectory=""):
        """Without the lock and the manifest, which every output directory has."""
        names = {path.name for path in (self.output_directory / subdirectory).iterdir()}
        return names - {".lock", ".smcgpu-manifest.json"}

    def read_files(self):
        paths = self.output_directory.rglob("*")
        return {
            path: path.read_bytes() for path in paths if path.is_file() and path.name != ".lock"
        }

    def assert_exact(self, sd, subdirectory=""):
        observations = np.loadtxt(self.directory / "walk.csv", delimiter=",", skiprows=1)[:, 1:]
        one = np.eye(1)
        expected, means, _ = kalman(observations, one, one, one, sd**2 * one, np.zeros(1), 0 * one)
        assert self.read_summary(subdirectory)["log_evidence"] == pytest.approx(expected, rel=1e-5)
        directory = self.output_directory / subdirectory
        table = pd.read_csv(directory / "estimates.csv", index_col="year")
        np.testing.assert_allclose(table.iloc[:, 0], means[:, 0], rtol=1e-5, atol=1e-6)
        with xr.open_datatree(directory / "result.nc") as tree:
            assert tree.load().attrs["log_evidence"] == pytest.approx(expected, rel=1e-5)


@pytest.fixture
def walk(tmp_path):
    return WalkProject(tmp_path)


@pytest.fixture
def interrupt_after(all_long, monkeypatch):
    """Return a context manager in which a filter gets a Ctrl-C after `row_count` rows."""

    @contextlib.contextmanager
    def interrupt_filter(row_count):
        row_counts = [row_count]

        def get_row_count(_):
            if not row_counts:
                raise KeyboardInterrupt
            return row_counts.pop()

        with monkeypatch.context() as patch:
            patch.setattr(jobs.Pace, "start", get_row_count)
            yield

    return interrupt_filter


@pytest.fixture
def filtered_row_counts(all_long, monkeypatch):
    """A list that gets the length of each chunk of rows that is filtered."""
    row_counts = []
    monkeypatch.setattr(jobs.Pace, "stop", lambda _, row_count: row_counts.append(row_count))
    return row_counts
