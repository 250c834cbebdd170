"""A typical value and a scale for a draw from each family, which the rounding analysis uses."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from smcgpu.compiler.families import continuous, delta, discrete
from smcgpu.compiler.families.family import Family
from smcgpu.kernels.matrices import diagonal


def _describe_binomial(trial_count: Array | float, probability: Array) -> tuple[Array, Array]:
    mean = trial_count * probability
    return mean, jnp.sqrt(mean * (1 - probability))


def _describe_negative_binomial(concentration: Array, odds: Array) -> tuple[Array, Array]:
    return concentration * odds, jnp.sqrt(concentration * odds * (1 + odds))


def _describe_beta(successes: Array, failures: Array) -> tuple[Array, Array]:
    mean, sd = _describe_binomial(1.0, successes / (successes + failures))
    return mean, sd / jnp.sqrt(successes + failures + 1)


def _describe_categorical(weights: Array) -> tuple[Array, Array]:
    return weights.argmax(-1).astype(weights.dtype), jnp.ones(())


# Functions of a family's parameters, cast to floats. A draw from any other family is unknown.
CENTER_AND_SCALE: dict[Family, Callable[..., tuple[Array, Array]]] = {
    continuous.NORMAL: lambda loc, scale: (loc, scale),
    continuous.LAPLACE: lambda loc, scale: (loc, scale),
    continuous.STUDENT_T: lambda df, loc, scale: (loc, scale),
    continuous.MULTIVARIATE_NORMAL: lambda loc, lower: (loc, jnp.sqrt((lower * lower).sum(-1))),
    continuous.MULTIVARIATE_NORMAL_COVARIANCE: lambda loc, cov: (loc, jnp.sqrt(diagonal(cov))),
    continuous.LOG_NORMAL: lambda loc, scale: (jnp.exp(loc), jnp.exp(loc) * scale),
    continuous.HALF_NORMAL: lambda scale: (scale, scale),
    continuous.UNIFORM: lambda low, high: ((low + high) / 2, (high - low) / 2),
    continuous.EXPONENTIAL: lambda rate: (1 / rate, 1 / rate),
    continuous.GAMMA: lambda shape, rate: (shape / rate, jnp.sqrt(shape) / rate),
    continuous.INVERSE_GAMMA: lambda shape, rate: (rate / shape, rate / shape**1.5),
    continuous.BETA: _describe_beta,
    delta.REAL: lambda point, log_density: (point, jnp.zeros(())),
    delta.WHOLE: lambda point, log_density: (point, jnp.zeros(())),
    discrete.BERNOULLI: lambda probability: _describe_binomial(1.0, probability),
    discrete.BERNOULLI_LOGITS: lambda logits: _describe_binomial(1.0, jax.nn.sigmoid(logits)),
    discrete.BINOMIAL: _describe_binomial,
    discrete.BINOMIAL_LOGITS: lambda n, logits: _describe_binomial(n, jax.nn.sigmoid(logits)),
    discrete.POISSON: lambda rate: (rate, jnp.sqrt(rate)),
    discrete.NEGATIVE_BINOMIAL: _describe_negative_binomial,
    discrete.CATEGORICAL: _describe_categorical,
    discrete.CATEGORICAL_LOGITS: _describe_categorical,
}
