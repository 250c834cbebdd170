"""Binomial and Poisson quantile functions with no loop, no branch and no cancellation.

Small counts come from summing the mass function. Larger ones come from a Cornish-Fisher guess,
settled by one evaluation of the normal approximation of Peizer and Pratt (1968). A level is given
as its distance from the nearer end of (0, 1), negated if that end is 0. Both
tails so keep their relative precision in float32.
"""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from .numerics import as_real, count_type, deviance_curvature, plain_log, polynomial
from .staging import stage

_SUMMED = 16  # counts below this come from the mass function
_THIN_TAIL = 2e-5  # below this, a geometric series gives a tail better than one minus a sum does


@jax.jit
def poisson_quantile(level: Array, rate: Array) -> Array:
    tail, upper = abs(level), level > 0
    small = _summed_count(tail, upper, jnp.exp(-rate), lambda k: rate * (1 / (k + 1)))
    score = _normal_score(tail, upper)

    def score_of(count: Array, excess: Array) -> Array:
        shifted = excess + 1 / 6 + 0.02 / (count + 1)
        return shifted * jnp.sqrt(2 * _curvature(excess, rate))

    return stage(jnp.where(small < _SUMMED, small, _large_count(score, rate, 0.0, 1.0, score_of)))


@jax.jit
def binomial_quantile(level: Array, trials: Array, p: Array, q: Array) -> Array:
    """`q` is 1 - `p`. The caller gives both, since only it knows the smaller one precisely."""
    n, tail, upper = as_real(trials), abs(level), level > 0
    score = _normal_score(tail, upper)

    # Count from whichever of 0 and n the answer is nearer: the approximation fails near the other.
    # This is mean + score * sd > n / 2, squared.
    mirrored = n * (p - q) * abs(p - q) + 4 * score * abs(score) * p * q > 0
    p, q = jnp.where(mirrored, q, p), jnp.where(mirrored, p, q)
    upper, score = upper ^ mirrored, jnp.where(mirrored, -score, score)

    odds = p / q
    none = stage(jnp.exp(-n * jnp.log1p(odds)))
    small = _summed_count(tail, upper, none, lambda k: (n - k) * (odds * (1 / (k + 1))))

    def score_of(count: Array, excess: Array) -> Array:
        refinement = q / (count + 1) - p / (n - count) + (q - 0.5) / (n + 1)
        shifted = excess + (q - p) / 6 + 0.02 * refinement
        curvature = _curvature(excess, n * p) + _curvature(-excess, n * q)
        return shifted * jnp.sqrt(curvature * (12 * n / (6 * n + 1)))

    count = jnp.where(small < _SUMMED, small, _large_count(score, n * p, p, q, score_of))
    count = jnp.minimum(count, trials)
    return stage(jnp.where(mirrored, trials - count, count))


def _summed_count(tail: Array, upper: Array, none: Array, ratio: Callable[[int], Array]) -> Array:
    """The quantile, capped at `_SUMMED`, given P(0) and `ratio(k)` = P(k + 1) / P(k)."""
    masses = list(itertools.accumulate(map(ratio, range(_SUMMED)), jnp.multiply, initial=none))
    at_most = list(itertools.accumulate(masses[:-1]))

    remainder = 1 - at_most[-1]
    beyond = jnp.where(remainder < _THIN_TAIL, masses[-1] / (1 - ratio(_SUMMED)), remainder)
    more_than = itertools.accumulate(masses[-2:0:-1], initial=beyond)

    from_below = sum((mass < tail).astype(count_type()) for mass in at_most)
    from_above = sum((mass > tail).astype(count_type()) for mass in more_than)
    return jnp.where(upper, from_above, from_below)


def _large_count(
    score: Array,
    mean: Array,
    p: Array | float,
    q: Array | float,
    score_of: Callable[[Array, Array], Array],
) -> Array:
    """The quantile where it is at least `_SUMMED`.

    `score_of(k, k + 1/2 - mean)` is the normal score of P(count <= k). Counts are held as offsets
    from the mean's whole part, so that float32 resolves single counts at any mean.
    """
    sd = jnp.sqrt(jnp.maximum(mean * q, 1.0))
    reach = score / sd
    bend = polynomial(reach, [(q - p) / 6, -(1 + 2 * p * q) / 72, (q - p) * (2 + p * q) / 540])
    guess = score * (sd + score * bend) - (q - p) / 6

    whole = jnp.floor(mean)
    fraction = mean - whole
    offset = jnp.floor(fraction + guess)
    shortfall = score - score_of(whole + offset, offset + 0.5 - fraction)
    offset = offset + jnp.where(shortfall > 0, 1.0, 0.0)
    return jnp.maximum(whole.astype(count_type()) + offset.astype(count_type()), _SUMMED)


def _curvature(excess: Array, mean: Array) -> Array:
    """The deviance of `mean + excess` from `mean`, divided by `excess**2`."""
    inverse = 1 / (2 * mean + excess)
    return inverse * deviance_curvature(excess * inverse, terms=6)


def _normal_score(tail: Array, upper: Array) -> Array:
    """The normal quantile to seven figures (Wichura 1988, algorithm AS 241)."""
    centred = 0.5 - tail
    near = 0.180625 - centred * centred
    far = jnp.sqrt(-plain_log(tail)) - 1.6
    central = centred <= 0.425
    numerator = jnp.where(
        central,
        centred * polynomial(near, [3.3871327179, 50.434271938, 159.29113202, 59.109374720]),
        polynomial(far, [1.4234372777, 2.7568153900, 1.3067284816, 0.17023821103]),
    )
    denominator = jnp.where(
        central,
        polynomial(near, [1.0, 17.895169469, 78.757757664, 67.187563600]),
        polynomial(far, [1.0, 0.73700164250, 0.12021132975]),
    )
    return stage(jnp.where(upper, numerator, -numerator) / denominator)
