import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import smcgpu
from tests.support import KEY, WALK, assert_evidence, assert_mean, memoryless, observing, replicates

NAN = np.nan


def test_walk_with_a_gap():
    result = replicates(WALK, {"y": [1.0, NAN, 3.0]}, particles=20_000)
    assert_evidence(result.log_evidence, -3.953689)
    assert_mean(result.mean[:, -1], 2.285714)


@pytest.mark.parametrize(
    "data",
    [
        {"y": [1, None, 3]},
        {"y": jnp.array([1.0, NAN, 3.0])},
        {"y": np.ma.masked_array([1, 99, 3], [False, True, False])},
        {"y": pd.Series([1, pd.NA, 3], dtype="Int64")},
        pd.DataFrame({"y": [1.0, pd.NA, 3.0]}, index=[1990, 1991, 1992]),
    ],
)
def test_every_spelling_of_a_gap_gives_the_same_run(data):
    plain = smcgpu.filter(KEY, WALK, {"y": np.array([1.0, NAN, 3.0])})
    assert smcgpu.filter(KEY, WALK, data).log_evidence == plain.log_evidence


def sensors(spelling):
    def body(params, inputs):
        x = numpyro.sample("x", dist.Normal(0.0, params["sd"]))
        if spelling == "plate":
            with numpyro.plate("sensors", 2):
                numpyro.sample("y", dist.Normal(x, 1.0))
        elif spelling == "event":
            numpyro.sample("y", dist.Normal(x, 1.0).expand([2]).to_event(1))
        elif spelling == "joint":
            numpyro.sample("y", dist.MultivariateNormal(x * jnp.ones(2), jnp.eye(2)))
        else:
            numpyro.sample("y", dist.Normal(x, 1.0), obs=inputs["y"])
        return x

    return memoryless(body)


@pytest.mark.parametrize("spelling", ["plate", "event", "joint", "obs"])
def test_one_of_two_sensors_is_missing(spelling):
    model, readings = sensors(spelling), {"y": np.array([[1.0, NAN]])}
    data, inputs = ({}, readings) if spelling == "obs" else (readings, None)

    def run(key, sd, data):
        result = smcgpu.filter(
            key, model, data, {"sd": sd}, inputs=inputs, particles=20_000, delay=False
        )
        return result.log_evidence, result

    runs = jax.jit(jax.vmap(jax.grad(run, 1, has_aux=True), (0, None, None)))
    slopes, result = runs(jax.random.split(KEY, 40), 1.0, data)
    assert_evidence(result.log_evidence, -1.515512)
    assert_mean(result.mean, 0.5)
    assert_mean(result.var, 0.5)
    assert_mean(slopes, -0.25)


@pytest.mark.parametrize("traced", [False, True])
def test_a_missing_value_that_the_model_reads_is_drawn(traced):
    model = smcgpu.Model(
        lambda p: 0.0, lambda p, y, inputs: numpyro.sample("y", dist.Normal(y, 1.0))
    )

    def run(key, data):
        return smcgpu.filter(key, model, data, particles=20_000, delay=False)

    runs = jax.vmap(run, (0, None))
    result = (jax.jit(runs) if traced else runs)(
        jax.random.split(KEY, 40), {"y": np.array([1, NAN, 3])}
    )
    assert_evidence(result.log_evidence, stats.norm.logpdf(1) + stats.norm(1, 2**0.5).logpdf(3))
    assert_mean(result.var, [0, 1, 0])


@pytest.mark.parametrize(
    ("family", "y", "evidence", "mean", "var"),
    [
        (
            lambda: dist.MultivariateNormal(jnp.zeros(2), jnp.array([[1.0, 0.6], [0.6, 2.0]])),
            [1.0, NAN],
            stats.norm.logpdf(1),
            [1, 0.6],
            [0, 1.64],
        ),
        (
            lambda: dist.Multinomial(10, jnp.array([0.2, 0.2, 0.6])),
            [NAN, 2, NAN],
            stats.binom.logpmf(2, 10, 0.2),
            [2, 2, 6],
            [1.5, 0, 1.5],
        ),
        (
            lambda: dist.Dirichlet(jnp.array([1.0, 2.0, 3.0])),
            [NAN, 0.2, NAN],
            stats.beta(2, 4).logpdf(0.2),
            [0.2, 0.2, 0.6],
            [0.024, 0, 0.024],
        ),
    ],
)
def test_a_partly_missing_vector_is_scored_by_its_marginal_and_completed(
    family, y, evidence, mean, var
):
    model = smcgpu.Model(lambda p: jnp.zeros(len(y)), lambda p, s, i: numpyro.sample("y", family()))
    result = replicates(model, {"y": [y]}, particles=20_000)
    np.testing.assert_allclose(result.log_evidence, evidence, atol=1e-5)
    assert_mean(result.mean[:, 0], mean)
    assert_mean(result.var[:, 0], var)


def test_a_partly_missing_vector_with_no_marginal_is_refused():
    model = observing(lambda params: dist.DirichletMultinomial(jnp.ones(2), 3))
    partial, whole = {"y": np.array([[1, 2], [1, NAN]])}, {"y": np.array([[1, 2], [NAN, NAN]])}
    np.testing.assert_allclose(
        smcgpu.filter(KEY, model, whole).log_evidence, np.log(1 / 4), rtol=1e-5
    )
    with pytest.raises(smcgpu.ModelError, match=r"partly missing at row 1.*no marginal"):
        smcgpu.filter(KEY, model, partial)
    with pytest.raises(smcgpu.InferenceError, match=r"row 1.*'y'.*partly missing"):
        jax.jit(lambda data: smcgpu.filter(KEY, model, data))(partial).check()


def test_parameters_may_be_missing_where_the_value_is():
    def body(params, inputs):
        numpyro.sample("y", dist.Binomial(inputs["tested"], 0.5))

    result = smcgpu.filter(KEY, memoryless(body), {"y": [NAN, 2]}, inputs={"tested": [NAN, 4]})
    np.testing.assert_allclose(result.log_evidence, np.log(6 / 16), rtol=1e-5)


def test_counts_beyond_float32_are_kept_whole_beside_a_gap():
    model = observing(lambda params: dist.Binomial(10**8 + 1, 1.0))
    assert smcgpu.filter(KEY, model, {"y": [10**8 + 1, NAN]}).log_evidence == 0
    with pytest.raises(smcgpu.InferenceError, match="no particle survives"):
        smcgpu.filter(KEY, model, {"y": [10**8, NAN]})
