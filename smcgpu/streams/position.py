"""A stream after some rows. Taking more gives a new position, and leaves this one as it is."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import numpy as np

from smcgpu.compiler.particle import Given, Row
from smcgpu.errors import InferenceError, ModelError
from smcgpu.inference.ending import Ending
from smcgpu.inference.jobs import progress_bar
from smcgpu.inference.moving import moves_unknowns
from smcgpu.inference.observations import read_data
from smcgpu.inference.placement import bind_device, select_device
from smcgpu.inference.problem import narrow_inputs, step_graph
from smcgpu.inference.reporting import outcome_fields
from smcgpu.inference.watching import Settings, Watched, estimate_step_work
from smcgpu.kernels import genealogy
from smcgpu.kernels.numerics import real_type
from smcgpu.model import Model
from smcgpu.results.outcome import Outcome
from smcgpu.results.types import Summaries
from smcgpu.streams import feed, fingerprints
from smcgpu.streams.arrays import named_arrays, restored
from smcgpu.streams.auditing import AuditSchedule, audit_rows
from smcgpu.streams.engine import Engine, Progress, engine
from smcgpu.streams.feed import Columns, Table

MOST_ROWS = 2**31 - 2**16  # they are numbered in 32 bits
_BLOCKS = (1, 64, 4096)  # lengths that are compiled for
_SHORTEST_HISTORY = 256


class Terms(NamedTuple):
    """What the user chose."""

    key: Any  # its words, in NumPy so that no row waits for another device
    model: Model
    params: Any
    settings: Settings
    observe: Collection[str] | None
    missing: Collection[str]
    delay: bool
    move: Any
    guides: dict[str, Any]


class Planned(NamedTuple):
    """The plan for some columns. It is made again when rows come that do not fit it."""

    columns: Columns
    facts: Any
    engine: Engine
    given: Given
    memory: int | None  # how many earlier rows are looked back on; None for all

    @staticmethod
    def of(
        terms: Terms, table: Table, names: Collection[str], missing: Collection[str]
    ) -> "Planned":
        graph = step_graph(terms.model, terms.params, table.inputs)
        columns = Columns.of(graph, names, missing, table.inputs)
        data, inputs, count = columns.filled(table)
        settings, (plan, given, rows) = terms.settings.planned(
            terms.model,
            data,
            terms.params,
            inputs,
            columns.missing,
            terms.delay,
            terms.move,
            count,
            **terms.guides,
        )
        if (move := settings.scheme.move) and terms.move == "auto":
            raise ModelError(
                f"Unknown parameters among {list(plan.stages.unknowns)} have to be drawn, and "
                "moving them keeps every row, which a Stream does only if told to. Pass "
                "move=smcgpu.RandomWalk(rows=0) for that, or move=None to let them degenerate, or "
                "give them values in params."
            )
        whole = move and moves_unknowns(move, settings.code(given, rows))
        memory = None if whole else max(move.rows if move else 0, settings.lag and settings.lag + 1)
        facts = read_data(plan.stages.step, data, columns.missing)[1]
        gappy = columns.missing | {each.site.name for each in facts if each.gaps}
        columns = dataclasses.replace(columns, missing=gappy)
        device = select_device(estimate_step_work(settings, terms.key, given, rows))
        given = bind_device(jax.device_put, device)(jax.device_get(given) if device else given)
        return Planned(columns, facts, engine(settings, device), given, memory)

    def read(self, table: Table, first: int) -> tuple[Row, Any]:
        """As rows numbered from `first`, and what a plan needs to know of them."""
        data, facts = read_data(
            self.engine.settings.plan.stages.step, table.data, self.columns.missing
        )
        return Row(np.arange(first, first + table.rows, dtype=np.int32), table.inputs, data), facts  # type: ignore[arg-type]

    def piece(self, rows: Row, start: int, count: int) -> tuple[Row, Row | None]:
        """The `count` rows from place `start`, padded to a usual length, and all then known."""

        def between(low: int, high: int) -> Row:
            end = min(start + count, high)
            part = jax.tree.map(lambda x: x[max(low, 0) : end], rows)
            numbers = np.arange(low, high, dtype=np.int32) + rows.number[0]
            return feed.padded(part, max(-low, 0), high - end)._replace(number=numbers)

        length = next(each for each in _BLOCKS if each >= count)
        own = rows if length == len(rows.number) == count else between(start, start + length)
        if self.memory is None:
            return own, between(0, max(1 << (start + count - 1).bit_length(), _SHORTEST_HISTORY))
        return own, between(start - self.memory, start + length) if self.memory else None


@dataclasses.dataclass(frozen=True)
class Position:
    terms: Terms
    planned: Planned
    now: Watched
    earlier: Table  # the rows that are remembered, and at least one
    rows: int = 0
    log_evidence: float = 0.0
    audit_schedule: AuditSchedule = dataclasses.field(default_factory=AuditSchedule)

    @property
    def precision(self) -> str:
        return "float64" if self.now.population.weights.peak.dtype == np.float64 else "float32"

    @staticmethod
    def first(terms: Terms, table: Table) -> "Position":
        names: Any = terms.observe
        if names is None:
            names = feed.leaves(step_graph(terms.model, terms.params, table.inputs)) | {
                *terms.missing
            }
        planned = Planned.of(terms, table, {*names, *table.data}, terms.missing)
        earlier = planned.columns.filled(table).last(1)
        return Position(terms, planned, _begun(terms, planned, earlier), earlier)

    def advanced(self, table: Table, single: bool) -> tuple["Position", Summaries]:
        if self.rows + table.rows > MOST_ROWS:
            raise ModelError(f"A stream can take at most {MOST_ROWS:,} rows.")
        planned, now, known, rows = self._read(table)
        engine, start, parts, before = planned.engine, known.rows - table.rows, [], now
        with progress_bar("stream", table.rows) as bar:
            while start < known.rows:
                count = min(known.rows - start, engine.pace.start(), _BLOCKS[-1])
                own, seen = planned.piece(rows, start, count)
                now = _with_room(now, seen)
                number = None if count == 1 else np.int32(count)
                now, packed = engine.advance(self.terms.key, planned.given, own, seen, now, number)
                parts.append(progress := packed.unpacked(single))
                if progress.failed:
                    _raise(planned, now, None if single else _joined(parts))
                engine.pace.stop(count)
                bar.update(count)
                start += count
        summaries = _joined(parts)
        schedule = self.audit_schedule
        if real_type() == np.float32:
            if known.rows > table.rows:
                rows = jax.tree.map(lambda x: x[-table.rows :], rows)
            schedule = schedule.advance(rows, summaries.mean) if single else AuditSchedule()
            if schedule is not self.audit_schedule:
                populations = (
                    before.population._replace(past=None),
                    now.population._replace(past=None),
                )
                audit_rows(engine.settings.plan, planned.given, rows, populations, summaries)
        earlier = known.last(known.rows if planned.memory is None else planned.memory or 1)
        later = Position(
            self.terms,
            planned,
            now,
            earlier,
            self.rows + table.rows,
            progress.log_evidence,
            schedule,
        )
        return later, summaries

    def widen(self) -> "Position":
        """Convert to 64 bits, which JAX must be set to."""
        earlier = self.earlier._replace(inputs=narrow_inputs(self.earlier.inputs))
        planned = Planned.of(self.terms, earlier, earlier.data, self.planned.columns.missing)
        outline = self.planned.engine.settings.plan.outline
        now = _adopted(self.terms, planned, earlier, outline, named_arrays(self.now))
        return dataclasses.replace(self, planned=planned, now=now, earlier=earlier)

    @functools.cached_property
    def final(self) -> dict[str, Any]:
        own, known = _latest(self.planned, self.earlier, self.rows)
        return self.planned.engine.final(self.terms.key, self.planned.given, known or own, self.now)

    def ending(self) -> Ending:
        ending = Ending.of(self.planned.engine.settings.plan, self.now.population)
        return dataclasses.replace(ending, params=self.planned.given.params)

    def stored(self) -> dict[str, Any]:
        plan = self.planned.engine.settings.plan
        return {
            "rows": self.rows,
            "log_evidence": self.log_evidence,
            "earlier": tuple(self.earlier),
            "missing": sorted(self.planned.columns.missing),
            "outline": plan.outline,
            "fingerprint": fingerprints.take(plan, self.planned.given, self._last_row()),
            "state": named_arrays(self.now),
        }

    @staticmethod
    def restored(terms: Terms, saved: dict[str, Any]) -> "Position":
        earlier = Table(*saved["earlier"])
        planned = Planned.of(terms, earlier, earlier.data, saved["missing"])
        now = _adopted(terms, planned, earlier, saved["outline"], saved["state"])
        position = Position(terms, planned, now, earlier, saved["rows"], saved["log_evidence"])
        plan = planned.engine.settings.plan
        fingerprints.check(plan, planned.given, position._last_row(), saved["fingerprint"])
        return position

    def _last_row(self) -> Row:
        rows = self.planned.read(self.earlier.last(1), self.rows - 1)[0]
        return jax.tree.map(lambda x: x[0], rows)

    def _read(self, table: Table) -> tuple[Planned, Watched, Table, Row]:
        """With a plan that fits `table`: it and any rows before it that are needed, twice."""
        planned, old = self.planned, self.planned.columns
        old.check_inputs(table)
        known = old.filled(table)
        rows, facts = planned.read(known, self.rows)
        if looks_back := self.rows > 0 and planned.memory != 0:
            known = self.earlier.followed_by(known)
            rows, facts = planned.read(known, self.rows - self.earlier.rows)
        if facts == planned.facts and old.fit(table):
            return planned, self.now, known, rows

        fingerprints.check_unedited(self.terms.model, planned.engine.settings.plan)
        planned = Planned.of(self.terms, known, known.data, old.missing)
        outline = self.planned.engine.settings.plan.outline
        try:
            now = _adopted(
                self.terms,
                planned,
                self.earlier.followed_by(known).last(self.earlier.rows),
                outline,
                named_arrays(self.now),
            )
        except ModelError as error:
            new = sorted(table.data.keys() - old.shapes.keys())
            gaps = sorted(planned.columns.missing - old.missing - {*new})
            advice = [f"observe={sorted(known.data)}"] * bool(new) + [f"missing={gaps}"] * bool(
                gaps
            )
            raise ModelError(
                f"This row needs another plan, which the stream's particles do not fit: {error}. "
                f"Begin the stream with {' and '.join(advice) or 'inputs of these types'}."
            ) from None
        return (
            planned,
            now,
            known,
            planned.read(known, self.rows - looks_back * self.earlier.rows)[0],
        )


def _latest(planned: Planned, earlier: Table, rows: int) -> tuple[Row, Row | None]:
    return planned.piece(planned.read(earlier, rows - earlier.rows)[0], earlier.rows - 1, 1)


def _begun(terms: Terms, planned: Planned, earlier: Table) -> Watched:
    return planned.engine.begin(terms.key, planned.given, *_latest(planned, earlier, earlier.rows))


def _adopted(terms: Terms, planned: Planned, earlier: Table, outline: Any, arrays: Any) -> Watched:
    """A population from another plan, or from a file, as this plan lays it out."""
    if (own := planned.engine.settings.plan.outline) != outline:
        raise ModelError(f"their state is {list(outline)}, not {list(own)}")
    return restored(arrays, _begun(terms, planned, earlier))


def _with_room(now: Watched, known: Row | None) -> Watched:
    """For moves of the unknowns to keep each of the known rows' draws."""
    past = now.population.past
    if not (past and past.archive and known) or len(past.archive.links) == len(known.number):
        return now
    past = past._replace(archive=genealogy.lengthened(past.archive, len(known.number)))
    return now._replace(population=now.population._replace(past=past))


def _joined(parts: list[Progress]) -> Summaries:
    each = [part.summaries for part in parts]
    whole = each[0] if len(each) == 1 else jax.tree.map(lambda *x: np.concatenate(x), *each)
    return Summaries(log_evidence=np.float64(parts[-1].log_evidence), **whole)  # type: ignore[arg-type]


def _raise(planned: Planned, now: Watched, sound: Summaries | None) -> None:
    stages = planned.engine.settings.plan.stages
    try:
        Outcome(**outcome_fields(stages, now.population.failure)).raise_on_failure()
    except InferenceError as error:
        raise InferenceError(
            str(error), error.row, error.site, sound, error.status, error.location
        ) from None
