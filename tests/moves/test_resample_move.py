"""Moves inside the filter."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import smcgpu
from smcgpu import HMC, MALA, RandomWalk
from smcgpu.models import nile
from tests.support import (
    KEY,
    NILE,
    THETA,
    WALK,
    WALK_DATA,
    assert_evidence,
    assert_mean,
    replicates,
)


@pytest.mark.parametrize("move", [RandomWalk(), MALA(rows=1), HMC(rows=5)], ids=str)
def test_moving_the_latest_rows_changes_no_answer(move):
    runs = replicates(WALK, WALK_DATA, move=move, ess_threshold=1, particles=2000)
    assert_evidence(runs.log_evidence, -5.231598)
    assert_mean(runs.mean, [0.5, 1.4, 2.384615])
    assert len(np.unique(runs.particles[0])) > 0.9 * 2000
    assert (runs.acceptance > 0.2).all()


@pytest.mark.parametrize("delay", [True, False])
@pytest.mark.parametrize("move", ["auto", MALA()], ids=str)
def test_one_unknown_and_one_row(move, delay):
    runs = replicates(THETA, {"y": [2.0]}, move=move, delay=delay)
    assert_evidence(runs.log_evidence, -2.134911)
    assert_mean(runs.draws["theta"].mean(1), 2 / 3)
    assert_mean(runs.draws["theta"].var(1), 2 / 3, given_to=1e-3)


@pytest.mark.parametrize("move", ["auto", MALA()], ids=str)
def test_the_niles_unknown_sds_stay_alive(move):
    runs = replicates(nile.plain, NILE, runs=10, particles=1000, delay=True, move=move)
    assert_evidence(runs.log_evidence, -642.7683, given_to=1e-4)
    for name, mean, sd in (("sd_level", 39.05, 14.52), ("sd_flow", 123.48, 12.26)):
        assert_mean(runs.draws[name].mean(1), mean, given_to=0.005)
        assert_mean(runs.draws[name].std(1), sd, given_to=0.005)
        assert len(np.unique(runs.draws[name][0])) > 900


def test_the_step_adapts_to_the_acceptance_rate_asked_for():
    def prior():
        return {"a": numpyro.sample("a", dist.Normal(jnp.zeros(3), 1.0))}

    def step(params, state, inputs):
        numpyro.sample("y", dist.Normal(jnp.square(params["a"]).sum(), 0.5))

    model = smcgpu.Model(lambda params: None, step, prior)
    for rate in (0.3, 0.7):
        result = smcgpu.filter(KEY, model, {"y": np.full(30, 2.0)}, move=MALA(acceptance=rate))
        assert abs(np.nanmean(result.acceptance[15:]) - rate) < 0.07


def test_discrete_draws_are_left_alone_and_a_marginalised_one_is_integrated_out():
    def step(params, state, inputs):
        x = numpyro.sample("x", dist.Normal(state, 1.0))
        count = numpyro.sample("count", dist.Poisson(2.0))
        z = numpyro.sample("z", dist.Normal(x + count, 0.6), infer={"delay": False})
        numpyro.sample("y", dist.Normal(z, 0.8))
        return x

    counts = np.stack(np.meshgrid(*[np.arange(15)] * 2), -1).reshape(-1, 2)
    joint = stats.multivariate_normal([0, 0], [[2, 1], [1, 3]])
    masses = stats.poisson.pmf(counts, 2.0).prod(1) * joint.pdf([4.0, 1.0] - counts)
    means = ([4.0, 1.0] - counts) @ np.linalg.solve(joint.cov, [1, 2])
    model = smcgpu.Model(lambda params: 0.0, step)
    runs = replicates(model, {"y": [4.0, 1.0]}, delay=True, move=MALA(), ess_threshold=1)
    assert_evidence(runs.log_evidence, np.log(masses.sum()))
    assert_mean(runs.particles.mean(1), masses @ means / masses.sum())


def test_the_plan_states_what_moving_the_unknowns_costs():
    exact, drawn = (smcgpu.explain(nile.plain, NILE, delay=delay) for delay in (True, False))
    assert (exact.history_bytes, drawn.history_bytes) == (0, 12)
    assert "Moving the unknowns" in str(exact)
    longer = smcgpu.explain(nile.plain, {"flow": np.tile(NILE["flow"], 100)})
    assert exact.replays < longer.replays < 2 * exact.replays
    assert smcgpu.explain(nile.plain, NILE, move=None).replays == 0


def test_moves_given_a_few_old_paths_warn():
    flows = {"flow": np.tile(NILE["flow"], 10)}
    with pytest.warns(smcgpu.CollapseWarning, match="distinct paths"):
        smcgpu.filter(KEY, nile.plain, flows, {"sd_flow": 123.0}, particles=100, delay=False)


def test_a_history_that_cannot_fit_is_refused():
    with pytest.raises(smcgpu.ModelError, match="GiB"):
        smcgpu.filter(KEY, nile.plain, NILE, particles=10**8, delay=False)


def test_a_filter_that_moves_has_no_gradient():
    def evidence(sd):
        return smcgpu.filter(KEY, nile.plain, NILE, {"sd_flow": sd}).log_evidence

    with pytest.raises(TypeError, match="move=None"):
        jax.grad(evidence)(123.0)
