"""Split Gaussian values into independent blocks, and batch the blocks that share arrays.

Blocks never mix, so all those of a cluster can number their noise terms from 0 and be updated
together: a thousand independent series cost a thousand small updates, not one large one.
"""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from smcgpu.compiler.graph import Variable
from smcgpu.compiler.schedule import Apply, Held, How, Schedule
from smcgpu.compiler.site import Site, site_of


class Arrangement(NamedTuple):
    """Elements laid out as (rank within the block, block). Blocks with fewer are padded."""

    elements: np.ndarray
    real: np.ndarray


def ranks(blocks: np.ndarray) -> np.ndarray:
    """How many earlier elements are in the same block."""
    counts = np.bincount(blocks)
    found = np.zeros(len(blocks), int)
    if counts.max(initial=0) > 1:
        earlier = np.repeat(counts.cumsum() - counts, counts)
        found[np.argsort(blocks, kind="stable")] = np.arange(len(blocks)) - earlier
    return found


def arrange(blocks: np.ndarray, mask: np.ndarray, count: int) -> Arrangement:
    (elements,) = np.nonzero(mask)
    blocks = blocks[elements]
    rank = ranks(blocks)
    index, real = (np.zeros((rank.max(initial=0) + 1, count), dtype) for dtype in (int, bool))
    index[rank, blocks], real[rank, blocks] = elements, True
    return Arrangement(index, real)


@dataclasses.dataclass(eq=False)
class Cluster:
    """Blocks batched together. A member is a variable, or the number of a carried array."""

    count: int
    blocks: dict[Hashable, np.ndarray]  # for each member, the block of each element, flat
    carried: dict[int, np.ndarray]  # the mask of each carried array
    sites: list[Apply]
    precision: tuple[Site, np.ndarray] | None = (
        None  # a prior that scales it, and each block's element
    )

    @functools.cached_property
    def state(self) -> Arrangement:
        """The carried arrays' Gaussian elements, as positions in their concatenation."""
        blocks = np.concatenate([self.blocks[number] for number in self.carried])
        return arrange(blocks, np.concatenate(list(self.carried.values())), self.count)

    def terms(self, schedule: Schedule) -> tuple[int, dict[Variable, np.ndarray]]:
        """How many noise terms a block has in a stage, and that of each element of each site."""
        total = len(self.state.elements) if self.carried and schedule.carried else 0
        terms = {}
        for variable, record in schedule.affine.records.items():
            if record.noise and variable in self.blocks:
                terms[variable] = total + ranks(self.blocks[variable])
                total = int(terms[variable].max()) + 1
        return max(total, 1), terms

    def site_list(self) -> list[Site]:
        return [site for step in self.sites if (site := site_of(step.operation))]


def find_clusters(start: Schedule, step: Schedule, layout: Sequence[Held]) -> list[Cluster]:
    masks: dict[Hashable, np.ndarray] = {
        i: h for i, h in enumerate(layout) if isinstance(h, np.ndarray)
    }
    joins: list[tuple[Any, ...]] = []  # (member, its elements, another member, its elements)
    for schedule in (start, step):
        for variable, record in schedule.affine.records.items():
            masks[variable] = record.born
            if record.ties is not None:
                joins.append((variable, np.arange(variable.size), variable, record.ties))
            for parent, pattern in record.parents:
                rows, columns = pattern.nonzero()
                joins.append((variable, rows, parent, columns))
        for variables in (schedule.carried, schedule.graph.outputs):
            for number, variable in enumerate(variables):
                carried_in = variables is schedule.carried
                held = layout[number] if carried_in else schedule.held(variable)
                if isinstance(held, np.ndarray):
                    joins.append((number, np.flatnonzero(held), variable, np.flatnonzero(held)))
    if not masks:
        return []

    members = {member: number for number, member in enumerate(masks)}
    starts = dict(zip(masks, np.cumsum([0, *map(len, masks.values())]), strict=False))
    joins = [join for join in joins if len(join[1])]
    by_member = _components(len(members), [([members[a]], [members[b]]) for a, _, b, _ in joins])
    size = sum(map(len, masks.values()))
    by_element = _components(size, [(starts[a] + i, starts[b] + j) for a, i, b, j in joins])
    components = {m: by_element[starts[m] : starts[m] + len(masks[m])] for m in masks}

    # Each component with a random element is a block. Number those of each cluster from 0.
    owners = np.full(by_element.max() + 1, by_member.max() + 1)
    for member, found in components.items():
        owners[found[masks[member]]] = by_member[members[member]]
    numbers, counts = ranks(owners), np.bincount(owners, minlength=len(members))

    clusters = []
    sites = [
        s for s in (*start.steps, *step.steps) if isinstance(s, Apply) and s.how is How.GAUSSIAN
    ]
    for label in range(by_member.max() + 1):
        own = [m for m in masks if by_member[members[m]] == label]
        blocks = {m: np.where(masks[m], numbers[components[m]], 0) for m in own}
        carried = {m: masks[m] for m in own if isinstance(m, int)}
        clusters.append(
            Cluster(int(counts[label]), blocks, carried, [s for s in sites if s.gaussian in blocks])
        )
    return clusters


def _components(size: int, pairs: Sequence[tuple[Sequence[int] | np.ndarray, ...]]) -> np.ndarray:
    rows, columns = (np.concatenate([[0], *(pair[side] for pair in pairs)]) for side in (0, 1))
    graph = sparse.coo_array((np.ones(len(rows), bool), (rows, columns)), (size, size))
    return connected_components(graph, directed=False)[1]
