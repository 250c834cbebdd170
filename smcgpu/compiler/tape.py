"""A particle's draws, written down so that a move can change them and run the model again.

Real draws are held in unconstrained coordinates. Whatever has no density, or is drawn in a while
loop, stays off the tape: it is drawn again from the same counter, as a function of the rest.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from smcgpu.kernels import random
from smcgpu.kernels.random import Counter


class Key(NamedTuple):
    label: str
    movable: bool  # whether its values are coordinates that may be changed freely

    @property
    def is_unknown(self) -> bool:
        return self.label.startswith("prior/")


class Entry(NamedTuple):
    """One draw. The other fields have a leading part of the shape of `value`."""

    value: Array  # NaN, or the least integer, where the draw is not made
    log_density: Array
    kept: Array  # whether it is from the script


class Record(NamedTuple):
    """What a population drew in one stage, as `Batch`es."""

    values: dict[Key, Any]
    seed: Any  # each particle's place in its counter, if any draw is off the tape


class Redraw(NamedTuple):
    """The chances that a draw of each kind is made afresh, instead of being read from a script."""

    counter: Counter
    movable: Array
    other: Array


class Script(NamedTuple):
    """The draws to make. Without `redraw`, a run that needs any others has density zero."""

    values: dict[Key, Array]
    redraw: Redraw | None = None
    readout: Counter | None = None  # for throwaway draws, if not the particle's own

    def for_pass(self, values: dict[Key, Array], number: Array) -> "Script":
        redraw = self.redraw and self.redraw._replace(counter=self.redraw.counter.fold(number))
        return Script(values, redraw)


@dataclasses.dataclass
class Tape:
    script: Script | None = None
    entries: dict[Key, Entry] = dataclasses.field(default_factory=dict)

    def settle(
        self,
        key: Key,
        counter: Counter,
        draw: Callable[[Counter], Array],
        score: Callable[[Array], Array],
        made: Any,
        rank: int,
    ) -> Array:
        """The value of a draw, which is 0 where it is not `made`.

        Its first `rank` axes are independent, and `score` gives their log densities.
        """
        if self.script is None:
            value = draw(counter.fork("tape"))
            made, kept = _beside(made, value), jnp.zeros(value.shape[:rank], bool)
        else:
            value, redraw = self.script.values[key], self.script.redraw
            made = _beside(made, value)
            kept = (is_made(value) == made).all(range(rank, value.ndim))
            if redraw is not None:
                own = redraw.counter.fork(key.label)
                chance = redraw.movable if key.movable else redraw.other
                kept &= random.uniform(own.fork("which"), kept.shape) > chance
                value = jnp.where(_beside(kept, value), value, draw(own))
            value = jnp.where(is_made(value), value, 0)
        value = jnp.where(made, value, 0)
        log_density = jnp.where(made.any(range(rank, value.ndim)), score(value), 0.0)
        if self.script is not None and self.script.redraw is None:
            log_density = jnp.where(kept, log_density, -jnp.inf)
        self.entries[key] = Entry(jnp.where(made, value, unmade(value)), log_density, kept)
        return value


def values_of(entries: dict[Key, Entry]) -> dict[Key, Array]:
    return {key: entry.value for key, entry in entries.items()}


def log_density_of(entries: dict[Key, Entry]) -> Array:
    return sum((entry.log_density.sum() for entry in entries.values()), jnp.zeros(()))


def unmade(value: Array) -> Array:
    return jnp.full(value.shape, _absent(value), value.dtype)


def is_made(value: Array) -> Array:
    return (value == value) & (value != _absent(value))


def _absent(value: Array) -> Any:
    return np.nan if value.dtype.kind == "f" else np.iinfo(value.dtype).min


def _beside(mask: Any, value: Array) -> Array:
    mask = jnp.asarray(mask)
    return jnp.broadcast_to(jnp.expand_dims(mask, range(mask.ndim, value.ndim)), value.shape)
