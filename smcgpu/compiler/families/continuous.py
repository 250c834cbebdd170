"""The families of real values that have kernels of their own."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import biject_to, constraints

from smcgpu.compiler.families.family import Family, Readers, nonnegative, positive
from smcgpu.kernels import (
    continuous,
    densities,
    inverse_wishart,
    multivariate_normal,
    random,
    supports,
)
from smcgpu.kernels.matrices import cholesky, diagonal
from smcgpu.kernels.numerics import Shape, as_real
from smcgpu.kernels.random import Counter


def blurred(value: Array, loc: Array, scale: Array) -> Array:
    rounding = np.finfo(value.dtype).eps * abs(value)
    return (scale > 0) & (scale < 2 * rounding) & (abs(value - loc) <= 8 * rounding)


def _mapped(
    name: str,
    base: Family,
    forward: Callable[[Array], Array],
    inverse: Callable[[Array], Array],
    log_slope: Callable[[Array], Array],
) -> Family:
    """The positive values `forward(x)` for x from `base`. `log_slope` is that of `inverse`."""

    def log_density(value: Array, *parameters: Array) -> Array:
        inside = jnp.where(value > 0, value, 1.0)
        density = base.log_density(inverse(inside), *parameters) + log_slope(inside)
        return jnp.where(value > 0, density, -jnp.inf)

    def draw(counter: Counter, shape: Shape, *parameters: Array) -> Array:
        return forward(base.draw(counter, shape, *parameters))

    return dataclasses.replace(
        base, name=name, draw=draw, log_density=log_density, blurred=None, support=supports.POSITIVE
    )


def _has_overflowed(value: Array, loc: Array, scale: Array) -> Array:
    return jnp.isinf(loc) | (scale == jnp.inf)


def _limit_df(df: Array) -> Array:
    """A Student t is normal to within rounding long before `df` overflows."""
    return jnp.minimum(df, 1e18)


def _is_fraction(value: Array) -> Array:
    return (value > 0) & (value < 1)


def _laplace(counter: Counter, shape: Shape) -> Array:
    size, sign = counter.words(shape)
    return jnp.log(random.unit_interval(size)) * as_real(jnp.where(sign >> 31, 1, -1))


def _complete_dirichlet(counter: Counter, value: Array, present: Array, weights: Array) -> Array:
    rest = 1 - jnp.where(present, value, 0.0).sum(-1, keepdims=True)
    return rest * continuous.dirichlet(counter, value.shape, weights, where=~present)


def _support_of(transform: Any) -> supports.Support:
    return supports.Support(
        lambda x, *_: transform(x),
        lambda value, *_: transform.inv(value),
        lambda x, *_: transform.log_abs_det_jacobian(x, transform(x)),
    )


def _symmetric(matrix: Array) -> Array:
    sds = jnp.sqrt(abs(diagonal(matrix)))
    return (abs(matrix - matrix.mT) <= 1e-3 * sds[..., None] * sds[..., None, :]).all((-2, -1))


NORMAL = Family(
    "Normal",
    "a finite loc, and a finite scale that is not negative",
    valid=lambda loc, scale: jnp.isfinite(loc) & nonnegative(scale),
    draw=lambda counter, shape, loc, scale: loc + scale * random.normal(counter, shape),
    log_density=densities.normal,
    blurred=blurred,
    overflowed=_has_overflowed,
    support=supports.REAL,
    has_density=lambda loc, scale: scale > 0,
)
HALF_NORMAL = Family(
    "HalfNormal",
    "a positive, finite scale",
    valid=positive,
    draw=lambda counter, shape, scale: scale * abs(random.normal(counter, shape)),
    log_density=lambda x, scale: jnp.where(
        x >= 0, densities.normal(x, jnp.zeros_like(x), scale) + math.log(2), -jnp.inf
    ),
    overflowed=lambda x, scale: scale == jnp.inf,
    underflowed=lambda x, scale: (scale == 0) & (x != 0),
    support=supports.POSITIVE,
)
STUDENT_T = Family(
    "StudentT",
    "a positive df, a finite loc, and a positive, finite scale",
    valid=lambda df, loc, scale: (df > 0) & jnp.isfinite(loc) & positive(scale),
    draw=lambda counter, shape, df, loc, scale: (
        loc + scale * continuous.student_t(counter, shape, _limit_df(df))
    ),
    log_density=lambda x, df, loc, scale: densities.student_t(x, _limit_df(df), loc, scale),
    blurred=lambda x, df, loc, scale: blurred(x, loc, scale),
    overflowed=lambda x, df, loc, scale: _has_overflowed(x, loc, scale),
    underflowed=lambda x, df, loc, scale: ((scale == 0) | (df == 0)) & (x != loc),
    support=supports.REAL,
)
LAPLACE = Family(
    "Laplace",
    "a finite loc, and a positive, finite scale",
    valid=lambda loc, scale: jnp.isfinite(loc) & positive(scale),
    draw=lambda counter, shape, loc, scale: loc + scale * _laplace(counter, shape),
    log_density=lambda x, loc, scale: -abs(x - loc) / scale - jnp.log(2 * scale),
    blurred=blurred,
    overflowed=_has_overflowed,
    underflowed=lambda x, loc, scale: (scale == 0) & (x != loc),
    support=supports.REAL,
)
UNIFORM = Family(
    "Uniform",
    "finite bounds, with low below high",
    valid=lambda low, high: positive(high - low),
    draw=lambda counter, shape, low, high: low + (high - low) * random.uniform(counter, shape),
    log_density=lambda x, low, high: jnp.where(
        (low <= x) & (x <= high), -jnp.log(high - low), -jnp.inf
    ),
    overflowed=lambda x, low, high: (high - low == jnp.inf) | (low == jnp.inf) | (high == -jnp.inf),
    underflowed=lambda x, low, high: (low == high) & (x != low),
    support=supports.INTERVAL,
    edges=(0, 1),
)
EXPONENTIAL = Family(
    "Exponential",
    "a positive, finite rate",
    valid=positive,
    draw=lambda counter, shape, rate: random.exponential(counter, shape) / rate,
    log_density=lambda x, rate: jnp.where(x >= 0, jnp.log(rate) - rate * x, -jnp.inf),
    overflowed=lambda x, rate: (rate == jnp.inf) & (x != 0),
    underflowed=lambda x, rate: rate == 0,
    support=supports.POSITIVE,
)
GAMMA = Family(
    "Gamma",
    "a positive, finite concentration and rate",
    valid=lambda concentration, rate: positive(concentration) & positive(rate),
    draw=continuous.gamma,
    log_density=densities.gamma,
    overflowed=lambda x, shape, rate: (jnp.maximum(shape, rate) == jnp.inf) & (x != 0),
    underflowed=lambda x, shape, rate: (jnp.minimum(shape, rate) == 0) & (x != 0),
    support=supports.POSITIVE,
)
BETA = Family(
    "Beta",
    "positive, finite concentrations",
    valid=lambda successes, failures: positive(successes) & positive(failures),
    draw=continuous.beta,
    log_density=densities.beta,
    overflowed=lambda x, successes, failures: (successes + failures == jnp.inf) & _is_fraction(x),
    underflowed=lambda x, successes, failures: (
        (jnp.minimum(successes, failures) == 0) & _is_fraction(x)
    ),
    support=supports.UNIT,
)
DIRICHLET = Family(
    "Dirichlet",
    "positive, finite concentrations",
    valid=lambda concentration: positive(concentration).all(-1),
    draw=continuous.dirichlet,
    log_density=densities.dirichlet,
    overflowed=lambda x, weights: (weights.sum(-1) == jnp.inf) & (x > 0).all(-1),
    underflowed=lambda x, weights: (weights.min(-1) == 0) & (x > 0).all(-1),
    event_rank=1,
    ranks=(1,),
    complete=_complete_dirichlet,
    support=supports.SIMPLEX,
)
MULTIVARIATE_NORMAL = Family(
    "MultivariateNormal",
    "a finite loc and a symmetric, positive semidefinite covariance",
    valid=lambda loc, lower: jnp.isfinite(loc).all(-1) & nonnegative(diagonal(lower)).all(-1),
    draw=multivariate_normal.draw,
    log_density=multivariate_normal.log_density,
    event_rank=1,
    ranks=(1, 2),
    blurred=lambda x, loc, lower: blurred(x, loc, diagonal(lower)).any(-1),
    complete=multivariate_normal.complete,
    overflowed=lambda x, loc, matrix: _has_overflowed(x, loc, diagonal(matrix)).any(-1),
    support=supports.REAL,
    has_density=lambda loc, lower: (diagonal(lower) > 0).all(-1),
)
# Given as a covariance, it may be singular, and a common factor in it can be seen.
MULTIVARIATE_NORMAL_COVARIANCE = dataclasses.replace(
    MULTIVARIATE_NORMAL,
    valid=lambda loc, matrix: _symmetric(matrix) & MULTIVARIATE_NORMAL.valid(loc, cholesky(matrix)),
    draw=lambda counter, shape, loc, matrix: multivariate_normal.draw(
        counter, shape, loc, cholesky(matrix)
    ),
    log_density=lambda x, loc, matrix, *present: multivariate_normal.log_density(
        x, loc, cholesky(matrix), *present
    ),
    blurred=lambda x, loc, matrix: blurred(x, loc, jnp.sqrt(diagonal(matrix))).any(-1),
    complete=lambda counter, x, present, loc, matrix: multivariate_normal.complete(
        counter, x, present, loc, cholesky(matrix)
    ),
    has_density=lambda loc, matrix: (diagonal(cholesky(matrix)) > 0).all(-1),
)
INVERSE_WISHART = Family(
    "InverseWishart",
    "a positive definite scale, and a concentration above its size less one",
    valid=lambda df, scale: (
        positive(df + 1 - scale.shape[-1]) & positive(diagonal(cholesky(scale))).all(-1)
    ),
    draw=inverse_wishart.draw,
    log_density=lambda x, df, scale: jnp.where(
        _symmetric(x), inverse_wishart.log_density(x, df, scale), -jnp.inf
    ),
    overflowed=lambda x, df, scale: (df == jnp.inf) | (diagonal(scale) == jnp.inf).any(-1),
    event_rank=2,
    ranks=(0, 2),
    support=_support_of(biject_to(constraints.positive_definite)),
)
LOG_NORMAL = _mapped("LogNormal", NORMAL, jnp.exp, jnp.log, lambda x: -jnp.log(x))
INVERSE_GAMMA = _mapped(
    "InverseGamma", GAMMA, jnp.reciprocal, jnp.reciprocal, lambda x: -2 * jnp.log(x)
)


def _reader(family: Family, *names: str) -> Callable[[Any], tuple[Family, tuple[Array, ...]]]:
    return lambda d: (family, tuple(as_real(getattr(d, name)) for name in names))


READERS: Readers = {
    dist.Normal: _reader(NORMAL, "loc", "scale"),
    dist.HalfNormal: _reader(HALF_NORMAL, "scale"),
    dist.LogNormal: _reader(LOG_NORMAL, "loc", "scale"),
    dist.StudentT: _reader(STUDENT_T, "df", "loc", "scale"),
    dist.Laplace: _reader(LAPLACE, "loc", "scale"),
    dist.Uniform: _reader(UNIFORM, "low", "high"),
    dist.Exponential: _reader(EXPONENTIAL, "rate"),
    dist.Gamma: _reader(GAMMA, "concentration", "rate"),
    dist.Chi2: _reader(GAMMA, "concentration", "rate"),
    dist.InverseGamma: _reader(INVERSE_GAMMA, "concentration", "rate"),
    dist.Beta: _reader(BETA, "concentration1", "concentration0"),
    dist.BetaProportion: _reader(BETA, "concentration1", "concentration0"),
    dist.InverseWishart: _reader(INVERSE_WISHART, "concentration", "scale_matrix"),
    dist.Dirichlet: _reader(DIRICHLET, "concentration"),
    dist.MultivariateNormal: lambda d: (
        _reader(MULTIVARIATE_NORMAL_COVARIANCE, "loc", "covariance_matrix")
        if "covariance_matrix" in vars(d)
        else _reader(MULTIVARIATE_NORMAL, "loc", "scale_tril")
    )(d),
}
