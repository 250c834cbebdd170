"""A planned model as functions of one particle: start, step, summarise, and step back."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from smcgpu.compiler import eager, tables
from smcgpu.compiler.beliefs.knowledge import Carry, Hindsight, Knowledge, Summary
from smcgpu.compiler.beliefs.values import pick
from smcgpu.compiler.enumeration import Axis, Stepped, enumerated
from smcgpu.compiler.evaluation import Evaluator, Observation, Run
from smcgpu.compiler.execution import Execution
from smcgpu.compiler.guides import propose
from smcgpu.compiler.jumps import find_jumps
from smcgpu.compiler.plan import Plan, Purpose, Stage
from smcgpu.compiler.readout import read_out, sources
from smcgpu.compiler.site import all_sites
from smcgpu.compiler.tape import Entry, Key, Script, Tape
from smcgpu.kernels import genealogy
from smcgpu.kernels.discrete import categorical
from smcgpu.kernels.numerics import count_type, real_type
from smcgpu.kernels.random import Counter

_OLD_CELL = "\0"  # among the names of sites, that of the table's cell before the row


class Row(NamedTuple):
    """One row, or with a leading axis several."""

    number: Array
    inputs: dict[str, Array]
    data: dict[str, Observation]

    def arguments(self) -> list[Array]:
        """The last inputs of the step's graph."""
        return jax.tree.leaves(self.inputs | {"t": self.number.astype(count_type())})

    def numbered(self, number: Array) -> "Row":
        """One of these rows, which are consecutive."""
        return genealogy.at(self, number - self.number[0])

    def example(self) -> "Row":
        """The shapes of one of these rows."""
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), self)


class Given(NamedTuple):
    """What holds for the whole run."""

    params: Sequence[Array]
    data: dict[str, Observation]  # for sites of `prior` and `init`


