import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from ruamel.yaml import YAML
from typer.testing import CliRunner

from smcgpu.batch import examples, runner
from smcgpu.batch.cli import app
from smcgpu.batch.config import read
from smcgpu.batch.loading import Loader
from smcgpu.batch.runs import Run
from tests.support import ROOT


def test_the_readmes_first_commands(tmp_path):
    def smcgpu(*arguments):
        command = [shutil.which("smcgpu", path=Path(sys.executable).parent), *arguments]
        own = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}
        return subprocess.check_output(command, cwd=tmp_path, env=own, text=True)

    smcgpu("example", "nile", "demo")
    printed, folder = smcgpu("run", "demo/nile.toml"), tmp_path / "demo/out/nile"
    summary = json.loads((folder / "summary.json").read_text())
    level = pd.read_csv(folder / "estimates.csv", index_col="year")["level_mean"]
    assert "Log evidence: -637.4\n" in printed
    assert f"Device: {summary['device']}" in printed
    assert (summary["format_version"], summary["seed"]) == (2, 1)
    assert (list(summary["model_sha256"]), list(summary["data_sha256"])) == (
        ["nile.py"],
        ["nile.csv"],
    )
    assert level[1898] - level[1905] > 200
    assert (folder / "states.png").read_bytes().startswith(b"\x89PNG")
    assert any((tmp_path / "cache").iterdir())
    with xr.open_datatree(folder / "result.nc") as tree:
        assert json.loads(tree.attrs["config"]) == summary["config"]
        np.testing.assert_allclose(tree["estimates/level_mean"].sel(year=1898), level[1898])


def test_help_loads_no_array_library():
    script = "import sys, smcgpu.batch.cli; assert not {'jax', 'numpy'} & sys.modules.keys()"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_an_example_replaces_no_file_that_was_changed(tmp_path):
    examples.write("nile", tmp_path).with_suffix(".py").write_text("mine")
    assert CliRunner().invoke(app, ["example", "nile", str(tmp_path)]).exit_code == 1
    assert (tmp_path / "nile.py").read_text() == "mine"


def test_every_model_and_every_method_has_a_config():
    configs = [tomllib.loads(p.read_text("utf-8")) for p in (ROOT / "configs").glob("*.toml")]
    modules = {path.stem for path in (ROOT / "models").glob("*.py")} - {"__init__", "gpt2"}
    assert {each["model"].split(".")[-1].partition(":")[0] for each in configs} == modules
    assert len({each["method"] for each in configs}) == 8


@pytest.mark.parametrize("name", sorted({*examples.names()} - {"infilling"}))
def test_an_example_resolves_and_plans(name, tmp_path):
    config, loader = read(examples.write(name, tmp_path))[0].config, Loader(tmp_path)
    run = Run.of(config, loader)
    assert run.identify().is_complete
    assert run.identify() == Run.of(config, loader).identify()
    assert run.config.method in ("infer", "simulate") or run.explain().sites


@pytest.mark.parametrize(
    ("name", "file", "cell", "known", "within"),
    [  # within 4.5 Monte Carlo errors, or the rounding of the known answer
        ("nile_smooth", "estimates.csv", (1899, "level_mean"), 951.25, 0.01),
        ("nile_smooth", "forecast.csv", (1990, "level_mean"), 799.06, 4.5 * 182 / 1000**0.5),
        ("nile_pmmh", "estimates.csv", ("sd_flow", "mean"), 123.48, 4.5 * 12.26 / 1000**0.5),
        ("nile_gibbs", "estimates.csv", ("sd_flow", "mean"), 123.48, 4.5 * 12.26 / 500**0.5),
        ("nile_smc2", "estimates.csv", ("sd_flow", "mean"), 123.48, 4.5 * 12.26 / 300**0.5),
        ("nile_fit", "estimates.csv", ("sd_flow", "estimate"), 122.994, 0.05),
        ("poll", "estimates.csv", ("share", "mean"), 52 / 102, 4.5 * 0.05 / 1000**0.5),
        ("random_walk", "estimates.csv", (99, "x_sd"), 10, 4.5 * 10 / 1000**0.5),
    ],
)
def test_each_method_gives_its_known_answer(name, file, cell, known, within, tmp_path):
    folder = runner.run(runner.Request(examples.write(name, tmp_path))).folder
    assert abs(pd.read_csv(folder / file, index_col=0).loc[cell] - known) < within
    assert any(folder.glob("*.png"))


def test_explain_prints_the_plan(config):
    printed = CliRunner().invoke(app, ["explain", str(config.path)]).output
    assert "  level  marginalised\n" in printed
    assert "  jump   sampled " in printed


