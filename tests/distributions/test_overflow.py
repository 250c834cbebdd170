"""A parameter that overflows or underflows gives its particle a weight of zero."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import smcgpu
from smcgpu import InferenceError, Status
from tests.distributions.support import observe_value, run_unoptimized
from tests.support import KEY, assert_evidence, memoryless, observing, replicates

# Name -> a distribution with the positive parameter `p`, and a value.
CASES = {
    "Poisson": (dist.Poisson, 3),
    "NegativeBinomial2": (lambda p: dist.NegativeBinomial2(p, 2.0), 3),
    "NegativeBinomialLogits": (lambda p: dist.NegativeBinomialLogits(2.0, jnp.log(p)), 3),
    "NegativeBinomialProbs": (lambda p: dist.NegativeBinomialProbs(2.0, 1 / (1 + p)), 3),
    "GammaPoisson": (lambda p: dist.GammaPoisson(p, 2.0), 3),
    "Geometric": (lambda p: dist.Geometric(1 / (1 + p)), 3),
    "GeometricLogits": (lambda p: dist.Geometric(logits=jnp.log(p)), 3),
    "Binomial": (lambda p: dist.Binomial(9, logits=jnp.log(p)), 3),
    "BetaBinomial": (lambda p: dist.BetaBinomial(p, 2.0, 9), 3),
    "DirichletMultinomial": (lambda p: dist.DirichletMultinomial(jnp.array([p, 2.0]), 9), [3, 6]),
    "Normal": (lambda p: dist.Normal(0.0, p), 0.7),
    "LogNormal": (lambda p: dist.LogNormal(0.0, p), 0.7),
    "HalfNormal": (dist.HalfNormal, 0.7),
    "StudentT": (lambda p: dist.StudentT(4.0, 0.0, p), 0.7),
    "Laplace": (lambda p: dist.Laplace(0.0, p), 0.7),
    "Uniform": (lambda p: dist.Uniform(0.0, p), 0.7),
    "Exponential": (dist.Exponential, 3.0),
    "Gamma rate": (lambda p: dist.Gamma(2.0, p), 3.0),
    "Gamma concentration": (lambda p: dist.Gamma(p, 2.0), 3.0),
    "InverseGamma": (lambda p: dist.InverseGamma(2.0, p), 0.3),
    "Beta": (lambda p: dist.Beta(p, 2.0), 0.7),
    "Dirichlet": (lambda p: dist.Dirichlet(jnp.array([p, 2.0])), [0.7, 0.3]),
    "MultivariateNormal": (
        lambda p: dist.MultivariateNormal(jnp.array([p, jnp.log(p)]), jnp.eye(2)),
        [0.7, 0.3],
    ),
    "Weibull": (lambda p: dist.Weibull(p, 1.5), 0.7),
    "Gumbel": (lambda p: dist.Gumbel(0.0, p), 0.7),
    "HalfCauchy": (dist.HalfCauchy, 0.7),
    "TruncatedNormal": (lambda p: dist.TruncatedNormal(0.0, p, low=0.0), 0.7),
    "ZeroInflatedPoisson": (lambda p: dist.ZeroInflatedPoisson(0.3, p), 3),
}
EXPONENTS = np.array([-200, -86, -80, -60, -44, -20, 0, 20, 44, 60, 80, 87, 88.5, 200], np.float32)


@pytest.fixture(scope="module")
def log_weights():
    def observe_cases(parameter):
        return {
            name: observe_value(lambda build=build: build(parameter), value)[0]
            for name, (build, value) in CASES.items()
        }

    # Within one program XLA may simplify log(exp(x)), and so avoid the overflow.
    return run_unoptimized(jax.vmap(observe_cases), jnp.exp(EXPONENTS))


@pytest.mark.parametrize("name", CASES)
def test_the_weight_vanishes_with_no_fault_as_a_parameter_leaves_its_range(name, log_weights):
    assert not np.isnan(log_weights[name]).any(), log_weights[name]
    assert (log_weights[name][abs(EXPONENTS) >= 44] < -30).all(), log_weights[name]
    assert (log_weights[name][[0, -1]] == -np.inf).all()
    assert np.isfinite(log_weights[name][EXPONENTS == 0])


def test_a_limit_that_is_not_zero_is_kept():
    mixing = dist.Categorical(jnp.array([0.4, 0.6]))
    cases = [
        (lambda: dist.ZeroInflatedPoisson(0.3, jnp.inf), 0, np.log(0.3)),
        (lambda: dist.ZeroInflatedPoisson(0.3, 0.0), 0, 0.0),
        (lambda: dist.StudentT(jnp.inf), 0.7, stats.norm.logpdf(0.7)),
        (
            lambda: dist.MixtureSameFamily(mixing, dist.Gumbel(jnp.array([0.0, jnp.inf]))),
            0.7,
            np.log(0.4) + stats.gumbel_r.logpdf(0.7),
        ),
    ]
    actual = run_unoptimized(lambda: [observe_value(build, y)[0] for build, y, _ in cases])
    np.testing.assert_allclose(actual, [expected for *_, expected in cases], atol=1e-5)


def test_a_parameter_that_is_invalid_in_every_particle_is_named():
    cases = [
        (lambda: dist.Exponential(0.0), 1.0),
        (lambda: dist.Weibull(0.0, 1.0), 1.0),
        (lambda: dist.Weibull(-1.0, 1.0), 1.0),
        (lambda: dist.Poisson(-jnp.inf), 1),
        (lambda: dist.Poisson(jnp.nan), 1),
        (lambda: dist.Gamma(0.0, 1.0), 0.0),
        (lambda: dist.TruncatedNormal(low=1.0, high=0.0), 0.5),
    ]
    statuses = run_unoptimized(lambda: [observe_value(*case)[1] for case in cases])
    assert statuses == [Status.INVALID_PARAMETER] * len(cases)


def test_a_poisson_walk_from_a_vague_start_has_the_right_evidence():
    def step(params, x, inputs):
        x = numpyro.sample("x", dist.Normal(x, 0.3))
        numpyro.sample("y", dist.Poisson(jnp.exp(x)))
        return x

    model = smcgpu.Model(lambda params: numpyro.sample("start", dist.Normal(0.0, 100.0)), step)
    result = replicates(model, {"y": [3, 1, 4, 2, 5]}, particles=20_000, delay=True)
    assert_evidence(result.log_evidence, -15.093, given_to=1e-3)


@pytest.mark.parametrize("probability", [0.3, 0.7])
def test_an_overflow_in_one_marginalized_state_leaves_the_others(probability):
    def observe_count(params, inputs):
        with numpyro.plate("units", 30):
            state = numpyro.sample("state", dist.Bernoulli(params["probability"]))
            numpyro.sample("y", dist.Poisson(jnp.exp(200.0 * state)))

    result = smcgpu.filter(
        KEY, memoryless(observe_count), {"y": np.full((1, 30), 2)}, {"probability": probability}
    )
    expected = special.log1p(-probability) + stats.poisson.logpmf(2, 1)
    np.testing.assert_allclose(result.log_evidence, 30 * expected, rtol=1e-5)


def test_a_count_that_overflows_inside_another_distribution_is_a_fault():
    model = observing(lambda params: dist.ZeroInflatedPoisson(0.01, 1e30))
    with pytest.raises(InferenceError) as caught:
        smcgpu.simulate(KEY, model, steps=3)
    assert caught.value.result.status == Status.COUNT_OVERFLOW
