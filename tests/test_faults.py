"""Every fault is named, and none gives a number or hangs."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import smcgpu
from smcgpu import InferenceError, ModelError, Status
from smcgpu.models import nile
from tests.support import KEY, NILE, WALK, WALK_DATA, memoryless, observing, walk_step


@pytest.mark.parametrize(
    ("make", "y"),
    [
        (lambda params: dist.Binomial(10, 0.3), [2, 3, 11, 4]),
        (lambda params: dist.Exponential(1.0), [2, 3, -1, 4]),
        (lambda params: dist.Poisson(1.0), [2, 3, 1.5, 4]),
        (lambda params: dist.Categorical(jnp.ones(5) / 5), [2, 3, 5, 4]),
        (lambda params: dist.Weibull(3.0, 1.0), [2, 3, -1, 4]),
        (lambda params: dist.DiscreteUniform(0, 9), [2, 3, 1.5, 4]),
    ],
)
def test_an_impossible_value_names_its_row_and_site(make, y):
    model = observing(make)
    with pytest.raises(
        InferenceError, match=r"row 2 \(the 3rd\).*'y'.*no particle survives"
    ) as caught:
        smcgpu.filter(KEY, model, {"y": y})
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.row, error.site) == (2, "y")
    np.testing.assert_allclose(
        error.result.increments[:2], make({}).log_prob(jnp.array([2, 3])), rtol=1e-5
    )
    assert np.isnan(error.result.increments[2:]).all()

    result = jax.jit(lambda y: smcgpu.filter(KEY, model, {"y": y}))(np.array(y))
    assert (result.log_evidence, result.status) == (-np.inf, Status.NO_SURVIVORS)


def late(bad, good, inputs):
    return jnp.where(inputs["t"] == 1, bad, good)


@pytest.mark.parametrize(
    ("statement", "status"),
    [
        (lambda x, i: numpyro.factor("bad", late(jnp.log(x + 2), 0.0, i)), Status.INVALID_WEIGHT),
        (lambda x, i: numpyro.factor("bad", late(jnp.inf, 0.0, i)), Status.INVALID_WEIGHT),
        (
            lambda x, i: numpyro.sample("bad", dist.Normal(0, late(x + 2, 1.0, i))),
            Status.INVALID_PARAMETER,
        ),
        (
            lambda x, i: numpyro.sample("bad", dist.Normal(x, late(-1.0, 1.0, i)), obs=0.0),
            Status.INVALID_PARAMETER,
        ),
        (
            lambda x, i: numpyro.sample("bad", dist.Poisson(late(jnp.inf, 1.0, i))),
            Status.INVALID_PARAMETER,
        ),
        (
            lambda x, i: numpyro.sample("bad", dist.Poisson(late(1e30, 1.0, i))),
            Status.COUNT_OVERFLOW,
        ),
        (
            lambda x, i: numpyro.sample("bad", dist.Binomial(late(-1, 1, i), 0.5)),
            Status.INVALID_PARAMETER,
        ),
        (
            lambda x, i: numpyro.sample("bad", dist.Uniform(late(2.0, 0.0, i), 1.0)),
            Status.INVALID_PARAMETER,
        ),
        (
            lambda x, i: numpyro.sample("bad", dist.Gumbel(x, late(-1.0, 1.0, i))),
            Status.INVALID_PARAMETER,
        ),
        (
            lambda x, i: numpyro.sample("bad", dist.VonMises(0.0, late(jnp.nan, 1.0, i))),
            Status.INVALID_PARAMETER,
        ),
        (
            lambda x, i: numpyro.sample(
                "bad", dist.ZeroInflatedPoisson(0.5, late(jnp.inf, 1.0, i))
            ),
            Status.INVALID_PARAMETER,
        ),
        (
            lambda x, i: numpyro.sample(
                "bad", dist.MultivariateNormal(0.0, jnp.eye(2) - late(1.0, 0.0, i))
            ),
            Status.INVALID_PARAMETER,
        ),
        (
            lambda x, i: numpyro.sample("bad", dist.Normal(), obs=late(jnp.inf, 0.0, i)),
            Status.INFINITE_DATA,
        ),
    ],
)
def test_a_fault_in_any_particle_names_its_row_and_site(statement, status):
    def step(params, x, inputs):
        x = numpyro.sample("x", dist.Normal(x, 1.0))
        statement(x, inputs)
        numpyro.sample("y", dist.Normal(x, 1.0))
        return x

    with pytest.raises(InferenceError, match=r"row 1 .*'bad' \(.*test_faults.py:\d+\)") as caught:
        smcgpu.filter(KEY, smcgpu.Model(WALK.init, step), {"y": [0.0, 0.0, 0.0]})
    assert caught.value.result.status == status
    assert np.isnan(caught.value.result.log_evidence)


def test_a_constant_negative_scale_is_named_on_every_numpyro_version():
    with pytest.raises(InferenceError, match=r"row 0 .*'y'.*Normal needs .*scale"):
        smcgpu.filter(KEY, observing(lambda params: dist.Normal(0.0, -1.0)), WALK_DATA)


def test_a_fault_in_init_and_in_a_simulation():
    model = smcgpu.Model(lambda params: numpyro.sample("first", dist.Gamma(-1.0)), walk_step)
    with pytest.raises(InferenceError, match=r"before the first row.*'first'"):
        smcgpu.filter(KEY, model, WALK_DATA)
    with pytest.raises(InferenceError, match=r"row 0.*'x'"):
        smcgpu.simulate(KEY, WALK, {"sd": -1.0}, steps=3)


@pytest.mark.parametrize("threshold", [0, 1])
def test_the_dead_cause_no_fault(threshold):
    def step(params, x, inputs):
        x = numpyro.sample("x", dist.Normal(x, 1.0))
        numpyro.factor("positive", jnp.where(x > 0, 0.0, -jnp.inf))
        numpyro.sample("y", dist.Poisson(x))
        return jnp.sqrt(x)

    result = smcgpu.filter(KEY, smcgpu.Model(WALK.init, step), WALK_DATA, ess_threshold=threshold)
    assert np.isfinite(result.mean).all()
    assert np.isneginf(result.log_weights).any()


def test_extinction_names_the_site_that_killed_the_last_particle():
    def body(params, inputs):
        heads = numpyro.sample("coin", dist.Bernoulli(0.5))
        numpyro.sample("first", dist.Bernoulli(1.0 * heads), obs=1)
        numpyro.sample("second", dist.Bernoulli(1.0 * heads), obs=0)
        numpyro.sample("y", dist.Normal())

    with pytest.raises(InferenceError, match="'second'"):
        smcgpu.filter(KEY, memoryless(body), WALK_DATA, delay=False)


def test_one_failure_in_a_batch_leaves_the_others_sound():
    batch = jax.vmap(lambda sd: smcgpu.filter(KEY, WALK, WALK_DATA, {"sd": sd}))(
        jnp.array([1.0, -1.0])
    )
    assert batch.status.tolist() == [Status.OK, Status.INVALID_PARAMETER]
    assert np.isfinite(batch.log_evidence).tolist() == [True, False]
    with pytest.raises(InferenceError, match="Run 1 of the batch"):
        batch.check()


def test_a_collapse_warns_with_its_row():
    with pytest.warns(smcgpu.CollapseWarning, match=r"row 1 .*more particles") as caught:
        smcgpu.filter(KEY, WALK, {"y": [0.0, 40.0]}, delay=False)
    assert caught[0].filename == __file__


def test_an_unknown_that_has_degenerated_warns():
    flows = {"flow": np.tile(NILE["flow"], 10)}
    with pytest.warns(smcgpu.CollapseWarning) as caught:
        smcgpu.filter(
            KEY, nile.plain, flows, {"sd_flow": 123.0}, particles=500, delay=False, move=None
        )
    assert "unknown 'sd_level'" in str(caught[-1].message)


FAR = smcgpu.Model(lambda params: 1e9, walk_step)
FAR_DATA = 1e9 + np.array([0.3, 1.0, 2.1, 1.4])


@pytest.mark.parametrize("convert", [np.float32, jnp.asarray])
def test_data_near_1e9_that_was_rounded_to_float32_is_refused(convert):
    with pytest.raises(InferenceError, match="float64"):
        smcgpu.filter(KEY, FAR, {"y": convert(FAR_DATA)})


def test_the_same_data_is_filtered_in_float64():
    far, near = (
        smcgpu.filter(KEY, FAR, {"y": FAR_DATA}),
        smcgpu.filter(KEY, WALK, {"y": FAR_DATA - 1e9}),
    )
    np.testing.assert_allclose(far.log_evidence, near.log_evidence, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": {"Y": [1.0]}}, "no site of step. Did you mean 'y'"),
        ({"particls": 10}, "no option 'particls'. Did you mean 'particles'"),
        ({"resampler": "systemic"}, "Did you mean 'systematic'"),
        ({"missing": ["yy"]}, "not in data"),
        ({"data": {"x": [1.0], "y": [1.0, 2.0]}}, r"data\['x'\] has 1, data\['y'\] has 2"),
        ({"inputs": {"u": [1.0]}}, r"data\['y'\] has 3, inputs\['u'\] has 1"),
        ({"data": {"y": []}}, "no rows"),
        ({"data": {}}, "no rows"),
        ({"data": {"y": 1.0}}, "scalar"),
        ({"data": [1.0, 2.0]}, "dict of arrays"),
        ({"data": {"y": [[1.0], [2.0]]}}, r"shape \(2, 1\).*Expected \(2,\)"),
        ({"data": {"y": [1.0, -np.inf]}}, r"-inf at row 1 .*Expected a finite"),
        ({"data": {"y": ["1", "two"]}}, "array of numbers"),
        ({"inputs": {"t": [1, 2, 3]}}, "reserved"),
        ({"inputs": {"when": pd.date_range("2020", periods=3)}}, "array of numbers"),
        (
            {
                "data": pd.DataFrame(WALK_DATA),
                "inputs": pd.DataFrame({"u": [1, 2, 3]}, index=[0, 2, 1]),
            },
            "indexes .* differ at row 1",
        ),
        ({"particles": 0}, "particles must be"),
        ({"particles": 2.5}, "particles must be"),
        ({"particles": 10**12}, "particles must be"),
        ({"ess_threshold": 500}, "from 0 to 1"),
        ({"quantiles": [5, 95]}, "from 0 to 1"),
        ({"key": 0}, "jax.random.key"),
        ({"model": walk_step}, "smcgpu.Model"),
        ({"params": [1.0]}, "params must be a dict"),
        (
            {"model": nile.plain, "data": NILE, "params": {"sd_levle": 1.0}},
            "Did you mean 'sd_level'",
        ),
        (
            {"model": nile.plain, "data": NILE, "params": {"sd_level": np.ones(2)}},
            r"has shape \(2,\)",
        ),
        ({"model": nile.jumps, "data": NILE}, r"nile.py:\d+, 'p_jump' was not found"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ModelError, match=message):
        smcgpu.filter(**{"key": KEY, "model": WALK, "data": WALK_DATA} | arguments)


def branching(params, x, inputs):
    if walk_step(params, x, inputs) > 0:
        return 1.0
    return 0.0


def twice(params, x, inputs):
    return walk_step(params, walk_step(params, x, inputs), inputs)


def subsampling(params, x, inputs):
    with numpyro.plate("units", 10, subsample_size=2):
        return walk_step(params, x, inputs).sum()


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (branching, rf"test_faults.py:{branching.__code__.co_firstlineno + 1}, .*jnp.where"),
        (twice, r"Duplicate site name 'x', at .*support.py:\d+.*scope"),
        (
            lambda p, x, i: jnp.append(x, walk_step(p, 0.0, i)),
            r"faults.py:\d+.*from \(\) to \(2,\).*init",
        ),
        (lambda p, x, i: {"x": walk_step(p, x, i)}, r"faults.py:\d+.*one layout"),
        (lambda p, x, i: "x", "only arrays"),
        (lambda p, x, i: jax.checkpoint(walk_step)(p, x, i), "no other transformation"),
        (lambda p, x, i: numpyro.deterministic("y", x), "deterministic site"),
        (lambda p, x, i: numpyro.sample("y", dist.Normal(), obs=1.0), "already has obs"),
        (
            lambda p, x, i: numpyro.sample("z", dist.Normal(jnp.ones(3)), obs=jnp.ones((3, 1))),
            "obs has shape",
        ),
        (subsampling, "subsample"),
    ],
)
def test_bad_models_are_refused_with_the_line_and_the_fix(step, message):
    with pytest.raises(ModelError, match=message):
        smcgpu.filter(KEY, smcgpu.Model(WALK.init, step), WALK_DATA)


def test_a_function_with_the_wrong_arguments_is_refused():
    with pytest.raises(ModelError, match=r"step\(params, state, inputs\)"):
        smcgpu.Model(WALK.init, lambda params, state: state)


def test_a_value_for_what_prior_derives_is_refused():
    model = smcgpu.Model(
        WALK.init, walk_step, lambda: {"sd": jnp.exp(numpyro.sample("log_sd", dist.Normal()))}
    )
    with pytest.raises(ModelError, match=r"prior also returns.*log_sd"):
        smcgpu.filter(KEY, model, WALK_DATA, {"sd": 1.0})
