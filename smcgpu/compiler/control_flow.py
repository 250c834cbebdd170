"""Flatten the control flow of a traced model, so that later passes see straight code.

A `cond` becomes all of its branches, with a guard on each site, and a selection. A short scan is
unrolled. Any other loop with sites, and every while loop, becomes one site that holds its body.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from smcgpu.compiler import primitives
from smcgpu.compiler.batching import WIDEST
from smcgpu.compiler.graph import Graph, Loop, Operation, Variable, trace
from smcgpu.compiler.site import Operands, Pass, Role, Site, site_of, site_operation
from smcgpu.errors import ModelError, Status
from smcgpu.kernels.numerics import as_real, count_type

_MOST_UNROLLED_SITES = 24
_MOST_UNROLLED_OPERATIONS = 1000
_LONGEST_UNROLLED = 256  # where a site's `infer` demands it
_LARGEST_SHIELDED = 64  # a shield gives each particle its own copy of a shared array


class _Place(NamedTuple):
    """Where in the control flow an operation stands."""

    guard: Variable | None = None
    passes: tuple[Pass, ...] = ()
    inside: bool = False


class _Named(NamedTuple):
    site: Site  # one of those with the name
    value: Variable | None


_Names = dict[str, _Named]


def flatten(graph: Graph, max_iterations: int) -> Graph:
    builder = _Flattener(max_iterations)
    outputs, names = builder.inline(graph, graph.inputs, _Place())
    for name, (site, value) in names.items():
        if site.is_part and value is not None:
            whole = Site(name, site.line, Role.WHOLE, value.shape, value.dtype)
            result = Variable(value.shape, value.dtype)
            builder.operations.append(site_operation(whole, Operands(value=value), [result]))  # type: ignore[arg-type]
    return builder.graph(graph.inputs, outputs)


class _Flattener:
    def __init__(self, max_iterations: int) -> None:
        self.max_iterations = max_iterations
        self.constants: dict[Variable, Any] = {}
        self.operations: list[Operation] = []

    def graph(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Graph:
        return Graph(tuple(inputs), self.constants, tuple(self.operations), tuple(outputs))

    def inline(
        self, graph: Graph, arguments: Sequence[Variable], place: _Place
    ) -> tuple[list[Variable], _Names]:
        graph = primitives.fold_constants(graph) if place.inside else graph
        self.constants |= graph.constants
        names: _Names = {}

        def copy(operation: Operation, *inputs: Variable) -> Sequence[Variable]:
            outputs, found = self._operation(dataclasses.replace(operation, inputs=inputs), place)
            for name in found.keys() & names.keys():
                raise _duplicate(names[name].site, found[name].site)
            names.update(found)
            return outputs

        symbolic = dataclasses.replace(graph, constants={v: v for v in graph.constants})
        return symbolic.evaluate(arguments, copy), names  # type: ignore[arg-type, return-value]

    def _operation(self, operation: Operation, place: _Place) -> tuple[list[Variable], _Names]:
        if site := site_of(operation):
            return self._site(site, operation, place)
        inner = list(operation.nested())
        sites = list(filter(None, map(site_of, inner)))
        watched = bool(sites) or any(each.name == "while" for each in (operation, *inner))
        if (branches := operation.branches()) and (watched or all(map(_is_cheap, inner))):
            return self._cond(operation, branches, place)
        if loop := operation.loop():
            if _is_short(loop, inner, sites):
                return self._unrolled(operation, loop, place)
            if watched:
                return self._rolled(operation, loop, place)
        if sites:
            raise ModelError(
                f"The model has {sites[0]} inside {operation.name}. Sites may be inside jit, vmap, "
                "cond, switch, scan, fori_loop and while_loop, but no other transformation."
            )
        inputs = operation.inputs
        if place.guard and not primitives.is_harmless(operation):
            first = int(operation.name == "div")  # dividing a Gaussian must stay linear
            inputs = (*inputs[:first], *(self._shielded(v, place.guard) for v in inputs[first:]))
        outputs = _like(operation.outputs)
        self.operations.append(dataclasses.replace(operation, inputs=inputs, outputs=(*outputs,)))
        return outputs, {}

    def _site(self, site: Site, old: Operation, place: _Place) -> tuple[list[Variable], _Names]:
        operands: Any = site.operands(old.inputs)
        if place.guard and site.role not in (Role.DETERMINISTIC, Role.KEY):
            parameters = tuple(self._shielded(each, place.guard) for each in operands.parameters)
            operands = operands._replace(parameters=parameters, guard=place.guard)
        site = dataclasses.replace(site, is_part=place.inside, passes=place.passes)
        outputs = _like(old.outputs)
        self.operations.append(site_operation(site, operands, outputs))
        recorded = site.role in (Role.SAMPLE, Role.DETERMINISTIC)
        return outputs, {site.name: _Named(site, outputs[0] if recorded else None)}

    def _cond(
        self, operation: Operation, branches: list[Graph], place: _Place
    ) -> tuple[list[Variable], _Names]:
        index, *arguments = operation.inputs
        cases = []
        for number, branch in enumerate(branches):
            guard = self._call(lambda index, number=number: index == number, index)
            guard = self._call(jnp.logical_and, guard, place.guard) if place.guard else guard
            cases.append(self.inline(branch, arguments, _Place(guard, place.passes, True)))
        by_output = zip(*(outputs for outputs, _ in cases), strict=True)
        outputs = [self._call(lax.select_n, index, *each) for each in by_output]

        names = {}
        for name in dict.fromkeys(name for _, found in cases for name in found):
            present = {i: found[name] for i, (_, found) in enumerate(cases) if name in found}
            values = [each.value for each in present.values() if each.value is not None]
            if len({value.shape for value in values}) > 1:
                raise _duplicate(*[each.site for each in present.values()][:2])
            choose = _chooser(list(present), len(branches))
            merged = self._call(choose, index, *values) if len(values) == len(present) else None
            names[name] = _Named(next(iter(present.values())).site, merged)
        return outputs, names

    def _unrolled(
        self, operation: Operation, loop: Loop, place: _Place
    ) -> tuple[list[Variable], _Names]:
        fixed, carried, scanned = loop.split(operation.inputs)
        assert loop.length is not None
        outputs: list[Any] = [None] * loop.length
        names: list[Any] = [None] * loop.length
        for number in range(loop.length)[:: -1 if loop.reverse else 1]:
            slices = [self._call(lambda x, at=number: x[at], each) for each in scanned]
            within = _Place(place.guard, (*place.passes, Pass(loop.length, number)), True)
            results, names[number] = self.inline(loop.body, [*fixed, *carried, *slices], within)
            carried, outputs[number] = results[: loop.carried], results[loop.carried :]

        def stacked(parts: Sequence[Variable]) -> Variable:
            return self._call(lambda *xs: jnp.stack(xs), *parts)

        merged = {
            name: _Named(site, value and stacked([each[name].value for each in names]))
            for name, (site, value) in names[0].items()
        }
        return [*carried, *map(stacked, zip(*outputs, strict=True))], merged

    def _rolled(
        self, operation: Operation, loop: Loop, place: _Place
    ) -> tuple[list[Variable], _Names]:
        """Its outputs are the number of passes, the loop's own, and a scan's sites' values."""
        if loop.test and (sites := list(filter(None, map(site_of, loop.test.everything())))):
            raise ModelError(
                f"The model has {sites[0]} in a loop's condition. Move it to the body."
            )
        inner = _Flattener(self.max_iterations)
        within = _Place(None, (*place.passes, Pass(loop.length, None)), True)
        results, found = inner.inline(loop.body, loop.body.inputs, within)
        recorded = {n: value for n, (_, value) in found.items() if value and loop.test is None}
        body = inner.graph(loop.body.inputs, [*results, *recorded.values()])
        stacked = {n: Variable((loop.length, *v.shape), v.dtype) for n, v in recorded.items()}  # type: ignore[arg-type]

        most = self.max_iterations if loop.test else loop.length
        site = Site(
            f"{operation.name} loop",
            operation.line,
            Role.LOOP,
            (),
            count_type(),
            is_part=True,
            passes=place.passes,
            loop=loop._replace(body=primitives.fold_constants(body), length=most),
            fault=Status.RUNAWAY_LOOP,
            advice=f"If it should take over {most:,} passes, raise max_iterations",
        )
        outputs = _like(operation.outputs)
        operands = Operands(operation.inputs, guard=place.guard)  # type: ignore[arg-type]
        everything = [Variable((), count_type()), *outputs, *stacked.values()]
        self.operations.append(site_operation(site, operands, everything))
        return outputs, {name: _Named(each.site, stacked.get(name)) for name, each in found.items()}

    def _shielded(self, variable: Variable, guard: Variable) -> Variable:
        """With a harmless value where its branch is not taken, which keeps NaN out of gradients."""
        real = variable.is_numeric and variable.dtype.kind == "f"
        if not real or variable in self.constants or variable.size > _LARGEST_SHIELDED:
            return variable
        result = self._call(lambda on, x: lax.select(on, x, jnp.full_like(x, 0.5)), guard, variable)
        self.operations[-1] = dataclasses.replace(self.operations[-1], shields=True)
        return result

    def _call(self, function: Callable[..., Array], *arguments: Variable) -> Variable:
        graph = trace(function, *(each.example for each in arguments))[0].fed(arguments)
        self.constants |= graph.constants
        self.operations += graph.operations
        return graph.outputs[0]


