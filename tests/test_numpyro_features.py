"""NumPyro's statements mean here what they mean there."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers
from numpyro.infer.util import log_density
from scipy import stats

import smcgpu
from tests.support import (
    KEY,
    WALK,
    WALK_DATA,
    assert_evidence,
    assert_mean,
    memoryless,
    replicates,
    walk_step,
)

GRID = np.arange(6.0).reshape(2, 3) / 4
ROWS, COLUMNS = np.array([True, False]), np.array([True, False, True])


def nested_plates():
    with numpyro.plate("columns", 3), numpyro.plate("rows", 2):
        numpyro.sample("y", dist.Normal(jnp.arange(3.0), 2.0), obs=GRID)


def masked_events():
    numpyro.sample("y", dist.Normal(jnp.zeros((2, 3))).to_event(1).mask(ROWS), obs=GRID)
    numpyro.sample("z", dist.Normal(jnp.zeros((2, 3))).mask(COLUMNS).to_event(2), obs=GRID)
    with handlers.mask(mask=ROWS):
        numpyro.sample("w", dist.MultivariateNormal(jnp.ones(3), jnp.eye(3)), obs=GRID)


def masked_out_of_the_support():
    with handlers.mask(mask=COLUMNS):
        numpyro.sample("y", dist.Weibull(1.0, 2.0), obs=jnp.array([1.0, -1.0, 2.0]))
    numpyro.sample("z", dist.Poisson(1.0).mask(False), obs=-3)


def factors():
    numpyro.factor("plain", -1.5)
    with numpyro.plate("columns", 3), handlers.mask(mask=COLUMNS):
        numpyro.factor("masked", jnp.array([1.0, 2.0, 4.0]))
        numpyro.factor("spread", 0.25)


def scales():
    with handlers.scale(scale=jnp.array([0.5, 3.0])):
        numpyro.sample("y", dist.Normal(jnp.zeros((2, 3))).to_event(1), obs=GRID)
        numpyro.factor("f", jnp.array([1.0, 2.0]))


def sample_shapes_and_conditions():
    numpyro.sample("y", dist.Gamma(2.0, 1.0), sample_shape=(2, 3), obs=GRID + 1)
    with handlers.condition(data={"z": 1}), numpyro.plate("copies", 4):
        numpyro.sample("z", dist.Bernoulli(numpyro.param("p", 0.3)))


@pytest.mark.parametrize(
    "program",
    [
        nested_plates,
        masked_events,
        masked_out_of_the_support,
        factors,
        scales,
        sample_shapes_and_conditions,
    ],
)
@pytest.mark.filterwarnings("ignore:Out-of-support")
def test_the_weight_is_numpyros_log_density(program):
    result = smcgpu.filter(KEY, memoryless(lambda params, inputs: program()), {}, inputs={"n": [0]})
    np.testing.assert_allclose(result.log_evidence, log_density(program, (), {}, {})[0], rtol=1e-5)


def test_a_scaled_latent_site_is_tempered():
    def body(params, inputs):
        with handlers.scale(scale=2.0):
            return numpyro.sample("x", dist.Normal(0.0, 1.0))

    result = replicates(memoryless(body), {}, inputs={"n": [0]}, particles=20_000)
    assert_evidence(result.log_evidence, -np.log(2 * np.pi**0.5))
    assert_mean(result.var, 0.5)


def test_obs_mask_draws_what_is_not_observed():
    def step(params, x, inputs):
        x = numpyro.sample("x", dist.Normal(x, 1.0))
        numpyro.sample("y", dist.Normal(x, 1.0), obs=inputs["y"], obs_mask=inputs["t"] != 1)
        return x

    result = replicates(smcgpu.Model(WALK.init, step), {}, inputs=WALK_DATA)
    assert_evidence(result.log_evidence, -3.953689)


def test_a_jitted_helper_works_under_scopes_and_before_and_after_plain_use():
    helper = jax.jit(walk_step)

    def seeded():
        return handlers.seed(helper, 0)({}, jnp.zeros(()), {})

    def step(params, state, inputs):
        return [
            handlers.scope(helper, name)({}, x, {}) for name, x in zip("ab", state, strict=True)
        ]

    before = seeded()
    model = smcgpu.Model(lambda params: [0.0, 0.0], step)
    result = replicates(model, {"a/y": WALK_DATA["y"], "b/y": WALK_DATA["y"]}, particles=20_000)
    assert_evidence(result.log_evidence, 2 * -5.231598)
    assert seeded() == before


@pytest.mark.parametrize("family", [dist.Normal, dist.Gumbel])
def test_sites_under_the_models_own_vmap_are_independent(family):
    def unit(shift):
        x = numpyro.sample("x", family(0.0, 1.0))
        numpyro.sample("y", family(shift, 1.0))
        return x

    model = memoryless(lambda params, inputs: jax.vmap(unit)(jnp.arange(3.0)).sum())
    result = replicates(model, {"y": [[0.5, np.nan, 1.0]]}, particles=20_000)
    exact = family(jnp.array([0.0, 2.0]), 1.0).log_prob(jnp.array([0.5, 1.0])).sum()
    np.testing.assert_allclose(result.log_evidence, exact, rtol=1e-5)
    assert_mean(result.var, 3 * float(family(0.0, 1.0).variance))


def test_prng_keys_are_fresh_and_may_be_kept_in_the_state():
    def step(params, state, inputs):
        noise = jax.random.normal(numpyro.prng_key()) + jax.random.normal(numpyro.prng_key())
        return {"x": state["x"] + noise, "key": state["key"]}

    model = smcgpu.Model(lambda params: {"x": 0.0, "key": numpyro.prng_key()}, step)
    result = replicates(model, {}, inputs={"n": [0, 0]}, ess_threshold=1)
    assert_mean(result.var["x"], [2, 4])


def test_a_factor_in_init_counts():
    def init(params):
        return walk_step(params, 0.0, {})

    model = smcgpu.Model(handlers.condition(init, {"y": 1.0}), walk_step)
    result = replicates(model, {"y": [2.0, 3.0]}, ess_threshold=1)
    assert_evidence(result.log_evidence, -5.231598)
    np.testing.assert_allclose(result.increments.sum(-1), result.log_evidence, rtol=1e-6)


def test_covariates_and_the_row_index_from_pandas():
    def body(params, inputs):
        numpyro.sample(
            "y", dist.Normal(params["by_day"][inputs["day"]] * inputs["dose"] + inputs["t"], 1.0)
        )

    frame = pd.DataFrame(
        {"y": [1.0, 0.0, 5.0], "day": [1, 0, 1], "dose": [0.5, 1.0, 2.0]}, index=list("abc")
    )
    params = {"by_day": pd.Series([-1.0, 2.0])}
    result = smcgpu.filter(
        KEY, memoryless(body), frame[["y"]], params, inputs=frame[["day", "dose"]]
    )
    np.testing.assert_allclose(
        result.increments, stats.norm([1, 0, 6]).logpdf(frame["y"]), rtol=1e-6
    )


def test_params_may_hold_anything():
    def body(params, inputs):
        mean = params["link"](jnp.ones(params["size"]).sum()) if params["on"] else 0.0
        numpyro.sample(params["site"], dist.Normal(mean, params["nested"]["sd"]))

    for size in (2, 3):
        params = {"link": jnp.square, "size": size, "on": True, "site": "y", "nested": {"sd": 2}}
        result = smcgpu.filter(KEY, memoryless(body), {"y": [1.0]}, params)
        np.testing.assert_allclose(result.log_evidence, stats.norm(size**2, 2).logpdf(1), rtol=1e-6)


def hierarchy():
    centre = numpyro.sample("centre", dist.Normal(0.0, 1.0))
    return {"twice": 2 * numpyro.sample("theta", dist.Normal(centre, 1.0)), "kind": "plain"}


def reading(params, inputs):
    x = numpyro.sample("x", dist.Normal(params["twice"] / 2, 1.0))
    numpyro.sample("y", dist.Normal(x, 1.0))


def test_a_fixed_site_is_seen_by_its_children_and_adds_no_density():
    result = replicates(
        memoryless(reading, hierarchy), {"y": [2.0]}, {"centre": 0}, particles=20_000
    )
    assert set(result.draws) == {"theta"}
    assert_evidence(result.log_evidence, -2.134911)
    assert_mean(result.draws["theta"].mean(-1), 2 / 3)
    assert_mean(result.draws["theta"].var(-1), 2 / 3)
