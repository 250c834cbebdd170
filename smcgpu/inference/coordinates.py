"""The movable draws of some records, as one matrix of (coordinates, particles)."""

import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from smcgpu.compiler.tape import Key, Record


class Coordinates:
    def __init__(
        self, records: Sequence[Record], chosen: Callable[[Key], bool] = lambda _: True
    ) -> None:
        self.records = records
        movable = [
            {key: value for key, value in record.values.items() if key.movable and chosen(key)}
            for record in records
        ]
        self.parts, self.structure = jax.tree.flatten(movable)
        self.sizes = [math.prod(part.shape[1:]) for part in self.parts]
        self.count = sum(self.sizes)

    def position(self) -> Array:
        return jnp.concatenate([part.reshape(len(part), -1).T for part in self.parts])

    def at(self, position: Array) -> list[Record]:
        """The records, with these coordinates in place of their own."""
        ends = itertools.accumulate(self.sizes)
        parts = [
            position[end - size : end].T.reshape(part.shape)
            for part, size, end in zip(self.parts, self.sizes, ends, strict=True)
        ]
        pairs = zip(self.records, jax.tree.unflatten(self.structure, parts), strict=True)
        return [record._replace(values=record.values | moved) for record, moved in pairs]
