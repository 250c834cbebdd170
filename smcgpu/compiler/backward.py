"""The backward pass along known paths, which fills in whatever was marginalised."""

import dataclasses
from typing import Any, NamedTuple

import jax
from jax import Array

from smcgpu.compiler.beliefs.knowledge import Carry, Hindsight, Summary
from smcgpu.compiler.caches import cache_per_program
from smcgpu.compiler.forms import Form
from smcgpu.compiler.particle import Given, Row
from smcgpu.compiler.plan import Plan
from smcgpu.compiler.program import Blueprint, Program
from smcgpu.compiler.schedule import Draw
from smcgpu.compiler.site import site_of
from smcgpu.compiler.tape import Record, Script
from smcgpu.compiler.vectorised import COUNTER, Vectorised, numbered
from smcgpu.kernels.random import Counter


class Revised(NamedTuple):
    """One row of each path, given all rows."""

    carried: list[Summary]
    sites: dict[str, Summary]


class Backward:
    """For the particles of `program`. It summarises the sites in `names` as well as the state."""

    def __init__(self, program: Program, names: frozenset[str]) -> None:
        self.program = program
        self._begin, step, self._varies = _traced(program.code, names)
        self._step = step.hoisted(program.given)

    def begin(self, last: Carry, counter: Counter) -> Hindsight:
        own = numbered(counter, self.program.size)
        return self._begin(last, own, width=self.program.code.width, varies=self._varies)

    def step(
        self,
        later: Hindsight,
        before: Carry,
        after: Carry,
        record: Record,
        row: Row,
        counters: tuple[Counter, Counter],
    ) -> tuple[Hindsight, Revised]:
        """The counters are that with which the row was run, and one for the new draws."""
        program, plan = self.program, self.program.model.plan
        own, fresh = program.counter_of(record, counters[0]), numbered(counters[1], program.size)
        arguments = (program.given, before, own, row, record.values, fresh, later)
        varies = (self._varies, None, None)
        earlier, carried, sites = self._step(*arguments, width=program.code.width, varies=varies)
        for number, (held, value) in enumerate(zip(plan.layout, after.arrays, strict=True)):
            if held is None and value is not None:  # as it was, where a replay might round it
                carried[number] = Summary(value, None, value)
        return earlier, Revised(carried, sites)


@cache_per_program
def _traced(code: Blueprint, names: frozenset[str]) -> tuple[Vectorised, Vectorised, Any]:
    model = dataclasses.replace(code.model, record=names, with_draws=True)
    (given, row) = code.examples

    def step_back(
        given: Given, carry: Carry, own: Counter, row: Row, values: Any, fresh: Counter, later: Any
    ) -> Any:
        return model.step_back(given, carry, own, row, Script(values, None, fresh), later)

    def own_parts(carry: Carry) -> list[Array]:
        pairs = zip(*map(jax.tree.leaves, (carry, code.varies)), strict=True)
        return [variable for variable, varies in pairs if varies]

    begin = Vectorised(model.look_back, code.shapes, COUNTER)
    values = code.step.output.record.values
    step = Vectorised(step_back, given, code.shapes, COUNTER, row, values, COUNTER, begin.output)
    begun = begin.reached_from([own_parts(begin.inputs[0]), begin.inputs[1].particle])
    _, carry, own, _, values, fresh, later = step.inputs
    sources = [own_parts(carry), own.particle, values, fresh.particle]
    first = jax.tree.map(begun.__contains__, begin.outputs)
    return begin, step, step.settled(sources, later, step.outputs[0], first)[0]


def seems_to_forget(plan: Plan, varies: Carry) -> bool:
    """Like `Blueprint.forgets`, but it sees that a Gaussian that is drawn whole hides its past."""
    schedule = plan.step.schedule
    draws = [s for s in schedule.steps if isinstance(s, Draw) and s.mask is not None]
    fixed = {s.target for s in draws if s.mask is not None and s.mask.all()}
    drawn = {step.operation for step in schedule.drawn_sites()}
    for operation in schedule.graph.operations:
        site = site_of(operation)
        supplied = site and not schedule.settings.given.get(site, True)
        if site and not site.loop and (supplied or operation in drawn):
            fixed.update(operation.outputs)

    def differs(held: Any, own: Any) -> bool:
        beliefs = varies.priors if isinstance(held, Form) else (varies.factors, varies.priors)
        return any(jax.tree.leaves((own, None if held is None else beliefs)))

    carried = zip(schedule.carried, plan.layout, varies.arrays, strict=True)
    reached = {v for v, held, own in carried if differs(held, own) or own is None} - fixed
    for operation in schedule.graph.operations:
        if not reached.isdisjoint(operation.inputs):
            reached.update(set(operation.outputs) - fixed)
    return not varies.table and reached.isdisjoint(schedule.graph.outputs)
