"""Composite and user-defined distributions are moved and scored only by their true densities."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints, transforms
from scipy import integrate, stats

import smcgpu
from tests.distributions.catalog import build_mixture, transform
from tests.distributions.support import observe_value, run_unoptimized
from tests.support import (
    KEY,
    assert_evidence,
    assert_mean,
    inferences,
    memoryless,
    observing,
    replicates,
)


class ShiftedNormal(dist.Normal):
    def sample(self, key, sample_shape=()):
        return super().sample(key, sample_shape) + 3


class NarrowedNormal(dist.Normal):
    def log_prob(self, value):
        return jax.scipy.stats.norm.logpdf(value, self.loc + 0.5, self.scale / 2)


def build_disjoint_mixture():
    return build_mixture(dist.Uniform(0.0, 1.0), dist.Uniform(2.0, 3.0))


def test_the_support_is_that_of_the_draws():
    cases = [
        (lambda: transform(dist.TruncatedNormal(high=0.0), transforms.ExpTransform()), 3.0, 0.0),
        (lambda: transform(dist.Exponential(2.0), transforms.AffineTransform(1.0, 1.0)), 1.0, 2.0),
        (
            lambda: transform(
                dist.LogNormal(),
                transforms.PowerTransform(0.5),
                transforms.AffineTransform(5.0, 1.0),
            ),
            1.0,
            0.0,
        ),
        (build_disjoint_mixture, 2.5, 0.7),
        (build_disjoint_mixture, 1.5, 0.0),
        (lambda: dist.ZeroInflatedDistribution(dist.DiscreteUniform(2, 5), gate=0.2), 0, 0.2),
        (lambda: dist.ZeroInflatedDistribution(dist.DiscreteUniform(2, 5), gate=0.2), 1, 0.0),
    ]
    log_weights = run_unoptimized(lambda: [observe_value(build, y)[0] for build, y, _ in cases])
    np.testing.assert_allclose(np.exp(log_weights), [density for *_, density in cases], rtol=1e-6)


# Name -> the distribution, its density, and its probability of exactly 0.
PRIORS = {
    "transformed": (
        lambda: transform(dist.TruncatedNormal(high=0.0), transforms.ExpTransform()),
        lambda x: 2 * stats.lognorm.pdf(x, 1) * (x <= 1),
        0.0,
    ),
    "only sample overridden": (ShiftedNormal, stats.norm(3).pdf, 0.0),
    "only log_prob overridden": (NarrowedNormal, stats.norm(0.5, 0.5).pdf, 0.0),
    "disjoint mixture": (
        build_disjoint_mixture,
        lambda x: 0.3 * stats.uniform.pdf(x) + 0.7 * stats.uniform.pdf(x, 2),
        0.0,
    ),
    "point mass": (
        lambda: build_mixture(dist.Delta(0.0), dist.Normal(2.0), support=constraints.real),
        lambda x: 0.7 * stats.norm.pdf(x, 2),
        0.3,
    ),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (i > 1)) for i, name in enumerate(PRIORS)],
)
def test_moves_keep_the_true_posterior(name):
    build_prior, density, mass_at_zero = PRIORS[name]

    def program():
        x = numpyro.sample("x", build_prior())
        numpyro.sample("y", dist.Laplace(x, 0.5), obs=1.4)

    def integrate_power(power):
        def compute_term(x):
            return x**power * density(x) * stats.laplace.pdf(1.4, x, 0.5)

        return integrate.quad(compute_term, -8, 12, points=[0, 1, 1.4, 2, 3])[0]

    evidence = integrate_power(0) + mass_at_zero * stats.laplace.pdf(1.4, 0, 0.5)
    result = inferences(program, particles=2000, move=smcgpu.RandomWalk())
    assert_evidence(result.log_evidence, np.log(evidence))
    assert_mean(result.draws["x"].mean(-1), integrate_power(1) / evidence)


@pytest.mark.slow
def test_smoothing_does_not_use_an_inherited_density():
    def step(params, x, inputs):
        x = numpyro.sample("x", ShiftedNormal(x))
        numpyro.sample("y", dist.Normal(x, 1.0))
        return x

    model, data = smcgpu.Model(lambda params: 0.0, step), {"y": [3.0, 6.0]}
    means = [smcgpu.smooth(key, model, data).mean for key in jax.random.split(KEY, 20)]
    assert_mean(means, [3, 6])


@pytest.mark.parametrize(
    "build", [ShiftedNormal, lambda: build_mixture(ShiftedNormal(), dist.Normal())]
)
def test_observing_a_subclass_that_overrides_only_sample_is_refused(build):
    with pytest.raises(smcgpu.ModelError, match=r"'y'.*ShiftedNormal overrides sample.*log_prob"):
        smcgpu.filter(KEY, observing(lambda params: build()), {"y": [1.0]})


def test_a_subclass_that_overrides_only_log_prob_is_weighted_by_it():
    model = memoryless(lambda params, inputs: numpyro.sample("x", NarrowedNormal()))
    result = replicates(model, {}, inputs={"n": [0]})
    assert_evidence(result.log_evidence, 0.0)
    assert_mean(result.mean, 0.5)
    assert_mean(result.var, 0.25)


def test_a_proposal_with_no_point_mass_is_refused_for_a_site_with_one():
    build_prior = PRIORS["point mass"][0]
    model = memoryless(lambda params, inputs: numpyro.sample("x", build_prior()))

    def propose(params, state, inputs, data):
        numpyro.sample("x", dist.Normal())

    with pytest.raises(smcgpu.ModelError, match="both have a point mass"):
        smcgpu.filter(KEY, model, {}, inputs={"n": [0]}, proposal=propose)
