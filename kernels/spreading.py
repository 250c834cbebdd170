"""Where the work on a long first axis is done: on which devices, and how much of it at a time."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding

from . import exchange, genealogy, resampling
from .exchange import CUT, WHOLE
from .random import Counter
from .resampling import Resampler

# some consecutive elements of a pytree of arrays -> as many elements, and what is the same for any
Blockwise = Callable[[Any], tuple[Any, Any]]


class Spread(NamedTuple):
    """By default everything is done at once, on one device."""

    mesh: Mesh | None = None
    chunk: int | None = None
    device: jax.Device | None = None  # the only one to use, if the caller named it

    @staticmethod
    def over(devices: Any, chunk: int | None = None) -> "Spread":
        return Spread(Mesh(np.array(devices), (exchange.AXIS,)) if devices else None, chunk)

    def blockwise(self, function: Blockwise, arrays: Any) -> tuple[Any, Any]:
        if self.chunk:
            function = functools.partial(_in_chunks, function, self.chunk)
        if self.mesh:
            function = exchange.on_blocks(self.mesh, function, (CUT, WHOLE))
        return function(arrays)

    def map(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Like `jax.vmap`."""
        batched = jax.vmap(function)
        return lambda *arrays: self.blockwise(lambda some: (batched(*some), None), arrays)[0]

    def whole(self, arrays: Any) -> Any:
        """With a copy on every device, so that any process can read them."""
        if not self.mesh:
            return arrays
        return lax.with_sharding_constraint(arrays, NamedSharding(self.mesh, WHOLE))

    def resample(
        self,
        resampler: Resampler,
        counter: Counter,
        weights: Array,
        total: Array,
        due: Array | None = None,
    ) -> Array:
        if not self.mesh:
            return resampling.resample(resampler, counter, weights, total, due)
        scans = exchange.scans_over(self.mesh)
        return resampling.resample_by(scans, True, resampler, counter, weights, total, due)

    def inherit(self, arrays: Any, ancestors: Array, due: Array | None = None) -> Any:
        if not self.mesh:
            return resampling.inherit(arrays, ancestors, due)
        gathered = functools.partial(exchange.on_blocks(self.mesh, exchange.gather), arrays)
        if due is None:
            return gathered(ancestors)
        return lax.cond(due, gathered, lambda _: arrays, ancestors)


TOGETHER = Spread()


def _in_chunks(function: Blockwise, chunk: int, arrays: Any) -> tuple[Any, Any]:
    if (size := len(jax.tree.leaves(arrays)[0])) <= chunk:
        return function(arrays)

    @jax.checkpoint  # so that a gradient is bounded too
    def part(start: Array) -> tuple[Any, Any]:
        return function(jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, chunk), arrays))

    def advance(now: tuple[Any, Any], start: Array) -> tuple[Any, None]:
        own, shared = part(start)
        return (genealogy.placed(now[0], start, own), shared), None

    count = -(-size // chunk)
    chunk = -(-size // count)
    starts = jnp.minimum(jnp.arange(count) * chunk, size - chunk)  # the last may do a few again
    own, shared = jax.eval_shape(part, starts[0])
    blank = jax.tree.map(lambda x: jnp.zeros((size, *x.shape[1:]), x.dtype), own)
    return lax.scan(advance, (blank, jax.tree.map(jnp.zeros_like, shared)), starts)[0]
