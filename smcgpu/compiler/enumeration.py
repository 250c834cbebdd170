"""Weigh a stage at every value of its enumerated variables, then sum over them or pick one.

Only the weights are kept for all branches. The branch that is picked runs again for the rest, so
memory does not grow with branches times state.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from smcgpu.compiler import verdict
from smcgpu.compiler.beliefs.knowledge import Carry, Hindsight, Summary
from smcgpu.compiler.beliefs.values import pick
from smcgpu.compiler.blocks import arrange
from smcgpu.compiler.graph import Graph, Variable, trace
from smcgpu.compiler.tape import Entry, Key
from smcgpu.errors import Status
from smcgpu.kernels.discrete import categorical
from smcgpu.kernels.gradients import score_term
from smcgpu.kernels.matrices import take_static
from smcgpu.kernels.numerics import as_real, count_type
from smcgpu.kernels.random import Counter
from smcgpu.kernels.staging import stage

_NEGLIGIBLE = 1e-6  # the share of the weight that a truncated count may have beyond its bound


class Stepped(NamedTuple):
    carry: Carry
    verdict: Array
    sites: dict[str, Summary]
    entries: dict[Key, Entry]
    revision: Any = None  # in a backward pass, what else is wanted; no summed axis changes it


class Axis(NamedTuple):
    size: int
    summed: bool
    truncated_site: int | None = None  # the site's number, if its last value must have no weight


def enumerated(
    branch: Callable[..., Stepped],
    axes: Sequence[Axis],
    cells: np.ndarray | None,
    table_size: int,
    counter: Counter,
    later: Hindsight | None = None,
) -> Stepped:
    """`branch` takes a value for each axis, of which the summed come last.

    `cells` gives the table's cell for each combination of the summed axes' values. With `later`,
    sites are summarised given what it says of that cell.
    """
    if not axes:
        plain = branch()
        table = None if cells is None else _tabulated(jnp.zeros(1), cells, table_size)
        return plain._replace(carry=plain.carry._replace(table=table))

    graph, shapes = trace(branch, *[jax.ShapeDtypeStruct((), count_type())] * len(axes))
    outputs = jax.tree.unflatten(jax.tree.structure(shapes), graph.outputs)
    picked, summed = ([axis.size for axis in axes if axis.summed == kind] for kind in (False, True))
    grid = stage(_over(graph, outputs.verdict, [], picked + summed))
    verdicts = grid.reshape(math.prod(picked), -1)
    best = lax.stop_gradient(verdicts).max()
    relative = jnp.exp(verdicts - best)
    masses = relative.sum(1)
    found = best + jnp.log(masses.sum())
    for number, axis in enumerate(axes):
        if axis.truncated_site is not None:
            beyond = lax.index_in_dim(
                relative.reshape(picked + summed), axis.size - 1, number
            ).sum()
            code = verdict.encode(axis.truncated_site, Status.OVER_CAPACITY)
            found = jnp.where(beyond > _NEGLIGIBLE * masses.sum(), code, found)

    varying = graph.downstream_of(graph.inputs[len(picked) :])
    kept = (outputs.carry, outputs.entries, outputs.revision)
    assert varying.isdisjoint(jax.tree.leaves(kept)), "what is kept depends on a summed axis"
    chosen = jnp.zeros((), count_type())
    if picked:
        chosen = stage(categorical(counter.fork("chosen"), (), lax.stop_gradient(masses)))
        found += score_term(_log_share, (), masses, chosen)
    values = [chosen] if len(picked) == 1 else list(jnp.unravel_index(chosen, picked))
    carry, entries, revision = _over(
        graph, kept, [*values, *[jnp.zeros_like(chosen)] * len(summed)], []
    )
    if cells is not None:
        carry = carry._replace(table=_tabulated(pick(verdicts, chosen), cells, table_size))

    shares = chances = pick(relative, chosen) / pick(masses, chosen)
    if later is not None and later.shares is not None and cells is not None:
        logs = jax.nn.log_softmax(pick(verdicts, chosen)) - take_static(carry.table, cells)
        given_cell = jnp.exp(jnp.minimum(logs, 0.0))
        shares = given_cell * take_static(later.shares, cells)
        shares, chances = shares / shares.sum(), jnp.where(cells == later.cell, given_cell, 0.0)
    sites = {}
    for name, summary in outputs.sites.items():
        if varying.isdisjoint(summary):
            sites[name] = _over(graph, summary, [*values, *[chosen] * len(summed)], [])
        else:
            sites[name] = _mixture(
                _over(graph, summary, values, summed), shares, chances, counter.fork("summed")
            )
    return Stepped(carry, jnp.where(verdict.failed(best), best, found), sites, entries, revision)


def _over(graph: Graph, wanted: Any, fixed: Sequence[Array], sizes: Sequence[int]) -> Any:
    """A pytree of the graph's variables, at `fixed` first inputs and at every value of the rest.

    If there are any such others, their combinations lie along a new first axis.
    """
    variables: list[Variable] = jax.tree.leaves(wanted)
    part = dataclasses.replace(graph, outputs=tuple(variables)).pruned()

    def run(*values: Array) -> list[Array]:
        return list(map(jnp.asarray, part.evaluate([*fixed, *values])))

    for number in reversed(range(len(sizes))):
        run = jax.vmap(run, [0 if i == number else None for i in range(len(sizes))])
    results = run(*(jnp.asarray(np.arange(size), count_type()) for size in sizes))
    if sizes:
        results = [x.reshape(-1, *v.shape) for x, v in zip(results, variables, strict=True)]
    return jax.tree.unflatten(jax.tree.structure(wanted), results)


def _mixture(branches: Summary, shares: Array, chances: Array, counter: Counter) -> Summary:
    """Its moments weigh the branches by `shares`, and its draw picks one by `chances`."""
    weights = jnp.expand_dims(shares, range(1, branches.mean.ndim))
    means = jnp.where(weights > 0, as_real(branches.mean), 0.0)
    mean = (weights * means).sum(0)
    spread = jnp.square(means - mean)
    if branches.variance is not None:
        spread += jnp.where(weights > 0, branches.variance, 0.0)
    draw = None if branches.draw is None else pick(branches.draw, categorical(counter, (), chances))
    return Summary(mean, (weights * spread).sum(0), draw)


def _tabulated(verdicts: Array, cells: np.ndarray, size: int) -> Array:
    """Log probabilities, kept as logarithms throughout so that none underflows."""
    order = arrange(cells, np.ones(len(cells), bool), size)
    logs = verdicts - lax.stop_gradient(verdicts).max()
    gathered = jnp.where(order.real, take_static(logs, order.elements), verdict.DEAD)
    tops = lax.stop_gradient(gathered).max(0)
    by_cell = tops + jnp.log(jnp.exp(gathered - tops).sum(0))
    return jnp.maximum(by_cell - jnp.log(jnp.exp(by_cell).sum()), verdict.DEAD)


def _log_share(masses: Array, chosen: Array) -> Array:
    return jnp.log(pick(masses, chosen) / masses.sum())
