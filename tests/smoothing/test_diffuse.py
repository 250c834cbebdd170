"""Diffuse initial states, against statsmodels' exact diffuse filter and smoother."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from statsmodels.datasets import co2
from statsmodels.tsa.statespace.structural import UnobservedComponents

import smcgpu
from tests.support import KEY, NILE

CO2 = {"y": co2.load_pandas().data["co2"].resample("MS").mean().to_numpy()}
STATE_SIZE = 13
FITTED_SDS = [0.15, 0.2, 0.002, 0.003]  # of the observation, level, slope and season


def draw_initial_state(params):
    return numpyro.sample("state", dist.Normal(jnp.zeros(STATE_SIZE), params["start"]).to_event(1))


def advance_state(params, state, inputs):
    means = jnp.stack([state[0] + state[1], state[1], -state[2:].sum()])
    leading = numpyro.sample("leading", dist.Normal(means, params["sds"][1:]).to_event(1))
    numpyro.sample("y", dist.Normal(leading[0] + leading[2], params["sds"][0]))
    return jnp.concatenate([leading, state[2:-1]])


STRUCTURAL = smcgpu.Model(draw_initial_state, advance_state)


def smooth_with_statsmodels(sds):
    model = UnobservedComponents(CO2["y"], "lltrend", seasonal=12, use_exact_diffuse=True)
    return model.smooth(np.square(sds))


@pytest.mark.parametrize(
    ("sds", "start"),
    [(FITTED_SDS, 1e4), (FITTED_SDS, 1e7), ([0.05] * 4, 1e3), ([0.3, 0.01, 1e-4, 1e-3], 1e5)],
)
def test_smoother_matches_the_exact_diffuse_smoother(sds, start):
    result = smcgpu.smooth(KEY, STRUCTURAL, CO2, {"sds": np.array(sds), "start": start}, draws=2)
    expected = smooth_with_statsmodels(sds)
    expected_sds = np.sqrt(np.einsum("iit->ti", expected.smoothed_state_cov))
    np.testing.assert_allclose(np.sqrt(np.asarray(result.var)), expected_sds, rtol=1e-5)
    errors = (np.asarray(result.mean) - expected.smoothed_state.T) / expected_sds
    np.testing.assert_array_less(abs(errors), 1e-3)


@pytest.mark.parametrize("start", [1e5, 1e6, 1e8])
def test_evidence_matches_the_exact_diffuse_likelihood(start):
    result = smcgpu.filter(KEY, STRUCTURAL, CO2, {"sds": np.array(FITTED_SDS), "start": start})
    expected = smooth_with_statsmodels(FITTED_SDS).llf_obs.sum() - STATE_SIZE * np.log(start)
    np.testing.assert_allclose(float(result.log_evidence), expected, atol=1e-3)


def test_diffuse_start_gives_a_status_under_jit():
    @jax.jit
    def get_status(start):
        params = {"sds": np.array(FITTED_SDS), "start": start}
        return smcgpu.filter(KEY, STRUCTURAL, CO2, params).status

    assert (get_status(1e3), get_status(1e5)) == (smcgpu.Status.OK, smcgpu.Status.PRECISION_LOST)


def test_single_diffuse_element_needs_no_float64():
    def advance_level(params, level, inputs):
        level = numpyro.sample("level", dist.Normal(level, 38.0))
        numpyro.sample("flow", dist.Normal(level, 123.0))
        return level

    model = smcgpu.Model(lambda params: numpyro.sample("start", dist.Normal(0, 1e8)), advance_level)
    result = jax.jit(lambda key: smcgpu.smooth(key, model, NILE, draws=2))(KEY).check()
    reference = UnobservedComponents(NILE["flow"], "llevel", use_exact_diffuse=True)
    expected = reference.smooth([123.0**2, 38.0**2])
    np.testing.assert_allclose(result.mean, expected.smoothed_state[0], rtol=1e-5)
    np.testing.assert_allclose(result.var, expected.smoothed_state_cov[0, 0], rtol=1e-4)
