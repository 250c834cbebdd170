"""Where a model jumps as a real-valued draw moves, so that a slope through the draw would miss it.

Such draws are held still and scored instead, as discrete ones are. If a parameter still reaches the
jump, no estimator here is consistent, and differentiating raises.
"""

import dataclasses
import types
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from smcgpu.compiler.caches import cache_per_program
from smcgpu.compiler.continuity import find_discontinuous_operands, is_inexact, is_smooth
from smcgpu.compiler.graph import Graph, Operation, Variable
from smcgpu.compiler.poles import Pole, find_poles, mark_poles
from smcgpu.compiler.site import Site, all_sites, site_of, weighs
from smcgpu.compiler.stages import Stages, is_latent
from smcgpu.kernels import supports
from smcgpu.kernels.gradients import refusing_derivatives

_ATOMS = object()  # among a value's sources, marks that it may have point masses

_without_slope = refusing_derivatives(
    "jump",
    "The evidence has no gradient here: the model compares, rounds, ranks or applies another "
    "discontinuous operation to a random real number that depends on what is being "
    "differentiated, or bounds a site's support by it. Make that number a site of its own and "
    'pass delay=False, or smooth the step, or fit with algorithm="if2".',
)


class Jumps(NamedTuple):
    operands: Mapping[Operation, Collection[Variable]]  # in which each operation jumps
    scored: frozenset[Site]
    poles: Mapping[Operation, Pole] = types.MappingProxyType({})
    params: Sequence[jax.Array] = ()  # their values, while a stage runs

    def guarded(self, operation: Operation, operands: Sequence[Any]) -> Sequence[Any]:
        operands = mark_poles(self.poles, operation, operands, self.params)
        if not (jump_operands := self.operands.get(operation)):
            return operands
        pairs = zip(operands, operation.inputs, strict=True)
        return [jax.tree.map(_guard_array, x) if v in jump_operands else x for x, v in pairs]


def _guard_array(leaf: Any) -> Any:
    return _without_slope(leaf) if isinstance(leaf, jax.Array) else leaf


@cache_per_program
def find_jumps(stages: Stages, observed: frozenset[Site]) -> Jumps:
    graphs = [graph.pruned(weighs) for graph in (stages.start, stages.step)]
    parameter_count = len(stages.start.inputs)
    carried, flow = stages.step.inputs[parameter_count:], _Flow()
    flow.settle([(graph, carried) for graph in graphs])
    jumps: dict[Operation, Collection[Variable]] = {}
    for graph in _with_loops(graphs):
        for operation in graph.operations:
            operands = _find_jump_operands(graph, operation, observed, flow)
            operands = operands if flow.reaching(operands) else []
            if operands := operands + _find_unscorable_bounds(operation, observed):
                jumps[operation] = operands
    sites = flow.reaching([variable for own in jumps.values() for variable in own]) - {_ATOMS}
    poles = find_poles(graphs[0], parameter_count, observed)
    poles |= find_poles(graphs[1], parameter_count, observed)
    return Jumps(jumps, frozenset(filter(_has_fixed_support, sites)), poles)


class _Flow:
    """What each real value varies smoothly with: real draws, or any sources that are added."""

    def __init__(self) -> None:
        self.sources: dict[Variable, set[Any]] = {}

    def reaching(self, variables: Iterable[Variable]) -> set[Any]:
        return {source for variable in variables for source in self.sources.get(variable, ())}

    def settle(self, parts: Sequence[tuple[Graph, Sequence[Variable]]]) -> None:
        """Each graph's first outputs are fed back to the variables beside it."""
        before = None
        while before != (before := dict(self.sources)):
            for graph, carried in parts:
                for operation in graph.operations:
                    self._follow(operation)
                self._feed(graph.outputs, carried)

    def _follow(self, operation: Operation) -> None:
        if (site := site_of(operation)) is None:
            sources = self.reaching(operation.inputs)
            if sources and not is_smooth(operation):
                sources.add(_ATOMS)
            self.add_sources(operation.outputs, sources)
        elif loop := site.loop:
            parts = [(loop.body, loop.split(loop.body.inputs)[1])]
            self._feed(operation.inputs, loop.body.inputs)
            self.settle([*parts, (loop.test, [])] if loop.test else parts)
            self._feed(loop.body.outputs, operation.outputs[1:])
        elif is_latent(site):
            self.add_sources(operation.outputs, {site})

    def _feed(self, variables: Sequence[Variable], targets: Sequence[Variable]) -> None:
        for variable, target in zip(variables, targets, strict=False):
            self.add_sources([target], self.reaching([variable]))

    def add_sources(self, variables: Sequence[Variable], found: set[Any]) -> None:
        self.sources |= {
            v: self.reaching([v]) | found for v in variables if found and is_inexact(v)
        }