@dataclasses.dataclass(frozen=True)
class ParticleModel:
    plan: Plan
    record: frozenset[str] = frozenset()  # the sites of `step` whose summaries are wanted
    with_draws: bool = False  # whether those need a draw as well as moments
    weighted: bool = True  # false to simulate

    def start(self, given: Given, counter: Counter, script: Script | None = None) -> Stepped:
        weight = jnp.zeros((), real_type())
        return self._run(self.plan.start, given, None, None, weight, counter, script)

    def step(
        self,
        given: Given,
        carry: Carry,
        log_weight: Array,
        counter: Counter,
        row: Row,
        script: Script | None = None,
    ) -> Stepped:
        return self._run(self.plan.step, given, carry, row, log_weight, counter, script)

    def lookahead(self, given: Given, carry: Carry, counter: Counter, row: Row) -> Array:
        evaluator = Evaluator(self._settings._replace(weighted=False), counter, jnp.zeros(()))
        arguments = self._guide_arguments(given, carry, counter, row)
        return eager.run(self.plan.stages.guides["lookahead"], arguments, evaluator, {})[0]

    def summarise(self, with_draws: bool, carry: Carry, counter: Counter) -> list[Summary]:
        """Each carried array as this particle sees it."""
        knowledge = self._between_rows(counter)
        summaries = _summaries(knowledge, knowledge.open(carry), with_draws)
        if carry.table is not None:
            shares = jnp.exp(carry.table)
            cell = categorical(counter.fork("table"), (), shares) if with_draws else None
            summaries |= tables.summaries(self.plan, shares, cell)
        return list(summaries.values())

    def look_back(self, carry: Carry, counter: Counter) -> Hindsight:
        """Begin a backward pass from the last row."""
        knowledge = self._between_rows(counter)
        knowledge.open(carry)
        if carry.table is None:
            return knowledge.hindsight(carry)
        shares = jnp.exp(carry.table)
        cell = categorical(counter.fork("table"), (), shares)
        return knowledge.hindsight(carry)._replace(shares=shares, cell=cell)

    def step_back(
        self,
        given: Given,
        carry: Carry,
        counter: Counter,
        row: Row,
        script: Script,
        later: Hindsight,
    ) -> tuple[Hindsight, list[Summary], dict[str, Summary]]:
        """Replay a row knowing what came `later`.

        Give what that says of `carry`, and summaries of the row's new state and of its sites.
        """
        found = self._run(self.plan.step, given, carry, row, jnp.zeros(()), counter, script, later)
        earlier, summaries = found.revision
        if later.shares is not None:
            old = found.sites.pop(_OLD_CELL)
            earlier = earlier._replace(shares=old.mean, cell=old.draw)
            summaries |= tables.summaries(self.plan, later.shares, later.cell)
        return earlier, list(summaries.values()), found.sites

    @property
    def _settings(self) -> Run:
        tempering = self.plan.purpose is Purpose.TEMPERING
        run = Run(self.plan.stages.labels, self.plan.observed, self.weighted, tempering)
        estimates = self.weighted and self.plan.purpose is Purpose.PLAIN
        if not estimates:
            return run
        return run._replace(jumps=find_jumps(self.plan.stages, frozenset(self.plan.observed)))

    def _between_rows(self, counter: Counter) -> Knowledge:
        sizes = [len(c.state.elements) if c.carried else 1 for c in self.plan.clusters]
        return Knowledge(self.plan, sizes, counter)

    def _guide_arguments(self, given: Given, carry: Carry, counter: Counter, row: Row) -> list[Any]:
        """A guide sees a typical value for whatever is marginalised, and so forces no draw."""
        knowledge = self._between_rows(counter)
        carried = [x if x is None else knowledge.typical(x) for x in knowledge.open(carry)]
        if carry.table is not None:
            carried = _replaced(carried, tables.states_in(self.plan, jnp.argmax(carry.table)))
        data = {name: each.with_gaps() for name, each in row.data.items()}
        return [*given.params, *carried, *row.arguments(), *jax.tree.leaves(data)]

    def _run(
        self,
        stage: Stage,
        given: Given,
        carry: Carry | None,
        row: Row | None,
        log_weight: Array,
        counter: Counter,
        script: Script | None,
        later: Hindsight | None = None,
    ) -> Stepped:
        plan, table, labels = self.plan, self.plan.table, self.plan.stages.labels
        data = given.data if row is None else row.data
        fixed = {
            site: data[site.name].part_for(site)
            for site in all_sites(stage.schedule.graph)
            if site in plan.observed and not site.has_obs
        }
        choices = sorted(stage.choices, key=lambda choice: choice.site in stage.summed)
        picked = {c.site: Key(labels[c.site], False) for c in choices if c.site not in stage.summed}
        if script is not None:
            fixed |= {site: Observation(script.values[key], None) for site, key in picked.items()}
            choices = choices[len(picked) :]
        old_table = None if carry is None else carry.table
        wanted = sources(plan.stages.step, self.record)
        settings = self._settings
        settings = settings._replace(jumps=settings.jumps._replace(params=given.params))

        def branch(*values: Array) -> Stepped:
            weight = log_weight if old_table is None else log_weight + pick(old_table, values[-1])
            tape = None if plan.purpose is Purpose.PLAIN else Tape(script)
            evaluator = Evaluator(settings, counter, weight, tape)
            tried = zip(choices, values, strict=False)
            supplied = fixed | {choice.site: Observation(value, None) for choice, value in tried}
            log_proposals: dict[str, Array] = {}
            if plan.proposed and carry is not None and row is not None:
                arguments = self._guide_arguments(given, carry, counter, row)
                drawn, log_proposals = propose(plan.stages.guides["proposal"], arguments, evaluator)
                supplied |= {site: Observation(drawn[site.name], None) for site in plan.proposed}

            execution = Execution(plan, stage, evaluator, supplied, log_proposals, wanted)
            knowledge = execution.knowledge
            carried = [] if carry is None else knowledge.open(carry)
            if old_table is not None:
                carried = _replaced(carried, tables.states_in(plan, values[-1]))
            outputs = execution.run([*given.params, *carried, *(row.arguments() if row else ())])
            outputs = _replaced(outputs, dict.fromkeys(table.sizes))
            following, revision, sites = knowledge.close(outputs), None, {}
            if later is not None and carry is not None:
                knowledge.revise(outputs, later)
                revision = knowledge.hindsight(carry), _summaries(knowledge, outputs, True)
                if old_table is not None:
                    sites[_OLD_CELL] = Summary(
                        jnp.arange(table.size) == values[-1], None, values[-1]
                    )
            if row:
                sites |= read_out(execution, plan.stages.step, self.record, self.with_draws)
            entries = dict(tape.entries) if tape else {}
            for site, key in picked.items() if tape else ():  # its density is in the weight
                entries[key] = Entry(supplied[site].value, jnp.zeros(()), jnp.array(True))
            return Stepped(following, evaluator.ledger.verdict(), sites, entries, revision)

        axes = [
            Axis(
                c.size,
                c.site in stage.summed,
                plan.stages.sites.index(c.site) if c.truncated else None,
            )
            for c in choices
        ]
        axes += [] if old_table is None else [Axis(table.size, summed=True)]
        summed = {c.site: c.size for c in choices if c.site in stage.summed}
        cells = tables.next_cells(table, summed, carry is None)
        own = script.readout if script and script.readout else counter
        return enumerated(branch, axes, cells, table.size, own.fork("enumerated"), later)


def _replaced(values: Sequence[Any], changes: Mapping[int, Any]) -> list[Any]:
    return [changes.get(number, value) for number, value in enumerate(values)]


def _summaries(knowledge: Knowledge, values: Sequence[Any], with_draws: bool) -> dict[int, Any]:
    """By each carried array's number, with None for those in the table."""
    return {n: x if x is None else knowledge.summary(x, with_draws) for n, x in enumerate(values)}
