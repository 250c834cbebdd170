"""An observed `Delta` of a sum or difference of counts fixes one of them, given the others."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from smcgpu.compiler import primitives
from smcgpu.compiler.dependence import linear_operands
from smcgpu.compiler.families import continuous, discrete
from smcgpu.compiler.families.delta import DELTAS
from smcgpu.compiler.families.family import Family
from smcgpu.compiler.graph import Graph, Operation, Variable
from smcgpu.compiler.site import Role, Site, site_of, sites_in

_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "convert_element_type": (1,)}
_COUNT_DTYPES = frozenset(map(np.dtype, ["i4", "i8", "f4", "f8"]))
_AFFINE_GAUSSIANS = (
    continuous.NORMAL,
    continuous.MULTIVARIATE_NORMAL,
    continuous.MULTIVARIATE_NORMAL_COVARIANCE,
)


class Constraint(NamedTuple):
    """`sign * count + sum(sign * term for others)` equals the value observed at `total`."""

    total: Operation
    sign: int
    others: list[tuple[int, Variable]]
    partner: Operation | None  # another count among them, which is worth enumerating

    @property
    def total_site(self) -> Site:
        return self.total.params["site"]

    @property
    def trades_off(self) -> bool:
        """Whether the count falls as its partner rises."""
        return self.partner is not None and (self.sign, self.partner.outputs[0]) in self.others

    def is_bounded(self, site: Site) -> bool:
        """Whether only so many values of the partner are possible, where `site` is the count."""
        if self.partner is None or site.shape:
            return False
        return self.trades_off or not discrete.BOUNDED.isdisjoint(
            [site.family, self.partner.params["site"].family]
        )

    @property
    def inputs(self) -> list[Variable]:
        return [*self.total.inputs[1:], *(variable for _, variable in self.others)]


def is_count_family(family: Family | None) -> bool:
    """Whether its values are scalars known to be whole, from 0 up, and to have a density."""
    if family is None or family.opaque or family in DELTAS:
        return False
    return family.discrete and not family.event_rank


def _is_exact_sum(operation: Operation) -> bool:
    """Whether the output is a signed sum of the operands, which no conversion rounds or wraps."""
    if primitives.get_rule_name(operation) not in _SIGNS:
        return False
    (output,) = operation.outputs
    if output.dtype not in _COUNT_DTYPES:
        return False
    return all(
        v.is_numeric and np.can_cast(v.dtype, output.dtype, "same_kind") for v in operation.inputs
    )


def find_affine_gaussians(
    start: Graph, step: Graph, carried: Sequence[Variable], free: Collection[Site]
) -> set[Variable]:
    """The variables that are affine in a Gaussian site in `free`, of this row or an earlier one."""
    variables: set[Variable] = set()
    while True:
        for operation in (*start.operations, *step.operations):
            if (site := site_of(operation)) is None:
                positions = linear_operands(operation)
                is_affine = any(operation.inputs[i] in variables for i in positions)
            elif site.family in DELTAS:
                is_affine = site in free and operation.inputs[0] in variables
            else:
                is_affine = site in free and site.family in _AFFINE_GAUSSIANS
            variables.update(operation.outputs if is_affine else ())
        ends = zip(carried, start.outputs, step.outputs, strict=True)
        inherited = {variable for variable, *sources in ends if variables.intersection(sources)}
        if inherited <= variables:
            return variables
        variables |= inherited


def find_constraints(
    graph: Graph,
    observed: Collection[Site],
    free: Collection[Site],
    gaussians: Collection[Variable],
) -> dict[Site, Constraint]:
    """For each count that an observation fixes, how. Only the sites in `free` may be fixed."""
    if any(site.role is Role.PREDICTIVE for site in sites_in(graph)):
        return {}  # solving for a count reorders sites, which a predictive density forbids
    makers = graph.makers
    found: dict[Site, Constraint] = {}
    taken: set[Variable] = set()

    def terms(variable: Variable, sign: int) -> Iterator[tuple[int, Variable]]:
        maker = makers.get(variable)
        if maker and _is_exact_sum(maker):
            for factor, operand in zip(_SIGNS[maker.name], maker.inputs, strict=True):
                yield from terms(operand, sign * factor)
        else:
            yield sign, variable

    def is_count(variable: Variable, total: Site) -> bool:
        site = site_of(makers[variable]) if variable in makers else None
        if site is None or site not in free or variable in taken:
            return False
        return is_count_family(site.family) and site.shape == total.shape

    def order(maker: Operation) -> tuple[bool, int]:
        """The count to solve for is the latest, unless that has a bound to be enumerated to."""
        return maker.params["site"].infer.max is None, graph.operations.index(maker)

    for operation in graph.operations:
        total = site_of(operation)
        if total is None or total.family not in DELTAS or total not in observed or total.is_masked:
            continue
        if operation.inputs[0] in gaussians:
            continue  # the total conditions the Gaussian instead, and has a density
        parts = list(terms(operation.inputs[0], 1))
        counts = [(sign, variable) for sign, variable in parts if is_count(variable, total)]
        counts.sort(key=lambda part: order(makers[part[1]]))
        for sign, variable in reversed(counts):
            others = [part for part in parts if part[1] is not variable]
            partners = [makers[v] for _, v in counts if v is not variable]
            constraint = Constraint(operation, sign, others, partners[-1] if partners else None)
            later = graph.downstream_of([variable, *taken])
            if len(others) == len(parts) - 1 and later.isdisjoint(constraint.inputs):
                site = site_of(makers[variable])
                assert site is not None
                found[site] = constraint
                taken.add(variable)
                break
    return found
