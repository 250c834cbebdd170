"""A particle's log weight, or in its place the reason that it has none.

A death or a fault is written into the log weight as a number beyond any real one: deaths below,
faults above. The maximum that every row takes anyway then names the first fault, or the site at
which the last particle died, so checking costs no pass of its own.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from smcgpu.errors import Status
from smcgpu.kernels.numerics import as_real

_BEYOND = 2.0**120  # no real log weight is this large, of either sign
DEAD = -2 * _BEYOND  # from a site before any of this row's
_CODES = 2**21
_KINDS = 16


class Ledger:
    """One particle's log weight through a row, and the ways in which it may have ended."""

    def __init__(self, log_weight: Array) -> None:
        self.log_weight = log_weight
        self.endings: list[tuple[Array, Array | float]] = [(is_dead(log_weight), DEAD)]

    def weigh(self, log_factor: Array, site: int) -> None:
        self.log_weight += log_factor
        self.kill(is_dead(self.log_weight), site)
        self.flag(~(self.log_weight < _BEYOND), site, Status.INVALID_WEIGHT)

    def kill(self, impossible: Array, site: int, status: Status = Status.NO_SURVIVORS) -> None:
        """`status` is reported only if no particle survives."""
        self.endings.append((impossible, -encode(site, status)))

    def flag(self, faulty: Array, site: int, status: Status) -> None:
        self.endings.append((faulty, encode(site, status)))

    def include(self, verdict: Array) -> None:
        """Take in the verdict on a part of the row, which started from a log weight of zero."""
        self.endings.append((failed(verdict), verdict))
        self.log_weight += jnp.where(failed(verdict), 0.0, verdict)

    def verdict(self) -> Array:
        """The first ending wins, so the dead may hold any values without fault."""
        verdict = self.log_weight
        for happened, code in reversed(self.endings):
            verdict = jnp.where(happened, code, verdict)
        return verdict


def log_weight(verdict: Array) -> Array:
    return jnp.where(verdict > -_BEYOND, verdict, -jnp.inf)


def sound_or_zero(verdict: Array) -> Array:
    """A log weight, with any fault taken as a weight of zero."""
    return jnp.where(failed(verdict), -jnp.inf, verdict)


def is_dead(verdict: Array) -> Array:
    return verdict <= -_BEYOND


def failed(largest: Array) -> Array:
    return abs(largest) >= _BEYOND


def decode(largest: Array) -> tuple[Array, Array]:
    """The status and the site's number, from the largest verdict in a population."""
    code = ((2 - abs(as_real(largest)) / _BEYOND) * _CODES).astype(np.int32)
    return jnp.where(failed(largest), code % _KINDS, 0), jnp.where(
        failed(largest), code // _KINDS, 0
    )


def encode(site: int, status: Status) -> float:
    return _BEYOND * (2 - (site * _KINDS + status) / _CODES)