def _with_loops(graphs: Iterable[Graph]) -> list[Graph]:
    loops = [site.loop for graph in graphs for site in all_sites(graph) if site.loop]
    return [*graphs, *(graph for loop in loops for graph in (loop.body, loop.test) if graph)]


def _find_jump_operands(
    graph: Graph, operation: Operation, observed: Collection[Site], flow: _Flow
) -> list[Variable]:
    """Return the floating-point operands in which `operation` is not known to be continuous."""
    operands: Sequence[Variable]
    if not flow.reaching(operation.inputs):
        return []
    if site := site_of(operation):
        operands = _edges(site, operation) if site in observed else []
    elif bodies := _get_bodies(operation):
        operands = _find_nested_jump_operands(operation, bodies, flow)
    else:
        has_atoms = _ATOMS in flow.reaching(operation.inputs)
        operands = find_discontinuous_operands(graph, operation, has_atoms=has_atoms)
    return list(filter(is_inexact, operands))


def _get_bodies(operation: Operation) -> list[Graph]:
    """Return its subgraphs, with a while loop's test and each platform's branch."""
    if loop := operation.loop():
        return [graph for graph in (loop.body, loop.test) if graph]
    params = {key: value for key, value in operation.params.items() if key != "branches_platforms"}
    return dataclasses.replace(operation, params=params).bodies()


def _edges(site: Site, operation: Operation) -> list[Variable]:
    """What places an observation on one side or the other of its support's edge."""
    assert site.family is not None
    operands: Any = site.operands(operation.inputs)
    bounded = site.has_obs and site.family.support is not supports.REAL
    return [
        *(operands.parameters[place] for place in site.family.edges),
        *[operands.value] * bounded,
    ]


def _find_nested_jump_operands(
    operation: Operation, bodies: Sequence[Graph], outer_flow: _Flow
) -> list[Variable]:
    outer_of = {
        inner: outer
        for body in bodies
        for inner, outer in zip(reversed(body.inputs), reversed(operation.inputs), strict=False)
    }
    flow = _Flow()
    for inner, outer in outer_of.items():
        flow.add_sources([inner], {outer} | ({_ATOMS} & outer_flow.reaching([outer])))
    loop, (first, *others) = operation.loop(), bodies
    carried = loop.split(first.inputs)[1] if loop else []
    flow.settle([(first, carried), *((body, []) for body in others)])
    sources = flow.reaching(
        operand
        for body in bodies
        for inner_operation in body.operations
        for operand in _find_jump_operands(body, inner_operation, (), flow)
    )
    return [outer for outer in operation.inputs if outer in sources]


def _find_unscorable_bounds(operation: Operation, observed: Collection[Site]) -> list[Variable]:
    """Return the bounds of a latent site that has no pathwise derivative: its score omits them."""
    site = site_of(operation)
    if site is None or site.family is None or site in observed or site.family.pathwise:
        return []
    return list(filter(is_inexact, _edges(site, operation)))


def _has_fixed_support(site: Site) -> bool:
    fixed = (supports.REAL, supports.POSITIVE, supports.UNIT, supports.SIMPLEX)
    return site.family is not None and any(site.family.support is each for each in fixed)
