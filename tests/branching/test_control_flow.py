"""Sites inside branches and loops."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import lax
from numpyro.contrib import control_flow
from scipy import special, stats

import smcgpu
from smcgpu import InferenceError, ModelError
from smcgpu.models import birth_death
from tests.support import (
    KEY,
    assert_distributed,
    assert_evidence,
    assert_mean,
    drawn_sites,
    memoryless,
    replicates,
)

both_ways = pytest.mark.parametrize("delay", [True, False], ids=["delayed", "drawn"])


def by_cond(flag, yes, no):
    return lax.cond(flag, yes, no)


def by_switch(flag, yes, no):
    return lax.switch(flag, [no, yes])


def by_numpyro(flag, yes, no):
    return control_flow.cond(flag, lambda _: yes(), lambda _: no(), None)


@both_ways
@pytest.mark.parametrize("choose", [by_cond, by_switch, by_numpyro])
def test_branches_may_hold_different_variables(choose, delay):
    def body(params, inputs):
        def wide():
            numpyro.sample("y", dist.Normal(numpyro.sample("centre", dist.Normal(1.0, 2.0)), 1.0))

        def counted():
            numpyro.sample("y", dist.Normal(0.0, 0.5))
            numpyro.sample("count", dist.Poisson(numpyro.sample("rate", dist.Gamma(2.0, 1.0))))

        flag = numpyro.sample("flag", dist.Bernoulli(0.3))
        choose(flag, wide, counted)
        return flag

    odds = [
        0.3 * stats.norm.pdf(0.5, 1, 5**0.5),
        0.7 * stats.norm.pdf(0.5, 0, 0.5) * stats.nbinom.pmf(3, 2, 0.5),
    ]
    runs = replicates(memoryless(body), {"y": [0.5], "count": [3]}, delay=delay)
    assert_evidence(runs.log_evidence, np.log(sum(odds)))
    assert_mean(runs.mean[:, 0], odds[0] / sum(odds))


def test_a_gaussian_stays_exact_through_a_cond_on_an_input():
    def step(params, x, inputs):
        x = lax.cond(
            inputs["leap"],
            lambda: numpyro.sample("leap to", dist.Normal(0.5 * x, 3.0)),
            lambda: numpyro.sample("creep to", dist.Normal(x, 1.0)),
        )
        numpyro.sample("y", dist.Normal(x, 1.0))
        return x

    model, inputs = smcgpu.Model(lambda params: 0.0, step), {"leap": np.array([False, True])}
    assert smcgpu.explain(model, {"y": [1.0, 2.0]}, inputs=inputs).exact
    result = smcgpu.filter(KEY, model, {"y": [1.0, 2.0]}, inputs=inputs, particles=1)
    exact = stats.multivariate_normal([0, 0], [[2, 0.5], [0.5, 10.25]]).logpdf([1, 2])
    np.testing.assert_allclose(result.log_evidence, exact, rtol=1e-6)


@both_ways
def test_a_branch_that_is_not_taken_has_no_faults_and_no_slope(delay):
    def body(params, inputs):
        def root():
            numpyro.sample("y", dist.Normal(0.0, jnp.sqrt(params["a"])))

        lax.cond(params["a"] > 0, root, lambda: numpyro.factor("cost", 2 * params["a"]))

    def evidence(a):
        return smcgpu.filter(KEY, memoryless(body), {"y": [1.0]}, {"a": a}, delay=delay)

    np.testing.assert_allclose(evidence(-1.0).log_evidence, -2.0, rtol=1e-6)
    np.testing.assert_allclose(jax.grad(lambda a: evidence(a).log_evidence)(-1.0), 2.0, rtol=1e-6)


def by_scan(count, advance, x):
    return lax.scan(lambda x, _: (advance(x), None), x, length=count)[0]


def by_fori(count, advance, x):
    return lax.fori_loop(0, count, lambda _, x: advance(x), x)


def by_while(count, advance, x):
    return lax.while_loop(lambda s: s[0] < count, lambda s: (s[0] + 1, advance(s[1])), (0, x))[1]


def by_numpyro_scan(count, advance, x):
    return control_flow.scan(lambda x, _: (advance(x), None), x, None, length=count)[0]


@pytest.mark.parametrize("count", [3, 100])
@pytest.mark.parametrize("repeat", [by_scan, by_fori, by_while, by_numpyro_scan])
def test_each_pass_of_a_loop_draws_afresh(repeat, count):
    def step(params, x, inputs):
        x = repeat(count, lambda x: numpyro.sample("x", dist.Normal(x, count**-0.5)), x)
        numpyro.sample("y", dist.Normal(x, 1.0))
        return x

    model, data = smcgpu.Model(lambda params: 0.0, step), {"y": [1.0, 2.0, 3.0]}
    assert smcgpu.explain(model, data).exact == (count == 3 and repeat is not by_while)
    runs = replicates(model, data, delay=True, particles=1000)
    assert_evidence(runs.log_evidence, -5.231598)
    assert_mean(runs.mean, [0.5, 1.4, 2.384615])


def test_a_short_linear_loop_with_no_sites_draws_nothing():
    def step(params, x, inputs):
        x = lax.fori_loop(0, 4, lambda _, x: 0.9 * x + 1, numpyro.sample("x", dist.Normal(x, 1.0)))
        numpyro.sample("y", dist.Normal(x, 1.0))
        return x

    assert drawn_sites(smcgpu.Model(lambda params: 0.0, step), {"y": [1.0]}) == {}


@pytest.mark.parametrize("count", [4, 60])
@pytest.mark.parametrize("repeat", [by_scan, by_numpyro_scan])
def test_a_site_in_a_scan_is_observed_pass_by_pass(repeat, count):
    def body(params, inputs):
        def advance(mean):
            numpyro.sample("y", dist.Normal(mean, 1.0))
            return mean + 1

        repeat(count, advance, 0.0)

    y = np.arange(count) + np.random.default_rng(0).normal(size=(2, count))
    y[1, 2] = np.nan
    result = smcgpu.filter(KEY, memoryless(body), {"y": y})
    exact = np.nansum(stats.norm.logpdf(y, np.arange(count)))
    np.testing.assert_allclose(result.log_evidence, exact, rtol=1e-5)
    assert smcgpu.simulate(KEY, memoryless(body), steps=3).sites["y"].shape == (1, 3, count)


def flips(params, inputs):
    def flip(now):
        time = now[0] + numpyro.sample("wait", dist.Exponential(params["rate"]))
        return time, jnp.where(time < 5, 1 - now[1], now[1])

    state = lax.while_loop(lambda now: now[0] < 5, flip, (0.0, 0))[1]
    numpyro.sample("state", dist.Delta(state))


@both_ways
def test_a_switch_simulated_event_by_event(delay):
    runs = replicates(memoryless(flips), {"state": [1]}, {"rate": 1.0}, delay=delay)
    assert_evidence(runs.log_evidence, -0.693193)


def test_loops_and_branches_nest_and_weigh():
    def body(params, inputs):
        def trial(now):
            def won():
                numpyro.factor("toll", jnp.log(0.5))
                return by_scan(30, lambda x: x + numpyro.sample("bit", dist.Bernoulli(0.1)), 0)

            going = numpyro.sample("going", dist.Bernoulli(0.6))
            return going == 1, now[1] + lax.cond(going, won, lambda: 0)

        return lax.while_loop(lambda now: now[0], trial, (True, 0))[1]

    # Each win has weight 0.6 x 0.5, so the wins are geometric, and each adds 3 on average.
    runs = replicates(memoryless(body), {}, inputs={"row": [0]}, delay=True)
    assert_evidence(runs.log_evidence, np.log(0.4 / 0.7))
    assert_mean(runs.mean[:, 0], 3 * 0.3 / 0.7, given_to=1e-3)


def test_the_number_of_passes_has_the_right_distribution():
    def body(params, inputs):
        def wait(now):
            return now[0] + numpyro.sample("wait", dist.Exponential(7.0)), now[1] + 1

        return lax.while_loop(lambda now: now[0] < 1, wait, (0.0, -1))[1]

    counts = smcgpu.simulate(KEY, memoryless(body), steps=2, draws=100_000).states
    assert_distributed(counts, stats.poisson(7.0))


def test_packing_a_loops_stragglers_changes_no_draw():
    few, many = (
        smcgpu.simulate(KEY, birth_death.model, birth_death.PARAMS, steps=2, draws=draws)
        for draws in (500, 40_000)
    )
    assert (few.states["alive"] == many.states["alive"][:500]).mean() > 0.995  # but for rounding


def test_a_runaway_loop_stops_at_a_bound_that_can_be_raised():
    def model(most):
        return smcgpu.Model(lambda params: None, lambda p, _, i: flips(p, i), max_iterations=most)

    with pytest.raises(InferenceError, match=r"flow.py:\d+.*over 200 passes.*max_iterations"):
        smcgpu.filter(KEY, model(200), {"state": [1]}, {"rate": 100.0})
    assert smcgpu.filter(KEY, model(2000), {"state": [1]}, {"rate": 100.0}).log_evidence < 0


def test_an_endless_loop_with_no_sites_stops_too():
    def body(params, inputs):
        return lax.while_loop(lambda x: x > -1, abs, numpyro.sample("x", dist.HalfNormal()))

    with pytest.raises(InferenceError, match="did not end"):
        smcgpu.simulate(KEY, memoryless(body), steps=1)


def test_a_fault_inside_a_loop_names_its_site():
    def body(params, inputs):
        return by_scan(50, lambda x: x - 1 + 0 * numpyro.sample("z", dist.Normal(0.0, x)), 20.0)

    with pytest.raises(InferenceError, match=r"site 'z'.*invalid"):
        smcgpu.simulate(KEY, memoryless(body), steps=1)


def test_a_site_in_a_branch_is_nan_where_that_is_not_taken():
    def body(params, inputs):
        flag = numpyro.sample("flag", dist.Bernoulli(0.5))
        return lax.cond(flag, lambda: numpyro.sample("x", dist.Normal()), lambda: 0.0)

    sites = smcgpu.simulate(KEY, memoryless(body), steps=50).sites
    np.testing.assert_array_equal(np.isnan(sites["x"]), sites["flag"] == 0)


def in_a_batched_cond(params, inputs):
    def one(flag):
        return lax.cond(flag, lambda: numpyro.sample("x", dist.Normal()), lambda: 0.0)

    return jax.vmap(one)(numpyro.sample("flags", dist.Bernoulli(jnp.full(3, 0.5)))).sum()


def in_a_condition(params, inputs):
    return lax.while_loop(lambda x: numpyro.sample("x", dist.Normal()) > x, jnp.exp, 0.0)


@pytest.mark.parametrize(
    ("body", "message"), [(in_a_batched_cond, "vmap"), (in_a_condition, "Move it to the body")]
)
def test_what_cannot_be_guarded_is_refused(body, message):
    with pytest.raises(ModelError, match=message):
        smcgpu.simulate(KEY, memoryless(body), steps=1)


def test_data_for_a_site_in_a_while_loop_is_refused():
    with pytest.raises(ModelError, match="obs="):
        smcgpu.filter(KEY, memoryless(flips), {"wait": [1.0]}, {"rate": 1.0})


@pytest.mark.parametrize("seed", range(4))
def test_random_trees_of_branches_match_the_sum_over_their_leaves(seed):
    rng = np.random.default_rng(seed)

    def grow(name, depth):
        """A function of the mean so far, and each leaf's log chance, mean and variance."""
        shift, sd = rng.normal(), rng.uniform(0.3, 1.0)
        if not depth or (depth < 2 and rng.random() < 0.3):
            return lambda mean: numpyro.sample("y", dist.Normal(mean, sd)), [(0.0, 0.0, sd**2)]
        chances = rng.dirichlet([3.0] * rng.integers(2, 4))
        children = [grow(f"{name}.{i}", depth - 1) for i in range(len(chances))]

        def node(mean):
            mean = numpyro.sample(f"{name} mean", dist.Normal(mean + shift, sd))
            way = numpyro.sample(name, dist.Categorical(jnp.asarray(chances)))
            return lax.switch(way, [child for child, _ in children], mean)

        return node, [
            (log + np.log(chance), mean + shift, variance + sd**2)
            for chance, (_, leaves) in zip(chances, children, strict=True)
            for log, mean, variance in leaves
        ]

    tree, leaves = grow("way", 2)
    logs, means, variances = np.transpose(leaves)
    exact = special.logsumexp(logs + stats.norm.logpdf(0.5, means, variances**0.5))
    model = memoryless(lambda params, inputs: tree(0.0))
    assert_evidence(replicates(model, {"y": [0.5]}, delay=seed % 2 == 0).log_evidence, exact)
