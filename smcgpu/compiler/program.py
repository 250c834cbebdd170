"""The step program: pure functions that start a population, advance it, summarise and replay it."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from smcgpu.compiler import batching, verdict
from smcgpu.compiler.batching import Batch
from smcgpu.compiler.beliefs.knowledge import Carry, Summary
from smcgpu.compiler.caches import cache_per_program
from smcgpu.compiler.enumeration import Stepped
from smcgpu.compiler.graph import Variable
from smcgpu.compiler.particle import Given, ParticleModel, Row
from smcgpu.compiler.plan import Plan, Purpose
from smcgpu.compiler.skeleton import Skeleton, split
from smcgpu.compiler.tape import Record, Script, log_density_of, values_of
from smcgpu.compiler.vectorised import (
    COUNTER,
    Vectorised,
    examples_of,
    for_each,
    is_batch,
    numbered,
)
from smcgpu.errors import ModelError
from smcgpu.kernels.numerics import real_type
from smcgpu.kernels.random import Counter
from smcgpu.kernels.spreading import TOGETHER, Spread

_FEW_BRANCHES = 32
_LIGHT = 3000  # operations in a step
_MOST_BRANCHES = 2**27  # over all particles, at up to about 50 bytes each


class Propagated(NamedTuple):
    particles: Carry
    verdicts: Array
    sites: dict[str, Summary]
    record: Record


class Blueprint:
    """A model's array code, for any number of particles and any values of its parameters.

    `seeded` marks carried arrays that vary between particles even if the model's start gives none
    a reason to.
    """

    def __init__(
        self, model: ParticleModel, given: Given, row: Row, seeded: tuple[bool, ...] = ()
    ) -> None:
        self.model = model
        self.start = Vectorised(
            lambda *a: propagated(model.start(*a)), given, COUNTER, strong_zeros=True
        )
        self.shapes = shapes = self.start.output.particles
        real = jax.ShapeDtypeStruct((), real_type())
        self.step = Vectorised(
            lambda *a: propagated(model.step(*a)),
            given,
            shapes,
            real,
            COUNTER,
            row,
            strong_zeros=True,
        )
        self.functions = {"start": self.start, "step": self.step}
        self.examples = given, row

        started = self.start.reached_from(self.start.inputs[-1].particle)
        self.varies, self.weights_vary = jax.tree.map(started.__contains__, self.start.outputs[:2])
        if seeded:
            self.varies = self.varies._replace(
                arrays=list(map(bool.__or__, self.varies.arrays, seeded))
            )
        self._varying = self._settle()
        self.width = batching.width_to_split(self.step.graph, self._varying)
        if "lookahead" in model.plan.stages.guides:
            self.functions["lookahead"] = Vectorised(model.lookahead, given, shapes, COUNTER, row)
        if model.plan.purpose is not Purpose.PLAIN:
            first, later = (each.output.record.values for each in (self.start, self.step))
            self.functions |= {
                "start again": Vectorised(self._start_again, given, COUNTER, first),
                "step again": Vectorised(self._step_again, given, COUNTER, later, shapes, row),
            }

    def work(self, size: int) -> float:
        """Roughly how many operations on one number a row takes."""
        return self.step.work(self._varying, size)

    @property
    def is_light(self) -> bool:
        """Whether a step is so little code that several copies of it compile quickly."""
        return len(self.step.graph.everything()) < _LIGHT

    def stored_bytes(self) -> tuple[int, int]:
        """Between rows: for each particle, its log weight included, and once for all of them."""
        sizes = {True: real_type().itemsize * self.weights_vary, False: 0}
        for shape, varies in zip(*map(jax.tree.leaves, (self.shapes, self.varies)), strict=True):
            sizes[varies] += shape.size * shape.dtype.itemsize
        return sizes[True], sizes[False]

    def recorded_bytes(self) -> int:
        """Of one particle in one row."""
        shapes = jax.tree.leaves(self.step.output.record)
        return sum(x.size * x.dtype.itemsize for x in shapes) + 4 * self.needs_seed("step")

    def needs_seed(self, stage: str) -> bool:
        """Whether anything is drawn that is not on the tape."""
        replay = self.functions.get(f"{stage} again")
        return replay is not None and replay.inputs[1].particle in replay.graph.used

    def forgets(self) -> bool:
        """Whether a row's draws alone fix all in which particles differ after it."""
        replay = self.functions["step again"]
        pairs = zip(*map(jax.tree.leaves, (replay.inputs[3], self.varies)), strict=True)
        reached = replay.reached_from([variable for variable, varies in pairs if varies])
        return reached.isdisjoint(jax.tree.leaves(replay.outputs[0]))

    def _start_again(self, given: Given, counter: Counter, values: Any) -> tuple[Carry, Array]:
        return _joint(self.model.start(given, counter, Script(values)))

    def _step_again(
        self, given: Given, counter: Counter, values: Any, carry: Carry, row: Row
    ) -> tuple[Carry, Array]:
        return _joint(self.model.step(given, carry, jnp.zeros(()), counter, row, Script(values)))

    def _settle(self) -> set[Variable]:
        """Mark what comes to vary in any row. Give all that varies in a step."""
        _, carry, log_weight, counter, _ = self.step.inputs
        (self.varies, self.weights_vary), reached = self.step.settled(
            counter.particle,
            (carry, log_weight),
            self.step.outputs[:2],
            (self.varies, self.weights_vary),
        )
        return reached


