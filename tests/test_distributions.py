"""Draws and densities through whole runs. tests/distributions covers every NumPyro distribution."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import smcgpu
from smcgpu.compiler.families import continuous, discrete
from tests.support import (
    KEY,
    UNLIKELY,
    assert_distributed,
    assert_evidence,
    memoryless,
    observing,
    replicates,
)

PROBS, COVARIANCE = np.array([0.2, 0.5, 0.3]), np.array([[2.0, -0.6], [-0.6, 1.0]])

WITH_KERNELS = [
    dist.Normal(1.0, 2.0),
    dist.HalfNormal(2.0),
    dist.LogNormal(0.5, 0.7),
    dist.StudentT(3.0, 1.0, 2.0),
    dist.Laplace(1.0, 2.0),
    dist.Uniform(-1.0, 3.0),
    dist.Exponential(2.0),
    dist.Gamma(0.7, 2.0),
    dist.Chi2(3.0),
    dist.InverseGamma(3.0, 2.0),
    dist.Beta(2.0, 5.0),
    dist.BetaProportion(0.3, 10.0),
    dist.Dirichlet(10 * PROBS),
    dist.MultivariateNormal(np.array([1.0, -1.0]), COVARIANCE),
    dist.InverseWishart(6.0, COVARIANCE),
    dist.Bernoulli(0.3),
    dist.Bernoulli(logits=1.0),
    dist.Binomial(40, 0.3),
    dist.Binomial(40, logits=1.0),
    dist.BetaBinomial(2.0, 3.0, 20),
    dist.Poisson(12.0),
    dist.Geometric(0.2),
    dist.Geometric(logits=-1.0),
    dist.GammaPoisson(3.0, 0.5),
    dist.NegativeBinomial2(6.0, 2.0),
    dist.NegativeBinomialProbs(3.0, 0.7),
    dist.NegativeBinomialLogits(3.0, 0.5),
    dist.Categorical(PROBS),
    dist.Categorical(logits=PROBS),
    dist.Multinomial(10, PROBS),
    dist.Multinomial(10, logits=PROBS),
    dist.DirichletMultinomial(5 * PROBS, 10),
]
OTHERS = [
    dist.TruncatedNormal(0.0, 1.0, low=0.5),
    dist.VonMises(0.5, 2.0),
    dist.ZeroInflatedPoisson(0.3, 4.0),
    dist.MixtureSameFamily(dist.Categorical(PROBS), dist.Normal(np.arange(3.0), 0.3)),
    dist.TransformedDistribution(dist.Gamma(2.0), dist.transforms.AffineTransform(1.0, 2.0)),
]


def test_every_family_with_kernels_is_covered():
    assert {type(each) for each in WITH_KERNELS} == {*continuous.READERS, *discrete.READERS}


@pytest.mark.parametrize("distribution", WITH_KERNELS + OTHERS, ids=lambda d: type(d).__name__)
def test_draws_and_densities_agree_with_numpyro(distribution):
    model = observing(lambda params: distribution.expand([2]))
    ours = np.asarray(smcgpu.simulate(KEY, model, steps=1, draws=20_000).sites["y"][:, 0])
    theirs = np.asarray(jax.jit(lambda key: distribution.sample(key, (20_000,)))(KEY))
    assert ours.shape == (20_000, 2, *distribution.event_shape)
    first, second, reference = (
        x.reshape(20_000, -1)[:, -1] for x in (ours[:, 0], ours[:, 1], theirs)
    )
    assert stats.ks_2samp(first, reference).pvalue > UNLIKELY
    assert stats.spearmanr(first, second).pvalue > UNLIKELY

    scored = smcgpu.filter(KEY, model, {"y": ours[:20]}, particles=1).increments
    exact = jax.jit(distribution.log_prob)(ours[:20]).sum(-1)
    np.testing.assert_allclose(scored, exact, rtol=1e-4, atol=1e-4)  # NumPyro's own float32 error


def test_counts_are_right_at_1e7_even_inside_another_distribution():
    model = observing(lambda params: dist.ZeroInflatedPoisson(0.5, 1e7))
    result = smcgpu.filter(KEY, model, {"y": [10**7]})
    np.testing.assert_allclose(result.log_evidence, -8.977986 + np.log(0.5), rtol=1e-6)
    model = observing(lambda params: dist.Binomial(10**7, 0.3))
    assert_distributed(
        smcgpu.simulate(KEY, model, steps=1, draws=10**6).sites["y"], stats.binom(10**7, 0.3)
    )


def test_a_multinomial_may_have_a_random_total():
    def body(params, inputs):
        return numpyro.sample(
            "split", dist.Multinomial(numpyro.sample("n", dist.Poisson(9.0)), PROBS)
        )[0]

    assert_distributed(
        smcgpu.simulate(KEY, memoryless(body), steps=1, draws=10**5).states, stats.poisson(1.8)
    )


def test_logits_of_minus_infinity_rule_categories_out():
    model = observing(lambda params: dist.Categorical(logits=jnp.array([0.0, -jnp.inf, 0.0])))
    assert set(np.unique(smcgpu.simulate(KEY, model, steps=100).sites["y"])) == {0, 2}


class Jitter(dist.Distribution):
    """It declares nothing, and can only be sampled."""

    def __init__(self, centre):
        self.centre = centre
        super().__init__(jnp.shape(centre))

    def sample(self, key, sample_shape=()):
        return self.centre + jax.random.normal(key, sample_shape + self.batch_shape)


class Reading(dist.Distribution):
    """It can only be scored."""

    support = dist.constraints.real

    def __init__(self, centre):
        self.centre = centre
        super().__init__(jnp.shape(centre))

    def log_prob(self, value):
        return jax.scipy.stats.norm.logpdf(value, self.centre)


def own_step(params, x, inputs):
    x = numpyro.sample("x", Jitter(x))
    numpyro.sample("y", Reading(x))
    return x


def test_users_own_distributions_need_only_the_method_that_is_used():
    model = smcgpu.Model(lambda params: 0.0, own_step)
    assert_evidence(replicates(model, {"y": [1.0, np.nan, 3.0]}).log_evidence, -3.953689)
    with pytest.raises(smcgpu.ModelError, match=r"'x'.*Jitter cannot be scored"):
        smcgpu.filter(KEY, model, {"x": [1.0], "y": [1.0]})
    with pytest.raises(smcgpu.ModelError, match=r"'y'.*Reading cannot be drawn"):
        smcgpu.simulate(KEY, model, steps=1)


def test_a_subclass_keeps_its_own_methods():
    class Shifted(dist.Normal):
        def sample(self, key, sample_shape=()):
            return super().sample(key, sample_shape) + 100

    assert smcgpu.simulate(KEY, observing(lambda params: Shifted()), steps=1).sites["y"] > 90
