import shutil

import numpy as np
import pandas as pd

import smcgpu
from smcgpu.inference import together
from smcgpu.models import nile
from tests.support import KEY, NILE

EXACT = "model=smcgpu.models.nile:plain", "params={sd_level=38.0, sd_flow=123.0}"


def table(config):
    return pd.read_csv(config.out / "sweep.csv", index_col="run")


def test_runs_of_one_shape_go_as_one_batch_and_a_failure_sinks_no_other(config, monkeypatch):
    (config.path.parent / "=other.csv").write_text(
        config.path.with_suffix(".csv").read_text().replace("1120", "")
    )
    batches, run = [], together._run
    monkeypatch.setattr(together, "_run", lambda *a: batches.append(len(a[1])) or run(*a))
    swept = "sweep.params.sd_flow=[123, -1.0, 90.5]", "sweep.data.file=['nile.csv', '=other.csv']"
    outcome, lines = config.run(*EXACT, *swept), table(config)
    assert (outcome.exit_code, batches) == (1, [6])
    assert "Runs: 4 done, 2 failed" in outcome.output
    assert "year is 1871" in lines.message["run-002"]
    assert lines["data.file"]["run-001"] == "'=other.csv"
    gappy = {"flow": np.where(NILE["flow"] == 1120, np.nan, NILE["flow"])}
    alone = smcgpu.filter(KEY, nile.plain, gappy, {"sd_level": 38.0, "sd_flow": 90.5}).log_evidence
    np.testing.assert_allclose(lines.log_evidence.iloc[[0, 5]], [-639.263174, alone], 1e-6)


def test_tasks_share_a_sweep_and_give_the_same_numbers(config):
    swept = "sweep.seed=[1, 2, 3]", "sweep.options.ess_threshold=[0.5, 1.0]"
    assert config.run(*swept).exit_code == 0
    whole = table(config)
    assert whole.log_evidence.nunique() == 6
    shutil.rmtree(config.out)
    assert "2 done, 4 waiting" in config.run(*swept, flags=["--tasks", 4, "--task", 1]).output
    first = config.summary("run-001")
    assert config.run(*swept).exit_code == 0
    assert config.summary("run-001") == first  # with its time, so it was not run again
    pd.testing.assert_frame_equal(table(config), whole)
    assert "--overwrite" in config.run("sweep.seed=[1, 2]").output
    assert "--overwrite" in config.run().output


def test_a_misspelt_key_in_any_run_stops_the_sweep_before_it_starts(config):
    assert config.run("sweep.data.file=['nile.csv', 'absent.csv']").exit_code == 1
    assert not config.out.exists()


def test_a_batch_that_cannot_run_falls_apart_into_its_runs(config, monkeypatch):
    monkeypatch.setattr(together, "np", None)
    assert "Runs: 2 done" in config.run(*EXACT, "sweep.seed=[1, 2]").output


def test_calls_of_several_jobs_each_run_together():
    def call(sd):
        result = smcgpu.filter(KEY, nile.plain, NILE, {"sd_level": sd, "sd_flow": 123.0})
        return smcgpu.forecast(KEY, nile.plain, result, steps=2, draws=5).sites["flow"]

    found = dict(together.together([lambda: call(38.0), lambda: 7, lambda: call(9.0)], 4))
    assert found[1] == 7
    np.testing.assert_allclose([found[0], found[2]], [call(38.0), call(9.0)], 1e-5)