def blueprint(
    model: ParticleModel, given: Given, rows: Row, seeded: tuple[bool, ...] = ()
) -> Blueprint:
    return _blueprint(model, split((given, rows.example()))[1], seeded)


@cache_per_program
def _blueprint(model: ParticleModel, arguments: Skeleton, seeded: tuple[bool, ...]) -> Blueprint:
    given, row = arguments.fill(arguments.shapes())
    return Blueprint(model, given, row, seeded)


class Program:
    """A model's code for `size` particles.

    A population is a `Carry` in which each array is a `Batch`, or a plain array that all share.
    If no particle's weight can differ from another's, there is just one log weight.
    """

    def __init__(self, code: Blueprint, size: int, given: Given, spread: Spread = TOGETHER) -> None:
        self.code, self.size, self.given, self.spread = code, size, given, spread
        self.model, self.weights_vary = code.model, code.weights_vary
        self._functions = {name: each.hoisted(given) for name, each in code.functions.items()}
        self._check_branches()

    def start(self, counter: Counter) -> Propagated:
        """Run `prior` and `init`."""
        own = numbered(counter, self.size)
        return self._propagate("start", own, own)

    def advance(
        self, particles: Carry, log_weights: Array, counter: Counter, row: Row
    ) -> Propagated:
        """Run `step`, for as many particles as there are weights if those vary."""
        own = numbered(counter, len(log_weights) if self.weights_vary else self.size)
        weights = Batch.of(log_weights) if self.weights_vary else log_weights[0]
        return self._propagate("step", own, particles, weights, own, row)

    def repeat(self, particles: Carry, counter: Counter, seeds: Batch, row: Row) -> Propagated:
        """Make again the draws that `advance` made for the particles numbered `seeds`."""
        own = counter._replace(particle=seeds)  # type: ignore[arg-type]
        return self._propagate("step", own, particles, jnp.zeros(()), own, row)

    def lookahead(self, particles: Carry, counter: Counter, row: Row) -> Array:
        own = numbered(counter, self.size)
        return self._call("lookahead", True, particles, own, row).stacked()

    def replay(self, counter: Counter, record: Record, *later: Carry | Row) -> tuple[Carry, Array]:
        """Make the recorded draws: of the start or, given particles and a row, of a step.

        Also give the joint log density of those draws and of the data.
        """
        name, varies = "step again" if later else "start again", (self.code.varies, True)
        own = self.counter_of(record, counter)
        particles, log_density = self._call(name, varies, own, record.values, *later)
        return particles, log_density.stacked()

    def counter_of(self, record: Record, counter: Counter) -> Counter:
        """That from which the draws that are off its tape were made."""
        own = numbered(counter, self.size)
        return own if record.seed is None else own._replace(particle=record.seed)

    def blank_record(self) -> Record:
        """Zeros, laid out as a step's record is."""
        variables = self.code.step.outputs.record.values
        zeros = {key: jnp.zeros(each.shape, each.dtype) for key, each in variables.items()}
        seed = Batch.of(jnp.zeros(self.size, np.uint32)) if self.code.needs_seed("step") else None
        return Record(self.arranged(zeros, dict.fromkeys(zeros, True)), seed)

    def arranged(self, tree: Any, varies: Any) -> Any:
        """Shared arrays and batches, laid out as this program's outputs are."""
        leaves, structure = jax.tree.flatten(tree, is_leaf=is_batch)
        how = jax.tree.leaves(varies), self.size, self.code.width
        return jax.tree.unflatten(structure, batching.arranged(leaves, examples_of(leaves), *how))

    def _call(self, name: str, varies: Any, *arguments: Any) -> Any:
        how: Any = {"width": self.code.width, "varies": varies, "spread": self.spread}
        return self._functions[name](self.given, *arguments, **how)

    def _propagate(self, stage: str, counter: Counter, *arguments: Any) -> Propagated:
        varies = Propagated(self.code.varies, self.weights_vary, None, True)  # type: ignore[arg-type]
        found = self._call(stage, varies, *arguments)
        verdicts = (
            found.verdicts.stacked() if self.weights_vary else lax.broadcast(found.verdicts, (1,))
        )
        seed = counter.particle if self.code.needs_seed(stage) else None
        return found._replace(verdicts=verdicts, record=found.record._replace(seed=seed))

    def _check_branches(self) -> None:
        branches, size = self.model.plan.branches, min(self.size, self.spread.chunk or self.size)
        if self.weights_vary and branches > _FEW_BRANCHES and size * branches > _MOST_BRANCHES:
            raise ModelError(
                f"Enumerating {branches:,} branches for each of {size:,} particles would take too "
                f"much memory. Use at most {_MOST_BRANCHES // branches:,} particles, or that many "
                "as filter's chunk, or delay=False."
            )


def summarised(
    plan: Plan, particles: Carry, counter: Counter, size: int, with_draws: bool
) -> list[Summary]:
    """Each carried array as each particle sees it."""
    summarise = functools.partial(ParticleModel(plan).summarise, with_draws)
    return for_each(summarise, particles, numbered(counter, size))


def propagated(stepped: Stepped) -> Propagated:
    record = Record(values_of(stepped.entries), None)
    return Propagated(stepped.carry, stepped.verdict, stepped.sites, record)


def _joint(stepped: Stepped) -> tuple[Carry, Array]:
    return stepped.carry, verdict.sound_or_zero(stepped.verdict) + log_density_of(stepped.entries)
