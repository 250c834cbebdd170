"""A call that is stopped, and made again, gives the numbers of one that never was."""

import jax
import numpy as np
import pytest

import smcgpu
from smcgpu.inference import checkpoints, jobs
from smcgpu.models import nile, poll
from tests.support import KEY, NILE, THETA

SDS, ROWS = {"sd_level": 38.0, "sd_flow": 123.0}, {"y": np.linspace(1, 2, 8)}
CALLS = {
    "filter": lambda: smcgpu.filter(KEY, nile.plain, NILE, SDS, delay=False, particles=100),
    "devices": lambda: smcgpu.filter(
        KEY, nile.plain, NILE, SDS, delay=False, particles=100, devices=jax.devices("cpu")
    ),
    "smooth": lambda: smcgpu.smooth(KEY, nile.plain, NILE, SDS),
    "infer": lambda: smcgpu.infer(KEY, poll.program, (51,), particles=400, delay=False),
    "pmmh": lambda: smcgpu.pmmh(KEY, THETA, ROWS, warmup=100, draws=200),
    "smc2": lambda: smcgpu.smc2(KEY, THETA, ROWS, param_particles=200),
}


@pytest.fixture
def rows_run(all_long, monkeypatch):
    """A list of how many each stretch ran. The first of a sweep is one row, and the rest grow."""
    counts, stop = [], jobs.Pace.stop
    monkeypatch.setattr(jobs.Pace, "stop", lambda self, n: counts.append(n) or stop(self, n))
    return counts


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.devices] * (name == "devices")) for name in CALLS],
)
def test_a_stopped_call_goes_on(name, tmp_path, rows_run, monkeypatch):
    whole, total, offer = CALLS[name](), sum(rows_run), checkpoints.Keeper.offer

    def then_stop(*arguments):
        offer(*arguments)
        raise KeyboardInterrupt

    rows_run.clear()
    with smcgpu.checkpointing(tmp_path, every=0):
        with monkeypatch.context() as patch:
            patch.setattr(checkpoints.Keeper, "offer", then_stop)
            patch.setattr(jobs.Pace, "start", lambda self: 1)
            with pytest.raises(KeyboardInterrupt):
                CALLS[name]()
        resumed = CALLS[name]()
    assert sum(rows_run) == total
    jax.tree.map(np.testing.assert_array_equal, resumed, whole)


def test_another_model_or_other_data_begins_afresh(tmp_path, rows_run):
    def halved(params, state, inputs):
        return nile.plain.step(params | {"sd_flow": 60.0}, state, inputs)

    other = smcgpu.Model(nile.plain.init, halved, nile.plain.prior)
    for model, data in ((nile.plain, NILE), (other, NILE), (other, {"flow": NILE["flow"] + 1})):
        rows_run.clear()
        with smcgpu.checkpointing(tmp_path, every=0):
            smcgpu.filter(KEY, model, data, SDS)
        assert sum(rows_run) == 100