def _chooser(present: list[int], count: int) -> Callable[..., Array]:
    """A name's value, from those in the branches that have it. In the others it is NaN."""

    def choose(index: Array, *values: Array) -> Array:
        dtype = jnp.result_type(*values, *[float] * (len(present) < count))
        cases = dict(zip(present, (value.astype(dtype) for value in values), strict=True))
        absent = jnp.full_like(as_real(values[0]), jnp.nan)
        return lax.select_n(index, *(cases.get(number, absent) for number in range(count)))

    return choose


def _is_cheap(operation: Operation) -> bool:
    """Whether it costs little to run in a branch that is not taken."""
    plain = not primitives.is_costly(operation) or primitives.is_harmless(operation)
    return not operation.has_effects and (plain or operation.name in ("jit", "cond"))


def _is_short(loop: Loop, inner: list[Operation], sites: list[Site]) -> bool:
    """Whether to unroll a loop, which lets delayed sampling through at a cost in compile time."""
    if not loop.length:
        return False
    if any(site.infer.delay or site.infer.enumerate for site in sites):
        return loop.length <= _LONGEST_UNROLLED
    linear = all(primitives.is_harmless(each) or each.name in ("div", "jit") for each in inner)
    nested = any(each.name in ("scan", "while") for each in inner)
    few = loop.length * len(sites) <= _MOST_UNROLLED_SITES // (3 if nested else 1)
    # A small array is split into its elements, and XLA may then redo each for all that read it.
    sizes = [output.size for each in loop.body.operations for output in each.outputs]
    work = max(len(inner), sum(size if size <= WIDEST else 1 for size in sizes))
    return (few if sites else linear) and loop.length * work <= _MOST_UNROLLED_OPERATIONS


def _like(variables: Sequence[Variable]) -> list[Variable]:
    return [Variable(variable.shape, variable.dtype) for variable in variables]


def _duplicate(first: Site, second: Site) -> ModelError:
    return ModelError(
        f"Duplicate site name {first.name!r}, at {first.line} and at {second.line}. Only branches "
        "of one cond may share a name, and then a shape too. Give each site its own, such as "
        'f"x{i}" in a Python loop, or wrap each use in numpyro.handlers.scope.'
    )
