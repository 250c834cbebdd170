"""The filter against exact answers."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import smcgpu
from smcgpu.kernels.resampling import RESAMPLERS
from smcgpu.models import nile, sir, volatility
from tests.support import (
    KEY,
    NILE,
    WALK,
    WALK_DATA,
    assert_evidence,
    assert_mean,
    kalman,
    memoryless,
    replicates,
    walk_step,
)

MANY = 20_000  # enough that the bias of a weighted mean, of order 1 / particles, is out of sight


@pytest.mark.parametrize(
    ("resampler", "threshold"), [("systematic", 0), *((r, t) for r in RESAMPLERS for t in (0.5, 1))]
)
def test_walk(resampler, threshold):
    result = replicates(
        WALK, WALK_DATA, particles=MANY, resampler=resampler, ess_threshold=threshold
    )
    assert_evidence(result.log_evidence, -5.231598)
    assert_mean(result.mean, [0.5, 1.4, 2.384615])
    assert_mean(result.var, [0.5, 0.6, 0.615385])


@pytest.mark.parametrize("particles", [1, 3])
@pytest.mark.parametrize("threshold", [0.7, 1])
def test_the_evidence_is_unbiased_with_few_particles(particles, threshold):
    y = np.array([0.3, -0.2, 0.4])
    one = np.eye(1)
    exact = kalman(y[:, None], one, one / 4, one, one, np.zeros(1), 0 * one)[0]
    result = replicates(
        WALK, {"y": y}, {"sd": 0.5}, runs=50_000, particles=particles, ess_threshold=threshold
    )
    assert_evidence(result.log_evidence, exact)


def test_walk_in_float64(float64):
    result = replicates(WALK, WALK_DATA)
    assert {leaf.dtype for leaf in (result.log_evidence, result.mean, result.particles)} == {
        np.dtype("f8")
    }
    assert_evidence(result.log_evidence, -5.231598)


def test_increments_quantiles_ess_and_final_particles():
    result = replicates(WALK, WALK_DATA, particles=MANY, quantiles=[0.1, 0.9], ess_threshold=1)
    predictive = stats.norm([0, 0.5, 1.4], np.sqrt([2, 2.5, 2.6]))
    assert_mean(np.exp(result.increments), predictive.pdf([1, 2, 3]))
    np.testing.assert_allclose(result.increments.sum(-1), result.log_evidence, rtol=1e-6)
    filtered = stats.norm([0.5, 1.4, 2.384615], np.sqrt([0.5, 0.6, 0.615385]))
    for level in (0.1, 0.9):
        assert_mean(result.quantiles[level], filtered.ppf(level))
    squared = stats.norm(0, 1.5**0.5).pdf(1) / (2 * np.pi**0.5)
    assert_mean(result.ess[:, 0] / MANY, stats.norm(0, 2**0.5).pdf(1) ** 2 / squared)
    weights = np.exp(result.log_weights)
    np.testing.assert_allclose(weights.sum(-1), 1, rtol=1e-5)
    np.testing.assert_allclose((weights * result.particles).sum(-1), result.mean[:, -1], rtol=1e-5)


def test_two_copies_in_a_nested_container_stay_equal():
    def step(params, state, inputs):
        x = walk_step(params, state["a"][0], inputs)
        return {"a": (x, None), "b": [{"c": jnp.stack([x, x])}], "rows": state["rows"] + 1}

    first = {"a": (0, None), "b": [{"c": jnp.zeros(2)}], "rows": 0}
    result = replicates(smcgpu.Model(lambda params: first, step), WALK_DATA, ess_threshold=1)
    np.testing.assert_array_equal(result.particles["a"][0], result.particles["b"][0]["c"][..., 1])
    assert_evidence(result.log_evidence, -5.231598)
    assert result.mean["rows"][0].tolist() == [1, 2, 3]
    assert not result.var["rows"].any()
    assert result.particles["rows"].shape == (40, 4000)


def test_a_tiny_variance_beside_a_large_mean():
    def body(params, inputs):
        x = numpyro.sample("x", dist.Normal(0.0, 1.0))
        numpyro.sample("y", dist.Normal(x, 1e-4))
        return x

    assert_mean(
        replicates(memoryless(body), {"y": [1.0]}, runs=8, particles=4 * 10**6).var * 1e8, 1.0
    )


def test_nile():
    result = replicates(nile.plain, NILE, {"sd_level": 38, "sd_flow": 123}, particles=MANY)
    assert_evidence(result.log_evidence, -639.263174)
    assert_mean(result.mean["level"][:, -1], 799.0574)
    assert_mean(result.var["level"][:, -1], 63.3043**2)


def test_nile_with_jumps():
    params = {"p_jump": 0.02, "sd_jump": 250, "sd_level": 10, "sd_flow": 125}
    result = replicates(nile.jumps, NILE, params, particles=MANY)
    assert_evidence(result.log_evidence, -637.4154, 5e-5)
    assert_mean(result.mean["level"][:, -1], 844.65, 5e-3)


def test_nile_with_unknown_parameters():
    result = replicates(nile.plain, NILE, particles=MANY)
    assert_evidence(result.log_evidence, -642.7683, 5e-5)
    assert_mean(result.draws["sd_level"].mean(-1), 39.05, 5e-3)
    assert_mean(result.draws["sd_flow"].mean(-1), 123.48, 5e-3)


def test_volatility_against_a_grid():
    y = np.array(smcgpu.simulate(KEY, volatility.model, volatility.PARAMS, steps=30).sites["y"][0])
    mu, rho, sigma = volatility.PARAMS.values()
    grid = np.linspace(mu - 5, mu + 5, 600)
    moves = special.softmax(stats.norm.logpdf(grid, (mu + rho * (grid - mu))[:, None], sigma), 1)
    mass = special.softmax(stats.norm.logpdf(grid, mu, sigma / np.sqrt(1 - rho**2)))
    for value in y:
        mass = mass @ moves * stats.norm.pdf(value, 0, np.exp(grid / 2))
    result = replicates(volatility.model, {"y": y}, volatility.PARAMS)
    assert_evidence(result.log_evidence, np.log(mass.sum()))


def test_sir_against_enumeration():
    size, reports = 24, [1, 3, 2, 0]
    params = {"population": size, "infected": 3, "contact": 1.5, "recovery": 0.3, "reporting": 0.5}
    mass = np.zeros((size + 1, size + 1))
    mass[size - 3, 3] = 1
    for seen in reports:
        before, mass = mass, np.zeros_like(mass)
        for s, i in np.argwhere(before):
            new = np.arange(s + 1)
            ways = stats.binom.pmf(new, s, -np.expm1(-1.5 * i / size)) * stats.poisson.pmf(
                seen, new / 2 + 0.1
            )
            for still, chance in enumerate(stats.binom.pmf(np.arange(i + 1), i, 0.7)):
                mass[s - new, still + new] += before[s, i] * ways * chance
    result = replicates(sir.model, {"reports": reports}, params, particles=MANY)
    assert_evidence(result.log_evidence, np.log(mass.sum()))
    assert_mean(result.mean["i"][:, -1], mass.sum(0) @ np.arange(size + 1) / mass.sum())


@pytest.mark.parametrize("size", [3, 10, 40])
def test_a_vector_state_with_gaps_against_a_kalman_filter(size):
    rng = np.random.default_rng(size)
    transition, reading = (
        rng.normal(size=(size, size)) / size,
        rng.normal(size=(3, size)) / size**0.5,
    )
    noise = stats.wishart(size + 5, np.eye(size) / (size + 5)).rvs(random_state=rng)
    error = np.eye(3) + 0.5
    y = rng.normal(size=(4, 3))
    y[1, 0] = y[2] = y[3, 1:] = np.nan

    def step(params, x, inputs):
        x = numpyro.sample("x", dist.MultivariateNormal(params["transition"] @ x, noise))
        numpyro.sample("y", dist.MultivariateNormal(reading @ x, error))
        return x

    model = smcgpu.Model(lambda params: jnp.ones(size), step)
    result = replicates(model, {"y": y}, {"transition": transition})
    exact = kalman(y, transition, noise, reading, error, np.ones(size), np.zeros((size, size)))
    assert_evidence(result.log_evidence, exact[0])
    assert_mean(result.mean[..., :3], exact[1][:, :3])
    assert_mean(result.var[..., :3], exact[2][:, range(3), range(3)])


def test_a_zero_weight_is_no_error():
    def body(params, inputs):
        n = jnp.where(numpyro.sample("many", dist.Bernoulli(0.5)), 10, 3)
        numpyro.sample("y", dist.Binomial(n, 0.5))
        return n

    result = replicates(memoryless(body), {"y": [5]})
    assert_evidence(result.log_evidence, -2.095190)
    np.testing.assert_allclose(result.mean, 10, rtol=1e-6)


def test_a_million_rows_of_evidence_keep_float32_precision():
    y = np.random.default_rng(0).normal(size=10**6).astype("f4")
    result = smcgpu.filter(KEY, WALK, {"y": y}, {"sd": 0.0}, particles=1, delay=False)
    np.testing.assert_allclose(
        result.log_evidence, stats.norm.logpdf(y.astype(float)).sum(), rtol=3e-7
    )


def test_asking_for_output_changes_no_draw():
    def step(params, x, inputs):
        return numpyro.deterministic("same", walk_step(params, x, inputs))

    model = smcgpu.Model(WALK.init, step)
    wordy = smcgpu.filter(KEY, model, WALK_DATA, quantiles=[0.5], delay=False)
    plain = smcgpu.filter(KEY, WALK, WALK_DATA, delay=False)
    np.testing.assert_array_equal(wordy.particles, plain.particles)
    np.testing.assert_array_equal(wordy.site_mean["same"], plain.mean)
    np.testing.assert_array_equal(wordy.site_quantiles[0.5]["same"], wordy.quantiles[0.5])


def test_old_style_keys_give_the_same_run():
    new, old = (smcgpu.filter(key, WALK, WALK_DATA) for key in (KEY, jax.random.PRNGKey(0)))
    assert new.log_evidence == old.log_evidence
