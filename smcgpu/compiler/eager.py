"""Run a graph with nothing kept symbolic, as the body of a loop and a guide are."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from smcgpu.compiler import verdict
from smcgpu.compiler.evaluation import Evaluator, Observation
from smcgpu.compiler.graph import Graph, Loop, Operation, Variable
from smcgpu.compiler.site import Site, all_sites, site_of, weighs
from smcgpu.compiler.tape import Tape
from smcgpu.errors import ModelError
from smcgpu.kernels.numerics import count_type, real_type

Data = Mapping[Site, Observation]


@contextlib.contextmanager
def naming(site: Site | None) -> Iterator[None]:
    """Say at which site a `ModelError` arose."""
    try:
        yield
    except ModelError as error:
        if site is None or site.loop:
            raise
        raise ModelError(f"At {site}: {error}") from error.__cause__


def run(graph: Graph, arguments: Sequence[Any], evaluator: Evaluator, data: Data) -> list[Array]:
    def each(operation: Operation, *inputs: Any) -> Sequence[Any]:
        return apply(operation, inputs, evaluator, data, graph.used)

    return graph.evaluate(arguments, each)


def apply(
    operation: Operation,
    inputs: Sequence[Any],
    evaluator: Evaluator,
    data: Data,
    read: Collection[Variable],
) -> Sequence[Any]:
    """The operation's outputs. Any that are not in `read` may be incomplete, or None."""
    inputs = evaluator.run.jumps.guarded(operation, inputs)
    if (site := site_of(operation)) is None:
        return operation.apply(*inputs)
    operands = site.operands(list(map(jnp.asarray, inputs))).guarded()
    wanted = [output in read for output in operation.outputs]
    if site.loop:
        return _Passes(site, evaluator, data, wanted[1:]).run(operands.parameters, operands.guard)
    with naming(site):
        observation = evaluator.observation(site, operands, data)
        return [evaluator.visit(site, operands, observation, wanted[0])]


class _Progress(NamedTuple):
    passes: Array
    verdict: Array
    carried: list[Array]


class _Passes:
    """A loop's body, which has a counter of its own for each pass."""

    def __init__(self, site: Site, evaluator: Evaluator, data: Data, wanted: list[bool]) -> None:
        assert site.loop is not None
        self.site, self.loop, self.evaluator = site, site.loop, evaluator
        self.wanted = wanted[self.loop.carried :]
        keep = [True] * self.loop.carried + self.wanted
        outputs = tuple(v for v, kept in zip(self.loop.body.outputs, keep, strict=True) if kept)
        self.body = dataclasses.replace(self.loop.body, outputs=outputs).pruned(weighs)
        self.sites = all_sites(self.body)
        self.data = {inner: data[inner] for inner in self.sites if inner in data}

    def run(self, inputs: Sequence[Array], guard: Array | None) -> list[Any]:
        tape, ledger = self.evaluator.tape, self.evaluator.ledger
        if self.loop.test and tape and tape.script:
            inputs = lax.stop_gradient(inputs)  # a move can do without what JAX cannot give
        fixed, carried, scanned = self.loop.split(inputs)
        # A particle that has no use for the loop may hold anything, and so starts it as dead.
        wanted = ~verdict.failed(ledger.verdict()) if self.loop.test and self.sites else True
        wanted = jnp.asarray(wanted if guard is None else wanted & guard)
        begun = jnp.where(wanted, 0.0, verdict.DEAD).astype(real_type())
        first = _Progress(jnp.zeros((), count_type()), begun, carried)
        stacked: list[Array] = []
        if self.loop.test:
            last = self._while(self.loop, fixed, first)
        else:
            last, stacked = self._scan(fixed, first, scanned)
        ledger.include(jnp.where(wanted, last.verdict, 0.0))
        supply = iter(stacked)
        return [last.passes, *last.carried, *(next(supply) if w else None for w in self.wanted)]

    def _while(self, loop: Loop, fixed: list[Array], first: _Progress) -> _Progress:
        def unfinished(now: _Progress) -> Array:
            assert loop.test is not None
            (going,) = run(loop.test, [*fixed, *now.carried], self.evaluator, {})
            return going & ~verdict.failed(now.verdict)

        last = lax.while_loop(
            lambda now: unfinished(now) & (jnp.less(now.passes, loop.length or 0)),
            lambda now: self._pass(now, [*fixed, *now.carried], {}, None)[0],
            first,
        )
        runaway = verdict.encode(self.evaluator.numbers[self.site], self.site.fault)
        return last._replace(verdict=jnp.where(unfinished(last), runaway, last.verdict))

    def _scan(
        self, fixed: list[Array], first: _Progress, scanned: list[Array]
    ) -> tuple[_Progress, list[Array]]:
        outer = self.evaluator.tape
        script = outer.script if outer else None
        labels = {self.evaluator.run.labels[site] for site in self.sites}
        values = {k: v for k, v in script.values.items() if k.label in labels} if script else {}

        def body(now: _Progress, each: Any) -> tuple[_Progress, Any]:
            slices, observations, own = each
            tape = outer and Tape(script and script.for_pass(own, now.passes))
            data = dict(zip(self.data, observations, strict=True))
            now, outputs = self._pass(now, [*fixed, *now.carried, *slices], data, tape)
            return now, (outputs, tape.entries if tape else {})

        each = (scanned, list(self.data.values()), values)
        last, (stacked, entries) = lax.scan(body, first, each, self.loop.length, self.loop.reverse)
        if outer:
            outer.entries |= entries
        return last, stacked

    def _pass(
        self, now: _Progress, arguments: list[Array], data: Data, tape: Tape | None
    ) -> tuple[_Progress, list[Array]]:
        counter = self.evaluator.counter_of(self.site).fold(now.passes)
        inner = Evaluator(self.evaluator.run, counter, jnp.zeros(()), tape)
        results = jax.tree.map(jnp.asarray, run(self.body, arguments, inner, data))
        so_far = verdict.Ledger(jnp.zeros(()))
        so_far.include(now.verdict)
        so_far.include(inner.ledger.verdict())
        later = _Progress(now.passes + 1, so_far.verdict(), results[: self.loop.carried])
        return later, results[self.loop.carried :]
