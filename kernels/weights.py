"""Weights, evidence and weighted summaries. Particles lie along the first axis."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .numerics import as_real
from .staging import stage

_SHORT = 4096


class Weights(NamedTuple):
    """Log weights, with what the rest of a row needs of them worked out once."""

    log: Array
    peak: Array  # the largest of `log`
    relative: Array  # exp(log - peak)
    total: Array  # the sum of `relative`

    @staticmethod
    def from_log(log: Array) -> "Weights":
        peak = _largest(lax.stop_gradient(log))
        relative = jnp.exp(log - peak)
        return Weights(log, peak, relative, relative.sum())

    def spread(self, size: int) -> "Weights":
        """For `size` particles, if so far there is one weight that stands for all."""
        if self.log.size == size:
            return self
        log, relative = (jnp.broadcast_to(x, size) for x in (self.log, self.relative))
        return Weights(log, self.peak, relative, self.total * size)

    def log_mean(self) -> Array:
        return self.peak + jnp.log(self.total / self.log.size)

    def centred(self) -> Array:
        """Log weights whose exponentials average one."""
        return (self.log - self.peak) - jnp.log(self.total / self.log.size)

    def ess(self) -> Array:
        return jnp.square(self.total) / jnp.square(self.relative).sum()

    def ess_of_groups(self, groups: Array) -> Array:
        """The effective number of groups, where `groups` numbers each particle's from 0."""
        masses = jnp.zeros_like(self.relative).at[groups].add(self.relative)
        return jnp.square(self.total) / jnp.square(masses).sum()

    def moments(self, values: Array) -> tuple[Array, Array]:
        """Mean and variance. The second pass keeps a small variance beside a large mean."""
        weights = self._beside(values)
        values = jnp.where(weights > 0, as_real(values), 0.0)  # the dead may hold NaN
        mean = (weights * values).sum(0) / self.total
        deviations = values - mean
        return mean, (weights * deviations * deviations).sum(0) / self.total

    def quantiles(self, values: Array, levels: tuple[float, ...]) -> Array:
        """For each level, the least value with that share of the weight at or below it.

        Bisecting on the values' bits takes one pass a bit, and neither a sort nor a prefix sum.
        """
        values, weights = lax.stop_gradient((as_real(values), self._beside(values)))
        bits = np.iinfo(f"i{values.dtype.itemsize}")

        def reorder(pattern: Array) -> Array:  # its own inverse
            return jnp.where(pattern < 0, pattern ^ bits.max, pattern)

        ranks = reorder(lax.bitcast_convert_type(values, bits.dtype))

        def weight_up_to(rank: Array) -> Array:
            return jnp.where(ranks <= rank, weights, 0.0).sum(0)

        def quantile(level: Array) -> Array:
            def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
                low, high = bounds
                middle = (low & high) + ((low ^ high) >> 1)
                enough = weight_up_to(middle) >= level * everything
                return jnp.where(enough, low, middle + 1), jnp.where(enough, middle, high)

            rank = lax.fori_loop(0, bits.bits, halve, (lowest, highest))[1]
            return lax.bitcast_convert_type(reorder(rank), values.dtype)

        lowest = jnp.where(weights > 0, ranks, bits.max).min(0)
        highest = jnp.where(weights > 0, ranks, bits.min).max(0)
        everything = weight_up_to(highest)
        return lax.map(quantile, as_real(np.array(levels)))

    def _beside(self, values: Array) -> Array:
        return jnp.expand_dims(self.relative, range(1, values.ndim))


def _largest(values: Array) -> Array:
    def in_eighths(values: Array) -> Array:
        # XLA leaves a short maximum scalar on a CPU; this way most of it is vectorised.
        length = -(-values.size // 8)
        starts = [min(part * length, values.size - length) for part in range(8)]
        return functools.reduce(jnp.maximum, [values[at : at + length] for at in starts]).max()

    if not 8 < values.size <= _SHORT:
        return values.max()
    return lax.platform_dependent(stage(values), cpu=in_eighths, default=jnp.max)


class CompensatedSum(NamedTuple):
    """A running sum that keeps its own rounding error (Knuth's two-sum)."""

    rounded: Array
    error: Array

    @staticmethod
    def of(first: Array) -> "CompensatedSum":
        return CompensatedSum(first, jnp.zeros_like(first))

    def plus(self, term: Array) -> "CompensatedSum":
        term = term + self.error
        rounded = self.rounded + term
        taken = rounded - self.rounded
        error = (self.rounded - (rounded - taken)) + (term - taken)
        return CompensatedSum(rounded, lax.stop_gradient(error))
