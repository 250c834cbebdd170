"""Metropolis-Hastings moves for a whole population, tuned by the population itself.

Positions are (coordinates, particles). A move works where the population is standard normal, and
follows that Gaussian's Hamiltonian flow exactly, which is a rotation (Neal 2011, "MCMC using
Hamiltonian dynamics"; Cotter et al. 2013, "MCMC methods for functions"). Small steps are the
textbook random walk, MALA and HMC. Where the target is near Gaussian, steps grow until each
proposal is independent of the last.
"""

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from . import random
from .matrices import SMALL
from .random import Counter
from .staging import stage

_MOST_CORRELATED = 256  # coordinates; more are scaled one by one
_LARGEST_STEP = 6.0  # a step of 2 is a quarter turn, and none goes further
_JITTER = 4.0  # each particle's step is shrunk by up to this factor
_GAIN = 2.5

# A position -> each particle's log density, and a pytree with particles first that goes with it.
LogDensity = Callable[[Array], tuple[Array, Any]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Move:
    """The options that all moves share.

    Attributes:
        steps: How many times the move is made, each time that it is due.
        acceptance: The rate to which the step size adapts.
        rows: In a filter, how many of the latest rows have their draws moved.
        unknowns: In a filter, whether unknown parameters move, which replays all earlier rows.
    """

    steps: int = 3
    acceptance: float = 0.3
    rows: int = 2
    unknowns: bool = True

    @property
    def gradients(self) -> int:
        """The most that one proposal takes."""
        return 0

    def __post_init__(self) -> None:
        if not isinstance(self.acceptance, numbers.Real) or not 0 < self.acceptance < 1:
            raise ValueError(f"acceptance must be between 0 and 1, not {self.acceptance!r}.")
        for name, least in (("steps", 1), ("rows", 0), ("leapfrogs", 1)):
            value = getattr(self, name, least)
            if not isinstance(value, numbers.Integral) or int(value) < least:
                raise ValueError(f"{name} must be a whole number from {least}, not {value!r}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RandomWalk(Move):
    """A Gaussian random walk that reverts to the population's mean. It needs no gradient."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class MALA(Move):
    """The Metropolis-adjusted Langevin algorithm: one gradient for each proposal."""

    acceptance: float = 0.6

    @property
    def gradients(self) -> int:
        return 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class HMC(Move):
    """Hamiltonian Monte Carlo. It takes enough steps to cross the population, up to `leapfrogs`."""

    steps: int = 1
    acceptance: float = 0.75
    leapfrogs: int = 16

    @property
    def gradients(self) -> int:
        return self.leapfrogs


class Scale(NamedTuple):
    """A Gaussian fitted to a population. A coordinate that a particle lacks is NaN."""

    centre: Array
    sd: Array
    correlation_root: Array | None

    @staticmethod
    def of(position: Array, weights: Array, effective: Array, earlier_sd: Array) -> "Scale":
        """With few `effective` distinct particles, it falls back on `earlier_sd`, uncorrelated."""
        shares = jnp.where(jnp.isfinite(position), weights, 0.0)
        totals = shares.sum(1, keepdims=True)
        shares /= jnp.where(totals > 0, totals, 1.0)
        centre = jnp.where(shares > 0, shares * position, 0.0).sum(1, keepdims=True)
        deviations = jnp.where(shares > 0, position - centre, 0.0) * jnp.sqrt(shares)
        sd = jnp.sqrt(jnp.square(deviations).sum(1, keepdims=True))
        sd = jnp.maximum(sd, earlier_sd * jnp.exp(-effective * totals / weights.sum() / 2))
        sd = jnp.maximum(sd, 4 * np.finfo(sd.dtype).eps * abs(centre))
        sd = jnp.where(sd > 0, sd, 1.0)
        if not 1 < (size := len(position)) <= _MOST_CORRELATED:
            return Scale(centre, sd, None)
        trust = jnp.minimum(effective / (effective + size), 1 - 1e-6 * size)
        correlation = trust * _product(deviations / sd, (deviations / sd).T)
        root = jnp.linalg.cholesky(jnp.where(np.eye(size, dtype=bool), 1.0, correlation))
        return Scale(centre, sd, jnp.where(jnp.isfinite(root).all(), root, jnp.eye(size)))

    def position(self, standard: Array) -> Array:
        root = self.correlation_root
        return self.centre + self.sd * (standard if root is None else _product(root, standard))

    def standard(self, position: Array) -> Array:
        scaled, root = (position - self.centre) / self.sd, self.correlation_root
        return scaled if root is None else solve_triangular(root, scaled, lower=True)


class Point(NamedTuple):
    standard: Array
    log_density: Array
    slope: Array | None
    extra: Any


class Chains:
    """One chain for each particle. A lacking coordinate is given a stand-in from `scale`."""

    def __init__(self, move: Move, log_density: LogDensity, scale: Scale, lacking: Array) -> None:
        self.move, self.log_density, self.scale, self.lacking = move, log_density, scale, lacking

    def begin(self, counter: Counter, position: Array) -> Point:
        stand_ins = self.scale.centre + self.scale.sd * _normal(counter, position)
        return self._at(self.scale.standard(jnp.where(self.lacking, stand_ins, position)))

    def advance(self, counter: Counter, point: Point, step: Array) -> tuple[Point, Array]:
        """The next point, and the chance that the proposal had of being accepted."""
        proposal, log_ratio = self.propose(counter, point, step)
        own = counter.at(lax.iota(np.uint32, len(log_ratio)))
        accepted, chance = accept(own, proposal.log_density, log_ratio)
        standard, log_density, slope = jax.tree.map(
            lambda new, old: jnp.where(accepted, new, old), proposal[:3], point[:3]
        )
        extra = either(accepted, proposal.extra, point.extra)
        return Point(standard, log_density, slope, extra), chance

    def propose(self, counter: Counter, point: Point, step: Array) -> tuple[Point, Array]:
        """With the log of its Metropolis-Hastings ratio. Each chain may have its own `step`."""
        own = counter.at(lax.iota(np.uint32, len(point.log_density)))
        shrunk = step * jnp.exp(-math.log(_JITTER) * random.uniform(own.fork("jitter")))
        half = stage(jnp.minimum(shrunk / 2, 1.0))  # the tangent of half the angle
        cosine, sine = (1 - half**2) / (1 + half**2), 2 * half / (1 + half**2)

        def kick(point: Point, momentum: Array) -> Array:
            if point.slope is None:
                return momentum
            return momentum + half * (point.slope + point.standard)

        def leapfrog(_: Any, now: tuple[Point, Array]) -> tuple[Point, Array]:
            standard, momentum = now[0].standard, kick(*now)
            later = self._at(cosine * standard + sine * momentum)
            return later, kick(later, cosine * momentum - sine * standard)

        first = _normal(counter.fork("momentum"), point.standard)
        if self.move.gradients > 1:
            leaps = jnp.minimum(jnp.ceil(math.pi / step.max()), self.move.gradients).astype(
                np.int32
            )
            proposal, last = lax.fori_loop(0, leaps, leapfrog, (point, first))
        else:
            proposal, last = leapfrog(0, (point, first))
        kinetic = (jnp.square(first) - jnp.square(last)).sum(0) / 2
        return proposal, proposal.log_density - point.log_density + kinetic

    def _at(self, standard: Array) -> Point:
        def total(standard: Array) -> tuple[Array, Any]:
            position = self.scale.position(standard)
            log_density, extra = self.log_density(jnp.where(self.lacking, jnp.nan, position))
            stand_ins = jnp.where(self.lacking, (position - self.scale.centre) / self.scale.sd, 0.0)
            log_density -= jnp.square(stand_ins).sum(0) / 2
            return log_density.sum(), (log_density, extra)

        if not self.move.gradients:
            log_density, extra = total(standard)[1]
            return Point(standard, log_density, None, extra)
        slope, (log_density, extra) = jax.grad(total, has_aux=True)(standard)
        # Any function of the position will do in place of a gradient that does not exist.
        return Point(standard, log_density, jnp.where(jnp.isfinite(slope), slope, -standard), extra)


def accept(counter: Counter, proposed: Array, log_ratio: Array) -> tuple[Array, Array]:
    """Whether each proposal, of log density `proposed`, is accepted, and its chance of that."""
    sound = jnp.isfinite(proposed) & ~jnp.isnan(log_ratio)
    chance = jnp.where(sound, jnp.exp(jnp.minimum(log_ratio, 0.0)), 0.0)
    return random.uniform(counter.fork("accept")) < chance, chance


def either(first: Array, one: Any, other: Any) -> Any:
    """For each particle, its part of one of two pytrees that have the particles first."""
    return jax.tree.map(
        lambda a, b: jnp.where(jnp.expand_dims(first, range(1, a.ndim)), a, b), one, other
    )


def spread(position: Array) -> Array:
    """Each coordinate's sd, ignoring weights."""
    return jnp.nan_to_num(jnp.nanstd(position, axis=1, keepdims=True), posinf=0.0)


def adapted(move: Move, step: Array, acceptance: Array, gain: Array | float = _GAIN) -> Array:
    return jnp.clip(step * jnp.exp(gain * (acceptance - move.acceptance)), 1e-5, _LARGEST_STEP)


def _normal(counter: Counter, like: Array) -> Array:
    return stage(random.normal(counter, (like.size,))).reshape(like.shape)


def _product(left: Array, right: Array) -> Array:
    if left.shape[1] <= SMALL:
        return sum(left[:, k, None] * right[k] for k in range(left.shape[1]))  # type: ignore[return-value]
    return jnp.matmul(left, right, precision=lax.Precision.HIGHEST)
