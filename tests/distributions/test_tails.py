"""Truncated and censored distributions in float32, against SciPy in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import integrate, stats

import smcgpu
from smcgpu.compiler.families.truncated import build_truncation
from tests.distributions.support import observe_value, run_unoptimized
from tests.support import KEY, assert_mean, memoryless, observing

LEVELS = np.array([0.001, 0.1, 0.5, 0.9, 0.999], np.float32)
# loc, scale, low, high
INTERVALS = np.array(
    [
        (0.3, 1, -1, 2),
        (-2, 0.1, 0, np.inf),
        (2, 0.1, -np.inf, 0),
        (-0.79, 0.1, 0, 1),
        (-0.81, 0.1, 0, 0.01),
        (-2, 0.01, 0, 1),
        (5, 1, 0, 1e-4),
        (0.5, 1e6, 0, 1),
        (3, 30, 0, 1),
        (0, 1, -1e9, 1e9),
        (0, 1, -np.inf, np.inf),
    ],
    np.float32,
)
LOG_DENSITIES = {
    dist.Normal: stats.norm.logpdf,
    dist.Laplace: lambda z: -abs(z),
    dist.Logistic: stats.logistic.logpdf,
    dist.Cauchy: stats.cauchy.logpdf,
    dist.SoftLaplace: lambda z: -np.logaddexp(z, -z),
}


def integrate_truncated(log_density, loc, scale, low, high, values):
    """The log densities and the CDF at `values`, by quadrature over asinh of the offset."""
    mode = np.clip(loc, low, high)

    def compute_log_ratio(x):
        return log_density((x - loc) / scale) - log_density((mode - loc) / scale)

    def integrate_to(x):
        start, end = np.clip(np.arcsinh((np.array([low, x]) - mode) * 1e6), -45, 45)
        grid = np.linspace(start, end, 20_001)
        density = np.exp(compute_log_ratio(mode + np.sinh(grid) / 1e6)) * np.cosh(grid) / 1e6
        return integrate.simpson(density, x=grid)

    mass = integrate_to(high)
    return compute_log_ratio(values) - np.log(mass), np.array(
        list(map(integrate_to, values))
    ) / mass


@pytest.mark.parametrize(
    ("base", "dtype"), [*((base, np.float32) for base in LOG_DENSITIES), (dist.Normal, np.float64)]
)
def test_truncated_quantiles_and_densities_are_right_for_remote_and_narrow_intervals(base, dtype):
    def evaluate(loc, scale, low, high):
        truncation = build_truncation(dist.TruncatedDistribution(base(loc, scale), low, high))
        quantiles = truncation.compute_quantile(jnp.asarray(LEVELS, dtype))
        return quantiles, truncation.compute_log_density(quantiles)

    with jax.enable_x64(dtype is np.float64):
        results = run_unoptimized(jax.vmap(evaluate), *INTERVALS.T.astype(dtype))
    # In float32, log tails of up to 200 are rounded to 2e-5, and a mass is their difference.
    tolerance = 2e-4 if dtype is np.float32 else 1e-8
    for interval, quantiles, densities in zip(INTERVALS.astype(float), *results, strict=True):
        expected, cdf = integrate_truncated(LOG_DENSITIES[base], *interval, quantiles.astype(float))
        np.testing.assert_allclose(densities, expected, atol=tolerance, err_msg=str(interval))
        np.testing.assert_allclose(cdf, LEVELS, atol=tolerance, err_msg=str(interval))


def test_the_truncated_normal_has_the_gradient_of_its_density():
    def compute_log_density(loc, scale, low, high, value):
        return observe_value(lambda: dist.TruncatedNormal(loc, scale, low=low, high=high), value)[0]

    intervals = INTERVALS[[0, 1, 2, 3, 9, 10]]
    loc, scale, low, high = intervals.T.astype(float)
    values = np.clip(loc + scale, low + 0.01, high - 0.01)
    differentiate = jax.vmap(jax.grad(compute_log_density, argnums=(0, 1, 2, 3)))
    gradients = run_unoptimized(differentiate, *intervals.T, values)
    means = stats.truncnorm.mean((low - loc) / scale, (high - loc) / scale, loc, scale)
    assert np.isfinite(gradients).all()
    np.testing.assert_allclose(gradients[0], (values - means) / scale**2, rtol=1e-3)


def test_a_normal_truncated_20_sds_away_has_the_right_mean_and_gradient():
    def draw_value(params, inputs):
        x = numpyro.sample("x", dist.TruncatedNormal(params["loc"], 0.1, low=0.0))
        numpyro.sample("y", dist.Normal(0 * x, 1.0))
        return x

    def estimate_mean(loc, key):
        result = smcgpu.filter(key, memoryless(draw_value), {"y": [0.0]}, {"loc": loc})
        return result.mean[0]

    estimate = jax.vmap(functools.partial(jax.value_and_grad(estimate_mean), -2.0))
    means, gradients = run_unoptimized(estimate, jax.random.split(KEY, 40))
    mean, variance = stats.truncnorm.stats(20, np.inf, -2, 0.1)
    assert_mean(means, mean)
    assert_mean(gradients, variance / 0.1**2)


CENSORED_BASES = {
    "Normal": (lambda: dist.Normal(1.0, 2.0), stats.norm(1, 2), 25.0),
    "LogNormal": (lambda: dist.LogNormal(0.0, 0.5), stats.lognorm(0.5), 300.0),
    "HalfNormal": (lambda: dist.HalfNormal(2.0), stats.halfnorm(0, 2), 25.0),
    "StudentT": (lambda: dist.StudentT(9.0), stats.t(9), 100.0),
    "Exponential": (lambda: dist.Exponential(2.0), stats.expon(0, 0.5), 100.0),
    "Weibull": (lambda: dist.Weibull(2.0, 1.5), stats.weibull_min(1.5, 0, 2), 40.0),
    "Gompertz": (lambda: dist.Gompertz(0.5, 0.4), stats.gompertz(0.5, 0, 2.5), 12.0),
    "Pareto": (lambda: dist.Pareto(0.5, 5.0), stats.pareto(5, 0, 0.5), 100.0),
    "Gumbel": (lambda: dist.Gumbel(1.0, 2.0), stats.gumbel_r(1, 2), 60.0),
    "Gamma": (lambda: dist.Gamma(2.0, 1.5), stats.gamma(2, 0, 1 / 1.5), 30.0),
    "InverseGamma": (lambda: dist.InverseGamma(6.0, 2.0), stats.invgamma(6, 0, 2), 100.0),
    "Poisson": (lambda: dist.Poisson(2.0), stats.poisson(2), 20.0),
    "HalfCauchy": (lambda: dist.HalfCauchy(2.0), stats.halfcauchy(0, 2), 5.0),
}


@pytest.mark.parametrize("name", CENSORED_BASES)
def test_censored_probabilities_are_right_at_zero_at_infinity_and_in_the_tail(name):
    build_base, exact, far = CENSORED_BASES[name]
    # left_censored, right_censored, lower, upper, probability
    cases = np.array(
        [
            (0, 0, 0, 2, exact.cdf(2) - exact.cdf(0)),
            (0, 0, -np.inf, 2, exact.cdf(2)),
            (1, 0, -np.inf, 2, exact.cdf(2)),
            (1, 0, 0, 2, exact.cdf(2)),
            (0, 1, 0, np.inf, exact.sf(0)),
            (0, 1, far, np.inf, exact.sf(far)),
            (0, 0, far, 2 * far, exact.sf(far) - exact.sf(2 * far)),
            (1, 1, 1, 2, exact.cdf(1) + exact.sf(2)),
            (0, 0, 1, 1, exact.pmf(1) if name == "Poisson" else exact.pdf(1)),
            (0, 0, 2, 1, 0.0),
        ]
    )

    def observe_interval(case):
        def build_interval():
            return dist.IntervalCensoredDistribution(build_base(), case[0], case[1])

        return observe_value(build_interval, case[2:4])[0]

    with np.errstate(divide="ignore"):
        expected = np.log(cases[:, 4])
    actual = run_unoptimized(jax.vmap(observe_interval), cases)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def test_censored_data_gives_the_exact_evidence_and_gradient():
    bounds = np.array([[0, 2], [3, np.inf], [1, 1.001], [-np.inf, 1]], np.float32)

    def build_interval(params):
        return dist.IntervalCensoredDistribution(dist.LogNormal(params["loc"], 1.0), False, False)

    def estimate_evidence(loc):
        return smcgpu.filter(
            KEY, observing(build_interval), {"y": bounds}, {"loc": loc}
        ).log_evidence

    def compute_exact(loc):
        return np.log(np.diff(stats.lognorm(1, 0, np.exp(loc)).cdf(bounds.astype(float)))).sum()

    evidence, gradient = run_unoptimized(jax.value_and_grad(estimate_evidence), 0.3)
    np.testing.assert_allclose(evidence, compute_exact(0.3), rtol=1e-5)
    np.testing.assert_allclose(
        gradient, (compute_exact(0.3001) - compute_exact(0.2999)) / 2e-4, 1e-4
    )
