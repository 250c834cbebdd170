"""Resample-move: Metropolis-Hastings moves on the unknown parameters and on the latest rows."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from smcgpu.compiler.beliefs.knowledge import Carry
from smcgpu.compiler.particle import Row
from smcgpu.compiler.program import Blueprint, Program, Propagated
from smcgpu.compiler.tape import Record
from smcgpu.compiler.vectorised import batches_of, with_batches
from smcgpu.errors import ModelError
from smcgpu.inference.coordinates import Coordinates
from smcgpu.inference.history import Archive, History, Lineage
from smcgpu.kernels import moves
from smcgpu.kernels.gradients import refusing_derivatives
from smcgpu.kernels.moves import Move, Scale
from smcgpu.kernels.numerics import as_real
from smcgpu.kernels.random import Counter
from smcgpu.kernels.weights import Weights

_MOVES_A_DOUBLING = 8
_MOST_ARCHIVED = 2**33  # bytes

_without_derivatives = refusing_derivatives(
    "unmoved",
    "A filter that moves its particles has no gradient. Pass move=None, or give every unknown "
    "parameter a value in params.",
)


def unknowns_move_after(numbers: Any, last: int | None) -> Any:
    """Each move replays all earlier rows, so moves thin out to keep the whole cost linear."""
    count = numbers + 1
    scheduled = count // (2 * _MOVES_A_DOUBLING) < (count & -count)  # its lowest set bit
    return scheduled if last is None else scheduled | (numbers == last)


def moves_unknowns(move: Move, code: Blueprint) -> bool:
    movable = any(key.movable and key.is_unknown for key in code.start.output.record.values)
    return move.unknowns and code.weights_vary and movable


def replays(move: Move, rows: int) -> float:
    """How many times, at most, the average row is run again to move the unknowns."""
    replayed = 1 + np.flatnonzero(unknowns_move_after(np.arange(rows), rows - 1))
    return (1 + move.steps * max(move.gradients, 1)) * float(replayed.sum()) / rows


class Tuning(NamedTuple):
    step: Array
    sd: Array  # of each coordinate when it last moved; NaN before that


class Past(NamedTuple):
    lineage: Lineage
    archive: Archive | None
    of_unknowns: Tuning | None
    of_rows: Tuning | None


@dataclasses.dataclass(frozen=True)
class Mover:
    move: Move
    history: History
    last: int | None  # the final row's number, if that is known

    @staticmethod
    def create(
        move: Move, program: Program, counter: Counter, rows: Row, endless: bool
    ) -> "Mover | None":
        """None if there is nothing to move."""
        count = len(rows.number)
        window = min(move.rows, count) if Coordinates([program.blank_record()]).count else 0
        unknowns = moves_unknowns(move, program.code)
        if not program.weights_vary or not (window or unknowns):
            return None
        if unknowns:
            _check_archive(program, count)
        jax.tree.map(_without_derivatives, (program.given, rows))
        history = History(program, counter, rows, window, unknowns)
        return Mover(move, history, None if endless else count - 1)

    def begin(self, start: Propagated) -> Past:
        def untuned(count: int) -> Tuning | None:
            return Tuning(jnp.ones(()), as_real(jnp.full((count, 1), jnp.nan))) if count else None

        lineage, archive = self.history.begin(start)
        unknowns = _unknowns(start.record).count * self.history.whole
        return Past(lineage, archive, untuned(unknowns), untuned(Coordinates(lineage.recent).count))

    def extended(self, past: Past, lineage: Lineage, record: Record, number: Array) -> Past:
        lineage, archive = self.history.extended(lineage, past.archive, record, number)
        return past._replace(lineage=lineage, archive=archive)

    def refresh(
        self,
        particles: Carry,
        past: Past,
        weights: Weights,
        counter: Counter,
        number: Array,
        depleted: Array,
        resample: Callable[[Counter, Weights, Any], tuple[Any, Weights]],
    ) -> tuple[Carry, Past, Weights, Array]:
        """Resample and move after row `number`, if that is due. Also give the acceptance rate."""
        scheduled = unknowns_move_after(number, self.last)
        now = _Now(particles, past.lineage, weights, past.of_rows, jnp.full((), jnp.nan))

        def attempt(label: str, due: Array, move: Callable[..., "_Now"], now: _Now) -> _Now:
            own = counter.fork(label)
            run = functools.partial(move, own, number, functools.partial(resample, own))
            return lax.cond(due, run, lambda now: now, now)

        if past.of_rows is not None:
            now = attempt("rows", depleted, self._move_rows, now)
            past = past._replace(of_rows=now.tuning)
        of_rows = now.acceptance
        if past.of_unknowns is not None:
            move = functools.partial(self._move_unknowns, past.archive)
            now = attempt("unknowns", scheduled, move, now._replace(tuning=past.of_unknowns))
            past = past._replace(of_unknowns=now.tuning)
        acceptance = jnp.nanmean(jnp.stack([of_rows, now.acceptance]))
        return now.particles, past._replace(lineage=now.lineage), now.weights, acceptance

    def _move_rows(self, counter: Counter, number: Array, resample: Any, now: "_Now") -> "_Now":
        scale = _scale(Coordinates(now.lineage.recent), now, now.weights.ess())
        (particles, lineage), weights = resample(now.weights, (now.particles, now.lineage))

        def replay(recent: list[Record]) -> tuple[Array, Any]:
            replayed, log_density = self.history.replay_recent(lineage.anchor, recent, number)
            return log_density, (replayed, lineage._replace(recent=recent))

        now = now._replace(particles=particles, lineage=lineage, weights=weights)
        return self._sweep(counter, Coordinates(lineage.recent), scale, replay, now)

    def _move_unknowns(
        self, archive: Archive | None, counter: Counter, number: Array, resample: Any, now: "_Now"
    ) -> "_Now":
        history, count = self.history, jnp.maximum(number + 1 - self.history.window, 0)
        assert now.lineage.family is not None
        distinct = now.weights.ess_of_groups(now.lineage.family.stacked())
        scale = _scale(_unknowns(now.lineage.origin), now, distinct)
        (particles, lineage), weights = resample(now.weights, (now.particles, now.lineage))
        lineage = lineage._replace(family=history.own_places())
        paths = history.traced(lineage, archive, count)

        def replay(origins: list[Record]) -> tuple[Array, Any]:
            first, log_prior = history.replay_start(origins[0])
            last, log_density = history.replay_archived(
                first, paths, count, self.move.gradients > 0
            )
            changed = lineage._replace(origin=origins[0])
            if history.window:
                changed = changed._replace(anchor=last)
                last, recent = history.replay_recent(last, lineage.recent, number)
                log_density += recent
            return log_prior + log_density, (last, changed)

        now = now._replace(particles=particles, lineage=lineage, weights=weights)
        return self._sweep(counter, _unknowns(lineage.origin), scale, replay, now)

    def _sweep(
        self,
        counter: Counter,
        coordinates: Coordinates,
        scale: Scale,
        replay: Callable[[list[Record]], tuple[Array, Any]],
        now: "_Now",
    ) -> "_Now":
        """`replay` gives the log density of some records, and their particles and lineage."""

        def log_density(position: Array) -> tuple[Array, Any]:
            density, outcome = replay(coordinates.at(position))
            return density, batches_of(outcome)

        position, own = coordinates.position(), (now.particles, now.lineage)
        chains = moves.Chains(self.move, log_density, scale, jnp.isnan(position))
        shares = now.weights.relative / now.weights.total

        def sweep(state: tuple[moves.Point, Array], number: Array) -> Any:
            point, chances = chains.advance(counter.fold(number), *state)
            acceptance = (shares * chances).sum()
            return (point, moves.adapted(self.move, state[1], acceptance)), acceptance

        assert now.tuning is not None
        first = chains.begin(counter, position)._replace(extra=batches_of(own))
        (last, step), rates = lax.scan(sweep, (first, now.tuning.step), jnp.arange(self.move.steps))
        particles, lineage = with_batches(own, last.extra)
        return _Now(particles, lineage, now.weights, Tuning(step, scale.sd), rates.mean())


class _Now(NamedTuple):
    particles: Carry
    lineage: Lineage
    weights: Weights
    tuning: Tuning | None
    acceptance: Array


def _unknowns(origin: Any) -> Coordinates:
    return Coordinates([origin], lambda key: key.is_unknown)


def _scale(coordinates: Coordinates, now: _Now, distinct: Array) -> Scale:
    assert now.tuning is not None
    position = coordinates.position()
    earlier = jnp.where(jnp.isnan(now.tuning.sd), moves.spread(position), now.tuning.sd)
    return Scale.of(position, now.weights.relative, distinct, earlier)


def archived_bytes(code: Blueprint) -> int:
    """For each particle and row, while the unknowns move: its record twice, and a link."""
    return code.recorded_bytes() and 2 * code.recorded_bytes() + 4


def _check_archive(program: Program, rows: int) -> None:
    if (needed := archived_bytes(program.code) * program.size * rows) > _MOST_ARCHIVED:
        raise ModelError(
            f"Moving the unknown parameters keeps every row's draws: {needed / 2**30:.0f} GiB for "
            f"{program.size:,} particles and {rows:,} rows, where the limit is "
            f"{_MOST_ARCHIVED // 2**30}. Use fewer particles, or pass move=None."
        )
