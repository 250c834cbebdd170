"""Each move leaves its target alone, and goes somewhere."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import smcgpu
from smcgpu import HMC, MALA, RandomWalk
from smcgpu.kernels import moves
from tests.support import KEY, UNLIKELY, assert_distributed, counter

every_move = pytest.mark.parametrize("kind", [RandomWalk, MALA, HMC])


@every_move
def test_a_skewed_correlated_target_is_invariant_whatever_the_scale(kind):
    def log_density(position):  # the log of a Gamma(1.5), and a normal about that
        first, second = position
        return 1.5 * first - jnp.exp(first) - (second - first) ** 2 / 2, None

    rng, size = np.random.default_rng(0), 100_000
    first = np.log(rng.gamma(1.5, size=size))
    position = jnp.array([first, first + rng.normal(size=size)])
    askew = moves.Scale(
        jnp.array([[0.5], [-0.5]]), jnp.array([[0.7], [2.0]]), jnp.array([[1.0, 0.0], [0.6, 0.8]])
    )
    chains = moves.Chains(kind(), log_density, askew, jnp.isnan(position))
    last, chances = jax.lax.scan(
        lambda point, number: chains.advance(counter().fold(number), point, jnp.array(0.9)),
        chains.begin(counter(1), position),
        jnp.arange(40),
    )
    moved = np.asarray(askew.position(last.standard), float)
    assert_distributed(np.exp(moved[0]), stats.gamma(1.5))
    assert_distributed(moved[1] - moved[0], stats.norm())
    assert abs(np.corrcoef(moved[0], first)[0, 1]) < 0.5
    # A gradient with the wrong sign would be as invariant, but seldom accepted.
    assert chances.mean() > (0.5 if kind is RandomWalk else 0.8)


@every_move
def test_constrained_unknowns_keep_their_distribution_in_a_filter(kind):
    """Nothing is resampled, so the particles are independent chains that begin at the target."""

    def prior():
        top = numpyro.sample("top", dist.Gamma(1.5, 2.0))
        return {
            "under": numpyro.sample("under", dist.Uniform(0.0, top)),
            "share": numpyro.sample("share", dist.Beta(0.7, 3.0)),
            "parts": numpyro.sample("parts", dist.Dirichlet(jnp.array([1.0, 2.0, 5.0]))),
        }

    def step(params, state, inputs):
        numpyro.factor("flat", 0 * (params["under"] + params["share"] + params["parts"][0]))
        return params["share"]

    model = smcgpu.Model(lambda params: 0.0, step, prior)
    still, moved = (
        smcgpu.filter(
            KEY,
            model,
            {},
            inputs={"row": np.zeros(8)},
            particles=30_000,
            delay=False,
            move=move,
            ess_threshold=0,
        )
        for move in (None, kind())
    )
    draws = moved.draws
    assert stats.ks_1samp(draws["under"] / draws["top"], stats.uniform.cdf).pvalue > UNLIKELY
    assert_distributed(draws["top"], stats.gamma(1.5, scale=0.5))
    assert_distributed(draws["share"], stats.beta(0.7, 3.0))
    assert_distributed(draws["parts"][:, 0], stats.beta(1.0, 7.0))
    assert abs(np.corrcoef(still.particles, moved.particles)[0, 1]) < 0.2


@pytest.mark.parametrize("options", [{"steps": 0}, {"acceptance": 1.0}, {"rows": 1.5}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        MALA(**options)
