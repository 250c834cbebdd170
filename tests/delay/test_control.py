import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import sample
from scipy import stats

import smcgpu
from smcgpu.models import mixed, nile
from tests.support import (
    KEY,
    NILE,
    WALK,
    WALK_DATA,
    assert_evidence,
    assert_mean,
    drawn_sites,
    replicates,
)


def walk(use=lambda x: x, **infer):
    def step(params, x, inputs):
        x = sample("x", dist.Normal(x, 1.0), infer=infer)
        sample("y", dist.Normal(use(x), 1.0))
        return x

    return smcgpu.Model(WALK.init, step)


@pytest.mark.parametrize(
    ("model", "reason"),
    [(walk(delay=False), '"delay": False'), (walk(smcgpu.value), "smcgpu.value at")],
)
def test_a_draw_can_be_forced(model, reason):
    assert reason in smcgpu.explain(model, WALK_DATA).reasons["x"]
    assert_evidence(replicates(model, WALK_DATA, delay=True).log_evidence, -5.231598)


def test_a_demand_to_stay_exact_fails_with_the_reason():
    assert drawn_sites(walk(delay=True), WALK_DATA) == {}
    with pytest.raises(smcgpu.ModelError, match=r"'x'.*delay=True.*tanh at .*test_control.py:\d+"):
        smcgpu.filter(KEY, walk(jnp.tanh, delay=True), WALK_DATA)
    assert drawn_sites(walk(jnp.tanh, delay=True), WALK_DATA, delay=False) == {"x": "sampled"}


def test_the_plan_prints_each_site_and_the_memory():
    printed = str(smcgpu.explain(mixed.model, {"y_n": [0.0], "y_l": [0.0]}))
    assert "  z        marginalised\n" in printed
    assert "sampled              abs at " in printed
    assert "Each particle keeps 20 bytes, and all share 36." in printed


def test_log_density_of_parameters_and_data():
    found = smcgpu.log_density(nile.plain, NILE | {"sd_level": 38.0}, {"sd_flow": 123.0})
    np.testing.assert_allclose(
        found, -639.263174 + stats.lognorm(1, scale=np.exp(3.5)).logpdf(38), rtol=1e-6
    )
    with pytest.raises(smcgpu.ModelError, match=r"no closed form.*'sd_flow'"):
        smcgpu.log_density(nile.plain, NILE | {"sd_level": 38.0})


@pytest.mark.parametrize("delay", [True, False])
def test_log_density_is_differentiable_in_the_values(delay):
    x = np.array([0.5, 1.0, 3.0])
    value, slope = jax.jit(
        jax.value_and_grad(lambda x: smcgpu.log_density(WALK, WALK_DATA | {"x": x}, delay=delay))
    )(x)
    moves = np.diff(x, prepend=0)
    np.testing.assert_allclose(
        value, stats.norm.logpdf([*moves, *(WALK_DATA["y"] - x)]).sum(), rtol=1e-6
    )
    np.testing.assert_allclose(slope, np.diff(moves, append=0) + WALK_DATA["y"] - x, atol=1e-6)


def test_a_predictive_density_is_given_the_sites_before_it_and_conditions_nothing():
    def step(params, x, inputs):
        x = sample("x", dist.Normal(x, 1.0))
        numpyro.deterministic(
            "before", smcgpu.predictive(dist.Normal(x, 1.0), jnp.array([0.0, 2.0]))
        )
        sample("y", dist.Normal(x, 1.0))
        numpyro.deterministic(
            "pair",
            smcgpu.predictive(dist.MultivariateNormal(jnp.full(2, x), jnp.eye(2)), jnp.ones(2)),
        )
        numpyro.deterministic(
            "count", smcgpu.predictive(dist.Binomial(5, params["p"]), jnp.arange(6))
        )
        return x

    result = smcgpu.filter(
        KEY,
        smcgpu.Model(WALK.init, step, lambda: {"p": sample("p", dist.Beta(2.0, 3.0))}),
        WALK_DATA,
    )
    np.testing.assert_allclose(result.log_evidence, -5.231598, rtol=1e-6)
    np.testing.assert_allclose(
        result.site_mean["before"][1], stats.norm(0.5, 2.5**0.5).logpdf([0, 2]), rtol=1e-5
    )
    np.testing.assert_allclose(
        result.site_mean["pair"][0],
        stats.multivariate_normal([0.5, 0.5], np.eye(2) + 0.5).logpdf([1, 1]),
        rtol=1e-5,
    )
    np.testing.assert_allclose(
        result.site_mean["count"][2], stats.betabinom(5, 2, 3).logpmf(range(6)), rtol=1e-5
    )
    np.testing.assert_allclose(
        smcgpu.predictive(dist.Normal(), 1.0), stats.norm.logpdf(1), rtol=1e-6
    )


