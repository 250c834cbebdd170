"""Which discrete sites are enumerated, and which discrete states are carried as a table."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from smcgpu.compiler import primitives
from smcgpu.compiler.constraints import Constraint, is_count_family
from smcgpu.compiler.families import discrete
from smcgpu.compiler.graph import Graph, Operation, Variable
from smcgpu.compiler.site import Role, Site, inner_sites, site_of
from smcgpu.errors import ModelError

_FEW_BRANCHES = 32  # worth running the step for, unasked
_MOST_BRANCHES = 2**14
_LARGEST_TABLE = 64


class Choice(NamedTuple):
    """A site whose values 0 to `size - 1` are all tried."""

    site: Site
    size: int
    truncated: bool = False  # its last value is one too many, and must have no weight


# Where a carried array's value comes from: a site, another carried array's number, or a constant.
Source = Site | int | np.ndarray


class Table(NamedTuple):
    """The carried arrays that are held as one joint table of probabilities."""

    sizes: dict[int, int]  # by the array's number
    at_start: dict[int, Source]
    at_step: dict[int, Source]

    @property
    def size(self) -> int:
        return math.prod(self.sizes.values())


def support_size(graph: Graph, operation: Operation) -> int | None:
    """How many values a scalar latent site has, if that is known."""
    site = site_of(operation)
    if site is None or site.shape or site.is_scaled:
        return None
    if site.family in (discrete.BERNOULLI, discrete.BERNOULLI_LOGITS):
        return 2
    if site.family in (discrete.CATEGORICAL, discrete.CATEGORICAL_LOGITS):
        return operation.inputs[0].size
    trials = (
        primitives.known(graph, operation.inputs[0]) if site.family in discrete.BOUNDED else None
    )
    return None if trials is None or not 0 <= trials < _MOST_BRANCHES else int(trials) + 1


def find_table(
    start: Graph, step: Graph, first: int, free: Collection[Site], banned: Collection[int]
) -> Table:
    """The carried arrays that only ever hold a copy of a discrete site of few values."""
    carried = step.inputs[first : first + len(step.outputs)]
    sizes: dict[int, int] = {}

    def source(graph: Graph, variable: Variable, number: int) -> Source | None:
        maker = graph.makers.get(variable)
        holds_any_state = variable.is_numeric and variable.dtype.kind in "iuf"
        if maker and primitives.get_rule_name(maker) == "convert_element_type" and holds_any_state:
            return source(graph, maker.inputs[0], number)
        if maker and (site := site_of(maker)) in free and (size := support_size(graph, maker)):
            sizes[number] = max(size, sizes.get(number, 0))
            return site
        if graph is step:
            return carried.index(variable) if variable in carried else None
        value = primitives.known(graph, variable)
        return value if value is not None and value in range(_LARGEST_TABLE) else None

    at_start, at_step = {}, {}
    for number, (before, after) in enumerate(zip(start.outputs, step.outputs, strict=True)):
        if number not in banned and not before.shape and before.is_numeric:
            first_source, later_source = source(start, before, number), source(step, after, number)
            if first_source is not None and later_source is not None:
                at_start[number], at_step[number] = first_source, later_source
                if isinstance(first_source, np.ndarray) and number in sizes:
                    sizes[number] = max(sizes[number], int(first_source) + 1)
    for _ in at_step:  # a lagged copy is as large as what it copies
        for number, origin in at_step.items():
            if isinstance(origin, int) and origin in sizes:
                begins = at_start[number]
                least = int(begins) + 1 if isinstance(begins, np.ndarray) else 0
                sizes[number] = max(sizes[origin], sizes.get(number, 0), least)
    sizes = {number: sizes[number] for number in at_step if number in sizes}
    orphans = [n for n in sizes if isinstance(at_step[n], int) and at_step[n] not in sizes]
    if orphans or math.prod(sizes.values()) > _LARGEST_TABLE:
        return find_table(start, step, first, free, {*banned, *(orphans or sizes)})
    return Table(sizes, {n: at_start[n] for n in sizes}, {n: at_step[n] for n in sizes})


def find_choices(
    graph: Graph,
    observed: Collection[Site],
    free: Collection[Site],
    tabled: Collection[Source],
    constraints: Mapping[Site, Constraint],
    bounds: Mapping[Site, int],
) -> list[Choice]:
    """`bounds` has, for an observed total, the most that a count in it is taken to be."""
    evidence = {
        variable
        for operation in graph.operations
        if (site := site_of(operation))
        and any(each in observed or each.role is Role.FACTOR for each in (site, *inner_sites(site)))
        for variable in operation.inputs
    }
    partners = {
        c.partner: bounds.get(c.total_site) for site, c in constraints.items() if c.is_bounded(site)
    }

    def informed(operation: Operation) -> bool:
        return not evidence.isdisjoint(graph.downstream_of(operation.outputs))

    choices, optional = [], 1
    for operation in graph.operations:
        site = site_of(operation)
        if site is None or site not in free or site in constraints:
            continue
        size, most = support_size(graph, operation), site.infer.max or partners.get(operation)
        truncated = most is not None and not site.shape and (size is None or most + 2 < size)
        size = most + 2 if truncated and most is not None else size
        if (
            any(site is each for each in tabled)
            or site.infer.enumerate
            or (size and operation in partners)
        ):
            if size is None or site.is_scaled or not is_count_family(site.family):
                raise ModelError(
                    f"{site} cannot be enumerated. It must be an unscaled scalar count, with "
                    'few values or a bound, as in infer={"enumerate": True, "max": 100}.'
                )
            choices.append(Choice(site, size, truncated))
        elif size and not truncated and optional * size <= _FEW_BRANCHES and informed(operation):
            choices.append(Choice(site, size))
            optional *= size
    if math.prod(choice.size for choice in choices) > _MOST_BRANCHES:
        listed = ", ".join(f"{choice.site.name!r} has {choice.size}" for choice in choices)
        raise ModelError(
            f"Enumerating would take over {_MOST_BRANCHES} branches a row: {listed}. "
            'Lower a "max", or have one drawn with infer={"delay": False}.'
        )
    return choices
