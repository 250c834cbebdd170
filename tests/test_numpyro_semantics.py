"""The values that NumPyro's statements return, and the order in which they read data."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.example_libraries import stax
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import log_density

import smcgpu
from tests.support import KEY, assert_mean, memoryless

FLAGS = np.array([True, False, False])


def simulate_states(model, params=None, draws=4):
    return np.asarray(smcgpu.simulate(KEY, model, params, steps=3, draws=draws).states)


def get_random_param(params=None, inputs=None):
    return numpyro.param("weight", lambda key: jax.random.normal(key))


def apply_module(params=None, inputs=None):
    return numpyro.module("net", stax.Dense(1), (2,))(jnp.ones(2))[0]


@pytest.mark.parametrize("get_value", [get_random_param, apply_module])
def test_a_randomly_initialized_param_has_one_value_in_init_and_every_row(get_value):
    model = smcgpu.Model(
        lambda params: jnp.array([get_value(), 0.0]),
        lambda params, state, inputs: jnp.array([state[0], get_value()]),
    )
    (value,) = np.unique(simulate_states(model).round(6))
    assert value != 0


def test_params_replace_random_initial_values():
    model = memoryless(lambda params, inputs: get_random_param() + apply_module())
    params = {"weight": 1.0, "net$params": (np.full((2, 1), 2.0), np.array([0.5]))}
    np.testing.assert_allclose(simulate_states(model, params), 5.5)


def test_keys_stay_random_after_a_module_and_after_a_param_with_no_value():
    def draw_noise(params, inputs):
        apply_module()
        first = jax.random.normal(numpyro.prng_key())
        assert numpyro.param("optional") is None
        return first + jax.random.normal(numpyro.prng_key())

    assert_mean(simulate_states(memoryless(draw_noise), draws=4000) ** 2, 2.0)


def test_a_param_initialized_from_a_particles_key_is_refused():
    def add_noise(params, inputs):
        noise = jax.random.normal(numpyro.prng_key())
        return (
            numpyro.param("weight", noise if params["use_noise"] == "yes" else jnp.ones(())) + noise
        )

    assert_mean(simulate_states(memoryless(add_noise), {"use_noise": "no"}, draws=1000), 1.0)
    with pytest.raises(smcgpu.ModelError, match=r"semantics.py:\d+ depends on numpyro.prng_key"):
        simulate_states(memoryless(add_noise), {"use_noise": "yes"})


@pytest.mark.parametrize(
    ("params", "suggestion"), [({"wieght": 1.0}, "weight"), ({"net": np.ones(2)}, r"net\$params")]
)
def test_a_misspelled_key_for_a_param_is_refused(params, suggestion):
    model = memoryless(lambda params, inputs: get_random_param() + apply_module())
    with pytest.raises(smcgpu.ModelError, match=f"never reads. Did you mean '{suggestion}'"):
        simulate_states(model, params)


def test_a_latent_delta_returns_booleans_as_booleans():
    model = memoryless(lambda params, inputs: (~numpyro.sample("y", dist.Delta(FLAGS))).sum())
    assert (simulate_states(model) == 2).all()
    assert set(smcgpu.explain(model, {}, inputs={"n": [0]}).sites) == {"y"}


def count_false_flags(flags):
    return (~numpyro.sample("y", dist.Bernoulli(0.3), obs=flags)).sum()


def sum_plate_values(obs):
    with numpyro.plate("units", 3):
        return numpyro.sample("y", dist.Normal(jnp.arange(3.0)), obs=obs).sum()


def square_count(obs):
    return numpyro.sample("y", dist.Poisson(5e4), obs=obs) ** 2


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize(
    ("program", "obs"),
    [
        (count_false_flags, FLAGS),
        (sum_plate_values, np.float32(2)),
        (square_count, np.float32(5e4)),
    ],
)
def test_an_observed_site_returns_obs_in_its_own_shape_and_dtype(program, obs, is_traced):
    model = memoryless(lambda params, inputs: program(inputs["obs"] if is_traced else obs))
    result = smcgpu.filter(KEY, model, {}, inputs={"obs": obs[None]}, particles=2)
    with jax.enable_x64():
        expected = float(
            log_density(program, (obs.astype(float) if obs.ndim == 0 else obs,), {}, {})[0]
        )
    np.testing.assert_allclose(result.log_evidence, expected, rtol=1e-5)
    np.testing.assert_allclose(result.mean, program(obs), rtol=1e-6)


def test_a_missing_count_in_obs_is_drawn():
    def observe_count(params, inputs):
        return numpyro.sample("y", dist.Poisson(4.0), obs=inputs["y"])

    inputs = {"y": [2.0, np.nan]}
    states = smcgpu.simulate(
        KEY, memoryless(observe_count), steps=2, inputs=inputs, draws=4000
    ).states
    assert_mean(states, [2, 4])


def run_reversed_scan(length):
    def observe_item(total, item):
        y = numpyro.sample("y", dist.Normal(item + total / 2, 1.0))
        return y, y

    outputs = scan(observe_item, 0.0, jnp.arange(float(length)), reverse=True)[1]
    return outputs @ jnp.arange(float(length))


@pytest.mark.parametrize("length", [3, 40], ids=["unrolled", "rolled"])
@pytest.mark.filterwarnings("ignore:scan.reverse=True")
def test_a_reversed_scan_reads_data_in_iteration_order(length):
    y = np.random.default_rng(0).normal(size=length).astype(np.float32)
    conditioned = handlers.condition(run_reversed_scan, {"y": jnp.asarray(y)})
    expected = log_density(conditioned, (length,), {}, {})[0]
    for program, data in ((run_reversed_scan, {"y": y[None]}), (conditioned, {})):
        model = memoryless(lambda params, inputs, program=program: program(length))
        result = smcgpu.filter(KEY, model, data, inputs={"n": [0]}, particles=2)
        np.testing.assert_allclose(result.log_evidence, expected, rtol=1e-5)
        np.testing.assert_allclose(result.mean, y[::-1] @ np.arange(length), rtol=1e-4)


@pytest.mark.parametrize("data", [{}, {"y": np.ones((1, 3, 2))}], ids=["latent", "observed"])
def test_a_delta_adds_its_log_density(data):
    def sample_delta(params, inputs):
        with numpyro.plate("units", 3), handlers.mask(mask=~FLAGS):
            numpyro.sample("y", dist.Delta(jnp.ones(2), log_density=-1.5, event_dim=1))

    result = smcgpu.filter(KEY, memoryless(sample_delta), data, inputs={"n": [0]}, particles=2)
    np.testing.assert_allclose(result.log_evidence, -3.0, rtol=1e-6)


FIRST_JIT = """
{imports}
trace_count = 0

@jax.jit
def estimate_evidence(key):
    global trace_count
    trace_count += 1
    import numpyro
    program = lambda: numpyro.sample("y", numpyro.distributions.Normal(), obs=1.0)
    model = smcgpu.Model(lambda params: 0.0, lambda params, state, inputs: program())
    return smcgpu.filter(key, model, {{}}, inputs={{"n": [0]}}, particles=1).log_evidence

for seed in range(2):
    estimate_evidence(jax.random.key(seed))
assert trace_count == 1, trace_count
"""


@pytest.mark.parametrize(
    "imports",
    [
        "import jax, smcgpu",
        pytest.param("from smcgpu import Model; import smcgpu, jax", marks=pytest.mark.slow),
    ],
)
def test_the_first_jit_in_a_process_is_traced_once(imports):
    subprocess.run([sys.executable, "-c", FIRST_JIT.format(imports=imports)], check=True)
