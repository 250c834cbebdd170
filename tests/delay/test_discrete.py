import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import sample
from scipy import stats

import smcgpu
from smcgpu.models import influenza, nile
from tests.support import (
    KEY,
    NILE,
    WALK_DATA,
    assert_evidence,
    assert_mean,
    drawn_sites,
    memoryless,
    replicates,
)


def chain_step(params, z, inputs):
    z = sample("z", dist.Categorical(params["moves"][z]))
    sample("y", dist.Normal(params["means"][z], 1.0))
    numpyro.deterministic("first", z == 0)
    return z


CHAIN = smcgpu.Model(lambda params: sample("start", dist.Categorical(params["start"])), chain_step)


def forward(y, start, moves, means):
    mass, total = start, 0.0
    for value in y:
        mass = mass @ moves * (1 if np.isnan(value) else stats.norm.pdf(value, means))
        total, mass = total + np.log(mass.sum()), mass / mass.sum()
    return total, mass


@pytest.mark.parametrize("states", [2, 3, 20])
def test_a_finite_chain_is_exact(states):
    rng = np.random.default_rng(states)
    moves = np.triu(rng.uniform(size=(states, states)), -1)
    params = {
        "start": np.eye(states)[1],
        "moves": moves / moves.sum(1, keepdims=True),
        "means": rng.normal(size=states),
    }
    y = np.where(np.arange(30) == 3, np.nan, rng.normal(size=30))
    assert drawn_sites(CHAIN, {"y": y}, params) == {}
    evidence, mass = forward(y, **params)
    result = smcgpu.filter(KEY, CHAIN, {"y": y}, params, particles=20_000)
    np.testing.assert_allclose(result.log_evidence, evidence, rtol=1e-6)
    np.testing.assert_allclose(result.mean[-1], mass @ np.arange(states), rtol=1e-5)
    np.testing.assert_allclose(result.site_mean["first"][-1], mass[0], rtol=1e-4)
    assert_mean(result.particles, mass @ np.arange(states))

    slope = jax.grad(lambda means: smcgpu.log_density(CHAIN, {"y": y}, params | {"means": means}))(
        params["means"]
    )
    nudged = forward(y, **params | {"means": params["means"] + 1e-6})[0]
    np.testing.assert_allclose(slope.sum(), (nudged - evidence) / 1e-6, rtol=1e-3)


def test_two_chains_and_a_lag_share_one_table():
    def step(params, state, inputs):
        a = sample("a", dist.Bernoulli(0.2 + 0.3 * state["a"] + 0.4 * state["before"]))
        b = sample("b", dist.Binomial(2, 0.3 + 0.2 * state["b"]))
        sample("y", dist.Normal(a + b, 1.0))
        return {"a": a, "before": state["a"], "b": b}

    total = 0.0
    for a, b in itertools.product(
        itertools.product(range(2), repeat=3), itertools.product(range(3), repeat=3)
    ):
        a, b = np.array([0, 1, *a]), np.array([0, *b])
        path = stats.bernoulli.pmf(a[2:], 0.2 + 0.3 * a[1:-1] + 0.4 * a[:-2]) * stats.binom.pmf(
            b[1:], 2, 0.3 + 0.2 * b[:-1]
        )
        total += (path * stats.norm.pdf(WALK_DATA["y"], a[2:] + b[1:])).prod()
    model = smcgpu.Model(lambda params: {"a": 1, "before": 0, "b": 0}, step)
    np.testing.assert_allclose(smcgpu.log_density(model, WALK_DATA), np.log(total), rtol=1e-6)


def test_a_state_that_was_all_but_ruled_out_can_come_back():
    def step(params, z, inputs):
        sample("y", dist.Normal(30.0 * z, 1.0))
        return z

    model = smcgpu.Model(lambda params: sample("z", dist.Bernoulli(0.5)), step)
    result = smcgpu.filter(KEY, model, {"y": [0.0, 30.0, 30.0]})
    np.testing.assert_allclose(result.mean, [0, 0.5, 1], atol=1e-4)


def test_a_switch_that_a_gaussian_depends_on_is_enumerated_and_drawn():
    params = {"p_jump": 0.02, "sd_jump": 250, "sd_level": 10, "sd_flow": 125}
    assert drawn_sites(nile.jumps, NILE, params) == {"jump": "sampled"}
    on, off = (replicates(nile.jumps, NILE, params, delay=delay) for delay in (True, False))
    assert_evidence(on.log_evidence, -637.4154, 5e-5)
    assert_mean(on.mean["level"][:, -1], 844.65, 5e-3)
    assert on.log_evidence.std() < off.log_evidence.std() / 2


def test_a_zero_weight_is_no_error():
    def body(params, inputs):
        n = jnp.where(sample("many", dist.Bernoulli(0.5)), 10, 3)
        sample("y", dist.Binomial(n, 0.5))
        return n

    result = smcgpu.filter(KEY, memoryless(body), {"y": [5]})
    np.testing.assert_allclose([result.log_evidence, result.mean[0]], [-2.095190, 10], rtol=1e-6)


def thinned(most):
    def body(params, inputs):
        sample(
            "y",
            dist.Binomial(
                sample("n", dist.Poisson(4.0), infer={"enumerate": True, "max": most}), 0.5
            ),
        )

    return memoryless(body)


def test_a_count_is_enumerated_up_to_a_stated_bound():
    np.testing.assert_allclose(
        smcgpu.log_density(thinned(30), WALK_DATA),
        stats.poisson.logpmf([1, 2, 3], 2).sum(),
        rtol=1e-6,
    )
    with pytest.raises(smcgpu.InferenceError, match=r"row 0.*'n'.*exceed its bound"):
        smcgpu.filter(KEY, thinned(5), WALK_DATA)
    with pytest.raises(smcgpu.ModelError, match=r"'n'.*cannot be enumerated"):
        smcgpu.filter(KEY, thinned(None), WALK_DATA)


