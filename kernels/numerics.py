"""Number types and the small pieces of arithmetic that the other kernels share."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

Shape = tuple[int, ...]


def real_type() -> np.dtype:
    """float32, or float64 when JAX's 64-bit switch is on."""
    return jax.dtypes.canonicalize_dtype(float)


def count_type() -> np.dtype:
    """int32, or int64 when JAX's 64-bit switch is on."""
    return jax.dtypes.canonicalize_dtype(int)


def largest_mean_count() -> float:
    """The largest mean whose counts, tails included, fit `count_type`."""
    return 0.99 * np.iinfo(count_type()).max


def as_real(value: ArrayLike) -> Array:
    return jnp.asarray(value, real_type())


def polynomial(x: Array, coefficients: Sequence[float | Array]) -> Array:
    """Sum `coefficients[i] * x**i`, unrolled so that it fuses with its neighbours."""
    total = coefficients[-1] * x + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        total = total * x + coefficient
    return total


def plain_log(x: Array) -> Array:
    """The logarithm of a random level: positive and normal, so no special case needs testing."""
    if x.dtype != np.float32:
        return jnp.log(x)
    root_half = np.float32(0.5**0.5).view(np.int32)
    bits = lax.bitcast_convert_type(x, np.int32) - root_half
    mantissa = lax.bitcast_convert_type((bits & 0x7FFFFF) + root_half, np.float32)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * polynomial(ratio * ratio, [2, 2 / 3, 2 / 5, 2 / 7, 2 / 9])
    return as_real(bits >> 23) * math.log(2) + series


def count_minus(count: Array, mean: Array) -> Array:
    """`count - mean`, without first rounding an integer count above 2**24 to float32."""
    if not jnp.issubdtype(count.dtype, jnp.integer):
        return count - mean
    whole = lax.stop_gradient(jnp.minimum(mean, largest_mean_count())).astype(count_type())
    return as_real(count - whole) - (mean - as_real(whole))


def deviance_curvature(skew: Array, terms: int) -> Array:
    """The factor c in `x log(x / m) + m - x = c (x - m)**2 / (x + m)`, free of cancellation.

    `skew` is (x - m) / (x + m). The series' error is of order `skew ** (2 * terms + 1)`.
    """
    series = polynomial(skew * skew, [1 / (2 * i + 3) for i in range(terms)])
    return 1 + skew * (1 + skew) * series
