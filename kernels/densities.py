"""Log densities that keep their precision in float32 at any count or concentration.

The textbook formulas subtract log factorials of order 1e8 to get an answer of order 10. These use
the saddle-point form of Loader (2000, "Fast and accurate computation of binomial probabilities"),
whose terms are no larger than the answer. Each is minus infinity outside its support.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .numerics import as_real, count_minus, count_type, deviance_curvature, polynomial

LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)

_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360)
_STIRLING_FROM = 8
_SUM_TOLERANCE = 1e-4


def normal(value: Array, loc: Array, scale: Array) -> Array:
    """A scale of zero is a point mass."""
    density = -0.5 * jnp.square((value - loc) / scale) - jnp.log(scale) - LOG_SQRT_TWO_PI
    return jnp.where(scale == 0, point_mass(value, loc), density)


def point_mass(value: Array, point: Array) -> Array:
    return as_real(jnp.where(value == point, 0.0, -jnp.inf))


def student_t(value: Array, df: Array, loc: Array, scale: Array) -> Array:
    squares = jnp.square((value - loc) / scale)
    return student_t_normaliser(df) - jnp.log(scale) - (df + 1) / 2 * jnp.log1p(squares / df)


def student_t_normaliser(df: Array) -> Array:
    half = df / 2
    remainders = _factorial_remainder(half + 0.5) - _factorial_remainder(half)
    return remainders + (half - 0.5) * jnp.log1p(1 / df) - (0.5 + LOG_SQRT_TWO_PI)


@jax.jit
def gamma(value: Array, concentration: Array, rate: Array) -> Array:
    x = jnp.where(value > 0, value, 1.0)
    mass = _poisson_term(concentration, rate * x, concentration - rate * x)
    at_zero = jnp.where(concentration < 1, jnp.inf, -jnp.inf)
    at_zero = jnp.where(concentration == 1, jnp.log(rate), at_zero)
    edge = jnp.where(value == 0, at_zero, -jnp.inf)
    return jnp.where(value > 0, mass + (jnp.log(concentration) - jnp.log(x)), edge)


def beta(value: Array, successes: Array, failures: Array) -> Array:
    total = successes + failures
    density = gamma(value, successes, total) + gamma(1 - value, failures, total)
    return density + (_factorial_remainder(total) - jnp.log(total))


def dirichlet(value: Array, concentration: Array, present: Array | None = None) -> Array:
    """The density of the elements in `present`, by default all, with the others lumped as one."""
    total = concentration.sum(-1)
    present = jnp.ones(value.shape, bool) if present is None else present
    seen = jnp.where(present, gamma(value, concentration, total[..., None]), 0.0).sum(-1)
    rest, whole = 1 - jnp.where(present, value, 0.0).sum(-1), present.all(-1)
    unseen = jnp.where(whole, 1.0, jnp.where(present, 0.0, concentration).sum(-1))
    closed = jnp.where(abs(rest) < _SUM_TOLERANCE, 0.0, -jnp.inf)
    lumped = jnp.where(whole, closed, gamma(rest, unseen, total))
    return seen + lumped + (_factorial_remainder(total) - jnp.log(total))


def bernoulli(value: Array, p: Array) -> Array:
    # The inner selections keep the untaken logarithm's infinite slope out of the gradient.
    success = jnp.log(jnp.where(value == 1, p, 1.0))
    failure = jnp.log1p(-jnp.where(value == 0, p, 0.0))
    return jnp.where((value == 0) | (value == 1), success + failure, -jnp.inf)


def bernoulli_logits(value: Array, logits: Array) -> Array:
    mass = jax.nn.log_sigmoid(jnp.where(value == 1, logits, -logits))
    return jnp.where((value == 0) | (value == 1), mass, -jnp.inf)


def geometric(value: Array, log_success: Array, log_failure: Array) -> Array:
    mass = log_success + value * jnp.where(value == 0, 0.0, log_failure)
    return jnp.where(is_count(value), mass, -jnp.inf)


@jax.jit
def poisson(value: Array, rate: Array) -> Array:
    count = jnp.maximum(value, 0)
    mass = _poisson_term(as_real(count), rate, count_minus(count, rate))
    return jnp.where(is_count(value), mass, -jnp.inf)


@jax.jit
def binomial(value: Array, trials: Array, p: Array, q: Array) -> Array:
    """`q` is 1 - `p`. The caller gives both, since only it knows the smaller one precisely."""
    n = as_real(trials)
    hits = jnp.clip(value, 0, trials)
    misses = trials - hits
    excess = jnp.where(p < q, count_minus(hits, n * p), -count_minus(misses, n * q))
    mass = _binomial_term(as_real(hits), as_real(misses), p, q, excess)
    return jnp.where(is_count(value) & (value <= trials), mass, -jnp.inf)


def binomial_logits(value: Array, trials: Array, logits: Array) -> Array:
    # Past 60 the rarer outcome's probability nears underflow, and the log mass is a straight line.
    inner = jnp.clip(logits, -60.0, 60.0)
    rare = as_real(jnp.where(logits < 0, value, trials - value))
    beyond = rare * jnp.where(rare > 0, abs(logits - inner), 0.0)
    return binomial(value, trials, jax.nn.sigmoid(inner), jax.nn.sigmoid(-inner)) - beyond


@jax.jit
def negative_binomial(value: Array, mean: Array, concentration: Array) -> Array:
    count = jnp.maximum(value, 0)
    p, q = mean / (mean + concentration), concentration / (mean + concentration)
    mass = _binomial_term(as_real(count), concentration, p, q, q * count_minus(count, mean))
    return jnp.where(is_count(value), mass - jnp.log1p(count / concentration), -jnp.inf)


def beta_binomial(value: Array, trials: Array, successes: Array, failures: Array) -> Array:
    """By Bayes' rule: likelihood times prior over posterior, read at the posterior's mean."""
    hits = as_real(jnp.clip(value, 0, trials))
    later_successes, later_failures = successes + hits, failures + (trials - hits)
    total, later_total = successes + failures, later_successes + later_failures
    p, q = later_successes / later_total, later_failures / later_total
    prior = _binomial_term(successes, failures, p, q, successes * q - failures * p)
    posterior = _binomial_term(later_successes, later_failures, p, q, jnp.zeros_like(p))
    rescaling = jnp.log((successes / total) * (failures / later_failures) / p)
    return binomial(value, trials, p, q) + prior - posterior + rescaling


def categorical(value: Array, log_probs: Array) -> Array:
    last = log_probs.shape[-1] - 1
    shape = jnp.broadcast_shapes(value.shape, log_probs.shape[:-1])
    index = jnp.broadcast_to(jnp.clip(value, 0, last).astype(count_type()), shape)
    table = jnp.expand_dims(log_probs, range(len(shape) + 1 - log_probs.ndim))
    mass = jnp.take_along_axis(table, index[..., None], axis=-1, mode="clip")[..., 0]
    return jnp.where(is_count(value) & (value <= last), mass, -jnp.inf)


def multinomial(value: Array, trials: Array, probs: Array, present: Array | None = None) -> Array:
    """The mass of the elements in `present`, by default all, with the others lumped as one."""
    n = as_real(trials)
    present = jnp.ones(value.shape, bool) if present is None else present
    seen = jnp.where(present, poisson(value, n[..., None] * probs), 0.0).sum(-1)
    rest = trials - jnp.where(present, value, 0).sum(-1)
    lumped = poisson(rest, n * jnp.where(present, 0.0, probs).sum(-1))
    return seen + lumped + _factorial_remainder(n)


def dirichlet_multinomial(value: Array, trials: Array, concentration: Array) -> Array:
    """Independent negative binomials, conditioned on their sum."""
    n, total = as_real(trials), concentration.sum(-1)
    means = concentration * (n / total)[..., None]
    mass = negative_binomial(value, means, concentration).sum(-1)
    return jnp.where(value.sum(-1) == trials, mass - negative_binomial(trials, n, total), -jnp.inf)


def is_count(value: Array) -> Array:
    whole = jnp.issubdtype(value.dtype, jnp.integer) or value == jnp.floor(value)
    return (value >= 0) & whole


def is_simplex(probs: Array) -> Array:
    return (probs >= 0).all(-1) & (abs(probs.sum(-1) - 1) < _SUM_TOLERANCE)


def _binomial_term(hits: Array, misses: Array, p: Array, q: Array, excess: Array) -> Array:
    n = hits + misses
    both = _poisson_term(hits, n * p, excess) + _poisson_term(misses, n * q, -excess)
    return both + _factorial_remainder(n)


def _poisson_term(x: Array, mean: Array, excess: Array) -> Array:
    """log(mean**x exp(-mean) / x!) for real x >= 0, given `excess` = x - mean without rounding."""
    limits = np.finfo(x.dtype)
    positive_x = jnp.where(x > 0, x, 1.0)
    positive_mean = jnp.where(mean > 0, jnp.minimum(mean, limits.max), 1.0)
    skew = excess / (positive_x + positive_mean)
    near = excess * skew * deviance_curvature(skew, terms=5 if x.dtype == np.float32 else 12)
    floor = jnp.maximum(positive_mean, 1e-12)  # dividing by less could overflow
    ratio = jnp.maximum(positive_x / floor, limits.tiny)  # it underflows where `mean` is huge
    far = x * (jnp.log(ratio) + jnp.log(floor / positive_mean)) - excess
    deviance = jnp.where(mean > 0, jnp.where(abs(skew) < 0.25, near, far), jnp.inf)
    return jnp.where(x > 0, -deviance - _factorial_remainder(x), -mean)


@jax.jit
def _factorial_remainder(x: Array) -> Array:
    """log(x!) - (x log x - x) for real x >= 0."""
    small = x < _STIRLING_FROM
    y = jnp.where(small, x + _STIRLING_FROM, x)
    inverse = 1 / y
    stirling = LOG_SQRT_TWO_PI + 0.5 * jnp.log(y) + inverse * polynomial(inverse**2, _STIRLING)
    # Below 8, step down from x + 8 by x! = (x + 1)! / (x + 1).
    steps = functools.reduce(jnp.multiply, [(x + i) * inverse for i in range(1, _STIRLING_FROM)])
    descent = -x * jnp.log(jnp.maximum(x * inverse, 1e-30)) - jnp.log(steps) - _STIRLING_FROM
    return jnp.where(x > 0, stirling + jnp.where(small, descent, 0.0), 0.0)
