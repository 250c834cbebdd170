"""Each sampler against known posteriors."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.diagnostics import effective_sample_size
from scipy import special, stats

import smcgpu
from smcgpu import ConvergenceWarning, InferenceError, ModelError
from smcgpu.models import nile
from tests.smoothing.test_exact import sticky_step
from tests.support import (
    KEY,
    NILE,
    THETA,
    WALK,
    WALK_DATA,
    assert_evidence,
    assert_mean,
    memoryless,
    repeated,
)

both_ways = pytest.mark.parametrize("delay", [True, False], ids=["delayed", "drawn"])
by_chains = pytest.mark.parametrize("sampler", [smcgpu.pmmh, smcgpu.particle_gibbs])


def assert_chain_mean(draws, expected, given_to=0.0):
    draws = np.asarray(draws, float)
    error = draws.std((0, 1)) / effective_sample_size(draws) ** 0.5
    np.testing.assert_array_less(abs(draws.mean((0, 1)) - expected), 4.5 * error + given_to)


@both_ways
@by_chains
def test_chains_for_one_unknown_and_one_row(sampler, delay):
    result = sampler(KEY, THETA, {"y": [2.0]}, particles=8, draws=4000, delay=delay)
    assert result.draws["theta"].shape == (4, 4000)
    assert_chain_mean(result.draws["theta"], 2 / 3)
    assert_chain_mean((result.draws["theta"] - 2 / 3) ** 2, 2 / 3)
    future = smcgpu.forecast(KEY, THETA, result, steps=1, draws=4000).sites["y"]
    assert (
        abs(future.var() - 8 / 3) < 4.5 * 8 / 3 * (2 / 4000 + 2 / 16 / result.ess["theta"]) ** 0.5
    )


@both_ways
def test_smc2_for_one_unknown_and_one_row(delay):
    runs = repeated(
        lambda key: smcgpu.smc2(key, THETA, {"y": [2.0]}, particles=16, delay=delay), 30
    )
    assert_evidence(runs.log_evidence, -2.134911)
    assert_mean(runs.draws["theta"].mean(1), 2 / 3)
    assert_mean(runs.draws["theta"].var(1, ddof=1), 2 / 3, given_to=1e-3)


NILE_POSTERIOR = (("sd_level", 39.05, 14.52), ("sd_flow", 123.48, 12.26))


@both_ways
@by_chains
def test_chains_for_the_nile(sampler, delay):
    result = sampler(KEY, nile.plain, NILE, delay=delay, draws=1000 if delay else 4000)
    for name, mean, sd in NILE_POSTERIOR:
        assert_chain_mean(result.draws[name], mean, 0.005)
        assert_chain_mean((result.draws[name] - mean) ** 2, sd**2, 0.15)
    if sampler is smcgpu.pmmh and not delay:
        assert 32 <= result.particles <= 256  # at 128, the log evidence's variance is about 1


@both_ways
def test_smc2_for_the_nile(delay):
    options = {"param_particles": 300, "particles": 64, "max_particles": 64, "delay": delay}
    runs = repeated(lambda key: smcgpu.smc2(key, nile.plain, NILE, **options), 8)
    assert_evidence(runs.log_evidence, -642.7683, given_to=1e-4)
    np.testing.assert_allclose(runs.increments.sum(1), runs.log_evidence, rtol=1e-5)
    for name, mean, _ in NILE_POSTERIOR:
        assert_mean(runs.draws[name].mean(1), mean, given_to=0.005)


def test_smc2_grows_filters_that_are_too_small():
    options = {"param_particles": 300, "particles": 8, "delay": False}
    runs = [smcgpu.smc2(key, nile.plain, NILE, **options) for key in jax.random.split(KEY, 8)]
    assert min(run.particles for run in runs) > 8
    assert_mean([run.draws["sd_flow"].mean() for run in runs], 123.48, given_to=0.005)


@both_ways
def test_particle_gibbs_with_two_particles(delay):
    model = smcgpu.Model(lambda params: numpyro.sample("first", dist.Bernoulli(0.5)), sticky_step)
    result = smcgpu.particle_gibbs(
        KEY, model, {"y": [0, 0, 1]}, particles=2, draws=8000, delay=delay
    )
    assert_chain_mean(result.states, [0.160083, 0.2, 0.440748])


def test_particle_gibbs_with_a_marginalised_level_and_drawn_jumps():
    data = {"flow": [1000.0, 1040.0, 700.0, 720.0]}
    params = {"p_jump": 0.2, "sd_jump": 250.0, "sd_level": 10.0, "sd_flow": 80.0}
    result = smcgpu.particle_gibbs(KEY, nile.jumps, data, params, particles=3, draws=8000)
    every = np.indices([2] * 4).reshape(4, -1).T
    logs = stats.bernoulli.logpmf(every, 0.2).sum(1)
    for number, jumps in enumerate(every):
        variances = 300.0**2 + np.cumsum(np.where(jumps, 250.0, 10.0) ** 2)
        spread = np.minimum.outer(variances, variances) + 80.0**2 * np.eye(4)
        logs[number] += stats.multivariate_normal([1000] * 4, spread).logpdf(data["flow"])
    assert_chain_mean(result.sites["jump"], special.softmax(logs) @ every)


def trials():
    return {"n": numpyro.sample("n", dist.Poisson(8.0))}


def successes(params, inputs):
    numpyro.sample("y", dist.Binomial(params["n"], 0.5))


def test_an_impossible_proposal_is_rejected_and_counted_and_counts_can_be_unknown():
    data, counts = {"y": [2, 3, 11, 4]}, np.arange(60)
    masses = stats.poisson.pmf(counts, 8.0) * stats.binom.pmf(data["y"], counts[:, None], 0.5).prod(
        1
    )
    result = smcgpu.pmmh(KEY, memoryless(successes, trials), data, draws=4000)
    assert result.draws["n"].min() == 11
    assert (result.impossible > 0).all()
    assert_chain_mean(result.draws["n"], masses @ counts / masses.sum())


@pytest.mark.parametrize("sampler", [smcgpu.pmmh, smcgpu.smc2])
def test_data_that_is_always_impossible_is_named(sampler):
    with pytest.raises(InferenceError, match=r"row 1.*'y'.*survives"):
        sampler(KEY, memoryless(successes, trials), {"y": [2, -1]})


def test_faults_at_some_values_warn():
    def body(params, inputs):
        numpyro.sample("y", dist.Normal(0.0, params["theta"]))

    with pytest.warns(ConvergenceWarning, match="met a fault"):
        smcgpu.pmmh(KEY, memoryless(body, THETA.prior), {"y": [0.3]})


def test_chains_that_have_not_mixed_warn():
    with pytest.warns(ConvergenceWarning, match="'theta' has R-hat"):
        smcgpu.pmmh(KEY, THETA, {"y": [2.0]}, warmup=0, draws=20)


def test_a_model_with_no_unknowns_is_refused():
    with pytest.raises(ModelError, match="nothing to infer"):
        smcgpu.pmmh(KEY, WALK, WALK_DATA)


def test_smoothing_carries_the_unknowns_uncertainty():
    result = smcgpu.pmmh(KEY, THETA, {"y": [2.0]})
    paths = smcgpu.smooth(KEY, THETA, {"y": [2.0]}, result, draws=700)
    assert paths.states.shape == (700, 1)
    # x has mean 1 + theta / 2 and variance 1 / 2 given theta, of which 256 draws are used.
    assert abs(paths.mean[0] - 4 / 3) < 4.5 * (1 / 6 / 256) ** 0.5
    assert abs(paths.var[0] - 2 / 3) < 4.5 / 6 * (2 / 256) ** 0.5
    assert_mean(jnp.square(paths.states[:, 0] - 1 - paths.draws["theta"] / 2), 0.5)
