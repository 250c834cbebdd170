"""Guided, auxiliary and alive filters."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import smcgpu
from smcgpu import InferenceError, ModelError
from tests.support import KEY, WALK, WALK_DATA, assert_evidence, assert_mean, memoryless, replicates

both_ways = pytest.mark.parametrize("delay", [True, False], ids=["delayed", "drawn"])


def poor_proposal(params, x, inputs, data):
    numpyro.sample("x", dist.StudentT(3.0, x - 1.0, 2.0))


def best_proposal(params, x, inputs, data):
    numpyro.sample("x", dist.Normal((x + data["y"]) / 2, 0.5**0.5))


def poor_lookahead(params, x, inputs, data):
    return -0.5 * x


def best_lookahead(params, x, inputs, data):
    return dist.Normal(x, 2**0.5).log_prob(data["y"])


@both_ways
@pytest.mark.parametrize(
    "options",
    [
        {"proposal": poor_proposal},
        {"lookahead": poor_lookahead},
        {"lookahead": poor_lookahead, "proposal": poor_proposal, "ess_threshold": 1},
        {"lookahead": poor_lookahead, "alive": True},
    ],
    ids=lambda options: "+".join(options),
)
def test_a_poor_guide_changes_no_answer(options, delay):
    runs = replicates(WALK, WALK_DATA, delay=delay, **options)
    assert_evidence(runs.log_evidence, -5.231598)
    assert_mean(runs.mean, [0.5, 1.4, 2.384615])


def test_good_guides_cut_the_variance():
    def spread(**guides):
        runs = replicates(WALK, {"y": [1.0, 4.0, 7.0]}, runs=200, particles=200, **guides)
        return runs.log_evidence.var()

    guided = spread(proposal=best_proposal, ess_threshold=1)
    assert guided < spread(ess_threshold=1) / 2
    runs = replicates(
        WALK, WALK_DATA, proposal=best_proposal, lookahead=best_lookahead, ess_threshold=1
    )
    assert runs.ess.min() > 0.98 * 4000  # fully adapted, but for the unguided share


def test_a_lookahead_that_meets_a_gap_is_ignored():
    runs = replicates(WALK, {"y": [1.0, np.nan, 3.0]}, lookahead=best_lookahead, ess_threshold=1)
    assert_evidence(runs.log_evidence, -3.953689)


def test_the_rest_stays_marginalised_beside_a_proposal():
    def step(params, x, inputs):
        x = numpyro.sample("x", dist.Normal(x, 1.0))
        z = numpyro.sample("z", dist.Normal(x, 0.6))
        numpyro.sample("y", dist.Normal(z, 0.8))
        return x

    def proposal(params, x, inputs, data):
        numpyro.sample("z", dist.Normal(data["y"], 1.0))

    model = smcgpu.Model(lambda params: 0.0, step)
    plan = smcgpu.explain(model, WALK_DATA, proposal=proposal)
    assert (plan.sites["x"], plan.sites["z"]) == ("marginalised", "sampled")
    runs = replicates(model, WALK_DATA, delay=True, proposal=proposal, lookahead=best_lookahead)
    assert_evidence(runs.log_evidence, -5.231598)
    assert_mean(runs.mean, [0.5, 1.4, 2.384615])


@pytest.mark.parametrize(
    ("site", "message"),
    [
        (lambda: numpyro.sample("xx", dist.Normal()), r"choices are \['x'\]"),
        (lambda: numpyro.sample("y", dist.Normal()), "no latent site"),
        (lambda: numpyro.sample("x", dist.Normal(jnp.zeros(2))), "shape"),
        (lambda: numpyro.sample("x", dist.Poisson(1.0)), "both be real"),
        (lambda: numpyro.factor("x", 0.0), "may only draw"),
    ],
)
def test_a_proposal_that_does_not_fit_is_refused(site, message):
    with pytest.raises(ModelError, match=message):
        smcgpu.filter(KEY, WALK, WALK_DATA, proposal=lambda *_: site())


def rare(params, inputs):
    numpyro.sample("y", dist.Delta(numpyro.sample("x", dist.Bernoulli(0.01))))


def test_the_alive_filter_is_unbiased_where_a_plain_one_dies():
    data = {"y": np.ones(10)}
    runs = replicates(memoryless(rare), data, runs=400, particles=50, alive=True)
    assert_evidence(runs.log_evidence, np.log(1e-20))
    with pytest.raises(InferenceError, match="survives"):
        smcgpu.filter(KEY, memoryless(rare), data, particles=50, delay=False)


def test_the_alive_filter_is_unbiased_at_its_cap():
    runs = replicates(memoryless(rare), {"y": [1.0]}, runs=4000, particles=20, alive=90)
    assert (runs.ess < 20).any()
    assert_evidence(runs.log_evidence, np.log(0.01))


def test_the_alive_filter_gives_up_on_the_impossible():
    with pytest.raises(InferenceError, match=r"row 1.*'y'.*survives"):
        smcgpu.filter(KEY, memoryless(rare), {"y": [1, 2]}, particles=50, delay=False, alive=True)


def test_the_alive_filter_keeps_a_prior_marginalised():
    def step(params, state, inputs):
        count = numpyro.sample("count", dist.Poisson(params["rate"]), infer={"delay": False})
        numpyro.factor("hit", jnp.where(count == inputs["count"], 0.0, -jnp.inf))
        return state

    model = smcgpu.Model(
        lambda params: 0.0, step, lambda: {"rate": numpyro.sample("rate", dist.Gamma(2.0, 1.0))}
    )
    inputs = {"count": [6, 4]}
    assert smcgpu.explain(model, {}, inputs=inputs).sites["rate"] == "marginalised"
    runs = replicates(model, {}, inputs=inputs, delay=True, alive=True, particles=200)
    exact = stats.nbinom.logpmf(6, 2, 1 / 2) + stats.nbinom.logpmf(4, 8, 2 / 3)
    assert_evidence(runs.log_evidence, exact)
    assert_mean(runs.draws["rate"].mean(1), 4.0)
