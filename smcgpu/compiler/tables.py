"""The joint table of probabilities in which a particle carries its discrete states."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from smcgpu.compiler.beliefs.knowledge import Summary
from smcgpu.compiler.beliefs.values import pick
from smcgpu.compiler.choices import Source, Table
from smcgpu.compiler.plan import Plan
from smcgpu.compiler.site import Site


def states_in(plan: Plan, cell: Array) -> dict[int, Array]:
    """The value of each carried array that is in the table, by its number."""
    found = {}
    for number, values in _by_cell(plan.table).items():
        typed: Any = jnp.asarray(values, plan.stages.step.outputs[number].dtype)
        found[number] = (
            cell.astype(typed.dtype) if len(plan.table.sizes) == 1 else pick(typed, cell)
        )
    return found


def summaries(plan: Plan, shares: Array, cell: Array | None) -> dict[int, Summary]:
    """Of those arrays, from each cell's probability and perhaps a draw of the cell."""
    found, draws = {}, {} if cell is None else states_in(plan, cell)
    for number, values in _by_cell(plan.table).items():
        mean = (shares * values).sum()
        found[number] = Summary(mean, (shares * jnp.square(values - mean)).sum(), draws.get(number))
    return found


def next_cells(table: Table, summed: Mapping[Site, int], first: bool) -> np.ndarray | None:
    """The new cell for each combination of the summed sites and, unless `first`, the old cell."""
    if not table.sizes:
        return None
    *tried, old = np.indices([*summed.values(), 1 if first else table.size])

    def value(source: Source) -> np.ndarray:
        if isinstance(source, Site):
            return tried[list(summed).index(source)]
        if isinstance(source, int):
            return _by_cell(table)[source][old]
        return np.full(old.shape, int(source))

    origins = table.at_start if first else table.at_step
    values = [value(origins[number]) for number in table.sizes]
    return np.ravel_multi_index(values, list(table.sizes.values())).ravel()


def _by_cell(table: Table) -> dict[int, np.ndarray]:
    grid = np.indices(list(table.sizes.values())).reshape(len(table.sizes), table.size)
    return dict(zip(table.sizes, grid, strict=True))
