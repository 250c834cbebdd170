import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from smcgpu.kernels.weights import CompensatedSum, Weights


@pytest.mark.parametrize("size", [1, 7, 9, 1000, 5000])
def test_summaries_match_numpy(size):
    rng = np.random.default_rng(size)
    logs, values = rng.normal(-200, 2, size).astype("f4"), rng.normal(size=(size, 2)).astype("f4")
    levels = (0.0, 0.1, 0.5, 0.975, 1.0)
    exact = np.exp(logs.astype(float))
    weights = jax.jit(Weights.from_log)(logs)
    mean, var = weights.moments(jnp.array(values))

    assert weights.peak == logs.max()
    np.testing.assert_allclose(weights.log_mean(), np.log(exact.mean()), rtol=1e-6)
    np.testing.assert_allclose(weights.ess(), exact.sum() ** 2 / (exact**2).sum(), rtol=1e-5)
    np.testing.assert_allclose(mean, np.average(values, 0, exact), atol=1e-6)
    np.testing.assert_allclose(var, np.average((values - mean) ** 2, 0, exact), rtol=1e-5)
    np.testing.assert_array_equal(
        weights.quantiles(jnp.array(values), levels),
        np.quantile(values, levels, axis=0, weights=exact, method="inverted_cdf"),
    )


def test_the_dead_do_not_count_whatever_they_hold():
    weights = Weights.from_log(jnp.array([0.0, -jnp.inf, 0.0, -jnp.inf]))
    values = jnp.array([1.0, jnp.nan, 3.0, -jnp.inf])
    assert tuple(map(float, weights.moments(values))) == (2.0, 1.0)
    assert weights.quantiles(values, (0.0, 1.0)).tolist() == [1.0, 3.0]


def test_a_million_terms_sum_to_the_last_bit():
    terms = np.random.default_rng(0).normal(-1.7, 0.1, 10**6).astype("f4")
    total = jax.lax.scan(lambda s, x: (s.plus(x), None), CompensatedSum.of(jnp.float32(0)), terms)[
        0
    ]
    np.testing.assert_allclose(total.rounded, math.fsum(terms.tolist()), rtol=1.2e-7)