def test_yaml_and_json_are_the_same_run(config):
    table = tomllib.loads(config.path.read_text())
    config.path.with_suffix(".json").write_text(json.dumps(table), "utf-16")
    YAML().dump(table, config.path.with_suffix(".yaml"))
    for suffix in (".json", ".yaml"):
        assert read(config.path.with_suffix(suffix)) == read(config.path)


def test_precision_and_devices_are_settings(config):
    plain = "model=smcgpu.models.nile:plain", "params={sd_level=38, sd_flow=123}"
    assert config.run(*plain, "precision=float64", "devices=all").exit_code == 0
    assert abs(config.summary()["log_evidence"] + 639.263174) < 1e-6


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sed=1", "Did you mean 'seed'"),
        ("data.observ=[]", "Did you mean 'observe'"),
        ("options.particle=10", "Did you mean 'particles'"),
        ("options.resampler=sistematic", "no options.resampler 'sistematic'"),
        ("options.ess_threshold=2", "options.ess_threshold must be a number from 0 to 1"),
        ("forecast={steps=3, draws=0}", "forecast.draws must be a whole number"),
        ("options.inputs=1", "not an option"),
        ("options.move={kind='hcm'}", "no kind 'hcm'"),
        ("options.move={kind='hmc', step=1}", "Did you mean 'steps'"),
        ("forecast={}", "needs steps"),
        ("smooth={draws=0}", "smooth.draws must be"),
        ("start={a=1}", "start is for"),
        ("method=fit", "fit needs start"),
        ("devices=99", "more than the"),
        ("sweep.seed=3", "needs a list"),
        ("sweep.precision=['float64']", "the same for all"),
        ("data.time=yaer", "Did you mean 'year'"),
        ("model=smcgpu.models.nile:jump", "Did you mean 'jumps'"),
        ("model=absent.py:model", "absent.py"),
        ("data.file=absent.csv", "absent.csv"),
        ("seed=one", "seed: Input should be a valid integer"),
        ("seed", "KEY=VALUE"),
        ("params.sd_flow=-1.0", "That row's year is 1871"),
    ],
)
def test_a_fault_is_one_line_and_leaves_no_result(config, override, message):
    result = config.run(override)
    assert result.exit_code == 1
    assert message in result.output
    assert result.output.count("\n") == 1
    assert not list(config.out.glob("[!.]*"))


def test_an_error_in_the_model_shows_just_its_own_lines(config):
    source = (
        "import smcgpu\ndef step(p, x, i):\n    return 1 / 0\nm = smcgpu.Model(lambda p: 0, step)"
    )
    config.path.with_name("own.py").write_text(source)
    printed = config.run("model=own.py:m").output
    assert "ZeroDivisionError" in printed
    assert 'own.py", line 3' in printed
    assert printed.count("File") == 1
    assert isinstance(
        config.run("model=own.py:m", flags=["--traceback"]).exception, ZeroDivisionError
    )


def test_a_model_file_with_vectors_inputs_arrays_and_unknowns(config, tmp_path):
    (tmp_path / "pair.py").write_text("""
import numpyro, numpyro.distributions as dist, smcgpu
def step(params, state, inputs):
    mean = params["gains"] * inputs["dose"]
    numpyro.sample("y", dist.Normal(mean, 1.0))
    return {"=mean": mean}
def prior():
    return {"spare": numpyro.sample("spare", dist.Normal())}
model = smcgpu.Model(lambda params: {"=mean": 0 * params["gains"]}, step, prior)
""")
    (tmp_path / "pair.csv").write_text("a,b,dose\n1,2,1\n,4,2\n")
    (tmp_path / "gains.csv").write_text("1.0\n2.0\n")
    (tmp_path / "doses.csv").write_text("dose\n5\n")
    config.path.write_text("""
model = "pair.py:model"
data = { file = "pair.csv", observe = { y = ["a", "b"] }, inputs = ["dose"] }
params = { gains = { file = "gains.csv" } }
forecast = { data = { file = "doses.csv", inputs = ["dose"] } }
""")
    assert config.run().exit_code == 0
    np.testing.assert_allclose(
        config.summary()["log_evidence"], -1.5 * np.log(2 * np.pi), rtol=1e-6
    )
    assert list(config.summary()["unknowns"]) == ["spare"]
    assert pd.read_csv(config.out / "estimates.csv")["'=mean[1]_mean"].tolist() == [2, 4]
    assert pd.read_csv(config.out / "forecast.csv", index_col=0).loc[2, "'=mean[1]_mean"] == 10