def test_gradients_pass_through_enumeration_and_conjugate_draws():
    def step(params, total, inputs):
        total += sample("k", dist.Binomial(jnp.array([2, 1]), params["p"])).sum() + sample(
            "extra", dist.Bernoulli(params["q"])
        )
        sample("y", dist.Normal(total, 1.0))
        return total

    def init(params):
        return 0

    def exact(q):
        k, extra = np.indices((4, 2))
        return np.log(
            (
                stats.betabinom.pmf(k, 3, 5 * q, 1)
                * stats.bernoulli.pmf(extra, q)
                * stats.norm.pdf(3, k + extra)
            ).sum()
        )

    def log_evidence(q, key):
        model = smcgpu.Model(init, step, lambda: {"p": sample("p", dist.Beta(5 * q, 1.0))})
        return smcgpu.filter(
            key, model, {"y": [3.0, np.nan]}, {"q": q}, particles=20_000, ess_threshold=1
        ).log_evidence

    slopes = jax.jit(jax.vmap(jax.grad(log_evidence), (None, 0)))(0.3, jax.random.split(KEY, 40))
    assert_mean(slopes, (exact(0.3 + 1e-6) - exact(0.3 - 1e-6)) / 2e-6)


# Each gives a new scalar s, from a site's name, the parameters, a vector x and the old s.
STATEMENTS = [
    lambda n, p, x, s: sample(n, dist.Normal(jnp.tanh(s) + x[0], 0.5)),
    lambda n, p, x, s: p["gain"] * s,
    lambda n, p, x, s: jnp.where(sample(n, dist.Bernoulli(p["chance"])), s, x[1]),
    lambda n, p, x, s: s + 0.2 * sample(n, dist.Poisson(2 * p["rate"])),
    lambda n, p, x, s: sample(n, dist.Normal(s, jax.lax.rsqrt(p["rate"]))),
    lambda n, p, x, s: x[sample(n, dist.Categorical(p["shares"]))] + 0.5 * s,
    lambda n, p, x, s: jnp.sin(x.sum()) + s,
    lambda n, p, x, s: sample(n, dist.Gumbel(0.5 * s, p["chance"])),
    lambda n, p, x, s: 0.3 * x[0] * x[1] + s,
    lambda n, p, x, s: sample(n, dist.Normal(s, 1.0), obs=0.5) + 0.5 * s,
]


@pytest.mark.parametrize("seed", range(len(STATEMENTS)))
def test_random_mixed_programs_agree_with_delay_on_and_off(seed):
    rng = np.random.default_rng(seed)
    chosen = [
        STATEMENTS[i] for i in rng.permutation([seed, *rng.integers(len(STATEMENTS), size=2)])
    ]

    def prior():
        return {
            "gain": sample("gain", dist.Normal(0.5, 0.2)),
            "chance": sample("chance", dist.Beta(3.0, 2.0)),
            "rate": sample("rate", dist.Gamma(8.0, 4.0)),
            "shares": sample("shares", dist.Dirichlet(jnp.ones(2))),
        }

    def step(params, state, inputs):
        x, s = sample("x", dist.Normal(0.7 * state["x"][::-1], 0.6)), state["s"]
        for number, statement in enumerate(chosen):
            s = statement(f"site{number}", params, x, s)
        sample("y", dist.Normal(s + x[1], 1.0))
        return {"x": x, "s": s}

    model = smcgpu.Model(
        lambda params: {"x": sample("x", dist.Normal(jnp.zeros(2), 1.0)), "s": 0.3}, step, prior
    )
    data = {"y": [0.5, np.nan, 1.5, -0.5]}
    on, off = (replicates(model, data, delay=delay, particles=10_000) for delay in (True, False))
    assert "marginalised" in smcgpu.explain(model, data).sites.values()

    def statistics(result):
        last = [jnp.reshape(x[:, -1], (40, -1)) for x in jax.tree.leaves((result.mean, result.var))]
        unknowns = [x.mean(1).reshape(40, -1) for x in result.draws.values()]
        evidence = jnp.exp(result.log_evidence - off.log_evidence.mean())
        return np.concatenate([evidence[:, None], *last, *unknowns], axis=1)

    assert_mean(statistics(on) - np.roll(statistics(off), 1, axis=0), 0.0)


@pytest.mark.parametrize(("count", "kept"), [(12, True), (13, False)])
def test_a_block_that_would_be_drawn_in_many_pieces_is_drawn_at_once(count, kept):
    def step(params, state, inputs):
        state = [numpyro.sample(f"x{n}", dist.Normal(jnp.sin(x))) for n, x in enumerate(state)]
        numpyro.sample("y", dist.Normal(sum(state)))
        return state

    plan = smcgpu.explain(smcgpu.Model(lambda params: [0.0] * count, step), {"y": [0.0]})
    assert ("pieces" in plan.reasons["x0"]) != kept
