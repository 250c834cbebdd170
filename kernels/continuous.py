"""Gamma, beta, Dirichlet and Student t draws: loop-free, and differentiable in their parameters."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array

from .numerics import Shape, plain_log, polynomial, real_type
from .random import Counter, normal, unit_interval
from .staging import stage

_LIFT = 2  # the fitted quantile serves concentrations from here up; one word lifts by one
_TERMS = (14, 9, 6, 3)  # powers of the normal score fitted for each power of 1 / concentration


def gamma(counter: Counter, shape: Shape, concentration: Array, rate: Array) -> Array:
    scale, exponent = _scaled_log_gamma(counter, shape, concentration)
    return _positive(scale / rate * jnp.exp(exponent))


def beta(counter: Counter, shape: Shape, successes: Array, failures: Array) -> Array:
    value = beta_and_complement(counter, shape, successes, failures)[0]
    return jnp.minimum(_positive(value), 1 - np.finfo(real_type()).epsneg)


def beta_and_complement(
    counter: Counter, shape: Shape, successes: Array, failures: Array
) -> tuple[Array, Array]:
    scale1, exponent1 = _scaled_log_gamma(counter.fork("successes"), shape, successes)
    scale0, exponent0 = _scaled_log_gamma(counter.fork("failures"), shape, failures)
    top = jnp.maximum(exponent1, exponent0)
    mass1, mass0 = scale1 * jnp.exp(exponent1 - top), scale0 * jnp.exp(exponent0 - top)
    return mass1 / (mass1 + mass0), mass0 / (mass1 + mass0)


def dirichlet(
    counter: Counter, shape: Shape, concentration: Array, where: Array | bool = True
) -> Array:
    """A point of the simplex on the last axis of `shape`, spread over the elements in `where`."""
    scale, exponent = _scaled_log_gamma(counter, shape, concentration)
    exponent = jnp.where(where, exponent, np.finfo(real_type()).min)
    mass = scale * jnp.exp(exponent - exponent.max(-1, keepdims=True))
    return _positive(mass / mass.sum(-1, keepdims=True))


def student_t(counter: Counter, shape: Shape, df: Array) -> Array:
    scale, exponent = _scaled_log_gamma(counter.fork("spread"), shape, df / 2)
    return normal(counter, shape) * jnp.sqrt(df / (2 * scale)) * jnp.exp(-exponent / 2)


def log_gamma_quantile(score: Array, concentration: Array) -> Array:
    """log(x / concentration) for the gamma quantile x at a normal score; concentration >= 2.

    The form is that of Temme's (1992) uniform expansion, a series in 1 / concentration whose
    coefficients are functions of `score / sqrt(concentration)`.
    """
    inverse = 1 / concentration
    reach = score * jnp.sqrt(inverse)
    leading, *corrections = (polynomial(reach, row) for row in _quantile_coefficients())
    return reach + (reach * reach * leading + inverse * polynomial(inverse, corrections))


@functools.partial(jax.jit, static_argnames="shape")
def _scaled_log_gamma(counter: Counter, shape: Shape, concentration: Array) -> tuple[Array, Array]:
    """A gamma draw as `scale * exp(exponent)`: tiny ones do not vanish, nor huge ones blur."""
    lifted = concentration + _LIFT
    exponent = log_gamma_quantile(stage(normal(counter.fork("lifted"), shape)), lifted)
    # Gamma(a) is Gamma(a + 1) times U ** (1 / a).
    for step, word in enumerate(counter.fork("lowered").words(shape)):
        exponent += plain_log(unit_interval(word)) / (concentration + step)
    return lifted, stage(exponent)


@functools.cache
def _quantile_coefficients() -> list[list[float]]:
    """Fit `log_gamma_quantile` to SciPy's quantiles, most closely where draws are likeliest."""
    scores, spreads = np.linspace(-6.8, 6.8, 69), np.linspace(0.02, _LIFT**-0.5, 24)
    score, spread = (axis.ravel() for axis in np.meshgrid(scores, spreads))
    concentration, reach, tail = spread**-2, score * spread, scipy.special.ndtr(-abs(score))
    quantile = np.where(
        score < 0,
        scipy.special.gammaincinv(concentration, tail),
        scipy.special.gammainccinv(concentration, tail),
    )
    factors = [reach**2] + [concentration**-order for order in range(1, len(_TERMS))]
    basis = [f * reach**power for f, n in zip(factors, _TERMS, strict=True) for power in range(n)]
    weight = (np.sqrt(tail) + 1e-3) / spread
    target = np.log(quantile / concentration) - reach
    fit = np.linalg.lstsq((np.array(basis) * weight).T, target * weight, rcond=None)[0]
    return [row.tolist() for row in np.split(fit, np.cumsum(_TERMS)[:-1])]


def _positive(draw: Array) -> Array:
    return jnp.maximum(draw, np.finfo(real_type()).tiny)
