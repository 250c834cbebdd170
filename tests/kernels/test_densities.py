"""Float32 densities against the textbook formulas in 50 digits."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from mpmath import log, loggamma

from smcgpu.kernels import densities


def log_choose(n, k):
    return loggamma(n + 1) - loggamma(k + 1) - loggamma(n - k + 1)


def log_beta(a, b):
    return loggamma(a) + loggamma(b) - loggamma(a + b)


def near(rng, mean, sd, most=np.inf):
    return np.clip(np.round(mean + sd * rng.normal(0, 2, mean.shape)), 0, most).astype("i4")


def sizes(rng, low=1e-2, high=1e7):
    return np.exp(rng.uniform(np.log(low), np.log(high), 200)).astype("f4")


def poisson_case(rng):
    rate = sizes(rng, high=1e9)
    exact = lambda k, m: k * log(m) - m - loggamma(k + 1)  # noqa: E731
    return densities.poisson, exact, (near(rng, rate, rate**0.5 + 1), rate)


def binomial_case(rng):
    n, p = sizes(rng, 1).astype("i4"), rng.beta(0.5, 0.5, 200).astype("f4")
    return (
        lambda k, n, p: densities.binomial(k, n, p, 1 - p),
        lambda k, n, p: log_choose(n, k) + k * log(p) + (n - k) * log(1 - p),
        (near(rng, n * p, (n * p * (1 - p)) ** 0.5, n), n, p),
    )


def negative_binomial_case(rng):
    mean, r = sizes(rng), sizes(rng, 0.1)
    return (
        densities.negative_binomial,
        lambda k, m, r: log_choose(k + r - 1, k) + k * log(m / (m + r)) + r * log(r / (m + r)),
        (near(rng, mean, (mean + mean**2 / r) ** 0.5), mean, r),
    )


def beta_binomial_case(rng):
    n, a, b = sizes(rng, 1).astype("i4"), sizes(rng, 0.1, 1e5), sizes(rng, 0.1, 1e5)
    return (
        densities.beta_binomial,
        lambda k, n, a, b: log_choose(n, k) + log_beta(k + a, n - k + b) - log_beta(a, b),
        (rng.binomial(n, rng.beta(a, b)).astype("i4"), n, a, b),
    )


def gamma_case(rng):
    a, rate = sizes(rng, 0.2), sizes(rng, 1e-3, 1e3)
    return (
        densities.gamma,
        lambda x, a, b: a * log(b) + (a - 1) * log(x) - b * x - loggamma(a),
        ((rng.gamma(a) / rate).astype("f4"), a, rate),
    )


def beta_case(rng):
    a, b = sizes(rng, 0.5, 1e5), sizes(rng, 1, 1e5)
    return (
        densities.beta,
        lambda x, a, b: (a - 1) * log(x) + (b - 1) * log(1 - x) - log_beta(a, b),
        (np.minimum(rng.beta(a, b), 0.999999).astype("f4"), a, b),
    )


def student_t_case(rng):
    return (
        lambda x, df: densities.student_t(x, df, 0.0, 1.0),
        lambda x, df: -log(df) / 2 - log_beta(df / 2, 0.5) - (df + 1) / 2 * log(1 + x * x / df),
        (rng.normal(0, 2, 200).astype("f4"), sizes(rng, 0.1)),
    )


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    "case",
    [
        poisson_case,
        binomial_case,
        negative_binomial_case,
        beta_binomial_case,
        gamma_case,
        beta_case,
        student_t_case,
    ],
)
def test_the_error_is_that_of_rounding_the_arguments(case, x64):
    density, formula, arguments = case(np.random.default_rng(0))
    real = np.float64 if x64 else np.float32
    with jax.enable_x64(x64):
        found = jax.jit(density)(*(x if x.dtype == "i4" else x.astype(real) for x in arguments))
    eps = float(np.finfo(real).eps)
    with mpmath.workdps(50):
        for value, *point in zip(found.tolist(), *(x.tolist() for x in arguments), strict=True):
            exact = formula(*map(mpmath.mpf, point))
            nudged = [
                formula(*(mpmath.mpf(x) * (1 - eps * (i == j)) for j, x in enumerate(point)))
                for i in range(len(point))
                if isinstance(point[i], float)
            ]
            allowed = 4 * sum(abs(each - exact) for each in nudged) + 100 * eps * (1 + abs(exact))
            assert abs(value - exact) < allowed, point


@pytest.mark.parametrize(
    ("density", "arguments", "expected"),
    [
        (densities.poisson, (10**7, 1e7), -8.977986),
        (densities.poisson, (0, 0.0), 0.0),
        (densities.poisson, (1, 0.0), -np.inf),
        (densities.poisson, (1.5, 2.0), -np.inf),
        (densities.poisson, (-1, 2.0), -np.inf),
        (densities.poisson, (10**4, 1e-36), -911039.6),
        (densities.binomial_logits, (3849, 5e6, -8.0), -1031.617),
        (densities.binomial_logits, (2, 2, -200.0), -400.0),
        (densities.binomial_logits, (2, 2, np.inf), 0.0),
        (densities.binomial, (0, 0, 0.3, 0.7), 0.0),
        (densities.binomial, (7, 7, 1.0, 0.0), 0.0),
        (densities.binomial, (6, 7, 1.0, 0.0), -np.inf),
        (densities.binomial, (8, 7, 0.5, 0.5), -np.inf),
        (densities.negative_binomial, (0, 0.0, 2.0), 0.0),
        (densities.negative_binomial, (1, 0.0, 2.0), -np.inf),
        (densities.beta, (0.0, 1.0, 3.0), 1.098612),
        (densities.beta, (1.0, 1.0, 3.0), -np.inf),
        (densities.beta, (1.5, 2.0, 3.0), -np.inf),
        (densities.gamma, (0.0, 1.0, 2.0), 0.693147),
        (densities.gamma, (-1.0, 1.0, 2.0), -np.inf),
        (densities.bernoulli, (1, 0.0), -np.inf),
        (densities.normal, (1.0, 0.0, 0.0), -np.inf),
    ],
)
def test_known_values(density, arguments, expected):
    np.testing.assert_allclose(
        density(*map(jnp.asarray, arguments)), expected, rtol=2e-6, atol=2e-6
    )


@pytest.mark.parametrize(
    ("density", "at", "slope"),
    [
        (lambda m: densities.poisson(jnp.array(0), m), 0.0, -1.0),
        (lambda m: densities.poisson(jnp.array(10), m), 9.0, 1 / 9),
        (lambda m: densities.poisson(jnp.array(10), m), 2.0, 4.0),
        (lambda p: densities.binomial(jnp.array(0), jnp.array(5), p, 1 - p), 0.0, -5.0),
        (lambda p: densities.binomial(jnp.array(3), jnp.array(5), p, 1 - p), 0.5, 2.0),
        (lambda m: densities.negative_binomial(jnp.array(0), m, jnp.array(2.0)), 0.0, -1.0),
        (lambda a: densities.gamma(jnp.array(1.0), a, jnp.array(1.0)), 1.0, np.euler_gamma),
    ],
)
def test_gradients_are_right_up_to_the_boundary(density, at, slope):
    np.testing.assert_allclose(jax.grad(density)(at), slope, rtol=2e-5)
