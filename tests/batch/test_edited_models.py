"""An edit to anything that the model's code uses gives the new answer."""

import sys

import pytest
import xarray as xr
from scipy import stats

MODEL_SOURCE = """
import pathlib
import numpyro, numpyro.distributions as dist, smcgpu
DIRECTORY = pathlib.Path(__file__).parent
{outside}
def step(params, state, inputs):
    {inside}
    x = numpyro.sample("x", dist.Normal(state, 1.0))
    numpyro.sample("y", dist.Normal(x, SD))
    return x
model = smcgpu.Model(lambda params: 0.0, step)
"""
IMPORT_SD = "from walk_package.settings import SD"
READ_SD = 'SD = float((DIRECTORY / "sd.txt").read_text())'


@pytest.fixture
def write_package(walk, monkeypatch):
    """Return a function that writes the package, and unloads it as a new process would."""
    (package := walk.directory / "walk_package").mkdir()
    monkeypatch.syspath_prepend(walk.directory)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def unload_modules():
        for name in [name for name in sys.modules if name.startswith("walk_package")]:
            del sys.modules[name]

    def write_files(sd, source=None, outside="", inside=""):
        (package / "__init__.py").touch()
        (package / "m.py").write_text(source or MODEL_SOURCE.format(outside=outside, inside=inside))
        (package / "settings.py").write_text(f"SD = {sd}")
        (package / "sd.txt").write_text(str(sd))
        unload_modules()

    yield write_files
    unload_modules()


@pytest.mark.parametrize("location", ["outside", "inside"])
@pytest.mark.parametrize("statement", [IMPORT_SD, READ_SD], ids=["module", "file"])
def test_an_edit_runs_again_and_keeps_the_old_results(walk, write_package, location, statement):
    for sd, is_reused in ((1.0, False), (1.0, True), (4.0, False)):
        write_package(sd, **{location: statement})
        assert ("run before" in walk.run("model=walk_package.m:model")) == is_reused
        walk.assert_exact(sd)
    walk.assert_exact(1.0, "backup-1")


def test_an_edit_to_a_file_that_a_callback_reads(walk, write_package):
    outside = """
import jax, numpy as np
def read_sd():
    return np.float32((DIRECTORY / "sd.txt").read_text())
"""
    inside = "SD = jax.pure_callback(read_sd, jax.ShapeDtypeStruct((), np.float32))"
    for sd in (1.0, 4.0):
        write_package(sd, outside=outside, inside=inside)
        walk.run("model=walk_package.m:model")
        walk.assert_exact(sd)
    walk.assert_exact(1.0, "backup-1")


def test_an_edit_runs_a_sweep_again(walk, write_package):
    for sd in (1.0, 4.0):
        write_package(sd, outside=READ_SD)
        assert "Runs: 2 done" in walk.run("model=walk_package/m.py:model", "sweep.seed=[1, 2]")
        walk.assert_exact(sd, "run-001")


@pytest.mark.parametrize("flags", [(), ("--overwrite",)])
def test_a_checkpoint_from_before_an_edit_is_not_resumed(
    walk, write_package, interrupt_after, flags
):
    arguments = "model=walk_package/m.py:model", "checkpoint_seconds=0"
    write_package(1.0, outside=READ_SD)
    with interrupt_after(5):
        walk.run(*arguments, exit_code=130)
    assert list(walk.output_directory.glob(".unfinished-*/*.ckpt"))
    write_package(4.0, outside=READ_SD)
    walk.run(*arguments, *flags)
    walk.assert_exact(4.0)


def test_an_edit_to_a_file_that_a_parameter_function_reads(walk, write_package):
    source = "import pathlib\ndef read_sd(path):\n    return float(pathlib.Path(path).read_text())"
    path = walk.directory / "walk_package/sd.txt"
    for sd in (1.0, 4.0):
        write_package(sd, source)
        walk.run(f"params.sd={{kind='walk_package.m:read_sd', path='{path}'}}")
        walk.assert_exact(sd)


def test_an_edit_to_a_program_for_infer(walk, write_package):
    source = f"""
import numpyro, numpyro.distributions as dist
{IMPORT_SD}
def program():
    numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal()), SD), obs=0.0)
"""
    (walk.directory / "walk.toml").write_text('model = "walk_package.m:program"\nmethod = "infer"')
    for sd, is_reused in ((1.0, False), (1.0, True), (4.0, False)):
        write_package(sd, source)
        assert ("run before" in walk.run("plots=false")) == is_reused
        expected = stats.norm.logpdf(0, scale=(1 + sd**2) ** 0.5)
        assert walk.read_summary()["log_evidence"] == pytest.approx(expected, rel=1e-5)


def test_a_model_that_no_longer_traces_is_an_error_and_keeps_the_results(walk, write_package):
    write_package(1.0, inside=READ_SD)
    walk.run("model=walk_package.m:model")
    files = walk.read_files()
    write_package("'text'", inside=READ_SD)
    assert "could not convert" in walk.run("model=walk_package.m:model", exit_code=1)
    assert walk.read_files() == files


def test_a_promoted_run_says_so_and_detects_an_edit_below_float32_resolution(walk, write_package):
    source = """
import numpyro, numpyro.distributions as dist, smcgpu
from walk_package.settings import SD as OFFSET
def step(params, state, inputs):
    numpyro.sample("y", dist.Normal(OFFSET, 0.01))
model = smcgpu.Model(lambda params: None, step)
"""
    (walk.directory / "walk.csv").write_text("year,y\n1,5400000.01\n2,5400000.03\n")
    for offset, is_reused in ((5400000.02, False), (5400000.02, True), (5400000.04, False)):
        write_package(offset, source)
        printed, summary = walk.run("model=walk_package.m:model"), walk.read_summary()
        assert ("run before" in printed) == is_reused
        assert f"Ran in float64: {summary['precision_reason']}" in printed
        expected = stats.norm.logpdf([5400000.01, 5400000.03], offset, 0.01).sum()
        assert summary["log_evidence"] == pytest.approx(expected, rel=1e-6)
        with xr.open_datatree(walk.output_directory / "result.nc") as tree:
            assert tree.attrs["precision"] == summary["precision"] == "float64"
