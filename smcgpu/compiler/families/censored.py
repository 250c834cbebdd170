"""The densities of NumPyro's censored distributions, from log tail probabilities.

NumPyro subtracts and clips values of the CDF, which in float32 floors a log survival at -16.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import betainc, erf, gammainc, gammaincc

from smcgpu.compiler.families.truncated import SYMMETRIC_TAILS
from smcgpu.kernels import tails
from smcgpu.kernels.numerics import as_real
from smcgpu.kernels.tails import compute_log_complement
from smcgpu.kernels.truncation import get_narrow_threshold

CENSORED_TYPES = (
    dist.LeftCensoredDistribution,
    dist.RightCensoredDistribution,
    dist.IntervalCensoredDistribution,
)

_LogTails = tuple[Array, Array]  # log P(X <= x) and log P(X > x)


def compute_censored_log_density(distribution: Any, value: Array) -> Array:
    """`distribution` is of one of the `CENSORED_TYPES`."""
    base, value = distribution.base_dist, as_real(value)
    if type(distribution) is dist.IntervalCensoredDistribution:
        return _compute_interval_log_density(distribution, value[..., 0], value[..., 1])
    log_cdf, log_survival = _compute_log_tails(base, value)
    log_tail = log_cdf if type(distribution) is dist.LeftCensoredDistribution else log_survival
    censored = distribution.censored
    return jnp.where(censored, log_tail, _compute_log_density_where(~censored, base, value))


def _compute_interval_log_density(distribution: Any, lower: Array, upper: Array) -> Array:
    base, left, right = (
        distribution.base_dist,
        distribution.left_censored,
        distribution.right_censored,
    )
    lower = jnp.where(left & ~right, -jnp.inf, lower)
    upper = jnp.where(right & ~left, jnp.inf, upper)
    lower_cdf, lower_survival = _compute_log_tails(base, lower)
    upper_cdf, upper_survival = _compute_log_tails(base, upper)

    # Subtract in whichever tail is smaller.
    is_low = upper_cdf < lower_survival
    larger = jnp.where(is_low, upper_cdf, lower_survival)
    smaller = jnp.where(is_low, lower_cdf, upper_survival)
    log_ratio = smaller - jnp.where(larger == -jnp.inf, 0.0, larger)
    inside = larger + compute_log_complement(log_ratio)

    is_finite = jnp.isfinite(upper - lower)
    is_point = jnp.isclose(lower, upper) & is_finite
    is_narrow = is_finite & (lower < upper) & (log_ratio > -get_narrow_threshold(lower.dtype))
    is_narrow &= type(base) in _LOG_TAILS and not base.support.is_discrete  # smooth and unimodal
    point = jnp.where(is_point, lower, (lower + upper) / 2)
    log_density = _compute_log_density_where(is_point | is_narrow, base, point)
    log_width = jnp.log(jnp.where(is_narrow & ~is_point, upper - lower, 1.0))
    inside = jnp.where(is_point | is_narrow, log_density + log_width, inside)

    is_double = left & right
    outside = jnp.logaddexp(*(jnp.where(is_double, x, 0.0) for x in (lower_cdf, upper_survival)))
    return jnp.where(is_double, jnp.where(lower <= upper, outside, -jnp.inf), inside)


def _compute_log_density_where(is_needed: Array, base: Any, value: Array) -> Array:
    """Elsewhere `value` is replaced, which keeps NaN out of gradients."""
    return base.log_prob(jnp.where(is_needed, value, _get_interior_value(base)))


def _get_interior_value(base: Any) -> Array:
    low, high = _get_bounds(base)
    one_sided = jnp.where(jnp.isinf(low), jnp.minimum(high - 1, 0.0), low + 1)
    return as_real(jnp.where(jnp.isfinite(high - low), (low + high) / 2, one_sided))


def _get_bounds(base: Any) -> tuple[Array, Array]:
    return (
        as_real(getattr(base.support, "lower_bound", -np.inf)),
        as_real(getattr(base.support, "upper_bound", np.inf)),
    )


def _compute_log_tails(base: Any, value: Array) -> _LogTails:
    low, high = _get_bounds(base)
    is_below = value < low if getattr(base.support, "is_discrete", False) else value <= low
    is_below, is_above = is_below | (value == -jnp.inf), value >= high
    value = jnp.where(is_below | is_above, _get_interior_value(base), value)
    log_cdf, log_survival = _LOG_TAILS.get(type(base), _compute_tails_from_cdf)(base, value)
    return (
        jnp.where(is_below, -jnp.inf, jnp.where(is_above, 0.0, log_cdf)),
        jnp.where(is_below, 0.0, jnp.where(is_above, -jnp.inf, log_survival)),
    )


def _compute_tails_from_cdf(base: Any, value: Array) -> _LogTails:
    cdf = as_real(base.cdf(value))
    return _take_logs(cdf, jnp.maximum(1 - cdf, np.finfo(cdf.dtype).eps))


def _take_logs(cdf: Array, survival: Array) -> _LogTails:
    tiny = np.finfo(cdf.dtype).tiny
    return jnp.log(jnp.maximum(cdf, tiny)), jnp.log(jnp.maximum(survival, tiny))


def _compute_symmetric_tails(tail: tails.Tail, base: Any, value: Array) -> _LogTails:
    z = (value - base.loc) / base.scale
    return tail.log_survival(jnp.zeros_like(z), -z), tail.log_survival(jnp.zeros_like(z), z)


def _compute_hazard_tails(cumulative_hazard: Array) -> _LogTails:
    return compute_log_complement(-cumulative_hazard), -cumulative_hazard


def _compute_gamma_tails(concentration: Array, x: Array) -> _LogTails:
    return _take_logs(gammainc(concentration, x), gammaincc(concentration, x))


def _compute_half_normal_tails(base: Any, value: Array) -> _LogTails:
    z = value / base.scale
    return jnp.log(erf(z * 0.5**0.5)), tails.NORMAL.log_survival(
        jnp.zeros_like(z), z
    ) + tails.LOG_TWO


def _compute_student_t_tails(base: Any, value: Array) -> _LogTails:
    z = (value - base.loc) / base.scale
    smaller = betainc(base.df / 2, 0.5, base.df / (base.df + z**2)) / 2
    return _take_logs(
        jnp.where(z < 0, smaller, 1 - smaller), jnp.where(z < 0, 1 - smaller, smaller)
    )


_LOG_TAILS: dict[type, Callable[[Any, Array], _LogTails]] = {
    **{
        kind: lambda d, x: _compute_symmetric_tails(SYMMETRIC_TAILS[type(d)], d, x)
        for kind in SYMMETRIC_TAILS
    },
    dist.LogNormal: lambda d, x: _compute_symmetric_tails(tails.NORMAL, d, jnp.log(x)),
    dist.HalfNormal: _compute_half_normal_tails,
    dist.StudentT: _compute_student_t_tails,
    dist.Exponential: lambda d, x: _compute_hazard_tails(d.rate * x),
    dist.Weibull: lambda d, x: _compute_hazard_tails((x / d.scale) ** d.concentration),
    dist.Gompertz: lambda d, x: _compute_hazard_tails(d.concentration * jnp.expm1(d.rate * x)),
    dist.Pareto: lambda d, x: _compute_hazard_tails(d.alpha * jnp.log(x / d.scale)),
    dist.Gumbel: lambda d, x: _compute_hazard_tails(jnp.exp((d.loc - x) / d.scale))[::-1],
    dist.Gamma: lambda d, x: _compute_gamma_tails(d.concentration, d.rate * x),
    dist.Chi2: lambda d, x: _compute_gamma_tails(d.concentration, d.rate * x),
    dist.InverseGamma: lambda d, x: _compute_gamma_tails(d.concentration, d.rate / x)[::-1],
    dist.Poisson: lambda d, x: _compute_gamma_tails(jnp.floor(x) + 1, as_real(d.rate))[::-1],
}
