"""A stream's compiled calls, which take its population on by some rows."""

import dataclasses
import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from smcgpu.compiler.caches import cache_per_program
from smcgpu.compiler.particle import Given, Row
from smcgpu.inference.compiling import outermost_jit
from smcgpu.inference.jobs import Pace
from smcgpu.inference.placement import bind_device
from smcgpu.inference.watching import Settings, Watched, Watching


class Progress(NamedTuple):
    """On the host, after some rows."""

    summaries: dict[str, Any]  # of the sound ones, rows first
    failed: bool
    log_evidence: float


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """Where the summaries lie in the one array that goes to the host, after four other numbers."""

    structure: Any
    shapes: list[tuple[int, ...]]

    @functools.cached_property
    def spans(self) -> list[tuple[slice, tuple[int, ...]]]:
        ends = itertools.pairwise(itertools.accumulate(map(math.prod, self.shapes), initial=4))
        return [(slice(*each), shape) for each, shape in zip(ends, self.shapes, strict=True)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """All that the host needs, since each transfer costs as much as a small row."""

    numbers: Array
    layout: Layout = dataclasses.field(metadata={"static": True})

    def unpacked(self, single: bool) -> Progress:
        """If it is `single`, the one row's summaries have no axis for rows."""
        numbers = np.asarray(self.numbers)
        done, failed, rounded, error = numbers[:4].tolist()
        kept = 0 if single else slice(int(done - failed))
        parts = [
            numbers[span][kept] if len(shape) == 1 else numbers[span].reshape(shape)[kept]
            for span, shape in self.layout.spans
        ]
        return Progress(self.layout.structure.unflatten(parts), bool(failed), rounded + error)


class Engine:
    """`known` rows are those that moves or a lag look back on, or None if nothing does."""

    def __init__(self, settings: Settings, device: Any) -> None:
        self.settings, self.pace = settings, Pace()
        self.begin, self.advance, self.final = (
            bind_device(outermost_jit(function), device)
            for function in (self._begin, self._advance, self._final)
        )

    def _begin(self, key: Array, given: Given, rows: Row, known: Row | None) -> Watched:
        return Watching(self.settings, key, given, rows, known or rows).begin()

    def _advance(
        self, key: Array, given: Given, rows: Row, known: Row | None, now: Watched, count: Any
    ) -> tuple[Watched, Packed]:
        """Run the first `count` of the rows, or with None the only one."""
        if single := count is None:
            # XLA would dissolve a loop of one pass, and then round otherwise than `filter` does.
            twice = jax.tree.map(lambda x: jnp.concatenate([x, x]), rows)
            rows, count = lax.optimization_barrier((twice, 1 + (rows.number[0] < 0)))
        sweep = Watching(self.settings, key, given, rows, known or rows)
        done, now, outputs = sweep.stretch(sweep.prepared(now), count)
        outputs = jax.tree.map(lambda x: x[:1], outputs) if single else outputs
        parts, structure = jax.tree.flatten(outputs)
        head = jnp.array([done, sweep.halts(now), *now.population.log_evidence], float)
        numbers = jnp.concatenate([head, *(part.ravel() for part in parts)])
        return now, Packed(numbers, Layout(structure, [part.shape for part in parts]))

    def _final(self, key: Array, given: Given, known: Row, now: Watched) -> dict[str, Any]:
        final = Watching(self.settings, key, given, known, known).final(now.population)
        return {name: final[name] for name in ("particles", "log_weights", "draws")}


engine = cache_per_program(Engine)
