import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import smcgpu
from smcgpu.models import nile
from tests.support import KEY, WALK, assert_distributed, assert_mean, memoryless


def test_the_walk_has_its_joint_distribution():
    run = smcgpu.simulate(KEY, WALK, steps=3, draws=50_000)
    y = np.asarray(run.sites["y"])
    np.testing.assert_array_equal(run.states, run.sites["x"])
    assert_mean(y[:, :, None] * y[:, None], np.minimum.outer([1, 2, 3], [1, 2, 3]) + np.eye(3))


def test_each_draw_has_its_own_unknowns():
    run = smcgpu.simulate(KEY, nile.plain, {"sd_level": 10.0}, steps=2, draws=50_000)
    assert set(run.draws) == {"sd_flow"}
    assert_distributed(np.log(run.draws["sd_flow"]), stats.norm(4.5, 1))
    errors = (run.sites["flow"] - run.states["level"]) / run.draws["sd_flow"][:, None]
    assert_distributed(errors, stats.norm())


def test_more_draws_or_steps_change_none_of_the_earlier_ones():
    few, many = (smcgpu.simulate(KEY, WALK, steps=n, draws=n).sites["y"] for n in (3, 40))
    np.testing.assert_allclose(few, many[:3, :3], atol=1e-6)


def test_inputs_are_read_and_factors_ignored():
    def body(params, inputs):
        numpyro.factor("never", -jnp.inf)
        numpyro.sample("given", dist.Poisson(1.0), obs=-1)
        numpyro.deterministic("dosed", inputs["dose"] * inputs["t"])

    run = smcgpu.simulate(KEY, memoryless(body), steps=3, inputs={"dose": [5, 6, 7]}, draws=2)
    assert jax.tree.map(lambda x: x.tolist(), run.sites) == {
        "dosed": [[0, 6, 14]] * 2,
        "given": [[-1] * 3] * 2,
    }
    with pytest.raises(smcgpu.ModelError, match=r"steps has 4, inputs\['dose'\] has 3"):
        smcgpu.simulate(KEY, memoryless(body), steps=4, inputs={"dose": [5, 6, 7]})


def test_a_simulation_is_differentiable():
    def last(sd):
        return smcgpu.simulate(KEY, WALK, {"sd": sd}, steps=5).states[0, -1]

    np.testing.assert_allclose(jax.jit(jax.grad(last))(2.0), last(1.0), rtol=1e-5)
