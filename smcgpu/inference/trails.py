"""What a filter leaves behind for smoothing, and how a path is followed back through each kind."""

import abc
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from smcgpu.compiler.batching import Batch
from smcgpu.compiler.beliefs.knowledge import Carry
from smcgpu.compiler.particle import Row
from smcgpu.compiler.program import Program
from smcgpu.compiler.tape import Record
from smcgpu.compiler.vectorised import batches_of, emptied, inherited, with_batches
from smcgpu.inference.generations import Generations
from smcgpu.inference.population import Population, Step
from smcgpu.kernels import genealogy, moves
from smcgpu.kernels.genealogy import Tree
from smcgpu.kernels.random import Counter, index_below
from smcgpu.kernels.resampling import RESAMPLERS, inherit, resample
from smcgpu.kernels.scans import take
from smcgpu.kernels.weights import Weights

_LONGEST_SKIP = 8  # rows; rounding has no time to grow when so few are run again
_MARGIN = 1.001  # for the rounding of an effective sample size
_CROWDED = 0.6  # the share of a tree's room that may be in use after pruning
_TRIES = 2  # at another parent, for each path and row


class Link(NamedTuple):
    """One row of each path."""

    before: Any  # a `Carry`; None, or stale where it is not `stored`, if it has to be made again
    record: Record
    stored: Array | None = None


class Trail(abc.ABC):
    """`kept` is what the forward pass carries for it. `places` say where each path is."""

    def __init__(self, program: Program, rows: Row) -> None:
        self.program, self.rows = program, rows

    @abc.abstractmethod
    def begin(self, first: Population) -> Any:
        """What is kept before the first row."""

    @abc.abstractmethod
    def extended(self, kept: Any, step: Step, number: Array) -> Any:
        """With row `number`."""

    def ends(self, kept: Any, last: Population, chosen: Array) -> Array:
        """The places of the last row's `chosen` particles."""
        return chosen

    @abc.abstractmethod
    def back(
        self, kept: Any, last: Population, places: Array, number: Array, counter: Counter
    ) -> tuple[Array, Link]:
        """The places one row earlier, and the link from there. `counter` is that of the row."""


class Stacked(Trail):
    """Every particle of every row."""

    def begin(self, first: Population) -> Generations:
        return Generations.begin(self.program, first, len(self.rows.number) + 1, False)

    def extended(self, kept: Generations, step: Step, number: Array) -> Generations:
        return kept.extended(step, number)

    def back(
        self, kept: Generations, last: Population, places: Array, number: Array, counter: Counter
    ) -> tuple[Array, Link]:
        parents = kept.after(number).parents_of(places)
        before = kept.after(number - 1).chosen(parents)[0]
        return parents, Link(before, kept.after(number).chosen(places)[1])


class Rejoined(Trail):
    """Every particle with its weight, so that a path can choose its parent anew.

    A few Metropolis steps start from its own parent, at O(N) a row (Bunch and Godsill 2013; Dau and
    Chopin 2023, "On backward smoothing algorithms"). A parent is possible only if the row's draws
    would lead from it to the same state, which keeps this right whatever the state remembers.
    """

    def begin(self, first: Population) -> Generations:
        return Generations.begin(self.program, first, len(self.rows.number) + 1, True)

    def extended(self, kept: Generations, step: Step, number: Array) -> Generations:
        return kept.extended(step, number)

    def back(
        self, kept: Generations, last: Population, places: Array, number: Array, counter: Counter
    ) -> tuple[Array, Link]:
        later, earlier, own = kept.after(number), kept.after(number - 1), counter.fork("backward")
        assert earlier.verdicts is not None
        weights = Weights.from_log(earlier.verdicts)
        likely = resample(RESAMPLERS["systematic"], own, weights.relative, weights.total)
        tries = [own.fork(f"try {n}").at(lax.iota(np.uint32, len(places))) for n in range(_TRIES)]
        rivals = [take(likely, index_below(each.words()[0], len(likely))) for each in tries]

        parents, (after, record) = later.parents_of(places), later.chosen(places)
        together = [parents, *rivals]
        # Light replays fuse into one loop. Heavy ones compile, and do their shared work, once.
        groups = [[each] for each in together] if self.program.code.is_light else [together]
        weigh = functools.partial(self._weighed, kept, after, record, number, counter)
        (density, _), *others = (each for group in groups for each in weigh(group))
        for each, rival, (theirs, possible) in zip(tries, rivals, others, strict=True):
            accepted = moves.accept(each, theirs, theirs - density)[0] & possible
            parents, density = moves.either(accepted, (rival, theirs), (parents, density))
        return parents, Link(earlier.chosen(parents)[0], record)

    def _weighed(
        self,
        kept: Generations,
        after: Carry,
        record: Record,
        number: Array,
        counter: Counter,
        choices: list[Array],
    ) -> Iterator[tuple[Array, Array]]:
        """For each choice of parents, the row's log density, and whether it leads to `after`."""
        parents, code, copies = jnp.concatenate(choices), self.program.code, len(choices)
        tiled = jax.tree.map(lambda x: jnp.concatenate([x] * copies), batches_of((after, record)))
        after, record = with_batches((after, record), tiled)
        before = kept.after(number - 1).chosen(parents)[0]
        replayed, densities = Program(code, len(parents), self.program.given).replay(
            counter.fork("step"), record, before, self.rows.numbered(number)
        )
        possible = code.forgets() or is_same(replayed, after, kept.after(number).particles)
        found = (densities, jnp.broadcast_to(possible, densities.shape))
        return zip(*(jnp.split(x, copies) for x in found), strict=True)


