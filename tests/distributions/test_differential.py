"""Every NumPyro distribution, observed and latent, against NumPyro in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import smcgpu
from smcgpu.compiler.families import read_family
from smcgpu.compiler.tracing import peel
from tests.distributions import catalog
from tests.distributions.support import run_unoptimized
from tests.support import KEY, UNLIKELY, assert_mean, counter, memoryless, observing

pytestmark = pytest.mark.filterwarnings("ignore:Out-of-support", "ignore:For (left|right|interval)")

DRAW_COUNT = 10_000
SAMPLED_NAMES = [n for n in catalog.CASE_NAMES if n not in catalog.WITHOUT_REFERENCE_SAMPLER]


def read_case(name):
    with dist.distribution.validation_enabled(False):
        distribution = catalog.build_distribution(name)
        assert name in catalog.VARIANTS or type(distribution) is catalog.CLASSES[name]
        base, shape = peel(distribution)[0], distribution.shape()
        return shape, *read_family(base, shape[: len(shape) - base.event_dim])


@pytest.fixture(scope="module")
def references():
    with jax.enable_x64():
        return run_unoptimized(
            lambda: {n: catalog.compute_reference(n) for n in catalog.CASE_NAMES}
        )


@pytest.fixture(scope="module")
def family_results(references):
    """For each case, whether its parameters are valid, its log densities, and a draw's shape."""
    draw_shapes = {}

    def evaluate_case(name, values):
        shape, family, parameters = read_case(name)
        if name in SAMPLED_NAMES:
            draw = jax.eval_shape(lambda: family.draw(counter(), shape, *parameters))
            draw_shapes[name] = draw.shape
        densities = jax.vmap(lambda value: family.log_density(value, *parameters))(values)
        return family.valid(*parameters).all(), densities.reshape(len(values), -1).sum(-1)

    results = run_unoptimized(
        lambda values: {name: evaluate_case(name, each) for name, each in values.items()},
        {name: values for name, (values, _) in references.items()},
    )
    return {name: (*result, draw_shapes.get(name)) for name, result in results.items()}


def assert_log_densities(actual, expected):
    expected = expected.reshape(len(expected), -1).sum(-1)
    assert np.isfinite(expected).any()
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5)  # float32's rounding


def test_the_catalog_accounts_for_every_numpyro_distribution():
    assert not catalog.CLASSES.keys() - catalog.ARGUMENTS.keys() - catalog.UNTESTED_CLASSES.keys()


@pytest.mark.parametrize("name", catalog.CASE_NAMES)
def test_a_family_has_numpyros_density_inside_and_outside_the_support(
    name, references, family_results
):
    (values, expected), (is_valid, densities, draw_shape) = references[name], family_results[name]
    assert is_valid
    assert_log_densities(densities, expected)
    assert draw_shape == (values.shape[1:] if name in SAMPLED_NAMES else None)


@pytest.mark.slow
@pytest.mark.parametrize("name", catalog.CASE_NAMES)
def test_an_observed_site_has_numpyros_density(name, references):
    values, expected = references[name]
    model = observing(lambda params: catalog.build_distribution(name))

    def estimate_evidence(value):
        return smcgpu.filter(KEY, model, {"y": value[None]}, particles=2).log_evidence

    assert_log_densities(run_unoptimized(jax.vmap(estimate_evidence), values), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLED_NAMES)
def test_a_latent_site_has_numpyros_distribution(name):
    def draw_and_score(params, inputs):
        distribution = catalog.build_distribution(name)
        return smcgpu.predictive(distribution, numpyro.sample("x", distribution)).sum()

    def simulate():
        result = smcgpu.simulate(KEY, memoryless(draw_and_score), steps=1, draws=DRAW_COUNT)
        return result.sites["x"], result.states, result.status

    draws, log_densities, status = run_unoptimized(simulate)
    with jax.enable_x64():
        expected = run_unoptimized(
            lambda: jnp.asarray(
                catalog.build_distribution(name).sample(jax.random.key(1), (DRAW_COUNT,))
            )
        )
    assert status == smcgpu.Status.OK
    assert np.isfinite(log_densities).all()
    draws, expected = (np.reshape(x, (DRAW_COUNT, -1)).astype(float) for x in (draws, expected))
    # Moments of the arctangent exist for every distribution. Products test the dependence.
    moments = [
        np.concatenate([x, x**2, x * np.roll(x, 1, axis=1)], axis=1)
        for x in map(np.arctan, (draws, expected))
    ]
    assert_mean(moments[0] - moments[1], 0.0)
    assert (
        stats.ks_2samp(draws[:, -1].round(5), expected[:, -1].round(5), method="asymp").pvalue
        > UNLIKELY
    )
