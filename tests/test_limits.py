"""Past a stated limit, an input is rejected within a second of CPU time, under a memory cap."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest

from tests.batch.test_readers import write_ods, write_workbook
from tests.support import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA and /proc")

DEPTH = 100_000
FILE_CASES = {
    "read_config('aliases.yaml')": "aliases add more than the limit",
    "read_config('merges.yaml')": "aliases add more than the limit",
    "read_config('cycle.yaml')": "nested more than 32",
    "read_config('deep.yaml')": "nested more than 32",
    "read_config('deep.json')": "nested more than 32",
    "read_config('deep.toml')": "nested more than 32",
    "read_config('dotted.toml')": "nested more than 32",
    "read_config('depth_40.json')": "nested more than 32",
    "read_config('large.toml')": "the limit for a config",
    "read_config('repeated.json')": "'k1' is repeated",
    "read_config('grid.json')": r"sweeps over 10\^18 runs",
    "read_config('array_sweep.json')": "values each, and the limit",
    "read_config('nile.toml', 'params.x=' + '[' * 9999)": "nested more than 32",
    "read_config('nile.toml', 'params.' * 9999 + 'x=1')": "nested more than 32",
    "read_data('deep.json')": "nested more than 32",
    "read_data('deep_cell.json')": "nested more than 32",
    "read_data('keys.jsonl')": "30,000 rows by 30,001 columns",
    "read_data('sparse_cells.json')": "rows by 50,000 columns",
    "read_data('split.json')": "rows by 20,000 columns",
    "read_data('far.xlsx')": "ends at Z1048576",
    "read_data('corner.xlsx')": "ends at XFD1048576",
    "read_data('repeated.ods')": "ends at ALL1000001",
    "read_data('zeros.npz')": "GiB, and the limit",
    "read_data('header.npy')": "cannot be read",
    "read_data('short_rows.csv', observe=[f'c{n}' for n in range(5000)])": "by 5,000 columns",
    "read_data('gap.csv', time='t', gaps='fill')": "would make over 10,000,000 rows",
    "read_data('wide_gap.npz', time='t', gaps='fill')": "GiB, and the limit",
    "read_data('/dev/zero')": "not a regular file",
}
OPTION_CASES = {
    "smcgpu.filter(KEY, WALK, DATA, lag=10**9)": "lag must be at most 100,000",
    "smcgpu.filter(KEY, WALK, DATA, particles=2**30)": "particles = 1,073,741,824, .* GiB",
    "smcgpu.filter(KEY, WALK, DATA, lag=10**5, particles=10**5, delay=False)": "and lag = .* GiB",
    "smcgpu.Stream(KEY, WALK, lag=10**9)": "lag must be at most",
    "smcgpu.Stream(KEY, WALK, particles=2**30)": "GiB",
    "smcgpu.Stream(KEY, WALK, lag=10**5, particles=10**5, delay=False).extend(DATA)": "GiB",
    "smcgpu.smooth(KEY, WALK, DATA, draws=10**9)": "draws = 1,000,000,000, .* GiB",
    "smcgpu.smooth(KEY, WALK, {'y': np.ones(10**4)}, draws=10**7)": "and rows = 10,000, .* GiB",
    "smcgpu.forecast(KEY, WALK, result, steps=10**9, draws=1)": "steps must be at most",
    "smcgpu.forecast(KEY, WALK, result, steps=10**8)": "and steps = 100,000,000, .* GiB",
    "smcgpu.simulate(KEY, WALK, steps=10**9)": "steps must be at most",
    "smcgpu.pmmh(KEY, WALK, DATA, warmup=10**9)": "warmup must be at most",
    "smcgpu.pmmh(KEY, WALK, DATA, chains=10**5, draws=10**5)": "and chains = 100,000, .* GiB",
    "smcgpu.smc2(KEY, WALK, DATA, param_particles=10**9)": "param_particles = .* GiB",
    "run_config('options.lag=1e9')": "options.lag must be at most",
    "run_config('options.particles=1073741824')": "options.particles = .* GiB",
    "run_config('forecast.steps=1_000_000_000')": "forecast.steps must be at most",
    "run_config('smooth.draws=1e9')": "smooth.draws = .* GiB",
}
REJECTED_CASES = FILE_CASES | OPTION_CASES
ACCEPTED_CASES = [
    "read_config('shared.yaml')",
    "read_config('many_keys.json')",
    "read_data('sparse.jsonl')",
    "read_data('styled.xlsx')",
    "read_data('wide_header.csv')",
]


def build_alias_chain(first, template):
    levels = [template.format(n, ", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 10)]
    return "\n  ".join(["model: m.py:m\nparams:", f"a0: &a0 {first}", *levels])


def write_text_files(directory):
    nested, model = "[" * DEPTH + "]" * DEPTH, {"model": "m.py:m"}
    keys = {f"k{n}": n for n in range(30_000)}
    contents = {
        "aliases.yaml": build_alias_chain("[1, 2]", "a{0}: &a{0} [{1}]"),
        "merges.yaml": build_alias_chain("{x: 1}", "a{0}: &a{0} {{<<: [{1}]}}"),
        "cycle.yaml": "params: &a {x: *a}",
        "shared.yaml": f"model: m.py:m\nparams: {{a: &a {[1] * 500}, b: [{'*a, ' * 100}]}}",
        "deep.yaml": f"params: {nested}",
        "deep.json": nested,
        "deep.toml": f"params = {nested}",
        "dotted.toml": "a." * DEPTH + "a = 1",
        "depth_40.json": '{"params": ' * 40 + "1" + "}" * 40,
        "large.toml": "#" * (2**24 + 1),
        "many_keys.json": json.dumps(model | {"params": keys}),
        "repeated.json": json.dumps(keys)[:-1] + ', "k1": 0}',
        "grid.json": json.dumps(model | {"sweep": {f"params.{key}": [1, 2] for key in keys}}),
        "array_sweep.json": json.dumps(
            model | {"params": {"x": [1] * 10**5}, "sweep": {"seed": list(range(10**4))}}
        ),
        "deep_cell.json": '[{"y": ' + "[" * 200 + "1" + "]" * 200 + "}]",
        "keys.jsonl": "\n".join(json.dumps({"y": 1, key: 1}) for key in keys),
        "sparse.jsonl": "\n".join(json.dumps({"y": 1, f"k{n % 150}": 1}) for n in range(30_000)),
        "sparse_cells.json": json.dumps({"y": [[1] * 50_000] + [None] * 50_000}),
        "split.json": json.dumps(
            {"columns": ["y", *range(19_999)], "data": [[1] * 20_000] + [[1]] * 20_000}
        ),
        "short_rows.csv": ",".join(f"c{n}" for n in range(5000)) + "\n1" * 10**5,
        "wide_header.csv": "y" + ",c" * 20_000 + "\n1" * 50_000,
        "gap.csv": "t,y\n1,1\n2,1\n1e19,1",
    }
    for name, text in contents.items():
        (directory / name).write_text(text)


def write_binary_files(directory):
    rows = [["y"], [1], [2]]
    for name, cell in {
        "far": '<c r="Z1048576"><v>1</v></c>',
        "corner": '<c r="XFD1048576"><v>1</v></c>',
        "styled": '<c r="XFD1048576" s="0"/>',
    }.items():
        last_row = ("</sheetData>", f'<row r="1048576">{cell}</row></sheetData>')
        write_workbook(directory / f"{name}.xlsx", rows, [last_row])
    write_ods(
        directory / "repeated.ods",
        '<table:table-row table:number-rows-repeated="1000000"><table:table-cell office:value="1" '
        'office:value-type="float" table:number-columns-repeated="1000"/></table:table-row>',
    )
    with zipfile.ZipFile(directory / "zeros.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("y.npy", bytes(1000))
        archive.getinfo("y.npy").file_size = 2**31
    with (directory / "header.npy").open("wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
        np.lib.format.write_array_header_1_0(file, header)
    np.savez(directory / "wide_gap.npz", t=[0, 1, 9 * 10**6], y=np.ones((3, 1000)))


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """By expression, the error message and the CPU seconds in a capped process."""
    directory = tmp_path_factory.mktemp("limits")
    for name in ("nile.toml", "nile.csv"):
        shutil.copy(ROOT / "configs" / name, directory)
    write_text_files(directory)
    write_binary_files(directory)
    process = subprocess.run(
        [sys.executable, "-m", "tests.limits_worker"],
        input=json.dumps([*REJECTED_CASES, *ACCEPTED_CASES]),
        cwd=directory,
        env=os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout[-500:] + process.stderr[-2000:]
    lines = map(json.loads, process.stdout.splitlines())
    return {expression: (message, seconds) for expression, message, seconds in lines}


@pytest.mark.parametrize("expression", REJECTED_CASES)
def test_input_past_a_limit_is_rejected_within_a_second(outcomes, expression):
    message, seconds = outcomes[expression]
    assert re.match(f"ModelError: .*{REJECTED_CASES[expression]}", message), message
    assert seconds < 1


@pytest.mark.parametrize("expression", ACCEPTED_CASES)
def test_large_input_within_the_limits_is_read_quickly(outcomes, expression):
    message, seconds = outcomes[expression]
    assert message == ""
    assert seconds < 2


def test_parquet_lists_count_toward_the_size_limit(tmp_path, monkeypatch):
    from smcgpu.batch import limits
    from smcgpu.batch.config import Data
    from smcgpu.batch.data import read_table

    pd.DataFrame({"y": [np.zeros(10**5)], "x": [1.0]}).to_parquet(tmp_path / "a.parquet")
    monkeypatch.setattr(limits, "MAX_DATA_BYTES", 10**5)
    assert read_table(tmp_path / "a.parquet", Data(file="", observe=["x"])).observed["x"] == 1
    with pytest.raises(ValueError, match="the limit"):
        read_table(tmp_path / "a.parquet", Data(file="", observe=["y"]))
