"""Gradients of the evidence where a probability, a rate or a count is exactly zero."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import lax
from scipy import stats

import smcgpu
from tests.support import KEY, assert_mean, memoryless

DETECTIONS = [1, 0, 1, 0, 0, 0]


def differentiate_numerically(function, point, step=1e-6):
    return (function(point + step) - function(point - step)) / (2 * step)


def compute_gradient(model, data, theta, **options):
    def compute_evidence(theta):
        return smcgpu.filter(KEY, model, data, {"theta": theta}, **options).log_evidence

    return jax.jit(jax.grad(compute_evidence))(theta)


def estimate_gradients(model, data, theta, **options):
    def compute_evidence(theta, key):
        return smcgpu.filter(key, model, data, {"theta": theta}, **options).log_evidence

    keys = jax.random.split(KEY, 30)
    return jax.jit(jax.vmap(jax.grad(compute_evidence), (None, 0)))(theta, keys)


def build_survival_model(build_transition, build_observation):
    def step(params, alive, inputs):
        alive = numpyro.sample("alive", build_transition(params["theta"] * alive))
        numpyro.sample("y", build_observation(params["theta"], alive))
        return alive

    return smcgpu.Model(lambda params: 1, step)


def compute_survival_evidence(theta, observations, compute_mass):
    """The forward algorithm, on probabilities and in float64."""
    probabilities = np.array([0.0, 1.0])
    for y in observations:
        probabilities = probabilities @ np.array([[1, 0], [1 - theta, theta]])
        if not np.isnan(y):
            probabilities = probabilities * [compute_mass(y, theta, alive) for alive in (0, 1)]
    return np.log(probabilities.sum())


SURVIVAL = build_survival_model(dist.Bernoulli, lambda theta, alive: dist.Bernoulli(alive / 2))

TRANSITIONS = {
    "bernoulli": dist.Bernoulli,
    "categorical": lambda p: dist.Categorical(jnp.stack([1 - p, p])),
    "logits": lambda p: dist.Categorical(logits=jnp.log(jnp.stack([1 - p, p]))),
    "binomial": lambda p: dist.Binomial(1, p),
}
# The observation's distribution and its mass function, given theta and the state.
OBSERVATIONS = {
    "bernoulli": (
        lambda theta, z: dist.Bernoulli(1 - (1 - theta) ** z),
        lambda y, theta, z: stats.bernoulli.pmf(y, theta * z),
    ),
    "poisson": (
        lambda theta, z: dist.Poisson(jnp.sqrt(theta * z)),
        lambda y, theta, z: stats.poisson.pmf(y, np.sqrt(theta * z)),
    ),
    "binomial_count": (
        lambda theta, z: dist.Binomial(3 * z, theta),
        lambda y, theta, z: stats.binom.pmf(y, 3 * z, theta),
    ),
    "binomial_logits": (
        lambda theta, z: dist.Binomial(3, logits=jnp.log(theta * z)),
        lambda y, theta, z: stats.binom.pmf(y, 3, theta * z / (1 + theta * z)),
    ),
    "geometric": (
        lambda theta, z: dist.Geometric(1 - theta * z),
        lambda y, theta, z: (1 - theta * z) * (theta * z) ** y,
    ),
    "negative_binomial": (
        lambda theta, z: dist.NegativeBinomial2(theta * z, 2 + theta),
        lambda y, theta, z: stats.nbinom.pmf(y, 2 + theta, (2 + theta) / (2 + theta + theta * z)),
    ),
    "zero_inflated": (
        lambda theta, z: dist.ZeroInflatedPoisson(1 - theta * z, 2.0),
        lambda y, theta, z: (1 - theta * z) * (y == 0) + theta * z * stats.poisson.pmf(y, 2),
    ),
    "normal": (
        lambda theta, z: dist.Normal(z, 0.5 + (theta * z) ** 0.5),
        lambda y, theta, z: stats.norm.pdf(y, z, 0.5 + (theta * z) ** 0.5),
    ),
}


def test_absorbing_state_has_the_exact_gradient():
    np.testing.assert_allclose(compute_gradient(SURVIVAL, {"y": DETECTIONS}, 0.3), 9.170, atol=1e-3)


def list_boundary_cases():
    """Pair each observation with a transition, with delayed sampling on and off."""
    quick_cases = {("poisson", True), ("bernoulli", False)}
    for transition, observation in zip(itertools.cycle(TRANSITIONS), OBSERVATIONS):
        for delay in (True, False):
            marks = () if (observation, delay) in quick_cases else pytest.mark.slow
            yield pytest.param(transition, observation, delay, marks=marks)


@pytest.mark.parametrize(("transition", "observation", "delay"), list(list_boundary_cases()))
def test_gradient_matches_finite_differences_at_zero_probabilities(transition, observation, delay):
    build_observation, compute_mass = OBSERVATIONS[observation]
    model = build_survival_model(TRANSITIONS[transition], build_observation)
    generator = np.random.default_rng([len(transition), len(observation)])
    theta = generator.uniform(0.5, 0.8)
    observations = [*generator.permuted([1, np.nan, 0]).tolist(), 0, np.nan, 0]
    expected = differentiate_numerically(
        lambda theta: compute_survival_evidence(theta, observations, compute_mass), theta
    )
    gradients = estimate_gradients(model, {"y": observations}, theta, delay=delay, particles=4000)
    assert_mean(gradients, expected, given_to=1e-4)


def test_plate_of_absorbing_states_has_the_exact_gradient():
    histories = np.array([DETECTIONS, [0] * 6, [1, 1, 0, 1, 0, 0]])

    def step(params, alive, inputs):
        with numpyro.plate("animals", 3):
            alive = numpyro.sample("alive", dist.Bernoulli(params["theta"] * alive))
            numpyro.sample("y", dist.Bernoulli(alive / 2))
        return alive

    def compute_evidence(theta):
        return sum(
            compute_survival_evidence(theta, y, lambda y, _, z: stats.bernoulli.pmf(y, z / 2))
            for y in histories
        )

    model = smcgpu.Model(lambda params: jnp.ones(3, int), step)
    gradients = estimate_gradients(model, {"y": histories.T}, 0.7, particles=4000)
    assert_mean(gradients, differentiate_numerically(compute_evidence, 0.7), given_to=1e-4)


def apply_in_scan(function, x):
    return lax.scan(lambda total, _: (total + function(x) / 70, None), 0.0, length=70)[0]


@pytest.mark.parametrize(
    "apply_function",
    [
        lambda function, x: function(x),
        apply_in_scan,
        lambda function, x: jax.checkpoint(function)(x),
        lambda function, x: lax.cond(x > 5, jnp.sin, function, x),
    ],
    ids=["plain", "scan", "checkpoint", "cond"],
)
def test_masked_row_that_overflows_does_not_affect_the_gradient(apply_function):
    def observe(params, inputs):
        loc = apply_function(lambda theta: jnp.exp(theta * inputs["u"]), params["theta"])
        numpyro.sample("y", dist.Normal(loc).mask(inputs["is_valid"]))

    inputs = {"u": np.array([1.0, 1e4, 2.0]), "is_valid": np.array([True, False, True])}
    gradient = compute_gradient(memoryless(observe), {"y": [1.0, 2.0, 3.0]}, 0.3, inputs=inputs)
    expected = differentiate_numerically(
        lambda theta: stats.norm.logpdf([1, 3], np.exp(theta * np.array([1, 2]))).sum(), 0.3
    )
    np.testing.assert_allclose(gradient, expected, rtol=1e-4)


def test_dead_particles_holding_nan_do_not_affect_the_gradient():
    def observe(params, inputs):
        sign = 2 * numpyro.sample("flag", dist.Bernoulli(params["theta"])) - 1
        numpyro.factor("positive", jnp.where(sign > 0, 0.0, -jnp.inf))
        features = jnp.log(sign * jnp.ones(50))  # NaN in a dead particle
        numpyro.sample("y", dist.Normal(params["theta"] + features @ jnp.full(50, params["theta"])))

    gradients = estimate_gradients(memoryless(observe), {"y": [1.0, 2.0]}, 0.5, delay=False)
    assert_mean(gradients, 2 / 0.5 + (1 - 0.5) + (2 - 0.5), given_to=1e-4)


@pytest.mark.slow
def test_forward_mode_and_second_derivative_at_an_absorbing_state():
    def compute_evidence(theta):
        return smcgpu.filter(KEY, SURVIVAL, {"y": DETECTIONS}, {"theta": theta}).log_evidence

    def compute_expected(theta):
        return compute_survival_evidence(
            theta, DETECTIONS, lambda y, _, z: stats.bernoulli.pmf(y, z / 2)
        )

    curvature = differentiate_numerically(
        lambda theta: differentiate_numerically(compute_expected, theta, 1e-4), 0.3, 1e-4
    )
    np.testing.assert_allclose(jax.jacfwd(compute_evidence)(0.3), 9.170, atol=1e-3)
    np.testing.assert_allclose(jax.hessian(compute_evidence)(0.3), curvature, rtol=1e-3)


def test_variance_of_zero_does_not_give_a_gradient_of_zero():
    def observe(params, inputs):
        x = numpyro.sample("x", dist.Normal(0.0, jnp.sqrt(params["theta"])))
        numpyro.sample("y", dist.Normal(x))

    assert np.isnan(compute_gradient(memoryless(observe), {"y": [3.0]}, 0.0))


@pytest.mark.parametrize(
    "transition", ["bernoulli", pytest.param("categorical", marks=pytest.mark.slow)]
)
def test_parameter_on_its_boundary_gets_nan_and_others_their_gradient(transition):
    def step(params, alive, inputs):
        alive = numpyro.sample("alive", TRANSITIONS[transition](params["survival"] * alive))
        numpyro.sample("y", dist.Bernoulli(-jnp.expm1(-params["effort"] * alive)))
        return alive

    @jax.jit
    @jax.grad
    def compute_gradients(params):
        model = smcgpu.Model(lambda params: 1, step)
        return smcgpu.filter(KEY, model, {"y": DETECTIONS}, params).log_evidence

    for survival, effort in [(1.0, 0.5), (0.6, 1.0)]:

        def compute_evidence(effort, survival=survival):
            def compute_mass(y, _, alive):
                return stats.bernoulli.pmf(y, -np.expm1(-effort * alive))

            return compute_survival_evidence(survival, DETECTIONS, compute_mass)

        gradients = compute_gradients({"survival": survival, "effort": effort})
        expected = differentiate_numerically(compute_evidence, effort)
        np.testing.assert_allclose(gradients["effort"], expected, rtol=1e-4)
        assert np.isnan(gradients["survival"]) == (survival == 1)


def test_probability_that_rounds_to_one_has_a_finite_gradient():
    def observe(params, inputs):
        flag = numpyro.sample("flag", dist.Bernoulli(params["one"] - jnp.exp(-params["rate"])))
        numpyro.sample("y", dist.Normal(flag))

    def compute_evidence(rate):
        params = {"one": 1.0, "rate": rate}
        return smcgpu.filter(KEY, memoryless(observe), {"y": [1.0]}, params).log_evidence

    np.testing.assert_allclose(jax.grad(compute_evidence)(20.0), 0.0, atol=1e-8)
