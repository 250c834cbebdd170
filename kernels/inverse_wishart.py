"""The inverse Wishart, and the multivariate Student t that is its predictive."""

import math

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import multigammaln

from .continuous import gamma
from .densities import student_t_normaliser
from .matrices import cholesky, diagonal, gram, solve_lower
from .numerics import Shape
from .random import Counter, normal


def draw(counter: Counter, shape: Shape, df: Array, scale: Array) -> Array:
    """By Bartlett's decomposition."""
    size = shape[-1]
    squares = gamma(
        counter.fork("diagonal"), shape[:-1], (df[..., None] - jnp.arange(size)) / 2, jnp.array(0.5)
    )
    bartlett = jnp.tril(normal(counter, shape), -1) + jnp.sqrt(squares)[..., None] * jnp.eye(size)
    return gram(solve_lower(bartlett[..., None, :, :], cholesky(scale)))


def log_density(value: Array, df: Array, scale: Array) -> Array:
    size, lower, scale_lower = value.shape[-1], cholesky(value), cholesky(scale)
    trace = jnp.square(solve_lower(lower[..., None, :, :], scale_lower.mT)).sum((-2, -1))
    logs = df * jnp.log(diagonal(scale_lower)).sum(-1) - (df + size + 1) * jnp.log(
        diagonal(lower)
    ).sum(-1)
    density = logs - trace / 2 - df * size / 2 * math.log(2) - multigammaln(df / 2, size)
    return jnp.where((diagonal(lower) > 0).all(-1), density, -jnp.inf)


def log_predictive(value: Array, df: Array, scale: Array) -> Array:
    """The density of a zero-mean normal vector whose covariance is integrated out."""
    size, lower = value.shape[-1], cholesky(scale)
    steps = df - jnp.arange(size)
    normaliser = (student_t_normaliser(steps) + jnp.log(steps) / 2 - jnp.log(diagonal(lower))).sum()
    return normaliser - (df + 1) / 2 * jnp.log1p(jnp.square(solve_lower(lower, value)).sum())
