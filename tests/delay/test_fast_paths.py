"""Programs at the edge of a closed form or a vectorization rule, against exact answers."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from scipy import special, stats

import smcgpu
from tests.support import (
    KEY,
    assert_evidence,
    assert_mean,
    drawn_sites,
    kalman,
    memoryless,
    replicates,
)

DIRICHLET = dist.Dirichlet(np.array([4.0, 1.0, 1.0]))
BETAS = dist.Beta(2.0, 5.0).expand([2])


def make_static_model(prior, make_likelihood):
    """A model in which `y` is drawn from `make_likelihood(p, k)`, for one `p` and an input `k`."""

    def step(params, p, inputs):
        sample("y", make_likelihood(p, inputs["k"]))
        return p

    return smcgpu.Model(lambda params: sample("p", prior), step)


def test_a_reversed_dirichlet_row_is_not_taken_for_the_row():
    model = make_static_model(
        DIRICHLET, lambda p, k: dist.Categorical(jnp.stack([p, p, p[::-1]])[k])
    )
    values = np.array([0, 2, 2, 2])
    result = replicates(model, {"y": values}, inputs={"k": values}, delay=True)
    assert_evidence(result.log_evidence, np.log(4 / 6 * 5 / 7 * 6 / 8 * 7 / 9))


def test_a_fill_value_is_not_taken_for_a_beta():
    model = make_static_model(BETAS, lambda p, k: dist.Bernoulli(jnp.take(p, k, fill_value=0.9)))
    result = replicates(model, {"y": [1, 1, 0]}, inputs={"k": [0, 7, 1]}, delay=True)
    assert_evidence(result.log_evidence, np.log(2 / 7 * 0.9 * 5 / 7))


def test_a_nan_fill_keeps_the_closed_form_and_is_an_invalid_parameter():
    model = make_static_model(BETAS, lambda p, k: dist.Bernoulli(jnp.take(p, k)))
    data, inputs = {"y": [1, np.nan, 0]}, {"k": [0, 7, 1]}
    assert smcgpu.explain(model, data, inputs=inputs).exact
    result = smcgpu.filter(KEY, model, data, inputs=inputs)
    np.testing.assert_allclose(result.log_evidence, np.log(2 / 7 * 5 / 7), rtol=1e-5)
    with pytest.raises(smcgpu.InferenceError, match="'y'"):
        smcgpu.filter(KEY, model, {"y": [1, 0, np.nan]}, inputs=inputs)


@pytest.mark.parametrize(
    ("select_row", "is_exact"),
    [
        (lambda p, k: p[k], True),
        (lambda p, k: p[k, :][None][0], True),
        (lambda p, k: jnp.take(p, k, axis=0), True),
        (lambda p, k: p[jnp.stack([k, 0])][0], True),
        (lambda p, k: jnp.where(k > 0, p[0], p[1]), True),
        (lambda p, k: jnp.where((jnp.arange(3) > k)[:, None], p, p[::-1])[1], True),
        (lambda p, k: jax.lax.cond(k > 0, lambda: p[0], lambda: p[k]), True),
        (lambda p, k: p[:, k], False),
        (lambda p, k: p.T[k], False),
        (lambda p, k: jnp.roll(p[0], k), False),
        (lambda p, k: jnp.where(jnp.arange(3) < k, p[0], p[1]), False),
        (lambda p, k: jax.lax.dynamic_slice(p.ravel(), [k], [3]), False),
        (lambda p, k: jnp.concatenate([p[k][:1], p[2 - k][1:]]), False),
        (lambda p, k: jnp.take(p, k, axis=0, fill_value=1 / 3), False),
    ],
)
def test_only_whole_dirichlet_rows_are_marginalised(select_row, is_exact):
    model = make_static_model(
        DIRICHLET.expand([3]), lambda p, k: dist.Categorical(select_row(p, k))
    )
    assert smcgpu.explain(model, {"y": [0]}, inputs={"k": [2]}).exact == is_exact


@pytest.mark.parametrize(
    ("transform", "is_exact"),
    [
        (lambda covariance: 2 * covariance, True),
        (lambda covariance: jnp.where(np.eye(2, dtype=bool), 2 * covariance, covariance), False),
    ],
)
def test_an_inverse_wishart_needs_one_factor_for_all_elements(transform, is_exact):
    prior = dist.InverseWishart(5.0, scale_matrix=np.eye(2))
    model = make_static_model(prior, lambda p, k: dist.MultivariateNormal(0.0, transform(p)))
    assert smcgpu.explain(model, {"y": [[0.0, 1.0]]}, inputs={"k": [0]}).exact == is_exact


def test_an_inverse_wishart_is_drawn_if_a_reading_mixes_rows():
    def run_row(params, inputs):
        covariance = sample("covariance", dist.InverseWishart(5.0, scale_matrix=np.eye(2)))
        x = sample("x", dist.MultivariateNormal(jnp.zeros((3, 2)), covariance))
        sample("y", dist.MultivariateNormal(jax.lax.slice(x.ravel(), [0], [6], [3]), covariance))

    assert drawn_sites(memoryless(run_row), {"y": [[0.0, 1.0]]}) == {"covariance": "sampled"}


@pytest.mark.parametrize("delay", [False, True])
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x.at[1].apply(lambda v: v + 1)[1], 21.0),
        (lambda x: x.at[np.array([7])].get(mode="fill", fill_value=0.5)[0], 0.5),
        (lambda x: x.astype(int).at[np.array([1, 1])].add(x[2].astype(int))[1], 80.0),
    ],
)
def test_indexing_parameters_are_respected(function, expected, delay):
    def run_row(params, inputs):
        return 1.0 * function(sample("x", dist.Normal(jnp.array([10.0, 20.0, 30.0, 40.0]), 0.0)))

    result = smcgpu.filter(KEY, memoryless(run_row), None, inputs={"u": [0.0]}, delay=delay)
    np.testing.assert_allclose(result.mean, expected, rtol=1e-6)


def test_a_drift_may_be_a_gradient():
    def step(params, x, inputs):
        drift = jax.grad(lambda x: x**4 + params["tilt"] * x)(x)
        return sample("x", dist.Normal(x - 0.1 * drift, 0.1))

    model = smcgpu.Model(lambda params: sample("x0", dist.Uniform(0.0, 1.0)), step)
    result = replicates(model, None, {"tilt": 0.3}, inputs={"u": [0.0]}, delay=True)
    assert_mean(result.mean[:, 0], 0.5 - 0.1 * (1 + 0.3))


def test_a_product_may_mix_shared_and_drawn_coefficients():
    def run_row(params, inputs):
        x = sample("x", dist.Normal(jnp.zeros(2), 1.0))
        s = sample("s", dist.Uniform(0.0, 2.0))
        mean = (jnp.array([x[0], 1]) * jnp.array([params["tilt"], x[1] * s])).sum()
        sample("y", dist.Normal(mean, 1.0))

    result = replicates(memoryless(run_row), {"y": [1.0]}, {"tilt": 0.3}, delay=True)
    expected = stats.uniform(0, 2).expect(lambda s: stats.norm.pdf(1, 0, np.sqrt(1.09 + s * s)))
    assert_evidence(result.log_evidence, np.log(expected))


@pytest.mark.parametrize("copy_value", [lambda x: x, lambda x: sample("copy", dist.Delta(x))])
def test_an_observed_delta_conditions_a_gaussian(copy_value):
    def step(params, x, inputs):
        x = sample("x", dist.Normal(x, 1.0))
        sample("y", dist.Delta(copy_value(x)))
        return x

    y, one = np.array([1.0, 2.0, np.nan, 4.0]), np.eye(1)
    result = smcgpu.filter(KEY, smcgpu.Model(lambda params: 0.0, step), {"y": y})
    evidence, means, variances = kalman(y[:, None], one, one, one, 0 * one, np.zeros(1), 0 * one)
    np.testing.assert_allclose(result.log_evidence, evidence, rtol=1e-5)
    np.testing.assert_allclose(result.mean, means.ravel(), atol=1e-5)
    np.testing.assert_allclose(result.var, variances.ravel(), atol=1e-5)


@pytest.mark.parametrize("is_carried", [False, True])
def test_an_observed_delta_of_a_count_plus_a_gaussian_has_a_density(is_carried):
    def sample_gaussian(params):
        return sample("x", dist.Normal(0.0, 0.3))

    def step(params, x, inputs):
        x = x if is_carried else sample_gaussian(params)
        sample("y", dist.Delta(sample("count", dist.Binomial(3, 0.4)) + 2 * x))
        return x

    model = smcgpu.Model(sample_gaussian if is_carried else lambda params: 0.0, step)
    counts = np.arange(4)
    terms = stats.binom.logpmf(counts, 3, 0.4) + stats.norm.logpdf(1.7, counts, 0.6)
    result = smcgpu.filter(KEY, model, {"y": [1.7]})
    np.testing.assert_allclose(result.log_evidence, special.logsumexp(terms), rtol=1e-5)


def test_a_total_that_wraps_is_not_solved_for_its_count():
    def run_row(params, inputs):
        sample("y", dist.Delta(sample("count", dist.Poisson(258.0)).astype(np.int8)))

    result = replicates(memoryless(run_row), {"y": [2]}, delay=True)
    assert_evidence(result.log_evidence, stats.poisson.logpmf(258, 258))


def test_an_effect_may_have_no_operands(capsys):
    def run_row(params, inputs):
        jax.debug.print("row")
        sample("y", dist.Normal(0.0, 1.0))

    result = smcgpu.filter(KEY, memoryless(run_row), {"y": [1.0]})
    jax.effects_barrier()
    np.testing.assert_allclose(result.log_evidence, stats.norm.logpdf(1.0), rtol=1e-6)
    assert "row" in capsys.readouterr().out
