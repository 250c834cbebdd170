"""A model's own loops, run for a whole population with small arrays still split into elements.

Under `vmap` all particles would wait in a while loop for the slowest. Here those still going are
packed into a smaller population, and what they share, such as the count of passes, is made once.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from smcgpu.compiler.graph import Graph, Loop
from smcgpu.kernels.moves import either
from smcgpu.kernels.resampling import inherit
from smcgpu.kernels.scans import places_of

_SHRINKAGE = 6
_FEWEST = 1024  # particles worth packing together

# (graph, arguments, which outputs are each particle's own, particles) -> outputs
Run = Callable[[Graph, Sequence[Any], Sequence[bool], int], list[Any]]


class _Progress(NamedTuple):
    going: Array
    results: list[Any]  # the carried values as each particle left them
    common: list[Array | None]  # those that all who are still going share


def run_scan(
    loop: Loop, arguments: Sequence[Any], own: Sequence[bool], size: int, run: Run, width: int
) -> Any:
    """`own` says which arguments are batches. Those of up to `width` elements are split."""
    (fixed, first, scanned), flags = loop.split(arguments), _varying_outputs(loop, own)
    carried, count = tuple(loop.split(loop.body.inputs)[1]), loop.carried

    def passes_first(batch: Any) -> Any:
        shape = batch.shape[1:]
        split = batch.split or 0 < math.prod(shape) <= width
        each = dataclasses.replace(batch, shape=shape, split=split)
        return each.holding(batch.stacked().swapaxes(0, 1))

    def particles_first(batch: Any) -> Any:
        whole = batch.stacked().swapaxes(0, 1)
        return dataclasses.replace(batch, parts=[whole], shape=whole.shape[1:], split=False)

    def one_pass(values: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        results = run(loop.body, [*fixed, *values, *slices], flags, size)
        return results[:count], results[count:]

    first = run(Graph(carried, {}, (), carried), first, flags[:count], size)
    scanned = _mapped(passes_first, scanned, loop.split(own)[2])
    last, outputs = lax.scan(one_pass, first, scanned, loop.length, loop.reverse)
    return last + _mapped(particles_first, outputs, flags[count:])


def run_while(
    loop: Loop, arguments: Sequence[Any], own: Sequence[bool], size: int, run: Run
) -> Any:
    """`own` says which arguments are batches. All the results are."""
    assert loop.test is not None
    test, body, count = loop.test, loop.body, loop.carried
    carried = body.inputs[loop.fixed :]
    flags = _varying_outputs(loop, own)

    def spread(values: Sequence[Any], size: int) -> list[Any]:
        return run(Graph(carried, {}, (), carried), values, [True] * count, size)

    def begun(fixed: list[Any], values: list[Any], size: int) -> _Progress:
        going = run(test, [*fixed, *values], [True], size)[0].stacked()
        common = [None if flag else jnp.asarray(x) for x, flag in zip(values, flags, strict=True)]
        return _Progress(going, spread(values, size), common)

    def finished(fixed: list[Any], now: _Progress, size: int, packings: int) -> list[Any]:
        def one_pass(now: _Progress) -> _Progress:
            values = [a if b is None else b for a, b in zip(now.results, now.common, strict=True)]
            later = begun(fixed, run(body, [*fixed, *values], flags, size), size)
            results = either(now.going, later.results, now.results)
            return _Progress(now.going & later.going, results, later.common)

        if not packings or (few := size // _SHRINKAGE) < _FEWEST:
            return lax.while_loop(lambda now: now.going.any(), one_pass, now).results
        now = lax.while_loop(lambda now: now.going.sum(dtype=np.int32) > few, one_pass, now)
        places = places_of(now.going, few)
        sources = jnp.minimum(places, size - 1)
        fixed = _mapped(lambda x: inherit(x, sources), fixed, own[: loop.fixed])
        packed = _Progress(places < size, inherit(now.results, sources), now.common)
        rest = finished(fixed, packed, few, packings - 1)
        return jax.tree.map(lambda xs, x: xs.at[places].set(x, mode="drop"), now.results, rest)

    fixed, first, _ = loop.split(arguments)
    return finished(fixed, begun(fixed, first, size), size, 2)


def _varying_outputs(loop: Loop, own: Sequence[bool]) -> list[bool]:
    body, carried = loop.body, loop.split(loop.body.inputs)[1]
    varying = {variable for variable, flag in zip(body.inputs, own, strict=True) if flag}
    for _ in carried:
        reached = body.downstream_of(varying)
        varying |= {v for v, after in zip(carried, body.outputs, strict=False) if after in reached}
    reached = body.downstream_of(varying)
    return [variable in reached for variable in (*carried, *body.outputs[loop.carried :])]


def _mapped(function: Callable[[Any], Any], values: list[Any], where: Sequence[bool]) -> list[Any]:
    return [function(x) if flag else x for x, flag in zip(values, where, strict=True)]
