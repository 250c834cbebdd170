"""Stores for the generations of a population, from which any survivor's path can be traced."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .resampling import inherit
from .scans import places_of, put, take

_TILES = 32  # survivors are moved up a tile at a time, so that the dead cost little


def at(stacked: Any, place: Array) -> Any:
    """One slice along the first axis of each array of a pytree."""
    return jax.tree.map(lambda array: take(array, place), stacked)


def written(stacked: Any, place: Array, one: Any) -> Any:
    return jax.tree.map(lambda array, value: put(array, place, value), stacked, one)


def blank(one: Any, count: int) -> Any:
    """Zeros, with room for `count` pytrees like `one`."""
    return jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), one)


def lengthened(stacked: Any, count: int) -> Any:
    """With zeros after each array, up to `count` along its first axis."""
    return jax.tree.map(lambda x: jnp.concatenate([x, blank(x[0], count - len(x))]), stacked)


class Tree(NamedTuple):
    """Generations laid end to end, from which those with no living descendant are dropped.

    What is left of T generations of N is O(T + N log N) (Jacob, Murray and Rubenthaler 2015,
    "Path storage in the particle filter"). Pruning waits until the room runs out, and so costs a
    constant for each particle written.
    """

    nodes: Any  # a pytree of arrays with the particles first
    parents: Array  # each comes before its child, and a founder is its own
    newest: Array  # where the newest generation begins

    @staticmethod
    def of(founders: Any, capacity: int) -> "Tree":
        capacity += -capacity % _TILES
        return Tree(lengthened(founders, capacity), lax.iota(np.int32, capacity), jnp.int32(0))

    def extended(self, generation: Any, ancestors: Array) -> "Tree":
        """With a generation whose `ancestors` count from the start of the newest."""
        start = self.newest + len(ancestors)
        nodes, parents = placed(self[:2], start, (generation, self.newest + ancestors))
        return Tree(nodes, parents, start)

    def has_room(self, size: int) -> Array:
        """For one more generation."""
        return self.newest + 2 * size <= len(self.parents)

    def pruned(self, size: int, depth: int) -> "Tree":
        """Without the dead ends. Of at most `depth` generations, the newest has `size`."""
        places, end = lax.iota(np.int32, len(self.parents)), self.newest + size
        marks = ((places >= self.newest) & (places < end)).astype(np.int32)
        by_doubling = functools.partial(survivors_by_doubling, depth)
        sources, first, count = lax.platform_dependent(
            self.parents, marks, end, cpu=survivors_in_turn, default=by_doubling
        )
        tile = len(places) // _TILES

        def move_up(number: Array, now: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
            (nodes, parents, ranks), own = now, number * tile + lax.iota(np.int32, tile)
            old = take(sources, first + jnp.minimum(own, count - 1))
            ranks = ranks.at[old].set(jnp.minimum(own, count - 1), mode="promise_in_bounds")
            moved = lax.optimization_barrier((inherit(nodes, old), take(ranks, take(parents, old))))
            nodes, parents = placed((nodes, parents), number * tile, moved)
            return nodes, parents, ranks

        tiles = (count + tile - 1) // tile
        nodes, parents, _ = lax.fori_loop(jnp.int32(0), tiles, move_up, (*self[:2], marks))
        return Tree(nodes, parents, count - size)

    def doubled(self) -> "Tree":
        nodes, parents = lengthened(self[:2], 2 * len(self.parents))
        return Tree(nodes, parents, self.newest)


def survivors_in_turn(parents: Array, marks: Array, end: Array) -> tuple[Array, Array, Array]:
    """A list of the marked nodes and their ancestors in order, where it starts, and its length."""

    def pass_on(done: Array, now: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (marks, found, free), child = now, end - 1 - done
        parent, mark = take(parents, child), take(marks, child)
        return put(marks, parent, mark | take(marks, parent)), put(found, free, child), free - mark

    _, found, free = lax.fori_loop(jnp.int32(0), end, pass_on, (marks, marks, end - 1))
    return found, free + 1, end - 1 - free


def survivors_by_doubling(
    depth: int, parents: Array, marks: Array, end: Array
) -> tuple[Array, Array, Array]:
    """The same in log(depth) parallel rounds, each of which reaches twice as far back."""

    def pass_on(_: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        reach, marks = now
        targets = jnp.where(marks > 0, reach, len(marks))
        return take(reach, reach), marks.at[targets].set(1, mode="drop")

    marks = lax.fori_loop(0, depth.bit_length(), pass_on, (parents, marks))[1]
    return places_of(marks > 0, len(marks)), jnp.int32(0), marks.sum(dtype=np.int32)


def placed(stored: Any, start: Array, new: Any) -> Any:
    put_at = functools.partial(
        lax.dynamic_update_slice_in_dim, start_index=start.astype(np.uint32), axis=0
    )
    return jax.tree.map(put_at, stored, new)
