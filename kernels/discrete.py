"""Binomial, Poisson, negative binomial, multinomial and categorical draws, all by inversion.

None has a loop of unknown length, so every particle costs the same and no parameter can hang.
"""

import itertools

import jax.numpy as jnp
from jax import Array

from .continuous import beta_and_complement, gamma
from .count_quantiles import binomial_quantile, poisson_quantile
from .numerics import Shape, as_real, count_type, largest_mean_count
from .random import Counter, exponential, uniform, unit_interval
from .staging import stage

OVERFLOW = -1  # stands for a count too large for `count_type`

_FEW_CATEGORIES = 16


def poisson(counter: Counter, shape: Shape, rate: Array) -> Array:
    count = poisson_quantile(_level(counter, shape), rate)
    return jnp.where(rate <= largest_mean_count(), count, OVERFLOW)


def geometric(counter: Counter, shape: Shape, log_failure: Array) -> Array:
    """Failures before the first success."""
    count = exponential(counter, shape) / -log_failure
    return jnp.where(count <= largest_mean_count(), count.astype(count_type()), OVERFLOW)


def binomial(counter: Counter, shape: Shape, trials: Array, p: Array, q: Array) -> Array:
    """Successes in `trials`, each with probability `p`; `q` is 1 - `p`."""
    return binomial_quantile(_level(counter, shape), trials.astype(count_type()), p, q)


def negative_binomial(counter: Counter, shape: Shape, mean: Array, concentration: Array) -> Array:
    mixing = gamma(counter.fork("mixing"), shape, concentration, concentration)
    return poisson(counter, shape, mean * mixing)


def beta_binomial(
    counter: Counter, shape: Shape, trials: Array, successes: Array, failures: Array
) -> Array:
    return binomial(
        counter, shape, trials, *beta_and_complement(counter, shape, successes, failures)
    )


def multinomial(counter: Counter, shape: Shape, trials: Array, weights: Array) -> Array:
    """Share `trials` over the last axis of `shape`, splitting pairs in log2(categories) rounds."""
    if weights.shape[-1] == 1:
        return jnp.broadcast_to(trials.astype(count_type())[..., None], shape)
    first, second, merged = _merge_pairs(weights)
    pairs = first.shape[-1]
    totals = multinomial(counter.fork("merged"), (*shape[:-1], merged.shape[-1]), trials, merged)
    shared, mass = totals[..., :pairs], first + second
    mass = jnp.where(mass > 0, mass, 1.0)
    taken = binomial(counter, shared.shape, shared, first / mass, second / mass)
    return jnp.concatenate([taken, totals[..., pairs:], shared - taken], axis=-1)


def categorical(counter: Counter, shape: Shape, weights: Array) -> Array:
    """An index into the last axis of `weights`, which need not sum to one."""
    return _locate(uniform(counter, shape), weights)[0]


def _locate(level: Array, weights: Array) -> tuple[Array, Array]:
    """The category that holds the fraction `level` of the mass, and the mass left inside it."""
    if weights.shape[-1] <= _FEW_CATEGORIES:
        *edges, total = itertools.accumulate(jnp.unstack(weights, axis=-1))
        target = level * total
        index, start = jnp.zeros(target.shape, count_type()), jnp.zeros_like(target)
        for edge in edges:
            index, start = index + (edge <= target), jnp.where(edge <= target, edge, start)
        return index, target - start

    # A tree, unlike a parallel prefix sum, can never land on a category of weight zero.
    first, second, merged = _merge_pairs(weights)
    index, inside = _locate(level, merged)
    first, second = _pick(first, index), _pick(second, index)
    onward = (index < weights.shape[-1] // 2) & (inside >= first) & (second > 0)
    return index + onward * merged.shape[-1], jnp.where(onward, inside - first, inside)


def _merge_pairs(weights: Array) -> tuple[Array, Array, Array]:
    """The two halves of the last axis, and their sum followed by the middle element if any."""
    pairs = weights.shape[-1] // 2
    first, middle, second = weights[..., :pairs], weights[..., pairs:-pairs], weights[..., -pairs:]
    return first, second, jnp.concatenate([first + second, middle], axis=-1)


def _pick(table: Array, index: Array) -> Array:
    table = jnp.expand_dims(table, range(index.ndim + 1 - table.ndim))
    return jnp.take_along_axis(table, index[..., None], axis=-1, mode="clip")[..., 0]


def _level(counter: Counter, shape: Shape) -> Array:
    """A uniform level as the quantile functions take it."""
    high, low = counter.words(shape)
    tail = (as_real(high >> 1) + unit_interval(low)) * 2.0**-32
    return stage(jnp.where(high & 1, tail, -tail))
