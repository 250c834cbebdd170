"""The inverse CDFs are checked twice: by drawing, and exactly, by finding each one's thresholds."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from smcgpu.kernels import continuous, discrete
from smcgpu.kernels.count_quantiles import binomial_quantile, poisson_quantile
from tests.support import UNLIKELY, assert_distributed, assert_mean, counter

SIZE = 10**6

# An error adds to a chi-squared statistic in proportion to the draws. At 1e8 draws it must add
# less than this, which is below the statistic's own spread over the bins used.
UNSEEN_AT_1E8 = 4.0


@functools.partial(jax.jit, static_argnums=(0, 1))
def draw(sampler, shape, *parameters):
    return sampler(counter(), shape, *parameters)


def excess_chi_squared(implied_cdf, exact_cdf):
    implied, exact = (np.diff(cdf, prepend=0, append=1) for cdf in (implied_cdf, exact_cdf))
    return 1e8 * ((implied - exact) ** 2 / (exact + 1e-10)).sum()


def count_error(quantile, exact):
    low, high = max(exact.mean() - 7 * exact.std(), 0), exact.mean() + 7 * exact.std() + 12
    counts = np.linspace(low, high, 256).round()
    below, above = np.full(256, -9.0), np.full(256, 9.0)
    for _ in range(32):
        score = (below + above) / 2
        within = (
            np.asarray(quantile(np.copysign(special.ndtr(-abs(score)), score).astype("f4")))
            <= counts
        )
        below, above = np.where(within, score, below), np.where(within, above, score)
    return excess_chi_squared(special.ndtr(below), exact.cdf(counts))


def test_poisson_quantiles_cannot_be_told_from_exact_at_1e8_draws():
    for rate in np.float32([*np.geomspace(1e-6, 1e6, 25), *np.linspace(1, 40, 40)]):
        quantile = functools.partial(poisson_quantile, rate=rate)
        assert count_error(quantile, stats.poisson(float(rate))) < UNSEEN_AT_1E8, rate


@pytest.mark.parametrize("trials", [1, 2, 7, 15, 16, 17, 24, 32, 33, 50, 100, 10**3, 10**5, 10**7])
def test_binomial_quantiles_cannot_be_told_from_exact_at_1e8_draws(trials):
    seeded = np.random.default_rng(trials).uniform(size=8)
    for p in np.float32([2e-7, 1e-4, 0.004, 0.03, 0.1, 0.2, 0.3, 0.5, 0.9, 0.999, *seeded]):
        quantile = functools.partial(binomial_quantile, trials=trials, p=p, q=1 - p)
        assert count_error(quantile, stats.binom(trials, float(p))) < UNSEEN_AT_1E8, p


def test_gamma_quantiles_cannot_be_told_from_exact_at_1e8_draws():
    scores = np.linspace(-6.7, 6.7, 201)
    for shape in np.float32([2, 2.01, *np.geomspace(2.2, 1e5, 20)]):
        ratio = np.exp(np.asarray(continuous.log_gamma_quantile(jnp.array(scores), shape), float))
        implied = special.gammainc(float(shape), shape * ratio)
        assert excess_chi_squared(implied, special.ndtr(scores)) < UNSEEN_AT_1E8, shape


def test_a_rare_count_keeps_its_probability():
    levels = np.float32([0.99e-12, 1.01e-12])
    assert poisson_quantile(levels, np.float32(1e-12)).tolist() == [1, 0]
    assert binomial_quantile(levels, 10, np.float32(1e-13), np.float32(1)).tolist() == [1, 0]


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    ("sampler", "cases"),
    [
        (
            discrete.binomial,
            [
                ((n, p, 1 - p), stats.binom(n, p))
                for n, p in [(10**7, 0.3), (10**8, 2e-7), (40, 0.6)]
            ],
        ),
        (discrete.poisson, [((rate,), stats.poisson(rate)) for rate in (1e7, 0.01, 14.0)]),
        (discrete.geometric, [((np.log(0.9),), stats.geom(0.1, loc=-1))]),
        (
            discrete.negative_binomial,
            [((m, r), stats.nbinom(r, r / (r + m))) for m, r in [(5.0, 0.3), (1e6, 50.0)]],
        ),
        (discrete.beta_binomial, [((30, 0.5, 2.0), stats.betabinom(30, 0.5, 2.0))]),
        (continuous.gamma, [((a, 2.0), stats.gamma(a, scale=0.5)) for a in (0.2, 1.0, 7.5, 1e6)]),
        (continuous.beta, [(ab, stats.beta(*ab)) for ab in [(0.3, 2.0), (1.0, 1.0), (1e4, 3e4)]]),
        (continuous.student_t, [((df,), stats.t(df)) for df in (0.5, 3.0, 1e4)]),
    ],
)
def test_draws_pass_a_chi_squared_test(sampler, cases, x64):
    with jax.enable_x64(x64):
        for parameters, exact in cases:
            assert_distributed(draw(sampler, (SIZE,), *parameters), exact)


def test_counts_above_two_to_the_24_are_not_rounded():
    draws = np.asarray(draw(discrete.poisson, (SIZE,), 1e9))
    assert stats.chisquare(np.bincount(draws % 128)).pvalue > UNLIKELY
    assert_mean((draws - 10**9) ** 2.0, 1e9)


def test_certain_binomials():
    p = jnp.array([0.3, 0.0, 1.0])
    draws = draw(discrete.binomial, (10_000, 3), jnp.array([0, 7, 7]), p, 1 - p)
    assert (np.asarray(draws) == [0, 0, 7]).all()


def test_a_mean_of_zero_draws_zero():
    assert not draw(discrete.poisson, (10_000,), 0.0).any()
    assert not draw(discrete.negative_binomial, (10_000,), 0.0, 2.0).any()


def test_beta_with_tiny_concentrations():
    draws = np.asarray(draw(continuous.beta, (SIZE,), 0.01, 0.01))
    assert ((draws > 0) & (draws < 1)).all()
    assert_mean((draws - 0.5) ** 2, 0.245098)
    assert_mean(abs(draws - 0.5) < 0.01, np.diff(stats.beta(0.01, 0.01).cdf([0.49, 0.51]))[0])


def test_dirichlet_marginals_are_betas():
    weights = np.array([0.2, 1.0, 30.0])
    draws = draw(continuous.dirichlet, (SIZE, 3), weights)
    np.testing.assert_allclose(draws.sum(-1), 1, rtol=1e-6)
    for column, weight in zip(draws.T[:2], weights, strict=False):
        assert_distributed(column, stats.beta(weight, weights.sum() - weight))


@pytest.mark.parametrize("categories", [1, 2, 3, 6, 7])
def test_multinomial_means_and_covariances(categories):
    probs = np.random.default_rng(categories).dirichlet(np.ones(categories))
    probs[1:2] = 0
    probs /= probs.sum()
    draws = np.asarray(draw(discrete.multinomial, (100_000, categories), 50, probs))
    assert (draws.sum(-1) == 50).all()
    assert_mean(draws, 50 * probs)
    centred = draws - 50 * probs
    assert_mean(centred[:, :, None] * centred[:, None], stats.multinomial(50, probs).cov())


@pytest.mark.parametrize("categories", [2, 5, 16, 17, 33, 1001])
def test_categorical_never_draws_a_weight_of_zero(categories):
    weights = np.random.default_rng(categories).uniform(0.1, 1, categories + 1)
    weights[::3] = 0
    counts = np.bincount(draw(discrete.categorical, (SIZE,), weights), minlength=weights.size)
    assert not counts[weights == 0].any()
    live = weights > 0
    assert stats.chisquare(counts[live], weights[live] / weights.sum() * SIZE).pvalue > UNLIKELY


@pytest.mark.parametrize("shape", [0.5, 3.0])
def test_gamma_draws_have_unbiased_gradients(shape):
    slopes = jax.jacfwd(lambda a: draw(continuous.gamma, (SIZE,), a, 1.0) ** 2)(shape)
    assert_mean(slopes, 2 * shape + 1)
