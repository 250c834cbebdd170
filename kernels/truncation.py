"""Symmetric location-scale distributions truncated to any interval, however remote or narrow."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from .tails import Tail


def get_narrow_threshold(dtype: np.dtype) -> float:
    """The difference of two log tail probabilities below which quadrature is more accurate."""
    return 4 * float(np.finfo(dtype).eps) ** (1 / 3)


class Truncation:
    """The distribution of `loc + scale * z` given that it lies from `low` to `high`.

    It is reflected so that most of the interval is above `loc`, where survival probabilities are
    small and so precise. Positions are standardized offsets from `origin`, the mode.
    A bound may be infinite, or None, which saves the work for it.
    """

    def __init__(
        self, tail: Tail, loc: Array, scale: Array, low: Array | None, high: Array | None
    ) -> None:
        self.tail, self.scale = tail, scale
        self.is_two_sided = low is not None and high is not None
        self.low = jnp.full_like(loc, -jnp.inf) if low is None else low
        self.high = jnp.full_like(loc, jnp.inf) if high is None else high
        self.is_reflected = loc - self.low > self.high - loc if self.is_two_sided else low is None
        self.step = jnp.where(self.is_reflected, -scale, scale)
        self.origin = jnp.where(
            loc < self.low, self.low, jnp.where(loc > self.high, self.high, loc)
        )
        self.anchor = (self.origin - loc) / self.step

        near_bound = jnp.where(self.is_reflected, self.high, self.low)
        self.start, self.log_start_survival = self._locate_bound(near_bound, 0.0)
        self.log_mass = self.log_start_survival
        self.fraction: Array | float = 1.0  # of the survival at `start` that is in the interval
        if self.is_two_sided:
            far_bound = jnp.where(self.is_reflected, self.low, self.high)
            self._limit_mass(*self._locate_bound(far_bound, -jnp.inf))

    def compute_log_density(self, value: Array) -> Array:
        is_inside = (self.low <= value) & (value <= self.high)
        offset = jnp.where(is_inside, value - self.origin, 0.0) / self.step
        density = self.tail.log_density(self.anchor, offset) - self.log_mass - jnp.log(self.scale)
        return jnp.where(is_inside, density, -jnp.inf)

    def compute_quantile(self, level: Array) -> Array:
        epsilon = np.finfo(level.dtype).epsneg
        level = jnp.clip(jnp.where(self.is_reflected, 1 - level, level), epsilon, 1 - epsilon)
        log_survival = self.log_start_survival + jnp.log1p(-level * self.fraction)
        offset = self.tail.find_offset(self.anchor, log_survival)
        if self.is_two_sided:  # across a narrow interval the density is linear
            position = level * (1 + self.log_density_decrease * (level - 1) / 2)
            offset = jnp.where(self.is_narrow, self.start + self.width * position, offset)
        value = self.origin + self.step * offset
        return jnp.where(value < self.low, self.low, jnp.where(value > self.high, self.high, value))

    def _locate_bound(self, bound: Array, log_survival_limit: float) -> tuple[Array, Array]:
        """Its offset, or 0 if it is infinite, and its log survival."""
        is_infinite = jnp.isinf(bound)
        offset = jnp.where(is_infinite, 0.0, bound - self.origin) / self.step
        log_survival = self.tail.log_survival(self.anchor, offset)
        return offset, jnp.where(is_infinite, log_survival_limit, log_survival)

    def _limit_mass(self, end: Array, log_end_survival: Array) -> None:
        decrease = self.log_start_survival - log_end_survival
        self.is_narrow = decrease < get_narrow_threshold(decrease.dtype)
        self.fraction = -jnp.expm1(-jnp.where(self.is_narrow, 1.0, decrease))
        self.width = jnp.where(self.is_narrow, end - self.start, 1.0)
        start = jnp.where(self.is_narrow, self.start, 0.0)
        # Two-point Gauss-Legendre quadrature.
        first, second = (
            self.tail.log_density(self.anchor, start + self.width * (1 + node) / 2)
            for node in (-(3**-0.5), 3**-0.5)
        )
        self.log_density_decrease = (first - second) * 3**0.5
        self.log_mass = jnp.where(
            self.is_narrow,
            jnp.logaddexp(first, second) + jnp.log(self.width / 2),
            self.log_start_survival + jnp.log(self.fraction),
        )