def total_of(combine, **infer):
    def body(params, inputs):
        a = sample("a", dist.Binomial(params["n"], 0.3), infer=infer)
        sample("y", dist.Delta(combine(a, sample("b", dist.Poisson(20.0)))))

    return memoryless(body)


@pytest.mark.parametrize(("combine", "y"), [(lambda a, b: a + b, 33), (lambda a, b: 2 + b - a, 7)])
def test_an_observed_sum_or_difference_is_enumerated(combine, y):
    a, b = np.indices((41, 200))
    exact = (stats.binom.pmf(a, 40, 0.3) * stats.poisson.pmf(b, 20))[combine(a, b) == y].sum()
    np.testing.assert_allclose(
        smcgpu.log_density(total_of(combine), {"y": [y]}, {"n": 40}), np.log(exact), rtol=1e-5
    )
    gappy = replicates(total_of(combine), {"y": [np.nan, y]}, {"n": 40}, delay=True)
    assert_evidence(gappy.log_evidence, np.log(exact))


def test_a_difference_of_counts_beyond_the_bound_is_an_error():
    with pytest.raises(smcgpu.InferenceError, match=r"'a'.*exceed its bound"):
        smcgpu.filter(KEY, total_of(lambda a, b: b - a, max=50), {"y": [-60]}, {"n": 300})


def test_each_unit_of_a_plate_keeps_its_own_table():
    def step(params, kinds, inputs):
        sick = kinds[inputs["who"]] == 2
        sample("y", dist.Normal(jnp.where(sick, 2.0, 0.0), 1.0 + 0.5 * sick))
        return kinds

    rng, prior = np.random.default_rng(0), np.array([0.5, 0.3, 0.2])
    who, y = rng.integers(4, size=(5, 3)), rng.normal(1, 1, (5, 3))
    model = smcgpu.Model(lambda params: sample("kinds", dist.Categorical(prior).expand([4])), step)
    result = smcgpu.filter(KEY, model, {"y": y}, inputs={"who": who}, particles=20_000)
    joint = prior * [
        stats.norm([0, 0, 2], [1, 1, 1.5]).pdf(y[who == i][:, None]).prod(0) for i in range(4)
    ]
    np.testing.assert_allclose(result.log_evidence, np.log(joint.sum(1)).sum(), rtol=1e-5)
    np.testing.assert_allclose(result.mean[-1], joint @ np.arange(3) / joint.sum(1), rtol=1e-4)
    assert_mean(result.particles, joint @ np.arange(3) / joint.sum(1))


def test_a_plate_of_indicators_is_summed_out_and_drawn_only_afterwards():
    def body(params, inputs):
        with numpyro.plate("sensors", 40):
            broken = sample("broken", dist.Bernoulli(params["p"]))
            sample("y", dist.Normal(0.0, jnp.where(broken, 5.0, 1.0)))
        return broken.sum()

    y = np.random.default_rng(0).normal(0, 2, (1, 40))
    broken, sound = 0.1 * stats.norm(0, 5).pdf(y), 0.9 * stats.norm.pdf(y)
    result = replicates(memoryless(body), {"y": y}, {"p": 0.1}, delay=True, particles=500)
    np.testing.assert_allclose(result.log_evidence, np.log(broken + sound).sum(), rtol=1e-5)
    assert_mean(result.mean, (broken / (broken + sound)).sum())


@pytest.mark.parametrize("conjugate", [False, True])
def test_a_switch_is_drawn_when_it_informs_a_later_draw(conjugate):
    def body(params, inputs):
        x = sample("x", dist.Gamma(2.0, 1.0) if conjugate else dist.Normal(2.0, 1.0))
        factor = 1.0 + 3 * sample("switch", dist.Bernoulli(0.5))
        sample("y", dist.Poisson(x * factor) if conjugate else dist.Normal(x * factor, 1.0))
        return smcgpu.value(x)

    grid = np.linspace(-6, 25, 31_001)[:, None]
    prior = stats.gamma(2).pdf(grid) if conjugate else stats.norm(2).pdf(grid)
    likelihood = (
        stats.poisson.pmf(5, abs(grid) * [1, 4]) if conjugate else stats.norm.pdf(5, grid * [1, 4])
    )
    result = replicates(memoryless(body), {"y": [5]}, delay=True)
    assert_mean(result.mean, np.average(grid[:, 0], weights=(prior * likelihood).sum(1)))


def test_counts_that_may_be_negative_are_drawn_and_not_enumerated():
    def body(params, inputs):
        shift = sample("shift", dist.DiscreteUniform(-2, 2), infer=dict(params["infer"]))
        sample("y", dist.Delta(shift + sample("count", dist.Poisson(3.0))))

    result = replicates(memoryless(body), {"y": [1]}, {"infer": frozenset()}, delay=True)
    assert_evidence(result.log_evidence, np.log(stats.poisson.cdf(3, 3) / 5))
    with pytest.raises(smcgpu.ModelError, match="cannot be enumerated"):
        smcgpu.explain(
            memoryless(body),
            {"y": [1]},
            {"infer": frozenset({"enumerate": True, "max": 2}.items())},
        )


def test_an_enumeration_too_large_for_memory_is_refused():
    with pytest.raises(smcgpu.ModelError, match=r"320 branches.*at most 419,430 particles"):
        smcgpu.filter(KEY, influenza.model, {"in_bed": influenza.IN_BED}, particles=10**7)
