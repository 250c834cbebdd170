"""Programs with no time axis."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import special, stats

import smcgpu
from smcgpu import HMC, MALA, InferenceError, ModelError, RandomWalk
from tests.support import KEY, assert_evidence, assert_mean, inferences


def cauchy(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Cauchy()), 0.5), obs=y)


@pytest.mark.parametrize("move", [RandomWalk(), MALA(), HMC()], ids=str)
def test_a_heavy_tailed_prior(move):
    runs = inferences(cauchy, 2.0, move=move)
    assert_evidence(runs.log_evidence, -2.640688)
    assert_mean(runs.draws["x"].mean(1), 1.789290)


def regression(x, y):
    variance = numpyro.sample("variance", dist.InverseGamma(3.0, 0.4))
    slopes = numpyro.sample("slopes", dist.Normal(jnp.zeros(x.shape[1]), jnp.sqrt(variance)))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Normal(x @ slopes, jnp.sqrt(variance)), obs=y)


@pytest.mark.parametrize("delay", [True, False])
def test_regression_is_exact_or_else_tempered(delay):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 9))
    x[:, -1] = x[:, 0] + x[:, 1]  # short of full rank
    y = x @ rng.normal(size=9) / 2 + rng.normal(size=200) / 2
    y[7] = np.nan
    runs = inferences(regression, x, y, delay=delay, runs=12)
    x, y = np.delete(x, 7, 0), np.delete(y, 7)
    exact = stats.multivariate_t(shape=0.4 / 3 * (np.eye(199) + x @ x.T), df=6).logpdf(y)
    assert runs.exact == delay
    assert_evidence(runs.log_evidence, exact, given_to=1e-4)
    assert_mean(runs.draws["slopes"].mean(1), np.linalg.solve(np.eye(9) + x.T @ x, x.T @ y))


def test_separate_modes_get_their_right_shares():
    def program():
        x = numpyro.sample("x", dist.Normal(jnp.full(2, 0.1), 2.0))
        numpyro.sample("y", dist.Normal(abs(x), 0.1), obs=3.0)

    runs = inferences(program)
    sides = stats.norm.pdf([3.0, -3.0], 0.1, 4.01**0.5)
    assert_evidence(runs.log_evidence, 2 * np.log(sides.sum()))
    assert_mean((runs.draws["x"] > 0).mean(1), sides[0] / sides.sum())


@pytest.mark.parametrize("delay", [True, False])
def test_discrete_and_continuous_variables_mix(delay):
    y = np.array([-2.0, -1.5, 0.3, 2.0, 2.4])

    def program(y):
        means = numpyro.sample("means", dist.Normal(jnp.array([-1.0, 1.0]), 2.0))
        with numpyro.plate("points", len(y)):
            side = numpyro.sample("side", dist.Bernoulli(0.5))
            numpyro.sample("y", dist.Normal(means[side], 0.7), obs=y)

    sides = np.array(list(itertools.product([0, 1], repeat=5)))
    logs = [
        stats.multivariate_normal(2 * z - 1, 4 * (z[:, None] == z) + 0.49 * np.eye(5)).logpdf(y)
        for z in sides
    ]
    runs = inferences(program, y, delay=delay)
    assert_evidence(runs.log_evidence, special.logsumexp(logs) - 5 * np.log(2))
    assert_mean(runs.draws["side"].mean(1), special.softmax(logs) @ sides)


def test_a_time_series_written_with_numpyros_scan():
    def program(y):
        def step(x, reading):
            x = numpyro.sample("x", dist.Normal(x, 1.0))
            numpyro.sample("y", dist.Normal(x, 1.0), obs=reading)
            return x, None

        scan(step, 0.0, y)

    y = np.linspace(0, 3, 14)
    walk = np.minimum.outer(*[np.arange(1.0, 15)] * 2)
    runs = inferences(program, y, runs=12)
    assert_evidence(runs.log_evidence, stats.multivariate_normal(cov=walk + np.eye(14)).logpdf(y))
    assert_mean(runs.draws["x"].mean(1), walk @ np.linalg.solve(walk + np.eye(14), y))


def test_memory_does_not_grow_with_particles_times_rows():
    def program(y):
        numpyro.sample("y", dist.StudentT(4.0, numpyro.sample("x", dist.Normal())), obs=y)

    def evidence(y):
        return smcgpu.infer(KEY, program, (y,), move=MALA()).log_evidence

    memory = jax.jit(evidence).lower(jnp.zeros(10**6)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * 10**6 * 4000 / 50


def test_particles_taken_in_chunks_give_the_right_answer():
    y = np.random.default_rng(0).normal(1.0, 1.0, 30_000)

    def program(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal()), 1.0), obs=y)

    runs = inferences(program, y, delay=False, runs=6, particles=500)
    assert_mean(runs.draws["x"].mean(1), y.sum() / 30_001)


def test_a_program_with_no_gradient_needs_no_option():
    def program():
        a, b = numpyro.sample("shapes", dist.Uniform(jnp.ones(2), 2.0))
        numpyro.factor("below", jnp.log(jax.scipy.special.betainc(a, b, 0.5)))

    assert_evidence(inferences(program, runs=10, particles=500).log_evidence, np.log(0.5))


def test_an_impossible_observation_is_named():
    def program():
        numpyro.sample("y", dist.Poisson(jnp.exp(numpyro.sample("x", dist.Normal()))), obs=-1)

    with pytest.raises(InferenceError, match=r"site 'y'.*survives"):
        smcgpu.infer(KEY, program)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [(2.0, {}, "tuple"), ((2.0,), {"keep": ["xx"]}, "'x'"), ((2.0,), {"move": None}, "a move")],
)
def test_bad_arguments_are_refused(arguments, options, message):
    with pytest.raises(ModelError, match=message):
        smcgpu.infer(KEY, cauchy, arguments, **options)


def test_new_arguments_compile_nothing(compilations):
    smcgpu.infer(KEY, cauchy, (2.0,))
    compilations.clear()
    smcgpu.infer(KEY, cauchy, (3.0,))
    assert not compilations
