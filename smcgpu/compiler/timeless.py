"""A program with no time axis, as functions that draw, weigh, redraw and read out a population.

They take particles a chunk at a time, so that memory does not grow with particles times data.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from smcgpu.compiler import batching, verdict
from smcgpu.compiler.enumeration import Stepped
from smcgpu.compiler.graph import Variable
from smcgpu.compiler.particle import Given, ParticleModel, Row
from smcgpu.compiler.site import all_sites
from smcgpu.compiler.stages import is_latent
from smcgpu.compiler.tape import Key, Record, Redraw, Script, log_density_of, values_of
from smcgpu.compiler.vectorised import COUNTER, Vectorised, stacked
from smcgpu.kernels.gradients import has_gradient
from smcgpu.kernels.numerics import real_type
from smcgpu.kernels.random import Counter
from smcgpu.kernels.spreading import Spread

_CHUNK = 2**22  # elements of the largest array


class Scores(NamedTuple):
    log_prior: Array  # the density of the draws, each given what came before it
    verdict: Array  # their weight

    def tempered(self, power: Array) -> Array:
        return self.log_prior + power * verdict.sound_or_zero(self.verdict)


class TimelessProgram:
    def __init__(self, model: ParticleModel, given: Given, counter: Counter) -> None:
        self.model, self.given, self.counter = model, given, counter
        self._draw = Vectorised(self._draw_one, given, COUNTER)
        self._values = values = self._draw.output[0]
        self._score = Vectorised(self._score_one, given, COUNTER, values)
        varying = self._score.reached_from(self._score.inputs[1:])
        self._width = batching.width_to_split(self._score.graph, varying)
        self.has_seed = self._score.inputs[1].particle in self._score.graph.used
        self.is_exact = self._draw.outputs[1].verdict not in self._draw.reached_from(
            self._draw.inputs[1].particle
        )
        guarded = any(is_latent(s) and s.is_masked for s in all_sites(model.plan.stages.step))
        # Whether there is more to a particle than coordinates that it always has.
        self.needs_redraws = self.has_seed or guarded or not all(key.movable for key in values)
        self._draw, self._score = self._draw.hoisted(given), self._score.hoisted(given)
        if self.needs_redraws:
            chance: Any = jax.ShapeDtypeStruct((), real_type())
            examples = (COUNTER, values, COUNTER, Redraw(COUNTER, chance, chance))
            self._redraw = Vectorised(self._redraw_one, given, *examples).hoisted(given)

    def count(self, movable: bool) -> int:
        """How many numbers of this kind a particle has."""
        sizes = [x.size for key, x in self._values.items() if key.movable == movable]
        return sum(sizes) + (self.has_seed and not movable)

    def has_gradient(self) -> bool:
        def log_density(values: dict[Key, Array], given: Given, counter: Counter) -> Array:
            arguments = jax.tree.leaves((given, counter, values))
            return sum(self._score.graph.evaluate(arguments), jnp.zeros(()))

        return has_gradient(log_density, self._values, self.given, COUNTER)

    def draw(self, seeds: batching.Batch) -> tuple[Record, Scores]:
        values, scores = self._call(self._draw, self._at(seeds))
        return Record(values, seeds if self.has_seed else None), _plain(scores)

    def score(self, record: Record) -> Scores:
        return _plain(self._call(self._score, self._at(record.seed), record.values))

    def redraw(self, record: Record, seeds: Any, redraw: Redraw) -> tuple[Record, Scores, Array]:
        """Also give the log ratio, new over old, of the densities of the draws that are kept."""
        arguments = (self._at(record.seed), record.values, self._at(seeds), redraw)
        values, scores, log_ratio = self._call(self._redraw, *arguments)
        return Record(values, seeds), _plain(scores), log_ratio.stacked()

    def read(self, record: Record, names: frozenset[str], readout: Counter) -> dict[str, Array]:
        """A draw of each named site, with whatever was marginalised filled in."""
        model = dataclasses.replace(self.model, record=names, with_draws=True)

        def read_one(given: Given, counter: Counter, values: Any, readout: Counter) -> Any:
            sites = _run(model, given, counter, Script(values, None, readout)).sites
            return {name: summary.draw for name, summary in sites.items()}

        function = Vectorised(read_one, self.given, COUNTER, self._values, COUNTER)
        function = function.hoisted(self.given)
        seeds = record.seed if self.has_seed else readout.particle
        return _plain(self._call(function, self._at(seeds), record.values, readout))

    def _draw_one(self, given: Given, counter: Counter) -> tuple[dict[Key, Array], Scores]:
        stepped = _run(self.model, given, counter, None)
        return values_of(stepped.entries), _scores(stepped)

    def _score_one(self, given: Given, counter: Counter, values: Any) -> Scores:
        return _scores(_run(self.model, given, counter, Script(values)))

    def _redraw_one(
        self, given: Given, counter: Counter, values: Any, later: Counter, redraw: Redraw
    ) -> tuple[dict[Key, Array], Scores, Array]:
        old = _run(self.model, given, counter, Script(values)).entries
        new = _run(self.model, given, later, Script(values, redraw))
        changes = (
            jnp.where(entry.kept, entry.log_density - old[key].log_density, 0.0).sum()
            for key, entry in new.entries.items()
        )
        return values_of(new.entries), _scores(new), sum(changes, jnp.zeros(()))

    def _at(self, seeds: Any) -> Counter:
        return self.counter if seeds is None else self.counter._replace(particle=seeds)

    def _call(self, function: Vectorised, *arguments: Any) -> Any:
        flags = jax.tree.leaves(arguments, is_leaf=lambda x: isinstance(x, batching.Batch))
        inputs = zip(jax.tree.leaves(function.inputs[1:]), flags, strict=True)
        varying = function.reached_from([v for v, x in inputs if isinstance(x, batching.Batch)])
        spread = Spread(chunk=max(_CHUNK // _largest(function, varying), 1))
        return function(self.given, *arguments, width=self._width, varies=True, spread=spread)


def weighing_work(model: ParticleModel, given: Given, size: int) -> float:
    """Roughly how many operations on one number it takes to weigh a population."""
    weigh = Vectorised(lambda given, own: _run(model, given, own, None).verdict, given, COUNTER)
    return weigh.work(weigh.reached_from(weigh.inputs[1].particle), size)


def _run(model: ParticleModel, given: Given, counter: Counter, script: Script | None) -> Stepped:
    nothing = model.start(given, counter).carry
    return model.step(given, nothing, jnp.zeros(()), counter, Row(jnp.int32(0), {}, {}), script)


def _scores(stepped: Stepped) -> Scores:
    return Scores(log_density_of(stepped.entries), stepped.verdict)


def _plain(tree: Any) -> Any:
    return stacked(tree, 0)


def _largest(function: Vectorised, varying: set[Variable]) -> int:
    """The most elements that a particle holds in one array, or for the gradient of one scan."""
    scans = (op for op in function.graph.operations if not varying.isdisjoint(op.outputs))
    lengths = [op.params["length"] for op in scans if op.name == "scan"]
    return max([1, *lengths, *(variable.size for variable in varying)])