def is_same(one: Carry, other: Carry, population: Carry) -> Array:
    """To within rounding, which must also be slight beside the population's spread."""
    same = jnp.array(True)
    for a, b, everyone in zip(
        *(jax.tree.leaves(batches_of(x)) for x in (one, other, population)), strict=True
    ):
        if jnp.issubdtype(a.dtype, jnp.floating):
            sd = jnp.nanstd(everyone, 0)
            slack = jnp.minimum(64 * np.finfo(a.dtype).eps * (abs(b) + sd), 1e-3 * sd)
            equal = (a == b) | (abs(a - b) <= slack) | (jnp.isnan(a) & jnp.isnan(b))
        else:
            equal = a == b
        same &= equal.reshape(len(a), -1).all(1)
    return same


class Branches(NamedTuple):
    tree: Tree
    ancestors: Array  # of the latest particles, in the tree's newest generation
    skipped: Array  # how many generations have come since that one
    shared: Carry  # what the particles share before each row, and after the last
    stored: Array  # whether the generation before each row is in the tree
    crowded: Array
    overflowed: Array


class Pruned(Trail):
    """The particles that have a living descendant.

    A generation that is not about to be resampled, with an effective share over `skips_above`, is
    left out. Draws are then made again from each particle's number, which is all that is kept.
    """

    def __init__(self, program: Program, rows: Row, capacity: int, skips_above: float | None):
        super().__init__(program, rows)
        self.capacity, self.skips_above = capacity, skips_above

    def begin(self, first: Population) -> Branches:
        count, shared, no = len(self.rows.number), emptied(first.particles), jnp.array(False)
        tree = Tree.of(self._nodes(first.particles, self.program.blank_record()), self.capacity)
        shared = genealogy.written(genealogy.blank(shared, count + 1), jnp.int32(0), shared)
        own = lax.iota(np.int32, self.program.size)
        return Branches(tree, own, jnp.int32(0), shared, jnp.zeros(count, bool), no, no)

    def extended(self, kept: Branches, step: Step, number: Array) -> Branches:
        particles, size, count = step.population.particles, self.program.size, len(self.rows.number)
        ancestors = jnp.where(kept.skipped == 0, step.ancestors, kept.ancestors)
        due = jnp.array(True)
        if self.skips_above is not None:
            depleted = step.population.weights.ess() < _MARGIN * self.skips_above * size
            due = depleted | (kept.skipped == _LONGEST_SKIP - 1) | (number == count - 1)

        def store(tree: Tree) -> Tree:
            return tree.extended(self._nodes(particles, step.record), ancestors)

        overflowed = kept.overflowed | (due & ~kept.tree.has_room(size))
        tree = _if(due, store, kept.tree)
        full = ~tree.has_room(size) & due & ~overflowed
        tree = _if(full, lambda tree: tree.pruned(size, count + 1), tree)
        crowded = (tree.newest + size > _CROWDED * len(tree.parents)) | ~tree.has_room(size)
        return Branches(
            tree,
            ancestors,
            jnp.where(due, 0, kept.skipped + 1),
            genealogy.written(kept.shared, number + 1, emptied(particles)),
            genealogy.written(kept.stored, number, kept.skipped == 0),
            full & crowded,
            overflowed,
        )

    def ends(self, kept: Branches, last: Population, chosen: Array) -> Array:
        return kept.tree.newest + chosen

    def back(
        self, kept: Branches, last: Population, places: Array, number: Array, counter: Counter
    ) -> tuple[Array, Link]:
        (batches, records), stored = kept.tree.nodes, take(kept.stored, number)
        parents = jnp.where(stored, take(kept.tree.parents, places), places)
        before = with_batches(genealogy.at(kept.shared, number), inherit(batches, parents))
        return parents, Link(before, inherit(records, places), stored)

    def _nodes(self, particles: Carry, record: Record) -> tuple[list[Batch], Record]:
        seeds = Record({}, Batch.of(lax.iota(np.uint32, self.program.size)))
        return batches_of(particles), record if self.skips_above is None else seeds


def _if(due: Array, change: Callable[[Tree], Tree], tree: Tree) -> Tree:
    """As a loop of at most one pass, since a `cond` would copy the tree at every row."""
    return lax.while_loop(lambda s: s[0], lambda s: (jnp.array(False), change(s[1])), (due, tree))[
        1
    ]


class Archived(Trail):
    """The draws that moves of the unknowns keep anyway. States change as those move."""

    def begin(self, first: Population) -> None:
        return None

    def extended(self, kept: None, step: Step, number: Array) -> None:
        return None

    def ends(self, kept: None, last: Population, chosen: Array) -> Array:
        assert last.past is not None
        link = last.past.lineage.link
        return chosen if link is None else take(link.stacked(), chosen)

    def back(
        self, kept: None, last: Population, places: Array, number: Array, counter: Counter
    ) -> tuple[Array, Link]:
        assert last.past is not None
        if last.past.archive is None:
            return places, Link(None, Record({}, None))
        record, links = genealogy.at(last.past.archive, number)
        return take(links, places), Link(None, inherited(record, places))
