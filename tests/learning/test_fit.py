"""Maximum likelihood."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from numpyro.distributions import constraints

import smcgpu
from smcgpu import ConvergenceWarning, ModelError
from smcgpu.models import nile
from tests.support import KEY, NILE, WALK, memoryless

FAR = {"sd_level": 10.0, "sd_flow": 300.0}
BEST = -639.263165


def test_the_niles_exact_maximum_from_several_starts():
    result = smcgpu.fit(KEY, nile.plain, NILE, start=[FAR, {"sd_level": 200, "sd_flow": 30}])
    assert (result.algorithm, result.standard_error) == ("lbfgs", 0)
    np.testing.assert_allclose(result.end_evidences, BEST, rtol=3e-7)
    np.testing.assert_allclose(result.ends["sd_level"], 38.058, atol=0.01)
    np.testing.assert_allclose(result.ends["sd_flow"], 122.994, atol=0.01)
    paths = smcgpu.smooth(KEY, nile.plain, NILE, result)
    np.testing.assert_array_equal(
        paths.mean["level"], smcgpu.smooth(KEY, nile.plain, NILE, result.params).mean["level"]
    )


@pytest.mark.parametrize("delay", [True, False])
@pytest.mark.parametrize("algorithm", ["if2", "gradient"])
def test_a_noisy_search_ends_near_the_maximum(algorithm, delay):
    result = smcgpu.fit(KEY, nile.plain, NILE, start=FAR, algorithm=algorithm, delay=delay)
    exact = smcgpu.log_density(nile.plain, NILE, result.params)
    assert exact > BEST - 0.05  # a third of a standard error from the maximum
    assert abs(result.log_evidence - exact) < 6 * result.standard_error + 2e-4


def test_a_gradient_goes_through_a_discrete_draw():
    def body(params, inputs):
        flag = numpyro.sample("flag", dist.Bernoulli(params["chance"]))
        numpyro.sample("y", dist.Bernoulli(0.1 + 0.8 * flag))

    result = smcgpu.fit(
        KEY,
        memoryless(body),
        {"y": [1, 1, 1, 0] * 5},
        start={"chance": 0.3},
        constraints={"chance": constraints.unit_interval},
        optimiser=optax.sgd(0.1),
        delay=False,
    )
    assert abs(result.params["chance"] - 0.65 / 0.8) < 0.01  # a tenth of its standard error


def test_a_support_may_depend_on_another_parameter():
    def prior():
        top = numpyro.sample("top", dist.Exponential())
        return {"top": top, "under": numpyro.sample("under", dist.Uniform(0.0, top))}

    def body(params, inputs):
        numpyro.sample("a", dist.Normal(params["top"]))
        numpyro.sample("b", dist.Normal(params["under"]))

    start = {"top": 1.0, "under": 0.5}
    result = smcgpu.fit(KEY, memoryless(body, prior), {"a": [5.0], "b": [3.0]}, start=start)
    np.testing.assert_allclose(jax.tree.leaves(result.params), [5.0, 3.0], atol=2e-3)


def test_a_search_cut_short_warns():
    with pytest.warns(ConvergenceWarning, match="still rising"):
        smcgpu.fit(KEY, nile.plain, NILE, start=FAR, optimiser=optax.adam(0.005), iterations=100)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nile.plain, {"start": {"sd_flow": 1.0}}, r"\['sd_level'\] are not in start"),
        (nile.plain, {"start": FAR | {"sd_flow": -1.0}}, "inside its support"),
        (nile.plain, {"start": FAR, "constraints": {"sd_flo": None}}, "Did you mean"),
        (nile.plain, {"start": FAR, "algorithm": "lbfgs", "delay": False}, "exact plan"),
        (WALK, {"start": {"spread": 1.0}}, "never reads"),
    ],
)
def test_a_start_that_does_not_fit_is_refused(model, options, message):
    with pytest.raises(ModelError, match=message):
        smcgpu.fit(KEY, model, {"y": [1.0]} if model is WALK else NILE, **options)
